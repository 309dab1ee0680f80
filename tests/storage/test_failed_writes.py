"""Whatever befalls a write, the path holds the old file or the whole new one, and nothing stays beside it."""

import fcntl
import os
import resource
import signal
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt._ceiling import call_under
from mmrt.converter import spill
from mmrt.storage import atomic
from tests.support import ROOT, assert_same, dense_model
from tests.support.disruption import Child, interrupted, kill, killed, points_in

TENSORS = {name: np.arange(size, dtype=np.float32) for name, size in {"a": 20_000, "b": 3, "c": 9000}.items()}
OLD = b"the old file"

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


def stream(path):
    writer = mmrt.Writer(path)
    for name, tensor in TENSORS.items():
        writer.add(name, tensor)
    writer.close()


class Write:
    def __init__(self, path, job):
        self.path, self.job = path, partial(job, path)
        self.job()
        self.new = path.read_bytes()

    def reset(self):
        self.path.write_bytes(OLD)

    def litter(self):
        return set(os.listdir(self.path.parent)) - {self.path.name}


@pytest.fixture(params=["save", "Writer", "graph", ".mmrt", ".safetensors", ".npz", ".pb"])
def write(request, tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "_BLOCK", 4096)  # so that a small file takes many writes
    monkeypatch.setattr(atomic, "_MOST_AT_ONCE", 16384)
    monkeypatch.setattr(spill, "_IN_MEMORY", 0)
    monkeypatch.setattr(spill, "_LARGE", 1000)
    monkeypatch.setattr(os, "fsync", os.fstat)  # which no test can tell from the real one
    mmrt.save(weights := tmp_path / "weights.mmrt", TENSORS)
    jobs = {
        "save": lambda path: mmrt.save(path, TENSORS),
        "Writer": stream,
        "graph": partial(mmrt.convert, dense_model()[0].save(tmp_path / "graph.pb")),
    }
    (tmp_path / "out").mkdir()
    path = tmp_path / f"out/model{'.mmrt' if request.param in jobs else request.param}"
    return Write(path, jobs.get(request.param, partial(mmrt.convert, weights)))


def test_a_write_killed_anywhere_leaves_a_whole_file_and_the_next_clears_up(write):
    found = set()
    for point in points_in(write.job, 12):
        write.reset()
        killed(write.job, point)
        found.add(write.path.read_bytes())
        write.job()
        assert not write.litter() and write.path.read_bytes() == write.new, point
    assert found == {OLD, write.new}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # an interrupt may land in a __del__
def test_ctrl_c_anywhere_in_a_write_leaves_a_whole_file_and_nothing_else(write):
    found = set()
    for point in points_in(write.job, 80):
        write.reset()
        interrupted(write.job, point)
        found.add(write.path.read_bytes())
        assert not write.litter(), point
    assert found == {OLD, write.new}


def test_a_write_that_runs_out_of_room_anywhere_says_so_and_leaves_the_old_file(write, rng):
    def attempts():
        for room in (0, len(write.new) - 1, *rng.integers(len(write.new), size=20)):
            resource.setrlimit(resource.RLIMIT_FSIZE, (room, resource.RLIM_INFINITY))
            try:
                with pytest.raises(
                    errors.ResourceExhaustedError, match=f"cannot write .*{write.path.parent}"
                ) as caught:
                    write.job()
            finally:
                resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            assert write.path.read_bytes() == OLD and not write.litter(), caught

    write.reset()
    assert Child(attempts).wait() == 0


def test_a_conversion_that_runs_out_of_memory_says_so_and_leaves_nothing(tmp_path):
    source = dense_model()[0].save(tmp_path / "graph.pb")
    with pytest.raises(errors.ResourceExhaustedError, match="memory"):
        call_under(40_000, lambda: mmrt.convert(source, tmp_path / "model.mmrt"))
    assert os.listdir(tmp_path) == ["graph.pb"]


def test_a_disk_that_is_really_full_gets_its_room_back(tmp_path):
    mounted = ["unshare", "-Urm", "sh", "-c", 'mount -t tmpfs -o size=3m full "$0" && exec "$@"', tmp_path]
    if sys.platform != "linux" or subprocess.run([*mounted, "true"], capture_output=True).returncode:
        pytest.skip("this user cannot mount a small file system")
    code = """if True:
        import mmrt, numpy, os, shutil, sys
        mmrt.save(path := f"{sys.argv[1]}/w.mmrt", {"old": [1]})
        free = shutil.disk_usage(sys.argv[1]).free
        for size in (free - 100, free + 100, 10 * free):
            try: mmrt.save(path, {"new": numpy.ones(size, "u1")})
            except mmrt.errors.ResourceExhaustedError as error: print(error)
            assert list(mmrt.load(path)) == ["old"] and shutil.disk_usage(sys.argv[1]).free == free
    """
    done = subprocess.run([*mounted, sys.executable, "-c", code, tmp_path], capture_output=True, text=True, cwd=ROOT)
    assert (done.stdout, done.stderr) == (f"cannot write {tmp_path}/w.mmrt: No space left on device\n" * 3, "")


