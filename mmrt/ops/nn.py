"""Convolution, pooling and normalisation."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import integers, is_integer, narrow, widen
from mmrt.ops.registry import Compute, op, plain, require
from mmrt.ops.windows import Pads, Sizes, Sliding


def _taps(sliding: Sliding, padded: Array, window: Sizes, outputs: Sizes) -> Iterator[tuple[Sizes, Array]]:
    """Yield each position in the window, with a view of the input elements that it meets."""
    for tap in np.ndindex(window):
        steps = zip(tap, sliding.dilations, sliding.strides, outputs, strict=True)
        yield tap, padded[(slice(None), *(slice(t * d, t * d + n * s, s) for t, d, s, n in steps))]


def _pad(x: Array, pads: Pads, value: Any = 0) -> Array:
    return np.pad(x, ((0, 0), *pads, (0, 0)), constant_values=value) if any(map(any, pads)) else x


def _convolution(sliding: Sliding, depthwise: bool) -> Compute:
    def compute(given: Array, filters: Array) -> Array:
        x, w = widen(sliding.to_channels_last(given)), widen(filters)
        require(w.ndim == x.ndim and w.size, f"{list(w.shape)} is not the shape of a filter")
        depth, channels = w.shape[-2], x.shape[-1]
        if depthwise:  # one group for each channel
            require(depth == channels, f"the input has {channels} channels, but the filter takes {depth}")
            w = w.reshape(*w.shape[:-2], 1, -1)
        depth, count = w.shape[-2:]
        groups = channels // depth
        require(
            groups and channels % depth == 0 and count % groups == 0,
            f"the input has {channels} channels, but the filter takes {depth}",
        )
        outputs, pads = sliding.fit(x.shape[1:-1], w.shape[:-2])
        result = np.zeros((len(x), *outputs, groups, count // groups), x.dtype)
        for tap, part in _taps(sliding, _pad(x, pads), w.shape[:-2], outputs):
            if depth == 1:
                result += part[..., None] * w[tap].reshape(groups, -1)
            else:
                rows = part.reshape(-1, groups, depth).swapaxes(0, 1)
                result += (rows @ w[tap].reshape(depth, groups, -1).swapaxes(0, 1)).swapaxes(0, 1).reshape(result.shape)
        return narrow(sliding.from_channels_last(result.reshape(len(x), *outputs, count)), given)

    return compute


@op("Conv2D")
def conv_2d(
    *, strides: Sizes, padding: str, dilations: Sizes = (), explicit_paddings: Sizes = (), data_format: str = "NHWC"
) -> Compute:
    return _convolution(Sliding(data_format, padding, strides, dilations, explicit_paddings), False)


@op("Conv3D")
def conv_3d(*, strides: Sizes, padding: str, dilations: Sizes = (), data_format: str = "NDHWC") -> Compute:
    return _convolution(Sliding(data_format, padding, strides, dilations), False)


@op("DepthwiseConv2dNative")
def depthwise_conv_2d(
    *, strides: Sizes, padding: str, dilations: Sizes = (), explicit_paddings: Sizes = (), data_format: str = "NHWC"
) -> Compute:
    return _convolution(Sliding(data_format, padding, strides, dilations, explicit_paddings), True)


@op("Conv2DBackpropInput")
def conv_2d_transpose(
    *, strides: Sizes, padding: str, dilations: Sizes = (), explicit_paddings: Sizes = (), data_format: str = "NHWC"
) -> Compute:
    sliding = Sliding(data_format, padding, strides, dilations, explicit_paddings)

    def compute(input_sizes: Array, filters: Array, given: Array) -> Array:
        y, w, sizes = widen(sliding.to_channels_last(given)), widen(filters), integers(input_sizes)
        spatial = tuple(sizes if len(sizes) == 2 else sizes[2:] if sliding.channels_first else sizes[1:3])
        require(len(sizes) == 2 or sizes[1 if sliding.channels_first else 3] == w.shape[2], "groups are not handled")
        outputs, pads = sliding.fit(spatial, w.shape[:2])
        require(y.shape[1:] == (*outputs, w.shape[3]), f"{list(given.shape)} is not a convolution of {sizes}")
        padded = np.zeros((len(y), *(n + sum(pad) for n, pad in zip(spatial, pads, strict=True)), w.shape[2]), y.dtype)
        for tap, part in _taps(sliding, padded, w.shape[:2], outputs):
            part += np.tensordot(y, w[tap], (3, 1))
        (top, _), (left, _) = pads
        return narrow(sliding.from_channels_last(padded[:, top : top + spatial[0], left : left + spatial[1]]), given)

    return compute


def _pooling(sliding: Sliding, ksize: Sizes, average: bool) -> Compute:
    window = sliding.spatial("ksize", ksize)

    def fold(x: Array, combine: np.ufunc, neutral: Any) -> Array:
        outputs, pads = sliding.fit(x.shape[1:-1], window)
        result = np.full((len(x), *outputs, x.shape[-1]), neutral, x.dtype)
        for _, part in _taps(sliding, _pad(x, pads, neutral), window, outputs):
            combine(result, part, out=result)
        return result

    def compute(given: Array) -> Array:
        x = widen(sliding.to_channels_last(given))
        if average:  # padding does not count towards the mean
            result = fold(x, np.add, 0) / fold(np.ones((1, *x.shape[1:-1], 1), x.dtype), np.add, 0)
        else:
            result = fold(x, np.maximum, np.iinfo(x.dtype).min if is_integer(x) else -np.inf)
        return narrow(sliding.from_channels_last(result), given)

    return compute


@op("MaxPool")
def max_pool(
    *, ksize: Sizes, strides: Sizes, padding: str, explicit_paddings: Sizes = (), data_format: str = "NHWC"
) -> Compute:
    return _pooling(Sliding(data_format, padding, strides, (), explicit_paddings), ksize, False)


@op("AvgPool")
def avg_pool(*, ksize: Sizes, strides: Sizes, padding: str, data_format: str = "NHWC") -> Compute:
    return _pooling(Sliding(data_format, padding, strides), ksize, True)


@op("MaxPool3D")
def max_pool_3d(*, ksize: Sizes, strides: Sizes, padding: str, data_format: str = "NDHWC") -> Compute:
    return _pooling(Sliding(data_format, padding, strides), ksize, False)


@op("AvgPool3D")
def avg_pool_3d(*, ksize: Sizes, strides: Sizes, padding: str, data_format: str = "NDHWC") -> Compute:
    return _pooling(Sliding(data_format, padding, strides), ksize, True)


def _per_channel(values: Array, x: Array, data_format: str) -> Array:
    axis = 1 if data_format.startswith("NC") else x.ndim - 1
    require(x.ndim >= 2, f"its input must have rank 2 or more, not shape {list(x.shape)}")
    require(values.shape == (x.shape[axis],), f"{list(values.shape)} values do not match {x.shape[axis]} channels")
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


@op("LRN")
def local_response_norm(*, depth_radius: int = 5, bias: float = 1.0, alpha: float = 1.0, beta: float = 0.5) -> Compute:
    def compute(given: Array) -> Array:
        x = widen(given)
        squares, total = x * x, x * x
        for shift in range(1, min(depth_radius + 1, x.shape[-1])):
            total[..., shift:] += squares[..., :-shift]
            total[..., :-shift] += squares[..., shift:]
        return narrow(x / (bias + alpha * total) ** beta, given)

    return compute


def _shifted(logits: Array) -> Array:
    x = widen(logits)
    require(x.ndim, "its input must have rank 1 or more")
    return x - x.max(-1, keepdims=True, initial=-np.inf)  # type: ignore[no-any-return]


def _softmax(logits: Array) -> Array:
    powers = np.exp(_shifted(logits))
    return narrow(powers / powers.sum(-1, keepdims=True), logits)


def _log_softmax(logits: Array) -> Array:
    x = _shifted(logits)
    return narrow(x - np.log(np.exp(x).sum(-1, keepdims=True)), logits)


plain("Softmax", _softmax)
plain("LogSoftmax", _log_softmax)
