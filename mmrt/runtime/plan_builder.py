"""Planning: from nodes to a plan, which is calls in order over numbered slots."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

from mmrt.compiler.lowering import LOWERINGS
from mmrt.compiler.partition import Demoted, Partition
from mmrt.compiler.scheduling import schedule
from mmrt.errors import NotFoundError, UnimplementedError
from mmrt.executor._executor import Call, Loop, Plan, ProgramCache
from mmrt.graph.model import Graph
from mmrt.graph.node import Node, Ref, tensor_name
from mmrt.ops import registry
from mmrt.runtime.calls import call_of
from mmrt.runtime.kernels import SessionKernels


class Stage(NamedTuple):
    """What becomes one call, with its slots as `Call` takes them. A loop has the outline of its `body`."""

    work: Node | Partition
    reads: list[int]
    writes: list[tuple[int, int]]
    frees: list[int]
    predicates: list[int]
    body: Outline | None = None


class Outline(NamedTuple):
    """A plan before its kernels are built. `slots` holds the constants, and None for every other tensor."""

    stages: list[Stage]
    slots: list[Any]
    results: list[int]


def plan(
    graph: Graph, nodes: list[Node], inputs: Sequence[Ref], outputs: Sequence[Ref], kernels: SessionKernels
) -> Plan:
    """Return a plan that runs `nodes`, which are in order."""
    return PlanBuilder(graph, kernels, {}).build(outline(graph, nodes, inputs, outputs, kernels))


def outline(
    graph: Graph, nodes: list[Node], inputs: Sequence[Ref], outputs: Sequence[Ref], kernels: SessionKernels
) -> Outline:
    if missing := registry.unrunnable([node for node in nodes if node.op not in LOWERINGS]):
        raise UnimplementedError(f"it needs {registry.describe_missing(missing)}")
    if any(node.op == "_Loop" for node in nodes):
        from mmrt.compiler.loops import nest

        nodes = nest(nodes, graph)
    return PlanBuilder(graph, kernels, {}).outline(nodes, inputs, outputs)


class PlanBuilder:
    """The `demoted` nodes are never native, and their labels in a profile say why."""

    def __init__(self, graph: Graph, kernels: SessionKernels, demoted: Demoted) -> None:
        self.graph, self.kernels, self.demoted = graph, kernels, demoted

    def outline(
        self, nodes: list[Node], inputs: Sequence[Ref], outputs: Sequence[Ref], growing: Iterable[str] = ()
    ) -> Outline:
        graph = self.graph
        stages = [
            (
                work if isinstance(work, Node) else Partition(graph, work, self.kernels.runtime, self.kernels.get),
                [(name, 0) for name in predicates],
            )
            for work, predicates in schedule(graph, nodes, set(inputs), self.demoted, set(growing))
        ]
        last_reader: dict[Ref, object] = {
            ref: stage for stage, predicates in stages for ref in (*stage.inputs, *predicates)
        }
        last_reader.update(dict.fromkeys(outputs))
        ports: dict[str, list[Ref]] = {}
        slots = {ref: slot for slot, ref in enumerate(inputs)}
        values: list[Any] = [None] * len(inputs)
        for ref in last_reader:
            if ref not in slots:
                slots[ref] = len(values)
                values.append(graph.constants.get(ref))
                if ref not in graph.constants:
                    ports.setdefault(ref[0], []).append(ref)

        outlined = []
        for stage, predicates in stages:
            reads, tests = [slots[ref] for ref in stage.inputs], [slots[ref] for ref in predicates]
            frees = [slots[ref] for ref in stage.inputs if last_reader[ref] is stage]
            if isinstance(stage, Node):
                writes = [(ref[1], slots[ref]) for ref in ports.pop(stage.name, ())]
            else:
                stage.outputs = [ref for node in stage.nodes for ref in ports.pop(node.name, ())]
                writes = [(position, slots[ref]) for position, ref in enumerate(stage.outputs)]
            loop = stage.attrs.get("body") if isinstance(stage, Node) and stage.op == "_Loop" else None
            body = self.outline(loop.nodes, loop.inputs, loop.outputs, loop.growing) if loop else None
            outlined.append(Stage(stage, reads, writes, frees, tests, body))
        for refs in ports.values():
            raise NotFoundError(f"nothing gives the tensor {tensor_name(refs[0])}")
        return Outline(outlined, values, [slots[ref] for ref in outputs])

    def build(self, outline: Outline) -> Plan:
        return Plan(map(self._call, outline.stages), outline.slots, outline.results)

    def _call(self, stage: Stage) -> Call:
        work, slots = stage.work, (stage.reads, stage.writes, stage.frees, stage.predicates)
        if isinstance(work, Partition):
            programs = ProgramCache(self.kernels.runtime, partial(work.specialise, self._replan), work.by_value)
            return Call(programs, "native steps", *slots)
        if stage.body is not None:
            loop = work.attrs["body"]
            return Call(Loop(self.build(stage.body), loop.carried, loop.exits), str(work), *slots)
        label = f"{work}: {reason}" if (reason := self.demoted.get(work.name)) else str(work)
        return call_of(work, self.kernels, label, *slots)

    def _replan(self, nodes: list[Node], inputs: list[Ref], outputs: list[Ref], demoted: Demoted) -> Plan:
        builder = PlanBuilder(self.graph, self.kernels, demoted)
        return builder.build(builder.outline(nodes, inputs, outputs))
