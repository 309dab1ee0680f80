"""The process that is fuzzed: `python -m fuzz._engine TARGET [libFuzzer's arguments]`."""

import os
import signal
import sys
import tempfile
from pathlib import Path

import atheris

import fuzz

PATIENCE = 20  # seconds of CPU for one input, which a busy machine does not use up as it does libFuzzer's timeout


class Hang(BaseException):
    """Not an Exception, which mmrt would take for a library's complaint about the file."""


def hang(*_: object) -> None:
    raise Hang(f"one input took {PATIENCE} s of CPU")


def main(name: str, *options: str) -> None:
    os.environ.pop("LD_PRELOAD", None)  # the symbolizer would inherit it, and die
    folder = Path(tempfile.mkdtemp())

    def run_one(data: bytes) -> None:
        signal.setitimer(signal.ITIMER_PROF, PATIENCE)
        fuzz.accepts(target, data, folder)

    def mutate(data: bytes, most: int, seed: int) -> bytes:
        changed = target.mutate(data, seed)
        return atheris.Mutate(data, most) if changed is None or len(changed) > most else changed

    signal.signal(signal.SIGPROF, hang)
    with atheris.instrument_imports(include=["mmrt", "zipfile", "gguf"]):  # for the whole run: mmrt imports on demand
        target = fuzz.load(name)
        for seed in Path("seeds").iterdir():  # those imports are slow here, and are not an input's doing
            fuzz.accepts(target, seed.read_bytes(), folder)
        atheris.Setup([name, *options], run_one, **{"custom_mutator": mutate} if hasattr(target, "mutate") else {})
        atheris.Fuzz()


main(*sys.argv[1:])
