"""Rules that say what a node comes to: one of the tensors before it, or a simpler node.

A rule changes no value, and drops a check only if the shapes prove that it passes. If it raises, the node is left.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt.dtypes import DType
from mmrt.graph.node import WRITTEN_AS, Node, Ref
from mmrt.ops.common import axis_of, integers
from mmrt.passes.builder import GraphBuilder
from mmrt.passes.sizes import Numbers, regrouped, reshape_target

Simpler = Ref | Node | None
Rule = Callable[[GraphBuilder, Node], Simpler]

_RESHAPES = ("Reshape", "Squeeze", "ExpandDims", "onnx.Reshape", "onnx.Flatten", "onnx.Squeeze", "onnx.Unsqueeze")
_LEAST_FACTOR = 2**-8  # that is merged with another, which then costs tiny values few of their bits
_FEW_COLUMNS = 8  # of a product, below which they fill under half of the widest vector
_MOST_SCATTERED = 1 << 18  # floats up to which a copy of a tensor costs less than a call of NumPy and its indices
_MOST_SLICES = 16  # that take the place of one gather
_MOST_VIEWS = 4  # that a factor is moved back through

_RULES: dict[str, Rule] = {}


def simpler(builder: GraphBuilder, node: Node) -> Simpler:
    """`node` is in the builder. Of a node that is returned, only the op, the inputs and the attributes count."""
    return _RULES[node.op](builder, node) if node.op in _RULES else None


def _rule(ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _RULES.update(dict.fromkeys(ops.split(), rule))
        return rule

    return register


def _sizes(builder: GraphBuilder, ref: Ref) -> Numbers:
    if (sizes := builder.shapes.sizes(ref)) is None:
        raise LookupError("its rank is unknown")
    return list(sizes)


def _if_same_shape(builder: GraphBuilder, node: Node, x: Ref) -> Ref | None:
    return x if _sizes(builder, x) == _sizes(builder, (node.name, 0)) else None


def _instead(node: Node, op: str, *inputs: Ref, **attrs: Any) -> Node:
    return Node(node.name, op, inputs, attrs)


def _added(builder: GraphBuilder, owner: Node, op: str, *inputs: Ref, **attrs: Any) -> Ref:
    """Add a node that runs when `owner` does, and whose errors name that."""
    attrs[WRITTEN_AS] = owner.attrs.get(WRITTEN_AS, owner.op)
    return builder.add(f"{owner.name}#{op}{len(builder.nodes)}", op, inputs, attrs, builder.deps[owner.name])


def _maker(builder: GraphBuilder, ref: Ref, *ops: str) -> Node | None:
    """Return the node that gives a tensor, if it has one of these ops."""
    node = builder.nodes.get(ref[0])
    return node if node and node.op in ops else None


def _transpose_of_whole_axes(builder: GraphBuilder, node: Node) -> Node | None:
    """Axes that are merged, transposed and split again, as torch does to attention's keys, are only transposed."""
    transpose = _maker(builder, node.inputs[0], "Transpose")
    merge = transpose and _maker(builder, transpose.inputs[0], *_RESHAPES)
    if not (transpose and merge and transpose.inputs[1] in builder.constants and builder.shapes.sizes(merge.inputs[0])):
        return None
    before, merged, after = (_sizes(builder, ref) for ref in (merge.inputs[0], (merge.name, 0), (node.name, 0)))
    runs = {made[0]: old for old, made in regrouped(before, merged) if len(made) == 1}
    order = [axis for each in integers(builder.constants[transpose.inputs[1]]) for axis in runs.get(each, ())]
    units = [axis for axis, size in enumerate(before) if size == 1]
    if len(order) + len(units) != len(before) or len(after) != len(before) or after.count(1) != len(units):
        return None
    order = [(units if size == 1 else order).pop(0) for size in after]
    if [before[axis] for axis in order] != after or math.prod(before) != math.prod(merged):
        return None
    return _instead(node, "Transpose", merge.inputs[0], builder.integers(order))


@_rule(" ".join(_RESHAPES))
def _reshape(builder: GraphBuilder, node: Node) -> Simpler:
    """Go back past an earlier reshape, and give the new shape as a constant, so that nothing has to compute it."""
    x, sizes = node.inputs[0], _sizes(builder, (node.name, 0))
    if transpose := _transpose_of_whole_axes(builder, node):
        return transpose
    keeps_count = math.prod(_sizes(builder, x)) == math.prod(sizes)
    if keeps_count and (before := _maker(builder, x, *_RESHAPES)):
        earlier = builder.shapes.sizes(before.inputs[0])
        if (
            earlier is not None
            and math.prod(earlier) == math.prod(sizes)
            and reshape_target(earlier, sizes) is not None
        ):
            x = before.inputs[0]
    if _if_same_shape(builder, node, x):
        return x
    if x == node.inputs[0] and all(ref in builder.constants for ref in node.inputs[1:]):
        return None
    asked = builder.shapes.elements(node.inputs[1]) if node.op.endswith("Reshape") else None
    has_remainder = asked is not None and list(asked).count(-1) == 1
    if not (keeps_count or has_remainder):
        return None
    target = reshape_target(_sizes(builder, x), sizes if keeps_count or asked is None else asked)
    return None if target is None else _instead(node, "onnx.Reshape", x, builder.integers(target))


