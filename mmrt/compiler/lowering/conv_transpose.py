"""A transposed convolution as an ordinary one, which gives every phase of the stride as further channels."""

from __future__ import annotations

from math import prod
from typing import Any

from mmrt.compiler._codegen import Value, apply, expect, stored_filters
from mmrt.compiler.lowering.conv import FILLER, convolution
from mmrt.dtypes import Array
from mmrt.ops.common import integers, padded
from mmrt.ops.registry import Compute, Factory
from mmrt.ops.windows import Sizes, Sliding, three_dimensional, two_dimensional


def phases_key(strides: Sizes) -> str:
    return f"phases {'x'.join(map(str, strides))}"


def phases_shape(filters: Sizes, strides: Sizes) -> Sizes:
    *taps, count, depth = filters
    return (*(-(-n // stride) for n, stride in zip(taps, strides, strict=True)), depth, prod(strides) * count)


def by_phase(filters: Any, strides: Sizes) -> Any:
    """Return the ordinary convolution's filters, from an array or a Value that holds no -0."""
    rank, shape = len(strides), phases_shape(filters.shape, strides)
    widths = [[0, -n % stride] for n, stride in zip(filters.shape, (*strides, 1, 1), strict=True)]
    split = padded(filters, widths, FILLER).reshape(
        (*(n for pair in zip(shape, strides, strict=False) for n in pair), *filters.shape[-2:])
    )
    flipped = split[(slice(None, None, -1), slice(None)) * rank]
    return flipped.transpose((*range(0, 2 * rank, 2), 2 * rank + 1, *range(1, 2 * rank, 2), 2 * rank)).reshape(shape)


def _transposed(sliding: Sliding) -> Compute:
    rank, strides = sliding.rank, sliding.strides
    expect(set(sliding.dilations) == {1})

    def lower(sizes: Array, w: Value, given: Value) -> Value:
        x, wanted = sliding.to_channels_last(given), integers(sizes)
        batch, *spatial, count = [wanted[0], *wanted[2:], wanted[1]] if sliding.channels_first else wanted
        inputs, pads = sliding.fit(tuple(spatial), w.shape[:-2])
        expect(x.shape == (batch, *inputs, w.shape[-1]) and count == w.shape[-2])
        has_filler = any(taps % stride for taps, stride in zip(w.shape, strides, strict=False))
        filters = stored_filters(w, phases_key(strides), phases_shape(w.shape, strides))
        filters = filters or by_phase(apply("add", w, 0.0) if has_filler else w, strides)
        border = [n - 1 for n in (1, *filters.shape[:-2], 1) for _ in range(2)]
        ordinary = Sliding("NHWC" if rank == 2 else "NDHWC", "EXPLICIT", (1,) * x.ndim, (), tuple(border))
        y = convolution(ordinary, has_filler)(x, filters)
        order = 0, *(axis for i in range(1, rank + 1) for axis in (i, rank + i)), 2 * rank + 1
        reach = [n * stride for n, stride in zip(y.shape[1:], strides, strict=False)]
        y = y.reshape((*y.shape[:-1], *strides, count)).transpose(order).reshape((batch, *reach, count))
        kept = [slice(before, before + size) for (before, _), size in zip(pads, spatial, strict=True)]
        short = [max(part.stop - n, 0) for part, n in zip(kept, reach, strict=True)]
        y = padded(y, [[0, n] for n in (0, *short, 0)])
        return sliding.from_channels_last(y[(slice(None), *kept)])  # type: ignore[no-any-return]

    return lower


LOWERINGS: dict[str, Factory] = {
    "Conv2DBackpropInput": two_dimensional(_transposed),
    "Conv3DBackpropInputV2": three_dimensional(_transposed),
}
