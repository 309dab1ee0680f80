"""NarrowWriter: writing a narrow matrix in the place of the model's own weights."""

from __future__ import annotations

import json
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from mmrt._core import Tensor
from mmrt.dtypes import UINT8, Array
from mmrt.frontends import Offsets
from mmrt.storage.narrow import Form, packed_nibbles
from mmrt.storage.package import NARROW, NARROW_VERSION, QUANTIZATION, WIDENED
from mmrt.storage.writer import Region, Writer


class Narrowed(NamedTuple):
    """A narrow matrix, and the `weights` that it was made from.

    Those have the shape of its `form`, and lie in the model's own memory if they are a view of that.
    """

    weights: Array
    form: Form
    cells: Array
    packed: Array | None = None  # the model's tensor, if it has two of the weights in each byte
    zeros: Array | None = None  # that were taken from integer weights, with a row for each segment or one for all
    is_uniform: bool = False  # the numbers are within 255 of 0, and each column has one scale
    has_7_bits: bool = False  # they are within 64 of 0

    def tensor(self) -> Array | None:
        """Return all of the model's tensor, if the cells tell it."""
        in_memory = self.weights.transpose(_memory_order(self.weights))
        if not in_memory.flags.c_contiguous or (self.zeros is not None and len(self.zeros) > 1):
            return None
        if self.packed is None:
            return in_memory
        has_all = self.weights.size == 2 * self.packed.size and self.packed.flags.c_contiguous
        is_in_order = has_all and (packed_nibbles(in_memory.view(np.uint8).ravel() & 15) == self.packed.ravel()).all()
        return self.packed if is_in_order else None


class NarrowWriter(Writer):
    """Until it is told of some narrow matrices, it is a plain Writer."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._replacing: dict[tuple[int, int, Any], Narrowed] = {}  # by the tensor's bounds in memory, and its dtype
        self._cells: dict[int, Array] = {}  # that were written, by their offsets

    def replace(self, narrowed: Iterable[Narrowed], still_read: Iterable[Array]) -> None:
        """Have each of these stand for the tensor that it is the whole of, unless some of that is `still_read`."""
        kept = np.array([_bounds(array) for array in still_read], np.uint64).reshape(-1, 2)
        for each in narrowed:
            if (tensor := each.tensor()) is not None:
                low, high = _bounds(tensor)
                if not ((kept[:, 0] < high) & (low < kept[:, 1])).any():
                    self._replacing.setdefault((low, high, tensor.dtype), each)

    def add(self, name: str, tensor: Any) -> Region:
        is_packed = isinstance(tensor, Tensor) and tensor.quantization and tensor.element_type is UINT8
        array = tensor.numpy() if is_packed else tensor
        is_weights = isinstance(array, np.ndarray) and array.flags.c_contiguous
        if not is_weights or (found := self._replacing.get((*_bounds(array), array.dtype))) is None:
            return super().add(name, tensor)
        weights, (numbers, segment, view, depth), cells, _, zeros = found[:5]
        region = super().add(name, cells)
        if is_packed:
            self.add_section(QUANTIZATION + name, json.dumps(tensor.quantization).encode())
        described = {"numbers": numbers, "segment": segment, "view": view, "depth": depth, "shape": array.shape}
        described |= {"axes": _memory_order(weights), "dtype": array.dtype.name, "zeros": _listed(zeros)}
        self.add_section(NARROW + name, json.dumps(described, separators=(",", ":")).encode())
        self.version, self._cells[region.offset] = NARROW_VERSION, cells
        return region._replace(name=WIDENED + name)

    def as_written(self, offsets: Offsets) -> Offsets:
        """Return a frontend's arrays and their offsets, with cells in the place of the weights that they replaced."""
        return [(self._cells.get(offset, array), offset) for array, offset in offsets]


def _listed(zeros: Array | None) -> list[int]:
    """Return each column's zero point, or the one that they all have."""
    listed = [0] if zeros is None else [*map(int, zeros.ravel())]
    return listed if len(set(listed)) > 1 else listed[:1]


def _memory_order(view: Array) -> list[int]:
    """Return the axes of a view, from the one with the longest stride."""
    return sorted(range(view.ndim), key=lambda axis: -view.strides[axis])


def _bounds(array: Array) -> tuple[int, int]:
    """Return the addresses between which an array lies."""
    reaches = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True) if size]
    low = array.ctypes.data + sum(reach for reach in reaches if reach < 0)
    return low, low + sum(map(abs, reaches)) + array.itemsize
