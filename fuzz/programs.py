"""The plans that a package stores, with the recipes that native steps are made from."""

import ast
import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path

import mmrt
from fuzz._graphs import Editor, example, for_at_most, on_a_small_machine
from fuzz._sections import edited, narrow_packages, random_packages
from mmrt.executor._executor import instruction_sets
from mmrt.runtime.program_store import ANY_THREADS, PROGRAMS
from tests.support.forged import damaged_plan, input_for, replaced
from tests.support.open_graphs import reshuffled
from tests.support.random_graphs import Case

THREADS = 2
_SETS = instruction_sets(with_vnni=True)


def _sections(package: mmrt.Package) -> list[str]:
    """Return the names of the plan of a package's one call, and of its first program if it has one."""
    starts = f"{PROGRAMS} (", *(f"{PROGRAMS} first {threads} " for threads in (THREADS, ANY_THREADS))
    return [name for name in package.index.names(True) if name.startswith(starts)][:2]


def seeds(folder: Path) -> Iterator[bytes]:
    for path in chain(random_packages(folder, 2), narrow_packages(folder)):
        for name in _sections(mmrt.open(path)):
            yield from input_for(path, name)
    for seed in range(8):
        g, y = reshuffled(Case(seed))
        mmrt.convert(g.graph.SerializeToString(), path := folder / "seed.mmrt", outputs=[y])
        for name in _sections(mmrt.open(path)):
            yield from input_for(path, name)


def _edit(data: bytes, editor: Editor) -> bytes:
    with suppress(ValueError, TypeError, IndexError, RecursionError):
        return damaged_plan(data, editor)
    return data


def mutate(data: bytes, seed: int) -> bytes:
    return edited(data, lambda plan: _edit(plan, Editor(seed)))


def run(data: bytes, folder: Path) -> None:
    def work() -> None:
        with mmrt.Session(package, THREADS) as session:
            values = {name: example(dtype, [*map(abs, shape)]) for name, (dtype, shape) in session.inputs.items()}
            call = session.make_callable(fetches, feeds)
            with for_at_most(0.2):  # a valid program may be a long one, which need only heed signals
                call(*(values[feed] for feed in feeds))

    with replaced(data) as package:
        package.verify()  # only the program is under test
        feeds, fetches = ast.literal_eval(_sections(package)[0].split(" ", 1)[1])
        on_a_small_machine(work, MMRT_ISA=_SETS[zlib.crc32(data) % len(_SETS)])
