"""GGUF files of plain tensors, which need no library: whole, or split into parts."""

import json
import struct
import sys

import numpy as np
import pytest

import mmrt
from mmrt import errors
from tests.support import assert_same, is_mapped_from

TENSORS = {f"t{number}": np.full((2, 8), number, np.float32) for number in range(6)}


def text(string):
    return struct.pack("<Q", len(string.encode())) + string.encode()


def gguf(tensors, values=(), kind=0, version=3):
    """`values` are whole numbers or lists of strings, and each tensor has a multiple of 32 bytes."""
    head = struct.pack("<4sIQQ", b"GGUF", version, len(tensors), len(values))
    for key, value in dict(values).items():
        is_list = isinstance(value, list)
        head += text(key) + (struct.pack("<IIQ", 9, 8, len(value)) if is_list else struct.pack("<Ii", 5, value))
        head += b"".join(map(text, value)) if is_list else b""
    data = b""
    for name, array in tensors.items():
        head += text(name) + struct.pack(f"<I{array.ndim}QIQ", array.ndim, *array.shape[::-1], kind, len(data))
        data += array.tobytes()
    return head + bytes(-len(head) % 32) + data


def part(number, names, total=6):
    values = {"split.no": number, "split.count": 3, "split.tensors.count": total}
    return gguf({name: TENSORS[name] for name in names}, values | ({} if number else {"words": ["a", "é"]}))


@pytest.fixture
def parts(tmp_path):
    (folder := tmp_path / "model").mkdir()
    paths = [folder / f"my [1].q-{number:05}-of-00003.gguf" for number in (1, 2, 3)]
    for number, names in enumerate([[], ["t0", "t1", "t2", "t3"], ["t4", "t5"]]):
        paths[number].write_bytes(part(number, names))
    return paths


def test_any_part_or_the_folder_gives_the_whole_model(parts, tmp_path):
    for source in (*parts, parts[0].parent):
        mmrt.convert(source, tmp_path / "out")
        for package in (mmrt.open(source), mmrt.open(tmp_path / "out"), mmrt.open(source, stage=tmp_path / "stage")):
            assert_same(package.arrays(), TENSORS)
            assert list(package) == list(TENSORS) and package.metadata == {"words": json.dumps(["a", "é"])}
    assert is_mapped_from(mmrt.open(parts[0])["t5"], parts[2])


@pytest.mark.parametrize(
    ("content", "error", "cause"),
    [
        (None, errors.NotFoundError, "Was all of the model copied"),
        (part(1, ["t4", "t5"]), errors.DataLossError, "not part 3 of the same model"),
        (part(2, ["t4", "t5"], total=7), errors.DataLossError, "not part 3 of the same model"),
        (gguf(TENSORS), errors.DataLossError, "not part 3 of the same model"),
        (part(2, ["t4", "t0"]), errors.DataLossError, "'t0', which the model already has"),
        (part(2, ["t4", "t5"])[:-1], errors.DataLossError, "truncated"),
        (part(2, ["t4", "t5"])[:40], errors.DataLossError, "truncated"),
        (b"version https://git-lfs.github.com/spec/v1", errors.DataLossError, "git lfs pull"),
    ],
    ids=range(8),
)
def test_a_part_that_is_missing_or_wrong_is_named(parts, content, error, cause):
    parts[2].unlink() if content is None else parts[2].write_bytes(content)
    for source in (parts[1], parts[1].parent):
        with pytest.raises(error, match=rf"00003-of-00003\.gguf.*{cause}"):
            mmrt.open(source)


def test_parts_that_lack_a_tensor_are_refused(parts):
    parts[2].write_bytes(part(2, ["t4"]))
    with pytest.raises(errors.DataLossError, match="5 tensors, not 6"):
        mmrt.open(parts[0])


def test_a_part_is_never_taken_for_the_model(parts):
    for source in (parts[1].read_bytes(), parts[1].rename(parts[1].with_name("renamed.gguf"))):
        with pytest.raises(errors.FailedPreconditionError, match="part 2 of 3"):
            mmrt.open(source)
    with pytest.raises(errors.InvalidArgumentError, match="more than one model"):
        mmrt.open(parts[0].parent)


def test_parts_that_were_merged_are_one_file():
    assert_same(mmrt.load(gguf(TENSORS, {"split.count": 0, "split.tensors.count": 6})), TENSORS)


def test_a_vocabulary_of_any_words_is_passed_over_and_then_decoded(rng):
    words = ["é" * size for size in rng.integers(0, 200, 300)]
    package = mmrt.open(whole := gguf(TENSORS, {"words": words, "after": -7}))
    assert_same(package.arrays(), TENSORS)
    assert package.metadata == {"words": json.dumps(words), "after": "-7"}
    for size in rng.integers(4, len(whole), 50):
        with pytest.raises(errors.DataLossError, match="truncated"):
            mmrt.open(whole[:size])


@pytest.mark.parametrize(("version", "remedy"), [(1, "Convert"), (4, "Upgrade")])
def test_another_version_is_not_called_damaged(version, remedy):
    with pytest.raises(errors.UnimplementedError, match=f"version {version}.*{remedy}"):
        mmrt.open(gguf(TENSORS, version=version))


def test_only_quantised_tensors_need_the_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "gguf", None)
    assert_same(mmrt.load(gguf(TENSORS)), TENSORS)
    with pytest.raises(errors.UnimplementedError, match="pip install gguf"):
        mmrt.open(gguf(TENSORS, kind=8))
