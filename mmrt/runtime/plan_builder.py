"""Planning: from nodes to a routine, which is calls in order over numbered slots."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from mmrt.compiler.lowering import LOWERINGS
from mmrt.compiler.partition import Partition
from mmrt.compiler.scheduling import MOVES, schedule
from mmrt.errors import NotFoundError, UnimplementedError
from mmrt.executor._executor import SHORTCUTS, Call, Loop, Plan, ProgramCache, Shortcut
from mmrt.graph.model import Graph
from mmrt.graph.node import Node, Ref, tensor_name
from mmrt.ops import registry
from mmrt.runtime.kernels import SessionKernels


def plan(
    graph: Graph, nodes: list[Node], inputs: Sequence[Ref], outputs: Sequence[Ref], kernels: SessionKernels
) -> Plan:
    """Return a routine that runs `nodes`, which are in order."""
    if missing := registry.unrunnable([node for node in nodes if node.op not in LOWERINGS]):
        raise UnimplementedError(f"it needs {registry.describe_missing(missing)}")
    if any(node.op == "_Loop" for node in nodes):
        from mmrt.compiler.loops import nest

        nodes = nest(nodes, graph.constants)
    return PlanBuilder(graph, kernels, set()).routine(nodes, inputs, outputs)


class PlanBuilder:
    """The ops `in_numpy` are never native."""

    def __init__(self, graph: Graph, kernels: SessionKernels, in_numpy: set[str]) -> None:
        self.graph, self.kernels, self.in_numpy = graph, kernels, in_numpy

    def routine(
        self, nodes: list[Node], inputs: Sequence[Ref], outputs: Sequence[Ref], growing: Iterable[str] = ()
    ) -> Plan:
        graph = self.graph
        stages = [
            (
                work if isinstance(work, Node) else Partition(graph, work, self.kernels.runtime, self.kernels.get),
                [(name, 0) for name in guards],
            )
            for work, guards in schedule(graph, nodes, set(inputs), self.in_numpy, set(growing))
        ]
        last_reader: dict[Ref, object] = {ref: stage for stage, guards in stages for ref in (*stage.inputs, *guards)}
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

        calls = []
        for stage, guards in stages:
            reads, tests = [slots[ref] for ref in stage.inputs], [slots[ref] for ref in guards]
            frees = [slots[ref] for ref in stage.inputs if last_reader[ref] is stage]
            if isinstance(stage, Node):
                writes = [(ref[1], slots[ref]) for ref in ports.pop(stage.name, ())]
                kernel, takes = self.kernel(stage, writes), getattr(registry.find(stage.op), "donated_input", None)
                calls.append(Call(kernel, str(stage), reads, writes, frees, tests, takes, _shortcut(stage)))
            else:
                stage.outputs = [ref for node in stage.nodes for ref in ports.pop(node.name, ())]
                writes = [(position, slots[ref]) for position, ref in enumerate(stage.outputs)]
                segment = ProgramCache(self.kernels.runtime, partial(stage.specialise, self.again), stage.by_value)
                calls.append(Call(segment, "native steps", reads, writes, frees, tests))
        for refs in ports.values():
            raise NotFoundError(f"nothing gives the tensor {tensor_name(refs[0])}")
        return Plan(calls, values, [slots[ref] for ref in outputs])

    def again(self, nodes: list[Node], inputs: list[Ref], outputs: list[Ref], in_numpy: set[str]) -> Plan:
        return PlanBuilder(self.graph, self.kernels, self.in_numpy | in_numpy).routine(nodes, inputs, outputs)

    def kernel(self, node: Node, writes: list[tuple[int, int]]) -> Any:
        if node.op == "_Loop" and (body := node.attrs.get("body")):
            return Loop(self.routine(body.nodes, body.inputs, body.outputs, body.growing), body.carried, body.exits)
        only_passes = node.op in MOVES or (node.op == "Merge" and not any(output for output, _ in writes))
        return None if only_passes else self.kernels.get(node)


def _shortcut(node: Node) -> Shortcut | None:
    if node.op not in SHORTCUTS:
        return None
    return Shortcut(node.op, **node.attrs) if node.op == "_Branch" else Shortcut(node.op)
