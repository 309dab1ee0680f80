"""Edges and errors of the ops on records, sparse tensors and matrices. tests/external compares them with TensorFlow."""

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.ops._examples import columns
from mmrt.ops._hashes import Vocabulary
from tests.support import assert_close
from tests.support.examples import message

INDICES, VALUES, SHAPE = np.int64([[1, 0], [0, 2]]), np.float32([1, 2]), np.int64([2, 3])
SPARSE, NO_DEFAULT = [INDICES, VALUES, SHAPE], np.float32([])


def text(value):
    return np.array(value, object)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "cause"),
    [
        ("DecodeCSV", [text([b"1", b"1,2"]), NO_DEFAULT], {}, "record 1 has 2 fields, but needs 1"),
        ("DecodeCSV", [text(b"1,"), NO_DEFAULT, NO_DEFAULT], {}, "field 1 of record 0: it is required"),
        ("DecodeCSV", [text(b"x"), NO_DEFAULT], {}, "field 0 of record 0: b'x' is not a valid float32"),
        ("DecodeCSV", [text(b'"1'), NO_DEFAULT], {}, "does not end"),
        ("DecodeCSV", [text(b'"1"2'), NO_DEFAULT], {}, "must be doubled"),
        ("DecodeCSV", [text(b"1\n"), NO_DEFAULT], {}, "must be quoted"),
        ("MatrixInverse", [np.ones((2, 2), "f")], {}, "not invertible"),
        ("MatrixSolve", [np.eye(2, dtype="f"), np.ones((3, 1), "f")], {}, "do not suit"),
        ("MatrixTriangularSolve", [np.zeros((2, 2), "f"), np.ones((2, 1), "f")], {}, "not invertible"),
        ("Cholesky", [np.ones((2, 3), "f")], {}, "square"),
        ("SparseReorder", [INDICES, VALUES[:1], SHAPE], {}, "not a sparse tensor"),
        ("SparseSoftmax", [-INDICES, VALUES, SHAPE], {}, r"index -1 is not in \[0, 2\)"),
        ("SparseTensorDenseMatMul", [*SPARSE, np.ones((2, 2), "f")], {}, "cannot multiply"),
        ("SparseTensorDenseMatMul", [INDICES + 1, VALUES, SHAPE, np.ones((3, 2), "f")], {}, "index 2 is not in"),
        ("SparseDenseCwiseMul", [*SPARSE, VALUES], {}, "does not broadcast"),
        ("SparseCrossV2", [*SPARSE[:1], text([b"a", b"b"]), SHAPE, text(b"")], {"N": 1}, "out of order"),
        ("SetSize", [INDICES, SHAPE, SHAPE], {}, "out of order"),
        ("DenseToDenseSetOperation", [INDICES, INDICES[:1]], {"set_operation": "union"}, "laid out as"),
        ("ParseTensor", [text(b"\xff")], {"out_type": np.float32}, "not a serialised tensor"),
    ],
)
def test_bad_input_is_an_error_that_names_the_node(run, op, inputs, attrs, cause):
    with pytest.raises(errors.InvalidArgumentError, match=rf"\({op}\): .*{cause}"):
        run(op, *inputs, **attrs)


def test_a_sparse_tensor_may_have_more_places_than_an_int64_counts(run):
    indices = np.int64([[2**61, 5], [2**61, 1], [3, 2**61]])
    assert (
        run("SparseReorder", indices, np.float32([1, 2, 3]), np.int64([2**62, 2**62])).tolist()
        == indices[::-1].tolist()
    )


def test_a_cross_too_large_to_count_is_refused(run):
    with pytest.raises(errors.ResourceExhaustedError):
        run("SparseCross", *[np.zeros((1, 256), "i8")] * 9, N=0, hashed_output=True, num_buckets=5, hash_key=1)


def test_features_are_read_as_they_were_written(rng):
    draws = {
        np.dtype(object): lambda count: [rng.bytes(rng.integers(200)) for _ in range(count)],
        np.dtype("f4"): lambda count: rng.random(count, np.float32).tolist(),
        np.dtype("i8"): lambda count: (rng.integers(-(2**63), 2**63, count) >> rng.integers(64)).tolist(),
    }
    kinds = {f"{dtype}{number}": dtype for dtype in draws for number in range(20)}
    batch = [{key: draws[kinds[key]](rng.integers(1, 40)) for key in kinds if rng.random() < 0.7} for _ in range(9)]
    for column in columns(tuple(map(message, batch)), [key.encode() for key in kinds], 1):
        values, lengths = column.ragged(kinds[column.name])
        rows = [features.get(column.name, []) for features in batch]
        assert (values.tolist(), lengths.tolist()) == ([value for row in rows for value in row], [*map(len, rows)])


def test_unpacked_numbers_are_read_and_the_last_of_two_features_counts():
    unpacked = b"\x0a\x0d\x0a\x0b\x0a\x01x\x12\x06\x1a\x04\x08\x05\x08\x06"
    (column,) = columns((message({"x": [1]}) + unpacked,), [b"x"], 1)
    assert column.ragged(np.dtype("i8"))[0].tolist() == [5, 6]


def test_a_message_that_is_cut_short_is_refused():
    whole = message({"x": [b"abc"], "y": [1.5], "z": [300]})
    for size in range(1, len(whole)):
        with pytest.raises(errors.InvalidArgumentError, match="not a serialised"):
            columns((whole[:size],), [b"x"], 1)


def test_a_vocabulary_finds_what_its_dict_has(rng):
    words = [rng.bytes(rng.integers(4)) for _ in range(600)]
    entries = {word: number for number, word in enumerate(words[:300])}
    found = Vocabulary(entries).find(text(words).reshape(2, -1), -7)
    assert found.shape == (2, 300) and found.ravel().tolist() == [entries.get(word, -7) for word in words]


@pytest.mark.parametrize("op", ["old", "old, unscaled", "training", "training, NCHW", "padded"])
def test_a_compound_op_runs_as_native_steps(tmp_path, rng, op):
    g, x = Builder(), rng.standard_normal((2, 4, 4, 4), np.float32) + 3
    terms, given, typed = list(rng.random((4, 4), np.float32) + 0.5), g.input("x", [2, 4, 4, 4]), {"T": np.float32}
    if op.startswith("old"):
        scaled = op == "old"
        y = g.BatchNormWithGlobalNormalization(
            given, *terms, variance_epsilon=0.1, scale_after_normalization=scaled, **typed
        )
        want = (x - terms[0]) / np.sqrt(terms[1] + 0.1) * (terms[3] if scaled else 1) + terms[2]
    elif op == "padded":
        paddings, filters = [[0, 0], [1, 1], [0, 0], [0, 0]], np.eye(4, dtype="f")[None, None]
        y = g.FusedPadConv2D(given, paddings, filters, mode="REFLECT", strides=[1] * 4, padding="VALID", **typed)
        want = np.pad(x, paddings, "reflect")
    else:
        layout, axes, shape = ("NCHW", (0, 2, 3), (4, 1, 1)) if "NCHW" in op else ("NHWC", (0, 1, 2), 4)
        y = g.FusedBatchNormV3(given, *terms[:2], NO_DEFAULT, NO_DEFAULT, epsilon=0.1, data_format=layout, **typed)
        want = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.1)
        want = want * terms[0].reshape(shape) + terms[1].reshape(shape)
    call = mmrt.Session(g.save(tmp_path / "graph.pb")).make_callable(y, [given])
    assert_close(call(x), want, 1e-5)
    assert all(is_native for *_, is_native in call.profile(x))
