"""Random ops. Given a seed, they give TensorFlow's numbers."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from mmrt._core import Lock
from mmrt.dtypes import Array
from mmrt.errors import UnimplementedError
from mmrt.ops import _philox
from mmrt.ops._philox import RESERVED, Stream, philox
from mmrt.ops.common import count_of, integers
from mmrt.ops.registry import Compute, op, plain, plain_op, require

Distribution = Callable[[Stream, int, np.dtype[Any]], Array]

_PHILOX, _AUTOMATIC = 1, 3  # TensorFlow's numbers for its algorithms
_SEED_KEY = 0x02461E29_3EC8F720  # with which a stateless op scrambles its seed


def _reserver(seed: int, seed2: int) -> Callable[[int], Stream]:
    """Return a function that gives a stream, of which the next call's does not repeat that many blocks."""
    if not (seed or seed2):
        return lambda blocks: _philox.entropy
    lock, counter = Lock(), seed2 % 2**64 << 64

    def reserve(blocks: int) -> Stream:
        nonlocal counter
        with lock:
            start, counter = counter, counter + blocks
        return philox(seed % 2**64, start)

    return reserve


@plain_op("StatelessRandomGetKeyCounter", returns="key:uint64 counter:uint64")
def _key_and_counter(seed: Array) -> tuple[Array, Array]:
    require(seed.shape == (2,), "the seed must have shape [2]")
    a, b, c, d = _philox.scramble(_SEED_KEY, *(part % 2**64 for part in seed.tolist()))
    return np.array([b << 32 | a], np.uint64), np.array([0, d << 32 | c], np.uint64)


def require_philox(algorithm: Array) -> None:
    if algorithm.item() not in (_PHILOX, _AUTOMATIC):
        raise UnimplementedError(f"the random algorithm {algorithm} is not handled; only Philox is")


def _stream(key: Array, counter: Array, algorithm: Array | None = None) -> Stream:
    if algorithm is not None:
        require_philox(algorithm)
    require(
        key.shape == (1,) and counter.ndim == 1 and len(counter) >= 2, "it needs a key of 1 word and a counter of 2"
    )
    return philox(key.item(), counter.item(1) << 64 | counter.item(0))


def _seeded(seed: Array) -> Stream:
    return _stream(*_key_and_counter(seed))


plain("StatelessRandomGetAlg", lambda: np.array(_PHILOX, np.int32), "int32")
plain(
    "StatelessRandomGetKeyCounterAlg",
    lambda seed: (*_key_and_counter(seed), np.array(_PHILOX, np.int32)),
    "key:uint64 counter:uint64 alg:int32",
)


def _size(shape: Array) -> int:
    sizes = integers(shape)
    require(min(sizes, default=0) >= 0, "the shape has a negative size")
    return math.prod(sizes)


def _draw(distribution: Distribution, stream: Stream, shape: Array, dtype: Any) -> Array:
    return distribution(stream, _size(shape), np.dtype(dtype)).reshape(integers(shape))


def _stateless(name: str, distribution: Distribution, default: Any) -> None:
    @op(name, returns="dtype")
    def from_seed(*, dtype: Any = default) -> Compute:
        return lambda shape, seed: _draw(distribution, _seeded(seed), shape, dtype)

    @op(f"{name}V2", returns="dtype")
    def from_key(*, dtype: Any = default) -> Compute:
        return lambda shape, *state: _draw(distribution, _stream(*state), shape, dtype)


def _stateful(name: str, distribution: Distribution) -> None:
    @op(name, pure=False)
    def build(*, dtype: np.dtype[Any], seed: int = 0, seed2: int = 0) -> Compute:
        reserve = _reserver(seed, seed2)
        return lambda shape: _draw(distribution, reserve(RESERVED * _size(shape)), shape, dtype)


_stateless("StatelessRandomUniform", _philox.uniform, np.float32)
_stateless("StatelessRandomNormal", _philox.normal, np.float32)
_stateless("StatelessTruncatedNormal", _philox.truncated_normal, np.float32)
_stateless("StatelessRandomUniformFullInt", _philox.full_integers, np.uint64)
_stateful("RandomUniform", _philox.uniform)
_stateful("RandomStandardNormal", _philox.normal)
_stateful("TruncatedNormal", _philox.truncated_normal)


def _between(stream: Stream, shape: Array, low: Array, high: Array) -> Array:
    require(low.item() < high.item() or not _size(shape), "minval is not below maxval")
    unsigned = np.dtype(f"u{low.itemsize}")
    offsets = _draw(_philox.full_integers, stream, shape, unsigned) % unsigned.type(max(high.item() - low.item(), 1))
    return np.asarray(offsets).astype(low.dtype) + low  # type: ignore[no-any-return]


plain("StatelessRandomUniformInt", lambda shape, seed, *bounds: _between(_seeded(seed), shape, *bounds))
plain("StatelessRandomUniformIntV2", lambda shape, *rest: _between(_stream(*rest[:3]), shape, *rest[3:]))


@op("RandomUniformInt", pure=False, returns="Tout")
def random_uniform_int(*, seed: int = 0, seed2: int = 0) -> Compute:
    reserve = _reserver(seed, seed2)
    return lambda shape, low, high: _between(reserve(RESERVED * _size(shape)), shape, low, high)


def _sample(stream: Stream, logits: Array, num_samples: Array, dtype: Any) -> Array:
    require(logits.ndim == 2 and logits.shape[1], "the logits must be a matrix with at least one class")
    count, scores = count_of(num_samples, "num_samples"), logits.astype(float)
    scores[~np.isfinite(scores)] = -np.inf
    totals = np.exp(scores - scores.max(1, keepdims=True, initial=np.finfo(float).min)).cumsum(1)
    wanted = _philox.uniform(stream, len(logits) * count, totals.dtype).reshape(len(logits), count) * totals[:, -1:]
    classes = np.empty(wanted.shape, dtype)
    for row, cumulative in enumerate(totals):
        classes[row] = cumulative.searchsorted(wanted[row], "right")
    return classes


@op("Multinomial", pure=False, returns="output_dtype")
def multinomial(*, seed: int = 0, seed2: int = 0, output_dtype: Any = np.int64) -> Compute:
    reserve = _reserver(seed, seed2)

    def compute(logits: Array, num_samples: Array) -> Array:
        words = 2 * len(logits) * ((count_of(num_samples, "num_samples") + 3) // 4 * 4)
        return _sample(reserve(RESERVED * words), logits, num_samples, output_dtype)

    return compute


@op("StatelessMultinomial", returns="output_dtype")
def stateless_multinomial(*, output_dtype: Any = np.int64) -> Compute:
    return lambda logits, num_samples, seed: _sample(_seeded(seed), logits, num_samples, output_dtype)


def _shuffle(x: Array, reserve: Callable[[int], Stream]) -> Array:
    if x.size <= 1 or len(x) <= 1:
        return x
    return x.take(_philox.permutation(reserve((len(x) + 2) // 4), len(x)), 0)


@op("RandomShuffle", pure=False)
def random_shuffle(*, seed: int = 0, seed2: int = 0) -> Compute:
    reserve = _reserver(seed, seed2)
    return lambda x: _shuffle(x, reserve)


plain("StatelessShuffle", lambda x, *state: _shuffle(x, lambda blocks: _stream(*state)))
