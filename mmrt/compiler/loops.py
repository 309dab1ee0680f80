"""Gathering each loop's nodes into one node, which the planner then treats like any other."""

from __future__ import annotations

from typing import NamedTuple

from mmrt.compiler.scheduling import gives_float32
from mmrt.errors import InvalidArgumentError
from mmrt.graph.model import Graph
from mmrt.graph.node import Node, Ref, ordered
from mmrt.limits import MAX_DEPTH, within
from mmrt.ops import registry

_LENGTHEN = frozenset(("Concat", "ConcatV2", "Pad", "PadV2", "onnx.Pad"))
_SHORTEN = frozenset(("Slice", "StridedSlice", "onnx.Slice"))


class Body(NamedTuple):
    """One round of a loop, with its test. Its inputs start with the `carried` values that its outputs start with.

    The outputs end with its `exits`. Any between only say whether there is another round.
    """

    nodes: list[Node]
    inputs: list[Ref]
    outputs: list[Ref]
    carried: int
    exits: int
    growing: list[str]


def nest(nodes: list[Node], graph: Graph) -> list[Node]:
    """Return, in order, the nodes that are in no loop. Each `_Loop` among them has a Body as its attribute `body`."""
    members: dict[str | None, list[Node]] = {node.name: [] for node in nodes if node.op == "_Loop"}
    for node in nodes:
        members.setdefault(next((name for name in node.controls if name in members), None), []).append(node)
    return _gather(members, None, 0, graph)


def _gather(members: dict[str | None, list[Node]], loop: str | None, depth: int, graph: Graph) -> list[Node]:
    within(depth, MAX_DEPTH, "its loops nest", "deep")
    own: dict[str, Node] = {}
    for node in members.get(loop, []):
        if node.op == "_Loop":
            inside = _gather(members, node.name, depth + 1, graph)
            own |= {made.name: made for made in _gathered(node, inside, graph)}
        else:
            own[node.name] = node
    # Exits go first, so that none is the last reader of a value that the body could otherwise update in place.
    return ordered(own, [*(name for name, node in own.items() if node.op == "Exit"), *own])


def _gathered(loop: Node, inside: list[Node], graph: Graph) -> list[Node]:
    """Return the node for a loop, and one in place of each of its Exits."""
    names = {node.name for node in inside}
    carried, exits = ([node for node in inside if node.op == op] for op in ("_Carried", "Exit"))
    work = [node for node in inside if node.op != "_Carried"]
    if any(node.inputs[0][0] in names or node.inputs[1][0] not in names for node in carried):
        raise InvalidArgumentError(f"the loop {loop.name!r} has a variable that does not enter it or go round it")
    reads = (ref for node in work for ref in node.inputs)
    outside = list(dict.fromkeys(ref for ref in reads if ref[0] not in names and ref not in graph.constants))
    ticks = [(name, 0) for name in loop.controls if name in names]
    body = Body(
        work,
        [(node.name, 0) for node in carried] + outside,
        [node.inputs[1] for node in carried] + ticks + [(node.name, 0) for node in exits],
        len(carried),
        len(exits),
        _growing(carried, work, graph),
    )
    controls = tuple(name for name in loop.controls if name not in names)
    whole = Node(loop.name, "_Loop", (*(node.inputs[0] for node in carried), *outside), {"body": body}, controls)
    return [whole, *(Node(node.name, "_Pass", ((loop.name, i),), {}, controls) for i, node in enumerate(exits))]


def _growing(carried: list[Node], work: list[Node], graph: Graph) -> list[str]:
    """Return the float variables that each round only moves and lengthens, as a decoder does its past."""
    longer = dict.fromkeys((node.name for node in carried), False)
    for node in work:
        sources = [longer[name] for name, _ in node.inputs if name in longer]
        only_moves = sources and (node.op == "NextIteration" or registry.view_inputs(node.op))
        if only_moves and gives_float32(graph, node) and not (any(sources) and node.op in _SHORTEN):
            longer[node.name] = any(sources) or node.op in _LENGTHEN
    return [node.name for node in carried if longer.get(node.inputs[1][0])]
