"""Lowerings of resizing, onto the step that sums weighted taps."""

from __future__ import annotations

from functools import lru_cache
from math import prod
from typing import NamedTuple

import numpy as np

from mmrt.compiler._codegen import Value, expect, resample
from mmrt.ops.onnx_resize import CROPPING, Method, Stretch, resize_from, taps_of
from mmrt.ops.resize import Taps

_LARGEST_GUESSED_FACTOR = 8  # that is looked for between two sizes, when no scale is given
_LONGEST_PERIOD = 1024
_MARGIN = 4  # pixels, beyond the reach of any filter that enlarges
_MOST_TAPS = 1 << 18  # along one axis, each of which takes 8 bytes of a program
_LONG_ROW = 64  # floats from which a row is worth a turn of the step's own loop


class Sampling(NamedTuple):
    """How an axis gets its `size`. `table` has `taps` for each output of a period, and the next's `advance`."""

    size: int
    table: bytes
    taps: int
    advance: int


def _sampling(size: int, taps: Taps, advance: int = 0) -> Sampling:
    indices, weights = taps
    return Sampling(size, np.stack((indices, weights.view(np.int32)), -1).tobytes(), indices.shape[1], advance)


def _unchanged(size: int) -> Sampling:
    return _sampling(size, (np.zeros((1, 1), np.int32), np.ones((1, 1), np.float32)), 1)


@lru_cache
def _one_period(method: Method, factor: int) -> Taps:
    """Return the taps of the new pixels that an old one becomes, counted from that one."""
    indices, weights = taps_of(method, Stretch(2 * _MARGIN, 2 * _MARGIN * factor, factor))
    period = slice(_MARGIN * factor, (_MARGIN + 1) * factor)
    return indices[period] - np.int32(_MARGIN), weights[period]


def _sampling_of(method: Method, stretch: Stretch) -> Sampling:
    """Enlarging by a whole factor repeats its taps, so one table serves every size."""
    if method.transform != "align_corners" and not method.excludes_outside:
        factors = [stretch.scale] if stretch.scale else range(2, _LARGEST_GUESSED_FACTOR + 1)
        for factor in factors:
            if factor % 1 == 0 and factor <= _LONGEST_PERIOD and stretch.new == stretch.old * int(factor):
                return _sampling(stretch.new, _one_period(method, int(factor)), 1)
    return _sampling(stretch.new, taps_of(method, stretch))


def _resampled(x: Value, axis: int, first: Sampling, second: Sampling | None) -> Value:
    """Resize one axis, and with `second` the next one too."""
    before, own, after = x.shape[:axis], x.shape[axis], x.shape[axis + (2 if second else 1) :]
    if second:
        sizes, both = (own, x.shape[axis + 1]), (first, second)
    elif prod(after) < _LONG_ROW:
        sizes, both = (1, own), (_unchanged(1), first)
    else:
        sizes, both = (own, 1), (first, _unchanged(1))
    expect(all(each.size * each.taps <= _MOST_TAPS for each in both))
    out = resample(x.reshape((prod(before), *sizes, prod(after))), *map(tuple, both))
    return out.reshape((*before, *[each.size for each in (first, second) if each], *after))


def _resize(x: Value, method: Method, changes: dict[int, Stretch], fill: float) -> Value:
    expect(method.transform != CROPPING and all(0 < stretch.new <= _MOST_TAPS for stretch in changes.values()))
    samplings = {axis: _sampling_of(method, stretch) for axis, stretch in changes.items()}
    while samplings:
        axis = max(samplings)
        last = samplings.pop(axis)
        # Pixels of one channel are summed one by one, so that is done while there are the fewest rows.
        if axis - 1 in samplings and not (prod(x.shape[axis + 1 :]) == 1 and changes[axis - 1].new > x.shape[axis - 1]):
            x = _resampled(x, axis - 1, samplings.pop(axis - 1), last)
        else:
            x = _resampled(x, axis, last, None)
    return x


resize = resize_from(_resize)
