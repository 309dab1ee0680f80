"""Two Ray nodes on one machine, each with its own folder of staged copies. test_ray.py runs it, isolated."""

import json
import os
import socket
import sys
from pathlib import Path

import numpy as np
import ray
from ray.cluster_utils import Cluster

from examples.cluster import models
from examples.cluster.actors import Scorer, handle_of, swap
from mmrt import errors
from tests.support.web import Server

WIDTH, X = 2048, np.ones((1, models.INPUTS), np.float32)
NODES = ("a", "b")


def main(folder):
    assert [name for _, name in socket.if_nameindex()] == ["lo"]
    cluster, server = Cluster(), Server()
    for node in NODES:
        os.environ["MMRT_STAGE"] = str(folder / node)
        cluster.add_node(num_cpus=1, resources={node: 2}, object_store_memory=80 << 20, include_dashboard=False)
    os.environ["MMRT_STAGE"] = str(folder / "driver")
    ray.init(cluster.address)
    actors = [Scorer.options(resources={node: 1}).remote() for node in NODES for _ in range(2)]

    def publish(seed):
        models.write(folder, seed, WIDTH)
        return handle_of(server.publish("graph.mmrt", folder / "graph.mmrt"))

    def attempt(handle):
        server.downloads.clear()
        try:
            refusal = swap(actors, handle)
        except errors.FailedPreconditionError as error:
            refusal = str(error)
        return {
            "handle": len(handle),
            "refusal": refusal,
            "downloads": len(server.downloads),
            "answers": [y.tolist() for y in ray.get([actor.predict.remote(X) for actor in actors])],
            "memory": [each._asdict() for each in ray.get([actor.memory.remote() for actor in actors])],
        }

    steps = {"first": attempt(first := publish(1)), "second": attempt(publish(2)), "back": attempt(first)}
    stale = publish(3)
    publish(4)
    steps["stale"] = attempt(stale)
    (folder / "steps.json").write_text(json.dumps(steps))
    ray.shutdown()
    cluster.shutdown()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
