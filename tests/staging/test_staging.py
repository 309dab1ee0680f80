"""Staging a path, which needs no fsspec. tests/external/test_remote.py has the URLs."""

import errno
import json
import os
import shutil
import stat
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.formats.staged import stage
from mmrt.staging import fetching, remotes
from mmrt.staging.failures import Unreachable, translated
from mmrt.staging.urls import address_of, without_secrets
from tests.support import assert_same, dense_model, flip_bit, mappings, python, write_safetensors
from tests.support.saved_models import write_bundle, write_saved_model


def weights(value):
    return {"w": np.full(100_000, value, np.float32)}


def saved(path, value):
    (mmrt.save if path.suffix == ".mmrt" else write_safetensors)(path, weights(value))
    return path


def staged_files(directory):
    return sorted(path.name for path in directory.glob("*/*/files/**/*") if path.is_file())


def write_shards(folder, tensors):
    folder.mkdir(parents=True, exist_ok=True)
    homes = {name: f"part {name}.safetensors" for name in tensors}
    for name, home in homes.items():
        write_safetensors(folder / home, {name: tensors[name]})
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    return folder


def write_served(folder, tensors):
    graph = dense_model()[0]
    graph.NoOp(name="restore")
    vocabulary = {"x:0": ("words.txt", b"a\nb\n")}
    return write_saved_model(folder, graph.graph, tensors, {}, restore="restore", assets=vocabulary)


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(params=["model.mmrt", "model.safetensors"])
def source(request, tmp_path):
    return saved(tmp_path / request.param, 1)


@pytest.fixture
def reads(monkeypatch):
    """The name of each file that has been copied from a source."""
    names, chunks = [], remotes.Remote.chunks
    monkeypatch.setattr(
        remotes.Remote, "chunks", lambda self, name, stamp: names.append(name) or chunks(self, name, stamp)
    )
    return names


def test_threads_that_race_make_one_copy(source, cache, reads):
    with ThreadPoolExecutor(8) as pool:
        (staged,) = set(pool.map(lambda _: stage(str(source), cache), range(16)))
    assert reads == staged_files(cache) == [source.name]
    assert Path(staged.path).read_bytes() == source.read_bytes() and not os.stat(staged.path).st_mode & 0o222


def test_the_source_is_never_mapped_and_fsspec_is_not_needed(source, cache, monkeypatch):
    seen, write = [], mmrt.storage.atomic.AtomicFile.write
    monkeypatch.setattr(mmrt.storage.atomic.AtomicFile, "write", lambda *a: seen.append(mappings(source)) or write(*a))
    stage(str(source), cache)
    assert seen and not any(seen)
    code = """
        import sys
        sys.modules["fsspec"] = None
        from mmrt.formats.staged import stage
        print(stage(*sys.argv[1:]).identity)
        stage("http://127.0.0.1:1/m?token=hunter2", sys.argv[2])
    """
    done = python(code, source, cache / "other", check=False)
    assert done.stdout.strip() == stage(source.as_uri(), cache).identity
    assert "UnimplementedError: opening http://127.0.0.1:1/m needs mmrt's remote extra" in done.stderr


def test_the_identity_is_of_the_bytes_alone(source, cache):
    identity = stage(str(source), cache).identity
    assert stage(str(shutil.copy(source, source.with_name("other"))), cache / "elsewhere").identity == identity
    assert mmrt.open(source).content_id in (identity, None)
    assert stage(str(saved(source, 2)), cache).identity != identity


def test_old_versions_go_but_their_mappings_stay_right(source, cache):
    versions, views = [], []
    for value in range(5):
        versions.append(stage(str(saved(source, value)), cache))
        views.append(mmrt.load(versions[-1].path)["w"])
    assert [set(view) for view in views] == [{value} for value in range(5)]
    assert [os.path.exists(version.path) for version in versions] == [False] * 3 + [True] * 2
    assert stage(str(source), cache, versions[3].identity) == versions[3]
    assert stage(str(source), cache, versions[0].identity) == stage(str(source), cache, "../..") == versions[4]


def test_a_source_that_is_unused_for_a_month_goes_and_nothing_else_does(source, cache):
    forgotten = stage(str(saved(source.with_name("old.mmrt"), 0)), cache)
    (cache / "mine").mkdir()
    for path in cache.rglob("*"):
        os.utime(path, (time.time() - 31 * 86400,) * 2)
    staged = stage(str(source), cache)
    assert not os.path.exists(forgotten.path) and set(cache.iterdir()) == {cache / "mine", Path(staged.path).parents[2]}


