import gc
import os

import numpy as np
import pytest

import mmrt
from mmrt import errors
from tests.support import address, is_mapped_from, mappings

CONTENT = bytes(range(256)) * 40


@pytest.fixture
def path(tmp_path):
    (tmp_path / "données 1.bin").write_bytes(CONTENT)
    return tmp_path / "données 1.bin"


@pytest.fixture(params=["mmap", "copy", "memory"])
def allocation(request, path):
    kinds = {"mmap": mmrt.MMapAllocation, "copy": mmrt.FileCopyAllocation}
    return kinds[request.param](path) if request.param in kinds else mmrt.MemoryAllocation(bytearray(CONTENT))


def test_every_allocation_is_a_read_only_buffer(allocation):
    view = memoryview(allocation)
    assert (bytes(view), view.readonly, allocation.nbytes) == (CONTENT, True, len(CONTENT))
    assert address(np.frombuffer(allocation, np.uint8)) == allocation.address


@pytest.mark.parametrize(("offset", "length"), [(10, None), (4096, 1), (4097, 5000), (0, 10240), (10239, None)])
def test_a_range_of_a_path_or_descriptor_is_mapped(path, offset, length):
    with open(path, "rb") as file:
        by_descriptor = mmrt.MMapAllocation(file.fileno(), offset, length)
    for allocation in (mmrt.MMapAllocation(path, offset, length), by_descriptor):
        assert bytes(allocation) == CONTENT[offset:][:length]
        assert is_mapped_from(np.frombuffer(allocation, np.uint8), path)


@pytest.mark.parametrize(
    ("offset", "length"),
    [(10240, None), (10241, None), (1, 10240), (10, 0), (4096, 0), (-1, 5), (0, -1), (8, 2**64 - 4)],
)
def test_a_range_outside_the_file_or_empty_is_refused(path, offset, length):
    with pytest.raises(errors.InvalidArgumentError, match="offset"):
        mmrt.MMapAllocation(path, offset, length)


def test_the_caller_keeps_their_descriptor(path):
    with open(path, "rb") as file:
        allocation = mmrt.MMapAllocation(file.fileno())
        assert allocation.fileno() != file.fileno() and not os.get_inheritable(allocation.fileno())
        del allocation
        assert file.read() == CONTENT


@pytest.mark.parametrize("kind", [mmrt.MMapAllocation, mmrt.FileCopyAllocation])
def test_failures_raise_and_leak_no_descriptor(kind, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    before = os.listdir("/proc/self/fd")
    for source, error in [
        (tmp_path / "absent", FileNotFoundError),
        (tmp_path, errors.NotFoundError),
        (tmp_path / "pipe", errors.InvalidArgumentError),
        (-1, errors.InvalidArgumentError),
        (None, errors.InvalidArgumentError),
        ("a\0b", errors.InvalidArgumentError),
    ]:
        with pytest.raises(error):
            kind(source)
    assert os.listdir("/proc/self/fd") == before


def test_an_empty_file_can_be_copied_but_not_mapped(tmp_path):
    (tmp_path / "empty").touch()
    assert bytes(mmrt.FileCopyAllocation(tmp_path / "empty")) == b""
    with pytest.raises(errors.InvalidArgumentError, match="empty"):
        mmrt.MMapAllocation(tmp_path / "empty")


def test_a_copy_is_aligned_and_independent_of_its_file(path):
    copy = mmrt.FileCopyAllocation(path)
    path.write_bytes(b"other")
    assert copy.address % 64 == 0 and bytes(copy) == CONTENT


def test_a_private_mapping_never_writes_to_the_file(path):
    memoryview(private := mmrt.MMapAllocation(path, map_private=True))[0] = 99
    assert (bytes(private)[0], path.read_bytes()) == (99, CONTENT)


def test_borrowed_memory_is_shared_and_pinned():
    source = bytearray(b"abc")
    borrowed = mmrt.MemoryAllocation(source)
    source[0] = ord("x")
    assert bytes(borrowed) == b"xbc"
    with pytest.raises(BufferError):
        source.clear()


@pytest.mark.parametrize("source", [None, "text", np.zeros((4, 4))[:, ::2]])
def test_only_contiguous_buffers_can_be_borrowed(source):
    with pytest.raises(errors.InvalidArgumentError):
        mmrt.MemoryAllocation(source)


def test_the_mapping_goes_with_its_last_view(path):
    view = memoryview(mmrt.MMapAllocation(path).slice(256, 4))
    gc.collect()
    assert bytes(view) == b"\0\1\2\3"
    del view
    assert not mappings(path)
