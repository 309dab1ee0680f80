"""Weights that no file holds as a module needs them, such as those in another float type. Workers share one copy."""

from __future__ import annotations

from collections.abc import Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
import xxhash

from mmrt import dtypes
from mmrt._ceiling import trim_heap
from mmrt._core import MemoryAllocation, Tensor, aligned_memory
from mmrt._torch_tensors import Twins, as_tensor, load_tensors, on_twin, stored_dtype
from mmrt.storage.entry import Entry
from mmrt.storage.package import Package
from mmrt.storage.unpacked import unpacked_tensors

# Narrower floats mean nothing without their scales, so they are never converted.
FLOATS = {"float16": torch.float16, "bfloat16": torch.bfloat16, "float32": torch.float32, "float64": torch.float64}


def load_as(package: Package, names: list[str], dtype: Any, device: Any, twins: Twins) -> dict[str, Any]:
    """Like `load_tensors`, but give the floats `dtype`, unless that is None."""
    others = [name for name in names if dtype and FLOATS.get(package.entry(name).dtype.name, dtype) != dtype]
    if not others or device.type != "cpu":
        loaded = load_tensors(package, names, device, twins)
        return loaded | {name: loaded[name].to(dtype) for name in others}
    converted = _converted(package, others, dtypes.BY_NAME[str(dtype).removeprefix("torch.")], twins)
    return load_tensors(package, [name for name in names if name not in converted], device, twins) | converted


def share_computed(package: Package, weights: Mapping[str, Any], twins: Twins) -> None:
    """Move those of `weights` that lie in none of `twins`, having been computed from `package`, to the host's copy."""
    private = {name: weight for name, weight in weights.items() if _is_private(weight, twins)}
    tensors = {name: as_tensor(weight) for name, weight in private.items()}
    digest = xxhash.xxh3_128(repr(tensors).encode())
    for tensor in tensors.values():
        digest.update(tensor.raw())
    entries = {
        name: Entry(tensor.element_type, tensor.shape, partial(tensors.__getitem__, name), copied="it was computed")
        for name, tensor in tensors.items()
    }
    if shared := _hosts_copy(package, entries, digest.hexdigest()):
        for name, tensor in shared.items():
            private[name].data = on_twin(tensor, twins)
        tensors.clear()
        trim_heap()


def _is_private(weight: Any, twins: Twins) -> bool:
    return (
        type(weight) in (torch.Tensor, torch.nn.Parameter)
        and weight.is_cpu
        and isinstance(stored_dtype(weight), dtypes.DType)
        and weight.is_contiguous()
        and weight.numel() > 0
        and not any(0 <= weight.data_ptr() - twin.address < twin.nbytes for twin in twins.values())
    )


def _converted(package: Package, names: list[str], dtype: dtypes.DType, twins: Twins) -> dict[str, Any]:
    package.check_tensors(names)
    firsts: dict[Hashable, str] = {}
    first_of = {name: firsts.setdefault(_place_of(package, name), name) for name in names}  # of those tied to it
    sources = {name: package.entry(name) for name in firsts.values()}
    entries = {
        name: Entry(dtype, source.shape, partial(_convert, source, dtype), copied=f"it is stored as {source.dtype}")
        for name, source in sources.items()
    }
    shared = _hosts_copy(package, entries, xxhash.xxh3_128_hexdigest(repr((dtype.name, sorted(entries))).encode()))
    loaded = {name: on_twin(shared[name] if name in shared else entries[name].read(), twins) for name in entries}
    return {name: loaded[first] for name, first in first_of.items()}


def _place_of(package: Package, name: str) -> Hashable:
    entry = package.entry(name)
    return name if entry.copied else (entry.read().address, entry.shape, entry.dtype)


def _convert(source: Entry, dtype: dtypes.DType) -> Tensor:
    """torch would start OpenMP's threads, after which a forked worker hangs."""
    values = source.read().numpy()
    memory = aligned_memory(values.size * dtype.itemsize)
    with np.errstate(over="ignore", invalid="ignore"):
        np.copyto(memory.view(dtype.numpy).reshape(source.shape), values, "unsafe")
    return Tensor(MemoryAllocation(memory), dtype, source.shape)


def _hosts_copy(package: Package, entries: dict[str, Entry], digest: str) -> dict[str, Tensor]:
    """Return nothing if they are few, or no home has room. `digest` tells them from all else made of this package."""
    copy = unpacked_tensors(package.files, entries, unchecked=False, derived=digest) if entries else None
    if copy is None:
        return {}
    return {name: tensor for name, entry in entries.items() if (tensor := copy.tensor(name, entry)) is not None}
