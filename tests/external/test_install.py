"""The package as pip installs it, outside the checkout and without TensorFlow."""

import shutil
import subprocess
import venv

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from tests.support import ROOT


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("installed")


@pytest.fixture(scope="module")
def run(home):
    def run(program, *arguments):
        command = ["env", "-u", "PYTHONPATH", home / "venv/bin" / program, *arguments]
        done = subprocess.run(command, capture_output=True, text=True, cwd=home)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    unbuilt = shutil.ignore_patterns(".*", "build", "*.so", "*.egg-info", "__pycache__")
    venv.create(home / "venv", with_pip=True)
    run("pip", "install", shutil.copytree(ROOT, home / "source", symlinks=True, ignore=unbuilt))
    shutil.rmtree(home / "source")
    return run


def test_field_report_1_a_fresh_install_without_tensorflow_converts_and_runs(run, home):
    assert "tensorflow" not in run("pip", "list")
    g = Builder()
    g.Neg(g.const(np.arange(5000.0)), name="y")
    g.save(home / "two nodes.pb")
    assert "40.0 kB  1 tensor" in run("mmrt", "convert", "two nodes.pb", "model.mmrt")
    run("mmrt", "run", "model.mmrt", "-o", "y.npy")
    assert np.array_equal(np.load(home / "y.npy"), -np.arange(5000.0))


@pytest.mark.parametrize("language", ["c", "c++"])
def test_an_extension_holds_a_tensor_through_the_c_api(run, home, language):
    folder = shutil.copytree(ROOT / "examples/extension", home / language)
    source = folder / "total.pyx"
    source.write_text(f"# distutils: language = {language}\n{source.read_text()}")
    run("pip", "install", "Cython", "setuptools>=70")
    run("pip", "install", "--no-build-isolation", "--force-reinstall", folder)
    mmrt.save(home / "w.mmrt", {"é": np.arange(6, dtype=np.float32).reshape(2, 3)})
    code = """if True:
        import mmrt, total
        print(total.total("w.mmrt", "é"), "w.mmrt" in open("/proc/self/maps").read())
        for path, name in [("absent", "é"), ("w.mmrt", "absent")]:
            try: total.total(path, name)
            except mmrt.errors.NotFoundError as error: print("absent" in str(error))
    """
    assert run("python", "-c", code).split("\n") == ["(15.0, [2, 3]) False", "True", "True", ""]
