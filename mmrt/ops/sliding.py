"""Ops that slide a window: convolution and pooling.

TensorFlow's many variants only parse their attributes, and are `_Convolution`, `_TransposedConvolution` or `_Pool`.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import UnimplementedError
from mmrt.ops.common import extreme, filled, integers, limits, narrow, padded, widen
from mmrt.ops.registry import Compute, Rewrite, check_choice, op, require
from mmrt.ops.windows import Pads, Sizes, Sliding, convolution_from, transposed_convolution_from

_FORMATS = ("NHWC", "NCHW", "NDHWC", "NCDHW")


def _spatial(name: str, values: Sequence[Any], data_format: str, neutral: Any) -> tuple[Any, ...]:
    """Return the spatial part of an attribute that has a value for each axis, which is `neutral` for the others."""
    rank = len(check_choice("data_format", data_format, _FORMATS))
    require(len(values) == rank, f"{name} {list(values)} must cover {rank} axes")
    if values[0] != neutral or values[data_format.index("C")] != neutral:
        raise UnimplementedError(f"{name} {list(values)} act on the batch or the channels, which is not handled")
    return tuple(value for value, axis in zip(values, data_format, strict=True) if axis not in "NC")


def spatial_sizes(name: str, sizes: Sizes, data_format: str) -> Sizes:
    require(all(type(size) is int and size > 0 for size in sizes), f"{name} {list(sizes)} must all be positive")
    return _spatial(name, sizes, data_format, 1)


def parse_sliding(data_format: str, padding: str, strides: Sizes, dilations: Sizes = (), pads: Sizes = ()) -> Sliding:
    """Read TensorFlow's attributes, which cover the batch and the channels too. `pads` is `explicit_paddings`."""
    strides = spatial_sizes("strides", strides, data_format)
    dilations = spatial_sizes("dilations", dilations, data_format) if dilations else (1,) * len(strides)
    if padding == "EXPLICIT" and all(type(width) is int and width >= 0 for width in pads):
        widths = _spatial("explicit_paddings", list(zip(pads[::2], pads[1::2], strict=True)), data_format, (0, 0))
        return Sliding(strides, dilations, widths, data_format[1] == "C")
    require(padding in ("SAME", "VALID") and not pads, f"padding {padding!r} with {list(pads)} is not valid")
    return Sliding(strides, dilations, None if padding == "SAME" else ((0, 0),) * len(strides), data_format[1] == "C")


def _taps(sliding: Sliding, x: Array, window: Sizes, outputs: Sizes) -> Iterator[tuple[Sizes, Array]]:
    """Yield each position in the window, with a view of the input elements that it meets."""
    for tap in np.ndindex(window) if x.size and 0 not in outputs else ():  # or the window may be of any size
        steps = zip(tap, sliding.dilations, sliding.strides, outputs, strict=True)
        yield tap, x[(slice(None), *(slice(t * d, t * d + n * s, s) for t, d, s, n in steps))]


def _pad(x: Array, pads: Pads, value: Any = None) -> Array:
    return padded(x, ((0, 0), *pads, (0, 0)), value)


def _taps_inside(
    sliding: Sliding, x: Array, window: Sizes, outputs: Sizes, pads: Pads
) -> Iterator[tuple[Sizes, Array, Array]]:
    """As `_taps`, with the number of each pixel that is met, which is -1 in the padding."""
    numbers = _pad(np.arange(math.prod(x.shape[1:-1])).reshape(1, *x.shape[1:-1], 1), pads, -1)
    if not x.size:
        return
    both = (_taps(sliding, each, window, outputs) for each in (_pad(x, pads), numbers))
    for (tap, part), (_, inside) in zip(*both, strict=True):
        yield tap, part, inside


