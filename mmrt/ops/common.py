"""Checks and conversions that several families of ops share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mmrt._core import MAX_RANK
from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError

TANH_GELU_SLOPE, TANH_GELU_CUBIC = 0.7978845608028654, 0.044715  # the first is the root of 2 / pi
SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772
FEW = 24  # elements up to which Python's own loops beat the fixed cost of a NumPy reduction
EXACT_IN_FLOAT32 = 1 << 24  # up to which it has every integer
LARGEST_FACTOR = 255  # of an 8-bit integer less its zero point


def axis_of(axis: Array | int, rank: int) -> int:
    """Return an axis, given as a number or a tensor of one element, counted from the front."""
    number = axis if isinstance(axis, int) else int(axis.item())
    if not -rank <= number < rank:
        raise InvalidArgumentError(f"axis {number} is out of range for rank {rank}")
    return number % rank


def along(axis: int, key: slice | int | Array) -> tuple[Any, ...]:
    """Return the index that applies `key` to one axis, and gives an array even at rank 0."""
    return (slice(None),) * axis + (key, ...)


def items(x: Array) -> list[Any]:
    return (x if x.ndim == 1 else x.reshape(-1)).tolist()


def integers(tensor: Array) -> list[int]:
    """Return a shape, or another list of integers that has an element or two for each axis."""
    if tensor.size > 2 * MAX_RANK or (tensor.dtype.kind not in "iu" and tensor.size):
        raise InvalidArgumentError(f"{tensor.dtype}{list(tensor.shape)} was given for a few sizes or axes")
    return items(tensor)


def any_negative(sizes: Sequence[int]) -> bool:
    """Unlike `min`, this compares no size with another, which would hold a traced lowering to their order."""
    return any(size < 0 for size in sizes)


def count_of(tensor: Array, name: str) -> int:
    count: int = tensor.item()
    if count < 0:
        raise InvalidArgumentError(f"{name} is {count}, which is negative")
    return count


def extremes(indices: Array) -> tuple[int, int]:
    """Return the smallest and the largest of some integers, of which there must be one."""
    if indices.size == 1:
        return (only := indices.item()), only
    if indices.size > FEW:
        flat = indices.ravel()
        return flat.item(flat.argmin()), flat.item(flat.argmax())
    ordered = sorted(items(indices))
    return ordered[0], ordered[-1]


def check_indices(indices: Array, size: int, lowest: int = 0) -> None:
    """Refuse indices past the end, and those below `lowest` that NumPy would wrap."""
    if not indices.size:
        return
    low, high = extremes(indices)
    if low < lowest or high >= size:
        raise InvalidArgumentError(f"index {low if low < lowest else high} is not in [{lowest}, {size})")


def is_integer(x: Array) -> bool:
    return x.dtype.kind in "iu"


def limits(dtype: np.dtype[Any]) -> Any:
    """Return the `iinfo` or the `finfo` of a dtype."""
    if dtype.kind in "iu":
        return np.iinfo(dtype)
    if issubclass(dtype.type, np.inexact):
        return np.finfo(dtype)
    import ml_dtypes  # slow to import, so only on demand

    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def integer_range(dtype_name: str) -> tuple[int, int] | None:
    """Return the least and the greatest number of an integer type, however narrow, or None for any other type."""
    sign, found, bits = dtype_name.partition("int")
    if not found or sign not in ("", "u"):
        return None
    return (0, (1 << int(bits)) - 1) if sign else (-(1 << int(bits) - 1), (1 << int(bits) - 1) - 1)


def extreme(x: Array, sign: int) -> Any:
    """Return what no element of `x` can exceed in the direction of `sign`."""
    return (np.iinfo(x.dtype).max if sign > 0 else np.iinfo(x.dtype).min) if is_integer(x) else sign * np.inf


def widen(x: Array) -> Array:
    """Return 16-bit floats as float32, in which TensorFlow accumulates them."""
    return x.astype(np.float32) if x.itemsize < 4 and x.dtype.kind in "fV" else x


def narrow(result: Array, like: Array) -> Array:
    return np.asarray(result).astype(like.dtype, copy=False)


def conjugate(x: Array) -> Array:
    return x.conj() if x.dtype.kind == "c" else x


def filled(shape: Sequence[int], value: Any, dtype: np.dtype[Any]) -> Array:
    """As `np.full`, which is slower, and strips the trailing zero bytes from a string."""
    result = np.empty(shape, dtype)
    result[...] = value
    return result


def zeros(shape: Sequence[int], dtype: np.dtype[Any]) -> Array:
    return filled(shape, b"", dtype) if dtype.hasobject else np.zeros(shape, dtype)


def padded(x: Array, widths: Sequence[Sequence[int]], value: Any = None) -> Array:
    """Return `x` within a border of `value`, by default zero or the empty string."""
    if not any(map(any, widths)):
        return x
    if type(x) is not np.ndarray:  # the planner's symbolic value
        return np.pad(x, widths, constant_values=0 if value is None else value)
    shape = [before + size + after for size, (before, after) in zip(x.shape, widths, strict=True)]
    result = zeros(shape, x.dtype) if value is None else filled(shape, value, x.dtype)
    result[tuple([slice(before, before + size) for size, (before, _) in zip(x.shape, widths, strict=True)])] = x
    return result


def round_half_away(x: Array) -> Array:
    almost_half = np.nextafter(x.dtype.type(0.5), x.dtype.type(0))  # a whole half would round the sum itself up
    return np.trunc(x + np.copysign(almost_half, x))  # type: ignore[no-any-return]


def truncating_divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b  # type: ignore[no-any-return]


def reduction_axes(axis: Array, rank: int) -> tuple[int, ...]:
    """Return some axes in increasing order. One that is repeated counts once, as in ONNX Runtime's reductions."""
    if axis.size == 1:
        return (axis_of(axis, rank),)
    return tuple(sorted({axis_of(each, rank) for each in integers(axis)}))


def distinct_axes(axis: Array, rank: int) -> tuple[int, ...]:
    """As `reduction_axes`, but refuse one that is repeated."""
    if len(axes := reduction_axes(axis, rank)) < axis.size:
        raise InvalidArgumentError(f"an axis is repeated in {integers(axis)}")
    return axes


def taking_vectors(multiply: Callable[..., Any], is_transposed: bool) -> Callable[..., Any]:
    """Extend a product of matrices to a vector on the left, which is a row, or on the right, which is a column.

    `is_transposed` says that `multiply` transposes its left side, which must not change a vector.
    """

    def compute(a: Any, b: Any) -> Any:
        if a.ndim != 1 and b.ndim != 1:
            return multiply(a, b)
        row = (a.size, 1) if is_transposed else (1, a.size)
        y = multiply(a.reshape(row) if a.ndim == 1 else a, b.reshape((b.size, 1)) if b.ndim == 1 else b)
        return y.reshape(y.shape[:-2] + y.shape[-2:-1] * (a.ndim > 1) + y.shape[-1:] * (b.ndim > 1))

    return compute


def einsum_labels(equation: str, ranks: Sequence[int]) -> list[str]:
    """Return a label for every axis of each input, and then of the result. An ellipsis becomes digits that end in 0."""

    def spelled(labels: str, count: int) -> str:
        return labels.replace("...", "".join(chr(ord("0") + axis) for axis in reversed(range(count))))

    inputs, result = equation.split("->")
    given = inputs.split(",")
    counts = [rank - len(labels.replace("...", "")) for labels, rank in zip(given, ranks, strict=True)]
    return [*map(spelled, given, counts), spelled(result, max(counts))]
