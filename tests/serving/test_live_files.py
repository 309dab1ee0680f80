"""Live: watching, writers at work, files that are overwritten, and models of several files."""

import os
import shutil
import threading
import time

import pytest

import mmrt
from benchmarks.loopback import eventually
from mmrt import errors
from tests.support import is_mapped_from, python, require_lease, write_safetensors
from tests.support.live import (
    arrays,
    content,
    descriptors,
    failure,
    number_of,
    publish,
    served,
    weights,
    write_served,
    write_shards,
)
from tests.support.saved_models import write_bundle

FAST = {"watch": 0.002, "settle": 0.02}


@pytest.fixture
def path(tmp_path):
    return publish(tmp_path / "current.mmrt", 1)


@pytest.fixture
def leases(path, monkeypatch):
    monkeypatch.delenv("MMRT_LEASE", raising=False)
    require_lease(path)


@pytest.fixture
def no_leases(monkeypatch):
    monkeypatch.setenv("MMRT_LEASE", "0")


def watchers():
    return [thread for thread in threading.enumerate() if thread.name == "mmrt-watcher"]


def test_watching_notices_a_rename_and_outlasts_a_missing_file(path):
    with mmrt.Live(path, arrays, **FAST) as live:
        path.unlink()
        assert "NotFoundError" in eventually(lambda: failure(live)) and served(live) == 1
        publish(path, 2)
        assert eventually(lambda: served(live) == 2) and not failure(live)


def test_watching_notices_a_link_flipped_as_kubernetes_flips_it(tmp_path):
    def project(number):
        (tmp_path / f"..{number}").mkdir()
        publish(tmp_path / f"..{number}/model", number)
        (tmp_path / "..data_tmp").symlink_to(f"..{number}")
        os.replace(tmp_path / "..data_tmp", tmp_path / "..data")
        shutil.rmtree(tmp_path / f"..{number - 1}", ignore_errors=True)

    project(1)
    (tmp_path / "model").symlink_to("..data/model")
    with mmrt.Live(tmp_path / "model", arrays, **FAST) as live:
        project(2)
        assert eventually(lambda: served(live) == 2) and live.rollback().number == served(live) == 1


def test_an_overwrite_is_a_new_version_and_the_old_one_can_be_rolled_back_to(path, tmp_path, leases):
    with mmrt.Live(path, arrays, **FAST) as live:
        with live.pin() as old:
            times = path.stat()
            path.write_bytes(content(tmp_path, 2))
            os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))  # as `cp -p` may
            assert eventually(lambda: served(live) == 2) and number_of(old) == 1
        assert live.rollback().number == 1 and not live.reload() and served(live) == 1
        publish(path, 1)
        assert eventually(lambda: not live.status()["rolled_back"]) and live.version.number == 1
        with live.pin() as model:
            assert is_mapped_from(model["a"], path)


def test_the_same_content_over_a_live_file_restores_sharing(path, leases):
    with mmrt.Live(path, arrays) as live:
        first, data = live.status(), path.read_bytes()
        with path.open("r+b") as file:
            assert eventually(lambda: live.status()["live"]["guard"] == "preserved") and not live.reload()
            file.write(data)
        assert live.reload() and live.status() == first
        with live.pin() as model:
            assert is_mapped_from(model["a"], path)


def test_without_a_lease_a_pin_on_changed_bytes_raises_until_a_good_file_is_there(path, tmp_path, no_leases):
    with mmrt.Live(path, arrays) as live:
        with pytest.raises(errors.DataLossError), live.pin():
            path.write_bytes(b"")
        assert not live.reload()
        with pytest.raises(errors.DataLossError):
            served(live)
        assert (live.status()["live"]["guard"], live.status()["live"]["pins"]) == ("changed", 0)
        path.write_bytes(content(tmp_path, 1))
        live.reload()
        assert served(live) == live.version.number == 1 and not failure(live)
        path.write_bytes(content(tmp_path, 2))
        assert live.reload() and served(live) == 2
        with pytest.raises(errors.DataLossError, match="overwritten"):
            live.rollback()


def test_without_a_lease_a_truncation_during_a_pin_is_an_error_and_not_a_crash(path, no_leases):
    code = """
        import sys, pytest
        from tests.support.live import *

        live, data = mmrt.Live(path := Path(sys.argv[1]), arrays), path.read_bytes()
        with pytest.raises(mmrt.errors.DataLossError), live.pin() as model:
            os.truncate(path, 0)
            model["b"].sum()
        path.write_bytes(data)
        print(live.status()["live"]["guard"], live.reload(), served(live), live.version.number)
    """
    assert python(code, path).stdout == "changed True 1 1\n"


