import os
import re
import subprocess
import sys
import tempfile

import pytest

from tests.support import ROOT

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.parent.name == "external":
            item.add_marker("external")


@pytest.fixture(scope="session")
def shared():
    if not (ROOT.parent / "shared/corpus").is_dir():
        pytest.skip("../shared is absent")
    return ROOT.parent / "shared"


@pytest.fixture(scope="session")
def tf():
    import tensorflow

    return tensorflow


@pytest.fixture(scope="session")
def torch():
    import torch

    import mmrt.torch  # noqa: F401

    return torch


@pytest.fixture
def version_1(tf):
    """A default graph in which branches and loops are built as TensorFlow 1 built them."""
    tf.compat.v1.disable_control_flow_v2()
    with tf.Graph().as_default() as graph:
        yield graph
    tf.compat.v1.enable_control_flow_v2()


@pytest.fixture(scope="session")
def oracle(shared, tmp_path_factory):
    """Runs TensorFlow's own package reader, writer and Session."""
    binary = tmp_path_factory.mktemp("oracle") / "tf_oracle"
    subprocess.run(
        ["sh", shared / "tools/build_tf_oracle.sh", binary], check=True, env=os.environ | {"PYTHON": sys.executable}
    )

    def call(*arguments):
        done = subprocess.run([binary, *arguments], capture_output=True, timeout=300)
        assert done.returncode == 0, done.stderr.decode()
        return done.stdout

    return call


@pytest.fixture
def isolated():
    """What to put before a command so that it has loopback alone, and none of its processes outlives it."""
    script = ROOT / "examples/cluster/isolated.sh"
    trial = subprocess.run(["sh", script, "cat", "/proc/net/dev"], capture_output=True, text=True)
    if trial.returncode or re.findall(r"(\S+):", trial.stdout) != ["lo"]:
        pytest.skip(f"no network namespace with loopback alone can be made here: {trial.stderr.strip()}")
    with tempfile.TemporaryDirectory() as home:  # short, as Ray's sockets lie in it
        settings = "RAY_USAGE_STATS_ENABLED=0", f"PYTHONPATH={ROOT}", f"HOME={home}", f"RAY_TMPDIR={home}"
        yield ["env", *settings, "sh", script]
