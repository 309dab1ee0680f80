"""The package as other POSIX systems get it: built with its Linux side off, and run without /proc or /sys."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import mmrt._core
from tests.support import ROOT

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="every other test runs that side already")

LINUX_ONLY = (
    rb"/proc/|/sys/|inotify_|mremap|sched_[gs]et(affinity|cpu)|_np\0|sendfile|fallocate(64)?\0|fadvise|sync_file_range"
    rb"|statfs|dup3|memfd_create|prctl|getauxval|pthread_getcpuclockid"
)

AS_ELSEWHERE = """
import fcntl, os, sys

def hide(event, arguments):
    if event in ("open", "os.listdir", "os.scandir") and str(arguments[0]).startswith(("/proc", "/sys")):
        raise FileNotFoundError(2, "this system has no such thing", arguments[0])

sys.addaudithook(hide)
del os.sched_getaffinity, os.sched_setaffinity, os.posix_fadvise, os.posix_fallocate, os.O_TMPFILE, os.SEEK_HOLE
del os.memfd_create, fcntl.F_SETLEASE, fcntl.F_SETSIG
"""

MAIN_JOB = """
import resource, numpy as np, pytest, mmrt
from tests.support.live import publish_graph, served
from tests.support import assert_close, dense_model

assert mmrt.__file__.startswith(os.getcwd())
mmrt.save("w.mmrt", {"w": np.arange(9 << 20)})
with mmrt.open("w.mmrt") as package:
    package.verify(), package.evict(), package.prefetch()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    with package.guard:
        package["w"].numpy()[::512].sum()
    assert resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults < 20
    package.evict()
    assert package["w"][-1] == (9 << 20) - 1 and package.guard.state == "watched" and package.memory().resident == 0
    variable = mmrt.Variable(package["w"])
    variable.assign_add(variable.read()), variable.assign(package["w"])
    assert variable.read()[-1] == package["w"][-1]

mmrt.save("cp.mmrt", {"w": np.ones(9000)})
views = mmrt.load("cp.mmrt")["w"], np.from_dlpack(mmrt.open("cp.mmrt")["w"])
os.truncate("cp.mmrt", 0)
assert all(view.all() for view in views)

graph, answer = dense_model()
mmrt.convert(graph.save("g.pb"), "g.mmrt")
for threads in (None, 2):
    assert_close(mmrt.Session("g.mmrt", threads).run("y", {"x": (x := np.ones((3000, 64), "f"))}), answer(x))

with mmrt.Live(publish_graph("live.mmrt", 1)) as live:
    publish_graph("live.mmrt", 2)
    assert live.reload() and served(live) == 2
    if not (child := os.fork()):
        os._exit(served(live))
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 2
    os.truncate("live.mmrt", 0)
    with pytest.raises(mmrt.errors.DataLossError):
        served(live)
    live.rollback()
    assert served(live) == 1
"""


def call(*command, cwd, **settings):
    done = subprocess.run(command, capture_output=True, text=True, cwd=cwd, env=os.environ | settings)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """A copy of the checkout, in which what names Linux is built again, without optimising."""
    unbuilt = shutil.ignore_patterns(".*", "build", "dist", "*.so", "*.egg-info", "__pycache__")
    source = shutil.copytree(ROOT, tmp_path_factory.mktemp("posix") / "source", ignore=unbuilt)
    for folder in (*ROOT.glob("build/mmrt"), *ROOT.glob("build/lib.*")):
        shutil.copytree(folder, source / "build" / folder.name)
    for extension in source.rglob("*.so"):
        if re.search(LINUX_ONLY, extension.read_bytes()):
            extension.unlink()
    (source / "setup.py").write_text(re.sub('"-O[23]"', '"-O0"', (source / "setup.py").read_text()))
    call(sys.executable, "setup.py", "build_ext", "--inplace", cwd=source, CFLAGS="-DMMRT_POSIX_ONLY")
    return source


def test_no_extension_names_anything_that_only_linux_has(built):
    found = {path.name: re.search(LINUX_ONLY, path.read_bytes()) for path in (built / "mmrt").rglob("*.so")}
    assert re.search(LINUX_ONLY, Path(mmrt._core.__file__).read_bytes())
    assert len(found) > 5 and not any(found.values()), found


def test_the_main_job_runs(built):
    call(sys.executable, "-c", AS_ELSEWHERE + MAIN_JOB, cwd=built, PYTHONPATH=str(built))
