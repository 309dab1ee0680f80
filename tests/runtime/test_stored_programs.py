"""The programs that `convert` stores answer as planned ones do, and no damaged one reaches outside its memory."""

import os
import random
import signal
from contextlib import suppress
from functools import partial
from pathlib import Path

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from benchmarks.mobilenet import mobilenet_v2
from mmrt.errors import DataLossError, Error, FailedPreconditionError, InvalidArgumentError
from mmrt.executor._executor import OPCODES, instruction_sets, pack, unpack
from mmrt.runtime.program_store import ANY_THREADS, PREPARED, first_section, program_section
from tests.support import assert_close, by_definition, dense_model, flip_bit, python
from tests.support.forged import SEPARATOR, damaged_plan, input_for, joined, replaced
from tests.support.open_graphs import decoder, decoder_feeds
from tests.support.programs import converted, is_planned
from tests.support.random_graphs import GENERATORS
from tests.support.saved_models import write_saved_model

SEEDS = int(os.environ.get("MMRT_TEST_SEEDS", "12"))


@pytest.mark.parametrize("generate", GENERATORS)
def test_random_graphs_give_their_answers_from_stored_programs(generate, tmp_path):
    stored = 0
    for seed in range(SEEDS):
        feeds, fetches, wanted = converted(generate, seed, path := tmp_path / f"{seed}.mmrt")
        with mmrt.Session(path, threads=1 + seed % 5) as session:
            for got, want in zip(session.run(fetches, dict(reversed(feeds.items()))), wanted, strict=True):
                assert_close(got, want, 1e-4, f"seed {seed}")
            stored += not is_planned(session)
    assert stored > SEEDS // 2


def test_the_first_answer_imports_nothing_that_plans(model):
    code = """
        import sys, numpy, mmrt
        mmrt.Session(sys.argv[1]).run("y", {"x": numpy.ones((1, 64), "f")})
        print([name for name in sys.modules if name.startswith(("mmrt.ops", "mmrt.compiler", "json", "google.p"))])
    """
    assert python(code, model).stdout.strip() == "[]"


def test_another_batch_imports_no_op_and_no_graph(model):
    code = """
        import sys, numpy, mmrt
        mmrt.Session(sys.argv[1]).run("y", {"x": numpy.ones((7, 64), "f")})
        print([name for name in sys.modules if name.startswith(("mmrt.ops", "mmrt.graph", "json", "google.p"))])
    """
    assert python(code, model).stdout.strip() == "[]"


def test_an_op_with_a_quick_kernel_is_imported_only_for_an_input_that_needs_its_definition(tmp_path):
    g = Builder()
    g.Relu(g.GatherV2(np.ones((5, 4), "f"), g.input("ids", [-1], np.int32), 0, Tparams=np.float32), name="y")
    mmrt.convert(g.save(tmp_path / "g.pb"), path := tmp_path / "g.mmrt")
    code = """
        import sys, numpy, mmrt
        session = mmrt.Session(sys.argv[1])
        assert session.run("y", {"ids": numpy.int32([4, 0])}).sum() == 8
        assert "mmrt.ops.indexing" not in sys.modules
        try:
            session.run("y", {"ids": numpy.int32([5])})
        except mmrt.errors.InvalidArgumentError as error:
            print(error)
    """
    assert "(GatherV2): index 5 is not in [0, 5)" in python(code, path).stdout


def test_a_callable_goes_from_its_recipe_to_the_planner_at_a_shape_that_has_no_program(model, rng):
    session, answer = mmrt.Session(model), dense_model()[1]
    call = session.make_callable("y", ["x"])
    for rows, planned in ((1, False), (8, False), (5, False), (0, True), (1, True)):
        x = rng.random((rows, 64), "f")
        assert_close(call(x), answer(x))
        assert is_planned(session) == planned
    with pytest.raises(InvalidArgumentError, match=r"needs \[\?, 64\]"):
        call(np.ones((1, 63)))
    session.close()
    with pytest.raises(FailedPreconditionError, match="closed"):
        call(np.ones((7, 64)))


def test_a_decoder_with_integer_feeds_and_a_growing_past_never_loads_the_planner(tmp_path, rng):
    g, fetches = decoder()
    mmrt.convert(g.graph.SerializeToString(), tmp_path / "m.mmrt", outputs=fetches)
    session = mmrt.Session(tmp_path / "m.mmrt", 2)
    for sizes in ((1, 5, 0), (1, 1, 5), (1, 1, 6), (3, 1, 200), (2, 130, 17), (1, 1, 0)):
        feeds = decoder_feeds(rng, *sizes)
        for got, want in zip(session.run(fetches, feeds), by_definition(g, fetches, feeds), strict=True):
            assert_close(got, want, 1e-4)
    with pytest.raises(InvalidArgumentError, match=r"GatherV2.*index 50 is not in"):
        session.run(fetches, feeds | {"ids": [[50]]})
    assert not is_planned(session)


