"""The keys and values that attention keeps from one run to the next."""

from __future__ import annotations

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.registry import plain_op, require


@plain_op("onnx.AppendToCache")
def append_to_cache(new: Array, starts: Array, counts: Array, total: Array, past: Array | None = None) -> Array:
    """Give each entry of the batch the first `starts` rows of its past, then `counts` new rows, and then zeros.

    The tensors are [batch, head, row, feature]. The result has `total` rows, or as many as the past if that has more.
    """
    past = new[:, :, :0] if past is None else past
    batch, heads, length, width = new.shape
    fits = past.ndim == 4 and (*past.shape[:2], past.shape[3]) == (batch, heads, width)
    require(fits, f"a past of shape {list(past.shape)} does not suit new rows of shape {list(new.shape)}")
    require(starts.size == counts.size == batch, f"it has {starts.size} lengths for a batch of {batch}")
    present = np.zeros((batch, heads, max(total.item(), past.shape[2]), width), new.dtype)
    for entry, (start, count) in enumerate(zip(starts.ravel().tolist(), counts.ravel().tolist(), strict=True)):
        require(
            0 <= start <= past.shape[2] and 0 <= count <= length and start + count <= total.item(),
            f"{count} rows after the first {start} do not suit a past of {past.shape[2]} and a total of {total.item()}",
        )
        present[entry, :, :start] = past[entry, :, :start]
        present[entry, :, start : start + count] = new[entry, :, :count]
    return present
