"""Layer, RMS and group norms, which graphs spell out in a dozen ops."""

from __future__ import annotations

import math

import numpy as np

from mmrt import dtypes
from mmrt.graph.node import Node, Ref
from mmrt.passes.builder import GraphBuilder
from mmrt.passes.identities.common import (
    ADDS,
    DIVISIONS,
    RESHAPES,
    Simpler,
    added,
    fits_into,
    instead,
    maker,
    number_of,
    rule,
    sizes_of,
)
from mmrt.passes.sizes import reshape_target

_LEAST_EPSILON = float(np.finfo(np.float32).smallest_normal)  # native steps would take a smaller one for 0


def _inputs(builder: GraphBuilder, ref: Ref, *ops: str) -> tuple[Ref, ...]:
    """Return the inputs of the node that gives a tensor, or nothing if that has none of these ops."""
    node = maker(builder, ref, *ops)
    return node.inputs if node else ()


def _either_way(inputs: tuple[Ref, ...]) -> list[tuple[Ref, ...]]:
    return [inputs, inputs[::-1]] if inputs else []


def _averaged(builder: GraphBuilder, ref: Ref) -> tuple[Ref, ...]:
    """Return a float32 tensor and some constant axes, if `ref` is its mean along those and keeps them."""
    mean = maker(builder, ref, "Mean")
    if not (mean and mean.attrs.get("keep_dims") and builder.dtypes.is_float32(mean)):
        return ()
    axes = builder.constants.get(mean.inputs[1])
    return mean.inputs if axes is not None and axes.size else ()


def _squared(builder: GraphBuilder, ref: Ref) -> tuple[Ref, ...]:
    """Return the tensor of which `ref` is the square, or the two of which it is the squared difference."""
    if len(set(factors := _inputs(builder, ref, "Square", "Mul"))) == 1:
        return factors[:1]
    if (power := _inputs(builder, ref, "Pow")) and number_of(builder, power[1]) == 2:
        return power[:1]
    return _inputs(builder, ref, "SquaredDifference")


def _centred(builder: GraphBuilder, terms: tuple[Ref, ...], axes: Ref) -> Ref | None:
    """Return the tensor, if `terms` are that and its mean, or are their difference."""
    terms = _inputs(builder, terms[0], "Sub") if len(terms) == 1 else terms
    return terms[0] if terms and _averaged(builder, terms[1]) == (terms[0], axes) else None


def _mean_square(builder: GraphBuilder, ref: Ref) -> tuple[Ref, Ref, bool] | None:
    """Return a tensor and axes, if `ref` is its mean square along those; and whether that is about the mean.

    Keras takes a variance as `max(mean(x * x) - mean(x) ** 2, 0)`.
    """
    floored = _inputs(builder, ref, "Maximum")
    parts = _inputs(builder, floored[0], "Sub") if floored and number_of(builder, floored[1]) == 0 else ()
    mean = _averaged(builder, parts[0] if parts else ref)
    if not (mean and (terms := _squared(builder, mean[0]))):
        return None
    axes = mean[1]
    if parts and [_averaged(builder, each) for each in _squared(builder, parts[1])] != [(*terms, axes)]:
        return None
    if x := _centred(builder, terms, axes):
        return x, axes, True
    return (terms[0], axes, bool(parts)) if len(terms) == 1 else None


def _norm(builder: GraphBuilder, node: Node, spread: Ref) -> Node | None:
    """Return the norm that divides by the root of `spread`, if that is a mean square and an epsilon."""
    for total, other in _either_way(_inputs(builder, spread, *ADDS)):
        epsilon = number_of(builder, other)
        if epsilon is not None and epsilon >= _LEAST_EPSILON and (found := _mean_square(builder, total)):
            x, axes, centres = found
            return instead(node, "_Normalised", x, axes, T=dtypes.FLOAT32, epsilon=epsilon, centres=centres)
    return None


def _norm_by_factor(builder: GraphBuilder, node: Node, factor: Ref) -> Node | None:
    """As `_norm`, where `factor` is the reciprocal of the root."""
    quotient = _inputs(builder, factor, *DIVISIONS)
    root = quotient[1:] if quotient and number_of(builder, quotient[0]) == 1 else _inputs(builder, factor, "Reciprocal")
    spread = _inputs(builder, root[0], "Sqrt") if root else _inputs(builder, factor, "Rsqrt")
    return _norm(builder, node, spread[0]) if spread else None


def _applies_to(builder: GraphBuilder, norm: Node | None, value: Ref) -> bool:
    """Say whether `value` is what the norm divides."""
    if norm is None:
        return False
    x, axes = norm.inputs
    return x == (_centred(builder, (value,), axes) if norm.attrs["centres"] else value)


