"""The pass that sinks transposes towards a graph's outputs, and cancels those that meet.

The kernels are channels-last, so a convolution of an NCHW graph stands between two transposes. This pass makes no node
for a Transpose. It notes that the result is *held* in another tensor, whose axes are in another *order*. An op that
has a rule in `axis_rules.py` then works on the held tensors, and its result is held in turn. Only a reader without a
rule gets a real Transpose, and the next convolution finds its input in the order that it wants.

    x ─ Conv(NCHW) ─ Relu ─ Conv(NCHW) ─ y      becomes      x ─ Transpose ─ Conv ─ Relu ─ Conv ─ Transpose ─ y

To a native step a Transpose is only a strided view, so away from images one sinks only where that cannot cost a copy.
A node whose result is now in another order has another name, so a name still means what it does in the source graph.
"""

from __future__ import annotations

from collections.abc import Collection, Container, Hashable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mmrt.dtypes import Array
from mmrt.errors import Error
from mmrt.graph.node import TARGET, WRITTEN_AS, Node, Ref, tensor_name
from mmrt.ops import registry
from mmrt.passes.axis_rules import IMAGE_OPS, NO_ATTRS, Order, Rewrite, plain_order, rule_of
from mmrt.passes.builder import NO_DEPS
from mmrt.passes.folding import Folding
from mmrt.passes.inference import Shapes
from mmrt.passes.shapes import is_elementwise
from mmrt.passes.sizes import Numbers

Controls = tuple[str, ...]

_DECLINED = (Error, AttributeError, LookupError, TypeError, ValueError)  # a node reports its own mistake, if it is run


class _Held(NamedTuple):
    """Axis `i` of `holder` is axis `order[i]` of the tensor that it holds, which was made under `controls`."""

    holder: Ref
    order: Order
    controls: Controls


def sink_transposes(
    nodes: dict[str, Node], results: Collection[Ref], shapes: Shapes, folding: Folding
) -> tuple[dict[str, Node], dict[Ref, Ref]]:
    """Return `nodes`, which are in order, with their transposes sunk, and what has taken the place of each result.

    Some of the new nodes may have no reader.
    """
    if not any(node.op == "Transpose" or _is_channels_first(node) for node in nodes.values()):
        return nodes, {ref: ref for ref in results}
    sinking = _Sinking(nodes, results, shapes, folding)
    for node in nodes.values():
        sinking.visit(node)
    return sinking.made, {ref: sinking.plain(ref) for ref in results}


def _is_channels_first(node: Node) -> bool:
    return bool(getattr(node.attrs.get("sliding"), "channels_first", False))


def _leading_to_images(nodes: Mapping[str, Node]) -> set[str]:
    """Return the nodes from which a transpose could sink as far as an op on images."""
    found: set[str] = set()
    for node in reversed(list(nodes.values())):
        if node.op in IMAGE_OPS or (node.name in found and (node.op == "Transpose" or rule_of(node.op))):
            found.update(name for name, _ in node.inputs)
    return found


