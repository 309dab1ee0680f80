"""Matrix products: where their factors are applied, and on which side their weights stand."""

from __future__ import annotations

from mmrt import dtypes
from mmrt.graph.node import Node, Ref
from mmrt.passes.builder import GraphBuilder
from mmrt.passes.identities.common import (
    RESHAPES,
    Simpler,
    added,
    instead,
    maker,
    number_of,
    rule,
    sizes_of,
)

_LEAST_FACTOR = 2**-8  # that is merged with another, which then costs tiny values few of their bits
_FEW_COLUMNS = 8  # of a product, below which they fill under half of the widest vector
_MOST_VIEWS = 4  # that a factor is moved back through


def _factor(builder: GraphBuilder, node: Node | None) -> tuple[Ref, float] | None:
    """Return the float32 tensor and the number, if `node` is the product of such."""
    for x, other in (node.inputs, node.inputs[::-1]) if node and node.op == "Mul" else ():
        if (number := number_of(builder, other)) is not None:
            return (x, number) if builder.dtypes.of(x) is dtypes.FLOAT32 else None
    return None


def _behind_views(builder: GraphBuilder, x: Ref) -> tuple[Ref, list[Node]]:
    """Follow a tensor back through reshapes and transposes. Return where they start, and them in order."""
    views: list[Node] = []
    while len(views) < _MOST_VIEWS and (view := maker(builder, x, "Transpose", *RESHAPES)):
        views.insert(0, view)
        x = view.inputs[0]
    return x, views


def _through(builder: GraphBuilder, owner: Node, x: Ref, views: list[Node]) -> Ref:
    for view in views:
        x = added(builder, owner, view.op, x, *view.inputs[1:], **view.attrs)
    return x


@rule("Mul")
def _multiply(builder: GraphBuilder, node: Node) -> Simpler:
    """A number that multiplies a view of a dense layer's result is applied before the view, and so in registers."""
    if not (scaled := _factor(builder, node)):
        return None
    source, views = _behind_views(builder, scaled[0])
    bias = maker(builder, source, "Add", "AddV2", "BiasAdd")
    if not (views and any(maker(builder, ref, "_MatMul") for ref in (bias.inputs if bias else [source]))):
        return None
    product = added(builder, node, "Mul", source, builder.number(scaled[1]))
    *inner, last = views
    return instead(node, last.op, _through(builder, node, product, inner), *last.inputs[1:], **last.attrs)


def _with_one_factor(builder: GraphBuilder, node: Node) -> Node | None:
    """Where both sides of a product are scaled down, as queries and keys are, scale only the left.

    The keys may be a whole cache. Every term of the sums keeps its size, so nothing overflows that did not.
    """
    (a, left), (b, right) = (_behind_views(builder, ref) for ref in node.inputs)
    first, second = (_factor(builder, builder.nodes.get(name)) for name, _ in (a, b))
    if not (first and second and all(_LEAST_FACTOR <= factor <= 1 for _, factor in (first, second))):
        return None
    scaled = added(builder, node, "Mul", first[0], builder.number(first[1] * second[1]))
    sides = _through(builder, node, scaled, left), _through(builder, node, second[0], right)
    return instead(node, node.op, *sides, **node.attrs)


def _with_weights_on_the_right(builder: GraphBuilder, node: Node) -> Node | None:
    """A GEMM's vectors lie along the result's rows, so weights times a few columns is better done transposed."""
    (a, b), attrs = node.inputs, node.attrs
    sizes = sizes_of(builder, b)
    columns = 1 if len(sizes) == 1 else sizes[-2 if attrs["transpose_b"] else -1]
    rows = builder.constants[a].shape[-1 if attrs["transpose_a"] else -2]
    if (
        builder.constants[a].ndim != 2
        or builder.dtypes.of(a) is not dtypes.FLOAT32
        or not columns < _FEW_COLUMNS <= rows
    ):
        return None
    if sizes_of(builder, a)[not attrs["transpose_a"]] != sizes[-1 if len(sizes) == 1 or attrs["transpose_b"] else -2]:
        return None  # the error should speak of the author's operands
    turned = {"transpose_a": len(sizes) > 1 and not attrs["transpose_b"], "transpose_b": not attrs["transpose_a"]}
    if len(sizes) == 1:
        return instead(node, node.op, b, a, **{**attrs, **turned})
    product, rank = added(builder, node, node.op, b, a, **{**attrs, **turned}), len(sizes)
    return instead(node, "Transpose", product, builder.integers([*range(rank - 2), rank - 1, rank - 2]))


@rule("_MatMul")
def _matrix_product(builder: GraphBuilder, node: Node) -> Simpler:
    """Weights that are a transposed view of a matrix in the file are read from that matrix."""
    a, b = node.inputs
    weights = builder.constants.get(b)
    if weights is None:
        return _with_weights_on_the_right(builder, node) if a in builder.constants else _with_one_factor(builder, node)
    if weights.ndim != 2 or weights.flags.c_contiguous or not weights.flags.f_contiguous or weights.dtype.kind == "c":
        return None
    builder.constants[swapped := (f"{b[0]}#swapped", b[1])] = weights.T
    builder.folded[swapped] = instead(node, "Transpose", b, builder.integers([1, 0]))
    return instead(node, node.op, a, swapped, **{**node.attrs, "transpose_b": not node.attrs["transpose_b"]})
