"""Special functions that NumPy lacks. Each is worked out in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import narrow
from mmrt.ops.registry import plain

# Of the asymptotic series of digamma, in powers of 1/x^2: each is a Bernoulli number B(2n) over 2n.
_DIGAMMA_TERMS = (1 / 12, -691 / 32760, 1 / 132, -1 / 240, 1 / 252, -1 / 120, 1 / 12, 0)
_DIGAMMA_SHIFT = 10  # from which that series is exact in float64
_LARGEST_POWER = 700  # of e that float64 holds


def _each(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, x.tolist()), float, len(x))


def _is_pole(x: Array) -> Array:
    return (x <= 0) & (x == np.floor(x))  # type: ignore[no-any-return]


def _lgamma(x: Array) -> Array:
    is_infinite = _is_pole(x) | (x > 2.5e305)  # where `math` would raise
    return np.where(is_infinite, np.inf, _each(math.lgamma, np.where(is_infinite, 1, x)))


def _digamma(x: Array) -> Array:
    mirrored = np.where(x < 0, 1 - x, x)
    far = mirrored + _DIGAMMA_SHIFT
    result = np.log(far) - 0.5 / far - np.polyval(_DIGAMMA_TERMS, far**-2)
    for step in range(_DIGAMMA_SHIFT):
        result -= 1 / (mirrored + step)
    reflected = np.where(_is_pole(x), np.nan, result - np.pi / np.tan(np.pi * (x - np.rint(x))))
    return np.where(x < 0, reflected, result)


def _ndtri(p: Array) -> Array:
    from statistics import NormalDist  # slow to import, so only on demand

    inside = (p > 0) & (p < 1)
    result = np.where(p == 0, -np.inf, np.where(p == 1, np.inf, np.nan))
    result[inside] = _each(NormalDist().inv_cdf, p[inside])
    return result


def _erfinv(x: Array) -> Array:
    # Near 0, where forming the probability would lose digits, two terms of the series are exact.
    small = math.sqrt(math.pi) / 2 * x * (1 + math.pi / 12 * x * x)
    return np.where(abs(x) < 1e-4, small, np.copysign(_ndtri((1 - abs(x)) / 2), x) / math.sqrt(2))


def _bessel_i0e(x: Array) -> Any:
    size = abs(x)
    asymptote = np.polyval((3675 / 32768, 75 / 1024, 9 / 128, 1 / 8, 1), 1 / size) / np.sqrt(2 * np.pi * size)
    return np.where(size > _LARGEST_POWER, asymptote, np.i0(size) * np.exp(-size))


def _special(name: str, function: Callable[[Array], Array]) -> None:
    plain(name, lambda x: narrow(function(x.astype(float).reshape(-1)).reshape(x.shape), x))


_special("Erf", lambda x: _each(math.erf, x))
_special("Erfc", lambda x: _each(math.erfc, x))
_special("Erfinv", _erfinv)
_special("Ndtri", _ndtri)
_special("Lgamma", _lgamma)
_special("Digamma", _digamma)
_special("BesselI0", np.i0)
_special("BesselI0e", _bessel_i0e)
