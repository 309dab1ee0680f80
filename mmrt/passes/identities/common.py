"""The table of rules, and what they are written with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mmrt.graph.node import WRITTEN_AS, Node, Ref
from mmrt.passes.builder import GraphBuilder
from mmrt.passes.sizes import Numbers

Simpler = Ref | Node | None
Rule = Callable[[GraphBuilder, Node], Simpler]

RESHAPES = ("Reshape", "Squeeze", "ExpandDims", "onnx.Reshape", "onnx.Flatten", "onnx.Squeeze", "onnx.Unsqueeze")
ADDS, DIVISIONS = ("Add", "AddV2"), ("Div", "RealDiv")

RULES: dict[str, list[Rule]] = {}


def rule(ops: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        for op in ops.split():
            RULES.setdefault(op, []).append(function)
        return function

    return register


def sizes_of(builder: GraphBuilder, ref: Ref) -> Numbers:
    if (sizes := builder.shapes.sizes(ref)) is None:
        raise LookupError("its rank is unknown")
    return list(sizes)


def if_same_shape(builder: GraphBuilder, node: Node, x: Ref) -> Ref | None:
    return x if sizes_of(builder, x) == sizes_of(builder, (node.name, 0)) else None


def instead(node: Node, op: str, *inputs: Ref, **attrs: Any) -> Node:
    return Node(node.name, op, inputs, attrs)


def added(builder: GraphBuilder, owner: Node, op: str, *inputs: Ref, **attrs: Any) -> Ref:
    """Add a node that runs when `owner` does, and whose errors name that."""
    attrs[WRITTEN_AS] = owner.attrs.get(WRITTEN_AS, owner.op)
    return builder.add(f"{owner.name}#{op}{len(builder.nodes)}", op, inputs, attrs, builder.deps[owner.name])


def maker(builder: GraphBuilder, ref: Ref, *ops: str) -> Node | None:
    """Return the node that gives a tensor, if it has one of these ops."""
    node = builder.nodes.get(ref[0])
    return node if node and node.op in ops else None


def number_of(builder: GraphBuilder, ref: Ref) -> float | None:
    """Return the value of a tensor, if it is a constant scalar of float32."""
    array = builder.constants.get(ref)
    return float(array) if array is not None and not array.ndim and array.dtype == np.float32 else None


def fits_into(small: Numbers, sizes: Numbers) -> bool:
    """Say whether broadcasting with a tensor of the sizes `small` cannot fail, or change `sizes`."""
    return len(small) <= len(sizes) and all(n in (1, m) for n, m in zip(small[::-1], sizes[::-1], strict=False))
