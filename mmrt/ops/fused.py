"""The ops into which TensorFlow's optimisers merge a product and what comes before or after it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt.dtypes import Array
from mmrt.errors import UnimplementedError
from mmrt.ops.registry import Compute, Rewrite, op, require
from mmrt.ops.windows import Sizes

Link = tuple[Rewrite, int]  # an op of a chain, and how many of the chain's further inputs it takes


class Chain:
    """The kernel of ops in a row, each of which takes the result of the one before. `passes.splitting` unchains it."""

    def __init__(self, *links: Link) -> None:
        self.links = links

    def with_operands(self, operands: Sequence[Any]) -> Iterator[tuple[Rewrite, Sequence[Any]]]:
        """Share out the inputs after the first among the ops."""
        require(len(operands) == sum(count for _, count in self.links), "its inputs do not suit the ops that it fuses")
        for kernel, count in self.links:
            yield kernel, operands[:count]
            operands = operands[count:]

    def __call__(self, x: Array, *operands: Array) -> Array:
        for kernel, own in self.with_operands(operands):
            returned = kernel(x, *own)
            x = returned[0] if isinstance(returned, tuple) else returned
        return x


def _post_ops(names: Sequence[str], data_format: str, epsilon: float, alpha: float) -> list[Link]:
    known: dict[str, tuple[dict[str, Any], int]] = {
        **{name: ({}, 0) for name in ("Relu", "Relu6", "Elu", "Tanh", "Sigmoid")},
        "LeakyRelu": ({"alpha": alpha}, 0),
        "Add": ({}, 1),
        "BiasAdd": ({"data_format": data_format}, 1),
        "FusedBatchNorm": ({"data_format": data_format, "epsilon": epsilon, "is_training": False}, 4),
    }
    if not all(name in known for name in names):
        raise UnimplementedError(f"its fused_ops {list(names)} are not handled")
    return [(Rewrite(name, **known[name][0]), known[name][1]) for name in names]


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
    product = Rewrite("MatMul", transpose_a=transpose_a, transpose_b=transpose_b)
    return Chain((product, 1), *_post_ops(fused_ops, "NHWC", epsilon, leakyrelu_alpha))


@op("_FusedConv2D")
def fused_conv_2d(
    *,
    num_args: int,
    strides: Sizes,
    padding: str,
    num_host_args: int = 0,
    explicit_paddings: Sizes = (),
    dilations: Sizes = (),
    data_format: str = "NHWC",
    filter_format: str = "HWIO",
    fused_ops: tuple[str, ...] = (),
    epsilon: float = 1e-4,
    leakyrelu_alpha: float = 0.2,
) -> Compute:
    if num_host_args or filter_format != "HWIO":
        raise UnimplementedError("a convolution of quantised values is not handled")
    window = {"strides": strides, "padding": padding, "explicit_paddings": explicit_paddings, "dilations": dilations}
    product = Rewrite("Conv2D", data_format=data_format, **window)
    return Chain((product, 1), *_post_ops(fused_ops, data_format, epsilon, leakyrelu_alpha))


@op("FusedPadConv2D")
def fused_pad_conv_2d(*, mode: str, strides: Sizes, padding: str) -> Chain:
    return Chain((Rewrite("MirrorPad", mode=mode), 1), (Rewrite("Conv2D", strides=strides, padding=padding), 1))


@op("FusedResizeAndPadConv2D")
def fused_resize_and_pad_conv_2d(
    *, mode: str, strides: Sizes, padding: str, resize_align_corners: bool = False, T: Any = np.float32
) -> Compute:
    links = [(Rewrite("ResizeBilinear", align_corners=resize_align_corners), 1)]  # which always gives float32
    if dtypes.lookup(T) is not dtypes.FLOAT32:
        links.append((Rewrite("Cast", DstT=dtypes.lookup(T)), 0))
    return Chain(*links, *fused_pad_conv_2d(mode=mode, strides=strides, padding=padding).links)
