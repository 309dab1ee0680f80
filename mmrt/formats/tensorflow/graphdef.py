"""Frozen graphs, binary (`.pb`) or text (`.pbtxt`). Their tensors are their numeric constants, copied on demand."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

from google.protobuf.message import DecodeError

from mmrt import dtypes
from mmrt._core import Allocation
from mmrt._proto import Message
from mmrt.dtypes import DType
from mmrt.errors import DataLossError, InvalidArgumentError, NotFoundError, ResourceExhaustedError
from mmrt.formats import narrow
from mmrt.formats.listed import ListedPackage, copied, from_array, reading, require_readable, unreadable
from mmrt.formats.mistakes import TEXT_REACH, TEXT_START
from mmrt.formats.opened import Opened
from mmrt.formats.tensorflow.messages import parse_binary, parse_text
from mmrt.formats.tensorflow.schema import NARROW, REFERENCE, GraphDef
from mmrt.formats.tensorflow.tensors import check_size, decode_dtype, decode_narrow, decode_tensor
from mmrt.storage import forms
from mmrt.storage.atomic import AtomicFile
from mmrt.storage.entry import Entry
from mmrt.storage.package import GRAPH, SERVING, IndexedPackage, Package

_RENAMED = {"Const": [("tensor", "output")], "ImmutableConst": [("output", "tensor")]}
_NODE_NAME = re.compile(r"[A-Za-z0-9.][A-Za-z0-9_.\-/>]*")
_TEXT_GRAPH = re.compile(TEXT_START + rb"(node|library|versions?|debug_info)\s*[:{<]")


def parse(data: Allocation, path: str = "the graph") -> Message | None:
    """Return the GraphDef in `data`, or None if it holds none."""
    try:
        graph = parse_binary(data, GraphDef)
    except (DecodeError, UnicodeDecodeError):
        return None
    check_size(graph, path)
    # Many other messages parse as a GraphDef, but without nodes that have a name and an op.
    return graph if graph.node and all(node.name and node.op for node in graph.node) else None


def read(opened: Opened) -> Package | None:
    if (graph := parse(opened.file, opened.path)) is not None:
        return ListedPackage(opened, "GraphDef", constants(opened, graph), graph=graph)
    if not _TEXT_GRAPH.match(memoryview(opened.file)[:TEXT_REACH]):
        return None
    with reading(opened.path, "text GraphDef"):
        graph = parse_text(opened, GraphDef)
    check_size(graph, opened.path)
    return ListedPackage(opened, "text GraphDef", constants(opened, graph), graph=graph)


def graph_of(package: Package) -> Message:
    """Return the GraphDef of a package that has one."""
    if isinstance(package, ListedPackage):
        return package.graph
    section = package.section(GRAPH) if isinstance(package, IndexedPackage) else None
    if section is None or (graph := parse(section.raw(), package.path)) is None:
        raise DataLossError(f"{package.path} is damaged: its graph cannot be parsed")
    return graph


def serving_of(package: Package) -> dict[str, Any] | None:
    """Return what a SavedModel or a `.meta` says beside its graph: its signatures, saver, initialisers and assets."""
    if isinstance(package, IndexedPackage):
        return package.json_section(SERVING, forms.SERVING)
    return package.serving if isinstance(package, ListedPackage) else None


def named_nodes(graph: Message) -> Iterator[tuple[str, Message]]:
    """Yield every node, with the name that its tensor would have. In a function that is "function:node"."""
    yield from ((node.name, node) for node in graph.node)
    for function in graph.library.function:
        yield from ((f"{function.signature.name}:{node.name}", node) for node in function.node_def)


def constants(opened: Opened, graph: Message) -> dict[str, Entry]:
    entries, reason = {}, "it is a constant inside a graph"
    for name, node in named_nodes(graph):
        if node.op == "Const" and "value" in node.attr:
            stored = node.attr["value"].tensor
            shape = tuple(dim.size for dim in stored.tensor_shape.dim)
            if (kind := NARROW.get(stored.dtype % REFERENCE)) is not None:
                nbytes, fill = narrow.PACKED[kind].nbytes(math.prod(shape)), from_array(partial(decode_narrow, stored))
                described = {"type": kind, "shape": list(shape)}
                entries[name] = copied(opened, name, dtypes.UINT8, (nbytes,), reason, fill, described)
            elif not isinstance(dtype := decode_dtype(stored.dtype), DType):
                entries[name] = unreadable(opened, name, shape, f"of TensorFlow's dtype number {stored.dtype}")
            elif dtype.itemsize:
                entries[name] = copied(opened, name, dtype, shape, reason, from_array(partial(decode_tensor, stored)))
    return entries


def inline_constants(package: Package) -> dict[str, Entry]:
    """List the constants inside a package's GraphDef, if it has one. They are weights too, however small."""
    opened = Opened(package.file, package.path, False, "auto", True)
    return constants(opened, graph_of(package)) if package.has_graph(GRAPH) else {}


def rename_constants_outputs(graph: Message) -> None:
    """A function reads a Const's output by one name and an ImmutableConst's by another, so follow `set_constant`."""
    for function in graph.library.function:
        right = {
            f"{n.name}:{old}:0": f"{n.name}:{new}:0" for n in function.node_def for old, new in _RENAMED.get(n.op, ())
        }
        for node in function.node_def:
            node.input[:] = [right.get(name, name) for name in node.input]
        function.ret.update({key: right.get(name, name) for key, name in function.ret.items()})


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


def write(file: AtomicFile, entries: Mapping[str, Entry], package: Package) -> None:
    """Write the package's GraphDef with its mapped tensors inside it. If it has none, each tensor is a Const."""
    if (serving := serving_of(package)) and (serving["restore"] or serving["assets"]):
        raise InvalidArgumentError(f"a .pb cannot hold the variables and assets of {package.path}. Write a .mmrt.")
    if package.has_graph(GRAPH):
        graph = graph_of(package)
    else:
        require_readable(entries)
        graph = GraphDef()
        for name, entry in entries.items():
            if not (_NODE_NAME.fullmatch(name) and entry.dtype.proto_name and entry.quantization is None):
                raise InvalidArgumentError(f"a graph cannot hold {name!r}: TensorFlow refuses its name or its type")
            graph.node.add(name=name, op="ImmutableConst")
    mapped = [name for name, node in named_nodes(graph) if node.op == "ImmutableConst"]
    if absent := [name for name in mapped if name not in entries]:
        raise NotFoundError(f"the region of node {absent[0]!r} is outside the package")
    if (size := graph.ByteSize() + sum(entries[name].nbytes for name in mapped)) >= 2**31:
        raise ResourceExhaustedError(f"a .pb can hold 2 GiB, but this model needs {size} bytes")

    def write_piece(piece: Message) -> None:
        for name, node in named_nodes(piece):
            if node.op == "ImmutableConst":
                set_constant(node, entries[name].dtype, entries[name].shape, bytes(entries[name].read().raw()))
        rename_constants_outputs(piece)
        file.write(piece.SerializeToString(deterministic=True))

    # Messages that are joined read as one, so the graph is written a node at a time.
    for node in graph.node:
        write_piece(type(graph)(node=[node]))
    del graph.node[:]
    write_piece(graph)