@pytest.mark.parametrize("harm", ["flip", "truncate", "remove", "manifest", "record"])
def test_a_damaged_copy_is_never_served(source, cache, harm):
    staged = stage(str(source), cache)
    (path := Path(staged.path)).chmod(0o644)
    {
        "flip": lambda: flip_bit(path, 5000),
        "truncate": lambda: os.truncate(path, 100),
        "remove": path.unlink,
        "manifest": lambda: (path.parents[1] / "manifest").write_text("[]"),
        "record": lambda: next(path.parents[2].glob("*.json")).write_text("{"),
    }[harm]()
    assert stage(str(source), cache, staged.identity) == stage(str(source), cache) == staged
    assert path.read_bytes() == source.read_bytes()


def test_a_cache_that_was_copied_is_checked_and_used(source, cache, reads):
    identity = stage(str(source), cache).identity
    assert stage(str(source), shutil.copytree(cache, cache.with_name("baked"))).identity == identity
    assert reads == [source.name]


def test_a_damaged_source_is_refused_by_its_own_name(tmp_path, cache):
    flip_bit(source := saved(tmp_path / "model.mmrt", 1), 5000)
    with pytest.raises(errors.DataLossError, match=f"^{source} is damaged: tensor 'w'"):
        stage(str(source), cache)
    write_bundle(tmp_path / "ckpt", weights(1))
    flip_bit(tmp_path / "ckpt.data-00000-of-00001", 5000)
    with pytest.raises(errors.DataLossError, match="of-00001 is damaged: tensor 'w'"):
        stage(str(tmp_path / "ckpt"), cache)
    assert not list(cache.iterdir())


def test_a_full_disk_is_an_error_that_leaves_nothing(source, cache):
    code = """
        import resource, sys
        from mmrt.formats.staged import stage
        resource.setrlimit(resource.RLIMIT_FSIZE, (10_000, 10_000))
        stage(*sys.argv[1:])
    """
    assert f"ResourceExhaustedError: cannot write {cache}" in python(code, source, cache, check=False).stderr
    assert not list(cache.iterdir())


def test_mistaken_paths_are_named(source, cache):
    with pytest.raises(errors.NotFoundError, match="absent"):
        stage(str(source.with_name("absent")), cache)
    with pytest.raises(errors.FailedPreconditionError, match=f"cannot stage {source} in {source}"):
        stage(str(source), source)
    os.mkfifo(pipe := source.with_name("pipe"))
    with pytest.raises(errors.InvalidArgumentError, match="not a regular file"):
        stage(str(pipe), cache)


def test_the_default_folder_is_private_to_the_user(source, tmp_path, monkeypatch):
    monkeypatch.delenv("MMRT_STAGE", raising=False)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    default = Path(stage(str(source), None).path).parents[2]
    monkeypatch.setenv("MMRT_STAGE", str(tmp_path))
    chosen = Path(stage(str(source), None).path).parents[2]
    assert (default.parent, chosen.parent) == (tmp_path / "xdg/mmrt", tmp_path)
    assert {stat.S_IMODE(folder.stat().st_mode) for folder in (default.parent, default, chosen)} == {0o700}


def test_shards_are_staged_whole_and_each_is_watched(tmp_path, cache):
    tensors = {"a": np.arange(5.0), "b": np.ones(3)}
    (write_shards(folder := tmp_path / "shards", tensors) / "README.md").write_text("not of the model")
    first = stage(str(folder), cache)
    assert_same(mmrt.load(first.path), tensors)
    assert staged_files(cache) == ["model.safetensors.index.json", "part a.safetensors", "part b.safetensors"]
    write_safetensors(folder / "part b.safetensors", {"b": np.zeros(3)})
    second = stage(str(folder), cache)
    assert second.identity != first.identity and not mmrt.load(second.path)["b"].any()
    (folder / "part b.safetensors").unlink()
    with pytest.raises(errors.NotFoundError, match=r"needs part b\.safetensors beside it"):
        stage(str(folder), cache)


def test_a_mount_that_fails_falls_back_on_the_last_copy(tmp_path, cache, monkeypatch, caplog):
    folder = write_shards(tmp_path / "mount", {"a": np.ones(3)})
    staged, stat_of = stage(str(folder), cache), os.stat

    def failing(path, **options):
        if str(path).startswith(str(folder)):
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return stat_of(path, **options)

    monkeypatch.setattr(os, "stat", failing)
    monkeypatch.setattr(fetching, "_PAUSES", ())
    assert stage(str(folder), cache) == staged and os.strerror(errno.ESTALE) in caplog.text


def test_a_serving_folder_is_staged_at_its_highest_version(tmp_path, cache):
    for version in (1, 2):
        write_served(tmp_path / f"served/{version}", weights(version))
        arrays = mmrt.load(stage(str(tmp_path / "served"), cache).path)
        assert set(arrays["w"]) == {version} and arrays["assets/words.txt"].tobytes() == b"a\nb\n"


