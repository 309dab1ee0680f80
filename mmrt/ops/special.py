"""Special functions that NumPy lacks. Each is worked out in float64."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import TANH_GELU_CUBIC, TANH_GELU_SLOPE, narrow
from mmrt.ops.registry import plain, plain_op

# The Bernoulli numbers B(2), B(4) and so on, as many as make the asymptotic series exact in float64 beyond _SHIFT.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_SHIFT = 12
_BESSEL_FAR = 25  # from which its asymptotic series is exact
_TINY, _CONVERGED = 1e-300, 1e-15
_MOST_TERMS = 20_000  # of a sum or a continued fraction; what needs more gives NaN


def _each(function: Callable[[float], float], x: Array) -> Array:
    return np.fromiter(map(function, x.tolist()), float, len(x))


def _is_pole(x: Array) -> Array:
    return (x <= 0) & (x == np.floor(x))  # type: ignore[no-any-return]


def _lgamma(x: Array) -> Array:
    is_infinite = _is_pole(x) | (x > 2.5e305)  # where `math` would raise
    return np.where(is_infinite, np.inf, _each(math.lgamma, np.where(is_infinite, 1, x)))


def _digamma(x: Array) -> Array:
    mirrored = np.where(x < 0, 1 - x, x)
    far = mirrored + _SHIFT
    result = np.log(far) - 0.5 / far - sum(1 / (mirrored + step) for step in range(_SHIFT))
    result -= sum(number / (2 * n) * far ** (-2 * n) for n, number in enumerate(_BERNOULLI, 1))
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


def _zeta(x: Array, q: Array) -> Array:
    """The first terms are added up, and the Euler-Maclaurin formula gives the rest."""
    counts = _SHIFT + np.ceil(np.clip(np.nan_to_num(-q), 0, _MOST_TERMS))
    total = sum(np.where(step < counts, (q + step) ** -x, 0) for step in range(int(counts.max(initial=0))))
    far = q + counts
    total += far**-x * (far / (x - 1) + 0.5)
    term = x / 2 * far ** (-x - 1)
    for n, number in enumerate(_BERNOULLI, 1):
        total += number * term
        term *= (x + 2 * n - 1) * (x + 2 * n) / ((2 * n + 1) * (2 * n + 2) * far * far)
    total = np.where(_is_pole(q), np.where(x % 2 == 0, np.inf, np.nan), np.where(far > 0, total, np.nan))
    total = np.where(np.maximum(x, q) == np.inf, np.maximum(q, 0) ** -x, total)  # the first term decides
    return np.where(x == 1, np.inf, np.where(x < 1, np.nan, total))


def _polygamma(n: Array, x: Array) -> Array:
    derivative = (-1.0) ** (n + 1) * np.exp(_lgamma(n + 1)) * _zeta(n + 1, x)
    return np.where((n == 0) & (x != 0), _digamma(x), np.where(n > 0, derivative, np.nan))


def _continued_fraction(first: Array, term: Callable[[int], tuple[Any, Any]]) -> Array:
    """Return 1 / (first + a1 / (b1 + a2 / (b2 + ...))) by Lentz's method. `term(n)` gives an and bn."""
    value = below = 1 / first
    above = np.full_like(first, 1 / _TINY)
    is_open = np.ones(len(first), bool)
    for n in range(1, _MOST_TERMS):
        a, b = term(n)
        below, above = 1 / (b + a * below + _TINY), b + a / above + _TINY
        value = np.where(is_open, value * below * above, value)
        is_open &= abs(below * above - 1) > _CONVERGED
        if not is_open.any():
            break
    return np.where(is_open, np.nan, value)


