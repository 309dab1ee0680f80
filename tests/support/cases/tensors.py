"""Tensors of every dtype and of awkward shapes and values, for the cases of the array and math ops."""

import ml_dtypes
import numpy as np

from tests.support.cases import FLOATS, INTEGERS, case

BFLOAT16 = ml_dtypes.bfloat16
WIDE, COMPLEX, SMALL = ("f4", "f8"), ("c8", "c16"), ("i1", "u1", "i2")
REALS = (*FLOATS, BFLOAT16)
ORDERED = (*REALS, *INTEGERS, *SMALL)
NUMBERS = (*ORDERED, *COMPLEX)
ANY = (*NUMBERS, "?", object, object, object)
STRINGS = np.array([b"", b"a", b"a\0", b"\xff", b"a longer string"], object)


def tensor(d, shape, dtypes, odd=False):
    """`dtypes` is one dtype or a tuple to pick from. If `odd`, real floats may hold zero, infinities and NaN."""
    dtype = np.dtype(d.pick(*dtypes) if isinstance(dtypes, tuple) else dtypes)
    if dtype.hasobject:
        return STRINGS[d.rng.integers(len(STRINGS), size=shape), ...]
    values = d.array(*shape, dtype="f8")
    if dtype.kind == "c":
        values = values + 1j * d.array(*shape)
    elif odd and dtype.kind in "fV":
        values = np.where(d.rng.random(shape) < 0.3, d.rng.choice([0, np.inf, -np.inf, np.nan], shape), values)
    return np.asarray(values > 0 if dtype.kind == "b" else abs(values) if dtype.kind == "u" else values).astype(dtype)


def shape(d, least=0, most=4):
    """A shape that is sometimes empty."""
    return [0 if d.chance(0.06) else size for size in d.shape(least, most)]


def indices(d, size, shape, dtypes=INTEGERS):
    return np.asarray(d.rng.integers(0, size, shape), d.pick(*dtypes))


def axis(d, rank):
    return int(d.rng.integers(-rank, rank))


def unary(names, key, dtypes, least=0, odd=True):
    case(names)(lambda d: {key: tensor(d, shape(d, least), dtypes, odd)})


def binary(names, dtypes, keys=("x", "y"), odd=True):
    @case(names)
    def _(d):
        x = tensor(d, shape(d), dtypes, odd)
        y = tensor(d, [size if d.chance(0.7) else 1 for size in x.shape][d.pick(0, 1) :], x.dtype, odd)
        return {keys[0]: x, keys[1]: np.where(y == 0, y.dtype.type(1), y) if y.dtype.kind in "iu" else y}


def strided(d):
    """The bounds and masks of a strided slice of a tensor of shape [3, 4, 5, 3]."""
    strides = d.rng.choice([1, 1, 2, -1], 3)
    return {
        "begin": d.rng.integers(-3, 3, 3),
        "end": d.rng.integers(-6, 6, 3),
        "strides": strides,
        **{f"{name}_mask": int(d.rng.integers(8)) for name in ("begin", "end", "new_axis")},
        "ellipsis_mask": d.pick(0, 1, 2, 4),
        "shrink_axis_mask": sum(d.chance(0.3) << at for at, stride in enumerate(strides) if stride == 1),
    }
