"""The initialisers of an ONNX model, its subgraphs' included.

Parsing a model copies its weights and forgets where they lay, so the wire format is walked down to each tensor.
The `onnx` library reads the rest of that tensor.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt._proto import varint
from mmrt.extras import library
from mmrt.formats.listed import ListedPackage, checked_shape, copied, from_array, placed, unreadable, unused_name
from mmrt.formats.opened import Opened
from mmrt.limits import check_expansion
from mmrt.storage.package import Entry, Package

# Field numbers in onnx.proto.
_MODEL_GRAPH, _MODEL_METADATA = 7, 14
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_SPARSE_INITIALIZER = 1, 5, 15
_NODE_ATTRIBUTE, _ATTRIBUTE_GRAPHS = 5, (6, 11)
_TENSOR_RAW_DATA = 9
_VARINT, _FIXED_SIZES, _DELIMITED = 0, {1: 8, 5: 4}, 2


def _fields(view: memoryview, span: slice) -> Iterator[tuple[int, slice, slice]]:
    """Yield each field of the message at `span`: its number, all its bytes, and those of its value."""
    at = span.start
    while at < span.stop:
        key, start = varint(view, at)
        if key & 7 == _DELIMITED:
            size, start = varint(view, start)
            end = start + size
        else:
            end = varint(view, start)[1] if key & 7 == _VARINT else start + _FIXED_SIZES[key & 7]
        if end > span.stop:
            raise ValueError(f"the field at offset {at} passes the end of its message")
        yield key >> 3, slice(at, end), slice(start, end)
        at = end


def _within(view: memoryview, span: slice, *numbers: int) -> list[slice]:
    return [value for number, _, value in _fields(view, span) if number in numbers]


def _text(stored: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return stored if isinstance(stored, str) else stored.decode("utf-8", "backslashreplace")


def read(opened: Opened) -> Package | None:
    view = memoryview(opened.file)
    whole = slice(0, len(view))
    graphs = _within(view, whole, _MODEL_GRAPH)
    if not graphs:
        return None
    onnx = library("onnx", "onnx", f"reading {opened.path}")
    entries: dict[str, Entry] = {}
    siblings: dict[str, Opened] = {}
    for graph in graphs:  # which grows
        for number, _, value in _fields(view, graph):
            if number == _GRAPH_INITIALIZER:
                name, entry = _initializer(onnx, opened, value, siblings)
                entries[unused_name(name, entries)] = entry
            elif number == _GRAPH_SPARSE_INITIALIZER:
                sparse = onnx.SparseTensorProto.FromString(view[value])
                name = unused_name(_text(sparse.values.name), entries)
                entries[name] = unreadable(opened, name, checked_shape(opened, name, sparse.dims), "sparse")
            elif number == _GRAPH_NODE:
                for attribute in _within(view, value, _NODE_ATTRIBUTE):
                    graphs += _within(view, attribute, *_ATTRIBUTE_GRAPHS)
    stored = sum(each.file.nbytes for each in (opened, *siblings.values()))
    check_expansion(sum(entry.nbytes for entry in entries.values()), stored, opened.path)
    pairs = [onnx.StringStringEntryProto.FromString(view[span]) for span in _within(view, whole, _MODEL_METADATA)]
    metadata = {_text(pair.key): _text(pair.value) for pair in pairs}
    return ListedPackage(opened, "ONNX", entries, metadata=metadata.copy, siblings=siblings)


def _initializer(onnx: Any, opened: Opened, span: slice, siblings: dict[str, Opened]) -> tuple[str, Entry]:
    view = memoryview(opened.file)
    fields = list(_fields(view, span))
    raw = next((value for number, _, value in reversed(fields) if number == _TENSOR_RAW_DATA), None)
    tensor = onnx.TensorProto.FromString(
        b"".join(view[all_] for number, all_, _ in fields if number != _TENSOR_RAW_DATA)
    )
    name, kind = _text(tensor.name), onnx.TensorProto.DataType.Name(tensor.data_type)
    shape = checked_shape(opened, name, tensor.dims)
    dtype = dtypes.BY_NAME.get(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).name)
    home = opened
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        where = {pair.key: pair.value for pair in tensor.external_data}
        if where["location"] not in siblings:
            siblings[where["location"]] = opened.sibling(where["location"])
        home, start = siblings[where["location"]], int(where.get("offset", 0))
        raw = slice(start, start + int(where["length"]) if "length" in where else home.file.nbytes)
    if raw is None and dtype is not None:
        fill = from_array(partial(onnx.numpy_helper.to_array, tensor))
        return name, copied(opened, name, dtype, shape, "it is stored as a list of numbers", fill)
    if raw is None:
        return name, unreadable(opened, name, shape, f"a list of {kind}")
    size = raw.stop - raw.start
    if dtype is None:  # elements narrower than a byte stay packed
        return name, placed(
            home, name, dtypes.UINT8, (size,), raw.start, quantization={"type": kind, "shape": [*shape]}
        )
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"{name!r} has fewer bytes than its shape needs")
    return name, placed(home, name, dtype, shape, raw.start)
