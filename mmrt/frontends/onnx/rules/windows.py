"""Convolutions and pools. Each is a channels-last op between two transposes, which a pass then cancels."""

from __future__ import annotations

from math import prod
from typing import Any

from mmrt.errors import UnimplementedError
from mmrt.frontends.onnx.building import (
    Value,
    axes_from,
    cast,
    constant,
    emit,
    shape_of,
    size_along,
    transposed,
    widened,
)
from mmrt.frontends.onnx.rules import rule, with_attributes_of
from mmrt.frontends.onnx.rules.reductions import reduced
from mmrt.ops.registry import check_choice, require
from mmrt.ops.windows import Sizes, Sliding


def to_channels_last(x: Value, rank: int) -> Value:
    """`rank` counts the spatial axes."""
    return transposed(x, (0, *range(2, rank + 2), 1))


def to_channels_first(x: Value, rank: int) -> Value:
    return transposed(x, (0, rank + 1, *range(1, rank + 1)))


def spatial_rank(x: Value, w: Value, kernel_shape: Sizes, *per_axis: Sizes) -> int:
    """Also check `kernel_shape`, as far as the weights' shape is known."""
    if kernel_shape and w.shape is not None:
        window = w.shape[2:]
        agrees = len(window) == len(kernel_shape) and all(
            a in (b, -1) for a, b in zip(window, kernel_shape, strict=True)
        )
        require(agrees, f"kernel_shape {list(kernel_shape)} is not that of weights of shape {list(w.shape)}")
    ranks = [each.rank - 2 for each in (w, x) if each.rank is not None]
    ranks += [len(each) for each in (kernel_shape, *per_axis) if each]
    if not ranks:
        raise UnimplementedError("neither its inputs' declared shapes nor its attributes give its rank")
    return ranks[0]


def filters_of(w: Value, rank: int) -> Value:
    """Return ONNX's weights as the canonical ops take them, with the window first."""
    return transposed(w, (*range(2, rank + 2), 1, 0))


def sliding_of(
    x: Value,
    w: Value,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Sliding:
    """Parse the attributes that give a convolution's window."""
    rank = spatial_rank(x, w, kernel_shape, strides, dilations, pads[::2])
    return Sliding.of_onnx(rank, strides, dilations, pads, auto_pad)


@rule("Conv")
@with_attributes_of(sliding_of)
def conv(x: Value, w: Value, bias: Value | None = None, *, group: int = 1, **window: Any) -> Value:
    rank = (sliding := sliding_of(x, w, **window)).rank
    y = emit("_Convolution", to_channels_last(x, rank), filters_of(w, rank), sliding=sliding, groups=group)
    return to_channels_first(y if bias is None else emit("BiasAdd", y, bias), rank)


@rule("CausalConvWithState", "com.microsoft::CausalConvWithState")
def causal_conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: str = "none",
    dilation: int = 1,
    ndim: int = 1,
) -> list[Value]:
    """A depthwise convolution of a signal that follows `past`, or zeros. Also return the next step's past."""
    if ndim != 1:
        raise UnimplementedError(f"its attribute ndim={ndim} is not handled")
    if past is None:
        history = (size_along(w, 2) - 1) * dilation
        whole = emit("onnx.Pad", x, emit("Pack", history, constant(0)), constant([2]), mode="constant")
    else:
        whole = emit("ConcatV2", past, x, constant(2))
    sliding = Sliding.of_onnx(1, dilations=(dilation,))
    filters = transposed(w, (2, 0, 1))
    y = emit("_Convolution", to_channels_last(whole, 1), filters, sliding=sliding, depthwise=True)
    y = widened(y if bias is None else emit("BiasAdd", y, bias))
    if check_choice("activation", activation, ("none", "silu", "swish")) != "none":
        y = y * emit("Sigmoid", y)
    start, end = (emit("Pack", size_along(each, 2)) for each in (x, whole))
    return [to_channels_first(cast(y, x.dtype), 1), emit("onnx.Slice", whole, start, end, constant([2]), constant([]))]


