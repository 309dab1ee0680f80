"""Which of a prepared graph's float32 tensors hold quantised numbers, and which numbers those can be."""

from __future__ import annotations

from contextlib import suppress
from math import inf
from typing import NamedTuple

import numpy as np

from mmrt import dtypes
from mmrt.graph.model import Graph
from mmrt.graph.node import Node, Ref, Shape
from mmrt.graph.types import UNKNOWN
from mmrt.ops import registry
from mmrt.ops.common import LARGEST_FACTOR, integer_range
from mmrt.storage.narrow import LARGEST_WEIGHT

_MOST_TERMS = 1 << 16  # of a constant that is looked through, as zero points are


class Grid(NamedTuple):
    """Each element is `step` times a whole number from `low` to `high`, rounded to float32."""

    step: float
    low: float
    high: float


_ZERO = Grid(1, 0, 0)  # which lies on every other


class Activations(NamedTuple):
    """What `_NarrowProduct` takes beside its weights: its attribute `activations`, and its other inputs."""

    kind: str
    x: Ref
    grid: tuple[Ref, ...] = ()


def quantised_inputs(graph: Graph, products: list[str]) -> dict[str, Activations]:
    """Return, of these products, those whose first input the model has quantised to 8 bits."""
    grids, found = _grids_of(graph) if products else {}, {}
    for name in products:
        if (grid := grids.get(x := graph.nodes[name].inputs[0])) is None:
            continue
        step, low, high = grid.step, min(grid.low, 0), max(grid.high, 0)  # a convolution pads with 0
        if high - low <= LARGEST_FACTOR and 1 / LARGEST_WEIGHT < step < LARGEST_WEIGHT:
            found[name] = Activations("whole", x, (_number(graph, step), _number(graph, -low)))
        elif step == 1 and max(-low, high) <= LARGEST_FACTOR:  # only a run tells its zero point
            is_read_once = graph.nodes[name].op != "_Convolution"
            found[name] = (is_read_once and _before_quantising(graph, grids, x)) or Activations("whole", x)
    return found


def _number(graph: Graph, value: float) -> Ref:
    ref = f"#float32({float(value)})", 0
    graph.constants[ref], graph.types[ref] = np.array(value, np.float32), (dtypes.FLOAT32, Shape(()))
    return ref


def _before_quantising(graph: Graph, grids: dict[Ref, Grid], centred: Ref) -> Activations | None:
    """Return `x` and its grid, if a tensor is `minimum(maximum(zero + round(x / step), 0), 255) - zero`."""

    def operands(ref: Ref, op: str) -> tuple[Ref, ...]:
        node = graph.nodes[ref[0]]
        if node.op != op or node.controls != graph.nodes[centred[0]].controls:
            raise LookupError
        return node.inputs

    with suppress(LookupError):
        levels, zero = operands(centred, "Sub")
        raised, high = operands(levels, "Minimum")
        shifted, low = operands(raised, "Maximum")
        added, nearest = operands(shifted, "AddV2")
        x, step = operands(operands(nearest, "Round")[0], "Div")
        has_bounds = [graph.constants[low].tolist(), graph.constants[high].tolist()] == [0, LARGEST_FACTOR]
        are_scalars = graph.types[step][1] == graph.types[zero][1] == ()
        if has_bounds and are_scalars and added == zero and 0 <= grids[zero].low <= grids[zero].high <= LARGEST_FACTOR:
            return Activations("quantised", x, (step, zero))
    return None


def _grids_of(graph: Graph) -> dict[Ref, Grid]:
    """Return the grid of each tensor that is known to have one."""
    grids: dict[Ref, Grid] = {}
    for node in graph.nodes.values():
        if graph.types.get((node.name, 0), UNKNOWN)[0] is not dtypes.FLOAT32 or not node.inputs:
            continue
        if node.op not in ("Cast", "Round", "Rint") and not any(ref in grids for ref in node.inputs):
            continue
        if grid := _of_result(graph, node, [grids.get(ref) or _of_constant(graph, ref) for ref in node.inputs]):
            grids.update({(node.name, port): grid for port in range(registry.output_count(node) or 1)})
    return grids


def _of_constant(graph: Graph, ref: Ref) -> Grid | None:
    x = graph.constants.get(ref)
    if x is None or x.dtype != np.float32 or not 0 < x.size <= _MOST_TERMS:
        return None
    return Grid(1, float(x.min()), float(x.max())) if np.isfinite(x).all() and (x == np.rint(x)).all() else None


def _of_result(graph: Graph, node: Node, given: list[Grid | None]) -> Grid | None:
    kinds, first = [graph.types.get(ref, UNKNOWN)[0] for ref in node.inputs], given[0]
    if node.op in ("Round", "Rint"):
        return Grid(1, -inf, inf)
    if node.op == "Cast":
        bounds = kinds[0] and integer_range(kinds[0].name)
        return Grid(1, *bounds) if bounds else None
    if node.op == "Relu" or (node.op == "_Pool" and not node.attrs["average"]):
        return _joined([first, _ZERO])
    if registry.view_inputs(node.op) and None not in kinds:  # which may pad with zeros
        return _joined([_ZERO, *(grid for grid, kind in zip(given, kinds, strict=True) if kind is dtypes.FLOAT32)])
    if first is None or len(given) != 2:
        return None
    if node.op == "Mul":
        step = graph.constants.get(node.inputs[1])
        is_step = step is not None and step.size == 1 and step.item() > 0 and first.step == 1
        return first._replace(step=step.item()) if step is not None and is_step else None
    return _combined(node.op, first, given[1]) if given[1] else None


def _joined(grids: list[Grid | None]) -> Grid | None:
    """Return the grid that has all the numbers of these."""
    known = [grid for grid in grids if grid]
    steps = {grid.step for grid in known if grid != _ZERO}
    if len(known) < len(grids) or len(steps) != 1:
        return None
    return Grid(steps.pop(), min(grid.low for grid in known), max(grid.high for grid in known))


def _combined(op: str, a: Grid, b: Grid) -> Grid | None:
    if op in ("Maximum", "Minimum") and (a.step == b.step or b == _ZERO):
        choose = max if op == "Maximum" else min
        return Grid(a.step, choose(a.low, b.low), choose(a.high, b.high))
    if op in ("Add", "AddV2") and a.step == b.step == 1:
        return Grid(1, a.low + b.low, a.high + b.high)
    if op == "Sub" and a.step == b.step == 1:
        return Grid(1, a.low - b.high, a.high - b.low)
    return None
