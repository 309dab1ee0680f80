"""A guess at the outputs of a graph that has no signatures: what it predicts, and not what trains it.

A *layer* is a node in which what is fed meets weights. A *label* is a placeholder that only training reads.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Mapping

from mmrt.graph.node import Node, Ref, ordered
from mmrt.ops import registry
from mmrt.passes.pipeline import sinks
from mmrt.passes.variables import READERS, UPDATES, VARIABLES

_SHAPES = frozenset(("Shape", "ShapeN", "Size", "Rank"))
_PIPELINES = ("IteratorGetNext", "QueueDequeue")  # how the names of their last ops start
_WRITERS = ("Assign", "Resource", "CountUpTo", "Rng", "Destroy")  # the same, as mmrt lacks many of these ops
_PENALTIES = frozenset(("L2Loss", "Sum", "Mean"))  # which make a term of the loss out of weights
_DECISIONS = frozenset(("Softmax", "Sigmoid", "Tanh", "ArgMax", "TopKV2", "Identity"))  # the last names a result


def _is_gradient(node: Node) -> bool:
    return any(scope.startswith(("gradients", "gradient_tape")) for scope in node.name.split("/")[:-1])


def _scope(name: str) -> str:
    return name.rpartition("/")[0]


def _reached(start: Iterable[str], onward: Callable[[str], Iterable[str]], stop: Container[str] = ()) -> set[str]:
    found, pending = set(), list(start)
    while pending:
        if (name := pending.pop()) not in found and name not in stop:
            found.add(name)
            pending += onward(name)
    return found


class _Flow:
    """Which nodes' values reach which, through loops too."""

    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self.nodes, self.readers = nodes, defaultdict[str, list[str]](list)
        for node in nodes.values():
            for name, _ in node.inputs:
                self.readers[name].append(node.name)

    def having(self, ops: Container[str]) -> set[str]:
        return {name for name, node in self.nodes.items() if node.op in ops}

    def inputs(self, name: str) -> list[str]:
        return [producer for producer, _ in self.nodes[name].inputs]

    def after(self, start: Iterable[str], stop: Container[str] = ()) -> set[str]:
        return _reached(start, self.readers.__getitem__, stop)

    def before(self, start: Iterable[str], stop: Container[str] = ()) -> set[str]:
        return _reached(start, self.inputs, stop)


def _with_feeds(nodes: Mapping[str, Node]) -> dict[str, Node]:
    """Return the graph with a placeholder for each tensor of an input pipeline, which a caller would feed."""
    changed = dict(nodes)
    for node in nodes.values():
        piped = {ref: f"{ref[0]}#{ref[1]}" for ref in node.inputs if nodes[ref[0]].op.startswith(_PIPELINES)}
        if piped:
            changed |= {name: Node(name, "Placeholder", (), {}) for name in piped.values()}
            inputs = tuple((piped[ref], 0) if ref in piped else ref for ref in node.inputs)
            changed[node.name] = Node(node.name, node.op, inputs, node.attrs, node.controls)
    return changed


def _training(nodes: Mapping[str, Node]) -> set[str]:
    """Return the gradients and the ops that mmrt lacks, such as an optimiser's, with all that waits for them."""
    found: set[str] = set()
    for node in ordered(nodes, nodes):
        needed = (*node.controls, *(name for name, _ in node.inputs))
        if _is_gradient(node) or registry.find(node.op) is None or not found.isdisjoint(needed):
            found.add(node.name)
    return found


def _layers(flow: _Flow, fed: set[str], usable: set[str]) -> set[str]:
    floats = [name for name in flow.having(VARIABLES) if "float" in str(flow.nodes[name].attrs.get("dtype"))]
    weights = flow.after(floats, fed | flow.having(_SHAPES | _PENALTIES))
    return {name for name in usable if not weights.isdisjoint(flow.inputs(name))}


def _only_updating(flow: _Flow, writes: set[str], labelled: set[str]) -> set[str]:
    """Return the writes, and the nodes that only they need, such as the step of a moving average."""
    found = set(writes)
    for node in reversed(ordered(flow.nodes, flow.nodes)):
        readers = [name for name in flow.readers[node.name] if not _is_gradient(flow.nodes[name])]
        if readers and found.issuperset(readers) and node.name not in labelled:
            found.add(node.name)
    return found


def _read_by_losses(flow: _Flow, head: Collection[str], labelled: set[str], layers: set[str]) -> set[Ref]:
    """Return what is compared with the labels, as it is before it enters the name scope of a loss."""
    of_losses = set(map(_scope, labelled)) - {"", *map(_scope, layers)}
    inside = _reached(labelled, lambda name: [each for each in flow.inputs(name) if _scope(each) in of_losses])
    return {ref for name in inside for ref in flow.nodes[name].inputs if ref[0] in head and ref[0] not in inside}


def guess_outputs(source: Mapping[str, Node], top_level: Container[str]) -> list[Ref]:
    nodes = _with_feeds(source)
    flow, training = _Flow(nodes), _training(nodes)
    placeholders = flow.having(("Placeholder", "PlaceholderV2"))
    writers = {node.op for node in nodes.values() if node.op.startswith(_WRITERS)} - READERS
    writes = flow.after(flow.having(writers | UPDATES))
    fed = flow.after(placeholders)
    usable = fed - training - writes
    layers = _layers(flow, fed, usable)
    gradients = [name for name in training if _is_gradient(nodes[name])]
    labels = placeholders & flow.before(gradients) - flow.before(layers) if layers else set()
    labelled = flow.after(labels) & usable
    usable -= labelled | _only_updating(flow, writes, labelled)
    found = set(sinks({name: nodes[name] for name in usable}, top_level))
    if gradients and (layers := layers & usable):
        head = flow.after(layers, flow.having(_SHAPES)) & usable
        head -= flow.before(name for layer in layers for name in flow.inputs(layer))
        found = {ref for ref in found if labelled.isdisjoint(flow.readers[ref[0]])}
        found |= _read_by_losses(flow, head, labelled, layers)
        found |= {(name, 0) for name in head if name in layers or nodes[name].op in _DECISIONS}
    position = {name: at for at, name in enumerate(nodes)}
    fetchable = [ref for ref in found if ref[0] in top_level]
    return sorted(fetchable, key=lambda ref: (position[ref[0]], ref[1]))
