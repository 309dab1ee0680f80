"""No call hands out or computes on bytes that fail their checksum, and a host checks a file only once."""

import json
import os
import pickle
import shutil
import signal
import threading
from contextlib import suppress

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import cli
from mmrt.errors import DataLossError, Error
from mmrt.formats.archive import ArchiveChecks
from mmrt.formats.tensorflow.checkpoint import _BundleChecks
from mmrt.graph.node import Shape
from mmrt.storage import checks
from mmrt.storage.index_checks import IndexChecks
from tests.support import assert_close, assert_same, flip_bit, python, write_safetensors
from tests.support.saved_models import write_bundle

LARGE = 1 << 17  # elements of a tensor whose pass is remembered on its own
KINDS = ["mmrt", "npz", "checkpoint", "sharded"]


@pytest.fixture
def checked(monkeypatch):
    """Lists each part that is read to be checked."""
    parts = []
    for kind in (IndexChecks, ArchiveChecks, _BundleChecks):

        def check_part(self, part, pieces, real=kind.check_part):
            parts.append(part)
            real(self, part, pieces)

        monkeypatch.setattr(kind, "check_part", check_part)
    return parts


def bytes_in(parts):
    return sum(size for _, size, _ in parts)


def weights(count=6, size=LARGE):
    return {f"w{n}": np.random.default_rng(n).standard_normal(size).astype("f") for n in range(count)}


def forget(path):
    """Make `path` a copy of itself, which no host has seen."""
    shutil.copy2(path, f"{path}.copy")
    os.replace(f"{path}.copy", path)
    return path


def write(kind, folder, tensors):
    """Return the path to open, and the file that holds the tensors. Neither has passed."""
    if kind == "checkpoint":
        return write_bundle(folder / "ck", tensors), folder / "ck.data-00000-of-00001"
    if kind == "npz":
        np.savez(path := folder / "w.npz", **tensors)
        return path, path
    mmrt.save(path := folder / "w.mmrt", tensors)
    if kind == "sharded":
        (folder / "w.index.json").write_text(json.dumps({"weight_map": dict.fromkeys(tensors, path.name)}))
    return folder / "w.index.json" if kind == "sharded" else path, forget(path)


def damage(path, array):
    """Flip a bit of `array` where it lies, and put the file's times back."""
    before, offset = path.stat(), path.read_bytes().index(array.tobytes()) + array.nbytes // 2
    with open(path, "r+b", buffering=0) as file:
        os.pwrite(file.fileno(), bytes([os.pread(file.fileno(), 1, offset)[0] ^ 1]), offset)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.fixture
def dense(tmp_path, rng):
    """A converted model with one large matrix, its input and its answer."""
    g, w, x = Builder(), rng.standard_normal((512, 512)).astype("f"), rng.standard_normal((1, 512)).astype("f")
    g.MatMul(g.Placeholder(name="x", dtype=np.float32, shape=Shape([-1, 512])), w, name="y")
    mmrt.convert(g.save(tmp_path / "m.pb"), tmp_path / "m.mmrt")
    return tmp_path / "m.mmrt", w, x


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("mode", ["auto", "copy"])
def test_a_damaged_tensor_leaves_by_no_door_and_the_others_still_do(tmp_path, kind, mode):
    path, data = write(kind, tmp_path, tensors := weights())
    damage(data, tensors["w2"])
    package = mmrt.open(path, mode=mode)
    for door in (
        lambda: package["w2"],
        lambda: package.entry("w2").read(),
        lambda: dict(package),
        lambda: pickle.loads(pickle.dumps(package))["w2"],
        lambda: mmrt.load(path, mode=mode),
        lambda: mmrt.convert(path, tmp_path / "out.safetensors"),
        lambda: mmrt.Live(path, load=lambda package: None, settle=0, verify=False),
    ):
        with pytest.raises(DataLossError, match="w2"):
            door()
    del tensors["w2"]
    assert_same({name: package[name].numpy() for name in tensors}, tensors)
    with pytest.raises(DataLossError, match="w2"):
        mmrt.open(path)["w2"]


