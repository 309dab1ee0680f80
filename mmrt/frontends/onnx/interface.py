"""Describing an ONNX model's inputs, outputs and ops, and what its author says of it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any

from mmrt._proto import Message
from mmrt.errors import Error
from mmrt.frontends.onnx.building import Value
from mmrt.frontends.onnx.declarations import declared_by
from mmrt.frontends.onnx.model import initialisers
from mmrt.frontends.onnx.structure import domain_of, graphs_in
from mmrt.graph.interface import ABOUT, Interface
from mmrt.graph.node import Node

_OVERRIDES_FROM = 4  # the IR version before which every initialiser had to be listed as an input
_NO_VERSION = 2**63 - 1  # as ONNX Runtime reports it


def inputs_of(message: Message) -> tuple[list[Message], list[Message]]:
    """Return the model's inputs that must be fed, and those that may be fed in place of an initialiser."""
    inputs, defaults = message.graph.input, dict(initialisers(message.graph))
    overridable = defaults if message.ir_version >= _OVERRIDES_FROM else {}
    return [each for each in inputs if each.name not in defaults], [each for each in inputs if each.name in overridable]


def interface_of(message: Message, values: Mapping[str, Value], nodes: Collection[Node]) -> Interface:
    """`values` are the tensors of the main graph by name, and `nodes` are all that the model was translated into."""
    graph, (required, overridable) = message.graph, inputs_of(message)
    texts = message.producer_name, graph.name, message.domain, message.doc_string, graph.doc_string
    version = message.model_version if message.HasField("model_version") else _NO_VERSION
    return Interface(
        {
            "inputs": [_port(each, values) for each in required],
            "overridable": [_port(each, values) for each in overridable],
            "outputs": [_port(each, values) for each in graph.output],
            "about": {**dict(zip(ABOUT, texts, strict=True)), "version": version},
            "metadata": {pair.key: pair.value for pair in message.metadata_props},
            "has_foreign_ops": any("::" in node.op for node in nodes),
            "has_seeds": any(node.attrs.get("seed") is not None for node in nodes),
        }
    )


def as_written(message: Message) -> Iterator[tuple[str, list[str]]]:
    """Yield the op of each node in every graph and function, and the names that it gives in the main graph."""
    bodies = [message.graph, *message.functions]
    for position, body in enumerate(bodies):  # which grows
        for node in body.node:
            op = f"{domain}::{node.op_type}" if (domain := domain_of(node)) else node.op_type
            yield op, [] if position else list(node.output)
            bodies += graphs_in(node)


def _port(declaration: Message, values: Mapping[str, Value]) -> dict[str, Any]:
    value, sizes = values[declaration.name], None
    with suppress(Error):  # an output need not declare its type
        sizes = declared_by(declaration.type).sizes
    return {
        "name": declaration.name,
        "dtype": value.dtype.name,
        "containers": value.containers,
        "sizes": sizes,
    }
