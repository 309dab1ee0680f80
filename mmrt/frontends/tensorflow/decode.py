"""From a GraphDef to nodes, and to functions that are each decoded when first asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import numpy as np

from mmrt._proto import Message
from mmrt.dtypes import DType
from mmrt.errors import Error, InvalidArgumentError, blame
from mmrt.formats.tensorflow.tensors import decode_attr, decode_dtype
from mmrt.graph.function import Function
from mmrt.graph.names import node_name, parse_tensor_name
from mmrt.graph.node import Node

_FIRST_WITH_SCALAR_PLACEHOLDERS = 22  # before this GraphDef version, a shape of [] meant "unknown"


def decode_nodes(graph: Message) -> dict[str, Node]:
    """Return the graph's nodes by name, having checked that every input exists."""
    legacy = graph.versions.producer < _FIRST_WITH_SCALAR_PLACEHOLDERS
    nodes: dict[str, Node] = {}
    for message in graph.node:
        if (node := _decode_node(message, legacy)).name in nodes:
            raise InvalidArgumentError(f"it has two nodes named {message.name!r}")
        nodes[node.name] = node
    for node in nodes.values():
        for name in (*(name for name, _ in node.inputs), *node.controls):
            if name not in nodes:
                raise InvalidArgumentError(f"{node} reads {name!r}, which is not in the graph. Is it truncated?")
    return nodes


def _decode_node(message: Message, legacy: bool) -> Node:
    try:
        # Names that start with an underscore are hints to TensorFlow's placer and optimiser.
        attrs = {key: decode_attr(message.attr[key]) for key in sorted(message.attr) if not key.startswith(("_", "#"))}
    except Error as error:
        raise blame(error, f"node {message.name!r} ({message.op})") from None
    value, dtype = attrs.get("value") if message.op == "Const" else None, attrs.get("dtype")
    if isinstance(value, np.ndarray) and isinstance(dtype, DType) and dtype.numpy != value.dtype:
        raise InvalidArgumentError(f"node {message.name!r} (Const) is {dtype}, but holds {value.dtype}")
    if legacy and message.op == "Placeholder" and attrs.get("shape") == ():
        del attrs["shape"]
    inputs = tuple(parse_tensor_name(name) for name in message.input if not name.startswith("^"))
    controls = tuple(node_name(name[1:]) for name in message.input if name.startswith("^"))
    return Node(node_name(message.name), message.op, inputs, attrs, controls)


class Library(Mapping[str, Function]):
    def __init__(self, graph: Message) -> None:
        self._messages = {function.signature.name: function for function in graph.library.function}
        self._decoded: dict[str, Function] = {}

    def __getitem__(self, name: str) -> Function:
        if name not in self._decoded:
            try:
                self._decoded[name] = _decode_function(self._messages[name])
            except Error as error:
                raise blame(error, f"function {name!r}") from None
        return self._decoded[name]

    def __contains__(self, name: object) -> bool:
        return name in self._messages

    def __iter__(self) -> Iterator[str]:
        return iter(self._messages)

    def __len__(self) -> int:
        return len(self._messages)


def _decode_function(message: Message) -> Function:
    arguments = tuple(node_name(argument.name) for argument in message.signature.input_arg)
    nodes = {node_name(node.name): _decode_node(node, legacy=False) for node in message.node_def}
    known = {*nodes, *arguments}
    if len(known) < len(message.node_def) + len(arguments):
        raise InvalidArgumentError("it uses one name twice")
    outputs = message.signature.output_arg
    results = tuple(parse_tensor_name(message.ret.get(output.name, "")) for output in outputs)
    effects = tuple(node_name(message.control_ret[key]) for key in sorted(message.control_ret))
    names = [*effects, *(name for node in nodes.values() for name in node.controls)]
    tensors = [*results, *(ref for node in nodes.values() for ref in node.inputs)]
    for name in (*names, *(tensor.partition(":")[0] for tensor, _ in tensors)):
        if name not in known:
            raise InvalidArgumentError(f"it reads {name!r}, which is not in it")
    ports = {node_name(output.name): port for port, output in enumerate(outputs)}
    return Function(arguments, nodes, results, ports, tuple(decode_dtype(output.type) for output in outputs), effects)
