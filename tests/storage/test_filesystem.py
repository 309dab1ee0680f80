import gc

import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.storage import directory
from tests.support import PREFIX, is_mapped_from, write_tensorflow_package

A, B = PREFIX + "a", PREFIX + "b.1"
READS = ["file_exists", "get_file_size", "stat", "is_directory"]
READS += ["new_random_access_file", "new_read_only_memory_region_from_file"]
WRITES = ["new_writable_file", "new_appendable_file", "delete_file", "create_dir", "delete_dir"]


@pytest.fixture
def path(tmp_path):
    return write_tensorflow_package(tmp_path / "p.pbmm", {"a": b"0123456789", "b.1": b"xyz"})


@pytest.fixture(params=[mmrt.MemmappedFileSystem, mmrt.MemmappedEnv])
def files(request, path):
    files = request.param()
    files.initialize_from_file(path)
    return files


def test_a_region_is_a_file_of_exact_size_in_the_mapping(files, path):
    assert files.file_exists(A) and not files.is_directory(A)
    assert files.get_file_size(A) == files.stat(A).length == 10
    region = files.new_read_only_memory_region_from_file(B)
    assert bytes(region) == b"xyz" and is_mapped_from(np.frombuffer(region, np.uint8), path)


def test_a_short_read_carries_the_bytes_that_were_there(files):
    file = files.new_random_access_file(A)
    assert (file.read(2, 3), file.read(0, 10), file.read(0, 0)) == (b"234", b"0123456789", b"")
    for offset, n, data in [(7, 4, b"789"), (10, 0, b""), (10, 1, b""), (2**70, 1, b"")]:
        with pytest.raises(errors.OutOfRangeError) as caught:
            file.read(offset, n)
        assert caught.value.data == data
    with pytest.raises(errors.InvalidArgumentError):
        file.read(-1, 1)


def test_an_unknown_region_is_not_found(files):
    assert not files.file_exists(PREFIX + "absent")
    for method in READS[1:]:
        with pytest.raises(errors.NotFoundError, match="absent"):
            getattr(files, method)(PREFIX + "absent")


def test_regions_are_listed_and_matched(files):
    assert files.get_children(PREFIX) == ["a", "b.1"]
    assert files.get_matching_paths(PREFIX + "b*") == [B]


def test_a_package_cannot_be_written(files):
    for method, arguments in [*((name, [A]) for name in WRITES), ("rename_file", [A, B])]:
        with pytest.raises(errors.UnimplementedError):
            getattr(files, method)(*arguments)


@pytest.mark.parametrize(("kind", "methods"), [(mmrt.MemmappedFileSystem, READS), (mmrt.MemmappedEnv, READS + WRITES)])
def test_nothing_works_before_initialisation_or_after_a_failed_one(kind, methods, tmp_path):
    (tmp_path / "bad").write_bytes(b"not a package")
    files = kind()
    with pytest.raises(errors.DataLossError):
        files.initialize_from_file(tmp_path / "bad")
    for method in methods:
        with pytest.raises(errors.FailedPreconditionError):
            getattr(files, method)(A)


def test_a_region_outlives_reinitialisation_and_a_failure_keeps_the_package(files, tmp_path):
    region = files.new_read_only_memory_region_from_file(A)
    with pytest.raises(errors.NotFoundError):
        files.initialize_from_file(tmp_path / "absent")
    assert files.file_exists(A)
    files.initialize_from_file(write_tensorflow_package(tmp_path / "other", {"c": b"c"}))
    gc.collect()
    assert not files.file_exists(A) and bytes(region) == b"0123456789"


def test_the_old_dialect_has_its_lengths_inferred(tmp_path):
    files = mmrt.MemmappedFileSystem()
    files.initialize_from_file(write_tensorflow_package(tmp_path / "p", {"a": b"12", "b.1": b"345"}, None, 32, False))
    assert (files.get_file_size(A), bytes(files.new_read_only_memory_region_from_file(B))) == (32, b"345")


@pytest.mark.parametrize(
    ("content", "error"),
    [
        (b"", errors.InvalidArgumentError),
        (bytes(8), errors.DataLossError),
        (bytes(16) + (17).to_bytes(8, "little"), errors.DataLossError),
        (b"\xff\xff" + bytes(8), errors.DataLossError),
        (b"x\n\x03\x12\x01\xff" + (1).to_bytes(8, "little"), errors.DataLossError),
        (bytes(16) + directory.encode([(A, 8, 1), (B, 8, 1)], 16), errors.DataLossError),
        (bytes(16) + directory.encode([(A, 0, 9), (B, 8, 1)], 16), errors.DataLossError),
        (bytes(16) + directory.encode([(A, 8, 2**64 - 1)], 16), errors.DataLossError),
        (bytes(16) + directory.encode([(A, 0, 1), (A, 8, 1)], 16), errors.DataLossError),
    ],
)
def test_a_bad_directory_is_refused_as_tensorflow_refuses_it(tmp_path, content, error):
    (tmp_path / "p").write_bytes(content)
    with pytest.raises(error):
        mmrt.MemmappedEnv().initialize_from_file(tmp_path / "p")


def test_names_are_classified():
    kind = mmrt.MemmappedFileSystem
    assert kind.is_memmapped_package_filename(PREFIX + "a/b") and not kind.is_memmapped_package_filename("a")
    good = [kind.is_well_formed_memmapped_package_filename(PREFIX + name) for name in ("", "..", "a_B.9", "a/b", "a\n")]
    assert good == [True, True, True, False, False]


def test_ordinary_paths_pass_through(tmp_path):
    env, folder = mmrt.MemmappedEnv(), tmp_path / "folder"
    env.create_dir(folder)
    for opener in (env.new_writable_file, env.new_appendable_file):
        with opener(folder / "one") as file:
            file.write(b"ab")
    env.rename_file(folder / "one", folder / "two")
    assert env.is_directory(folder) and env.get_children(folder) == ["two"]
    assert env.get_matching_paths(folder / "t*") == [str(folder / "two")]
    assert env.new_random_access_file(folder / "two").read(1, 3) == b"bab"
    env.delete_file(folder / "two")
    env.delete_dir(folder)
    assert not env.file_exists(folder) and PREFIX in env.get_registered_file_system_schemes()
    with pytest.raises(errors.NotFoundError):
        env.delete_file(folder)
    with pytest.raises(errors.UnimplementedError, match="scheme"):
        env.stat("other://a")


def test_stacked_wrappers_each_see_a_call(path):
    seen = []

    class Watching(mmrt.EnvWrapper):
        def new_read_only_memory_region_from_file(self, name):
            seen.append(str(name))
            return super().new_read_only_memory_region_from_file(name)

    inner = mmrt.MemmappedEnv(Watching(mmrt.Env()))
    inner.initialize_from_file(path)
    assert bytes(Watching(Watching(inner)).new_read_only_memory_region_from_file(B)) == b"xyz"
    assert seen == [str(path), B, B]


def test_an_mmrt_file_is_a_tensorflow_package(tmp_path):
    mmrt.save(tmp_path / "w.mmrt", {"any name": np.arange(3, dtype=np.uint8), "empty": []})
    files = mmrt.MemmappedFileSystem()
    files.initialize_from_file(tmp_path / "w.mmrt")
    assert files.get_children() == ["0", "mmrt.index"]
    assert bytes(files.new_read_only_memory_region_from_file(PREFIX + "0")) == b"\0\1\2"
