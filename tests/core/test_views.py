"""Raw views keep their bytes whatever is done to their file, and nothing else costs a copy."""

import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import mmrt
from mmrt import _core, errors
from mmrt.cli import main
from tests.staging.test_staging import write_served, write_shards
from tests.support import ROOT, assert_same, flip_bit, is_mapped_from, python, require_lease, write_safetensors
from tests.support.saved_models import write_bundle

SIZE = 300_000
VIEWS = {
    "arrays": "package.arrays()['w']",
    "numpy": "package['w'].numpy()",
    "asarray": "np.asarray(package['w'])",
    "a slice": "package['w'][1:]",
    "buffer": "np.frombuffer(memoryview(package['w']), 'f')",
    "raw": "np.frombuffer(package['w'].raw(), 'f')",
    "DLPack": "np.from_dlpack(package['w'])",
}
as_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can become another user, or mount")


def ones(value=1):
    return {"w": np.full(SIZE, value, np.float32)}


def copies_in(home):
    return sorted(path.parent.name.split("-")[1] for path in home.glob("*/*") if path.name != "lock")


@pytest.fixture
def no_leases(monkeypatch):
    monkeypatch.setenv("MMRT_LEASE", "0")


@pytest.fixture
def path(tmp_path):
    mmrt.save(tmp_path / "w.mmrt", ones())
    return tmp_path / "w.mmrt"


@pytest.mark.parametrize("save", [mmrt.save, write_safetensors])
def test_every_kind_of_view_outlasts_an_overwrite_that_no_lease_delays(tmp_path, no_leases, home, save):
    save(path := tmp_path / "w", ones())
    code = f"""
        import mmrt, numpy as np, sys
        views = [eval(view, {{"np": np, "package": mmrt.open(sys.argv[1])}}) for view in {list(VIEWS.values())}]
        open(sys.argv[1], "wb").close()
        print({{bool((view == 1).all()) for view in views}})
    """
    assert python(code, path).stdout == "{True}\n" and copies_in(home) == ["snapshot"]


def test_each_shard_is_protected_when_its_first_view_goes_out(tmp_path, no_leases, home):
    package = mmrt.open(folder := write_shards(tmp_path / "shards", {"a": np.ones(9), "b": np.ones(9)}))
    view = package["a"].numpy()
    (folder / "part a.safetensors").write_bytes(bytes(200))
    assert view.all() and copies_in(home) == ["snapshot"]


def test_what_is_guarded_copies_nothing(model, tmp_path, no_leases, home, capsys):
    x = np.ones((3, 64), np.float32)
    served, bundle = write_served(tmp_path / "served", ones()), tmp_path / "ckpt"
    write_bundle(bundle, ones())
    assert not mmrt.Session(served).inputs
    for source in (model, model.with_suffix(".pb")):
        for session in (mmrt.Session(source), mmrt.Session(mmrt.open(source))):
            session.run("y", {"x": x}), session.run(["hidden", "w1"], {"x": x[:1]}), session.inputs, session.signatures
    with mmrt.Live(model) as live, live.pin() as session:
        session.run("y", {"x": x})
    with mmrt.Live(model, lambda package: package.arrays()) as live, live.pin() as arrays:
        assert is_mapped_from(arrays["w1"], model)
    for source in (model, served, bundle):
        mmrt.convert(source, tmp_path / "converted.mmrt"), mmrt.convert(source, tmp_path / "converted.npz")
        main(["inspect", str(source)]), main(["verify", str(source)])
    package = mmrt.open(model)
    package.verify(), package.prefetch(["w1"]), package["w1"][0, 0], package.metadata
    with package.guard:
        assert is_mapped_from(package["w1"].numpy(), model)
    assert copies_in(home) == []


def test_a_file_that_is_leased_or_nameless_or_asked_to_be_mapped_stays_in_place(path, home, monkeypatch):
    require_lease(path)
    assert is_mapped_from(mmrt.load(path)["w"], path)
    monkeypatch.setenv("MMRT_LEASE", "0")
    assert is_mapped_from(mmrt.load(path, mode="map")["w"], path)
    with open(path, "rb") as file:
        path.unlink()
        assert mmrt.load(file)["w"].all() and copies_in(home) == []


def test_a_file_that_changed_before_its_first_view_gives_none(path, no_leases, home):
    tensor = mmrt.open(path)["w"]
    os.truncate(path, 1000)
    with pytest.raises(errors.DataLossError):
        tensor.numpy()
    assert copies_in(home) == []


