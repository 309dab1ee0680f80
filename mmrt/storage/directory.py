"""TensorFlow's directory of regions, which ends every package."""

from __future__ import annotations

from collections.abc import Iterable

from google.protobuf.message import DecodeError

from mmrt._core import Allocation
from mmrt._proto import message_classes
from mmrt.errors import DataLossError
from mmrt.limits import MAX_HEADER

_Directory = message_classes(
    {"Element": "1:offset:uint64 2:name:string 3:length:uint64", "Directory": "1:element:Element*"}
)["Directory"]


def encode(regions: Iterable[tuple[str, int, int]], offset: int) -> bytes:
    """Return the end of a package whose directory, of (name, offset, length) rows, starts at `offset`."""
    directory = _Directory()
    add = directory.element.add
    for name, start, length in regions:
        add(name=name, offset=start, length=length)
    return bytes(directory.SerializeToString()) + offset.to_bytes(8, "little")


def decode(file: Allocation, path: str) -> dict[str, tuple[int, int]]:
    """Return each region's offset and length, in file order.

    Before TensorFlow 1.14 no length was stored, and a region ran up to the next one.
    """

    def damaged(cause: str) -> DataLossError:
        return DataLossError(f"{path} is not a whole package: {cause}. Is it truncated?")

    view = memoryview(file)
    if len(view) <= 8:
        raise damaged(f"it has only {len(view)} bytes")
    end = int.from_bytes(view[-8:], "little")
    if end > len(view) - 8:
        raise damaged("its last 8 bytes do not give the offset of a directory")
    if len(view) - end > MAX_HEADER:  # the end of a file of any other kind may read so too
        raise damaged(f"its directory would be past the limit of {MAX_HEADER:,} bytes")
    try:
        elements = _Directory.FromString(view[end:-8]).element
    except (DecodeError, UnicodeDecodeError):
        raise damaged("its directory cannot be parsed") from None

    regions: dict[str, tuple[int, int]] = {}
    for element in reversed(elements):
        name, offset, length = element.name, element.offset, element.length
        if offset >= end or length > end - offset:
            raise damaged(f"region {name!r} overlaps what follows it")
        if name in regions:
            raise damaged(f"two regions are named {name!r}")
        regions[name] = offset, length or end - offset
        end = offset
    return dict(reversed(regions.items()))
