"""Entry: a tensor of a package, before it is read."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from mmrt._core import Tensor
    from mmrt.dtypes import Array, DType
    from mmrt.storage.checks import Checks, Part


class Entry:
    """What is known of a tensor before it is read. `read()` returns it; if that takes a copy, a new one each time.

    `copied` says why it takes one. `awaits` is the checks and the parts that must pass before `read` returns, if any.
    Where only misalignment calls for a copy, `unaligned()` gives an array in place, which NumPy can read and no step.
    """

    __slots__ = ("awaits", "copied", "dtype", "quantization", "read", "shape", "unaligned")

    def __init__(
        self,
        dtype: DType,
        shape: tuple[int, ...],
        read: Callable[[], Tensor],
        quantization: dict[str, Any] | None = None,
        copied: str | None = None,
    ) -> None:
        self.dtype, self.shape, self.read, self.quantization, self.copied = dtype, shape, read, quantization, copied
        self.awaits: tuple[Checks, Sequence[Part]] | None = None
        self.unaligned: Callable[[], Array] | None = None

    def checked(self, checks: Checks, parts: Sequence[Part]) -> Entry:
        """Return this entry, which from now on is read only once `parts` have passed."""
        if checks.pending and parts:
            self.read, self.awaits = partial(_read_checked, checks, parts, self.read), (checks, parts)
        return self

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def _read_checked(checks: Checks, parts: Sequence[Part], read: Callable[[], Tensor]) -> Tensor:
    checks.require(parts)
    return read()
