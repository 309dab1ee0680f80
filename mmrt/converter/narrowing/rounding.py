"""Rounding weights to int16 or int8, for `convert(precision=...)`."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mmrt.compiler.lowering import WEIGHTED
from mmrt.compiler.scheduling import GATHERS, gives_float32
from mmrt.converter.narrow_writer import Narrowed
from mmrt.converter.narrowing.uses import Use
from mmrt.graph.model import Graph
from mmrt.storage.narrow import LARGEST_WEIGHT, LONGEST_SEGMENT, Form, even_segment, narrowed

_MOST_UNROUNDED = 1 / 8  # the share of all weights up to which first layers can afford to multiply in float32
_MOST_UNEVEN = 30  # the ratio between the rows of a first layer up to which its weights are narrow
_EXPONENTIALS = ("Exp", "Sigmoid", "Softmax", "Softplus")  # which a logarithm only undoes


def rounded_activations(graph: Graph, uses: Mapping[str, Use]) -> dict[str, str]:
    """Return the nodes whose weights may be rounded, each with how its activations then meet them."""
    first, logged = _first_layers(graph, uses), _before_logarithms(graph, uses)
    sizes = {name: graph.constants[use.ref].size for name, use in uses.items()}
    exact = first if sum(sizes[name] for name in first) <= _MOST_UNROUNDED * sum(sizes.values()) else set()
    even = [name for name, use in uses.items() if name not in first or _has_even_rows(graph, use)]
    return {name: "float32" if name in exact else "rounded" for name in even if name not in logged}


def rounded(graph: Graph, use: Use, numbers: str, width: int) -> Narrowed | None:
    weights = use.oriented(graph.constants[use.ref])
    if not -LARGEST_WEIGHT < weights.min() <= weights.max() < LARGEST_WEIGHT:  # which a NaN fails too
        return None
    form = Form(numbers, even_segment(use.depth, LONGEST_SEGMENT), weights.shape, use.depth)
    cells = narrowed(weights.reshape(use.depth, -1), form, width)
    return Narrowed(use.oriented(graph.views.get(use.ref, graph.constants[use.ref])), form, cells)


def _first_layers(graph: Graph, uses: Mapping[str, Use]) -> set[str]:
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


def _before_logarithms(graph: Graph, uses: Mapping[str, Use]) -> set[str]:
    """Return the nodes of whose smallest results a logarithm needs every digit, as in a log-mel spectrogram.

    Rounding is off by a share of a whole row. A filter bank passes that need on to its input. A product with weights
    of both signs does not, as its own sums cancel.
    """
    logged: set[str] = set()
    for name, node in reversed(graph.nodes.items()):
        if node.op == "Log" or (
            name in logged and node.op not in _EXPONENTIALS and not _cancels(graph, uses.get(name))
        ):
            logged.update(source for source, _ in node.inputs)
    return logged


def _cancels(graph: Graph, use: Use | None) -> bool:
    return use is not None and bool(graph.constants[use.ref].min() < 0)


def _has_even_rows(graph: Graph, use: Use) -> bool:
    """Say whether a matrix weighs its inputs alike. A large input has small weights, which rounding would lose."""
    rows = use.oriented(graph.constants[use.ref]).reshape(use.depth, -1)
    largest = np.abs(rows).max(1)
    return bool(largest.max() <= _MOST_UNEVEN * largest.min(initial=np.inf, where=largest > 0))
