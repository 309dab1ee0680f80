"""ONNX's ops on strings, and its counting of n-grams."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._rows import as_bytes, tensor
from mmrt.ops.common import items, zeros
from mmrt.ops.registry import Compute, op, plain_op, require

_CASES: dict[str, Callable[[str], str]] = {"LOWER": str.lower, "UPPER": str.upper}


@plain_op("onnx.StringSplit", returns="parts:string counts:int64")
def split(x: Array, *, delimiter: str, maxsplit: int) -> tuple[Array, Array]:
    """Without a delimiter it splits at runs of white space. Rows are padded with empty strings."""
    separator = as_bytes(delimiter) or None
    texts: list[bytes] = items(x)
    rows = [(text if separator else text.strip()).split(separator, maxsplit) if text else [] for text in texts]
    counts = tensor(map(len, rows), x.shape, np.int64)
    parts = zeros((len(rows), counts.max(initial=0)), x.dtype)
    for target, row in zip(parts, rows, strict=True):
        target[: len(row)] = tensor(row)
    return parts.reshape(*x.shape, parts.shape[1]), counts


def _recased(text: bytes, change: Callable[[str], str]) -> bytes:
    """Letter by letter, as C does it: one whose other case is two letters, as that of ß is, stays."""
    letters = text.decode()
    if letters.isascii():
        return change(letters).encode()
    return "".join([change(letter) if len(change(letter)) == 1 else letter for letter in letters]).encode()


@op("onnx.StringNormalizer", returns="string")
def normalise(*, case: str, is_case_sensitive: bool, stopwords: tuple[str, ...]) -> Compute:
    def key(word: bytes) -> bytes:
        return word if is_case_sensitive else _recased(word, str.lower)

    dropped = frozenset(key(as_bytes(word)) for word in stopwords)

    def compute(x: Array) -> Array:
        require(x.ndim and x.shape[:-1] in ((), (1,)), f"its input must be [C] or [1, C], not {list(x.shape)}")
        words = [word for word in items(x) if not dropped or key(word) not in dropped] or [b""]
        return tensor(
            [_recased(word, _CASES[case]) for word in words] if case in _CASES else words, (*x.shape[:-1], -1)
        )

    return compute


@op("onnx.CountNgrams", returns="float32")
def count_ngrams(
    *,
    pool: tuple[Any, ...],
    starts: tuple[int, ...],
    columns: tuple[int, ...],
    weights: tuple[float, ...],
    counts_once: bool,
    shortest: int,
    longest: int,
    most_skipped: int,
) -> Compute:
    """`pool` has the n-grams end to end, those of each length n from `starts[n - 1]`.

    Each has a column, to which it adds its weight wherever it occurs, unless it `counts_once`.
    """
    require(0 < shortest <= longest <= len(starts) and most_skipped >= 0, "its lengths or its skip are out of range")
    pool, grams = tuple([as_bytes(item) if isinstance(item, str) else item for item in pool]), list[tuple[Any, ...]]()
    for length, (start, end) in enumerate(pairwise((*starts, len(pool))), 1):
        require(0 <= start <= end and (end - start) % length == 0, f"its pool does not hold whole {length}-grams")
        grams += [pool[at : at + length] for at in range(start, end, length)]
    require(len(grams) == len(columns) and min(columns) >= 0, f"it needs an index for each of its {len(grams)} n-grams")
    known, width = dict(zip(grams, zip(columns, weights, strict=True), strict=True)), max(columns) + 1
    lengths = sorted({len(gram) for gram in grams if shortest <= len(gram) <= longest})

    def count(row: list[Any], counts: Array) -> None:
        for length in lengths:
            for stride in range(1, 2 if length == 1 else min(most_skipped + 2, len(row))):
                for gram in zip(*(row[part * stride :] for part in range(length)), strict=False):
                    if gram in known:
                        column, weight = known[gram]
                        counts[column] = weight if counts_once else counts[column] + weight

    def compute(x: Array) -> Array:
        require(x.ndim <= 2, f"its input must be [C] or [N, C], not {list(x.shape)}")
        rows = x.tolist() if x.ndim == 2 else [items(x)]
        counts = np.zeros((len(rows), width), np.float32)
        for row, own in zip(rows, counts, strict=True):
            count(row, own)
        return counts if x.ndim == 2 else counts[0]

    return compute
