"""The pass that gives every convolution, pool and matrix product one form, with its attributes parsed.

Whatever comes after it knows only `_Convolution`, `_TransposedConvolution`, `_Pool` and `_MatMul`. A variant's
definition says which of those it is. A node whose attributes that refuses is left, and reports them if it is ever run.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress

from mmrt.dtypes import Array
from mmrt.errors import Error
from mmrt.graph.node import WRITTEN_AS, Node, Ref
from mmrt.ops import registry
from mmrt.ops.common import integers

VARIANTS = frozenset(
    """Conv Conv2D Conv3D DepthwiseConv2dNative Conv2DBackpropInput Conv3DBackpropInputV2
    DepthwiseConv2dNativeBackpropInput AvgPool AvgPool3D MaxPool MaxPool3D MaxPoolV2 MatMul BatchMatMul BatchMatMulV2
    BatchMatMulV3 SparseMatMul""".split()  # noqa: SIM905
)


def canonical(node: Node, constants: Mapping[Ref, Array]) -> Node:
    """Return the canonical node, of the same name, if `node` is a variant."""
    if node.op not in VARIANTS:
        return node
    with suppress(Error, TypeError, ValueError, LookupError):
        kernel, inputs = registry.create_kernel(node), node.inputs
        if node.op == "MaxPoolV2" and all(ref in constants for ref in inputs[1:]):
            ksize, strides = (tuple(integers(constants[ref])) for ref in inputs[1:])
            pool = Node(node.name, "MaxPool", inputs[:1], {**node.attrs, "ksize": ksize, "strides": strides})
            kernel, inputs = registry.create_kernel(pool), pool.inputs
        if isinstance(kernel, registry.Rewrite):
            kept = {key: node.attrs[key] for key in ("T", WRITTEN_AS) if key in node.attrs}
            return Node(node.name, kernel.op, inputs, {WRITTEN_AS: node.op, **kept, **kernel.attrs}, node.controls)
    return node
