from collections.abc import Callable as _Function
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from mmrt._core import Guard
from mmrt.dtypes import Array
from mmrt.errors import Error

MAX_LEADING_AXES: int
PANEL: int
PACKED_PASS: int
CONSTANT: int
ARENA: int
INPUT_BAND: int
OUTPUT_BAND: int
FIRST_ARRAY: int

_Operand = tuple[Any, int, tuple[tuple[int, int], ...], int]
_Sizes = tuple[int, ...]

def instruction_sets() -> list[str]: ...
def blame(error: BaseException, culprit: str) -> Error: ...
def as_results(returned: Any) -> list[Any]: ...

class Runtime:
    def __init__(self, threads: int, instruction_set: str | None = None) -> None: ...
    @property
    def threads(self) -> int: ...
    @property
    def closed(self) -> bool: ...
    @property
    def instruction_set(self) -> str: ...
    def close(self) -> None: ...

class Formula:
    def __init__(self, instructions: list[tuple[Any, ...]], columns: int) -> None: ...

class Ending:
    def __init__(
        self,
        out: _Operand,
        terms: tuple[_Operand | None, ...],
        bounds: tuple[float, float] | None,
        formula: Formula | None,
    ) -> None: ...

class Step:
    label: str
    @property
    def flops(self) -> float: ...

class FormulaStep(Step):
    def __init__(self, runtime: Runtime, rows: int, formula: Formula) -> None: ...

class GemmStep(Step):
    def __init__(
        self,
        runtime: Runtime,
        ending: Ending,
        batches: int,
        m: int,
        n: int,
        a: _Operand,
        spans: list[tuple[int, int]],
        b: _Operand,
        b_row: int | None,
        groups: int,
        group_stride: int,
    ) -> None: ...

class WindowStep(Step):
    def __init__(
        self,
        runtime: Runtime,
        ending: Ending,
        kind: str,
        x: _Operand,
        shape: _Sizes,
        pitch: _Sizes,
        weights: _Operand | None,
        window: _Sizes,
        strides: _Sizes,
        dilations: _Sizes,
        before: _Sizes,
        outputs: _Sizes,
        zero_padded: bool,
    ) -> None: ...

class WinogradStep(Step):
    def __init__(
        self,
        runtime: Runtime,
        ending: Ending,
        size: int,
        x: _Operand,
        shape: _Sizes,
        pitch: _Sizes,
        filters: _Operand,
        count: int,
        before: _Sizes,
        outputs: _Sizes,
    ) -> None: ...

class ChainStep(Step):
    def __init__(
        self, runtime: Runtime, producer: Step | None, window: Step, consumer: Step | None, parts: int, by_columns: bool
    ) -> None: ...

class Program:
    def __init__(
        self,
        runtime: Runtime,
        steps: Iterable[Step],
        arena_bytes: int,
        reads: Iterable[int],
        results: Iterable[Array | _Sizes],
        constants: list[Array],
        in_loop: bool,
    ) -> None: ...
    @property
    def steps(self) -> tuple[Step, ...]: ...
    @property
    def arena_bytes(self) -> int: ...

class Segment:
    def __init__(self, specialise: _Function[[list[Array]], Program | Routine], by_value: Sequence[bool]) -> None: ...
    @property
    def programs(self) -> dict[bytes, Program | Routine]: ...

SHORTCUTS: dict[str, int]

class Shortcut:
    def __init__(self, op: str, index: int = 0, count: int = 0, any_tensor: bool = False) -> None: ...
    @property
    def inputs(self) -> int: ...

class Call:
    def __init__(
        self,
        kernel: Segment | Loop | _Function[..., Any] | None,
        label: str,
        reads: Iterable[int],
        writes: Iterable[tuple[int, int]],
        frees: Iterable[int],
        guards: Iterable[int],
        takes: int | None = None,
        shortcut: Shortcut | None = None,
    ) -> None: ...
    @property
    def kernel(self) -> Segment | Loop | _Function[..., Any] | None: ...
    @property
    def label(self) -> str: ...

class Routine:
    def __init__(self, calls: Iterable[Call], slots: list[Any], results: Iterable[int]) -> None: ...
    @property
    def calls(self) -> tuple[Call, ...]: ...
    def __call__(self, *inputs: Any) -> list[Any]: ...

class Loop:
    def __init__(self, body: Routine, carried: int, exits: int) -> None: ...
    @property
    def body(self) -> Routine: ...

class Feed:
    def __init__(
        self, dtype: np.dtype[Any] | None, shape: Iterable[int] | None, convert: _Function[[Any], Array]
    ) -> None: ...

class Callable:
    routine: Routine
    def __init__(
        self,
        runtime: Runtime,
        routine: Routine,
        feeds: Iterable[Feed],
        arrange: _Function[[Iterator[Any]], Any] | None,
        path: str,
        guard: Guard,
    ) -> None: ...
    def __call__(self, *values: Any) -> Any: ...
    def close(self) -> None: ...
    def profile(self, *values: Any) -> list[tuple[str, float, float, bool]]: ...
