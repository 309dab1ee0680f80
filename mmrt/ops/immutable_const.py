"""ImmutableConst: a constant that stays in its package."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from mmrt import dtypes
from mmrt.dtypes import Array
from mmrt.formats.tensorflow.memmapped import map_region
from mmrt.graph.node import Shape
from mmrt.ops.registry import op
from mmrt.storage.filesystem import FileSystem


@op("ImmutableConst")
class ImmutableConstantOp:
    """Returns a region of `env` as a read-only array, without copying it.

    A region that is too short, or misaligned for its dtype, is a DataLossError.
    """

    def __init__(self, *, env: FileSystem, dtype: Any, shape: Iterable[int] | None, memory_region_name: str) -> None:
        known = None if shape is None else Shape(shape)
        self.tensor = map_region(env, memory_region_name, dtypes.lookup(dtype), known)

    def __call__(self) -> Array:
        return self.tensor.numpy()
