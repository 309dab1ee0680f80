"""The ops on images that ONNX Runtime's optimisers write."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mmrt.frontends.onnx.building import Value, cast, constant, emit, emit_all, widened
from mmrt.frontends.onnx.rules import rule
from mmrt.frontends.onnx.rules.elementwise import clip, gelu, hard_sigmoid, leaky_relu
from mmrt.frontends.onnx.rules.image_norms import group_norm
from mmrt.frontends.onnx.rules.windows import conv, to_channels_first, to_channels_last
from mmrt.ops.registry import check_choice
from mmrt.ops.windows import Sizes

_ACTIVATIONS: dict[str, Callable[..., Value]] = {  # each takes a tensor, and then the node's `activation_params`
    "": lambda x: x,
    **{name: partial(emit, name) for name in ("Relu", "Tanh", "Sigmoid")},
    "LeakyRelu": lambda x, alpha: leaky_relu(x, alpha=alpha),
    "Clip": lambda x, low, high: clip(x, min=low, max=high),
    "HardSigmoid": lambda x, alpha, beta: hard_sigmoid(x, alpha=alpha, beta=beta),
    "HardSwish": lambda x, alpha=1 / 6, beta=0.5: x * hard_sigmoid(x, alpha=alpha, beta=beta),
}


def _fused_conv(
    layouts: tuple[bool, bool],
    x: Value,
    w: Value,
    bias: Value | None = None,
    residual: Value | None = None,
    *,
    activation: str = "",
    activation_params: tuple[float, ...] = (),
    auto_pad: str = "NOTSET",
    dilations: Sizes = (),
    group: int = 1,
    kernel_shape: Sizes = (),
    pads: Sizes = (),
    strides: Sizes = (),
) -> Value:
    """`layouts` says whether the images have their channels last, and whether the weights do."""
    rank = (w.rank or x.rank or 4) - 2
    x, w = (to_channels_first(each, rank) if is_last else each for each, is_last in zip((x, w), layouts, strict=True))
    y = conv(
        x,
        w,
        bias,
        auto_pad=auto_pad,
        dilations=dilations,
        group=group,
        kernel_shape=kernel_shape,
        pads=pads,
        strides=strides,
    )
    y = to_channels_last(y, rank) if layouts[0] else y
    activate = _ACTIVATIONS[check_choice("activation", activation, _ACTIVATIONS)]
    return activate(y if residual is None else y + residual, *activation_params)


rule("com.microsoft::FusedConv")(partial(_fused_conv, (False, False)))
rule("com.microsoft::NhwcFusedConv")(partial(_fused_conv, (True, False)))
rule("com.microsoft::NhwcConv")(partial(_fused_conv, (True, True)))


@rule("com.microsoft::GroupNorm")
def activated_group_norm(
    given: Value,
    scale: Value,
    bias: Value,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Value:
    """An `activation` of 1 is SiLU."""
    x = widened(to_channels_first(given, 2) if channels_last else given)
    y = group_norm(x, scale, bias, num_groups=groups, epsilon=epsilon)
    y = cast(y * emit("Sigmoid", y) if activation else y, given.dtype)
    return to_channels_last(y, 2) if channels_last else y


@rule("com.microsoft::SkipGroupNorm")
def skip_group_norm(
    given: Value,
    scale: Value,
    bias: Value,
    skip: Value,
    skip_bias: Value | None = None,
    *,
    activation: int,
    groups: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> list[Value]:
    """Return the result, and the sum that was normalised. The skip may be a vector for each image."""
    x = given if channels_last else to_channels_last(given, 2)
    if skip.rank == 2:
        skip = emit("onnx.Unsqueeze", skip, constant([1, 2]))
    elif not channels_last:
        skip = to_channels_last(skip, 2)
    total = x + skip if skip_bias is None else x + skip + skip_bias
    y = activated_group_norm(total, scale, bias, activation=activation, groups=groups, epsilon=epsilon)
    return [each if channels_last else to_channels_first(each, 2) for each in (y, total)]


@rule("com.microsoft::BiasSplitGelu")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    left, right = emit_all("Split", constant(-1), emit("BiasAdd", x, bias), num_split=2)
    return left * gelu(right)


@rule("com.microsoft::BiasAdd")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return emit("BiasAdd", x, bias) + skip
