"""The host's copy of the tensors that cannot be mapped where they lie. It is a package of their bytes, by name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial

import xxhash

import mmrt
from mmrt import dtypes
from mmrt._core import Allocation, Guard, Index, MMapAllocation, Tensor, discard_copy, find_index
from mmrt.errors import DataLossError, Error, UnimplementedError
from mmrt.storage.copies import find_file, shared_file
from mmrt.storage.entry import Entry
from mmrt.storage.index_checks import IndexChecks
from mmrt.storage.package import WORTH_SHARING


class UnpackedTensors:
    def __init__(self, file: MMapAllocation, index: Index) -> None:
        self.file, self._index = file, index

    def tensor(self, name: str, entry: Entry) -> Tensor | None:
        """Return None for one that could not be read when the copy was made."""
        if (position := self._index.find(name)) < 0:
            return None
        region = self._index.tensor(position).raw()
        region.copied = entry.copied
        return Tensor(region, entry.dtype, entry.shape, 0, entry.quantization)


def unpacked_tensors(
    files: Sequence[Allocation], entries: Mapping[str, Entry], *, unchecked: bool, derived: str = ""
) -> UnpackedTensors | None:
    """Map the host's copy of a model's tensors, made by the first worker that finds it absent or damaged.

    `files` begins with the main file. Return None if they are too few to be worth it, if the model is not in files, or
    if no home has room. Those that are read `unchecked`, though their format has checksums, are a copy of their own,
    which no other reader gets. So are entries that were computed from the files, where `derived` tells them from any
    others that could be.
    """
    mappings = [file.root for file in files if file.nbytes]
    if not all(isinstance(mapping, MMapAllocation) and mapping.version for mapping in mappings):
        return None
    purpose = "derived" if derived else "unchecked" if unchecked else "tensors"
    with Guard(files):
        source, version, part = _identity(files, derived)
        if found := _if_intact(find_file(purpose, source, version, part=part)):
            return found
        wanted = _unmappable(entries)
        if (nbytes := sum(entry.nbytes for entry in wanted.values())) < WORTH_SHARING:
            return None
        return _if_intact(shared_file(purpose, source, version, nbytes, partial(_write, files, wanted), part=part))


def _if_intact(copy: MMapAllocation | None) -> UnpackedTensors | None:
    """Check a copy unless it has passed on this host, and remove it if it fails."""
    if copy is None:
        return None
    try:
        watched = MMapAllocation(copy.fileno())  # as only a watched file has passes, and survives a truncation
        with Guard((watched,)):
            if (index := find_index(watched, copy.name)) is not None:
                IndexChecks(watched, copy.name, index, False).require_all(unmap=True)
                index = find_index(copy, copy.name)
        if index is not None:
            return UnpackedTensors(copy, index)
    except (DataLossError, UnimplementedError):  # the second is for damage to its format's version
        pass
    except Error:  # such as a lack of descriptors, which says nothing of the copy
        return None
    discard_copy(copy.name, copy.fileno())
    return None


def _identity(files: Sequence[Allocation], derived: str) -> tuple[str, str, int]:
    """Return the source, the version and the part. A later mmrt may read the same files better."""
    facts = [mmrt.__version__ + derived]
    for file in files:
        if isinstance(mapping := file.root, MMapAllocation):
            facts.append(f"{mapping.version} {mapping.offset + file.address - mapping.address} {file.nbytes}")
    main = files[0].root
    assert isinstance(main, MMapAllocation)
    part = xxhash.xxh32_intdigest(derived.encode()) if derived else 0
    return main.path, f"{main.version}-{xxhash.xxh3_64_hexdigest(' '.join(facts).encode())}", main.offset + part


def _unmappable(entries: Mapping[str, Entry]) -> dict[str, Entry]:
    found = {}
    for name in entries:
        with suppress(Exception):  # which is raised to whoever asks for that tensor
            if (entry := entries[name]).copied:
                found[name] = entry
    return found


def _write(files: Sequence[Allocation], entries: Mapping[str, Entry], path: str) -> None:
    from mmrt.storage.writer import Writer

    with Writer(path, fsync=False) as writer, Guard(files):
        for name, entry in entries.items():
            try:
                data = entry.read().raw()
            except Error:  # as above
                continue
            writer.add(name, Tensor(data, dtypes.UINT8, (data.nbytes,)))
            del data  # before the next is read
    for file in files:
        file.evict(from_cache=False)
