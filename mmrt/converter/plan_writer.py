"""Writing a prepared graph, and its weights in the kernels' own layouts, into a package."""

from __future__ import annotations

import json
import math
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt.compiler.packing import layouts_of, read_only_when_packed
from mmrt.converter.precompile import store_programs
from mmrt.converter.report import Report
from mmrt.dtypes import Array, DType
from mmrt.frontends import Offsets
from mmrt.graph.model import Graph
from mmrt.graph.node import Opaque, Ref, Shape
from mmrt.graph.types import UNKNOWN, TensorType
from mmrt.ops import registry
from mmrt.ops.windows import Sliding
from mmrt.runtime.program_store import PREPARED, SMALL_CONSTANTS
from mmrt.storage.package import ALIGNMENT
from mmrt.storage.writer import Writer

_SMALL = 4096  # bytes up to which constants share one section
_SMALL_ALIGNMENT = 16  # of those shorter than a cache line, which suits every dtype


def store(graph: Graph, writer: Writer, written: Offsets, with_layouts: bool, report: Report) -> None:
    """Write `graph` and its programs. `written` gives the offsets of the arrays that the package holds already."""
    arrays = _Arrays(writer, written)
    numbers: dict[Ref, int] = {}
    kinds: dict[str, tuple[int, Any]] = {}

    def number(ref: Ref) -> int:
        return numbers.setdefault(ref, len(numbers))

    def kind(op: str, attrs: Mapping[str, Any]) -> int:
        described = [op, {key: _attr(value, arrays) for key, value in attrs.items()}]
        return kinds.setdefault(repr(described), (len(kinds), described))[0]

    layouts: dict[Ref, dict[str, Any]] = {}
    for ref, key, array in layouts_of(graph) if with_layouts else ():
        layouts.setdefault(ref, {})[key] = arrays.add_section(array)
    report.layout_bytes = arrays.added
    views = {ref: arrays.transposed(graph.views[ref]) for ref in read_only_when_packed(graph, layouts) & {*graph.views}}
    constants = {ref: views.get(ref) or arrays.add(array) for ref, array in graph.constants.items()}
    table: dict[str, Any] = {
        "nodes": [
            [node.name, kind(node.op, node.attrs), [number(ref) for ref in node.inputs], node.controls]
            for node in graph.nodes.values()
        ],
        "constants": [[number(ref), described] for ref, described in constants.items()],
        "aliases": [[number(ref), number(to)] for ref, to in graph.aliases.items()],
        "outputs": [number(ref) for ref in graph.outputs],
        "families": {node.op: known.family for node in graph.nodes.values() if (known := registry.find(node.op))},
        "names": graph.names.table and {name: number(ref) for name, ref in graph.names.table.items()},
        "signatures": graph.signatures,
        "assets": {name: arrays.add(array) for name, array in graph.assets.items()},
        "startup": [number(ref) for ref in graph.startup],
    }
    arrays.finish()
    types: dict[TensorType, int] = {}
    for ref in graph.types:
        number(ref)
    table |= {
        "tensor_types": [types.setdefault(graph.types.get(ref, UNKNOWN), len(types)) for ref in numbers],
        "types": [[dtype and dtype.code, shape] for dtype, shape in types],
        "layouts": [[number(ref), stored] for ref, stored in layouts.items()],
        "kinds": [described for _, described in kinds.values()],
        "tensors": list(numbers),
    }
    text = writer.add_section(PREPARED, json.dumps(table, separators=(",", ":")).encode())
    report.prepared_bytes = arrays.added - report.layout_bytes + text.length
    attrs = {name: table["kinds"][position][1] for name, position, *_ in table["nodes"]}
    report.program_bytes = store_programs(graph, writer, constants, layouts, attrs)


class _Arrays:
    """Describes arrays as [dtype, shape, offset in the file], writing those that are not there yet."""

    def __init__(self, writer: Writer, written: Offsets) -> None:
        self.writer = writer
        self.written = sorted((x.ctypes.data, x.nbytes, offset) for x, offset in written if x.flags.c_contiguous)
        self.added = self.count = 0
        self.small = bytearray()
        self.in_small: list[list[Any]] = []

    def add(self, array: Array) -> list[Any]:
        dtype = dtypes.lookup(array.dtype)
        if not dtype.itemsize:
            return [dtype.code, array.shape, [item.decode("latin-1") for item in array.flat]]
        if array.flags.c_contiguous and (offset := self._offset_of(array)) is not None:
            return [dtype.code, array.shape, offset]
        if array.nbytes > _SMALL:
            return self.add_section(array)
        self.small += bytes(-len(self.small) % (ALIGNMENT if array.nbytes >= ALIGNMENT else _SMALL_ALIGNMENT))
        self.in_small.append([dtype.code, array.shape, len(self.small)])
        self.small += array.tobytes()
        return self.in_small[-1]

    def transposed(self, view: Array) -> list[Any] | None:
        """Describe a view, if it is a transpose of an array that the file has, with the axes after the offset."""
        in_memory = np.argsort(view.strides)[::-1]
        array = view.transpose(in_memory)
        if not array.flags.c_contiguous or (offset := self._offset_of(array)) is None:
            return None
        return [dtypes.lookup(array.dtype).code, array.shape, offset, *np.argsort(in_memory).tolist()]

    def _offset_of(self, array: Array) -> int | None:
        """Return where the file has an array already, as all or part of another."""
        address = array.ctypes.data
        if not (after := bisect_right(self.written, (address, math.inf))):
            return None
        start, length, offset = self.written[after - 1]
        is_inside = address + array.nbytes <= start + length and (address - start) % array.itemsize == 0
        return offset + address - start if is_inside else None

    def add_section(self, array: Array) -> list[Any]:
        self.count += 1
        region = self.writer.add_section(f"{PREPARED}.{self.count}", array)
        self.added += region.length
        return [dtypes.lookup(array.dtype).code, array.shape, region.offset]

    def finish(self) -> None:
        region = self.writer.add_section(SMALL_CONSTANTS, bytes(self.small))
        self.added += region.length
        for described in self.in_small:
            described[2] += region.offset


def _attr(value: Any, arrays: _Arrays) -> Any:
    if isinstance(value, DType):
        return {"dtype": value.code}
    if isinstance(value, np.ndarray):
        return {"array": arrays.add(value)}
    if isinstance(value, Sliding):
        return {"sliding": value}
    if isinstance(value, Shape | Opaque):
        return {"shape" if isinstance(value, Shape) else "opaque": value}
    return [_attr(item, arrays) for item in value] if isinstance(value, tuple) else value
