"""torch's checkpoints, read by `torch.load(weights_only=True)`. Nested dicts and lists give dotted names."""

from __future__ import annotations

import mmap
import pickle
import warnings
from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any
from zipfile import ZipFile

from mmrt import dtypes
from mmrt.errors import InvalidArgumentError, ResourceExhaustedError
from mmrt.extras import library
from mmrt.formats.archive import check_crcs, data_offset, open_archive
from mmrt.formats.listed import ListedPackage, as_path, copied, from_array, placed, unreadable, unused_name
from mmrt.formats.opened import Opened
from mmrt.storage.package import Entry, Package

_MOST_ITEMS = 10_000_000  # a pickle can nest one list in another many times over


def read(opened: Opened) -> Package | None:
    is_zip = bytes(memoryview(opened.file)[:2]) == b"PK"
    archive = open_archive(opened.file) if is_zip else None
    records = _records(opened, archive) if archive else {}
    if records is None:
        return None
    torch = library("torch", "torch", f"reading {opened.path}")
    try:
        with as_path(opened.file) as path, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they advise on calling torch.load, which the user did not do
            loaded = torch.load(path, "cpu", weights_only=True, mmap=bool(records))
    except pickle.UnpicklingError as error:
        cause = next((line.strip() for line in str(error).splitlines() if "WeightsUnpickler" in line), "")
        raise InvalidArgumentError(
            f"{opened.path} holds objects that only running its code could load. "
            f"Save a state_dict instead. {cause:.150}"
        ) from None

    tensors: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for count, (name, item) in enumerate(_flatten(loaded, "")):
        if count > _MOST_ITEMS:
            raise ResourceExhaustedError(f"{opened.path} holds more than {_MOST_ITEMS} items")
        if isinstance(item, torch.Tensor):
            tensors[unused_name(name or "tensor", tensors)] = item.detach()
        else:
            metadata[name] = str(item)
    dense = [t for t in tensors.values() if _is_dense(torch, t)]
    base = _mapping_base({(t.untyped_storage().data_ptr(), t.untyped_storage().nbytes()) for t in dense}, records)
    reason = "the checkpoint is compressed or big-endian" if is_zip else "the checkpoint is in torch's legacy format"
    entries = {
        name: _entry(torch, opened, name, tensor, base, bool(records), reason) for name, tensor in tensors.items()
    }
    check = partial(check_crcs, opened.file, archive) if archive else None
    unchecked = [opened.file] if archive and any(m.file_size and not m.CRC for m in archive.infolist()) else []
    return ListedPackage(opened, "torch", entries, metadata=metadata.copy, check=check, unchecked=unchecked)


def _records(opened: Opened, archive: ZipFile) -> dict[int, int] | None:
    """Return the size of the storage at each offset: none if they cannot be mapped, and None for another zip."""
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in members:
        return None
    if "byteorder" in members and archive.read(members["byteorder"]) != b"little":
        return {}
    stored = [
        (data_offset(opened.file, info), info.file_size) for key, info in members.items() if key.startswith("data/")
    ]
    return {} if any(at is None for at, _ in stored) else {at: size for at, size in stored if at and size}


def _mapping_base(storages: set[tuple[int, int]], records: dict[int, int]) -> int | None:
    """Return the address at which torch mapped the file, if every storage then lies on a record of its size."""
    storages = {(address, size) for address, size in storages if size}
    for offset in sorted(records) if storages else ():  # the first, unless something that is not dense lies before it
        base = min(storages)[0] - offset
        if base % mmap.PAGESIZE == 0 and all(records.get(address - base) == size for address, size in storages):
            return base
    return None


def _flatten(item: Any, name: str) -> Iterator[tuple[str, Any]]:
    if not isinstance(item, Mapping | list | tuple):
        yield name, item
        return
    for key, child in item.items() if isinstance(item, Mapping) else enumerate(item):
        yield from _flatten(child, f"{name}.{key}" if name else str(key))


def _is_dense(torch: Any, tensor: Any) -> bool:
    return tensor.layout == torch.strided and not (tensor.is_quantized or tensor.is_meta or tensor.is_nested)


def raw_bytes(torch: Any, tensor: Any) -> Any:
    """Return a dense tensor's elements as a NumPy array of bytes, copying only what must be."""
    plain = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy()


def dtype_of(torch: Any, tensor: Any) -> dtypes.DType | None:
    return dtypes.BY_NAME.get(str(tensor.dtype).removeprefix("torch.")) if _is_dense(torch, tensor) else None


def _entry(torch: Any, opened: Opened, name: str, tensor: Any, base: int | None, is_mapped: bool, reason: str) -> Entry:
    dtype, shape = dtype_of(torch, tensor), () if tensor.is_nested else tuple(tensor.shape)
    if dtype is None:
        return unreadable(opened, name, shape, f"a {tensor.layout} tensor of {tensor.dtype} on {tensor.device}")
    if not tensor.numel():
        return placed(opened, name, dtype, shape, 0)
    if base is None or tensor.is_conj() or tensor.is_neg():
        reason = reason if base is None else "it is a conjugated or negated view"
        tensor = tensor.clone() if is_mapped else tensor  # no guard covers torch's own mapping
        return copied(opened, name, dtype, shape, reason, from_array(partial(raw_bytes, torch, tensor)))
    strides = None if tensor.is_contiguous() else tuple(stride * dtype.itemsize for stride in tensor.stride())
    return placed(opened, name, dtype, shape, tensor.data_ptr() - base, strides=strides)
