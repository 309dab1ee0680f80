"""Lowerings of convolutions and pooling: onto the GEMM, Winograd's transform and the window."""

from __future__ import annotations

from math import prod

from mmrt.compiler._codegen import PANEL, Value, apply, convolve, expect, stored_filters, window, winograd
from mmrt.ops.registry import Compute
from mmrt.ops.windows import Pads, Sizes, Sliding, convolution_from

# Pads a filter. The GEMM skips it where the input is not finite. Adding 0 to the true weights makes their zeros +0.
FILLER = -0.0
# Winograd's larger patches multiply less but read more weights. These are the output widths from which each pays.
LEAST_WIDTH_FOR_PATCH = {4: 11, 2: 6}


def pixel_packed_key(stride: int) -> str:
    return f"pixel-packed {stride}"


def pixel_packed_shape(filters: Sizes, stride: int) -> Sizes:
    """Return the shape of filters that give a panel's worth of neighbouring pixels at once."""
    *taps, width, depth, count = filters
    pixels = max(PANEL // count, 1)
    return (*taps, width + (pixels - 1) * stride, depth, pixels * count)


def _zero_border(x: Value, pads: Pads) -> tuple[Value, Pads]:
    """Take a spatial border of zeros off `x`, and add it to `pads`."""
    if x.source is not None and x.fill == 0 and not any((*x.widths[0], *x.widths[-1])):
        return x.source, tuple([(a + c, b + d) for (a, b), (c, d) in zip(pads, x.widths[1:-1], strict=True)])
    return x, pads


def _pixel_packed(x: Value, w: Value, strides: Sizes, pads: Pads, outputs: Sizes) -> Value | None:
    """Convolve to so few channels that a vector would be mostly empty, if the package has filters to fill it."""
    wide = stored_filters(w, pixel_packed_key(strides[-1]), pixel_packed_shape(w.shape, strides[-1]))
    if wide is None or outputs[-1] < (pixels := wide.shape[-1] // w.shape[-1]):
        return None
    columns, stride = -(-outputs[-1] // pixels), strides[-1] * pixels
    before, after = pads[-1]
    reach = (columns - 1) * stride + wide.shape[-3]
    pads = (*pads[:-1], (before, max(after, reach - before - x.shape[-2])))
    out = _direct(x, wide, (*strides[:-1], stride), (1,) * len(strides), pads, (*outputs[:-1], columns), True)
    return out.reshape((*out.shape[:-2], columns * pixels, w.shape[-1]))[..., : outputs[-1], :]


def _direct(
    x: Value, w: Value, strides: Sizes, dilations: Sizes, pads: Pads, outputs: Sizes, has_filler: bool
) -> Value:
    x = x.padded(((0, 0), *pads, (0, 0))) if any(map(any, pads)) else x
    return convolve(x, w, strides, dilations, outputs, has_filler)


def convolution(sliding: Sliding, x: Value, w: Value, depthwise: bool, has_filler: bool = False) -> Value:
    """Convolve channels-last images, by the quickest step that suits them and whose weights the package has."""
    strides, dilations, channels = sliding.strides, sliding.dilations, x.shape[-1]
    taps, (depth, count) = w.shape[:-2], w.shape[-2:]
    outputs, pads = sliding.fit(x.shape[1:-1], taps)
    if depthwise and count > channels:  # each channel is repeated for each of its filters
        x = x.reshape((*x.shape, 1)).broadcast_to((*x.shape, count // channels)).reshape((*x.shape[:-1], count))
    x, pads = _zero_border(x, pads)
    has_filter_per_channel = depth == 1 < channels == count  # as Keras writes ConvNeXt's depthwise convolutions
    out = None
    if (depthwise or has_filter_per_channel) and sliding.rank == 2:
        out = window("depthwise", x, w, taps, strides, dilations, pads, outputs)
    elif depth == channels and max(dilations) == 1:
        if count < PANEL:
            out = _pixel_packed(x, w, strides, pads, outputs)
        elif (*taps, *strides) == (3, 3, 1, 1):
            best, other = (4, 2) if outputs[-1] >= LEAST_WIDTH_FOR_PATCH[4] else (2, 4)
            out = winograd(x, w, best, pads, outputs) or winograd(x, w, other, pads, outputs)
    return out or _direct(x, w, strides, dilations, pads, outputs, has_filler)


def _pool_images(kind: str, x: Value, taps: Sizes, strides: Sizes, pads: Pads, outputs: Sizes) -> Value:
    """Pool channels-last images. A volume is pooled plane by plane, and then across its planes."""
    is_padded = any(map(any, pads))
    if len(taps) == 3 and kind == "mean":  # a mean of means would be rounded twice
        ones = x.recorder.scalar(1).broadcast_to((1, *x.shape[1:-1], 1))
        counts = _pool_images("sum", ones, taps, strides, pads, outputs) if is_padded else float(prod(taps))
        return apply("div", _pool_images("sum", x, taps, strides, pads, outputs), counts)
    if len(taps) == 3:
        batch, depth, *plane = x.shape
        planes = _pool_images(kind, x.reshape((batch * depth, *plane)), taps[1:], strides[1:], pads[1:], outputs[1:])
        pixels = prod(outputs[1:])
        rows = planes.reshape((batch, depth, pixels, plane[-1]))
        out = _pool_images(kind, rows, (taps[0], 1), (strides[0], 1), (pads[0], (0, 0)), (outputs[0], pixels))
        return out.reshape((batch, *outputs, plane[-1]))
    if kind != "max pool" and taps == (1, 1) and not is_padded:
        return x[:, :: strides[0], :: strides[1]]
    source, pads = _zero_border(x, pads) if kind == "max pool" and not is_padded else (x, pads)
    return window(kind, source, None, taps, strides, (1, 1), pads, outputs, source is not x)


def pool(*, sliding: Sliding, window: Sizes, average: bool, divisor: str = "inside") -> Compute:
    expect(sliding.rank in (2, 3) and max(sliding.dilations) == 1 and divisor == "inside")

    def lower(given: Value) -> Value:
        x = sliding.to_channels_last(given)
        outputs, pads = sliding.fit(x.shape[1:-1], window)
        pooled = _pool_images("mean" if average else "max pool", x, window, sliding.strides, pads, outputs)
        out: Value = sliding.from_channels_last(pooled)
        return out

    return lower


convolution_op = convolution_from(convolution)
