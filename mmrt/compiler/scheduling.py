"""Scheduling: which nodes run natively, and in what order.

Nodes fall into alternating levels. An even level holds calls of NumPy kernels. An odd level holds runs of native
nodes, one for each set of predicates, with the arithmetic on shapes that they need, done once per set of shapes.

A decoder that is fed its past has a new shape at every step, but only in its attention. That takes every other native
level, so that the levels between, which have the weights, keep their programs.
"""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from mmrt import dtypes
from mmrt.compiler._codegen import SHAPE_CONSTANT
from mmrt.compiler.lowering import LOWERINGS, WEIGHTED, matmul, placing
from mmrt.graph.model import Graph
from mmrt.graph.node import PASSED_ON, WRITTEN_AS, Node, Ref
from mmrt.graph.types import UNKNOWN
from mmrt.ops import registry

Run = list[tuple[Node, slice]]  # native nodes, each with the inputs that it takes as symbolic values
Predicates = tuple[str, ...]

SHAPE_OPS = frozenset(("Shape", "ShapeN", "Size", "Rank"))
GATHERS = frozenset(("Gather", "GatherV2", "onnx.Gather", "_NarrowGather"))
NO_VALUES = slice(0)

# The ops that keep a tensor off zero, each with the ONNX op that it stands for.
_GUARDS = frozenset((("AddV2", "Add"), ("Maximum", "Max"), ("Maximum", "Clip")))
_LEAST_NORMAL = np.finfo(np.float32).smallest_normal


