"""Narrow matrices: weights held as small integers, in the panels that the integer GEMM reads.

A matrix B[depth, columns] is an array [panel, line, column] of 32-bit *cells*. A cell has neighbouring numbers of one
column. The depth is cut into *segments*, in which each column has its own scale. A segment's lines are:

    int16    the numbers, two to a cell; then the scales, as float32
    int8     each column's sum, as two int16 that add up to it; the numbers, four to a cell; then the scales

Graphs and programs hold the cells as float32, whose bits they never look at.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import NamedTuple

import numpy as np

from mmrt.dtypes import Array

NUMBERS = ("float32", "int16", "int8")  # in the order of their codes in the bytecode
PANEL = 16  # columns
DEPTH_UNIT = 4  # the depth is padded with zeros to a multiple of this

_CELL_BYTES = 4
_INT16_NORM = 46300  # which keeps a segment's sum within 32 bits, as `include/simd/quantise.h` explains
_CHUNK = 1 << 18  # weights that are worked on at once, and so stay in the cache


class Form(NamedTuple):
    """How weights of `shape` are held. Their first axes make up the matrix's `depth`, and the others its columns."""

    numbers: str
    segment: int
    shape: tuple[int, ...]
    depth: int

    @property
    def columns(self) -> int:
        return prod(self.shape) // self.depth

    @property
    def padded_depth(self) -> int:
        return self.depth + -self.depth % DEPTH_UNIT

    @property
    def per_cell(self) -> int:
        return _CELL_BYTES // np.dtype(self.numbers).itemsize

    @property
    def has_sums(self) -> bool:
        return self.numbers == "int8"

    def lines(self, depth: int) -> int:
        """Return the lines of a panel that hold its first `depth` rows."""
        return depth // self.per_cell + -(-depth // self.segment) * (1 + self.has_sums)

    def suits(self, shape: tuple[int, ...]) -> bool:
        """Say whether this is a form that cells of `shape` can have. It may have come from a file."""
        sizes = (self.segment, self.depth, *self.shape)
        if self.numbers not in NUMBERS[1:] or not all(type(size) is int and size > 0 for size in sizes):
            return False
        if self.segment % DEPTH_UNIT or prod(self.shape) % self.depth or len(shape) != 3 or shape[2] not in (1, PANEL):
            return False
        return shape[:2] == (-(-self.columns // shape[2]), self.lines(self.padded_depth))

    def runs(self) -> Iterator[tuple[slice, slice, int]]:
        """Yield the rows, the lines and the number of the whole segments, and then those of a shorter last one."""
        whole = self.padded_depth // self.segment * self.segment
        for start, end in ((0, whole), (whole, self.padded_depth)):
            if start < end:
                yield slice(start, end), slice(self.lines(start), self.lines(end)), -(-(end - start) // self.segment)


def narrowed(matrix: Array, form: Form, width: int = PANEL, is_whole: bool = False) -> Array:
    """Return the cells of a finite matrix, in panels of `width` columns.

    With `is_whole` its elements are stored as they are, with scales of 1, and so must be integers that fit.
    """
    cells = np.empty((-(-form.columns // width), form.lines(form.padded_depth), width), np.float32)
    step = max(_CHUNK // (form.depth * PANEL), 1) * PANEL
    for first in range(0, form.columns, step):
        part = matrix[:, first : first + step].T
        columns = np.zeros((len(part) + -len(part) % width, form.padded_depth), np.float32)
        columns[: len(part), : form.depth] = part
        lines = np.empty((len(columns), cells.shape[1]), np.float32)
        for rows, where, count in form.runs():
            segments = columns[:, rows].reshape(len(columns), count, -1)
            lines[:, where] = _segment_cells(segments, form, width > 1, is_whole).reshape(len(columns), -1)
        cells[first // width :][: len(columns) // width] = lines.reshape(-1, width, cells.shape[1]).swapaxes(1, 2)
    return cells


def _segment_cells(segments: Array, form: Form, is_multiplied: bool, is_whole: bool) -> Array:
    """Round along the last axis."""
    scales = np.ones((*segments.shape[:-1], 1), np.float32)
    if not is_whole:
        scales = np.abs(segments).max(-1, keepdims=True) / np.float32(np.iinfo(form.numbers).max)
        if is_multiplied and form.numbers == "int16":
            norms = np.sqrt(np.square(segments, dtype=np.float64).sum(-1, keepdims=True))
            scales = np.maximum(scales, (norms / _INT16_NORM).astype(np.float32))
        scales = np.maximum(scales, np.finfo(np.float32).smallest_normal)
    levels = np.rint(segments / scales)
    if is_multiplied and form.numbers == "int16":  # keeps an infinity's sign, which would double int8's error
        levels = np.where(levels, levels, np.sign(segments))
    levels = levels.astype(form.numbers)
    parts = [levels.view(np.float32), scales]
    if form.has_sums:
        sums = levels.sum(-1, np.int32)
        parts.insert(0, np.stack([sums // 2, sums - sums // 2], -1).astype(np.int16).view(np.float32))
    return np.concatenate(parts, -1)


def columns_of(cells: Array, form: Form, indices: Array) -> Array:
    """Return some columns in float32, as the rows of a new array. `indices` has one axis, and is in range."""
    width = cells.shape[2]
    lines = cells[:, :, 0].take(indices, 0) if width == 1 else cells[indices // width, :, indices % width]
    columns = np.empty((len(indices), form.padded_depth), np.float32)
    for rows, where, count in form.runs():
        segments = lines[:, where].reshape(len(indices), count, (where.stop - where.start) // count)
        levels = segments[..., form.has_sums : -1].view(form.numbers)
        np.multiply(levels, segments[..., -1:], out=columns[:, rows].reshape(levels.shape))
    return np.ascontiguousarray(columns[:, : form.depth])


def widened(cells: Array, form: Form) -> Array:
    """Return all the weights in float32, as a view of a new array that has each column contiguous."""
    columns, step = np.empty((form.columns, form.depth), np.float32), max(_CHUNK // form.depth, 1)
    for first in range(0, form.columns, step):
        columns[first : first + step] = columns_of(cells, form, np.arange(first, min(first + step, form.columns)))
    return columns.T.reshape(form.shape)
