"""What a Session keeps between runs is bounded in bytes and goes back, and a run stays within its cgroup."""

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import _ceiling, cgroups, errors
from mmrt.threads import default_threads
from tests.support import assert_close, by_definition, python

FLOAT, INT, BOOL = {"T": np.float32}, {"T": np.int32}, {"T": np.bool_}
MEASURING = """
        import mmrt, numpy as np, os, sys, threading, time
        def private():
            return next(int(line.split()[1]) >> 10 for line in open("/proc/self/status") if line.startswith("RssAnon"))
        def settles_under(megabytes):
            deadline = time.monotonic() + 30
            while private() - start >= megabytes and time.monotonic() < deadline:
                time.sleep(0.05)
            return private() - start < megabytes
        call = mmrt.Session(sys.argv[1], 1).make_callable("y", ["x"])
"""


def wide_graph():
    """Each row of "x", [?, 4], takes 1 KiB of the arena."""
    g = Builder()
    hidden = g.MatMul(g.input("x", [-1, 4]), np.ones((4, 256), "f"))
    g.Max(g.Max(hidden, [0]), [0], name="y")
    return g


def causal_graph(layers=1):
    """Attention over "x", [1, ?, 8], with a mask that comes from its length."""
    g = Builder()
    x = g.input("x", [1, -1, 8])
    length = g.GatherV2(g.Shape(x), [1, 1], 0, Tparams=np.int32)
    mask = g.Mul(g.Sub(1.0, g.MatrixBandPart(g.Fill(length, 1.0), -1, 0)), -1e9)
    for _ in range(layers):
        x = g.BatchMatMulV2(g.Softmax(g.AddV2(g.BatchMatMulV2(x, x, adj_y=True), mask)), x)
    g.Identity(x, name="y")
    return g


def test_the_arenas_of_a_burst_go_back_as_it_ends_and_the_last_when_idle(tmp_path):
    code = """
        x = np.ones((50_000, 4), "f")
        start, barrier = private(), threading.Barrier(6)
        threads = [threading.Thread(target=lambda: (barrier.wait(), [call(x) for _ in "abc"])) for _ in range(6)]
        [thread.start() for thread in threads], [thread.join() for thread in threads]
        assert private() - start < 70
        assert settles_under(10)
        assert call(x) == 4
        if not (child := os.fork()):
            call(x)
            os._exit(not settles_under(10))
        assert os.waitpid(child, 0)[1] == 0 and settles_under(10)
        while len(os.listdir("/proc/self/task")) > 1:
            time.sleep(0.05)
    """
    python(MEASURING + code, wide_graph().save(tmp_path / "g.pb"), OPENBLAS_NUM_THREADS="1", MMRT_LEASE="0")


def test_a_small_arena_keeps_its_pages_as_it_grows(tmp_path):
    code = """
        from resource import RUSAGE_SELF, getrusage
        x = np.ones((1600, 4), "f")
        call(x[:1500])
        before = getrusage(RUSAGE_SELF).ru_minflt
        assert call(x) == 4
        assert getrusage(RUSAGE_SELF).ru_minflt - before < 1500 // 4 // 2  # half the pages that it had
    """
    python(MEASURING + code, wide_graph().save(tmp_path / "g.pb"))


def test_the_layers_of_a_stored_plan_share_one_copy_of_their_mask(tmp_path):
    code = """
        call(np.ones((1, 4, 8), "f"))
        start = private()
        assert np.allclose(call(np.ones((1, 1000, 8), "f")), 1)
        assert private() - start < 40  # the mask has 4 MB
    """
    mmrt.convert(causal_graph(layers=16).save(tmp_path / "g.pb"), tmp_path / "g.mmrt")
    python(MEASURING + code, tmp_path / "g.mmrt")


def test_masks_made_from_shapes_are_kept_within_bounds_and_go_back_when_idle(tmp_path):
    code = """
        call(np.ones((1, 4, 8), "f"))
        start = private()
        for length in range(700, 800):  # whose masks take 225 MB
            call(np.ones((1, length, 8), "f"))
        assert private() - start < 70
        call(np.ones((1, 4000, 8), "f"))
        assert private() - start > 60 and settles_under(30)
        assert np.allclose(call(np.ones((1, 750, 8), "f")), 1)
    """
    python(MEASURING + code, causal_graph().save(tmp_path / "g.pb"))


def _added_mask(g, scores, keep):
    return g.AddV2(scores, g.Mul(g.Sub(1.0, keep), -1e4))


def _mask_from_numpy(g, scores, keep):
    return _added_mask(g, scores, g.Floor(g.Abs(keep)))


def _mask_like_the_scores(g, scores, keep):
    both = g.LogicalAnd(g.Fill(g.Shape(scores), np.True_, **BOOL), g.Greater(keep, 0.0, **FLOAT))
    return g.SelectV2(both, scores, -1e9, **FLOAT)


