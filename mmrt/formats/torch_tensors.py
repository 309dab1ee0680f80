"""What the calls in a torch checkpoint's pickle would make, for those that make a tensor or a NumPy array."""

from __future__ import annotations

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt._core import MAX_RANK
from mmrt.dtypes import Array
from mmrt.errors import UnimplementedError
from mmrt.formats.pickles import Global, Instance

# The dtype and the bytes of an element, for each class torch.NAMEStorage.
_STORAGES = {
    "Double": ("float64", 8),
    "Float": ("float32", 4),
    "Half": ("float16", 2),
    "BFloat16": ("bfloat16", 2),
    "Long": ("int64", 8),
    "Int": ("int32", 4),
    "Short": ("int16", 2),
    "Char": ("int8", 1),
    "Byte": ("uint8", 1),
    "Untyped": ("uint8", 1),
    "Bool": ("bool", 1),
    "ComplexDouble": ("complex128", 16),
    "ComplexFloat": ("complex64", 8),
    "QInt32": ("qint32", 4),
    "QInt8": ("qint8", 1),
    "QUInt8": ("quint8", 1),
    "QUInt4x2": ("quint4x2", 1),
    "QUInt2x4": ("quint2x4", 1),
}
_REBUILD = "torch._utils._rebuild_"
_WRAPPERS = {  # whose first argument is the tensor
    f"{_REBUILD}parameter",
    f"{_REBUILD}parameter_v2",
    f"{_REBUILD}parameter_with_state",
    f"{_REBUILD}device_tensor_from_cpu_tensor",
    f"{_REBUILD}device_tensor_from_numpy",
    f"{_REBUILD}xla_tensor",
    "torch.nn.parameter.Parameter",
}
_OLD_TENSOR = re.compile(r"torch\.(cuda\.)?[A-Z][a-z]+Tensor")  # before torch 0.3, made empty and then given a state


@dataclass(frozen=True, slots=True)
class Storage:
    """The `nbytes` bytes from `start` on of the record `key`, which lies outside the pickle."""

    key: str
    dtype: str
    itemsize: int
    start: int
    nbytes: int


@dataclass(frozen=True, slots=True)
class View:
    """A dense tensor. `offset` and `strides` count elements of `dtype`, which is torch's name for it."""

    storage: Storage
    dtype: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    conjugated: bool = False
    negated: bool = False


@dataclass(frozen=True, slots=True)
class Unsupported:
    kind: str  # completes "it is ..."
    shape: tuple[int, ...] = ()


Found = View | Unsupported | Array


def storage_of(identifier: tuple[Any, ...], path: str, folder: str = "") -> Storage:
    """Decode a persistent id. In old files it may end with the name, offset and size of a part of the record."""
    _, kind, key, _device, count, *more = identifier
    name = kind.name.rpartition(".")[2].removesuffix("Storage")
    if name not in _STORAGES:
        raise UnimplementedError(f"{path} keeps tensors in a {kind.name}, which mmrt does not know. Upgrade mmrt.")
    if not isinstance(key, str | int):
        raise ValueError("a storage has no name")
    start, count = _sizes(more[0][1:] if more and more[0] else (0, count))
    dtype, itemsize = _STORAGES[name]
    return Storage(f"{folder}{key!s:.200}", dtype, itemsize, start * itemsize, count * itemsize)


