"""Ops that count how often each value occurs, in a whole tensor or in each of its rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._coordinates import Sparse, distinct, sizes_of
from mmrt.ops._rows import places, row_lengths
from mmrt.ops.common import count_of
from mmrt.ops.registry import Compute, op, plain, plain_op, require


class Rows(NamedTuple):
    """Values to count, with the row of each. `batch` has the number of rows, or is empty if all count together."""

    values: Array
    rows: Array
    batch: tuple[int, ...]


def _dense(values: Array) -> Rows:
    require(values.ndim <= 2, f"its input must have rank 2 or less, not shape {list(values.shape)}")
    if values.ndim < 2:
        return _together(values)
    return Rows(values.reshape(-1), np.arange(values.size) // max(values.shape[1], 1), values.shape[:1])


def _together(values: Array) -> Rows:
    return Rows(values.reshape(-1), np.zeros(values.size, np.int64), ())


def _sparse(indices: Array, values: Array, shape: Array) -> Rows:
    sizes = sizes_of(indices, values, shape)
    return Rows(values, indices[:, 0], (sizes[0],)) if len(sizes) > 1 else _together(values)


def _ragged(splits: Array, values: Array) -> Rows:
    lengths = row_lengths(splits, values.size)
    return Rows(values.reshape(-1), places(lengths)[0], lengths.shape)


def _below(limit: int, given: Rows, weights: Array) -> tuple[Array, Array, Any]:
    """Return the values that are less than `limit`, their rows, and their weights or else 1."""
    values, rows, _ = given
    require(values.min(initial=0) >= 0, "it cannot count negative values")
    require(weights.size in (0, values.size), "it needs a weight for each value, or none")
    kept = slice(None) if int(values.max(initial=0)) < limit else values < limit
    return values[kept], rows[kept], weights.reshape(-1)[kept] if weights.size else weights.dtype.type(1)


def _totals(size: int, bins: Array, weights: Any, binary: bool) -> Array:
    totals = np.zeros(size, weights.dtype)
    if binary:
        totals[bins] = 1
    else:
        np.add.at(totals, bins, weights)
    return totals


def _bincount(given: Rows, size: Array, weights: Array, binary: bool = False) -> Array:
    count, (batch,) = count_of(size, "size"), given.batch or (1,)
    values, rows, weighed = _below(count, given, weights)
    return _totals(batch * count, rows * count + values, weighed, binary).reshape(*given.batch, count)


def _sparse_counts(given: Rows, weights: Array, least: int, most: int, binary: bool) -> Sparse:
    values, rows, weighed = _below(most if most > 0 else np.iinfo(np.int64).max, given, weights)
    indices, bins = distinct(np.column_stack((rows, values)))
    width = most if most > 0 else max(int(values.max(initial=0)) + 1, least)
    shape = np.array([*given.batch, width], np.int64)
    return indices if given.batch else indices[:, 1:], _totals(len(indices), bins, weighed, binary), shape


def _define(kind: str, read: Callable[..., Rows]) -> None:
    """Define both ways to count a dense, sparse or ragged tensor, whose parts are the ops' first inputs."""

    @op(f"{kind}Bincount")
    def bincount(*, binary_output: bool = False) -> Compute:
        return lambda *inputs: _bincount(read(*inputs[:-2]), inputs[-2], inputs[-1], binary_output)

    @op(f"{kind}CountSparseOutput", returns="output_indices:int64 output_values:output_type output_dense_shape:int64")
    def count(*, binary_output: bool, minlength: int = -1, maxlength: int = -1) -> Compute:
        return lambda *inputs: _sparse_counts(read(*inputs[:-1]), inputs[-1], minlength, maxlength, binary_output)


_define("Dense", _dense)
_define("Sparse", _sparse)
_define("Ragged", _ragged)
plain("Bincount", lambda values, size, weights: _bincount(_together(values), size, weights))


@plain_op("HistogramFixedWidth", returns="dtype")
def histogram_fixed_width(values: Array, value_range: Array, nbins: Array, *, dtype: Any = np.int32) -> Array:
    (low, high), count = value_range.astype(float), nbins.item()
    require(low < high and count > 0, f"cannot divide [{low}, {high}] into {count} bins")
    require((values == values).all(), "the values hold NaN")
    offsets = np.maximum(values.astype(float).reshape(-1), low) - low
    bins = np.minimum(offsets / (high / count - low / count), count - 1).astype(np.intp)
    return np.bincount(bins, minlength=count).astype(dtype)
