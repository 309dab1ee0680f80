import json
import os
import subprocess

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.cli import main
from mmrt.converter import spill
from mmrt.graph.node import Shape
from tests.support import assert_close, is_mapped_from, mappings, python
from tests.support.saved_models import with_saver, write_saved_model

X = np.float32([[1, 2, 3, 4] * 16])


@pytest.fixture
def weights(rng):
    return {"kernel": rng.standard_normal((64, 200), np.float32), "calls": np.int32(5), "slot": np.ones(9, "f")}


@pytest.fixture
def folder(tmp_path, weights):
    """A dense layer that counts its calls. `set` changes the kernel, and is in no signature."""
    g = Builder()
    for name, value in weights.items():
        g.VarHandleOp(name=name, dtype=value.dtype, shape=Shape(value.shape))
    g.Mul(
        g.input("raw", [-1, 64]), g.PlaceholderWithDefault(1.0, name="gain", dtype=np.float32), name="x", T=np.float32
    )
    g.MatMul("x", g.ReadVariableOp("kernel"), name="y")
    g.ReadVariableOp("calls", f"^{g.AssignAddVariableOp('calls', 1)}", name="count")
    g.AssignVariableOp("kernel", g.input("new", None), name="set")
    signatures = {
        "serving_default": {"inputs": {"image": "raw:0", "gain": "gain:0"}, "outputs": {"y": "y:0"}},
        "inner": {"inputs": {"self": "x:0"}, "outputs": {"y": "y:0"}},
        "count": {"outputs": {"count": {"tensor": "count:0", "dtype": "int32", "shape": []}}},
    }
    graph = with_saver(g, {name: name for name in weights})
    return write_saved_model(tmp_path / "saved", graph, weights, signatures, "restore")


@pytest.fixture(params=["converted", "twice", "plain"])
def model(request, folder, tmp_path):
    if request.param == "plain":
        return folder
    mmrt.convert(folder, path := tmp_path / "model.mmrt")
    if request.param == "twice":
        mmrt.convert(path, path)
    return path


def test_a_signature_takes_keywords_and_returns_a_dict(model, weights):
    signatures, y = mmrt.Session(model).signatures, X @ weights["kernel"]
    assert list(signatures) == ["count", "inner", "serving_default"] and "absent" not in signatures
    assert_close(signatures["serving_default"](image=X)["y"], y)
    assert_close(signatures["serving_default"](gain=2, image=X.tolist())["y"], 2 * y)
    assert_close(signatures["inner"](self=X)["y"], y)
    assert signatures["count"].outputs == {"count": (mmrt.dtypes.lookup("int32"), ())}


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda s: s["serve"], errors.NotFoundError, "no signature named 'serve'. It has .*'serving_default'"),
        (lambda s: s["inner"](), errors.InvalidArgumentError, r"takes \['self'\], but was given \[\]"),
        (lambda s: s["inner"](self=X, y=X), errors.InvalidArgumentError, r"given \['self', 'y'\]"),
        (lambda s: s["inner"](X), errors.InvalidArgumentError, "by keyword"),
        (lambda s: s["serving_default"](image=X[0]), errors.InvalidArgumentError, "the feed 'image' has shape"),
    ],
)
def test_a_wrong_call_of_a_signature_names_the_cause(folder, call, error, cause):
    with pytest.raises(error, match=cause):
        call(mmrt.Session(folder).signatures)


def test_each_session_has_its_own_variables(model):
    first, second = (mmrt.Session(model).signatures["count"] for _ in range(2))
    assert [call()["count"] for call in (first, first, second, first)] == [6, 7, 6, 8]


def test_a_callable_made_earlier_sees_a_variable_that_is_then_assigned(model, weights):
    session = mmrt.Session(model)
    calls = session.signatures["inner"], session.make_callable("y", ["x"])
    before = calls[0](self=X)["y"]
    assert session.signatures["count"]() == {"count": 6}
    session.run("set", {"new": -weights["kernel"]})
    for result in (calls[0](self=X)["y"], calls[1](X), session.run("y", {"raw": X})):
        assert_close(result, -before)
    assert session.signatures["count"]() == {"count": 7}
    assert_close(mmrt.Session(model).run("y", {"x": X}), before)


