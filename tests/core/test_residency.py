import errno
import io
import re
from pathlib import Path

import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.formats import opened
from mmrt.memory import process_memory
from tests.support import address, assert_same, is_mapped_from, mappings, python

TENSORS = {"a": np.arange(1 << 20, dtype=np.float64), "b": np.ones(1 << 20)}
EACH = 8 << 20


@pytest.fixture
def path(tmp_path):
    mmrt.save(tmp_path / "w.mmrt", TENSORS)
    return tmp_path / "w.mmrt"


def flags_of(path):
    (start,) = {f"{mapping.start:x}" for mapping in mappings(path)}
    return re.search(rf"^{start}-.*?VmFlags: (.*?)$", Path("/proc/self/smaps").read_text(), re.DOTALL | re.MULTILINE)[1]


def test_tensors_are_prefetched_and_evicted_by_name_and_stay_valid(path):
    package = mmrt.open(path)
    view, resident = package["a"].numpy(), []
    for step in (
        package.evict,
        lambda: package.prefetch(["a"]),
        package.prefetch,
        lambda: package.evict("a"),
        package.evict,
    ):
        step()
        resident.append(round(process_memory(path).file_resident / EACH))
    assert resident == [0, 1, 2, 1, 0] and np.array_equal(view, TENSORS["a"])
    with pytest.raises(errors.NotFoundError):
        package.prefetch(["absent"])
    package.close()
    del view, step
    assert not mappings(path)


def test_a_lock_lasts_until_evict(tmp_path):
    mmrt.save(path := tmp_path / "small", {"w": np.ones(1000)})
    package = mmrt.open(path)
    package.lock()
    assert "lo" in flags_of(path).split()
    package.evict()
    assert "lo" not in flags_of(path).split()


def test_a_lock_past_the_limit_says_what_to_raise(path):
    code = """
        import mmrt, os, resource, sys
        package = mmrt.open(sys.argv[1])
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (4096, 4096))
        if os.geteuid() == 0: os.setuid(65534)  # root has no limit
        try: package.lock()
        except mmrt.errors.ResourceExhaustedError as error: print(error)
    """
    assert "ulimit -l" in python(code, path).stdout


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="the kernel has no huge pages")
@pytest.mark.parametrize("huge_pages", [True, False])
def test_huge_pages_are_asked_for_unless_refused(path, huge_pages):
    with mmrt.open(path, huge_pages=huge_pages):
        assert ("hg" in flags_of(path).split()) == huge_pages


def test_a_copy_is_independent_of_its_file_and_survives_evict(path):
    package = mmrt.open(path, mode="copy")
    path.write_bytes(b"gone")
    package.evict()
    assert package.copied == package["a"].copied == "a copy was asked for"
    assert_same(package.arrays(), TENSORS)


def test_a_mount_without_mmap_is_copied_and_says_so(path, monkeypatch):
    def refuse(*arguments, **options):
        raise errors.from_os_error(OSError(errno.ENODEV, "No such device"), "map it")

    monkeypatch.setattr(opened, "MMapAllocation", refuse)
    assert "does not support mmap" in mmrt.open(path).copied
    assert_same(mmrt.load(path), TENSORS)
    with pytest.raises(errors.FailedPreconditionError, match="mmap"):
        mmrt.open(path, mode="map")


@pytest.mark.parametrize("offset", [4096, 1000, 3])
def test_a_package_opens_from_a_descriptor_or_memory_at_any_offset(path, tmp_path, offset):
    content = bytes(offset) + path.read_bytes() + b"trailer"
    (bundle := tmp_path / "bundle").write_bytes(content)
    with open(bundle, "rb") as file:
        sources = (bundle, file, file.fileno(), content, io.BytesIO(content))
        packages = [mmrt.open(source, offset=offset, length=path.stat().st_size) for source in sources]
    for package in packages:
        package.verify()
        assert_same(package.arrays(), TENSORS)
        assert (package.copied is None) == (offset != 3)
    if offset != 3:
        assert all(is_mapped_from(package["a"], bundle) for package in packages[:3])
        assert packages[3]["a"].address - address(np.frombuffer(content, np.uint8)) == offset + 64


@pytest.mark.parametrize(
    ("source", "options"), [(None, {}), (b"", {}), (3.5, {}), (b"abc", {"offset": 9}), (b"abc", {"mode": "r"})]
)
def test_a_bad_source_is_refused(source, options):
    with pytest.raises(errors.InvalidArgumentError):
        mmrt.open(source, **options)
