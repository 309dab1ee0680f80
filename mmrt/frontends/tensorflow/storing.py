"""Writing a graph into a package: its checkpoint, its large constants, and the GraphDef that maps them."""

from __future__ import annotations

import json

import numpy as np
import xxhash

from mmrt import dtypes
from mmrt._proto import Message
from mmrt.dtypes import Array, DType
from mmrt.formats.tensorflow.graphdef import graph_of, named_nodes, rename_constants_outputs, set_constant
from mmrt.frontends import Offsets, SourceGraph, Tally
from mmrt.frontends.tensorflow.restoring import Serving
from mmrt.graph.names import node_name, public_name
from mmrt.graph.node import Node, Ref, ordered
from mmrt.ops import registry
from mmrt.storage.package import GRAPH, SERVING, Package
from mmrt.storage.writer import Writer

_NAME_TAKEN = "named like a tensor of the checkpoint"


def store(
    package: Package,
    source: SourceGraph,
    outputs: list[Ref] | None,
    writer: Writer,
    tally: Tally,
    serving: Serving | None = None,
) -> Offsets:
    message, offsets = graph_of(package), list[tuple[Array, int]]()
    if serving:
        described = serving.described if outputs is None else serving.pruned_to(outputs, source.signatures)
        writer.add_section(SERVING, json.dumps(described).encode())
        offsets += _add_checkpoint(package, message, serving, writer, tally)
    elif outputs is not None:
        needed = ordered(source.nodes, [name for name, _ in outputs])
        message = _pruned(message, {public_name(node.name) for node in needed if node.name in source.top_level})
    offsets += _add_constants(message, source, writer, tally)
    writer.add_section(GRAPH, message.SerializeToString(deterministic=True))
    return offsets


def _add_checkpoint(package: Package, message: Message, serving: Serving, writer: Writer, tally: Tally) -> Offsets:
    constants = {name for name, node in named_nodes(message) if node.op == "ImmutableConst"}
    for name in package:
        if name not in constants and name not in serving.omitted:
            entry, array = package.entry(name), serving.arrays.get(name)
            region = writer.add(name, array if array is not None and entry.dtype is dtypes.FLOAT32 else entry.read())
            tally.mapped_tensors += 1
            tally.mapped_bytes += region.length
            if array is not None:
                yield array, region.offset


def _add_constants(message: Message, source: SourceGraph, writer: Writer, tally: Tally) -> Offsets:
    """Move the large constants of `message` into regions. Those with the same bytes share one."""
    by_content: dict[bytes, Array] = {}
    for name, stored in named_nodes(message):
        if stored.op not in ("Const", "ImmutableConst"):
            continue
        function = name.removesuffix(f":{stored.name}")
        node = (source.top_level if name == stored.name else source.functions[function].nodes)[node_name(stored.name)]
        if node.op == "ImmutableConst":
            array = registry.create_kernel(node, env=source.files)()
        elif not isinstance(array := node.attrs.get("value"), np.ndarray):
            continue
        elif reason := _NAME_TAKEN if name in writer else _why_inline(node, array, tally.min_bytes):
            count, size = tally.inline.get(reason, (0, 0))
            nbytes = sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes
            tally.inline[reason] = count + 1, size + nbytes
            continue
        content = array.reshape(-1).view(np.uint8)
        first = by_content.setdefault(xxhash.xxh3_128_digest(content.data), array)
        dtype = node.attrs.get("dtype") or dtypes.lookup(array.dtype)
        region = writer.add(name, array if first is array else first.reshape(-1).view(array.dtype).reshape(array.shape))
        set_constant(stored, dtype, array.shape, region.name or b"")
        tally.mapped_bytes += region.length * (first is array)
        tally.mapped_tensors += 1
        yield array, region.offset
    rename_constants_outputs(message)
    tally.inline = tally.inline or {"left in the graph": (0, 0)}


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
