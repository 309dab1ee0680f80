import itertools
import os
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors, limits
from mmrt.executor._executor import SCALAR_OPS, Loop, ProgramCache
from mmrt.graph.node import FunctionName, Shape
from tests.support import assert_close, is_mapped_from
from tests.support.control_flow import Functional, counting_to, loop_v1
from tests.support.random_programs import Eager, first_state, program

SEEDS = int(os.environ.get("MMRT_TEST_SEEDS", "25"))
STATE = ["n", "a", "b", "c"]


@pytest.mark.parametrize("fold", "01")
def test_nested_branches_loops_and_calls_give_what_python_gives(start, monkeypatch, fold):
    monkeypatch.setenv("MMRT_FOLD", fold)
    for seed in range(SEEDS):
        rng, g, eager = np.random.default_rng(seed), Builder(), Eager()
        run, handle = program(rng), g.VarHandleOp(dtype=np.int32, shape=Shape(()))
        state = [g.input("n", [], np.int32), *(g.input(name, [1, 5]) for name in STATE[1:])]
        results = Functional(g, handle).call(run, state)
        g.AssignVariableOp(handle, 0, name="init")
        g.ReadVariableOp(handle, name="total")
        session = start(g)
        session.run("init")
        for _ in range(4):
            values, wanted = first_state(rng), rng.permutation(4)[: rng.integers(1, 5)]
            got = session.run([results[i] for i in wanted], dict(zip(STATE, values, strict=True)))
            expected = run(eager, values)
            for result, i in zip(got, wanted, strict=True):
                assert_close(result, np.asarray(expected[i]), 1e-3, f"seed {seed}")
            assert session.run("total") == eager.total, seed


def test_only_the_branch_that_is_taken_runs(start):
    g = Builder()
    switch = g.Switch(g.input("x", [2]), g.input("p", [], bool))
    checked = g.CheckNumerics(f"{switch}:1", message="bad", name="checked")
    g.Merge(g.Neg(switch), checked, name="y")
    session, x = start(g), np.float32([1, np.inf])
    value, side = session.run(["y:0", "y:1"], {"x": x, "p": False})
    assert (value.tolist(), side) == ([-1, -np.inf], 0)
    with pytest.raises(errors.InvalidArgumentError, match="bad"):
        session.run("y", {"x": x, "p": True})
    with pytest.raises(errors.InvalidArgumentError, match="branch that was not taken"):
        session.run("checked", {"x": x, "p": False})


@pytest.mark.parametrize(("p", "q", "expected"), [(True, False, 2), (False, True, 3), (False, False, 0)])
def test_a_merge_of_unrelated_branches_is_itself_not_taken_if_neither_is(start, p, q, expected):
    g = Builder()
    tests = g.input("p", [], bool), g.input("q", [], bool)
    either = g.Merge(f"{g.Switch(1.0, tests[0])}:1", f"{g.Switch(2.0, tests[1])}:1")
    g.Merge(g.AddV2(either, 1.0), g.Switch(0.0, g.LogicalOr(*tests)), name="y")
    assert start(g).run("y", {"p": p, "q": q}) == expected


def test_a_branch_that_is_never_taken_may_hold_ops_that_are_missing(start):
    g = Builder()
    switch = g.Switch(g.input("x", []), False)
    g.Merge(g.Neg(switch), g.Svd(f"{switch}:1"), name="y")
    assert start(g).run(["y", "y:1"], {"x": 2.0}) == [-2, 0]


def test_a_condition_that_is_not_a_scalar_is_an_error(start):
    g = Builder()
    g.Merge(switch := g.Switch(1.0, g.input("p", None, bool)), f"{switch}:1", name="y")
    with pytest.raises(errors.InvalidArgumentError, match=r"must be a scalar, but has shape \[2\]"):
        start(g).run("y", {"p": [True, False]})


def recurrence(weights):
    g = Builder()
    w = g.Enter(g.const(weights, "w"), frame_name="loop", is_constant=True)
    test = counting_to(g, g.input("steps", [], np.int32))
    _, last = loop_v1(
        g, [0, g.input("x", [-1, 64])], test, lambda i, h: [g.AddV2(i, 1), g.Tanh(g.MatMul(h, w), name="h")]
    )
    g.Identity(last, name="y")
    return g


