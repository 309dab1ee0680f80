"""How far an answer is from TensorFlow's."""

from __future__ import annotations

import math
from typing import Any

import numpy as np


def error_of(got: Any, want: np.ndarray) -> float:
    """Return the largest difference as a share of the largest value, or infinity for one that is not rounding."""
    got = np.asarray(got)
    if got.shape != want.shape or (got.dtype != want.dtype and want.dtype.kind != "S"):
        return math.inf
    if want.dtype.kind not in "fc":
        return 0.0 if got.tolist() == want.tolist() else math.inf
    finite = np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True) or not np.isfinite(got[finite]).all():
        return math.inf
    difference = float(np.abs(got[finite] - want[finite]).max(initial=0))
    return difference and difference / max(float(np.abs(want[finite]).max()), 1e-30)
