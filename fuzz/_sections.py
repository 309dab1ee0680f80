"""What the targets for a package's sections share: an input is a package, a section's name, and new bytes for it."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import mmrt
from benchmarks.builder import Builder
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


def narrow_packages(folder: Path) -> Iterator[Path]:
    """Yield a lookup, a product and a convolution in each precision. The tensor "table" is narrow."""
    g, normal = Builder(), partial(np.random.default_rng(0).standard_normal, dtype=np.float32)
    rows = g.GatherV2(g.const(normal((60, 290)), "table"), g.input("ids", [-1, 12, 12], np.int32), 0)
    pixels = g.Relu(g.BatchMatMulV2(rows, normal((290, 20))))
    g.Conv2D(pixels, normal((3, 3, 20, 24)), strides=[1] * 4, padding="SAME", name="y")
    for precision in ("int16", "int8"):
        mmrt.convert(g.graph.SerializeToString(), path := folder / "seed.mmrt", precision=precision)
        yield path


def edited(data: bytes, edit: Callable[[bytes], bytes]) -> bytes:
    rest, _, section = data.rpartition(SEPARATOR)
    return joined(rest, edit(section))
