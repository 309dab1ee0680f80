"""A SavedModel's signatures, as functions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from mmrt import dtypes
from mmrt.dtypes import DType
from mmrt.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from mmrt.graph.node import Shape, parse_tensor_name
from mmrt.runtime._native import Callable
from mmrt.runtime.model import Model

Described = dict[str, tuple[DType | None, Shape | None]]

_MOST_CALLABLES = 64


class Signature:
    """Takes its inputs by keyword, and returns a dict. `inputs` and `outputs` give the dtype and shape of each."""

    def __init__(self, model: Model, name: str, sides: Mapping[str, Any]) -> None:
        self._model, self.name = model, name
        self._inputs, self._outputs = sides["inputs"], sides["outputs"]
        self._callables: dict[tuple[str, ...], Callable] = {}

    @property
    def inputs(self) -> Described:
        return _described(self._inputs)

    @property
    def outputs(self) -> Described:
        return _described(self._outputs)

    def __call__(self, /, *unnamed: Any, **inputs: Any) -> dict[str, Any]:
        if unnamed:
            raise InvalidArgumentError(f"the signature {self.name!r} takes its inputs by keyword: {list(self._inputs)}")
        call = self._callables.get(keys := tuple(inputs))
        if call is None:
            if len(self._callables) >= _MOST_CALLABLES:
                self._callables.clear()
            call = self._callables[keys] = self.make_callable(keys)
        return call(*inputs.values())  # type: ignore[no-any-return]

    def make_callable(self, keys: tuple[str, ...]) -> Callable:
        """Return a function that takes a value for each of `keys`, in order."""
        what = f"{self._model.path}: the signature {self.name!r}"
        needed = {key for key, each in self._inputs.items() if not each["optional"]}
        if not needed <= set(keys) <= self._inputs.keys():
            raise InvalidArgumentError(f"{what} takes {list(self._inputs)}, but was given {list(keys)}")
        used = [(key, self._inputs[key]) for key in keys] + list(self._outputs.items())
        if composite := [key for key, each in used if each["tensor"] is None]:
            raise UnimplementedError(f"{what} has the sparse or ragged tensor {composite[0]!r}")
        names = [each["tensor"] for _, each in used]
        if len(set(map(parse_tensor_name, feeds := names[: len(keys)]))) < len(keys):
            raise InvalidArgumentError(f"{what} feeds one tensor from two of {list(keys)}")
        return self._model.callable(names[len(keys) :], feeds, list(keys), partial(_named, tuple(self._outputs)))

    def __repr__(self) -> str:
        return f"<mmrt signature {self.name!r}: {list(self._inputs)} to {list(self._outputs)}>"


class Signatures(Mapping[str, Signature]):
    def __init__(self, model: Model) -> None:
        self._path = model.path
        self._by_name = {name: Signature(model, name, sides) for name, sides in model.signatures().items()}

    def __getitem__(self, name: str) -> Signature:
        if (found := self._by_name.get(name)) is None:
            known = f"It has {list(self)}." if self._by_name else "Only a SavedModel has any."
            raise NotFoundError(f"{self._path} has no signature named {name!r}. {known}")
        return found

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return repr(self._by_name)


def _named(keys: tuple[str, ...], results: Iterator[Any]) -> dict[str, Any]:
    return dict(zip(keys, results))  # noqa: B905, as a keyword would double the time


def _described(tensors: Mapping[str, Any]) -> Described:
    return {
        key: (dtypes.BY_NAME.get(each["dtype"]), None if each["shape"] is None else Shape(each["shape"]))
        for key, each in tensors.items()
    }
