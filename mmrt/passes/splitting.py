"""The pass that splits a compound op into simpler ones, which run natively and fuse with their neighbours.

The compound node stays for its other outputs, and is pruned if nothing reads them.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from mmrt.errors import Error
from mmrt.graph.node import WRITTEN_AS, Node, Ref
from mmrt.ops import registry
from mmrt.ops.nn import batch_norm_terms
from mmrt.passes.builder import Deps, GraphBuilder

# A batch norm's mean is folded into its shift only while that loses at most this many of float32's 24 bits:
_BITS_OF_SPREAD = 8  # of a result that is one standard deviation from the mean
_BITS_OF_OFFSET = 20  # of the result at the mean itself, which thus keeps its sign, and is 0 where it should be


class _Parts:
    """Adds the nodes that stand for the first output of `whole`."""

    def __init__(self, builder: GraphBuilder, whole: Node, deps: Deps) -> None:
        self.builder, self.whole, self.deps = builder, whole, deps
        self.count = 0

    def constant(self, value: Any, dtype: type) -> Ref:
        self.count += 1
        ref = f"{self.whole.name}#constant{self.count}", 0
        self.builder.constants[ref] = np.array(value, dtype)
        self.builder.constants[ref].flags.writeable = False
        return ref

    def add(self, op: str, *inputs: Ref, **attrs: Any) -> Ref:
        """Add a node, split in its turn, whose errors name `whole`."""
        self.count += 1
        kept = {key: self.whole.attrs[key] for key in ("T", WRITTEN_AS) if key in self.whole.attrs}
        node = Node(f"{self.whole.name}#{op}{self.count}", op, inputs, {WRITTEN_AS: self.whole.op, **kept, **attrs})
        result = self.builder.add(node.name, op, inputs, node.attrs, self.deps)
        split(self.builder, node, self.deps)
        self.deps = self.builder.deps_of(result)
        return self.builder.resolve(result)

    def give(self, result: Ref) -> None:
        self.builder.aliases[self.whole.name, 0], self.builder.deps[self.whole.name, 0] = result, self.deps


def _fixed_batch_norm(parts: _Parts, x: Ref, terms: list[Ref], epsilon: float, layout: str) -> None:
    """With a constant scale, offset, mean and variance, it is a product and sums, which are a GEMM's post-ops."""
    known = [parts.builder.constants.get(ref) for ref in terms]
    if any(term is None or term.ndim != 1 for term in known):
        return
    scale, offset, mean, variance = np.array(known, np.float32)
    factor, shift = batch_norm_terms(scale, offset, mean, variance, float(epsilon))
    most = np.minimum(abs(scale) * 2**_BITS_OF_SPREAD, abs(offset) * 2**_BITS_OF_OFFSET)
    if np.isfinite(shift).all() and (abs(mean * factor) <= most).all():
        steps = [("Mul", factor), ("AddV2", shift)]
    else:
        steps = [("AddV2", -mean), ("Mul", factor), ("AddV2", offset)]
    shape = (-1, *[1] * (len(layout) - 2)) if layout.startswith("NC") else (-1,)
    for op, value in steps:
        x = parts.add(op, x, parts.constant(value.reshape(shape), np.float32))
    parts.give(x)


def _batch_norm(parts: _Parts, x: Ref, scale: Ref, offset: Ref, mean: Ref, variance: Ref) -> None:
    """In training mode, it normalises by the batch's own mean and variance."""
    attrs, add = parts.whole.attrs, parts.add
    layout, epsilon = attrs.get("data_format", "NHWC"), attrs.get("epsilon", 1e-4)
    if not attrs.get("is_training", True):
        return _fixed_batch_norm(parts, x, [scale, offset, mean, variance], epsilon, layout)
    axes = parts.constant([axis for axis, letter in enumerate(layout) if letter != "C"], np.int32)
    if not layout.endswith("C"):
        shape = parts.constant([-1 if letter == "C" else 1 for letter in layout], np.int32)
        scale, offset = add("Reshape", scale, shape), add("Reshape", offset, shape)
    mean = add("Mean", x, axes, keep_dims=True)
    variance = add("Mean", add("SquaredDifference", x, mean), axes, keep_dims=True)
    spread = add("Sqrt", add("AddV2", variance, parts.constant(epsilon, np.float32)))
    factor = add("RealDiv", scale, spread)
    return parts.give(add("AddV2", add("Mul", add("Sub", x, mean), factor), offset))


def _old_batch_norm(parts: _Parts, x: Ref, mean: Ref, variance: Ref, offset: Ref, scale: Ref) -> None:
    attrs = parts.whole.attrs
    if not attrs["scale_after_normalization"]:
        if (known := parts.builder.constants.get(mean)) is None:
            return
        scale = parts.constant(np.ones(known.shape), np.float32)
    _fixed_batch_norm(parts, x, [scale, offset, mean, variance], attrs["variance_epsilon"], "NHWC")


def _chain(parts: _Parts, x: Ref, *operands: Ref) -> None:
    chain: Any = registry.create_kernel(parts.whole)
    for link, own in chain.with_operands(operands):
        x = parts.add(link.op, x, *own, **link.attrs)
    parts.give(x)


SPLITS: dict[str, Callable[..., None]] = {"BatchNormWithGlobalNormalization": _old_batch_norm}
SPLITS.update(dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_norm))
SPLITS.update(dict.fromkeys(("_FusedConv2D", "_FusedMatMul", "FusedPadConv2D", "FusedResizeAndPadConv2D"), _chain))


def split(builder: GraphBuilder, node: Node, deps: Deps) -> None:
    """Split a node that the builder has, if it is compound, in float32 and not fed."""
    if node.op in SPLITS and (node.name, 0) not in builder.aliases and builder.dtypes.is_float32(node):
        with suppress(Error, TypeError, ValueError):  # the node reports its mistake if it is ever run
            registry.create_kernel(node)  # vets the attributes
            SPLITS[node.op](_Parts(builder, node, deps), *node.inputs)
