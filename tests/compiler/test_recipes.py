"""A recipe gives, for any shapes that meet its conditions, the very bytecode that the lowerings do."""

import os
from array import array

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt.compiler import _codegen
from mmrt.compiler.lowering import LOWERINGS
from mmrt.compiler.partition import Partition
from mmrt.errors import InvalidArgumentError
from mmrt.executor._executor import ProgramCache, Runtime
from tests.support import assert_close, by_definition
from tests.support.open_graphs import decoder, decoder_feeds, reshuffled
from tests.support.programs import is_planned
from tests.support.random_graphs import GENERATORS, Case

SEEDS = int(os.environ.get("MMRT_TEST_SEEDS", "12"))


@pytest.fixture
def replays(monkeypatch):
    """Traces each partition on its first shapes, and compares that recipe with the lowerings on those and the rest.

    It lists, for each set of shapes, whether the recipe held.
    """
    held, written, recipes, fuse, lower = [], [], {}, _codegen.fuse, Partition._lower
    monkeypatch.setattr(_codegen, "fuse", lambda *given: written.append(fuse(*given)) or written[-1])

    def compared(partition, arrays, demoted):
        if (program := lower(partition, arrays, demoted)) is not None:
            if partition not in recipes:
                recipes[partition] = partition.tracing.trace(partition, arrays).recipe
            recipe = recipes[partition]
            held.append(recipe.program(partition.runtime, arrays) is not None)
            has_addresses_of_new_arrays = "call" in recipe.names or "make_array" in recipe.names
            assert not held[-1] or written[-1] == written[-2] or has_addresses_of_new_arrays
        return program

    monkeypatch.setattr(Partition, "_lower", compared)
    return held


