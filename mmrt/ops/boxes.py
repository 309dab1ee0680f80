"""Choosing among a detector's boxes."""

from __future__ import annotations

import math

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops._vision import suppress
from mmrt.ops.common import padded, widen
from mmrt.ops.registry import Compute, op, plain, plain_op, require

_BLANK = np.array(
    [-1, -1, 0, 0, 0, 0], np.float32
)  # the score, class and corners of a place that a class leaves unused


def _choose(boxes: Array, scores: Array, limit: Array, *thresholds: Array) -> tuple[Array, Array]:
    require(boxes.ndim == 2 and scores.ndim == 1, "it needs a matrix of boxes and a vector of scores")
    overlap, least, sigma = [each.item() for each in thresholds] + [-math.inf, 0.0][len(thresholds) - 1 :]
    return suppress(widen(boxes), widen(scores), limit.item(), overlap, least, sigma)


@op("NonMaxSuppression", returns="int32")
def non_max_suppression(*, iou_threshold: float = 0.5) -> Compute:
    threshold = np.array(iou_threshold)
    return lambda boxes, scores, limit: _choose(boxes, scores, limit, threshold)[0]


plain("NonMaxSuppressionV2 NonMaxSuppressionV3", lambda *inputs: _choose(*inputs)[0], "int32")


@op("NonMaxSuppressionV5", returns="selected_indices:int32 selected_scores:T valid_outputs:int32")
def soft_non_max_suppression(*, pad_to_max_output_size: bool = False, T: object = np.float32) -> Compute:
    def compute(boxes: Array, scores: Array, limit: Array, *thresholds: Array) -> tuple[Array, Array, Array]:
        indices, final = _choose(boxes, scores, limit, *thresholds)
        count = np.array(len(indices), np.int32)
        if pad_to_max_output_size:
            indices, final = (padded(each, [[0, limit.item() - len(each)]]) for each in (indices, final))
        return indices, final.astype(scores.dtype, copy=False), count

    return compute


@op("NonMaxSuppressionV4", returns="selected_indices:int32 valid_outputs:int32")
def padded_non_max_suppression(*, pad_to_max_output_size: bool = False) -> Compute:
    with_scores = soft_non_max_suppression(pad_to_max_output_size=pad_to_max_output_size)
    return lambda *inputs: with_scores(*inputs)[::2]


@plain_op("NonMaxSuppressionWithOverlaps", returns="int32")
def non_max_suppression_with_overlaps(
    overlaps: Array, scores: Array, limit: Array, threshold: Array, least: Array
) -> Array:
    require(overlaps.ndim == 2 and scores.ndim == 1, "it needs a matrix of overlaps and a vector of scores")
    return suppress(overlaps, scores, limit.item(), threshold.item(), least.item(), pairwise=True)[0]


def _best_of_all_classes(
    boxes: Array, scores: Array, per_class: int, total: int, threshold: float, least: float
) -> Array:
    """Return the best `total` of one image, each as a row of its score, its class and its corners."""
    best = np.empty((0, 6), np.float32)
    for label in np.flatnonzero((scores > least).any(0)).tolist():
        indices, found = suppress(boxes[:, label], scores[:, label], min(per_class, total), threshold, least)
        if len(found):
            rows = np.empty((len(found), 6), np.float32)
            rows[:, 0], rows[:, 1], rows[:, 2:] = found, label, boxes[indices, label]
            best = np.concatenate((best, rows))
            best = best[(-best[:, 0]).argsort(kind="stable")[:total]]
            if len(best) == total:  # what scores no higher can no longer get in, so later classes have less to do
                least = best.item(-1, 0)
    return best


def _with_blanks(best: Array, boxes: Array, scores: Array, per_class: int, threshold: float, least: float) -> Array:
    """TensorFlow ranks the places that each class leaves unused among the detections, so they displace lower scores."""
    higher = np.count_nonzero(best[:, 0] >= _BLANK[0])
    if higher == len(best):
        return best
    count, classes = scores.shape
    used = sum(len(suppress(boxes[:, n], scores[:, n], per_class, threshold, least)[0]) for n in range(classes))
    blanks = np.tile(_BLANK, (min(min(per_class, count) * classes - used, len(best)), 1))
    return np.concatenate((best[:higher], blanks, best[higher:]))[: len(best)]


@plain_op(
    "CombinedNonMaxSuppression",
    returns="nmsed_boxes:float32 nmsed_scores:float32 nmsed_classes:float32 valid_detections:int32",
)
def combined_non_max_suppression(
    boxes: Array, scores: Array, *scalars: Array, pad_per_class: bool = False, clip_boxes: bool = True
) -> tuple[Array, ...]:
    per_class, total, threshold, least = (each.item() for each in scalars)
    require(
        scores.ndim == 3 and boxes.shape in ((*scores.shape, 4), (*scores.shape[:2], 1, 4)),
        f"boxes of shape {list(boxes.shape)} do not match scores of shape {list(scores.shape)}",
    )
    require(per_class > 0 and total > 0, "max_output_size_per_class and max_total_size must be positive")
    require(0 <= threshold <= 1, f"iou_threshold must be in [0, 1], but is {threshold}")
    batch, _, classes = scores.shape
    total = min(total, per_class * classes) if pad_per_class else total
    boxes = np.broadcast_to(boxes, (*scores.shape, 4))
    rows, counts = np.zeros((batch, total, 6), np.float32), np.zeros(batch, np.int32)
    for n in range(batch):
        best = _best_of_all_classes(boxes[n], scores[n], per_class, total, threshold, least)
        best = _with_blanks(best, boxes[n], scores[n], per_class, threshold, least)
        rows[n, : len(best)], counts[n] = best, len(best)
    return rows[..., 2:].clip(0, 1) if clip_boxes else rows[..., 2:], rows[..., 0], rows[..., 1], counts


@plain_op("onnx.NonMaxSuppression", returns="int64")
def non_max_suppression_by_class(
    boxes: Array, scores: Array, limit: Array, threshold: Array, least: Array, *, is_centred: bool
) -> Array:
    """Return a row for each box that is chosen: its image, its class and its index."""
    require(
        scores.ndim == 3 and boxes.shape == (len(scores), scores.shape[2], 4),
        f"boxes of shape {list(boxes.shape)} do not match scores of shape {list(scores.shape)}",
    )
    if is_centred:
        centres, halves = boxes[..., :2], boxes[..., 2:] / 2
        boxes = np.concatenate((centres - halves, centres + halves), -1)
    pairs, settings = (
        np.argwhere((scores > least.item()).any(2)),
        (max(limit.item(), 0), threshold.item(), least.item()),
    )
    chosen = [suppress(boxes[n], scores[n, label], *settings)[0] for n, label in pairs.tolist()]
    indices = np.concatenate([np.empty(0, np.int64), *chosen])
    return np.column_stack((pairs.repeat([*map(len, chosen)], 0), indices))
