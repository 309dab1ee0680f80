"""The foreign formats that need no library but NumPy."""

import contextlib
import json
import os
import sys
import zipfile

import ml_dtypes
import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.memory import process_memory
from tests.support import address, assert_same, flip_bit, is_mapped_from, write_safetensors

TENSORS = {"w/é": np.arange(6.0).reshape(2, 3), "scalar": np.array(7, np.int32), "none": np.zeros((0, 2), np.float32)}


def test_safetensors_are_mapped_in_place_whatever_the_file_is_called(tmp_path):
    tensors = TENSORS | {"half": np.ones(3, ml_dtypes.bfloat16)}
    path = write_safetensors(tmp_path / "model.npz", tensors, {"format": "pt"})
    with mmrt.open(path, mode="map") as package:
        assert (package.format, package.metadata) == ("safetensors", {"format": "pt"})
        for arrays in (package.arrays(), {name: tensor.numpy() for name, tensor in package.items()}):
            assert_same(arrays, tensors)
            assert all(is_mapped_from(array, path) for array in arrays.values())
        assert package["half"].copied is None


def test_a_misaligned_tensor_is_copied_once_and_visibly_or_refused(tmp_path):
    tensors = {"bytes": np.arange(3, dtype=np.uint8), "floats": np.ones(4, np.float32)}
    package = mmrt.open(path := write_safetensors(tmp_path / "odd", tensors))
    floats = package["floats"]
    assert "misaligned" in floats.copied and floats.address % 64 == 0 and package["floats"].address == floats.address
    assert address(np.from_dlpack(floats)) != floats.address  # a write through it must not reach the shared copy
    assert package["bytes"].copied is None
    assert_same(mmrt.load(path), tensors)
    with pytest.raises(errors.FailedPreconditionError, match="'floats' cannot be mapped"):
        mmrt.load(path, mode="map")
    mmrt.convert(path, tmp_path / "even")
    assert all(address(array) % 64 == 0 for array in mmrt.load(tmp_path / "even", mode="map").values())


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"shape": [3]}, "does not fit"),
        ({"shape": [-2, -1]}, "does not fit"),
        ({"shape": [2**62, 2**62]}, "does not fit"),
        ({"shape": [2.0]}, "whole number"),
        ({"data_offsets": [8.5, 16]}, "whole number"),
        ({"shape": None}, "shape"),
        ({"dtype": 7}, "not a dtype"),
        ({"dtype": "F128", "shape": [-1]}, "does not fit"),
        ({"data_offsets": [8, 2**70]}, "'b'"),
        ({"data_offsets": [-8, 0]}, "needs bytes"),
        ({"data_offsets": [0, 8]}, "overlap"),
        ({"data_offsets": [8, 12], "shape": [1]}, "end at byte 12 of 16"),
    ],
)
def test_a_safetensors_header_that_lies_is_refused(tmp_path, change, cause):
    rows = [{"dtype": "F32", "shape": [2], "data_offsets": [at, at + 8]} for at in (0, 8)]
    text = json.dumps({"a": rows[0], "b": rows[1] | change}).encode()
    with pytest.raises(errors.DataLossError, match=cause):
        mmrt.open(len(text).to_bytes(8, "little") + text + bytes(16))


def test_a_sub_byte_tensor_stays_packed():
    text = b'{"w":{"dtype":"F4","shape":[2,2],"data_offsets":[0,2]}}'
    tensor = mmrt.open(len(text).to_bytes(8, "little") + text + b"\1\2")["w"]
    assert (tensor.numpy().tolist(), tensor.quantization) == ([1, 2], {"type": "F4", "shape": [2, 2]})


@pytest.mark.parametrize(
    ("array", "reason"),
    [
        (np.arange(24.0).reshape(2, 3, 4), None),
        (np.arange(24).reshape(2, 3, 4).T, "row-major"),
        (np.arange(6).astype(">c8").reshape(2, 3).T * np.array(1j, ">c8"), "row-major"),
        (np.array([1 + 2j], ">c16"), "big-endian"),
        (np.arange(6, dtype=">i2").reshape(2, 3).T, "big-endian"),
    ],
)
def test_a_numpy_file_in_any_layout_gives_its_values(tmp_path, array, reason):
    np.save(tmp_path / "a.npy", array)
    tensor = mmrt.open(tmp_path / "a.npy")["arr_0"]
    assert reason in tensor.copied if reason else is_mapped_from(tensor, tmp_path / "a.npy")
    for save in (np.savez, np.savez_compressed):
        save(tmp_path / "a.npz", array, **TENSORS)
        assert_same(mmrt.load(tmp_path / "a.npz"), {"arr_0": array, **TENSORS})
    assert_same({"": tensor.numpy()}, {"": array})


def test_a_compressed_member_is_never_copied_quietly(tmp_path):
    np.savez_compressed(path := tmp_path / "a.npz", w=np.ones(9))
    assert mmrt.open(path)["w"].copied == "it is compressed"
    with pytest.raises(errors.FailedPreconditionError, match="compressed"):
        mmrt.open(path, mode="map")["w"]


def test_a_pickled_member_is_named_and_never_loaded(tmp_path):
    np.savez(path := tmp_path / "a.npz", w=np.ones(2), code=np.array([sys.exit], object))
    assert mmrt.open(path)["w"].numpy().tolist() == [1, 1]
    for use in (mmrt.load, lambda path: mmrt.convert(path, tmp_path / "out")):
        with pytest.raises(errors.UnimplementedError, match="'code' is an array of object"):
            use(path)


