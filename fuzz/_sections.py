"""What the targets for a package's sections share: an input is a package, a section's name, and new bytes for it."""

from collections.abc import Callable, Iterator
from pathlib import Path

from tests.support.forged import SEPARATOR, joined
from tests.support.programs import converted
from tests.support.random_graphs import GENERATORS

_LARGEST = 40_000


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


def edited(data: bytes, edit: Callable[[bytes], bytes]) -> bytes:
    rest, _, section = data.rpartition(SEPARATOR)
    return joined(rest, edit(section))
