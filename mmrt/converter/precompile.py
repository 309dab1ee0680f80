"""Writing the plans for a model's usual calls, with a recipe for each partition. `runtime/stored_plans.py` reads them.

Those calls are the signatures, or else the outputs, together and, if they are few, one by one. No op may have state.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from copy import copy
from math import prod
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt._ceiling import call_under
from mmrt.compiler._codegen import SHAPE_CONSTANT, Recipe, UnsupportedError, expect
from mmrt.compiler.partition import Partition
from mmrt.converter.examples import Examples
from mmrt.dtypes import Array
from mmrt.errors import Error
from mmrt.executor._executor import Program, Runtime, pack
from mmrt.graph.model import Graph, declared
from mmrt.graph.node import TARGET, Node, Ref, ordered
from mmrt.ops import registry
from mmrt.runtime import program_store
from mmrt.runtime.kernels import SessionKernels
from mmrt.runtime.plan_builder import Outline, PlanBuilder, Stage, outline
from mmrt.runtime.program_store import ANY_THREADS, PROGRAMS
from mmrt.runtime.stored_plans import is_storable
from mmrt.storage.writer import Writer

Described = list[Any]  # an array's dtype, shape and offset in the file, and perhaps axes to transpose it by

_THREADS = (1, 2, 4, 8, 16)  # that a first program is fused for
_MOST_SIGNATURES = 64
_FEW_OUTPUTS = 4
_MOST_NODES = 50_000  # of all plans together, which takes some seconds to trace
_MOST_BYTECODE = 1 << 20  # bytes of a first program. Beside a larger one's run, its recipe takes no time
_MOST_EXAMPLE_BYTES = 64 << 20  # of an array that tracing works out from an example's shapes


def store_programs(
    graph: Graph,
    writer: Writer,
    constants: Mapping[Ref, Described],
    layouts: Mapping[Ref, Mapping[str, Described]],
    attrs: Mapping[str, Any],
) -> int:
    """Return the bytes that were added. `attrs` has each node's attributes, as they are stored."""
    if any(node.op != "NoOp" for node in ordered(graph.nodes, [name for name, _ in graph.resolved(graph.startup)])):
        return 0
    start, placed = writer.file.position, _Placed(graph, constants, layouts)
    names, named, nodes_left = graph.names, set[Ref](), _MOST_NODES
    sections: dict[str, bytes] = {}
    for feeds, fetches in _usual_calls(graph):
        feeds, fetches = sorted(feeds, key=names.of), sorted(set(fetches), key=names.of)
        call = [*map(names.of, feeds)], [*map(names.of, fetches)]
        if (section := program_store.program_section(*call)) in sections:
            continue
        try:
            nodes = _needed(graph, feeds, fetches)
            expect(len(nodes) <= nodes_left)
            nodes_left -= len(nodes)
            describer = _Describer(placed, attrs, nodes, graph.resolved(feeds), graph.resolved(fetches))
            sections[section] = pack(call_under(_MOST_EXAMPLE_BYTES, describer.plan))
        except (UnsupportedError, Error, MemoryError, OverflowError):
            continue  # a Session plans it, and reports any mistake
        named.update(feeds, fetches)
        with suppress(Exception):  # the plan will do without, and a run will report any mistake
            for threads, first in call_under(_MOST_EXAMPLE_BYTES, describer.first_programs).items():
                sections[program_store.first_section(threads, *call)] = first
    distinct = {packed: np.frombuffer(packed, np.uint8) for packed in sections.values()}  # the writer stores each once
    for section, packed in sections.items():
        writer.add_section(section, distinct[packed])
    for full, *synonyms in map(names.all_of, sorted(named)):
        for synonym in synonyms:
            writer.add_section(program_store.synonym_section(synonym), full.encode(errors="surrogateescape"))
    if sections:
        writer.add_section(PROGRAMS, json.dumps(graph.signatures).encode())
    return writer.file.position - start


def _usual_calls(graph: Graph) -> Iterator[tuple[list[Ref], list[Ref]]]:
    for sides in list(graph.signatures.values())[:_MOST_SIGNATURES]:
        feeds = [each["tensor"] for each in sides["inputs"].values() if not each["optional"]]
        fetches = [each["tensor"] for each in sides["outputs"].values()]
        if all(feeds) and all(fetches):
            yield [*map(graph.names.resolve, feeds)], [*map(graph.names.resolve, fetches)]
    if not graph.signatures:
        outputs = graph.results()
        for fetches in [outputs, *([output] for output in outputs if 1 < len(outputs) <= _FEW_OUTPUTS)]:
            needed = ordered(graph.nodes, [name for name, _ in graph.resolved(fetches)])
            yield [(node.name, 0) for node in needed if node.op in ("Placeholder", "PlaceholderV2")], fetches
            if graph.interface is not None:  # ONNX Runtime's callers give every input, needed or not
                yield [*map(graph.names.resolve, graph.interface.inputs)], fetches


