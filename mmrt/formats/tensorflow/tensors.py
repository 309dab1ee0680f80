"""From a GraphDef's attributes and tensors to plain values and arrays."""

from __future__ import annotations

import math
from itertools import chain
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt._core import MAX_RANK
from mmrt._proto import Message
from mmrt.dtypes import Array, DType
from mmrt.errors import InvalidArgumentError
from mmrt.formats import bundle, narrow
from mmrt.formats.tensorflow.schema import NARROW, REFERENCE
from mmrt.graph.node import FunctionName, Opaque, Shape
from mmrt.limits import MAX_CONSTANT_BYTES, MAX_CONSTANTS_BYTES, MAX_NODES, within

# Where each dtype keeps its elements when `tensor_content` is empty, and as what. The rest use `int_val`.
_VALUE_FIELDS = {
    "float32": ("float_val", "f4"),
    "float64": ("double_val", "f8"),
    "complex64": ("scomplex_val", "f4"),
    "complex128": ("dcomplex_val", "f8"),
    "float16": ("half_val", "u2"),
    "bfloat16": ("half_val", "u2"),
    "int64": ("int64_val", "i8"),
    "uint32": ("uint32_val", "u4"),
    "uint64": ("uint64_val", "u8"),
    "bool": ("bool_val", "?"),
}


def check_size(graph: Message, path: str) -> None:
    """A tensor may be given as a few values, the last of which repeats. All are added up before any is expanded."""
    lists = [graph.node, *(function.node_def for function in graph.library.function)]
    within(sum(map(len, lists)), MAX_NODES, f"{path} has a graph", "nodes")
    total = 0
    for node in chain.from_iterable(lists):
        for attr in node.attr.values():
            kind = attr.WhichOneof("value")
            for tensor in (attr.tensor,) if kind == "tensor" else attr.list.tensor if kind == "list" else ():
                dtype = dtypes.UINT8 if tensor.dtype % REFERENCE in NARROW else decode_dtype(tensor.dtype)
                if isinstance(dtype, DType):
                    total += max(math.prod(_sizes(tensor)) * dtype.numpy.itemsize, 0)
                    within(total, MAX_CONSTANTS_BYTES, f"{path}: with node {node.name!r}, its constants expand")


def _sizes(tensor: Message) -> list[int]:
    """Return a tensor's shape, or enough of it to show that its rank is too high."""
    return [dim.size for dim in tensor.tensor_shape.dim[: MAX_RANK + 1]]


def decode_attr(attr: Message) -> Any:
    kind = attr.WhichOneof("value")
    if kind == "list":
        return tuple(_decode_item(field.name, item) for field, items in attr.list.ListFields() for item in items)
    return Opaque("an attribute with no value") if kind is None else _decode_item(kind, getattr(attr, kind))


def _decode_item(kind: str, value: Any) -> Any:
    match kind:
        case "s":
            return value.decode("utf-8", "surrogateescape")
        case "type":
            return decode_dtype(value)
        case "shape":
            return None if value.unknown_rank else Shape(dim.size for dim in value.dim)
        case "tensor":
            return decode_tensor(value)
        case "func":
            return FunctionName(value.name)
        case "placeholder":
            return Opaque(f"the unbound attribute {value!r}")
    return value


def decode_dtype(code: int) -> DType | Opaque:
    return dtypes.BY_CODE.get(code % REFERENCE) or Opaque(f"dtype number {code}")


def decode_tensor(tensor: Message) -> Array | Opaque:
    """Return a read-only array. Where the values run out, the last one repeats."""
    dtype = decode_dtype(tensor.dtype)
    if isinstance(dtype, Opaque) or not (dtype.itemsize or dtype is dtypes.STRING):
        return Opaque(f"a constant of {dtype}")
    return _decode_as(tensor, dtype)


def decode_narrow(tensor: Message) -> Array:
    """Return the packed bytes of a tensor whose dtype is among NARROW. TensorFlow gives each element a byte."""
    bits = narrow.PACKED[NARROW[tensor.dtype % REFERENCE]].bits
    elements = _decode_as(tensor, dtypes.UINT8).reshape(-1, 1)
    return np.packbits(np.unpackbits(elements, axis=1, count=bits, bitorder="little"), bitorder="little")


def _decode_as(tensor: Message, dtype: DType) -> Array:
    shape = _sizes(tensor)
    if tensor.tensor_shape.unknown_rank or len(shape) > MAX_RANK or min(shape, default=0) < 0:
        raise InvalidArgumentError(f"a constant needs a known shape of rank {MAX_RANK} or less, not {shape}")
    within(math.prod(filter(None, shape)) * dtype.numpy.itemsize, MAX_CONSTANT_BYTES, "its constant expands")
    size, content = math.prod(shape), tensor.tensor_content
    if content and dtype is dtypes.STRING:
        try:
            values = bundle.split(content, size, gap=0)
        except ValueError:
            raise InvalidArgumentError(f"a string constant does not hold the {size} strings of its shape") from None
    elif content:
        if len(content) != size * dtype.itemsize:
            raise InvalidArgumentError(f"{dtype}{shape} needs {size * dtype.itemsize} bytes, but has {len(content)}")
        values = np.frombuffer(content, dtype.numpy)
    else:
        values = _listed_values(tensor, dtype)
        if len(values) > size > 0:
            raise InvalidArgumentError(f"{dtype}{shape} has {len(values)} values, which is too many")
        if len(values) != size:
            values = _repeat_last(values[:size], size)
    values.flags.writeable = False
    return values.reshape(shape)


def _repeat_last(values: Array, size: int) -> Array:
    whole = np.zeros(size, values.dtype)  # pages of zeros, as a training graph has many, take no memory
    whole[: len(values)] = values
    if values.dtype.hasobject or any(values[-1:].tobytes()):
        whole[len(values) :] = values[-1:] if len(values) else b""
    return whole


def _listed_values(tensor: Message, dtype: DType) -> Array:
    if dtype is dtypes.STRING:
        return np.array(list(tensor.string_val), object)
    if tensor.float8_val and dtype.itemsize == 1:
        return np.frombuffer(tensor.float8_val, dtype.numpy)
    field, stored = _VALUE_FIELDS.get(dtype.name, ("int_val", dtype.numpy))
    given_as = np.int64 if field in ("int_val", "half_val") else stored
    values = np.array(getattr(tensor, field)[:], given_as).astype(stored)
    if values.nbytes % dtype.itemsize:
        raise InvalidArgumentError(f"a {dtype} constant has half a value")
    return values.view(dtype.numpy)