def _fits_into(small: Numbers, sizes: Numbers) -> bool:
    """Say whether broadcasting with a tensor of the sizes `small` cannot fail, or change `sizes`."""
    return len(small) <= len(sizes) and all(n in (1, m) for n, m in zip(small[::-1], sizes[::-1], strict=False))


_rule("BroadcastTo Tile")(lambda builder, node: _if_same_shape(builder, node, node.inputs[0]))


@_rule("onnx.Expand")
def _expand(builder: GraphBuilder, node: Node) -> Simpler:
    x, wanted = node.inputs[0], builder.shapes.elements(node.inputs[1])
    return x if wanted is not None and _fits_into(wanted, _sizes(builder, x)) else None


@_rule("Pad PadV2 MirrorPad onnx.Pad")
def _pad(builder: GraphBuilder, node: Node) -> Simpler:
    return None if builder.constants[node.inputs[1]].any() else _if_same_shape(builder, node, node.inputs[0])


@_rule("ConcatV2")
def _concatenation(builder: GraphBuilder, node: Node) -> Simpler:
    """Exporters join empty vectors to lists of sizes."""
    *parts, axis = node.inputs
    kept = [part for part in parts if _sizes(builder, part) != [0]]
    if len(kept) != 1 or len(_sizes(builder, kept[0])) != 1 or len({*map(builder.dtypes.of, parts)}) > 1:
        return None
    return kept[0] if builder.constants[axis].item() in (0, -1) else None


@_rule("onnx.Slice")
def _slice(builder: GraphBuilder, node: Node) -> Simpler:
    is_forward = (builder.constants[node.inputs[4]] > 0).all()
    return _if_same_shape(builder, node, node.inputs[0]) if is_forward else None


@_rule("GatherV2 onnx.Gather")
def _gather(builder: GraphBuilder, node: Node) -> Simpler:
    """Floats at constant indices that are evenly spaced are a slice, which is a view. Unfolding stacks a few such."""
    x, indices = node.inputs[0], builder.constants[node.inputs[1]].astype(np.int64, casting="safe", copy=False)
    if builder.dtypes.of(x) is not dtypes.FLOAT32 or indices.ndim > 2 or node.attrs.get("batch_dims"):
        return None
    sizes = _sizes(builder, x)
    axis = axis_of(node.attrs["axis"] if node.op == "onnx.Gather" else builder.constants[node.inputs[2]], len(sizes))
    size, whole = sizes[axis], (1 << axis) - 1

    def bounds(start: int, stop: int, step: int) -> Iterable[Ref]:
        return map(builder.integers, ([0] * axis + [start], [0] * axis + [stop], [1] * axis + [step]))

    if not indices.ndim:
        index = int(indices)
        if (index < 0 and node.op != "onnx.Gather") or index >= size or index < -size:
            return None
        masks = {"begin_mask": whole, "end_mask": whole, "shrink_axis_mask": 1 << axis}
        return _instead(node, "StridedSlice", x, *bounds(index, index + 1, 1), **masks)
    rows = np.atleast_2d(indices)
    if not 0 < len(rows) <= _MOST_SLICES:
        return None
    runs = [range(row[0], row[-1] + 1, max(row[1] - row[0], 1) if len(row) > 1 else 1) for row in rows]
    fit = all(run.start >= 0 and run.stop <= size and len(run) == rows.shape[1] for run in runs)
    if not (fit and np.array_equal(rows, runs)):  # a slice would take indices past the end without a word
        return None
    slices, masks = (
        [(x, *bounds(run.start, run.stop, run.step)) for run in runs],
        {"begin_mask": whole, "end_mask": whole},
    )
    if indices.ndim == 1:
        return _instead(node, "StridedSlice", *slices[0], **masks)
    return _instead(
        node, "Pack", *(_added(builder, node, "StridedSlice", *each, **masks) for each in slices), axis=axis
    )


