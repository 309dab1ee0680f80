"""Edges and errors of the ops on images, audio, strings and tables. tests/external compares them with TensorFlow."""

import sys

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.ops._png_files import png_file
from mmrt.ops.registry import find

IMAGE = np.arange(4, dtype=np.float32).reshape(1, 2, 2, 1)
BOXES = np.float32([[0, 0, 1, 1], [1, 1, 0, 0], [2, 2, 2, 2], [2, 2, 2, 2]])
WAV = b"RIFF\0\0\0\0WAVEfmt \x10\0\0\0\1\0\1\0\x08\0\0\0\x10\0\0\0\2\0\x10\0data\4\0\0\0\0\x80\0\x40"
STRING = np.dtype(object)


def text(value):
    return np.array(value, object)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "expected"),
    [
        ("NonMaxSuppressionV2", [BOXES, [1.0, 1.0, 1.0, 1.0], 9, 0.5], {}, np.int32([0, 2, 3])),
        ("NonMaxSuppressionV2", [BOXES, [np.nan, 1.0, -np.inf, 2.0], 9, 0.5], {}, np.int32([3, 1])),
        ("ResizeBilinear", [np.full((1, 3, 2, 3), 255, "u1"), [7, 9]], {}, np.full((1, 7, 9, 3), 255, "f")),
        ("ResizeBilinear", [IMAGE[:0], [3, 3]], {}, np.zeros((0, 3, 3, 1), "f")),
        ("ResizeBicubic", [IMAGE[..., :0], [3, 3]], {}, np.zeros((1, 3, 3, 0), "f")),
        (
            "CropAndResize",
            [IMAGE, [[0.0, 0.5, 1e30, np.nan], [0.5, 0.5, 0.5, 2.0]], [0, 0], [1, 2]],
            {"extrapolation_value": 9.0},
            np.float32([9, 9, 1.5, 9]).reshape(2, 1, 2, 1),
        ),
        ("DecodeWav", [text(WAV)], {"desired_samples": 3}, np.float32([[-1], [0.5], [0]])),
        ("AudioSpectrogram", [IMAGE[0, 0]], {"window_size": 5, "stride": 1}, np.zeros((1, 0, 5), "f")),
        ("Mfcc", [np.ones((1, 1, 9), "f"), 4000], {}, np.zeros((1, 1, 13), "f")),
        ("StringToHashBucketFast", [text([b""])], {"num_buckets": 2**62}, np.int64([0x1AE16A3B2F90404F])),
        ("StringJoin", [text([b"a\0", b""]), text(b"\0")], {}, text([b"a\0\0", b"\0"])),
    ],
)
def test_an_edge_gives_tensorflows_value(run, op, inputs, attrs, expected):
    np.testing.assert_array_equal(run(op, *inputs, **attrs), expected, strict=True)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "cause"),
    [
        ("CropAndResize", [IMAGE, BOXES[:1], [1], [2, 2]], {}, r"index 1 is not in \[0, 1\)"),
        ("ResizeArea", [IMAGE, [0, 2]], {}, "cannot take the size"),
        ("NonMaxSuppressionV2", [BOXES, [1.0], 9, 0.5], {}, "do not match"),
        ("NonMaxSuppressionV2", [BOXES, BOXES[0], 9, 1.5], {}, "iou_threshold"),
        ("DecodeWav", [text(WAV[:-1])], {}, "ends inside its samples"),
        ("DecodeWav", [text(WAV.replace(b"\x10\0data", b"\x08\0data"))], {}, "16-bit"),
        ("DecodeImage", [text(b"II*\0")], {}, "not a JPEG or PNG"),
        ("DecodeBase64", [text(b"YW+/")], {}, "web-safe"),
        ("DecodeRaw", [text([b"ab", b"abcd"])], {"out_type": np.int16}, "one length"),
        ("StringToNumber", [text(b"1_0")], {}, "not a valid float32"),
        ("StringToNumber", [text(b"2147483648")], {"out_type": np.int32}, "not a valid int32"),
        ("Substr", [text(b"ab"), 3, 1], {}, "out of range"),
        ("SparseToDense", [[[0, 2]], [2, 2], 1, 0], {}, r"index 2 is not in \[0, 2\)"),
        ("SparseToDense", [[1, 0], [2], 1, 0], {}, "out of order"),
    ],
)
def test_bad_input_is_an_error_that_names_the_node(run, op, inputs, attrs, cause):
    with pytest.raises(errors.InvalidArgumentError, match=rf"\({op}\): .*{cause}"):
        run(op, *inputs, **attrs)


