import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from tests.support import dense_model, python, write_tensorflow_package

ENTRY_POINTS = [mmrt.open, mmrt.load, mmrt.Session, lambda path: mmrt.convert(path, path.with_name("out"))]


@pytest.mark.parametrize("use", ENTRY_POINTS)
@pytest.mark.parametrize(
    ("content", "error", "cause"),
    [
        (None, FileNotFoundError, "No such file"),
        (b"", errors.InvalidArgumentError, "empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", errors.DataLossError, "git lfs pull"),
        (b"\n<!DOCTYPE html><html>Not Found</html>", errors.DataLossError, "HTML"),
        (b"\xff\xd8\xff\xe0" + bytes(99), errors.DataLossError, "JPEG"),
        (b"\x08\x01\x12\x03abc", errors.DataLossError, "SavedModel"),
        (b"\x80\x04cos\nsystem\n", errors.UnimplementedError, "pickle"),
        (b'// edited\n{"weight_map": {}}', errors.DataLossError, "index of shards, but not plain JSON"),
        (b'{"error": "gone"}', errors.DataLossError, "JSON"),
        (b"PK\x03\x04" + bytes(99), errors.DataLossError, "zip file that is truncated"),
        (bytes(100), errors.DataLossError, "not a package, a TensorFlow graph or a file of weights"),
        (b'node { name: "x" opp: "Const" }', errors.DataLossError, "1:18.*opp"),
        ('node { name: "x" }'.encode("utf-16"), errors.DataLossError, "UTF-16"),
    ],
)
def test_a_file_that_is_not_a_model_is_named_for_what_it_is(tmp_path, use, content, error, cause):
    if content is not None:
        (tmp_path / "model.mmrt").write_bytes(content)
    with pytest.raises(error, match=rf"model\.mmrt.*{cause}") as caught:
        use(tmp_path / "model.mmrt")
    assert isinstance(caught.value, errors.Error) and not (tmp_path / "out").exists()


@pytest.mark.parametrize("use", ENTRY_POINTS)
def test_a_truncated_file_of_any_kind_says_so(model, tmp_path, use):
    package = write_tensorflow_package(tmp_path / "p.pbmm", {"w": np.zeros(100)}, dense_model()[0])
    for whole in (model, model.with_suffix(".pb"), package):
        data = whole.read_bytes()
        for size in (9, 500, len(data) // 2, len(data) - 1):
            (tmp_path / "cut").write_bytes(data[:size])
            with pytest.raises(errors.DataLossError, match="truncated"):
                use(tmp_path / "cut")


def test_an_object_that_is_not_a_file_is_named():
    with pytest.raises(errors.InvalidArgumentError, match=r"not a dict\. Save or export it"):
        mmrt.open({})


def dangling(g):
    g.Relu("absent")


def twice(g):
    g.const(1, "c"), g.const(2, "c")


def cycle(g):
    g.Neg(g.Relu("b", name="a"), name="b")
    g.Neg("b")


def short_constant(g):
    g.const([1, 2])
    g.graph.node[0].attr["value"].tensor.tensor_content = b"123"


def huge_constant(g):
    g.const([1])
    g.graph.node[0].attr["value"].tensor.tensor_shape.dim[0].size = 2**40


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (dangling, "'absent'"),
        (twice, "two nodes"),
        (cycle, "cycle"),
        (short_constant, "8 bytes"),
        (huge_constant, "limit"),
    ],
)
def test_a_malformed_graph_is_refused_at_load(tmp_path, spoil, cause):
    spoil(g := Builder())
    for use in ENTRY_POINTS[2:]:
        with pytest.raises(errors.Error, match=cause):
            use(g.save(tmp_path / "g.pb"))


def test_a_graph_with_random_damage_gives_an_answer_or_a_typed_error(tmp_path):
    g = Builder()
    y = g.Conv2D(
        g.input("x", [1, 5, 5, 2]), np.ones((2, 2, 2, 3), "f"), strides=[1, 2, 2, 1], padding="SAME", T=np.float32
    )
    y = g.MaxPool(g.Pad(y, [[0, 0], [1, 1], [1, 0], [0, 0]]), ksize=[1, 2, 2, 1], strides=[1] * 4, padding="VALID")
    g.Softmax(g.Reshape(g.Transpose(y, [0, 3, 1, 2]), [-1, 3]), name="y")
    code = """
        import mmrt, numpy as np, pathlib, resource, sys
        resource.setrlimit(resource.RLIMIT_AS, (2 << 30, 2 << 30))  # a damaged size may ask for any amount
        whole, rng, outcomes = pathlib.Path(sys.argv[1]).read_bytes(), np.random.default_rng(0), set()
        for _ in range(600):
            source = bytearray(whole)
            source[rng.integers(len(whole))] = rng.integers(20)
            try:
                if rng.random() < 0.2:
                    mmrt.convert(source, source := sys.argv[1] + ".mmrt")
                outcomes.add(type(mmrt.Session(source, 1).run("y", {"x": np.ones((1, 5, 5, 2))})).__name__)
            except mmrt.errors.Error as error:
                outcomes.add(type(error).__name__)
        print(*outcomes)
    """
    outcomes = python(code, g.save(tmp_path / "g.pb"), OPENBLAS_NUM_THREADS="1").stdout.split()
    assert {"ndarray", "DataLossError", "InvalidArgumentError"} <= set(outcomes)


def test_a_run_that_needs_more_than_the_machine_has_is_refused_at_once(start):
    g = Builder()
    y = g.Relu(g.BroadcastTo(g.input("x", []), [500_000, 1_000_000]))
    with pytest.raises(errors.ResourceExhaustedError, match="needs 2000000000000 bytes"):
        start(g).run(y, {"x": 1})
