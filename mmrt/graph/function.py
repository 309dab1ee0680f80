"""Function: nodes that other nodes call, until they are inlined."""

from typing import NamedTuple

from mmrt.graph.node import Node, Ref


class Function(NamedTuple):
    """Inside a function, a tensor is an argument, as `(name, 0)`, or a node's output.

    That is `(node, port)` as anywhere else, or as TensorFlow names it, `("node:output", index)`.
    """

    arguments: tuple[str, ...]
    nodes: dict[str, Node]
    results: tuple[Ref, ...]
    ports: dict[str, int]  # the number of each result, by its name
    result_types: tuple[object, ...]
    effects: tuple[str, ...]  # nodes that must run even if no result needs them
