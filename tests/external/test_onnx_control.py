"""What ONNX's branches, loops, sequences, recurrent layers and random ops do beyond giving the right answers."""

import numpy as np
import pytest

import mmrt
from mmrt.errors import InvalidArgumentError
from mmrt.executor._executor import instruction_sets
from tests.support import assert_close, onnx_cases
from tests.support.onnx_models import Graph, assert_as_onnx_runtime, assert_same_answers, their_session
from tests.support.programs import against_a_wall, steps_of

X = np.linspace(-1, 1, 200, dtype=np.float32).reshape(2, 100)
W = np.sin(np.arange(10_000, dtype=np.float32)).reshape(100, 100) / 10


@pytest.fixture
def converted(tmp_path):
    def convert(g, outputs):
        mmrt.convert(g.save(outputs, tmp_path / "model.onnx"), tmp_path / "model.mmrt")
        return mmrt.Session(tmp_path / "model.mmrt", threads=1)

    return convert


def loop_body(prefix, *variables):
    body = Graph(prefix=prefix)
    body.input(np.int64(0))
    return body, *(body.input(array, "open") for array in (np.True_, *variables))


def declare(g, name, *containers):
    from onnx import helper

    described = helper.make_tensor_type_proto(1, None)
    for kind in reversed(containers):
        described = getattr(helper, f"make_{kind}_type_proto")(described)
    g.inputs.append(helper.make_value_info(name, described))
    return name


def test_weights_inside_and_outside_a_loop_are_packed(converted):
    g = Graph()
    x, count, outer = g.input(X, name="x"), g.input(np.int64(0), name="count"), g.constant(W)
    body, going, state = loop_body("body", X)
    following = body.MatMul(body.MatMul(state, outer), W.T.copy())
    session = converted(g, g.Loop(count, None, x, body=body.graph([body.Identity(going), following])))
    assert len(session._model.graph.layouts) == 2 and not session.private_constants()
    for rounds in (0, 1, 3):
        want = X @ np.linalg.matrix_power(W @ W.T, rounds)
        assert_close(session.run(None, {"x": X, "count": rounds})[0], want)


def test_no_rounds_give_empty_scan_outputs_of_the_declared_shape(tmp_path):
    from onnx import helper

    g = Graph()
    body, going, state = loop_body("body", X)
    graph = body.graph([body.Identity(going), body.Neg(state), body.Abs(state)])
    graph.output[2].type.CopyFrom(helper.make_tensor_type_proto(1, [2, "open"]))
    assert_as_onnx_runtime(g, g.Loop(g.input(np.int64(0)), None, g.input(X), body=graph, outputs=2), tmp_path)


def test_loops_and_branches_nest_and_read_every_outer_scope(tmp_path):
    g = Graph()
    x, count = g.input(X), g.input(np.int64(3))
    outer, going, a = loop_body("outer", X)
    inner, goes_on, b = loop_body("inner", X)
    first, second = Graph(prefix="first"), Graph(prefix="second")
    sides = {"then_branch": first.graph(first.Add(b, x)), "else_branch": second.graph(second.Sub(a, b))}
    picked = inner.If(inner.Less(inner.ReduceSum(b, keepdims=0), np.float32(150)), **sides)
    last = outer.Loop(count, None, a, body=inner.graph([inner.Identity(goes_on), inner.Cos(picked)]))
    graph = outer.graph([outer.Identity(going), last, outer.Neg(last)])
    assert_as_onnx_runtime(g, g.Loop(count, None, x, body=graph, outputs=2), tmp_path)


def test_deep_loops_whose_variables_change_rank_are_not_translated_over_and_over(converted):
    """Twice at each level would pass the limit on nodes."""
    one = np.ones(1, np.float32)

    def add_loop(g, depth):
        body, going, state = loop_body(f"level{depth}_", one)
        total = body.Add(state, add_loop(body, depth - 1) if depth else one)
        graph = body.graph([body.Identity(going), body.Flatten(total)])
        return g.Reshape(g.Loop("count", None, one, body=graph), np.array([1]))

    g = Graph()
    g.input(np.int64(1), name="count")
    assert converted(g, add_loop(g, 23)).run(None, {"count": 1}) == [25]


