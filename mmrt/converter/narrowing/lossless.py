"""Holding weights that a model gave as narrow numbers in a narrow matrix, with nothing rounded."""

from __future__ import annotations

from math import gcd

import numpy as np

from mmrt.converter.narrow_writer import Narrowed
from mmrt.converter.narrowing.codes import HALVES, Coded, distinct
from mmrt.dtypes import Array
from mmrt.ops.common import LARGEST_FACTOR, integer_range
from mmrt.storage.narrow import LARGEST_WEIGHT, LONGEST_SEGMENT, PANEL, Form, cells_of, even_segment

_WIDENED_SEGMENT = 128  # which is one pass of a product in float32
_NIBBLES_PER_CELL, _BYTES_PER_CELL = 8, 4
_LARGEST_OF_7_BITS = 64  # two products of which with unsigned bytes add up within int16
_INFINITY = {"float16": 0x7C00, "bfloat16": 0x7F80}  # in bits


def lossless(weights: Coded, depth: int, width: int, meets_integers: bool) -> Narrowed | None:
    """Return a matrix of this `depth` in panels of `width` columns, unless it has no narrow form.

    With `meets_integers`, it has a form that the integer kernels take, if there is one.
    """
    codes, zeros, scales = (each.reshape(depth, -1) for each in weights[:3])
    if (name := codes.dtype.name) in HALVES:
        form, bits = Form(name, _WIDENED_SEGMENT, weights.codes.shape, depth), codes.view(np.uint16)
        is_finite = (bits & 0x7FFF).max() < _INFINITY[name]
        return Narrowed(weights.codes, form, cells_of(bits, form, width)) if is_finite else None
    longest = LONGEST_SEGMENT if meets_integers else _WIDENED_SEGMENT
    is_blocked = len(distinct(scales)) > 1 or len(distinct(zeros)) > 1
    segment = gcd(weights.block, longest) if is_blocked else even_segment(depth, longest)
    if segment < PANEL or not (_is_even(scales, segment) and _is_even(zeros, segment)):
        return None
    scales, zeros = scales[::segment], zeros[::segment]
    if not max(abs(distinct(scales)).max(), abs(distinct(zeros)).max()) < LARGEST_WEIGHT:  # which a NaN fails too
        return None
    numbers = codes if name in ("int8", "uint8") else codes.astype(np.int8)

    def unsigned(kind: str, packed: Array | None) -> Narrowed:
        form, lowest = Form(kind, segment, weights.codes.shape, depth), (integer_range(name) or (0, 0))[0]
        cells = cells_of(numbers.view(np.uint8) + np.uint8(-lowest), form, width, scales, zeros - lowest)
        return Narrowed(weights.codes, form, cells, packed, np.full((1, 1), lowest), not is_blocked)

    has_few_bits = weights.packed is not None and weights.packed.size < codes.size
    if has_few_bits and not meets_integers and depth % _NIBBLES_PER_CELL == 0:
        return unsigned("uint4", weights.packed)
    taken = distinct(zeros[:1] if _is_even(zeros, len(zeros)) else zeros)
    if (levels := _levels(numbers, taken, segment)) is None:
        return None
    if (levels.dtype != np.int8 or len(taken) > 1) and depth % _BYTES_PER_CELL == 0:
        return unsigned("uint8", None)
    form = Form(levels.dtype.name, segment, weights.codes.shape, depth)
    has_7_bits = bool(levels.min() >= -_LARGEST_OF_7_BITS and levels.max() <= _LARGEST_OF_7_BITS)
    return Narrowed(weights.codes, form, cells_of(levels, form, width, scales), None, taken, not is_blocked, has_7_bits)


def _is_even(terms: Array, segment: int) -> bool:
    """Say whether each column has one term in each segment."""
    terms = distinct(terms)
    return all((terms[at : at + segment] == terms[at]).all() for at in range(0, len(terms), segment))


def _levels(codes: Array, zeros: Array, segment: int) -> Array | None:
    """Return integers less the zero points of their segments, in the narrowest dtype that will do."""
    if codes.dtype == np.int8 and not zeros.any():
        return codes
    if (zeros != np.rint(zeros)).any() or abs(zeros).max() > LARGEST_FACTOR:
        return None
    zeros = zeros.astype(np.int16)
    levels: Array = codes - (zeros if len(zeros) == 1 else zeros.repeat(segment, 0)[: len(codes)])
    low, high, limits = levels.min(), levels.max(), np.iinfo(np.int8)
    if limits.min <= low and high <= limits.max:
        return levels.astype(np.int8)
    return levels if max(-low, high) <= LARGEST_FACTOR else None
