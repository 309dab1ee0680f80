"""How large a graph may be. Each limit lies far above real models, and keeps a small file from claiming the machine."""

from __future__ import annotations

from mmrt.errors import ResourceExhaustedError

MAX_NODES = 2_000_000  # in a file, and again in what its calls expand to
MAX_TENSORS = 4_000_000  # the outputs of all nodes
MAX_DEPTH = 100  # of calls, and of loops
MAX_BRANCH_DEPTH = 1000
MAX_NAME_BYTES = 2 << 30  # of the names and inputs that calls expand to
MAX_CONSTANT_BYTES = 2 << 30  # a GraphDef itself can be no larger
MAX_CONSTANTS_BYTES = 8 << 30  # of all the constants inside a GraphDef, once their repeated values are written out


def within(amount: int, limit: int, problem: str, unit: str = "") -> None:
    if amount > limit:
        shown = f"{limit >> 30} GiB" if limit >> 30 else f"{limit:,}"
        raise ResourceExhaustedError(f"{problem} past the limit of {shown} {unit}".rstrip())
