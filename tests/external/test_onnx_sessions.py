"""ONNX models through Session, Live and the command, converted or not."""

import json
import pickle

import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.cli import main
from mmrt.ops import registry
from tests.support import assert_close, assert_same, python
from tests.support.onnx_models import EMBEDDER_FEEDS as FEEDS
from tests.support.onnx_models import Graph, embedder


@pytest.fixture(params=["converted", "plain"])
def ready(request):
    """Returns the path to run for an ONNX file."""

    def ready(path):
        if request.param == "converted":
            mmrt.convert(path, path := path.with_suffix(".mmrt"))
        return path

    return ready


@pytest.fixture
def want(tmp_path):
    return embedder(tmp_path / "model.onnx")(**FEEDS)


@pytest.fixture
def path(tmp_path, want, ready):
    return ready(tmp_path / "model.onnx")


@pytest.fixture
def cli(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda *arguments: (main([*map(str, arguments)]), *capsys.readouterr())


def test_inputs_and_outputs_come_in_declared_order(path, want):
    session = mmrt.Session(path)
    pooled, total = session.run(None, FEEDS)
    assert_close(pooled, want)
    assert total == 5 and session.outputs == ["pooled", "total"]
    assert [(name, dtype.name, shape) for name, (dtype, shape) in session.inputs.items()] == [
        ("ids", "int64", (-1, -1)),
        ("mask", "float32", (-1, -1)),
    ]
    assert session.interface.outputs["pooled"].sizes == ("batch", 64)
    assert session.make_callable(None, FEEDS)(*FEEDS.values())[1] == 5


def test_a_converted_model_is_described_and_run_without_onnx_protobuf_or_the_planner(tmp_path, want):
    mmrt.convert(tmp_path / "model.onnx", tmp_path / "model.mmrt")
    code = """
        import sys, mmrt
        session = mmrt.Session(sys.argv[1])
        print(list(session.inputs), session.outputs, session.run(None, {"ids": [[1]], "mask": [[2.0]]})[1])
        session.run("total", {"ids": [[1]], "mask": [[2.0]]})
        print([name for name in sys.modules if name.startswith(("onnx", "google", "mmrt.runtime.planner", "json"))])
    """
    assert python(code, tmp_path / "model.mmrt").stdout == "['ids', 'mask'] ['pooled', 'total'] 2.0\n[]\n"


@pytest.mark.parametrize(
    ("feeds", "kind", "message"),
    [
        ({}, errors.InvalidArgumentError, r"takes \['ids', 'mask'\], but these are missing: \['ids', 'mask'\]"),
        (FEEDS | {"masks": 1}, errors.NotFoundError, "no tensor named 'masks'. Did you mean 'mask'"),
        (FEEDS | {"ids": [1]}, errors.InvalidArgumentError, r"'ids' has shape \[1\], but needs \[batch, length\]. Add"),
        (FEEDS | {"ids": [[0.5]]}, errors.InvalidArgumentError, "'ids' has dtype float64, but needs int64"),
    ],
)
def test_a_wrong_feed_is_named_as_the_model_names_it(path, feeds, kind, message):
    with pytest.raises(kind, match=message):
        mmrt.Session(path).run(None, feeds)


def test_a_scalar_input_takes_one_element_of_any_rank(tmp_path, ready):
    g = Graph()
    session = mmrt.Session(ready(g.save(g.Mul(g.input(1, name="rate"), [1, 2]), tmp_path / "model.onnx")))
    assert session.run(None, {"rate": np.array([3])})[0].tolist() == [3, 6]
    with pytest.raises(errors.InvalidArgumentError, match=r"'rate' has shape \[2\], but needs \[\]"):
        session.run(None, {"rate": np.array([3, 4])})


def test_an_input_that_the_fetches_do_not_need_may_be_left_out(path):
    assert mmrt.Session(path).run("total", {"mask": FEEDS["mask"]}) == 5


def test_a_session_pickles_as_a_reference_that_goes_stale_with_its_file(path, want, ready):
    handle = pickle.dumps(mmrt.Session(path, threads=1))
    assert len(handle) < 1000
    assert_close(pickle.loads(handle).run("pooled", FEEDS), want)
    embedder(path.with_suffix(".onnx"), width=32)
    ready(path.with_suffix(".onnx"))
    with pytest.raises(errors.FailedPreconditionError, match="has changed"):
        pickle.loads(handle)


def test_live_swaps_versions_and_keeps_the_last_good_one(path, want, ready, tmp_path):
    def served():
        with live.pin() as session:
            return session.run(None, FEEDS)[0]

    with mmrt.Live(path) as live:
        assert_close(served(), want)
        later = embedder(tmp_path / "later.onnx", scale=2)(**FEEDS)
        ready(tmp_path / "later.onnx").replace(path)
        assert live.reload()
        assert_close(served(), later)
        g = Graph()
        ready(g.save(g["my::Absent"](g.input(1.0)), tmp_path / "lacking.onnx")).replace(path)
        assert not live.reload() and "my::Absent" in str(live.status())
        assert_close(served(), later)


def test_pruning_leaves_the_chosen_outputs_and_the_inputs_that_they_need(path, tmp_path):
    mmrt.convert(path, tmp_path / "part.mmrt", outputs=["hidden"])
    session = mmrt.Session(tmp_path / "part.mmrt")
    assert (list(session.inputs), session.outputs) == (["ids"], ["hidden"])
    assert session.run(None, {"ids": FEEDS["ids"]})[0].shape == (2, 3, 64)


def test_a_missing_op_fails_strict_and_its_runs_until_it_is_registered(tmp_path, ready, monkeypatch):
    monkeypatch.setattr(registry, "_OPS", registry.builtin_ops() and dict(registry._OPS))
    g = Graph()
    x = g.input(np.float32([1, 2]))
    path = ready(g.save([scaled := g["my::Scale"](x, factor=3.0), negated := g.Neg(x)], tmp_path / "model.onnx"))
    with pytest.raises(errors.UnimplementedError, match="my::Scale"):
        mmrt.convert(path, tmp_path / "strict.mmrt", strict=True)
    session = mmrt.Session(path)
    assert list(session.missing_ops()) == ["my::Scale"] and session.run(negated, g.feeds).tolist() == [-1, -2]
    with pytest.raises(errors.UnimplementedError, match="my::Scale"):
        session.run(None, g.feeds)
    mmrt.register_kernel("my::Scale")(lambda *, factor: lambda x: x * np.float32(factor))
    assert mmrt.Session(path).run(scaled, g.feeds).tolist() == [3, 6]
    assert not mmrt.convert(path, tmp_path / "strict.mmrt", strict=True).missing_ops


def test_a_package_of_weights_alone_says_to_convert_it_again(tmp_path, want):
    mmrt.save(tmp_path / "old.mmrt", mmrt.load(tmp_path / "model.onnx"))  # what an earlier `convert` wrote
    with pytest.raises(errors.FailedPreconditionError, match=r"converted it from ONNX.*convert the model again"):
        mmrt.Session(tmp_path / "old.mmrt")


@pytest.mark.parametrize("suffix", [".safetensors", ".npz"])
def test_the_weights_export_whatever_the_graph_is_like(tmp_path, path, suffix):
    mmrt.convert(path, tmp_path / f"out{suffix}")
    assert_same(mmrt.load(tmp_path / f"out{suffix}"), mmrt.load(tmp_path / "model.onnx"))
    g = Graph()
    g.save(g.Add("nothing", np.ones(3, "f")), tmp_path / "invalid.onnx")
    mmrt.convert(tmp_path / "invalid.onnx", tmp_path / f"out{suffix}")
    assert [array.tolist() for array in mmrt.load(tmp_path / f"out{suffix}").values()] == [[1, 1, 1]]


def test_an_invalid_graph_is_refused_by_every_command(tmp_path, cli):
    g = Graph()
    g.save(g.Neg("nothing"), tmp_path / "bad.onnx")
    for line in ("convert bad.onnx bad.mmrt", "inspect bad.onnx", "verify bad.onnx", "run bad.onnx", "bench bad.onnx"):
        status, _, err = cli(*line.split())
        assert status == 1 and "bad.onnx: node 't1' (Neg): nothing gives the tensor 'nothing'" in err, line
    assert not (tmp_path / "bad.mmrt").exists()


def test_inspect_shows_named_sizes_and_the_authors_ops_and_verify_accepts(path, cli):
    lines = [line.split() for line in cli("inspect", path)[1].splitlines()]
    assert ["ids", "int64", "[batch,", "length]"] in lines and ["language", "en"] in lines
    assert ["pooled", "float32", "[batch,", "64]", "ReduceSum"] in lines
    facts = json.loads(cli("inspect", path, "--json")[1])
    assert facts["inputs"][0] == {
        "name": "ids",
        "dtype": "int64",
        "shape": [-1, -1],
        "named_shape": ["batch", "length"],
    }
    assert facts["ops"] == {"ReduceSum": 2, "Gather": 1, "MatMul": 1, "Unsqueeze": 1, "Mul": 1}
    status, out, _ = cli("verify", path)
    assert status == 0 and ("no checksums" if path.suffix == ".onnx" else "OK") in out


def test_the_commands_take_names_of_any_characters_and_save_sequences(tmp_path, cli, ready):
    g, given, result = Graph(), "a=b, c:0/é", " y,1 "
    g.Neg(g.input(np.ones(2, "f"), name=given))
    g.nodes[-1].output[0] = result
    path = ready(g.save([result, items := g.SplitToSequence(result)], tmp_path / "model.onnx"))
    np.save("x.npy", np.float32([1, 2]))
    assert cli("run", path, "-i", f"{given}=x.npy", "--fetch", result, "-o", "y.npy")[0] == 0
    assert np.load("y.npy").tolist() == [-1, -2]
    assert cli("run", path, "-i", "x.npy", "-o", "all.npz")[0] == 0 and np.load("all.npz")[f"{items}_1"] == [-2]
    assert cli("convert", path, "part.mmrt", "--outputs", result)[0] == 0
    assert mmrt.Session("part.mmrt").outputs == [result]


@pytest.mark.parametrize(
    ("arguments", "shape"),
    [
        ([], [1, 64]),
        (["--shape", "ids=2,7"], [2, 7]),
        (["--shape", "length=9"], [1, 9]),
        (["-i", "mask=x.npy"], [2, 3]),
    ],
)
def test_bench_makes_inputs_whose_named_sizes_agree(path, cli, arguments, shape):
    np.save("x.npy", FEEDS["mask"])
    figures = json.loads(cli("bench", path, "--seconds", "0", "--json", *arguments)[1])
    assert figures["inputs"] == {"ids": shape, "mask": shape}


def test_bench_names_the_sizes_that_it_knows(path, cli):
    assert "among ['batch', 'length']" in cli("bench", path, "--shape", "tokens=9")[2]