def _incomplete_gamma(a: Array, x: Array, upper: bool) -> Array:
    """Each side has a continued fraction, which converges quickly where that side is the smaller."""
    is_low = x < a + 1

    def term(n: int) -> tuple[Any, Any]:
        low = -(a + n // 2) * x if n % 2 else n // 2 * x
        return np.where(is_low, low, n * (a - n)), np.where(is_low, a + n, x - a + 2 * n + 1)

    side = _continued_fraction(np.where(is_low, a, x - a + 1), term) * np.exp(a * np.log(x) - x - _lgamma(a))
    side = np.where(np.maximum(a, x) == np.inf, 0, side)
    result = np.where((a > 0) & (x >= 0), np.where(is_low == upper, 1 - side, side), np.nan)
    return result if upper else np.where((x == 0) | ((a == np.inf) & (x > 0)), 0, result)


def _incomplete_beta(first: Array, second: Array, given: Array) -> Array:
    mirrored = given > (first + 1) / (first + second + 2)
    a, b, x = np.where(mirrored, (second, first, 1 - given), (first, second, given))

    def term(n: int) -> tuple[Any, Any]:
        m = n // 2
        return (-(a + m) * (a + b + m) if n % 2 else m * (b - m)) * x / ((a + n - 1) * (a + n)), 1

    logarithm = a * np.log(x) + b * np.log1p(-x) + _lgamma(a + b) - _lgamma(a) - _lgamma(b)
    side = _continued_fraction(np.ones_like(x), term) * np.exp(logarithm) / a
    is_invalid = (first < 0) | (second < 0) | ((first == 0) & (second == 0)) | (given < 0) | (given > 1)
    limits = [is_invalid, first == 0, second == 0, (given == 0) | (given == 1)]
    return np.select(limits, [np.nan, 1, 0, given], np.where(mirrored, 1 - side, side))


def _scaled_bessel(order: int, x: Array) -> Any:
    """Return the modified Bessel function of the first kind, over exp(|x|)."""
    size = abs(x)
    near = far = np.ones_like(x)
    for k in range(2 * _BESSEL_FAR, 0, -1):
        near = 1 + near * (size * size / 4) / (k * (k + order))
        far = 1 + far * ((2 * k - 1) ** 2 - 4 * order) / (8 * k * size)
    near *= (size / 2) ** order * np.exp(-size)
    return np.where(size < _BESSEL_FAR, near, far / np.sqrt(2 * np.pi * size)) * np.sign(x) ** order


def _special(name: str, function: Callable[..., Array]) -> None:
    def compute(*given: Array) -> Array:
        xs = np.broadcast_arrays(*given)
        return narrow(function(*(x.astype(float).reshape(-1) for x in xs)).reshape(xs[0].shape), xs[0])

    plain(name, compute)


_special("Erf", lambda x: _each(math.erf, x))
_special("Erfc", lambda x: _each(math.erfc, x))
_special("Erfinv", _erfinv)
_special("Ndtri", _ndtri)
_special("Lgamma", _lgamma)
_special("Digamma", _digamma)
_special("Polygamma", _polygamma)
_special("Zeta", _zeta)
_special("Igamma", lambda a, x: _incomplete_gamma(a, x, upper=False))
_special("Igammac", lambda a, x: _incomplete_gamma(a, x, upper=True))
_special("Betainc", _incomplete_beta)
_special("BesselI0", lambda x: _scaled_bessel(0, x) * np.exp(abs(x)))
_special("BesselI1", lambda x: _scaled_bessel(1, x) * np.exp(abs(x)))
_special("BesselI0e", lambda x: _scaled_bessel(0, x))
_special("BesselI1e", lambda x: _scaled_bessel(1, x))


@plain_op("_Gelu")
def gelu(given: Array, *, uses_tanh: bool) -> Array:
    x = given.astype(float).reshape(-1)
    curve = np.tanh(TANH_GELU_SLOPE * (x + TANH_GELU_CUBIC * x**3)) if uses_tanh else _each(math.erf, x / math.sqrt(2))
    return narrow((x * (0.5 + 0.5 * narrow(curve, given))).reshape(given.shape), given)
