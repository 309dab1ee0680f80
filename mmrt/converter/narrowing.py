"""The pass that holds a prepared graph's weights as narrow matrices, for `convert(precision=...)`."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np

from mmrt import dtypes
from mmrt.compiler.lowering import WEIGHTED
from mmrt.compiler.packing import dense_depth
from mmrt.compiler.scheduling import GATHERS, gives_float32
from mmrt.dtypes import Array
from mmrt.graph.model import Graph
from mmrt.graph.node import WRITTEN_AS, Node, Ref, Shape
from mmrt.passes.folding import Keep
from mmrt.storage.narrow import PANEL, Form, narrowed

# The most weights of a column that share a scale. Longer ones are faster, and shorter ones more exact.
_LONGEST_SEGMENT = {"int16": 384, "int8": 256}
_FEWEST_WEIGHTS = 4096  # of a product, below which rounding its input costs more than integers save
_LEAST_DEPTH = 32
_FEWEST_IN_TABLE = 16 << 10
_MOST_UNROUNDED = 1 / 8  # the share of all weights up to which first layers can afford to multiply in float32
_MOST_UNEVEN = 30  # the ratio between the rows of a first layer up to which its weights are narrow
_LARGEST_WEIGHT = 1e15  # which a scaled sum can be multiplied by without overflowing sooner than in float32


class Narrowed(NamedTuple):
    weights: Array  # in the shape that `form` has, and in the model's own memory if they are a view of that
    form: Form
    cells: Array


class _Use(NamedTuple):
    """How a node reads a constant as a matrix: with its last two axes swapped or not, and to what depth."""

    ref: Ref
    is_transposed: bool
    depth: int


def narrow(graph: Graph, precision: str, keep: Keep) -> list[Narrowed]:
    """Change the products and lookups of `graph` that gain by it to read narrow weights, and return those."""
    uses = {name: use for name, node in graph.nodes.items() if (use := _product(graph, node) or _lookup(graph, node))}
    multiplied = {use for name, use in uses.items() if graph.nodes[name].op not in GATHERS}
    first = _first_layers(graph, uses)
    sizes = {name: graph.constants[use.ref].size for name, use in uses.items()}
    exact = first if sum(sizes[name] for name in first) <= _MOST_UNROUNDED * sum(sizes.values()) else set()
    uses = {name: use for name, use in uses.items() if name not in first or _has_even_rows(graph, use)}
    made: dict[_Use, tuple[Ref, Narrowed] | None] = {}
    for name, use in uses.items():
        if use not in made:
            made[use] = _add_cells(graph, use, precision, PANEL if use in multiplied else 1, keep)
        if found := made[use]:
            graph.nodes[name] = _on_cells(graph.nodes[name], found[0], found[1].form, name not in exact)
    read = {*graph.resolved(graph.outputs), *(ref for node in graph.nodes.values() for ref in node.inputs)}
    for ref in set(graph.constants) - read:
        del graph.constants[ref]
        graph.views.pop(ref, None)
        graph.types.pop(ref, None)
    return [found[1] for found in made.values() if found]


def _first_layers(graph: Graph, uses: Mapping[str, _Use]) -> set[str]:
    """Return the products that read a model's raw input.

    That is better not rounded, as the errors of its repeated values add up. And its features may differ widely in size.
    """
    learned: set[str] = set()  # the nodes that have weights, and all that come after one
    first: set[str] = set()
    for node in graph.nodes.values():
        if node.name in uses and node.op not in GATHERS and node.inputs[0][0] not in learned:
            first.add(node.name)
        has_weights = node.op in (*WEIGHTED, *GATHERS) and any(ref in graph.constants for ref in node.inputs[:2])
        if (has_weights and gives_float32(graph, node)) or any(name in learned for name, _ in node.inputs):
            learned.add(node.name)
    return first


def _has_even_rows(graph: Graph, use: _Use) -> bool:
    """Say whether a matrix weighs its inputs alike. A large input has small weights, which rounding would lose."""
    weights = graph.constants[use.ref]
    rows = (weights.swapaxes(-1, -2) if use.is_transposed else weights).reshape(use.depth, -1)
    largest = np.abs(rows).max(1)
    return bool(largest.max() <= _MOST_UNEVEN * largest.min(initial=np.inf, where=largest > 0))


def _weights(graph: Graph, node: Node, position: int) -> Array | None:
    weights = graph.constants.get(node.inputs[position]) if len(node.inputs) > 1 else None
    return weights if weights is not None and weights.dtype == np.float32 and weights.ndim > 1 else None


def _product(graph: Graph, node: Node) -> _Use | None:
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
    return _Use(node.inputs[1], is_transposed, depth) if _LEAST_DEPTH <= depth <= weights.size // PANEL else None


def _groups(graph: Graph, node: Node, filters: Array) -> int:
    """Return a convolution's groups, or 0 if only a run will tell."""
    _, shape = graph.types[node.inputs[0]]
    sliding = node.attrs["sliding"]
    channels = shape[-1 - sliding.rank if sliding.channels_first else -1] if shape and len(shape) > sliding.rank else -1
    return int(node.attrs.get("groups") or max(channels, 0) // filters.shape[-2])


def _lookup(graph: Graph, node: Node) -> _Use | None:
    table = _weights(graph, node, 0) if node.op in GATHERS and not node.attrs.get("batch_dims") else None
    if table is None or table.ndim != 2 or table.size < _FEWEST_IN_TABLE or table.shape[1] < _LEAST_DEPTH:
        return None
    axis = graph.constants.get(node.inputs[2]) if len(node.inputs) > 2 else node.attrs.get("axis", 0)
    has_integers = str(graph.types.get(node.inputs[1], (None,))[0]) in ("int32", "int64")
    takes_rows = axis is not None and np.ravel(axis).tolist() in ([0], [-2])
    return _Use(node.inputs[0], True, table.shape[1]) if has_integers and takes_rows else None


def _segment(numbers: str, depth: int) -> int:
    """Return the length that cuts `depth` into the fewest segments, of nearly equal length and in whole vectors."""
    count = -(-depth // _LONGEST_SEGMENT[numbers])
    return -(-depth // (count * PANEL)) * PANEL


def _add_cells(graph: Graph, use: _Use, numbers: str, width: int, keep: Keep) -> tuple[Ref, Narrowed] | None:
    def oriented(weights: Array) -> Array:
        return weights.swapaxes(-1, -2) if use.is_transposed else weights

    weights = oriented(graph.constants[use.ref])
    if not -_LARGEST_WEIGHT < weights.min() <= weights.max() < _LARGEST_WEIGHT:  # which a NaN fails too
        return None
    form = Form(numbers, _segment(numbers, use.depth), weights.shape, use.depth)
    cells = keep(narrowed(weights.reshape(use.depth, -1), form, width))
    ref = f"{use.ref[0]}#{numbers} {use.depth}{' transposed' * use.is_transposed}", use.ref[1]
    graph.constants[ref], graph.types[ref] = cells, (dtypes.FLOAT32, Shape(cells.shape))
    return ref, Narrowed(oriented(graph.views.get(use.ref, graph.constants[use.ref])), form, cells)


def _on_cells(node: Node, cells: Ref, form: Form, rounds: bool) -> Node:
    attrs: Mapping[str, Any] = {WRITTEN_AS: node.attrs.get(WRITTEN_AS, node.op), "form": tuple(form)}
    if node.op in GATHERS:
        attrs = {**attrs, "counts_back": node.op == "onnx.Gather"}
        return Node(node.name, "_NarrowGather", (cells, node.inputs[1]), attrs, node.controls)
    own = {key: value for key, value in node.attrs.items() if not isinstance(value, dtypes.DType)}
    upright = {"transpose_b": False} if node.op == "_MatMul" else {}
    attrs = {**own, **attrs, **upright, "product": node.op, "activations": "rounded" if rounds else "float32"}
    return Node(node.name, "_NarrowProduct", (node.inputs[0], cells), attrs, node.controls)
