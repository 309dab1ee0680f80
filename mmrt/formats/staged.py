"""Staging a model: what `mmrt.staging`, which only moves bytes, must be told about the formats."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import closing

from mmrt import formats
from mmrt.formats.folders import file_behind
from mmrt.formats.opened import leads_below, names_below, open_source
from mmrt.staging.fetching import Staged, fetch, remote_at
from mmrt.storage.package import Package


def stage(source: str, directory: str | None, expected: str | None = None) -> Staged:
    """Return a copy of what `source` holds now, in `directory` or else among the host's copies.

    A copy whose identity is `expected` is returned without asking the source. If the source cannot be reached, the
    last copy is returned, and a warning is logged.
    """
    with closing(remote_at(source, _Folders())) as remote:
        return fetch(remote, _read, directory, expected)


class _Folders:
    def main_file(self, path: str) -> str | None:
        return file_behind(path)

    def confines(self, name: str, folder: str | None = None, asker: str = "") -> bool:
        return names_below(name) and (folder is None or leads_below(os.path.join(folder, name), folder, asker))


def _read(path: str, on_sibling: Callable[[str, str], None]) -> Package:
    opened = open_source(path, "auto", 0, None, True)
    opened.on_sibling = on_sibling
    return formats.read(opened)
