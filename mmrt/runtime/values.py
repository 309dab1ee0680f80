"""Symbolic float32 arrays, and the work that is recorded to compute them.

A Value is a strided view of a buffer. It has the few NumPy calls that `ops/movement.py` uses, so those ops cost
nothing until a kernel needs their result laid out differently.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np

from mmrt.dtypes import MAX_RANK, Array
from mmrt.runtime._native import ARENA, CONSTANT, MAX_LEADING_AXES, PANEL, Step

Sizes = tuple[int, ...]
Lead = tuple[tuple[int, int], ...]  # the (size, stride) of each leading axis, after merging all that can be
Operand = tuple["Buffer", int, Lead, int]  # rows of floats: a buffer, an offset, the rows and the column stride

FLOAT32 = np.dtype(np.float32)
_MOST_ELEMENTS = 1 << 40  # far above any memory, and far below where native arithmetic would overflow


class UnsupportedError(Exception):
    """No native step covers this case, so the op's NumPy definition runs instead, and reports any mistake."""


def expect(condition: object) -> None:
    if not condition:
        raise UnsupportedError


class Buffer:
    """Memory for `size` floats: a constant `array`, an input or output, or a place in the arena."""

    __slots__ = ("array", "base", "layouts", "offset", "readers", "size")

    def __init__(self, size: int, base: int = ARENA, array: Array | None = None) -> None:
        self.size = size
        self.base = base
        self.array = array
        self.offset = 0
        self.readers = 0
        self.layouts: dict[str, Array] | None = None


class Map:
    """`out = op(a, b)` over rows x columns, or a reduction of each row of `a`."""

    __slots__ = ("a", "b", "columns", "op", "out", "rows")

    def __init__(self, op: str, rows: int, columns: int, out: Operand, a: Operand, b: Operand | None) -> None:
        self.op, self.rows, self.columns, self.out, self.a, self.b = op, rows, columns, out, a, b

    def needs_whole_rows(self, columns: int) -> bool:
        return self.columns != columns or self.op.startswith("row_")


class Head:
    """A GEMM or a window, which takes the maps after it as its ending. `step` is called with that and `arguments`."""

    __slots__ = (
        "arguments",
        "columns",
        "has_whole_rows",
        "is_one_gemm",
        "label",
        "out",
        "pixels",
        "reads",
        "rows",
        "step",
        "stores_once",
        "window",
    )

    def __init__(
        self, label: str, step: Callable[..., Step], arguments: tuple[Any, ...], reads: list[Buffer], out: Value
    ) -> None:
        self.label, self.step, self.arguments, self.reads = label, step, arguments, reads
        self.out = out.operand(out.shape)
        self.columns = out.shape[-1]
        self.rows = out.buffer.size // self.columns
        self.has_whole_rows = False  # it loses little by doing whole rows in each task, so it can take reductions
        self.is_one_gemm = False  # of one batch and one group, so that any range of its rows can be computed
        self.stores_once = True  # it keeps no partial sums in its output
        self.pixels: tuple[Buffer, int, int] | None = None  # its input, rows and columns, if that is read in order
        self.window: tuple[int, float] | None = None  # its output's image rows, and how many of them a window overlaps


def row_major(shape: Sequence[int]) -> Sizes:
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


def merge_axes(shape: Sequence[int], strides: Sequence[int]) -> Lead:
    """Return the fewest (size, stride) axes that walk the same elements in the same order."""
    merged: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if size == 1:
            continue
        if merged and merged[-1][1] == size * stride:
            size *= merged.pop()[0]
        merged.append((size, stride))
    expect(len(merged) <= MAX_LEADING_AXES)
    return tuple(merged) or ((1, 0),)


def broadcast_shape(a: Sizes, b: Sizes) -> Sizes:
    if len(a) < len(b):
        a, b = b, a
    if a[len(a) - len(b) :] == b:
        return a
    return np.broadcast_shapes(a, b)


