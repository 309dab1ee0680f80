"""The perceptron that the actors serve, in as many versions as there are seeds."""

from __future__ import annotations

import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import mmrt
from benchmarks.builder import Builder

INPUTS, OUTPUTS = 16, 4


def layers(seed: int, width: int) -> list[NDArray[np.float32]]:
    """Return the matrices of a perceptron."""
    rng, shapes = np.random.default_rng(seed), [(INPUTS, width), (width, width), (width, OUTPUTS)]
    return [rng.standard_normal(shape, np.float32) * (2 / shape[0]) ** 0.5 for shape in shapes]


def write(folder: Path, seed: int = 0, width: int = 256) -> None:
    """The file is replaced by a rename, so this is safe under a running service."""
    folder.mkdir(parents=True, exist_ok=True)
    first, second, last = layers(seed, width)
    g = Builder()
    hidden = g.Relu(g.MatMul(g.Relu(g.MatMul(g.input("x", [-1, INPUTS]), first)), second))
    g.MatMul(hidden, last, name="y")
    with tempfile.TemporaryDirectory() as scratch:
        mmrt.convert(g.save(Path(scratch, "frozen.pb")), folder / "graph.mmrt")