@rule("Mul")
def _product(builder: GraphBuilder, node: Node) -> Simpler:
    for value, factor in _either_way(node.inputs):
        if _applies_to(builder, norm := _norm_by_factor(builder, node, factor), value):
            return norm
    return None


@rule(" ".join(DIVISIONS))
def _quotient(builder: GraphBuilder, node: Node) -> Simpler:
    spread = _inputs(builder, node.inputs[1], "Sqrt")
    norm = _norm(builder, node, spread[0]) if spread else None
    return norm if _applies_to(builder, norm, node.inputs[0]) else None


def _shift(builder: GraphBuilder, ref: Ref, factor: Ref) -> tuple[Ref, Ref] | None:
    """Return the offset and the mean, if `ref` is `offset - mean * factor` or `-mean * factor + offset`."""
    if terms := _inputs(builder, ref, "Sub"):
        means = [mean for mean, other in _either_way(_inputs(builder, terms[1], "Mul")) if other == factor]
        return (terms[0], means[0]) if means else None
    for offset, product in _either_way(_inputs(builder, ref, *ADDS)):
        for negated, other in _either_way(_inputs(builder, product, "Mul")):
            if other == factor and (mean := _inputs(builder, negated, "Neg")):
                return offset, mean[0]
    return None


@rule(" ".join(ADDS))
def _scaled_and_shifted(builder: GraphBuilder, node: Node) -> Simpler:
    """TensorFlow and Keras write `x * factor + (offset - mean * factor)`, with the scale inside the factor."""
    for product, other in _either_way(node.inputs):
        for x, factor in _either_way(_inputs(builder, product, "Mul")):
            if not (shift := _shift(builder, other, factor)):
                continue
            offset, mean = shift
            for inverse, scale in _either_way(_inputs(builder, factor, "Mul")):
                norm = _norm_by_factor(builder, node, inverse)
                if norm and norm.attrs["centres"] and norm.inputs == _averaged(builder, mean) and norm.inputs[0] == x:
                    normalised = added(builder, node, norm.op, *norm.inputs, **norm.attrs)
                    return instead(node, node.op, added(builder, node, "Mul", normalised, scale), offset)
    return None


def _without(builder: GraphBuilder, ref: Ref, neutral: float, *ops: str) -> Ref:
    """Go back past an op whose second input is a constant that changes nothing."""
    inputs = _inputs(builder, ref, *ops)
    values = builder.constants.get(inputs[1]) if inputs else None
    if values is None or (values != neutral).any():
        return ref
    return inputs[0] if fits_into(values.shape, builder.shapes.sizes(inputs[0]) or ()) else ref


def group_norm(builder: GraphBuilder, node: Node) -> Node | None:
    """Restate a reshape that ends one of torch's group norms, which make a row of each group's channels and pixels.

    With the pixels apart, the image can stay channels-last.
    """
    norm = maker(builder, _without(builder, _without(builder, node.inputs[0], 0, *ADDS), 1, "Mul"), "_Normalised")
    if not (norm and (flattened := _inputs(builder, norm.inputs[0], *RESHAPES))):
        return None
    x, axes = flattened[0], builder.constants[norm.inputs[1]].ravel().tolist()
    sizes, in_rows = (builder.shapes.sizes(ref) or () for ref in (x, norm.inputs[0]))
    if len(sizes) < 3 or len(in_rows) != 3:
        return None
    (batch, channels, *pixels), (rows, groups, _) = sizes, in_rows
    is_restored = sizes_of(builder, (node.name, 0)) == [batch, channels, *pixels]
    if not (is_restored and rows == batch and axes in ([2], [-1]) and channels % groups == 0):
        return None

    def reshaped(source: Ref, channel_sizes: list[int]) -> Node:
        if math.prod(pixels) > 0 and (target := reshape_target([batch], [batch, *channel_sizes, *pixels])):
            return instead(node, "onnx.Reshape", source, builder.integers(target))
        shape, first = added(builder, node, "Shape", x, out_type=dtypes.BY_NAME["int64"]), builder.integers(0)
        before, after = (
            added(builder, node, "GatherV2", shape, builder.integers(places), first)
            for places in ([0], range(2, 2 + len(pixels)))
        )
        sizes = added(builder, node, "ConcatV2", before, builder.integers(channel_sizes), after, first)
        return instead(node, "Reshape", source, sizes)

    split = reshaped(x, [groups, channels // groups])
    grouped, within = added(builder, node, split.op, *split.inputs), builder.integers(range(2, 3 + len(pixels)))
    return reshaped(added(builder, node, norm.op, grouped, within, **norm.attrs), [channels])
