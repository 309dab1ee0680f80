"""Ops that rank elements, or place them among sorted ones."""

from __future__ import annotations

import math
from heapq import heapify, heappop, heappush
from typing import Any, Literal

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops._sorting import quickselect, quicksort
from mmrt.ops.common import count_of, is_integer, items, narrow, widen
from mmrt.ops.registry import Compute, op, plain_op, require

_QUICK_SORT = 400  # elements up to which sorting them all is quicker than selecting first


def _pick(rows: Array, columns: Array) -> Array:
    return rows.take(columns) if len(rows) == 1 else rows[np.arange(len(rows))[:, None], columns]


def _smallest(keys: Array, k: int) -> Array:
    """Return the columns of each row's `k` smallest keys, in order. Ties go to the lower column, and NaN comes last."""
    if keys.size > _QUICK_SORT and 0 < 2 * k <= keys.shape[1]:
        bound = keys.min(1, keepdims=True) if k == 1 else np.partition(keys, k - 1)[:, k - 1 : k]
        if (bound == bound).all():
            chosen = keys <= bound
            if np.count_nonzero(chosen) > len(keys) * k:
                tied = keys == bound
                surplus = chosen.sum(1, keepdims=True) - k
                chosen[:, ::-1] &= ~tied[:, ::-1] | (tied[:, ::-1].cumsum(1) > surplus)
            columns = (np.flatnonzero(chosen) % keys.shape[1]).reshape(-1, k)
            return _pick(columns, _pick(keys, columns).argsort(kind="stable"))
    return keys.argsort(kind="stable")[:, :k]


def _heap_order(row: Array, k: int) -> list[int]:
    """Return the columns of the `k` largest as they lie in the heap with which TensorFlow scans a row."""
    heap = [(value, -column) for column, value in enumerate(row[: k + 1].tolist())]
    heapify(heap)
    heappop(heap)
    start = k + 1
    while start < len(row):  # in spans that double, of which few elements beat the heap's least
        columns = start + (row[start : 2 * start] > heap[0][0]).nonzero()[0]
        for entry in zip(row[columns].tolist(), (-columns).tolist(), strict=True):
            if entry > heap[0]:
                heappop(heap)
                heappush(heap, entry)
        start *= 2
    return [-column for _, column in heap]


class _Entry:
    """An element of a row. Of two that neither beats, as where one is NaN, the later ranks lower."""

    __slots__ = ("column", "value")

    def __init__(self, column: int, value: float) -> None:
        self.column, self.value = column, value

    def __lt__(self, other: _Entry) -> bool:
        return self.value < other.value or (self.column > other.column and not self.value > other.value)


def _top_with_nan(row: Array, k: int, in_order: bool) -> Array | list[int]:
    """Return the columns that TensorFlow gives. NaN has no rank, so they depend on each comparison that it makes."""
    if k == 1:
        return [int(np.fmax(row, -np.inf).argmax())]
    if k == len(row):
        columns = quicksort(-row)
        values = row[columns]
        runs = np.concatenate(([0], (values[1:] != values[:-1]).cumsum()))
        return columns[np.lexsort((columns, runs))]
    heap = [_Entry(column, value) for column, value in enumerate(row[: k + 1].tolist())]
    heapify(heap)
    heappop(heap)
    for column, value in enumerate(row[k + 1 :].tolist(), k + 1):
        if value > heap[0].value:
            heappop(heap)
            heappush(heap, _Entry(column, value))
    return [entry.column for entry in ([heappop(heap) for _ in range(k)][::-1] if in_order else heap)]


def _rows_with_nan(rows: Array) -> list[int]:
    if is_integer(rows) or not rows.size or not math.isnan(rows.item(rows.argmax())):  # NumPy's argmax picks NaN
        return []
    return items(np.flatnonzero(np.isnan(rows).any(1)))


def _top_k(x: Array, k: int, in_order: bool, index_type: Any) -> tuple[Array, Array]:
    if not x.ndim or not 0 <= k <= x.shape[-1]:
        raise InvalidArgumentError(f"k is {k}, but its input has shape {list(x.shape)}")
    shape = (*x.shape[:-1], k)
    if not x.size or not k:
        return np.empty(shape, x.dtype), np.empty(shape, index_type)
    rows = x.reshape(-1, x.shape[-1])
    keys = widen(rows)
    if in_order or k in (1, x.shape[-1]):
        columns = _smallest(~keys if is_integer(x) else -keys, k)
    else:
        columns = np.array([_heap_order(row, k) for row in keys])
    for row in _rows_with_nan(keys[:, : k + 1]):  # a later NaN beats nothing, and so is passed over
        columns[row] = _top_with_nan(keys[row], k, in_order)
    return _pick(rows, columns).reshape(shape), columns.astype(index_type).reshape(shape)


@op("TopKV2", returns="values:T indices:index_type")
def top_k_v2(*, sorted: bool = True, index_type: Any = np.int32) -> Compute:
    return lambda x, k: _top_k(x, k.item(), sorted, index_type)


@op("TopK", returns="values:T indices:int32")
def top_k(*, k: int, sorted: bool = True) -> Compute:
    return lambda x: _top_k(x, k, sorted, np.int32)


@plain_op("InTopKV2", returns="bool")
def _in_top_k(predictions: Array, targets: Array, k: Array | int) -> Array:
    require(predictions.ndim == 2 and targets.shape == predictions.shape[:1], "it needs a target for each row")
    known: Array = (targets >= 0) & (targets < predictions.shape[1]) & np.isfinite(predictions).all(1)
    rows = predictions[known]
    known[known] = (rows > _pick(rows, targets[known][:, None])).sum(1) < k
    return known


@op("InTopK", returns="bool")
def in_top_k(*, k: int) -> Compute:
    return lambda predictions, targets: _in_top_k(predictions, targets, k)


@plain_op("NthElement")
def nth_element(x: Array, n: Array, *, reverse: bool = False) -> Array:
    rank = count_of(n, "n")
    require(x.ndim and rank < x.shape[-1], f"n is {rank}, but its input has shape {list(x.shape)}")
    column = x.shape[-1] - 1 - rank if reverse else rank
    rows = widen(x).reshape(-1, x.shape[-1])
    found = np.partition(rows, column)[:, column].copy()
    for row in _rows_with_nan(rows):
        found[row] = rows[row, quickselect(rows[row], column)]
    return narrow(found.reshape(x.shape[:-1]), x)


def _bound(name: str, side: Literal["left", "right"]) -> None:
    @plain_op(name, returns="out_type")
    def compute(sequences: Array, values: Array, *, out_type: Any = np.int32) -> Array:
        require(sequences.ndim == values.ndim == 2 and len(sequences) == len(values), "its inputs' rows differ")
        places = np.empty(values.shape, out_type)
        for row, (sequence, wanted) in enumerate(zip(widen(sequences), widen(values), strict=True)):
            places[row] = sequence.searchsorted(wanted, side)
        if side == "left":  # nothing is less than NaN
            places[values != values] = 0
        return places


_bound("LowerBound", "left")
_bound("UpperBound", "right")


@op("Bucketize", returns="int32")
def bucketize(*, boundaries: tuple[float, ...]) -> Compute:
    require(list(boundaries) == sorted(boundaries), f"the boundaries {list(boundaries)} are not sorted")
    edges = np.array(boundaries, np.float32)
    # TensorFlow compares an integer with a boundary as a float32.
    return lambda x: edges.searchsorted(x.astype(np.float32) if is_integer(x) else x, "right").astype(np.int32)
