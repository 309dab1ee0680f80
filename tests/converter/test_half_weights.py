"""A TensorFlow graph's float16 or bfloat16 weights stay 16 bits wide, and nothing about them is rounded."""

import ml_dtypes
import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt.executor._executor import instruction_sets
from tests.support import assert_close, by_definition
from tests.support.programs import steps_of

pytestmark = pytest.mark.parametrize("half", [np.float16, ml_dtypes.bfloat16])


def network(rng, widen):
    """From "x" and "ids" to "y". `widen` gives the tensor for some weights, from the Builder and a name."""
    g = Builder()

    def weights(name, *shape):
        return widen(g, name, rng.standard_normal(shape, np.float32) / np.float32(np.sqrt(np.prod(shape[:-1]))))

    x = g.Conv2D(g.input("x", [-1, 6, 5, 45]), weights("filters", 3, 3, 45, 70), strides=[1, 2, 2, 1], padding="SAME")
    x = g.MatMul(g.Mean(g.Relu(x), [1, 2]), weights("dense", 301, 70), transpose_b=True)
    x = g.AddV2(x, g.GatherV2(weights("table", 90, 301), g.input("ids", [-1], np.int32), 0))
    g.MatMul(x, weights("last", 301, 99), name="y")
    return g, {"x": rng.standard_normal((3, 6, 5, 45), np.float32), "ids": np.int32([0, 89, 7])}


def test_they_give_float32s_answer_on_every_instruction_set(half, rng, tmp_path, monkeypatch):
    given = {}

    def widen(g, name, w):
        return g.Cast(g.const(given.setdefault(name, w.astype(half)), name), DstT=np.float32)

    g, feeds = network(rng, widen)
    report = mmrt.convert(source := g.save(tmp_path / "model.pb"), package := tmp_path / "model.mmrt")
    (want,) = by_definition(g, ["y"], feeds)
    for isa in instruction_sets(with_vnni=True):
        monkeypatch.setenv("MMRT_ISA", isa)
        for path in (source, package):
            assert_close(mmrt.Session(path, threads=2).run("y", feeds), want)
    products = [step for step in steps_of(mmrt.Session(package), ["y"], feeds) if "gemm" in step]
    assert [step.split(" gemm")[0] for step in products] == [f"{np.dtype(half).name} weights"] * 3
    assert report.file_bytes < 2.25 * source.stat().st_size  # as they came, for TensorFlow to map, and in panels
    loaded = mmrt.load(package)
    assert all(loaded[name].dtype == half and np.array_equal(loaded[name], w) for name, w in given.items())


@pytest.mark.parametrize("is_finite", [True, False])
def test_every_number_is_widened_exactly(half, is_finite, tmp_path, monkeypatch):
    with np.errstate(invalid="ignore"):
        w = np.arange(1 << 16, dtype=np.uint16).view(half).reshape(64, 1024)
        wide = w.astype(np.float32)
        is_normal = (wide == 0) | (np.abs(wide) >= np.finfo(np.float32).smallest_normal)  # as steps flush the others
        w = np.where(is_normal & np.isfinite(wide), w, w.dtype.type(1))
        w[5, 7] = 1 if is_finite else np.inf
        want = np.eye(64, dtype=np.float32) @ w.astype(np.float32)
    g = Builder()
    g.MatMul(g.input("x", [-1, 64]), g.Cast(w, DstT=np.float32), name="y")
    mmrt.convert(g.save(tmp_path / "model.pb"), tmp_path / "model.mmrt")
    for isa in instruction_sets(with_vnni=True):
        monkeypatch.setenv("MMRT_ISA", isa)
        got = mmrt.Session(tmp_path / "model.mmrt").run("y", {"x": np.eye(64, dtype=np.float32)})
        np.testing.assert_array_equal(got, want)