def test_a_stored_plan_has_branches_and_loops(tmp_path):
    g = Builder()
    x, rounds = g.input("x", [-1]), g.input("rounds", [], np.int32)
    more = g.function(2, lambda left, y: [g.Greater(left, 0)])
    longer = g.function(2, lambda left, y: [g.Sub(left, 1), g.ConcatV2(y, g.Mul(y, 2.0), 0)])
    y = g.While(rounds, x, cond=more, body=longer)
    sides = {"then_branch": g.function(1, lambda y: [g.Neg(y)]), "else_branch": g.function(1, lambda y: [g.Square(y)])}
    g.If(g.Greater(rounds, 1), f"{y}:1", name="y", **sides)
    mmrt.convert(g.graph.SerializeToString(), tmp_path / "m.mmrt", outputs=["y"])
    session = mmrt.Session(tmp_path / "m.mmrt")
    for count, want in enumerate([[9], [9, 36], [-3, -6, -6, -12]]):
        assert session.run("y", {"x": [3], "rounds": count}).tolist() == want
    assert not is_planned(session)


def test_a_call_with_state_has_no_stored_plan(tmp_path):
    """A stored plan starts over when it gives up, which would draw twice."""
    g = Builder()
    g.AddV2(g.input("x", [3]), g.RandomUniform([3], dtype=np.float32, seed=1), name="y")
    assert not mmrt.convert(g.graph.SerializeToString(), tmp_path / "m.mmrt").program_bytes


def test_a_graph_that_makes_much_of_an_examples_sizes_is_converted_without_a_plan(tmp_path):
    g = Builder()
    x = g.input("x", [-1])
    counts = [g.Range(start, g.Mul(g.Size(x), 5_000_000), 1) for start in range(50)]
    g.AddV2(x, g.Cast(g.AddN(*[g.Max(count, 0) for count in counts]), DstT=np.float32), name="y")
    assert not mmrt.convert(g.graph.SerializeToString(), tmp_path / "m.mmrt").program_bytes


def test_packed_data_comes_back_and_any_cut_is_refused():
    data = (None, True, ..., -1, 255, 256, -(2**63), -0.0, "é\udc80", b"\0" * 300, {"a": ((), {})})
    packed = pack(data)
    assert repr(unpack(packed)) == repr(data)
    for spoiled in (*(packed[:length] for length in range(len(packed))), b"T\1" * 100_000):
        with pytest.raises(ValueError, match="ends early"):
            unpack(spoiled)


def test_a_signature_has_a_stored_program(tmp_path, rng):
    g, answer = dense_model()
    signature = {"inputs": {"features": "x:0"}, "outputs": {"scores": "y:0", "inner": "hidden:0"}}
    write_saved_model(tmp_path / "saved", g.graph, {}, {"serving_default": signature})
    mmrt.convert(tmp_path / "saved", tmp_path / "m.mmrt")
    session, x = mmrt.Session(tmp_path / "m.mmrt"), rng.random((1, 64), "f")
    got = session.signatures["serving_default"](features=x)
    assert_close(got["scores"], answer(x))
    assert got["inner"].shape == (1, 200) and not is_planned(session)


def test_constants_that_follow_from_shapes_are_stored_with_the_program(tmp_path, rng):
    g = Builder()
    x = g.input("x", [-1, 3])
    g.Mul(x, g.Cast(g.Size(g.Tile(x, [2, 5])), DstT=np.float32), name="y")
    mmrt.convert(g.graph.SerializeToString(), tmp_path / "m.mmrt", outputs=["y"])
    session, value = mmrt.Session(tmp_path / "m.mmrt"), rng.random((1, 3), "f")
    assert_close(session.run("y", {"x": value}), value * 30)
    assert not is_planned(session)


def test_programs_go_stale_with_the_prepared_graph(tmp_path, monkeypatch, rng):
    """An earlier version with a faulty pass, and the same bytecode, wrote the package. Its programs must not run."""
    g, answer = dense_model()
    add_section, x = mmrt.Writer.add_section, rng.random((1, 64), "f")

    def as_earlier_version(writer, name, data):
        return add_section(writer, name.replace(PREPARED, "plan.0"), data)

    with monkeypatch.context() as patch:
        patch.setattr(mmrt.Writer, "add_section", as_earlier_version)
        assert mmrt.convert(g.graph.SerializeToString(), tmp_path / "m.mmrt").program_bytes
    assert all(name.startswith("plan.0") for name in mmrt.open(tmp_path / "m.mmrt").index.names(True) if "prog" in name)
    session = mmrt.Session(tmp_path / "m.mmrt")
    assert_close(session.run("y", {"x": x}), answer(x))
    assert is_planned(session)


