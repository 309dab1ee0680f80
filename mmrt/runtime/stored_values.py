"""Reading the arrays and attributes that a package describes, in its prepared graph and in its stored plans."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from mmrt import dtypes
from mmrt._core import Allocation, Tensor

if TYPE_CHECKING:
    from collections.abc import Sequence


def stored_array(stored: Sequence[Any], file: Allocation) -> dtypes.Array:
    """`stored` has a dtype, a shape, and an offset in `file` or else the elements themselves.

    After those may come the axes by which that array is to be transposed.
    """
    code, shape, place, *axes = stored
    dtype = dtypes.BY_CODE[code]
    if type(place) is bytes:
        return np.frombuffer(place, dtype.numpy).reshape(shape)
    if dtype.itemsize:
        array = Tensor(file, dtype, shape, place).numpy()
        return array.transpose(axes) if axes else array
    strings = np.array([text.encode("latin-1") for text in place], object).reshape(shape)
    strings.flags.writeable = False
    return strings


def stored_attrs(stored: Any, file: Allocation) -> dict[str, Any]:
    return {key: _attr(value, file) for key, value in stored.items()}


def _attr(stored: Any, file: Allocation) -> Any:
    if type(stored) in (list, tuple):
        return tuple([_attr(item, file) for item in stored])
    if type(stored) is not dict:
        return stored
    ((kind, value),) = stored.items()
    if kind == "dtype":
        return dtypes.BY_CODE[value]
    if kind == "sliding":
        from mmrt.ops.windows import Sliding

        return Sliding(*_attr(value, file))
    if kind == "array":
        return stored_array(value, file)
    from mmrt.graph.node import Opaque, Shape

    return Shape(map(int, value)) if kind == "shape" else Opaque(value)
