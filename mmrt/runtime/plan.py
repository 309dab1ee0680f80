"""Planning: which nodes run natively, in what order, and the program for each set of shapes.

Nodes fall into alternating levels. An even level holds calls of NumPy kernels. An odd level is one segment: native
nodes, and the arithmetic on shapes that they need, which is done once per set of input shapes.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Container, Hashable, Sequence
from math import prod
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt.dtypes import Array
from mmrt.errors import FailedPreconditionError, NotFoundError, ResourceExhaustedError, UnimplementedError
from mmrt.graph.node import Node, Ref, tensor_name
from mmrt.ops import registry
from mmrt.ops.registry import Compute
from mmrt.runtime._native import ARENA, FIRST_ARRAY, Call, Program, Routine, Runtime, Segment, as_results, blame
from mmrt.runtime.fusion import fuse
from mmrt.runtime.lowering import LOWERINGS
from mmrt.runtime.op_segment import OpSegment
from mmrt.runtime.prepared import Graph
from mmrt.runtime.values import FLOAT32, Recorder, Value, expect

_SHAPE_OPS = frozenset(("Shape", "ShapeN", "Size", "Rank"))
_TAKE_THEIR_INPUT = frozenset(("Assign", "AssignVariableOp"))
_SMALL = 1024  # elements of a constant that arithmetic on shapes may read
_NO_VALUES = slice(0)
_MEMORY = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE")


class Kernels:
    """One Session's hold on an OpSegment, where its kernels and variables are kept."""

    def __init__(self, segment: OpSegment, handle: str, runtime: Runtime) -> None:
        self.segment, self.handle, self.runtime = segment, handle, runtime
        segment.add_hold(handle)
        self._held = [handle]

    def get(self, node: Node) -> Compute:
        def create() -> Compute:
            try:
                return registry.create_kernel(node, share=self.share, node_name=node.name)
            except Exception as error:
                raise blame(error, str(node)) from error

        return self.share((node.name, node.op), create)  # type: ignore[no-any-return]

    def share(self, key: Hashable, create: Callable[[], Any]) -> Any:
        try:
            return self.segment.find_or_create(self.handle, key, create)
        except NotFoundError:
            if self._held:
                raise
            raise FailedPreconditionError("the Session was closed") from None

    def release(self) -> None:
        while self._held:
            self.segment.remove_hold(self._held.pop())

    __del__ = release


def plan(
    graph: Graph,
    nodes: list[Node],
    inputs: Sequence[Ref],
    outputs: Sequence[Ref],
    kernels: Kernels,
    in_numpy: frozenset[str] = frozenset(),
) -> Routine:
    """Return a routine that runs `nodes`, which are in order. The ops `in_numpy` are never native."""
    if missing := registry.unrunnable([node for node in nodes if node.op not in LOWERINGS]):
        raise UnimplementedError(f"it needs {registry.describe_missing(missing)}")
    stages: list[_Native | Node] = []
    for number, level in enumerate(_levels(graph, nodes, set(inputs), in_numpy)):
        if number % 2 == 0:
            stages += [node for node, _ in level]
        elif level:
            stages.append(_Native(graph, level, kernels, in_numpy))

    last_reader: dict[Ref, object] = {ref: stage for stage in stages for ref in stage.inputs}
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
    for stage in stages:
        reads = [slots[ref] for ref in stage.inputs]
        frees = [slots[ref] for ref in stage.inputs if last_reader[ref] is stage]
        if isinstance(stage, Node):
            writes = [(ref[1], slots[ref]) for ref in ports.pop(stage.name, ())]
            calls.append(Call(kernels.get(stage), str(stage), reads, writes, frees, stage.op in _TAKE_THEIR_INPUT))
        else:
            stage.outputs = [ref for node, _ in stage.nodes for ref in ports.pop(node.name, ())]
            writes = [(position, slots[ref]) for position, ref in enumerate(stage.outputs)]
            calls.append(Call(Segment(stage.specialise, stage.by_value), "native steps", reads, writes, frees, False))
    for refs in ports.values():
        raise NotFoundError(f"nothing gives the tensor {tensor_name(refs[0])}")
    return Routine(calls, values, [slots[ref] for ref in outputs])