@pytest.mark.parametrize("name", ["../outside.safetensors", "{}/outside.safetensors", "link.safetensors"])
def test_a_model_cannot_have_a_file_outside_its_folder_staged(tmp_path, cache, reads, name):
    outside = saved(tmp_path / "outside.safetensors", 1)
    (index := tmp_path / "model/model.safetensors.index.json").parent.mkdir()
    index.with_name("link.safetensors").symlink_to(outside)
    index.write_text(json.dumps({"weight_map": {"w": name.format(tmp_path)}}))
    with pytest.raises(errors.InvalidArgumentError, match="outside its folder"):
        stage(str(index), cache)
    assert reads == [index.name]


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("https://user:pw@host:8/m.mmrt?sig=a@b#c", "https://host:8/m.mmrt"),
        ("https://token@host/m", "https://host/m"),
        ("https://user:p/w@host/m", "https://host/m"),
        ("https://user:p@w@host/m@1", "https://host/m@1"),
        ("http://[::1]:8/m?a=b::c", "http://[::1]:8/m"),
        ("hf://org/model@main/m", "hf://org/model@main/m"),
        ("zip://m::https://user:pw@host/a.zip?sig", "zip://m::https://host/a.zip"),
        ("/odd:name@here?", "/odd:name@here?"),
    ],
)
def test_a_url_is_shown_without_its_secrets(url, shown):
    assert without_secrets(url) == shown


@pytest.mark.parametrize(
    ("url", "address"),
    [
        ("/m?X-Amz-Date=1&X-Amz-Credential=c&versionId=7&X-Amz-Signature=s", "/m?versionId=7"),
        ("/m?X-Goog-Algorithm=a&X-Goog-Expires=9&X-Goog-Signature=s&generation=3", "/m?generation=3"),
        ("/m?sv=1&se=2&sp=r&sr=b&sig=s", "/m"),
        ("/m?Expires=1&Policy=p&Signature=s&Key-Pair-Id=k", "/m"),
        ("/m.mmrt?token=t&expires=1", "/m.mmrt"),
        ("/download?token=t", "/download?token=t"),
        ("/get.php?token=t", "/get.php?token=t"),
        ("/m.mmrt?date=1&sv=2", "/m.mmrt?date=1&sv=2"),
    ],
)
def test_a_signature_is_no_part_of_a_files_address_but_all_else_is(url, address):
    for start in ("https://a.b", "zip://m::https://a.b"):
        assert address_of(start + url) == start + address


def raised(name, *arguments, base=Exception, cause=None, **facts):
    """Return an exception as a store's library makes it."""
    error = type(name, (base,), facts)(*arguments)
    error.__cause__ = cause
    return error


def by_s3fs(code, status):
    answer = raised("ClientError", response={"ResponseMetadata": {"HTTPStatusCode": status}})
    return raised("OSError", code, "text", base=OSError, cause=answer)


def as_missing(cause):
    return raised("FileNotFoundError", "path", base=FileNotFoundError, cause=cause)


@pytest.mark.parametrize(
    ("error", "meaning"),
    [
        (as_missing(StopIteration()), errors.NotFoundError),
        (as_missing(raised("RepositoryNotFoundError", base=OSError)), errors.NotFoundError),
        (raised("error_perm", "550 No such file or directory."), errors.NotFoundError),
        (raised("error_perm", "530 Authentication failed."), errors.PermissionDeniedError),
        (OSError("Forbidden: bucket/m"), errors.PermissionDeniedError),
        (raised("HttpError", code=401), errors.PermissionDeniedError),
        (raised("NoCredentialsError"), errors.PermissionDeniedError),
        (
            as_missing(raised("GatedRepoError", response=raised("Response", status_code=403))),
            errors.PermissionDeniedError,
        ),
        (by_s3fs(errno.EIO, 400), errors.InvalidArgumentError),
        (raised("NeverSeenError"), errors.UnknownError),
        (OSError("never seen"), errors.UnknownError),
        (by_s3fs(errno.EBUSY, 503), Unreachable),
        (raised("HttpError", code=429), Unreachable),
        (raised("EndpointConnectionError"), Unreachable),
        (raised("error_temp", "421 Too many connections."), Unreachable),
        (as_missing(ConnectionRefusedError()), Unreachable),
        (raised("RefreshError", cause=raised("TransportError")), Unreachable),
    ],
)
def test_only_a_failure_that_is_known_to_pass_is_an_outage(error, meaning):
    assert type(translated(error, "fetch it")) is meaning
