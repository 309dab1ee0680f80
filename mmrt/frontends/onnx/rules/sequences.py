"""Sequences, which are TensorLists, and optionals."""

from __future__ import annotations

from dataclasses import replace

from mmrt.dtypes import DType
from mmrt.frontends.onnx.building import BOOL, INT64, Value, cast, constant, emit
from mmrt.frontends.onnx.declarations import Declared
from mmrt.frontends.onnx.model import dtype_of
from mmrt.frontends.onnx.rules import rule
from mmrt.ops.registry import require


def _sequence_of(dtype: DType, made: Value) -> Value:
    return Value(made.ref, dtype, ("sequence",))


@rule("SequenceEmpty")
def sequence_empty(*, dtype: int = 1) -> Value:
    return _sequence_of(dtype_of(dtype), emit("onnx.Sequence"))


@rule("SequenceConstruct")
def sequence_construct(*items: Value) -> Value:
    return _sequence_of(items[0].dtype, emit("onnx.Sequence", *items))


@rule("SequenceInsert")
def sequence_insert(sequence: Value, item: Value, position: Value | None = None) -> Value:
    require(item.dtype is sequence.dtype, f"a {sequence.type_name} cannot take {item.type_name}")
    return _sequence_of(item.dtype, emit("onnx.SequenceInsert", sequence, item, position))


@rule("SequenceErase")
def sequence_erase(sequence: Value, position: Value | None = None) -> Value:
    return _sequence_of(sequence.dtype, emit("onnx.SequenceErase", sequence, position or constant(-1)))


@rule("SequenceAt")
def sequence_at(sequence: Value, position: Value) -> Value:
    return emit("onnx.SequenceAt", sequence, position, dtype=sequence.dtype)


@rule("SequenceLength")
def sequence_length(sequence: Value) -> Value:
    return cast(emit("TensorListLength", sequence), INT64)


@rule("SplitToSequence")
def split_to_sequence(x: Value, split: Value | None = None, *, axis: int, keepdims: int) -> Value:
    return _sequence_of(x.dtype, emit("onnx.SplitToSequence", x, split, axis=axis, keep_dims=bool(keepdims)))


@rule("ConcatFromSequence")
def concat_from_sequence(sequence: Value, *, axis: int, new_axis: int) -> Value:
    return emit("onnx.Stack" if new_axis else "onnx.Concat", sequence, dtype=sequence.dtype, axis=axis)


def _is_optional(x: Value) -> bool:
    return x.containers[:1] == ("optional",)


@rule("Optional")
def optional(x: Value | None = None, *, type: Declared | None = None) -> Value:
    held = x or type
    require(held is not None, "it needs an input or a type")
    assert held is not None
    made = emit("OptionalFromValue", x) if x else emit("OptionalNone")
    return Value(made.ref, held.dtype, ("optional", *held.containers))


@rule("OptionalHasElement")
def optional_has_element(x: Value | None = None) -> Value:
    return emit("OptionalHasValue", x) if x and _is_optional(x) else constant(x is not None, BOOL)


@rule("OptionalGetElement")
def optional_get_element(x: Value) -> Value:
    if not _is_optional(x):
        return x
    held = replace(x, containers=x.containers[1:])
    return replace(held, ref=emit("OptionalGetValue", x, output_types=(held.node_dtype,), output_shapes=(None,)).ref)
