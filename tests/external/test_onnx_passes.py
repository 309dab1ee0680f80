"""The passes on ONNX's own ops: seeded chains of them give ONNX Runtime's answers, and filters are stored once."""

import os

import numpy as np
import pytest

import mmrt
from mmrt.errors import InvalidArgumentError
from mmrt.runtime import plan_store
from tests.support import assert_close
from tests.support.onnx_cases import Draw
from tests.support.onnx_models import Graph, our_answers, their_session
from tests.support.programs import steps_of

pytestmark = pytest.mark.external

SEEDS = int(os.environ.get("MMRT_TEST_SEEDS", "120"))


def ints(*values):
    return np.array(values, np.int64)


def reshaped(d, x, shape, alike):
    """Each size is a constant, is copied by a 0, or is read from a shape. Then one is split, or two are merged."""
    axis = d.between(0, len(shape) - 1)
    read = [d.Gather(d.Shape(d.pick(x, alike)), ints(at)) for at in range(len(shape))]
    sizes = [d.pick(ints(n), read[at], read[at], ints(0) if at < axis else read[at]) for at, n in enumerate(shape)]
    if shape[axis] % 2 == 0 and len(shape) < 6 and d.chance():
        sizes[axis : axis + 1] = ints(2), d.pick(ints(-1), ints(shape[axis] // 2), d.Div(read[axis], ints(2)))
    elif axis + 1 < len(shape):
        sizes[axis : axis + 2] = [d.pick(ints(-1), d.Mul(read[axis], read[axis + 1]))]
    return d.Reshape(x, d.Concat(*sizes, axis=0))


def assigned(d, x, shape):
    """Assign to a box of the first few axes, or to the same places in reverse."""
    depth = d.between(1, len(shape))
    starts = [d.between(0, n - 1) for n in shape[:depth]]
    box = [d.between(1, n - start) for n, start in zip(shape, starts, strict=False)]
    indices = (np.moveaxis(np.indices(box), 0, -1) + starts)[:: d.pick(1, 1, -1)]
    return d.ScatterND(x, indices, d.data(*box, *shape[depth:]))


def any_step(d, x, pool):
    shape = pool[x]
    rank = len(shape)
    if rank < 2:
        return d.Unsqueeze(x, ints(0))
    if rank in (3, 4) and d.chance(0.25):
        filters = d.array(d.pick(1, 4, shape[1]), shape[1], *[3] * (rank - 2)) / 9
        return d.Conv(x, filters, pads=[1] * 2 * (rank - 2))
    axis, alike = d.axis(rank), d.pick(*(name for name in pool if pool[name] == shape))
    size = shape[axis]
    windows = np.arange(min(size, 2))[:, None] + np.arange(max(size - 1, 1))
    picked = d.pick(np.int64(d.between(-size, size - 1)), ints(*range(0, size, 2)), ints([-1, 0]), windows)
    places = d.rng.integers(-size, size, shape[d.between(0, rank - 1) :])
    growing = [
        lambda: d.Unsqueeze(x, d.pick(ints(axis), ints(-1, d.between(0, rank)))),
        lambda: d.Concat(x, alike, axis=axis),
        lambda: d.Pad(x, d.rng.integers(0, 2, 2 * rank), mode=d.pick("constant", "edge")),
        lambda: d.Pad(x, ints(1, 0), None, ints(axis)),
        lambda: d.Expand(x, d.pick(d.Shape(alike), ints(1), ints(*[2 if n == 1 else 1 for n in shape]))),
        lambda: d.Gather(x, picked, axis=axis),
        lambda: d.MatMul(d.array(9, shape[-2]) / 3, x),
        lambda: d.MatMul(d.array(9, np.prod(shape)) / 9, d.Reshape(x, ints(-1))),
        lambda: d.Gemm(d.array(shape[-1], 9), d.Flatten(x, axis=-1), transA=1, transB=1),
    ]
    return d.pick(
        *(growing if np.prod(shape) < 1000 and rank < 5 else []),
        *[lambda: d.Transpose(x, perm=d.rng.permutation(rank).tolist())] * 4,
        *[lambda: reshaped(d, x, shape, alike)] * 5,
        lambda: assigned(d, x, shape),
        lambda: d.GatherElements(x, np.broadcast_to(places, shape).copy(), axis=axis),
        lambda: d.Flatten(x, axis=axis),
        lambda: d.Squeeze(x, ints(axis)) if size == 1 else d.Mul(x, np.float32(0.5)),
        lambda: d.Slice(x, ints(d.pick(0, size // 2)), ints(99), *d.pick([], [ints(axis)])) if shape[0] > 3 else x,
        lambda: d.Slice(x, ints(-1), ints(-99), ints(axis), ints(-1)),
        lambda: d.Split(x, axis=axis, num_outputs=2, outputs=2)[d.between(0, 1)] if size > 1 else x,
        lambda: d.PRelu(x, d.array(*shape[axis:])),
        lambda: d.Add(d.Softmax(x, axis=axis), alike),
        lambda: d.ReduceMean(x, ints(axis), keepdims=d.between(0, 1)),
    )()


def test_a_random_chain_of_ops_gives_onnx_runtimes_answers(tmp_path):
    for seed in range(SEEDS):
        d = Draw(seed, [18])
        d.place = d.constant
        shape = tuple(d.pick(1, 2, 3, 4, 6) for _ in range(d.pick(3, 4, 4)))
        x = d.input(d.array(*shape), d.pick("fixed", [d.pick(n, None) for n in shape]))
        pool = {(x := d.Tanh(x)): shape}
        for _ in range(d.between(3, 10)):
            x = any_step(d, x if d.chance(0.85) else d.pick(*pool), pool)
            pool[x] = their_session(d.model(x).SerializeToString()).run(None, d.feeds)[0].shape
        path = d.save(list({x: None, d.pick(*pool): None}), tmp_path / "model.onnx")
        for got, want in zip(our_answers(path, d.feeds), their_session(path).run(None, d.feeds), strict=True):
            assert_close(got, want, 1e-4, f"seed {seed}")


@pytest.mark.parametrize("axis", [-1, 1])
def test_scores_are_picked_by_distance_with_no_numpy(axis, tmp_path, rng):
    g = Graph(18)
    x = g.input(np.zeros((2, 9, 9), "f"), [None, "length", "length"])
    positions = g.Range(np.int64(0), g.Gather(g.Shape(x), np.int64(1)), np.int64(1))
    distances = g.Expand(g.Sub(g.Unsqueeze(positions, ints(1)), positions), g.Shape(x))
    path = g.save(y := g.Neg(g.GatherElements(g.Neg(x), distances, axis=axis)), tmp_path / "model.onnx")
    mmrt.convert(path, tmp_path / "model.mmrt")
    session = mmrt.Session(tmp_path / "model.mmrt", threads=2)
    for shape in [(1, 1, 1), (3, 5, 5), (4, 130, 130)]:
        feeds = {x: rng.standard_normal(shape, "f")}
        np.testing.assert_array_equal(session.run(y, feeds), their_session(path).run(None, feeds)[0])
        assert "NumPy" not in str(steps_of(session, [y], feeds))


def relative_scores(g, middle, rng):
    """Score 100 distances for each of 2 heads, and pick by `middle` plus the distance between two tokens."""
    x = g.input(np.zeros((2, 5, 8), "f"), [None, "length", 8])
    rows, length = (g.Gather(g.Shape(x), ints(axis)) for axis in (0, 1))
    positions = g.Range(np.int64(0), g.Squeeze(length), np.int64(1))
    distances = g.Add(g.Sub(g.Unsqueeze(positions, ints(1)), positions), np.int64(middle))
    table = g.Tile(rng.standard_normal((2, 100, 8), "f"), g.Concat(g.Div(rows, ints(2)), ints(1, 1), axis=0))
    scores = g.MatMul(x, g.Transpose(table, perm=[0, 2, 1]))
    return x, g.GatherElements(scores, g.Expand(distances, g.Concat(rows, length, length, axis=0)), axis=-1)


@pytest.mark.parametrize(("middle", "columns"), [(50, 13), (6, 13), (93, 13), (5, 100), (-20, 100)])
def test_only_the_distances_that_occur_are_scored(middle, columns, tmp_path, rng):
    g = Graph(18)
    x, y = relative_scores(g, middle, rng)
    mmrt.convert(path := g.save(y, tmp_path / "model.onnx"), tmp_path / "model.mmrt")
    session = mmrt.Session(tmp_path / "model.mmrt", threads=1)
    for shape in [(2, 1, 8), (2, 0, 8), (6, 7, 8)]:
        feeds = {x: rng.standard_normal(shape, "f")}
        assert_close(session.run(y, feeds), their_session(path).run(None, feeds)[0])
    steps = steps_of(session, [y], feeds)
    assert f"gemm 6 x 7x8x{columns}" in steps and "NumPy" not in str(steps)


def test_a_distance_beyond_the_table_is_named_as_the_model_gives_it(tmp_path, rng):
    g = Graph(18)
    _, y = relative_scores(g, 97, rng)
    with pytest.raises(InvalidArgumentError, match=r"index 101 is not in \[-100, 100\)"):
        our_answers(g.save(y, tmp_path / "model.onnx"), g.feeds)


def test_an_element_beyond_its_row_is_an_error(tmp_path):
    g = Graph(18)
    y = g.GatherElements(g.Neg(g.input(np.zeros((1, 3), "f"), "open")), ints([0, 3]), axis=1)
    with pytest.raises(InvalidArgumentError, match="GatherElements"):
        our_answers(g.save(y, tmp_path / "model.onnx"), g.feeds)


def test_the_parts_of_an_uneven_split_have_sizes_of_their_own(tmp_path):
    g = Graph(18)
    parts = g.Split(g.input(np.zeros((5, 2), "f"), "open"), num_outputs=2, outputs=2)
    path = g.save([g.Gather(g.Shape(part), np.int64(0)) for part in parts], tmp_path / "model.onnx")
    assert our_answers(path, g.feeds) == [3, 2]


@pytest.mark.parametrize(
    ("op", "filters", "attrs"),
    [
        ("Conv", (512, 64, 1, 1), {}),
        ("Conv", (72, 64, 3, 3), {"strides": [2, 2]}),
        ("Conv", (128, 32, 3, 3), {"group": 2}),
        ("Conv", (128, 64, 5), {}),
        ("ConvTranspose", (64, 96, 2, 2), {"strides": [2, 2]}),
    ],
)
def test_filters_are_stored_as_given_and_packed_but_not_a_third_time(tmp_path, op, filters, attrs):
    g, rng = Graph(), np.random.default_rng(0)
    x, weights = rng.standard_normal((1, 64, *[7] * (len(filters) - 2)), "f"), rng.standard_normal(filters, "f")
    path = g.save(y := g[op](g.input(x), weights, **attrs), tmp_path / "model.onnx")
    (want,), steps = their_session(path).run(None, g.feeds), {}
    for layouts in (True, False):
        report = mmrt.convert(path, package := tmp_path / f"{layouts}.mmrt", layouts=layouts)
        assert (report.prepared_bytes < weights.nbytes) == layouts
        session, graph = mmrt.Session(package, threads=1), plan_store.read(mmrt.open(package))
        assert_close(session.run(y, g.feeds), want)
        assert weights.size in [array.size for array in graph.constants.values()]
        steps[layouts] = steps_of(session, y, g.feeds)
    assert len(steps[True]) <= len(steps[False])  # so no run copies them
