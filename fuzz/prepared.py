"""A package's sections in JSON: the prepared graph, signatures, narrow tensors, and how a SavedModel is served."""

import json
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import mmrt
from benchmarks.builder import Builder
from fuzz import _graphs, graphdef
from fuzz._graphs import FLOATS, Editor, on_a_small_machine, use
from fuzz._sections import edited, narrow_packages, random_packages
from mmrt.cli.inspection import describe
from mmrt.graph.node import Shape
from mmrt.runtime.program_store import PREPARED, PROGRAMS
from mmrt.storage.package import NARROW, SERVING
from tests.support.forged import input_for, replaced
from tests.support.saved_models import strings, with_saver, write_saved_model


def _saved_models(folder: Path) -> Iterator[Path]:
    g = Builder()
    g.Relu(g.MatMul(g.input("x", [-1, 2]), np.ones((2, 3), np.float32)), name="y")
    sides = {"inputs": {"x": {"tensor": "x:0", "shape": [-1, 2]}}, "outputs": {"y": "y:0"}}
    yield write_saved_model(folder / "native", g.graph, {}, {"s": sides})
    g.VarHandleOp(name="calls", dtype=np.int32, shape=Shape(()))
    g.ReadVariableOp("calls", f"^{g.AssignAddVariableOp('calls', 1, name='init')}", name="count")
    g.ReadFile(g.const(strings(""), "asset"), name="text")
    sides["outputs"] |= {"count": "count:0", "text": "text:0"}
    graph, assets = with_saver(g, {"calls": "calls"}), {"asset:0": ("words", b"a")}
    yield write_saved_model(folder / "stateful", graph, {"calls": np.int32(5)}, {"s": sides}, "restore", "init", assets)


def seeds(folder: Path) -> Iterator[bytes]:
    for path in random_packages(folder, 1):
        yield from input_for(path, PREPARED)
    for path in narrow_packages(folder):
        yield from (*input_for(path, PREPARED), *input_for(path, f"{NARROW}table"))
    for source in (*islice(graphdef.seeds(folder), 6), *_saved_models(folder)):
        mmrt.convert(source, path := folder / "seed.mmrt", min_bytes=16, layouts=False)
        for name in (PREPARED, PROGRAMS, SERVING):
            yield from input_for(path, name)


def _places(value: Any) -> Iterator[tuple[Any, Any]]:
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from _places(value[key])


def _edit(text: bytes, editor: Editor) -> bytes:
    with suppress(ValueError, IndexError, RecursionError):
        places = list(_places(whole := json.loads(text)))
        holder, key = editor.choice(places)
        old, others = holder[key], [other[at] for other, at in editor.choices(places, k=20)]
        kind = editor.random()
        if kind < 0.1:
            del holder[key]
        elif kind < 0.15 and isinstance(holder, list):
            holder.insert(key, old)
        elif kind < 0.25:
            holder[key] = editor.choice([None, True, "", [], {}, 1 << 70, editor.choice(FLOATS), others[0]])
        elif isinstance(old, int) and kind < 0.7:
            holder[key] = editor.integer(old)
        else:
            holder[key] = next((other for other in others if type(other) is type(old)), old)
        return json.dumps(whole, separators=(",", ":")).encode()
    return editor.edited_bytes(text)


def mutate(data: bytes, seed: int) -> bytes:
    return edited(data, lambda text: _edit(text, Editor(seed)))


def run(data: bytes, folder: Path) -> None:
    def work() -> None:
        with suppress(mmrt.errors.Error):
            json.dumps(describe(package))
            package.arrays()
        use(package, may_loop=b'"_Loop"' in data or b"NextIteration" in data)

    with (
        replaced(data) as package,
        mock.patch.object(_graphs, "_named_errors", partial(suppress, mmrt.errors.Error)),  # any message will do here
    ):
        on_a_small_machine(work)
