"""`mmrt memory`."""

from __future__ import annotations

import argparse
import json
import os
import re
import sys
from itertools import chain
from typing import Any

from mmrt import formats
from mmrt._core import MMapAllocation
from mmrt.cli import census
from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.formats.folders import file_behind
from mmrt.formats.listed import reading
from mmrt.formats.opened import open_source
from mmrt.formats.sharded import open_shards
from mmrt.storage import copies
from mmrt.storage.filesystem import os_errors
from mmrt.text import printable, size_of, table

# Told by name, for once: to read a file's first bytes would put them in the cache.
_NAMES_OTHER_FILES = r"(saved_model\.pb(txt)?|checkpoint|\.index|\.meta|\.onnx)$"
_SIZES = ("resident", "proportional", "private")
_BAR, _COMMAND = 20, 40  # widths


def _examine(model: str) -> list[census.File]:
    path = model if os.path.isfile(model) else file_behind(model) or model
    if os.path.exists(path) and not os.path.isfile(path):
        raise InvalidArgumentError(f"{path} is a pipe, socket or device, not a regular file")
    main = census.examine(path)
    stand_ins = [each.files for each in copies.entries() if (each.purpose, each.source) == (copies.PREPARED, main.path)]
    others = dict.fromkeys(map(os.path.realpath, chain(_named_by(path), *stand_ins)))
    return [main, *(census.examine(other) for other in others if other != main.path)]


def _named_by(path: str) -> list[str]:
    if path.endswith(".index.json"):  # `open` would read the start of every shard
        with reading(path, "sharded"):
            _, shards = open_shards(open_source(path, "auto", 0, None, False))
        return sorted(shard.path for shard in shards.values())
    if not re.search(_NAMES_OTHER_FILES, path):
        return []
    with formats.open(path, huge_pages=False) as package:
        mapped = [file for file in package.files if isinstance(file, MMapAllocation)]
        return [file.path for file in mapped]


def describe(model: str) -> dict[str, Any]:
    files = _examine(model)
    with os_errors("list the processes"):
        found, unreadable = census.processes(files)
    cached = [file.cached for file in files if file.cached is not None]
    return {
        "path": model,
        "bytes": sum(file.status.st_size for file in files),
        "cached": sum(cached) if len(cached) == len(files) else None,
        "files": [{"path": file.path, "bytes": file.status.st_size, "cached": file.cached} for file in files],
        "processes": [
            {"pid": each.pid, "command": each.command, "replaced": each.replaced, **each.memory._asdict()}
            for each in found
        ],
        "total": {key: sum(getattr(each.memory, key) for each in found) for key in _SIZES},
        "unreadable_processes": unreadable,
        "copies": _describe_copies({file.path for file in files} | {os.path.abspath(model)}),
    }


def _describe_copies(sources: set[str] | None = None) -> list[dict[str, Any]]:
    """List the host's copies that were made from these files, or all of them, from the last that was used."""
    return [
        {
            "source": each.source,
            "purpose": each.purpose,
            "folder": each.folder,
            "bytes": each.nbytes,
            "in_use": each.is_in_use,
        }
        for each in reversed(copies.entries())
        if sources is None or each.source in sources
    ]


def _copies_table(found: list[dict[str, Any]]) -> str:
    rows = [
        [each["source"], each["purpose"], each["folder"], "yes" if each["in_use"] else "no", size_of(each["bytes"])]
        for each in found
    ]
    return table(["host's copy of", "purpose", "folder", "in use", "size"], rows, 1) if rows else ""


def _bar(part: int, whole: int) -> str:
    filled = min(round(_BAR * part / max(whole, 1)), _BAR)
    full, empty = "█░" if (sys.stdout.encoding or "").lower() == "utf-8" else "#."
    return full * filled + empty * (_BAR - filled)


def _processes(count: int) -> str:
    return "1 process" if count == 1 else f"{count} processes"


def _cache_row(name: str, file: dict[str, Any]) -> list[str]:
    size, cached = file["bytes"], file["cached"]
    if cached is None:
        return [name, "", "unknown", "", size_of(size)]
    return [name, _bar(cached, size), size_of(cached), f"{cached / max(size, 1):.0%}", size_of(size)]


def _process_row(pid: object, command: str, sizes: dict[str, Any], whole: int) -> list[object]:
    if len(command) > _COMMAND:
        command = command[: _COMMAND - 3] + "..."
    return [pid, command, _bar(sizes["proportional"], whole), *(size_of(sizes[key]) for key in _SIZES)]


def _report(facts: dict[str, Any]) -> str:
    files, found, whole = facts["files"], facts["processes"], facts["bytes"]
    rows = [_cache_row(os.path.basename(file["path"]), file) for file in files]
    rows += [_cache_row("total", facts)] * (len(files) > 1)
    parts = [table(["file", "page cache", "cached", "", "size"], rows, 3)]
    if found:
        users = [_process_row(f"{each['pid']}{'*' * each['replaced']}", each["command"], each, whole) for each in found]
        users.append(_process_row("total", _processes(len({each["pid"] for each in found})), facts["total"], whole))
        parts.append(table(["pid", "command", "share", *_SIZES], users, 3))
    parts.append(_copies_table(facts["copies"]))
    notes = [] if found else [f"No process maps {printable(facts['path'])}."]
    if any(each["replaced"] for each in found):
        notes.append("* still maps an older version, which has been replaced or overwritten.")
    if facts["cached"] is None:
        notes.append("Linux tells what is cached only to a user who owns the file or may write it.")
    if unreadable := facts["unreadable_processes"]:
        notes.append(f"{_processes(unreadable)} could not be read, and may map it too.")
    return "\n\n".join(filter(None, [*parts, "\n".join(notes)]))


def memory(args: argparse.Namespace) -> None:
    if not os.path.exists("/proc/self/smaps"):
        raise UnimplementedError("`mmrt memory` needs Linux's /proc")
    if args.model is None:
        facts = {"copies": _describe_copies()}
        text = _copies_table(facts["copies"]) or "This host has no copies of yours."
    else:
        text = _report(facts := describe(args.model))
    print(json.dumps(facts, indent=2) if args.json else text)
