"""`mmrt inspect` and `mmrt verify`."""

from __future__ import annotations

import argparse
import json
from collections import Counter
from typing import Any

from mmrt import formats, frontends
from mmrt.compiler.lowering import WEIGHTED
from mmrt.compiler.scheduling import GATHERS, gives_float32
from mmrt.errors import DataLossError, Error
from mmrt.graph.interface import Interface, Port, shape_text
from mmrt.graph.model import Graph
from mmrt.graph.names import public_name
from mmrt.graph.node import WRITTEN_AS, Node
from mmrt.ops import registry
from mmrt.runtime import needs, plan_store
from mmrt.runtime.source import Source
from mmrt.storage.narrow_package import NarrowPackage
from mmrt.storage.package import ONNX_GRAPH, Package
from mmrt.text import count_of, printable, size_of, table

_LISTED = 20  # tensors, unless all are asked for
_WIDEST = 77  # characters shown of a value of metadata


def describe(package: Package) -> dict[str, Any]:
    facts: dict[str, Any] = {
        "path": package.path,
        "format": package.format,
        "bytes": sum(file.nbytes for file in package.files),
        "content_id": package.content_id,
        "metadata": package.metadata,
        "inputs": [],
        "outputs": [],
        "signatures": {},
        "tensors": [
            {"name": name, "dtype": entry.dtype.name, "shape": entry.shape, "bytes": entry.nbytes}
            | ({"quantization": entry.quantization} if entry.quantization else {})
            | _stored_as(package, name)
            for name, entry in zip(package, map(package.entry, package), strict=True)
        ],
        "ops": {},
        "steps": [],
        "missing_ops": {},
    }
    if frontends.has_graph(package):
        source = Source(package)
        graph = plan_store.read(package) or source.prepare_whole()
        with source.blaming():
            if source.graph.interface and source.graph.as_written:
                facts |= _as_declared(source.graph.interface(None), list(source.graph.as_written()))
            else:
                facts |= _from_nodes(source, graph)
        facts["signatures"], facts["missing_ops"] = graph.signatures, source.missing_ops(graph)
        with plan_store.relying_on(package.path, (Error,)):
            facts["steps"] = [_step(node) for node in graph.nodes.values() if _has_weights(node, graph)]
    return facts


def _stored_as(package: Package, name: str) -> dict[str, str]:
    numbers = package.numbers_of(name) if isinstance(package, NarrowPackage) else None
    return {"stored_as": numbers} if numbers else {}


def _has_weights(node: Node, graph: Graph) -> bool:
    is_of_kind = node.op in (*WEIGHTED, *GATHERS, "_TransposedConvolution") and gives_float32(graph, node)
    return is_of_kind and any(ref in graph.constants and graph.constants[ref].ndim > 1 for ref in node.inputs)


def _step(node: Node) -> dict[str, str]:
    """Describe a product or a lookup. Its precision ends with "weights" if only those are narrow."""
    precision = "float32"
    if "form" in node.attrs:
        precision = node.attrs["form"][0] + " weights" * (node.attrs.get("activations", "float32") == "float32")
    name, op = node.name.partition("#")[0], node.attrs.get(WRITTEN_AS, node.op)
    return {"node": public_name(name), "op": str(op), "precision": str(precision)}


def _from_nodes(source: Source, graph: Graph) -> dict[str, Any]:
    """Describe the inputs, outputs and ops of a model that declares none."""
    inputs = [
        {"name": graph.names.of(ref), "dtype": dtype and dtype.name, "shape": shape}
        for ref, (dtype, shape) in graph.inputs().items()
    ]
    nodes, top_level, functions, outputs = source.graph.nodes, source.graph.top_level, source.graph.functions, []
    for node, port in graph.results():
        name = graph.names.of((node, port))
        if node not in nodes or node not in top_level:
            raise DataLossError(f"{source.path} is damaged: its output {name!r} is not in its graph")
        dtype, op = registry.output_dtype(nodes[node], port), top_level[node].op
        outputs.append({"name": name, "dtype": dtype and dtype.name, "op": op})
    written = [*top_level.values(), *(node for each in functions.values() for node in each.nodes.values())]
    return {"inputs": inputs, "outputs": outputs, "ops": dict(Counter(node.op for node in written).most_common())}


def _as_declared(interface: Interface, written: list[tuple[str, list[str]]]) -> dict[str, Any]:
    makers = {name: op for op, names in written for name in names}
    return {
        "inputs": [*map(_described, interface.inputs.values())],
        "outputs": [_described(port) | {"op": makers.get(name, "")} for name, port in interface.outputs.items()],
        "ops": dict(Counter(op for op, _ in written).most_common()),
    }


def _described(port: Port) -> dict[str, Any]:
    dtype = " of ".join([*port.containers, port.dtype])
    return {"name": port.name, "dtype": dtype, "shape": port.shape, "named_shape": port.sizes}