def test_a_variable_aliases_the_mapping_until_it_is_assigned(folder, tmp_path, weights):
    mmrt.convert(folder, path := tmp_path / "model.mmrt")
    session = mmrt.Session(path)
    assign = session.make_callable("set", ["new"])
    variable = session.op_segment.find_or_create(session.handle, ("variable", "", "kernel"), None)
    assert is_mapped_from(variable.read(), path) and not session.private_constants()
    assign(weights["kernel"] + 1)
    assert not is_mapped_from(variable.read(), path)
    np.testing.assert_array_equal(mmrt.load(path)["kernel"], weights["kernel"])


def test_a_closed_session_unmaps_though_its_callables_are_still_held(folder, tmp_path):
    mmrt.convert(folder, path := tmp_path / "model.mmrt")
    with mmrt.Session(path) as session:
        (serve := session.signatures["inner"])(self=X)
    assert not mappings(path)
    with pytest.raises(errors.FailedPreconditionError, match="closed"):
        serve(self=X)


@pytest.mark.parametrize("command", ["touch", "chmod u+r"])
def test_an_unconverted_model_without_a_lease_survives_what_leaves_its_bytes(folder, monkeypatch, command):
    monkeypatch.setenv("MMRT_LEASE", "0")
    serve = mmrt.Session(folder).signatures["inner"]
    before = serve(self=X)["y"]
    subprocess.run([*command.split(), *(path for path in folder.rglob("*") if path.is_file())], check=True)
    np.testing.assert_array_equal(serve(self=X)["y"], before)


def test_a_converted_signature_runs_without_protobuf(folder, tmp_path):
    mmrt.convert(folder, path := tmp_path / "model.mmrt")
    python(
        """
        import sys, mmrt
        signatures = mmrt.Session(sys.argv[1]).signatures
        assert signatures["inner"](self=[[0.0] * 64])["y"].shape == (1, 200) and signatures["count"]()["count"] == 6
        assert "google.protobuf" not in sys.modules
        """,
        path,
    )


@pytest.mark.parametrize("fold", "01")
def test_outputs_keeps_only_the_variables_and_signatures_that_they_need(folder, tmp_path, weights, monkeypatch, fold):
    mmrt.convert(folder, path := tmp_path / "model.mmrt", outputs=["y"])
    monkeypatch.setenv("MMRT_FOLD", fold)
    session = mmrt.Session(path)
    assert (list(mmrt.open(path)), session.outputs, list(session.signatures)) == (
        ["kernel"],
        ["y:0"],
        ["inner", "serving_default"],
    )
    assert_close(session.signatures["inner"](self=X)["y"], X @ weights["kernel"])
    with pytest.raises(errors.FailedPreconditionError, match="uninitialised"):
        session.run("count")


def test_the_saver_cannot_be_run_again_on_another_file(model):
    with pytest.raises(errors.UnimplementedError, match="RestoreV2"):
        mmrt.Session(model).run("restore")


def test_a_pb_is_refused_as_it_would_lose_the_variables(model, tmp_path):
    with pytest.raises(errors.InvalidArgumentError, match="cannot hold the variables"):
        mmrt.convert(model, tmp_path / "frozen.pb")
    assert not (tmp_path / "frozen.pb").exists()


def test_inspect_lists_the_signatures_and_not_the_savers_ops_as_missing(model, capsys):
    assert not main(["inspect", str(model), "--json"])
    facts = json.loads(capsys.readouterr().out)
    assert facts["signatures"]["inner"]["inputs"]["self"]["tensor"] == "x:0" and not facts["missing_ops"]
    assert not main(["inspect", str(model)]) and "serving_default  input   image" in capsys.readouterr().out


def test_run_takes_a_signatures_keys(model, tmp_path, weights):
    np.save(tmp_path / "x.npy", X)
    for options in (["-i", f"image={tmp_path}/x.npy"], ["--signature", "inner", "-i", f"{tmp_path}/x.npy"]):
        assert not main(["run", str(model), *options, "-o", str(tmp_path / "out")])
        assert_close(np.load(tmp_path / "out/y.npy"), X @ weights["kernel"])
        os.unlink(tmp_path / "out/y.npy")


