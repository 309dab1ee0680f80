"""Biases, normalisation and softmax."""

from __future__ import annotations

import math

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops.common import check_indices, narrow, reduction_axes, widen
from mmrt.ops.registry import Compute, check_choice, op, plain_op, require


def _per_channel(values: Array, x: Array, data_format: str) -> Array:
    axis = 1 if data_format.startswith("NC") else x.ndim - 1
    if x.ndim < 2 or values.shape != (x.shape[axis],):
        raise InvalidArgumentError(f"{list(values.shape)} values do not match the channels of {list(x.shape)}")
    return values.reshape(len(values), *[1] * (x.ndim - 1 - axis))


@op("BiasAdd", "BiasAddV1")
def bias_add(*, data_format: str = "NHWC") -> Compute:
    return lambda x, bias: x + _per_channel(bias, x, data_format)


def batch_norm_terms(scale: Array, offset: Array, mean: Array, variance: Array, epsilon: float) -> tuple[Array, Array]:
    """Return the factor and the shift that a batch norm comes to."""
    factor = scale / np.sqrt(variance + epsilon)
    return factor, offset - mean * factor


_STATISTICS = "y:T batch_mean:U batch_variance:U reserve_space_1:U reserve_space_2:U"


@op("FusedBatchNorm", returns=_STATISTICS.replace("U", "T"))
@op("FusedBatchNormV2", returns=_STATISTICS)
@op("FusedBatchNormV3", returns=f"{_STATISTICS} reserve_space_3:U")
def fused_batch_norm(
    *, epsilon: float = 1e-4, exponential_avg_factor: float = 1.0, data_format: str = "NHWC", is_training: bool = True
) -> Compute:
    check_choice("data_format", data_format, ("NHWC", "NCHW", "NDHWC", "NCDHW"))

    def compute(given: Array, scale: Array, offset: Array, mean: Array, variance: Array) -> tuple[Array, ...]:
        x, running = widen(given), (mean, variance)
        if is_training:
            channel = 1 if data_format.startswith("NC") else x.ndim - 1
            axes, count = tuple(axis for axis in range(x.ndim) if axis != channel), x.size // max(len(scale), 1)
            batch = narrow(x.mean(axes, np.float64), scale), narrow(x.var(axes, np.float64), scale)
            running = batch[0], batch[1] * (count / max(count - 1, 1))
            if (kept := 1 - exponential_avg_factor) != 0:
                running = kept * mean + (1 - kept) * running[0], kept * variance + (1 - kept) * running[1]
            mean, variance = batch
        factor, _ = batch_norm_terms(scale, offset, mean, variance, epsilon)
        centre, factor, shift = (_per_channel(values, x, data_format) for values in (mean, factor, offset))
        return narrow((x - centre) * factor + shift, given), *running, mean, variance, np.zeros((), scale.dtype)

    return compute


@op("BatchNormWithGlobalNormalization")
def old_batch_norm(*, variance_epsilon: float, scale_after_normalization: bool) -> Compute:
    normalise = fused_batch_norm(epsilon=variance_epsilon, is_training=False)

    def compute(x: Array, mean: Array, variance: Array, offset: Array, scale: Array) -> Array:
        scale = scale if scale_after_normalization else np.ones_like(scale)
        return normalise(x, *map(widen, (scale, offset, mean, variance)))[0]  # type: ignore[no-any-return]

    return compute


@plain_op("LRN")
def local_response_norm(
    given: Array,
    *,
    depth_radius: int = 5,
    bias: float = 1.0,
    alpha: float = 1.0,
    beta: float = 0.5,
    is_even: bool = False,
) -> Array:
    """A window that `is_even` takes one channel more after its centre."""
    x = widen(given)
    squares, total = x * x, x * x
    for shift in range(1, min(depth_radius + 1, x.shape[-1])):
        total[..., shift:] += squares[..., :-shift]
        total[..., :-shift] += squares[..., shift:]
    if is_even:
        total[..., : -depth_radius - 1] += squares[..., depth_radius + 1 :]
    return narrow(x / (bias + alpha * total) ** beta, given)


def _shifted(logits: Array) -> Array:
    x = widen(logits)
    require(x.ndim, "its input must have rank 1 or more")
    return x - x.max(-1, keepdims=True, initial=-np.inf)  # type: ignore[no-any-return]


@plain_op("_Normalised")
def normalised(given: Array, axis: Array, *, epsilon: float, centres: bool) -> Array:
    """Divide by the root mean square along some axes. A layer norm `centres` first, by taking off the mean."""
    x, axes = given.astype(np.float64), reduction_axes(axis, given.ndim)
    count = math.prod(x.shape[each] for each in axes)
    x = x - x.sum(axes, keepdims=True) / count if centres else x
    return np.asarray(x / np.sqrt((x * x).sum(axes, keepdims=True) / count + epsilon), given.dtype)


@plain_op("Softmax")
def _softmax(logits: Array) -> Array:
    powers = np.exp(_shifted(logits))
    return narrow(powers / powers.sum(-1, keepdims=True), logits)


@plain_op("LogSoftmax")
def _log_softmax(logits: Array) -> Array:
    """The largest logit's own 1 is kept out of the sum, where it would round the others away."""
    x = _shifted(logits)
    ties = np.count_nonzero(x == 0, -1, keepdims=True) - 1
    return narrow(x - np.log1p(np.exp(x).sum(-1, keepdims=True, where=x != 0) + narrow(ties, x)), logits)


@plain_op("SoftmaxCrossEntropyWithLogits", returns="loss:T backprop:T")
def _cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    scores, wanted = np.broadcast_arrays(widen(logits), widen(labels))
    require(scores.ndim == 2, "the logits and the labels must broadcast to a matrix")
    logs = _log_softmax(scores)
    return narrow(-(wanted * logs).sum(1), logits), narrow(np.exp(logs) - wanted, logits)


@plain_op("SparseSoftmaxCrossEntropyWithLogits", returns="loss:T backprop:T")
def _sparse_cross_entropy(logits: Array, labels: Array) -> tuple[Array, Array]:
    require(logits.ndim == 2 and labels.shape == logits.shape[:1], "it needs a label for each row of logits")
    check_indices(labels, logits.shape[1])
    logs, right = _log_softmax(widen(logits)), (np.arange(len(labels)), labels)
    gradient = np.exp(logs)
    gradient[right] -= 1
    return narrow(-logs[right], logits), narrow(gradient, logits)
