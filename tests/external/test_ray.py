"""Ray runs only in namespaces of its own, where it has loopback alone and none of its processes can outlive a test."""

import json
import re
import subprocess
import sys

import numpy as np
import pytest

from examples.cluster import models
from tests.support import ROOT, assert_close
from tests.support.manual import blocks, follow

pytestmark = pytest.mark.alone  # its clusters take every core

WIDTH = 2048


def answer(seed):
    first, second, last = models.layers(seed, WIDTH)
    return np.maximum(np.maximum(np.ones((1, models.INPUTS), np.float32) @ first, 0) @ second, 0) @ last


def test_the_manuals_example_runs(isolated, tmp_path):
    printed = follow("docs/sharing.md", blocks("docs/sharing.md"), tmp_path, isolated)
    lines = re.findall(r"answer \[(\S+)\], read (\S+) MB each, and together hold (\S+) MB", printed)
    assert len(lines) == 2
    for seed, (y, each, together) in enumerate(np.array(lines, float), 1):
        assert y == pytest.approx(answer(seed)[0, 0], abs=2e-3) and each > 16 and together < 1.3 * each


def test_ray_actors_map_one_copy_per_node_swap_and_refuse_a_stale_handle(isolated, tmp_path):
    command = [*isolated, sys.executable, "-m", "tests.external.two_nodes", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=ROOT)
    assert done.returncode == 0, done.stderr
    steps = json.loads((tmp_path / "steps.json").read_text())
    assert [step["downloads"] for step in steps.values()] == [2, 2, 0, 2]
    assert [bool(step["refusal"]) for step in steps.values()] == [False, False, False, True]
    assert "has changed since" in steps["stale"]["refusal"]
    for step, seed in zip(steps.values(), (1, 2, 1, 1), strict=True):
        assert step["handle"] < 1000
        assert_close(np.array(step["answers"]), np.stack([answer(seed)] * 4))
        for node in (step["memory"][:2], step["memory"][2:]):
            assert all(each["resident"] >= 4 * WIDTH**2 and not each["private"] for each in node)
            one_copy = max(each["resident"] for each in node)
            assert sum(each["proportional"] for each in node) == pytest.approx(one_copy, rel=0.1)
