"""The host's copies: one worker makes each, and they are private, bounded, logged and shown."""

import errno
import json
import logging
import os
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.cli import main
from mmrt.storage import copies
from tests.support import python, require_lease
from tests.support.disruption import Child, interrupted, kill, killed, points_in

SIZE = 1 << 20


@pytest.fixture
def source(tmp_path):
    (path := tmp_path / "source").touch()
    return str(path)


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    """The home in the temporary folder, with no other that can be written."""
    (tmp_path / "a file").touch()
    (tmp_path / "tmp").mkdir()
    for name in ("MMRT_STAGE", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path / "a file"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    return tmp_path / f"tmp/mmrt-{os.geteuid()}"


def fill(path):
    Path(path).write_bytes(b"x" * SIZE)


def obtain(source, version="1", write=fill):
    return copies.shared_file("test", str(source), version, SIZE, write)


def sources_in(home):
    return [os.path.basename(entry.source) for entry in copies.entries([str(home)])]


def test_one_worker_makes_a_copy_and_logs_it_while_the_others_wait(source, tmp_path, caplog):
    caplog.set_level(logging.INFO, "mmrt")

    def write(path):
        with open(tmp_path / "made", "a") as log:
            log.write("once")
        time.sleep(0.1)
        fill(path)

    def work(_=None):
        copy = obtain(source, write=write)
        assert bytes(copy) == b"x" * SIZE
        return os.fstat(copy.fileno()).st_ino

    with ThreadPoolExecutor(4) as pool:
        inodes = pool.map(work, range(4))
        while not (tmp_path / "made").exists():
            time.sleep(0.001)
        children = [Child(work) for _ in range(2)]
        assert len(set(inodes)) == 1 and [child.wait() for child in children] == [0, 0]
    assert (tmp_path / "made").read_text() == "once"
    assert [(record.levelname, source in record.message) for record in caplog.records] == [("INFO", True)]


def test_a_worker_that_waits_takes_over_from_one_that_is_killed(source, home):
    def die(path):
        Path(path).write_bytes(b"half")
        time.sleep(0.1)
        kill()

    victim = Child(lambda: obtain(source, write=die))
    while not list(home.glob("*/partial")):
        time.sleep(0.001)
    assert bytes(obtain(source)) == b"x" * SIZE and victim.wait()
    assert sorted(path.name for path in home.glob("*/*")) == ["1", "lock"]


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("disrupt", [killed, interrupted])
def test_a_copy_that_is_cut_short_anywhere_is_made_by_the_next_worker(source, home, disrupt):
    versions = map(str, range(10**6))

    def job():
        assert bytes(obtain(source, next(versions))) == b"x" * SIZE

    for point in points_in(job, 20):
        disrupt(job, point)
        job()
        assert len(list(home.glob("*/*"))) == 2, point


def test_a_new_version_displaces_the_last_whose_mapping_stays_right(source, home):
    old, new = obtain(source), obtain(source, "2", lambda path: Path(path).write_bytes(b"new"))
    assert (bytes(old), bytes(new)) == (b"x" * SIZE, b"new") and not list(home.glob("*/1"))


def test_the_least_recently_used_go_but_none_that_is_mapped(tmp_path, home, monkeypatch):
    monkeypatch.setenv("MMRT_STAGE_BYTES", str(3 * SIZE))
    for name in "abcde":
        (tmp_path / name).touch()
    mapped = obtain(tmp_path / "a")
    for name in "bcbd":
        time.sleep(0.02)
        obtain(tmp_path / name)
    assert sources_in(home) == ["a", "b", "d"]
    del mapped
    obtain(tmp_path / "e")
    assert sorted(sources_in(home)) == ["b", "d", "e"]


def test_a_staged_copy_is_evicted_too_once_it_is_not_mapped(tmp_path, monkeypatch):
    monkeypatch.setenv("MMRT_STAGE_BYTES", "1")
    monkeypatch.setattr(copies, "_JUST_USED", 0)
    packages = {}
    for name in "abc":
        mmrt.save(tmp_path / name, {"w": np.ones(10)})
        packages[name] = mmrt.open(tmp_path / name, stage=tmp_path / "staged")
        packages.pop("b", None)
    assert sorted(sources_in(tmp_path / "staged")) == ["a", "c"]


def test_copies_of_files_that_have_changed_or_gone_go_and_nothing_else_does(tmp_path, home):
    for name in ("changed", "gone", "same"):
        (tmp_path / name).touch()
        obtain(tmp_path / name)
    time.sleep(0.02)
    (tmp_path / "changed").write_text("new"), (tmp_path / "gone").unlink(), (home / "mmrt-notes").mkdir()
    obtain(tmp_path)
    assert sources_in(home) == ["same", tmp_path.name] and (home / "mmrt-notes").exists()


def test_room_is_made_only_if_that_is_enough(tmp_path, home, monkeypatch):
    for name in "ab":
        (tmp_path / name).touch()
        obtain(tmp_path / name), time.sleep(0.02)
    monkeypatch.setattr(copies, "free_room", lambda home: 0)
    copies.make_room(str(home), 3 * SIZE)
    assert sources_in(home) == ["a", "b"]
    copies.make_room(str(home), SIZE)
    assert sources_in(home) == ["b"]


def test_a_home_that_is_full_passes_the_copy_on_and_keeps_nothing(source, home, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def write(path):
        fill(path)
        if path.startswith(str(home)):
            raise OSError(errno.ENOSPC, "full")

    assert obtain(source, write=write).path.startswith(str(tmp_path / "mmrt")) and not os.listdir(home)
    assert bytes(obtain(source, write=None)) == b"x" * SIZE


def test_a_failure_that_is_not_the_disks_is_raised(source, home):
    def write(path):
        fill(path)
        raise errors.DataLossError("damaged")

    with pytest.raises(errors.DataLossError, match="damaged"):
        obtain(source, write=write)
    assert not os.listdir(home)


def test_with_no_home_that_can_be_written_copies_go_to_a_private_temporary_folder(source, temporary, tmp_path):
    mmrt.save(path := tmp_path / "w.mmrt", {"w": np.ones(3)})
    for copy in (obtain(source).path, mmrt.open(path.as_uri()).path):
        assert Path(copy).is_relative_to(temporary)
    assert {
        stat.S_IMODE(folder.stat().st_mode) for folder in (temporary, *filter(Path.is_dir, temporary.iterdir()))
    } == {0o700}


@pytest.mark.parametrize("planted", ["link", "open to all", "another user's"])
def test_a_folder_that_another_user_could_have_planted_is_not_used(temporary, tmp_path, planted):
    if planted == "link":
        temporary.symlink_to(tmp_path)
    else:
        temporary.mkdir(0o700)
    if planted == "open to all":
        temporary.chmod(0o777)
    elif planted == "another user's":
        os.chown(temporary, 65534, -1) if os.geteuid() == 0 else pytest.skip("only root can give a folder away")
    assert str(temporary) not in list(copies.homes(False))


def test_an_entry_that_others_could_write_is_not_trusted(source, home, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    Path(obtain(source).path).parent.chmod(0o777)
    assert obtain(source).path.startswith(str(tmp_path / "mmrt"))


def test_the_guards_copy_is_logged_and_shown_like_any_other(tmp_path, home, capsys):
    mmrt.save(path := tmp_path / "w.mmrt", {"w": np.ones(1000)})
    require_lease(path)
    code = """
        import logging, mmrt, sys, time
        logging.basicConfig(level=logging.INFO)
        package = mmrt.open(sys.argv[1])
        open(sys.argv[1], "r+b").close()
        assert package.guard.state == "preserved"
        time.sleep(0.05)
    """
    assert python(code, path).stderr.count(f"INFO:mmrt:{path}: made this host's copy") == 1
    for arguments in ([], [str(path)]):
        main(["memory", *arguments, "--json"])
        (copy,) = [each for each in json.loads(capsys.readouterr().out)["copies"] if each["source"] == str(path)]
        assert copy["bytes"] >= 8000 and copy["folder"].startswith(str(home)) and not copy["in_use"]
        main(["memory", *arguments])
        assert "snapshot" in capsys.readouterr().out
