"""Ops that reduce the rows that share an id."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import check_indices, count_of, filled, is_integer, limits, narrow, truncating_divide, widen
from mmrt.ops.indexing import rows_of, take
from mmrt.ops.registry import Compute, op, plain, require
from mmrt.ops.scatter import combine_rows

Divisor = Callable[[Array], Array]  # from the length of each segment


def _unsorted(combine: np.ufunc, drops_high_ids: bool = False) -> Compute:
    def compute(data: Array, segment_ids: Array, num_segments: Array) -> Array:
        count, rows, ids = count_of(num_segments, "num_segments"), rows_of(data, segment_ids), segment_ids.reshape(-1)
        kept = (ids >= 0) & (ids < count) if drops_high_ids else ids >= 0
        if np.count_nonzero(kept) < len(ids):
            rows, ids = rows[kept], ids[kept]
        check_indices(ids, count)
        start = combine.identity
        if start is None:
            start = limits(data.dtype).min if combine is np.maximum else limits(data.dtype).max
        rows = widen(rows)
        result = filled((count, *rows.shape[1:]), start, rows.dtype)
        combine_rows(result, ids, rows, combine)
        return narrow(result, data)

    return compute


def _sorted(combine: np.ufunc, divisor: Divisor | None = None) -> Compute:
    def compute(data: Array, ids: Array, num_segments: Array | None = None) -> Array:
        require(ids.ndim == 1, "the segment ids must be a vector")
        rows = widen(rows_of(data, ids))
        count = count_of(num_segments, "num_segments") if num_segments is not None else len(ids) and ids.item(-1) + 1
        result = filled((max(count, 0), *rows.shape[1:]), combine.identity or 0, rows.dtype)
        if len(ids):
            starts = np.concatenate(([0], (ids[1:] != ids[:-1]).nonzero()[0] + 1))
            present = ids[starts]
            require(not np.count_nonzero(present[1:] < present[:-1]), "the segment ids are not sorted")
            check_indices(present, count)
            totals = combine.reduceat(rows, starts, 0, rows.dtype)
            if divisor is not None:
                by = divisor(np.bincount(ids)[present]).reshape(-1, *[1] * (rows.ndim - 1))
                totals = truncating_divide(totals, by) if is_integer(data) else totals / narrow(by, totals)
            result[present] = totals
        return narrow(result, data)

    return compute


def _sparse(name: str, divisor: Divisor | None) -> None:
    @op(name, f"{name}WithNumSegments")
    def build(*, sparse_gradient: bool = False) -> Compute:
        reduce = _sorted(np.add, divisor)
        return lambda data, indices, *segments: reduce(take(data, indices, 0), *segments)


_COMBINERS: dict[str, np.ufunc] = {"Sum": np.add, "Prod": np.multiply, "Min": np.minimum, "Max": np.maximum}
for _name, _combine in _COMBINERS.items():
    plain(f"Segment{_name}", _sorted(_combine))
    plain(f"Segment{_name}V2", _unsorted(_combine, drops_high_ids=True))
    plain(f"UnsortedSegment{_name}", _unsorted(_combine))
plain("SegmentMean", _sorted(np.add, np.asarray))
_sparse("SparseSegmentSum", None)
_sparse("SparseSegmentMean", np.asarray)
_sparse("SparseSegmentSqrtN", np.sqrt)
