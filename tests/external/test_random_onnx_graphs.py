"""Random graphs of many nodes give ONNX Runtime's answers, with one Session run at one shape after another."""

import os

import numpy as np
import pytest

import mmrt
from tests.support.onnx_models import their_session
from tests.support.random_onnx import EXAMPLES, RandomGraph

SEEDS = int(os.environ.get("MMRT_TEST_SEEDS", "40"))


def misaligned(array):
    """It is read-only too."""
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def feeds_for(graph):
    """Sizes are often 1 or equal by chance, and the last pair of inputs disagree on what a name stands for."""

    def sizes():
        return {name: graph.pick(1, 2, 3, 4, 8) for name in "nhw"}

    equal = [dict.fromkeys("nhw", size) for size in (1, 4)]
    for each in (*EXAMPLES, *equal, *(sizes() for _ in range(5)), {"n": 1, "h": 33, "w": 40}):
        yield graph.feeds(each)
    yield graph.feeds(sizes(), dict.fromkeys("nhw", 1))


def agree(got, want):
    """An empty result may differ in its other sizes, as docs/ops.md says of Reshape."""
    if got.shape != want.shape:
        return got.ndim == want.ndim and got.size == want.size == 0
    return not np.isfinite(want).all() or np.allclose(got, want, rtol=0, atol=2e-4 * abs(want).max(initial=1))


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_graph(seed, tmp_path):
    graph = RandomGraph(seed)
    theirs = their_session(path := graph.g.save(graph.outputs, tmp_path / "model.onnx"))
    mmrt.convert(path, tmp_path / "model.mmrt")
    compared = 0
    with mmrt.Session(tmp_path / "model.mmrt", threads=1 + seed % 2) as ours:
        for number, feeds in enumerate(feeds_for(graph)):
            try:
                wanted = theirs.run(None, feeds)
            except Exception:  # the graph does not suit these feeds
                continue
            compared += 1
            lay_out = graph.pick(np.asarray, np.asfortranarray, misaligned)
            results = ours.run(None, {name: lay_out(array) for name, array in feeds.items()})
            assert all(map(agree, results, wanted)) or graph.is_near_a_jump(feeds), f"feeds number {number}"
    if not compared:
        pytest.skip("these values take a branch that ONNX Runtime refuses")