@_rule("onnx.ScatterND")
def _scatter(builder: GraphBuilder, node: Node) -> Simpler:
    """Constant indices that fill a box, as an assignment to a slice gives, put the updates between slices."""
    x, at, updates = node.inputs
    sizes, indices = _sizes(builder, x), builder.constants[at]
    depth, is_small = indices.shape[-1], math.prod(sizes) <= _MOST_SCATTERED
    if builder.dtypes.of(x) is not dtypes.FLOAT32 or node.attrs["reduction"] != "none" or not is_small:
        return None
    points = indices.reshape(-1, depth)
    starts, ends = points[0].tolist(), (points[-1] + 1).tolist()
    box = [end - start for start, end in zip(starts, ends, strict=True)]
    fits = min(starts) >= 0 and min(box) > 0 and all(np.less_equal(ends, sizes[:depth])) and depth <= len(sizes)
    if not (
        fits and math.prod(box) == len(points) and _sizes(builder, updates) == [*indices.shape[:-1], *sizes[depth:]]
    ):
        return None
    if not np.array_equal(np.indices(box).reshape(depth, -1).T + starts, points):
        return None

    def part(axis: int, start: int, size: int) -> Ref:
        begin, extent = [*starts[:axis], start] + [0] * (len(sizes) - axis - 1), [*box[:axis], size, *sizes[axis + 1 :]]
        return _added(builder, node, "Slice", x, builder.integers(begin), builder.integers(extent))

    result = _added(builder, node, "Reshape", updates, builder.integers([*box, *sizes[depth:]]))
    for axis in reversed(range(depth)):
        before = [part(axis, 0, starts[axis])] if starts[axis] else []
        after = [part(axis, ends[axis], sizes[axis] - ends[axis])] if ends[axis] < sizes[axis] else []
        if before or after:
            result = _added(builder, node, "ConcatV2", *before, result, *after, builder.integers(axis))
    return result


@_rule("onnx.Split")
def _split(builder: GraphBuilder, node: Node) -> Simpler:
    """Parts that are known to be equal have a known shape."""
    (x,), axis, count = node.inputs, node.attrs["axis"], node.attrs["num_split"]
    if _sizes(builder, x)[axis] % count != 0:
        return None
    return _instead(node, "Split", builder.integers(axis), x, num_split=count)


@_rule("Cast")
def _cast(builder: GraphBuilder, node: Node) -> Simpler:
    """A cast to a tensor's own dtype does nothing, and nor does one back from a dtype that holds all its values."""
    (x,) = node.inputs
    target: DType = node.attrs["DstT"]
    if builder.dtypes.of(x) is target:
        return x
    before, middle = builder.nodes[x[0]], builder.dtypes.of(x)
    if before.op != "Cast" or builder.dtypes.of(before.inputs[0]) is not target or middle is None:
        return None
    is_exact = (
        middle.numpy.kind == target.numpy.kind and middle.numpy.kind in "iuf" and middle.itemsize > target.itemsize
    )
    return before.inputs[0] if is_exact or target.name == "bool" else None


def _with_neutral(number: int, either_side: bool, on_floats: bool = True) -> Rule:
    def rule(builder: GraphBuilder, node: Node) -> Simpler:
        a, b = node.inputs
        for x, other in ((a, b), (b, a))[: 1 + either_side]:
            operand, dtype = builder.constants.get(other), builder.dtypes.of(x)
            if operand is None or operand.size != 1 or dtype is None or dtype.numpy != operand.dtype:
                continue
            if operand.dtype.kind in "iubf"[: 3 + on_floats] and operand.item() == number:
                return _if_same_shape(builder, node, x) if operand.ndim else x
        return None

    return rule


_times_one = _with_neutral(1, either_side=True)
_rule("LogicalAnd")(_times_one)
_rule("Div RealDiv Pow")(_with_neutral(1, either_side=False))
_rule("Add AddV2 LogicalOr")(_with_neutral(0, either_side=True, on_floats=False))  # -0 + 0 is not -0
_rule("Sub")(_with_neutral(0, either_side=False, on_floats=False))


def _factor(builder: GraphBuilder, node: Node | None) -> tuple[Ref, float] | None:
    """Return the float32 tensor and the number, if `node` is the product of such."""
    for x, other in (node.inputs, node.inputs[::-1]) if node and node.op == "Mul" else ():
        number = builder.constants.get(other)
        if number is not None and number.dtype == np.float32 and not number.ndim:
            return (x, float(number)) if builder.dtypes.of(x) is dtypes.FLOAT32 else None
    return None


def _behind_views(builder: GraphBuilder, x: Ref) -> tuple[Ref, list[Node]]:
    """Follow a tensor back through reshapes and transposes. Return where they start, and them in order."""
    views: list[Node] = []
    while len(views) < _MOST_VIEWS and (view := _maker(builder, x, "Transpose", *_RESHAPES)):
        views.insert(0, view)
        x = view.inputs[0]
    return x, views


