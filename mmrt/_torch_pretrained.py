"""transformers' models on mapped weights. It is given them as a state dict, and maps their keys as it would a file's.

With a state dict it takes no folder, so the files that it would have read from there are found here.
"""

from __future__ import annotations

import copy
import json
import logging
import os
from collections import Counter
from typing import Any

import torch
from transformers import AutoConfig, GenerationConfig, PretrainedConfig, PreTrainedModel
from transformers.utils import cached_file, is_peft_available

from mmrt._torch_copies import FLOATS, load_as, share_computed
from mmrt._torch_guard import guard_calls
from mmrt._torch_modules import empty_parameters
from mmrt._torch_tensors import Twins, can_load, opened
from mmrt.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from mmrt.formats.opened import names_below
from mmrt.storage.package import GRAPH, ONNX_GRAPH, Package

_SAFETENSORS = ("model.safetensors", "model.safetensors.index.json")
_PICKLES = ("pytorch_model.bin", "pytorch_model.bin.index.json")
_PACKAGE = "model.mmrt"  # the last choice, as it may be older than the others

_HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
_CODE_OPTIONS = ("trust_remote_code", "code_revision")
_NOT_FOR_CONFIG = ("dtype", "torch_dtype", "quantization_config")  # it would take these for its own attributes

_log = logging.getLogger("mmrt")


class _Folder:
    """A model's files, on this host or on the hub."""

    def __init__(self, path: str, options: dict[str, Any]) -> None:
        self.path, self.options = path, options

    def find(self, name: str) -> str | None:
        """Return the path of a file, which is downloaded if need be, or None if the model has none of that name."""
        path: str | None = cached_file(self.path, name, _raise_exceptions_for_missing_entries=False, **self.options)
        return path

    def weights(self, config: Any, variant: str | None, use_safetensors: bool | None) -> str:
        """Return the file that transformers would read, or else the package."""
        if is_peft_available() and self.find("adapter_config.json"):
            raise UnimplementedError(
                f"{self.path} holds an adapter. Load its base model, and call load_adapter on that."
            )
        names = [*(_SAFETENSORS if use_safetensors is not False else ()), *(() if use_safetensors else _PICKLES)]
        names = [_with_variant(name, variant) for name in (*names, _PACKAGE)]
        if named := getattr(config, "transformers_weights", None):
            if not names_below(named):
                raise InvalidArgumentError(f"the config of {self.path} names {named!r}, which lies outside its folder")
            names = [named]
        path = next(filter(None, map(self.find, names)), None)
        if path is None:
            raise NotFoundError(f"{self.path} has no weights: none of {', '.join(names)}")
        if path.endswith(".json") and not os.path.isdir(self.path):
            with open(path, "rb") as index:
                for shard in filter(names_below, set(json.load(index)["weight_map"].values())):
                    self.find(shard)
        return path

    def generation_config(self, name: str, **options: Any) -> Any:
        return self.find(name) and GenerationConfig.from_pretrained(self.path, name, **self.options, **options)


