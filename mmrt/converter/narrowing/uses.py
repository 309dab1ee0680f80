"""Which products and lookups of a prepared graph could read a narrow matrix in the place of their weights."""

from __future__ import annotations

from collections.abc import Hashable
from math import prod
from typing import NamedTuple

import numpy as np

from mmrt import dtypes
from mmrt.compiler.packing import dense_depth
from mmrt.compiler.scheduling import GATHERS
from mmrt.dtypes import Array
from mmrt.graph.model import Graph
from mmrt.graph.node import Node, Ref
from mmrt.storage.narrow import PANEL

_FEWEST_WEIGHTS = 4097  # of a product. Up to 64 x 64, rounding its input takes much of what integers save
_LEAST_DEPTH = 32
_FEWEST_IN_TABLE = 16 << 10


class Use(NamedTuple):
    """How a node reads a constant as a matrix: with its last two axes swapped or not, and to what depth."""

    ref: Ref
    is_transposed: bool
    depth: int

    def oriented(self, weights: Array) -> Array:
        return weights.swapaxes(-1, -2) if self.is_transposed else weights


def uses_in(graph: Graph) -> dict[str, Use]:
    """Return them by their nodes' names. Nodes that read one matrix, as tied embeddings do, get the same Use."""
    uses, by_matrix = {}, dict[Hashable, Use]()
    for name, node in graph.nodes.items():
        if use := _product(graph, node) or _lookup(graph, node):
            view = use.oriented(graph.views.get(use.ref, graph.constants[use.ref]))
            uses[name] = by_matrix.setdefault((view.ctypes.data, view.shape, view.strides, use.depth), use)
    return uses


def _weights(graph: Graph, node: Node, position: int) -> Array | None:
    weights = graph.constants.get(node.inputs[position]) if len(node.inputs) > 1 else None
    return weights if weights is not None and weights.dtype == np.float32 and weights.ndim > 1 else None


def _product(graph: Graph, node: Node) -> Use | None:
    weights = _weights(graph, node, 1)
    if weights is None or weights.size < _FEWEST_WEIGHTS or len(node.inputs) != 2:
        return None
    if any(graph.types.get(ref, (None,))[0] is not dtypes.FLOAT32 for ref in (node.inputs[0], (node.name, 0))):
        return None
    depth, is_transposed = 0, False
    if node.op == "_MatMul" and prod(weights.shape[:-2]) == 1:
        is_transposed = bool(node.attrs["transpose_b"])
        depth = weights.shape[-1 if is_transposed else -2]
    elif node.op == "Einsum":
        depth = dense_depth(node, weights)
    elif node.op == "_Convolution" and not node.attrs.get("depthwise"):
        groups = _groups(graph, node, weights)
        depth = prod(weights.shape[:-1]) if groups == 1 or (groups and weights.shape[-1] % (groups * PANEL) == 0) else 0
    return Use(node.inputs[1], is_transposed, depth) if _LEAST_DEPTH <= depth <= weights.size // PANEL else None


def _groups(graph: Graph, node: Node, filters: Array) -> int:
    """Return a convolution's groups, or 0 if only a run will tell."""
    _, shape = graph.types[node.inputs[0]]
    sliding = node.attrs["sliding"]
    channels = shape[-1 - sliding.rank if sliding.channels_first else -1] if shape and len(shape) > sliding.rank else -1
    return int(node.attrs.get("groups") or max(channels, 0) // filters.shape[-2])


def _lookup(graph: Graph, node: Node) -> Use | None:
    table = _weights(graph, node, 0) if node.op in GATHERS and not node.attrs.get("batch_dims") else None
    if table is None or table.ndim != 2 or table.size < _FEWEST_IN_TABLE or table.shape[1] < _LEAST_DEPTH:
        return None
    axis = graph.constants.get(node.inputs[2]) if len(node.inputs) > 2 else node.attrs.get("axis", 0)
    has_integers = str(graph.types.get(node.inputs[1], (None,))[0]) in ("int32", "int64")
    takes_rows = axis is not None and np.ravel(axis).tolist() in ([0], [-2])
    return Use(node.inputs[0], True, table.shape[1]) if has_integers and takes_rows else None
