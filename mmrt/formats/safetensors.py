"""safetensors: the size of a JSON header, that header, and then the data. Its library does not tell where bytes lie."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

from mmrt import dtypes
from mmrt._core import protect_views
from mmrt.dtypes import BY_SAFETENSORS, Array
from mmrt.errors import InvalidArgumentError
from mmrt.formats import narrow
from mmrt.formats._safetensors import Header
from mmrt.formats.listed import ListedPackage, Quantization, placed, require_readable, unreadable
from mmrt.formats.opened import Opened
from mmrt.limits import check_header, check_nesting
from mmrt.storage.entry import Entry
from mmrt.storage.package import ALIGNMENT, Package

if TYPE_CHECKING:
    from mmrt.storage.atomic import AtomicFile

_BITS = {name: 8 * dtype.itemsize for name, dtype in BY_SAFETENSORS.items()}
_BITS |= {each.safetensors: each.bits for each in narrow.PACKED.values() if each.safetensors}
_METADATA = "__metadata__"
_QUANTIZATION = "mmrt.quantization/"  # with a tensor's name, a key of the metadata


class _Entries(Mapping[str, Entry]):
    """Made as they are asked for, since most loads need only the views."""

    def __init__(self, opened: Opened, header: Header, start: int) -> None:
        self.opened, self.header, self.start = opened, header, start

    def __getitem__(self, name: str) -> Entry:
        kind, shape, begin, end = self.header.describe(name)
        if kind not in _BITS:
            return unreadable(self.opened, name, shape, f"of the unknown dtype {kind!r:.40}")
        dtype, described = BY_SAFETENSORS.get(kind), self.header.metadata.get(_QUANTIZATION + name)
        quantization = None if described is None else dict(json.loads(described).items())
        if quantization:
            check_nesting(quantization, f"{self.opened.path}: the quantization of {name!r}")
        if dtype is None:  # elements narrower than a byte stay packed
            quantization = {"type": kind, "shape": list(shape)} | (quantization or {})
            dtype, shape = dtypes.UINT8, (end - begin,)
        return placed(self.opened, name, dtype, shape, self.start + begin, quantization=quantization)

    def __contains__(self, name: object) -> bool:
        return name in self.header.positions

    def __iter__(self) -> Iterator[str]:
        return iter(self.header.positions)

    def __len__(self) -> int:
        return len(self.header.positions)


class _SafetensorsPackage(ListedPackage):
    def arrays(self) -> dict[str, Array]:
        entries = self._listing()
        assert isinstance(entries, _Entries)
        with self._guard:
            views = entries.header.views(BY_SAFETENSORS, self.file.slice(entries.start))
        protect_views(islice((view for view in views.values() if view is not None and view.size), 1))
        for name, view in views.items():
            if view is None:
                views[name] = self._array(name)
        return views  # type: ignore[return-value]


def read(opened: Opened) -> Package:
    view = memoryview(opened.file)
    start = 8 + int.from_bytes(view[:8], "little")
    if start > len(view):
        raise ValueError(f"its header needs {start} bytes, but the file has {len(view)}")
    check_header(start, opened.path)
    header = Header(str(view[8:start], "utf-8"), _BITS, len(view) - start)
    if not all(isinstance(value, str) for value in header.metadata.values()):
        raise ValueError("its metadata holds something other than strings")
    own = {key: value for key, value in header.metadata.items() if not key.startswith(_QUANTIZATION)}
    return _SafetensorsPackage(opened, "safetensors", _Entries(opened, header, start), metadata=own.copy)


def _as_stored(entry: Entry) -> tuple[str, tuple[int, ...], Quantization]:
    """Return a tensor's dtype and shape for the header, and its quantization if those do not say all of it."""
    packed, shape = narrow.packed_as(entry.quantization, entry.nbytes) or (None, ())
    if packed is None or not packed.safetensors:
        return entry.dtype.safetensors, entry.shape, entry.quantization
    says_all = entry.quantization == {"type": packed.safetensors, "shape": list(shape)}
    return packed.safetensors, shape, None if says_all else entry.quantization


def write(file: AtomicFile, entries: Mapping[str, Entry], metadata: dict[str, str]) -> None:
    require_readable(entries)
    ordered = sorted(entries.items(), key=lambda item: -item[1].dtype.itemsize)  # which keeps each one aligned
    header: dict[str, Any] = {}
    metadata, end = dict(metadata), 0
    for name, entry in ordered:
        if name == _METADATA or not entry.dtype.safetensors:
            raise InvalidArgumentError(f"safetensors cannot hold {name!r}, of dtype {entry.dtype}")
        begin, end = end, end + entry.nbytes
        kind, shape, quantization = _as_stored(entry)
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [begin, end]}
        if quantization is not None:
            metadata[_QUANTIZATION + name] = json.dumps(quantization)
    text = json.dumps({_METADATA: metadata} | header if metadata else header, separators=(",", ":")).encode()
    text += b" " * (-(len(text) + 8) % ALIGNMENT)
    file.write(len(text).to_bytes(8, "little") + text)
    for _, entry in ordered:
        file.write(entry.read().raw())
