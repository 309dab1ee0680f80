"""Group: the work that fuses into one step.

Consecutive maps over the same rows become one formula. After a GEMM or a window, the first of them become its
epilogue, and the rest run on each block as it is finished. Layer norm, softmax and GELU fuse by this rule alone,
however a graph spells them.
"""

from __future__ import annotations

from math import inf
from typing import Any

import numpy as np

from mmrt.runtime._native import ARENA, Ending, Formula, FormulaStep, Runtime, Step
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
        self.reads = dict.fromkeys(first.reads, 0) if isinstance(first, Head) else {}  # how often the maps read each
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
