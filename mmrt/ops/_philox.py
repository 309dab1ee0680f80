"""Streams of random words, and the way in which TensorFlow turns them into numbers.

A stream is addressed in blocks of four 32-bit words, so any part of it can be had without those before.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import limits
from mmrt.ops.registry import require

Stream = Callable[[Array], Array]  # from the uint64 positions of blocks to a row of uint32 words for each

RESERVED = 256  # what TensorFlow sets aside for each output, since a rejected draw must be drawn again
_LOW_32, _LOW_64 = 2**32 - 1, 2**64 - 1
_FEW_BLOCKS = 12  # up to which Python's integers are quicker than arrays
_BATCH = 8192  # blocks whose temporaries fit the cache


def scramble(key: int, low: Any, high: Any) -> tuple[Any, Any, Any, Any]:
    """Return the Philox 4x32-10 block of a counter, whose two halves are integers or uint64 arrays."""
    a, b, c, d = low & _LOW_32, low >> 32, high & _LOW_32, high >> 32
    first_key, second_key = key & _LOW_32, key >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = second >> 32 ^ b ^ first_key, second & _LOW_32, first >> 32 ^ d ^ second_key, first & _LOW_32
        first_key, second_key = first_key + 0x9E3779B9 & _LOW_32, second_key + 0xBB67AE85 & _LOW_32
    return a, b, c, d


def halves(counter: int) -> tuple[int, int]:
    return counter & _LOW_64, counter >> 64 & _LOW_64


def philox(key: int, counter: int) -> Stream:
    def blocks(positions: Array) -> Array:
        words = np.empty((len(positions), 4), np.uint32)
        if len(positions) <= _FEW_BLOCKS:
            for row, position in enumerate(positions.tolist()):
                words[row] = scramble(key, *halves(counter + position))
            return words
        low, high = map(np.uint64, halves(counter))
        for start in range(0, len(positions), _BATCH):
            lows = positions[start : start + _BATCH] + low
            words[start : start + _BATCH].T[...] = scramble(key, lows, (lows < low).astype(np.uint64) + high)
        return words

    return blocks


def entropy(positions: Array) -> Array:
    """The stream of an op without a seed. It keeps no state, which forked workers would share."""
    count = len(positions)
    raw = np.frombuffer(os.urandom(16 * count), np.uint64) if count < 512 else np.random.PCG64().random_raw(2 * count)
    return raw.view(np.uint32).reshape(count, 4)


def _per_block(dtype: np.dtype[Any]) -> int:
    return 2 if dtype.itemsize == 8 else 4


def _blocks_for(count: int, dtype: np.dtype[Any]) -> Array:
    return np.arange(-(-count // _per_block(dtype)), dtype=np.uint64)


def _fractions(words: Array, dtype: np.dtype[Any]) -> Array:
    """Return numbers in [0, 1) that `dtype` holds exactly, as float32 or float64."""
    require(dtype.kind in "fV", f"it draws floats, not {dtype}")
    words, steps = words.reshape(-1), 1 << int(limits(dtype).nmant)
    if dtype.itemsize == 8:
        return ((words[::2] & 2**20 - 1) * 2.0**32 + words[1::2]) / steps  # type: ignore[no-any-return]
    return (words & steps - 1).astype(np.float32) * np.float32(1 / steps)


def _normals(words: Array, dtype: np.dtype[Any]) -> Array:
    """The Box-Muller transform."""
    fractions: Array = _fractions(words, dtype if dtype.itemsize == 8 else np.dtype(np.float32))
    radii = np.sqrt(-2 * np.log(np.maximum(fractions[::2], 1e-7)))
    angles = (2 * np.pi * fractions[1::2].astype(float)).astype(fractions.dtype)
    fractions[::2], fractions[1::2] = radii * np.sin(angles), radii * np.cos(angles)
    return fractions


def uniform(stream: Stream, count: int, dtype: np.dtype[Any]) -> Array:
    return _fractions(stream(_blocks_for(count, dtype)), dtype)[:count].astype(dtype, copy=False)


def normal(stream: Stream, count: int, dtype: np.dtype[Any]) -> Array:
    return _normals(stream(_blocks_for(count, dtype)), dtype)[:count].astype(dtype, copy=False)


def truncated_normal(stream: Stream, count: int, dtype: np.dtype[Any]) -> Array:
    """Each block's worth of results draws from its own stretch of the stream until it has enough within 2 of 0."""
    width, groups = _per_block(dtype), _blocks_for(count, dtype)
    results, have = np.empty((len(groups), width), dtype), np.zeros(len(groups), np.intp)
    wanting, attempt = np.arange(len(groups)), 0
    while len(wanting):
        draws = _normals(stream(groups[wanting] * (width * RESERVED // 4) + attempt), dtype).reshape(-1, width)
        accepted = abs(draws) < 2
        totals = have[wanting, None] + accepted.cumsum(1)
        rows, columns = (accepted & (totals <= width)).nonzero()
        results[wanting[rows], totals[rows, columns] - 1] = draws[rows, columns]
        have[wanting] = totals[:, -1]
        wanting, attempt = wanting[totals[:, -1] < width], attempt + 1
    return results.reshape(-1)[:count]


def full_integers(stream: Stream, count: int, dtype: np.dtype[Any]) -> Array:
    return stream(_blocks_for(count, dtype)).reshape(-1).view(dtype)[:count]


def permutation(stream: Stream, count: int) -> Sequence[int]:
    """The Fisher-Yates shuffle."""
    order, starts = list(range(count)), np.arange(count - 1)
    others = starts + full_integers(stream, len(starts), np.dtype(np.uint32)) % (count - starts)
    for one, other in enumerate(others.tolist()):
        order[one], order[other] = order[other], order[one]
    return order
