"""Writing a model with a graph: what its frontend stores, and then the prepared graph."""

from __future__ import annotations

import json
from collections.abc import Iterable

from mmrt.converter.plan_writer import store
from mmrt.converter.report import Report
from mmrt.errors import InvalidArgumentError
from mmrt.frontends import SourceGraph
from mmrt.graph.node import TARGET, Ref
from mmrt.ops import registry
from mmrt.passes.folding import Keep
from mmrt.runtime import needs
from mmrt.runtime.source import Source
from mmrt.storage.package import NEEDS, Package
from mmrt.storage.writer import Writer


def convert_graph(
    package: Package,
    writer: Writer,
    report: Report,
    outputs: Iterable[str] | None,
    layouts: bool,
    keep: Keep,
    strict: bool,
) -> None:
    source = Source(package, keep=keep)
    fetches = None if outputs is None else _prune(source, [outputs] if isinstance(outputs, str) else list(outputs))
    graph = source.prepare_whole(fetches)
    if strict:
        needs.require_ops(graph, package.path)
    report.missing_ops = source.missing_ops(graph, is_pruned=fetches is not None)
    offsets = source.graph.store(package, source.graph, fetches, writer, report)
    report.prepared_bytes, report.layout_bytes, report.program_bytes = store(graph, writer, offsets, layouts)
    if report.program_bytes:  # with which a Session does not read the graph
        writer.add_section(NEEDS, json.dumps(needs.needed_ops(graph)).encode())


def _prune(source: Source, outputs: list[str]) -> list[Ref]:
    """Return the tensors that `outputs` name, and drop the signatures that give any other."""
    if not outputs:
        raise InvalidArgumentError("outputs is empty, which would leave no graph")
    graph = source.graph
    with source.blaming():
        refs = dict.fromkeys(ref for name in outputs for ref in _named(graph, name))
    for ref in refs:
        source.check(ref)
    fetches = [(name, TARGET if registry.output_count(graph.nodes[name]) == 0 else port) for name, port in refs]
    for name, sides in list(graph.signatures.items()):
        tensors = {key: set(graph.names.behind([value])) for key, value in sides["outputs"].items()}
        kept = {key: sides["outputs"][key] for key in tensors if tensors[key] and tensors[key] <= set(fetches)}
        if len(kept) == len(tensors) or not kept.keys().isdisjoint(outputs):
            sides["outputs"] = kept  # one that was asked for by some of its keys stays, with those alone
        else:
            del graph.signatures[name]
    return fetches


def _named(graph: SourceGraph, name: str) -> list[Ref]:
    """Return the tensor of this name or, if the graph has none, those that the signatures give under it as a key."""
    keyed = [sides["outputs"][name] for sides in graph.signatures.values() if name in sides["outputs"]]
    is_tensor = graph.names.has(name, graph.nodes)
    return (not is_tensor and graph.names.behind(keyed)) or [graph.names.resolve(name)]
