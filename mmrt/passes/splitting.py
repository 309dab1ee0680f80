"""The pass that splits a compound op into simpler ones, which run natively and fuse with their neighbours.

The compound node stays for its other outputs, and is pruned if nothing reads them.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt.errors import Error
from mmrt.graph.node import Node, Ref
from mmrt.ops import registry
from mmrt.passes.builder import Deps
from mmrt.passes.folding import Folding


class _Parts:
    """Adds the nodes that stand for the first output of `whole`."""

    def __init__(self, folding: Folding, whole: Node, deps: Deps) -> None:
        self.folding, self.builder, self.whole, self.deps = folding, folding.builder, whole, deps
        self.count = 0

    def constant(self, value: Any, dtype: type) -> Ref:
        self.count += 1
        ref = f"{self.whole.name}#constant{self.count}", 0
        self.builder.constants[ref] = np.array(value, dtype)
        self.builder.constants[ref].flags.writeable = False
        return ref

    def add(self, op: str, *inputs: Ref, **attrs: Any) -> Ref:
        self.count += 1
        name = f"{self.whole.name}#{op}{self.count}"
        result = self.builder.add(name, op, inputs, {"T": dtypes.FLOAT32, **attrs}, self.deps)
        self.deps = self.builder.deps_of(result)
        return result

    def give(self, result: Ref) -> None:
        self.builder.aliases[self.whole.name, 0], self.builder.deps[self.whole.name, 0] = result, self.deps


def _batch_norm(parts: _Parts, x: Ref, scale: Ref, offset: Ref, _mean: Ref, _variance: Ref) -> None:
    """In training mode, it normalises by the batch's own mean and variance."""
    attrs, add = parts.whole.attrs, parts.add
    if not attrs.get("is_training", True):
        return parts.folding.split_batch_norm(parts.whole, parts.deps)
    layout = attrs.get("data_format", "NHWC")
    axes = parts.constant([axis for axis, letter in enumerate(layout) if letter != "C"], np.int32)
    if not layout.endswith("C"):
        shape = parts.constant([-1 if letter == "C" else 1 for letter in layout], np.int32)
        scale, offset = add("Reshape", scale, shape), add("Reshape", offset, shape)
    mean = add("Mean", x, axes, keep_dims=True)
    variance = add("Mean", add("SquaredDifference", x, mean), axes, keep_dims=True)
    spread = add("Sqrt", add("AddV2", variance, parts.constant(attrs.get("epsilon", 1e-4), np.float32)))
    factor = add("RealDiv", scale, spread)
    return parts.give(add("AddV2", add("Mul", add("Sub", x, mean), factor), offset))


def _old_batch_norm(parts: _Parts, x: Ref, mean: Ref, variance: Ref, offset: Ref, scale: Ref) -> None:
    attrs = parts.whole.attrs
    if not attrs["scale_after_normalization"]:
        if (known := parts.builder.constants.get(mean)) is None:
            return
        scale = parts.constant(np.ones(known.shape), np.float32)
    modern = {"T": dtypes.FLOAT32, "epsilon": attrs["variance_epsilon"], "is_training": False}
    node = Node(parts.whole.name, "FusedBatchNorm", (x, scale, offset, mean, variance), modern)
    parts.folding.split_batch_norm(node, parts.deps)


def _pad_and_convolve(parts: _Parts, x: Ref, paddings: Ref, filters: Ref) -> None:
    attrs, known = parts.whole.attrs, parts.builder.constants.get(paddings)
    if known is None or known.shape != (4, 2) or known.any():
        x = parts.add("MirrorPad", x, paddings, mode=attrs["mode"])
    parts.give(parts.add("Conv2D", x, filters, strides=attrs["strides"], padding=attrs["padding"]))


def _resize_pad_and_convolve(parts: _Parts, x: Ref, size: Ref, paddings: Ref, filters: Ref) -> None:
    resized = parts.add("ResizeBilinear", x, size, align_corners=parts.whole.attrs.get("resize_align_corners", False))
    _pad_and_convolve(parts, resized, paddings, filters)


_SPLITS: dict[str, tuple[Any, int]] = {  # how to split each op, and how many inputs it has
    **dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), (_batch_norm, 5)),
    "BatchNormWithGlobalNormalization": (_old_batch_norm, 5),
    "FusedPadConv2D": (_pad_and_convolve, 3),
    "FusedResizeAndPadConv2D": (_resize_pad_and_convolve, 4),
}


def split(folding: Folding, node: Node, deps: Deps) -> None:
    """Split a node that the builder has, if it is compound and in float32."""
    how, count = _SPLITS.get(node.op, (None, None))
    is_fed = (node.name, 0) in folding.builder.aliases
    if how is None or is_fed or len(node.inputs) != count or node.attrs.get("T") is not dtypes.FLOAT32:
        return
    try:
        registry.create_kernel(node)  # vets the attributes
        how(_Parts(folding, node, deps), *node.inputs)
    except (Error, TypeError, ValueError):
        pass  # the node reports its mistake if it is ever run
