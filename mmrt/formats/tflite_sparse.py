"""Writing out a sparse tensor of TFLite's. Damage raises ValueError or LookupError.

Its values are the leaves of a tree with a level for each axis, in some order, and then one for each axis that is cut
into blocks. A level is dense, or lists the children of each node as the rows of a CSR matrix do.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt._core import MAX_RANK
from mmrt.dtypes import Array
from mmrt.storage.entry import Entry


def expand(schema: Any, sparsity: Any, values: Entry, shape: tuple[int, ...], target: Array) -> None:
    """Fill `target`, an array of bytes, with the dense tensor."""
    if sparsity.DimMetadataLength() > 2 * MAX_RANK:
        raise ValueError("a sparse tensor has too many levels")
    described, stored = schema.SparsityParametersT.InitFromObj(sparsity), values.read().numpy()
    blocked_axes = [] if described.blockMap is None else list(described.blockMap)
    coordinates = [np.zeros(len(stored), np.int64) for _ in shape]
    block_sizes = [1] * len(shape)
    nodes = np.arange(len(stored))
    for axis, level in reversed(list(zip(described.traversalOrder, described.dimMetadata, strict=True))):
        if level.format == schema.DimensionType.DENSE:
            if level.denseSize < 1:
                raise ValueError("a sparse tensor has an empty level")
            nodes, index = np.divmod(nodes, level.denseSize)
        else:
            index = level.arrayIndices.values[nodes].astype(np.int64)
            nodes = np.searchsorted(level.arraySegments.values, nodes, "right") - 1
        if axis < len(shape):
            coordinates[axis] += index * block_sizes[axis]
        else:  # the levels within a block are the last, so they are met first
            axis = blocked_axes[axis - len(shape)]
            coordinates[axis], block_sizes[axis] = index, level.denseSize
    if nodes.any():
        raise ValueError("a sparse tensor has more values than its indices place")
    target[:] = 0
    target.view(stored.dtype)[np.ravel_multi_index(coordinates, shape)] = stored
