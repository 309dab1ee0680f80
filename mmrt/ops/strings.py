"""Joining, cutting and hashing strings."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._hashes import hashes
from mmrt.ops._rows import as_bytes, as_sparse, mapping, row_lengths, sparse_matrix, splits_of, tensor
from mmrt.ops._text import ngrams, words
from mmrt.ops.common import axis_of, check_indices, distinct_axes, integers, items, zeros
from mmrt.ops.registry import Compute, check_choice, op, plain, require

_SPARSE = "indices:int64 values:string shape:int64"
_CONTINUATIONS = bytes(range(0x80, 0xC0))
_CHARACTER = re.compile(rb"[\x00-\xff][\x80-\xbf]*")

plain("StringStrip", mapping(bytes.strip), "string")


def _is_utf8(unit: str) -> bool:
    return check_choice("unit", unit, ("BYTE", "UTF8_CHAR")) == "UTF8_CHAR"


@op("StringLength", returns="int32")
def string_length(*, unit: str = "BYTE") -> Compute:
    return mapping((lambda text: len(text.translate(None, _CONTINUATIONS))) if _is_utf8(unit) else len, np.int32)


def _recasing(encoding: str, ascii_only: Callable[[bytes], bytes], unicode: Callable[[str], str]) -> Compute:
    if not check_choice("encoding", encoding, ("", "utf-8")):
        return mapping(ascii_only)
    # TensorFlow hands ICU a C string.
    return mapping(lambda text: unicode(text.partition(b"\0")[0].decode(errors="replace")).encode())


@op("StringLower", returns="string")
def string_lower(*, encoding: str = "") -> Compute:
    return _recasing(encoding, bytes.lower, str.lower)


@op("StringUpper", returns="string")
def string_upper(*, encoding: str = "") -> Compute:
    return _recasing(encoding, bytes.upper, str.upper)


@op("StringJoin", returns="string")
def string_join(*, separator: str = "") -> Compute:
    join = as_bytes(separator).join

    def compute(*parts: Array) -> Array:
        require(len({part.shape for part in parts} - {()}) <= 1, "its inputs must be scalars or have one shape")
        full = np.broadcast_arrays(*parts)
        return tensor(map(join, zip(*map(items, full), strict=True)), full[0].shape)

    return compute


@op("ReduceJoin", returns="string")
def reduce_join(*, keep_dims: bool = False, separator: str = "") -> Compute:
    join = as_bytes(separator).join

    def compute(x: Array, axes: Array) -> Array:
        reduced = distinct_axes(axes, x.ndim)
        kept = [axis for axis in range(x.ndim) if axis not in reduced]
        order = [axis_of(axis, x.ndim) for axis in reversed(integers(axes))]  # the first named varies fastest
        rows = x.transpose(kept + order).reshape([math.prod(x.shape[axis] for axis in part) for part in (kept, order)])
        shape = [size if axis in kept else 1 for axis, size in enumerate(x.shape) if keep_dims or axis in kept]
        return tensor(map(join, rows.tolist()), shape)

    return compute


@op("UnsortedSegmentJoin", returns="string")
def unsorted_segment_join(*, separator: str = "") -> Compute:
    join = as_bytes(separator).join

    def compute(x: Array, segments: Array, count: Array) -> Array:
        require(x.shape[: segments.ndim] == segments.shape, "the shape of its input must start with that of its ids")
        check_indices(segments, count.item())
        joined = zeros((count.item(), *x.shape[segments.ndim :]), x.dtype)
        inner = math.prod(joined.shape[1:])
        groups: defaultdict[int, list[bytes]] = defaultdict(list)
        for at, text in zip(items(segments.reshape(-1, 1) * np.int64(inner) + np.arange(inner)), items(x), strict=True):
            if text or groups[at]:  # TensorFlow puts no separator after leading empty strings
                groups[at].append(text)
        joined.reshape(-1)[list(groups)] = tensor(map(join, groups.values()))
        return joined

    return compute


@op("Substr", returns="string")
def substr(*, unit: str = "BYTE") -> Compute:
    utf8 = _is_utf8(unit)

    def cut(text: bytes, start: int, length: int) -> bytes:
        units: Any = _CHARACTER.findall(text) if utf8 else text
        require(abs(start) <= len(units), f"pos {start} is out of range for a string of length {len(units)}")
        start += len(units) if start < 0 else 0
        if utf8:
            return b"".join(units[start : start + max(length, 0)])
        return text[start : start + length if length >= 0 else None]

    def compute(x: Array, starts: Array, lengths: Array) -> Array:
        require(starts.shape == lengths.shape, "pos and len must have one shape")
        full = np.broadcast_arrays(x, starts, lengths)
        return tensor(map(cut, *map(items, full)), full[0].shape)

    return compute


def _texts(x: Array) -> list[bytes]:
    require(x.ndim == 1, f"its input must be a vector, but has shape {list(x.shape)}")
    return x.tolist()  # type: ignore[no-any-return]


@op("StringSplit", returns=_SPARSE)
def string_split(*, skip_empty: bool = True) -> Compute:
    def split(text: bytes, delimiters: bytes) -> list[bytes]:
        if not (text and delimiters):
            return [text[at : at + 1] for at in range(len(text))]
        first = delimiters[:1]
        tokens = text.translate(bytes.maketrans(delimiters, first * len(delimiters))).split(first)
        return list(filter(None, tokens)) if skip_empty else tokens

    return lambda x, delimiters: as_sparse([split(text, delimiters.item()) for text in _texts(x)])


@op("StringSplitV2", returns=_SPARSE)
def string_split_v2(*, maxsplit: int = -1) -> Compute:
    def split(text: bytes, separator: bytes) -> list[bytes]:
        tokens = text.split(separator or None, maxsplit) if maxsplit else [text]
        if not separator and len(tokens) == maxsplit > 0:
            tokens.append(b"")  # unlike Python, TensorFlow keeps what is left even if that is nothing
        return tokens

    def compute(x: Array, separator: Array) -> tuple[Array, Array, Array]:
        texts, mark = _texts(x), separator.item()
        return as_sparse([split(text, mark) for text in texts]) if mark or maxsplit >= 0 else sparse_matrix(*words(x))

    return compute


@op("StringNGrams", returns="ngrams:string ngrams_splits:Tsplits")
def string_ngrams(
    *,
    separator: str,
    ngram_widths: tuple[int, ...],
    left_pad: str,
    right_pad: str,
    pad_width: int,
    preserve_short_sequences: bool,
    Tsplits: Any = np.int64,
) -> Compute:
    require(min(ngram_widths, default=1) > 0, "ngram_widths must be positive")
    windows = [(width, width - 1 if pad_width < 0 else min(pad_width, width - 1)) for width in ngram_widths]
    whole = pad_width if preserve_short_sequences else None
    marks = as_bytes(separator), as_bytes(left_pad), as_bytes(right_pad)

    def compute(data: Array, splits: Array) -> tuple[Array, Array]:
        require(data.ndim == 1, "its values must be a vector")
        found, counts = ngrams(data, row_lengths(splits, len(data)), windows if data.size else [], whole, *marks)
        return found, splits_of(counts, splits.dtype)

    return compute


def _bucketing(count: int, key: tuple[int, ...] | None = None, murmur: bool = False) -> Compute:
    require(count > 0, "num_buckets must be positive")
    return lambda x: hashes(x, count, key, murmur)


@op("StringToHashBucket", returns="int64")
def string_to_hash_bucket(*, num_buckets: int) -> Compute:
    return _bucketing(num_buckets, murmur=True)


@op("StringToHashBucketFast", returns="int64")
def string_to_hash_bucket_fast(*, num_buckets: int) -> Compute:
    return _bucketing(num_buckets)


@op("StringToHashBucketStrong", returns="int64")
def string_to_hash_bucket_strong(*, num_buckets: int, key: tuple[int, ...]) -> Compute:
    require(len(key) == 2, "its key must be two numbers")
    return _bucketing(num_buckets, tuple(half % 2**64 for half in key))
