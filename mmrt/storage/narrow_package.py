"""NarrowPackage: a `.mmrt` file that holds some of its float32 tensors as narrow matrices."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from mmrt import dtypes
from mmrt._core import MAX_RANK, Guard, MemoryAllocation, Tensor
from mmrt.storage.package import NARROW, IndexedPackage, Package

if TYPE_CHECKING:
    from mmrt.dtypes import Array
    from mmrt.storage.entry import Entry
    from mmrt.storage.narrow import Form

_DESCRIBED = {"numbers": str, "segment": int, "view": [int], "depth": int, "axes": [int], "shape": [int]}


class NarrowPackage(IndexedPackage):
    """Steps read those tensors where they lie. Anyone else who asks for one gets a new copy in float32."""

    def __getitem__(self, name: str) -> Tensor:
        return self.entry(name).read() if self.numbers_of(name) else super().__getitem__(name)

    def numbers_of(self, name: str) -> str | None:
        """Return the kind of numbers that a tensor is held in, if it is narrow."""
        described = self._described(name)
        return None if described is None else str(described["numbers"])

    def entry(self, name: str) -> Entry:
        stored, described = super().entry(name), self._described(name)
        if described is None:
            return stored
        from mmrt.storage.entry import Entry
        from mmrt.storage.narrow import Form

        form = Form(described["numbers"], described["segment"], tuple(described["view"]), described["depth"])
        shape, axes = tuple(described["shape"]), described["axes"]
        fits = sorted(axes) == [*range(len(form.shape))] and max(len(shape), len(axes)) <= MAX_RANK
        if not (fits and stored.dtype.itemsize == 4 and form.suits(stored.shape)):
            raise self._damaged(f"the narrow tensor {name!r} is not as it is described")
        if min(shape, default=0) < 1 or prod(shape) != prod(form.shape):
            raise self._damaged(f"the narrow tensor {name!r} does not fill its shape")
        reason = f"it is stored as {form.numbers}"
        return Entry(dtypes.FLOAT32, shape, partial(_widened, stored.read, form, axes, shape, reason), None, reason)

    def arrays(self) -> dict[str, Array]:
        return Package.arrays(self)

    def _stored(self, name: str) -> Tensor:
        return super().__getitem__(name)

    def _described(self, name: str) -> dict[str, Any] | None:
        return self.json_section(NARROW + name, _DESCRIBED) if isinstance(name, str) else None


def _widened(read: Callable[[], Tensor], form: Form, axes: list[int], shape: tuple[int, ...], reason: str) -> Tensor:
    from mmrt.storage.narrow import widened

    stored = read()
    with Guard((stored,)), np.errstate(all="ignore"):
        weights = widened(stored.numpy().view(np.float32), form)
    memory = MemoryAllocation(np.ascontiguousarray(weights.transpose(axes)))
    memory.copied = reason
    return Tensor(memory, dtypes.FLOAT32, shape)
