"""The host's copy of an ONNX model: what `convert` would write, made by the first worker that wants to run it.

Finding the copy needs neither onnx nor protobuf. Its name has the version of the model's main file, and a section of
its own has those of the files of external data.
"""

from __future__ import annotations

import gc
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import mmrt
from mmrt import formats
from mmrt._core import Allocation, Guard, MMapAllocation, discard_copy, find_index
from mmrt.errors import DataLossError, Error, UnimplementedError
from mmrt.executor._executor import pack
from mmrt.runtime.program_store import PROGRAMS, packed_section
from mmrt.storage import copies
from mmrt.storage.package import ONNX_GRAPH, IndexedPackage, Package

if TYPE_CHECKING:
    from mmrt.formats.listed import ListedPackage
    from mmrt.formats.opened import Opened

_ONNX_START = b"\x08"  # the tag of its IR version, which few other files start with
_SOURCES = "sources"  # the section that has what identifies the model to a pickle, and each other file's version
_SOURCES_FORM = {"identity": str, "siblings": {str: str}}
_GROWTH = 2  # about how many times larger than its model a package is, with its layouts


def read(opened: Opened) -> Package:
    """Read a file that is not a `.mmrt`. An ONNX model gives the host's copy of it, if it can have one."""
    if memoryview(opened.file)[:1] == _ONNX_START and opened.mode == "auto" and _is_wanted():
        found = _Copy(opened.file, opened.path).find(lambda name: opened.sibling(name, may_be_empty=True).file)
        if found is not None:
            return found
    return prepared(formats.read(opened))


def prepared(package: Package) -> Package:
    """Return the host's copy of an ONNX model. Any other package, or one that can have none, is returned as it is."""
    if isinstance(package, IndexedPackage) or not package.has_graph(ONNX_GRAPH):
        return package
    source: ListedPackage = package  # type: ignore[assignment]
    if not (source.may_be_prepared and _is_wanted()):
        return package
    copy = _Copy(source.file, source.path)
    if (found := copy.find(source.siblings.__getitem__)) is None and (found := copy.make(source)) is None:
        source.may_be_prepared = False
        return package
    found.origin = package.origin
    return found


def version_of(file: Allocation) -> str:
    """Return a file name that changes whenever these bytes do."""
    if isinstance(file, MMapAllocation) and (version := file.version):
        return version
    import xxhash

    with Guard((file,)):
        return xxhash.xxh3_128_hexdigest(memoryview(file))


def _is_wanted() -> bool:
    return os.environ.get("MMRT_FOLD") != "0"


class _UnpreparedError(Exception):
    """The model can have no copy, in this home or any other."""


class _Copy:
    """The entry for the model whose main file is `file`, and which messages call `path`."""

    def __init__(self, file: Allocation, path: str) -> None:
        version = version_of(file)
        self._path, self._version = path, f"{version}-{mmrt.__version__}-{PROGRAMS}"
        self._source, self._part = f"bytes {version}", 0
        if isinstance(file, MMapAllocation):
            self._source, self._part = file.path, file.offset

    def find(self, sibling: Callable[[str], Allocation]) -> IndexedPackage | None:
        """`sibling` gives the bytes of a file that the model names."""
        return self._if_current(
            copies.find_file(copies.PREPARED, self._source, self._version, part=self._part), sibling
        )

    def make(self, model: ListedPackage) -> IndexedPackage | None:
        """Return None if no home has room, or if the model cannot be prepared whole.

        Its Session then works from the model itself, and reports whatever is wrong with it.
        """
        nbytes, siblings = _GROWTH * sum(file.nbytes for file in model.files), model.siblings
        write = partial(_write, model, siblings)
        try:
            copy = copies.shared_file(copies.PREPARED, self._source, self._version, nbytes, write, part=self._part)
        except _UnpreparedError:
            return None
        return self._if_current(copy, siblings.__getitem__)

    def _if_current(self, copy: MMapAllocation | None, sibling: Callable[[str], Allocation]) -> IndexedPackage | None:
        """Check a copy unless it has passed on this host. Remove it if it fails, or if external data has changed."""
        if copy is None:
            return None
        try:
            package, sources = self._checked(copy)
        except (DataLossError, UnimplementedError):  # the second is for damage to its format's version
            pass
        else:
            if all(version_of(sibling(name)) == version for name, version in sources["siblings"].items()):
                package.stands_for = sources["identity"]
                return package
        discard_copy(copy.name, copy.fileno())
        return None

    def _checked(self, copy: MMapAllocation) -> tuple[IndexedPackage, dict[str, Any]]:
        watched = MMapAllocation(copy.fileno())  # as only a watched file has passes, and survives a truncation
        watched.name = copy.name
        copies.hold(watched)
        with Guard((watched,)):
            if (index := find_index(watched, copy.name)) is not None:
                package = formats.indexed(watched, self._path, index)
                for checks in package.pending_checks:
                    checks.require_all(unmap=True)
                if sources := packed_section(package, _SOURCES, _SOURCES_FORM):
                    return package, sources
        raise DataLossError(f"{copy.name} is not a prepared model")


def _write(model: Package, siblings: Mapping[str, Allocation], path: str) -> None:
    from mmrt._ceiling import trim_heap
    from mmrt.converter import write_runnable
    from mmrt.ops import registry

    if any("::" in op for op in registry.pure_additions()):
        raise _UnpreparedError  # what they give would be folded in, and another worker may define them otherwise
    versions = {name: version_of(file) for name, file in siblings.items()}
    sources = pack({"identity": formats.identity_of(model), "siblings": versions})
    try:
        write_runnable(model, path, {_SOURCES: sources})
    except Error as error:
        if getattr(error, "errno", None):  # such as a full disk
            raise
        raise _UnpreparedError from error
    gc.collect()  # so that this worker goes on with little more memory than the others
    trim_heap()
