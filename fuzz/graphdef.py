"""Loading graphs: an input is a GraphDef, a .meta or a saved_model.pb, in binary or as text."""

import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np
from google.protobuf import text_format

import mmrt
from benchmarks.builder import Builder
from fuzz._graphs import Editor, edited, on_a_small_machine, parsed, use, use_converted
from mmrt.errors import Error
from mmrt.formats.tensorflow.meta_graph import MESSAGES
from mmrt.graph.node import Shape
from tests.support.control_flow import Functional, counting_to, loop_v1
from tests.support.random_programs import program
from tests.support.saved_models import strings, with_saver, write_bundle, write_saved_model

VARIABLES = {"kernel": np.ones((2, 2), np.float32), "calls": np.int32(5)}
ASSET = "words.txt", b"a\nb\n"
FLOAT = {"T": np.float32}


def _functional(seed: int) -> Builder:
    g = Builder()
    state = [g.input("n", [], np.int32), *(g.input(name, [1, 5]) for name in "abc")]
    handle = g.VarHandleOp(dtype=np.int32, shape=Shape(()))
    g.AssignVariableOp(handle, 0)
    program(np.random.default_rng(seed), 1)(Functional(g, handle), state)
    return g


def _branches() -> Builder:
    g = Builder()
    x = g.input("x", [2])
    outer = g.Switch(x, g.input("p", [], bool))
    inner = g.Switch(g.Neg(outer), g.Less(g.Sum(outer, 0), 0.0))
    merged = g.Merge(g.Merge(g.Sin(inner), g.CheckNumerics(f"{inner}:1", message="")), g.Tanh(f"{outer}:1"))
    g.SelectV2(g.Less(merged, x, **FLOAT), g.Switch(merged, False), g.Fill([2], 1.0), **FLOAT)
    g.ControlTrigger(f"^{inner}")
    return g


def _loops() -> Builder:
    g = Builder()
    v = g.VariableV2(dtype=np.int32, shape=Shape(()))
    inside = g.RefEnter(g.Assign(v, 1), frame_name="loop", is_constant=True)

    def body(i: str, x: str) -> list[str]:
        _, x = loop_v1(g, [i, x], lambda j, x: g.Less(j, 2), lambda j, x: [g.AddV2(j, 1), g.Tanh(x)], "inner")
        switch = g.Switch(x, g.Less(i, 1))
        return [g.AddV2(i, 1, f"^{g.AssignAdd(inside, i)}"), g.Merge(g.Sin(switch), f"{switch}:1")]

    g.Neg(loop_v1(g, [0, g.input("x", [2])], counting_to(g, 3), body)[1])
    return g


def _sequences() -> Builder:
    g = Builder()
    x, floats = g.input("x", [2, 2]), {"element_dtype": np.float32}
    listed = g.TensorListSetItem(g.TensorListFromTensor(x, -1), 0, g.Sum(x, 0))
    g.TensorListStack(g.TensorListPushBack(listed, g.TensorListGetItem(listed, 1, -1, **floats)), -1, **floats)
    array = g.TensorArrayV3(2, dtype=np.float32, dynamic_size=True)
    g.TensorArrayGatherV3(array, [1, 0], g.TensorArrayScatterV3(array, [0, 1], x, f"{array}:1"), dtype=np.float32)
    ones = np.ones(2, np.float32)
    g.FusedBatchNormV3(g.Reshape(x, [1, 1, 2, 2]), ones, ones, ones, ones, is_training=False, **FLOAT)
    return g


def _saved_model(folder: Path) -> bytes:
    g = Builder()
    for name, value in VARIABLES.items():
        g.VarHandleOp(name=name, dtype=value.dtype, shape=Shape(value.shape))
    dense = g.function(2, lambda x, kernel: [g.MatMul(x, g.ReadVariableOp(kernel))])
    g.StatefulPartitionedCall(g.input("x", [-1, 2]), "kernel", f=dense, name="y")
    g.ReadVariableOp("calls", f"^{g.AssignAddVariableOp('calls', 1)}", name="count")
    table = g.HashTableV2(key_dtype=object, value_dtype=np.int64)
    g.InitializeTableFromTextFileV2(table, g.const(strings(""), "asset"), key_index=-2, value_index=-1, name="init")
    g.LookupTableFindV2(table, strings("b"), np.int64(-1), name="id")
    image = {"tensor": "x:0", "shape": [-1, 2]}
    signatures = {"s": {"inputs": {"x": image}, "outputs": {name: f"{name}:0" for name in ("y", "count", "id")}}}
    graph = with_saver(g, {name: name for name in VARIABLES}, ["2 2 -:0,2", ""])
    write_saved_model(folder, graph, VARIABLES, signatures, "restore", "init", {"asset:0": ASSET})
    return (folder / "saved_model.pb").read_bytes()


def seeds(folder: Path) -> Iterator[bytes]:
    saved = MESSAGES["SavedModel"].FromString(_saved_model(folder / "seed"))
    graphs = [g.graph for g in (_branches(), _loops(), _sequences(), *map(_functional, range(8)))]
    for message in (*graphs, saved, saved.meta_graphs[0]):
        yield message.SerializeToString(deterministic=True)
    for message in (graphs[0], saved, saved.meta_graphs[0]):
        yield text_format.MessageToString(message).encode()


def mutate(data: bytes, seed: int) -> bytes | None:
    if seed % 4 == 0:
        return None
    if (saved := parsed(data, MESSAGES["SavedModel"])) is None or not saved.saved_model_schema_version:
        return edited(data, seed, 0.7)
    for meta in saved.meta_graphs:
        Editor(seed).edit(meta.graph_def, 0.6)
    return saved.SerializeToString(deterministic=True)


def run(data: bytes, folder: Path) -> None:
    if not (source := folder / "model/model.meta").exists():  # a file is told by its content, and finds what it needs
        _saved_model(source.parent)
        write_bundle(source.with_suffix(""), VARIABLES)
    source.unlink(missing_ok=True)
    source.write_bytes(data)
    choice, names = zlib.crc32(data), re.findall(rb"[A-Z][A-Za-z0-9]+_\d+", data)
    inner = [names[choice % len(names)].decode()] if names else []

    may_loop = b"NextIteration" in data or b"While" in data

    def work() -> None:
        with suppress(Error):
            if choice % 7 == 0:
                mmrt.load(source)
                mmrt.convert(source, folder / "other.pb")
            elif choice % 7 == 1:
                mmrt.convert(source, folder / "other.mmrt", outputs=inner)
        if choice % 3:
            use(source, inner, may_loop)
        else:
            use_converted(source, folder, inner, may_loop)

    on_a_small_machine(work, MMRT_FOLD="1" if choice & 3 else "0")
