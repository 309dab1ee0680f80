"""Seeded arguments for `tf.raw_ops`, a module per group of families. `test_against_tensorflow.py` runs them."""

from importlib import import_module
from pkgutil import iter_modules

import numpy as np

from tests.support.random_graphs import Case

FLOATS, INTEGERS = ("f2", "f4", "f4", "f8"), ("i4", "i8")


class Draw(Case):
    def array(self, *shape, dtype="f4"):
        values = np.asarray(self.rng.standard_normal(shape) * 3)
        return values > 0 if dtype == "?" else values.astype(dtype)

    def shape(self, least=0, most=4):
        return [self.size(5) for _ in range(self.rng.integers(least, most + 1))]

    def pair(self, dtypes, names="xy"):
        shape, dtype = self.shape(), self.pick(*dtypes)
        other = self.array(*[size if self.chance(0.7) else 1 for size in shape][self.pick(0, 1) :], dtype=dtype)
        return {names[0]: self.array(*shape, dtype=dtype), names[1]: np.where(other == 0, other.dtype.type(1), other)}

    def axes(self, rank):
        return np.int32([axis - self.pick(0, rank) for axis in range(rank) if self.chance()])

    def window(self, rank=2):
        stride = self.size(3)
        return {"strides": [1, *[stride] * rank, 1], "padding": self.pick("SAME", "VALID")}


CASES = {}
TESTED_ELSEWHERE = set()  # ops with state or chance, which have tests of their own


def case(names):
    """Register a function from a Draw to the op's arguments, or to tensors that it built with the op."""

    def register(make):
        CASES.update(dict.fromkeys(names.split(), make))

    return register


def simple(names, key, dtypes, least=0):
    case(names)(lambda d: {key: d.array(*d.shape(least), dtype=d.pick(*dtypes))})


def import_all():
    """Fill CASES from every module here."""
    for module in iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")