@pytest.mark.parametrize("masked", [lambda g, s, keep: s, _added_mask, _mask_from_numpy, _mask_like_the_scores])
@pytest.mark.parametrize("by_einsum", [False, True])
def test_long_attention_takes_no_memory_for_its_scores(start, rng, masked, by_einsum):
    g, length = Builder(), 1100
    x, keep = g.input("x", None), g.input("keep", None)
    scores = g.Einsum(x, g.Neg(x), equation="hkc,hqc->hqk") if by_einsum else g.BatchMatMulV2(x, x, adj_y=True)
    y = g.BatchMatMulV2(g.Softmax(masked(g, g.RealDiv(scores, 90.0), keep)), g.Tanh(x))
    feeds = {"x": rng.standard_normal((2, length, 128), "f"), "keep": rng.integers(0, 2, length).astype("f")}
    call = start(g).make_callable(y, feeds)
    assert_close(call(*feeds.values()), by_definition(g, [y], feeds)[0])
    assert any("softmax > gemm" in label for label, *_ in call.profile(*feeds.values()))
    programs = [p for each in call.plan.calls for p in getattr(each.kernel, "programs", {}).values()]
    assert sum(program.arena_bytes for program in programs) < 3 * feeds["x"].nbytes


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{text}\n")


@pytest.fixture(params=[1, 2])
def limited(request, tmp_path):
    """Put this process in a mock cgroup, inside one that allows 200 MB, of which 100 are used."""
    if request.param == 2:
        stat = "anon_thp 7\nanon 90000000\nfile 99000000\nshmem 10000000"
        files = {"own": "0::/pod/app", "pod/app/memory.max": "max", "pod/memory.max": 200_000_000}
        write(tmp_path, files | {"pod/memory.stat": stat})
    else:
        stat = "rss 5\ntotal_cache 99000000\ntotal_rss 90000000\ntotal_shmem 10000000"
        files = {"own": "4:memory:/pod/app\n0::/", "memory/pod/app/memory.limit_in_bytes": 2**63 - 4096}
        write(tmp_path, files | {"memory/pod/memory.limit_in_bytes": 200_000_000, "memory/pod/memory.stat": stat})
    _ceiling.obey(cgroups.memory_limits(tmp_path, tmp_path / "own"))
    yield
    _ceiling.obey(cgroups.memory_limits())


def test_a_native_run_past_the_cgroups_limit_is_refused_and_the_session_goes_on(start, limited):
    session = start(wide_graph(), threads=1)
    with pytest.raises(errors.ResourceExhaustedError, match="cgroup leaves 100,000,000"):
        session.run("y", {"x": np.ones((120_000, 4), "f")})
    assert session.run("y", {"x": np.ones((30_000, 4), "f")}) == 4


def test_numpy_kernels_and_masks_keep_within_the_cgroups_limit_too(start, limited):
    g = Builder()
    g.Size(g.Range(0, g.input("n", [], np.int32), 1), name="y", **INT)
    session = start(g)
    with pytest.raises(errors.ResourceExhaustedError, match="Range"):
        session.run("y", {"n": 30_000_000})
    assert session.run("y", {"n": 5_000_000}) == 5_000_000
    with pytest.raises(errors.ResourceExhaustedError):
        start(causal_graph()).run("y", {"x": np.ones((1, 6000, 8), "f")})
    assert np.empty(120_000_000, np.uint8).size  # the caller's own arrays are its own affair


@pytest.mark.parametrize(
    ("membership", "folder"),
    [
        ("3:cpu,cpuacct:/pod/app", "cpu,cpuacct/pod/app"),
        ("3:cpuset:/other\n2:cpu,cpuacct:/pod/app\n0::/", "cpu,cpuacct/pod"),
        ("1:cpuacct,cpu:/a: b/app", "cpu/a: b"),
        ("3:cpu:/docker/f00/app", "cpu/app"),
        ("3:cpu:/docker/f00", "cpu"),
        ("0::/docker/f00/app", "app"),
        ("0::/pod/app", "."),
    ],
)
def test_a_cpu_quota_is_found_in_nested_cgroups_of_both_versions(tmp_path, monkeypatch, membership, folder):
    monkeypatch.setattr("os.sched_getaffinity", lambda pid: range(8))
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    quota = {"cpu.cfs_quota_us": 250_000, "cpu.cfs_period_us": 100_000} if "cpu" in folder else {"cpu.max": "25 10"}
    write(tmp_path / folder, quota | ({"app/tasks": ""} if folder.endswith(("pod", "b")) else {}))
    write(tmp_path, {"own": membership})
    assert default_threads(tmp_path, tmp_path / "own") == 3
