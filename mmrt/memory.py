"""This process's memory as Linux accounts for it. Elsewhere every figure is 0."""

from __future__ import annotations

import os
from collections import Counter
from contextlib import suppress
from typing import NamedTuple


class Memory(NamedTuple):
    private: int  # anonymous memory, which no other process can share
    file_resident: int  # the pages of the file that this process has mapped in
    file_proportional: int  # the same, with each page divided among the processes that map it


def process_memory(path: str | os.PathLike[str] | None = None) -> Memory:
    """Return the process's private bytes, and its part in the mappings of the file at `path`."""
    wanted = None if path is None else os.fsencode(os.path.realpath(path))
    everywhere, in_file, inside = Counter[bytes](), Counter[bytes](), False
    with suppress(FileNotFoundError), open("/proc/self/smaps", "rb") as smaps:
        for line in smaps:
            fields = line.rstrip(b"\n").split(maxsplit=5)
            if not fields[0].endswith(b":"):
                inside = fields[5:] == [wanted]
            elif fields[-1] == b"kB":
                everywhere[fields[0]] += int(fields[1]) << 10
                in_file[fields[0]] += inside * int(fields[1]) << 10
    return Memory(everywhere[b"Anonymous:"], in_file[b"Rss:"], in_file[b"Pss:"])
