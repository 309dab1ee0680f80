"""The norms of images, which have their parameters per channel."""

from __future__ import annotations

from mmrt.frontends.onnx.building import (
    FLOAT64,
    Value,
    axes_from,
    cast,
    constant,
    emit,
    shape_of,
    swapped,
    widened,
)
from mmrt.frontends.onnx.model import dtype_of
from mmrt.frontends.onnx.rules import rule
from mmrt.frontends.onnx.rules.normalising import inverse_root_mean_square
from mmrt.frontends.onnx.rules.reductions import reduced
from mmrt.frontends.onnx.rules.windows import to_channels_first, to_channels_last
from mmrt.ops.registry import require


def _on_last_axis(op: str, x: Value, *others: Value, **attrs: object) -> Value:
    """Apply to the channels an op that works along the last axis."""
    if x.rank is None or x.rank < 2:
        return swapped(emit(op, swapped(x, 1), *others, **attrs), 1)
    return to_channels_first(emit(op, to_channels_last(x, x.rank - 2), *others, **attrs), x.rank - 2)


def _per_channel(values: Value, x: Value) -> Value:
    """Return a vector in the dtype of `x`, and in the shape that broadcasts along its second axis."""
    if x.rank is not None:
        shape = constant([-1, *[1] * (x.rank - 2)])
    else:
        shape = emit("ConcatV2", constant([-1]), emit("OnesLike", axes_from(x, 2)), constant(0))
    return emit("Reshape", cast(values, x.dtype), shape)


@rule("BatchNormalization")
def batch_norm(
    given: Value,
    scale: Value,
    bias: Value,
    mean: Value,
    variance: Value,
    *,
    epsilon: float,
    momentum: float,
    spatial: int = 1,
    training_mode: int = 0,
    is_test: int = 1,
    outputs: tuple[bool, ...],
) -> list[Value]:
    """In training, also return the running mean and variance, and the batch's own. More outputs once meant training."""
    x, statistics = widened(given), []
    terms = [cast(each, x.dtype) for each in (scale, bias, mean, variance)]
    if is_flat := not spatial or x.rank == 1:  # each element of an image is a channel
        x, terms = emit("onnx.Flatten", x, axis=1), [emit("Reshape", each, constant([-1])) for each in terms]
    if training_mode or any(outputs[1:]):
        axes = emit("ConcatV2", constant([0]), axes_from(x, 2), constant(0))
        centred = x - reduced("Mean", x, axes)
        own = [emit("Mean", each, axes) for each in (x, emit("Square", centred))]
        running = [old * momentum + new * (1 - momentum) for old, new in zip(terms[2:], own, strict=True)]
        terms[2:], statistics = own, [cast(each, mean.dtype) for each in (*running, *own)]
    y = cast(_on_last_axis("FusedBatchNorm", x, *terms, epsilon=epsilon, is_training=False), given.dtype)
    return [emit("Reshape", y, shape_of(given)) if is_flat else y, *statistics]


def _standardised(x: Value, epsilon: float) -> Value:
    """Give all the axes from the third on a mean of 0 and a variance of 1."""
    axes = axes_from(x, 2)
    centred = x - reduced("Mean", x, axes)
    return centred * inverse_root_mean_square(centred, axes, epsilon)


@rule("InstanceNormalization")
def instance_norm(given: Value, scale: Value, bias: Value, *, epsilon: float) -> Value:
    x = widened(given)
    return cast(_standardised(x, epsilon) * _per_channel(scale, x) + _per_channel(bias, x), given.dtype)


@rule("GroupNormalization")
def group_norm(
    given: Value, scale: Value, bias: Value, *, num_groups: int, epsilon: float, stash_type: int = 1, opset: int = 21
) -> Value:
    """Before opset 21, the scale and the bias have a value for each group."""
    require(num_groups > 0, f"num_groups is {num_groups}, which is not positive")
    x = cast(given, FLOAT64) if dtype_of(stash_type) is FLOAT64 else widened(given)
    # The spatial axes stay as they are, so that the image can stay channels-last.
    batch, spatial = (emit("onnx.Gather", shape_of(x), axes, axis=0) for axes in (constant([0]), axes_from(x, 2)))
    y = _standardised(
        emit("Reshape", x, emit("ConcatV2", batch, constant([num_groups, -1]), spatial, constant(0))), epsilon
    )
    if opset >= 21:
        y = emit("Reshape", y, shape_of(x))
    y = cast(y * _per_channel(scale, y) + _per_channel(bias, y), given.dtype)
    return y if opset >= 21 else emit("Reshape", y, shape_of(x))


@rule("LRN")
def local_response_norm(x: Value, *, size: int, alpha: float, beta: float, bias: float) -> Value:
    require(size > 0, f"size is {size}, which is not positive")
    window = {"depth_radius": (size - 1) // 2, "is_even": size % 2 == 0}
    return _on_last_axis("LRN", x, alpha=alpha / size, beta=beta, bias=bias, **window)
