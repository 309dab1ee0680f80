"""What a rule writes with: `emit` adds a node of mmrt's ops to the graph that is being built, and returns its Value."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt._core import MAX_RANK
from mmrt.dtypes import Array, DType
from mmrt.graph.function import Function
from mmrt.graph.model import declared
from mmrt.graph.names import node_name
from mmrt.graph.node import WRITTEN_AS, Node, Ref, Shape
from mmrt.limits import MAX_NODES, within
from mmrt.ops import registry
from mmrt.passes.inference import Dtypes, Shapes

BOOL, INT32, INT64, FLOAT32, FLOAT64 = map(dtypes.lookup, ("bool", "int32", "int64", "float32", "float64"))

_LONGEST_NAME = 200  # characters of an author's name that its nodes carry, for messages
_BUILDER: ContextVar[Builder] = ContextVar("builder")


@dataclass(frozen=True, eq=False)
class Value:
    """A tensor of the graph. With `containers`, such as ("optional", "sequence"), it holds tensors of `dtype`.

    A rule never sees a tensor's elements, since a user may feed any tensor. The passes fold what is constant.
    The arithmetic operators emit nodes, and take a Python number as a constant of this dtype.
    """

    ref: Ref
    dtype: DType
    containers: tuple[str, ...] = ()

    @property
    def rank(self) -> int | None:
        """None where it is not known before a run."""
        shape = builder().shape_of(self.ref)
        return None if shape is None else len(shape)

    @property
    def shape(self) -> Shape | None:
        """The sizes of a weight or of an input. Of any other tensor, they are all -1, which is unknown."""
        return builder().shape_of(self.ref)

    @property
    def node_dtype(self) -> DType:
        """The dtype that nodes see, to which a container is a variant."""
        return dtypes.BY_NAME["variant"] if self.containers else self.dtype

    @property
    def type_name(self) -> str:
        return " of ".join((*self.containers, self.dtype.name))

    def like(self, other: Value | float) -> Value:
        return other if isinstance(other, Value) else constant(other, self.dtype)

    def __add__(self, other: Value | float) -> Value:
        return emit("AddV2", self, self.like(other))

    def __sub__(self, other: Value | float) -> Value:
        return emit("Sub", self, self.like(other))

    def __rsub__(self, other: float) -> Value:
        return self.like(other) - self

    def __mul__(self, other: Value | float) -> Value:
        return emit("Mul", self, self.like(other))

    def __truediv__(self, other: Value | float) -> Value:
        return emit("Div", self, self.like(other))

    def __neg__(self) -> Value:
        return emit("Neg", self)


class Builder:
    """The graph that `emit` adds to, inside a `with`. New nodes go into `body`; `nodes` has those of every body."""

    def __init__(self) -> None:
        self.body: dict[str, Node] = {}
        self.nodes: dict[str, Node] = {}
        self.functions: dict[str, Function] = {}
        self._author, self._written_as = "", ""
        self._feedable: dict[Ref, Shape | None] = {}
        constants = self._constants = dict[Ref, Array]()
        self._dtypes, self._shapes = Dtypes(self.nodes, constants), Shapes(self.nodes, constants)

    def __enter__(self) -> Builder:
        self._token = _BUILDER.set(self)
        return self

    def __exit__(self, *exception: object) -> None:
        _BUILDER.reset(self._token)

    @contextmanager
    def on_behalf_of(self, name: str, op: str) -> Iterator[None]:
        """Let the nodes that are added meanwhile give this name and op in their errors."""
        before = self._author, self._written_as
        self._author, self._written_as = node_name(name[:_LONGEST_NAME]) or op, op
        try:
            yield
        finally:
            self._author, self._written_as = before

    @contextmanager
    def in_new_body(self) -> Iterator[dict[str, Node]]:
        """Gather the nodes that are added meanwhile apart, for a branch or a loop."""
        outer, self.body = self.body, {}
        try:
            yield self.body
        finally:
            self.body = outer

    def add(self, op: str, inputs: tuple[Ref, ...], attrs: dict[str, Any], is_built_in: bool = True) -> Node:
        within(len(self.nodes) + 1, MAX_NODES, "its nodes and functions expand", "nodes")
        name = f"{self._author}#{len(self.nodes)}" if is_built_in or self._author in self.nodes else self._author
        if is_built_in and op not in ("Const", "Placeholder"):
            attrs = {WRITTEN_AS: self._written_as, **attrs}
        node = self.nodes[name] = self.body[name] = Node(name, op, inputs, attrs)
        self._shapes.add(node)
        return node

    def add_constant(self, array: Array) -> Value:
        dtype = dtypes.lookup(array.dtype)
        ref = self.add("Const", (), {"value": array, "dtype": dtype}).name, 0
        self._constants[ref] = array
        return Value(ref, dtype)

    def values_of(self, node: Node) -> list[Value]:
        refs = [(node.name, port) for port in range(registry.output_count(node) or 0)]
        found = [self._dtypes.of(ref) for ref in refs]
        assert refs and all(found), f"{node.op} is no op, or does not say what it returns"
        return [Value(ref, dtype) for ref, dtype in zip(refs, found, strict=True) if dtype]

    def declare(self, value: Value) -> Value:
        """Record the dtype of a tensor whose op does not tell it, for the sake of the nodes that read it."""
        self._dtypes.declare(value.ref, value.node_dtype)
        return value

    def may_be_any(self, ref: Ref, shape: Shape | None) -> None:
        """Let rules rely on no more of a tensor than this shape, as another value is expected to be fed for it."""
        self._feedable[ref] = shape
        self._shapes.declare(ref[0], shape)

    def shape_of(self, ref: Ref) -> Shape | None:
        """Return what rules may have relied on, which a value that is fed in this tensor's place must therefore fit."""
        if ref in self._constants:
            return Shape(self._constants[ref].shape)
        if ref in self._feedable:
            return self._feedable[ref]
        if (node := self.nodes.get(ref[0])) and node.op == "Placeholder":
            return declared(node)[1]
        sizes = self._shapes.of(ref)
        return None if sizes is None else Shape([-1] * len(sizes))


