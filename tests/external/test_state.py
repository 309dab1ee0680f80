"""Ops with state, over several runs of one Session, and ops that TensorFlow runs only through XLA or not at all."""

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from tests.external.test_against_tensorflow import SEEDS
from tests.support import assert_matches
from tests.support.cases import INTEGERS, Draw
from tests.support.cases.chance import bounds, logits, sizes
from tests.support.cases.indexing import PLAIN, scattered, unsorted
from tests.support.cases.tensors import REALS, indices, shape, strided, tensor


@pytest.fixture
def compare(tf, tmp_path):
    """Build a graph for each seed, and compare what each fetch that `build` returns gives when run in turn."""

    def compare(build):
        for seed in range(SEEDS):
            with tf.Graph().as_default() as graph:
                fetches = [each.name for each in build(Draw(seed))]
            path = tmp_path / f"{seed}.pb"
            path.write_bytes(graph.as_graph_def().SerializeToString())
            ours = mmrt.Session(path)
            with tf.compat.v1.Session(graph=graph) as theirs:
                for fetch in fetches:
                    got, want = ours.run(fetch), theirs.run(fetch)
                    if want is not None:
                        assert_matches(got, want, f"seed {seed}, {fetch}")

    return compare


RANDOM = {
    **dict.fromkeys(
        ("RandomUniform", "RandomStandardNormal", "TruncatedNormal"),
        lambda d: sizes(d) | {"dtype": np.dtype(d.pick(*REALS))},
    ),
    "RandomUniformInt": lambda d: sizes(d) | bounds(d),
    "Multinomial": logits,
    "RandomShuffle": lambda d: {"value": tensor(d, d.pick(shape(d), [50]), ("f4", object))},
}


@pytest.mark.parametrize("op", RANDOM)
def test_a_seeded_op_gives_tensorflows_numbers_on_every_run(op, tf, compare):
    compare(lambda d: [getattr(tf.raw_ops, op)(**RANDOM[op](d), seed=d.pick(0, 7, -1), seed2=d.pick(3, -(2**40)))] * 3)


def test_a_generator_gives_tensorflows_numbers(tf, compare):
    def build(d):
        state = tf.Variable(np.int64([d.pick(5, -300), *d.rng.integers(-(2**62), 2**62, 2)]))
        generator = tf.random.Generator(state=state, alg="philox")
        return [state.initializer, *[generator.normal([5]), generator.uniform([3])] * 2, state.read_value()]

    compare(build)


def rows(d, x):
    picked = indices(d, len(x), shape(d, 0, 2))
    updates = tensor(d, d.pick((), *[picked.shape + x.shape[1:]] * 3), x.dtype)
    return {"indices": picked, "updates": np.where(updates == 0, x.dtype.type(1), updates)}


def assigned_slice(d, x):
    import tensorflow as tf

    limits = strided(d)
    return {"value": tensor(d, tuple(tf.raw_ops.StridedSlice(input=x, **limits).shape), x.dtype), **limits}


UPDATES = {
    **{f"Scatter{name}": rows for name in ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max")},
    **{f"ScatterNd{name}": scattered for name in ("Update", "Add", "Sub", "Min", "Max")},
    "StridedSliceAssign": assigned_slice,
}


@pytest.mark.parametrize("op", UPDATES)
def test_an_update_of_a_resource_matches_tensorflow(op, tf, compare):
    def build(d):
        x = tensor(d, (3, 4, 5, 3), PLAIN)
        v, key = tf.Variable(x), "resource" if UPDATES[op] is rows else "ref"
        update = getattr(tf.raw_ops, f"Resource{op}")(**{key: v.handle}, **UPDATES[op](d, x))
        return [v.initializer, *[update, v.read_value()] * 2]

    compare(build)


@pytest.mark.parametrize("op", UPDATES)
def test_an_update_through_a_reference_matches_tensorflow(op, tf, compare):
    def build(d):
        x = tensor(d, (3, 4, 5, 3), PLAIN)
        v = tf.compat.v1.Variable(x, use_resource=False)
        return [v.initializer, *[getattr(tf.raw_ops, op)(ref=v, **UPDATES[op](d, x)), v.read_value()] * 2]

    compare(build)


@pytest.mark.parametrize("use_resource", [False, True])
def test_counting_matches_tensorflow(use_resource, tf, compare):
    def build(d):
        v = tf.compat.v1.Variable(np.array(d.size(9), d.pick(*INTEGERS)), use_resource=use_resource)
        return [v.initializer, *[v.count_up_to(11), v.read_value()] * 2]

    compare(build)


def test_reading_part_of_a_variable_matches_tensorflow(tf, compare):
    def build(d):
        x, batch = tensor(d, (3, 4, 5, 3), (*PLAIN, object)), d.pick(0, 1, 2)
        v = tf.Variable(x)
        picked = indices(d, x.shape[batch], [*x.shape[:batch], *d.shape(0, 2)])
        return [
            v.initializer,
            tf.raw_ops.DisableCopyOnRead(resource=v.handle),
            tf.raw_ops.ResourceGather(resource=v.handle, indices=picked, dtype=v.dtype, batch_dims=batch),
            tf.raw_ops.ResourceGatherNd(resource=v.handle, indices=indices(d, 3, (4, d.size(4))), dtype=v.dtype),
            tf.raw_ops.VariableShape(input=v.handle, out_type=np.dtype(d.pick(*INTEGERS))),
            tf.raw_ops.DestroyResourceOp(resource=v.handle),
            v.is_initialized(),
        ]

    compare(build)


@pytest.mark.parametrize("op", [f"Segment{name}V2" for name in ("Sum", "Prod", "Min", "Max")])
def test_a_segment_op_of_fixed_size_matches_xla(op, tf, start):
    compiled = tf.function(lambda **inputs: getattr(tf.raw_ops, op)(**inputs), jit_compile=True)
    for d in map(Draw, range(SEEDS)):
        data, count = unsorted(d, PLAIN)["data"], d.pick(3, 8)
        ids, g = np.sort(indices(d, 6, len(data))), Builder()
        want = compiled(data=data, segment_ids=ids, num_segments=count)
        y = getattr(g, op)(data, ids, count)
        assert_matches(start(g).run(y), want.numpy())


@pytest.mark.parametrize("op", ["FFT", "IFFT", "RFFT", "IRFFT"])
def test_a_transform_over_given_axes_matches_that_over_the_last_two(op, tf, start):
    for d in map(Draw, range(SEEDS)):
        x, g = tensor(d, d.shape(3, 3), "f4" if op == "RFFT" else "c8"), Builder()
        lengths = {"fft_length": x.shape[1:]} if "R" in op else {}
        want = getattr(tf.raw_ops, f"{op}2D")(input=x, **lengths).numpy()
        y = getattr(g, f"{op}ND")(x.swapaxes(0, 1), x.shape[1:], [0, -1])
        assert_matches(start(g).run(y).swapaxes(0, 1), want)
