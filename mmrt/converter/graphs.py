"""Writing a graph into a package: its checkpoint and large constants, the graph itself, and the prepared graph."""

from __future__ import annotations

import json
from collections.abc import Iterable

import numpy as np
import xxhash

from mmrt import dtypes
from mmrt._proto import Message
from mmrt.converter.plan_writer import Place, place_of, store
from mmrt.converter.report import Report
from mmrt.dtypes import Array, DType
from mmrt.errors import InvalidArgumentError
from mmrt.formats.graphdef import graph_of, named_nodes, rename_constants_outputs, set_constant
from mmrt.frontends.tensorflow.restoring import Serving
from mmrt.graph.model import tensors_of
from mmrt.graph.node import TARGET, Node, Ref, parse_tensor_name
from mmrt.ops import registry
from mmrt.passes.folding import Keep
from mmrt.runtime import needs
from mmrt.runtime.source import Source
from mmrt.storage.package import GRAPH, NEEDS, SERVING, Package
from mmrt.storage.writer import Writer

_NAME_TAKEN = "named like a tensor of the checkpoint"


def convert_graph(
    package: Package,
    writer: Writer,
    report: Report,
    outputs: Iterable[str] | None,
    layouts: bool,
    keep: Keep,
    strict: bool,
) -> None:
    message, source = graph_of(package), Source(package, keep=keep)
    fetches = None if outputs is None else _fetches(source, [outputs] if isinstance(outputs, str) else list(outputs))
    written: dict[Place, int] = {}
    if source.serving:
        described = source.serving.described if fetches is None else source.serving.pruned_to(fetches)
        writer.add_section(SERVING, json.dumps(described).encode())
        _add_checkpoint(package, message, source.serving, writer, report, written)
    graph = source.prepare_whole(fetches)
    if strict:
        needs.require_ops(graph, package.path)

    report.missing_ops = source.missing_ops(graph.outputs if fetches or source.serving else None)
    if fetches and not source.serving:
        message = _pruned(message, {node.name for node in source.needed_by(fetches)})
    _add_constants(message, source, writer, report, written)
    writer.add_section(GRAPH, message.SerializeToString(deterministic=True))
    report.prepared_bytes, report.layout_bytes, report.program_bytes = store(graph, writer, written, layouts)
    if report.program_bytes:  # with which a Session does not read the graph
        writer.add_section(NEEDS, json.dumps(needs.needed_ops(graph)).encode())


def _fetches(source: Source, outputs: list[str]) -> list[Ref]:
    if not outputs:
        raise InvalidArgumentError("outputs is empty, which would leave no graph")
    refs = list(dict.fromkeys(ref for name in outputs for ref in _named(source, name)))
    if source.serving:  # a signature that was asked for by some of its keys stays, with those alone
        for sides in source.serving.signatures.values():
            kept = {key: each for key, each in sides["outputs"].items() if {*tensors_of(each)} <= {*refs}}
            if not kept.keys().isdisjoint(outputs):
                sides["outputs"] = kept
    for ref in refs:
        source.check(ref)
    return [(name, TARGET if registry.output_count(source.nodes[name]) == 0 else port) for name, port in refs]


def _named(source: Source, name: str) -> list[Ref]:
    """Return the tensor of this name or, if the graph has none, those that the signatures give under it as a key."""
    signatures = source.serving.signatures.values() if source.serving and name not in source.nodes else ()
    keyed = [ref for sides in signatures if name in sides["outputs"] for ref in tensors_of(sides["outputs"][name])]
    return keyed or [parse_tensor_name(name)]


def _add_checkpoint(
    package: Package, message: Message, serving: Serving, writer: Writer, report: Report, written: dict[Place, int]
) -> None:
    constants = {name for name, node in named_nodes(message) if node.op == "ImmutableConst"}
    for name in package:
        if name not in constants and name not in serving.omitted:
            region = writer.add(name, package.entry(name).read())
            report.mapped_tensors += 1
            report.mapped_bytes += region.length
            if name in serving.arrays:
                written[place_of(serving.arrays[name])] = region.offset


def _add_constants(message: Message, source: Source, writer: Writer, report: Report, written: dict[Place, int]) -> None:
    """Move the large constants of `message` into regions. Those with the same bytes share one."""
    by_content: dict[bytes, Array] = {}
    for name, stored in named_nodes(message):
        if stored.op not in ("Const", "ImmutableConst"):
            continue
        node = source.top_level.get(name) or source.library[name.rpartition(":")[0]].nodes[stored.name]
        if node.op == "ImmutableConst":
            array = registry.create_kernel(node, env=source.files)()
        elif not isinstance(array := node.attrs.get("value"), np.ndarray):
            continue
        elif reason := _NAME_TAKEN if name in writer else _why_inline(node, array, report.min_bytes):
            count, size = report.inline.get(reason, (0, 0))
            report.inline[reason] = (
                count + 1,
                size + (sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes),
            )
            continue
        content = array.reshape(-1).view(np.uint8)
        first = by_content.setdefault(xxhash.xxh3_128_digest(content.data), array)
        dtype = node.attrs.get("dtype") or dtypes.lookup(array.dtype)
        region = writer.add(name, array if first is array else first.reshape(-1).view(array.dtype).reshape(array.shape))
        set_constant(stored, dtype, array.shape, region.name or b"")
        report.mapped_bytes += array.nbytes * (first is array)
        report.mapped_tensors += 1
        written[place_of(array)] = region.offset
    rename_constants_outputs(message)
    report.inline = report.inline or {"left in the graph": (0, 0)}


def _pruned(message: Message, names: set[str]) -> Message:
    pruned = type(message)(node=[node for node in message.node if node.name in names], version=message.version)
    for part in ("versions", "library", "debug_info"):
        if message.HasField(part):
            getattr(pruned, part).CopyFrom(getattr(message, part))
    for node in pruned.node:  # TensorFlow refuses a node that asks to be placed with one that was pruned
        if "_class" in node.attr:
            del node.attr["_class"]
    return pruned


def _why_inline(node: Node, array: Array, min_bytes: int) -> str | None:
    dtype = node.attrs.get("dtype")
    if not isinstance(dtype, DType) or not dtype.itemsize or dtype.quantized or dtype.name in ("uint32", "uint64"):
        return f"of dtype {dtype}, which TensorFlow does not map"
    return f"under the threshold of {min_bytes} bytes" if array.nbytes < min_bytes else None
