import contextlib
import gc
import itertools
import os

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import dtypes, errors
from tests.support import address, flip_bit, is_mapped_from, mappings


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.mmrt"


def random_tensors(rng):
    tensors = {}
    for _ in range(rng.integers(0, 40)):
        name = "".join(map(chr, rng.choice([*range(300), 0x4E2D, 0x1F600, 0xD800], rng.integers(0, 12))))
        dtype = rng.choice(["?", "i1", "i2", ">i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", ">f8", "c8", "c16"])
        array = np.asarray(rng.integers(0, 100, rng.integers(0, 6, rng.integers(0, 5))), dtype)
        tensors[name] = array.T[::-1] if array.ndim and rng.random() < 0.3 else array
    return tensors


@pytest.mark.parametrize("seed", range(25))
def test_any_tensors_come_back_in_order_aligned_and_in_place(path, seed):
    tensors = random_tensors(np.random.default_rng(seed))
    mmrt.save(path, tensors, metadata={"étape": "9"}, fsync=False)
    with mmrt.open(path) as package:
        package.verify()
        loaded = mmrt.load(path)
        assert list(package) == list(loaded) == list(tensors) and package.metadata == {"étape": "9"}
        for name, source in tensors.items():
            for array in (loaded[name], package[name].numpy()):
                assert array.dtype == source.dtype.newbyteorder("=") and np.array_equal(array, source)
                assert address(array) % 64 == 0 and is_mapped_from(array, path) and not array.flags.writeable


def test_a_package_is_a_mapping(path):
    mmrt.save(path, {"a": [1, 2], "graph": 3.5})
    package = mmrt.open(path)
    assert len(package) == 2 and "a" in package and "b" not in package and 7 not in package
    assert package.get("b") is None and package["graph"].numpy() == 3.5
    with pytest.raises(KeyError, match=r"weights\.mmrt has no tensor named 'b'") as caught:
        package["b"]
    assert isinstance(caught.value, errors.NotFoundError)


def test_views_outlive_close_and_the_mapping_goes_with_the_last(path):
    mmrt.save(path, {"w": np.arange(10)})
    with mmrt.open(path) as package:
        tensor, part = package["w"], package["w"][2:4]
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        package["w"]
    gc.collect()
    assert part.tolist() == [2, 3] and tensor.numpy()[9] == 9
    del tensor, part
    assert not mappings(path)


def test_opening_and_dropping_leaks_nothing(path):
    mmrt.save(path, {"w": np.arange(10)})
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(10_000):
        mmrt.open(path)["w"]
    assert len(os.listdir("/proc/self/fd")) == before and not mappings(path)


def test_verify_names_the_damaged_tensor(path):
    mmrt.save(path, {"first": np.ones(100), "second": np.zeros(100)})
    flip_bit(path, mmrt.open(path)["second"].offset + 77)
    with pytest.raises(errors.DataLossError, match="tensor 'second'"):
        mmrt.open(path).verify()


def test_no_flipped_bit_escapes_verify_or_crashes_a_lookup(path):
    mmrt.save(path, {"a": np.arange(3, dtype=np.uint8), "b": np.eye(2), "none": np.zeros(0)}, {"k": "v"})
    for offset in range(path.stat().st_size):
        flip_bit(path, offset)
        with pytest.raises(errors.Error), mmrt.open(path) as package:
            assert all(array.nbytes < 1000 for array in package.arrays().values())
            assert package.metadata is not None and package.get("b") is not package
            package.verify()
        flip_bit(path, offset)


@pytest.mark.parametrize("with_graph", [False, True])
def test_every_single_flipped_bit_is_refused_by_opening_or_verify(path, with_graph):
    if with_graph:
        g = Builder()
        g.Relu(g.BiasAdd(g.MatMul(g.input("x", [1, 4]), np.ones((4, 3), "f")), np.ones(3, "f")))
        mmrt.convert(g.graph.SerializeToString(), path, min_bytes=16)
    else:
        blocks = mmrt.Tensor(mmrt.MemoryAllocation(b"\1\2"), np.uint8, [2], 0, {"type": "F4", "shape": [4]})
        mmrt.save(path, {"a": (tied := np.eye(2)), "b": tied, "none": np.zeros(0), "blocks": blocks}, {"k": "v"})
    data, missed = bytearray(path.read_bytes()), []
    mmrt.open(data).verify()
    for offset, bit in itertools.product(range(len(data)), range(8)):
        data[offset] ^= 1 << bit
        with contextlib.suppress(errors.DataLossError, errors.UnimplementedError):  # the latter for the version
            mmrt.open(data).verify()
            missed.append((offset, bit))
        data[offset] ^= 1 << bit
    assert not missed


def test_a_newer_format_is_refused_clearly(path):
    mmrt.save(path, {})
    flip_bit(path, int.from_bytes(path.read_bytes()[-8:], "little") - 12)
    with pytest.raises(errors.UnimplementedError, match=r"version 17.*Upgrade"):
        mmrt.open(path)


def test_the_content_id_follows_the_content(path):
    ids = set()
    for tensors, metadata in [({"a": [1]}, {}), ({"a": [2]}, {}), ({"b": [1]}, {}), ({"a": [1]}, {"k": ""})] * 2:
        mmrt.save(path, tensors, metadata, fsync=False)
        ids.add(mmrt.open(path).content_id)
    assert len(ids) == 4


@pytest.mark.parametrize(
    "dtype", [d for d in dtypes.ALL if d.itemsize and d.code < 1004 and not d.quantized] + ["g", "G"], ids=str
)
def test_every_numeric_dtype_comes_back(path, dtype):
    source = np.arange(1, 5).astype(dtypes.lookup(dtype).numpy).reshape(2, 2)
    mmrt.save(path, {"plain": source, "strided": source.T})
    for array, want in zip(mmrt.load(path).values(), (source, source.T), strict=True):
        assert array.dtype == source.dtype and np.array_equal(array, want)
    assert np.asarray(mmrt.open(path)["plain"]).tobytes() == source.tobytes()


def test_many_tensors_take_one_mapping_and_one_descriptor(path):
    mmrt.save(path, dict(zip(map(str, range(70_000)), np.arange(70_000)[:, None], strict=True)), fsync=False)
    before = len(os.listdir("/proc/self/fd"))
    arrays = mmrt.load(path)
    assert arrays["69999"] == 69_999 and len(mappings(path)) == 1 and len(os.listdir("/proc/self/fd")) == before + 1


def test_bfloat16_passes_through_without_a_numpy_dtype(path):
    mmrt.save(path, {"w": mmrt.Tensor(mmrt.MemoryAllocation(np.array([0x3F80, 0x4000], np.uint16)), "bfloat16", [2])})
    tensor = mmrt.open(path)["w"]
    assert (tensor.element_type.name, bytes(tensor.raw())) == ("bfloat16", b"\x80\x3f\x00\x40")
