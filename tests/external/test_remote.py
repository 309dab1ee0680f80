"""Staging URLs, against a loopback server that counts what it is asked."""

import asyncio
import base64
import itertools
import logging
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
import zipfile
from pathlib import Path

import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.formats.staged import stage
from mmrt.staging import fetching
from tests.staging.test_staging import saved, staged_files, weights, write_served, write_shards
from tests.support import ROOT, assert_same, flip_bit, is_mapped_from, python
from tests.support.web import Server

WORKER = """
import sys
from concurrent.futures import ThreadPoolExecutor
import aiohttp, fsspec
from mmrt.formats.staged import stage
print("ready", flush=True)
sys.stdin.read()
print(*set(ThreadPoolExecutor(3).map(lambda _: stage(*sys.argv[1:]).path, range(3))))
"""


@pytest.fixture
def server():
    yield (server := Server())
    server.stop()


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(fetching, "_PAUSES", (0, 0))


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture(params=["model.mmrt", "model.safetensors"])
def publish(request, server, tmp_path):
    """Publishes weights that all have one value, and returns their URL. Every version has the same size."""
    return lambda value, **options: server.publish(request.param, saved(tmp_path / request.param, value), **options)


def value_at(url, cache, expected=None):
    (value,) = np.unique(mmrt.load(stage(url, cache, expected).path)["w"])
    return value


def start_workers(count, url, cache):
    command = [sys.executable, "-c", WORKER, url, cache]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    workers = [subprocess.Popen(command, text=True, cwd=ROOT, **pipes) for _ in range(count)]
    assert [worker.stdout.readline() for worker in workers] == ["ready\n"] * count
    for worker in workers:
        worker.stdin.close()
    return workers


def test_processes_and_threads_that_race_download_once(server, publish, cache):
    server.midway = lambda: time.sleep(0.3)
    workers = start_workers(4, publish(1), cache)
    (path,) = {worker.stdout.read().strip() for worker in workers}
    assert [worker.wait() for worker in workers] == [0] * 4 and len(server.downloads) == 1
    assert_same(mmrt.load(path), weights(1))


def test_a_killed_download_is_taken_over_and_leaves_nothing(server, cache, tmp_path):
    mmrt.save(tmp_path / "large", tensors := {"w": np.arange(3e6)})
    url, killed = server.publish("m.mmrt", tmp_path / "large"), threading.Event()
    server.midway = lambda: killed.wait(60)
    (victim,) = start_workers(1, url, cache)
    while not any(path.stat().st_size for path in cache.rglob("*.tmp")):
        assert victim.poll() is None
        time.sleep(0.01)
    (heir,) = start_workers(1, url, cache)
    assert not list(cache.rglob("m.mmrt"))
    victim.kill()
    victim.wait()
    killed.set()
    assert_same(mmrt.load(heir.stdout.read().strip()), tensors)
    left = sorted(path.suffix or path.name for path in cache.rglob("*") if path.is_file())
    assert heir.wait() == 0 and left == [".json", ".mmrt", "lock", "manifest"] and not list(cache.rglob("partial"))


def test_a_child_forked_during_a_download_waits_for_it_and_can_fetch_too(server, publish, cache):
    server.midway = lambda: time.sleep(0.5)
    code = """
        import os, pathlib, sys, threading, time
        from mmrt.formats.staged import stage
        url, cache = sys.argv[1:]
        (thread := threading.Thread(target=stage, args=(url, cache))).start()
        while not list(pathlib.Path(cache).rglob("*.tmp")): time.sleep(0.01)
        if not (child := os.fork()):
            os._exit(stage(url, cache).identity != stage(url, cache + "2").identity)
        thread.join()
        print(os.waitpid(child, 0)[1])
    """
    assert python(code, publish(1), cache).stdout == "0\n" and len(server.downloads) == 2


@pytest.mark.parametrize("gives", ["etag,length", "time,length", "length,ranges", "length,false ranges", "length", ""])
def test_a_change_is_always_noticed(server, publish, cache, gives):
    server.gives = set(filter(None, gives.split(",")))
    for value in (1, 2, 1):
        url = publish(value, age=100 - len(server.requests) * 2 % 90)
        first = stage(url, cache)
        inode, server.downloads = os.stat(first.path).st_ino, []
        assert value_at(url, cache) == value and os.stat(first.path).st_ino == inode
        can_tell = server.gives & {"etag", "time"} or ("ranges" in server.gives and url.endswith(".mmrt"))
        assert bool(server.downloads) != bool(can_tell)