@pytest.mark.parametrize("lease", ["1", "0"])
def test_a_slow_or_corrupt_upload_never_serves(path, tmp_path, caplog, monkeypatch, lease):
    monkeypatch.setenv("MMRT_LEASE", lease)
    data = bytearray(content(tmp_path, 2))
    data[5000] ^= 1
    with mmrt.Live(path, arrays, **FAST) as live:
        path.unlink()
        with path.open("wb", 0) as file:
            for start in range(0, len(data), 4096):
                assert not live.reload() and served(live) == 1 and failure(live)
                file.write(data[start : start + 4096])
        assert eventually(lambda: "tensor 'a' does not match" in failure(live)) and served(live) == 1
        assert eventually(lambda: failure(live) in caplog.text)
        path.write_bytes(content(tmp_path, 2))
        assert eventually(lambda: served(live) == 2)


def start_upload(path):
    """Replace `path` with the first half of version 2, and return the rest."""
    data = write_safetensors(path.with_name("spare"), weights(2)).read_bytes()
    path.unlink()
    path.write_bytes(data[:-10_000])
    return data[-10_000:]


def finish_upload(path, rest):
    with path.open("r+b") as file:
        file.seek(-len(rest), os.SEEK_END)
        file.write(rest)


@pytest.fixture
def unchecked(tmp_path):
    return write_safetensors(tmp_path / "model.safetensors", weights(1))


def test_a_preallocated_file_waits_for_its_writer_however_long_that_pauses(unchecked, leases, caplog):
    with mmrt.Live(unchecked, arrays, settle=0.01) as live:
        rest = start_upload(unchecked)
        with unchecked.open("ab", 0) as writer:
            writer.write(bytes(len(rest)))
            assert not live.reload() and not live.reload(force=True) and "still being written" in failure(live)
            with pytest.raises(errors.FailedPreconditionError, match="still being written"):
                mmrt.Live(unchecked, arrays, settle=0.001)
            finish_upload(unchecked, rest)
            assert not live.reload() and served(live) == 1 and len(caplog.messages) == 1
        assert live.reload() and served(live) == 2


def test_a_file_that_changes_while_it_settles_is_not_loaded(unchecked, no_leases, monkeypatch):
    def sleep(seconds):
        if seconds > 10:
            finish_upload(unchecked, rest)
        pause(min(seconds, 0.02))

    loaded, pause = [], time.sleep
    with mmrt.Live(unchecked, lambda package: loaded.append(1) or arrays(package), settle=0) as live:
        rest = start_upload(unchecked)
        with unchecked.open("ab") as writer:
            writer.write(bytes(len(rest)))
        with monkeypatch.context() as patch:
            patch.setattr(time, "sleep", sleep)
            patch.setattr(live, "_settle", 1000)
            assert not live.reload() and served(live) == len(loaded) == 1
        assert live.reload() and served(live) == 2


def test_a_file_with_holes_takes_longer_to_settle(unchecked, no_leases, monkeypatch):
    with mmrt.Live(unchecked, arrays, settle=0) as live:
        rest = start_upload(unchecked)
        os.truncate(unchecked, unchecked.stat().st_size + len(rest))
        if unchecked.stat().st_blocks * 512 >= unchecked.stat().st_size:
            pytest.skip("this file system has no holes")
        monkeypatch.setattr(live, "_settle", 0.01)
        monkeypatch.setattr("mmrt.serving.live._HOLES", 1e6)
        assert not live.reload() and served(live) == 1
        finish_upload(unchecked, rest)
        assert live.reload() and served(live) == 2


@pytest.mark.parametrize("lease", ["1", "0"])
def test_a_file_that_changes_during_its_check_does_not_go_live(unchecked, monkeypatch, lease):
    def check(model):
        if number_of(model) == 2:
            write_safetensors(unchecked, weights(3))

    monkeypatch.setenv("MMRT_LEASE", lease)
    with mmrt.Live(unchecked, arrays, check, settle=0) as live:
        unchecked.unlink()
        write_safetensors(unchecked, weights(2))
        assert not live.reload() and served(live) == 1
        assert live.reload() and served(live) == 3


@pytest.mark.parametrize("by_index", [False, True])
def test_shards_are_watched_and_rolled_back_but_their_neighbours_are_not(tmp_path, by_index):
    index = write_shards(folder := tmp_path / "model", 1)
    with mmrt.Live(index if by_index else folder, arrays, settle=0) as live:
        write_shards(folder, 2)
        (folder / "b.safetensors").rename(tmp_path / "late")
        assert not live.reload() and "b.safetensors" in failure(live)
        (tmp_path / "late").rename(folder / "b.safetensors")
        assert live.reload() and served(live) == 2 and live.rollback().number == 1
        (folder / "training.log").write_text("step 3")
        assert not live.reload() and served(live) == 1
    assert not descriptors(tmp_path)


