"""A small file of weights cannot claim the machine: past a limit it is refused before the memory or time is spent."""

import io
import json
import re
import struct
import zipfile

import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.formats.tensorflow.checkpoint import INDEX_MESSAGES
from mmrt.limits import MAX_HEADER
from tests.support import PREFIX, write_safetensors
from tests.support.capped import refusals
from tests.support.forged import sealed, zipped
from tests.support.saved_models import block, table, varint, write_bundle


def sparse(path, head, size, tail=b""):
    with path.open("wb") as file:
        file.write(head)
        file.truncate(size)
        file.seek(size - len(tail))
        file.write(tail)


def safetensors(header):
    return len(header).to_bytes(8, "little") + header.encode()


def npy(shape, data=b""):
    np.lib.format.write_array_header_1_0(head := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape})
    return head.getvalue() + data


def long_safetensors_header(path):
    sparse(path, (2 << 30).to_bytes(8, "little") + b"{", 3 << 30)


def long_index_of_shards(path):
    sparse(path, b'{"weight_map": {' + b" " * (1 << 20), MAX_HEADER + 1)


def long_index_of_a_checkpoint(path):
    sparse(path, b"", MAX_HEADER + 1, table([])[-48:])


def long_directory(path):
    sparse(path, b"", 2 << 30, PREFIX.encode() + bytes(8))


def long_list_of_members(path):
    size = 2 << 30
    sparse(path, b"PK\3\4", size + 30, struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 1, 1, size, 8, 0))


def long_npy_header(path):
    sparse(path, b"\x93NUMPY\2\0\xff\xff\xff\x7f", 3 << 30)


def keys_that_unpack_past_the_limit(path):
    first = block([(b"", b"\x08\x01"), (b"k" * 2_000_000, b"")])
    path.write_bytes(table([(b"l", first[:-8] + (varint(2_000_000) + b"\1\0x") * 60 + first[-8:])], compress=True))


def deep_json(path):
    path.write_bytes(safetensors('{"a":' + "[" * 1_000_000))


def high_rank_in_safetensors(path):
    path.write_bytes(safetensors(json.dumps({"a": {"dtype": "U8", "shape": [0] * 33, "data_offsets": [0, 0]}})))


def high_rank_in_a_compressed_npz(path):
    path.write_bytes(zipped({"a.npy": npy((1,) * 33, b"\0")}, zipfile.ZIP_DEFLATED))


def high_rank_of_strings_in_a_checkpoint(path):
    stored = INDEX_MESSAGES["Stored"](dtype=7, shape={"dim": [{"size": 2**62}] * 100_000})
    path.write_bytes(table([(b"z", block([(b"", b"\x08\x01"), (b"words", stored.SerializeToString())]))]))


def negative_sizes_in_a_compressed_npz(path):
    path.write_bytes(zipped({"a.npy": npy((-1, -1), b"\0")}, zipfile.ZIP_DEFLATED))


def member_larger_than_it_can_be(path):
    data = bytearray(zipped({"a.npy": npy((3 << 30,))}, zipfile.ZIP_DEFLATED))
    struct.pack_into("<I", data, data.rfind(b"PK\1\2") + 24, (3 << 30) + 128)
    path.write_bytes(data)


def members_that_share_their_bytes(path):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.npy", npy((1 << 20,), bytes(1 << 20)))
        archive.filelist *= 5000


def member_in_bzip2(path):
    path.write_bytes(zipped({"a.npy": npy((1,), b"\0")}, zipfile.ZIP_BZIP2))


def slices_on_no_grid(path):
    boxes = [[(int(axis == n), 1) for axis in range(32)] for n in range(32)]
    keys = [b"\0v\0\1\1\x20" + bytes(0x80 + number for span in box for number in span) for box in boxes]

    def add_whole(index):
        extents = [{"extent": [{"start": start, "length": length} for start, length in box]} for box in boxes]
        index[b"v"] = INDEX_MESSAGES["Stored"](dtype=4, shape={"dim": [{"size": 2}] * 32}, slices=extents)

    write_bundle(path, dict.fromkeys(keys, np.zeros([1] * 32, np.uint8)), edit=add_whole)


def one_long_name_listed_many_times(path):
    mmrt.save(path, dict.fromkeys(["n" * 1_000_000, *map(str, range(5000))], np.zeros(0)), fsync=False)
    data, start = bytearray(path.read_bytes()), mmrt.open(path).index.offset
    data[start : start + 40 * 5001] = data[start : start + 40] * 5001
    path.write_bytes(sealed(bytes(data)))


