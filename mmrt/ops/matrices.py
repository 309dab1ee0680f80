"""The diagonals and bands of matrices."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import filled, integers, zeros
from mmrt.ops.registry import Compute, op, plain, plain_op, require

_MAIN, _INFERRED = np.array(0), np.array(-1)


class _Band:
    """The diagonals `k` of a matrix, packed from the highest down: their `shape`, and where each element lies."""

    def __init__(self, matrices: tuple[int, ...], k: Array, align: str) -> None:
        require(len(matrices) >= 2, f"it needs matrices, not shape {list(matrices)}")
        (height, width), (low, high) = matrices[-2:], _span(k)
        longest = min(height + min(high, 0), width - max(low, 0))
        require(longest > 0 or low == high == 0, f"a {height}x{width} matrix has no diagonals {low} to {high}")
        self.shape = (*matrices[:-2], *[high - low + 1] * (low < high), longest)
        if low == high:
            diagonals, steps = np.array(low), np.arange(longest)
            self.packed: tuple[Any, ...] = (..., steps)
        else:
            every = np.arange(high, low - 1, -1)[:, None]
            lengths = np.minimum(height + np.minimum(every, 0), width - np.maximum(every, 0))
            to_right = np.where(every > 0, align.startswith("RIGHT"), align.endswith("RIGHT"))
            places = np.arange(longest) - to_right * (longest - lengths)
            self.packed = (..., *((places >= 0) & (places < lengths)).nonzero())
            diagonals, steps = high - self.packed[1], places[self.packed]
        self.spread: tuple[Any, ...] = ..., steps - np.minimum(diagonals, 0), steps + np.maximum(diagonals, 0)

    def write(self, matrices: Array, diagonals: Array) -> Array:
        require(diagonals.shape == self.shape, f"the diagonals have shape {diagonals.shape}, not {self.shape}")
        matrices[self.spread] = diagonals[self.packed]
        return matrices


def _span(k: Array) -> tuple[int, int]:
    bounds = integers(k)
    require(len(bounds) in (1, 2) and bounds[0] <= bounds[-1], f"k is {bounds}, which is no range of diagonals")
    return bounds[0], bounds[-1]


def _blank(shape: tuple[int, ...], padding: Array | None, like: Array) -> Array:
    return zeros(shape, like.dtype) if padding is None else filled(shape, padding, like.dtype)


def _matrix_diag(
    align: str,
    diagonals: Array,
    k: Array = _MAIN,
    num_rows: Array = _INFERRED,
    num_cols: Array = _INFERRED,
    padding: Array | None = None,
) -> Array:
    low, high = _span(k)
    require(diagonals.ndim > (low < high), f"shape {list(diagonals.shape)} cannot hold diagonals {low} to {high}")
    least = diagonals.shape[-1] - min(high, 0), diagonals.shape[-1] + max(low, 0)
    sizes = [num_rows.item(), num_cols.item()]
    if sizes == [-1, -1]:
        sizes = [max(least)] * 2
    sizes = [needed if size == -1 else size for size, needed in zip(sizes, least, strict=True)]
    shape = (*diagonals.shape[: -1 - (low < high)], *sizes)
    return _Band(shape, k, align).write(_blank(shape, padding, diagonals), diagonals)


def _matrix_diag_part(align: str, x: Array, k: Array = _MAIN, padding: Array | None = None) -> Array:
    band = _Band(x.shape, k, align)
    result = _blank(band.shape, padding, x)
    result[band.packed] = x[band.spread]
    return result


def _matrix_set_diag(align: str, x: Array, diagonals: Array, k: Array = _MAIN) -> Array:
    return _Band(x.shape, k, align).write(x.copy(), diagonals)


def _versions(name: str, compute: Callable[..., Array]) -> None:
    plain(f"{name} {name}V2", partial(compute, "LEFT_LEFT"))

    @op(f"{name}V3")
    def build(*, align: str = "RIGHT_LEFT") -> Compute:
        require(align in ("LEFT_LEFT", "LEFT_RIGHT", "RIGHT_LEFT", "RIGHT_RIGHT"), f"there is no alignment {align!r}")
        return partial(compute, align)


_versions("MatrixDiag", _matrix_diag)
_versions("MatrixDiagPart", _matrix_diag_part)
_versions("MatrixSetDiag", _matrix_set_diag)


@plain_op("Diag")
def _diag(x: Array) -> Array:
    require(x.ndim, "its input must have rank 1 or more")
    return np.diagflat(x).reshape(x.shape * 2)


@plain_op("DiagPart")
def _diag_part(x: Array) -> Array:
    half = x.shape[: x.ndim // 2]
    require(half and x.shape == half * 2, f"shape {list(x.shape)} does not have two equal halves")
    size = math.prod(half)
    return x.reshape(size, size).diagonal().reshape(half).copy()


@plain_op("MatrixBandPart")
def _band_part(x: Array, num_lower: Array, num_upper: Array) -> Array:
    require(x.ndim >= 2, f"it needs matrices, not shape {list(x.shape)}")
    (height, width), lower, upper = x.shape[-2:], num_lower.item(), num_upper.item()
    require(lower <= height and upper <= width, f"a band of {lower} and {upper} exceeds {height}x{width}")
    rows, columns = np.arange(height)[:, None], np.arange(width)
    kept = (columns >= rows - (height if lower < 0 else lower)) & (columns <= rows + (width if upper < 0 else upper))
    return np.where(kept, x, zeros((), x.dtype))


@plain_op("onnx.Trilu")
def _triangle(x: Array, k: Array, *, upper: bool) -> Array:
    """Keep the diagonal `k`, and all that lies above it or else below."""
    require(x.ndim >= 2, f"it needs matrices, not shape {list(x.shape)}")
    diagonals = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return np.where(diagonals >= k.item() if upper else diagonals <= k.item(), x, zeros((), x.dtype))