def test_a_serving_folder_moves_to_each_whole_version(tmp_path):
    write_served(tmp_path / "model/9", 1)
    with mmrt.Live(tmp_path / "model", settle=0) as live:
        write_served(tmp_path / "upload", 2)
        (tmp_path / "model/10/variables").mkdir(parents=True)
        for name in ("saved_model.pb", "variables/variables.index", "variables/variables.data-00000-of-00001"):
            assert not live.reload() and served(live) == 1
            shutil.copy(tmp_path / "upload" / name, tmp_path / "model/10" / name)
        assert live.reload() and served(live) == 2 and "/10/" in live.version.path
        shutil.rmtree(tmp_path / "model/9")
        assert live.rollback().number == served(live) == 1


def test_a_folder_of_checkpoints_follows_its_latest(tmp_path):
    def save(number):
        write_bundle(tmp_path / f"step-{number}", weights(number), shards=2)
        (tmp_path / "next").write_text(f'model_checkpoint_path: "step-{number}"')
        os.replace(tmp_path / "next", tmp_path / "checkpoint")

    save(1)
    with mmrt.Live(tmp_path, arrays, settle=0) as live:
        save(2)
        assert live.reload() and served(live) == 2 and live.rollback().number == served(live) == 1


def test_a_staged_path_is_watched_at_its_source_and_served_from_its_copy(path, tmp_path):
    with mmrt.Live(path, arrays, stage=tmp_path / "stage", **FAST) as live:
        publish(path, 2)
        assert eventually(lambda: served(live) == 2) and live.version.path.startswith(str(tmp_path / "stage"))
        assert live.rollback().number == 1 and not live.reload() and served(live) == 1


@pytest.mark.parametrize("closed", [True, False], ids=["closed", "dropped"])
def test_watching_ends_with_its_live(path, tmp_path, closed):
    lives = [mmrt.Live(path, arrays, **FAST)]
    publish(path, 2)
    assert eventually(lambda: served(lives[0]) == 2) and len(watchers()) == 1
    lives[0].close() if closed else lives.clear()
    assert eventually(lambda: not watchers() and not descriptors(tmp_path))


def test_watching_never_keeps_the_process_alive(path):
    code = """
        import sys, threading, mmrt, mmrt.serving.watcher
        from tests.support.live import *

        def check(model):
            if number_of(model) == 2:
                stuck.set()
                threading.Event().wait()

        stuck, mmrt.serving.watcher._PATIENCE = threading.Event(), 0.01
        lives = mmrt.Live(sys.argv[1], arrays, check, watch=0.002), mmrt.Live(sys.argv[1], arrays, watch=1000)
        publish(sys.argv[1], 2)
        print(stuck.wait(60))
    """
    done = python(code, path)
    assert (done.stdout, done.stderr) == ("True\n", "")


def test_a_version_that_was_rolled_back_to_is_named_by_its_path_when_it_is_overwritten(path, tmp_path, no_leases):
    os.link(path, tmp_path / "first")
    with mmrt.Live(path, arrays) as live:
        publish(path, 2)
        assert live.reload() and live.rollback().number == 1
        os.truncate(tmp_path / "first", 0)
        with pytest.raises(errors.DataLossError, match=f"{path} was cut short"):
            served(live)


def test_many_watched_models_share_one_thread(tmp_path):
    paths = [publish(tmp_path / f"{number}.mmrt", 1) for number in range(40)]
    before = threading.active_count()
    lives = [mmrt.Live(path, arrays, watch=0.01) for path in paths]
    assert threading.active_count() <= before + 1
    for path in paths:
        publish(path, 2)
    assert eventually(lambda: all(served(live) == 2 for live in lives))
    assert eventually(lambda: threading.active_count() <= before + 1)


def test_loads_that_hang_or_fail_hold_up_no_other(tmp_path, monkeypatch):
    def load(package):
        if (number := number_of(model := arrays(package))) == 2:
            assert done.wait(60)
        if number == 3:
            raise KeyboardInterrupt
        return model

    monkeypatch.setattr("mmrt.serving.watcher._SLOW", 0.01)
    paths, done = [publish(tmp_path / f"{number}.mmrt", 1) for number in range(4)], threading.Event()
    lives = [mmrt.Live(path, load, watch=0.002) for path in paths]
    for path, number in zip(paths, (2, 2, 3, 4), strict=True):
        publish(path, number)
    assert eventually(lambda: served(lives[3]) == 4) and [*map(served, lives[:3])] == [1, 1, 1]
    publish(paths[2], 5)
    done.set()
    assert eventually(lambda: [*map(served, lives)] == [2, 2, 5, 4])