def schedule(
    graph: Graph, nodes: list[Node], given: Container[Ref], in_numpy: Container[str], growing: set[str]
) -> list[tuple[Node | Run, Predicates]]:
    """Put each of `nodes`, which are in order, in a level of its kind, as a rule the earliest.

    The nodes named `in_numpy` are never native. Nor is what is computed from a tensor that is `growing`, until a
    product with weights: it has a new shape in each round of its loop, and NumPy lays nothing out.
    """
    level_of: dict[str, int] = {}
    values_of: dict[str, slice] = {}  # of the native nodes
    from_shapes: set[str] = set()
    attention, subnormal = _reading_a_past(graph, nodes, given), _needing_subnormals(graph, nodes)
    period = 4 if attention else 2  # of the levels that a native node may take
    for node in nodes:
        values = None
        if growing and any(name in growing for name, _ in node.inputs) and not _has_weights(graph, node):
            if node.op not in SHAPE_OPS:
                growing.add(node.name)
        elif node.name in in_numpy or node.name in subnormal:
            pass
        elif node.op in SHAPE_OPS or (from_shapes and _follows_from_shapes(graph, node, from_shapes, given)):
            from_shapes.add(node.name)
            values = NO_VALUES
        elif gives_float32(graph, node):
            lowering = None if node.op in placing.LOWERINGS else LOWERINGS.get(node.op)
            values = lowering[1] if lowering else _moved(graph, node, from_shapes)
        level = 0
        for name, _ in node.inputs:
            level = max(level, level_of.get(name, 0))
        for name in node.controls:
            level = max(level, level_of.get(name, 0))
        if values is None:
            level_of[node.name] = level + level % 2
        else:
            first, step = 3 if node.name in attention else 1, 2 if node.name in from_shapes else period
            level_of[node.name], values_of[node.name] = level + (first - level) % step, values
    depth = max(level_of.values(), default=0) // 2 + 1
    if depth > 1:
        if not attention:
            level_of |= dict.fromkeys(_free_to_wait(nodes, from_shapes, level_of), 3)
        scores, light = _movable(graph, nodes, values_of, from_shapes)
        _delay(nodes, dict.fromkeys(scores | light, period) | dict.fromkeys(light - attention, 2), level_of)

    branches = {node.name for node in nodes if node.op == "_Branch"}
    calls: list[list[tuple[Node | Run, Predicates]]] = [[] for _ in range(depth)]
    runs: list[dict[Predicates, Run]] = [{} for _ in range(depth)]
    for node in nodes:
        level = level_of[node.name]
        predicates = tuple([name for name in node.controls if name in branches]) if branches else ()
        if node.name in values_of:
            runs[level // 2].setdefault(predicates, []).append((node, values_of[node.name]))
        elif node.op != "NoOp":
            calls[level // 2].append((node, predicates))
    stages: list[tuple[Node | Run, Predicates]] = []
    for called, native in zip(calls, runs, strict=True):
        # A node has all the predicates of those that it reads, so the fewest go first.
        stages += called + [(native[predicates], predicates) for predicates in sorted(native, key=len)]
    return stages


def _reading_a_past(graph: Graph, nodes: list[Node], given: Container[Ref]) -> set[str]:
    """Return the nodes that lengthen a fed tensor along an open axis, and what follows up to the next weights."""
    views: set[str] = set()  # of fed tensors
    found: set[str] = set()
    for node in nodes:
        is_fed = [ref in given or ref[0] in views for ref in node.inputs]
        if any(name in found for name, _ in node.inputs):
            if not _has_weights(graph, node) and node.op not in SHAPE_OPS:
                found.add(node.name)
        elif node.op == "ConcatV2" and any(is_fed) and not all(is_fed[:-1]) and gives_float32(graph, node):
            axis, (_, shape) = graph.constants.get(node.inputs[-1]), graph.types[node.name, 0]
            axes = axis.ravel().tolist() if axis is not None and axis.dtype.kind == "i" and axis.size == 1 else []
            if shape and axes and shape[axes[0] % len(shape)] < 0:
                found.add(node.name)
        elif is_fed[:1] == [True] and registry.view_inputs(node.op):
            views.add(node.name)
    return found


def _needing_subnormals(graph: Graph, nodes: list[Node]) -> set[str]:
    """Return the nodes of an ONNX graph that guard with a subnormal, as in `log(x + 1e-45)`, and those that read that.

    Native steps take a subnormal for 0, as TensorFlow does, but ONNX Runtime keeps it.
    """
    guarded: set[str] = set()
    readers: set[str] = set()
    for node in nodes:
        if (node.op, node.attrs.get(WRITTEN_AS)) in _GUARDS:
            numbers = [x for x in map(graph.constants.get, node.inputs) if x is not None and x.size == 1]
            if any(x.dtype == np.float32 and 0 < x.item() < _LEAST_NORMAL for x in numbers):
                guarded.add(node.name)
        if guarded and node.op not in SHAPE_OPS and any(name in guarded for name, _ in node.inputs):
            (guarded if node.op == "Minimum" or registry.view_inputs(node.op) else readers).add(node.name)
    return guarded | readers


def _free_to_wait(nodes: list[Node], from_shapes: set[str], level_of: dict[str, int]) -> set[str]:
    """Return the first native level's nodes that can join the second, if the calls between need only sizes of it.

    Those calls make a mask, as a rule. The first layer would otherwise be cut in two, and its tensors written out.
    """
    needed: set[str] = set()
    for node in reversed(nodes):
        if level_of[node.name] == 2 or (level_of[node.name] == 1 and node.name in needed):
            needed.update((name for name, _ in node.inputs), node.controls)
    first = {name for name, level in level_of.items() if level == 1}
    has_second = any(level == 3 and name not in from_shapes for name, level in level_of.items())
    return first - needed if has_second and first & needed <= from_shapes else set()


def _movable(
    graph: Graph, nodes: list[Node], values_of: dict[str, slice], from_shapes: set[str]
) -> tuple[set[str], set[str]]:
    """Return the native nodes that are better run late, as what passes between two levels is written out whole.

    The first set has attention's scores, which then wait for a mask that NumPy makes, with what follows from them. The
    second has views, light work on tensors that are whole already, such as a past, and the few sizes that those need.
    """
    scores: set[str] = set()
    light: set[str] = set()
    for node in nodes:
        if node.name not in values_of:
            continue
        sources = [name for name, _ in node.inputs if name in values_of]
        is_product = node.op in matmul.LOWERINGS and not _has_weights(graph, node)
        if node.name not in from_shapes and (is_product or not scores.isdisjoint(sources)):
            scores.add(node.name)
        elif node.op in WEIGHTED or not all(name in light or name in from_shapes for name in sources):
            continue
        elif node.name not in from_shapes or node.op in SHAPE_OPS or all(_is_fixed(graph, ref) for ref in node.inputs):
            light.add(node.name)
    views = {node.name for node in nodes if node.name in values_of and registry.view_inputs(node.op) == slice(1)}
    return scores, light | (views - from_shapes)


def _is_fixed(graph: Graph, ref: Ref) -> bool:
    _, shape = graph.types.get(ref, UNKNOWN)
    return shape is not None and -1 not in shape


def _delay(nodes: list[Node], movable: dict[str, int], level_of: dict[str, int]) -> None:
    """Move each of the `movable` nodes to the last level that will do, by steps of the size that it has there."""
    needed_at: dict[str, int] = {}
    for node in reversed(nodes if movable else []):
        if node.name in movable and node.name in needed_at:
            latest = needed_at[node.name]
            level_of[node.name] = latest - (latest - level_of[node.name]) % movable[node.name]
        for name in (*(name for name, _ in node.inputs), *node.controls):
            needed_at[name] = min(needed_at.get(name, level_of[node.name]), level_of[node.name])


def gives_float32(graph: Graph, node: Node) -> bool:
    dtype, _ = graph.types.get((node.name, 0), UNKNOWN)
    return dtype is dtypes.FLOAT32


def _has_weights(graph: Graph, node: Node) -> bool:
    return node.op in WEIGHTED and any(ref in graph.constants for ref in node.inputs)


def _moved(graph: Graph, node: Node, from_shapes: set[str]) -> slice | None:
    """Return the inputs that `node` only moves, unless data says where: each value would need a program."""
    moved = None if node.op in PASSED_ON else registry.view_inputs(node.op)
    if node.op in placing.LOWERINGS and len(node.inputs) > 1:
        suits = placing.may_lower(node.op, node.attrs, graph.constants.get(node.inputs[1]))
        moved = placing.LOWERINGS[node.op][1] if suits else None
    if moved is not None:
        others = list(node.inputs)
        del others[moved]
        if not all(ref in graph.constants or ref[0] in from_shapes for ref in others):
            return None
    return moved


def _follows_from_shapes(graph: Graph, node: Node, from_shapes: set[str], given: Container[Ref]) -> bool:
    if node.op in GATHERS and gives_float32(graph, node) and not _is_fixed(graph, (node.name, 0)):
        return False  # an embedding is quick to look up, and too large to keep for every shape
    derived = False
    for ref in node.inputs:
        if ref[0] in from_shapes and ref not in given:
            derived = True
        elif ref not in graph.constants or graph.constants[ref].size > SHAPE_CONSTANT:
            return False
    return derived and registry.can_fold(node.op)