def test_a_loops_body_is_fused_and_serves_many_threads(start, rng):
    weights, x = rng.standard_normal((64, 64), np.float32) / 16, rng.standard_normal((3, 64), np.float32)
    call, expected = start(recurrence(weights)).make_callable("y", ["x", "steps"]), [x]
    for _ in range(20):
        expected.append(np.tanh(expected[-1] @ weights))
    with ThreadPoolExecutor(4) as pool:
        for steps, got in enumerate(pool.map(lambda steps: call(x, steps), range(21))):
            assert_close(got, expected[steps], 1e-4)
    assert [(label, flops) for label, _, flops, native in call.profile(x, 5) if native] == [
        ("gemm 3x64x64 tanh", 5 * 2 * 3 * 64 * 64)
    ]


def test_a_tensor_inside_a_loop_cannot_be_fetched(start):
    with pytest.raises(errors.InvalidArgumentError, match="h:0 is inside a loop"):
        start(recurrence(np.eye(64, dtype="f"))).run("h", {"x": np.ones((1, 64)), "steps": 1})


def test_a_loop_that_keeps_nothing_takes_no_more_memory_for_more_steps(start):
    call, x = start(recurrence(np.eye(64, dtype="f"))).make_callable("y", ["x", "steps"]), np.ones((8, 64), "f")
    call(x, 2)
    tracemalloc.start()
    call(x, 5000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * x.nbytes


@pytest.mark.parametrize("dtype", [np.int32, np.int64, bool])
def test_arithmetic_on_scalars_matches_that_on_arrays(start, dtype):
    ops = [op for op in SCALAR_OPS if op != "_Branch" and op.startswith("Logical") == (dtype is bool)]
    values = [False, True] if dtype is bool else [-7, -2, -1, 1, 2, 7, np.iinfo(dtype).min, np.iinfo(dtype).max]
    g = Builder()
    inputs = [g.input(name, None, dtype) for name in "ab"]
    fetches = [getattr(g, op)(*inputs, T=dtype) for op in ops]
    call = start(g).make_callable(fetches, inputs)
    for a, b in itertools.product(values, values):
        for op, got, want in zip(ops, call(a, b), call([a], [b]), strict=True):
            assert (got.dtype, got) == (want.dtype, want[0]), (op, a, b)


def test_a_loop_updates_its_own_buffer_in_place_but_never_the_callers(start):
    g, given = Builder(), np.zeros((1000, 500), np.float32)

    def body(i, rows):
        row = g.Fill([1, 500], g.Cast(i, DstT=np.float32))
        return [g.AddV2(i, 1), g.TensorScatterUpdate(rows, g.Reshape(i, [1, 1], T=np.int32), row)]

    _, end = loop_v1(g, [0, g.input("x", None)], counting_to(g, 1000), body)
    call = start(g).make_callable(end, ["x"])
    tracemalloc.start()
    filled = call(given)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 1.5 * given.nbytes and not given.any()
    np.testing.assert_array_equal(filled, given + np.arange(1000)[:, None])


def test_a_loop_whose_past_grows_lays_out_its_native_steps_once(start, rng):
    g, weights, x = Builder(), rng.standard_normal((8, 8), np.float32), rng.standard_normal((1, 8), np.float32)
    w = g.Enter(g.const(weights), frame_name="loop", is_constant=True)

    def body(i, past):
        return [g.AddV2(i, 1, T=np.int32), g.ConcatV2(past, g.Tanh(g.MatMul(g.Mean(past, [0], keep_dims=True), w)), 0)]

    _, end = loop_v1(g, [0, g.input("x", None)], counting_to(g, 30), body)
    call, past = start(g).make_callable(end, ["x"]), x
    for _ in range(30):
        past = np.concatenate([past, np.tanh(past.mean(0, keepdims=True) @ weights)])
    assert_close(call(x), past, 1e-4)
    (loop,) = (each.kernel for each in call.plan.calls if isinstance(each.kernel, Loop))
    assert [len(each.kernel.programs) for each in loop.body.calls if isinstance(each.kernel, ProgramCache)] == [1]


def test_an_endless_loop_can_be_interrupted(start):
    g = Builder()
    (end,) = loop_v1(g, [0], lambda i: g.Less(i, 1, T=np.int32), lambda i: [g.Mul(i, 2, T=np.int32)])
    session = start(g)
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # a job in the background ignores it
    call = session.make_callable(end)
    threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        call()
    signal.signal(signal.SIGINT, before)


def test_a_variable_is_updated_once_per_round(start):
    g = Builder()
    v = g.VariableV2(dtype=np.int32, shape=Shape(()), name="v")
    g.Assign(v, 10, name="init")
    inside = g.RefEnter(v, frame_name="loop", is_constant=True)
    (end,) = loop_v1(g, [0], counting_to(g, 4), lambda i: [g.AddV2(i, 1, f"^{g.AssignAdd(inside, i)}")])
    g.NoOp(f"^{end}", name="all")
    session = start(g)
    assert [session.run(name) for name in ("init", "all", "v")] == [10, None, 16]


def test_a_functions_large_constants_are_mapped_once_and_survive_export(tmp_path, rng):
    g, weights, x = Builder(), rng.standard_normal((64, 200), np.float32), rng.standard_normal((2, 64), np.float32)
    twins = [g.function(1, lambda x: [g.MatMul(x, g.const(weights, "w"))]) for _ in range(2)]
    g.input("x", [2, 64])
    g.AddV2(*(g.PartitionedCall("x", f=function) for function in twins), name="y")
    report = mmrt.convert(g.save(tmp_path / "g.pb"), package := tmp_path / "g.mmrt")
    assert (report.mapped_tensors, report.mapped_bytes) == (2, weights.nbytes)
    assert is_mapped_from(mmrt.load(package)["function_1:w"], package) and not mmrt.Session(package).private_constants()
    mmrt.convert(package, tmp_path / "back.pb")
    for model in (package, tmp_path / "back.pb"):
        assert_close(mmrt.Session(model).run("y", {"x": x}), 2 * x @ weights)


@pytest.mark.parametrize("names", [("low", "high"), ()])
def test_a_function_reads_the_outputs_of_a_users_op_by_their_names(start, names):
    mmrt.register_kernel("Halves", outputs=names)(lambda: lambda x: (x[:1], x[1:]))
    g = Builder()
    function = g.function(1, lambda x: [g.Halves(x, name="halves")])
    g.graph.library.function[0].ret["result_0"] = "halves:high:0"
    g.PartitionedCall(g.input("x", [2]), f=function, name="y")
    if names:
        assert start(g).run("y", {"x": [1.0, 2.0]}).tolist() == [2]
    else:
        with pytest.raises(errors.UnimplementedError, match="Give register_kernel their names"):
            start(g).run("y", {"x": [1.0, 2.0]})


def nested_calls(depth, calls_each):
    g = Builder()
    function = g.function(1, lambda x: [g.Neg(x)])
    for _ in range(depth - 1):
        inner = function
        function = g.function(1, lambda x, f=inner: [g.AddN(*(g.PartitionedCall(x, f=f) for _ in range(calls_each)))])
    g.PartitionedCall(g.input("x", []), f=function, name="y")
    return g


def test_calls_nest_up_to_the_limit_and_are_refused_past_it(start):
    assert start(nested_calls(limits.MAX_DEPTH, 1)).run("y", {"x": 1.0}) == -1
    with pytest.raises(errors.ResourceExhaustedError, match="nest past the limit of 100"):
        start(nested_calls(limits.MAX_DEPTH + 1, 1))
    with pytest.raises(errors.ResourceExhaustedError, match="expand past the limit"):
        start(nested_calls(60, 2))


@pytest.mark.parametrize(
    ("build", "error", "cause"),
    [
        (lambda g: g.PartitionedCall(1.0, f=FunctionName("absent")), "InvalidArgument", "not in the graph's library"),
        (lambda g: g.PartitionedCall(1.0), "InvalidArgument", "to name a function"),
        (lambda g: g.PartitionedCall(f=g.function(1, lambda x: [x])), "InvalidArgument", "gives 0 inputs"),
        (lambda g: g.PartitionedCall(f=g.function(0, lambda: ["ghost"])), "InvalidArgument", "reads 'ghost'"),
        (lambda g: g.PartitionedCall(f=g.function(0, lambda: [g.function_1()])), "Unimplemented", "calls itself"),
        (lambda g: g.Exit(1.0), "InvalidArgument", "must be in one loop"),
        (lambda g: g.Switch(1.0), "InvalidArgument", "needs two inputs"),
    ],
)
def test_a_malformed_graph_is_an_error_that_names_the_cause(start, build, error, cause):
    build(g := Builder())
    with pytest.raises(getattr(errors, f"{error}Error"), match=cause):
        start(g)
