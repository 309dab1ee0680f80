import gc

import numpy as np
import pytest
from google.protobuf import text_format

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.formats.tensorflow.graphdef import graph_of
from tests.support import PREFIX, assert_close, dense_model, flip_bit, immutable, mappings, write_tensorflow_package

G, ANSWER = dense_model()
X = np.ones((2, 64), np.float32)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.mmrt"


@pytest.fixture
def source(tmp_path):
    return G.save(tmp_path / "frozen.pb")


def ops_of(path):
    return {node.name: node.op for node in graph_of(mmrt.open(path)).node}


@pytest.mark.parametrize(("min_bytes", "mapped"), [(800, ["w1", "b1", "w2"]), (801, ["w1", "w2"]), (51_200, ["w1"])])
def test_the_threshold_counts_bytes_and_includes_its_own_size(source, out, min_bytes, mapped):
    report, package = mmrt.convert(source, out, min_bytes=min_bytes), mmrt.open(out)
    assert list(package) == mapped == [name for name, op in ops_of(out).items() if op == "ImmutableConst"]
    assert report.mapped_bytes == sum(tensor.nbytes for tensor in package.values())
    assert report.mapped_bytes + report.inline_bytes == 51_200 + 800 + 38_400
    assert all(np.array_equal(package[name], mmrt.load(source)[name]) for name in mapped)
    package.verify()


def test_nothing_stays_mapped_after_a_conversion(source, out):
    gc.disable()
    try:
        mmrt.convert(source, out)
        assert not mappings(source)
    finally:
        gc.enable()


def test_a_conversion_that_maps_nothing_says_why(source, out):
    text = str(mmrt.convert(source, out, min_bytes=10**6))
    assert "0 bytes  0 tensors" in text and "90.4 kB  3 constants under the threshold of 1000000 bytes" in text
    assert_close(mmrt.Session(out).run("y", {"x": X}), ANSWER(X))


def test_a_large_string_constant_stays_inline(tmp_path, out):
    g, words = Builder(), np.array([b"\xff\0" * 10_000, b""], object)
    g.const(words, "alphabet")
    report = mmrt.convert(g.save(tmp_path / "g.pb"), out)
    assert ops_of(out) == {"alphabet": "Const"} and report.inline_bytes == 20_000 and "dtype string" in str(report)
    assert mmrt.Session(out).run("alphabet").tolist() == words.tolist()


def test_layouts_are_reported_and_optional(source, out):
    for layouts in (True, False):
        report = mmrt.convert(source, out, layouts=layouts)
        assert (report.layout_bytes > 80_000) == layouts and report.file_bytes == out.stat().st_size
        assert report.file_bytes - report.layout_bytes - report.program_bytes < 95_000 and report.program_bytes < 5000
        assert_close(mmrt.Session(out).run("y", {"x": X}), ANSWER(X))


def test_pruning_keeps_only_what_the_outputs_need(source, out):
    mmrt.convert(source, out, outputs=["hidden:0"])
    assert list(mmrt.open(out)) == ["w1"] and "y" not in ops_of(out) and mmrt.Session(out).outputs == ["hidden:0"]
    with pytest.raises(errors.NotFoundError, match="'logits'"):
        mmrt.convert(source, out, outputs=["logits"])
    assert mmrt.Session(out).run("hidden", {"x": X}).shape == (2, 200)


def test_every_missing_op_is_reported_at_once(tmp_path, out):
    g = Builder()
    g.Qr(g.Svd(g.Svd(g.Relu(g.input("x", []), name="relu"), name="first")), name="last")
    report = mmrt.convert(g.save(tmp_path / "g.pb"), out)
    assert report.missing_ops == {"Svd": "first", "Qr": "last"} and "2 ops that mmrt lacks" in str(report)
    assert mmrt.convert(tmp_path / "g.pb", out, outputs=["relu"]).missing_ops == {}


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.encode(),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.replace("\n", "\r\n").encode(),
        lambda text: f"\n# un modèle\n\n{text}".replace("\n", "\r").encode(),
    ],
)
def test_a_text_graph_converts_to_the_same_bytes_whatever_its_name(source, tmp_path, out, save):
    (tmp_path / "text.pb").write_bytes(save(text_format.MessageToString(G.graph)))
    mmrt.convert(tmp_path / "text.pb", out)
    mmrt.convert(source, tmp_path / "binary")
    assert out.read_bytes() == (tmp_path / "binary").read_bytes()


def test_converting_again_even_in_place_changes_nothing(source, out):
    mmrt.convert(source, out)
    first = out.read_bytes()
    mmrt.convert(out, out)
    assert out.read_bytes() == first


def test_a_damaged_package_is_not_given_fresh_checksums(model, out):
    flip_bit(model, mmrt.open(model)["w2"].offset)
    with pytest.raises(errors.DataLossError, match="'w2'"):
        mmrt.convert(model, out)
    assert not out.exists()


def test_a_tensorflow_package_converts_with_its_shared_and_empty_regions(tmp_path, out):
    g, w = Builder(), np.arange(4, dtype=np.float32)
    for name, shape in [("a", [4]), ("b", [2, 2]), ("c", [4]), ("none", [0, 3])]:
        immutable(g, PREFIX + "w", shape, name=name)
    mmrt.convert(write_tensorflow_package(tmp_path / "p.pbmm", {"w": w}, g, 32, False), out)
    got = mmrt.Session(out).run(["a", "b", "c", "none"])
    assert [array.tolist() for array in got] == [[0, 1, 2, 3], [[0, 1], [2, 3]], [0, 1, 2, 3], []]


@pytest.mark.parametrize(
    ("dtype", "values", "expected"),
    [
        ("DT_FLOAT", "float_val: [1, 2.5]", [1, 2.5, 2.5]),
        ("DT_DOUBLE", "", [0, 0, 0]),
        ("DT_HALF", "half_val: 15360", [1, 1, 1]),
        ("DT_INT8", "int_val: [-1, 2, 3]", [-1, 2, 3]),
        ("DT_UINT64", "uint64_val: 18446744073709551615", [2**64 - 1] * 3),
        ("DT_BOOL", "bool_val: [true, false]", [True, False, False]),
        ("DT_COMPLEX64", "scomplex_val: [1, 2]", [1 + 2j] * 3),
        ("DT_STRING", 'string_val: ["a", "b"]', [b"a", b"b", b"b"]),
        ("DT_STRING", r'tensor_content: "\001\000\002abc"', [b"a", b"", b"bc"]),
    ],
)
def test_every_spelling_of_a_constant_is_decoded(tmp_path, out, dtype, values, expected):
    (tmp_path / "g").write_text(f"""node {{ name: "c" op: "Const" attr {{ key: "dtype" value {{ type: {dtype} }} }}
        attr {{ key: "value" value {{
            tensor {{ dtype: {dtype} tensor_shape {{ dim {{ size: 3 }} }} {values} }} }} }} }}""")
    mmrt.convert(tmp_path / "g", out, min_bytes=1)
    assert mmrt.Session(out).run("c").tolist() == expected


def test_a_huge_fill_is_left_to_run_time(tmp_path, out):
    g = Builder()
    g.Fill([100_000, 100_000], 1.0)
    assert mmrt.convert(g.save(tmp_path / "g.pb"), out).file_bytes < 2000
