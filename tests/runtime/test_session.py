import collections
import gc

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.graph.node import Shape
from mmrt.runtime import plan_store
from tests.support import assert_close, dense_model, flip_bit, mappings, python

G, ANSWER = dense_model()
X = np.random.default_rng(1).standard_normal((3, 64), np.float32)


def test_run_and_callables_answer_for_any_batch(start):
    session = start(G)
    predict = session.make_callable("y:0", ["x:0"])
    for batch in (1, 7, 0, 300, 1):
        x = np.resize(X, (batch, 64))
        for y in (predict(x), session.run("y", {"x": x})):
            assert y.dtype == np.float32
            assert_close(y, ANSWER(x))


def test_fetches_keep_their_structure(start):
    pair = collections.namedtuple("pair", "a b")
    got = start(G).run({"list": ["y", ("x",)], "pair": pair("x", "y:0"), "none": []}, {"x": X})
    assert (type(got["list"]), type(got["list"][1]), type(got["pair"]), got["none"]) == (list, tuple, pair, [])
    assert np.array_equal(got["pair"].a, X) and np.array_equal(got["pair"].b, got["list"][0])


def test_any_tensor_can_be_fed_or_fetched(start):
    session = start(G)
    w1, b1, w2 = session.run(["w1/read", "b1", "w2"])
    product, hidden = session.run(["product", "hidden"], {"x": X})
    assert_close(product, X @ w1)
    assert_close(hidden, np.maximum(X @ w1 + b1, 0))
    assert_close(session.run("y", {"hidden": np.ones((2, 200))}), np.ones((2, 200)) @ w2)
    assert_close(session.run("y", {"x": X, "w2": -w2}), -ANSWER(X))
    read, original = session.run(["product", "w1"], {"x": X, "w1/read": 0 * w1})
    assert not read.any() and np.array_equal(original, w1)
    assert_close(session.run("y", {"x": X}), ANSWER(X))


def test_feeding_a_constant_reaches_what_was_folded_from_it(start):
    g = Builder()
    g.Mul(g.input("x", []), g.Square(g.const(3.0, "c")), name="y")
    g.AddV2("y", g.PlaceholderWithDefault(1.0, name="offset", dtype=np.float32, shape=Shape([])), name="z")
    session = start(g)
    assert [session.run("z", {"x": 2, **more}) for more in ({}, {"c": 4}, {"offset": 0}, {})] == [19, 33, 18, 19]


def test_one_output_of_a_node_can_be_fed(start):
    g = Builder()
    g.Split(0, g.input("x", [4]), num_split=2, name="halves", T=np.float32)
    g.Sub("halves:0", "halves:1", name="y")
    assert start(g).run("y", {"x": [1, 2, 3, 4], "halves:1": [1, 1]}).tolist() == [0, 1]


def test_results_belong_to_the_caller(start):
    g = Builder()
    x = g.input("x", [2, 2])
    fetches = [
        x,
        g.Identity(x),
        g.Reshape(x, [4]),
        g.Relu(x),
        g.Shape(x),
        g.const([1.0] * 9),
        g.Cast(x, DstT=np.float32),
    ]
    call, fed = start(g).make_callable(fetches * 2, [x]), np.ones((2, 2), np.float32)
    results = call(fed)
    for number, result in enumerate(results):
        result[...] = -number
    assert all((result > 0).all() for result in call(fed)) and (fed == 1).all()
    assert all((result == -number).all() for number, result in enumerate(results))


def test_feeds_in_any_ordinary_form_give_the_clean_answer(model):
    session, unaligned = mmrt.Session(model), np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1).reshape(X.shape)
    tensor = mmrt.Tensor(mmrt.MemoryAllocation(X), np.float32, X.shape)
    forms = [
        X.tolist(),
        X.astype(float),
        np.asfortranarray(X),
        X.astype(">f4"),
        X.repeat(2, 1)[:, ::2],
        unaligned,
        tensor,
    ]
    for form in forms:
        assert np.array_equal(session.run("y", {"x": form}), session.run("y:0", {"x:0": X}))