def test_a_new_version_never_gets_the_last_ones_copy(tmp_path, no_leases, home):
    for value in range(20):
        write_safetensors(path := tmp_path / "w", ones(value), misalign=value // 10)
        os.utime(path, ns=(0, 0))
        assert_same(mmrt.load(path), ones(value))
    assert len(copies_in(home)) <= 2


@pytest.mark.parametrize("lease", ["0", "1"])
def test_with_no_room_on_any_disk_views_keep_their_bytes_in_memory(path, lease, tmp_path):
    if lease == "1":
        require_lease(path)
    code = """
        import mmrt, numpy as np, resource, sys
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        package = mmrt.open(sys.argv[1])
        views = [package["w"].numpy(), np.from_dlpack(package["w"])]
        open(sys.argv[1], "wb").close()
        package.evict(), package.verify()
        print(all(view.all() for view in [*views, np.from_dlpack(package["w"])]))
    """
    assert python(code, path, MMRT_LEASE=lease, XDG_CACHE_HOME=str(tmp_path)).stdout == "True\n"


@as_root
def test_a_child_that_cannot_take_its_parents_lease_protects_its_views(path):
    require_lease(path)
    code = """
        import mmrt, os, sys
        view, file = mmrt.load(sys.argv[1])["w"], sys.argv[1]
        (forked, tell), (changed, done) = os.pipe(), os.pipe()
        os.seteuid(65534)
        if not os.fork():
            os.write(tell, b"."), os.read(changed, 1)
            os._exit(not view.all())
        os.seteuid(0), os.read(forked, 1), open(file, "wb").close(), os.write(done, b".")
        print(os.wait()[1])
    """
    assert python(code, path).stdout == "0\n"


@as_root
def test_a_file_in_an_images_layer_is_not_copied_and_all_its_views_agree(tmp_path, no_leases, home):
    for name in ("lower", "upper", "work", "merged"):
        (tmp_path / name).mkdir()
    mmrt.save(tmp_path / "lower/w", ones()), mmrt.save(tmp_path / "new", ones(2))
    code = """
        import glob, mmrt, numpy as np, os, shutil
        package, copies = mmrt.open("merged/w"), lambda: bool(glob.glob(os.environ["MMRT_STAGE"] + "/*/lock"))
        view = package["w"].numpy()
        shutil.copyfile("new", "merged/w")
        print(view[0], np.from_dlpack(package["w"])[0], copies())
        view = mmrt.load("merged/w")["w"]  # which is in the writable layer now
        open("merged/w", "wb").close()
        print(view[0], copies())
    """
    mount = "mount -t overlay overlay -o lowerdir=lower,upperdir=upper,workdir=work merged"
    if not shutil.which("unshare") or subprocess.run(["unshare", "-m", *mount.split()], cwd=tmp_path).returncode:
        pytest.skip("overlayfs cannot be mounted here")
    command = ["unshare", "-m", "sh", "-c", f'{mount} && "$0" -c "$1"', sys.executable, textwrap.dedent(code)]
    done = subprocess.run(
        command, cwd=tmp_path, capture_output=True, text=True, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )
    assert done.stdout == "1.0 1.0 False\n2.0 True\n", done.stderr


def test_opening_waits_for_a_file_servers_write_lease(path):
    require_lease(path)
    code = """
        import fcntl, mmrt, os, signal, sys
        held = os.open(sys.argv[1], os.O_RDWR)
        signal.signal(signal.SIGIO, lambda *_: os.close(held))
        fcntl.fcntl(held, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        print(len(mmrt.open(sys.argv[1])))
    """
    assert python(code, path).stdout == "1\n"


def tensors(rng):
    return {"small": rng.random(3), "large": rng.random((500, 400)), "more": rng.integers(9, size=(300, 200))}


def save_npz(save, change=np.asarray):
    def write(path, arrays):
        with open(path, "wb") as file:
            save(file, **{name: change(array) for name, array in arrays.items()})

    return write


UNMAPPABLE = {
    "misaligned": lambda path, arrays: write_safetensors(path, arrays, misalign=1),
    "compressed": save_npz(np.savez_compressed),
    "big-endian": save_npz(np.savez, lambda array: array.astype(array.dtype.newbyteorder(">"))),
}


@pytest.mark.parametrize("reason", UNMAPPABLE)
@pytest.mark.parametrize("lease", ["0", "1"])
def test_tensors_that_cannot_be_mapped_in_place_are_one_copy_per_host(tmp_path, rng, home, reason, lease, monkeypatch):
    monkeypatch.setenv("MMRT_LEASE", lease)
    UNMAPPABLE[reason](path := tmp_path / "w", want := tensors(rng))
    first, second = mmrt.open(path), mmrt.open(path)
    assert reason in first["small"].copied and copies_in(home) == []
    assert reason in first["large"].copied and copies_in(home) == ["tensors"]
    (copy,) = (file for file in home.glob("*/*") if file.name != "lock")
    np.from_dlpack(second["large"]), assert_same(arrays := second.arrays(), want)
    assert all(is_mapped_from(array, copy) for array in arrays.values()) and second.memory().private == 0
    with pytest.raises(errors.FailedPreconditionError, match=reason):
        mmrt.load(path, mode="map")
    assert copies_in(home) == ["tensors"]


DAMAGE = {
    "a write": lambda file, size: os.pwrite(file, b"damage", size // 2),
    "a hole": lambda file, size: os.pwrite(file, bytes(8192), 4096),
    "a lost index": lambda file, size: os.pwrite(file, bytes(4096), size - 4096),
    "a truncation": lambda file, size: os.ftruncate(file, size // 2),
    "an emptying": lambda file, size: os.ftruncate(file, 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(("purpose", "save"), [("tensors", UNMAPPABLE["misaligned"]), ("snapshot", mmrt.save)])
def test_a_damaged_copy_is_made_again(tmp_path, rng, home, no_leases, purpose, save, damage):
    save(path := tmp_path / "w", want := tensors(rng))
    mmrt.load(path)
    (copy,) = (file for file in home.glob("*/*") if file.name != "lock")
    before = copy.stat()
    copy.chmod(0o600)
    with open(copy, "r+b") as file:
        DAMAGE[damage](file.fileno(), before.st_size)
    os.utime(copy, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert_same(arrays := mmrt.load(path), want)
    assert is_mapped_from(arrays["large"], copy) and copies_in(home) == [purpose]


def test_a_leased_file_that_is_too_large_to_copy_in_time_is_copied_before_a_view_goes_out(tmp_path, home, monkeypatch):
    mmrt.save(path := tmp_path / "w.mmrt", {"w": np.ones(65 << 20, np.uint8)}, fsync=False)
    require_lease(path)
    assert is_mapped_from(mmrt.load(path)["w"], path) and copies_in(home) == []
    monkeypatch.setattr(_core, "SLOW_DISK", 1)
    assert is_mapped_from(mmrt.load(path, mode="map")["w"], path) and copies_in(home) == []
    view = mmrt.load(path)["w"]
    assert not is_mapped_from(view, path) and copies_in(home) == ["snapshot"]
    path.write_bytes(b"")
    assert view.all()


def test_a_damaged_member_costs_only_itself(tmp_path, rng):
    UNMAPPABLE["compressed"](path := tmp_path / "w", want := tensors(rng))
    data = bytearray(path.read_bytes())
    data[-3000] ^= 0x55
    path.write_bytes(data)
    package = mmrt.open(path)
    np.testing.assert_array_equal(package["large"], want["large"])
    with pytest.raises(errors.DataLossError):
        package["more"]


def test_what_was_copied_unchecked_is_not_given_to_a_reader_that_checks(tmp_path, rng):
    UNMAPPABLE["big-endian"](path := tmp_path / "w", tensors(rng))
    flip_bit(path, 50_000)
    assert mmrt.load(path, verify=False)["large"].shape == (500, 400)
    with pytest.raises(errors.DataLossError):
        mmrt.open(path)["large"]


def test_a_check_on_several_threads_copies_nothing(tmp_path, no_leases, home):
    arrays = {name: np.full(1 << 20, 1.5) for name in "abc"}
    mmrt.save(tmp_path / "w.mmrt", arrays), np.savez(tmp_path / "w.npz", **arrays), write_bundle(tmp_path / "w", arrays)
    for name in ("w.mmrt", "w.npz", "w"):
        mmrt.open(tmp_path / name).verify()
    assert copies_in(home) == []


def test_a_shard_that_is_replaced_gets_a_new_copy(tmp_path):
    folder = write_shards(tmp_path / "shards", ones())
    for value in (1, 2):
        write_safetensors(folder / "part w.safetensors", ones(value), misalign=1)
        assert_same(mmrt.load(folder), ones(value))


def test_with_no_room_tensors_are_copied_into_memory(tmp_path, rng):
    UNMAPPABLE["misaligned"](path := tmp_path / "w", want := tensors(rng))
    code = """
        import mmrt, resource, sys
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        print(mmrt.load(sys.argv[1])["large"].sum())
    """
    assert float(python(code, path, XDG_CACHE_HOME=str(tmp_path)).stdout) == want["large"].sum()


def test_a_package_at_a_misaligned_offset_is_one_copy_per_host(path, tmp_path, home):
    (blob := tmp_path / "blob").write_bytes(b"x" + Path(path).read_bytes())
    package = mmrt.open(blob, offset=1)
    assert_same(package.arrays(), ones())
    assert "misaligned" in package.copied and package.memory().private == 0 and copies_in(home) == ["aligned"]
