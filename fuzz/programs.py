"""The programs that a package stores, which native steps run from."""

import ast
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import mmrt
from fuzz._graphs import Editor, example, for_at_most, on_a_small_machine
from fuzz._sections import edited, random_packages
from mmrt.executor._executor import instruction_sets
from mmrt.runtime.program_store import ANY_THREADS, PROGRAMS
from tests.support.forged import input_for, replaced

THREADS = 2


def _first_program(package: mmrt.Package) -> str:
    starts = tuple(f"{PROGRAMS} {threads} 1 " for threads in (THREADS, ANY_THREADS))
    return next((name for name in package.index.names(True) if name.startswith(starts)), "")


def seeds(folder: Path) -> Iterator[bytes]:
    for path in random_packages(folder, 4):
        yield from input_for(path, _first_program(mmrt.open(path)))


def _edit(data: bytes, editor: Editor) -> bytes:
    words = np.frombuffer(data, np.int64, len(data) // 8).tolist() or [0]
    for _ in range(editor.choice((1, 1, 2, 3))):
        at = editor.randrange(len(words))
        near = words[at] % 2**48
        new = editor.choice([editor.integer(near), editor.choice(words), near * 2, -near, near + 64, near // 2])
        if editor.random() < 0.2:  # everywhere, so that sizes which matched still do
            words = [new if word == words[at] else word for word in words]
        words[at] = new
    return np.array(words, np.int64).tobytes()


def mutate(data: bytes, seed: int) -> bytes:
    return edited(data, lambda words: _edit(words, Editor(seed)))


def run(data: bytes, folder: Path) -> None:
    def work() -> None:
        with mmrt.Session(package, THREADS) as session:
            values = {name: example(dtype, [*map(abs, shape)]) for name, (dtype, shape) in session.inputs.items()}
            call = session.make_callable(fetches, feeds)
            with for_at_most(0.2):  # a valid program may be a long one, which need only heed signals
                call(*(values[feed] for feed in feeds))

    with replaced(data) as package:
        package.verify()  # only the program is under test
        feeds, fetches = ast.literal_eval(_first_program(package).split(" ", 3)[3])
        on_a_small_machine(work, MMRT_ISA=instruction_sets()[zlib.crc32(data) % len(instruction_sets())])
