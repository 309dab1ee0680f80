"""How large a model may be. Each limit lies far above real ones, and keeps a small file from claiming the machine."""

from __future__ import annotations

from typing import Any

from mmrt.errors import ResourceExhaustedError

MAX_HEADER = 100_000_000  # bytes that list a file's tensors, with their names, as in the library of safetensors
MAX_ITEMS = 10_000_000  # tensors and values of metadata, where the size of a header does not bound them
MAX_NESTING = 100  # of the lists and dicts that hold those
MAX_GROWTH = 1032  # of a file's bytes as they are unpacked, which is the most that deflate achieves

MAX_NODES = 2_000_000  # of a graph, and again in what its calls expand to
MAX_TENSORS = 4_000_000  # the outputs of all nodes
MAX_DEPTH = 100  # of calls, and of loops
MAX_BRANCH_DEPTH = 1000
MAX_NAME_BYTES = 2 << 30  # of the names and inputs that calls expand to
MAX_CONSTANT_BYTES = 2 << 30  # a GraphDef itself can be no larger
MAX_CONSTANTS_BYTES = 8 << 30  # of all the constants inside a GraphDef, once their repeated values are written out


def within(amount: int, limit: int, problem: str, unit: str = "") -> None:
    if amount > limit:
        shown = f"{limit:,}" if limit % (1 << 30) else f"{limit >> 30} GiB"
        raise ResourceExhaustedError(f"{problem} past the limit of {shown} {unit}".rstrip())


def check_header(size: int, path: str) -> None:
    within(size, MAX_HEADER, f"{path} lists its contents in {size:,} bytes or more,", "bytes")


def check_items(count: int, path: str) -> None:
    within(count, MAX_ITEMS, f"{path} lists {count:,} tensors and values or more,")


def check_nesting(value: object, what: str) -> None:
    """For JSON that is handed on, which whoever writes it out again must recurse through."""
    level: list[Any] = [value]
    depth = 0
    while level := [each for each in level if isinstance(each, list | dict)]:
        within(depth := depth + 1, MAX_NESTING, f"{what} nests lists and dicts")
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]


def check_expansion(nbytes: int, stored: int, path: str) -> None:
    """Many tensors may share the same bytes, and one may repeat its own."""
    within(nbytes, (2 << 30) + MAX_GROWTH * stored, f"{path} expands to {nbytes:,} bytes,", "bytes for its size")
