"""An ONNX model is prepared once on a host, and its sessions share what they can."""

import json
import os
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmrt
from mmrt import errors, ort, prepared_copy
from mmrt.cli import main
from mmrt.ops import registry
from mmrt.storage import copies
from tests.support import assert_close, flip_bit, python
from tests.support.onnx_models import EMBEDDER_FEEDS as FEEDS
from tests.support.onnx_models import Graph, embedder

EXTERNAL = {"save_as_external_data": True, "location": "weights.bin"}
WORKER = """
        import sys, mmrt.ort
        model = sys.argv[1] if sys.argv[2] == "path" else open(sys.argv[1], "rb").read()
        total = mmrt.ort.InferenceSession(model).run(None, {"ids": [[1]], "mask": [[2.0]]})[1]
        print(total, "onnx" in sys.modules, "google.protobuf" in sys.modules)
"""
MEASURING = """
        import mmrt.ort, numpy as np, os, sys, time
        def private():
            return next(int(line.split()[1]) >> 10 for line in open("/proc/self/status") if line.startswith("RssAnon"))
        def answer(session, batch, length):
            return session.run(None, {"ids": np.ones((batch, length), int), "mask": np.ones((batch, length), "f")})
"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def pooled(model):
    return ort.InferenceSession(model).run(["pooled"], FEEDS)[0]


def made(home):
    return [file for entry in copies.entries([home]) if entry.purpose == "prepared" for file in entry.files]


@pytest.mark.parametrize(("given", "saving"), [("path", EXTERNAL), ("bytes", {})])
def test_a_later_worker_maps_the_copy_and_imports_no_onnx(path, home, given, saving):
    embedder(path, **saving)
    pooled(path if given == "path" else path.read_bytes())
    assert python(WORKER, path, given).stdout == "2.0 False False\n"
    (entry,) = [entry for entry in copies.entries([home]) if entry.purpose == "prepared"]
    assert not entry.is_outdated


def test_a_session_its_pickle_and_the_commands_use_the_same_copy(path, home, capsys):
    embedder(path, **EXTERNAL)
    path.with_suffix(".handle").write_bytes(pickle.dumps(session := mmrt.Session(path)))
    code = """
        import mmrt, pickle, sys
        for session in mmrt.Session(sys.argv[1]), pickle.load(open(sys.argv[2], "rb")):
            print(session.run("total", {"mask": [[2.0]]}), "onnx" in sys.modules)
    """
    assert python(code, path, path.with_suffix(".handle")).stdout == "2.0 False\n" * 2
    assert made(home) == [session.mapped_path] == [mmrt.Session(mmrt.open(path)).mapped_path]
    assert mmrt.Session(mmrt.open(path, mode="copy")).mapped_path not in made(home)
    assert (
        not main(["bench", str(path), "--seconds", "0", "--json"])
        and json.loads(capsys.readouterr().out)["shared_bytes"]
    )
    assert not main(["memory", str(path), "--json"])
    assert session.mapped_path in [file["path"] for file in json.loads(capsys.readouterr().out)["files"]]


def test_one_worker_prepares_while_the_others_wait(path, monkeypatch):
    want, writes, write = embedder(path)(**FEEDS), [], prepared_copy._write
    monkeypatch.setattr(prepared_copy, "_write", lambda *arguments: writes.append(write(*arguments)))
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(pooled, [path] * 4):
            assert_close(got, want)
    assert len(writes) == 1


@pytest.mark.parametrize("changed", ["model.onnx", "weights.bin"])
def test_a_file_that_is_rewritten_with_its_size_and_time_never_gives_stale_answers(path, tmp_path, home, changed):
    saving, target = EXTERNAL if changed == "weights.bin" else {}, tmp_path / changed
    (tmp_path / "next").mkdir()
    before, after = embedder(path, **saving), embedder(tmp_path / "next/model.onnx", scale=2, **saving)
    running, status = ort.InferenceSession(path), target.stat()
    shutil.copyfile(tmp_path / "next" / changed, target)
    os.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert_close(pooled(path), after(**FEEDS))
    assert_close(running.run(None, FEEDS)[0], before(**FEEDS))
    assert len(made(home)) == 1


def test_external_data_that_has_gone_is_missed_though_a_copy_has_it(path, tmp_path):
    embedder(path, **EXTERNAL)
    pooled(path)
    (tmp_path / "weights.bin").unlink()
    with pytest.raises(errors.NotFoundError, match=r"needs weights\.bin beside it"):
        pooled(path)


def test_another_version_of_mmrt_prepares_its_own(path, home, monkeypatch):
    embedder(path)
    pooled(path)
    earlier = made(home)
    monkeypatch.setattr(prepared_copy, "PROGRAMS", "later")
    pooled(path)
    assert len(made(home)) == 1 and made(home) != earlier


@pytest.mark.parametrize("offset", [0, 2000, -1])
def test_a_damaged_copy_is_made_again(path, home, offset):
    want = embedder(path)(**FEEDS)
    pooled(path)
    (copy,) = map(type(path), made(home))
    whole = copy.read_bytes()
    flip_bit(copy, offset)
    assert_close(pooled(path), want)
    assert copy.read_bytes() == whole


def test_a_host_with_no_room_runs_the_model_itself(path, home, monkeypatch):
    want = embedder(path)(**FEEDS)
    monkeypatch.setattr(prepared_copy, "_GROWTH", 2**40)
    assert_close(pooled(path), want)
    assert not made(home)


def test_a_disk_that_fills_as_the_copy_is_written_is_left_clean(path, home):
    embedder(path)
    limit = "\n        import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    assert python(limit + WORKER, path, "path").stdout == "2.0 True True\n"
    assert not list(home.glob("mmrt-prepared-*"))


def test_sessions_of_a_seeded_model_each_start_its_series(path):
    g = Graph()
    g.save(g.RandomUniform(shape=[3], seed=1.0), path)
    first, second = ort.InferenceSession(path), ort.InferenceSession(path)
    draws = [session.run(None, {})[0].tolist() for session in (first, first, second, second)]
    assert draws[:2] == draws[2:] and draws[0] != draws[1]


def test_what_a_users_pure_kernel_gave_is_not_kept_for_other_workers(path, monkeypatch):
    monkeypatch.setattr(registry, "_OPS", registry.builtin_ops() and dict(registry._OPS))
    g = Graph()
    g.save(g["my::Scale"](np.float32([1])), path)
    for factor in (2, 3):
        mmrt.register_kernel("my::Scale", pure=True)(lambda *, by=factor: lambda x: x * by)
        assert ort.InferenceSession(path).run(None, {}) == [[factor]]


def test_fifty_sessions_of_one_file_share_its_weights_and_threads(path):
    embedder(path, width=1024)
    pooled(path)
    code = """
        def usage():
            maps = open("/proc/self/maps").read().count("mmrt-prepared")
            return maps, len(os.listdir("/proc/self/task")), len(os.listdir("/proc/self/fd"))
        def started():
            options = mmrt.ort.SessionOptions()
            options.intra_op_num_threads = 4
            answer(session := mmrt.ort.InferenceSession(sys.argv[1], options), 1, 256)
            return session
        sessions = [started()]
        start, one = private(), usage()
        sessions += [started() for _ in range(49)]
        assert usage() == one and one[:2] == (1, 4) and private() - start < 10, (one, usage(), private() - start)
        sessions.clear()
        assert usage()[:2] == (0, 1), usage()
    """
    python(MEASURING + code, path, OPENBLAS_NUM_THREADS="1", MMRT_LEASE="0")


def test_after_thousands_of_shapes_and_a_huge_request_memory_returns_to_that_of_a_usual_one(path):
    embedder(path)
    pooled(path)
    code = """
        answer(session := mmrt.ort.InferenceSession(sys.argv[1]), 1, 12)
        start = private()
        for shape in np.ndindex(20, 100):
            answer(session, *np.add(shape, 1))
        answer(session, 500, 1000)  # of which each tensor takes 128 MB
        deadline = time.monotonic() + 30
        while private() - start > 10 and time.monotonic() < deadline:
            answer(session, 1, 12)
            time.sleep(0.2)
        assert private() - start <= 10, private() - start
    """
    python(MEASURING + code, path)
