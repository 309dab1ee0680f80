"""Writing a frozen graph into a package: its large constants, the graph itself, and the prepared graph."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from mmrt import dtypes
from mmrt._proto import Message
from mmrt.converter.report import Report
from mmrt.dtypes import Array, DType
from mmrt.errors import InvalidArgumentError
from mmrt.formats.graphdef import graph_of, set_constant
from mmrt.graph.node import TARGET, Node, Ref, parse_tensor_name
from mmrt.ops import registry
from mmrt.runtime.source import Source
from mmrt.runtime.storing import Place, place_of, store
from mmrt.storage.package import GRAPH, Package
from mmrt.storage.writer import Writer


def convert_graph(
    package: Package, writer: Writer, report: Report, outputs: Iterable[str] | None, layouts: bool
) -> None:
    message, source = graph_of(package), Source(package)
    fetches = None if outputs is None else _prune(source, [outputs] if isinstance(outputs, str) else list(outputs))
    graph = source.prepare(fetches, copy_weights=True)
    report.missing_ops = registry.unrunnable(list(source.nodes.values()))

    kept = [node for node in message.node if node.name in source.nodes]
    written: dict[Place, int] = {}
    for stored in kept:
        node = source.nodes[stored.name]
        if node.op == "ImmutableConst":
            array = registry.create_kernel(node, env=source.files)()
        elif node.op != "Const" or not isinstance(array := node.attrs.get("value"), np.ndarray):
            continue
        elif reason := _why_inline(node, array, report.min_bytes):
            count, size = report.inline.get(reason, (0, 0))
            report.inline[reason] = (
                count + 1,
                size + (sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes),
            )
            continue
        region = writer.add(node.name, array)
        set_constant(stored, node.attrs.get("dtype") or dtypes.lookup(array.dtype), array.shape, region.name or b"")
        if place_of(array) not in written:
            report.mapped_bytes += array.nbytes
        written[place_of(array)] = region.offset
        report.mapped_tensors += 1

    report.inline = report.inline or {"left in the graph": (0, 0)}
    pruned = type(message)(node=kept, version=message.version)
    for part in ("versions", "library", "debug_info"):
        if message.HasField(part):
            getattr(pruned, part).CopyFrom(getattr(message, part))
    if fetches is not None:
        _drop_colocation(pruned)
    writer.add_section(GRAPH, pruned.SerializeToString(deterministic=True))
    report.prepared_bytes, report.layout_bytes = store(graph, writer, written, layouts)


def _prune(source: Source, outputs: list[str]) -> list[Ref]:
    if not outputs:
        raise InvalidArgumentError("outputs is empty, which would leave no graph")
    refs = [parse_tensor_name(name) for name in outputs]
    for ref in refs:
        source.check(ref)
    needed, pending = set(), [name for name, _ in refs]
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += [*(producer for producer, _ in source.nodes[name].inputs), *source.nodes[name].controls]
    source.nodes = {name: node for name, node in source.nodes.items() if name in needed}
    return [(name, TARGET if registry.output_count(source.nodes[name]) == 0 else port) for name, port in refs]


def _why_inline(node: Node, array: Array, min_bytes: int) -> str | None:
    dtype = node.attrs.get("dtype")
    if not isinstance(dtype, DType) or not dtype.itemsize or dtype.quantized or dtype.name in ("uint32", "uint64"):
        return f"of dtype {dtype}, which TensorFlow does not map"
    return f"under the threshold of {min_bytes} bytes" if array.nbytes < min_bytes else None


def _drop_colocation(graph: Message) -> None:
    """TensorFlow refuses a node that asks to be placed with one that was pruned."""
    for node in graph.node:
        if "_class" in node.attr:
            del node.attr["_class"]
