"""Partition: a run of native nodes, and its program for each set of input shapes."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mmrt._ceiling import Ceiling
from mmrt.compiler._codegen import Recorder, UnsupportedError, Value, bytes_behind, expect, fuse
from mmrt.compiler.lowering import LOWERINGS
from mmrt.compiler.repeats import keeping_repeats
from mmrt.compiler.scheduling import SHAPE_OPS, Run
from mmrt.dtypes import Array
from mmrt.errors import ResourceExhaustedError
from mmrt.executor._executor import Plan, Program, Runtime, thread_class
from mmrt.graph.model import Graph
from mmrt.graph.node import Node, Ref
from mmrt.ops import registry
from mmrt.ops.registry import Compute

Replan = Callable[[list[Node], list[Ref], list[Ref], set[str]], Plan]  # plans again, with some more ops in NumPy
Result = Array | tuple[int, ...]  # known from shapes alone, or the shape of one that the steps fill


class Partition:
    """A segment: its nodes, what it reads from outside, and how to specialise it."""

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
        runtime, recorder = self.runtime, Recorder()
        try:
            reads, results = self.record(arrays, recorder)
            tape, sizes = fuse(recorder, thread_class(runtime.threads)), [arrays[each].size for each in reads]
            derived_bytes = bytes_behind([*recorder.arrays, *results], self._constants.values())
            return Program(runtime, tape, reads, sizes, results, recorder.arrays, derived_bytes)
        except ResourceExhaustedError:
            raise
        except Exception as error:
            # The definition takes over, for every node of that op, and raises the right error if there is one.
            blamed = isinstance(error, UnsupportedError) and all(array.size for array in arrays)
            failed = set(error.args if blamed else ()) or {node.op for node in self.nodes}
        return replan(self.nodes, self.inputs, self.outputs, failed)

    def record(self, arrays: list[Array], recorder: Recorder) -> tuple[list[int], list[Result]]:
        """Record the work for inputs like `arrays`. Return the positions of those that it reads, and its results."""
        known, reads = dict(self._constants), list[int]()
        for position, (ref, array, by_value) in enumerate(zip(self.inputs, arrays, self.by_value, strict=True)):
            if by_value:
                known[ref] = array.copy()
            elif array.dtype == np.float32 and array.size:
                known[ref] = recorder.input(array.shape)
                reads.append(position)
            else:  # only its shape can be used
                known[ref] = np.broadcast_to(False, array.shape)
        with np.errstate(all="ignore"), Ceiling():
            recorder.lower(self._lines, known, self.graph.layouts, self._lowering)
        return reads, [_result(known[ref], recorder) for ref in self.outputs]

    def _lowering(self, node: Node, on_values: bool) -> Compute:
        """No op of a segment has state, so nodes with the same attributes share one function."""
        if (lower := self._by_attrs.get(key := (node.op, id(node.attrs), on_values))) is None:
            if on_values and node.op in LOWERINGS:
                factory = LOWERINGS[node.op][0]
                lower = factory(**registry.bind(factory, node.attrs, {}))
            else:
                lower = self.kernel_of(node) if on_values else keeping_repeats(node.op, self.kernel_of(node))
            self._by_attrs[key] = lower
        return lower


def _result(output: Any, recorder: Recorder) -> Result:
    if type(output) is Value:
        recorder.output(output)
        return output.shape
    expect(isinstance(output, np.ndarray))
    known: Array = output.view()
    known.flags.writeable = False
    return known