@rule("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offsets: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    dilations: Sizes = (),
    group: int,
    kernel_shape: Sizes = (),
    offset_group: int,
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    """It is a convolution of one tap, over what the moved taps meet."""
    rank = spatial_rank(x, w, kernel_shape, strides, dilations, pads[::2])
    require(offset_group > 0, f"offset_group is {offset_group}, which is not positive")
    moves = [to_channels_last(each, rank) for each in (offsets, mask) if each]
    sliding = Sliding.of_onnx(rank, strides, dilations, pads)
    met = emit(
        "onnx.DeformedWindows", to_channels_last(x, rank), shape_of(w), *moves, sliding=sliding, groups=offset_group
    )
    flat = emit("onnx.Reshape", w, constant([0, -1, *[1] * rank]))
    return conv(to_channels_first(met, rank), flat, bias, group=group)


@rule("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    rank = spatial_rank(x, w, kernel_shape, strides, dilations, pads[::2], output_padding)
    sliding, extra = Sliding.of_onnx(rank, strides, dilations, pads, auto_pad), output_padding or (0,) * rank
    require(len(extra) == rank and min(extra) >= 0, f"output_padding {list(extra)} must be {rank} widths")
    require(len(output_shape) in (0, rank, rank + 2), f"output_shape {list(output_shape)} must be {rank} sizes")
    if output_shape:
        sliding = sliding._replace(pads=None, extra_pad_first=auto_pad != "SAME_UPPER")
    inputs = constant(output_shape[-rank:]), filters_of(w, rank), to_channels_last(x, rank)
    y = emit("_TransposedConvolution", *inputs, sliding=sliding, groups=group, output_padding=extra)
    return to_channels_first(y if bias is None else emit("BiasAdd", y, bias), rank)


def _pool_sliding(
    window: Sizes, strides: Sizes, dilations: Sizes, pads: Sizes, auto_pad: str, ceil_mode: int
) -> Sliding:
    require(min(window, default=0) > 0, f"kernel_shape {list(window)} must be positive")
    sliding = Sliding.of_onnx(len(window), strides, dilations, pads, auto_pad)
    return sliding._replace(
        ceil_mode=bool(ceil_mode) and sliding.pads is not None, keeps_one=True
    )  # as in ONNX Runtime


def _pool(x: Value, sliding: Sliding, window: Sizes, **attrs: object) -> Value:
    y = emit("_Pool", to_channels_last(x, sliding.rank), sliding=sliding, window=window, **attrs)
    return to_channels_first(y, sliding.rank)


@rule("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    storage_order: int = 0,
    strides: Sizes = (),
    outputs: tuple[bool, ...] = (True,),
) -> list[Value]:
    sliding = _pool_sliding(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    y = _pool(x, sliding, kernel_shape, average=False, is_finite=False)
    if not any(outputs[1:]):
        return [y]
    sliding = sliding._replace(channels_first=True)
    return [y, emit("onnx.MaxPoolIndices", x, sliding=sliding, window=kernel_shape, column_major=bool(storage_order))]


@rule("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Sizes,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    sliding = _pool_sliding(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if count_include_pad and sliding.ceil_mode and max(sliding.dilations) > 1 and not any(pads):
        # The standard counts all of such a window, and ONNX Runtime only what is inside. No exporter writes one.
        return cast(_pool(widened(x), sliding, kernel_shape, average=True, divisor="one") / prod(kernel_shape), x.dtype)
    return _pool(x, sliding, kernel_shape, average=True, divisor="padded" if count_include_pad else "inside")


def _powers(x: Value, p: float) -> Value:
    require(p > 0, f"p is {p}, which is not positive")
    x = widened(x)
    return emit("Square", x) if p == 2 else emit("Pow", emit("Abs", x), x.like(p))


def _root(x: Value, p: float) -> Value:
    return emit("Sqrt", x) if p == 2 else emit("Pow", x, x.like(1 / p))


@rule("LpPool")
def lp_pool(
    x: Value,
    *,
    kernel_shape: Sizes,
    p: float,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    sliding = _pool_sliding(kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    return cast(_root(_pool(_powers(x, p), sliding, kernel_shape, average=True, divisor="one"), p), x.dtype)


@rule("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    return reduced("Mean", x, axes_from(x, 2))


@rule("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return reduced("Max", x, axes_from(x, 2))


@rule("GlobalLpPool")
def global_lp_pool(x: Value, *, p: float) -> Value:
    return cast(_root(reduced("Sum", _powers(x, p), axes_from(x, 2)), p), x.dtype)


@rule("MaxUnpool")
def max_unpool(
    x: Value, indices: Value, shape: Value | None = None, *, kernel_shape: Sizes, pads: Sizes = (), strides: Sizes = ()
) -> Value:
    sliding = _pool_sliding(kernel_shape, strides, (), pads, "NOTSET", 0)._replace(channels_first=True)
    return emit("onnx.MaxUnpool", x, indices, shape, sliding=sliding, window=kernel_shape)


@rule("Col2Im")
def columns_to_image(
    x: Value, image_shape: Value, block_shape: Value, *, dilations: Sizes = (), pads: Sizes = (), strides: Sizes = ()
) -> Value:
    return emit("onnx.Col2Im", x, image_shape, block_shape, strides=strides, dilations=dilations, pads=pads)
