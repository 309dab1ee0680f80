"""Lowerings of matrix products onto the GEMM, and how it finds weights that the package has packed."""

from __future__ import annotations

from math import prod

from mmrt.ops.registry import Compute, Factory
from mmrt.ops.windows import Sizes
from mmrt.runtime._native import CONSTANT, PACKED_PASS, PANEL, GemmStep
from mmrt.runtime.values import Buffer, Head, Operand, Value, broadcast_shape, expect, merge_axes

_SMALL_WEIGHTS = 128 << 10  # floats that every thread can afford to read


def panels_key(k: int, n: int, transposed: bool) -> str:
    return f"panels {k}x{n}{' transposed' * transposed}"


def stored_layout(weights: Value, key: str, shape: Sizes) -> Value | None:
    """Return the package's copy, in another layout, of the constant that `weights` is the whole of."""
    layouts = weights.buffer.layouts
    found = layouts.get(key) if layouts and not weights.offset and weights.size == weights.buffer.size else None
    if found is None or found.shape != shape or not found.flags.c_contiguous:
        return None
    return weights.recorder.constant(found)


def stored_filters(weights: Value, key: str, shape: Sizes) -> Value | None:
    """Return filters of `shape` that were derived from `weights`. They exist only in panels, for a GEMM to read."""
    k, n = prod(shape[:-1]), shape[-1]
    packed = stored_layout(weights, key, (-(-n // PANEL), k, PANEL)) if weights.is_row_major else None
    if packed is None or packed.buffer.array is None:
        return None
    buffer = Buffer(k * n, CONSTANT)
    buffer.layouts = {panels_key(k, n, False): packed.buffer.array}
    return Value(weights.recorder, buffer, 0, shape, None)


def _stored_panels(b: Value, k: int, n: int) -> Value | None:
    transposed = not b.is_row_major
    if transposed and b.steps[-2:] != (1, k):
        return None
    return stored_layout(b, panels_key(k, n, transposed), (-(-n // PANEL), k, PANEL))


def gemm(
    a: Operand, spans: list[tuple[int, int]], b: Value, shape: Sizes, groups: int = 1, group_stride: int = 0
) -> Value:
    """Multiply the rows `a` by `b`, which is one matrix or has all the leading axes of the result's `shape`."""
    k, n = b.shape[-2:]
    batches = prod(b.shape[:-2])
    packed = _stored_panels(b, k, n) if batches == 1 and (groups == 1 or n // groups % PANEL == 0) else None
    if packed is None:
        *outer, b_row, column = b.steps
        weights = b.buffer, b.offset, merge_axes(b.shape[:-2], outer), column if n > 1 else 1
    else:
        weights = packed.buffer, 0, ((1, 0),), 1
    out = b.recorder.new(shape)
    m = out.buffer.size // n // batches
    arguments = batches, m, n, a, spans, weights, b_row if packed is None else None, groups, group_stride
    head = Head(f"gemm {f'{batches} x ' * (batches > 1)}{m}x{k}x{n}", GemmStep, arguments, [a[0], weights[0]], out)
    head.has_whole_rows = groups == 1 and k * n <= _SMALL_WEIGHTS and (m >= n or batches > 1 or n <= 64)
    head.stores_once = packed is not None and k <= PACKED_PASS
    head.is_one_gemm = batches == groups == 1
    if a[1:3] == (0, ((m, k),)) and spans == [(0, k)]:
        head.pixels = a[0], m, k
    b.recorder.head(head)
    return out


def _swap(x: Value) -> Value:
    return x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def matmul(a: Value, b: Value) -> Value:
    (m, k), (depth, n) = a.shape[-2:], b.shape[-2:]
    expect(k == depth)
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    b = b.reshape((k, n)) if prod(b.shape[:-2]) == 1 else b.broadcast_to((*batch, k, n))
    return gemm(a.with_unit_columns().operand((*batch, m, k)), [(0, k)], b, (*batch, m, n))


def _mat_mul(*, transpose_a: bool = False, transpose_b: bool = False) -> Compute:
    def lower(a: Value, b: Value) -> Value:
        expect(a.ndim == b.ndim == 2)
        return matmul(_swap(a) if transpose_a else a, _swap(b) if transpose_b else b)

    return lower


def _batch_mat_mul(*, adj_x: bool = False, adj_y: bool = False) -> Compute:
    return lambda a, b: matmul(_swap(a) if adj_x else a, _swap(b) if adj_y else b)


def _einsum(*, equation: str) -> Compute:
    """A product of two tensors in which every label stands on at least two sides is a batched GEMM."""
    inputs, output = equation.split("->")

    def spell(labels: str, rank: int) -> str:  # an ellipsis becomes digits, counted from its end
        return labels.replace("...", "".join(map(str, reversed(range(rank + 3 - len(labels))))))

    def lower(a: Value, b: Value) -> Value:
        left, right = (spell(labels, x.ndim) for labels, x in zip(inputs.split(","), (a, b), strict=True))
        result = spell(output, len(output) - 3 + len({label for label in left + right if label.isdigit()}))
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        expect(all(len(set(labels)) == len(labels) for labels in (left, right, result)))
        expect(tuple(sizes[label] for label in left) == a.shape and len(left) == a.ndim)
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


LOWERINGS: dict[str, Factory] = {
    "MatMul": _mat_mul,
    "BatchMatMul": _batch_mat_mul,
    "BatchMatMulV2": _batch_mat_mul,
    "Einsum": _einsum,
}