def _convolve(sliding: Sliding, given: Array, filters: Array, depthwise: bool) -> Array:
    x, w = widen(given), widen(filters)
    depth, count = w.shape[-2:]
    groups = x.shape[-1] // depth
    outputs, pads = sliding.fit(x.shape[1:-1], w.shape[:-2])
    result = np.zeros((len(x), *outputs, groups, count // groups), x.dtype)
    for tap, part in _taps(sliding, _pad(x, pads), w.shape[:-2], outputs):
        if depth == 1:
            result += part[..., None] * w[tap].reshape(groups, -1)
        else:
            rows = part.reshape(-1, groups, depth).swapaxes(0, 1)
            result += (rows @ w[tap].reshape(depth, groups, -1).swapaxes(0, 1)).swapaxes(0, 1).reshape(result.shape)
    return narrow(result.reshape(len(x), *outputs, count), given)


op("_Convolution")(convolution_from(_convolve))


@op("Conv")
def conv(
    *,
    strides: Sizes,
    padding: str,
    explicit_paddings: Sizes = (),
    data_format: str = "CHANNELS_LAST",
    dilations: Sizes = (),
    batch_dims: int = 1,
    groups: int = 1,
) -> Compute:
    axes = {4: "HW", 5: "DHW"}.get(len(strides))
    if axes is None or data_format not in ("CHANNELS_LAST", "CHANNELS_FIRST"):
        raise UnimplementedError(f"its data_format {data_format!r} over {len(strides) - 2} axes is not handled")
    layout = f"N{axes}C" if data_format == "CHANNELS_LAST" else f"NC{axes}"
    sliding = parse_sliding(layout, padding, strides, dilations, explicit_paddings)
    return Rewrite("_Convolution", sliding=sliding, groups=groups, batch_dims=batch_dims)


def overlap_add(sliding: Sliding, window: Sizes, inputs: Sizes, cuts: Sizes, result: Array, part_at: Compute) -> Array:
    """Add the images `part_at(tap)`, of the sizes `inputs`, each to the pixels of `result` that its tap meets."""
    along_axes = zip(inputs, window, sliding.strides, sliding.dilations, cuts, result.shape[1:-1], strict=True)
    pads = tuple(
        [(cut, max((n - 1) * s + (taps - 1) * d + 1 - cut - size, 0)) for n, taps, s, d, cut, size in along_axes]
    )
    whole = _pad(result, pads)
    for tap, part in _taps(sliding, whole, window, inputs):
        part += part_at(tap)
    return whole[(slice(None), *(slice(cut, cut + size) for cut, size in zip(cuts, result.shape[1:-1], strict=True)))]


def _spread(sliding: Sliding, given: Array, filters: Array, shape: Sizes, cuts: Sizes) -> Array:
    y, w, channels = widen(given), widen(filters), shape[-1]
    depth, count = w.shape[-2:]
    groups = channels // depth
    rows = y.reshape(-1, groups, count // groups).swapaxes(0, 1)

    def part_at(tap: Sizes) -> Any:
        if count == channels == groups:
            return y * w[tap]
        return (rows @ w[tap].T.reshape(groups, -1, depth)).swapaxes(0, 1).reshape(*y.shape[:-1], channels)

    return narrow(overlap_add(sliding, w.shape[:-2], y.shape[1:-1], cuts, np.zeros(shape, y.dtype), part_at), given)


op("_TransposedConvolution")(transposed_convolution_from(_spread))


def _convolution_variant(name: str, canonical: str, default_format: str, depthwise: bool = False) -> None:
    @op(name)
    def build(
        *,
        strides: Sizes,
        padding: str,
        dilations: Sizes = (),
        explicit_paddings: Sizes = (),
        data_format: str = default_format,
    ) -> Compute:
        sliding = parse_sliding(data_format, padding, strides, dilations, explicit_paddings)
        return Rewrite(canonical, sliding=sliding, depthwise=depthwise)


_convolution_variant("Conv2D", "_Convolution", "NHWC")
_convolution_variant("Conv3D", "_Convolution", "NDHWC")
_convolution_variant("DepthwiseConv2dNative", "_Convolution", "NHWC", depthwise=True)
_convolution_variant("Conv2DBackpropInput", "_TransposedConvolution", "NHWC")
_convolution_variant("Conv3DBackpropInputV2", "_TransposedConvolution", "NDHWC")
_convolution_variant("DepthwiseConv2dNativeBackpropInput", "_TransposedConvolution", "NHWC", depthwise=True)


@op("Dilation2D")
def dilation_2d(*, strides: Sizes, rates: Sizes, padding: str) -> Compute:
    sliding = parse_sliding("NHWC", padding, strides, rates)

    def compute(x: Array, filters: Array) -> Array:
        require(x.ndim == 4 and filters.shape[2:] == x.shape[3:], "the input and the filter differ in their channels")
        outputs, pads = sliding.fit(x.shape[1:3], filters.shape[:2])
        result = filled((len(x), *outputs, x.shape[3]), limits(x.dtype).min, x.dtype)
        for tap, part, inside in _taps_inside(sliding, x, filters.shape[:2], outputs, pads):
            np.fmax(result, part + filters[tap], out=result, where=inside >= 0)
        return result

    return compute


def _fold(sliding: Sliding, x: Array, window: Sizes, combine: np.ufunc, neutral: Any) -> Array:
    outputs, pads = sliding.fit(x.shape[1:-1], window)
    result = filled((len(x), *outputs, x.shape[-1]), neutral, x.dtype)
    # With `ceil_mode`, a window may be far larger than the image. Its taps that never meet that are left out.
    useful, widths = [], []
    for axis, (size, (before, after)) in enumerate(zip(x.shape[1:-1], pads, strict=True)):
        useful.append(min(window[axis], -(-(before + size) // sliding.dilations[axis])))
        widths.append((before, max(after - (window[axis] - useful[-1]) * sliding.dilations[axis], 0)))
    for _, part in _taps(sliding, _pad(x, tuple(widths), neutral), tuple(useful), outputs):
        combine(result, part, out=result)
    return result


@op("_Pool")
def pool(*, sliding: Sliding, window: Sizes, average: bool, divisor: str = "inside", is_finite: bool = True) -> Compute:
    """An average divides by the count of a window's pixels "inside" the image, or the "padded" one, or by "one".

    A maximum passes over NaN. One that `is_finite`, as TensorFlow's is, is never below the lowest finite value.
    """
    check_choice("divisor", divisor, ("inside", "padded", "one"))

    def compute(given: Array) -> Array:
        x = widen(sliding.to_channels_last(given))
        if not average:
            result = _fold(sliding, x, window, np.fmax, limits(given.dtype).min if is_finite else extreme(x, -1))
        else:
            result = _fold(sliding, x, window, np.add, 0)
            if divisor != "one":
                result = result / _counts(sliding, x.shape[1:-1], window, divisor == "padded").astype(x.dtype)
        return narrow(sliding.from_channels_last(result), given)

    return compute


def _counts(sliding: Sliding, sizes: Sizes, window: Sizes, counts_padding: bool) -> Array:
    """Return how many pixels each window covers. One that covers none has a mean of 0."""
    outputs, pads = sliding.fit(sizes, window)
    counts, counted = np.ones((), np.int64), sliding.counted_pads(pads) if counts_padding else ((0, 0),) * len(pads)
    for axis, (before, after) in enumerate(counted):
        starts = np.arange(outputs[axis]) * sliding.strides[axis] - pads[axis][0]
        first, end = (-((starts - edge) // sliding.dilations[axis]) for edge in (-before, sizes[axis] + after))
        counts = counts[..., None] * (end.clip(0, window[axis]) - first.clip(0, window[axis]))
    return counts.clip(1)[..., None]


def max_with_pixels(sliding: Sliding, x: Array, window: Sizes, dtype: Any = np.int64) -> tuple[Array, Array]:
    """Max-pool channels-last images. Also return the number of the pixel at which each maximum is first met."""
    outputs, pads = sliding.fit(x.shape[1:-1], window)
    best = np.zeros((len(x), *outputs, x.shape[-1]), x.dtype)
    pixels = filled(best.shape, -1, np.dtype(dtype))
    for _, part, inside in _taps_inside(sliding, x, window, outputs, pads):
        better = (inside >= 0) & ((part > best) | (pixels < 0))
        best, pixels = np.where(better, part, best), np.where(better, inside, pixels)
    return best, pixels


def _pooling(average: bool, ksize: Sizes, strides: Sizes, padding: str, data_format: str, pads: Sizes = ()) -> Compute:
    sliding = parse_sliding(data_format, padding, strides, (), pads)
    return Rewrite("_Pool", sliding=sliding, window=spatial_sizes("ksize", ksize, data_format), average=average)


def _channel_pooling(ksize: Sizes, strides: Sizes) -> Compute:
    require(ksize == strides == (1, 1, 1, ksize[-1]), "a window over channels must equal its stride, and cover no more")

    def compute(x: Array) -> Any:
        require(x.ndim == 4 and x.shape[3] % ksize[3] == 0, f"windows of {ksize[3]} do not divide {list(x.shape)}")
        best = x[..., :: ksize[3]]
        for start in range(1, ksize[3]):  # as in TensorFlow, NaN stays only if it comes first
            part = x[..., start :: ksize[3]]
            best = np.where(part > best, part, best)
        return best

    return compute


@op("MaxPool")
def max_pool(
    *, ksize: Sizes, strides: Sizes, padding: str, explicit_paddings: Sizes = (), data_format: str = "NHWC"
) -> Compute:
    if data_format == "NHWC" and ksize[-1] > 1 and not explicit_paddings:
        return _channel_pooling(ksize, strides)
    return _pooling(False, ksize, strides, padding, data_format, explicit_paddings)


@op("MaxPoolV2")
def max_pool_v2(*, padding: str, data_format: str = "NHWC") -> Compute:
    return lambda x, ksize, strides: max_pool(
        ksize=tuple(integers(ksize)), strides=tuple(integers(strides)), padding=padding, data_format=data_format
    )(x)


@op("MaxPoolWithArgmax", returns="output:T argmax:Targmax")
def max_pool_with_argmax(
    *, ksize: Sizes, strides: Sizes, padding: str, Targmax: Any = np.int64, include_batch_in_index: bool = False
) -> Compute:
    sliding = parse_sliding("NHWC", padding, strides)
    window = spatial_sizes("ksize", ksize, "NHWC")

    def compute(x: Array) -> tuple[Array, Array]:
        batch, height, width, channels = sliding.to_channels_last(x).shape
        best, pixels = max_with_pixels(sliding, x, window, Targmax)
        if include_batch_in_index:
            pixels += np.arange(batch).reshape(-1, 1, 1, 1) * (height * width)
        return best, (pixels * channels + np.arange(channels)).astype(Targmax, copy=False)

    return compute


def _pool_variant(name: str, default_format: str, average: bool) -> None:
    @op(name)
    def build(*, ksize: Sizes, strides: Sizes, padding: str, data_format: str = default_format) -> Compute:
        return _pooling(average, ksize, strides, padding, data_format)


_pool_variant("AvgPool", "NHWC", average=True)
_pool_variant("AvgPool3D", "NDHWC", average=True)
_pool_variant("MaxPool3D", "NDHWC", average=False)


@op("_FullShape", returns="int32")
def full_shape(*, window: Sizes = (1, 1)) -> Compute:
    """The height and width, as an image's shape, of broadcasting images together and sliding a VALID window over that.

    It raises what the ops would have, had a stride not been moved above them.
    """
    sliding = parse_sliding("NHWC", "VALID", (1, 1, 1, 1))

    def compute(*shapes: Array) -> Array:
        require(all(shape.shape == (4,) for shape in shapes), "an image must have rank 4")
        sizes = [tuple(integers(shape)[1:3]) for shape in shapes]
        agree = all(len(set(along_axis) - {1}) <= 1 for along_axis in zip(*sizes, strict=True))
        require(
            agree, f"images of sizes {' and '.join(str(list(each)) for each in sizes)} cannot be broadcast together"
        )
        outputs, _ = sliding.fit(np.broadcast_shapes(*sizes), window)
        return np.array((1, *outputs, 1), np.int32)

    return compute
