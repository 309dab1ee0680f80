"""Write the service's two models, or new versions of them.

python -m examples.service.models FOLDER [--seed N] [--width N]
"""

from __future__ import annotations

import argparse
import tempfile
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import mmrt
from benchmarks.builder import Builder

INPUTS, OUTPUTS = 16, 4


def layers(seed: int, width: int) -> list[NDArray[np.float32]]:
    """Return the matrices of a perceptron. Both models compute it."""
    rng, shapes = np.random.default_rng(seed), [(INPUTS, width), (width, width), (width, OUTPUTS)]
    return [rng.standard_normal(shape, np.float32) * (2 / shape[0]) ** 0.5 for shape in shapes]


def write(folder: Path, seed: int = 0, width: int = 256) -> None:
    """Each file is replaced by a rename, so this is safe under a running service."""
    folder.mkdir(parents=True, exist_ok=True)
    first, second, last = matrices = layers(seed, width)
    g = Builder()
    hidden = g.Relu(g.MatMul(g.Relu(g.MatMul(g.input("x", [-1, INPUTS]), first)), second))
    g.MatMul(hidden, last, name="y")
    with tempfile.TemporaryDirectory() as scratch:
        mmrt.convert(g.save(Path(scratch, "frozen.pb")), folder / "graph.mmrt")
    mmrt.save(folder / "module.mmrt", {f"{2 * i}.weight": matrix.T for i, matrix in enumerate(matrices)})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--width", type=int, default=256)
    write(**vars(parser.parse_args()))
