"""RetainedFiles: the descriptors of a version that is no longer mapped, from which it can be opened again."""

from __future__ import annotations

from typing import Any

from mmrt import formats
from mmrt._core import Allocation, Descriptor, MMapAllocation
from mmrt.errors import DataLossError, InvalidArgumentError, NotFoundError
from mmrt.formats.opened import Opened
from mmrt.storage.package import Package


class _File:
    """A file that was read into memory has no descriptor, so its bytes are kept."""

    _kept: Descriptor | Allocation

    def __init__(self, file: Allocation, path: str) -> None:
        self._path, self._kept, self._span = path, file, (0, file.nbytes)
        if isinstance(file, MMapAllocation):
            self._kept, self._span = file.duplicate() or file, (file.offset, file.nbytes)

    def open(self, huge_pages: bool) -> Allocation:
        if isinstance(self._kept, Allocation):
            return self._kept
        try:
            file = MMapAllocation(self._kept.fileno(), *self._span, huge_pages=huge_pages)
        except (DataLossError, InvalidArgumentError):
            raise DataLossError(f"{self._path} was cut short") from None
        file.name = self._path
        return file


class _Reopened(Opened):
    """Finds the files beside it among those that were kept, and never in its folder."""

    __slots__ = ("files",)

    def __init__(self, path: str, files: dict[str, _File], options: dict[str, Any]) -> None:
        mode, huge_pages = options.get("mode", "auto"), options.get("huge_pages", True)
        super().__init__(files[path].open(huge_pages), path, True, mode, huge_pages)
        self.files = files

    def has_sibling(self, name: str) -> bool:
        return self._beside(name) in self.files

    def sibling(self, name: str, *, may_be_empty: bool = False) -> Opened:
        if not self.has_sibling(name):
            raise NotFoundError(f"{self.path} names {name!r}, which was not kept with it")
        return _Reopened(self._beside(name), self.files, {"mode": self.mode, "huge_pages": self.huge_pages})


class RetainedFiles:
    def __init__(self, package: Package) -> None:
        self._path, self._origin = package.path, package.origin
        self._files = {path: _File(file, path) for path, file in package.files_by_path.items()}

    def open(self, options: dict[str, Any]) -> Package:
        package = formats.read(_Reopened(self._path, self._files, options))
        package.origin = self._origin
        return package
