"""Partition: a run of native nodes, its program for each set of input shapes, and the fallback to NumPy."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mmrt._ceiling import Ceiling
from mmrt._core import as_results
from mmrt.compiler._codegen import Recorder, UnsupportedError, Value, bytes_behind, expect, fuse
from mmrt.compiler.lowering import LOWERINGS, lowering_of
from mmrt.compiler.repeats import keeping_repeats
from mmrt.compiler.scheduling import SHAPE_OPS, Run
from mmrt.dtypes import Array
from mmrt.errors import ResourceExhaustedError
from mmrt.executor._executor import Plan, Program, Runtime, thread_class
from mmrt.graph.model import Graph
from mmrt.graph.node import Node, Ref
from mmrt.ops import registry
from mmrt.ops.registry import Compute

Demoted = dict[str, str]  # the nodes that run in NumPy after all, by name, each with the reason
Replan = Callable[[list[Node], list[Ref], list[Ref], Demoted], Plan]  # takes the nodes, the inputs and the outputs
Result = Array | tuple[int, ...]  # known from shapes alone, or the shape of one that the steps fill


class Partition:
    """Native nodes that run as one program. The `inputs` marked in `by_value` are shapes or axes, not data."""

    def __init__(self, graph: Graph, nodes: Run, runtime: Runtime, kernel_of: Callable[[Node], Compute]) -> None:
        self.graph, self.runtime, self.kernel_of = graph, runtime, kernel_of
        self.nodes = [node for node, _ in nodes]
        self.outputs: list[Ref] = []
        self._lines: list[list[Any]] = [[node, (*range(len(node.inputs))[part],), None] for node, part in nodes]
        self._by_attrs: dict[tuple[str, int, bool], Compute] = {}
        self._constants: dict[Ref, Any] = {}
        own = {node.name for node in self.nodes}
        outside: dict[Ref, bool] = {}
        for node, symbolic, _ in self._lines:
            taken = set(symbolic)
            for position, ref in enumerate(node.inputs):
                if ref[0] in own:
                    continue
                if ref in graph.constants:
                    self._constants[ref] = graph.constants[ref]
                else:
                    outside[ref] = outside.get(ref) or not (node.op in SHAPE_OPS or position in taken)
        self.inputs, self.by_value = list(outside), list(outside.values())

    def specialise(self, replan: Replan, arrays: list[Array]) -> Program | Plan:
        """Return the program for inputs like `arrays` or, if some nodes cannot be lowered, a plan that demotes them."""
        runtime, recorder, demoted = self.runtime, Recorder(), Demoted()
        try:
            reads, results = self.record(arrays, recorder, demoted)
            if not demoted:
                bytecode, sizes = fuse(recorder, thread_class(runtime.threads)), [arrays[each].size for each in reads]
                derived_bytes = bytes_behind([*recorder.arrays, *results], self._constants.values())
                return Program(runtime, bytecode, reads, sizes, results, recorder.arrays, derived_bytes)
        except ResourceExhaustedError:
            raise
        except Exception as error:
            if not demoted:  # no one node is to blame
                reason = _reason(error, f"the {len(self.nodes)} nodes from {self.nodes[0]}", arrays)
                demoted = {node.name: reason for node in self.nodes}
        return replan(self.nodes, self.inputs, self.outputs, demoted)

    def record(
        self, arrays: list[Array], recorder: Recorder, demoted: Demoted | None
    ) -> tuple[list[int], list[Result]]:
        """Record the work for inputs like `arrays`. Return the positions of those that it reads, and its results.

        Every node that fails is added to `demoted`, which spoils the record. If that is None, the first one raises.
        """
        known = dict(self._constants)
        for ref, array, by_value in zip(self.inputs, arrays, self.by_value, strict=True):
            known[ref] = array.copy() if by_value else _symbolic(array, recorder)
        reads = [position for position, ref in enumerate(self.inputs) if type(known[ref]) is Value]
        on_failure = partial(self._demote, known, recorder, demoted)
        with np.errstate(all="ignore"), Ceiling():
            recorder.lower(self._lines, known, self.graph.layouts, self._lowering, on_failure)
        return reads, [] if demoted else [_result(known[ref], recorder) for ref in self.outputs]

    def _demote(
        self, known: dict[Ref, Any], recorder: Recorder, demoted: Demoted | None, node: Node, error: Exception
    ) -> list[Any]:
        """Learn the shapes of a failed node's results from its definition, so that one record finds every failure."""
        if demoted is None:
            raise UnsupportedError from error
        try:
            inputs = [_ones(x) if type(x) is Value else x for x in map(known.__getitem__, node.inputs)]
            results = as_results(self.kernel_of(node)(*inputs))
        except Exception:  # the graph's mistake: the run will end at this node, with the definition's own message
            demoted.update({later.name: "" for later in self.nodes[self.nodes.index(node) :]})
            raise
        is_empty = not all(array.size for array in (*inputs, *results))
        demoted[node.name] = "a tensor is empty" if is_empty else _reason(error, str(node), inputs)
        reads_data = any(type(known[ref]) is Value for ref in node.inputs)
        return [_symbolic(array, recorder) for array in results] if reads_data else results

    def _lowering(self, node: Node, on_values: bool) -> Compute:
        """No native op has state, so nodes with the same attributes share one function."""
        if (lower := self._by_attrs.get(key := (node.op, id(node.attrs), on_values))) is None:
            if on_values and node.op in LOWERINGS:
                factory = lowering_of(node.op)
                lower = factory(**registry.bind(factory, node.attrs, {}))
            else:
                lower = self.kernel_of(node) if on_values else keeping_repeats(node.op, self.kernel_of(node))
            self._by_attrs[key] = lower
        return lower


def _symbolic(array: Array, recorder: Recorder) -> Value | Array:
    """Return a new input of the program or, if no step could read it, an array of which only the type can be used."""
    return recorder.input(array.shape) if array.dtype == np.float32 and array.size else _ones(array)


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


def _result(output: Any, recorder: Recorder) -> Result:
    if type(output) is Value:
        recorder.output(output)
        return output.shape
    expect(isinstance(output, np.ndarray))
    known: Array = output.view()
    known.flags.writeable = False
    return known
