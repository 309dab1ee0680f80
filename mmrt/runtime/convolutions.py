"""Lowerings of convolutions and pooling: onto the GEMM, Winograd's transform and the window."""

from __future__ import annotations

from itertools import product

from mmrt.ops.registry import Compute, Factory
from mmrt.ops.windows import Pads, Sizes, Sliding, three_dimensional, two_dimensional
from mmrt.runtime._native import PANEL, WindowStep, WinogradStep
from mmrt.runtime.products import gemm, stored_filters, stored_layout
from mmrt.runtime.values import Head, Padded, Value, expect, merge_axes


def winograd_key(size: int) -> str:
    return f"winograd {size}"


def abreast_key(stride: int) -> str:
    return f"abreast {stride}"


def abreast_shape(filters: Sizes, stride: int) -> Sizes:
    """Return the shape of filters that give a panel's worth of neighbouring pixels at once."""
    *taps, width, depth, count = filters
    pixels = max(PANEL // count, 1)
    return (*taps, width + (pixels - 1) * stride, depth, pixels * count)


def _zero_border(x: Value, pads: Pads) -> tuple[Value, Pads]:
    """Take a spatial border of zeros off `x`, and add it to `pads`."""
    if isinstance(x, Padded) and x.fill == 0 and not any((*x.widths[0], *x.widths[-1])):
        return x.source, tuple([(a + c, b + d) for (a, b), (c, d) in zip(pads, x.widths[1:-1], strict=True)])
    return x, pads


def _winograd(x: Value, w: Value, pads: Pads, outputs: Sizes) -> Value | None:
    """Convolve through the transformed filters that the package has for `w`, if it has any."""
    depth, count = w.shape[2:]
    for size in (4, 2):
        stored = stored_layout(w, winograd_key(size), ((size + 2) ** 2, -(-count // PANEL), depth, PANEL))
        if stored is not None and w.is_row_major:
            x, out = x.with_unit_columns(), x.recorder.new((x.shape[0], *outputs, count))
            image, row, pixel, _ = x.steps
            images, filters = (x.buffer, x.offset, ((x.shape[0], image),), 1), (stored.buffer, 0, ((1, 0),), 1)
            arguments = size, images, x.shape, (row, pixel), filters, count, (pads[0][0], pads[1][0]), outputs
            label = f"winograd {size}x{size} of {depth} to {'x'.join(map(str, out.shape))}"
            x.recorder.head(Head(label, WinogradStep, arguments, [x.buffer], out))
            return out
    return None


def _abreast(x: Value, w: Value, strides: Sizes, pads: Pads, outputs: Sizes) -> Value | None:
    """Convolve to so few channels that a vector would be mostly empty, if the package has filters to fill it."""
    wide = stored_filters(w, abreast_key(strides[-1]), abreast_shape(w.shape, strides[-1]))
    if wide is None or outputs[-1] < (pixels := wide.shape[-1] // w.shape[-1]):
        return None
    columns, (before, after) = -(-outputs[-1] // pixels), pads[-1]
    reach = (columns - 1) * pixels * strides[-1] + wide.shape[-3]
    pads = (*pads[:-1], (before, max(after, reach - before - x.shape[-2])))
    moves = (*strides[:-1], strides[-1] * pixels)
    out = _direct(x, wide, moves, (1,) * len(strides), pads, (*outputs[:-1], columns))
    return out.reshape((*out.shape[:-2], columns * pixels, w.shape[-1]))[..., : outputs[-1], :]


def _direct(x: Value, w: Value, strides: Sizes, dilations: Sizes, pads: Pads, outputs: Sizes) -> Value:
    *taps, depth, count = w.shape
    groups = x.shape[-1] // depth
    x = Padded(x, ((0, 0), *pads, (0, 0)), 0) if any(map(any, pads)) else x.with_unit_columns()
    image, *pitch, _ = x.steps
    run = depth
    if groups == 1 and pitch[-1] * dilations[-1] == depth:  # a row of the window is one run in memory
        run, taps[-1] = depth * taps[-1], 1
    offsets = [range(0, n * p * d, p * d) if p else [0] * n for n, p, d in zip(taps, pitch, dilations, strict=True)]
    moves = [p * stride for p, stride in zip(pitch, strides, strict=True)]
    rows = x.buffer, x.offset, merge_axes((x.shape[0], *outputs), (image, *moves)), 1
    spans = [(sum(tap), run) for tap in product(*offsets)]
    return gemm(rows, spans, w.reshape((w.size // count, count)), (x.shape[0], *outputs, count), groups, depth)


def convolution(sliding: Sliding) -> Compute:
    strides, dilations = sliding.strides, sliding.dilations

    def lower(given: Value, w: Value) -> Value:
        x = sliding.to_channels_last(given)
        *taps, depth, count = w.shape
        groups = x.shape[-1] // depth
        expect(groups * depth == x.shape[-1] and count % groups == 0)
        outputs, pads = sliding.fit(x.shape[1:-1], tuple(taps))
        x, pads = _zero_border(x, pads)
        out = None
        if w.buffer.layouts and groups == max(dilations) == 1:
            if count < PANEL:
                out = _abreast(x, w, strides, pads, outputs)
            elif (*taps, *strides) == (3, 3, 1, 1):
                out = _winograd(x, w, pads, outputs)
        return sliding.from_channels_last(out or _direct(x, w, strides, dilations, pads, outputs))  # type: ignore[no-any-return]

    return lower


def window(
    kind: str, x: Value, w: Value | None, taps: Sizes, strides: Sizes, dilations: Sizes, pads: Pads, outputs: Sizes
) -> Value:
    """Slide a window over `x`, which is channels last."""
    source = x
    if kind == "depthwise" or (kind == "max" and not any(map(any, pads))):
        source, pads = _zero_border(x, pads)
    zero_padded, x = source is not x, source.with_unit_columns()
    image, row, pixel, _ = x.steps
    weights = None if w is None else w.contiguous().reshape((w.size,)).operand((w.size,))
    images = x.buffer, x.offset, ((x.shape[0], image),), 1
    out = x.recorder.new((x.shape[0], *outputs, x.shape[3]))
    before = pads[0][0], pads[1][0]
    expect(max(*taps, *strides, *dilations, *before) < 1 << 20)
    arguments = kind, images, x.shape, (row, pixel), weights, taps, strides, dilations, before, outputs, zero_padded
    reads = [x.buffer] if weights is None else [x.buffer, weights[0]]
    head = Head(f"{kind} {taps[0]}x{taps[1]} to {'x'.join(map(str, out.shape))}", WindowStep, arguments, reads, out)
    head.has_whole_rows = x.shape[0] * outputs[0] > 1
    head.window = x.shape[0] * outputs[0], max((taps[0] - 1) * dilations[0] + 1 - strides[0], 0) / strides[0]
    if x.offset == 0 and (row, pixel) == (x.shape[2] * x.shape[3], x.shape[3]) and x.is_row_major:
        head.pixels = x.buffer, x.size // x.shape[3], x.shape[3]
    x.recorder.head(head)
    return out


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
        out = window("depthwise", x, w, (height, width), sliding.strides, sliding.dilations, pads, outputs)
        return sliding.from_channels_last(out)  # type: ignore[no-any-return]

    return lower


def _pooling(kind: str) -> Factory:
    def build(
        *, ksize: Sizes, strides: Sizes, padding: str, explicit_paddings: Sizes = (), data_format: str = "NHWC"
    ) -> Compute:
        sliding = Sliding(data_format, padding, strides, (), explicit_paddings)
        taps = sliding.spatial("ksize", ksize)
        expect(kind == "max" or not explicit_paddings)

        def lower(given: Value) -> Value:
            x = sliding.to_channels_last(given)
            outputs, pads = sliding.fit(x.shape[1:3], taps)
            out = window(kind, x, None, taps, sliding.strides, sliding.dilations, pads, outputs)
            return sliding.from_channels_last(out)  # type: ignore[no-any-return]

        return lower

    return build


LOWERINGS: dict[str, Factory] = {
    "Conv2D": two_dimensional(convolution),
    "Conv3D": three_dimensional(convolution),
    "DepthwiseConv2dNative": two_dimensional(_depthwise),
    "MaxPool": _pooling("max"),
    "AvgPool": _pooling("mean"),
}
