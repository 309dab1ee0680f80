import itertools
import logging
import os
import tempfile

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from tests.support import dense_model

_homes = itertools.count()


@pytest.fixture(scope="session", autouse=True)
def _spare_the_real_home(tmp_path_factory):
    """For fixtures that outlive a test, and for a child that becomes another user and cannot reach `home`."""
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as open_to_all:
        patch.setenv("MMRT_STAGE", str(tmp_path_factory.mktemp("home")))
        os.chmod(open_to_all, 0o1777)
        patch.setenv("TMPDIR", open_to_all)
        yield


@pytest.fixture(autouse=True)
def home(_spare_the_real_home, tmp_path_factory):
    """Where the host's copies go, in this test and its children. It is made with the first of them."""
    folder = tmp_path_factory.getbasetemp() / "homes" / str(next(_homes))
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MMRT_STAGE", str(folder))
        yield folder


@pytest.fixture(autouse=True)
def compiler_bugs():
    """What the compiler logs when it hides a bug of its own behind NumPy. A test that leaves any fails."""
    records, logger = [], logging.getLogger("mmrt.compiler")
    handler = logging.Handler()
    handler.emit = records.append
    logger.addHandler(handler)
    yield records
    logger.removeHandler(handler)
    if records:
        raise AssertionError(records[0].getMessage()) from records[0].exc_info[1]


@pytest.fixture
def rng():
    return np.random.default_rng(2027)


@pytest.fixture
def model(tmp_path):
    """The path of `dense_model`, converted. Its source lies beside it, as model.pb."""
    mmrt.convert(dense_model()[0].save(tmp_path / "model.pb"), tmp_path / "model.mmrt")
    return tmp_path / "model.mmrt"


@pytest.fixture(params=["converted", "plain"])
def start(request, tmp_path):
    """Returns a Session on a Builder's graph: once converted, and once straight from the .pb."""
    numbers = itertools.count()

    def start(g, **options):
        path = g.save(tmp_path / f"graph{next(numbers)}.pb")
        if request.param == "converted":
            mmrt.convert(path, path := path.with_suffix(".mmrt"), min_bytes=16)
        return mmrt.Session(path, **options)

    return start


@pytest.fixture(params=["0", "1"], ids=["unfolded", "folded"])
def run(request, tmp_path, monkeypatch):
    """Returns the first output of one op on constant inputs."""
    monkeypatch.setenv("MMRT_FOLD", request.param)

    def run(op, *inputs, **attrs):
        g = Builder()
        y = getattr(g, op)(*inputs, **attrs)
        return mmrt.Session(g.save(tmp_path / "g.pb")).run(y)

    return run
