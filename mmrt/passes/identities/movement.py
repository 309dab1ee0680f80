"""Reshapes that need no arithmetic on shapes, and ops that move nothing."""

from __future__ import annotations

import math

from mmrt.graph.node import Node
from mmrt.ops.common import integers
from mmrt.passes.builder import GraphBuilder
from mmrt.passes.identities.common import (
    RESHAPES,
    Simpler,
    fits_into,
    if_same_shape,
    instead,
    maker,
    rule,
    sizes_of,
)
from mmrt.passes.identities.norms import group_norm
from mmrt.passes.sizes import regrouped, reshape_target


def _transpose_of_whole_axes(builder: GraphBuilder, node: Node) -> Node | None:
    """Axes that are merged, transposed and split again, as torch does to attention's keys, are only transposed."""
    transpose = maker(builder, node.inputs[0], "Transpose")
    merge = transpose and maker(builder, transpose.inputs[0], *RESHAPES)
    if not (transpose and merge and transpose.inputs[1] in builder.constants and builder.shapes.sizes(merge.inputs[0])):
        return None
    before, merged, after = (sizes_of(builder, ref) for ref in (merge.inputs[0], (merge.name, 0), (node.name, 0)))
    runs = {made[0]: old for old, made in regrouped(before, merged) if len(made) == 1}
    order = [axis for each in integers(builder.constants[transpose.inputs[1]]) for axis in runs.get(each, ())]
    units = [axis for axis, size in enumerate(before) if size == 1]
    if len(order) + len(units) != len(before) or len(after) != len(before) or after.count(1) != len(units):
        return None
    order = [(units if size == 1 else order).pop(0) for size in after]
    if [before[axis] for axis in order] != after or math.prod(before) != math.prod(merged):
        return None
    return instead(node, "Transpose", merge.inputs[0], builder.integers(order))


@rule(" ".join(RESHAPES))
def _reshape(builder: GraphBuilder, node: Node) -> Simpler:
    """Go back past an earlier reshape, and give the new shape as a constant, so that nothing has to compute it."""
    x, sizes = node.inputs[0], sizes_of(builder, (node.name, 0))
    if restated := _transpose_of_whole_axes(builder, node) or group_norm(builder, node):
        return restated
    keeps_count = math.prod(sizes_of(builder, x)) == math.prod(sizes)
    if keeps_count and (before := maker(builder, x, *RESHAPES)):
        earlier = builder.shapes.sizes(before.inputs[0])
        if (
            earlier is not None
            and math.prod(earlier) == math.prod(sizes)
            and reshape_target(earlier, sizes) is not None
        ):
            x = before.inputs[0]
    if if_same_shape(builder, node, x):
        return x
    if x == node.inputs[0] and all(ref in builder.constants for ref in node.inputs[1:]):
        return None
    asked = builder.shapes.elements(node.inputs[1]) if node.op.endswith("Reshape") else None
    has_remainder = asked is not None and list(asked).count(-1) == 1
    if not (keeps_count or has_remainder):
        return None
    target = reshape_target(sizes_of(builder, x), sizes if keeps_count or asked is None else asked)
    return None if target is None else instead(node, "onnx.Reshape", x, builder.integers(target))


rule("BroadcastTo Tile")(lambda builder, node: if_same_shape(builder, node, node.inputs[0]))


@rule("onnx.Expand")
def _expand(builder: GraphBuilder, node: Node) -> Simpler:
    x, wanted = node.inputs[0], builder.shapes.elements(node.inputs[1])
    return x if wanted is not None and fits_into(wanted, sizes_of(builder, x)) else None


@rule("Pad PadV2 MirrorPad onnx.Pad")
def _pad(builder: GraphBuilder, node: Node) -> Simpler:
    return None if builder.constants[node.inputs[1]].any() else if_same_shape(builder, node, node.inputs[0])


@rule("ConcatV2")
def _concatenation(builder: GraphBuilder, node: Node) -> Simpler:
    """Exporters join empty vectors to lists of sizes."""
    *parts, axis = node.inputs
    kept = [part for part in parts if sizes_of(builder, part) != [0]]
    if len(kept) != 1 or len(sizes_of(builder, kept[0])) != 1 or len({*map(builder.dtypes.of, parts)}) > 1:
        return None
    return kept[0] if builder.constants[axis].item() in (0, -1) else None


@rule("onnx.Slice")
def _slice(builder: GraphBuilder, node: Node) -> Simpler:
    is_forward = (builder.constants[node.inputs[4]] > 0).all()
    return if_same_shape(builder, node, node.inputs[0]) if is_forward else None


@rule("onnx.Split")
def _split(builder: GraphBuilder, node: Node) -> Simpler:
    """Parts that are known to be equal have a known shape."""
    (x,), axis, count = node.inputs, node.attrs["axis"], node.attrs["num_split"]
    if sizes_of(builder, x)[axis] % count != 0:
        return None
    return instead(node, "Split", builder.integers(axis), x, num_split=count)
