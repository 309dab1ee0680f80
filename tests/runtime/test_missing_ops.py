"""A model that needs an op which mmrt lacks is refused by Live and by a strict convert, and named by verify."""

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.cli import main
from mmrt.ops import registry
from tests.support import python
from tests.support.saved_models import write_saved_model

LOADS = {
    "session": mmrt.Session,
    "wrapped": lambda package: {"session": mmrt.Session(package, threads=1)},
}


def frozen(folder, op):
    g = Builder()
    getattr(g, op)(g.input("x", [1, 2]), name="y")
    return g.save(folder / f"{op}.pb")


def saved(folder, *names):
    """A SavedModel with some of three signatures. `late` is fed the tensor that `early` needs a missing op for."""
    g = Builder()
    g.Neg(g.input("x", [1, 2]), name="y")
    g.Relu(g.Identity(g.Decode("x", name="decode", T=np.float32), name="decoded", T=np.float32), name="z")
    g.Optimise("y", name="train")
    signatures = {
        "native": {"inputs": {"x": "x:0"}, "outputs": {"y": "y:0"}},
        "early": {"inputs": {"x": "x:0"}, "outputs": {"z": "z:0"}},
        "late": {"inputs": {"decoded": "decoded:0"}, "outputs": {"z": "z:0"}},
    }
    return write_saved_model(folder / "saved", g.graph, {}, {name: signatures[name] for name in names})


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mmrt"


@pytest.mark.parametrize("load", LOADS)
def test_live_keeps_the_version_that_works(tmp_path, path, load):
    mmrt.convert(frozen(tmp_path, "Neg"), path)
    with mmrt.Live(path, LOADS[load]) as live:
        mmrt.convert(frozen(tmp_path, "Absent"), path)
        assert not live.reload() and live.version.number == 1
        assert "UnimplementedError" in (error := live.status()["failure"]["error"]) and "Absent (node y)" in error


def test_live_takes_it_once_the_op_is_registered_or_with_a_check_or_as_weights(tmp_path, path, monkeypatch):
    monkeypatch.setattr(registry, "_OPS", registry.builtin_ops() and dict(registry._OPS))
    mmrt.convert(saved(tmp_path, "native", "early"), path)
    with pytest.raises(errors.UnimplementedError, match="Decode"):
        mmrt.Live(path)
    mmrt.Live(path, check=lambda session: session.signatures["native"](x=[[1, 2]])).close()
    mmrt.Live(path, dict).close()
    mmrt.register_kernel("Decode")(lambda: np.abs)
    with mmrt.Live(path) as live, live.pin() as session:
        assert session.signatures["early"](x=[[-1, 2]])["z"].tolist() == [[1, 2]]


def test_an_op_that_only_the_converter_had_registered_is_missed(tmp_path, path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_OPS", registry.builtin_ops() and dict(registry._OPS))
        mmrt.register_kernel("Decode")(lambda: np.abs)
        assert mmrt.convert(saved(tmp_path, "native", "early"), path, strict=True).program_bytes
    with pytest.raises(errors.UnimplementedError, match="Decode"):
        mmrt.Live(path)


@pytest.mark.parametrize("names", ["native", "late", "native late", "early", "early late", "native early"])
def test_only_what_a_signature_computes_from_its_inputs_is_needed(tmp_path, path, capsys, names):
    source, lacks = saved(tmp_path, *names.split()), "early" in names
    assert main(["convert", str(source), str(path), "--strict"]) == lacks and path.exists() != lacks
    mmrt.convert(source, path)
    capsys.readouterr()
    assert main(["verify", str(path)]) == 0
    printed = capsys.readouterr().out
    assert ": OK" in printed and ("Decode (node decode)" in printed) == lacks and "Optimise" not in printed
    for model in (source, path):
        if lacks:
            with pytest.raises(errors.UnimplementedError, match="1 op that mmrt lacks: Decode"):
                mmrt.Live(model, settle=0)
        else:
            mmrt.Live(model, settle=0).close()


def test_a_frozen_graph_needs_neither_its_training_step_nor_the_default_of_an_input(tmp_path, path):
    g = Builder()
    g.Neg(g.PlaceholderWithDefault(g.Dequeue(), name="x", dtype=np.float32), name="y")
    g.NoOp("^" + g.Optimise("x"), name="train")
    assert len(mmrt.convert(g.save(tmp_path / "g.pb"), path, strict=True).missing_ops) == 2
    with mmrt.Live(path) as live, live.pin() as session:
        assert session.run("y", {"x": 1.0}) == -1


def test_a_strict_export_to_a_pb_is_refused_too(tmp_path):
    with pytest.raises(errors.UnimplementedError, match="Absent"):
        mmrt.convert(frozen(tmp_path, "Absent"), tmp_path / "out.pb", strict=True)
    assert not (tmp_path / "out.pb").exists()


@pytest.mark.parametrize("opening", ["mmrt.Live(path).pin()", "mmrt.Session(path, env=mmrt.EnvWrapper())"])
def test_stored_programs_answer_without_the_graph(model, opening):
    code = f"""
        import sys, mmrt, numpy as np
        path = sys.argv[1]
        with {opening} as session:
            session.run("y", {{"x": np.ones((1, 64), "f")}})
        print({{"mmrt.runtime.plan_store", "mmrt.ops.registry"}} & sys.modules.keys())
    """
    assert python(code, model).stdout == "set()\n"
