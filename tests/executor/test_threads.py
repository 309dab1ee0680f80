import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.threads import default_threads
from tests.support import assert_close, dense_model, python

pytestmark = pytest.mark.alone  # races need threads that run at once

ANSWER = dense_model()[1]
LARGE = np.ones((2000, 64), np.float32)


@pytest.mark.parametrize("threads", [1, 3])
def test_many_threads_run_one_session_with_varying_shapes(model, threads):
    session = mmrt.Session(model, threads)

    def work(seed):
        rng = np.random.default_rng(seed)
        for _ in range(40):
            x = rng.standard_normal((rng.integers(1, 600), 64), np.float32)
            assert_close(session.run(["y", "hidden"][: 1 + seed % 2], {"x": x})[0], ANSWER(x))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(12)))


def test_threads_start_on_first_need_sleep_when_idle_and_stop_at_close(model):
    code = """
        import mmrt, numpy, os, sys, time
        count = lambda: len(os.listdir("/proc/self/task"))
        session = mmrt.Session(sys.argv[1], threads=3)
        session.run("y", {"x": numpy.ones((1, 64))})
        assert count() == 1
        session.run("y", {"x": numpy.ones((2000, 64))})
        assert count() == 3
        used = time.process_time()
        time.sleep(0.5)
        assert time.process_time() - used < 0.25, "the workers kept spinning"
        session.close()
        while count() > 1: time.sleep(0.01)  # /proc may list a thread for a moment after it is joined
        print("done")
    """
    assert python(code, model, OPENBLAS_NUM_THREADS="1", MMRT_LEASE="0").stdout == "done\n"


def test_closing_under_load_gives_each_run_its_answer_or_a_typed_error(model):
    session, want = mmrt.Session(model, 2), ANSWER(LARGE)

    def work(_):
        with pytest.raises(errors.FailedPreconditionError):
            while True:
                assert_close(session.run("y", {"x": LARGE}), want)

    with ThreadPoolExecutor(3) as pool:
        jobs = pool.map(work, range(3))
        time.sleep(0.1)
        session.close()
        list(jobs)


def test_a_child_forked_in_the_middle_of_a_run_can_run(model):
    code = """
        import mmrt, numpy, os, sys, threading
        predict, x = mmrt.Session(sys.argv[1], threads=2).make_callable("y", ["x"]), numpy.ones((2000, 64), "f")
        want, stop = predict(x), threading.Event()
        def load():
            while not stop.is_set(): predict(x)
        (busy := threading.Thread(target=load)).start()
        statuses = set()
        for _ in range(20):
            if not (child := os.fork()):
                os._exit(int(not (predict(x) == want).all() or len(os.listdir("/proc/self/task")) != 2))
            statuses.add(os.waitpid(child, 0)[1])
        stop.set()
        print(statuses)
    """
    assert python(code, model, MMRT_LEASE="0").stdout == "{0}\n"


def test_the_default_respects_the_least_of_affinity_quota_and_omp(tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "membership").write_text("0::/pod/app\n")
    (tmp_path / "pod/app").mkdir(parents=True)
    (tmp_path / "pod/app/cpu.max").write_text("max 100000\n")
    counts = [default_threads(tmp_path, tmp_path / "membership")]
    (tmp_path / "pod/cpu.max").write_text("250000 100000\n")
    counts.append(default_threads(tmp_path, tmp_path / "membership"))
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    assert [*counts, default_threads(tmp_path, tmp_path / "membership")] == [8, 3, 1]


@pytest.mark.parametrize(("quota", "threads"), [("150000", 2), ("20000", 1), ("-1", 8)])
def test_a_quota_of_cgroups_version_1_is_respected(tmp_path, monkeypatch, quota, threads):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(8))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    (tmp_path / "cpu").mkdir()
    (tmp_path / "cpu/cpu.cfs_quota_us").write_text(f"{quota}\n")
    (tmp_path / "cpu/cpu.cfs_period_us").write_text("100000\n")
    assert default_threads(tmp_path, tmp_path / "absent") == threads


@pytest.mark.parametrize(("cpus", "omp", "threads"), [(1, "", 1), (2, "", 2), (2, "1", 1)])
def test_a_session_starts_no_more_threads_than_allowed_and_stays_on_its_cpus(model, cpus, omp, threads):
    if len(os.sched_getaffinity(0)) < cpus or default_threads() < threads:
        pytest.skip("too few CPUs")
    code = """
        import os, sys
        allowed = set(sorted(os.sched_getaffinity(0))[-int(sys.argv[2]):])
        os.sched_setaffinity(0, allowed)
        import mmrt, numpy
        session = mmrt.Session(sys.argv[1])
        idle = len(os.listdir("/proc/self/task")) - 1  # the guard's, which runs nothing
        for _ in range(20):
            session.run("y", {"x": numpy.ones((2000, 64))})
        tasks = [int(task) for task in os.listdir("/proc/self/task")]
        print(session.threads, len(tasks) - idle, idle <= 1 and all(os.sched_getaffinity(t) <= allowed for t in tasks))
    """
    done = python(code, model, cpus, OMP_NUM_THREADS=omp, OPENBLAS_NUM_THREADS="1")
    assert done.stdout == f"{threads} {threads} True\n"


@pytest.mark.parametrize("threads", [0, -1, 1.5, "2", 10**6])
def test_a_bad_thread_count_is_refused(model, threads):
    with pytest.raises(errors.InvalidArgumentError, match="threads"):
        mmrt.Session(model, threads)
