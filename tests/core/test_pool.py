"""Sessions, large assigns and checksums share one pool of workers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmrt
from mmrt._core import PythonLoop
from tests.support import assert_close, dense_model, python

pytestmark = pytest.mark.alone  # races need threads that run at once

PRELUDE = """
        import mmrt, numpy, os, signal, sys, threading, time
        from mmrt._core import PythonLoop
        x = numpy.ones((2000, 64), "f")
        tasks = lambda: set(os.listdir("/proc/self/task"))
        def pretend(cpus):
            import mmrt.threads
            mmrt.threads.usable_cpus = lambda *_: cpus
        def await_threads(count):  # /proc may list one for a moment after it is joined
            while len(tasks()) != count: time.sleep(0.001)
"""


def child(code, *arguments):
    return python(PRELUDE + code, *arguments, OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="", MMRT_LEASE="0").stdout


def test_many_sessions_a_variable_and_a_check_start_no_more_threads_than_one_session(model, tmp_path):
    mmrt.save(tmp_path / "w.mmrt", {str(number): np.full(1 << 20, number, "f") for number in range(4)})
    code = """
        pretend(8)
        sessions = [mmrt.Session(sys.argv[1], threads=8) for _ in range(200)]
        sessions[0].run("y", {"x": x})
        first = tasks()
        for session in sessions[::10]:
            session.run("y", {"x": x})
        (variable := mmrt.Variable(large := numpy.ones(4 << 20, "f"))).assign(large)
        mmrt.open(sys.argv[2]).verify()
        for session in sessions:
            session.close()
        print(len(first), tasks() == first)
        del variable
        await_threads(1)
    """
    assert child(code, model, tmp_path / "w.mmrt") == "8 True\n"


def test_a_run_wakes_no_more_workers_than_its_session_allows(model):
    code = """
        def switches():
            while True:
                states = {task: open(f"/proc/self/task/{task}/status").read() for task in tasks() - {str(os.getpid())}}
                if all("(sleeping)" in state for state in states.values()):
                    return {(task, state.partition("voluntary")[2]) for task, state in states.items()}
        wide, narrow = mmrt.Session(sys.argv[1], threads=6), mmrt.Session(sys.argv[1], threads=3)
        wide.run("y", {"x": x})
        before = switches()
        narrow.run("y", {"x": x})
        print(len(before), len(switches() - before))
    """
    assert child(code, model) == "5 2\n"


@pytest.mark.parametrize(("cpus", "workers"), [(16, 6), (8, 6), (6, 5), (4, 3), (2, 3)])
def test_a_run_beside_other_work_gets_workers_while_there_are_cpus(model, cpus, workers):
    code = """
        pretend(int(sys.argv[2]))
        session, all_in, done = mmrt.Session(sys.argv[1], threads=4), threading.Barrier(5), threading.Event()
        other = threading.Thread(target=PythonLoop(lambda _: (all_in.wait(), done.wait()), range(4)).run, args=(4,))
        other.start()
        all_in.wait()
        session.run("y", {"x": x})
        print(len(tasks()) - 2)
        done.set()
    """
    assert child(code, model, cpus) == f"{workers}\n"


def test_work_that_began_alone_takes_workers_as_they_come_free():
    code = """
        pretend(2)
        both_in, done, meeting = threading.Barrier(3), threading.Event(), threading.Barrier(2)
        other = threading.Thread(target=PythonLoop(lambda _: (both_in.wait(), done.wait()), range(2)).run, args=(2,))
        other.start()
        both_in.wait()
        PythonLoop(lambda job: job(), [lambda: (done.set(), other.join()), meeting.wait, meeting.wait]).run(2)
        print("met")
    """
    assert child(code) == "met\n"


def test_sessions_of_any_size_assigns_and_checks_are_right_side_by_side(model, tmp_path):
    mmrt.save(path := tmp_path / "w.mmrt", {str(number): np.full(1 << 20, number, "f") for number in range(3)})
    answer = dense_model()[1]

    def work(seed):
        rng = np.random.default_rng(seed)
        with mmrt.Session(model, 2 + seed % 5) as session:
            for _ in range(10):
                x = rng.standard_normal((rng.integers(100, 900), 64), np.float32)
                assert_close(session.run("y", {"x": x}), answer(x))
        variable = mmrt.Variable(np.zeros(size := rng.integers(1 << 20, 2 << 20), np.int32))
        variable.assign(value := np.arange(size, dtype=np.int32))
        assert np.array_equal(variable.read(), value)
        mmrt.open(path).verify()

    with ThreadPoolExecutor(3) as callers:
        list(callers.map(work, range(12)))


def test_a_python_loop_calls_each_item_once_and_raises_what_a_worker_raised():
    PythonLoop((seen := []).append, range(1000)).run(4)
    assert sorted(seen) == list(range(1000))
    caller, meeting = threading.get_ident(), threading.Barrier(2, timeout=30)

    def fail_on_a_worker(item):
        meeting.wait()
        if threading.get_ident() != caller:
            raise LookupError(item)

    with pytest.raises(LookupError):
        PythonLoop(fail_on_a_worker, range(2)).run(2)


def test_a_child_forked_in_the_middle_of_a_check_finishes_it_alone(tmp_path):
    mmrt.save(path := tmp_path / "w.mmrt", {str(number): np.full(1 << 20, number, "f") for number in range(4)})
    code = """
        from mmrt.storage.index_checks import IndexChecks
        pretend(2)
        real, main, meeting, checked, pids = IndexChecks.check_part, threading.get_ident(), threading.Barrier(2), [], []
        def check_part(self, part, pieces):
            if not pids:
                meeting.wait()
                if threading.get_ident() == main:
                    pids.append(os.fork())
                while not pids: time.sleep(0.001)
            real(self, part, pieces)
            checked.append(part[1])
        package, IndexChecks.check_part = mmrt.open(sys.argv[1]), check_part
        package.verify()
        os.write(1, b"%d " % checked.count(4 << 20))
        if pids[0]: assert os.wait()[1] == 0
    """
    assert child(code, path) == "4 4 "


def test_python_exits_while_daemon_threads_keep_the_workers_busy(model, tmp_path):
    mmrt.save(tmp_path / "w.mmrt", {str(number): np.full(1 << 18, number, "f") for number in range(16)})
    code = """
        pretend(16)
        session, package = mmrt.Session(sys.argv[1], threads=3), mmrt.open(sys.argv[2])
        def repeat(job, began):
            while True: job(), began.set()
        for job in (package.verify, lambda: session.run("y", {"x": x})):
            threading.Thread(target=repeat, args=(job, began := threading.Event()), daemon=True).start()
            began.wait()
        class Late:
            def __del__(self, loop=PythonLoop, write=os.write):
                loop(lambda item: write(1, item), [b"a"] * 3).run(3)
        late = Late()
        sys.modules["holder"], late = late, None
    """
    assert child(code, model, tmp_path / "w.mmrt") == "aaa"
