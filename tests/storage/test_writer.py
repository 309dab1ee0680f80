import gc
import os
import signal
import stat
import tracemalloc
from functools import partial

import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.storage import writer
from tests.support import address, python
from tests.support.disruption import disrupted


@pytest.fixture
def path(tmp_path):
    mmrt.save(tmp_path / "w.mmrt", {"old": [1.0]})
    return tmp_path / "w.mmrt"


def assert_untouched(path):
    assert list(mmrt.load(path)) == ["old"] and os.listdir(path.parent) == [path.name]


def test_writing_is_reproducible(tmp_path):
    for name in "ab":
        mmrt.save(tmp_path / name, {"x": np.arange(9), "y": np.ones((2, 2))}, {"k": "v"})
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()


def test_tied_tensors_are_stored_once_and_equal_ones_are_not(path):
    tied = np.ones(1000)
    mmrt.save(path, {"a": tied, "b": tied.view(), "c": tied.copy()})
    loaded = mmrt.load(path)
    assert address(loaded["a"]) == address(loaded["b"]) != address(loaded["c"])
    mmrt.save(path, mmrt.open(path))
    assert path.stat().st_size < 17_000


def test_a_refilled_buffer_is_not_taken_for_a_tied_tensor(path):
    buffer = np.zeros(4)
    with mmrt.Writer(path) as stream:
        for step in range(3):
            buffer[:] = step
            stream.add(str(step), buffer)
    assert [array[0] for array in mmrt.load(path).values()] == [0, 1, 2]


def test_a_large_strided_tensor_is_written_in_pieces(path, monkeypatch, rng):
    monkeypatch.setattr(writer, "_CHUNK", 100)
    source = rng.random((3, 1, 50, 7)).transpose(1, 3, 0, 2)
    mmrt.save(path, {"w": source})
    mmrt.open(path).verify()
    assert np.array_equal(mmrt.load(path)["w"], source)


def test_saving_what_was_loaded_over_its_own_file_keeps_both(path):
    old = mmrt.load(path)
    mmrt.save(path, {**old, "new": old["old"] + 1})
    assert old["old"] == 1 and mmrt.load(path) == {"old": 1, "new": 2}


@pytest.mark.parametrize(
    ("tensors", "metadata", "cause"),
    [
        ({1: [1]}, None, "name must be a str"),
        ({"a": [1], "s": ["text"]}, None, "'s' has dtype"),
        ({"o": np.array([None])}, None, "'o' has dtype object"),
        ({"r": [[1], [1, 2]]}, None, "'r' cannot be read"),
        ({"m": np.ma.masked_equal([1, 2], 2)}, None, "masked"),
        ({"a": [1]}, {"step": 9}, "metadata"),
        ([1], None, "dict"),
    ],
)
def test_bad_input_is_named_and_leaves_the_old_file(path, tensors, metadata, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        mmrt.save(path, tensors, metadata)
    assert_untouched(path)


@pytest.mark.parametrize("name", ["w.safetensors", "w.pt"])
def test_a_package_saved_under_any_suffix_opens_as_one(tmp_path, name):
    mmrt.save(tmp_path / name, {"w": [1.0]})
    with mmrt.open(tmp_path / name) as package:
        assert package.format == "mmrt" and package["w"].numpy().tolist() == [1.0]


def test_a_name_is_written_once_and_nothing_after_close(path):
    with mmrt.Writer(path) as stream:
        stream["a"] = [1]
        with pytest.raises(errors.InvalidArgumentError, match="already"):
            stream["a"] = [2]
    assert mmrt.load(path) == {"a": 1}
    for call in (lambda: stream.add("b", [1]), stream.close):
        with pytest.raises(errors.FailedPreconditionError):
            call()


def test_a_writer_that_is_dropped_or_fails_leaves_the_old_file(path):
    mmrt.Writer(path).add("new", [1])
    assert_untouched(path)
    with pytest.raises(ZeroDivisionError), mmrt.Writer(path) as stream:
        stream.add("new", 1 / 0)
    assert_untouched(path)


def test_a_killed_write_leaves_the_old_file_and_the_next_clears_up(path):
    code = "import mmrt, os, sys; w = mmrt.Writer(sys.argv[1]); w.add('new', range(10**6)); os.kill(os.getpid(), 9)"
    assert python(code, path, check=False).returncode == -signal.SIGKILL
    assert list(mmrt.load(path)) == ["old"] and len(os.listdir(path.parent)) == 2
    mmrt.save(path, {"old": [2.0]})
    assert_untouched(path)


def test_a_full_disk_is_a_typed_error_and_leaves_the_old_file(path):
    code = """
        import mmrt, numpy, resource, sys
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        for size in (10**4, 10**7):  # fails at the last flush, and in the middle
            try: mmrt.save(sys.argv[1], {"new": numpy.ones(size)})
            except mmrt.errors.ResourceExhaustedError as error: print(error)
    """
    assert python(code, path).stdout.count(f"cannot write {path}") == 2
    assert_untouched(path)


def test_a_checkpoint_can_be_saved_as_the_interpreter_exits(path):
    python("import atexit, mmrt, sys; atexit.register(lambda: mmrt.save(sys.argv[1], {'w': range(10**6)}))", path)
    assert mmrt.load(path)["w"][-1] == 999_999


def test_two_writers_on_one_path_each_publish_a_whole_file(path):
    first, second = mmrt.Writer(path), mmrt.Writer(path)
    first.add("first", [1])
    second.add("second", [2])
    second.close()
    assert mmrt.load(path) == {"second": 2}
    first.close()
    assert mmrt.load(path) == {"first": 1} and os.listdir(path.parent) == [path.name]


def test_a_new_file_follows_the_umask_and_a_replaced_one_keeps_its_mode(path):
    path.chmod(0o640)
    previous = os.umask(0o022)
    try:
        for target in (path, path.with_name("n" * 255)):
            mmrt.save(target, {})
    finally:
        os.umask(previous)
    assert [stat.S_IMODE(each.stat().st_mode) for each in (path, target)] == [0o640, 0o644]


def test_only_a_regular_file_is_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for target, error in [("pipe", ValueError), (".", ValueError), ("no/folder", FileNotFoundError)]:
        with pytest.raises(error) as caught:
            mmrt.save(tmp_path / target, {})
        assert isinstance(caught.value, errors.Error)
    assert (tmp_path / "pipe").is_fifo()


@pytest.mark.parametrize("suffix", [None, ".mmrt", ".safetensors", ".npz", ".pb"])
def test_eight_times_the_tensors_take_eight_times_the_calls_and_memory(tmp_path, suffix):
    def cost(count):
        tensors = {f"w{number}": np.full(4, number) for number in range(count)}
        job = save = partial(mmrt.save, tmp_path / "w.mmrt", tensors, fsync=False)
        if suffix:
            save()
            job = partial(mmrt.convert, tmp_path / "w.mmrt", tmp_path / f"converted{suffix}")
        gc.collect()  # empties the free lists, which would hide much of a small job
        tracemalloc.start()
        try:
            return np.array([disrupted(job, 0, None), tracemalloc.get_traced_memory()[1]])
        finally:
            tracemalloc.stop()

    cost(1)
    assert (cost(2400) < 1.2 * 8 * cost(300)).all()  # a power of two, so that tables that double are as full
