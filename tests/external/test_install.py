import shutil
import subprocess
import venv

import numpy as np

from benchmarks.builder import Builder
from tests.support import ROOT


def test_field_report_1_a_fresh_install_without_tensorflow_converts_and_runs(tmp_path):
    unbuilt = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    venv.create(tmp_path / "venv", with_pip=True)
    source = shutil.copytree(ROOT, tmp_path / "source", ignore=unbuilt)

    def run(program, *arguments):
        command = ["env", "-u", "PYTHONPATH", tmp_path / "venv/bin" / program, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
        assert done.returncode == 0, done.stderr
        return done.stdout

    run("pip", "install", source)
    shutil.rmtree(source)
    assert "tensorflow" not in run("pip", "list")
    g = Builder()
    g.Neg(g.const(np.arange(5000.0)), name="y")
    g.save(tmp_path / "two nodes.pb")
    assert "40.0 kB  1 tensor" in run("mmrt", "convert", "two nodes.pb", "model.mmrt")
    run("mmrt", "run", "model.mmrt", "-o", "y.npy")
    assert np.array_equal(np.load(tmp_path / "y.npy"), -np.arange(5000.0))
