"""A transposed convolution as an ordinary one, which gives every phase of the stride as further channels."""

from __future__ import annotations

from math import prod
from typing import Any

from mmrt.compiler._codegen import Value, apply, expect, stored_filters
from mmrt.compiler.lowering.conv import FILLER, convolution
from mmrt.ops.common import padded
from mmrt.ops.windows import Sizes, Sliding, transposed_convolution_from


def phases_key(strides: Sizes) -> str:
    return f"phases {'x'.join(map(str, strides))}"


def phases_shape(filters: Sizes, strides: Sizes) -> Sizes:
    *taps, count, depth = filters
    return (*(-(-n // stride) for n, stride in zip(taps, strides, strict=True)), depth, prod(strides) * count)


def by_phase(filters: Any, strides: Sizes) -> Any:
    """Return the ordinary convolution's filters, from an array or a Value that holds no -0."""
    rank, shape = len(strides), phases_shape(filters.shape, strides)
    whole_strides = padded(filters, [[0, -n % s] for n, s in zip(filters.shape, (*strides, 1, 1), strict=True)], FILLER)
    taps_and_phases = [n for pair in zip(shape, strides, strict=False) for n in pair]
    split = whole_strides.reshape((*taps_and_phases, *filters.shape[-2:]))
    flipped = split[(slice(None, None, -1), slice(None)) * rank]
    taps, phases, count, depth = range(0, 2 * rank, 2), range(1, 2 * rank, 2), 2 * rank, 2 * rank + 1
    return flipped.transpose((*taps, depth, *phases, count)).reshape(shape)


def _spread(sliding: Sliding, x: Value, w: Value, shape: Sizes, cuts: Sizes) -> Value:
    rank, strides, (batch, *spatial, count) = sliding.rank, sliding.strides, shape
    expect(set(sliding.dilations) == {1} and count == w.shape[-2])
    has_filler = any(taps % stride for taps, stride in zip(w.shape, strides, strict=False))
    filters = stored_filters(w, phases_key(strides), phases_shape(w.shape, strides))
    filters = filters or by_phase(apply("add", w, 0.0) if has_filler else w, strides)
    border = tuple((taps - 1, taps - 1) for taps in filters.shape[:-2])
    y = convolution(Sliding((1,) * rank, (1,) * rank, border), x, filters, False, has_filler)
    interleaved = 0, *(axis for i in range(1, rank + 1) for axis in (i, rank + i)), 2 * rank + 1
    reach = [n * stride for n, stride in zip(y.shape[1:], strides, strict=False)]
    y = y.reshape((*y.shape[:-1], *strides, count)).transpose(interleaved).reshape((batch, *reach, count))
    kept = [slice(cut, cut + size) for cut, size in zip(cuts, spatial, strict=True)]
    short = [max(part.stop - n, 0) for part, n in zip(kept, reach, strict=True)]
    y = y.padded([(0, n) for n in (0, *short, 0)]) if any(short) else y
    return y[(slice(None), *kept)]


transposed = transposed_convolution_from(_spread)
