"""TensorFlow's directory of regions, and the packages that TensorFlow writes."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

import mmrt
from benchmarks.builder import Builder
from fuzz._weights import TENSORS, use
from tests.support import PREFIX, immutable, write_tensorflow_package


def seeds(folder: Path) -> Iterator[bytes]:
    regions, g = {"w": TENSORS["layer/w"], "step": TENSORS["step"].reshape(1)}, Builder()
    immutable(g, f"{PREFIX}w", [2, 3])
    immutable(g, f"{PREFIX}step", [], np.int64, "step")
    for graph in (None, g):
        for lengths in (False, True):
            yield write_tensorflow_package(folder / "seed", regions, graph, 8, lengths).read_bytes()


def run(data: bytes, folder: Path) -> None:
    files = mmrt.MemmappedFileSystem()
    with suppress(mmrt.errors.Error):
        files.initialize_from_allocation(mmrt.MemoryAllocation(data))
        files.get_children()
        for name in files.get_matching_paths("*"):
            bytes(files.new_random_access_file(name).read(0, files.get_file_size(name)))
    use(data)
