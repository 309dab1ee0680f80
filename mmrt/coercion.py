"""Turning what a caller passes into an array of the dtype that is needed."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt.dtypes import BY_NAME, Array, lookup
from mmrt.errors import InvalidArgumentError


def coerce(value: Any, dtype: np.dtype[Any] | None, what: str) -> Array:
    """Return `value` as an array of `dtype`, which is `value` itself where it already is one.

    Casts follow NumPy's `same_kind` rule, and integers go to any integer type that they fit.
    """
    try:
        if dtype is not None and dtype.hasobject:
            return _strings(value)
        array = _from_torch(value) if hasattr(value, "resolve_neg") else np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InvalidArgumentError(f"{what} cannot be read as an array of {_label(dtype)}: {error}") from None
    if dtype is None or array.dtype == dtype:
        return array
    if array.size == 0 and array.dtype.kind in "biuf":  # NumPy takes [] for float64
        return array.astype(dtype)
    if array.dtype.kind in "iu" and dtype.kind in "iu":
        limits = np.iinfo(dtype)
        for extreme in (int(array.min()), int(array.max())):
            if not limits.min <= extreme <= limits.max:
                raise InvalidArgumentError(f"{what} holds {extreme}, which does not fit its dtype, {dtype}")
    elif not np.can_cast(array.dtype, dtype, "same_kind"):
        raise InvalidArgumentError(f"{what} has dtype {array.dtype}, but needs {dtype}")
    return array.astype(dtype)


def _from_torch(tensor: Any) -> Array:
    """NumPy's own conversion refuses a tensor that needs gradients, and the dtypes that come from ml_dtypes."""
    import torch

    dtype = BY_NAME.get(str(tensor.dtype).removeprefix("torch."))
    if dtype is not None and not dtype.format:
        tensor = tensor.detach().resolve_neg().view(torch.int16 if dtype.itemsize == 2 else torch.int8)
    array: Array = tensor.numpy(force=True)
    return array if dtype is None else array.view(dtype.numpy)


def _label(dtype: np.dtype[Any] | None) -> str:
    return "numbers" if dtype is None else lookup(dtype).name


def _strings(value: Any) -> Array:
    items = np.array(value, dtype=object, order="C")
    flat = items.reshape(-1)
    for position, item in enumerate(flat):
        if not isinstance(item, str | bytes):
            raise TypeError(f"it holds an element of dtype {type(item).__name__}")
        flat[position] = item.encode() if isinstance(item, str) else bytes(item)
    return items
