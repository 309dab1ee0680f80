"""Partition: a run of native nodes, its program for each set of input shapes, and the fallback to NumPy."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np

from mmrt._ceiling import Ceiling
from mmrt._core import as_results
from mmrt.compiler._codegen import Recipe, Recorder, UnsupportedError, Value, program_of
from mmrt.compiler.lowering import lowering_of
from mmrt.compiler.repeats import keeping_repeats
from mmrt.compiler.scheduling import SHAPE_OPS, Run
from mmrt.dtypes import Array
from mmrt.errors import ResourceExhaustedError
from mmrt.executor._executor import Plan, Program, Runtime
from mmrt.graph.model import Graph
from mmrt.graph.node import Node, Ref
from mmrt.ops.registry import Compute

if TYPE_CHECKING:
    from mmrt.compiler.tracing import Tracing

Demoted = dict[str, str]  # the nodes that run in NumPy after all, by name, each with the reason
Replan = Callable[[list[Node], list[Ref], list[Ref], Demoted], Plan]  # takes the nodes, the inputs and the outputs

_SHAPES_PER_TRACE = 8  # that are lowered before tracing is worth its time. The wait doubles after each trace


class Partition:
    """Native nodes that run as one program. The `inputs` marked in `by_value` are shapes or axes, not data."""

    def __init__(self, graph: Graph, nodes: Run, runtime: Runtime, kernel_of: Callable[[Node], Compute]) -> None:
        self.graph, self.runtime, self.kernel_of = graph, runtime, kernel_of
        self.nodes = [node for node, _ in nodes]
        self.outputs: list[Ref] = []
        self.lines: list[list[Any]] = [[node, (*range(len(node.inputs))[part],), None] for node, part in nodes]
        self._by_attrs: dict[tuple[str, int, bool], Compute] = {}
        self.constants: dict[Ref, Any] = {}
        self._recipe: Recipe | None = None
        self._lowered, self._next_trace = 0, _SHAPES_PER_TRACE
        own = {node.name for node in self.nodes}
        outside: dict[Ref, bool] = {}
        for node, symbolic, _ in self.lines:
            taken = set(symbolic)
            for position, ref in enumerate(node.inputs):
                if ref[0] in own:
                    continue
                if ref in graph.constants:
                    self.constants[ref] = graph.constants[ref]
                else:
                    outside[ref] = outside.get(ref) or not (node.op in SHAPE_OPS or position in taken)
        self.inputs, self.by_value = list(outside), list(outside.values())

    @cached_property
    def tracing(self) -> Tracing:
        from mmrt.compiler.tracing import Tracing  # which a model that meets few shapes does without

        return Tracing()

    def specialise(self, replan: Replan, arrays: list[Array]) -> Program | Plan:
        """Return the program for inputs like `arrays` or, if some nodes cannot be lowered, a plan that demotes them."""
        if self._recipe is not None and (program := self._recipe.program(self.runtime, arrays)) is not None:
            return program
        demoted = Demoted()
        try:
            program = self._lower(arrays, demoted)
        except ResourceExhaustedError:
            raise
        except Exception as error:
            program = None
            if not demoted:  # no one node is to blame
                reason = _reason(error, f"the {len(self.nodes)} nodes from {self.nodes[0]}", arrays)
                demoted = {node.name: reason for node in self.nodes}
        if program is None:
            return replan(self.nodes, self.inputs, self.outputs, demoted)
        self._lowered += 1
        if self._lowered >= self._next_trace:
            self._next_trace *= 2
            self._recipe = self.tracing.trace(self, [*arrays]).recipe
        return program

    def _lower(self, arrays: list[Array], demoted: Demoted) -> Program | None:
        """Return the program for inputs like `arrays`, unless some nodes fail. Those are all added to `demoted`."""
        recorder = Recorder()
        inputs = recorder.inputs(arrays, self.by_value)
        known = self.constants | dict(zip(self.inputs, inputs, strict=True))
        on_failure = partial(self._demote, known, recorder, demoted)
        with np.errstate(all="ignore"), Ceiling():
            recorder.lower(self.lines, known, self.graph.layouts, self.lowering, on_failure)
        if demoted:
            return None
        return program_of(recorder, self.runtime, inputs, [known[ref] for ref in self.outputs], self.constants.values())

    def _demote(
        self, known: dict[Ref, Any], recorder: Recorder, demoted: Demoted, node: Node, error: Exception
    ) -> list[Any]:
        """Learn the shapes of a failed node's results from its definition, so that one record finds every failure."""
        try:
            inputs = [_ones(x) if type(x) is Value else x for x in map(known.__getitem__, node.inputs)]
            results = as_results(self.kernel_of(node)(*inputs))
        except Exception:  # the graph's mistake: the run will end at this node, with the definition's own message
            demoted.update({later.name: "" for later in self.nodes[self.nodes.index(node) :]})
            raise
        is_empty = not all(array.size for array in (*inputs, *results))
        demoted[node.name] = "a tensor is empty" if is_empty else _reason(error, str(node), inputs)
        reads_data = any(type(known[ref]) is Value for ref in node.inputs)
        return recorder.inputs(results, [False] * len(results)) if reads_data else results

    def lowering(self, node: Node, on_values: bool) -> Compute:
        """No native op has state, so nodes with the same attributes share one function."""
        if (lower := self._by_attrs.get(key := (node.op, id(node.attrs), on_values))) is None:
            lower = lowering_of(node, self.kernel_of) if on_values else keeping_repeats(node.op, self.kernel_of(node))
            self._by_attrs[key] = lower
        return lower


def _ones(like: Value | Array) -> Array:
    return np.broadcast_to(np.ones((), like.dtype), like.shape)


def _reason(error: Exception, culprit: str, inputs: list[Array]) -> str:
    """Say why valid work is not native. Any error but the compiler's way of declining is its bug, and is logged."""
    types = ", ".join(f"{array.dtype}{list(array.shape)}" for array in inputs)
    if isinstance(error, UnsupportedError):
        return f"no native step for these attributes on {types}"
    import logging  # slow to import, so only on demand

    message = "a bug in the compiler makes %s run in NumPy, on %s. The answers are right, but slower."
    logging.getLogger("mmrt.compiler").error(message, culprit, types, exc_info=error)
    return f"the compiler failed with {error!r}"