def _through(builder: GraphBuilder, owner: Node, x: Ref, views: list[Node]) -> Ref:
    for view in views:
        x = _added(builder, owner, view.op, x, *view.inputs[1:], **view.attrs)
    return x


@_rule("Mul")
def _multiply(builder: GraphBuilder, node: Node) -> Simpler:
    """A number that multiplies a view of a dense layer's result is applied before the view, and so in registers."""
    if (same := _times_one(builder, node)) or not (scaled := _factor(builder, node)):
        return same
    source, views = _behind_views(builder, scaled[0])
    bias = _maker(builder, source, "Add", "AddV2", "BiasAdd")
    if not (views and any(_maker(builder, ref, "_MatMul") for ref in (bias.inputs if bias else [source]))):
        return None
    product = _added(builder, node, "Mul", source, builder.number(scaled[1]))
    *inner, last = views
    return _instead(node, last.op, _through(builder, node, product, inner), *last.inputs[1:], **last.attrs)


def _with_one_factor(builder: GraphBuilder, node: Node) -> Node | None:
    """Where both sides of a product are scaled down, as queries and keys are, scale only the left.

    The keys may be a whole cache. Every term of the sums keeps its size, so nothing overflows that did not.
    """
    (a, left), (b, right) = (_behind_views(builder, ref) for ref in node.inputs)
    first, second = (_factor(builder, builder.nodes.get(name)) for name, _ in (a, b))
    if not (first and second and all(_LEAST_FACTOR <= factor <= 1 for _, factor in (first, second))):
        return None
    scaled = _added(builder, node, "Mul", first[0], builder.number(first[1] * second[1]))
    sides = _through(builder, node, scaled, left), _through(builder, node, second[0], right)
    return _instead(node, node.op, *sides, **node.attrs)


def _with_weights_on_the_right(builder: GraphBuilder, node: Node) -> Node | None:
    """A GEMM's vectors lie along the result's rows, so weights times a few columns is better done transposed."""
    (a, b), attrs = node.inputs, node.attrs
    sizes = _sizes(builder, b)
    columns = 1 if len(sizes) == 1 else sizes[-2 if attrs["transpose_b"] else -1]
    rows = builder.constants[a].shape[-1 if attrs["transpose_a"] else -2]
    if (
        builder.constants[a].ndim != 2
        or builder.dtypes.of(a) is not dtypes.FLOAT32
        or not columns < _FEW_COLUMNS <= rows
    ):
        return None
    if _sizes(builder, a)[not attrs["transpose_a"]] != sizes[-1 if len(sizes) == 1 or attrs["transpose_b"] else -2]:
        return None  # the error should speak of the author's operands
    turned = {"transpose_a": len(sizes) > 1 and not attrs["transpose_b"], "transpose_b": not attrs["transpose_a"]}
    if len(sizes) == 1:
        return _instead(node, node.op, b, a, **{**attrs, **turned})
    product, rank = _added(builder, node, node.op, b, a, **{**attrs, **turned}), len(sizes)
    return _instead(node, "Transpose", product, builder.integers([*range(rank - 2), rank - 1, rank - 2]))


@_rule("_MatMul")
def _matrix_product(builder: GraphBuilder, node: Node) -> Simpler:
    """Weights that are a transposed view of a matrix in the file are read from that matrix."""
    a, b = node.inputs
    weights = builder.constants.get(b)
    if weights is None:
        return _with_weights_on_the_right(builder, node) if a in builder.constants else _with_one_factor(builder, node)
    if weights.ndim != 2 or weights.flags.c_contiguous or not weights.flags.f_contiguous or weights.dtype.kind == "c":
        return None
    builder.constants[swapped := (f"{b[0]}#swapped", b[1])] = weights.T
    return _instead(node, node.op, a, swapped, **{**node.attrs, "transpose_b": not node.attrs["transpose_b"]})


@_rule("SelectV2")
def _select(builder: GraphBuilder, node: Node) -> Simpler:
    if test := _maker(builder, node.inputs[0], "IsNan"):
        return _instead(node, "_UnlessNan", *node.inputs[:0:-1]) if test.inputs == node.inputs[2:] else None
    condition, a, b = builder.constants[node.inputs[0]], *node.inputs[1:]
    chosen, other = (a, b) if condition.all() else (b, a)
    fits = all(_fits_into(own, _sizes(builder, chosen)) for own in (condition.shape, _sizes(builder, other)))
    return chosen if fits and condition.all() == condition.any() else None


@_rule("onnx.UnlessTraining")
def _inference(builder: GraphBuilder, node: Node) -> Simpler:
    return None if builder.constants[node.inputs[2]].any() else node.inputs[0]