def test_an_archives_own_checksums_are_verified(tmp_path):
    np.savez(path := tmp_path / "a.npz", w=np.ones(5000))
    mmrt.open(path).verify()
    flip_bit(path, 30_000)
    with pytest.raises(errors.DataLossError, match=r"w\.npy"):
        mmrt.open(path).verify()


@pytest.fixture
def shards(tmp_path):
    (folder := tmp_path / "snapshots/main").mkdir(parents=True)
    homes = {name: f"model-0000{number}-of-00003.safetensors" for number, name in enumerate(TENSORS, 1)}
    for name, home in homes.items():
        write_safetensors(folder / home, {name: TENSORS[name]}, {"format": "pt"})
    index = json.dumps({"metadata": {"total_size": 52}, "weight_map": homes}, indent=2, ensure_ascii=False)
    (folder / "model.safetensors.index.json").write_text(index, "utf-8-sig", newline="\r\n")
    return folder


def test_shards_open_by_folder_or_index_and_through_a_caches_links(shards, tmp_path):
    assert is_mapped_from(mmrt.load(shards)["w/é"], shards / "model-00001-of-00003.safetensors")
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate(list(shards.iterdir())):
        path.rename(tmp_path / f"blobs/{number}")
        path.symlink_to(f"../../blobs/{number}")
    for source in (shards, shards / "model.safetensors.index.json"):
        assert_same(mmrt.load(source, mode="map"), TENSORS)
        assert mmrt.open(source).metadata == {"format": "pt"}


@pytest.mark.parametrize(
    ("home", "error", "cause"),
    [
        ("../secret", errors.InvalidArgumentError, "outside"),
        ("{secret}", errors.InvalidArgumentError, "outside"),
        ("link", errors.InvalidArgumentError, "outside"),
        ("absent", errors.NotFoundError, "absent"),
        ("model.safetensors.index.json", errors.DataLossError, "an index itself"),
        ("model-00002-of-00003.safetensors", errors.DataLossError, "lacks it"),
    ],
)
def test_an_index_reaches_only_whole_shards_in_its_folder(shards, home, error, cause):
    secret = write_safetensors(shards.parent / "secret", TENSORS)
    (shards / "link").symlink_to(secret)
    (shards / "model.safetensors.index.json").write_text(
        json.dumps({"weight_map": {"none": home.format(secret=secret)}})
    )
    with pytest.raises(error, match=cause):
        mmrt.open(shards)


def test_a_tensor_that_the_index_omits_is_not_dropped(shards):
    extra = {"extra": np.ones(1)}
    write_safetensors(shards / "model-00002-of-00003.safetensors", {"scalar": TENSORS["scalar"]} | extra)
    assert_same(mmrt.load(shards), TENSORS | extra)


def test_one_shard_is_never_taken_for_the_model(shards):
    for path in sorted(shards.iterdir())[1:]:
        path.unlink()
    with pytest.raises(errors.NotFoundError, match="not their index"):
        mmrt.open(shards)


@pytest.mark.parametrize(
    ("content", "module", "advice"),
    [
        (b"\x1c\0\0\0TFL3", "ai_edge_litert.schema_py_generated", "pip install ai-edge-litert"),
        (b"\x08\x07\x3a\0", "onnx", "pip install onnx"),
    ],
)
def test_a_missing_extra_says_what_to_install(monkeypatch, content, module, advice):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(errors.UnimplementedError, match=advice):
        mmrt.open(content)


def test_a_member_of_a_npz_that_is_no_array_gives_its_bytes(tmp_path):
    np.savez(path := tmp_path / "a.npz", w=np.ones(1))
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("stored", b"\1\2")
        archive.writestr("packed", b"\3", zipfile.ZIP_DEFLATED)
    assert_same(mmrt.load(path), {"w": np.ones(1), "stored": np.uint8([1, 2]), "packed": np.uint8([3])})


def test_truncated_or_damaged_files_give_tensors_or_a_typed_error(tmp_path, rng):
    np.save(tmp_path / "a.npy", np.eye(3).T[::-1])
    np.savez(tmp_path / "b.npz", **TENSORS)
    np.savez_compressed(tmp_path / "c.npz", **TENSORS)
    write_safetensors(tmp_path / "d", TENSORS)
    for path in list(tmp_path.iterdir()):
        whole = path.read_bytes()
        for size in range(1, len(whole), 7):
            with pytest.raises(errors.DataLossError):
                mmrt.load(whole[:size])
        for _ in range(300):
            damaged = bytearray(whole)
            damaged[rng.integers(len(whole))] = rng.integers(256)
            with contextlib.suppress(errors.Error):
                assert sum(len(array.tobytes()) for array in mmrt.load(damaged).values()) < 1000


def test_a_tensor_past_4_gib_is_sliced_without_reading_it(tmp_path):
    rows = 5 << 20
    big = np.lib.format.open_memmap(path := tmp_path / "big.npy", "w+", np.uint8, (rows, 1024))  # a sparse file
    big[-1] = 9
    del big
    tensor = mmrt.open(path)["arr_0"]
    assert tensor.nbytes == 5 << 30 and (tensor[rows - 1][5], tensor[rows // 2][5]) == (9, 0)
    assert process_memory(path).file_resident <= 8 << 20
    os.unlink(path)
