"""GGUF, read by its own library. A quantised tensor is its rows of blocks, as bytes."""

from __future__ import annotations

import inspect
from functools import cache, partial
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt.extras import library
from mmrt.formats.listed import ListedPackage, as_metadata, checked_shape, placed, unreadable
from mmrt.formats.opened import Opened
from mmrt.limits import check_expansion, check_header, check_items
from mmrt.storage.package import Entry, Package


def read(opened: Opened) -> Package:
    gguf = library("gguf", "gguf", f"reading {opened.path}")
    reader = _reader_type(gguf)(opened)
    entries = {tensor.name: _entry(opened, tensor, reader.byte_order == "S") for tensor in reader.tensors}
    check_expansion(sum(entry.nbytes for entry in entries.values()), opened.file.nbytes, opened.path)
    return ListedPackage(opened, "GGUF", entries, metadata=partial(_metadata, reader))


@cache
def _reader_type(gguf: Any) -> Any:
    array = int(gguf.GGUFValueType.ARRAY)

    class Reader(gguf.GGUFReader):  # type: ignore[misc]
        """The library maps a file for itself, which no guard would cover. So it is given any file, and reads ours.

        It also believes every count, and makes an array for each item, even past the end of the file.
        """

        data = property(lambda self: self.ours, lambda self, its_own: None)

        def __init__(self, opened: Opened) -> None:
            self.ours = np.frombuffer(opened.file, np.uint8)  # type: ignore[call-overload]
            self.path, self.items = opened.path, 0
            super().__init__(inspect.getfile(gguf))

        def _expect(self, offset: int, count: int) -> None:
            if offset + count > len(self.ours):
                raise ValueError(f"the {count} items at offset {offset} pass the end of the file")
            self.items += count
            check_items(self.items, self.path)

        def _get(self, offset: int, dtype: Any, count: int = 1, override_order: str | None = None) -> Any:
            if len(items := super()._get(offset, dtype, count, override_order)) != count:
                raise ValueError(f"the data at offset {offset} passes the end of the file")
            if not hasattr(self, "data_offset"):
                check_header(offset + items.nbytes, self.path)
            return items

        def _get_field_parts(self, offset: int, kind: int) -> Any:
            if kind == array:
                self._expect(offset, int(self._get(offset + 4, np.uint64)[0]))
            return super()._get_field_parts(offset, kind)

        def _build_fields(self, offset: int, count: int) -> Any:
            self._expect(offset, int(count) + self.fields["GGUF.tensor_count"].contents())
            return super()._build_fields(offset, count)

    return Reader


def _metadata(reader: Any) -> dict[str, str]:
    # Fields named GGUF.* are the header's counts.
    return as_metadata({key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")})


def _entry(opened: Opened, tensor: Any, swapped: bool) -> Entry:
    kind, offset = tensor.tensor_type.name, int(tensor.data_offset)
    shape = checked_shape(opened, tensor.name, tensor.shape.tolist()[::-1])
    if kind in dtypes.BY_SAFETENSORS:  # GGUF spells them the same way
        return placed(opened, tensor.name, dtypes.BY_SAFETENSORS[kind], shape, offset, swapped=swapped)
    if swapped:
        return unreadable(opened, tensor.name, shape, f"in big-endian {kind} blocks")
    quantization = {"type": kind, "shape": list(shape)}
    return placed(opened, tensor.name, dtypes.UINT8, tensor.data.shape, offset, quantization=quantization)
