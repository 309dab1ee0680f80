"""Narrow matrices: weights held in fewer bits than float32 has, in the panels that the GEMM reads.

A matrix B[depth, columns] is an array [panel, line, column] of 32-bit *cells*. A cell has neighbouring numbers of one
column. The depth is cut into *segments*, in which each column has its own scale. A segment's lines are:

    int16     the numbers, two to a cell; then the scales, as float32
    int8      each column's sum, as two int16 that add up to it; the numbers, four to a cell; then the scales
    uint4     the zero points, as float32; the numbers, eight to a cell; then the scales
    uint8     likewise, but four to a cell. The depth of these two fills their cells
    float16   only the numbers, two to a cell. They are finite, and so are those of bfloat16

Graphs and programs hold the cells as float32, whose bits they never look at.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from mmrt.dtypes import Array

# The bits of each kind of number, in the order of their codes in the bytecode.
BITS = {"float32": 32, "int16": 16, "int8": 8, "uint4": 4, "float16": 16, "bfloat16": 16, "uint8": 8}
NUMBERS = tuple(BITS)
PANEL = 16  # columns
DEPTH_UNIT = 4  # the depth is padded with zeros to a multiple of this
LONGEST_SEGMENT = 256  # in which float32 holds any sum of 8-bit factors. Longer ones would be 1% faster, and less exact
LARGEST_WEIGHT = 1e15  # which a scaled sum can be multiplied by without overflowing sooner than in float32

_CELL_BITS = 32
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
        return _CELL_BITS // BITS[self.numbers]

    @property
    def has_header(self) -> bool:
        """Whether each segment starts with a line of sums or of zero points."""
        return self.numbers == "int8" or self.has_zeros

    @property
    def has_zeros(self) -> bool:
        return self.numbers.startswith("uint")

    @property
    def has_scales(self) -> bool:
        return "int" in self.numbers

    def lines(self, depth: int) -> int:
        """Return the lines of a panel that hold its first `depth` rows."""
        return depth // self.per_cell + -(-depth // self.segment) * (self.has_header + self.has_scales)

    def suits(self, shape: tuple[int, ...]) -> bool:
        """Say whether this is a form that cells of `shape` can have. It may have come from a file."""
        sizes = (self.segment, self.depth, *self.shape)
        if self.numbers not in NUMBERS[1:] or not all(type(size) is int and size > 0 for size in sizes):
            return False
        if self.segment % max(DEPTH_UNIT, self.per_cell) or self.padded_depth % self.per_cell:
            return False
        if prod(self.shape) % self.depth or len(shape) != 3 or shape[2] not in (1, PANEL):
            return False
        return shape[:2] == (-(-self.columns // shape[2]), self.lines(self.padded_depth))

    def runs(self) -> Iterator[tuple[slice, slice, int]]:
        """Yield the rows, the lines and the number of the whole segments, and then those of a shorter last one."""
        whole = self.padded_depth // self.segment * self.segment
        for start, end in ((0, whole), (whole, self.padded_depth)):
            if start < end:
                yield slice(start, end), slice(self.lines(start), self.lines(end)), -(-(end - start) // self.segment)


def even_segment(depth: int, longest: int) -> int:
    """Return the length that cuts `depth` into the fewest segments, of nearly equal length and in whole vectors."""
    count = -(-depth // longest)
    return -(-depth // (count * PANEL)) * PANEL


def narrowed(matrix: Array, form: Form, width: int = PANEL) -> Array:
    """Round a finite matrix to int16 or int8, and return its cells in panels of `width` columns."""

    def rounded(segments: Array, columns: slice, rows: slice) -> Array:
        scales = np.abs(segments).max(-1, keepdims=True) / np.float32(np.iinfo(form.numbers).max)
        if width > 1 and form.numbers == "int16":
            norms = np.sqrt(np.square(segments, dtype=np.float64).sum(-1, keepdims=True))
            scales = np.maximum(scales, (norms / _INT16_NORM).astype(np.float32))
        scales = np.maximum(scales, np.finfo(np.float32).smallest_normal)
        levels = np.rint(segments / scales)
        if width > 1 and form.numbers == "int16":  # keeps an infinity's sign, which would double int8's error
            levels = np.where(levels, levels, np.sign(segments))
        return _segment_lines(levels.astype(form.numbers), form, scales, None)

    return _in_panels(matrix, form, width, rounded)


def cells_of(numbers: Array, form: Form, width: int = PANEL, scales: Any = 1, zeros: Any = 0) -> Array:
    """As `narrowed`, for a matrix that has the form's numbers already: 16-bit floats as uint16, and uint4 as uint8.

    `scales`, and the `zeros` of unsigned numbers, broadcast to a row for each segment.
    """
    terms = np.zeros((2, form.columns + -form.columns % width, -(-form.depth // form.segment), 1), np.float32)
    for padded, given in zip(terms, (scales, zeros), strict=True):
        padded[: form.columns, :, 0] = np.atleast_2d(given).T

    def described(segments: Array, columns: slice, rows: slice) -> Array:
        first = rows.start // form.segment
        return _segment_lines(segments, form, *terms[:, columns, first : first + segments.shape[1]])

    return _in_panels(numbers, form, width, described)


def _in_panels(matrix: Array, form: Form, width: int, lines_of: Callable[[Array, slice, slice], Array]) -> Array:
    """`lines_of` takes some columns and rows of the matrix as [column, segment, row], and gives their lines."""
    cells = np.empty((-(-form.columns // width), form.lines(form.padded_depth), width), np.float32)
    step = max(_CHUNK // (form.depth * PANEL), 1) * PANEL
    for first in range(0, form.columns, step):
        part = matrix[:, first : first + step].T
        columns = np.zeros((len(part) + -len(part) % width, form.padded_depth), matrix.dtype)
        columns[: len(part), : form.depth] = part
        lines = np.empty((len(columns), cells.shape[1]), np.float32)
        for rows, where, count in form.runs():
            segments = columns[:, rows].reshape(len(columns), count, -1)
            lines[:, where] = lines_of(segments, slice(first, first + len(columns)), rows).reshape(len(columns), -1)
        cells[first // width :][: len(columns) // width] = lines.reshape(-1, width, cells.shape[1]).swapaxes(1, 2)
    return cells


def _segment_lines(numbers: Array, form: Form, scales: Array, zeros: Any) -> Array:
    """Each segment lies along the last axis."""
    if form.has_zeros:
        filled = packed_nibbles(numbers) if form.numbers == "uint4" else numbers
        return np.concatenate([zeros, filled.view(np.float32), scales], -1)
    if form.numbers == "int8":
        sums = numbers.sum(-1, np.int32)
        in_two = np.stack([sums // 2, sums - sums // 2], -1).astype(np.int16)
        return np.concatenate([in_two.view(np.float32), numbers.view(np.float32), scales], -1)
    return np.concatenate([numbers.view(np.float32), scales], -1) if form.has_scales else numbers.view(np.float32)


def packed_nibbles(numbers: Array) -> Array:
    """Put each two neighbours along the last axis into a byte, the first in its low bits."""
    packed: Array = numbers[..., ::2] | numbers[..., 1::2] << 4
    return packed


def _numbers_in(segments: Array, form: Form) -> Array:
    """Return the numbers of segments whose lines lie along the last axis, as `cells_of` takes them."""
    cells = segments[..., form.has_header : segments.shape[-1] - form.has_scales]
    if form.numbers != "uint4":
        return cells.view(form.numbers if form.has_scales else np.uint16)
    pairs = cells.view(np.uint8)
    return np.stack([pairs & 15, pairs >> 4], -1).reshape(*pairs.shape[:-1], 2 * pairs.shape[-1])


def _values_in(segments: Array, form: Form) -> Array:
    numbers = _numbers_in(segments, form)
    if form.numbers == "float16":
        return numbers.view(np.float16).astype(np.float32)
    if form.numbers == "bfloat16":
        return (numbers.astype(np.uint32) << 16).view(np.float32)
    values: Array = (numbers - segments[..., :1] if form.has_zeros else numbers) * segments[..., -1:]
    return values


def columns_of(cells: Array, form: Form, indices: Array, is_raw: bool = False) -> Array:
    """Return some columns as the rows of a new array. `indices` has one axis, and is in range.

    They are in float32, or with `is_raw` the numbers as `cells_of` takes them.
    """
    width, decode = cells.shape[2], _numbers_in if is_raw else _values_in
    lines = cells[:, :, 0].take(indices, 0) if width == 1 else cells[indices // width, :, indices % width]
    parts = []
    for rows, where, count in form.runs():
        segments = lines[:, where].reshape(len(indices), count, (where.stop - where.start) // count)
        parts.append(decode(segments, form).reshape(len(indices), rows.stop - rows.start))
    return np.ascontiguousarray((np.concatenate(parts, 1) if len(parts) > 1 else parts[0])[:, : form.depth])


def widened(cells: Array, form: Form, is_raw: bool = False) -> Array:
    """Return all the weights as `columns_of` does, as a view of a new array that has each column contiguous."""
    indices, step = np.arange(form.columns), max(_CHUNK // form.depth, 1)
    columns = np.empty((form.columns, form.depth), columns_of(cells, form, indices[:0], is_raw).dtype)
    for first in range(0, form.columns, step):
        columns[first : first + step] = columns_of(cells, form, indices[first : first + step], is_raw)
    return columns.T.reshape(form.shape)
