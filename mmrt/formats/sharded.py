"""Hugging Face's layout: a folder, and in it one file of weights, or an index of shards."""

from __future__ import annotations

import fnmatch
import json
import os

from mmrt import formats
from mmrt.errors import DataLossError, InvalidArgumentError, NotFoundError, ResourceExhaustedError
from mmrt.formats.listed import ListedPackage
from mmrt.formats.opened import Opened
from mmrt.formats.safetensors import MAX_HEADER
from mmrt.storage.filesystem import os_errors
from mmrt.storage.package import Package

_CANDIDATES = (  # the first that matches anything must match one file
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def model_in(folder: str) -> str:
    """Return the path of the weights in `folder`."""
    with os_errors(f"list {folder}"):
        names = sorted(os.listdir(folder))
    for pattern in _CANDIDATES:
        found = fnmatch.filter(names, pattern)
        if any(fnmatch.fnmatch(name, "*-[0-9]*-of-[0-9]*.safetensors") for name in found):
            raise NotFoundError(
                f"{folder} has shards, such as {found[0]}, but not their index. Is its download complete?"
            )
        if len(found) > 1:
            raise InvalidArgumentError(f"{folder} has more than one model, so name one of {found}")
        if found:
            return os.path.join(folder, found[0])
    raise NotFoundError(f"{folder} is a directory with no safetensors file, pytorch_model.bin or index of shards in it")


def _is_index(opened: Opened) -> bool:
    head = bytes(memoryview(opened.file)[: 1 << 20])
    return b'"weight_map"' in head and b"\0" not in head


def read(opened: Opened) -> Package | None:
    if not _is_index(opened):
        return None
    if opened.file.nbytes > MAX_HEADER:
        raise ResourceExhaustedError(f"{opened.path} is past the limit of {MAX_HEADER} bytes for an index")
    homes: dict[str, str] = json.loads(str(memoryview(opened.file), "utf-8-sig"))["weight_map"]
    siblings = {name: opened.sibling(name) for name in dict.fromkeys(homes.values())}
    if nested := [name for name, sibling in siblings.items() if _is_index(sibling)]:
        raise DataLossError(f"{opened.path} names {nested[0]} as a shard, but that is an index itself")
    shards = {name: formats.read(sibling) for name, sibling in siblings.items()}
    entries = {}
    for name, home in homes.items():
        if name not in shards[home]:
            raise DataLossError(f"{opened.path} puts {name!r} in {home}, which lacks it. Are they of the same version?")
        entries[name] = shards[home].entry(name)
    metadata = {key: value for shard in shards.values() for key, value in shard.metadata.items()}

    def check(unmap: bool) -> None:
        for shard in shards.values():
            shard.verify(unmap=unmap)

    checked = all(shard.has_checksums for shard in shards.values())
    return ListedPackage(
        opened, "sharded", entries, metadata=metadata.copy, check=check if checked else None, siblings=siblings
    )