def tensor_in(item: Any) -> Found | None:
    """Return the tensor that a pickled value is, or None if it is something else."""
    if isinstance(item, Storage):
        return View(item, item.dtype, 0, (item.nbytes // item.itemsize,), (1,))
    if not isinstance(item, Instance):
        return None
    kind, args = item.kind, item.args
    if kind in (f"{_REBUILD}tensor", f"{_REBUILD}tensor_v2"):
        return _view(args[:4], args[0].dtype, args[6:])
    if kind == f"{_REBUILD}tensor_v3":
        return _view(args[:4], args[6].name.removeprefix("torch."), args[7:])
    if kind in _WRAPPERS and args:
        return tensor_in(args[0])
    if kind == "torch._tensor._rebuild_from_type_v2" or kind.endswith("tensor._rebuild_from_type"):  # a subclass
        return tensor_in(Instance(args[0], args[2])) or Unsupported("a tensor of a class of its own")
    if kind == f"{_REBUILD}qtensor":
        return Unsupported(f"a quantised tensor of {args[0].dtype}", _sizes(args[2]))
    if kind == f"{_REBUILD}meta_tensor_no_storage":
        return Unsupported("a tensor on the meta device, with no data", _sizes(args[1]))
    if kind.startswith(_REBUILD):
        return Unsupported(f"a {kind.removeprefix(_REBUILD).replace('_', ' ')}")
    if _OLD_TENSOR.fullmatch(kind) and isinstance(item.state, tuple):
        return _view(item.state, item.state[0].dtype, ())
    return _array(item) if kind.startswith("numpy.") else None


def nbytes_of(found: Found) -> int:
    if isinstance(found, View):
        dtype = dtypes.BY_NAME.get(found.dtype)
        return math.prod(found.shape) * (dtype.itemsize if dtype else 1)
    return 0 if isinstance(found, Unsupported) else found.nbytes


def number_in(item: Instance) -> Any:
    """Return the Python number that a NumPy scalar holds, or None for anything else."""
    if re.fullmatch(r"numpy\._?core\.multiarray\.scalar", item.kind) and (dtype := _numeric(item.args[0])) is not None:
        return np.frombuffer(bytes_in(item.args[1]), dtype).item()
    return None


def bytes_in(item: Any) -> bytes:
    """Protocol 2, which is torch's, has no opcode for bytes, so they are a call that encodes text."""
    if isinstance(item, Instance) and item.kind == "_codecs.encode":
        if item.state is None:  # kept, as a pickle may use them many times
            item.state = item.args[0].encode("latin-1")
        item = item.state
    elif isinstance(item, Instance) and item.kind == "builtins.bytes":
        return b""
    if not isinstance(item, str | bytes | bytearray):
        raise ValueError("a NumPy array has no bytes")
    return item.encode() if isinstance(item, str) else item  # type: ignore[return-value]


def _sizes(sizes: Any) -> tuple[int, ...]:
    """Return a shape or strides, or enough of them to show that their rank is too high."""
    sizes = (sizes.args[0] if isinstance(sizes, Instance) else sizes)[: MAX_RANK + 1]  # a torch.Size is a call
    if not all(type(size) is int and 0 <= size < 2**63 for size in sizes):
        raise ValueError("a tensor has a size that is not a whole number")
    return tuple(sizes)


def _view(layout: tuple[Any, ...], dtype: str, metadata: tuple[Any, ...]) -> View:
    storage, offset, shape, strides = layout
    if not isinstance(storage, Storage):
        raise ValueError("a tensor has no storage")
    flags = [key for key, value in metadata[0].pairs[:2] if value is True] if metadata and metadata[0] else []
    return View(storage, dtype, _sizes((offset,))[0], _sizes(shape), _sizes(strides), "conj" in flags, "neg" in flags)


def _numeric(dtype: Any) -> np.dtype[Any] | None:
    """Return the dtype that a pickled `numpy.dtype` stands for, if it is one of numbers."""
    match dtype:
        case Instance(Global("numpy.dtype"), (str(code), *_), (_, "<" | ">" | "|" | "=" as order, *_)):
            return np.dtype(order + code) if re.fullmatch(r"[biufc]\d\d?", code) else None
    return None


def _array(item: Instance) -> Array | None:
    match item.kind.rpartition(".")[2], item.args, item.state:
        case "_reconstruct", _, (_, shape, stored, column_major, data):
            pass
        case "_frombuffer", (data, stored, shape, "C" | "F" as order, *_), _:  # from protocol 5 on
            column_major = order == "F"
        case _:
            return None
    if (dtype := _numeric(stored)) is None:
        return None
    return np.frombuffer(bytes_in(data), dtype).reshape(_sizes(shape), order="F" if column_major else "C")
