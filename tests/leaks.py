"""What a process holds before and after doing a job many times: `python -m tests.leaks FOLDER JOB REPEATS`."""

import gc
import json
import os
import sys
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

import mmrt
from benchmarks.builder import Builder
from mmrt.memory import areas_of
from tests.support import dense_model, write_safetensors

X = np.ones((500, 64), np.float32)


def model_in(folder):
    mmrt.convert(dense_model()[0].save(folder / "model.pb"), folder / "model.mmrt")
    return folder / "model.mmrt"


def opens(folder):
    paths = model_in(folder), write_safetensors(folder / "w.safetensors", {"w1": X})

    def job(i):
        with mmrt.open(paths[i % 4 == 0]) as package:
            (np.asarray, memoryview, np.from_dlpack)[i % 3](package["w1"])

    return job


def runs(folder):
    """Of ever new shapes, so that the cache of programs is always full."""
    g = Builder()
    g.Cumsum(g.Sum(g.Relu(g.MatMul(g.input("x", [-1, -1]), "x", transpose_b=True)), 0), 0, name="y")
    session, flat = mmrt.Session(g.save(folder / "g.pb"), 2), X.reshape(-1)
    return lambda i: session.run("y", {"x": flat[: (1 + i % 31) * (1 + i % 997)].reshape(1 + i % 31, -1)})


def mistakes(folder):
    session = mmrt.Session(path := model_in(folder))
    (folder / "cut").write_bytes(path.read_bytes()[:1000])
    wrong = [
        lambda i: mmrt.open(f"{folder}/cut"),
        lambda i: mmrt.open(f"{folder}/absent{i}"),
        lambda i: mmrt.open(path)[f"absent{i}"],
        lambda i: session.run("y", {"x": X[:, :3]}),
        lambda i: session.run(f"absent{i}"),
    ]

    def job(i):
        with suppress(mmrt.errors.Error):
            wrong[i % len(wrong)](i)
            raise AssertionError("it was not refused")

    return job


def assigns(folder):
    variable = mmrt.Variable(X)
    return lambda i: (variable.assign(X[: 1 + i % 99], validate_shape=False), variable.read())


def sessions(folder):
    path = model_in(folder)
    return lambda i: mmrt.Session(path, 2).run("y", {"x": X[: 1 + i % 2 * 400]})


def swaps(folder):
    mmrt.save(path := folder / "w.mmrt", {})
    live = mmrt.Live(path, load=dict)

    def job(i):
        mmrt.save(path, {"w": [i]}, fsync=False)
        assert live.reload()

    return job


def held():
    time.sleep(0.05)  # /proc may list a thread for a moment after it is joined
    gc.collect()
    # Python's cache of methods keeps the names that C code looks up, as many as their addresses happen to allow.
    (getattr(sys, "_clear_internal_caches", None) or sys._clear_type_cache)()
    objects, areas = sys.getallocatedblocks(), areas_of()
    return {
        "descriptors": len(os.listdir("/proc/self/fd")),
        "threads": len(os.listdir("/proc/self/task")),
        "mapped files": sum(bool(area.file[1]) for area in areas),
        "mappings": len(areas),
        "private bytes": sum(area.anonymous for area in areas),
        "objects": objects,
    }


def main(folder, name, repeats):
    job, repeats = globals()[name](Path(folder)), int(repeats)
    warming = min(repeats, 10_000)  # which fills the caches
    for i in range(warming + repeats):
        if i in (0, warming):  # measuring has caches of its own
            before = held()
        job(i)
    print(json.dumps({key: count - before[key] for key, count in held().items()}))


if __name__ == "__main__":
    main(*sys.argv[1:])
