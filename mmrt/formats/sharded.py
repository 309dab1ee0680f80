"""Hugging Face's index of shards."""

from __future__ import annotations

import json

from mmrt import formats
from mmrt.errors import DataLossError
from mmrt.formats.listed import ListedPackage
from mmrt.formats.opened import Opened
from mmrt.limits import check_header
from mmrt.storage.package import Package


def _is_index(opened: Opened) -> bool:
    head = bytes(memoryview(opened.file)[: 1 << 20])
    return b'"weight_map"' in head and b"\0" not in head


def open_shards(index: Opened) -> tuple[dict[str, str], dict[str, Opened]]:
    """Return the name of each tensor's shard, and the shards by name, of which nothing has been read."""
    check_header(index.file.nbytes, index.path)
    homes = json.loads(str(memoryview(index.file), "utf-8-sig"))["weight_map"]
    return homes, {name: index.sibling(name) for name in dict.fromkeys(homes.values())}


def read(opened: Opened) -> Package | None:
    if not _is_index(opened):
        return None
    homes, siblings = open_shards(opened)
    if nested := [name for name, sibling in siblings.items() if _is_index(sibling)]:
        raise DataLossError(f"{opened.path} names {nested[0]} as a shard, but that is an index itself")
    shards = {name: formats.read(sibling) for name, sibling in siblings.items()}
    entries = {}
    for name, home in homes.items():
        if name not in shards[home]:
            raise DataLossError(f"{opened.path} puts {name!r} in {home}, which lacks it. Are they of the same version?")
        entries[name] = shards[home].entry(name)
    for shard in shards.values():  # an index may be older than its shards
        entries |= {name: shard.entry(name) for name in shard if name not in entries}
    metadata = {key: value for shard in shards.values() for key, value in shard.metadata.items()}
    checks = [checks for shard in shards.values() for checks in shard.checks]
    complete = all(shard.has_checksums for shard in shards.values())
    return ListedPackage(
        opened, "sharded", entries, metadata=metadata.copy, checks=checks, complete=complete, siblings=siblings
    )
