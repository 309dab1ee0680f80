"""Which nodes of a graph read which others, and what its calls expand to."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence

from mmrt._proto import Message
from mmrt.errors import InvalidArgumentError
from mmrt.frontends.onnx.model import initialisers
from mmrt.limits import MAX_DEPTH, MAX_NODES, within

STANDARD = "ai.onnx"  # the domain that a model may also leave unnamed

FunctionKey = tuple[str, str, str]  # a local function's domain, name and overload


def domain_of(message: Message) -> str:
    return "" if message.domain == STANDARD else str(message.domain)


def called_by(node: Message) -> FunctionKey:
    return domain_of(node), node.op_type, node.overload


def graphs_in(node: Message) -> list[Message]:
    return [graph for each in node.attribute for graph in ([each.g] if each.HasField("g") else each.graphs)]


def check_expansion(nodes: Sequence[Message], functions: Mapping[FunctionKey, Message]) -> None:
    """Refuse calls that nest or multiply past the limits, without expanding them."""
    sizes: dict[FunctionKey, int] = {}

    def size_of(body: Iterable[Message], depth: int) -> int:
        within(depth, MAX_DEPTH, "its graphs and functions nest", "deep")
        size = 0
        for node in body:
            if (key := called_by(node)) in functions and key not in sizes:
                sizes[key] = size_of(functions[key].node, depth + 1)
            size += 1 + sizes.get(key, 0) + sum(size_of(graph.node, depth + 1) for graph in graphs_in(node))
        within(size, MAX_NODES, "its nodes and functions expand", "nodes")
        return size

    size_of(nodes, 0)


def names_read(node: Message) -> Iterator[str]:
    """Yield a node's inputs, and what its graphs read from the scopes around them."""
    yield from node.input
    for graph in graphs_in(node):
        own = {given.name for given in graph.input} | {name for name, _ in initialisers(graph)}
        own.update(name for inner in graph.node for name in inner.output)
        read = {name for inner in graph.node for name in names_read(inner)} | {out.name for out in graph.output}
        yield from sorted(read - own)


def without_repeated_constants(graph: Message) -> tuple[dict[str, Message], list[Message]]:
    """Return a graph's initialisers by name, and its nodes.

    Of several initialisers or Constant nodes with one name, which ONNX Runtime accepts, only the last is kept.
    """
    tensors, nodes = dict(initialisers(graph)), dict[str | int, Message]()
    for position, node in enumerate(graph.node):
        if called_by(node) == ("", "Constant", "") and len(node.output) == 1:
            tensors.pop(node.output[0], None)
            nodes[node.output[0]] = node
        else:
            nodes[position] = node
    return tensors, list(nodes.values())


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