def test_a_writer_that_goes_on_after_ctrl_c_never_publishes_a_damaged_file(tmp_path):
    for point in points_in(lambda: mmrt.Writer(tmp_path / "w").add("a", TENSORS["a"]), 1000):
        writer = mmrt.Writer(tmp_path / "w", fsync=False)
        interrupted(partial(writer.add, "a", TENSORS["a"]), point)
        with suppress(errors.FailedPreconditionError):
            writer.add("b", TENSORS["b"])
            writer.close()
            mmrt.open(tmp_path / "w").verify()
    assert_same(mmrt.load(tmp_path / "w"), {name: TENSORS[name] for name in "ab"})


@pytest.mark.parametrize("victims", [[0, 1, 2], [1], [39], [0, 20]], ids=str)
def test_what_several_killed_writers_left_goes_with_the_next_write(tmp_path, victims):
    def crowd():
        writers = [mmrt.Writer(tmp_path / "w", fsync=False) for _ in range(max(victims) + 1)]
        for number, writer in enumerate(writers):
            if number not in victims:
                writer.close()
        kill()

    assert Child(crowd).wait() == -signal.SIGKILL and len(list(tmp_path.glob(".*"))) >= len(victims)
    mmrt.save(tmp_path / "w", {})
    assert os.listdir(tmp_path) == ["w"]


@pytest.mark.parametrize("suffix", [".mmrt", ".safetensors", ".npz"])
def test_ctrl_c_is_heard_many_times_within_one_large_tensor(tmp_path, suffix, monkeypatch):
    np.lib.format.open_memmap(source := tmp_path / "sparse.npy", "w+", np.uint8, (100 << 20,)).flush()
    sizes, writev = [], os.writev
    monkeypatch.setattr(os, "writev", lambda file, parts: sizes.append(sum(map(len, parts))) or writev(file, parts))
    mmrt.convert(source, target := tmp_path / f"large{suffix}")
    assert sum(sizes) == target.stat().st_size and max(sizes) <= 32 << 20
    target.unlink()


def test_the_command_ends_quietly_at_ctrl_c_and_leaves_the_old_file(tmp_path):
    np.lib.format.open_memmap(source := tmp_path / "sparse.npy", "w+", np.uint8, (16 << 30,)).flush()
    (target := tmp_path / "large.mmrt").write_bytes(OLD)
    with subprocess.Popen(
        [sys.executable, "-m", "mmrt", "convert", source, target],
        stderr=subprocess.PIPE,
        cwd=ROOT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a job in the background ignores it
    ) as command:
        while command.poll() is None and not any(path.stat().st_size for path in tmp_path.glob(".*")):
            time.sleep(0.01)
        command.send_signal(signal.SIGINT)
        assert (command.stderr.read(), command.wait()) == (b"", 130)
    source.unlink()
    assert target.read_bytes() == OLD and os.listdir(tmp_path) == [target.name]


def test_a_lone_writer_never_lists_its_folder(tmp_path, monkeypatch):
    for name in ("listdir", "scandir"):
        monkeypatch.setattr(os, name, None)
    mmrt.save(tmp_path / "w", TENSORS)
    assert_same(mmrt.load(tmp_path / "w"), TENSORS)


def test_processes_that_race_to_write_one_path_each_publish_a_whole_file(tmp_path):
    def race(number):
        for _ in range(60):
            mmrt.save(tmp_path / "w", {name: tensor * 0 + number for name, tensor in TENSORS.items()}, fsync=False)
            with mmrt.open(tmp_path / "w") as package:
                package.verify()
                assert np.ptp(np.concatenate(list(package.arrays().values()))) == 0

    assert [child.wait() for child in [Child(partial(race, number)) for number in range(4)]] == [0] * 4
    assert os.listdir(tmp_path) == ["w"]


def test_hosts_that_cannot_see_each_others_locks_never_publish_half_a_file(tmp_path, monkeypatch):
    monkeypatch.setattr(fcntl, "flock", lambda file, operation: None)
    first, second = mmrt.Writer(tmp_path / "w"), mmrt.Writer(tmp_path / "w")
    second.add("second", [2])
    with pytest.raises(errors.FailedPreconditionError, match="temporary file was removed"):
        first.close()
    assert not (tmp_path / "w").exists()


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("disrupt", [killed, interrupted])
def test_staging_that_is_cut_short_anywhere_is_finished_by_the_next_open(tmp_path, disrupt, monkeypatch):
    monkeypatch.setattr(os, "fsync", os.fstat)
    source, cache, versions = tmp_path / "w.mmrt", tmp_path / "cache", iter(range(10**6))

    def job():
        mmrt.save(source, {"version": [version := next(versions)]})
        assert mmrt.load(source, stage=cache)["version"] == version

    job(), job()
    tidy = len(list(cache.rglob("*")))
    for point in points_in(job, 20):
        disrupt(job, point)
        next(versions)  # which a child has used
        assert_same(mmrt.load(source, stage=cache), mmrt.load(source))
        job()
        assert len(list(cache.rglob("*"))) == tidy, point
