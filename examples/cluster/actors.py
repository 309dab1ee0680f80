"""Ray actors that share one copy of a model per node, and move to a new version together.

examples/cluster/isolated.sh python -m examples.cluster.actors
"""

from __future__ import annotations

import os
import pickle
import socket
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import ray
from numpy.typing import NDArray

import mmrt
from examples.cluster import models
from mmrt.memory import Memory
from mmrt.text import size_of


@ray.remote(num_cpus=0)
class Scorer:
    """Ray runs an actor's calls one at a time, so no request sees a version change under it."""

    def prepare(self, handle: bytes) -> None:
        """Map and try a version, while the last one still serves. Raises if the handle is stale."""
        package = pickle.loads(handle)  # for a URL, the first actor on each node downloads it
        session = mmrt.Session(package, threads=1)
        session.run("y", {"x": np.zeros((1, models.INPUTS), np.float32)})
        self.prepared = package, session

    def commit(self) -> None:
        self.package, self.session = self.prepared

    def predict(self, x: NDArray[np.float32]) -> Any:
        return self.session.run("y", {"x": x})

    def memory(self) -> Memory:
        return self.package.memory()


def handle_of(source: str | Path) -> bytes:
    """Return a reference to what a URL, or a path that every node has, holds now."""
    with mmrt.open(source) as package:
        package.verify()
        return pickle.dumps(package)


def swap(actors: list[Any], handle: bytes) -> None:
    """Move every actor to a version; or, if any of them cannot load it, none."""
    prepared = [actor.prepare.remote(handle) for actor in actors]
    ray.wait(prepared, num_returns=len(prepared))  # `get` would raise at the first refusal, with others still at work
    ray.get(prepared)
    ray.get([actor.commit.remote() for actor in actors])


def main() -> None:
    if len(socket.if_nameindex()) > 1:
        raise SystemExit("Run this through examples/cluster/isolated.sh, as Ray would listen on every interface.")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    with (
        tempfile.TemporaryDirectory() as folder,
        ray.init("local", num_cpus=1, include_dashboard=False, object_store_memory=80 << 20, _temp_dir=folder),
    ):
        actors = [Scorer.remote() for _ in range(4)]
        for version in (1, 2):
            models.write(Path(folder), seed=version, width=2048)
            swap(actors, handle := handle_of(Path(folder, "graph.mmrt")))
            answers = ray.get([actor.predict.remote(np.ones((1, models.INPUTS), np.float32)) for actor in actors])
            memory = ray.get([actor.memory.remote() for actor in actors])
            print(
                f"version {version}: a handle of {len(handle)} bytes; {len(actors)} actors answer "
                f"{sorted({round(float(y[0, 0]), 3) for y in answers})}, read {size_of(memory[0].resident)} each, "
                f"and together hold {size_of(sum(each.proportional for each in memory))}"
            )


if __name__ == "__main__":
    main()
