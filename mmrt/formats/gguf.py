"""GGUF, read by its own library. A quantised tensor is its rows of blocks, as bytes."""

from __future__ import annotations

import inspect
import json
from functools import cache, partial
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt._core import Allocation
from mmrt.extras import library
from mmrt.formats.listed import ListedPackage, placed, unreadable
from mmrt.formats.opened import Opened
from mmrt.storage.package import Entry, Package


def read(opened: Opened) -> Package:
    gguf = library("gguf", "gguf", f"reading {opened.path}")
    reader = _reader_type(gguf.GGUFReader)(opened.file)
    entries = {tensor.name: _entry(opened, tensor, reader.byte_order == "S") for tensor in reader.tensors}
    return ListedPackage(opened, "GGUF", entries, metadata=partial(_metadata, reader))


@cache
def _reader_type(base: Any) -> Any:
    class Reader(base):  # type: ignore[misc]
        """The library maps a file for itself, which no guard would cover. So it is given any file, and reads ours."""

        data = property(lambda self: self.ours, lambda self, its_own: None)

        def __init__(self, file: Allocation) -> None:
            self.ours = np.frombuffer(file, np.uint8)  # type: ignore[call-overload]
            super().__init__(inspect.getfile(base))

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: str | None = None) -> Any:
            # Past the end the library reads nothing, for as many items as a damaged count asks for.
            if len(items := super()._get(offset, dtype, count, override_order)) != count:
                raise ValueError(f"the data at offset {offset} passes the end of the file")
            return items

    return Reader


def _metadata(reader: Any) -> dict[str, str]:
    # Fields named GGUF.* are the header's counts.
    values = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}


def _entry(opened: Opened, tensor: Any, swapped: bool) -> Entry:
    kind, shape, offset = tensor.tensor_type.name, tuple(tensor.shape.tolist()[::-1]), int(tensor.data_offset)
    if kind in dtypes.BY_SAFETENSORS:  # GGUF spells them the same way
        return placed(opened, tensor.name, dtypes.BY_SAFETENSORS[kind], shape, offset, swapped=swapped)
    if swapped:
        return unreadable(opened, tensor.name, shape, f"in big-endian {kind} blocks")
    quantization = {"type": kind, "shape": list(shape)}
    return placed(opened, tensor.name, dtypes.UINT8, tensor.data.shape, offset, quantization=quantization)