@pytest.mark.parametrize("kind", KINDS)
def test_verify_false_reads_nothing_and_survives_pickling(tmp_path, kind, checked):
    path, data = write(kind, tmp_path, tensors := weights())
    damage(data, tensors["w2"])
    package = mmrt.open(path, verify=False)
    for got in (
        mmrt.load(path, verify=False)["w2"],
        pickle.loads(pickle.dumps(package))["w2"].numpy(),
        pickle.loads(pickle.dumps(package["w2"])).numpy(),
    ):
        assert np.sum(got != tensors["w2"]) == 1
    assert not checked
    with pytest.raises(DataLossError):
        package.verify()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("first", [mmrt.load, lambda path: dict(mmrt.open(path))], ids=["at once", "one by one"])
def test_a_file_is_checked_once_until_it_is_written_or_copied(tmp_path, kind, first, checked):
    path, data = write(kind, tmp_path, tensors := weights())
    first(path)
    assert len(checked) == len(set(checked)) >= len(tensors)
    checked.clear()
    assert_same(mmrt.load(path), tensors)
    assert mmrt.open(path)["w1"].shape and not checked
    forget(data)
    assert mmrt.load(path) and len(checked) >= len(tensors)
    damage(data, tensors["w0"])
    with pytest.raises(DataLossError):
        mmrt.load(path)


def test_a_pass_reaches_another_process_and_holds_no_descriptor(tmp_path, checked, home):
    path, _ = write("mmrt", tmp_path, weights())
    python("import mmrt, sys; mmrt.load(sys.argv[1])", path)
    arrays = mmrt.load(path)
    assert len(arrays) == 6 and not checked
    assert not any(str(home) in os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))


@pytest.mark.parametrize("suffix", ["mmrt", "npz"])
def test_what_mmrt_has_just_written_has_passed(tmp_path, suffix, checked):
    mmrt.save(tmp_path / "source.mmrt", weights())
    mmrt.convert(tmp_path / "source.mmrt", path := tmp_path / f"w.{suffix}")
    assert mmrt.load(path) and not checked


def test_a_write_straight_after_a_pass_is_noticed(tmp_path):
    for _ in range(30):
        mmrt.save(path := tmp_path / "w.mmrt", tensors := weights(1, 8), fsync=False)
        damage(path, tensors["w0"])
        with pytest.raises(DataLossError):
            mmrt.load(path)


def test_nothing_is_remembered_while_a_writer_has_the_file_mapped(tmp_path):
    path, _ = write("mmrt", tmp_path, weights())
    if mmrt.open(path, verify=False).guard.state != "leased":
        pytest.skip("only a lease can tell")
    writable = np.memmap(path, mode="r+")
    writable[100] = writable[100]  # later writes to this page move no time
    mmrt.load(path)
    writable[100] ^= 1
    del writable
    with pytest.raises(DataLossError):
        mmrt.load(path)


@pytest.mark.parametrize("kind", KINDS)
def test_one_tensor_of_an_unchecked_file_costs_only_its_own_check_and_only_once(tmp_path, kind, checked):
    path, _ = write(kind, tmp_path, tensors := weights())
    mmrt.open(path)["w3"]
    assert tensors["w3"].nbytes <= bytes_in(checked) < 1.1 * tensors["w3"].nbytes
    checked.clear()
    mmrt.open(path)["w3"]
    assert bytes_in(checked) < 0.1 * tensors["w3"].nbytes


def test_each_part_of_a_file_has_its_own_pass(tmp_path):
    mmrt.save(path := tmp_path / "w.mmrt", tensors := weights())
    good = path.read_bytes()
    damage(path, tensors["w1"])
    path.write_bytes(good + path.read_bytes())
    assert mmrt.load(path, length=len(good))
    with pytest.raises(DataLossError):
        mmrt.load(path, offset=len(good))


