"""The ops into which TensorFlow's optimisers merge a product and what comes before or after it."""

from __future__ import annotations

from collections.abc import Sequence

from mmrt.dtypes import Array
from mmrt.errors import UnimplementedError
from mmrt.graph.node import Node
from mmrt.ops.common import narrow
from mmrt.ops.registry import Compute, create_kernel, op, require
from mmrt.ops.windows import Sizes

_OPERANDS = {"BiasAdd": 1, "Add": 1, "FusedBatchNorm": 4}  # that each step takes from the op's further inputs
_ACTIVATIONS = ("Relu", "Relu6", "Elu", "LeakyRelu", "Tanh", "Sigmoid")


def _kernel(name: str, **attrs: object) -> Compute:
    return create_kernel(Node(name, name, (), attrs))


def _followed_by(product: Compute, names: Sequence[str], data_format: str, epsilon: float, alpha: float) -> Compute:
    if not all(name in _OPERANDS or name in _ACTIVATIONS for name in names):
        raise UnimplementedError(f"its fused_ops {list(names)} are not handled")
    attrs: dict[str, dict[str, object]] = {
        "BiasAdd": {"data_format": data_format},
        "FusedBatchNorm": {"data_format": data_format, "epsilon": epsilon, "is_training": False},
        "LeakyRelu": {"alpha": alpha},
    }
    steps = [(_kernel(name, **attrs.get(name, {})), _OPERANDS.get(name, 0)) for name in names]

    def compute(a: Array, b: Array, *operands: Array) -> Array:
        require(len(operands) == sum(count for _, count in steps), "its inputs do not suit its fused_ops")
        result: Array = product(a, b)
        for step, count in steps:
            returned, operands = step(result, *operands[:count]), operands[count:]
            result = returned[0] if isinstance(returned, tuple) else returned
        return result

    return compute


@op("_FusedMatMul")
def fused_mat_mul(
    *,
    num_args: int,
    transpose_a: bool = False,
    transpose_b: bool = False,
    fused_ops: tuple[str, ...] = (),
    epsilon: float = 1e-4,
    leakyrelu_alpha: float = 0.2,
) -> Compute:
    product = _kernel("MatMul", transpose_a=transpose_a, transpose_b=transpose_b)
    return _followed_by(product, fused_ops, "NHWC", epsilon, leakyrelu_alpha)


@op("_FusedConv2D")
def fused_conv_2d(
    *,
    num_args: int,
    strides: Sizes,
    padding: str,
    num_host_args: int = 0,
    explicit_paddings: Sizes = (),
    data_format: str = "NHWC",
    filter_format: str = "HWIO",
    dilations: Sizes = (),
    fused_ops: tuple[str, ...] = (),
    epsilon: float = 1e-4,
    leakyrelu_alpha: float = 0.2,
) -> Compute:
    if num_host_args or filter_format != "HWIO":
        raise UnimplementedError("a convolution of quantised values is not handled")
    window = {"strides": strides, "padding": padding, "explicit_paddings": explicit_paddings, "dilations": dilations}
    product = _kernel("Conv2D", data_format=data_format, **window)
    return _followed_by(product, fused_ops, data_format, epsilon, leakyrelu_alpha)


@op("FusedPadConv2D")
def fused_pad_conv_2d(*, mode: str, strides: Sizes, padding: str) -> Compute:
    pad, convolve = _kernel("MirrorPad", mode=mode), _kernel("Conv2D", strides=strides, padding=padding)
    return lambda x, paddings, filters: convolve(pad(x, paddings), filters)


@op("FusedResizeAndPadConv2D")
def fused_resize_and_pad_conv_2d(
    *, mode: str, strides: Sizes, padding: str, resize_align_corners: bool = False
) -> Compute:
    resize = _kernel("ResizeBilinear", align_corners=resize_align_corners)
    rest = fused_pad_conv_2d(mode=mode, strides=strides, padding=padding)
    return lambda x, size, paddings, filters: rest(narrow(resize(x, size), x), paddings, filters)
