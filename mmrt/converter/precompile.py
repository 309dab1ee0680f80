"""Writing the programs for a model's usual calls. `runtime/program_store.py` reads them.

Those are the signatures, or else the outputs, together and, if they are few, one by one. Every op must be native, and
only the batch size may be open.
"""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from copy import copy
from functools import cache
from math import prod
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt.compiler._codegen import Recorder, UnsupportedError, expect, fuse
from mmrt.compiler.partition import Partition
from mmrt.compiler.scheduling import SHAPE_CONSTANT, schedule
from mmrt.dtypes import Array
from mmrt.errors import Error
from mmrt.executor._executor import Program, Runtime
from mmrt.graph.model import Graph, declared
from mmrt.graph.node import Node, Ref, Shape, ordered
from mmrt.ops import registry
from mmrt.runtime import program_store
from mmrt.runtime.program_store import ANY_THREADS, PROGRAMS, at_batch
from mmrt.storage.writer import Writer

Described = list[Any]  # an array's dtype, shape and offset in the file

_THREADS = (1, 2, 4, 8, 16)
_BATCHES = (1, 2, 4, 8, 16, 32)
_FEW_NODES = 5000  # past this, only a batch of 1
_MOST_SIGNATURES = 64
_FEW_OUTPUTS = 4
_MOST_BYTES = 64 << 20  # of all programs together
_MOST_ELEMENTS = 1 << 34  # of a feed


def store_programs(
    graph: Graph, writer: Writer, constants: Mapping[Ref, Described], layouts: Mapping[Ref, Mapping[str, Described]]
) -> int:
    """Return the bytes that were added."""
    if any(node.op != "NoOp" for node in ordered(graph.nodes, [name for name, _ in graph.resolved(graph.startup)])):
        return 0
    start, placed = writer.file.position, _Placed(graph, constants, layouts)
    sections: dict[str, Array] = {}
    distinct: dict[bytes, Array] = {}  # the writer stores one array once
    names, named = graph.names, set[Ref]()
    for feeds, fetches in _usual_calls(graph):
        feeds, fetches = sorted(feeds, key=names.of), sorted(set(fetches), key=names.of)
        given, wanted = [*map(names.of, feeds)], [*map(names.of, fetches)]
        try:
            for threads, batch, words in _programs(placed, feeds, fetches):
                expect(sum(map(len, distinct)) + len(words) <= _MOST_BYTES)
                array = distinct.setdefault(words, np.frombuffer(words, "<i8"))
                sections[program_store.program_section(threads, batch, given, wanted)] = array
                named.update(feeds, fetches)
        except (UnsupportedError, Error):
            continue  # a Session plans it, and reports any mistake
    for name, array in sections.items():
        writer.add_section(name, array)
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


class _Placed:
    """A graph whose arrays lie as the file has them, and the offset of each by its `id`.

    No lowering looks at the values of large floats, so those are stand-ins over memory that is never touched.
    """

    def __init__(
        self, graph: Graph, constants: Mapping[Ref, Described], layouts: Mapping[Ref, Mapping[str, Described]]
    ) -> None:
        every = [*constants.values(), *(each for stored in layouts.values() for each in stored.values())]
        floats = [prod(shape) for code, shape, _ in every if code == dtypes.FLOAT32.code]
        untouched = np.empty(max(floats, default=0), np.float32)
        self.places: dict[int, int] = {}

        def placed(described: Described, array: Array | None = None) -> Array:
            code, shape, offset = described
            if array is None or (code == dtypes.FLOAT32.code and array.size > SHAPE_CONSTANT):
                array = untouched[: prod(shape)].reshape(shape)
            elif code == dtypes.FLOAT32.code:
                array = array.copy()
            self.places[id(array)] = offset
            return array

        self.graph = copy(graph)
        self.graph.constants = {ref: placed(described, graph.constants[ref]) for ref, described in constants.items()}
        self.graph.layouts = {ref: {key: placed(each) for key, each in kept.items()} for ref, kept in layouts.items()}


def _programs(placed: _Placed, feeds: list[Ref], fetches: list[Ref]) -> Iterator[tuple[int, int, bytes]]:
    graph = placed.graph
    expect(all(map(graph.takes, feeds)) and all(map(graph.gives, fetches)))
    inputs, outputs = graph.resolved(feeds), graph.resolved(fetches)
    shapes = [_shape_of(graph.nodes[name]) for name, _ in inputs]
    nodes = ordered(graph.nodes, [name for name, _ in outputs], set(inputs) | graph.constants.keys())
    expect(not registry.unrunnable(nodes) and len(set(inputs)) == len(inputs))
    stages = schedule(graph, nodes, set(inputs), (), set())
    if len(stages) != 1 or isinstance(run := stages[0][0], Node):
        raise UnsupportedError
    native = Partition(graph, run, Runtime(1), registry.create_kernel)
    native.outputs = outputs
    expect(not any(native.by_value) and set(native.inputs) <= set(inputs))
    expect({name for name, _ in outputs} <= {node.name for node in native.nodes})
    positions = [inputs.index(ref) for ref in native.inputs]

    @cache
    def words(threads: int, batch: int) -> bytes:
        arrays = [np.broadcast_to(np.float32(0), at_batch(shapes[position], batch)) for position in positions]
        reads, results = native.record(arrays, recorder := Recorder(placed.places), None)
        expect(all(isinstance(result, tuple) for result in results))
        bytecode = fuse(recorder, threads)
        Program(Runtime(threads), bytecode, reads, [arrays[each].size for each in reads], results, [])  # checks it
        header = program_store.header(shapes, results, [positions[each] for each in reads])
        return np.array(header, "<i8").tobytes() + bytecode

    for batch in _BATCHES if any(-1 in shape for shape in shapes) and len(nodes) <= _FEW_NODES else (1,):
        if words(1, batch) == words(_THREADS[-1], batch):
            yield ANY_THREADS, batch, words(1, batch)
        else:
            yield from ((threads, batch, words(threads, batch)) for threads in _THREADS)


def _shape_of(placeholder: Node) -> Shape:
    dtype, shape = declared(placeholder)
    if dtype is not dtypes.FLOAT32 or shape is None or 0 in shape or min(shape[1:], default=1) < 0:
        raise UnsupportedError
    expect(len(shape) <= program_store.MAX_RANK and min(shape, default=1) >= -1 and abs(prod(shape)) < _MOST_ELEMENTS)
    return shape
