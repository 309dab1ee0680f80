"""NarrowPackage: a `.mmrt` file that holds some of its tensors as narrow matrices."""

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

_DESCRIBED: dict[str, Any] = {
    "numbers": str,
    "segment": int,
    "view": [int],
    "depth": int,
    "axes": [int],
    "shape": [int],
}
_DESCRIBED |= {"dtype": str, "zeros": [int]}
_FLOATS = ("float32", "float16", "bfloat16")
# The dtypes of the tensors that each kind of number may stand for.
_DTYPES: dict[str, tuple[str, ...]] = dict.fromkeys(("int16", "int8"), (*_FLOATS, "int8", "uint8"))
_DTYPES |= {"uint4": ("uint8",), "uint8": ("int8", "uint8"), "float16": ("float16",), "bfloat16": ("bfloat16",)}


class NarrowPackage(IndexedPackage):
    """Steps read those tensors where they lie. Anyone else who asks for one gets a new copy, in its own dtype."""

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
        name_of_dtype, zeros = described["dtype"], described["zeros"]
        has_sound_zeros = len(zeros) in (1, form.columns) and max(map(abs, zeros)) < 1 << 8
        if name_of_dtype not in _DTYPES[form.numbers] or not has_sound_zeros:
            raise self._damaged(f"the narrow tensor {name!r} cannot have its dtype or its zero points")
        if min(shape, default=0) < 1 or prod(shape) * (1 + (form.numbers == "uint4")) != prod(form.shape):
            raise self._damaged(f"the narrow tensor {name!r} does not fill its shape")
        dtype, reason = dtypes.BY_NAME[name_of_dtype], f"it is stored in panels of {form.numbers}"
        return Entry(
            dtype, shape, partial(_restored, stored.read, form, described, reason), stored.quantization, reason
        )

    def arrays(self) -> dict[str, Array]:
        return Package.arrays(self)

    def _stored(self, name: str) -> Tensor:
        return super().__getitem__(name)

    def _described(self, name: str) -> dict[str, Any] | None:
        return self.json_section(NARROW + name, _DESCRIBED) if isinstance(name, str) else None


def _restored(read: Callable[[], Tensor], form: Form, described: dict[str, Any], reason: str) -> Tensor:
    """Integers stand for a tensor of floats with their scales, and for one of integers with their zero points."""
    from mmrt.storage.narrow import packed_nibbles, widened

    stored, dtype = read(), dtypes.BY_NAME[described["dtype"]]
    is_rounded = form.has_scales and dtype.name in _FLOATS
    with Guard((stored,)), np.errstate(all="ignore"):
        weights = widened(stored.numpy().view(np.float32), form, is_raw=not is_rounded)
        if form.has_scales and not is_rounded:
            weights = (weights.reshape(form.depth, -1) + np.array(described["zeros"], np.int16)).reshape(form.shape)
        weights = np.asarray(weights.transpose(described["axes"]), dtype.numpy if form.has_scales else None, order="C")
    memory = MemoryAllocation(packed_nibbles(weights.ravel() & 15) if form.numbers == "uint4" else weights)
    memory.copied = reason
    return Tensor(memory, dtype, tuple(described["shape"]), 0, stored.quantization)
