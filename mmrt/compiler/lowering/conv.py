"""Lowerings of convolutions and pooling: onto the GEMM, Winograd's transform and the window."""

from __future__ import annotations

from math import prod

from mmrt.compiler._codegen import (
    PANEL,
    Value,
    apply,
    convolve,
    expect,
    has_winograd_filters,
    stored_filters,
    window,
    winograd,
)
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


def groups_merged(groups: int, count: int) -> int:
    """Return how many groups it takes to fill a panel with their channels, or 1 if no number of them does."""
    merged = groups if count <= PANEL else PANEL // (count // groups)
    return merged if count <= PANEL or (merged * count == PANEL * groups and groups % merged == 0) else 1


def merged_key(merged: int) -> str:
    return f"groups merged {merged}"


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


def _window(
    kind: str, x: Value, w: Value | None, taps: Sizes, sliding: Sliding, outputs: Sizes, zero_padded: bool = False
) -> Value:
    """Slide a window over one or two axes. A signal is an image of one row."""
    strides, dilations, pads = sliding.strides, sliding.dilations, sliding.pads or ()
    if len(taps) == 2:
        return window(kind, x, w, taps, strides, dilations, pads, outputs, zero_padded)
    row = Sliding((1, *strides), (1, *dilations), ((0, 0), *pads))
    batch, length, channels = x.shape
    out = _window(kind, x.reshape((batch, 1, length, channels)), w, (1, *taps), row, (1, *outputs), zero_padded)
    return out.reshape((batch, *outputs, channels))


def _winograd(x: Value, w: Value, pads: Pads, outputs: Sizes) -> Value | None:
    best, other = (4, 2) if outputs[-1] >= LEAST_WIDTH_FOR_PATCH[4] else (2, 4)
    return winograd(x, w, best, pads, outputs) or winograd(x, w, other, pads, outputs)


