"""The programs that `convert` stores answer as planned ones do, and no damaged one reaches outside its memory."""

import os
from contextlib import suppress
from types import SimpleNamespace

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from benchmarks.mobilenet import mobilenet_v2
from mmrt.errors import DataLossError, Error, FailedPreconditionError, InvalidArgumentError
from mmrt.executor._executor import OPCODES, Runtime, instruction_sets
from mmrt.runtime import program_store
from mmrt.runtime.program_store import ANY_THREADS, PREPARED, program_section
from tests.support import assert_close, dense_model, flip_bit, python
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


def test_a_callable_goes_between_the_foreseen_batches_and_others(model, rng):
    session, answer = mmrt.Session(model), dense_model()[1]
    call = session.make_callable("y", ["x"])
    for rows, planned in ((1, False), (8, False), (5, True), (1, True), (0, True)):
        x = rng.random((rows, 64), "f")
        assert_close(call(x), answer(x))
        assert is_planned(session) == planned
    with pytest.raises(InvalidArgumentError, match=r"needs \[\?, 64\]"):
        call(np.ones((1, 63)))
    session.close()
    with pytest.raises(FailedPreconditionError, match="closed"):
        call(np.ones((7, 64)))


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


def test_a_program_with_an_opcode_from_a_later_version_is_planned_instead(tmp_path, monkeypatch):
    g, add_section = Builder(), mmrt.Writer.add_section
    g.Softplus(g.input("x", [3]), name="y")

    def with_a_later_opcode(writer, name, data):
        is_program = name.endswith("['y:0'])")
        return add_section(writer, name, np.where(data == OPCODES["softplus"], 127, data) if is_program else data)

    with monkeypatch.context() as patch:
        patch.setattr(mmrt.Writer, "add_section", with_a_later_opcode)
        mmrt.convert(g.graph.SerializeToString(), tmp_path / "m.mmrt")
    session = mmrt.Session(tmp_path / "m.mmrt")
    assert_close(session.run("y", {"x": [0, 0, 0]}), np.log([2, 2, 2]))
    assert is_planned(session)


def test_the_opcodes_that_stored_programs_hold_keep_their_numbers():
    released = "copy add sub mul div max min pow leaky less at_most equal when unless gate ramp elu abs sqrt exp log"
    numbered = {name: code for code, name in enumerate(f"{released} tanh sigmoid erf erfc softplus".split())}
    assert OPCODES.items() >= (numbered | {"row_sum": 128, "row_max": 129}).items()


def test_a_flipped_bit_in_a_stored_program_is_refused(model):
    with mmrt.open(model) as package:
        offset = package.section(program_section(ANY_THREADS, 1, ["x:0"], ["y:0"])).offset
    flip_bit(model, offset + 200)
    with pytest.raises(DataLossError, match="checksum"):
        mmrt.Session(model, 1).run("y", {"x": np.ones((1, 64), "f")})


def test_the_number_of_threads_picks_among_few_versions(tmp_path):
    mmrt.convert(mobilenet_v2().save(tmp_path / "m.pb"), tmp_path / "m.mmrt")
    image = np.random.default_rng(0).random((1, 224, 224, 3), "f")
    want = mmrt.Session(tmp_path / "m.pb", 1).run("probabilities", {"image": image})
    for threads in (1, 2, 3, 7, 16, 17):
        with mmrt.Session(tmp_path / "m.mmrt", threads) as session:
            assert_close(session.run("probabilities", {"image": image}), want, 1e-4)
            assert is_planned(session) == (threads > 16)


def mutations(words, rng):
    """Yield copies of `words` with a few changed to values at which checks and arithmetic go wrong."""
    for _ in range(10 * SEEDS):
        changed = words.copy()
        for at in rng.integers(len(words), size=rng.integers(1, 3)):
            word = int(words[at]) % 2**48
            options = 0, 1, -1, 2, word + 1, word - 1, word * 2, -word, word + 64, 2**20, 2**40, rng.choice(words)
            changed[at] = options[rng.integers(len(options))]
        yield changed


def run_damaged(generate, folder):
    refused = 0
    for seed in range(SEEDS // 3):
        feeds, fetches, _ = converted(generate, seed, path := os.path.join(folder, "m.mmrt"))
        given = [f"{name}:0" for name in feeds]
        package, runtime = mmrt.open(path), Runtime(1 + seed % 2, instruction_sets()[seed % len(instruction_sets())])
        names = [program_section(each, 1, sorted(given), sorted({*fetches})) for each in (runtime.threads, ANY_THREADS)]
        section = package.section(names[0]) or package.section(names[1])
        for changed in () if section is None else mutations(section.numpy(), np.random.default_rng(seed)):
            refused += 1
            content = mmrt.Tensor(mmrt.MemoryAllocation(changed), "int64", changed.shape)
            damaged = SimpleNamespace(file=package.file, pending_checks=[], section={names[0]: content}.get)
            with suppress(Error, MemoryError, ZeroDivisionError):  # the last is a changed shape that asks for a plan
                program_store.load(damaged, runtime, fetches, given, lambda *_: 1 / 0)[0](*feeds.values())
                refused -= 1
    return refused


def test_a_damaged_program_with_a_good_checksum_is_refused_or_stays_in_its_memory(tmp_path):
    code = """
        import sys
        from tests.runtime.test_stored_programs import GENERATORS, run_damaged
        print(min(run_damaged(generate, sys.argv[1]) for generate in GENERATORS))
    """
    assert int(python(code, tmp_path).stdout) > 10
