"""Frozen graphs, binary (`.pb`) or text (`.pbtxt`). Their tensors are their numeric constants, copied on demand."""

from __future__ import annotations

import io
import re
from collections.abc import Mapping
from functools import partial

from google.protobuf.message import DecodeError

from mmrt._core import Allocation
from mmrt._proto import Message
from mmrt.dtypes import DType
from mmrt.errors import (
    DataLossError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    ResourceExhaustedError,
)
from mmrt.formats.listed import ListedPackage, copied, from_array
from mmrt.formats.opened import Opened
from mmrt.graph.graphdef import decode_dtype, decode_tensor
from mmrt.graph.schema import GraphDef
from mmrt.storage.atomic import AtomicFile
from mmrt.storage.package import GRAPH, Entry, IndexedPackage, Package

_NODE_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\-/>]*")
_TEXT_GRAPH = re.compile(rb"(\xef\xbb\xbf)?(\s|#[^\r\n]*[\r\n])*(node|library|versions?|debug_info)\s*[:{<]")


def parse(data: Allocation) -> Message | None:
    """Return the GraphDef in `data`, or None if it holds none."""
    try:
        graph = GraphDef.FromString(memoryview(data))
    except (DecodeError, UnicodeDecodeError):
        return None
    # Many other messages parse as a GraphDef, but without nodes that have a name and an op.
    return graph if graph.node and all(node.name and node.op for node in graph.node) else None


def read(opened: Opened) -> Package | None:
    if (graph := parse(opened.file)) is not None:
        return ListedPackage(opened, "GraphDef", constants(opened, graph), graph=graph)
    if not _TEXT_GRAPH.match(memoryview(opened.file)[: 1 << 16]):
        return None
    from google.protobuf import text_format

    try:
        graph = text_format.Parse(io.TextIOWrapper(io.BytesIO(opened.file), "utf-8-sig").read(), GraphDef())
    except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        cause = f"{error!s:.300}"
        raise DataLossError(f"{opened.path} is a text GraphDef that is truncated or has a mistake: {cause}") from None
    return ListedPackage(opened, "text GraphDef", constants(opened, graph), graph=graph)


def has_graph(package: Package) -> bool:
    if isinstance(package, IndexedPackage):
        return package.section(GRAPH, checked=False) is not None
    return isinstance(package, ListedPackage) and package.graph is not None


def graph_of(package: Package) -> Message:
    """Return the GraphDef of any package."""
    if isinstance(package, ListedPackage) and package.file and package.graph is not None:
        return package.graph
    if isinstance(package, IndexedPackage) and (section := package.section(GRAPH)) is not None:
        if (graph := parse(section.raw())) is None:
            raise DataLossError(f"{package.path} is damaged: its graph cannot be parsed")
        return graph
    raise FailedPreconditionError(f"{package.path} holds weights but no graph. Read it with mmrt.open or mmrt.load.")


def constants(opened: Opened, graph: Message) -> dict[str, Entry]:
    entries = {}
    for node in graph.node:
        if node.op == "Const" and "value" in node.attr:
            stored = node.attr["value"].tensor
            if isinstance(dtype := decode_dtype(stored.dtype), DType) and dtype.itemsize:
                shape, fill = (
                    tuple(dim.size for dim in stored.tensor_shape.dim),
                    from_array(partial(decode_tensor, stored)),
                )
                entries[node.name] = copied(opened, node.name, dtype, shape, "it is a constant inside a graph", fill)
    return entries


def set_constant(node: Message, dtype: DType, shape: tuple[int, ...], content: bytes | str) -> None:
    """Make `node` a Const with these bytes, or an ImmutableConst on the region of this name."""
    node.ClearField("attr")
    node.attr["dtype"].type = dtype.code
    if isinstance(content, str):
        node.op, node.attr["memory_region_name"].s, sizes = "ImmutableConst", content.encode(), node.attr["shape"].shape
    else:
        tensor = node.attr["value"].tensor
        node.op, tensor.dtype, tensor.tensor_content, sizes = "Const", dtype.code, content, tensor.tensor_shape
    sizes.SetInParent()
    for size in shape:
        sizes.dim.add(size=size)


def write(file: AtomicFile, entries: Mapping[str, Entry], graph: Message | None) -> None:
    """Write `graph` with the tensors of its ImmutableConst nodes inside it. With no graph, each tensor is a Const."""
    if graph is None:
        graph = GraphDef()
        for name, entry in entries.items():
            if not (_NODE_NAME.fullmatch(name) and entry.dtype.proto_name and entry.quantization is None):
                raise InvalidArgumentError(f"a graph cannot hold {name!r}: TensorFlow refuses its name or its type")
            graph.node.add(name=name, op="ImmutableConst")
    mapped = [node for node in graph.node if node.op == "ImmutableConst"]
    if absent := [node.name for node in mapped if node.name not in entries]:
        raise NotFoundError(f"the region of node {absent[0]!r} is outside the package")
    if (size := graph.ByteSize() + sum(entries[node.name].nbytes for node in mapped)) >= 2**31:
        raise ResourceExhaustedError(f"a .pb can hold 2 GiB, but this model needs {size} bytes")
    # Messages that are joined read as one, so the graph is written a node at a time.
    for node in graph.node:
        piece = GraphDef(node=[node])
        if node.op == "ImmutableConst":
            entry = entries[node.name]
            set_constant(piece.node[0], entry.dtype, entry.shape, bytes(entry.read().raw()))
        file.write(piece.SerializeToString(deterministic=True))
    del graph.node[:]
    file.write(graph.SerializeToString(deterministic=True))
