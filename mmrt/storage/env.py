"""Environments: each sends a name to the file system that serves it."""

from __future__ import annotations

import os
from contextlib import suppress
from typing import IO

from mmrt._core import Allocation
from mmrt.errors import FailedPreconditionError, UnimplementedError
from mmrt.storage.filesystem import (
    PREFIX,
    FileStatistics,
    FileSystem,
    LocalFileSystem,
    MemmappedFileSystem,
    Path,
    RandomAccessFile,
)


def _scheme(name: Path) -> str:
    scheme, separator, _ = os.fspath(name).partition("://")
    return scheme if separator and scheme.replace("_", "").isalnum() else ""


class Env(FileSystem):
    """Ordinary paths, and any `scheme://` that is registered with it."""

    is_memmapped_package_filename = staticmethod(MemmappedFileSystem.is_memmapped_package_filename)

    def __init__(self) -> None:
        self._file_systems: dict[str, FileSystem] = {"": LocalFileSystem()}

    @staticmethod
    def default() -> Env:
        """Return the environment that the whole process shares."""
        return _DEFAULT

    def register_file_system(self, scheme: str, file_system: FileSystem) -> None:
        self._file_systems[scheme] = file_system

    def get_registered_file_system_schemes(self) -> list[str]:
        return list(self._file_systems)

    def get_file_system_for_file(self, name: Path) -> FileSystem:
        scheme = _scheme(name)
        if scheme not in self._file_systems:
            raise UnimplementedError(f"no file system is registered for the scheme of {name}")
        return self._file_systems[scheme]

    def stat(self, name: Path) -> FileStatistics:
        return self._route(name).stat(name)

    def new_read_only_memory_region_from_file(self, name: Path) -> Allocation:
        return self._route(name).new_read_only_memory_region_from_file(name)

    def new_random_access_file(self, name: Path) -> RandomAccessFile:
        return self._route(name).new_random_access_file(name)

    def get_children(self, name: Path) -> list[str]:
        return self._route(name).get_children(name)

    def get_matching_paths(self, pattern: Path) -> list[str]:
        return self._route(pattern).get_matching_paths(pattern)

    def new_writable_file(self, name: Path) -> IO[bytes]:
        return self._route(name).new_writable_file(name)

    def new_appendable_file(self, name: Path) -> IO[bytes]:
        return self._route(name).new_appendable_file(name)

    def delete_file(self, name: Path) -> None:
        self._route(name).delete_file(name)

    def create_dir(self, name: Path) -> None:
        self._route(name).create_dir(name)

    def delete_dir(self, name: Path) -> None:
        self._route(name).delete_dir(name)

    def rename_file(self, source: Path, target: Path) -> None:
        if _scheme(source) != _scheme(target):
            raise UnimplementedError(f"cannot rename {source} to {target}, which is on another file system")
        self._route(source).rename_file(source, target)

    def _route(self, name: Path) -> FileSystem:
        return self.get_file_system_for_file(name)


_DEFAULT = Env()


class EnvWrapper(Env):
    """Passes every call to `target`. Subclass it to change some of them."""

    def __init__(self, target: Env | None = None) -> None:
        self.target = Env.default() if target is None else target

    def register_file_system(self, scheme: str, file_system: FileSystem) -> None:
        self.target.register_file_system(scheme, file_system)

    def get_registered_file_system_schemes(self) -> list[str]:
        return self.target.get_registered_file_system_schemes()

    def get_file_system_for_file(self, name: Path) -> FileSystem:
        return self.target.get_file_system_for_file(name)

    def _route(self, name: Path) -> FileSystem:
        # To the target itself, so that stacked wrappers all see the call, unless a subclass sends the name elsewhere.
        file_system = self.get_file_system_for_file(name)
        with suppress(UnimplementedError, FailedPreconditionError):
            if file_system is self.target.get_file_system_for_file(name):
                return self.target
        return file_system


class MemmappedEnv(EnvWrapper):
    """Sends `memmapped_package://` names to a package, and all others to `env`."""

    def __init__(self, env: Env | None = None) -> None:
        super().__init__(env)
        self.package = MemmappedFileSystem()

    def initialize_from_file(self, path: Path) -> None:
        """Map the package at `path`. A failure keeps the previous package."""
        self.package.initialize_from_file(path, self.target)

    def get_registered_file_system_schemes(self) -> list[str]:
        return [*super().get_registered_file_system_schemes(), PREFIX]

    def get_file_system_for_file(self, name: Path) -> FileSystem:
        if not self.is_memmapped_package_filename(name):
            return super().get_file_system_for_file(name)
        if not self.package.initialized:
            raise FailedPreconditionError(
                f"cannot reach {name}: no package is mapped. Call initialize_from_file first."
            )
        return self.package