@pytest.mark.parametrize("last", ["Identity", "Neg"])
def test_an_initialiser_that_gives_a_value_runs_once_per_session(tmp_path, last):
    g = Builder()
    v = g.VarHandleOp(dtype=np.float32, shape=Shape(()))
    getattr(g, last)(1.0, f"^{g.AssignVariableOp(v, 3.0)}", name="init")
    g.ReadVariableOp(v, f"^{g.AssignAddVariableOp(v, 1.0)}", name="y")
    folder = write_saved_model(tmp_path / "m", g.graph, {}, {"f": {"outputs": {"y": "y:0"}}}, init="init")
    mmrt.convert(folder, tmp_path / "m.mmrt")
    session = mmrt.Session(tmp_path / "m.mmrt")
    assert [session.signatures["f"]()["y"] for _ in range(2)] == [4, 5] and session.outputs == ["y:0"]


def one_variable(tmp_path, tensors, shape, parts=None, key="v"):
    g = Builder()
    g.ReadVariableOp(g.VarHandleOp(name="v", dtype=np.float32, shape=Shape(shape)), name="y")
    signatures = {"read": {"outputs": {"y": "y:0"}}}
    return write_saved_model(tmp_path / "one", with_saver(g, {"v": key}, parts), tensors, signatures, "restore")


def test_a_part_of_a_partitioned_variable_is_restored(tmp_path):
    whole = np.arange(12, dtype="f").reshape(3, 4)
    mmrt.convert(one_variable(tmp_path, {"v": whole}, [3, 2], ["3 4 -:1,2"]), tmp_path / "one.mmrt")
    assert mmrt.Session(tmp_path / "one.mmrt").run("y").tolist() == whole[:, 1:3].tolist()


@pytest.mark.parametrize(
    ("tensors", "parts", "cause"),
    [
        ({"other": np.zeros(2, "f")}, None, "its checkpoint lacks 'v'"),
        ({"v": np.zeros(3, "f")}, None, r"is float32\[2\], but its checkpoint holds float32\[3\]"),
        ({"v": np.zeros(2, "i")}, None, "holds int32"),
        ({"v": np.zeros(2, "f")}, ["9 0,2"], "asks for part"),
    ],
)
def test_a_checkpoint_of_another_model_is_refused(tmp_path, tensors, parts, cause):
    with pytest.raises(errors.Error, match=cause):
        mmrt.convert(one_variable(tmp_path, tensors, [2], parts), tmp_path / "one.mmrt")


def test_a_model_without_its_variables_folder_is_refused(folder, tmp_path):
    (folder / "variables").rename(tmp_path / "elsewhere")
    with pytest.raises(errors.NotFoundError, match="variables folder"):
        mmrt.convert(folder, tmp_path / "model.mmrt")


def test_weights_past_the_memory_allowance_are_spilled_and_still_right(tmp_path, rng, monkeypatch):
    monkeypatch.setattr(spill, "_IN_MEMORY", 0)
    g, x = Builder(), rng.standard_normal((1, 160), np.float32)
    tensors = {"a_byte": np.int8(1), **{f"w{i}": rng.standard_normal((160, 160), np.float32) / 12 for i in range(6)}}
    y, expected = g.input("x", [1, 160]), x
    for name in list(tensors)[1:]:  # misaligned in the checkpoint, and transposed by folding
        g.VarHandleOp(name=name, dtype=np.float32, shape=Shape((160, 160)))
        y, expected = g.MatMul(y, g.Transpose(g.ReadVariableOp(name), [1, 0])), expected @ tensors[name].T
    graph = with_saver(g, {name: name for name in list(tensors)[1:]})
    folder = write_saved_model(
        tmp_path / "big", graph, tensors, {"f": {"inputs": {"x": "x"}, "outputs": {"y": y}}}, "restore"
    )
    mmrt.convert(folder, path := tmp_path / "big.mmrt")
    assert_close(mmrt.Session(path).signatures["f"](x=x)["y"], expected)
    assert sorted(os.listdir(tmp_path)) == ["big", "big.mmrt"]