class _Placed:
    """A graph whose arrays lie as the file has them, and the description of each by its `id`.

    No lowering looks at the values of large floats, so those are stand-ins over memory that is never touched.
    """

    def __init__(
        self, graph: Graph, constants: Mapping[Ref, Described], layouts: Mapping[Ref, Mapping[str, Described]]
    ) -> None:
        every = [*constants.values(), *(each for stored in layouts.values() for each in stored.values())]
        floats = [prod(shape) for code, shape, *_ in every if code == dtypes.FLOAT32.code]
        untouched = np.empty(max(floats, default=0), np.float32)
        self.described: dict[int, Described] = {}

        def placed(described: Described, array: Array | None = None) -> Array:
            code, shape, _, *axes = described
            if array is None or (code == dtypes.FLOAT32.code and array.size > SHAPE_CONSTANT):
                array = untouched[: prod(shape)].reshape(shape).transpose(axes or range(len(shape)))
            elif code == dtypes.FLOAT32.code:
                array = array.copy()
            self.described[id(array)] = described
            return array

        self.graph = copy(graph)
        self.graph.constants = {ref: placed(described, graph.constants[ref]) for ref, described in constants.items()}
        self.graph.layouts = {ref: {key: placed(each) for key, each in kept.items()} for ref, kept in layouts.items()}


def _needed(graph: Graph, feeds: list[Ref], fetches: list[Ref]) -> list[Node]:
    """Return the nodes that a call runs, if its plan can be stored."""
    expect(all(map(graph.takes, feeds)) and all(map(graph.gives, fetches)))
    inputs, outputs = set(graph.resolved(feeds)), graph.resolved(fetches)
    expect(len(inputs) == len(feeds) and all(port != TARGET for _, port in outputs))
    nodes = ordered(graph.nodes, [ref[0] for ref in outputs if ref not in inputs], inputs)
    expect(all(map(is_storable, {node.op for node in nodes})))
    expect(all(ref in graph.constants or registry.output_count(graph.nodes[ref[0]]) for ref in outputs))
    return nodes


class _Describer:
    """Describes one plan as plain data."""

    def __init__(
        self, placed: _Placed, attrs: Mapping[str, Any], nodes: list[Node], inputs: list[Ref], outputs: list[Ref]
    ) -> None:
        self.graph, self.arrays, self.attrs = placed.graph, placed.described, attrs
        self.examples, kernels = Examples(self.graph), SessionKernels(None, "convert", Runtime(1))
        self.types = [declared(self.graph.nodes[name]) for name, _ in inputs]
        self.whole = outline(self.graph, nodes, inputs, outputs, kernels)
        PlanBuilder(self.graph, kernels, {}).build(self.whole)  # which fails if a node is malformed
        self.recipes: list[Recipe] = []
        self.numbers: dict[bytes, int] = {}  # of each recipe that has been described
        self.functions: dict[bytes, Any] = {}  # one node stands for all that differ only in name

    def plan(self) -> Any:
        return [(dtype and dtype.code, shape) for dtype, shape in self.types], self._outline(self.whole)

    def first_programs(self) -> dict[int, bytes]:
        """Return, by their threads, the programs for a batch of one. Raise unless the plan is only one program."""
        (stage,), (recipe,) = self.whole.stages, self.recipes
        shapes = [shape for dtype, shape in self.types if dtype is dtypes.FLOAT32 and shape is not None]
        expect(len(shapes) == len(self.types) and all(min(shape[1:], default=1) > 0 for shape in shapes))
        expect(not any(recipe.by_value))
        order = [[slot for _, slot in stage.writes].index(slot) for slot in self.whole.results]
        arrays = [np.broadcast_to(np.float32(0), [*map(abs, shapes[slot])]) for slot in stage.reads]
        places = {key: described[2] for key, described in self.arrays.items()}
        programs = {}
        for threads in _THREADS:
            reads, results, bytecode = recipe.bytecode(arrays, places, threads)
            expect(all(isinstance(result, tuple) for result in results) and len(bytecode) <= _MOST_BYTECODE)
            Program(Runtime(threads), bytecode, reads, [arrays[read].size for read in reads], results, [])  # checks it
            programs[threads] = pack((shapes, [stage.reads[read] for read in reads], results, order, bytecode))
        return {ANY_THREADS: programs[1]} if len(set(programs.values())) == 1 else programs

    def _outline(self, outline: Outline) -> Any:
        stages = [(self._work(each), each.reads, each.writes, each.frees, each.predicates) for each in outline.stages]
        return [None if array is None else self._array(array) for array in outline.slots], stages, outline.results

    def _work(self, stage: Stage) -> Any:
        if isinstance(work := stage.work, Partition):
            recipe = self.examples.recipe(work)
            literals = [self._literal(literal, work) for literal in recipe.literals]
            described = "recipe", recipe.names, literals, recipe.code, recipe.by_value, recipe.outputs
            if (packed := pack(described)) in self.numbers:  # as each layer's attention is, in a decoder
                return "again", self.numbers[packed]
            self.numbers[packed] = len(self.recipes)
            self.recipes.append(recipe)
            return described
        if stage.body is not None:
            return "loop", str(work), self._outline(stage.body), work.attrs["body"].carried, work.attrs["body"].exits
        return "node", *self._node(work)

    def _node(self, node: Node) -> Any:
        family = getattr(registry.find(node.op), "family", None)
        return node.name, node.op, family, node.attrs and self.attrs[node.name], len(node.inputs)

    def _literal(self, literal: Any, partition: Partition) -> Any:
        if isinstance(literal, np.ndarray):
            return {"array": self._array(literal)}
        if isinstance(literal, dict):
            return {"layouts": {key: self._array(layout) for key, layout in literal.items()}}
        if not callable(literal):
            return literal
        node, on_values = partition.tracing.functions[id(literal)]
        described = self._node(node)
        return {"lowering" if on_values else "kernel": self.functions.setdefault(pack(described[1:]), described)}

    def _array(self, array: Array) -> Described:
        """An array that tracing has made is stored in the plan itself."""
        return self.arrays.get(id(array)) or [dtypes.lookup(array.dtype).code, array.shape, array.tobytes()]
