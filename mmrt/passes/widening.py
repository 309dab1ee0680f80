"""The pass that computes narrow tensors in float32, on the native steps.

A tensor of 16-bit floats, or of quantised integers, may be *held* in float32: it is then a `_Narrow` of its holder. A
reader that can work on the holder does so, and its result is held in turn. So only the edges of a graph convert.

    x ─ MatMul ─ Relu ─ MatMul ─ y      becomes      x ─ Cast ─ MatMul ─ Relu ─ MatMul ─ _Narrow ─ y

Arithmetic on 16-bit floats thus keeps float32's precision from one op to the next, as in ONNX Runtime. A Cast down that
the graph asks for still rounds, and an op whose result jumps, such as a comparison, sees rounded inputs.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from mmrt import dtypes
from mmrt.dtypes import FLOAT32, DType
from mmrt.graph.node import WRITTEN_AS, Node, Ref, tensor_name
from mmrt.ops import registry
from mmrt.passes.builder import Deps
from mmrt.passes.folding import SMALL_CONSTANT, Folding

Attrs = Mapping[str, Any]

HALVES = (dtypes.BY_NAME["float16"], dtypes.BY_NAME["bfloat16"])

_ARITHMETIC = frozenset(("elementwise", "special", "linalg", "nn", "sliding", "reductions", "fused", "resize"))
_DEPEND_ON_BITS = frozenset(("Bitcast", "NextAfter", "ApproximateEqual", "_Narrow"))
_JUMP = frozenset(
    """Less LessEqual Greater GreaterEqual Equal NotEqual Sign Floor Ceil Round Rint FloorDiv FloorMod Mod TruncateDiv
    TruncateMod DivNoNan MulNoNan Xdivy Xlogy Xlog1py""".split()  # noqa: SIM905
)
_READ_SHAPES = frozenset(("Shape", "ShapeN", "Size", "Rank"))


@cache
def _shared(**attrs: Any) -> Attrs:
    """Nodes whose attributes are one object share their folded results and their lowerings."""
    return attrs


class Widening:
    """`visit` takes each new node through all the passes, this one included."""

    def __init__(self, folding: Folding, visit: Callable[[Node, Deps], None]) -> None:
        self.builder, self.folding, self.visit = folding.builder, folding, visit
        self.made: dict[tuple[str, Deps], Ref] = {}
        self.attrs: list[Attrs] = []

    def rewrite(self, node: Node, deps: Deps) -> bool:
        """Replace the builder's newest node by work in float32, if it is on narrow tensors. Say whether it is gone."""
        if node.op == "Cast":
            results = self._cast(node, deps)
        elif any(self._is_half(ref) or self._holder(ref) for ref in node.inputs):
            results = self._on_holders(node, deps)
        else:
            return False
        return self.replace(node, results, deps)

    def replace(self, node: Node, results: list[Ref], deps: Deps) -> bool:
        """Let `results`, if there are any, stand for those of `node`."""
        if results:
            del self.builder.nodes[node.name]
            self.builder.forward(node.name, results, deps)
        return bool(results)

    def add(self, name: str, op: str, inputs: list[Ref], attrs: Attrs, deps: Deps) -> Ref:
        """Return the first result of a new node. One name always stands for one computation."""
        if (name, deps) not in self.made:
            is_taken = name in self.builder.deps  # by the same work on another branch
            node = Node(f"{name}#{len(self.made)}" if is_taken else name, op, tuple(inputs), attrs)
            self.visit(node, deps)
            self.made[name, deps] = self.builder.resolve((node.name, 0))
        return self.made[name, deps]

    def held(self, name: str, holder: Ref, dtype: DType, deps: Deps) -> Ref:
        """Return the tensor of `dtype` that `holder` holds."""
        return self.add(f"{name}#narrow", "_Narrow", [holder], _shared(dtype=dtype), deps)

    def wide(self, ref: Ref, deps: Deps, must_round: bool = False) -> Ref:
        """Return a tensor in float32. With `must_round`, it has no more precision than its own dtype."""
        dtype, holder, name = self.builder.dtypes.of(ref), self._holder(ref), f"{tensor_name(ref)}#wide"
        if dtype is FLOAT32:
            return ref
        if holder is None:
            return self.add(name, "Cast", [ref], _shared(SrcT=dtype, DstT=FLOAT32), deps)
        if dtype in HALVES and (must_round or self.builder.nodes[ref[0]].op == "Cast"):
            return self.add(name, "_Rounded", [holder], _shared(precision=dtype.name), deps)
        return holder

    def must_stay_narrow(self, ref: Ref) -> bool:
        """Say whether a tensor is a weight whose float32 copy would have no home, and so be made again in every run."""
        weights = self.builder.constants.get(ref)
        return weights is not None and not self.folding.keep and weights.size * FLOAT32.itemsize > SMALL_CONSTANT

    def lasting(self, attrs: Attrs) -> Attrs:
        """Keep a new node's attributes alive, as folding knows them by their `id`."""
        self.attrs.append(attrs)
        return attrs

    def _is_half(self, ref: Ref) -> bool:
        return self.builder.dtypes.of(ref) in HALVES

    def _holder(self, ref: Ref) -> Ref | None:
        """Return the float32 tensor that `ref` is made from, if there is one."""
        maker = self.builder.nodes.get(ref[0])
        if maker is None or maker.op not in ("_Narrow", "Cast") or len(maker.inputs) != 1:
            return None
        is_rounding = self._is_half(ref) and self.builder.dtypes.of(maker.inputs[0]) is FLOAT32
        return maker.inputs[0] if maker.op == "_Narrow" or (is_rounding and not maker.attrs.get("Truncate")) else None

    def _cast(self, node: Node, deps: Deps) -> list[Ref]:
        if len(node.inputs) != 1 or not self._holder(x := node.inputs[0]):
            return []
        target = node.attrs.get("DstT")
        if target is FLOAT32:
            return [self.wide(x, deps)]
        if target in HALVES and not (self._is_half(x) or node.attrs.get("Truncate")):
            attrs = _shared(SrcT=FLOAT32, DstT=target)
            return [self.add(f"{node.name}#float32", "Cast", [self.wide(x, deps)], attrs, deps)]
        return []

    def _on_holders(self, node: Node, deps: Deps) -> list[Ref]:
        """Return the results of the same op in float32, or nothing if it cannot be done so."""
        dtype_of, count = self.builder.dtypes.of, registry.output_count(node)
        positions = self._widened_inputs(node)
        narrow = {dtype_of(node.inputs[position]) for position in positions}
        if not count or len(narrow) != 1 or any(self.must_stay_narrow(node.inputs[at]) for at in positions):
            return []
        (dtype,), inputs = narrow, list(node.inputs)
        results = [dtype_of((node.name, port)) for port in range(count)]
        is_test = node.op in _JUMP or node.op in _READ_SHAPES
        if dtype is None or None in results or not (is_test or dtype in results):
            return []
        for position in positions:
            holder = self._holder(inputs[position]) if node.op in _READ_SHAPES else None
            inputs[position] = holder or self.wide(inputs[position], deps, node.op in _JUMP)
        name = f"{node.name}#float32"
        self.visit(Node(name, node.op, tuple(inputs), self._attrs_in_float32(node, dtype)), deps)
        made = [self.builder.resolve((name, port)) for port in range(count)]
        return [
            self.held(f"{name}{port}", ref, dtype, deps) if own is dtype and node.op not in _READ_SHAPES else ref
            for port, (ref, own) in enumerate(zip(made, results, strict=True))
        ]

    def _widened_inputs(self, node: Node) -> list[int]:
        """Return the positions of the inputs that `node` would take in float32."""
        definition, inputs = registry.find(node.op), node.inputs
        if definition is None or not (definition.family and definition.pure) or node.op in _DEPEND_ON_BITS:
            return []
        halves = [position for position, ref in enumerate(inputs) if self._is_half(ref)]
        held = [position for position, ref in enumerate(inputs) if self._holder(ref)]
        if node.op in _READ_SHAPES:
            return held if len(held) == len(inputs) else []
        if definition.family in _ARITHMETIC and halves:
            return halves
        if node.op == "SelectV2":
            moved = list(range(1, len(inputs)))
        elif node.op == "_Pool" and not node.attrs.get("average"):
            moved = [0]
        else:
            moved = list(range(len(inputs))[definition.view_inputs or slice(0)])
        if halves:
            return halves if any(position in held for position in moved) else []
        is_exact = all(position in held for position in moved)  # float32 may not hold another int32
        dtype = self.builder.dtypes.of(inputs[moved[0]]) if moved and is_exact else None
        is_alone = all(self.builder.dtypes.of(ref) is not dtype for at, ref in enumerate(inputs) if at not in moved)
        return moved if dtype and is_alone else []

    def _attrs_in_float32(self, node: Node, narrow: DType) -> Attrs:
        attrs = {key: FLOAT32 if value is narrow else value for key, value in node.attrs.items()}
        return self.lasting({WRITTEN_AS: node.op, **attrs})
