"""Seeded ONNX models of a node or a few, a module per family. `test_against_onnx_runtime.py` runs them."""

from importlib import import_module
from pkgutil import iter_modules

import numpy as np

from tests.support.onnx_models import Graph

NEWEST_OPSET = 23  # that every supported ONNX Runtime has


class Draw(Graph):
    """A Graph with a random opset, in which an array is at random an initialiser, or an input of any declared shape."""

    def __init__(self, seed, opsets):
        self.rng = np.random.default_rng(seed)
        super().__init__(self.pick(*opsets))

    def place(self, array):
        return self.constant(array) if self.chance() else self.input(array)

    def data(self, *shape, dtype="f4"):
        """Return a fed tensor, so that what reads it is not folded."""
        return self.fed(self.array(*shape, dtype=dtype))

    def fed(self, array):
        return self.input(array, self.pick("fixed", "open", "open", None))

    def array(self, *shape, dtype="f4"):
        values = np.asarray(self.rng.standard_normal(shape) * 3)
        kind = np.dtype(dtype).kind
        return np.asarray(values > 0 if kind == "b" else abs(values) if kind == "u" else values, dtype)

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability=0.5):
        return bool(self.rng.random() < probability)

    def between(self, low, high):
        return int(self.rng.integers(low, high + 1))

    def shape(self, least=0, most=4):
        return [self.between(1, 5) for _ in range(self.between(least, most))]

    def axis(self, rank):
        """Axes may be negative from opset 11 on."""
        return self.between(-rank if self.opset >= 11 else 0, rank - 1)

    def axes(self, rank):
        chosen = self.rng.permutation(rank)[: self.between(1, rank)].tolist()
        return [axis - rank * (self.opset >= 11 and self.chance()) for axis in chosen]


CASES = {}


def case(ops, since=7, until=NEWEST_OPSET):
    """Register a function of a Draw and the op's name, which builds the model and returns its outputs."""

    def register(make):
        for op in ops.split():
            assert op not in CASES, op
            CASES[op] = make, range(since, until + 1)
        return make

    return register


def import_all():
    """Fill CASES from every module here."""
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
