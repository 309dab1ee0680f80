"""NarrowWriter: writing a narrow matrix in the place of the model's own float32 weights."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any

import numpy as np

from mmrt.converter.narrowing import Narrowed
from mmrt.dtypes import Array
from mmrt.frontends import Offsets
from mmrt.storage.package import NARROW, NARROW_VERSION, WIDENED
from mmrt.storage.writer import Region, Writer


class NarrowWriter(Writer):
    """Until it is told of some narrow matrices, it is a plain Writer."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._replacing: dict[tuple[int, int], Narrowed] = {}  # by the bounds in memory of the weights
        self._cells: dict[int, Array] = {}  # that were written, by their offsets

    def replace(self, narrowed: Iterable[Narrowed], still_read: Iterable[Array]) -> None:
        """Have each of these stand for the tensor that it is the whole of, unless some of that is `still_read`."""
        kept = np.array([_bounds(array) for array in still_read], np.uint64).reshape(-1, 2)
        for each in narrowed:
            low, high = _bounds(each.weights)
            is_whole = each.weights.transpose(_memory_order(each.weights)).flags.c_contiguous
            if is_whole and not ((kept[:, 0] < high) & (low < kept[:, 1])).any():
                self._replacing.setdefault((low, high), each)

    def add(self, name: str, tensor: Any) -> Region:
        is_weights = isinstance(tensor, np.ndarray) and tensor.dtype == np.float32 and tensor.flags.c_contiguous
        if not is_weights or (found := self._replacing.get(_bounds(tensor))) is None:
            return super().add(name, tensor)
        weights, (numbers, segment, view, depth), cells = found
        region = super().add(name, cells)
        described = {"numbers": numbers, "segment": segment, "view": view, "depth": depth, "shape": tensor.shape}
        self.add_section(NARROW + name, json.dumps(described | {"axes": _memory_order(weights)}).encode())
        self.version, self._cells[region.offset] = NARROW_VERSION, cells
        return region._replace(name=WIDENED + name)

    def as_written(self, offsets: Offsets) -> Offsets:
        """Return a frontend's arrays and their offsets, with cells in the place of the weights that they replaced."""
        return [(self._cells.get(offset, array), offset) for array, offset in offsets]


def _memory_order(view: Array) -> list[int]:
    """Return the axes of a view, from the one with the longest stride."""
    return sorted(range(view.ndim), key=lambda axis: -view.strides[axis])


def _bounds(array: Array) -> tuple[int, int]:
    """Return the addresses between which an array lies."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True) if size]
    low = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + array.itemsize
