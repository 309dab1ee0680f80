"""Symbols: what a lowering is given, in place of sizes, Values and arrays, while it is traced.

A symbol never gives up its example. Arithmetic and comparisons make other symbols, a branch on one leaves a condition,
and any other use raises. So whatever meets the conditions would have taken the lowering along the same path.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cached_property
from numbers import Number
from typing import Any, NoReturn

import numpy as np

from mmrt.compiler._codegen import FOLLOWED_DTYPES, PRIMITIVES, Symbol, Value
from mmrt.compiler.tracing.terms import Term, Terms, UntraceableError, example_of
from mmrt.dtypes import Array


class Tracer(Terms):
    """Makes symbols. `decisions` lists each answer that a condition has given to a lowering."""

    def __init__(self) -> None:
        super().__init__()
        self.decisions: list[Any] = []

    def compute(self, name: str, *integers: Any) -> Any:
        """Return the result of a primitive on integers, which is a Size if any of them is."""
        if not all(isinstance(each, Size | int | np.integer) for each in integers):
            raise UntraceableError
        if any(type(each) is Size for each in integers):
            return Size(self, self.pure(name, *integers))
        return PRIMITIVES[name](*integers)

    def decide(self, truth: Term) -> bool:
        answer: bool = self._symbol(self.require(truth))
        return answer

    def sizes_in(self, sequence: Term, length: int) -> list[Size]:
        return [Size(self, self.pure("pick", sequence, position, length)) for position in range(length)]

    def record(self, name: str, *arguments: Any) -> Any:
        """Note a call that may record work, and return what stands for its result."""
        return self._symbol(self.effect(name, *arguments))

    def scalar(self, number: Any) -> Any:
        return self.record("scalar", self.recorder, number)

    def constant(self, array: Any, layouts: None) -> Any:
        return self.record("constant", self.recorder, array, layouts)

    def _symbol(self, term: Term) -> Any:
        example = term.example
        if type(example) in (Value, np.ndarray):
            return TracedValue(self, term, None)
        if type(example) is int:
            return Size(self, term)
        if type(example) in (tuple, list):
            return tuple([self.record("pick", term, position, len(example)) for position in range(len(example))])
        if example is not None and type(example) not in (bool, float):
            raise UntraceableError
        self.decisions.append(example)
        return example


def _operators(name: str, neutral: int | None = None) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the methods for `size op other`, which is `size` if `other` is `neutral`, and for `other op size`."""

    def forward(size: Size, other: Any) -> Any:
        return size if type(other) is int and other == neutral else size.tracer.compute(name, size, other)

    def reflected(size: Size, other: Any) -> Any:
        return forward(size, other) if name in ("add", "multiply") else size.tracer.compute(name, other, size)

    return forward, reflected


class Size(Symbol):
    """An integer or a bool that follows from the inputs' shapes."""

    __array_ufunc__ = None
    __add__, __radd__ = _operators("add", 0)
    __sub__, __rsub__ = _operators("subtract", 0)
    __mul__, __rmul__ = _operators("multiply", 1)
    __floordiv__, __rfloordiv__ = _operators("floor_divide", 1)
    __mod__, __rmod__ = _operators("modulo")
    __lt__, __gt__ = _operators("less")

    def __init__(self, tracer: Tracer, term: Term) -> None:
        self.tracer, self.term = tracer, term

    def __neg__(self) -> Any:
        return self.tracer.compute("subtract", 0, self)

    def __bool__(self) -> bool:
        return bool(self.tracer.decide(self.term) if type(self.term.example) is bool else not self == 0)  # noqa: SIM201

    def __eq__(self, other: object) -> Any:
        return isinstance(other, Symbol | Number | np.ndarray) and self.tracer.compute("equal", self, other)

    def __ne__(self, other: object) -> Any:
        return (self == other) == 0

    def __le__(self, other: Any) -> Any:
        return (self > other) == 0

    def __ge__(self, other: Any) -> Any:
        return (self < other) == 0


def _refuse(*arguments: object, **keywords: object) -> NoReturn:
    raise UntraceableError


