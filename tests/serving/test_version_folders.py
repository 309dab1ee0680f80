"""Live on numbered folders, and the run that warms each new Session."""

import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from benchmarks.loopback import eventually
from mmrt import errors
from mmrt.graph.node import Shape
from tests.support import flip_bit, mappings, python, write_safetensors
from tests.support.control_flow import loop_v1
from tests.support.live import (
    arrays,
    descriptors,
    failure,
    publish,
    publish_graph,
    served,
    weights,
    write_served,
    write_shards,
)
from tests.support.saved_models import with_saver, write_bundle, write_saved_model


@pytest.fixture
def root(tmp_path):
    return tmp_path / "versions"


def folder(root, number):
    (root / str(number)).mkdir(parents=True, exist_ok=True)
    return root / str(number)


def add(root, number, *, damaged=False):
    path = publish(folder(root, number) / "model.mmrt", number)
    if damaged:
        flip_bit(path, 100)


def labels(package):
    return Path(package.path).with_name("labels.txt").read_text()


def frozen(path, number):
    g = Builder()
    g.MatMul(g.input("x", [-1, 64]), np.full((64, 64), number, np.float32), name="y")
    return g.save(path)


def test_a_folder_may_hold_any_model_and_other_files_beside_it(root):
    writers = [
        lambda place, n: publish(place / "any.mmrt", n),
        lambda place, n: write_safetensors(place / "model.safetensors", weights(n)),
        write_shards,
        lambda place, n: np.savez(place / "weights.npz", **weights(n)),
        lambda place, n: write_bundle(place / "step-3", weights(n)),
        lambda place, n: publish(place / "no_suffix", n),
        lambda place, n: publish_graph(place / "model.mmrt", n),
        lambda place, n: frozen(place / "frozen.pb", n),
        write_served,
        lambda place, n: (write_served(place, 0), publish_graph(place / "converted.mmrt", n)),
    ]
    add(root, 0)
    with mmrt.Live(root, lambda package: (arrays if "a" in package else mmrt.Session)(package), settle=0) as live:
        for number, write in enumerate(writers, 1):
            write(place := folder(root, number), number)
            for name in ("tokenizer.json", "README.md", ".DS_Store", "_SUCCESS"):
                (place / name).write_text("{}")
            assert live.reload() and served(live) == live.version.folder == number, failure(live)
            with mmrt.open(root) as package:
                assert package.path == live.version.path


def test_a_worker_that_starts_under_damage_serves_the_newest_good_version(root, caplog):
    for number in (1, 2, 9, 10):
        add(root, number, damaged=number > 2)
    folder(root, 11)
    with mmrt.Live(root, arrays) as live:
        assert served(live) == 2 and "11 has no model" in failure(live) and len(caplog.messages) == 3
        assert "10/model.mmrt" in caplog.messages[1] and "from folder 2 stays" in caplog.messages[1]
        assert not live.reload() and len(caplog.messages) == 3 and len(mappings(root)) == 1
        assert [live.stats()[key] for key in ("version", "swaps", "failed_swaps", "failing")] == [2, 0, 2, True]
        (root / "11").rmdir()
        add(root, 9)
        assert live.reload() and served(live) == 9 and "10/model.mmrt" in failure(live)
        shutil.rmtree(root / "10")
        assert not live.reload() and not failure(live) and live.stats()["swaps"] == 1


def test_with_no_good_version_the_newests_error_is_raised(root):
    add(root, 1)
    add(root, 2, damaged=True)
    with pytest.raises(errors.DataLossError, match=r"2/model\.mmrt"):
        mmrt.Live(root, arrays, lambda model: False)
    assert not descriptors(root)


def test_a_saved_model_whose_variables_have_not_arrived_is_passed_over_at_the_start(root):
    write_served(folder(root, 1), 1)
    shutil.rmtree(write_served(folder(root, 2), 2) / "variables")
    with mmrt.Live(root, settle=0) as live:
        assert served(live) == 1 and failure(live)
        write_served(root / "2", 2)
        assert live.reload() and served(live) == 2


