"""torch's checkpoints, read by `torch.load(weights_only=True)`. Nested dicts and lists give dotted names."""

from __future__ import annotations

import mmap
import os
import pickle
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple
from zipfile import ZipFile

from mmrt import dtypes
from mmrt._core import Allocation, MMapAllocation
from mmrt.errors import InvalidArgumentError
from mmrt.extras import library
from mmrt.formats.archive import check_crcs, data_offset, open_archive
from mmrt.formats.listed import ListedPackage, checked_shape, copied, from_array, placed, unreadable, unused_name
from mmrt.formats.opened import Opened
from mmrt.limits import MAX_NESTING, check_expansion, check_header, check_items, within
from mmrt.storage.package import Entry, Package

_DESCRIPTIONS = "data.pkl", "byteorder"


class _Size(NamedTuple):
    items: int
    nbytes: int  # of their names and values


def read(opened: Opened) -> Package | None:
    is_zip = bytes(memoryview(opened.file)[:2]) == b"PK"
    archive = open_archive(opened) if is_zip else None
    records = _records(opened, archive) if archive else {}
    if records is None:
        return None
    torch = library("torch", "torch", f"reading {opened.path}")
    try:
        with _as_path(opened.file) as path, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they advise on calling torch.load, which the user did not do
            loaded = torch.load(path, "cpu", weights_only=True, mmap=bool(records))
    except pickle.UnpicklingError as error:
        cause = next((line.strip() for line in str(error).splitlines() if "WeightsUnpickler" in line), "")
        raise InvalidArgumentError(
            f"{opened.path} holds objects that only running its code could load. "
            f"Save a state_dict instead. {cause:.150}"
        ) from None

    size = _measure(torch, opened.path, loaded, 0, {})
    check_items(size.items, opened.path)
    check_expansion(size.nbytes, opened.file.nbytes, opened.path)
    tensors: dict[str, Any] = {}
    metadata: dict[str, str] = {}
    for name, item in _flatten(loaded, ""):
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


@contextmanager
def _as_path(file: Allocation) -> Iterator[str]:
    """Give a path to the same bytes, as torch maps nothing else."""
    if (
        isinstance(file, MMapAllocation)
        and (file.offset, file.nbytes) == (0, (before := os.fstat(file.fileno())).st_size)
        and os.path.exists(path := f"/dev/fd/{file.fileno()}")
    ):
        yield path  # the very file that is mapped, even if its name has moved on
        if not os.path.samestat(before, os.fstat(file.fileno())):  # our mapping was preserved, but not torch's
            raise ValueError("it was overwritten while it was being read")
        return
    with tempfile.NamedTemporaryFile() as spare:
        spare.write(file)
        spare.flush()
        yield spare.name


def _records(opened: Opened, archive: ZipFile) -> dict[int, int] | None:
    """Return the size of the storage at each offset: none if they cannot be mapped, and None for another zip."""
    members = {info.filename.partition("/")[2]: info for info in archive.infolist()}
    if "data.pkl" not in members:
        return None
    check_header(sum(info.file_size for key, info in members.items() if key in _DESCRIPTIONS), opened.path)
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


def _children(item: Any) -> Iterable[tuple[Any, Any]] | None:
    return item.items() if isinstance(item, Mapping) else enumerate(item) if isinstance(item, list | tuple) else None


def _measure(torch: Any, path: str, item: Any, depth: int, known: dict[int, _Size]) -> _Size:
    """Say what `_flatten` would give, in one visit to each object: a pickle can hold one list many times over."""
    if id(item) in known:
        return known[id(item)]
    if (children := _children(item)) is not None:
        within(depth + 1, MAX_NESTING, f"{path} nests lists and dicts")
        items, nbytes = 1, 0
        for key, child in children:
            size = _measure(torch, path, child, depth + 1, known)
            items, nbytes = items + size.items, nbytes + size.nbytes + size.items * (len(str(key)) + 1)
    elif isinstance(item, torch.Tensor):
        items, nbytes = 1, item.numel() * item.element_size() if _is_dense(torch, item) else 0
    else:
        items, nbytes = 1, len(str(item))
    return known.setdefault(id(item), _Size(items, nbytes))


def _flatten(item: Any, name: str) -> Iterator[tuple[str, Any]]:
    if (children := _children(item)) is None:
        yield name, item
    for key, child in children or ():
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
    dtype, shape = dtype_of(torch, tensor), checked_shape(opened, name, () if tensor.is_nested else tensor.shape)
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
