"""The one table of element types, with their names in TensorFlow, NumPy, DLPack and safetensors."""

from __future__ import annotations

import os
from typing import Any

import numpy as np

from mmrt.errors import InvalidArgumentError, UnimplementedError

Array = np.ndarray[Any, Any]

_LONG_DOUBLE = "_x87" if os.uname().machine in ("x86_64", "amd64") else "_quad"  # one name in NumPy, two formats


class DType:
    """An element type. `code` is what a package's index stores: TensorFlow's DataType number, where it has one."""

    __slots__ = ("_numpy", "alignment", "code", "dlpack", "format", "itemsize", "name", "proto_name", "safetensors")

    def __init__(
        self,
        code: int,
        name: str,
        proto_name: str,
        itemsize: int = 0,
        format: bytes = b"",
        dlpack: int = -1,
        safetensors: str = "",
    ) -> None:
        self.code = code
        self.name = name
        self.proto_name = proto_name
        self.itemsize = itemsize  # 0 where elements are not plain bytes
        self.format = format  # empty where the buffer protocol has no code for it
        self.alignment = min(8, itemsize // 2 if format.startswith(b"Z") else itemsize)
        self.dlpack = dlpack
        self.safetensors = safetensors
        self._numpy: np.dtype[Any] | None = None

    @property
    def quantized(self) -> bool:
        return self.name.startswith("q")

    @property
    def numpy(self) -> np.dtype[Any]:
        """The dtype of arrays of this type. Quantised types are plain integers, and strings are `bytes` objects."""
        if self._numpy is None:
            if not self.itemsize:
                self._numpy = np.dtype(object)
            elif self.name.endswith(("_x87", "_quad")):
                if not self.name.endswith(_LONG_DOUBLE):
                    raise UnimplementedError(f"{self.name} is another CPU's long double, which NumPy cannot hold here")
                self._numpy = np.dtype(self.name.removesuffix(_LONG_DOUBLE))
            elif self.format:
                self._numpy = np.dtype(self.name.removeprefix("q"))
            else:
                self._numpy = _extended(self.name)
        return self._numpy

    dtype = numpy  # through which NumPy takes a DType wherever it takes a dtype

    def __repr__(self) -> str:
        return self.name


def _extended(name: str) -> np.dtype[Any]:
    import ml_dtypes  # slow to import, so only on demand

    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


ALL = (
    DType(1, "float32", "DT_FLOAT", 4, b"f", 2, "F32"),
    DType(2, "float64", "DT_DOUBLE", 8, b"d", 2, "F64"),
    DType(3, "int32", "DT_INT32", 4, b"i", 0, "I32"),
    DType(4, "uint8", "DT_UINT8", 1, b"B", 1, "U8"),
    DType(5, "int16", "DT_INT16", 2, b"h", 0, "I16"),
    DType(6, "int8", "DT_INT8", 1, b"b", 0, "I8"),
    DType(7, "string", "DT_STRING"),
    DType(8, "complex64", "DT_COMPLEX64", 8, b"Zf", 5, "C64"),
    DType(9, "int64", "DT_INT64", 8, b"l", 0, "I64"),
    DType(10, "bool", "DT_BOOL", 1, b"?", 6, "BOOL"),
    DType(11, "qint8", "DT_QINT8", 1, b"b", 0),
    DType(12, "quint8", "DT_QUINT8", 1, b"B", 1),
    DType(13, "qint32", "DT_QINT32", 4, b"i", 0),
    DType(14, "bfloat16", "DT_BFLOAT16", 2, b"", 4, "BF16"),
    DType(15, "qint16", "DT_QINT16", 2, b"h", 0),
    DType(16, "quint16", "DT_QUINT16", 2, b"H", 1),
    DType(17, "uint16", "DT_UINT16", 2, b"H", 1, "U16"),
    DType(18, "complex128", "DT_COMPLEX128", 16, b"Zd", 5),
    DType(19, "float16", "DT_HALF", 2, b"e", 2, "F16"),
    DType(20, "resource", "DT_RESOURCE"),
    DType(21, "variant", "DT_VARIANT"),
    DType(22, "uint32", "DT_UINT32", 4, b"I", 1, "U32"),
    DType(23, "uint64", "DT_UINT64", 8, b"L", 1, "U64"),
    DType(24, "float8_e5m2", "DT_FLOAT8_E5M2", 1, b"", 12, "F8_E5M2"),
    DType(25, "float8_e4m3fn", "DT_FLOAT8_E4M3FN", 1, b"", 10, "F8_E4M3"),
    DType(26, "float8_e4m3fnuz", "DT_FLOAT8_E4M3FNUZ", 1, b"", 11, "F8_E4M3FNUZ"),
    DType(27, "float8_e4m3b11fnuz", "DT_FLOAT8_E4M3B11FNUZ", 1, b"", 9),
    DType(28, "float8_e5m2fnuz", "DT_FLOAT8_E5M2FNUZ", 1, b"", 13, "F8_E5M2FNUZ"),
    DType(1001, "float8_e8m0fnu", "", 1, b"", 14, "F8_E8M0"),
    DType(1002, "float8_e4m3", "", 1, b"", 8),
    DType(1003, "float8_e3m4", "", 1, b"", 7),
    DType(1004, "float128_x87", "", 16),
    DType(1005, "complex256_x87", "", 32),
    DType(1006, "float128_quad", "", 16),
    DType(1007, "complex256_quad", "", 32),
)
# Elements narrower than a byte, which take one each while a graph runs. A package's tensors hold them packed instead,
# so no file's name for a type ever leads to these.
SUB_BYTE = {
    name: DType(code, name, "", 1)
    for code, name in enumerate(
        ("int4", "uint4", "int2", "uint2", "float4_e2m1fn", "float6_e2m3fn", "float6_e3m2fn"), 1101
    )
}
BY_CODE = {dtype.code: dtype for dtype in (*ALL, *SUB_BYTE.values())}
BY_SAFETENSORS = {dtype.safetensors: dtype for dtype in ALL if dtype.safetensors}
BY_NAME = {dtype.name: dtype for dtype in ALL}
FLOAT32, UINT8, STRING = BY_NAME["float32"], BY_NAME["uint8"], BY_NAME["string"]


_BY_NUMPY: dict[np.dtype[Any], DType] = {}  # asking a NumPy dtype for its name takes microseconds


def named(name: str) -> DType | None:
    """Return the type that a graph's tensors have under this name."""
    return BY_NAME.get(name) or SUB_BYTE.get(name)


def lookup(dtype: Any) -> DType:
    """Return the entry for a DType, a name, or anything that NumPy takes as a dtype, whatever its byte order."""
    if isinstance(dtype, np.dtype) and (known := _BY_NUMPY.get(dtype)):
        return known
    if isinstance(dtype, DType):
        return dtype
    if isinstance(dtype, str) and (known := named(dtype)):
        return known
    try:
        given = np.dtype(dtype)
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{dtype!r} is not a dtype") from None
    found = _BY_NUMPY.get(given)
    if found is None:
        found = STRING if given.kind in "OSU" else named(given.name) or BY_NAME.get(given.name + _LONG_DOUBLE)
        if found is None:
            raise InvalidArgumentError(f"mmrt has no dtype for {given}")
        _BY_NUMPY[given] = found
    return found
