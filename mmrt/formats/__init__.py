"""Opening a model file, whose format is told by its content and never by its name."""

from __future__ import annotations

import os

from mmrt._core import Allocation, MMapAllocation, find_index
from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.storage.package import IndexedPackage, Package


def open(path: str | os.PathLike[str]) -> Package:
    """Map the file at `path`, and return its tensors as a read-only mapping."""
    if not isinstance(path, str | bytes | os.PathLike):
        raise InvalidArgumentError(f"expected the path of a model, got {type(path).__name__}")
    name = os.fsdecode(path)
    return from_allocation(MMapAllocation(name), name)


def from_allocation(file: Allocation, path: str) -> Package:
    if (index := find_index(file, path)) is not None:
        return IndexedPackage(file, path, index)
    from mmrt.formats.foreign import read_foreign  # imports protobuf, which a .mmrt file never needs

    return read_foreign(file, path)


def load(path: str | os.PathLike[str]) -> dict[str, Array]:
    """Map the file at `path`, and return a read-only NumPy view of each tensor."""
    with open(path) as package:
        return package.arrays()