def test_an_error_inside_a_branch_names_its_node(converted):
    g, first, second = Graph(), Graph(prefix="first"), Graph(prefix="second")
    x = g.input(X, "open", name="x")
    sides = {"then_branch": first.graph(first.Reshape(x, np.array([7]))), "else_branch": second.graph(second.Neg(x))}
    session = converted(g, g.If(g.input(np.True_, name="side"), **sides))
    assert_close(session.run(None, {"x": X, "side": False})[0], -X)
    with pytest.raises(InvalidArgumentError, match=r"first2' \(Reshape\)"):
        session.run(None, {"x": X, "side": True})


def test_branches_of_different_types_are_refused(converted):
    g, first, second = Graph(), Graph(prefix="first"), Graph(prefix="second")
    sides = {"then_branch": first.graph(first.Neg(X)), "else_branch": second.graph(second.Shape(X))}
    with pytest.raises(InvalidArgumentError, match=r"\(If\).*branches give float32 and int64"):
        converted(g, g.If(g.input(np.True_), **sides))


def test_scan_inputs_of_different_lengths_are_refused(converted):
    g, body = Graph(), Graph(prefix="body")
    graph = body.graph(body.Add(body.input(X[0]), body.input(X[0])))
    session = converted(g, g.Scan(*(g.input(X, "open", name) for name in "ab"), body=graph, num_scan_inputs=2))
    with pytest.raises(InvalidArgumentError, match=r"lengths \[2, 1\]"):
        session.run(None, {"a": X, "b": X[:1]})


def test_a_sequence_is_fed_and_fetched_as_a_list_of_its_own(converted):
    g = Graph()
    session = converted(g, [g.SequenceInsert(declare(g, "items", "sequence"), X), g.Identity("items")])
    fed = [X[0].copy(), [1, 2]]
    longer, same = session.run(None, {"items": fed})
    assert [item.tolist() for item in longer] == [X[0].tolist(), [1, 2], X.tolist()] and len(fed) == len(same) == 2
    assert all(item.dtype == np.float32 and item.flags.writeable for item in longer)
    assert not np.shares_memory(same[0], fed[0]) and not np.shares_memory(same[0], longer[0])
    assert session.run(None, {"items": []})[1] == []
    assert session.run(session.outputs[0], {session.outputs[0]: [X]})[0].tolist() == X.tolist()
    for wrong, message in ((X, "fed as a list"), ([["a"]], "needs float32")):
        with pytest.raises(InvalidArgumentError, match=f"'items'.*{message}"):
            session.run(None, {"items": wrong})


def test_an_optional_may_be_none_or_left_unfed(converted):
    g = Graph()
    maybe = declare(g, "maybe", "optional")
    outputs = [g.Identity(maybe), g.OptionalHasElement(maybe), g.OptionalGetElement(maybe)]
    session = converted(g, outputs)
    for feeds in ({}, {"maybe": None}):
        assert session.run(outputs[:2], feeds) == [None, False]
        with pytest.raises(InvalidArgumentError, match="has no value"):
            session.run(outputs[2], feeds)
    same, is_present, value = session.run(None, {"maybe": [1.0, 2.0]})
    assert is_present and same.tolist() == value.tolist() == [1, 2]


CHANCES = np.full(20_000, 0.2, np.float32)


@pytest.mark.parametrize(
    ("op", "inputs", "attrs", "mean", "deviation"),
    [
        ("RandomNormal", [], {"shape": [20_000], "mean": 3.0, "scale": 2.0}, 3, 2),
        ("RandomNormalLike", [CHANCES], {"dtype": 11}, 0, 1),
        ("RandomUniform", [], {"shape": [20_000], "low": -1.0, "high": 5.0, "dtype": 10}, 2, 3**0.5),
        ("RandomUniformLike", [CHANCES], {}, 0.5, 12**-0.5),
        ("Bernoulli", [CHANCES], {"dtype": 9}, 0.2, 0.4),
        ("Multinomial", [np.log(np.float32([[0.8, 0.2]]))], {"sample_size": 20_000}, 0.2, 0.4),
    ],
)
def test_random_numbers_are_new_in_each_run_and_follow_their_seed(converted, op, inputs, attrs, mean, deviation):
    g = Graph(22)
    outputs = [g[op](*inputs, seed=0.0, **attrs), g[op](*inputs, seed=0.5, **attrs), g[op](*inputs, **attrs)]
    session = converted(g, outputs)
    first, second, anew = session.run(None), session.run(None), converted(g, outputs).run(None)
    assert [*map(np.array_equal, first, anew)] == [True, True, False]
    assert not any(map(np.array_equal, first, second)) and not np.array_equal(*first[:2])
    numbers = first[0].astype(float)
    assert np.allclose([numbers.mean(), numbers.std()], [mean, deviation], atol=0.04 * deviation)