class Value:
    __slots__ = ("buffer", "offset", "recorder", "shape", "strides")

    dtype = FLOAT32

    def __init__(self, recorder: Recorder, buffer: Buffer, offset: int, shape: Sizes, strides: Sizes | None) -> None:
        self.recorder, self.buffer, self.offset, self.shape = recorder, buffer, offset, shape
        self.strides = strides  # None where it is known to be row-major

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def number(self) -> float | None:
        """The value of a constant scalar."""
        array = None if self.shape else self.buffer.array
        return None if array is None or array.size > 1 else array.item()

    @property
    def steps(self) -> Sizes:
        """The stride of each axis."""
        return row_major(self.shape) if self.strides is None else self.strides

    @property
    def is_row_major(self) -> bool:
        return self.strides is None or merge_axes(self.shape, self.strides) in (((self.size, 1),), ((1, 0),))

    def view(self, offset: int, shape: Sequence[int], strides: Sequence[int] | None) -> Value:
        expect(len(shape) <= MAX_RANK and min(shape, default=1) > 0 and prod(shape) <= _MOST_ELEMENTS)
        return Value(self.recorder, self.buffer, offset, tuple(shape), None if strides is None else tuple(strides))

    def operand(self, shape: Sizes) -> Operand:
        """Return this value, broadcast to `shape`, as rows along the last axis."""
        columns = shape[-1] if shape else 1
        if self.strides is None and (self.shape == shape or self.shape == shape[-1:] or not self.shape):
            rows = prod(shape[:-1])
            lead = ((rows, columns if rows > 1 and self.shape == shape else 0),)
            return self.buffer, self.offset, lead, int(columns > 1 and self.shape != ())
        strides = self.broadcast_to(shape).steps
        return self.buffer, self.offset, merge_axes(shape[:-1], strides[:-1]), strides[-1] if columns > 1 else 0

    def with_unit_columns(self) -> Value:
        """Return the same elements with each row contiguous."""
        unit = self.strides is None or not self.shape or self.shape[-1] == 1 or self.strides[-1] == 1
        return self if unit else self.recorder.copy(self)

    def contiguous(self) -> Value:
        return self.view(self.offset, self.shape, None) if self.is_row_major else self.recorder.copy(self)

    def broadcast_to(self, shape: Sequence[int]) -> Value:
        extra = len(shape) - len(self.shape)
        expect(extra >= 0 and all(own in (1, size) for own, size in zip(self.shape, shape[extra:], strict=True)))
        strides = [stride if size > 1 else 0 for size, stride in zip(self.shape, self.steps, strict=True)]
        return self.view(self.offset, shape, [0] * extra + strides)

    def transpose(self, axes: Sequence[int]) -> Value:
        strides = self.steps
        expect(sorted(axes) == list(range(self.ndim)))
        return self.view(self.offset, [self.shape[axis] for axis in axes], [strides[axis] for axis in axes])

    def reshape(self, shape: Sequence[int]) -> Value:
        expect(prod(shape) == self.size)
        if self.strides is None:
            return self.view(self.offset, shape, None)
        runs = list(merge_axes(self.shape, self.strides))
        strides, (left, stride) = [], runs.pop()
        for size in reversed(shape):
            if left == 1 and runs:
                left, stride = runs.pop()
            if left % size:  # the new axis would straddle two runs
                return self.recorder.copy(self).reshape(shape)
            strides.append(stride)
            left, stride = left // size, stride * size
        return self.view(self.offset, shape, strides[::-1])

    def __getitem__(self, key: tuple[Any, ...]) -> Value:
        items: list[Any] = list(key) if ... in key else [*key, ...]
        untouched = self.ndim + 1 - sum(item is not None for item in items)
        expect(untouched >= 0 and items.count(...) == 1)
        items[items.index(...) : items.index(...) + 1] = [slice(None)] * untouched
        axes = zip(self.shape, self.steps, strict=True)
        offset, shape, strides = self.offset, list[int](), list[int]()
        for item in items:
            size, stride = (1, 0) if item is None else next(axes)
            picked = range(size)[slice(None) if item is None else item]
            if isinstance(picked, range):
                shape.append(len(picked))
                strides.append(picked.step * stride if len(picked) > 1 else 0)
            offset += stride * (picked.start if isinstance(picked, range) else picked)
        return self.view(offset, shape, strides)

    def __array_function__(self, function: Any, types: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Value:
        if function is np.broadcast_to:
            return self.broadcast_to(args[1])
        if function is np.concatenate:
            return self.recorder.concatenate(*args)
        expect(function is np.pad)
        return Padded(self, args[1], float(kwargs["constant_values"]))


class Padded(Value):
    """A value with a border. A window reads the value itself; for anything else, the padding is carried out."""

    __slots__ = ("fill", "source", "widths")

    def __init__(self, source: Value, widths: Sequence[Sequence[int]], fill: float) -> None:
        self.recorder, self.offset, self.strides = source.recorder, 0, None
        self.source, self.widths, self.fill = source, widths, fill
        self.shape = tuple([size + before + after for size, (before, after) in zip(source.shape, widths, strict=True)])

    def __getattr__(self, name: str) -> Buffer:
        if name != "buffer":
            raise AttributeError(name)
        recorder = self.recorder
        fill, inside = recorder.scalar(self.fill), recorder.new(self.shape)
        for axis, (before, after) in enumerate(self.widths):
            outer, end = [slice(None)] * axis, self.shape[axis] - after
            for border in [slice(before)] * (before > 0) + [slice(end, None)] * (after > 0):
                recorder.copy(fill, inside[(*outer, border)])
            if before or after:
                inside = inside[(*outer, slice(before, end))]
        recorder.copy(self.source, inside)
        self.buffer = inside.buffer
        return self.buffer


def _repeats_short_rows(a: Value, b: Value, shape: Sizes) -> bool:
    """Say whether one operand is a few short rows that repeat, as a group norm's are. They run faster as one row."""
    if len(shape) < 3 or not 1 < shape[-1] < PANEL or shape[-2] == 1 or shape[-3] < PANEL:
        return False
    small, large = (a, b) if a.size < b.size else (b, a)
    return large.shape == shape and large.is_row_major and (1, 1, 1, *small.shape)[-3:-1] == (1, shape[-2])


class Recorder:
    """Makes values, and lists in order the work that computes them."""

    def __init__(self) -> None:
        self.work: list[Map | Head] = []
        self.arrays: list[Array] = []

    def new(self, shape: Sizes, base: int = ARENA) -> Value:
        size = prod(shape)
        expect(0 < size <= _MOST_ELEMENTS)
        return Value(self, Buffer(size, base), 0, shape, None)

    def constant(self, array: Array) -> Value:
        flags = array.flags
        expect(array.dtype == FLOAT32 and array.size and flags.aligned)
        self.arrays.append(array)
        strides = None if flags.c_contiguous else tuple([stride // 4 for stride in array.strides])
        return Value(self, Buffer(array.size, CONSTANT, array), 0, array.shape, strides)

    def scalar(self, number: float) -> Value:
        return self.constant(np.array(number, FLOAT32))

    def map(self, op: str, a: Value, b: Value | float | None = None) -> Value:
        """Return `op(a, b)`, broadcast as NumPy would."""
        if isinstance(b, float):
            b = self.scalar(b)
        if b is not None and op in ("mul", "div") and (simpler := self._by_number(op, a, b)) is not None:
            return simpler
        shape = a.shape if b is None else broadcast_shape(a.shape, b.shape)
        if b is not None and _repeats_short_rows(a, b, shape):
            a, b = (self._with_joined_rows(each, shape) for each in (a, b))
            return self.map(op, a, b).reshape(shape)
        first, second = self._readable(a, shape), None if b is None else self._readable(b, shape)
        out = self.new(shape)
        self._record(op, shape, out.operand(shape), first, second)
        return out

    def reduce_rows(self, op: str, a: Value) -> Value:
        """Reduce along the last axis, which stays, with size 1."""
        if a.shape[-1] == 1:
            return a
        rows, out = a.with_unit_columns().operand(a.shape), self.new((*a.shape[:-1], 1))
        self._record(op, a.shape, out.operand(out.shape), rows, None)
        return out

    def copy(self, source: Value, target: Value | None = None) -> Value:
        """Copy into `target`, which has contiguous rows, or else into a new row-major value."""
        into = target or self.new(source.shape)
        a, out = source.broadcast_to(into.shape), into
        while (
            out.ndim > 1
            and all(  # long rows copy faster
                1 in v.shape[-2:] or v.steps[-2] == v.steps[-1] * v.shape[-1] for v in (a, out)
            )
        ):
            shape = (*out.shape[:-2], out.shape[-2] * out.shape[-1])
            if out.reshape(shape).steps[-1] != 1 and shape[-1] > 1:
                break
            a, out = a.reshape(shape), out.reshape(shape)
        self._record("copy", out.shape, out.operand(out.shape), a.operand(out.shape), None)
        return into

    def concatenate(self, parts: Sequence[Value], axis: int) -> Value:
        first = parts[0].shape
        axis = range(len(first))[axis]
        out, start = self.new((*first[:axis], sum(part.shape[axis] for part in parts), *first[axis + 1 :])), 0
        for part in parts:
            target = out[(*[slice(None)] * axis, slice(start, start + part.shape[axis]))]
            expect(part.shape == target.shape)
            self.copy(part, target)
            start += part.shape[axis]
        return out

    def head(self, head: Head) -> None:
        for buffer in head.reads:
            buffer.readers += 1
        self.work.append(head)

    def _by_number(self, op: str, a: Value, b: Value) -> Value | None:
        """Skip a factor of 1, and multiply instead of dividing by a constant, as TensorFlow's optimiser does."""
        if b.number is None:
            return b if op == "mul" and a.number == 1 else None
        if b.number == 1:
            return a
        return self.map("mul", a, 1 / b.number) if op == "div" and 1e-30 < abs(b.number) < 1e30 else None

    def _with_joined_rows(self, value: Value, shape: Sizes) -> Value:
        lead = value.shape[:-2]
        return value.broadcast_to((*lead, *shape[-2:])).reshape((*lead, shape[-2] * shape[-1]))

    def _readable(self, value: Value, shape: Sizes) -> Operand:
        operand = value.operand(shape)
        return operand if operand[3] in (0, 1) else self.copy(value).operand(shape)

    def _record(self, op: str, shape: Sizes, out: Operand, a: Operand, b: Operand | None) -> None:
        a[0].readers += 1
        if b is not None:
            b[0].readers += 1
        self.work.append(Map(op, prod(shape[:-1]), shape[-1] if shape else 1, out, a, b))