class TracedTensor(Symbol):
    """`expected` are the sizes that the graph's types give it, of which -1 is open. A condition holds it to them."""

    term: Term
    __array__ = __array_ufunc__ = _refuse

    def __init__(self, tracer: Tracer, term: Term, expected: Sequence[int] | None) -> None:
        self.tracer, self.term, self.expected = tracer, term, expected

    @cached_property
    def _fitted(self) -> tuple[Term | None, tuple[Any, ...]]:
        """The condition on its shape, and that shape."""
        sizes = (-1,) * example_of(self.term).ndim if self.expected is None else tuple(self.expected)
        condition = self.tracer.pure("fitting", self, sizes)
        found = self.tracer.sizes_in(condition, len(sizes))
        return condition, tuple([size if size >= 0 else symbol for size, symbol in zip(sizes, found, strict=True)])

    @property
    def shape(self) -> tuple[Any, ...]:
        condition, shape = self._fitted
        if condition is not None:
            self.tracer.require(condition)
        return shape

    @property
    def dtype(self) -> Any:
        return example_of(self.term).dtype

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Any:
        return math.prod(self.shape)

    def with_shape(self, shape: Sequence[Any]) -> Any:
        """Return this tensor, whose shape is sure to be `shape`, and so needs no condition."""
        self._fitted = None, tuple(shape)
        return self


class TracedValue(TracedTensor):
    """Stands for a Value, and has its calls. It may also stand for an array of which an op only makes a view."""

    def __getattr__(self, name: str) -> Any:
        return self.tracer.record("attribute", self, name)

    @property
    def recorder(self) -> Any:
        return self.tracer

    def padded(self, widths: Any, fill: float = 0.0) -> Any:
        return self.tracer.record("padded", self, widths, fill)

    def broadcast_to(self, shape: Any) -> Any:
        return self.tracer.record("broadcast_to", self, shape).with_shape(shape)

    def reshape(self, shape: Any) -> Any:
        return self.tracer.record("reshape", self, shape).with_shape(shape)

    def transpose(self, order: Any) -> Any:
        return self.tracer.record("transpose", self, order).with_shape([self.shape[axis] for axis in order])

    def __getitem__(self, key: Any) -> Any:
        return self.tracer.record("subscript", self, key)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.broadcast_to:
            return self.broadcast_to(args[1])
        if function is np.concatenate:
            return self.tracer.record("concatenate", self.tracer.recorder, args[0], args[1])
        return self.padded(args[1], float(kwargs["constant_values"])) if function is np.pad else _refuse()


class TracedArray(TracedTensor):
    """Stands for an array that follows from shapes. A lowering can only list it, if it is a few integers."""

    __array_function__ = __eq__ = __bool__ = _refuse
    _elements: Array | None = None

    @classmethod
    def of(cls, tracer: Tracer, elements: Array, dtype: np.dtype[Any]) -> TracedArray:
        """Return the array of these Sizes and integers, which a recipe makes only if a kernel reads it."""
        made = cls(tracer, tracer.pure("make_array", dtype.name, elements.shape, *elements.flat), elements.shape)
        made._elements = elements
        return made.with_shape(elements.shape)  # type: ignore[no-any-return]

    def elements(self) -> Array:
        """Return an array of objects. From here on, the recipe holds only for this number of them."""
        if self._elements is not None:
            return self._elements
        tracer, example = self.tracer, example_of(self.term)
        if example.dtype.name not in FOLLOWED_DTYPES:
            raise UntraceableError
        tracer.require(tracer.pure("fitting", self, example.shape))
        listed = tracer.require(tracer.pure("elements", self, example.dtype.name))
        return np.array(tracer.sizes_in(listed, example.size), object).reshape(example.shape)

    def reshape(self, *shape: Any) -> TracedArray:
        return self.of(self.tracer, self.elements().reshape(*shape), self.dtype)

    def tolist(self) -> Any:
        return self.elements().tolist()

    def item(self) -> Any:
        return self.elements().item()