@pytest.mark.parametrize("op", ["LSTM", "GRU", "RNN"])
def test_recurrent_layers_run_natively_on_every_instruction_set(op, tmp_path, monkeypatch):
    onnx_cases.import_all()
    make, opsets = onnx_cases.CASES[op]
    for seed in range(8):
        d = onnx_cases.Draw(seed, opsets)
        path = d.save(outputs := make(d, op), tmp_path / f"{seed}.onnx")
        wanted = their_session(path).run(None, d.feeds)
        feeds = {name: against_a_wall(x) if x.dtype == "f" else x for name, x in d.feeds.items()}
        is_usual = "activations" not in str(d.nodes[-1])
        if seed % 2:  # with packed weights
            mmrt.convert(path, path := path.with_suffix(".mmrt"))
        for isa in instruction_sets():
            monkeypatch.setenv("MMRT_ISA", isa)
            with mmrt.Session(path, threads=1 + seed % 3) as session:
                assert_same_answers(session.run(None, feeds), wanted, f"seed {seed} on {isa}")
                assert not is_usual or any(step.startswith(op.lower()) for step in steps_of(session, outputs, feeds))


@pytest.mark.parametrize("length", [-1, 3])
def test_a_sequence_length_out_of_range_is_refused(converted, length):
    g = Graph()
    y = g.RNN(g.input(X[:, None], name="x"), W[None], W[None], None, g.input(np.int32([0]), name="n"), hidden_size=100)
    with pytest.raises(InvalidArgumentError, match=r"\(RNN\).*length is not in \[0, 2\]"):
        converted(g, y).run(None, {"x": X[:, None], "n": np.int32([length])})


def test_windows_and_assignments_to_slices_run_natively(converted):
    g = Graph()
    taps = np.arange(3)[:, None] + np.arange(0, 90, 2)
    box = np.stack(np.meshgrid([1], [0, 1], range(5, 50), indexing="ij"), -1)
    windows = g.Gather(g.input(X, "open", "x"), taps, axis=-1)
    y = g.ScatterND(g.input(W.reshape(2, 50, 100), name="w"), box, g.Slice(windows, *np.int64([[0, 0], [1, 2]])))
    session, feeds, want = converted(g, y), {"x": X, "w": W.reshape(2, 50, 100)}, W.reshape(2, 50, 100).copy()
    want[1, :2, 5:50] = X[0, taps[:2]]
    assert np.array_equal(session.run(y, feeds), want) and "NumPy" not in str(steps_of(session, y, feeds))
    with pytest.raises(InvalidArgumentError, match=r"index 90 is not in"):
        session.run(y, feeds | {"x": X[:, :90]})


def test_the_phase_that_torch_exports_is_torchs_own_for_a_constant_signal(converted):
    g = Graph()
    spectrum = g.STFT(g.input(np.zeros((1, 20, 1), "f"), name="x"), np.int64(5), None, np.int64(20))
    real, imaginary = (g.Gather(spectrum, np.int64(part), axis=-1) for part in (0, 1))
    angle, pi, zero = g.Atan(g.Div(imaginary, real)), np.float32(np.pi), np.float32(0)
    turned = g.Where(g.Greater(imaginary, zero), g.Add(angle, pi), g.Sub(angle, pi))
    session = converted(g, [g.Where(g.Less(real, zero), turned, angle), spectrum])
    phases = session.run(None, {"x": np.full((1, 20, 1), -0.5)})[0]
    assert np.isfinite(phases).all() and phases.flat[0] == pi
    assert not session.run(None, {"x": np.zeros((1, 20, 1))})[1].any()
