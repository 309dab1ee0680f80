from collections.abc import Callable as _Function
from collections.abc import Iterable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np

from mmrt._core import Allocation, Guard
from mmrt.dtypes import Array

OPCODES: dict[str, int]
WINDOW_KINDS: dict[str, int]
CELL_KINDS: dict[str, int]
IS_TRIAL: ContextVar[bool]
LATENCY_BOUNDS: tuple[float, ...]

_Sizes = tuple[int, ...]

def thread_class(threads: int) -> int: ...
def pack(item: object) -> bytes: ...
def unpack(packed: bytes) -> Any: ...
def instruction_sets(with_vnni: bool = False) -> list[str]: ...

class Runtime:
    def __init__(self, threads: int, instruction_set: str | None = None) -> None: ...
    @property
    def threads(self) -> int: ...
    @property
    def closed(self) -> bool: ...
    @property
    def instruction_set(self) -> str: ...
    def close(self) -> None: ...
    def release_idle(self) -> bool: ...

class Program:
    def __init__(
        self,
        runtime: Runtime,
        words: bytes,
        reads: Iterable[int],
        sizes: Iterable[int],
        results: Iterable[Array | _Sizes],
        constants: Allocation | list[Array],
        derived_bytes: int = 0,
        spans: list[tuple[int, int]] | None = None,
        is_stored: bool = False,
    ) -> None: ...
    @property
    def arena_bytes(self) -> int: ...

class ProgramCache:
    def __init__(
        self, runtime: Runtime, specialise: _Function[[list[Array]], Program | Plan], by_value: Iterable[bool]
    ) -> None: ...
    @property
    def programs(self) -> dict[bytes, Program | Plan]: ...

SCALAR_OPS: dict[str, int]

class ScalarKernel:
    def __init__(self, op: str, index: int = 0, count: int = 0, any_tensor: bool = False) -> None: ...
    @property
    def inputs(self) -> int: ...

class Call:
    def __init__(
        self,
        kernel: ProgramCache | Loop | _Function[..., Any] | None,
        label: str,
        reads: Iterable[int],
        writes: Iterable[tuple[int, int]],
        frees: Iterable[int],
        guards: Iterable[int],
        takes: int | None = None,
        scalar: ScalarKernel | None = None,
    ) -> None: ...
    @property
    def kernel(self) -> ProgramCache | Loop | _Function[..., Any] | None: ...
    @property
    def label(self) -> str: ...

class UnforeseenError(Exception): ...

class Plan:
    def __init__(
        self,
        calls: Iterable[Call],
        slots: list[Any],
        results: Iterable[int],
        fallback: _Function[[], Plan] | None = None,
    ) -> None: ...
    @property
    def calls(self) -> tuple[Call, ...]: ...
    def __call__(self, *inputs: Any) -> list[Any]: ...

class Loop:
    def __init__(self, body: Plan, carried: int, exits: int) -> None: ...
    @property
    def body(self) -> Plan: ...

class Feed:
    dtype: np.dtype[Any] | None
    shape: _Sizes | None
    def __init__(
        self, dtype: np.dtype[Any] | None, shape: Iterable[int] | None, convert: _Function[[Any], Any]
    ) -> None: ...

class Histogram:
    def __init__(self, bounds: Iterable[float]) -> None: ...
    @property
    def count(self) -> int: ...
    @property
    def total(self) -> float: ...
    def add(self, value: float) -> None: ...
    def buckets(self) -> dict[float, int]: ...

class RunCounts:
    parent: RunCounts | None
    def clear(self) -> None: ...
    def add_failure(self) -> None: ...
    def report(self) -> dict[str, Any]: ...

def kept_between_runs(runtime: Runtime) -> tuple[int, int]: ...

class Callable:
    plan: Plan
    feeds: tuple[Feed, ...]
    def __init__(
        self,
        runtime: Runtime,
        plan: Plan,
        feeds: Iterable[Feed],
        arrange: _Function[[Iterator[Any]], Any] | None,
        path: str,
        guard: Guard,
        counts: RunCounts,
    ) -> None: ...
    def __call__(self, *values: Any) -> Any: ...
    def close(self) -> None: ...
    def profile(self, *values: Any) -> list[tuple[str, float, float, bool]]: ...
