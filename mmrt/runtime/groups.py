"""Group: the work that fuses into one step.

Consecutive maps over the same rows become one formula. After a GEMM or a window, the first of them become its
epilogue, and the rest run on each block as it is finished. Layer norm, softmax and GELU fuse by this rule alone,
however a graph spells them.
"""

from __future__ import annotations

from math import gcd, inf
from typing import Any

import numpy as np

from mmrt.runtime._native import ARENA, PANEL, Ending, Formula, FormulaStep, Runtime, Step
from mmrt.runtime.values import Buffer, Head, Map, Operand, Recorder

_MOST_MAPS = 64  # in one formula, which bounds its scratch memory
_BIAS, _SCALE, _SHIFT, _RESIDUAL, _LOW, _HIGH = range(6)  # the epilogue's terms, in the order that it applies them


class Group:
    """The work of one step."""

    __slots__ = ("bounds", "columns", "head", "maps", "out", "reads", "rows", "temporary", "terms", "written")

    def __init__(self, first: Head | Map) -> None:
        self.rows, self.columns, self.out = first.rows, first.columns, first.out
        self.head = first if isinstance(first, Head) else None
        self.maps: list[Map] = []
        self.written = {first.out[0]: first.out}
        self.reads = {buffer: first.reads.count(buffer) for buffer in first.reads} if isinstance(first, Head) else {}
        self.terms: list[Operand | None] = [None] * 4
        self.bounds: tuple[float, float] | None = None
        self.temporary: set[Buffer] = set()
        if isinstance(first, Map):
            self.add(first)

    def admits(self, item: Map) -> bool:
        written, head = self.written, self.head
        if item.rows != self.rows or item.out[0] in written or len(self.maps) >= _MOST_MAPS:
            return False
        if item.columns != self.columns and item.columns != 1 and (head or self.columns != 1):
            return False
        if head and not head.has_whole_rows and item.needs_whole_rows(self.columns):
            return False
        # What this step computes can be read only row for row, as it was written.
        return written.get(item.a[0], item.a) == item.a and (not item.b or written.get(item.b[0], item.b) == item.b)

    def add(self, item: Map) -> None:
        self.maps.append(item)
        self.columns = max(self.columns, item.columns)
        self.written[item.out[0]] = item.out
        for operand in (item.a, item.b):
            if operand:
                self.reads[operand[0]] = self.reads.get(operand[0], 0) + 1

    def take_epilogue(self, recorder: Recorder) -> None:
        """Move into the head's epilogue the leading maps that have its form."""
        stage, taken = _BIAS, 0
        for item in self.maps:
            if item.b is None or self.out not in (item.a, item.b) or self.out[0].readers != 1 or len(item.out[2]) > 1:
                break
            other = item.b if item.a == self.out else item.a
            term = self._term_for(item, other, stage)
            if term is None:
                break
            known = other[0].array
            if term >= _LOW:
                assert known is not None
                low, high = self.bounds or (-inf, inf)
                self.bounds = (known.item(), high) if term == _LOW else (low, known.item())
            elif not other[3] and self.columns > 1:  # one number, where the epilogue reads one per column
                assert known is not None
                self.terms[term] = recorder.constant(np.full(self.columns, known.item(), np.float32)).operand(
                    (self.columns,)
                )
            else:
                self.terms[term] = other
            del self.written[self.out[0]]
            self.out, stage, taken = item.out, term + 1, taken + 1
        del self.maps[:taken]

    def _term_for(self, item: Map, other: Operand, stage: int) -> int | None:
        buffer, _, lead, column = other
        if len(lead) > 1 or item.columns != self.columns:
            return None
        number = buffer.array.item() if buffer.array is not None and buffer.size == 1 else None
        per_column = lead[0][1] == 0 and (column or self.columns == 1 or number is not None)
        if item.op == "add":
            if per_column and stage in (_BIAS, _SHIFT):
                return stage
            return _RESIDUAL if stage <= _RESIDUAL and (column or self.columns == 1) else None
        if item.op == "mul":
            return _SCALE if per_column and stage <= _SCALE else None
        term = {"max": _LOW, "min": _HIGH}.get(item.op, -1)
        return term if term >= stage and number is not None and number == number else None

    def widen(self, recorder: Recorder) -> None:
        """Join rows that would leave most of a vector empty, as an RGB image's do, repeating constants to match."""
        columns, joined = self.columns, gcd(self.rows, PANEL)
        if not 1 < columns < PANEL or joined == 1 or any(item.needs_whole_rows(columns) for item in self.maps):
            return
        rows, wide = self.rows // joined, {}
        for operand in {each for item in self.maps for each in (item.out, item.a, item.b) if each}:
            buffer, offset, lead, column = operand
            if (lead, column) in ((((self.rows, columns),), 1), (((self.rows, 0),), 0)):
                wide[operand] = buffer, offset, ((rows, lead[0][1] * joined),), column
            elif lead == ((self.rows, 0),) and column == 1 and buffer.array is not None and buffer.size == columns:
                if not buffer.array.flags.c_contiguous:
                    return
                wide[operand] = recorder.constant(np.tile(buffer.array.ravel(), joined)).buffer, 0, ((rows, 0),), 1
                self.reads[wide[operand][0]] = 1
            else:
                return
        self.rows, self.columns = rows, columns * joined
        for item in self.maps:
            item.out, item.a, item.b = wide[item.out], wide[item.a], item.b and wide[item.b]
            item.columns = self.columns

    def find_temporaries(self) -> None:
        """Find the buffers that live only inside this step, and so need no place in the arena."""
        for item in self.maps:
            buffer = item.out[0]
            if buffer.base == ARENA and buffer.readers == self.reads.get(buffer) and item.op != "copy":
                self.temporary.add(buffer)
                del self.written[buffer]
        sums, last = self.out[0], self.maps[-1] if self.maps else None
        if not (self.head and last and last.out[0] in self.written and last.op != "copy"):
            return
        if sums.readers == self.reads.get(sums) and len(last.out[2]) == 1 and last.out[3] == self.out[3]:
            # The head can write where the last map will.
            for item in self.maps:
                item.a, item.b = (last.out if each == self.out else each for each in (item.a, item.b))  # type: ignore[assignment]
            del self.written[sums]
            self.temporary.add(sums)
            self.out = last.out

    def overwritable(self, buffer: Buffer) -> list[Buffer]:
        """Return the buffers whose place the result `buffer` may take, if nothing reads them after this step."""
        if self.head:
            out = self.out
            read = [self.terms[_RESIDUAL]] if self.head.stores_once else []
        else:
            out = self.maps[-1].out  # written last, and so after every read of the same tile
            read = [operand for item in self.maps for operand in (item.a, item.b)]
        if out[0] is not buffer or buffer.size != self.rows * self.columns:
            return []
        alike = [
            operand[0] for operand in read if operand and operand[1:] == out[1:] and operand[0].size == buffer.size
        ]
        return [other for other in alike if alike.count(other) == self.reads[other] and other not in self.written]

    def formula(self) -> Formula:
        unread = {buffer: buffer.readers for buffer in self.temporary}
        numbers: dict[Buffer, int] = {}
        spare: list[int] = []
        instructions = []

        def argument(operand: Operand) -> tuple[Any, ...]:
            return (numbers[operand[0]], operand[3]) if operand[0] in numbers else operand

        for item in self.maps:
            if item.out[0] in unread:
                numbers[item.out[0]] = spare.pop() if spare else len(set(numbers.values()))
            narrow = item.columns != self.columns
            instructions.append((item.op, narrow, argument(item.out), argument(item.a), argument(item.b or item.a)))
            for operand in (item.a, item.b):
                if operand and operand[0] in numbers:
                    unread[operand[0]] -= 1
                    if not unread[operand[0]]:
                        spare.append(numbers[operand[0]])
        return Formula(instructions, self.columns)

    def step(self, runtime: Runtime) -> Step:
        ops = [item.op for item in self.maps]
        if self.head is None:
            step: Step = FormulaStep(runtime, self.rows, self.formula())
            step.label = f"{' '.join(ops)} {self.rows}x{self.columns}"
        else:
            ending = Ending(self.out, tuple(self.terms), self.bounds, self.formula() if ops else None)
            step = self.head.step(runtime, ending, *self.head.arguments)
            step.label = " ".join((self.head.label, *ops))
        return step