def test_removing_the_newest_folder_rolls_every_worker_back(root):
    for number in (1, 2, 3):
        add(root, number, damaged=number == 2)
    with mmrt.Live(root, arrays, watch=0.002) as first, mmrt.Live(root, arrays, watch=0.002) as second:
        for number in (4, 3, 4, 3):
            add(root, 4) if number == 4 else shutil.rmtree(root / "4")
            assert eventually(lambda number=number: served(first) == served(second) == number)
        shutil.rmtree(root / "3")
        assert eventually(lambda: served(first) == served(second) == 1) and "2/model.mmrt" in failure(first)
        shutil.rmtree(root)
        assert eventually(lambda: "No such file" in failure(first)) and served(first) == 1
        add(root, 4)
        assert eventually(lambda: served(first) == 4) and not failure(first)


def test_the_live_version_stays_while_its_own_folder_is_written_again(root):
    add(root, 1)
    add(root, 2)
    with mmrt.Live(root, arrays) as live:
        add(root, 2, damaged=True)
        assert not live.reload() and served(live) == 2 and failure(live)
        (root / "2/model.mmrt").unlink()
        assert live.reload() and served(live) == 1


def test_the_same_weights_in_a_new_folder_are_a_new_version(root):
    """What lies beside them, such as a tokenizer, may differ."""
    add(root, 1)
    with mmrt.Live(root, lambda package: package.path) as live:
        shutil.copytree(root / "1", root / "2")
        assert live.reload() and (live.version.number, live.version.folder) == (2, 2)


def test_a_version_that_lacked_a_file_beside_its_model_is_tried_again_when_that_comes(root):
    add(root, 1)
    (root / "1/labels.txt").write_text("cat")
    with mmrt.Live(root, labels, watch=0.002, settle=0) as live:
        add(root, 2)
        assert eventually(lambda: "labels.txt" in failure(live))
        (root / "2/labels.txt").write_text("dog")
        assert eventually(lambda: live.version.folder == 2)


def test_a_version_waits_for_a_file_that_is_still_arriving_beside_its_model(root, monkeypatch):
    def write_more(seconds):
        time.sleep(seconds)
        if word := next(words, None):
            with open(root / "2/labels.txt", "a") as file:
                file.write(word)

    add(root, 1)
    (root / "1/labels.txt").write_text("cat")
    with mmrt.Live(root, labels, settle=0.05) as live:
        add(root, 2)
        (root / "2/labels.txt").write_text("cat")
        words = iter([" dog", " bird"])
        monkeypatch.setattr("mmrt.serving.live.time", SimpleNamespace(sleep=write_more))
        assert eventually(live.reload)
        with live.pin() as model:
            assert model == "cat dog bird" and live.stats()["failed_swaps"] == 0


def test_a_load_may_write_in_its_folder(root):
    add(root, 1)
    with mmrt.Live(root, lambda package: Path(package.path).with_name("cache").write_text("x"), settle=0) as live:
        add(root, 2)
        (root / "2/cache").write_text("old")
        assert live.reload() and not live.reload() and not failure(live)


def test_a_rollback_holds_until_there_is_a_newer_good_folder(root):
    add(root, 1)
    add(root, 2)
    with mmrt.Live(root, arrays) as live:
        add(root, 3)
        live.reload()
        shutil.rmtree(root / "2")
        assert live.rollback().folder == 2 and not live.reload()
        add(root, 4, damaged=True)
        assert not live.reload() and served(live) == 2
        add(root, 4)
        assert live.reload() and served(live) == 4
        shutil.rmtree(root / "4")
        assert live.reload() and served(live) == 3


@pytest.mark.parametrize("seed", range(4))
def test_after_any_changes_the_newest_good_folder_is_live(root, seed, monkeypatch):
    monkeypatch.setattr("mmrt.serving.live._TICK", 0)  # each change is to another inode
    rng, good = np.random.default_rng(seed), {0}
    add(root, 0)
    with mmrt.Live(root, arrays) as live:
        for number, kind in zip(rng.integers(1, 6, 30), rng.choice(["good", "damaged", "gone"], 30), strict=True):
            shutil.rmtree(root / str(number), ignore_errors=True)
            live.reload()
            good.discard(number)
            if kind != "gone":
                add(root, number, damaged=kind == "damaged")
                good |= {number} if kind == "good" else set()
            live.reload()
            assert served(live) == max(good)
            assert bool(failure(live)) == (max(int(each.name) for each in root.iterdir()) not in good)


