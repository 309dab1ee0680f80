"""Which weights are worth storing a second time, in the layout that their kernel reads fastest."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from mmrt.dtypes import Array
from mmrt.graph.node import Node, Ref
from mmrt.runtime.prepared import Graph
from mmrt.runtime.products import PANEL, panels_key

_FITS_L1 = 8 << 10  # floats


def layouts_of(graph: Graph) -> Iterator[tuple[Ref, str, Array]]:
    """Yield a constant, the key under which a native step looks for its layout, and that layout."""
    done = set()
    for node in graph.nodes.values():
        weights = graph.constants.get(node.inputs[1]) if len(node.inputs) == 2 else None
        if weights is None or weights.dtype != np.float32 or weights.ndim < 2 or not weights.size:
            continue
        if (found := _as_matrix(node, weights)) is None:
            continue
        matrix, transposed = found
        k, n = matrix.shape
        key = panels_key(k, n, transposed)
        if (node.inputs[1], key) not in done and _packing_pays(k, n, transposed):
            done.add((node.inputs[1], key))
            yield node.inputs[1], key, pack_panels(matrix)


def _as_matrix(node: Node, weights: Array) -> tuple[Array, bool] | None:
    """Return the right-hand matrix that `node` multiplies by, and whether that is stored transposed."""
    if node.op in ("Conv2D", "Conv3D"):
        return weights.reshape(-1, weights.shape[-1]), False
    if node.op in ("MatMul", "BatchMatMul", "BatchMatMulV2") and math.prod(weights.shape[:-2]) == 1:
        matrix = weights.reshape(weights.shape[-2:])
        return (matrix.T, True) if node.attrs.get("transpose_b") or node.attrs.get("adj_y") else (matrix, False)
    if node.op == "Einsum":  # a dense layer: the axes that are summed over come first in the weights
        inputs, _, output = str(node.attrs.get("equation")).partition("->")
        left, _, right = inputs.partition(",")
        summed = [label not in output for label in right]
        if len(right) == weights.ndim and summed == sorted(summed, reverse=True) == [label in left for label in right]:
            return weights.reshape(math.prod(weights.shape[: sum(summed)]), -1), False
    return None


def _packing_pays(k: int, n: int, transposed: bool) -> bool:
    if transposed or n % PANEL:  # each run would copy it; but a very narrow matrix would grow up to 16 times
        return n >= PANEL // 4 or k * PANEL <= 8 * _FITS_L1
    return n > PANEL and k * n > _FITS_L1


def pack_panels(matrix: Array) -> Array:
    """Return B[k, n] as [panel, k, 16], padded with zeros."""
    k, n = matrix.shape
    padded = np.pad(matrix, ((0, 0), (0, -n % PANEL))) if n % PANEL else matrix
    return padded.reshape(k, -1, PANEL).swapaxes(0, 1)