def _dilated_winograd(x: Value, w: Value, dilations: Sizes, pads: Pads, outputs: Sizes) -> Value | None:
    """The pixels that lie whole dilations apart are an image of their own, over which the filter has no gaps."""
    if not has_winograd_filters(w):
        return None
    batch, *sizes, depth = x.shape
    written = [
        (before % step, -(before + size) % step) for (before, _), size, step in zip(pads, sizes, dilations, strict=True)
    ]
    x = x.padded(((0, 0), *written, (0, 0))) if any(map(any, written)) else x
    (down, across), (height, width) = (
        dilations,
        [size // step for size, step in zip(x.shape[1:], dilations, strict=False)],
    )
    x = x.reshape((batch, height, down, width, across, depth)).transpose((0, 2, 4, 1, 3, 5))
    rows, columns = [-(-size // step) for size, step in zip(outputs, dilations, strict=True)]
    implied = tuple([(before // step, 0) for (before, _), step in zip(pads, dilations, strict=True)])
    y = _winograd(x.reshape((batch * down * across, height, width, depth)), w, implied, (rows, columns))
    if y is None:
        return None
    y = y.reshape((batch, down, across, rows, columns, w.shape[-1])).transpose((0, 3, 1, 4, 2, 5))
    return y.reshape((batch, rows * down, columns * across, w.shape[-1]))[:, : outputs[0], : outputs[1]]


def convolution(sliding: Sliding, x: Value, w: Value, depthwise: bool, has_filler: bool = False) -> Value:
    """Convolve channels-last images, by the quickest step that suits them and whose weights the package has."""
    strides, dilations, channels = sliding.strides, sliding.dilations, x.shape[-1]
    taps, (depth, count) = w.shape[:-2], w.shape[-2:]
    outputs, pads = sliding.fit(x.shape[1:-1], taps)
    is_depthwise = (depthwise or depth == 1 < channels) and sliding.rank <= 2 and not has_filler
    if is_depthwise and count > channels:  # each channel is repeated for each of its filters
        x = x.reshape((*x.shape, 1)).broadcast_to((*x.shape, count // channels)).reshape((*x.shape[:-1], count))
    x, pads = _zero_border(x, pads)
    out = None
    if is_depthwise:
        out = _window("depthwise", x, w, taps, sliding._replace(pads=pads), outputs)
    elif depth < channels and (merged := groups_merged(channels // depth, count)) > 1:
        wide = stored_filters(w, merged_key(merged), (*taps, depth * merged, count))
        out = wide and _direct(x, wide, strides, dilations, pads, outputs, True)
    elif depth == channels and count < PANEL and max(dilations) == 1:
        out = _pixel_packed(x, w, strides, pads, outputs)
    elif depth == channels and (*taps, *strides) == (3, 3, 1, 1):
        out = (
            _winograd(x, w, pads, outputs) if max(dilations) == 1 else _dilated_winograd(x, w, dilations, pads, outputs)
        )
    return out or _direct(x, w, strides, dilations, pads, outputs, has_filler)


def _pool_images(kind: str, x: Value, taps: Sizes, sliding: Sliding, outputs: Sizes) -> Value:
    """Pool channels-last images. A volume is pooled plane by plane, and then across its planes."""
    strides, dilations, pads = sliding.strides, sliding.dilations, sliding.pads or ()
    is_padded = any(map(any, pads))
    if len(taps) > 2:
        batch, depth, *plane = x.shape
        within = Sliding(strides[1:], dilations[1:], pads[1:])
        planes = _pool_images(kind, x.reshape((batch * depth, *plane)), taps[1:], within, outputs[1:])
        pixels, across = prod(outputs[1:]), Sliding((strides[0], 1), (dilations[0], 1), (pads[0], (0, 0)))
        rows = planes.reshape((batch, depth, pixels, plane[-1]))
        return _pool_images(kind, rows, (taps[0], 1), across, (outputs[0], pixels)).reshape(
            (batch, *outputs, plane[-1])
        )
    if "max" not in kind and max(taps) == 1 and not is_padded:
        return x[(slice(None), *[slice(None, n * stride, stride) for n, stride in zip(outputs, strides, strict=True)])]
    source, pads = _zero_border(x, pads) if "max" in kind and not is_padded else (x, pads)
    return _window(kind, source, None, taps, sliding._replace(pads=pads), outputs, source is not x)


def _counts(x: Value, taps: Sizes, sliding: Sliding, counted: Pads, outputs: Sizes) -> Value | float:
    """Return how many pixels each window covers of `x` and the `counted` part of its padding."""
    rest = tuple([(a - c, b - d) for (a, b), (c, d) in zip(sliding.pads or (), counted, strict=True)])
    if not any(map(any, rest)):
        return float(prod(taps))
    sizes = [size + sum(pad) for size, pad in zip(x.shape[1:-1], counted, strict=True)]
    ones = x.recorder.scalar(1).broadcast_to((1, *sizes, 1))
    return apply("max", _pool_images("sum", ones, taps, sliding._replace(pads=rest), outputs), 1.0)


def pool(*, sliding: Sliding, window: Sizes, average: bool, divisor: str = "inside", is_finite: bool = True) -> Compute:
    kind = "mean" if average else "finite max pool" if is_finite else "max pool"
    expect(divisor in ("inside", "padded", "one"))

    def lower(given: Value) -> Value:
        x = sliding.to_channels_last(given)
        outputs, pads = sliding.fit(x.shape[1:-1], window)
        fitted = Sliding(sliding.strides, sliding.dilations, pads)
        if not average or (divisor == "inside" and sliding.rank <= 2):  # a mean of means would be rounded twice
            pooled = _pool_images(kind, x, window, fitted, outputs)
        elif divisor == "one":
            pooled = _pool_images("sum", x, window, fitted, outputs)
        else:
            counted = sliding.counted_pads(pads) if divisor == "padded" else ((0, 0),) * sliding.rank
            counts = _counts(x, window, fitted, counted, outputs)
            pooled = apply("div", _pool_images("sum", x, window, fitted, outputs), counts)
        out: Value = sliding.from_channels_last(pooled)
        return out

    return lower


convolution_op = convolution_from(convolution)
