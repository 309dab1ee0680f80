import json
import subprocess
import sys

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt.cli import main
from tests.support import ROOT, assert_close, dense_model, flip_bit
from tests.support.saved_models import write_saved_model

ANSWER, X = dense_model()[1], np.ones((2, 64), np.float32)


@pytest.fixture
def cli(model, capsys, monkeypatch):
    monkeypatch.chdir(model.parent)
    np.save("x.npy", X)

    def run(line):
        try:
            status = main(line.split())
        except SystemExit as stop:
            status = stop.code
        return status, *capsys.readouterr()

    return run


def test_convert_reports_and_verify_accepts(cli):
    status, out, _ = cli("convert model.pb small.mmrt --outputs hidden --min-bytes 100 --no-layouts")
    assert status == 0 and "52.0 kB  2 tensors" in out and "layouts" not in out
    assert cli("verify small.mmrt model.mmrt")[1].count(": OK") == 2


@pytest.mark.parametrize("name", ["model.mmrt", "model.pb"])
def test_inspect_lists_inputs_outputs_tensors_and_ops(cli, name):
    facts = json.loads(cli(f"inspect {name} --json")[1])
    assert facts["inputs"] == [{"name": "x:0", "dtype": "float32", "shape": [-1, 64]}]
    assert [output["name"] for output in facts["outputs"]] == ["y:0"] and facts["ops"]["MatMul"] == 2
    assert facts["tensors"][0] == {"name": "w1", "dtype": "float32", "shape": [64, 200], "bytes": 51_200}
    rows = [line.split() for line in cli(f"inspect {name}")[1].splitlines()]
    assert ["x:0", "float32", "[?,", "64]"] in rows and ["MatMul", "2"] in rows


def test_names_from_a_file_cannot_steer_the_terminal_or_the_output_path(cli, tmp_path):
    g = Builder()
    g.Neg(g.const(np.ones(9), "\x1b[2J"), name="../../up")
    g.save("odd.pb")
    mmrt.save("odd.mmrt", {"\x1b[2J": [1]}, {"\n": "\x07"})
    printed = "".join(cli(line)[1] for line in ("inspect odd.pb", "inspect odd.mmrt", "run odd.pb -o results"))
    assert printed.count(r"\x1b[2J") == 2 and printed.replace("\n", "").isprintable()
    assert [path.name for path in (tmp_path / "results").iterdir()] == ["______up.npy"]


def test_run_reads_and_writes_npy(cli):
    assert cli("run model.mmrt -i x.npy -o y.npy")[0] == cli("run model.mmrt -i x.npy -o all.npz")[0] == 0
    assert np.array_equal(np.load("all.npz")["y"], np.load("y.npy"))
    assert cli("run model.pb --feed x:0=x.npy --fetch y:0,hidden --out results --threads 1")[0] == 0
    for path in ("y.npy", "results/y.npy"):
        assert_close(np.load(path), ANSWER(X))
    assert np.load("results/hidden.npy").shape == (2, 200)
    assert cli("run model.mmrt -i x.npy")[1].startswith("y:0  float32[2, 48]\n[[")


def test_bench_times_made_up_inputs_and_each_step(cli):
    figures = json.loads(cli("bench model.mmrt --seconds 0 --shape 5,64 --profile --json")[1])
    assert figures["inputs"] == {"x:0": [5, 64]} and figures["median_ms"] > 0 and figures["shared_bytes"] > 0
    assert [step["step"] for step in figures["steps"]] == ["gemm 5x64x200", "gemm 5x200x48"]
    assert "GFLOP/s" in cli("bench model.mmrt --seconds 0 --profile")[1]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("", "COMMAND"),
        ("convert model.pb", "destination"),
        ("convert model.pb out --min-bytes 0", "positive"),
        ("convert absent.pb out", "NotFoundError: cannot open absent.pb"),
        ("convert model.pb no/such/folder", "cannot write no/such/folder"),
        ("inspect empty", "directory"),
        ("verify model.pb", "no checksums"),
        ("memory absent.mmrt", "NotFoundError: cannot examine absent.mmrt"),
        ("memory empty", "directory"),
        ("memory /dev/null", "not a regular file"),
        ("run model.mmrt", "must be fed"),
        ("run model.mmrt -i absent.npy", "cannot read absent.npy"),
        ("run model.mmrt -i model.pb", "not a whole .npy"),
        ("run model.mmrt -i z=x.npy", "no node named 'z'"),
        ("run model.mmrt -i x.npy --fetch y,hidden -o one.npy", "one result"),
        ("run model.mmrt", "with -i NAME=FILE.npy"),
        ("run model.mmrt -i x.npy -o model.pb", "cannot create model.pb"),
        ("bench model.mmrt --shape 1,63", "needs [?, 64]"),
        ("bench model.mmrt --shape big", "not a shape"),
        ("bench model.mmrt --shape 999999999,999999999", "too large"),
    ],
)
def test_a_mistake_prints_one_line(cli, model, line, cause):
    model.with_name("empty").mkdir()
    status, out, error = cli(line)
    assert status and not out and cause in error and error.count("\n") == 1


def test_the_module_exits_non_zero_with_no_traceback(model):
    flip_bit(model, 100)
    done = subprocess.run([sys.executable, "-m", "mmrt", "verify", model], capture_output=True, text=True, cwd=ROOT)
    assert (done.returncode, done.stderr) == (
        1,
        f"DataLossError: {model} is damaged: tensor 'w1' does not match its checksum\n",
    )


def test_verify_goes_on_after_a_failure(cli):
    status, out, err = cli("verify model.mmrt absent.mmrt model.pb model.mmrt")
    assert (status, out.count(": OK"), len(err.splitlines())) == (1, 2, 2) and "absent.mmrt" in err


def test_outputs_may_be_the_keys_of_a_signature_which_then_keeps_those_alone(cli):
    g = Builder()
    g.Neg(g.input("x", [2]), name="first")
    g.Absent("x", name="second")
    both = {"inputs": {"x": "x:0"}, "outputs": {"negated": "first:0", "other": "second:0"}}
    write_saved_model("saved", g.graph, {}, {"both": both, "last": both | {"outputs": {"other": "second:0"}}})
    assert cli("convert saved kept.mmrt --outputs negated --strict")[0] == 0
    signatures = mmrt.Session("kept.mmrt").signatures
    results = signatures["both"](x=[1, 2])
    assert list(signatures) == ["both"] and list(results) == ["negated"] and results["negated"].tolist() == [-1, -2]
