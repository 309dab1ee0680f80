import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from tests.support import PREFIX, assert_close, immutable, is_mapped_from, write_tensorflow_package

W = np.arange(6, dtype=np.float32).reshape(2, 3)


def package_with(tmp_path, region=PREFIX + "w", shape=(2, 3), dtype=np.float32, regions=None, **layout):
    g = Builder()
    g.Neg(immutable(g, region, shape, dtype), name="y")
    return write_tensorflow_package(tmp_path / "p.pbmm", regions or {"w": W}, g, **layout)


def test_the_kernel_wraps_its_region_without_a_copy(tmp_path):
    env = mmrt.MemmappedEnv()
    env.initialize_from_file(path := package_with(tmp_path))
    value = mmrt.ImmutableConstantOp(env=env, dtype=np.float32, shape=[2, 3], memory_region_name=PREFIX + "w")()
    assert np.array_equal(value, W) and is_mapped_from(value, path) and not value.flags.writeable


@pytest.mark.parametrize("layout", [{}, {"alignment": 32, "lengths": False}, {"alignment": 4}])
def test_both_dialects_open_and_run_and_the_file_is_never_written(tmp_path, layout):
    path = package_with(tmp_path, regions={"first": b"abc", "w": W}, **layout)
    session = mmrt.Session(path)
    for _ in range(2):
        assert np.array_equal(session.run("y"), -W) and np.array_equal(session.run("w"), W)
    assert is_mapped_from(weights := mmrt.load(path)["w"], path) and np.array_equal(weights, W)


@pytest.mark.parametrize(
    ("shape", "error"),
    [
        ([2**31, 2**31], errors.DataLossError),
        ([2**62, 4], errors.DataLossError),
        ([2], errors.DataLossError),
        ([-1], errors.InvalidArgumentError),
    ],
)
def test_a_shape_beyond_the_region_is_a_clean_error(tmp_path, shape, error):
    path = package_with(tmp_path, shape=shape, dtype=np.uint8, regions={"w": b"x"})
    for use in (mmrt.Session, mmrt.load, lambda path: mmrt.convert(path, tmp_path / "out")):
        with pytest.raises(error, match="region"):
            use(path)


@pytest.mark.parametrize(
    ("dtype", "error"),
    [
        ("string", errors.UnimplementedError),
        ("resource", errors.InvalidArgumentError),
        ("variant", errors.InvalidArgumentError),
    ],
)
def test_dtypes_that_are_not_plain_bytes_are_refused_at_load(tmp_path, dtype, error):
    with pytest.raises(error, match=f"node 'w'.*dtype {dtype}"):
        mmrt.Session(package_with(tmp_path, shape=[1], dtype=dtype))


def test_a_misaligned_or_missing_region_is_named(tmp_path):
    with pytest.raises(errors.DataLossError, match="misaligned"):
        mmrt.Session(package_with(tmp_path, regions={"first": b"abc", "w": W}, alignment=1))
    with pytest.raises(errors.NotFoundError, match="absent"):
        mmrt.Session(package_with(tmp_path, PREFIX + "absent"))


@pytest.mark.parametrize(("shape", "dtype"), [([2], np.float32), ([0, 5], np.float32), ([3], np.int64)])
def test_a_larger_region_or_another_dtype_is_accepted(tmp_path, shape, dtype):
    expected = np.frombuffer(W, dtype, np.prod(shape)).reshape(shape)
    assert np.array_equal(mmrt.Session(package_with(tmp_path, shape=shape, dtype=dtype)).run("w"), expected)


def test_a_graph_reads_outside_its_package_only_through_env(tmp_path):
    (outside := tmp_path / "outside.bin").write_bytes(W.tobytes())
    g = Builder()
    immutable(g, str(outside), [2, 3])
    for path in (package_with(tmp_path, str(outside)), g.save(tmp_path / "g.pb")):
        for use in (mmrt.Session, lambda path: mmrt.convert(path, tmp_path / "out")):
            with pytest.raises(errors.NotFoundError, match="outside the package"):
                use(path)
        assert np.array_equal(mmrt.Session(path, env=mmrt.Env()).run("w"), W)


def test_a_session_reads_its_graph_and_regions_from_the_env(tmp_path):
    env = mmrt.MemmappedEnv()
    env.initialize_from_file(package_with(tmp_path))
    session = mmrt.Session(PREFIX + ".", env=env)
    del env
    assert np.array_equal(session.run("y"), -W)


def test_an_env_may_serve_regions_from_anywhere_or_leave_them_to_the_package(tmp_path):
    class FromMemory(mmrt.EnvWrapper):
        def new_read_only_memory_region_from_file(self, name):
            return (2 * W).tobytes()

    path = package_with(tmp_path)
    assert np.array_equal(mmrt.Session(path, env=FromMemory()).run("w"), 2 * W)
    assert np.array_equal(mmrt.Session(path, env=mmrt.Env()).run("w"), W)


def test_a_transposed_weight_is_not_copied_and_any_copy_is_reported(tmp_path, rng):
    w, x = rng.random((300, 200), np.float32), rng.random((3, 200), np.float32)
    g = Builder()
    product = g.MatMul(g.input("x", [-1, 200]), g.Transpose(immutable(g, PREFIX + "w", w.shape), [1, 0]))
    g.Mul(product, g.Sqrt(np.full(300, 4, np.float32), name="two"), name="y")
    path = write_tensorflow_package(tmp_path / "p.pbmm", {"w": w}, g)
    mmrt.convert(path, tmp_path / "p.mmrt")
    for source, private in [(path, {"two:0": 1200}), (tmp_path / "p.mmrt", {})]:
        session = mmrt.Session(source)
        assert_close(session.run("y", {"x": x}), 2 * x @ w.T)
        assert session.private_constants() == private


def test_an_env_that_serves_a_converted_packages_regions_is_still_asked(tmp_path):
    class FromMemory(mmrt.EnvWrapper):
        def new_read_only_memory_region_from_file(self, name):
            return (2 * W).tobytes()

    mmrt.convert(package_with(tmp_path), path := tmp_path / "converted.mmrt")
    assert np.array_equal(mmrt.Session(path, env=FromMemory()).run("y"), -2 * W)
    assert np.array_equal(mmrt.Session(path, env=mmrt.Env()).run("y"), -W)