@pytest.mark.parametrize("write", [publish_graph, frozen, lambda path, n: write_served(path.parent, n)])
def test_a_session_has_run_before_it_serves_and_its_first_request_builds_nothing(root, write):
    write(folder(root, 1) / "model", 1)
    with mmrt.Live(root, settle=0) as live, live.pin() as session:
        before = session.stats()
        assert served(live) == 1 and (before["runs"], before["errors"], live.stats()["runs"]) == (1, 0, 1)
        assert session.stats()["programs"] == before["programs"] == 1


def test_a_new_version_is_warmed_for_the_calls_that_the_old_one_answered(tmp_path):
    def write(number):
        g = Builder()
        g.Relu(g.MatMul(g.input("x", [-1, 64]), np.full((64, 64), number, np.float32), name="y"), name="z")
        g.Neg(g.input("other", [-1]), name="w")
        mmrt.convert(g.save(tmp_path / "frozen.pb"), tmp_path / "model.mmrt")

    def programs_built():
        with live.pin() as session:
            before = session.stats()["programs"]
            session.run("z", {"x": np.ones((1, 64))})
            return session.stats()["programs"] - before

    write(1)
    with mmrt.Live(tmp_path / "model.mmrt") as live:
        assert programs_built() == 1
        write(2)
        assert live.reload() and programs_built() == 0 and live.stats()["runs"] == 2


def test_warming_a_converted_model_reads_no_graph(tmp_path):
    code = "import mmrt, sys; mmrt.Live(sys.argv[1]); print('mmrt.runtime.planner' in sys.modules)"
    assert python(code, publish_graph(tmp_path / "model.mmrt", 1)).stdout == "False\n"


def test_a_session_that_its_check_runs_is_not_run_again(tmp_path):
    path = publish_graph(tmp_path / "model.mmrt", 1)
    with (
        mmrt.Live(path, check=lambda session: session.run("y", {"x": np.ones((1, 64))})) as live,
        live.pin() as session,
    ):
        assert session.stats()["runs"] == 1


def test_warming_changes_no_state(tmp_path):
    g = Builder()
    g.VarHandleOp(name="w", dtype=np.float32, shape=Shape([1]))
    g.ReadVariableOp("w", "^" + g.AssignAddVariableOp("w", g.input("x", [1])), name="y")
    signatures = {"serving_default": {"inputs": {"x": "x:0"}, "outputs": {"y": "y:0"}}}
    write_saved_model(tmp_path, with_saver(g, {"w": "w"}), {"w": np.zeros(1, np.float32)}, signatures, "restore")
    with mmrt.Live(tmp_path, settle=0) as live, live.pin() as session:
        assert session.signatures["serving_default"](x=[5])["y"] == [5]


def test_a_model_that_refuses_the_made_up_input_still_goes_live(tmp_path):
    g = Builder()
    g.Reshape(g.input("x", [-1]), np.int32([7, 3]), name="y")
    with mmrt.Live(g.save(tmp_path / "frozen.pb"), settle=0) as live, live.pin() as session:
        assert session.stats()["errors"] == 0 and session.run("y", {"x": np.ones(21)}).shape == (7, 3)


def test_a_loop_that_the_made_up_input_would_never_end_is_cut_short(tmp_path):
    g = Builder()
    limit = g.Enter(g.const(np.float32(100)), frame_name="loop", is_constant=True)
    (end,) = loop_v1(g, [g.input("x", [])], lambda x: g.Less(x, limit), lambda x: [g.Square(x)])
    g.Identity(end, name="y")
    with mmrt.Live(g.save(tmp_path / "frozen.pb"), settle=0) as live, live.pin() as session:
        assert session.run("y", {"x": 2}) == 256
