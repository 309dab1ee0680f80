"""A graph's library of functions, each decoded when first asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from mmrt._proto import Message
from mmrt.errors import InvalidArgumentError
from mmrt.graph.graphdef import decode_dtype, decode_node
from mmrt.graph.node import Node, Ref, parse_tensor_name


class Function(NamedTuple):
    """Inside a function, a tensor is an argument, as `(name, 0)`, or a node's output, as `("node:output", index)`."""

    arguments: tuple[str, ...]
    nodes: dict[str, Node]
    results: tuple[Ref, ...]
    ports: dict[str, int]  # the number of each result, by its name
    result_types: tuple[object, ...]
    effects: tuple[str, ...]  # nodes that must run even if no result needs them


class Library(Mapping[str, Function]):
    def __init__(self, graph: Message, path: str) -> None:
        self.path = path
        self._messages = {function.signature.name: function for function in graph.library.function}
        self._decoded: dict[str, Function] = {}

    def __getitem__(self, name: str) -> Function:
        if name not in self._decoded:
            self._decoded[name] = self._decode(self._messages[name], f"{self.path}: function {name!r}")
        return self._decoded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._messages

    def __iter__(self) -> Iterator[str]:
        return iter(self._messages)

    def __len__(self) -> int:
        return len(self._messages)

    @staticmethod
    def _decode(message: Message, where: str) -> Function:
        arguments = tuple(argument.name for argument in message.signature.input_arg)
        nodes = {node.name: decode_node(node, False, where) for node in message.node_def}
        if len(nodes.keys() | set(arguments)) < len(message.node_def) + len(arguments):
            raise InvalidArgumentError(f"{where} uses one name twice")
        outputs = message.signature.output_arg
        results = tuple(parse_tensor_name(message.ret.get(output.name, "")) for output in outputs)
        effects = tuple(message.control_ret[key] for key in sorted(message.control_ret))
        names = [*effects, *(name for node in nodes.values() for name in node.controls)]
        tensors = [*results, *(ref for node in nodes.values() for ref in node.inputs)]
        known = {*nodes, *arguments}
        for name in (*names, *(tensor.partition(":")[0] for tensor, _ in tensors)):
            if name not in known:
                raise InvalidArgumentError(f"{where} reads {name!r}, which is not in it")
        ports = {output.name: port for port, output in enumerate(outputs)}
        types = tuple(decode_dtype(output.type) for output in outputs)
        return Function(arguments, nodes, results, ports, types, effects)
