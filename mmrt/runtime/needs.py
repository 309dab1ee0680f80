"""Which ops a model needs, and which of those mmrt lacks.

A model needs what its signatures compute from their inputs, or else what its outputs do, and what it runs as it starts.
It does not need a saver, an optimiser, a branch that is never taken, or whatever lies before a tensor that is fed.
"""

from __future__ import annotations

from collections.abc import Iterator

from mmrt.compiler.lowering import LOWERINGS
from mmrt.errors import UnimplementedError
from mmrt.graph.model import PLACEHOLDERS, Graph
from mmrt.graph.node import PASSED_ON, Ref, ordered
from mmrt.ops import registry

# Ops that are not pure, as they cannot be folded, but that leave nothing behind when a run ends.
_FAMILIES_WITHOUT_STATE = "basic", "control", "elementwise", "tensor_array"
_READ_STATE = frozenset(
    """Variable VarHandleOp ReadVariableOp DisableCopyOnRead ResourceGather ResourceGatherNd VariableShape
    IsVariableInitialized VarIsInitializedOp HashTable MutableHashTable MutableHashTableOfTensors LookupTableFind
    LookupTableSize LookupTableExport ReadFile""".split()  # noqa: SIM905
)


def needed_ops(graph: Graph) -> dict[str, str]:
    """Return each op that the model needs, other than the native ones, with a node that uses it."""
    needed: dict[str, str] = {}
    for feeds, fetches in _calls(graph):
        inputs, outputs = graph.resolved(feeds), graph.resolved(fetches)
        given = set(inputs)
        for node in ordered(graph.nodes, [ref[0] for ref in outputs if ref not in given], given):
            if node.op not in needed and not _is_native(node.op):
                needed[node.op] = node.name
    return needed


def missing_ops(graph: Graph) -> dict[str, str]:
    """Return each op that the model needs and that is neither built in nor registered, with a node that uses it."""
    return registry.lacking(needed_ops(graph))


def require_ops(graph: Graph, path: str) -> None:
    if missing := missing_ops(graph):
        raise UnimplementedError(f"{path} needs {registry.describe_missing(missing)}")


def has_effects(graph: Graph, fetches: list[str], feeds: list[str]) -> bool:
    """Say whether a call may do more than compute its results. One that needs the graph prepared again may."""
    wanted, given = ([*map(graph.names.resolve, names)] for names in (fetches, feeds))
    if not (all(map(graph.takes, given)) and all(map(graph.gives, wanted))):
        return True
    inputs = set(graph.resolved(given))
    nodes = ordered(graph.nodes, [ref[0] for ref in graph.resolved(wanted) if ref not in inputs], inputs)
    return not all(map(_only_computes, {node.op for node in nodes}))


def _only_computes(op: str) -> bool:
    if _is_native(op) or op.removesuffix("V2") in _READ_STATE:
        return True
    definition = registry.find(op)
    return definition is not None and (definition.pure or definition.family in _FAMILIES_WITHOUT_STATE)


def _is_native(op: str) -> bool:
    return op in LOWERINGS or op in PLACEHOLDERS or op in PASSED_ON or bool(registry.view_inputs(op))


def _calls(graph: Graph) -> Iterator[tuple[list[Ref], list[Ref]]]:
    """Give the feeds and the fetches of each call that the model is there to answer."""
    yield [], graph.startup
    for sides in graph.signatures.values():
        yield graph.names.behind(sides["inputs"].values()), graph.names.behind(sides["outputs"].values())
    if not graph.signatures:
        yield list(graph.inputs()), graph.results()