class _Sinking:
    """Sees each node once, after its inputs, and adds what it becomes to `made`."""

    def __init__(self, nodes: Mapping[str, Node], results: Iterable[Ref], shapes: Shapes, folding: Folding) -> None:
        self.nodes, self.shapes, self.folding = nodes, shapes, folding
        self.constants: dict[Ref, Array] = folding.builder.constants
        self.predicates: Container[str] = folding.builder.predicates
        self.made: dict[str, Node] = {}
        self.held: dict[Ref, _Held] = {}
        self.shared: dict[Hashable, Ref] = {}
        self.from_images: set[str] = set()  # nodes whose results still lie as an op on images left them
        self.from_products: set[str] = set()  # nodes whose results lie as a matrix product left them
        self.to_images = _leading_to_images(nodes)
        self.read = {name for node in nodes.values() for name, _ in node.inputs}
        self.awaited = {name for node in nodes.values() for name in node.controls}
        self.awaited.update(name for name, port in results if port == TARGET)

    def visit(self, node: Node) -> None:
        is_moved = node.op == "Transpose" or rule_of(node.op)
        if node.op in IMAGE_OPS or (is_moved and any(name in self.from_images for name, _ in node.inputs)):
            self.from_images.add(node.name)
        if node.op == "_MatMul" or (
            is_elementwise(node.op) and any(name in self.from_products for name, _ in node.inputs)
        ):
            self.from_products.add(node.name)
        if is_moved and node.name not in self.awaited and all(name in self.predicates for name in node.controls):
            with suppress(*_DECLINED):
                return self.hold(node) if node.op == "Transpose" else self.rewrite(node)
        inputs = tuple(map(self.plain, node.inputs))
        self.made[node.name] = Node(node.name, node.op, inputs, node.attrs, node.controls)
        return None

    def hold(self, transpose: Node) -> None:
        source, given = transpose.inputs
        holder, order = self.holding(source)
        axes = [range(len(order))[axis] for axis in self.constants[given].tolist()]
        if len(axes) != len(order):
            raise ValueError("it is not a permutation")
        self.held[transpose.name, 0] = _Held(holder, tuple(map(axes.index, order)), transpose.controls)

    def rewrite(self, node: Node) -> None:
        rule = rule_of(node.op)
        assert rule is not None
        data = node.inputs[rule.data]
        if _is_channels_first(node):
            rank = node.attrs["sliding"].rank + 2
            order = (0, *range(2, rank), 1)
        elif node.op in IMAGE_OPS or not any(ref in self.held for ref in data):
            raise LookupError("there is no transpose to sink")
        elif node.op == "onnx.Resize" and node.name not in self.read:
            raise LookupError("a result that is enlarged last of all is cheaper to transpose before")
        else:
            order = self.best_order(data)
        near_images = node.name in self.from_images or node.name in self.to_images
        if not (near_images or rule.is_free):
            raise LookupError("the transpose might cost a second copy")
        new = _Rewrite(self, node, order, near_images)
        for position in range(len(node.inputs))[rule.data]:
            new.inputs[position] = self.in_order(node.inputs[position], order, node, rule.broadcasts)
        new_order = rule.apply(new)
        is_plain = new_order == plain_order(len(new_order))
        name = node.name if is_plain else f"{node.name}#transposed"
        attrs = _blamed(node) | new.attrs
        self.made[name] = Node(name, new.op, tuple(map(self.plain, new.inputs)), attrs, node.controls)
        for port in range(0 if is_plain else registry.output_count(node) or 1):
            self.held[node.name, port] = _Held((name, port), new_order, node.controls)

    def sizes(self, ref: Ref) -> Numbers:
        if (sizes := self.shapes.sizes(ref)) is None:
            raise LookupError("its rank is unknown")
        return sizes

    def holding(self, ref: Ref) -> tuple[Ref, Order]:
        """Return the tensor that holds one of the old graph, which may be that one itself, and its order."""
        if ref not in self.held:
            return ref, plain_order(len(self.sizes(ref)))
        holder, order, _ = self.held[ref]
        return holder, order

    def best_order(self, operands: Sequence[Ref]) -> Order:
        """Choose the order in which an op works. Only its largest operands have a say, and images before others."""
        rank = max(len(self.sizes(ref)) for ref in operands)
        spread = {ref: sum(size != 1 for size in self.sizes(ref)) for ref in operands if ref not in self.constants}
        widest = max(spread.values())
        largest = [ref for ref in spread if spread[ref] == widest]
        if any(ref[0] in self.from_products and ref not in self.held for ref in largest):
            raise LookupError("a transformer's residuals stay in the order that its products read and write")
        images = [ref for ref in largest if ref[0] in self.from_images]
        orders = [_widened(self.holding(ref)[1], rank) for ref in images or largest]
        transposed = [order for order in orders if order != plain_order(rank)]
        if not transposed or not (images or len(set(orders)) == 1):
            raise LookupError("the plain order is as good as any")
        return transposed[0]

    def in_order(self, ref: Ref, wanted: Order, reader: Node, broadcasts: bool) -> Ref:
        """Return a tensor that holds `ref` in the order `wanted`. One that `broadcasts` may have fewer axes."""
        if not broadcasts and ref not in self.held:  # the Transpose checks its rank
            return self.transposed(ref, wanted, reader)
        holder, order = self.holding(ref)
        if broadcasts and all(size == 1 for size in self.sizes(ref)):
            return holder
        missing = len(wanted) - len(order) if broadcasts else 0
        for _ in range(missing):
            holder = self.derived(reader, "ExpandDims", holder, self.constant(0))
        order = _widened(order, len(order) + missing)
        if len(order) != len(wanted):
            raise ValueError("its rank is wrong")
        return self.transposed(holder, tuple(map(order.index, wanted)), reader)

    def plain(self, ref: Ref) -> Ref:
        """Return a tensor that is `ref` itself, with the same predicates."""
        if ref not in self.held:
            return ref
        holder, order, controls = self.held[ref]
        maker = self.made.get(holder[0])
        if order == plain_order(len(order)) and (not controls or (maker and maker.controls == controls)):
            return holder
        name = ref[0] if registry.output_count(self.nodes[ref[0]]) == 1 else f"{tensor_name(ref)}#plain"
        axes = self.constant([order.index(axis) for axis in range(len(order))])
        self.made.setdefault(name, Node(name, "Transpose", (holder, axes), NO_ATTRS, controls))
        return name, 0

    def transposed(self, ref: Ref, axes: Order, reader: Node) -> Ref:
        if axes == plain_order(len(axes)):
            return ref
        return self.derived(reader, "Transpose", ref, self.constant(axes))

    def constant(self, value: Any) -> Ref:
        return self.folding.builder.integers(value)

    def derived(self, reader: Node, op: str, *inputs: Ref, attrs: Mapping[str, Any] = NO_ATTRS) -> Ref:
        """Return the result of a new node that `reader` needs. It is made once, or folded if it can be."""
        key = op, inputs, reader.controls, id(attrs)
        if key not in self.shared:
            # A constant's name must say what it holds, as graphs that are prepared later share constants by name.
            folded = Node(f"{'#'.join(map(tensor_name, inputs))}#{op}", op, inputs, attrs)
            if self.folding.fold(folded, NO_DEPS):
                self.shared[key] = self.folding.builder.resolve((folded.name, 0))
            else:
                name, attrs = f"{reader.name}#{op}{len(self.shared)}", {**_blamed(reader), **attrs}
                self.made[name], self.shared[key] = Node(name, op, inputs, attrs, reader.controls), (name, 0)
        return self.shared[key]


class _Rewrite(Rewrite):
    def __init__(self, sinking: _Sinking, node: Node, order: Order, near_images: bool) -> None:
        super().__init__(node, order, near_images)
        self.sinking = sinking

    def sizes(self, ref: Ref) -> Numbers:
        return self.sinking.sizes(ref)

    def value(self, position: int) -> Array:
        return self.sinking.constants[self.node.inputs[position]]

    def constant(self, value: Any) -> Ref:
        return self.sinking.constant(value)

    def derived(self, op: str, source: Ref, *others: Ref, attrs: Mapping[str, Any] = NO_ATTRS) -> Ref:
        return self.sinking.derived(self.node, op, self.sinking.plain(source), *others, attrs=attrs)


def _widened(order: Order, rank: int) -> Order:
    """Return the order of a tensor after broadcasting has put new axes before its own."""
    added = rank - len(order)
    return (*range(added), *(axis + added for axis in order))


def _blamed(node: Node) -> dict[str, Any]:
    """Return the attribute with which a new node's errors name the op that the author wrote."""
    return {WRITTEN_AS: node.attrs.get(WRITTEN_AS, node.op)}
