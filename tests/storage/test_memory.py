"""`package.memory()` and `mmrt memory`, held against the kernel's own figures."""

import ctypes
import json
import mmap
import multiprocessing
import os
import re
import shutil
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import memory
from mmrt.cli import census, main
from tests.staging.test_staging import write_served, write_shards
from tests.support import ROOT, python, require_lease, smaps, write_safetensors

MIB = 1 << 20
HOLDER = """
import json, mmrt, sys
(package := mmrt.open(sys.argv[1])).prefetch()
while True:
    print(json.dumps(package.memory()), flush=True)
    sys.stdin.readline() or sys.exit()
"""


def listed_for(path, pid="self"):
    return tuple(smaps(pid, field, path) for field in ("Size", "Rss", "Pss", "Anonymous"))


@contextmanager
def holder(path, *arguments):
    """Give another process that has all of a model mapped in."""
    command = [sys.executable, "-c", HOLDER, path, *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, cwd=ROOT) as child:
        assert child.stdout.readline()
        yield child


@pytest.fixture
def path(tmp_path):
    mmrt.save(path := tmp_path / "a model.mmrt", {name: np.ones(8 * MIB, np.uint8) for name in "ab"})
    return path


@pytest.fixture
def survey(capsys):
    def run(path, as_json=True):
        assert main(["memory", str(path), *["--json"] * as_json]) == 0
        printed = capsys.readouterr().out
        return json.loads(printed) if as_json else printed

    return run


def test_the_figures_are_the_kernels_in_two_processes(path, survey):
    package = mmrt.open(path)
    assert package.memory() == listed_for(path) and package.memory().resident < 8 * MIB
    package.prefetch()
    whole = package.memory().mapped
    assert (
        package.memory() == listed_for(path) == (whole, whole, whole, 0)
        and 0 <= whole - path.stat().st_size < mmap.PAGESIZE
    )
    with holder(path) as other:
        print(file=other.stdin, flush=True)
        theirs = tuple(json.loads(other.stdout.readline()))
        assert (
            package.memory()
            == listed_for(path)
            == theirs
            == listed_for(path, other.pid)
            == (whole, whole, whole // 2, 0)
        )
        facts = survey(path)
    assert {each["pid"]: tuple(each[key] for key in memory.Memory._fields) for each in facts["processes"]} == {
        os.getpid(): theirs,
        other.pid: theirs,
    }
    assert facts["total"] == {"resident": 2 * whole, "proportional": whole, "private": 0}


def test_written_pages_are_private_and_no_page_counts_twice(path, monkeypatch):
    monkeypatch.setattr(memory, "_PAGEMAP_STEP", 1000)
    package = mmrt.open(path, huge_pages=False)
    twin = mmrt.MMapAllocation(path, map_private=True, huge_pages=False)  # as torch is given
    ctypes.memset(twin.address, 7, MIB)
    assert package.memory().private == listed_for(path)[3] == MIB
    package.prefetch()
    assert np.frombuffer(twin, np.uint8).sum() > 22 * MIB
    whole, (_, listed, proportional, _) = package.memory().mapped, listed_for(path)
    assert package.memory() == (whole, whole + MIB, proportional, MIB) and listed == 2 * whole


def test_another_part_of_the_file_is_not_counted(path, tmp_path):
    (both := tmp_path / "both").write_bytes(path.read_bytes().ljust(32 * MIB, b"\0") + path.read_bytes())
    first, second = mmrt.open(both, length=path.stat().st_size), mmrt.open(both, offset=32 * MIB)
    second.prefetch()
    assert first.memory().resident < 8 * MIB < second.memory().resident == first.memory().mapped


def test_copies_are_private(path, tmp_path):
    size = path.stat().st_size
    assert mmrt.open(path, mode="copy").memory() == mmrt.open(path.read_bytes()).memory() == (0, size, size, size)
    package = mmrt.open(write_safetensors(tmp_path / "odd", {"w": np.ones(1000, np.float32)}, misalign=1))
    assert package.memory().private == 0 and package["w"].copied and package.memory().private == 4000


@pytest.mark.parametrize("replace", [os.replace, shutil.copyfile])
def test_a_file_that_was_replaced_is_still_counted_and_is_marked(path, tmp_path, survey, replace):
    (old := mmrt.open(path)).prefetch()
    if replace is shutil.copyfile:
        require_lease(path)
    mmrt.save(tmp_path / "next", {"w": np.ones(9)})
    replace(tmp_path / "next", path)
    old.prefetch()
    new = mmrt.open(path)
    assert old.memory().resident > 16 * MIB and new.memory().mapped == mmap.PAGESIZE
    rows = {each["replaced"]: each["resident"] for each in survey(path)["processes"]}
    assert rows == {True: old.memory().resident, False: mmap.PAGESIZE}
    assert f"{os.getpid()}*" in survey(path, as_json=False)


def infer(model, everyone):
    package, session = INHERITED.get(model) or ((opened := mmrt.open(model)), mmrt.Session(opened, threads=2))
    before = memory.process_memory().private
    answers = {float(session.run("y", {"x": np.ones((rows, 4096), np.float32)})[0, 0]) for rows in (1, 16)}
    everyone.wait()
    figures = package.memory(), memory.process_memory().private - before, answers
    everyone.wait()
    return figures


INHERITED = {}


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_four_workers_hold_one_copy_after_inference(tmp_path, monkeypatch, method):
    g, weights = Builder(), np.full((4096, 4096), 0.5, np.float32)
    g.MatMul(g.input("x", [-1, 4096]), weights, name="y")
    mmrt.convert(g.save(tmp_path / "model.pb"), model := tmp_path / "model.mmrt")
    if method == "fork":
        monkeypatch.setitem(INHERITED, model, (package := mmrt.open(model), mmrt.Session(package, threads=2)))
    context = multiprocessing.get_context(method)
    with context.Manager() as manager, ProcessPoolExecutor(4, context) as pool:
        everyone = manager.Barrier(4, timeout=100)
        figures, grown, answers = zip(*pool.map(infer, [model] * 4, [everyone] * 4), strict=True)
    assert answers == ({2048},) * 4 and max(grown) < weights.nbytes / 8
    assert all(each.resident >= weights.nbytes and not each.private for each in figures)
    assert sum(each.proportional for each in figures) == pytest.approx(weights.nbytes, rel=0.1)


def test_the_cache_is_measured_without_filling_it(path, survey, monkeypatch):
    monkeypatch.setattr(census, "_STEP", 4 * MIB)
    assert survey(path)["cached"] == survey(path)["bytes"] == path.stat().st_size
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 8 * MIB, os.POSIX_FADV_DONTNEED)
    if (cached := survey(path)["cached"]) == path.stat().st_size:
        pytest.skip("this file system lives in memory")
    assert survey(path)["cached"] == cached == path.stat().st_size - 8 * MIB
    assert "50%" in survey(path, as_json=False) and "No process maps" in survey(path, as_json=False)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs a file of another user")
