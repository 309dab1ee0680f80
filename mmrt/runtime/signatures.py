"""A model's signatures, as functions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from functools import partial
from typing import Any

from mmrt import dtypes
from mmrt.dtypes import DType
from mmrt.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from mmrt.executor._executor import Callable
from mmrt.graph.node import Shape
from mmrt.runtime.composites import part_names, put_together, taken_apart
from mmrt.runtime.model import Model, Request

Described = dict[str, tuple[DType | None, Shape | None]]

_MOST_CALLABLES = 64  # that a signature keeps, one for each order of its keywords


class Signature:
    """Takes its inputs by keyword, and returns a dict. `inputs` and `outputs` give the dtype and shape of each.

    A sparse or ragged input may be given whole, or as parts with keys such as "x.indices".
    """

    def __init__(self, model: Model, name: str, sides: Mapping[str, Any]) -> None:
        self._model, self.name = model, name
        self._inputs, self._outputs = sides["inputs"], sides["outputs"]
        self._feeds = _in_parts(self._inputs)
        self._needed = {key for key, each in self._feeds.items() if not each["optional"]}
        self._what = f"{model.path}: the signature {name!r}"
        self._callables: dict[tuple[str, ...], Callable] = {}

    @property
    def inputs(self) -> Described:
        return _described(self._inputs)

    @property
    def outputs(self) -> Described:
        return _described(self._outputs)

    @property
    def dense_inputs(self) -> Described:
        """The inputs, with each sparse or ragged one as its parts."""
        return _described(self._feeds)

    def __call__(self, /, *unnamed: Any, **inputs: Any) -> dict[str, Any]:
        if unnamed:
            raise InvalidArgumentError(f"the signature {self.name!r} takes its inputs by keyword: {list(self._inputs)}")
        call = self._callables.get(tuple(inputs))
        if call is None:
            inputs = dict(pair for key in inputs for pair in self._spread(key, inputs))
            if (call := self._callables.get(keys := tuple(inputs))) is None:
                if len(self._callables) >= _MOST_CALLABLES:
                    self._callables.clear()
                call = self._callables[keys] = self.make_callable(keys)
        return call(*inputs.values())  # type: ignore[no-any-return]

    def _spread(self, key: str, given: Mapping[str, Any]) -> Iterable[tuple[str, Any]]:
        """Return the keys and values of an input's parts, or else its own."""
        kind, parts = taken_apart(given[key]) or (None, [])
        if "parts" in (described := self._inputs.get(key, {})):
            keys = list(_in_parts({key: described}))
            if kind != described["kind"] or len(parts) != len(keys):
                raise InvalidArgumentError(f"{self._what} takes {key!r} as a {described['kind']} tensor, of {keys}")
        elif not (keys := self._flattened(key, len(parts), given)):
            return [(key, given[key])]
        if not given.keys().isdisjoint(keys[1:]) or (keys[0] != key and keys[0] in given):
            raise InvalidArgumentError(f"{self._what} was given {key!r} both whole and in parts")
        return zip(keys, parts, strict=True)

    def _flattened(self, key: str, count: int, given: Mapping[str, Any]) -> list[str]:
        """Return the keys that await a value's parts, if any. `tf.saved_model.save` numbers them x, x_1, x_2."""
        stem, _, number = key.rpartition("_")
        starts = [(key, 0), (stem, int(number))] if number.isdecimal() else [(key, 0)]
        for name, first in starts if count else ():
            others = [f"{name}_{first + step}" for step in range(1, count)]
            if all(other in self._needed and other not in given for other in others):
                return [key, *others]
        return []

    def make_callable(self, keys: tuple[str, ...]) -> Callable:
        """Return a function that takes a value for each of `keys`, in order. They are those of `dense_inputs`."""
        if not self._needed <= set(keys) <= self._feeds.keys():
            raise InvalidArgumentError(f"{self._what} takes {list(self._feeds)}, but was given {list(keys)}")
        used = [(key, self._feeds[key]) for key in keys]
        used += [(key, part) for key, each in self._outputs.items() for part in each.get("parts", [each])]
        if composite := [key for key, each in used if each["tensor"] is None]:
            hint = "If it is sparse or ragged, convert the model again."
            raise UnimplementedError(f"{self._what} has the composite tensor {composite[0]!r}. {hint}")
        names = [each["tensor"] for _, each in used]
        is_dense = not any("parts" in each for each in self._outputs.values())
        arrange = partial(_named, tuple(self._outputs)) if is_dense else partial(_assembled, self._outputs)
        return self._model.callable(names[len(keys) :], names[: len(keys)], list(keys), arrange)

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


def request_of(sides: Mapping[str, Any]) -> Request:
    """Return the tensors that a signature fetches, and those that it must be fed."""
    fetches = [part["tensor"] for part in _in_parts(sides["outputs"]).values()]
    feeds = [part["tensor"] for part in _in_parts(sides["inputs"]).values() if not part["optional"]]
    return tuple(fetches), tuple(feeds)


def _named(keys: tuple[str, ...], results: Iterator[Any]) -> dict[str, Any]:
    return dict(zip(keys, results))  # noqa: B905, as a keyword would double the time


def _assembled(outputs: Mapping[str, Any], results: Iterator[Any]) -> dict[str, Any]:
    return {
        key: put_together(each["kind"], [next(results) for _ in each["parts"]]) if "parts" in each else next(results)
        for key, each in outputs.items()
    }


def _in_parts(tensors: Mapping[str, Any]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, each in tensors.items():
        if "parts" in each:
            names = part_names(each["kind"], len(each["parts"]))
            found |= {f"{key}.{name}": part for name, part in zip(names, each["parts"], strict=False)}
        else:
            found[key] = each
    return found


def _described(tensors: Mapping[str, Any]) -> Described:
    return {
        key: (dtypes.named(each["dtype"]), None if each["shape"] is None else Shape(each["shape"]))
        for key, each in tensors.items()
    }
