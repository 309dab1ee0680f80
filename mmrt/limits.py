"""How large a model may be. Each limit lies far above real ones, and keeps a small file from claiming the machine."""

from __future__ import annotations

from mmrt.errors import ResourceExhaustedError

MAX_HEADER = 100_000_000  # bytes that list a file's tensors, with their names, as in the library of safetensors
MAX_ITEMS = 10_000_000  # tensors and values of metadata, where the size of a header does not bound them
MAX_NESTING = 100  # of the lists and dicts that hold those
MAX_GROWTH = 1032  # of a file's bytes as they are unpacked, which is the most that deflate achieves


def within(amount: int, limit: int, problem: str, unit: str = "") -> None:
    if amount > limit:
        shown = f"{limit:,}" if limit % (1 << 30) else f"{limit >> 30} GiB"
        raise ResourceExhaustedError(f"{problem} past the limit of {shown} {unit}".rstrip())


def check_header(size: int, path: str) -> None:
    within(size, MAX_HEADER, f"{path} lists its contents in {size:,} bytes or more,", "bytes")


def check_items(count: int, path: str) -> None:
    within(count, MAX_ITEMS, f"{path} lists {count:,} tensors and values or more,")


def check_expansion(nbytes: int, stored: int, path: str) -> None:
    """Many tensors may share the same bytes, and one may repeat its own."""
    within(nbytes, (2 << 30) + MAX_GROWTH * stored, f"{path} expands to {nbytes:,} bytes,", "bytes for its size")
