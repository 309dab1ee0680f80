"""The package as pip installs it, outside the checkout and without TensorFlow.

A build takes minutes, so there is one by default: a wheel for this Python. `make test-installs` runs all of MATRIX.
"""

import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from tests.support import ROOT


class Way(NamedTuple):
    python: str
    route: str
    oldest: bool = False  # each dependency, of the build too, is at the lower bound that pyproject.toml declares
    pins: tuple[str, ...] = ()


MATRIX = [
    OLDEST := Way("python3.10", "wheel", oldest=True),
    Way("python3.11", "sdist", pins=("numpy==2.0.*",)),
    Way("python3.12", "git", pins=("numpy==1.26.*",)),
    Way("python3.13", "wheel"),
    NEWEST := Way("python3.14", "folder"),
]
EVERY_WAY = os.environ.get("MMRT_TEST_INSTALLS") == "all"
WAYS = MATRIX if EVERY_WAY else [Way(sys.executable, "wheel", oldest=sys.version_info < (3, 12))]
BUILD_SYSTEM, PROJECT = (ROOT / "pyproject.toml").read_text().split("\n[project]\n")


def lower_bounds(declared):
    return [f"{name}=={version}" for name, version in re.findall(r'"([\w-]+)(?:\[\w+\])?>=([\d.]+)"', declared)]


def call(*command, cwd, **settings):
    inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=inherited | settings)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


class Environment:
    """A fresh virtual environment, in which pip keeps to `pins`. Calling it runs one of its programs."""

    def __init__(self, home, python, pins=()):
        self.home = home
        call(python, "-m", "venv", home / "venv", cwd=ROOT)
        (home / "pins.txt").write_text("\n".join(pins))

    def __call__(self, program, *arguments, cwd=None):
        programs = self.home / "venv/bin"
        return call(programs / program, *arguments, cwd=cwd or self.home, PATH=f"{programs}:{os.environ['PATH']}")

    def install(self, *arguments):
        return self("pip", "install", "--no-compile", "--constraint", "pins.txt", *arguments)

    def test(self, *arguments):
        """Run some of the project's tests, from a copy of the checkout that lacks the package."""
        self("pytest", "-q", "--tb=short", *arguments, cwd=self.home / "source")


def artefact(way, source, home):
    """Return what to give pip."""
    if way.route == "folder":
        return source
    if way.route == "git":
        commit = "git init -q && git add . && git -c user.name=test -c user.email= -c commit.gpgsign=0 commit -qm test"
        call("sh", "-c", commit, cwd=source)
        return f"git+{source.as_uri()}"
    tools = Environment(home / "tools", way.python, lower_bounds(BUILD_SYSTEM) if way.oldest else ())
    tools.install("--upgrade", "build", "auditwheel", "patchelf", "setuptools", "Cython", "numpy")
    if way.route == "sdist":
        tools("pyproject-build", "--no-isolation", "--sdist", "--outdir", home, source)
        return next(home.glob("*.tar.gz"))
    # This makes the wheel from the sdist, which must therefore be whole.
    (home / "build.log").write_text(tools("pyproject-build", "--no-isolation", "--outdir", "raw", source))
    tools("auditwheel", "repair", "--wheel-dir", home, *tools.home.glob("raw/*.whl"))
    return next(home.glob("*.whl"))


@pytest.fixture(scope="module", params=WAYS, ids=lambda way: f"{Path(way.python).name}-{way.route}")
def way(request):
    return request.param


@pytest.fixture(scope="module")
def run(way, tmp_path_factory):
    home = tmp_path_factory.mktemp("installed")
    unbuilt = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, home / "source", ignore=unbuilt)
    run = Environment(home, way.python, lower_bounds(PROJECT) if way.oldest else way.pins)
    run.install(artefact(way, source, home))
    shutil.rmtree(source / "mmrt")
    for leftover in source.glob("*.egg-info"):
        shutil.rmtree(leftover)
    yield run
    shutil.rmtree(home / "venv")


