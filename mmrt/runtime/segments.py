"""Native: a run of native nodes, and its program for each set of input shapes."""

from __future__ import annotations

import os
from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import ResourceExhaustedError
from mmrt.graph.node import Node, Ref
from mmrt.ops import registry
from mmrt.ops.registry import Compute
from mmrt.runtime._native import ARENA, FIRST_ARRAY, Program, Routine, as_results
from mmrt.runtime.fusion import fuse
from mmrt.runtime.kernels import Kernels
from mmrt.runtime.lowering import LOWERINGS
from mmrt.runtime.prepared import Graph
from mmrt.runtime.scheduling import NO_VALUES, SHAPE_OPS, Run
from mmrt.runtime.values import FLOAT32, Recorder, Value, expect

Replan = Callable[[list[Node], list[Ref], list[Ref], set[str]], Routine]  # plans again, with some more ops in NumPy

_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


class Native:
    """A segment: its nodes, what it reads from outside, and how to specialise it."""

    def __init__(self, graph: Graph, nodes: Run, kernels: Kernels, replan: Replan, in_loop: bool) -> None:
        self.graph, self.nodes, self.kernels, self.replan, self.in_loop = graph, nodes, kernels, replan, in_loop
        self.lowerings: dict[tuple[str, int], Compute] = {}
        self.outputs: list[Ref] = []
        own = {node.name for node, _ in nodes}
        outside: dict[Ref, bool] = {}
        for node, values in nodes:
            for position, ref in enumerate(node.inputs):
                if ref[0] not in own and ref not in graph.constants:
                    symbolic = node.op in SHAPE_OPS or position in range(len(node.inputs))[values]
                    outside[ref] = outside.get(ref, False) or not symbolic
        self.inputs, self.by_value = list(outside), list(outside.values())

    def specialise(self, arrays: list[Array]) -> Program | Routine:
        recorder = Recorder()
        known: dict[Ref, Any] = {}
        reads: list[int] = []
        for position, (ref, array, by_value) in enumerate(zip(self.inputs, arrays, self.by_value, strict=True)):
            if by_value:
                known[ref] = array.copy()
            elif array.dtype == FLOAT32 and array.size:
                known[ref] = recorder.new(array.shape, FIRST_ARRAY + len(reads))
                reads.append(position)
            else:  # only its shape can be used
                known[ref] = np.broadcast_to(False, array.shape)
        nodes = [node for node, _ in self.nodes]
        failed = {node.op for node in nodes}
        current: Node | None = None
        try:
            with np.errstate(all="ignore"):
                for node, values in self.nodes:
                    current = node
                    self._lower(node, values, known, recorder)
            current = None
            results = self._results([known[ref] for ref in self.outputs], recorder, FIRST_ARRAY + len(reads))
        except Exception:
            # The definition takes over, for every node of that op, and raises the right error if there is one.
            if current is not None and all(array.size for array in arrays):
                failed = {current.op}
            return self.replan(nodes, self.inputs, self.outputs, failed)
        steps, arena_bytes = fuse(recorder, self.kernels.runtime)
        needed = arena_bytes + 4 * sum(prod(result) for result in results if isinstance(result, tuple))
        if needed > _MEMORY:  # the system might grant it, and then kill the process
            raise ResourceExhaustedError(f"this run needs {needed} bytes, but the machine has {_MEMORY}")
        return Program(self.kernels.runtime, steps, arena_bytes, reads, results, recorder.arrays, self.in_loop)

    def _lower(self, node: Node, values: slice, known: dict[Ref, Any], recorder: Recorder) -> None:
        constants = self.graph.constants
        arguments = [known[ref] if ref in known else constants[ref] for ref in node.inputs]
        for position in range(len(arguments))[values]:
            if not isinstance(arguments[position], Value):
                value = arguments[position] = recorder.constant(arguments[position])
                if value.strides is None:
                    value.buffer.layouts = self.graph.layouts.get(node.inputs[position])
        if values is NO_VALUES or node.op not in LOWERINGS:
            lower = self.kernels.get(node)
        elif (found := self.lowerings.get((node.op, id(node.attrs)))) is not None:
            lower = found
        else:
            factory = LOWERINGS[node.op][0]
            lower = self.lowerings[node.op, id(node.attrs)] = factory(**registry.bind(factory, node.attrs, {}))
        returned = lower(*arguments)
        if isinstance(returned, Value):
            known[node.name, 0] = returned
        else:
            for port, result in enumerate(as_results(returned)):
                known[node.name, port] = result

    @staticmethod
    def _results(outputs: list[Any], recorder: Recorder, base: int) -> list[Array | tuple[int, ...]]:
        """Make each symbolic output a whole array of its own, numbered from `base`."""
        results: list[Array | tuple[int, ...]] = []
        for output in outputs:
            if isinstance(output, Value):
                whole = output.buffer.base == ARENA and output.size == output.buffer.size and output.is_row_major
                buffer = (output if whole else recorder.copy(output)).buffer
                buffer.base, buffer.readers, base = base, buffer.readers + 1, base + 1
                results.append(output.shape)
            else:
                expect(isinstance(output, np.ndarray))
                results.append(output.view())
                results[-1].flags.writeable = False  # type: ignore[union-attr]
        return results
