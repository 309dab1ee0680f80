"""Planning: from nodes to a plan, which is calls in order over numbered slots."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

from mmrt.compiler.lowering import LOWERINGS
from mmrt.compiler.partition import Demoted, Partition
from mmrt.compiler.scheduling import PASSED_ON, schedule
from mmrt.errors import NotFoundError, UnimplementedError
from mmrt.executor._executor import SCALAR_OPS, Call, Loop, Plan, ProgramCache, ScalarKernel
from mmrt.graph.model import Graph
from mmrt.graph.node import Node, Ref, tensor_name
from mmrt.ops import registry
from mmrt.runtime.kernels import SessionKernels


def plan(
    graph: Graph, nodes: list[Node], inputs: Sequence[Ref], outputs: Sequence[Ref], kernels: SessionKernels
) -> Plan:
    """Return a plan that runs `nodes`, which are in order."""
    if missing := registry.unrunnable([node for node in nodes if node.op not in LOWERINGS]):
        raise UnimplementedError(f"it needs {registry.describe_missing(missing)}")
    if any(node.op == "_Loop" for node in nodes):
        from mmrt.compiler.loops import nest

        nodes = nest(nodes, graph)
    return PlanBuilder(graph, kernels, {}).build(nodes, inputs, outputs)


class PlanBuilder:
    """The `demoted` nodes are never native, and their labels in a profile say why."""

    def __init__(self, graph: Graph, kernels: SessionKernels, demoted: Demoted) -> None:
        self.graph, self.kernels, self.demoted = graph, kernels, demoted

    def build(
        self, nodes: list[Node], inputs: Sequence[Ref], outputs: Sequence[Ref], growing: Iterable[str] = ()
    ) -> Plan:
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

        calls = []
        for stage, predicates in stages:
            reads, tests = [slots[ref] for ref in stage.inputs], [slots[ref] for ref in predicates]
            frees = [slots[ref] for ref in stage.inputs if last_reader[ref] is stage]
            if isinstance(stage, Node):
                writes = [(ref[1], slots[ref]) for ref in ports.pop(stage.name, ())]
                donated = getattr(registry.find(stage.op), "donated_input", None)
                label = f"{stage}: {reason}" if (reason := self.demoted.get(stage.name)) else str(stage)
                kernel = self.kernel(stage, writes)
                calls.append(Call(kernel, label, reads, writes, frees, tests, donated, _scalar_kernel(stage)))
            else:
                stage.outputs = [ref for node in stage.nodes for ref in ports.pop(node.name, ())]
                writes = [(position, slots[ref]) for position, ref in enumerate(stage.outputs)]
                programs = ProgramCache(self.kernels.runtime, partial(stage.specialise, self.replan), stage.by_value)
                calls.append(Call(programs, "native steps", reads, writes, frees, tests))
        for refs in ports.values():
            raise NotFoundError(f"nothing gives the tensor {tensor_name(refs[0])}")
        return Plan(calls, values, [slots[ref] for ref in outputs])

    def replan(self, nodes: list[Node], inputs: list[Ref], outputs: list[Ref], demoted: Demoted) -> Plan:
        return PlanBuilder(self.graph, self.kernels, demoted).build(nodes, inputs, outputs)

    def kernel(self, node: Node, writes: list[tuple[int, int]]) -> Any:
        if node.op == "_Loop" and (body := node.attrs.get("body")):
            return Loop(self.build(body.nodes, body.inputs, body.outputs, body.growing), body.carried, body.exits)
        only_passes = node.op in PASSED_ON or (node.op == "Merge" and not any(output for output, _ in writes))
        return None if only_passes else self.kernels.get(node)


def _scalar_kernel(node: Node) -> ScalarKernel | None:
    if node.op not in SCALAR_OPS:
        return None
    return ScalarKernel(node.op, **node.attrs) if node.op == "_Branch" else ScalarKernel(node.op)