def test_what_the_kernel_hides_from_another_user_is_said_to_be_unknown(path):
    path.chmod(0o644)
    code = """
        import os, sys
        from mmrt.cli import main
        main(["memory", sys.argv[1], "--json"])
        file = os.open(sys.argv[1], os.O_RDONLY)
        os.seteuid(65534)
        main(["memory", f"/proc/self/fd/{file}"])
    """
    printed = python(code, path).stdout
    assert re.search(r"unknown.*owns the file or may write it.*\d+ process(es)? could not be read", printed, re.DOTALL)


@pytest.mark.parametrize("write", [write_shards, write_served])
def test_a_folder_is_all_of_its_models_files(tmp_path, survey, write):
    folder = write(tmp_path / "model", {"a": np.ones(5000), "b": np.ones(7000)})
    with holder(folder) as other:
        facts = survey(folder)
    files = [file for file in folder.rglob("*") if file.is_file()]
    assert sorted(file["path"] for file in facts["files"]) == sorted(map(os.path.realpath, files))
    assert [each["pid"] for each in facts["processes"]] == [other.pid]
    assert facts["total"]["resident"] >= facts["bytes"] == sum(file.stat().st_size for file in files)


def test_a_process_is_found_under_any_name_of_the_file_and_cannot_steer_the_terminal(path, survey, monkeypatch):
    monkeypatch.setattr("mmrt.cli.sharing._COMMAND", 1000)
    os.link(path, other_name := path.with_name("linked\n"))
    with holder(other_name, "\x1b[2J", b"\xff") as other:
        printed = survey(path, as_json=False)
    assert re.search(rf"(?m)^{other.pid} .*\\x1b\[2J \\udcff +[█#]{{20}} +16.8 MB +16.8 MB +0 bytes$", printed)
    assert printed.replace("\n", "").isprintable() and re.search(r"(?m)^total +1 process ", printed)
