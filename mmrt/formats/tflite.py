"""The constants of a TFLite model, found through LiteRT's own schema."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from mmrt import dtypes
from mmrt.extras import library
from mmrt.formats.listed import ListedPackage, Quantization, checked_shape, placed, unreadable, unused_name
from mmrt.formats.opened import Opened
from mmrt.limits import check_expansion, check_items
from mmrt.storage.package import Entry, Package


def read(opened: Opened) -> Package:
    schema = library("ai_edge_litert.schema_py_generated", "tflite", f"reading {opened.path}")
    kinds = {number: name for name, number in vars(schema.TensorType).items() if name.isupper()}
    model = schema.Model.GetRootAs(memoryview(opened.file))
    entries: dict[str, Entry] = {}
    for tensor in _tensors(opened, model):
        if not 0 <= tensor.Buffer() < model.BuffersLength():
            raise ValueError(f"there is no buffer {tensor.Buffer()}")
        buffer = model.Buffers(tensor.Buffer())
        if buffer.DataLength():
            offset, size = buffer.DataAsNumpy().ctypes.data - opened.file.address, buffer.DataLength()
        elif buffer.Offset() > 1:  # in a model of over 2 GB, buffers follow the flatbuffer
            offset, size = buffer.Offset(), buffer.Size()
        else:
            continue
        name = unused_name((tensor.Name() or b"").decode(), entries)
        entries[name] = _entry(opened, name, tensor, kinds[tensor.Type()], offset, size)
    check_expansion(sum(entry.nbytes for entry in entries.values()), opened.file.nbytes, opened.path)
    return ListedPackage(opened, "TFLite", entries)


def _tensors(opened: Opened, model: Any) -> Iterator[Any]:
    """Any number of tables may point at one list or name, so they could describe far more than the file holds."""
    room, count = opened.file.nbytes, model.SubgraphsLength()
    check_items(count, opened.path)
    for graph in map(model.Subgraphs, range(count)):
        check_items(count := count + graph.TensorsLength(), opened.path)
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
            parameters = tensor.Quantization()
            numbers = parameters.ScaleLength() + parameters.ZeroPointLength() if parameters else 0
            room -= 4 + len(tensor.Name() or b"") // 4 + numbers
            if room < 0:
                raise ValueError("it describes more tensors than it has room for")
            yield tensor


def _entry(opened: Opened, name: str, tensor: Any, kind: str, offset: int, size: int) -> Entry:
    shape = checked_shape(opened, name, map(tensor.Shape, range(tensor.ShapeLength())))
    dtype, quantization = dtypes.BY_NAME.get(kind.lower()), _quantization(tensor.Quantization())
    if tensor.Sparsity() is not None or (dtype is not None and not dtype.itemsize):
        return unreadable(opened, name, shape, f"a {'sparse ' * (tensor.Sparsity() is not None)}tensor of {kind}")
    if dtype is None:  # elements narrower than a byte stay packed
        dtype, shape, quantization = dtypes.UINT8, (size,), {**(quantization or {}), "type": kind, "shape": list(shape)}
    if math.prod(shape) * dtype.itemsize > size:
        raise ValueError(f"{name!r} has fewer bytes than its shape needs")
    return placed(opened, name, dtype, shape, offset, quantization=quantization)


def _quantization(parameters: Any) -> Quantization:
    if parameters is None or not parameters.ScaleLength():
        return None
    return {
        "scale": parameters.ScaleAsNumpy().tolist(),
        "zero_point": parameters.ZeroPointAsNumpy().tolist() if parameters.ZeroPointLength() else [],
        "axis": parameters.QuantizedDimension(),
    }
