"""Lowerings of matrix products onto the GEMM."""

from __future__ import annotations

from math import prod

from mmrt.compiler._codegen import Value, expect, matmul
from mmrt.ops.common import einsum_labels, taking_vectors
from mmrt.ops.registry import Compute, Factory


def _swap(x: Value) -> Value:
    return x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def _mat_mul(
    *, transpose_a: bool, transpose_b: bool, adjoint: bool = False, batched: bool = False, vectors: bool = False
) -> Compute:
    def lower(a: Value, b: Value) -> Value:
        expect(batched or a.ndim == b.ndim == 2)
        return matmul(_swap(a) if transpose_a else a, _swap(b) if transpose_b else b)

    return taking_vectors(lower, transpose_a) if vectors else lower


def _einsum(*, equation: str) -> Compute:
    """A product of two tensors in which every label stands on at least two sides is a batched GEMM."""
    expect(equation.count(",") == equation.count("->") == 1 and " " not in equation)

    def lower(a: Value, b: Value) -> Value:
        left, right, result = einsum_labels(equation, (a.ndim, b.ndim))
        expect(set(left) ^ set(right) <= set(result))
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        expect(all(len(set(labels)) == len(labels) for labels in (left, right, result)))
        expect(tuple(sizes[label] for label in left) == a.shape and len(left) == a.ndim)
        if result and result[-1] not in right and not b.is_constant:  # spares a transposition, as of attention's scores
            a, b, left, right = b, a, right, left
        batch = [label for label in result if label in left and label in right]
        rows = [label for label in result if label not in right]
        columns = [label for label in result if label not in left]
        summed = [label for label in right if label not in result]

        def matrices(x: Value, labels: str, first: list[str], second: list[str]) -> Value:
            ordered = x.transpose([labels.index(label) for label in batch + first + second])
            return ordered.reshape([prod(map(sizes.__getitem__, axis)) for axis in (*batch, first, second)])

        made = batch + rows + columns
        out = matmul(matrices(a, left, rows, summed), matrices(b, right, summed, columns))
        return out.reshape([sizes[label] for label in made]).transpose([made.index(label) for label in result])

    return lower


LOWERINGS: dict[str, Factory] = {"_MatMul": _mat_mul, "Einsum": _einsum}
