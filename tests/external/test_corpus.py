import os
import subprocess
import sys

import numpy as np
import pytest

import mmrt
from mmrt.executor._executor import instruction_sets
from tests.support import ROOT, assert_close, is_mapped_from


@pytest.mark.parametrize("settings", [{"MMRT_FOLD": "0"}, *({"MMRT_ISA": isa} for isa in instruction_sets())], ids=str)
def test_every_graph_gives_tensorflows_answer(shared, settings):
    command = [sys.executable, shared / "tools/run_corpus.py", shared / "corpus/graphs"]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | settings | {"PYTHONPATH": str(ROOT)}
    )
    assert done.stdout == "1281 passed, 0 failed\n", done.stderr


@pytest.mark.parametrize("name", ["mobilenet_v1_025_128.pbmm", "mobilenet_v1_025_128_tf1.8.pbmm"])
def test_tensorflows_packages_run_as_they_are_and_converted(shared, tmp_path, name):
    path, folder = shared / "corpus/files/memmapped" / name, shared / "corpus/graphs/mobilenet_v1_025_128"
    case, frozen = np.load(folder / "case.npz"), mmrt.load(folder / "graph.pb")
    mmrt.convert(path, tmp_path / "converted.mmrt")
    for model in (path, tmp_path / "converted.mmrt"):
        fetches = ["MobilenetV1/Predictions/Reshape_1:0", "MobilenetV1/Predictions/Reshape:0"]
        for got, key in zip(mmrt.Session(model).run(fetches, {"input:0": case["in0"]}), ["out0", "out1"], strict=True):
            assert_close(got, case[key], 2e-4)
        arrays = mmrt.load(model)
        assert arrays and all(is_mapped_from(a, model) and np.array_equal(a, frozen[n]) for n, a in arrays.items())


def test_public_text_graphs_convert(shared, tmp_path):
    reports = {path.stem: mmrt.convert(path, tmp_path / "out") for path in (shared / "corpus/files/pbtxt").iterdir()}
    assert len(reports) == 6 and not reports["dl4j__mlp_00"].missing_ops and not reports["dl4j__conv_0"].missing_ops


@pytest.mark.parametrize("isa", instruction_sets())
def test_every_onnx_model_gives_onnx_runtimes_answer(shared, isa, tmp_path):
    """Those that must be downloaded or derived are left to `run_onnx.py` itself."""
    models = sorted((shared / "corpus/onnx").glob("*/model.onnx"))
    for model in models:
        (tmp_path / model.parent.name).symlink_to(model.parent)
    command = [sys.executable, shared / "tools/run_onnx.py", tmp_path]
    settings = {"MMRT_ISA": isa, "PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | settings)
    assert done.stdout == f"{len(models)} passed, 0 failed\n", done.stderr