def builder() -> Builder:
    return _BUILDER.get()


def emit_all(op: str, *inputs: Value | None, **attrs: Any) -> list[Value]:
    """Add a node, and return all its outputs. Inputs that are None, which must come last, are left out."""
    given = [value for value in inputs if value is not None]
    registry.require((given and all(inputs[: len(given)])) or not inputs, "it lacks an input that it needs")
    return builder().values_of(builder().add(op, tuple([value.ref for value in given]), attrs))


def emit(op: str, *inputs: Value | None, **attrs: Any) -> Value:
    """As `emit_all`, for the first output."""
    return emit_all(op, *inputs, **attrs)[0]


def constant(value: Any, dtype: DType = INT64) -> Value:
    with np.errstate(over="ignore"):
        array = np.array(value, dtype.numpy)
    array.flags.writeable = False
    return builder().add_constant(array)


def cast(x: Value, dtype: DType) -> Value:
    """Between numbers, as NumPy does it."""
    return x if x.dtype is dtype else emit("Cast", x, SrcT=x.dtype, DstT=dtype)


def widened(x: Value) -> Value:
    """Return 16-bit floats as float32, for a formula that would otherwise round after each step."""
    return cast(x, FLOAT32) if x.dtype.name in ("float16", "bfloat16") else x


def shape_of(x: Value) -> Value:
    return emit("Shape", x, out_type=INT64)


def size_along(x: Value, axis: int) -> Value:
    """Return one size of `x`, as a scalar."""
    return emit("onnx.Gather", shape_of(x), constant(axis), axis=0)


def axes_from(x: Value, first: int) -> Value:
    """Return the axes of `x` from `first` to the last."""
    registry.require(abs(first) <= MAX_RANK, f"axis {first} is out of range")
    if first < 0 or x.rank is not None:
        return constant(range(first, 0 if first < 0 else x.rank or 0))
    return emit("onnx.Range", constant(first), cast(emit("Rank", x), INT64), constant(1))


def transposed(x: Value, order: list[int] | tuple[int, ...]) -> Value:
    return x if list(order) == sorted(order) else emit("Transpose", x, constant(order))


def swapped(x: Value, first: int, second: int = -1) -> Value:
    """Exchange two axes."""
    if first == second:
        return x
    if (rank := x.rank) is None or not all(-rank <= axis < rank for axis in (first, second)):
        return emit("onnx.SwapAxes", x, first=first, second=second)
    order = list(range(rank))
    order[first], order[second] = order[second], order[first]
    return transposed(x, order)


def scalar(x: Value) -> Value:
    """Return a tensor of one element at rank 0. ONNX Runtime takes a vector wherever the standard asks for a scalar."""
    return x if x.rank == 0 else emit("Reshape", x, constant([]))
