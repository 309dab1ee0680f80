"""The index of a `.mmrt` file."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

import mmrt
from fuzz._weights import TENSORS, use
from tests.support.forged import sealed


def seeds(folder: Path) -> Iterator[bytes]:
    blocks = mmrt.Tensor(mmrt.MemoryAllocation(b"\1\2"), np.uint8, [2], 0, {"type": "F4", "shape": [4]})
    words = mmrt.Tensor(mmrt.MemoryAllocation(b"\2....ab"), np.uint8, [7], 0, {"type": "string", "shape": [1]})
    for tensors in ({}, TENSORS | {"tied": TENSORS["layer/w"]}, {"blocks": blocks, "words": words}):
        mmrt.save(folder / "seed", tensors, {"step": "9"}, fsync=False)
        yield (folder / "seed").read_bytes()


def run(data: bytes, folder: Path) -> None:
    with suppress(mmrt.errors.Error):
        use(data)
    use(sealed(data))
