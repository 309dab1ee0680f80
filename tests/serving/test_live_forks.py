"""Live in forked children. Each test runs in a process of its own, which may hang or crash alone."""

import textwrap

import pytest

from tests.support import python
from tests.support.live import publish

PRELUDE = """
import os, signal, sys, threading, traceback, mmrt
from benchmarks.loopback import eventually
from tests.support.live import *

def in_child(work):
    if not (pid := os.fork()):
        signal.alarm(90)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return os.waitpid(pid, 0)[1]

path = sys.argv[1]
"""


@pytest.fixture
def output(tmp_path):
    def output(code):
        done = python(PRELUDE + textwrap.dedent(code), publish(tmp_path / "current.mmrt", 1), PYTHONWARNINGS="ignore")
        return (done.stdout + done.stderr).strip()

    return output


def test_a_worker_forked_from_an_old_master_moves_at_once(output):
    code = """
        live = mmrt.Live(path, arrays, watch=1000)
        publish(path, 2)
        print(in_child(lambda: eventually(lambda: served(live) == 2)), served(live))
    """
    assert output(code) == "0 1"


def test_watching_goes_on_in_children_and_theirs(output):
    code = """
        def follow(number):
            publish(path, number)
            eventually(lambda: served(live) == number)
            assert number == 3 or in_child(lambda: follow(3)) == 0

        live = mmrt.Live(path, arrays, watch=0.002)
        print(in_child(lambda: follow(2)), eventually(lambda: served(live) == 3))
    """
    assert output(code) == "0 True"


def test_a_fork_during_a_reload_and_pins_hangs_nobody_and_leaks_no_pin(output):
    code = """
        class Model(dict):
            def close(self):
                closed.append(number_of(self))

        def wait(model):
            if os.getpid() == parent and threading.current_thread() is not threading.main_thread():
                everyone.wait()
                everyone.wait()

        def request():
            with live.pin() as model:
                wait(model)

        def child():
            assert live.status()["live"]["pins"] == 1
            assert live.reload() and served(live) == 2 and live.status()["old_pins"] == 1
            own.__exit__(None, None, None)
            eventually(lambda: sorted(closed) == [1, 2])  # the old version, and what the parent was loading

        parent, closed, everyone = os.getpid(), [], threading.Barrier(4)
        live = mmrt.Live(path, lambda package: Model(arrays(package)), wait)
        publish(path, 2)
        for work in (request, request, live.reload):
            threading.Thread(target=work).start()
        everyone.wait()
        with (own := live.pin()):
            print(in_child(child), live.status()["live"]["pins"], closed)
        everyone.wait()
        print(eventually(lambda: closed), served(live))
    """
    assert output(code) == "0 3 []\n[1] 2"


def test_forks_at_any_moment_of_swaps_and_pins_leave_a_child_that_can_swap(output):
    code = """
        def repeat(work):
            while not done.wait(0.0001):
                work()

        def child():
            assert (live.status()["live"]["pins"], live.status()["old_pins"]) == (0, 0)
            assert live.rollback().number == served(live)

        live, done = mmrt.Live(path, arrays), threading.Event()
        publish(path, 2)
        live.reload()
        for work in (live.rollback, lambda: served(live)):
            threading.Thread(target=repeat, args=[work]).start()
        print({in_child(child) for _ in range(30)})
        done.set()
    """
    assert output(code) == "{0}"


def test_a_child_that_a_check_forks_does_not_watch(output):
    code = """
        def alone():
            assert threading.active_count() == 1

        live = mmrt.Live(path, arrays, lambda model: in_child(alone) == 0, watch=0.002)
        publish(path, 2)
        print(eventually(lambda: served(live) == 2))
    """
    assert output(code) == "True"
