"""Frozen graphs, binary (`.pb`) or text (`.pbtxt`). Their tensors are their numeric constants, copied on demand."""

from __future__ import annotations

import io
import re
from collections.abc import Callable
from functools import partial

import numpy as np
from google.protobuf.message import DecodeError

from mmrt._core import Allocation, MemoryAllocation, Tensor
from mmrt._proto import Message
from mmrt.dtypes import DType
from mmrt.errors import DataLossError, FailedPreconditionError
from mmrt.graph.graphdef import decode_dtype, decode_tensor
from mmrt.graph.schema import GraphDef
from mmrt.storage.package import GRAPH, IndexedPackage, ListedPackage, Package

_TEXT_GRAPH = re.compile(rb"(\xef\xbb\xbf)?(\s|#[^\r\n]*[\r\n])*(node|library|versions?|debug_info)\s*[:{<]")


def parse(data: Allocation) -> Message | None:
    """Return the GraphDef in `data`, or None if it holds none."""
    try:
        graph = GraphDef.FromString(memoryview(data))
    except (DecodeError, UnicodeDecodeError):
        return None
    # Many other messages parse as a GraphDef, but without nodes that have a name and an op.
    return graph if graph.node and all(node.name and node.op for node in graph.node) else None


def read_binary(file: Allocation, path: str) -> Package | None:
    graph = parse(file)
    return None if graph is None else ListedPackage(file, path, "GraphDef", _constants(graph), graph)


def read_text(file: Allocation, path: str) -> Package | None:
    if not _TEXT_GRAPH.match(memoryview(file)[: 1 << 16]):
        return None
    from google.protobuf import text_format

    try:
        graph = text_format.Parse(io.TextIOWrapper(io.BytesIO(file), "utf-8-sig").read(), GraphDef())
    except (text_format.ParseError, UnicodeDecodeError, RecursionError) as error:
        raise DataLossError(f"{path} is a text GraphDef that is truncated or has a mistake: {error!s:.300}") from None
    return ListedPackage(file, path, "text GraphDef", _constants(graph), graph)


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


def _constants(graph: Message) -> dict[str, Callable[[], Tensor]]:
    tensors: dict[str, Callable[[], Tensor]] = {}
    for node in graph.node:
        if node.op == "Const" and "value" in node.attr:
            stored = node.attr["value"].tensor
            if isinstance(dtype := decode_dtype(stored.dtype), DType) and dtype.itemsize:
                tensors[node.name] = partial(_copy_constant, stored, dtype)
    return tensors


def _copy_constant(stored: Message, dtype: DType) -> Tensor:
    array = np.asarray(decode_tensor(stored))
    return Tensor(MemoryAllocation(array.reshape(-1).view(np.uint8)), dtype, array.shape)
