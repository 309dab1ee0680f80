"""Picking and replacing elements by index, by condition or by rank. An index may count from the end."""

from __future__ import annotations

from mmrt.frontends.onnx.building import (
    INT64,
    Value,
    cast,
    constant,
    emit,
    emit_all,
    scalar,
    size_along,
    swapped,
    transposed,
)
from mmrt.frontends.onnx.rules import rule
from mmrt.ops.registry import check_choice

_REDUCTIONS = ("none", "add", "mul", "max", "min", "mean")


@rule("Gather")
def gather(x: Value, indices: Value, *, axis: int) -> Value:
    return emit("onnx.Gather", x, indices, axis=axis)


@rule("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int) -> Value:
    return emit("onnx.GatherElements", x, indices, axis=axis)


@rule("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    return emit("onnx.GatherND", x, indices, batch_dims=batch_dims)


@rule("Scatter", "ScatterElements")
def scatter_elements(x: Value, indices: Value, updates: Value, *, axis: int, reduction: str = "none") -> Value:
    reduction = check_choice("reduction", reduction, _REDUCTIONS)
    return emit("onnx.ScatterElements", x, indices, updates, axis=axis, reduction=reduction)


@rule("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: str = "none") -> Value:
    return emit("onnx.ScatterND", x, indices, updates, reduction=check_choice("reduction", reduction, _REDUCTIONS))


@rule("TensorScatter")
def tensor_scatter(cache: Value, update: Value, starts: Value | None = None, *, axis: int, mode: str) -> Value:
    wraps = check_choice("mode", mode, ("linear", "circular")) == "circular"
    return emit("onnx.TensorScatter", cache, update, starts, axis=axis, wraps=wraps)


@rule("NonZero")
def non_zero(x: Value) -> Value:
    return transposed(emit("Where", x), (1, 0))


@rule("Compress")
def compress(x: Value, condition: Value, *, axis: int | None = None) -> Value:
    flat = constant([-1])
    kept = emit("Reshape", emit("Where", condition), flat)
    return gather(emit("Reshape", x, flat) if axis is None else x, kept, axis=axis or 0)


@rule("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, axis: int) -> Value:
    indices, depth = cast(indices, INT64), scalar(cast(depth, INT64))
    indices = emit("SelectV2", emit("Less", indices, constant(0)), indices + depth, indices)
    off, on = emit_all("Unpack", values, num=2)
    return emit("OneHot", indices, depth, on, off, axis=axis)


@rule("Trilu", "com.microsoft::Trilu")
def trilu(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    return emit("onnx.Trilu", x, k or constant(0), upper=bool(upper))


@rule("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: int, time_axis: int) -> Value:
    return emit("ReverseSequence", x, lengths, batch_dim=batch_axis, seq_dim=time_axis)


@rule("TopK")
def top_k(
    x: Value, count: Value | None = None, *, axis: int, k: int = 0, largest: int = 1, sorted: int = 1
) -> list[Value]:
    """It always sorts, which is one of the orders that `sorted=0` allows."""

    def ranked(keys: Value) -> Value:
        return keys if largest else emit("Invert" if x.dtype.numpy.kind in "iu" else "Neg", keys)

    values, indices = emit_all("TopKV2", ranked(swapped(x, axis)), count or constant(k), index_type=INT64)
    return [swapped(ranked(values), axis), swapped(indices, axis)]


@rule("Unique")
def unique(x: Value, *, sorted: int, axis: int | None = None) -> list[Value]:
    x = emit("Reshape", x, constant([-1])) if axis is None else x
    return emit_all("onnx.Unique", x, axis=axis or 0, in_order=bool(sorted))


def _position(op: str, x: Value, axis: int, keepdims: int, last: int) -> Value:
    at = constant(axis)
    found = emit(op, emit("ReverseV2", x, at) if last else x, at, output_type=INT64)
    found = size_along(x, axis) - 1 - found if last else found
    return emit("ExpandDims", found, at) if keepdims else found


@rule("ArgMax")
def arg_max(x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
    return _position("ArgMax", x, axis, keepdims, select_last_index)


@rule("ArgMin")
def arg_min(x: Value, *, axis: int, keepdims: int, select_last_index: int = 0) -> Value:
    return _position("ArgMin", x, axis, keepdims, select_last_index)
