"""Complex numbers, and Fourier transforms."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import axis_of, conjugate, integers
from mmrt.ops.registry import Compute, op, plain, plain_op, require

Transform = Callable[[Array, list[int], list[int]], Array]  # of an input, with a length for each of some axes

plain("Conj", conjugate)


@plain_op("Complex", returns="Tout")
def complex_(real: Array, imag: Array, *, Tout: Any = np.complex64) -> Array:
    result = np.empty(np.broadcast(real, imag).shape, Tout)
    result.real, result.imag = real, imag
    return result


def _real_valued(name: str, function: Callable[[Array], Any]) -> None:
    @op(name, returns="Tout")
    def build(*, Tout: Any = np.float32) -> Compute:
        return lambda x: np.asarray(function(x), Tout, "C")


_real_valued("Real", np.real)
_real_valued("Imag", np.imag)
_real_valued("Angle", np.angle)
_real_valued("ComplexAbs", np.abs)


def _fourier(transform: Transform, rank: int, dtype: Any) -> Compute:
    """The transform is over the last `rank` axes, unless the op takes its axes as an input."""

    def compute(x: Array, fft_length: Array | None = None, given_axes: Array | None = None) -> Array:
        axes = [axis_of(axis, x.ndim) for axis in (range(-rank, 0) if given_axes is None else integers(given_axes))]
        lengths = [x.shape[axis] for axis in axes] if fft_length is None else integers(fft_length)
        require(len(lengths) == len(axes) > 0 and min(lengths) >= 0, "it needs a length for each of its axes")
        halved = [*lengths[:-1], lengths[-1] and lengths[-1] // 2 + 1]  # a real signal's spectrum is symmetric
        if not x.size or 0 in lengths:
            sizes = dict(zip(axes, halved if transform is np.fft.rfftn else lengths, strict=True))
            return np.zeros([sizes.get(axis, size) for axis, size in enumerate(x.shape)], dtype)
        needed = zip(axes, halved if transform is np.fft.irfftn else lengths, strict=True)
        require(given_axes is not None or all(x.shape[axis] >= n for axis, n in needed), "its input is too short")
        return transform(x, lengths, axes).astype(dtype, copy=False)

    return compute


def _transforms(suffix: str, rank: int) -> None:
    def to_complex(name: str, transform: Transform) -> None:
        @op(name + suffix, returns="Tcomplex")
        def build(*, Tcomplex: Any = np.complex64) -> Compute:
            return _fourier(transform, rank, Tcomplex)

    to_complex("FFT", np.fft.fftn)
    to_complex("IFFT", np.fft.ifftn)
    to_complex("RFFT", np.fft.rfftn)

    @op(f"IRFFT{suffix}", returns="Treal")
    def to_real(*, Treal: Any = np.float32) -> Compute:
        return _fourier(np.fft.irfftn, rank, Treal)


for _suffix, _rank in {"": 1, "2D": 2, "3D": 3, "ND": 0}.items():
    _transforms(_suffix, _rank)