def _levels(
    graph: Graph, nodes: list[Node], given: Container[Ref], in_numpy: frozenset[str]
) -> list[list[tuple[Node, slice | None]]]:
    """Put each node in the earliest level of its kind, with the inputs that it takes as symbolic values."""
    levels: list[list[tuple[Node, slice | None]]] = [[], []]
    level_of: dict[str, int] = {}
    from_shapes: set[str] = set()
    for node in nodes:
        values = None
        if node.op in in_numpy:
            pass
        elif node.op in _SHAPE_OPS or (from_shapes and _follows_from_shapes(graph, node, from_shapes, given)):
            from_shapes.add(node.name)
            values = _NO_VALUES
        elif node.attrs.get("T", dtypes.FLOAT32) is dtypes.FLOAT32:
            lowering = LOWERINGS.get(node.op)
            values = lowering[1] if lowering else getattr(registry.find(node.op), "moves", None)
        level = 0
        for name, _ in node.inputs:
            level = max(level, level_of.get(name, 0))
        for name in node.controls:
            level = max(level, level_of.get(name, 0))
        level += (level + (values is not None)) % 2
        if level == len(levels):
            levels.append([])
        levels[level].append((node, values))
        level_of[node.name] = level
    return levels


def _follows_from_shapes(graph: Graph, node: Node, from_shapes: set[str], given: Container[Ref]) -> bool:
    derived = False
    for ref in node.inputs:
        if ref[0] in from_shapes and ref not in given:
            derived = True
        elif ref not in graph.constants or graph.constants[ref].size > _SMALL:
            return False
    definition = registry.find(node.op) if derived else None
    return definition is not None and definition.pure


class _Native:
    """A segment: its nodes, what it reads from outside, and how to specialise it."""

    def __init__(
        self, graph: Graph, nodes: list[tuple[Node, slice | None]], kernels: Kernels, in_numpy: frozenset[str]
    ) -> None:
        self.graph, self.nodes, self.kernels, self.in_numpy = graph, nodes, kernels, in_numpy
        self.lowerings: dict[tuple[str, int], Compute] = {}
        self.outputs: list[Ref] = []
        own = {node.name for node, _ in nodes}
        outside: dict[Ref, bool] = {}
        for node, values in nodes:
            for position, ref in enumerate(node.inputs):
                if ref[0] not in own and ref not in graph.constants:
                    symbolic = node.op in _SHAPE_OPS or position in range(len(node.inputs))[values or _NO_VALUES]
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
                    self._lower(node, values or _NO_VALUES, known, recorder)
            current = None
            results = self._results([known[ref] for ref in self.outputs], recorder, FIRST_ARRAY + len(reads))
        except Exception:
            # The definition takes over, for every node of that op, and raises the right error if there is one.
            if current is not None and all(array.size for array in arrays):
                failed = {current.op}
            return plan(self.graph, nodes, self.inputs, self.outputs, self.kernels, self.in_numpy | failed)
        steps, arena_bytes = fuse(recorder, self.kernels.runtime)
        needed = arena_bytes + 4 * sum(prod(result) for result in results if isinstance(result, tuple))
        if needed > _MEMORY:  # the system might grant it, and then kill the process
            raise ResourceExhaustedError(f"this run needs {needed} bytes, but the machine has {_MEMORY}")
        return Program(self.kernels.runtime, steps, arena_bytes, reads, results, recorder.arrays)

    def _lower(self, node: Node, values: slice, known: dict[Ref, Any], recorder: Recorder) -> None:
        constants = self.graph.constants
        arguments = [known[ref] if ref in known else constants[ref] for ref in node.inputs]
        for position in range(len(arguments))[values]:
            if not isinstance(arguments[position], Value):
                value = arguments[position] = recorder.constant(arguments[position])
                if value.strides is None:
                    value.buffer.layouts = self.graph.layouts.get(node.inputs[position])
        if values is _NO_VALUES or node.op not in LOWERINGS:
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
