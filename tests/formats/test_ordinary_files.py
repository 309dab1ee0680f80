"""Files of weights where and as people keep them."""

import json
import os
import re
import zipfile

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from tests.support import assert_same, python, write_safetensors
from tests.support.saved_models import write_bundle, write_saved_model

TENSORS = {"w": np.arange(6, dtype=np.float32).reshape(2, 3), "é": np.array([7], np.int32)}
STEM = "mon modèle [1] 模型 100%"


def write_all(folder):
    """Return a path to the same tensors in each format, and in each way of naming it."""
    folder.mkdir()
    mmrt.save(folder / f"{STEM}.mmrt", TENSORS)
    np.savez(folder / f"{STEM}.npz", **TENSORS)
    (shards := folder / "shards é").mkdir()
    write_safetensors(shards / f"{STEM}.safetensors", TENSORS)
    index = json.dumps({"weight_map": dict.fromkeys(TENSORS, f"{STEM}.safetensors")}, indent=1, ensure_ascii=False)
    (shards / "model.safetensors.index.json").write_text(index, "utf-8-sig", newline="\r\n")
    prefix = write_bundle(folder / "run é" / STEM, TENSORS)
    escaped = "".join(f"\\{byte:03o}" if byte > 127 else chr(byte) for byte in STEM.encode())  # as TensorFlow writes it
    for name, spelled in (("checkpoint", escaped), ("edited", STEM)):
        prefix.with_name(name).write_text(f'model_checkpoint_path: "{spelled}"\n', "utf-8-sig", newline="\r\n")
    return [*folder.iterdir(), *shards.iterdir(), *prefix.parent.iterdir(), prefix]


@pytest.mark.parametrize("name", [STEM, os.fsdecode(b"latin \xe9")], ids=["utf-8", "undecodable"])
@pytest.mark.parametrize("kind", [str, lambda path: path, os.path.relpath], ids=["str", "Path", "relative"])
def test_any_letters_and_any_kind_of_path_give_the_tensors(tmp_path, monkeypatch, name, kind):
    monkeypatch.chdir(tmp_path)
    for path in write_all(tmp_path / name):
        mmrt.convert(kind(path), kind(converted := tmp_path / f"{name}.mmrt"))
        for source in (path, converted):
            assert_same(mmrt.load(kind(source)), TENSORS)


def test_a_folder_that_cannot_be_written_gives_the_tensors(tmp_path):
    paths = [path.relative_to(tmp_path) for path in write_all(tmp_path / "models")]
    for path in (*tmp_path.rglob("*"), tmp_path):
        path.chmod(0o555 if path.is_dir() else 0o444)
    script = """
        import mmrt, os, sys
        os.chdir(sys.argv[1])
        load = lambda: {mmrt.load(path)["w"].sum().item() for path in sys.argv[2:]}
        load()  # while every module can still be imported
        if not os.geteuid():
            os.setuid(65534)
        print(os.access("models", os.W_OK), *load())
    """
    try:
        assert python(script, tmp_path, *paths).stdout == "False 15.0\n"
    finally:
        for path in (tmp_path, *tmp_path.rglob("*")):
            path.chmod(0o755)


@pytest.mark.parametrize("closed", ["2/variables", "2"])
def test_a_folder_that_cannot_be_read_is_never_taken_for_an_absent_one(tmp_path, closed):
    (g := Builder()).input("x", [1])
    for version in "12":
        write_saved_model(tmp_path / version, g.graph, TENSORS, {}, "restore")
    script = """
        import mmrt, os, sys
        os.chdir(sys.argv[1])
        mmrt.load("."), os.chmod(".", 0o755), os.chmod(sys.argv[2], 0)
        if not os.geteuid():
            os.setuid(65534)
        try:
            mmrt.load(".")
        except PermissionError as error:
            print(error)
    """
    try:
        assert re.search(f"/{closed}[/:]", python(script, tmp_path, closed).stdout)
    finally:
        (tmp_path / closed).chmod(0o755)


def test_an_archives_comment_may_hold_any_json_values(tmp_path):
    np.savez(path := tmp_path / "a.npz", **TENSORS)
    with zipfile.ZipFile(path, "a") as archive:
        archive.comment = b'{"epoch": 3, "name": "x"}'
    mmrt.convert(path, tmp_path / "a.mmrt")
    assert mmrt.open(tmp_path / "a.mmrt").metadata == {"epoch": "3", "name": "x"}