@pytest.mark.parametrize("gives", ["time", "clock"])
def test_times_too_coarse_to_tell_two_versions_apart_do_not_mislead(server, publish, cache, gives):
    server.gives = {gives, "length"}
    assert [value_at(publish(value, age=0), cache) for value in (1, 2)] == [1, 2]


def test_a_package_signed_again_is_known_by_its_footer(server, cache, tmp_path):
    server.gives |= {"ranges"}
    url = server.publish("m.mmrt", saved(tmp_path / "m.mmrt", 1))
    assert stage(f"{url}?signature=1", cache) == stage(f"{url}?signature=2", cache) and len(server.downloads) == 1


def test_an_expected_identity_needs_no_request(server, publish, cache):
    identity = stage(publish(1), cache).identity
    url = publish(2)
    assert value_at(url, cache) == 2
    server.requests.clear()
    assert value_at(url, cache, identity) == 1 and not server.requests
    assert value_at(url, cache / "another host", identity) == 2


def test_open_takes_a_url_and_its_pickle_needs_no_request(server, publish, cache, monkeypatch):
    monkeypatch.setenv("MMRT_STAGE", str(cache))
    package = mmrt.open(url := publish(1))
    pickled = pickle.dumps(package["w"])
    assert Path(package.path).is_relative_to(cache) and is_mapped_from(package["w"], package.path)
    publish(2)
    assert set(mmrt.load(url)["w"]) == {2}
    server.requests.clear()
    assert set(pickle.loads(pickled).numpy()) == {1} and not server.requests
    monkeypatch.setenv("MMRT_STAGE", str(cache / "another host"))
    with pytest.raises(errors.FailedPreconditionError, match="has changed since"):
        pickle.loads(pickled)


def test_an_old_version_from_a_replica_is_not_taken_for_the_new_one(server, publish, cache):
    publish(1)
    server.behind = dict(server.files)
    assert value_at(publish(2), cache) == 2 and not server.behind


def test_a_source_that_changes_during_the_download_is_fetched_again(server, publish, cache):
    later = iter([2])
    server.midway = lambda: [publish(value) for value in later]
    url = publish(1)
    assert value_at(url, cache) == 2
    restless = itertools.count(3)
    server.midway = lambda: publish(next(restless))
    with pytest.raises(errors.DataLossError, match="changed while it was being fetched"):
        stage(url, cache / "other")


@pytest.mark.parametrize("gives", [{"etag", "length"}, set()], ids=["promised", "unpromised"])
def test_a_download_that_is_cut_short_is_refused(server, publish, cache, gives):
    server.gives, server.midway = gives, lambda: "hang up"
    with pytest.raises(errors.Error, match=r"model\.\w+(: the connection| is .*truncated)"):
        stage(publish(1), cache)
    assert not list(cache.iterdir())


def test_a_bad_version_is_an_error_and_leaves_the_last_copy(server, cache, tmp_path):
    good = stage(url := server.publish("m.mmrt", saved(tmp_path / "m.mmrt", 1)), cache)
    flip_bit(saved(tmp_path / "m.mmrt", 2), 5000)
    for content, cause in ((tmp_path / "m.mmrt", "is damaged: tensor 'w'"), (b"<html>Sign in", "is an HTML")):
        with pytest.raises(errors.DataLossError, match=f"^{url} {cause}"):
            stage(server.publish("m.mmrt", content), cache)
    assert staged_files(cache) == ["m.mmrt"] and value_at(url, cache, good.identity) == 1


def test_only_an_unreachable_source_falls_back_on_the_last_copy(server, publish, cache, caplog):
    url = publish(1)
    assert value_at(url, cache) == 1
    for server.status, error in ((404, errors.NotFoundError), (403, errors.PermissionDeniedError)):
        with pytest.raises(error, match=f"cannot fetch {url}: the server answered {server.status}"):
            stage(url, cache)
    server.status = 503
    assert value_at(url, cache) == 1 and "503" in caplog.text
    server.stop()
    assert value_at(url, cache) == 1 and caplog.text.count("Using the copy that was staged earlier") == 2
    with pytest.raises(errors.UnknownError, match=f"cannot fetch {url}"):
        stage(url, cache / "empty")


