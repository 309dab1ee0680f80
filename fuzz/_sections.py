"""What the targets for a package's sections share: an input is a package, a section's name, and new bytes for it."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import mmrt
from fuzz._weights import SEPARATOR, joined
from mmrt.runtime.program_store import PREPARED, PROGRAMS
from mmrt.storage.package import SERVING, IndexedPackage
from tests.random_graphs import GENERATORS
from tests.test_stored_programs import converted

_LARGEST = 40_000
_READ_INSTEAD = {PREPARED: (PROGRAMS,), SERVING: (PROGRAMS, PREPARED)}


def random_packages(folder: Path, count: int) -> Iterator[Path]:
    """Yield `count` small packages of each kind of native step."""
    for generate in GENERATORS:
        left = count
        for seed in range(20):
            feeds, _, answers = converted(generate, seed, path := folder / "seed.mmrt")
            if max(path.stat().st_size, *(array.nbytes for array in (*feeds.values(), *answers))) < _LARGEST:
                yield path
                if not (left := left - 1):
                    break


def input_for(path: Path, name: str) -> Iterator[bytes]:
    if (section := mmrt.open(path).section(name)) is not None:
        yield joined(path.read_bytes(), name.encode(), bytes(section.raw()))


def edited(data: bytes, edit: Callable[[bytes], bytes]) -> bytes:
    rest, _, section = data.rpartition(SEPARATOR)
    return joined(rest, edit(section))


@contextmanager
def replaced(data: bytes) -> Iterator[mmrt.Package]:
    """Give the package with the new bytes, in memory whose ends ASan sees."""
    package, name, content = [*data.split(SEPARATOR, 2), b"", b""][:3]
    stored, hidden = IndexedPackage.section, _READ_INSTEAD.get(name.decode("latin-1"), ())

    def section(self: IndexedPackage, asked: str, **options: bool) -> mmrt.Tensor | None:
        if asked.encode() == name:
            return mmrt.Tensor(mmrt.MemoryAllocation(content), "uint8", [len(content)])
        return None if asked in hidden else stored(self, asked, **options)

    with mock.patch.object(IndexedPackage, "section", section):
        yield mmrt.open(package, mode="copy")
