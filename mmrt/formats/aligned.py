"""Moving a package that starts at a misaligned offset."""

from __future__ import annotations

from mmrt._core import Allocation, Guard, MMapAllocation
from mmrt.formats.opened import Opened, check_copy_allowed, frozen_copy
from mmrt.storage.copies import shared_file
from mmrt.storage.package import WORTH_SHARING


def aligned(opened: Opened) -> Opened:
    """Return a copy of the whole file that starts at an aligned address."""
    reason = "it starts at a misaligned offset"
    check_copy_allowed(opened.mode, opened.path, reason)
    file = _hosts_copy(opened.file, reason) or frozen_copy(opened.file, reason)
    copy = Opened(file, opened.path, opened.has_path, opened.mode, opened.huge_pages)
    copy.verify = opened.verify
    return copy


def _hosts_copy(file: Allocation, reason: str) -> Allocation | None:
    def write(path: str) -> None:
        with open(path, "wb") as copy, Guard((file,)):
            copy.write(file)

    if not (isinstance(file, MMapAllocation) and file.version and file.nbytes >= WORTH_SHARING):
        return None
    if copy := shared_file(
        "aligned", file.path, f"{file.version}-{file.offset:x}", file.nbytes, write, part=file.offset
    ):
        copy.copied = reason
    return copy
