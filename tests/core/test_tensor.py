import ctypes
import hashlib

import numpy as np
import pytest

import mmrt
from mmrt import errors
from tests.support import address, is_mapped_from

DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", [(), (5,), (2, 0, 3), (2, 3, 4)])
def test_every_route_to_numpy_gives_the_same_bytes_in_place(dtype, shape, rng):
    source = np.asarray(rng.integers(0, 2, shape), dtype)
    tensor = mmrt.Tensor(mmrt.MemoryAllocation(source), dtype, shape)
    assert (tensor.shape, tensor.dtype, tensor.nbytes) == (shape, source.dtype, source.nbytes)
    for array in (tensor.numpy(), np.asarray(tensor), np.asarray(memoryview(tensor)), np.from_dlpack(tensor)):
        assert array.dtype == source.dtype and np.array_equal(array, source)
        assert not source.size or address(array) == address(source)


def test_a_tensor_cannot_be_made_writable():
    tensor = mmrt.Tensor(mmrt.MemoryAllocation(bytes(16)), np.float32, [2, 2])
    with pytest.raises(ValueError, match="WRITEABLE"):
        tensor.numpy().flags.writeable = True
    with pytest.raises(TypeError):
        ctypes.c_char.from_buffer(tensor)
    assert hashlib.md5(tensor).digest() == hashlib.md5(bytes(16)).digest()


@pytest.mark.parametrize(
    ("dtype", "shape", "offset", "cause"),
    [
        ("f4", [17], 0, "needs 68 bytes"),
        ("f4", [16], 4, "needs 64 bytes"),
        ("f4", [1], -4, "offset -4"),
        ("f4", [1], 2, "misaligned"),
        ("f4", [-1], 0, "negative"),
        ("f4", [2**31, 2**31], 0, "too many"),
        ("f4", [2**62, 0, 2**62], 0, "too many"),
        ("u1", [2**64], 0, "too many"),
        ("u1", [1] * 33, 0, "rank 33"),
        ("u1", [1.5], 0, "integers"),
        (object, [1], 0, "plain bytes"),
        (">f4", [1], 0, "big-endian"),
        ("nonsense", [1], 0, "not a dtype"),
    ],
)
def test_a_tensor_that_does_not_fit_is_refused(dtype, shape, offset, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        mmrt.Tensor(mmrt.MemoryAllocation(np.zeros(16, np.float32)), dtype, shape, offset)


def test_a_write_through_dlpack_reaches_neither_the_file_nor_numpy(tmp_path):
    mmrt.save(path := tmp_path / "w.mmrt", {"w": np.ones(8, np.float32)})
    before = path.read_bytes()
    with mmrt.open(path) as package:
        tensor = package["w"]
    exported = np.from_dlpack(tensor)
    ctypes.memset(address(exported), 0, 4)  # as torch would, which ignores the read-only flag
    assert is_mapped_from(exported, path) and exported[0] == np.from_dlpack(tensor)[0] == 0
    assert tensor.numpy()[0] == 1 and path.read_bytes() == before


def test_dlpack_copies_read_only_memory_unless_forbidden():
    tensor = mmrt.Tensor(mmrt.MemoryAllocation(b"\1\2"), np.uint8, [2])
    exported = np.from_dlpack(tensor)
    assert exported.tolist() == [1, 2] and address(exported) != tensor.address
    with pytest.raises(BufferError):
        tensor.__dlpack__(copy=False)


def test_numpy_takes_the_dtype_of_a_sessions_input(model):
    dtype, _ = mmrt.Session(model).inputs["x:0"]
    assert np.zeros(1, dtype).dtype == np.float32


def test_another_dtype_without_a_copy_is_refused():
    tensor = mmrt.Tensor(mmrt.MemoryAllocation(np.ones(3, np.float32)), np.float32, [3])
    assert tensor.__array__(np.float32, copy=False).ctypes.data == tensor.address
    assert tensor.__array__(np.float64).tolist() == [1, 1, 1]
    with pytest.raises(ValueError, match="copy=False"):
        tensor.__array__(np.float64, copy=False)