def load_pretrained(model_class: Any, source: Any, model_args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    is_class = isinstance(model_class, type)
    if not (is_class and (issubclass(model_class, PreTrainedModel) or hasattr(model_class, "from_config"))):
        raise InvalidArgumentError(f"from_pretrained takes a class such as AutoModel first, not {model_class!r:.80}")
    path = source.path if isinstance(source, Package) else os.fsdecode(source)
    is_file = isinstance(source, Package) or os.path.isfile(path)
    hub_options = {name: kwargs.pop(name) for name in _HUB_OPTIONS if name in kwargs}
    folder = _Folder(os.path.dirname(path) or "." if is_file else path, hub_options)
    verify, wants_report = kwargs.pop("verify", True), kwargs.pop("output_loading_info", False)
    variant, use_safetensors = kwargs.pop("variant", None), kwargs.pop("use_safetensors", None)

    config, kwargs = _config(model_class, folder, kwargs)
    if not issubclass(model_class, PreTrainedModel):
        model_class, config = _chosen_by(model_class, config, kwargs)
    settings = None if kwargs.get("generation_config") else folder.generation_config("generation_config.json")
    kwargs["generation_config"] = kwargs.get("generation_config") or settings
    twins: Twins = {}
    weights = source if is_file else folder.weights(config, variant, use_safetensors)
    with opened(weights, {"verify": verify}) as package, package.guard:
        state = _state(package, config, kwargs, twins)
        model, report = model_class.from_pretrained(
            None, *model_args, config=config, state_dict=state, output_loading_info=True, **kwargs
        )
        del state
        # What the file lacked was drawn at random, and differs from worker to worker.
        drawn = {
            *report["missing_keys"],
            *(key if isinstance(key, str) else key[0] for key in report["mismatched_keys"]),
        }
        share_computed(package, _weights_except(model, drawn), twins)
        guard_calls(model, twins)
        _log_other_floats(package, model, was_asked=_asked_dtype(kwargs) is not None)

    model.name_or_path = model.config.name_or_path = folder.path
    if model.can_generate() and kwargs["generation_config"] is None:  # older models keep it in their config
        older = folder.generation_config("config.json", _from_model_config=True)
        model.generation_config = older or model.generation_config
    elif model.can_generate() and model.generation_config == settings:
        model.generation_config = settings  # transformers 4 has made a copy of them, which its `generate` fails on
    return (model, report) if wants_report else model


def _with_variant(name: str, variant: str | None) -> str:
    stem, _, suffix = name.rpartition(".")
    return name if variant is None else f"{stem}.{variant}.{suffix}"


def _config(model_class: Any, folder: _Folder, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Return the config, with the arguments that change it applied, and the other arguments."""
    given = kwargs.pop("config", None)
    if isinstance(given, PretrainedConfig):
        return given, kwargs
    kept = {name: kwargs.pop(name) for name in _NOT_FOR_CONFIG if name in kwargs}
    kept |= {name: kwargs[name] for name in _CODE_OPTIONS if name in kwargs}
    reader = getattr(model_class, "config_class", None) or AutoConfig
    config, unused = reader.from_pretrained(given or folder.path, return_unused_kwargs=True, **folder.options, **kwargs)
    return config, unused | kept


def _chosen_by(auto_class: Any, config: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
    """Return the model's class, and the config that it takes: a composite model's text part may serve alone."""
    has_own_code = auto_class.__name__ in getattr(config, "auto_map", ())
    options = {name: kwargs.pop(name) for name in _CODE_OPTIONS if name in kwargs}
    with empty_parameters() if has_own_code else torch.device("meta"):  # such code often reads the tensors it makes
        built = auto_class.from_config(copy.deepcopy(config), **(options if has_own_code else {}))
    return type(built), config if type(built.config) is type(config) else built.config


def _asked_dtype(kwargs: dict[str, Any]) -> Any:
    dtype = kwargs.get("dtype") or kwargs.get("torch_dtype")
    return None if dtype == "auto" else FLOATS.get(dtype, dtype) if isinstance(dtype, str) else dtype


def _state(package: Package, config: Any, kwargs: dict[str, Any], twins: Twins) -> dict[str, Any]:
    """Return the file's tensors. Where that loses nothing, floats already have the model's type.

    That spares each worker the conversion. A narrower type is left to transformers, which keeps some layers in float32.
    """
    if package.has_graph(GRAPH) or package.has_graph(ONNX_GRAPH):
        raise InvalidArgumentError(f"{package.path} is a graph, not transformers' weights. Run it with mmrt.Session.")
    names = [name for name in package if can_load(package, name)]
    dtype = _asked_dtype(kwargs) or getattr(config, "dtype", None)
    is_plain = not (
        kwargs.get("device_map") or kwargs.get("quantization_config") or getattr(config, "quantization_config", None)
    )
    is_exact = dtype == torch.float64 or (dtype == torch.float32 and torch.float64 not in _float_types(package))
    return load_as(package, names, dtype if is_plain and is_exact else None, torch.device("cpu"), twins)


def _weights_except(model: Any, keys: set[str]) -> dict[str, Any]:
    """Return the model's tensors, each under one key, but for those that have any of `keys`."""
    state = model.state_dict(keep_vars=True)
    left_out = {id(state[key]) for key in keys if key in state}
    return dict({id(value): (key, value) for key, value in state.items() if id(value) not in left_out}.values())


def _float_types(package: Package) -> Counter[Any]:
    """Return the bytes that it has of each."""
    found: Counter[Any] = Counter()
    for entry in map(package.entry, package):
        if entry.dtype.name in FLOATS:
            found[FLOATS[entry.dtype.name]] += entry.nbytes
    return found


def _log_other_floats(package: Package, model: Any, was_asked: bool) -> None:
    for stored, _ in _float_types(package).most_common(1):
        if stored != model.dtype:
            message = "%s: its tensors are %s, and were converted for a model in %s"
            _log.log(logging.INFO if was_asked else logging.WARNING, message, package.path, stored, model.dtype)
