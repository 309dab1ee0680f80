"""Which of a prepared graph's float32 constants the model gave as narrow numbers, and how they follow from those."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from mmrt._core import as_results
from mmrt.dtypes import Array
from mmrt.graph.node import Node, Ref
from mmrt.ops import registry
from mmrt.ops.onnx_quantised import spread

History = Mapping[Ref, Node | Array]

HALVES = ("float16", "bfloat16")
_INTEGERS = ("int8", "uint8", "int4", "uint4", "int2", "uint2")
_LONGEST_CHAIN = 32  # of folded nodes that is followed


class Coded(NamedTuple):
    """A constant that is exactly `(codes - zeros) * scales`. All three have its shape, and as a rule are views.

    A `block` of neighbours shares each scale, or else a whole slice does. If the model packs several codes into each
    byte, `packed` is that tensor.
    """

    codes: Array
    zeros: Array
    scales: Array
    block: int = 0
    packed: Array | None = None


class _NotCodedError(Exception):
    pass


def coded(history: History, ref: Ref) -> Coded | None:
    """`history` has the node that each constant was folded from, and the arrays that those started from."""
    try:
        return _Replay(history).coded(ref, _LONGEST_CHAIN)
    except _NotCodedError:
        return None


def distinct(terms: Array) -> Array:
    """Return the array that `terms` is a broadcast view of."""
    return terms[(*(slice(None if stride else 1) for stride in terms.strides), ...)]


def _is_only(terms: Array, number: float) -> bool:
    return bool((distinct(terms) == number).all())


class _Replay:
    """Does again the part of folding that works on narrow numbers, which is cheap."""

    def __init__(self, history: History) -> None:
        self.history = history
        self.values: dict[Ref, Array] = {}

    def source(self, ref: Ref, steps_left: int) -> Node | Array:
        if ref not in self.history or not steps_left:
            raise _NotCodedError
        return self.history[ref]

    def value(self, ref: Ref, steps_left: int) -> Array:
        if isinstance(source := self.source(ref, steps_left), Node) and ref not in self.values:
            self.values[ref] = _run(source, ref, [self.value(each, steps_left - 1) for each in source.inputs])
        return self.values[ref] if isinstance(source, Node) else source

    def coded(self, ref: Ref, steps_left: int) -> Coded:
        node, steps_left = self.source(ref, steps_left), steps_left - 1
        if not isinstance(node, Node):
            return _as_it_is(node)
        if node.op == "onnx.UnpackBits":
            return _as_it_is(self.value(ref, steps_left))._replace(packed=self.value(node.inputs[0], steps_left))
        if node.op == "Cast" and node.attrs["DstT"].name != "float32":
            return _as_it_is(self.value(ref, steps_left))
        is_move = registry.view_inputs(node.op) == slice(1)
        if not (is_move or node.op in ("Cast", "Sub", "Mul", "onnx.DequantizeLinear")):
            raise _NotCodedError
        found = self.coded(node.inputs[0], steps_left)
        others = [self.value(each, steps_left) for each in node.inputs[1:]]
        if is_move and all(other.dtype.kind == "i" and other.itemsize > 1 for other in others):  # so it has no fill
            codes, zeros, scales = (_run(node, ref, [part, *others]) for part in found[:3])
            return found._replace(codes=codes, zeros=zeros, scales=scales)
        return found if node.op == "Cast" else _with_terms(found, node, others)


def _run(node: Node, ref: Ref, inputs: list[Array]) -> Array:
    result: Array = as_results(registry.create_kernel(node)(*inputs))[ref[1]]
    return result


def _as_it_is(codes: Array) -> Coded:
    if codes.dtype.name not in (*HALVES, *_INTEGERS) or not codes.size:
        raise _NotCodedError
    return Coded(codes, np.broadcast_to(np.float32(0), codes.shape), np.broadcast_to(np.float32(1), codes.shape))


def _with_terms(found: Coded, node: Node, terms: list[Array]) -> Coded:
    """Take in a node that gives integers their zero points, their scales, or both."""
    shape = found.codes.shape
    is_unscaled = found.codes.dtype.name in _INTEGERS and _is_only(found.scales, 1)
    if not is_unscaled or any(each.dtype != np.float32 for each in terms):
        raise _NotCodedError
    if node.op == "onnx.DequantizeLinear" and _is_only(found.zeros, 0):
        axis, block = node.attrs["axis"], node.attrs["block_size"]
        scales, zeros = (np.broadcast_to(spread(each, shape, axis, block), shape) for each in terms)
        return found._replace(zeros=zeros, scales=scales, block=block)
    if node.op == "Mul" and np.broadcast_shapes(shape, terms[0].shape) == shape:
        return found._replace(scales=np.broadcast_to(terms[0], shape))
    if node.op == "Sub" and np.broadcast_shapes(shape, terms[0].shape) == shape and _is_only(found.zeros, 0):
        return found._replace(zeros=np.broadcast_to(terms[0], shape))
    raise _NotCodedError
