"""Runner: what all of a process's InferenceSessions of one model share, which is its weights, plans and threads."""

from __future__ import annotations

import os
from collections.abc import Callable, Hashable, Iterable
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from mmrt import formats, prepared_copy
from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.graph.interface import Port
from mmrt.runtime.session import Session
from mmrt.storage.package import Package

_MOST_CALLS = 64  # that a Runner keeps, one for each order of outputs and inputs
_runners: WeakValueDictionary[Hashable, Runner] = WeakValueDictionary()


def runner_of(model: Any, threads: int | None) -> Runner:
    """`model` is anything that `mmrt.open` takes, or a Package. One that may keep state between runs is not shared."""
    if isinstance(model, Package):
        package = prepared_copy.prepared(model)
    else:
        package = formats.open_expecting(model, None, foreign=prepared_copy.read)
    key = package.path, threads, os.environ.get("MMRT_ISA"), *map(prepared_copy.version_of, package.files)
    if (runner := _runners.get(key)) is not None:
        return runner
    runner = Runner(package, threads)
    has_state = runner.interface.has_seeds or runner.interface.has_foreign_ops
    return runner if has_state else _runners.setdefault(key, runner)


class Runner:
    """`calls` has the functions that `call_for` has made, by the keys that it was given."""

    def __init__(self, package: Package, threads: int | None) -> None:
        self.session = session = Session(package, threads)
        if session.interface is None:
            raise InvalidArgumentError(f"{package.path} is not an ONNX model. Run it with mmrt.Session.")
        self.interface = session.interface
        self.calls: dict[Hashable, Callable[..., list[Any]]] = {}
        if self.interface.has_foreign_ops and (missing := session.missing_ops()):
            from mmrt.ops.registry import describe_missing

            raise UnimplementedError(f"{package.path} needs {describe_missing(missing)}")

    def call_for(self, key: Hashable, outputs: Iterable[str] | None, inputs: Iterable[str]) -> Callable[..., list[Any]]:
        """Return a function from a value for each of `inputs` to the list of results, as ONNX Runtime gives them."""
        interface, path = self.interface, self.session.path
        if isinstance(outputs, str):
            raise InvalidArgumentError(f"output_names must be a list such as [{outputs!r}], or None for all")
        inputs, outputs = list(inputs), list(outputs or interface.output_names)
        for side, names, known in (
            ("input", inputs, interface.inputs | interface.overridable),
            ("output", outputs, interface.outputs),
        ):
            if unknown := [name for name in names if name not in known]:
                raise InvalidArgumentError(f"{path} has no {side} named {unknown[0]!r}. It has {list(known)}.")
        interface.require_inputs(inputs, path)
        run, ports = self.session.make_callable(outputs, inputs), [interface.outputs[name] for name in outputs]

        def numbers(*values: Any) -> list[Any]:
            return [*map(np.asarray, run(*values))]

        def anything(*values: Any) -> list[Any]:
            return [*map(_as_returned, ports, run(*values))]

        if len(self.calls) >= _MOST_CALLS:
            self.calls.clear()
        call = self.calls[key] = anything if any(x.containers or x.dtype == "string" for x in ports) else numbers
        return call

    def __reduce__(self) -> tuple[Any, ...]:
        return runner_of, self.session.__reduce__()[1]


def _as_returned(port: Port, value: Any) -> Any:
    """A scalar is an array of rank 0, and a string is a `str`."""
    if value is None:
        return None
    if isinstance(value, list):
        return [_as_returned(port, item) for item in value]
    if port.dtype != "string":
        return np.asarray(value)
    encoded = np.asarray(value, object)
    return np.array([text.decode(errors="surrogateescape") for text in encoded.flat], object).reshape(encoded.shape)