def test_integers_are_fed_where_they_fit_and_strings_whole(start):
    g = Builder()
    g.input("small", None, np.uint8), g.input("text", None, "string")
    session = start(g)
    assert session.run("small", {"small": np.array([0, 255])}).dtype == np.uint8
    assert session.run("text", {"text": [["é", b"a\0"]]}).tolist() == [["é".encode(), b"a\0"]]
    for feeds, cause in [
        ({"small": [256]}, "256"),
        ({"small": -1}, "-1"),
        ({"small": 1.0}, "float64"),
        ({"text": 1}, "int"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            session.run(list(feeds), feeds)


@pytest.mark.parametrize(
    ("fetch", "feeds", "error", "cause"),
    [
        ("y", {}, errors.InvalidArgumentError, "'x'.*must be fed"),
        ("y", {"x": X[0]}, errors.InvalidArgumentError, r"'x' has shape \[64\], but needs \[\?, 64\]. Add a batch"),
        ("y", {"x": X[:, :5]}, errors.InvalidArgumentError, r"\[3, 5\], but needs \[\?, 64\]"),
        ("y", {"x": X * 1j}, errors.InvalidArgumentError, "dtype complex64, but needs float32"),
        ("y", {"x": None}, errors.InvalidArgumentError, "dtype object"),
        ("y", {"x": [[1], [1, 2]]}, errors.InvalidArgumentError, "cannot be read"),
        ("y", {"x": X, "x:0": X}, errors.InvalidArgumentError, "fed twice"),
        ("y", {"hidden": X}, errors.InvalidArgumentError, r"node 'y' \(MatMul\).*\[3, 64\] and \[200, 48\]"),
        ("y", [X], errors.InvalidArgumentError, "dict"),
        (3, {}, errors.InvalidArgumentError, "named by a str"),
        ("hiden:0", {"x": X}, errors.NotFoundError, "no node named 'hiden'. Did you mean 'hidden'"),
        ("y", {"input": X}, errors.NotFoundError, "no node named 'input'"),
        ("y:1", {"x": X}, errors.NotFoundError, "has 1 output"),
        ("y", {"x:1": X}, errors.NotFoundError, "x:1"),
    ],
)
def test_a_mistake_is_named_and_the_session_carries_on(start, fetch, feeds, error, cause):
    session = start(G)
    with pytest.raises(error, match=cause):
        session.run(fetch, feeds)
    assert_close(session.run("y", {"x": X}), ANSWER(X))


def test_missing_ops_are_listed_together_and_can_be_fed_past(start):
    g = Builder()
    g.Neg(g.PyFunc(g.Svd(g.Relu(g.input("x", []), name="early"), name="pca"), name="hook"), name="y")
    session = start(g)
    with pytest.raises(errors.UnimplementedError, match=r"2 ops.*Svd \(node pca\), PyFunc \(node hook\)"):
        session.run("y", {"x": 1})
    assert (session.run("early", {"x": 1}), session.run("y", {"hook": np.float32(2)})) == (1, -2)


def test_an_attribute_that_is_not_handled_is_never_ignored(start):
    g = Builder()
    g.MatMul(g.input("x", None), np.eye(2, dtype=np.float32), name="y", conjugate=True)
    with pytest.raises(errors.UnimplementedError, match="conjugate"):
        start(g).run("y", {"x": np.eye(2)})


def test_sequence_sizes_and_fed_shapes_may_vary_within_bounded_caches(start):
    g = Builder()
    x = g.input("x", [-1, -1])
    swapped = g.ReverseV2(g.Shape(x), [0], T=np.int32)
    g.Reshape(g.Relu(g.Reshape(x, swapped)), g.input("shape", [-1], np.int32), name="y")
    call = start(g).make_callable("y", ["x", "shape"])
    for size in range(1, 1100):
        for shape in ([2 * size], [size, 1, 2]):
            assert np.array_equal(call(np.ones((2, size)), shape), np.ones(shape))
    assert len(call.plan.calls[0].kernel.programs) == 1024


def test_a_failed_assertion_stops_the_run(start):
    g = Builder()
    x = g.input("x", [])
    g.Identity(x, "^" + g.Assert(g.Greater(x, 0.0), b"x must be positive", x), name="y")
    session = start(g)
    assert session.run("y", {"x": 1}) == 1
    with pytest.raises(errors.InvalidArgumentError, match=r"x must be positive.*-1"):
        session.run("y", {"x": -1})


def test_a_session_describes_its_inputs_and_outputs(start):
    session = start(G)
    assert (repr(session.inputs), session.outputs) == ("{'x:0': (float32, (-1, 64))}", ["y:0"])


def test_closing_releases_the_file_and_refuses_further_runs(model):
    with mmrt.open(model) as package:
        session = mmrt.Session(package)
    session.run("w1/read")
    predict = session.make_callable("y", ["x"])
    predict(X)
    session.close()
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        predict(X)
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        session.run("y", {"x": X})
    del predict
    gc.collect()
    assert not mappings(model)


def test_a_callable_outlives_its_session_and_the_file_goes_with_it(model):
    gc.disable()
    try:
        predict = mmrt.Session(model).make_callable("y", ["x"])
        assert_close(predict(X), ANSWER(X))
        del predict
        assert not mappings(model)
    finally:
        gc.enable()


def test_a_package_prepared_by_another_version_gives_the_same_answers(model, monkeypatch):
    monkeypatch.setattr(plan_store, "PREPARED", "plan.0")
    assert_close(mmrt.Session(model).run("y", {"x": X}), ANSWER(X))


@pytest.mark.parametrize("section", [plan_store.PREPARED, plan_store.SMALL_CONSTANTS, "graph"])
def test_a_session_checks_the_plan_or_graph_that_it_reads(model, section):
    flip_bit(model, mmrt.open(model).section(section).offset + 20)
    with pytest.raises(errors.DataLossError, match="checksum"):
        mmrt.Session(model).run("w1/read")


def test_weights_alone_cannot_be_run(tmp_path):
    mmrt.save(tmp_path / "w.mmrt", {"w": [1]})
    with pytest.raises(errors.FailedPreconditionError, match="no graph"):
        mmrt.Session(tmp_path / "w.mmrt")


def test_the_first_answer_needs_no_protobuf_and_no_private_weights(model):
    code = """
        import sys, mmrt
        session = mmrt.Session(sys.argv[1])
        session.run("y", {"x": [[0] * 64]})
        print(any(name.startswith("google.protobuf") for name in sys.modules), session.private_constants())
    """
    assert python(code, model).stdout == "False {}\n"


def test_a_long_chain_needs_no_recursion(start):
    g = Builder()
    y = g.input("x", [])
    for _ in range(3000):
        y = g.AddV2(y, "x")
    assert start(g).run(y, {"x": 1}) == 3001
