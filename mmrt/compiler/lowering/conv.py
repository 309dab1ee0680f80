"""Lowerings of convolutions and pooling: onto the GEMM, Winograd's transform and the window."""

from __future__ import annotations

from mmrt.compiler._codegen import PANEL, Value, convolve, expect, stored_filters, window, winograd
from mmrt.ops.registry import Compute, Factory
from mmrt.ops.windows import Pads, Sizes, Sliding, three_dimensional, two_dimensional

# Pads a filter. The GEMM skips it where the input is not finite. Adding 0 to the true weights makes their zeros +0.
FILLER = -0.0


def abreast_key(stride: int) -> str:
    return f"abreast {stride}"


def abreast_shape(filters: Sizes, stride: int) -> Sizes:
    """Return the shape of filters that give a panel's worth of neighbouring pixels at once."""
    *taps, width, depth, count = filters
    pixels = max(PANEL // count, 1)
    return (*taps, width + (pixels - 1) * stride, depth, pixels * count)


def _zero_border(x: Value, pads: Pads) -> tuple[Value, Pads]:
    """Take a spatial border of zeros off `x`, and add it to `pads`."""
    if x.source is not None and x.fill == 0 and not any((*x.widths[0], *x.widths[-1])):
        return x.source, tuple([(a + c, b + d) for (a, b), (c, d) in zip(pads, x.widths[1:-1], strict=True)])
    return x, pads


def _abreast(x: Value, w: Value, strides: Sizes, pads: Pads, outputs: Sizes) -> Value | None:
    """Convolve to so few channels that a vector would be mostly empty, if the package has filters to fill it."""
    wide = stored_filters(w, abreast_key(strides[-1]), abreast_shape(w.shape, strides[-1]))
    if wide is None or outputs[-1] < (pixels := wide.shape[-1] // w.shape[-1]):
        return None
    columns, (before, after) = -(-outputs[-1] // pixels), pads[-1]
    reach = (columns - 1) * pixels * strides[-1] + wide.shape[-3]
    pads = (*pads[:-1], (before, max(after, reach - before - x.shape[-2])))
    moves = (*strides[:-1], strides[-1] * pixels)
    out = _direct(x, wide, moves, (1,) * len(strides), pads, (*outputs[:-1], columns), has_filler=True)
    return out.reshape((*out.shape[:-2], columns * pixels, w.shape[-1]))[..., : outputs[-1], :]


def _direct(
    x: Value, w: Value, strides: Sizes, dilations: Sizes, pads: Pads, outputs: Sizes, has_filler: bool
) -> Value:
    x = x.padded(((0, 0), *pads, (0, 0))) if any(map(any, pads)) else x
    return convolve(x, w, strides, dilations, outputs, has_filler)


def convolution(sliding: Sliding, has_filler: bool = False) -> Compute:
    strides, dilations = sliding.strides, sliding.dilations

    def lower(given: Value, w: Value) -> Value:
        x = sliding.to_channels_last(given)
        *taps, depth, count = w.shape
        groups = x.shape[-1] // depth
        expect(groups * depth == x.shape[-1] and count % groups == 0)
        outputs, pads = sliding.fit(x.shape[1:-1], tuple(taps))
        x, pads = _zero_border(x, pads)
        out = None
        if depth == 1 < groups == count and len(taps) == 2:  # as Keras writes ConvNeXt's depthwise convolutions
            out = window("depthwise", x, w, tuple(taps), strides, dilations, pads, outputs)
        elif groups == max(dilations) == 1:
            if count < PANEL:
                out = _abreast(x, w, strides, pads, outputs)
            elif (*taps, *strides) == (3, 3, 1, 1):
                out = winograd(x, w, 4, pads, outputs) or winograd(x, w, 2, pads, outputs)
        out = out or _direct(x, w, strides, dilations, pads, outputs, has_filler)
        return sliding.from_channels_last(out)  # type: ignore[no-any-return]

    return lower


def _depthwise(sliding: Sliding) -> Compute:
    def lower(given: Value, w: Value) -> Value:
        x = sliding.to_channels_last(given)
        height, width, channels, multiplier = w.shape
        expect(channels == x.shape[3])
        if multiplier > 1:
            x = (
                x.reshape((*x.shape, 1))
                .broadcast_to((*x.shape, multiplier))
                .reshape((*x.shape[:3], channels * multiplier))
            )
        outputs, pads = sliding.fit(x.shape[1:3], (height, width))
        x, pads = _zero_border(x, pads)
        out = window("depthwise", x, w, (height, width), sliding.strides, sliding.dilations, pads, outputs)
        return sliding.from_channels_last(out)  # type: ignore[no-any-return]

    return lower


def _pooling(kind: str) -> Factory:
    def build(
        *, ksize: Sizes, strides: Sizes, padding: str, explicit_paddings: Sizes = (), data_format: str = "NHWC"
    ) -> Compute:
        sliding = Sliding(data_format, padding, strides, (), explicit_paddings)
        taps = sliding.spatial("ksize", ksize)
        expect(kind == "max pool" or not explicit_paddings)

        def lower(given: Value) -> Value:
            x = sliding.to_channels_last(given)
            outputs, pads = sliding.fit(x.shape[1:3], taps)
            if taps == (1, 1) and kind == "mean":
                return sliding.from_channels_last(x[:, :: sliding.strides[0], :: sliding.strides[1]])  # type: ignore[no-any-return]
            source, pads = _zero_border(x, pads) if kind == "max pool" and not any(map(any, pads)) else (x, pads)
            out = window(kind, source, None, taps, sliding.strides, sliding.dilations, pads, outputs, source is not x)
            return sliding.from_channels_last(out)  # type: ignore[no-any-return]

        return lower

    return build


LOWERINGS: dict[str, Factory] = {
    "Conv2D": two_dimensional(convolution),
    "Conv3D": three_dimensional(convolution),
    "DepthwiseConv2dNative": two_dimensional(_depthwise),
    "MaxPool": _pooling("max pool"),
    "AvgPool": _pooling("mean"),
}