@pytest.mark.parametrize("generate", GENERATORS)
def test_a_recipe_holds_for_the_shapes_that_it_was_traced_on(generate, replays, tmp_path):
    for seed in range(SEEDS // 2):
        fetches = generate(case := Case(seed))
        mmrt.Session(case.g.save(tmp_path / f"{seed}.pb"), 1).run(fetches, case.feeds)
    assert replays and all(replays)


def test_recipes_of_arithmetic_on_shapes_hold_for_other_shapes(replays, tmp_path, rng):
    planned = []
    for seed in range(2 * SEEDS):
        g, y = reshuffled(Case(seed))
        mmrt.convert(source := g.save(tmp_path / f"{seed}.pb"), stored := tmp_path / f"{seed}.mmrt", outputs=[y])
        planning, loading = mmrt.Session(source, 1), mmrt.Session(stored, 1)
        for shape in [(4, 9, 6), (1, 1, 6), (9, 4, 6), *rng.integers((1, 1, 6), (20, 20, 7), (3, 3))]:
            feeds = {"x": rng.standard_normal(shape, "f")}
            for session in (planning, loading):
                assert_close(session.run(y, feeds), by_definition(g, [y], feeds)[0], 1e-4, f"seed {seed}, {shape}")
        planned += [seed] * is_planned(loading)
    assert len(planned) <= 2 * SEEDS // 25  # three examples may all take one path, where a run takes another
    assert sum(replays) > 0.75 * len(replays)  # a window's padding, for one, depends on whether sizes are odd


def test_a_session_that_meets_many_shapes_stops_calling_the_lowerings(tmp_path, monkeypatch, rng):
    lowered, lower = [], Partition._lower
    monkeypatch.setattr(Partition, "_lower", lambda self, *given: lowered.append(self) or lower(self, *given))
    g, fetches = decoder()
    session = mmrt.Session(g.save(tmp_path / "g.pb"), 1)
    for past in range(1, 30):
        feeds = decoder_feeds(rng, 1, 1, past)
        for got, want in zip(session.run(fetches, feeds), by_definition(g, fetches, feeds), strict=True):
            assert_close(got, want, 1e-4)
    assert max(map(lowered.count, lowered)) == 8


@pytest.mark.parametrize(
    "lower",
    [
        lambda x: _codegen.apply("mul", x, float(x.shape[0])),
        lambda x: _codegen.apply("mul", x, float(len(range(x.shape[0])))),
        lambda x: _codegen.apply("mul", x, float(np.array(x.shape, np.int64)[0])),
        lambda x: _codegen.apply("mul", x, {n: float(n) for n in range(300)}[x.shape[0]]),
        lambda x: _codegen.apply("mul", x, next(float(n) for n in range(300) if n == x.shape[0])),
        lambda x: _codegen.apply("mul", x, next(n for n in np.arange(300.0).tolist() if x.shape[0] <= n)),
    ],
    ids=["float", "range", "array", "hash", "branch", "comparison with a float"],
)
def test_a_lowering_that_takes_a_size_for_a_number_is_called_for_each_shape(lower, tmp_path, monkeypatch):
    monkeypatch.setitem(LOWERINGS, "Tanh", (lambda: lower, slice(None)))
    g = Builder()
    g.Tanh(g.input("x", [-1]), name="y")
    mmrt.convert(g.graph.SerializeToString(), tmp_path / "m.mmrt")
    session = mmrt.Session(tmp_path / "m.mmrt")
    for size in (1, 2, 3, 4, 50):
        assert_close(session.run("y", {"x": np.ones(size, "f")}), np.full(size, size))
    assert not is_planned(session)


def test_a_growing_past_needs_new_programs_only_for_attention_whose_layers_share_them(tmp_path, rng):
    g, fetches = decoder(layers=4)
    mmrt.convert(g.graph.SerializeToString(), tmp_path / "m.mmrt", outputs=fetches)
    call = mmrt.Session(tmp_path / "m.mmrt", 1).make_callable(fetches, decoder_feeds(rng, 1, 1, 1, layers=4))
    for past in range(1, 6):
        feeds = decoder_feeds(rng, 1, 1, past, layers=4)
        for got, want in zip(call(*feeds.values()), by_definition(g, fetches, feeds), strict=True):
            assert_close(got, want, 1e-4)
    caches = dict.fromkeys(each.kernel for each in call.plan.calls if isinstance(each.kernel, ProgramCache))
    # The arithmetic on shapes, the first attention, which also makes the mask, and the other three; and the weights.
    assert sorted(len(cache.programs) for cache in caches) == [1, 1, 1, 1, 1, 5, 5, 5]


def test_a_size_that_wraps_in_int32_is_left_to_the_definitions(start):
    g = Builder()
    x = g.input("x", [-1])
    wrapped = g.FloorDiv(g.Maximum(g.Mul(g.Shape(x), 1 << 22), 9), 1 << 22)  # the size modulo 1,024, up to 511
    y = g.Slice(x, [0], wrapped)
    session = start(g)
    for size in (*range(1, 12), 1027):
        assert len(session.run(y, {"x": np.ones(size, "f")})) == size % 1024


def test_shapes_that_a_stored_recipe_refuses_get_the_definitions_error(tmp_path):
    g = Builder()
    g.Tanh(g.Reshape(g.Tanh(g.input("x", [-1, -1])), [-1, 2], name="wrong"), name="y")
    mmrt.convert(g.graph.SerializeToString(), tmp_path / "m.mmrt")
    session = mmrt.Session(tmp_path / "m.mmrt")
    assert session.run("y", {"x": np.ones((3, 4), "f")}).shape == (6, 2) and not is_planned(session)
    with pytest.raises(InvalidArgumentError, match=r"node 'wrong' \(Reshape\): cannot reshape"):
        session.run("y", {"x": np.ones((3, 3), "f")})
    assert session.run("y", {"x": np.ones((5, 2), "f")}).shape == (5, 2)


@pytest.mark.parametrize(("argument", "output"), [(1, 3), (3, 3), (4, 3), (-1, 3), (1, 4), (1, -1)])
def test_a_recipe_reads_only_the_slots_that_are_filled(argument, output):
    code = array("i", [0, _codegen.ANYTHING, 2, 2, argument]).tobytes()
    recipe = _codegen.Recipe(["apply"], ["exp"], code, [False], [output])
    assert (recipe.program(Runtime(1), [np.ones(3, "f")]) is not None) == ((argument, output) == (1, 3))


@pytest.mark.parametrize("given", [(), (1,), (3,), (2, 1), (1, 3), (0, 1), (4,), (1, 1, 1, 1)])
@pytest.mark.parametrize("wanted", [(2, 3), (5, 2, 3), (0, 3), (-1, 3)])
def test_a_recipe_broadcasts_an_array_as_numpy_does(given, wanted):
    x, broadcast_to = np.arange(np.prod(given, dtype=int)).reshape(given), _codegen.PRIMITIVES["broadcast_to"]
    try:
        want = np.broadcast_to(x, wanted)
    except ValueError:
        with pytest.raises((ValueError, _codegen.UnsupportedError)):
            broadcast_to(x, wanted)
    else:
        np.testing.assert_array_equal(got := broadcast_to(x, wanted), want, strict=True)
        assert not got.flags.writeable
