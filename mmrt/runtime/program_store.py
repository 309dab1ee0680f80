"""The programs that a package stores: the names and the header of their sections, and the plan that runs them.

This is on the way to the first answer, so it reads neither the graph nor any JSON.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from mmrt.errors import DataLossError, UnimplementedError
from mmrt.executor._executor import Call, Plan, Program, ProgramCache, Runtime, thread_class

if TYPE_CHECKING:
    from collections.abc import Callable, Iterable, Sequence

    from mmrt.dtypes import Array
    from mmrt.storage.package import IndexedPackage

    Sizes = tuple[int, ...]

# Sections. Raise the first number when a frontend, a pass, a layout or the table of the prepared graph changes, and
# the second when the bytecode does. Programs are compiled from the prepared graph, so they go stale with it.
PREPARED = "plan.3"
PROGRAMS = f"{PREPARED}.program.2"  # holds the signatures, and starts the name of each program's section
SMALL_CONSTANTS = f"{PREPARED}.constants"  # which programs share with the prepared graph

ANY_THREADS = 0  # in the name of a program that suits every number of them
OPEN = -1  # a batch size that may be any
MAX_RANK, _MAX_SIZE = 16, 1 << 40  # of a feed or a result


def program_section(threads: int, batch: int, feeds: list[str], fetches: list[str]) -> str:
    """`feeds` and `fetches` are the tensors' full names, sorted."""
    return f"{PROGRAMS} {threads and thread_class(threads)} {batch} {(feeds, fetches)!a}"


def synonym_section(name: str) -> str:
    """Name the section that holds a tensor's full name, if `name` is another way to ask for it."""
    return f"{PROGRAMS} synonym {name!a}"


def at_batch(shape: Sizes, batch: int) -> Sizes:
    return tuple([batch if size == OPEN else size for size in shape])


def header(declared: Iterable[Sizes], results: Iterable[Any], reads: Sequence[int]) -> list[int]:
    """Return the words before the bytecode: the shapes of the feeds and of the results, and which feeds are read."""
    return [word for numbers in (*declared, *results, reads) for word in (len(numbers), *numbers)]


class _Section:
    """One program, with its header read."""

    def __init__(self, content: bytes, feeds: int, fetches: int) -> None:
        self.content, self.position = content, 0
        self.declared = [self._numbers(MAX_RANK, OPEN, _MAX_SIZE) for _ in range(feeds)]
        self.results = [self._numbers(MAX_RANK, 1, _MAX_SIZE) for _ in range(fetches)]
        self.reads = self._numbers(feeds, 0, feeds - 1)
        self.bytecode = content[self.position :]

    def _numbers(self, most: int, low: int, high: int) -> Sizes:
        return tuple([self._word(low, high) for _ in range(self._word(0, most))])

    def _word(self, low: int, high: int) -> int:
        start, self.position = self.position, self.position + 8
        word = int.from_bytes(self.content[start : self.position], "little", signed=True)
        if self.position > len(self.content) or not low <= word <= high:
            raise DataLossError("a stored program is not valid: its header is cut short or out of range")
        return word


def load(
    package: IndexedPackage,
    runtime: Runtime,
    fetches: list[str],
    feeds: list[str],
    make_plan: Callable[[list[str], list[str]], Plan],
) -> tuple[Plan, list[Sizes]] | None:
    """Return a plan that runs the stored programs of a call, and each feed's declared shape; None if there are none.

    On shapes that no stored program takes, the plan runs `make_plan(fetches, feeds)`.
    """
    feeds, fetches = ([_full_name(package, name) for name in names] for names in (feeds, fetches))
    given, wanted = sorted(feeds), sorted(set(fetches))

    def find(batch: int) -> _Section | None:
        for threads in (runtime.threads, ANY_THREADS):
            if (section := package.section(program_section(threads, batch, given, wanted))) is not None:
                return _Section(bytes(section.raw()), len(given), len(wanted))
        return None

    if (single := find(1)) is None:
        return None
    package.section(SMALL_CONSTANTS)  # checks them
    declared, planned = single.declared, list[Plan]()

    def specialise(arrays: list[Array]) -> Program | Plan:
        shapes = [array.shape for array in arrays]
        batch = max([shape[0] for shape, each in zip(shapes, declared, strict=True) if each[:1] == (OPEN,)], default=1)
        stored = single if batch == 1 else find(batch)
        if stored is not None and shapes == [at_batch(shape, batch) for shape in stored.declared]:
            sizes = [arrays[read].size for read in stored.reads]
            pending = package.pending_checks
            spans: list[tuple[int, int]] | None = [] if pending else None
            try:
                program = Program(runtime, stored.bytecode, stored.reads, sizes, stored.results, package.file, 0, spans)
            except UnimplementedError:  # a later mmrt stored it, with an opcode that this one lacks
                pass
            else:
                for checks in pending:
                    checks.require_spans(spans or (), threads=runtime.threads)
                return program
        if not planned:
            planned.append(make_plan(wanted, given))
        return planned[0]

    # The plan is one call. Its slots are the feeds in the caller's order, then the results in the stored order.
    reads, first_result = [feeds.index(feed) for feed in given], len(feeds)
    writes = [(position, first_result + position) for position in range(len(wanted))]
    call = Call(ProgramCache(runtime, specialise, [False] * len(feeds)), "native steps", reads, writes, reads, ())
    slots: list[Any] = [None] * (first_result + len(wanted))
    plan = Plan([call], slots, [first_result + wanted.index(fetch) for fetch in fetches])
    return plan, [declared[given.index(feed)] for feed in feeds]


def _full_name(package: IndexedPackage, name: str) -> str:
    section = package.section(synonym_section(name))
    return name if section is None else bytes(section.raw()).decode(errors="surrogateescape")
