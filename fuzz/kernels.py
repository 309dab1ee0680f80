"""The native steps: an input is a GraphDef of float32 ops, whose weights and feeds are given only by their shapes."""

import math
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import count, islice
from pathlib import Path

import numpy as np

import mmrt
from benchmarks.builder import Builder
from fuzz._graphs import edited, example, for_at_most, on_a_small_machine, parsed, set_sizes
from mmrt import dtypes
from mmrt.errors import Error
from mmrt.executor._executor import instruction_sets
from mmrt.frontends.tensorflow.decode import decode_nodes
from mmrt.graph.model import declared
from tests.support import by_definition
from tests.support.programs import against_a_wall
from tests.support.random_graphs import GENERATORS, Case

_TOUCHY = {"Div", "RealDiv", "Reciprocal", "Inv", "Pow", "Log", "Sqrt", "Rsqrt"}
_UNARY = "Abs Neg Square Sqrt Rsqrt Reciprocal Inv Exp Log Erf Erfc Relu6 LeakyRelu AddN Selu Softsign"
_BINARY = "Add Sub Div RealDiv Pow SquaredDifference AddN BiasAdd BiasAddV1 BatchMatMul"


def _others(c: Case) -> list[str]:
    """The lowered ops that the other generators lack."""
    size = c.size(17)
    x = getattr(c.g, c.pick(*_UNARY.split()))(c.feed(c.size(5), size, size))
    op = c.pick(*_BINARY.split())
    x = getattr(c.g, op)(x, c.operand(*c.shape_of(x)[2 * ("Bias" in op) :]))
    return [c.g.ClipByValue(x, -1.0, c.broadcastable(c.shape_of(x)))]


_GENERATORS = (*GENERATORS, _others, _others)


def _generated(number: int) -> bytes:
    _GENERATORS[number % len(_GENERATORS)](case := Case(number))
    for node in case.g.graph.node:
        if (fed := case.feeds.get(node.name)) is not None:
            set_sizes(node.attr["shape"].shape, fed.shape)
        elif node.op == "Const" and (tensor := node.attr["value"].tensor).dtype == 1 and tensor.tensor_shape.dim:
            tensor.tensor_content = b""
    return case.g.graph.SerializeToString(deterministic=True)


def seeds(folder: Path) -> Iterator[bytes]:
    for number in range(len(_GENERATORS)):  # of each, the first two that fit the machine
        graphs = map(_generated, count(number, len(_GENERATORS)))
        yield from islice((data for data in graphs if on_a_small_machine(partial(_defined, _with_weights(data)))), 2)


def mutate(data: bytes, seed: int) -> bytes | None:
    return edited(data, seed, 0.1) if seed % 8 else _generated(seed // 8)


def _with_weights(data: bytes) -> Builder | None:
    g = Builder()
    if (graph := parsed(data)) is None:
        return None
    g.graph = graph
    for number, node in enumerate(graph.node):
        if node.op == "Const" and (tensor := node.attr["value"].tensor).dtype == 1 and not tensor.tensor_content:
            shape = [dim.size for dim in tensor.tensor_shape.dim]
            with suppress(Error):
                weights = example(dtypes.FLOAT32, shape, number)
                tensor.tensor_content = (weights / np.float32(max(math.prod(weights.shape[:-1]), 1) ** 0.5)).tobytes()
    return g


def _feeds(g: Builder) -> dict[str, np.ndarray]:
    nodes = enumerate(decode_nodes(g.graph).values())
    return {node.name: example(*declared(node), seed) for seed, node in nodes if node.op == "Placeholder"}


def _defined(g: Builder) -> dict[str, np.ndarray]:
    """Return what the definitions give for every node, or nothing if they refuse or take long."""
    names = [node.name for node in g.graph.node]
    with suppress(Exception), for_at_most(0.5):
        return dict(zip(names, by_definition(g, names, _feeds(g)), strict=True))
    return {}


def _check(g: Builder, source: Path, threads: int, wanted: dict[str, np.ndarray]) -> None:
    # Native steps read feeds where they lie, and ASan does not see a masked load.
    feeds = {name: against_a_wall(x) if x.dtype == "f" else x for name, x in _feeds(g).items()}
    with mmrt.Session(source, threads) as session:
        results = session.run({name[:-2]: name for name in session.outputs if name.endswith(":0")}, feeds)
    # Large numbers, and ops that magnify rounding, leave float32 too far from float64 to compare.
    is_tame = all(x.dtype.kind in "biu" or (x.dtype.char in "fd" and (abs(x) < 300).all()) for x in wanted.values())
    is_tame &= _TOUCHY.isdisjoint(node.op for node in g.graph.node)
    for name in results.keys() & wanted.keys():
        assert np.shape(results[name]) == np.shape(wanted[name])
        if is_tame and wanted[name].dtype == float:
            np.testing.assert_allclose(results[name], wanted[name], rtol=2e-3, atol=2e-3)


def run(data: bytes, folder: Path) -> None:
    if (g := _with_weights(data)) is None:
        return
    (path := folder / "graph.pb").unlink(missing_ok=True)
    choice, sets = zlib.crc32(data), instruction_sets()

    def work() -> None:
        wanted, threads = _defined(g), 1 + choice % 2
        try:
            _check(g, g.save(path), threads, wanted)
        finally:  # which stores layouts and programs, whatever their size
            mmrt.convert(path, folder / "graph.mmrt")
        _check(g, folder / "graph.mmrt", threads, wanted)

    on_a_small_machine(work, MMRT_ISA=sets[choice // 2 % len(sets)])
