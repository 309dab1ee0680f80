"""Inverses, determinants and linear systems, each over a batch of square matrices."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops.common import conjugate, filled, narrow, widen
from mmrt.ops.registry import Compute, op, plain, plain_op, require


def _square(x: Array, adjoint: bool = False) -> Array:
    require(x.ndim >= 2 and x.shape[-1] == x.shape[-2], f"it needs square matrices, not shape {list(x.shape)}")
    return widen(conjugate(x.swapaxes(-1, -2)) if adjoint else x)


def _unless_singular(solve: Callable[..., Array], *operands: Array) -> Array:
    try:
        return solve(*operands)
    except np.linalg.LinAlgError:
        raise InvalidArgumentError("its matrix is not invertible") from None


def _check_system(matrix: Array, sides: Array) -> None:
    require(
        sides.ndim >= 2 and sides.shape[-2] == matrix.shape[-1],
        f"right-hand sides of shape {list(sides.shape)} do not suit matrices of shape {list(matrix.shape)}",
    )


@op("MatrixInverse")
def matrix_inverse(*, adjoint: bool = False) -> Compute:
    return lambda x: narrow(_unless_singular(np.linalg.inv, _square(x, adjoint)), x)


@plain_op("MatrixSolve")
def matrix_solve(given: Array, sides: Array, *, adjoint: bool = False) -> Array:
    _check_system(matrix := _square(given, adjoint), sides)
    require(matrix.shape[:-2] == sides.shape[:-2], "the matrices and the right-hand sides differ in their batch")
    return narrow(_unless_singular(np.linalg.solve, matrix, widen(sides)), given)


@plain_op("MatrixTriangularSolve")
def matrix_triangular_solve(given: Array, sides: Array, *, lower: bool = True, adjoint: bool = False) -> Array:
    """By substitution, which never reads the other triangle."""
    _check_system(matrix := _square(given, adjoint), sides)
    diagonal, size = matrix.diagonal(0, -2, -1), matrix.shape[-1]
    require(diagonal.all(), "its matrix is not invertible")
    batch = np.broadcast_shapes(matrix.shape[:-2], sides.shape[:-2])
    solved, forward = filled((*batch, *sides.shape[-2:]), sides, matrix.dtype), lower != adjoint
    for row in range(size) if forward else reversed(range(size)):
        known, this = slice(row) if forward else slice(row + 1, size), slice(row, row + 1)
        solved[..., this, :] -= matrix[..., this, known] @ solved[..., known, :]
        solved[..., this, :] /= diagonal[..., this, None]
    return narrow(solved, given)


def _factor(matrices: Array) -> Array:
    """As in TensorFlow, the factor of a matrix that is not positive definite is NaN."""
    try:
        return np.linalg.cholesky(matrices)
    except np.linalg.LinAlgError:
        if matrices.ndim == 2:
            return np.tril(np.full_like(matrices, np.nan))
        return np.stack([_factor(each) for each in matrices])


@plain_op("LogMatrixDeterminant", returns="sign:T log_abs_determinant:T")
def _log_determinant(x: Array) -> tuple[Array, Array]:
    sign, logarithm = np.linalg.slogdet(_square(x))
    return narrow(sign, x), narrow(logarithm, x)


plain("Cholesky", lambda x: narrow(_factor(_square(x)), x))
plain("MatrixDeterminant", lambda x: narrow(np.linalg.det(_square(x)), x))
