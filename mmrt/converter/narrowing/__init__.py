"""The pass that holds a prepared graph's weights as narrow matrices.

Those that the model gave as narrow numbers keep them exactly. With `convert(precision=...)`, the others are rounded.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mmrt import dtypes
from mmrt.compiler.scheduling import GATHERS
from mmrt.converter.narrow_writer import Narrowed
from mmrt.converter.narrowing.codes import HALVES, Coded, coded
from mmrt.converter.narrowing.grids import Activations, quantised_inputs
from mmrt.converter.narrowing.lossless import lossless
from mmrt.converter.narrowing.rounding import rounded, rounded_activations
from mmrt.converter.narrowing.uses import Use, uses_in
from mmrt.graph.model import PLACEHOLDERS, Graph
from mmrt.graph.node import WRITTEN_AS, Node, Ref, Shape, ordered
from mmrt.passes.folding import Keep
from mmrt.storage.narrow import PANEL

_FEWEST_WIDENED = 16 << 10  # weights of a product in float32, below which widening them costs more than they save


def narrow(graph: Graph, precision: str, keep: Keep) -> list[Narrowed]:
    """Change the products and lookups of `graph` that gain by it to read narrow weights, and return those."""
    uses, readers, made = uses_in(graph), dict[Use, list[Node]](), []
    for name, use in uses.items():
        readers.setdefault(use, []).append(graph.nodes[name])
    quantised = quantised_inputs(graph, [name for name in uses if graph.nodes[name].op not in GATHERS])
    roundable = {} if precision == "float32" else rounded_activations(graph, uses)
    for use, nodes in readers.items():
        matrix, changed = _held(graph, use, nodes, quantised, roundable, precision)
        if matrix is None:
            continue
        made.append(matrix := matrix._replace(cells=keep(matrix.cells)))
        ref = f"{use.ref[0]}#{matrix.form.numbers} {use.depth}{' transposed' * use.is_transposed}", use.ref[1]
        graph.constants[ref], graph.types[ref] = matrix.cells, (dtypes.FLOAT32, Shape(matrix.cells.shape))
        for name, activations in changed.items():
            graph.nodes[name] = _on_cells(graph.nodes[name], ref, matrix, activations)
    if made:
        _tidy(graph)
    return made


def _held(
    graph: Graph,
    use: Use,
    nodes: list[Node],
    quantised: Mapping[str, Activations],
    roundable: Mapping[str, str],
    precision: str,
) -> tuple[Narrowed | None, dict[str, Activations]]:
    """Return the matrix for weights that `nodes` share, if any, and the activations of those that are to read it."""
    width = 1 if all(node.op in GATHERS for node in nodes) else PANEL
    plain = {node.name: Activations("float32", node.inputs[0]) for node in nodes}
    whole = {name: quantised[name] for name in plain if name in quantised}
    lossy = {name: plain[name]._replace(kind=roundable[name]) for name in plain if name in roundable}
    codes = coded(graph.history, use.ref)
    codes = codes and Coded(
        use.oriented(codes.codes), use.oriented(codes.zeros), use.oriented(codes.scales), *codes[3:]
    )
    are_halves = codes is not None and codes.codes.dtype.name in HALVES
    if codes and whole and not are_halves and (matrix := lossless(codes, use.depth, width, meets_integers=True)):
        return matrix, plain | whole
    if lossy and (matrix := rounded(graph, use, precision, width)):
        return matrix._replace(weights=codes.codes) if codes and are_halves else matrix, lossy
    if codes and codes.codes.size >= _FEWEST_WIDENED:
        return lossless(codes, use.depth, width, meets_integers=False), plain
    return None, {}


def _on_cells(node: Node, cells: Ref, matrix: Narrowed, activations: Activations) -> Node:
    attrs: Mapping[str, Any] = {WRITTEN_AS: node.attrs.get(WRITTEN_AS, node.op), "form": tuple(matrix.form)}
    if node.op in GATHERS:
        attrs = {**attrs, "counts_back": node.op == "onnx.Gather"}
        return Node(node.name, "_NarrowGather", (cells, node.inputs[1]), attrs, node.controls)
    own = {key: value for key, value in node.attrs.items() if not isinstance(value, dtypes.DType)}
    upright = {"transpose_b": False} if node.op == "_MatMul" else {}
    attrs = {**own, **attrs, **upright, "product": node.op, "activations": activations.kind}
    if activations.kind in ("whole", "quantised"):
        attrs = {**attrs, "is_uniform": matrix.is_uniform, "has_7_bits": matrix.has_7_bits}
    return Node(node.name, "_NarrowProduct", (activations.x, cells, *activations.grid), attrs, node.controls)


def _tidy(graph: Graph) -> None:
    """Drop what is no longer read. Have a product's scales worked out before it, so that they are its post-ops."""
    products = {name for name, node in graph.nodes.items() if node.op == "_NarrowProduct"}
    for name, node in graph.nodes.items():
        if node.op == "Mul" and node.inputs[0][0] in products and node.inputs[1][0] in graph.nodes:
            _, shape = graph.types[node.inputs[1]]
            if shape is not None and len(shape) <= 1:
                graph.nodes[name] = Node(name, node.op, node.inputs[::-1], node.attrs, node.controls)
    results = graph.resolved(graph.outputs)
    roots = [*(name for name, node in graph.nodes.items() if node.op in PLACEHOLDERS), *(name for name, _ in results)]
    graph.nodes = {node.name: node for node in ordered(graph.nodes, roots)}
    graph.aliases = {ref: to for ref, to in graph.aliases.items() if to[0] in graph.nodes or to in results}
    read = {*results, *(ref for node in graph.nodes.values() for ref in node.inputs)}
    graph.constants = {ref: array for ref, array in graph.constants.items() if ref in read}
    graph.views = {ref: array for ref, array in graph.views.items() if ref in read}
    graph.types = {ref: each for ref, each in graph.types.items() if ref in read or ref[0] in graph.nodes}