CAUSES = {
    long_safetensors_header: "ResourceExhaustedError.*limit of 100,000,000 bytes",
    long_index_of_shards: "ResourceExhaustedError.*limit of 100,000,000 bytes",
    long_index_of_a_checkpoint: "ResourceExhaustedError.*limit of 100,000,000 bytes",
    long_list_of_members: "ResourceExhaustedError.*limit of 100,000,000 bytes",
    keys_that_unpack_past_the_limit: "ResourceExhaustedError.*limit of 100,000,000 bytes",
    long_directory: "DataLossError.*limit of 100,000,000 bytes",
    long_npy_header: "DataLossError.*header",
    deep_json: "DataLossError.*(recursion|Stack overflow)",  # as Python words it, before 3.14 and since
    high_rank_in_safetensors: "DataLossError.*more than 32 axes",
    high_rank_in_a_compressed_npz: "ResourceExhaustedError.*'a'.*limit of 32",
    high_rank_of_strings_in_a_checkpoint: "ResourceExhaustedError.*'words'.*limit of 32",
    negative_sizes_in_a_compressed_npz: r"DataLossError.*shape \[-1, -1\]",
    member_larger_than_it_can_be: "DataLossError.*cannot unpack to",
    members_that_share_their_bytes: "DataLossError.*overlap",
    member_in_bzip2: "UnimplementedError.*not with deflate",
    slices_on_no_grid: "DataLossError.*no grid",
    one_long_name_listed_many_times: "DataLossError.*entry 1 of its index",
}


@pytest.fixture(scope="module")
def refused(tmp_path_factory):
    return refusals(CAUSES, tmp_path_factory.mktemp("limits"))


@pytest.mark.parametrize("write", CAUSES)
def test_a_file_past_a_limit_is_refused_in_little_memory(refused, write):
    assert re.match(CAUSES[write], refused[write])


def test_the_most_that_deflate_can_compress_is_within_the_limit(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=9) as archive:
        archive.writestr("a.npy", npy((50_000_000,), bytes(50_000_000)))
    assert not mmrt.load(tmp_path / "a.npz")["a"].any()


def test_names_that_were_chosen_to_collide_are_refused(tmp_path):
    letters = np.random.default_rng(0).integers(33, 127, (8, 100_000), np.uint8)
    state = np.full(100_000, 0xCBF29CE484222325, np.uint64)
    for row in letters:
        state = (state ^ row) * np.uint64(0x100000001B3)
    close = letters.T[(state ^ state >> np.uint64(32)) % np.uint64(4096) < 64][:1200]
    with pytest.raises(errors.ResourceExhaustedError, match="hashes that collide"):
        mmrt.save(tmp_path / "a", {name.tobytes().decode(): np.zeros(0) for name in close})


@pytest.mark.parametrize("format", ["mmrt", "safetensors"])
def test_a_quantization_cannot_nest_past_the_limit(tmp_path, format):
    deep = {"type": json.loads("[" * 100 + "]" * 100)}
    mmrt.save(tmp_path / "mmrt", {"w": mmrt.Tensor(mmrt.MemoryAllocation(b"1"), np.uint8, [1], 0, deep)})
    write_safetensors(tmp_path / "safetensors", {"w": np.ones(1)}, {"mmrt.quantization/w": json.dumps(deep)})
    with pytest.raises(errors.ResourceExhaustedError, match=r"'w' nests.*limit of 100"):
        mmrt.open(tmp_path / format)["w"]


def test_verify_does_not_read_the_file_again_for_each_entry(tmp_path):
    mmrt.save(path := tmp_path / "a.mmrt", {str(number): np.full(64, number, np.uint8) for number in range(9)})
    data, start = bytearray(path.read_bytes()), mmrt.open(path).index.offset
    for number in range(9):
        offset, _, _, record = struct.unpack_from("<4Q", data, entry := start + 40 * number)
        for place in (entry + 8, start + record):  # its length and its shape
            struct.pack_into("<Q", data, place, start - offset)
    with pytest.raises(errors.DataLossError, match="overlap"):
        mmrt.open(sealed(bytes(data))).verify()


def test_a_packages_metadata_is_strings(tmp_path):
    mmrt.save(path := tmp_path / "a.mmrt", {}, {"step": "9"})
    with pytest.raises(errors.DataLossError, match="its metadata is corrupt"):
        assert mmrt.open(sealed(path.read_bytes().replace(b'"9"', b"[9]"))).metadata
