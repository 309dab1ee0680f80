"""What a file says cannot steer the terminal, or reach a path outside its folder."""

import json
import os
import subprocess
import sys
import zipfile

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.cli import main
from tests.support import ROOT, write_safetensors, write_tensorflow_package
from tests.support.saved_models import write_bundle, write_saved_model

NAME = "../\x1b]0;title\x07\x9b2J\u202e\r\x7f"
W = np.ones(3, np.float32)


def write_models(folder):
    blocks = mmrt.Tensor(mmrt.MemoryAllocation(W), np.float32, [3], 0, {"type": NAME})
    mmrt.save(folder / "a.mmrt", {NAME: blocks}, {NAME: NAME})
    write_safetensors(folder / "a.safetensors", {NAME: W}, {NAME: NAME})
    (folder / "a.index.json").write_text(json.dumps({"weight_map": {NAME: NAME[3:]}}))
    np.savez(folder / "a.npz", **{NAME: W, f"{NAME}2": np.array([NAME])})
    write_bundle(folder / "checkpoint", {NAME: W})
    write_tensorflow_package(folder / "a.pbmm", {NAME: W})
    (folder / "a.pbtxt").write_text(f'node {{ name: "x" {NAME} }}')
    lacking, text = Builder(), Builder()
    getattr(lacking, NAME)(lacking.const(W, NAME), name=f"{NAME}2")
    lacking.save(folder / "lacking.pb")
    text.Identity(text.const(np.array([NAME.encode()], object)), name=NAME)
    text.save(folder / "text.pb")
    write_saved_model(folder / "served", text.graph, {}, {NAME: {"inputs": {}, "outputs": {NAME: f"{NAME}:0"}}})


@pytest.mark.parametrize(
    "line",
    [
        "inspect {}",
        "inspect {} --json",
        "verify {}",
        "memory {}",
        "convert {} out/a.mmrt",
        "convert {} out/a.npz",
        "convert {} out/a.pb",
        "run {}",
        "run {} -o out",
        "run {} --signature absent",
        "bench {} --seconds 0 --profile",
    ],
)
def test_no_command_prints_a_control_character_or_writes_elsewhere(tmp_path, monkeypatch, capfd, line):
    (models := tmp_path / "models").mkdir()
    (out := tmp_path / "work/out").mkdir(parents=True)
    monkeypatch.chdir(out.parent)
    write_models(models)
    before = set(tmp_path.rglob("*"))
    for model in models.iterdir():
        main([word.format(model) for word in line.split()])
    printed = "".join(capfd.readouterr())
    assert printed and printed.replace("\n", "").isprintable()
    assert {path.parent for path in set(tmp_path.rglob("*")) - before} <= {out}


@pytest.mark.parametrize("name", ["../up", "a/../../up", "..\\up"])
def test_an_archive_is_not_given_a_member_that_unpacks_above_it(tmp_path, name):
    mmrt.save(tmp_path / "a.mmrt", {name: W})
    with pytest.raises(errors.InvalidArgumentError, match="cannot hold the name"):
        mmrt.convert(tmp_path / "a.mmrt", tmp_path / "a.npz")


def test_dots_and_slashes_that_lead_nowhere_stay_in_a_members_name(tmp_path):
    mmrt.save(tmp_path / "a.mmrt", dict.fromkeys(["a../b", "layer/..."], W))
    mmrt.convert(tmp_path / "a.mmrt", tmp_path / "a.npz")
    assert zipfile.ZipFile(tmp_path / "a.npz").namelist() == ["a../b.npy", "layer/....npy"]


@pytest.mark.parametrize("home", ["../secret", "link", "linked/secret", "pipe"])
def test_mmrt_memory_looks_only_at_files_in_the_models_folder(tmp_path, capsys, home):
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(write_safetensors(tmp_path / "secret", {"w": W}))
    (folder / "linked").symlink_to(tmp_path)
    os.mkfifo(folder / "pipe")
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {"w": home}}))
    assert main(["memory", str(folder)]) == 1
    assert ("not a regular file" if home == "pipe" else "outside its folder") in capsys.readouterr().err


def test_one_long_name_does_not_lengthen_every_row(tmp_path, capsys):
    mmrt.save(tmp_path / "a.mmrt", dict.fromkeys(["n" * 100_000, *map(str, range(100))], W))
    assert main(["inspect", str(tmp_path / "a.mmrt"), "--all"]) == 0
    assert len(capsys.readouterr().out) < 200_000


def test_a_letter_that_the_terminal_lacks_is_spelled_out(tmp_path):
    mmrt.save(tmp_path / "a.mmrt", {"重み": W})
    command, environment = [sys.executable, "-m", "mmrt", "inspect", tmp_path / "a.mmrt"], {"PYTHONIOENCODING": "ascii"}
    done = subprocess.run(command, capture_output=True, cwd=ROOT, env=os.environ | environment, check=True)
    assert rb"\u91cd\u307f" in done.stdout