def test_a_fresh_install_without_tensorflow_converts_and_runs(run):
    assert "tensorflow" not in run("pip", "list")
    g = Builder()
    g.Neg(g.const(np.arange(5000.0)), name="y")
    g.save(run.home / "two nodes.pb")
    assert "40.0 kB  1 tensor" in run("mmrt", "convert", "two nodes.pb", "model.mmrt")
    run("mmrt", "run", "model.mmrt", "-o", "y.npy")
    assert np.array_equal(np.load(run.home / "y.npy"), -np.arange(5000.0))


def test_an_install_holds_every_module_header_and_stub_and_the_licence(run):
    installed = set(run("pip", "show", "--files", "mmrt").split())
    patterns = "*.py", "*.pyi", "*.pxd", "*.h", "py.typed"
    wanted = {str(path.relative_to(ROOT)) for pattern in patterns for path in (ROOT / "mmrt").rglob(pattern)}
    assert {"mmrt/include/mmrt.h", "mmrt/capi.pxd", "mmrt/_core.pyi", "mmrt/py.typed"} <= wanted <= installed
    assert f"mmrt-{mmrt.__version__}.dist-info/licenses/LICENSE" in installed


def test_an_install_passes_the_tests(run, way):
    run.install("pytest")
    if way in (OLDEST, NEWEST):
        run.test("-k", "not (test_project or extending or each_link)")  # these read the package's sources
    else:
        run.test("tests/stored/test_stored.py", "tests/converter/test_convert.py", "tests/formats/test_checkpoints.py")


@pytest.mark.parametrize("way", WAYS[:1], indirect=True, ids=["wheel"])
class TestWheel:
    def test_it_is_for_any_cpu_of_its_kind_and_needs_only_the_systems_libraries(self, run):
        (wheel,), log = run.home.glob("*.whl"), (run.home / "build.log").read_text()
        assert "-DMMRT_ISA=portable" in log and not re.search("-m(arch|cpu)=native", log)
        with zipfile.ZipFile(wheel) as archive:
            folders = {name.split("/")[0] for name in archive.namelist()}
        assert "manylinux" in wheel.name and folders == {"mmrt", f"mmrt-{mmrt.__version__}.dist-info"}

    @pytest.mark.parametrize("language", ["c", "c++"])
    def test_an_extension_holds_a_tensor_through_its_c_api(self, run, language):
        folder = shutil.copytree(ROOT / "examples/extension", run.home / language)
        source = folder / "total.pyx"
        source.write_text(f"# distutils: language = {language}\n{source.read_text()}")
        run.install("Cython", "setuptools>=70.1")
        run.install("--no-build-isolation", "--force-reinstall", folder)
        mmrt.save(run.home / "w.mmrt", {"é": np.arange(6, dtype=np.float32).reshape(2, 3)})
        code = """if True:
            import mmrt, total
            print(total.total("w.mmrt", "é"), "w.mmrt" in open("/proc/self/maps").read())
            for path, name in [("absent", "é"), ("w.mmrt", "absent")]:
                try: total.total(path, name)
                except mmrt.errors.NotFoundError as error: print("absent" in str(error))
        """
        assert run("python", "-c", code).split("\n") == ["(15.0, [2, 3]) False", "True", "True", ""]

    if EVERY_WAY:

        def test_it_works_with_the_oldest_of_each_extra(self, run):
            run.install("mmrt[gguf,onnx,remote,tflite,torch]", "pytest", "safetensors")
            (run.home / "shared").symlink_to(ROOT.parent / "shared")
            files = [f"tests/external/test_{name}.py" for name in ("formats", "frameworks", "remote")]
            run.test("-m", "external", *files, "-k", "not (sharded or jax or published or float8_through or float4)")

        def test_it_decodes_images_as_tensorflow_does_with_the_oldest_pillow(self, tmp_path, way):
            (pillow,) = (pin for pin in lower_bounds(PROJECT) if pin.startswith("pillow"))
            call(sys.executable, "-m", "pip", "install", "--target", tmp_path, pillow, cwd=ROOT)
            cases = "tests/external/test_against_tensorflow.py", "-k", "Jpeg or Png or DecodeImage"
            call(sys.executable, "-m", "pytest", "-m", "external", *cases, cwd=ROOT, PYTHONPATH=str(tmp_path))
