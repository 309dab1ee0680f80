"""The sections that hold a package's plans, and the first program of a call, which needs not even the compiler.

A call that is one partition, of float32 feeds with at most their batch open, has its bytecode stored for a batch of 1.
"""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from mmrt import dtypes
from mmrt.errors import DataLossError
from mmrt.executor._executor import Call, Plan, Program, ProgramCache, Runtime, UnforeseenError, thread_class, unpack

if TYPE_CHECKING:
    from collections.abc import Callable

    from mmrt.storage.package import IndexedPackage

    Declared = tuple[dtypes.DType | None, tuple[int, ...] | None]

# Sections. Raise the first number when a frontend, a pass, a layout or the table of the prepared graph changes, and
# the second when a stored plan's form, a primitive or the bytecode does. Those go stale with the prepared graph.
PREPARED = "plan.4"
PROGRAMS = f"{PREPARED}.program.4"  # holds the signatures, and starts the name of each plan's section
INTERFACE = f"{PREPARED}.interface"  # what an ONNX model declares, as `graph.interface` describes
SMALL_CONSTANTS = f"{PREPARED}.constants"  # which plans share with the prepared graph

ANY_THREADS = 0  # in the name of a first program that suits every number of them
# What reading a stored form raises if it is not what mmrt writes.
MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def packed_section(package: IndexedPackage, name: str, form: Any) -> Any:
    """As `json_section`, for what `pack` wrote."""
    with package.guard:
        if (section := package.section(name)) is None:
            return None
        from mmrt.storage.forms import conforms

        with suppress(*MALFORMED):
            if conforms(content := unpack(bytes(section.raw())), form):
                return content
    raise DataLossError(f"{package.path} is damaged: section {name!r} is corrupt")


def program_section(feeds: list[str], fetches: list[str]) -> str:
    """`feeds` and `fetches` are the tensors' full names, sorted."""
    return f"{PROGRAMS} {(feeds, fetches)!a}"


def synonym_section(name: str) -> str:
    """Name the section that holds a tensor's full name, if `name` is another way to ask for it."""
    return f"{PROGRAMS} synonym {name!a}"


def first_section(threads: int, feeds: list[str], fetches: list[str]) -> str:
    return f"{PROGRAMS} first {threads and thread_class(threads)} {(feeds, fetches)!a}"


def full_names(package: IndexedPackage, names: list[str]) -> list[str]:
    found = [(name, package.section(synonym_section(name))) for name in names]
    return [name if full is None else bytes(full.raw()).decode(errors="surrogateescape") for name, full in found]


def has_plan(package: IndexedPackage, fetches: list[str], feeds: list[str]) -> bool:
    given, wanted = sorted(full_names(package, feeds)), sorted(set(full_names(package, fetches)))
    return package.section(program_section(given, wanted), checked=False) is not None


def stored_requests(package: IndexedPackage) -> list[tuple[tuple[str, ...], tuple[str, ...]]]:
    """Return the fetches and the feeds of each stored plan."""
    from ast import literal_eval

    with package.guard:
        sections = [name for name in package.index.names(True) if name.startswith(f"{PROGRAMS} (")]
    with suppress(*MALFORMED, SyntaxError):
        calls = [literal_eval(name.removeprefix(f"{PROGRAMS} ")) for name in sections]
        return [(tuple(map(str, fetches)), tuple(map(str, feeds))) for feeds, fetches in calls]
    return []


def check_spans(package: IndexedPackage, runtime: Runtime, spans: list[tuple[int, int]]) -> None:
    """Require the checksums of the tensors that lie in these parts of the file."""
    for checks in package.pending_checks:
        checks.require_spans(spans, threads=runtime.threads)


def load_first(
    package: IndexedPackage, runtime: Runtime, fetches: list[str], feeds: list[str], fallback: Callable[[], Plan]
) -> tuple[Plan, list[Declared]] | None:
    """Return a plan that runs a call's first program, and each feed's declared dtype and shape; None if there is none.

    From the first other shapes that it meets, it runs the plan that `fallback` makes.
    """
    feeds, fetches = full_names(package, feeds), full_names(package, fetches)
    given, wanted = sorted(feeds), sorted(set(fetches))
    for threads in (ANY_THREADS, runtime.threads):
        if (section := package.section(first_section(threads, given, wanted))) is not None:
            break
    else:
        return None
    try:
        shapes, reads, results, order, bytecode = unpack(bytes(section.raw()))
        shapes = [tuple(map(int, shapes[given.index(feed)])) for feed in feeds]
        reads = [feeds.index(given[read]) for read in reads]
        results = [tuple(map(int, result)) for result in results]
        writes = [
            (range(len(results))[order[wanted.index(fetch)]], len(feeds) + at) for at, fetch in enumerate(fetches)
        ]
        if type(bytecode) is not bytes:
            raise TypeError("it has no bytecode")
    except MALFORMED as error:
        raise DataLossError(f"a stored program is not valid: {error}") from None

    def specialise(arrays: list[dtypes.Array]) -> Program:
        if [array.shape for array in arrays] != [tuple(map(abs, shape)) for shape in shapes]:
            raise UnforeseenError
        spans: list[tuple[int, int]] | None = [] if package.pending_checks else None
        sizes = [arrays[read].size for read in reads]
        program = Program(runtime, bytecode, reads, sizes, results, package.file, 0, spans, is_stored=True)
        check_spans(package, runtime, spans or [])
        return program

    inputs, outputs = range(len(feeds)), range(len(feeds), len(feeds) + len(fetches))
    call = Call(ProgramCache(runtime, specialise, [False] * len(feeds)), "native steps", inputs, writes, inputs, ())
    return Plan([call], [None] * outputs.stop, outputs, fallback), [(dtypes.FLOAT32, shape) for shape in shapes]
