"""Going between tensors and the Python lists that ops on strings and on ragged rows work with."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._sparse import sparse_rows
from mmrt.ops.common import items
from mmrt.ops.registry import Compute, require


def as_bytes(attribute: str) -> bytes:
    return attribute.encode("utf-8", "surrogateescape")


def tensor(values: Iterable[Any], shape: Sequence[int] = (-1,), dtype: Any = object) -> Array:
    return np.fromiter(values, dtype).reshape(shape)


def mapping(function: Callable[[Any], Any], dtype: Any = object) -> Compute:
    return lambda x: tensor(map(function, items(x)), x.shape, dtype)


def splits_of(lengths: Array | Sequence[int], dtype: Any = np.int64) -> Array:
    splits = np.zeros(len(lengths) + 1, dtype)
    np.add.accumulate(lengths, 0, dtype, splits[1:])
    return splits


def row_lengths(splits: Array, total: int) -> Array:
    require(
        splits.ndim == 1 and splits.size and splits[0] == 0 and splits[-1] == total, f"splits must span [0, {total}]"
    )
    lengths = splits[1:] - splits[:-1]
    require(lengths.min(initial=0) >= 0, "splits must not fall")
    return lengths


def rows_of(values: Array, splits: Array) -> list[list[Any]]:
    require(values.ndim == 1, "its values must be a vector")
    row_lengths(splits, len(values))
    flat, bounds = values.tolist(), splits.tolist()
    return [flat[start:end] for start, end in pairwise(bounds)]


def places(lengths: Array) -> tuple[Array, Array]:
    """Return the row and the column of each value in rows of these lengths."""
    indices, _ = sparse_rows(lengths)
    return indices[:, 0], indices[:, 1]


def sparse_matrix(values: Array, lengths: Array) -> tuple[Array, Array, Array]:
    """Return the indices, values and shape of a sparse matrix whose rows have these lengths."""
    indices, shape = sparse_rows(lengths)
    return indices, values, shape


def as_sparse(rows: Sequence[Sequence[Any]], dtype: Any = object) -> tuple[Array, Array, Array]:
    return sparse_matrix(tensor(chain.from_iterable(rows), dtype=dtype), tensor(map(len, rows), dtype=np.int64))
