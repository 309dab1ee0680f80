"""The constants of a TFLite model, found through LiteRT's own schema."""

from __future__ import annotations

import math
from typing import Any

from mmrt import dtypes
from mmrt.extras import library
from mmrt.formats.listed import ListedPackage, Quantization, placed, unreadable, unused_name
from mmrt.formats.opened import Opened
from mmrt.storage.package import Entry, Package


def read(opened: Opened) -> Package:
    schema = library("ai_edge_litert.schema_py_generated", "tflite", f"reading {opened.path}")
    kinds = {number: name for name, number in vars(schema.TensorType).items() if name.isupper()}
    model = schema.Model.GetRootAs(memoryview(opened.file))
    entries: dict[str, Entry] = {}
    for graph in map(model.Subgraphs, range(model.SubgraphsLength())):
        for tensor in map(graph.Tensors, range(graph.TensorsLength())):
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
    return ListedPackage(opened, "TFLite", entries)


def _entry(opened: Opened, name: str, tensor: Any, kind: str, offset: int, size: int) -> Entry:
    shape, dtype = tuple(map(tensor.Shape, range(tensor.ShapeLength()))), dtypes.BY_NAME.get(kind.lower())
    quantization = _quantization(tensor.Quantization())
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