@pytest.mark.parametrize("flaw", ["others may write it", "it is another user's", "it is a link", "it is garbage"])
def test_a_table_of_passes_that_could_be_forged_is_not_believed(tmp_path, home, checked, monkeypatch, flaw):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "next"))
    mmrt.save(path := tmp_path / "w.mmrt", weights())
    (table,) = home.iterdir()
    if flaw == "others may write it":
        table.chmod(0o622)
    elif flaw == "it is another user's":
        os.chown(table, 65534, -1) if os.geteuid() == 0 else pytest.skip("only root can give a file away")
    elif flaw == "it is a link":
        table.symlink_to(table.rename(home / "other"))
    else:
        table.write_bytes(os.urandom(1000))
    assert mmrt.load(path) and checked
    checked.clear()
    assert mmrt.load(path) and not checked


def test_verify_reads_again_and_what_it_finds_voids_every_pass(tmp_path, checked):
    path, _ = write("mmrt", tmp_path, tensors := weights())
    damage(path, tensors["w0"])
    with pytest.MonkeyPatch.context() as patch:  # as if the disk had decayed after these passed
        patch.setattr(IndexChecks, "check_part", lambda *_: None)
        mmrt.open(path)["w0"]
        package = mmrt.open(path)
        package.arrays()
    for door in (package.verify, lambda: package["w0"], lambda: mmrt.open(path)["w0"], lambda: mmrt.load(path)):
        with pytest.raises(DataLossError, match="w0"):
            door()


def test_any_flipped_bit_gives_an_error_or_the_same_tensors(tmp_path, rng):
    tensors = weights(3, 5) | {"empty": np.zeros((0, 2))}
    mmrt.save(path := tmp_path / "w.mmrt", tensors, {"key": "value"})
    good = path.read_bytes()
    for offset in range(len(good)):
        bad = bytearray(good)
        bad[offset] ^= 1 << rng.integers(8)
        with suppress(Error):
            package = mmrt.open(bytes(bad))
            assert package.metadata == {"key": "value"}, offset
            assert_same(package.arrays(), tensors)