def verify(path: str) -> None:
    with formats.open(path) as package, package.guard:
        contents = f"{count_of(len(package), 'tensor')} in {size_of(sum(file.nbytes for file in package.files))}"
        if package.has_graph(ONNX_GRAPH) and not package.has_checksums:
            lacks = _remark_on_ops(needs.missing_ops(Source(package).prepare_whole()))
            line = f"{path}: a valid graph, and {contents} that ONNX keeps no checksums of{lacks}"
        else:
            package.verify()
            line = f"{path}: OK, {contents}{_remark_on_graph(package)}"
        print(printable(line), flush=True)


def _remark_on_graph(package: Package) -> str:
    """Say what would keep a package whose bytes are right from running."""
    if not frontends.has_graph(package):
        return ""
    try:
        graph = plan_store.read(package) or Source(package).prepare_whole()
        with plan_store.relying_on(package.path, (Error,)):
            missing = needs.missing_ops(graph)
    except Error as error:
        return f", but its graph cannot be prepared: {error}"
    return _remark_on_ops(missing)


def _remark_on_ops(missing: dict[str, str]) -> str:
    return f", but it needs {registry.describe_missing(missing)}" if missing else ""


def inspect(args: argparse.Namespace) -> None:
    with formats.open(args.model) as package, package.guard:
        facts = describe(package)
    if args.json:
        print(json.dumps(facts, indent=2))
        return

    def section(header: list[str], rows: list[list[object]], right: int = 0) -> None:
        if rows:
            print(f"\n{table(header, rows, right)}")

    def dtype_of(tensor: dict[str, Any]) -> str:
        kind = tensor["quantization"].get("type", "quantised") if "quantization" in tensor else None
        kind = f"stored as {tensor['stored_as']}" if "stored_as" in tensor else kind
        return f"{tensor['dtype']} ({kind})" if kind else str(tensor["dtype"])

    def tensors_of(value: dict[str, Any]) -> str:
        if "parts" in value:
            return f"{value['kind']}: {', '.join(str(part['tensor']) for part in value['parts'])}"
        return value["tensor"] or "composite"

    def shape_of(item: dict[str, Any]) -> str:
        return "any" if item["shape"] is None else shape_text(item.get("named_shape", item["shape"]))

    tensors, outputs, missing = facts["tensors"], facts["outputs"], facts["missing_ops"]
    lacking = {op.partition(" [")[0].removeprefix("ai.onnx::") for op in missing}
    weights = f"{count_of(len(tensors), 'tensor')} of {size_of(sum(tensor['bytes'] for tensor in tensors))}"
    print(f"{printable(facts['path'])}: {facts['format']}, {size_of(facts['bytes'])}, with {weights}")
    section(
        ["metadata", "value"],
        [[key, value[:_WIDEST] + "..." * (len(value) > _WIDEST)] for key, value in facts["metadata"].items()],
    )
    section(["input", "dtype", "shape"], [[i["name"], i["dtype"] or "?", shape_of(i)] for i in facts["inputs"]])
    if any("shape" in output for output in outputs):
        section(["output", "dtype", "shape", "op"], [[o["name"], o["dtype"], shape_of(o), o["op"]] for o in outputs])
    else:
        section(["output", "dtype", "op"], [[o["name"], o["dtype"] or "?", o["op"]] for o in outputs])
    section(
        ["signature", "side", "key", "dtype", "shape", "tensor"],
        [
            [name, side[:-1], key, each["dtype"] or "?", shape_of(each), tensors_of(each)]
            for name, sides in facts["signatures"].items()
            for side, described in sides.items()
            for key, each in described.items()
        ],
    )
    shown = tensors if args.all or len(tensors) <= _LISTED else sorted(tensors, key=lambda t: -t["bytes"])[:_LISTED]
    section(
        ["tensor", "dtype", "shape", "size"],
        [[t["name"], dtype_of(t), shape_of(t), size_of(t["bytes"])] for t in shown],
        1,
    )
    if len(shown) < len(tensors):
        print(f"... and {len(tensors) - len(shown)} no larger; --all lists them")
    section(["op", "nodes"], [[op + " (missing)" * (op in lacking), count] for op, count in facts["ops"].items()], 1)
    if any(step["precision"] != "float32" for step in facts["steps"]):
        kinds = Counter((step["op"], step["precision"]) for step in facts["steps"])
        if args.all or len(facts["steps"]) <= _LISTED:
            section(["step", "op", "precision"], [list(step.values()) for step in facts["steps"]])
        else:
            section(["op", "precision", "steps"], [[*kind, count] for kind, count in kinds.most_common()], 1)
    if missing:
        print(f"\nThe graph has {printable(registry.describe_missing(missing))}")
