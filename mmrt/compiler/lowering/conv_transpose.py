"""A transposed convolution as an ordinary one, which gives every phase of the stride as further channels."""

from __future__ import annotations

from math import prod
from operator import ge
from typing import Any

import numpy as np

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


def _depthwise_phases(x: Value, w: Value, ordinary: Sliding, strides: Sizes) -> Value:
    """Convolve once for each phase, with only the taps that it has."""
    parts: list[Any] = []
    most = phases_shape(w.shape, strides)[:-2]
    for phase in np.ndindex(strides):
        own = w[tuple(map(slice, phase, [None] * len(phase), strides))][(slice(None, None, -1),) * len(phase)]
        along_axes = zip(ordinary.pads or (), most, own.shape, strict=False)
        border = tuple([(before - (longest - taps), after) for (before, after), longest, taps in along_axes])
        parts.append(convolution(ordinary._replace(pads=border), x, own, True))
    return np.concatenate(parts, -1) if len(parts) > 1 else parts[0]  # type: ignore[return-value]


def _grouped_phases(x: Value, filters: Value, ordinary: Sliding, groups: int, count: int, has_filler: bool) -> Value:
    """`filters` are by phase, and each phase of each group has `count` channels."""
    *taps, depth, columns = filters.shape
    rank = len(taps)
    filters = filters.reshape((*taps, groups, depth // groups, columns)).transpose(
        (*range(rank), rank + 1, rank, rank + 2)
    )
    y = convolution(ordinary, x, filters.reshape((*taps, depth // groups, groups * columns)), False, has_filler)
    y = y.reshape((*y.shape[:-1], groups, columns // count, count))
    return y.transpose((*range(rank + 1), rank + 2, rank + 1, rank + 3)).reshape((*y.shape[:-3], groups * columns))


def _spread(sliding: Sliding, x: Value, w: Value, shape: Sizes, cuts: Sizes) -> Value:
    rank, strides, (batch, *spatial, count) = sliding.rank, sliding.strides, shape
    expect(all(1 in pair for pair in zip(strides, sliding.dilations, strict=True)))
    has_filler = any(taps % stride for taps, stride in zip(w.shape, strides, strict=False))
    border, kept = [], []
    for axis, (stride, cut, size) in enumerate(zip(strides, cuts, spatial, strict=True)):
        whole = (-(-w.shape[axis] // stride) - 1) * sliding.dilations[axis]
        shortest = max(w.shape[axis] // stride - 1, 0) * sliding.dilations[axis]
        skipped = min(cut // stride, shortest)  # steps that are cut off in every phase are not computed
        needed = -(-(cut + size) // stride)
        border.append((whole - skipped, max(needed - x.shape[axis + 1], 0)))
        kept.append(slice(cut - skipped * stride, cut - skipped * stride + size))
    ordinary = Sliding((1,) * rank, sliding.dilations, tuple(border))
    groups = count // w.shape[-2]
    if count == groups == w.shape[-1] > 1 and all(map(ge, w.shape, strides)):
        y = _depthwise_phases(x, w, ordinary, strides)
    else:
        filters = stored_filters(w, phases_key(strides), phases_shape(w.shape, strides)) if groups == 1 else None
        filters = filters or by_phase(apply("add", w, 0.0) if has_filler else w, strides)
        if groups > 1:
            y = _grouped_phases(x, filters, ordinary, groups, w.shape[-2], has_filler)
        else:
            y = convolution(ordinary, x, filters, False, has_filler)
    interleaved = 0, *(axis for i in range(1, rank + 1) for axis in (i, rank + i)), 2 * rank + 1
    reach = [n * stride for n, stride in zip(y.shape[1:], strides, strict=False)]
    y = y.reshape((*y.shape[:-1], *strides, count)).transpose(interleaved).reshape((batch, *reach, count))
    return y[(slice(None), *kept)]


transposed = transposed_convolution_from(_spread)
