"""Which nodes of a graph read which others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

from mmrt._proto import Message
from mmrt.errors import InvalidArgumentError
from mmrt.frontends.onnx.model import initialisers


def names_read(node: Message) -> Iterator[str]:
    """Yield a node's inputs, and what its graphs read from the scopes around them."""
    yield from node.input
    for attribute in node.attribute:
        for graph in (attribute.g, *attribute.graphs) if attribute.HasField("g") else attribute.graphs:
            own = {given.name for given in graph.input} | {name for name, _ in initialisers(graph)}
            own.update(name for inner in graph.node for name in inner.output)
            read = {name for inner in graph.node for name in names_read(inner)} | {out.name for out in graph.output}
            yield from sorted(read - own)


def in_order(nodes: Sequence[Message], wanted: Iterable[str] | None = None) -> list[Message]:
    """Return the nodes, or those that the tensors `wanted` need, each after those that it reads.

    The standard asks for that order, but ONNX Runtime does not, and its own tools write models without it.
    """
    makers = {name: position for position, node in enumerate(nodes) for name in node.output if name}
    roots = range(len(nodes)) if wanted is None else [makers[name] for name in wanted if name in makers]
    order, finished, stack = [], dict[int, bool](), [(position, False) for position in reversed(roots)]
    while stack:
        position, is_ready = stack.pop()
        if is_ready:
            finished[position] = True
            order.append(nodes[position])
        elif position not in finished:
            finished[position] = False
            stack.append((position, True))
            stack += [(makers[name], False) for name in names_read(nodes[position]) if name in makers]
        elif not finished[position]:
            raise InvalidArgumentError(
                f"the graph has a cycle through the node that gives {nodes[position].output[0]!r}"
            )
    return order
