"""Inverses, determinants and linear systems."""

import numpy as np

from tests.support.cases import case
from tests.support.cases.tensors import COMPLEX, WIDE, shape, tensor
from tests.support.cases.text import tf


def matrices(d):
    size = d.pick(0, 1, 2, 3, 3, 5)
    x = tensor(d, (*shape(d, most=2), size, size), WIDE + COMPLEX)
    return x + 30 * d.pick(1, -1) * np.eye(size, dtype=x.dtype)


def system(d, **attrs):
    x = matrices(d)
    return {"matrix": x, "rhs": tensor(d, (*x.shape[:-1], d.size(3)), x.dtype), "adjoint": d.chance(), **attrs}


case("MatrixInverse")(lambda d: {"input": matrices(d), "adjoint": d.chance()})
case("MatrixDeterminant LogMatrixDeterminant")(lambda d: {"input": matrices(d)})
case("MatrixSolve")(system)
case("MatrixTriangularSolve")(lambda d: system(d, lower=d.chance()))


@case("Cholesky")
def _(d):
    x = matrices(d)
    lower = np.tril(x @ x.conj().swapaxes(-1, -2)) * (-1 if x.dtype.kind == "f" and d.chance(0.3) else 1)
    factor = tf().raw_ops.Cholesky(input=lower)
    return tf().linalg.band_part(factor, -1, 0)  # where there is no factor, TensorFlow leaves the rest unset
