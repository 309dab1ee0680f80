"""What the tests of Live share: versions whose every weight is their number."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np

import mmrt
from benchmarks.builder import Builder
from mmrt.graph.node import Shape
from tests.support import write_safetensors
from tests.support.saved_models import with_saver, write_saved_model

SIZE = 4096


def weights(number):
    return {"a": np.full(SIZE, number, np.float32), "b": np.full(SIZE, -number, np.float32)}


def publish(path, number):
    mmrt.save(path, weights(number), {"step": str(number)}, fsync=False)
    return path


def content(folder, number):
    """Return the bytes of a version."""
    return publish(folder / "spare", number).read_bytes()


def publish_graph(path, number):
    """A graph whose "y" is 64 times `number` everywhere, when its "x" is ones."""
    g = Builder()
    g.MatMul(g.input("x", [1, 64]), np.full((64, 64), number, np.float32), name="y")
    with tempfile.TemporaryDirectory() as folder:
        mmrt.convert(g.save(Path(folder, "frozen.pb")), path)
    return path


def arrays(package):
    return package.arrays()


def number_of(model):
    if isinstance(model, mmrt.Session):
        values = model.run("y", {"x": np.ones((1, 64))}) / 64
    else:
        values = np.concatenate([model["a"], -model["b"]])
    (number,) = set(values.flat)
    return int(number)


def served(live):
    with live.pin() as model:
        return number_of(model)


def descriptors(folder):
    """Return how many of this process's descriptors are of files in `folder`."""
    links = [os.path.realpath(link) for link in Path("/proc/self/fd").iterdir()]
    return sum(link.startswith(os.path.realpath(folder)) for link in links)


def failure(live):
    return (live.status()["failure"] or {}).get("error", "")


def write_shards(folder, number):
    folder.mkdir(exist_ok=True)
    for name, array in weights(number).items():
        write_safetensors(folder / "part", {name: array}).replace(folder / f"{name}.safetensors")
    index = folder / "model.safetensors.index.json"
    if not index.exists():
        index.write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in "ab"}}))
    return index


def write_served(folder, number):
    g = Builder()
    g.VarHandleOp(name="w", dtype=np.float32, shape=Shape([64, 64]))
    g.MatMul(g.input("x", [1, 64]), g.ReadVariableOp("w"), name="y")
    signatures = {"serving_default": {"inputs": {"x": "x:0"}, "outputs": {"y": "y:0"}}}
    variables = {"w": np.full((64, 64), number, np.float32)}
    return write_saved_model(folder, with_saver(g, {"w": "w"}), variables, signatures, "restore")