@pytest.mark.parametrize("batch", [1, 3], ids=["stored", "planned"])
@pytest.mark.parametrize("mode", ["auto", "copy"])
def test_a_session_raises_or_answers_rightly_wherever_a_hole_lies(dense, mode, batch):
    path, w, x = dense
    good, x, raised = path.read_bytes(), x.repeat(batch, 0), 0
    for start in range(64, len(good) - 2000, len(good) // 12):
        path.write_bytes(good[:start] + bytes(2000) + good[start + 2000 :])
        try:
            with mmrt.open(path, mode=mode) as package, mmrt.Session(package) as session:
                assert_close(session.run("y", {"x": x}), x @ w)
        except DataLossError:
            raised += 1
    assert raised >= 5


def test_where_nothing_can_be_remembered_a_session_checks_only_what_it_runs_on(dense, checked):
    path, w, x = dense
    session = mmrt.Session(mmrt.open(path.read_bytes()))
    for _ in range(2):
        assert_close(session.run("y", {"x": x}), x @ w)
    assert w.nbytes <= bytes_in(checked) < 1.1 * w.nbytes < path.stat().st_size


def test_a_session_a_live_and_the_command_pay_once_between_them(dense, checked):
    path, w, x = dense
    with mmrt.Live(forget(path)) as live, live.pin() as session:
        assert_close(session.run("y", {"x": x}), x @ w)
    assert len(checked) == len(set(checked)) and bytes_in(checked) > 2 * w.nbytes
    checked.clear()
    assert mmrt.Session(path).run("y", {"x": x.repeat(3, 0)}).any() and not checked
    assert cli.main(["verify", str(path)]) == 0 and bytes_in(checked) > 2 * w.nbytes


def test_a_session_opts_out_even_when_pickled_and_the_command_does_not(dense, capsys):
    path, w, x = dense
    damage(path, w)
    with pytest.raises(DataLossError):
        mmrt.Session(path)
    assert cli.main(["bench", str(path)]) == 1 and "damaged" in capsys.readouterr().err
    assert pickle.loads(pickle.dumps(mmrt.Session(path, verify=False))).run("y", {"x": x.repeat(3, 0)}).any()


def test_the_file_system_serves_no_damaged_region(tmp_path):
    path, _ = write("mmrt", tmp_path, tensors := weights())
    damage(path, tensors["w1"])
    (env := mmrt.MemmappedEnv()).initialize_from_file(path)
    assert env.get_file_size("memmapped_package://1") == tensors["w1"].nbytes
    assert bytes(env.new_read_only_memory_region_from_file("memmapped_package://2")) == tensors["w2"].tobytes()
    for door in (env.new_read_only_memory_region_from_file, env.new_random_access_file):
        with pytest.raises(DataLossError, match="w1"):
            door("memmapped_package://1")
    flip_bit(path, path.read_bytes().rindex(b"package://5") + len(b"package://"))
    with pytest.raises(DataLossError, match="directory"):
        env.initialize_from_file(path)


@pytest.fixture
def shared_work(tmp_path, monkeypatch):
    """An unchecked file that two threads check, in small pieces."""
    monkeypatch.setattr(checks, "_WORTH_A_THREAD", 1)
    monkeypatch.setattr(checks, "_PIECE", 4096)
    monkeypatch.setattr("mmrt.threads.default_threads", lambda: 2)
    return write("mmrt", tmp_path, weights())[0]


def in_step(monkeypatch, then):
    """Make both threads hold a tensor before either goes on to `then`. Return, by thread, the parts in progress."""
    meeting, met, real = threading.Barrier(2, timeout=30), {}, IndexChecks.check_part

    def check_part(self, part, pieces):
        if part[1] < LARGE:
            return real(self, part, pieces)
        is_new, met[threading.get_ident()] = threading.get_ident() not in met, part
        try:
            if is_new:
                meeting.wait()
                then()
            real(self, part, pieces)
        finally:
            met[threading.get_ident()] = None

    monkeypatch.setattr(IndexChecks, "check_part", check_part)
    return met


@pytest.mark.parametrize("name", ["w0", "w1"])
def test_damage_that_either_thread_finds_is_raised(shared_work, monkeypatch, name):
    damage(shared_work, weights()[name])
    threads = in_step(monkeypatch, lambda: None)
    with pytest.raises(DataLossError, match=name):
        mmrt.load(shared_work)
    assert len(threads) == 2


def test_ctrl_c_stops_every_thread_of_a_check_and_passes_nothing(shared_work, monkeypatch, request):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    damage(shared_work, weights()["w5"])
    package, main = mmrt.open(shared_work), threading.get_ident()
    threads = in_step(monkeypatch, lambda: threading.get_ident() == main and signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        package.arrays()
    assert list(threads.values()) == [None, None]
    monkeypatch.undo()
    with pytest.raises(DataLossError, match="w5"):
        package.arrays()


@pytest.mark.parametrize("kind", KINDS)
def test_a_staged_download_is_checked_once(tmp_path, checked, kind):
    (folder := tmp_path / "source").mkdir()
    path, _ = write(kind, folder, tensors := weights())
    assert_same(mmrt.load(path, stage=tmp_path / "stage"), tensors)
    assert 1 <= bytes_in(checked) / sum(array.nbytes for array in tensors.values()) < 1.01


def test_the_hosts_copy_of_misaligned_tensors_is_checked_once(tmp_path, checked):
    path = write_safetensors(tmp_path / "w", tensors := weights(), misalign=1)
    for _ in range(2):
        assert_same(mmrt.load(path), tensors)
        assert len(checked) == len(tensors) + 1  # and the index


def test_a_file_that_has_passed_is_opened_without_the_code_that_checks(tmp_path):
    mmrt.save(path := tmp_path / "w.mmrt", weights())
    code = """
        import mmrt, sys
        mmrt.open(sys.argv[1])["w0"].numpy(), mmrt.load(sys.argv[1])
        print([name for name in sys.modules if "checks" in name and "mmrt" in name or "xxhash" in name])
    """
    assert python(code, path).stdout == "[]\n"


def test_an_overwrite_is_refused_by_a_process_that_can_no_longer_import_the_checks(tmp_path):
    mmrt.save(path := tmp_path / "w.mmrt", weights())
    code = """
        import mmrt, sys
        package = mmrt.open(sys.argv[1])
        sys.modules["xxhash"] = None
        open(sys.argv[1], "r+b", 0).write(bytes(1000))
        print(package.guard.state)
    """
    assert python(code, path, MMRT_LEASE="0").stdout == "changed\n"
