"""Branches, loops and calls as TensorFlow itself writes them."""

import os

import numpy as np
import pytest

import mmrt
from tests.support import assert_close, assert_matches
from tests.support.random_programs import Eager, first_state, program

SEEDS = int(os.environ.get("MMRT_TEST_SEEDS", "6"))


class Traced:
    """Builds a program with TensorFlow's own calls. A loop also passes one vector through a TensorArray."""

    def __init__(self, tf, total):
        self.tf, self.total, self.const = tf, total, tf.constant

    def op(self, name, *inputs):
        keys = "ab" if name == "MatMul" else "xy"
        return getattr(self.tf.raw_ops, name)(**dict(zip(keys, inputs, strict=False)))

    def bump(self, n, amount):
        with self.tf.control_dependencies([self.total.assign_add(amount, use_locking=True)]):
            return self.tf.identity(n)

    def cond(self, test, then, otherwise, state):
        return self.tf.cond(test, lambda: then(self, state), lambda: otherwise(self, state))

    def case(self, index, branches, state):
        return self.tf.switch_case(index, [lambda branch=branch: branch(self, state) for branch in branches])

    def call(self, body, state):
        return self.tf.function(lambda state: body(self, state), autograph=False)(state)

    def repeat(self, count, body, state):
        def step(i, history, n, a, b):
            n, a, b, c = body(self, [n, a, b, self.tf.reshape(history.read(i), [1, -1])])
            return i + 1, history.write(i + 1, c), n, a, b

        history = self.tf.TensorArray("float32", count + 1, clear_after_read=False).write(0, state[3])
        shapes = [self.tf.TensorShape(None)] * 5
        _, history, *rest = self.tf.while_loop(lambda i, *_: i < count, step, [0, history, *state[:3]], shapes)
        return [self.tf.reshape(rest[0], []), *rest[1:], history.stack()[-1]]


class TracedAsVersion1(Traced):
    def case(self, index, branches, state):
        if not self.total.dtype._is_ref_dtype:
            return super().case(index, branches, state)
        pairs = [(self.tf.equal(index, i), lambda b=b: b(self, state)) for i, b in enumerate(branches[:-1])]
        return self.tf.compat.v1.case(pairs, lambda: branches[-1](self, state))  # the other cannot pass a reference

    def call(self, body, state):
        return body(self, state)


def specs(tf):
    return [tf.TensorSpec([], "int32", "n"), *(tf.TensorSpec([1, 5], "float32", name) for name in "abc")]


def check(call, run, rng, seed):
    eager = Eager()
    for _ in range(5):
        values = first_state(rng)
        for got, want in zip(call(values), run(eager, values), strict=True):
            assert_close(got, np.asarray(want), 1e-3, f"seed {seed}")
    return eager.total


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("resource", [False, True], ids=["reference", "resource"])
def test_version_1_graphs_give_tensorflows_results_and_effects(tf, version_1, tmp_path, seed, resource):
    rng, v1 = np.random.default_rng(seed), tf.compat.v1
    run, total = program(rng), v1.Variable(0, name="total", use_resource=resource)
    inputs = [v1.placeholder(spec.dtype, spec.shape, spec.name) for spec in specs(tf)]
    results = [y.name for y in run(TracedAsVersion1(tf, total), inputs)]
    (tmp_path / "g.pb").write_bytes(version_1.as_graph_def().SerializeToString())
    mmrt.convert(tmp_path / "g.pb", tmp_path / "g.mmrt")
    with mmrt.Session(tmp_path / "g.mmrt") as ours, v1.Session() as theirs:
        for session in (ours, theirs):
            session.run(total.initializer.name)

        def call(values):
            feeds = {x.name: value for x, value in zip(inputs, values, strict=True)}
            theirs.run(results, feeds)
            return ours.run(results, feeds)

        check(call, run, rng, seed)
        read = total.value().name if not resource else "total/Read/ReadVariableOp:0"
        assert ours.run(read) == theirs.run(read)


@pytest.mark.parametrize("seed", range(SEEDS))
def test_a_saved_model_gives_its_programs_results_and_effects(tf, tmp_path, seed):
    rng, module = np.random.default_rng(seed), tf.Module()
    run, module.total = program(rng), tf.Variable(100)
    step = tf.function(lambda *state: run(Traced(tf, module.total), state), specs(tf), autograph=False)
    tf.saved_model.save(module, tmp_path, {"step": step, "total": tf.function(lambda: module.total + 0, [], False)})
    mmrt.convert(tmp_path, tmp_path / "g.mmrt")
    signatures = mmrt.Session(tmp_path / "g.mmrt").signatures
    added = check(lambda values: signatures["step"](**dict(zip("nabc", values, strict=True))).values(), run, rng, seed)
    assert signatures["total"]() == {"output_0": 100 + added}


@pytest.mark.parametrize("seed", range(SEEDS))
@pytest.mark.parametrize("lowered", [False, True], ids=["functional", "lowered"])
def test_a_frozen_function_gives_its_programs_results(tf, tmp_path, seed, lowered):
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    rng = np.random.default_rng(1000 + seed)
    run = program(rng, effects=False)
    traced = tf.function(lambda *state: run(Traced(tf, None), state), specs(tf), autograph=False)
    frozen = convert_variables_to_constants_v2(traced.get_concrete_function(), lower_control_flow=lowered)
    (tmp_path / "g.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
    mmrt.convert(tmp_path / "g.pb", tmp_path / "g.mmrt")
    call = mmrt.Session(tmp_path / "g.mmrt").make_callable([y.name for y in frozen.outputs], list("nabc"))
    check(lambda values: call(*values), run, rng, seed)


def test_tensorflow_runs_a_package_whose_functions_have_mapped_constants(tf, oracle, tmp_path, rng):
    weights, x = rng.standard_normal((64, 64), np.float32) / 8, rng.standard_normal((1, 64), np.float32)

    @tf.function(input_signature=[tf.TensorSpec([1, 64], name="x")], autograph=False)
    def model(x):
        return tf.while_loop(lambda i, h: i < 3, lambda i, h: (i + 1, h @ weights), (0, x))[1]

    (tmp_path / "g.pb").write_bytes(model.get_concrete_function().graph.as_graph_def().SerializeToString())
    assert mmrt.convert(tmp_path / "g.pb", tmp_path / "g.mmrt").mapped_bytes == weights.nbytes
    assert_matches(mmrt.Session(tmp_path / "g.mmrt").run("Identity", {"x": x}), model(x))
    np.save(tmp_path / "x.npy", x)
    options = "--opt", "default", "--feed", f"x:0={tmp_path}/x.npy", "--fetch", "Identity:0", "--out", tmp_path
    oracle("run", tmp_path / "g.mmrt", *options)
    assert_matches(np.load(tmp_path / "0.npy"), model(x))
