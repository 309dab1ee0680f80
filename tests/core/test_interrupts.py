"""After a Ctrl-C at any point of a call, the same objects still work, in every thread and in a forked child."""

import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import pytest

import mmrt
from mmrt._core import Lock
from tests.support import assert_close, dense_model
from tests.support.disruption import interrupted, points_in
from tests.support.live import arrays, publish, served

pytestmark = pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # it may land in a __del__


@pytest.fixture
def elsewhere():
    """Runs a function in another thread, which a lock that was left held would stop."""
    pool = ThreadPoolExecutor(1)
    yield lambda function: pool.submit(function).result(60)
    pool.shutdown(wait=False)


@pytest.mark.parametrize("fetch", ["y", "product"], ids=["prepared", "fused away"])
def test_a_session_answers_after_ctrl_c_anywhere_in_its_first_run(model, elsewhere, fetch):
    feeds = {"x": np.ones((3, 64))}
    want = mmrt.Session(model).run(fetch, feeds)
    sessions = [mmrt.Session(model) for _ in range(2)]
    for point in points_in(lambda: sessions.pop().run(fetch, feeds), 100):
        with mmrt.Session(model) as session:
            interrupted(partial(session.run, fetch, feeds), point)
            assert_close(elsewhere(partial(session.run, fetch, feeds)), want, context=str(point))
            assert_close(session.run("y", feeds), dense_model()[1](feeds["x"]))


def test_a_package_verifies_after_ctrl_c_anywhere_in_verify(model):
    with mmrt.open(model) as package:
        for point in points_in(package.verify, 100):
            interrupted(package.verify, point)
            package.verify()
        assert package["w1"].shape == (64, 200)


@pytest.mark.parametrize("call", ["reload", "rollback"])
def test_a_live_serves_and_swaps_after_ctrl_c_anywhere_in_a_swap(tmp_path, elsewhere, monkeypatch, call):
    monkeypatch.setattr("mmrt.serving.live._TICK", 0)
    path, numbers = publish(tmp_path / "w.mmrt", 0), count(1)

    def advance():
        publish(path, number := next(numbers))
        assert live.reload() and served(live) == number == int(live.version.metadata["step"])
        return number

    def job():
        advance() if call == "reload" else live.rollback()

    with mmrt.Live(path, arrays) as live:
        advance()
        for point in points_in(job, 60):
            elsewhere(advance)
            interrupted(job, point)
            assert served(live) == int(live.version.metadata["step"])
            live.reload()
            assert call == "rollback" or served(live) == int(mmrt.open(path).metadata["step"]), point


def test_a_real_signal_never_leaves_a_lock_or_a_pin_held(tmp_path, elsewhere):
    def enter():
        with lock, pin:
            pass

    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with mmrt.Live(publish(tmp_path / "w.mmrt", 0), arrays) as live:
            lock, pin = Lock(reentrant=True), live.pin()
            for _ in range(500):
                with pytest.raises(KeyboardInterrupt):
                    signal.setitimer(signal.ITIMER_REAL, 1e-4)
                    while True:
                        enter()
                assert live.status()["live"]["pins"] == 0
            elsewhere(enter)
    finally:
        signal.signal(signal.SIGALRM, before)
