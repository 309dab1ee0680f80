"""InferenceSession, and what it says of its model."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

from mmrt.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from mmrt.graph.interface import Port
from mmrt.ort.options import CPU, RunOptions, SessionOptions, check_providers, warn_of_unwritten_files
from mmrt.ort.runner import runner_of
from mmrt.ort.values import IOBinding, OrtValue, type_name
from mmrt.runtime.session import MAX_THREADS
from mmrt.storage.package import Package


class NodeArg(SimpleNamespace):
    """An input or an output. A size is a number, a name or None, and the shape of an open rank is empty."""

    name: str
    type: str
    shape: list[int | str | None]


class ModelMetadata(SimpleNamespace):
    producer_name: str
    graph_name: str
    domain: str
    description: str
    graph_description: str
    version: int
    custom_metadata_map: dict[str, str]


class InferenceSession:
    """Runs an ONNX model, or the `.mmrt` that it was converted to, from its path or its bytes.

    The first worker on a host prepares the model, and all others map what it made. As in ONNX Runtime, keywords other
    than `read_config_from_model` are ignored.
    """

    def __init__(
        self,
        path_or_bytes: str | bytes | os.PathLike[str] | Package,
        sess_options: SessionOptions | None = None,
        providers: Sequence[str | tuple[str, dict[Any, Any]]] | None = None,
        provider_options: Sequence[dict[Any, Any]] | None = None,
        **kwargs: Any,
    ) -> None:
        options = self._sess_options = SessionOptions() if sess_options is None else sess_options
        if not isinstance(options, SessionOptions):
            raise InvalidArgumentError(f"sess_options must be a mmrt.ort.SessionOptions, not {options!r}")
        if kwargs.get("read_config_from_model"):
            raise UnimplementedError("mmrt.ort reads no options from a model. Give them as sess_options.")
        check_providers(providers, provider_options, options)
        warn_of_unwritten_files(options)
        threads = min(int(options.intra_op_num_threads), MAX_THREADS)
        self._runner = runner_of(path_or_bytes, threads if threads > 0 else None)
        self._model_path = os.fspath(path_or_bytes) if isinstance(path_or_bytes, str | os.PathLike) else None

    def run(
        self, output_names: Sequence[str] | None, input_feed: Mapping[str, Any], run_options: RunOptions | None = None
    ) -> list[Any]:
        """Return the named outputs, or all of them."""
        if run_options is not None and run_options.terminate:
            raise FailedPreconditionError("the run was not started, because its RunOptions have `terminate` set")
        if type(input_feed) is not dict and not isinstance(input_feed, Mapping):
            raise InvalidArgumentError(f"input_feed must be a dict of inputs, not a {type(input_feed).__name__}")
        key = (output_names if output_names is None or type(output_names) is str else tuple(output_names)), *input_feed
        call = self._runner.calls.get(key) or self._runner.call_for(key, output_names, input_feed)
        return call(*input_feed.values())

    def run_async(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        callback: Callable[[list[Any], Any, str], object],
        user_data: Any,
        run_options: RunOptions | None = None,
    ) -> None:
        """Run on a new thread, which then calls `callback(results, user_data, error)`. No error is an empty one."""
        from threading import Thread

        def answer() -> None:
            try:
                results, problem = self.run(output_names, input_feed, run_options), ""
            except Exception as error:
                results, problem = [], str(error)
            callback(results, user_data, problem)

        Thread(target=answer).start()

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        return [*map(OrtValue, self.run(output_names, input_dict_ort_values, run_options))]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        if not iobinding.targets:
            raise InvalidArgumentError("no output is bound. Call bind_output for each one that is wanted.")
        iobinding.receive(self.run(list(iobinding.targets), iobinding.feeds, run_options))

    def get_inputs(self) -> list[NodeArg]:
        return [*map(self._described, self._runner.interface.inputs.values())]

    def get_outputs(self) -> list[NodeArg]:
        interface = self._runner.interface
        return [self._described(interface.outputs[name]) for name in interface.output_names]

    def get_overridable_initializers(self) -> list[NodeArg]:
        return [*map(self._described, self._runner.interface.overridable.values())]

    def _described(self, port: Port) -> NodeArg:
        sizes, fixed = () if "sequence" in port.containers else port.sizes or (), self._sess_options._sizes
        shape = [fixed.get(size, size) if isinstance(size, str) else size for size in sizes]
        return NodeArg(name=port.name, type=type_name(port.dtype, port.containers), shape=shape)

    def get_modelmeta(self) -> ModelMetadata:
        interface = self._runner.interface
        return ModelMetadata(**interface.about, custom_metadata_map=dict(interface.metadata))

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_providers(self) -> list[str]:
        return [CPU]

    def get_provider_options(self) -> dict[str, dict[str, str]]:
        return {CPU: {}}

    def set_providers(self, providers: Any = None, provider_options: Any = None) -> None:
        check_providers(providers, provider_options, self._sess_options)

    def disable_fallback(self) -> None:
        """There is only one provider, so a failed run is never tried on another."""

    enable_fallback = disable_fallback

    def end_profiling(self) -> str:
        """Return the name of the profile, which is empty as there is none."""
        return ""