@pytest.mark.parametrize("name", [b"softplus", b"apply", b"Cumsum"], ids=["opcode", "primitive", "op"])
def test_a_plan_with_something_from_a_later_version_is_planned_instead(name, tmp_path, monkeypatch):
    g, add_section = Builder(), mmrt.Writer.add_section
    g.Softplus(g.Cumsum(g.input("x", [3]), 0), name="y")

    def from_a_later_version(writer, section, data):
        is_plan = section.endswith("['y:0'])")
        return add_section(writer, section, bytes(data).replace(name, name.upper()) if is_plan else data)

    with monkeypatch.context() as patch:
        patch.setattr(mmrt.Writer, "add_section", from_a_later_version)
        mmrt.convert(g.graph.SerializeToString(), tmp_path / "m.mmrt")
    session = mmrt.Session(tmp_path / "m.mmrt")
    assert_close(session.run("y", {"x": [0, 0, 0]}), np.log([2, 2, 2]))
    assert is_planned(session)


def test_a_first_program_with_an_opcode_from_a_later_version_gives_way_to_its_plan(tmp_path):
    g = Builder()
    g.Softplus(g.input("x", [3]), name="y")
    mmrt.convert(g.graph.SerializeToString(), tmp_path / "m.mmrt")
    data = next(input_for(tmp_path / "m.mmrt", first_section(ANY_THREADS, ["x:0"], ["y:0"])))
    rest, _, section = data.rpartition(SEPARATOR)
    later = section.replace(np.int64(OPCODES["softplus"]).tobytes(), np.int64(127).tobytes())
    with replaced(joined(rest, later)) as package, mmrt.Session(package) as session:
        assert_close(session.run("y", {"x": [0, 0, 0]}), np.log([2, 2, 2]))
        assert later != section and not is_planned(session)


def test_the_opcodes_that_stored_programs_hold_keep_their_numbers():
    released = "copy add sub mul div max min pow leaky less at_most equal when unless gate ramp elu abs sqrt exp log"
    numbered = {name: code for code, name in enumerate(f"{released} tanh sigmoid erf erfc softplus".split())}
    assert OPCODES.items() >= (numbered | {"row_sum": 128, "row_max": 129, "softmax": 192}).items()


@pytest.mark.parametrize(("rows", "section"), [(1, partial(first_section, ANY_THREADS)), (2, program_section)])
def test_a_flipped_bit_in_a_stored_program_is_refused(model, rows, section):
    with mmrt.open(model) as package:
        offset = package.section(section(["x:0"], ["y:0"])).offset
    flip_bit(model, offset + 20)
    with pytest.raises(DataLossError, match="checksum"):
        mmrt.Session(model, 1).run("y", {"x": np.ones((rows, 64), "f")})


def test_one_recipe_serves_any_number_of_threads(tmp_path):
    mmrt.convert(mobilenet_v2().save(tmp_path / "m.pb"), tmp_path / "m.mmrt")
    image = np.random.default_rng(0).random((1, 224, 224, 3), "f")
    want = mmrt.Session(tmp_path / "m.pb", 1).run("probabilities", {"image": image})
    for threads in (1, 2, 3, 7, 16, 17):
        with mmrt.Session(tmp_path / "m.mmrt", threads) as session:
            assert_close(session.run("probabilities", {"image": image}), want, 1e-4)
            assert not is_planned(session)


def run_damaged(generate, folder):
    refused = 0
    signal.signal(signal.SIGVTALRM, lambda *_: 1 / 0)  # a valid program may be a long one
    for seed in range(SEEDS // 4):
        feeds, fetches, _ = converted(generate, seed, path := Path(folder, "m.mmrt"))
        os.environ["MMRT_ISA"] = instruction_sets()[seed % len(instruction_sets())]
        threads, rng = 1 + seed % 2, random.Random(seed)
        call = sorted(f"{name}:0" for name in feeds), sorted({*fetches})
        names = program_section(*call), first_section(threads, *call), first_section(ANY_THREADS, *call)
        for data in [data for name in names for data in input_for(path, name)] * (2 * SEEDS):
            refused += 1
            rest, _, section = data.rpartition(SEPARATOR)
            with (
                replaced(joined(rest, damaged_plan(section, rng))) as package,
                mmrt.Session(package, threads) as session,
                suppress(Error, MemoryError, ZeroDivisionError),
            ):
                session._model._plan_only = lambda *_: 1 / 0  # in place of the planner, which is slow
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.2)
                try:
                    session.run(fetches, feeds)
                finally:
                    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
                refused -= 1
    return refused


def test_a_damaged_plan_with_a_good_checksum_is_refused_or_stays_in_its_memory(tmp_path):
    code = """
        import sys
        from tests.runtime.test_stored_programs import GENERATORS, run_damaged
        print(min(run_damaged(generate, sys.argv[1]) for generate in GENERATORS))
    """
    assert int(python(code, tmp_path).stdout) > 10
