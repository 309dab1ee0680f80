"""ONNX Runtime's options. Those that cannot change an answer are accepted, and any other raises."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import Any, NoReturn

from mmrt.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError

CPU = "CPUExecutionProvider"

# How the keys start of the config entries that only tune ONNX Runtime's threads, memory, optimiser or saved files.
_HARMLESS_ENTRIES = (
    "ep.",
    "memory.",
    "mlas.",
    "optimization.constant_folding_",
    "optimization.disable_",
    "session.allow_released_opsets_only",
    "session.disable_",
    "session.dynamic_block_base",
    "session.force_spinning_stop",
    "session.graph_optimizations_loop_level",
    "session.inter_op.",
    "session.intra_op.",
    "session.intra_op_thread_affinities",
    "session.load_model_format",
    "session.optimized_model_",
    "session.qdqisint8allowed",
    "session.save_",
    "session.set_denormal_as_zero",
    "session.use_",
    "session.x64quantprecision",
)
_OFF = "0"  # the value at which any other entry asks for nothing


class GraphOptimizationLevel(IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


class ExecutionOrder(IntEnum):
    DEFAULT = 0
    PRIORITY_BASED = 1
    MEMORY_EFFICIENT = 2


class _Options:
    """Each option is a class attribute, which gives its default and its type."""

    logid = ""
    log_severity_level = -1
    log_verbosity_level = 0

    def __init__(self) -> None:
        self._entries: dict[str, str] = {}

    def __setattr__(self, name: str, value: Any) -> None:
        default = None if name.startswith("_") else getattr(type(self), name)
        if isinstance(default, int) and not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be of type {type(default).__name__}, not {value!r}")
        super().__setattr__(name, value)

    def _add_entry(self, key: str, value: str) -> None:
        if value != _OFF and not key.startswith(_HARMLESS_ENTRIES):
            raise UnimplementedError(f"mmrt.ort does not handle the config entry {key!r}, which may change an answer")
        self._entries[key] = value

    def _entry(self, key: str) -> str:
        if key not in self._entries:
            raise FailedPreconditionError(f"the {type(self).__name__} have no config entry {key!r}")
        return self._entries[key]


class RunOptions(_Options):
    """A run does not start once `terminate` is set."""

    terminate = False
    only_execute_path_to_fetches = False

    add_run_config_entry = _Options._add_entry
    get_run_config_entry = _Options._entry


class SessionOptions(_Options):
    """`intra_op_num_threads` is how many threads a run may use, or 0 for as many as `mmrt.Session` takes."""

    intra_op_num_threads = 0
    inter_op_num_threads = 0
    execution_mode = ExecutionMode.ORT_SEQUENTIAL
    execution_order = ExecutionOrder.DEFAULT
    graph_optimization_level = GraphOptimizationLevel.ORT_ENABLE_ALL
    enable_cpu_mem_arena = True
    enable_mem_pattern = True
    enable_mem_reuse = True
    use_deterministic_compute = False
    use_per_session_threads = True
    enable_profiling = False
    profile_file_prefix = "onnxruntime_profile_"
    optimized_model_filepath = ""

    add_session_config_entry = _Options._add_entry
    get_session_config_entry = _Options._entry

    def __init__(self) -> None:
        super().__init__()
        self._sizes: dict[str, int] = {}

    def add_free_dimension_override_by_name(self, dim_name: str, dim_value: int) -> None:
        """Have the session describe its inputs and outputs with this size. It still takes any other."""
        self._sizes[dim_name] = dim_value

    def add_free_dimension_override_by_denotation(self, dim_denotation: str, dim_value: int) -> None:
        """This is a promise about the feeds, of which mmrt has no need."""

    def register_custom_ops_library(self, library_path: str) -> NoReturn:
        raise UnimplementedError(
            "mmrt cannot load ONNX Runtime's libraries of ops. Add each with mmrt.register_kernel."
        )

    def add_initializer(self, *arguments: object) -> NoReturn:
        raise UnimplementedError("mmrt.ort cannot replace a model's weights. Sessions of one model share them anyway.")

    add_external_initializers = add_external_initializers_from_files_in_memory = add_initializer


def warn_of_unwritten_files(options: SessionOptions) -> None:
    if options.enable_profiling:
        warnings.warn("mmrt.ort writes no profile. Use `mmrt bench --profile`.", stacklevel=3)
    if options.optimized_model_filepath:
        warnings.warn(f"mmrt.ort does not write {options.optimized_model_filepath}. Use `mmrt convert`.", stacklevel=3)


def check_providers(providers: Any, provider_options: Any, options: SessionOptions) -> None:
    """As ONNX Runtime does where it lacks a provider, warn and run on the CPU, unless the options rule that out."""
    providers = providers or ()
    if isinstance(providers, str) or not isinstance(providers, Sequence):
        raise InvalidArgumentError(f"providers must be a list such as [{CPU!r}], not {providers!r}")
    if provider_options and [isinstance(each, Mapping) for each in provider_options] != [True] * len(providers):
        raise InvalidArgumentError("provider_options must be a list with a dict for each of the providers")
    names = [each[0] if isinstance(each, tuple | list) and len(each) == 2 else each for each in providers]
    if not all(isinstance(name, str) for name in names):
        raise InvalidArgumentError(f"each provider must be a name, or a name and a dict, not as in {providers!r}")
    if absent := [name for name in names if name != CPU]:
        if options._entries.get("session.disable_cpu_ep_fallback", _OFF) != _OFF:
            raise UnimplementedError(f"mmrt.ort has no {absent[0]}, and session.disable_cpu_ep_fallback is set")
        warnings.warn(f"mmrt.ort has no {' or '.join(absent)}, so it runs on the CPU", stacklevel=3)
