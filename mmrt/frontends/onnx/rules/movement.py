"""Reshaping, slicing, joining and padding. What is an attribute in an early opset is an input in a later one."""

from __future__ import annotations

from mmrt.frontends.onnx.building import Value, axes_from, constant, emit, emit_all, scalar, transposed
from mmrt.frontends.onnx.rules import rule
from mmrt.ops.registry import check_choice, require

Sizes = tuple[int, ...]


def either(tensor: Value | None, attribute: Sizes | None) -> Value | None:
    return tensor if attribute is None else constant(attribute)


@rule("Identity")
def identity(x: Value) -> Value:
    return x


@rule("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    return emit("Reshape" if allowzero else "onnx.Reshape", x, shape)


@rule("Flatten")
def flatten(x: Value, *, axis: int) -> Value:
    return emit("onnx.Flatten", x, axis=axis)


@rule("Squeeze")
def squeeze(x: Value, tensor: Value | None = None, *, axes: Sizes = ()) -> Value:
    return emit("Squeeze", x, squeeze_dims=axes) if tensor is None else emit("onnx.Squeeze", x, tensor)


@rule("Unsqueeze")
def unsqueeze(x: Value, tensor: Value | None = None, *, axes: Sizes | None = None) -> Value:
    return emit("onnx.Unsqueeze", x, either(tensor, axes))


@rule("Transpose")
def transpose(x: Value, *, perm: Sizes | None = None) -> Value:
    if perm is not None:
        return emit("Transpose", x, constant(perm))
    if x.rank is not None:
        return transposed(x, [*reversed(range(x.rank))])
    return emit("Transpose", x, emit("ReverseV2", axes_from(x, 0), constant([0])))


@rule("Expand")
def expand(x: Value, shape: Value) -> Value:
    return emit("onnx.Expand", x, shape)


@rule("Tile")
def tile(x: Value, repeats: Value) -> Value:
    return emit("Tile", x, repeats)


@rule("Concat")
def concat(*parts: Value, axis: int) -> Value:
    return parts[0] if len(parts) == 1 else emit("ConcatV2", *parts, constant(axis))


@rule("Split")
def split_(
    x: Value,
    sizes: Value | None = None,
    *,
    axis: int,
    split: Sizes | None = None,
    num_outputs: int | None = None,
    outputs: tuple[bool, ...],
) -> list[Value]:
    count = len(outputs)
    require(num_outputs in (None, count), f"it has {count} outputs, but num_outputs is {num_outputs}")
    if (sizes := either(sizes, split or None)) is not None:
        return emit_all("SplitV", x, sizes, constant(axis), num_split=count)
    if num_outputs is None:
        return emit_all("Split", constant(axis), x, num_split=count)
    return emit_all("onnx.Split", x, axis=axis, num_split=count)


@rule("Slice")
def slice_(
    x: Value,
    firsts: Value | None = None,
    lasts: Value | None = None,
    along: Value | None = None,
    steps: Value | None = None,
    *,
    starts: Sizes | None = None,
    ends: Sizes | None = None,
    axes: Sizes | None = None,
) -> Value:
    along, steps = either(along, axes) or constant([]), steps or constant([])
    return emit("onnx.Slice", x, either(firsts, starts), either(lasts, ends), along, steps)


@rule("Pad")
def pad(
    x: Value,
    widths: Value | None = None,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: str,
    pads: Sizes | None = None,
    value: float | None = None,
) -> Value:
    check_choice("mode", mode, ("constant", "reflect", "edge", "wrap"))
    fill = x.like(value) if value else fill and scalar(fill)
    return emit("onnx.Pad", x, either(widths, pads), axes or constant([]), fill, mode=mode)