def test_secrets_reach_the_server_and_nothing_else(server, publish, cache, caplog):
    caplog.set_level(logging.DEBUG)
    url = publish(1).replace("://", "://alice:hunter2@") + "?signature=sesame%2F%3D"
    told = [repr(stage(url, cache))]
    for _, path, headers in server.requests:
        assert path.endswith("?signature=sesame%2F%3D")
        assert headers["Authorization"] == f"Basic {base64.b64encode(b'alice:hunter2').decode()}"

    def fail(url):
        with pytest.raises(errors.Error) as caught:
            stage(url, cache / "other")
        told.extend(traceback.format_exception(caught.value))

    fail(url.replace("model", "absent"))
    fail(url.replace("hunter2", "hunter2/x"))
    fail(url.replace("http", "nonesuch"))
    server.midway = lambda: "hang up"
    fail(url)
    server.stop()
    fail(url)
    stage(url, cache)
    told += [caplog.text, *(f"{path} {path.is_file() and path.read_bytes()}" for path in cache.rglob("*"))]
    quoted = [line for line in "\n".join(told).splitlines() if "fail(" not in line]
    assert not [line for line in quoted if any(secret in line for secret in ("alice", "hunter2", "sesame"))]


def test_http_gives_the_files_that_a_model_names_but_no_folder(server, cache, tmp_path):
    onnx = pytest.importorskip("onnx")
    tensors = {"a": np.arange(500.0), "b": np.ones(300)}
    write_served(write_shards(tmp_path / "site/a b", tensors), tensors)
    graph = onnx.helper.make_graph([], "g", [], [], [onnx.numpy_helper.from_array(tensors[n], n) for n in tensors])
    onnx.save(onnx.helper.make_model(graph), tmp_path / "site/a b/m.onnx", save_as_external_data=True, location="data")
    server.publish_folder(tmp_path / "site")
    for name in ("model.safetensors.index.json", "saved_model.pb", "variables/variables.index", "m.onnx"):
        arrays = mmrt.load(stage(f"{server.url}/a b/{name}?key=1", cache).path)
        assert_same({name: arrays[name] for name in tensors}, tensors)
    assert all(path.endswith("?key=1") for path in server.downloads)
    with pytest.raises(errors.InvalidArgumentError, match="Name the model's main file"):
        stage(f"{server.url}/a b/", cache)


def test_a_store_that_lists_gives_a_folder_or_a_prefix(cache, tmp_path):
    import fsspec

    store, root = fsspec.filesystem("memory"), f"memory://{tmp_path.name}"
    for version in (1, 2):
        store.put(str(write_served(tmp_path / str(version), weights(version))), f"{root}/{version}", recursive=True)
        assert value_at(root, cache) == value_at(f"{root}/{version}/variables/variables", cache) == version
    first = stage(root, cache)
    assert first == stage(root, cache) and first.identity == stage(str(tmp_path / "2"), cache).identity
    with pytest.raises(errors.NotFoundError, match=f"^{root}/2/assets is a directory with no"):
        stage(f"{root}/2/assets", cache)
    with pytest.raises(errors.NotFoundError, match=f"cannot fetch {root}/absent"):
        stage(f"{root}/absent", cache)
    store.rm(root, recursive=True)


def test_a_member_of_an_archive_is_staged_through_a_chained_url(cache, tmp_path):
    for value in (1, 2):
        with zipfile.ZipFile(tmp_path / "models.zip", "w") as archive:
            archive.write(saved(tmp_path / "m.mmrt", value), "m.mmrt")
        url = f"zip://m.mmrt::{(tmp_path / 'models.zip').as_uri()}"
        assert value_at(url, cache) == value and Path(stage(url, cache).path).name == "m.mmrt"


def test_a_redirect_is_followed_to_the_exact_bytes_of_a_signed_url(server, publish, cache):
    signed = publish(1).removeprefix(server.url) + "?disposition=a%3B+b*%3D%27m&Signature=a%2Fb~"
    server.rule = lambda request: {signed: None, "/m": (302, {"Location": signed})}.get(request.path, (403, {}))
    assert value_at(f"{server.url}/m", cache) == 1


def test_a_url_that_is_signed_afresh_is_the_same_source(server, publish, cache):
    server.gives, queries = {"time", "length"}, (f"?Expires={n}&Signature={n}" for n in itertools.count())
    for value in range(4):
        url = publish(value, age=100 - 10 * value)
        assert [value_at(url + next(queries), cache) for _ in range(2)] == [value] * 2
    assert len(server.downloads) == 4 and len(staged_files(cache)) == 2
    server.status = 503
    assert value_at(url + next(queries), cache) == 3


