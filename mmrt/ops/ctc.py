"""Decoding the output of a network that was trained with connectionist temporal classification."""

from __future__ import annotations

import math
from heapq import heappop, heappush
from itertools import count, groupby
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._rows import as_sparse
from mmrt.ops.common import check_indices
from mmrt.ops.registry import Compute, op, plain_op, require

_NEVER = -math.inf
_OUTPUTS = "decoded_indices:int64{0} decoded_values:int64{0} decoded_shape:int64{0} log_probability:T"


def _sequences(logits: Array, lengths: Array) -> list[Array]:
    require(logits.ndim == 3 and lengths.shape == logits.shape[1:2], "it needs [time, batch, classes] and lengths")
    check_indices(lengths, len(logits) + 1)
    return [logits[:length, n] for n, length in enumerate(lengths.tolist())]


def _merged(labels: list[int], merge: bool) -> list[int]:
    return [label for label, _ in groupby(labels)] if merge else labels


def _likeliest(steps: Array) -> tuple[Array, Array]:
    """Return each step's best class and its score. As in TensorFlow, NaN wins only if it comes first."""
    labels = np.where(np.isnan(steps[:, 0]), 0, np.fmax(steps, _NEVER).argmax(1))
    return labels, steps[np.arange(len(steps)), labels]


@plain_op("CTCGreedyDecoder", returns=_OUTPUTS.format(""))
def ctc_greedy_decoder(
    logits: Array, lengths: Array, *, merge_repeated: bool = False, blank_index: int = -1, T: Any = np.float32
) -> tuple[Array, ...]:
    sequences, classes = _sequences(logits, lengths), logits.shape[2]
    require(-classes <= blank_index < classes, f"blank_index {blank_index} is not one of {classes} classes")
    choices = [_likeliest(steps) for steps in sequences]
    paths = [_merged(labels.tolist(), merge_repeated) for labels, _ in choices]
    decoded = [[label for label in path if label != blank_index % classes] for path in paths]
    costs = np.array([-scores.sum() for _, scores in choices], logits.dtype)
    return *as_sparse(decoded, np.int64), costs[:, None]


class _Prefix:
    """Some labels, and the log probabilities of the paths that spell them: all, and those ending in a blank or not."""

    __slots__ = ("children", "ends_blank", "ends_label", "label", "parent", "total")

    def __init__(self, parent: _Prefix | None, label: int) -> None:
        self.parent, self.label = parent, label
        self.children: dict[int, _Prefix] = {}
        self.total = self.ends_blank = self.ends_label = _NEVER

    def labels(self) -> list[int]:
        found, prefix = [], self
        while prefix.parent:
            found.append(prefix.label)
            prefix = prefix.parent
        return found[::-1]


def _log_add(a: float, b: float) -> float:
    return max(a, b) + math.log1p(math.exp(-abs(a - b))) if min(a, b) > _NEVER else max(a, b)


def _advance(beam: list[_Prefix], step: list[float], width: int) -> list[_Prefix]:
    """Return the beam after one more step, best first. Which prefixes survive depends on the order of these loops."""
    before = {prefix: (prefix.total, prefix.ends_blank) for prefix in beam}
    for prefix in beam:
        if prefix.parent in before:
            prefix.ends_label = _log_add(prefix.ends_label, before[prefix.parent][prefix.label == prefix.parent.label])
        prefix.ends_label += step[prefix.label]
        prefix.ends_blank = prefix.total + step[-1]
        prefix.total = _log_add(prefix.ends_blank, prefix.ends_label)
    heap = sorted((prefix.total, -age, prefix) for age, prefix in enumerate(beam))
    ages, alive = count(len(beam)), set(beam)
    least = heap[0][0] if len(heap) == width else _NEVER
    likely = [label for label, chance in enumerate(step[:-1]) if before[beam[0]][0] + chance > least]
    for prefix in beam:
        total, ends_blank = before[prefix]
        if not total > least:
            continue
        # A child that was pushed out of the beam, and fails to come back here, is not grown either.
        for label in sorted({*likely, *prefix.children}) if prefix.children else likely:
            child = prefix.children.get(label)
            if child in alive:
                continue
            score = step[label] + (ends_blank if label == prefix.label else total)  # a label repeats across a blank
            if not score > least:
                if child in before:
                    before[child] = _NEVER, _NEVER
                continue
            child = prefix.children[label] = child or _Prefix(prefix, label)
            child.total, child.ends_blank, child.ends_label = score, _NEVER, score
            alive.add(child)
            heappush(heap, (score, -next(ages), child))
            if len(heap) > width:
                alive.remove(heappop(heap)[2])
            least = heap[0][0] if len(heap) == width else _NEVER
    return [prefix for _, _, prefix in sorted(heap, reverse=True)]


def _beam_search(logits: Array, width: int) -> list[_Prefix]:
    beam = [_Prefix(None, -1)]
    beam[0].total = beam[0].ends_blank = 0.0
    for step in logits - np.logaddexp.reduce(logits, 1, keepdims=True):
        beam = _advance(beam, step.tolist(), width)
    return beam


@op("CTCBeamSearchDecoder", returns=_OUTPUTS.format("*top_paths"))
def ctc_beam_search_decoder(
    *, beam_width: int, top_paths: int, merge_repeated: bool = True, T: Any = np.float32
) -> Compute:
    require(0 < top_paths <= beam_width, "top_paths must be in [1, beam_width]")

    def compute(logits: Array, lengths: Array) -> list[Array]:
        beams = [_beam_search(steps, beam_width)[:top_paths] for steps in _sequences(logits, lengths)]
        require(all(len(beam) == top_paths for beam in beams), f"there are fewer than {top_paths} paths")
        scores = np.array([[prefix.total for prefix in beam] for beam in beams], logits.dtype).reshape(-1, top_paths)
        sparse = [
            as_sparse([_merged(beam[rank].labels(), merge_repeated) for beam in beams], np.int64)
            for rank in range(top_paths)
        ]
        return [*(parts[which] for which in range(3) for parts in sparse), scores]

    return compute