def test_a_missing_extra_is_named(run, monkeypatch):
    for module in ("re2", "PIL.Image"):
        monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(errors.UnimplementedError, match=r"image extra.*pip install pillow"):
        run("DecodePng", text(png_file(np.zeros((1, 1, 1), "u1"), 0)))
    with pytest.raises(errors.UnimplementedError, match=r"regex extra.*pip install google-re2"):
        run("StaticRegexReplace", text(b"a"), pattern="absent$", rewrite="")
    assert run("StaticRegexReplace", text(b"a, [b]!"), pattern=r"[!,\[\]]", rewrite="") == b"a b"


def test_a_malformed_example_is_refused():
    parse = find("ParseSingleExample").factory(
        num_sparse=0, sparse_keys=(), dense_keys=("x",), sparse_types=(), dense_shapes=((),), Tdense=()
    )
    x_is_7 = b"\x0a\x0c\x0a\x0a\x0a\x01x\x12\x05\x1a\x03\x0a\x01\x07"
    assert parse(text(x_is_7), np.int64([])) == [7]
    for data, default, cause in [
        (x_is_7[:-1], np.int64([]), "not a serialised"),
        (x_is_7, np.float32([]), "should be a float_list"),
        (b"", np.int64([]), "is required"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            parse(text(data), default)


def test_a_table_is_shared_by_name_within_one_session_only(tmp_path):
    g, types = Builder(), {"key_dtype": STRING, "value_dtype": np.int64}
    named = g.HashTableV2(name="words", use_node_name_sharing=True, **types)
    fill = g.InitializeTableV2(named, text([b"a"]), np.int64([4]))
    shared, private = (
        g.LookupTableFindV2(g.HashTableV2(**types, **sharing), text([b"a", b"b"]), np.int64(-1))
        for sharing in ({"shared_name": "words"}, {})
    )
    path = g.save(tmp_path / "g.pb")
    first, second = mmrt.Session(path), mmrt.Session(path)
    first.run(fill)
    assert first.run(shared).tolist() == [4, -1]
    for session, fetch in ((first, private), (second, shared)):
        with pytest.raises(errors.FailedPreconditionError, match="not initialised"):
            session.run(fetch)


def test_read_file_reads_only_assets():
    assert find("ReadFile").factory(assets={b"name": b"stored"}.get)(text(b"name")) == b"stored"


def test_printing_goes_to_a_stream_and_never_to_a_file(run, capsys, tmp_path):
    run("PrintV2", text(b"caf\xc3\xa9\xff"), output_stream="stdout", end="!")
    assert run("Print", 1, [1.5, 2.0, 3.0], message="x: ", summarize=2) == 1
    assert capsys.readouterr() == ("café\\xff!", "x: [1.5 2...]\n")
    with pytest.raises(errors.UnimplementedError, match="output_stream"):
        run("PrintV2", text(b""), output_stream=f"file://{tmp_path}/log")


@pytest.mark.parametrize("spacing", [1, 1000], ids=["dense", "sparse"])
def test_a_table_of_integers_gives_the_default_for_every_other_key(start, spacing):
    g, words = Builder(), np.array([b"zero\0", b"two"], object)
    table = g.HashTableV2(key_dtype=np.int64, value_dtype=object)
    g.LookupTableImportV2(table, np.int64([0, 2 * spacing]), words, name="init")
    g.LookupTableFindV2(table, g.input("x", None, np.int64), np.array(b"?", object), name="y")
    session, keys = start(g), [0, 2 * spacing, 1, -1, -2, 2 * spacing + 1, 2**63 - 1, -(2**63)]
    session.run("init")
    assert session.run("y", {"x": keys}).tolist() == [*words, *[b"?"] * 6]
    assert session.run("y", {"x": 0}) == b"zero\0"