def test_a_query_that_names_another_file_never_gets_the_firsts_copy(server, publish, cache):
    server.gives, url = {"time", "length"}, publish(1)
    ((name, (_, modified)),) = server.files.items()
    assert value_at(f"{url}?id=1&sig=a", cache) == 1
    publish(2)
    server.files[name] = server.files[name][0], modified
    assert value_at(f"{url}?id=2&sig=a", cache) == 2
    server.status = 503
    assert [value_at(f"{url}?id={n}&sig=b", cache) for n in (1, 2)] == [1, 2]
    with pytest.raises(errors.UnknownError, match="503"):
        stage(f"{url}?id=3&sig=b", cache)


def test_a_query_of_an_unknown_kind_downloads_nothing_twice_and_stays_in_bounds(server, publish, cache, monkeypatch):
    url = publish(0)
    assert stage(f"{url}?ticket=a", cache) == stage(f"{url}?ticket=b", cache) and len(server.downloads) == 1
    monkeypatch.setenv("MMRT_STAGE_BYTES", "500000")
    assert [value_at(f"{publish(n)}?ticket={n}", cache) for n in range(5)] == [*range(5)]
    assert len(staged_files(cache)) == 2


def test_a_download_that_fails_is_tried_again_and_then_the_last_copy_serves(server, publish, cache, caplog):
    failures = iter([(503, {}), (429, {})])
    server.rule = lambda request: request.command == "GET" and next(failures, None)
    assert value_at(publish(1), cache) == 1
    hangups = iter(["hang up"])
    server.midway = lambda: next(hangups, None)
    assert value_at(publish(2), cache) == 2 and "staged earlier" not in caplog.text
    failures = itertools.repeat((503, {}))
    assert value_at(publish(3), cache) == 2 and "staged earlier" in caplog.text


@pytest.mark.parametrize("gives", [set(), {"time"}, {"ranges"}], ids=str)
@pytest.mark.parametrize("on_head", [{"ETag": None}, {"Content-Length": 0}, 403, 405], ids=str)
def test_a_server_that_answers_head_badly_is_asked_by_get(server, publish, cache, gives, on_head):
    server.gives |= gives
    if isinstance(on_head, dict):
        server.on_head = on_head
    else:
        server.rule = lambda request: request.command == "HEAD" and (on_head, {})
    for value in (1, 2):
        url = publish(value, age=100 - 10 * value)
        assert [value_at(url, cache), value_at(url, cache)] == [value] * 2
    assert len(server.downloads) == 2


def test_a_chained_url_keeps_its_secrets_too(server, cache, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    server.gives |= {"ranges"}
    with zipfile.ZipFile(tmp_path / "m.zip", "w") as archive:
        archive.write(saved(tmp_path / "m.mmrt", 1), "m.mmrt")
    for start, name in (("zip://m.mmrt::", "m.zip"), ("simplecache::", "m.mmrt")):
        assert value_at(f"{start}{server.publish(name, tmp_path / name)}?sig=sesame%2F", cache) == 1
    assert all(path.endswith("?sig=sesame%2F") for _, path, _ in server.requests)
    told = [caplog.text, *(f"{path} {path.is_file() and path.read_bytes()}" for path in cache.rglob("*"))]
    assert "sesame" not in "".join(told)


def test_a_model_that_a_store_no_longer_gives_is_not_served(cache, tmp_path, monkeypatch):
    import fsspec

    store, url = fsspec.filesystem("memory"), f"memory://{tmp_path.name}.mmrt"
    store.put(str(saved(tmp_path / "m.mmrt", 1)), url)
    assert value_at(url, cache) == 1
    store.rm(url)

    def fail(*arguments, **options):
        raise error

    monkeypatch.setattr(type(store), "info", fail)
    error = ConnectionResetError()
    assert value_at(url, cache) == 1
    error = OSError("Forbidden: no access")
    with pytest.raises(errors.PermissionDeniedError):
        stage(url, cache)


def test_a_download_works_inside_an_event_loop_and_leaves_no_descriptor_or_thread(server, publish, cache):
    async def request():
        return stage(url, cache)

    url = publish(1)
    code = """
        import os, sys, threading
        from mmrt.formats.staged import stage
        before = os.listdir("/proc/self/fd")
        stage(*sys.argv[1:])
        print(os.listdir("/proc/self/fd") == before, threading.active_count())
    """
    done = python(code, url, cache / "other")
    assert (done.stdout, done.stderr) == ("True 1\n", "") and os.path.exists(asyncio.run(request()).path)
