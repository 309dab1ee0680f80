"""Reading TensorFlow's checkpoints."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.formats.bundle import array_of
from mmrt.formats.tensorflow.checkpoint import INDEX_MESSAGES
from tests.support import assert_same, flip_bit, is_mapped_from, python
from tests.support.saved_models import block, table, varint, write_bundle

NUMBERS = {
    "layer/w": np.arange(12, dtype="f4").reshape(3, 4),
    "layer/é": np.arange(4).astype(ml_dtypes.bfloat16),
    "none": np.zeros((0, 3), "f8"),
    "flag": np.array(True),
    "step": np.array(7),
    "wave": np.array([1 + 2j], "c8"),
}
WORDS = np.array([[b"", b"a\0"], [b"\xff" * 300, b"z"]], object)
SHARD = "model.data-00000-of-00001"
LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n"


@pytest.fixture
def prefix(tmp_path):
    return write_bundle(tmp_path / "run/model", NUMBERS)


@pytest.mark.parametrize("options", [{}, {"shards": 9}, {"compress": True}, {"order": "big"}], ids=str)
def test_a_checkpoint_gives_its_tensors_and_survives_conversion(tmp_path, options):
    strings = {"words": WORDS, "no words": WORDS[:0], "word": np.array(b"one", object)}
    prefix = write_bundle(tmp_path / "model", NUMBERS | strings, **options)
    mmrt.convert(prefix, tmp_path / "model.mmrt")
    for source in (prefix, tmp_path / "model.mmrt"):
        arrays = {name: array_of(tensor) for name, tensor in mmrt.open(source).items()}
        for name, want in strings.items():
            got = arrays.pop(name)
            assert (got.shape, got.tolist()) == (want.shape, want.tolist())
        assert_same(arrays, NUMBERS)


def test_only_what_is_misaligned_is_copied(prefix):
    package = mmrt.open(prefix)
    assert is_mapped_from(package["layer/w"], prefix.with_name(SHARD))
    assert [name for name, tensor in package.items() if tensor.copied] == ["step", "wave"]


def test_any_file_of_a_checkpoint_or_its_folder_opens_it(prefix, monkeypatch):
    monkeypatch.chdir(prefix.parent)
    Path("._model.index").write_bytes(b"\0\5\x16\7")
    for source in (prefix, "model", "model.index", SHARD, "."):
        assert_same(mmrt.load(source), NUMBERS)


@pytest.mark.parametrize("recorded", ["model", "/gone/run/model", r"C:\\runs\\model", "../other/model"])
def test_the_state_file_picks_a_checkpoint_in_its_own_folder(prefix, recorded):
    for other in ("newer", "../other/model"):
        write_bundle(prefix.parent / other, {"other": 1})
    with pytest.raises(errors.InvalidArgumentError, match=r"more than one.*model\.index.*newer\.index"):
        mmrt.open(prefix.parent)
    text = f'model_checkpoint_path: "{recorded}"\nall_model_checkpoint_paths: "newer"\n'
    (state := prefix.with_name("checkpoint")).write_text(text, "utf-8-sig", newline="\r\n")
    for source in (state, prefix.parent):
        assert_same(mmrt.load(source), NUMBERS)


@pytest.mark.parametrize(
    ("name", "content", "source", "error", "cause"),
    [
        (SHARD, None, "model", errors.NotFoundError, f"needs {SHARD} beside it"),
        (SHARD, b"", "model", errors.DataLossError, "truncated: it has 0 bytes"),
        (SHARD, b"abc", "model", errors.DataLossError, "truncated: it has 3 bytes"),
        (SHARD, LFS * 3, "model", errors.DataLossError, f"{SHARD} is a Git LFS pointer"),
        ("model.index", LFS, SHARD, errors.DataLossError, "index is a Git LFS pointer"),
        ("model.index", None, SHARD, errors.NotFoundError, r"needs the checkpoint model\.index"),
        ("model.index", None, ".", errors.NotFoundError, "not their index"),
        ("model.index", slice(-9), "model", errors.DataLossError, "index of a TensorFlow checkpoint.*truncated"),
        ("checkpoint", b'model_checkpoint_path: "gone"', ".", errors.NotFoundError, r"gone\.index.*only model\.index"),
        ("checkpoint", b'model_checkpoint_path: "mod', ".", errors.DataLossError, "truncated or damaged"),
        ("old", table([(b"", block([(b"", b"\n\0")]))]), "old", errors.UnimplementedError, "version 1.*save it again"),
        ("model.h5", b"\x89HDF\r\n\x1a\n" + bytes(99), "model.h5", errors.UnimplementedError, r"model\.export"),
    ],
)
def test_what_is_wrong_with_a_checkpoint_is_named(prefix, name, content, source, error, cause):
    path = prefix.with_name(name)
    if content is None:
        path.unlink()
    else:
        path.write_bytes(path.read_bytes()[content] if isinstance(content, slice) else content)
    with pytest.raises(error, match=cause):
        mmrt.open(prefix.parent / source)


def test_an_index_in_memory_asks_for_its_path(prefix):
    with pytest.raises(errors.FailedPreconditionError, match="open it by its path"):
        mmrt.open(Path(f"{prefix}.index").read_bytes())


def test_every_damaged_byte_of_a_shard_is_blamed_on_its_tensor(tmp_path):
    prefix = write_bundle(tmp_path / "model", {"w": np.ones(3, "f4"), "words": WORDS})
    for offset in range((shard := tmp_path / SHARD).stat().st_size):
        flip_bit(shard, offset)
        with pytest.raises(
            errors.DataLossError, match=f"{SHARD} is damaged: tensor '{'w' if offset < 12 else 'words'}'"
        ):
            mmrt.open(prefix).verify()
        flip_bit(shard, offset)


def sliced(tmp_path, whole, boxes, **options):
    """Write `whole` as the slices `boxes`, each a start and a length per axis. All numbers are below 64."""
    keys = [b"\0v\0\1\1\2" + bytes(0x80 + number for span in box for number in span) for box in boxes]
    parts = [whole[tuple(slice(start, start + length) for start, length in box)] for box in boxes]

    def add_whole(index):
        index[b"v"] = INDEX_MESSAGES["Stored"](
            dtype=index[keys[0]].dtype,
            shape={"dim": [{"size": size} for size in whole.shape]},
            slices=[{"extent": [{"start": start, "length": length} for start, length in box]} for box in boxes],
        )

    return mmrt.open(write_bundle(tmp_path / "model", dict(zip(keys, parts, strict=True)), edit=add_whole, **options))


@pytest.mark.parametrize(
    ("boxes", "options", "mapped"),
    [
        ([[(0, 1), (0, 4)], [(1, 2), (0, 4)]], {}, True),
        ([[(0, 1), (0, 4)], [(1, 2), (0, 4)]], {"shards": 2}, False),
        ([[(1, 2), (0, 4)], [(0, 1), (0, 4)]], {}, False),
        ([[(0, 3), (0, 1)], [(0, 1), (1, 3)], [(1, 2), (1, 3)]], {"order": "big"}, False),
    ],
)
def test_slices_are_assembled_under_the_full_name(tmp_path, boxes, options, mapped):
    package = sliced(tmp_path, NUMBERS["layer/w"], boxes, **options)
    package.verify()
    assert_same(package.arrays(), {"v": NUMBERS["layer/w"]})
    assert (package["v"].copied is None) == mapped


@pytest.mark.parametrize("boxes", [[[(0, 2), (0, 4)]], [[(0, 2), (0, 4)], [(1, 1), (0, 4)]]])
def test_slices_that_leave_a_hole_are_never_read(tmp_path, boxes):
    with pytest.raises(errors.UnimplementedError, match="only a part"):
        sliced(tmp_path, NUMBERS["layer/w"], boxes)["v"]


@pytest.mark.parametrize(
    ("field", "value", "cause"),
    [("offset", 0, "overlap"), ("offset", -8, "overlap"), ("size", 4, "do not fit"), ("shard_id", 5, "00005-of")],
)
def test_an_index_that_contradicts_itself_is_refused(tmp_path, field, value, cause):
    prefix = write_bundle(tmp_path / "model", NUMBERS, edit=lambda index: setattr(index[b"step"], field, value))
    with pytest.raises(errors.Error, match=cause):
        mmrt.open(prefix)


def test_keys_cannot_grow_past_the_size_of_their_file(tmp_path):
    first = block([(b"", b"\x08\x01"), (b"k" * 20_000, b"")])
    repeats = (varint(20_000) + b"\1\0x") * 5000
    (tmp_path / "model.index").write_bytes(table([(b"l", first[:-8] + repeats + first[-8:])]))
    with pytest.raises(errors.DataLossError, match="does not fit its block"):
        mmrt.open(tmp_path / "model")


def test_random_damage_to_an_index_gives_the_same_tensors_or_a_typed_error(prefix, rng):
    whole = (index := Path(f"{prefix}.index")).read_bytes()
    for size in range(1, len(whole)):
        index.write_bytes(whole[:size])
        with pytest.raises(errors.DataLossError):
            mmrt.open(prefix)
    refused = 0
    for offset in range(len(whole)):
        index.write_bytes(whole[:offset] + bytes([whole[offset] ^ 1 << rng.integers(8)]) + whole[offset + 1 :])
        try:
            assert_same(mmrt.load(prefix), NUMBERS)
        except errors.DataLossError:
            refused += 1
    assert refused > len(whole) - 60  # nothing reads the footer's padding, nor the empty block of extras


def test_damage_under_a_valid_checksum_gives_a_typed_error(tmp_path, rng):
    stored = {}
    prefix = write_bundle(tmp_path / "model", NUMBERS | {"words": WORDS}, edit=stored.update)
    whole, outcomes = block([(key, stored[key].SerializeToString()) for key in sorted(stored)]), set()
    for _ in range(1500):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] = rng.integers(256) if rng.random() < 0.5 else rng.integers(24)
        Path(f"{prefix}.index").write_bytes(table([(b"z", bytes(damaged))]))
        try:
            with mmrt.open(prefix) as package:
                outcomes.update(type(array_of(tensor)) for tensor in package.values())
                package.verify()
        except errors.Error as error:
            outcomes.add(type(error))
    assert {np.ndarray, errors.DataLossError} <= outcomes


@pytest.mark.parametrize("first", [np.ones(2, "f4"), np.array(True)], ids=["aligned", "misaligned"])
def test_converting_holds_one_tensor_at_a_time(tmp_path, first):
    prefix = write_bundle(tmp_path / "model", {"a": first} | {f"w{n}": np.full(1 << 20, n, "f4") for n in range(40)})
    script = """
        import sys
        from mmrt import convert
        peak = lambda: int(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
        before = peak()
        convert(sys.argv[1], sys.argv[1] + ".mmrt")
        print(peak() - before)
    """
    assert int(python(script, prefix).stdout) < 50_000  # kB, of 160 MB


def test_strings_are_decoded_without_protobuf(tmp_path):
    mmrt.convert(write_bundle(tmp_path / "model", {"words": WORDS}), tmp_path / "model.mmrt")
    script = """
        import mmrt, sys
        from mmrt.formats.bundle import array_of
        print(array_of(mmrt.open(sys.argv[1])["words"])[1, 1], "google.protobuf" in sys.modules)
    """
    assert python(script, tmp_path / "model.mmrt").stdout == "b'z' False\n"


@pytest.mark.parametrize("path", ["/trained/run/", "."], ids=["absolute", "relative"])
def test_a_checkpoint_that_was_saved_to_a_folder_has_an_empty_prefix(tmp_path, path):
    write_bundle(tmp_path / "run/x", NUMBERS)
    for file in list((tmp_path / "run").iterdir()):
        file.rename(file.with_name(file.name.removeprefix("x")))
    assert_same(mmrt.load(f"{tmp_path}/run/"), NUMBERS)
    (tmp_path / "run/checkpoint").write_text(f'model_checkpoint_path: "{path}"')
    for name in ("", ".index", "checkpoint", ".data-00000-of-00001"):
        assert_same(mmrt.load(f"{tmp_path}/run/{name}"), NUMBERS)
