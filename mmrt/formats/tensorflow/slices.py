"""Partitioned variables, which a checkpoint stores as slices under keys of their own."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence

import numpy as np

from mmrt._proto import Message

Box = tuple[slice, ...]

_CELLS_PER_BOX = 1024  # TensorFlow's partitioners make one


def key_of(name: bytes, extents: Sequence[Message]) -> bytes:
    """Return the key of one slice, in TensorFlow's order-preserving code. A whole axis has the length -1."""
    escaped = re.sub(rb"[\0\xff]", lambda found: found[0] + bytes([found[0][0] ^ 0xFF]), name)
    numbers = [number for e in extents for number in (e.start, e.length if e.HasField("length") else -1)]
    rank = bytes([1, len(extents)]) if extents else b"\0"
    return b"\0" + escaped + b"\0\x01" + rank + b"".join(map(_ordered, numbers))


def _ordered(number: int) -> bytes:
    size = number.bit_length() // 7 + 1  # told by as many leading bits
    return (number % (1 << 8 * size) ^ ((1 << size) - 1) << 7 * size).to_bytes(size, "big")


def box_of(extents: Sequence[Message], shape: tuple[int, ...]) -> Box:
    box = tuple(
        slice(e.start, e.start + e.length) if e.HasField("length") else slice(0, size)
        for e, size in zip(extents, shape, strict=True)
    )
    if not all(0 <= span.start <= span.stop <= size for span, size in zip(box, shape, strict=True)):
        raise ValueError(f"a slice lies outside its tensor, of shape {list(shape)}")
    return box


def sizes_of(box: Box) -> tuple[int, ...]:
    return tuple(span.stop - span.start for span in box)


def tile(boxes: Sequence[Box], shape: tuple[int, ...]) -> bool:
    """Say whether `boxes` hold each element once."""
    if not math.prod(shape):
        return True
    # On the grid that their edges draw, which has few cells however large the tensor is.
    edges = [
        {edge: n for n, edge in enumerate(sorted({0, size, *(e for b in boxes for e in (b[a].start, b[a].stop))}))}
        for a, size in enumerate(shape)
    ]
    grid = [len(cells) - 1 for cells in edges]
    on_grid = [tuple(slice(cells[s.start], cells[s.stop]) for s, cells in zip(b, edges, strict=True)) for b in boxes]
    if math.prod(grid) > _CELLS_PER_BOX * len(boxes):
        raise ValueError("the slices of a tensor lie on no grid")
    if sum(math.prod(sizes_of(box)) for box in on_grid) != math.prod(grid):
        return False
    covered = np.zeros(grid, bool)
    for box in on_grid:
        covered[box] = True
    return bool(covered.all())
