"""Model: an ONNX model's message, and the weights that a package holds for it."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt._proto import Message
from mmrt.dtypes import Array, DType
from mmrt.errors import DataLossError, UnimplementedError
from mmrt.extras import library
from mmrt.formats.bundle import array_of
from mmrt.formats.listed import ListedPackage, reading
from mmrt.formats.onnx import text
from mmrt.passes.folding import SMALL_CONSTANT, Keep
from mmrt.storage.package import ONNX_GRAPH, IndexedPackage, Package

onnx = library("onnx", "onnx", "translating an ONNX graph")


def dtype_of(element_type: int) -> DType:
    """Return the dtype for one of the numbers of `TensorProto.DataType`."""
    if element_type not in onnx.helper.get_all_tensor_dtypes():
        raise UnimplementedError(f"ONNX's element type {element_type} is unknown to the installed onnx library")
    numpy = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type))
    if not numpy.hasobject and not dtypes.named(numpy.name):
        raise UnimplementedError(f"the element type {numpy.name} is not handled")
    return dtypes.lookup(numpy)


def element_type_of(dtype: DType) -> int:
    return int(onnx.helper.np_dtype_to_tensor_dtype(dtype.numpy))


class Model:
    """In `message`, each weight is external data whose location is its name in the package.

    A conversion gives `keep`, which is handed the weights that must be copied. As it runs no step, it reads large
    misaligned ones where they lie. `arrays` has the weights that have been read so far.
    """

    def __init__(self, package: Package, keep: Keep | None) -> None:
        self._package, self._keep = package, keep
        self.arrays: dict[str, Array] = {}
        with package.guard, reading(package.path, "ONNX"):
            self.message: Message = onnx.ModelProto.FromString(_graph_bytes(package))
            _escape_names(self.message)

    def array(self, tensor: Message) -> Array:
        """Return a TensorProto's elements. Those narrower than a byte come packed, if the package holds them."""
        if (name := weight_name(tensor)) is None:
            with reading(self._package.path, "ONNX"):
                array: Array = onnx.numpy_helper.to_array(tensor)
            array.flags.writeable = False
            return array
        if name not in self.arrays:
            self.arrays[name] = self._read(name)
        return self.arrays[name]

    def _read(self, name: str) -> Array:
        if name not in self._package:
            raise DataLossError(f"its graph reads the weight {name!r}, which it does not hold")
        if self._keep is None:
            return array_of(self._package[name])
        entry = self._package.entry(name)
        if entry.unaligned and entry.nbytes > SMALL_CONSTANT:
            return entry.unaligned()
        return self._keep(array_of(entry.read()))


def _graph_bytes(package: Package) -> Any:
    if isinstance(package, ListedPackage):
        return package.graph()
    section = package.section(ONNX_GRAPH) if isinstance(package, IndexedPackage) else None
    assert section is not None
    return bytes(section.raw())


def fields_in(outermost: Message) -> Iterator[tuple[Message, Any, Any]]:
    """Yield each field that is set in a message or in any that it holds, as its owner, descriptor and value."""
    pending = [outermost]
    while pending:
        message = pending.pop()
        for field, value in message.ListFields():
            yield message, field, value
            if field.message_type:
                pending.extend([value] if hasattr(value, "ListFields") else value)


def _escape_names(model: Message) -> None:
    """Make text of each string that is not UTF-8, as the names of the package's weights are."""
    for message, field, value in fields_in(model):
        if field.type != field.TYPE_STRING or isinstance(value, str):
            continue
        if isinstance(value, bytes):
            setattr(message, field.name, text(value))
        elif bytes in map(type, value):
            value[:] = [*map(text, value)]


def weight_name(tensor: Message) -> str | None:
    """Return the name under which the package holds a TensorProto's elements, or None if the message does."""
    if tensor.data_location != onnx.TensorProto.EXTERNAL:
        return None
    return next((str(pair.value) for pair in tensor.external_data if pair.key == "location"), "")


def initialisers(graph: Message) -> list[tuple[str, Message]]:
    """Return each with its name. The package holds a sparse one as the dense tensor that it stands for."""
    tensors = [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]
    return [(tensor.name, tensor) for tensor in tensors]
