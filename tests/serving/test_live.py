"""Live: pins, swaps, refusals and rollback."""

import asyncio
import gc
import json
import logging
import os
import pickle
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmrt
from benchmarks.loopback import eventually
from mmrt import errors
from mmrt.memory import process_memory
from tests.support import flip_bit, mappings, python
from tests.support.live import arrays, content, descriptors, number_of, publish, publish_graph, served


@pytest.fixture(autouse=True)
def no_cycle_collector():
    gc.disable()
    yield
    gc.enable()


@pytest.fixture
def path(tmp_path):
    return publish(tmp_path / "current.mmrt", 1)


@pytest.fixture
def live(path):
    with mmrt.Live(path, arrays) as live:
        yield live


class Gate:
    """Stops whoever calls it, once `shut`, until it is opened."""

    def __init__(self):
        self.shut, self.reached, self.opened = False, threading.Event(), threading.Event()

    def __call__(self, *_):
        if self.shut:
            self.reached.set()
            assert self.opened.wait(60)


class Closing(dict):
    def __init__(self, package, close):
        super().__init__(package.arrays())
        self.close = close


def test_a_request_keeps_its_version_which_is_unmapped_when_it_ends(tmp_path):
    path = publish_graph(tmp_path / "current.mmrt", 1)
    with mmrt.Live(path) as live:
        pin = live.pin()
        with pin as old:
            publish_graph(path, 2)
            assert live.reload() and (number_of(old), served(live)) == (1, 2)
            assert (pin.version.number, live.version.number) == (1, 2)
            assert live.status()["old_pins"] == 1 and len(mappings(path)) == 2
        eventually(lambda: len(mappings(path)) == 1)
        assert live.status()["old_pins"] == 0 and "closed" in repr(old)
    assert not mappings(path) and not descriptors(tmp_path)


def test_status_says_what_is_live_and_what_was(live, path, caplog):
    caplog.set_level(logging.INFO, "mmrt")
    first = live.status()
    publish(path, 2)
    live.reload()
    with live.pin(), mmrt.open(path) as package:
        status = json.loads(json.dumps(live.status()))
        assert status["live"]["content_id"] == package.content_id
    assert (status["live"]["number"], status["live"]["metadata"], status["live"]["pins"]) == (2, {"step": "2"}, 1)
    assert status["live"]["since"] > first["live"]["since"] and first["previous"] is None
    assert status["previous"].items() <= first["live"].items() and status["failure"] is None
    assert caplog.messages == [f"{path}: {live.version} is live"]


def test_the_first_load_raises_and_holds_nothing(path, tmp_path):
    with pytest.raises(errors.NotFoundError, match="absent"):
        mmrt.Live(tmp_path / "absent")
    with pytest.raises(errors.FailedPreconditionError, match="check"):
        mmrt.Live(path, arrays, lambda model: False)
    with pytest.raises(ZeroDivisionError):
        mmrt.Live(path, lambda package: 1 / 0)
    flip_bit(path, 100)
    with pytest.raises(errors.DataLossError, match="'a'"):
        mmrt.Live(path, arrays)
    assert not descriptors(tmp_path)


@pytest.mark.parametrize(
    ("source", "options"),
    [(3, {}), ("m", {"watch": -1}), ("m", {"watch": "1"}), ("m", {"settle": np.nan}), ("memory://m", {"watch": True})],
)
def test_a_wrong_argument_is_refused(source, options):
    with pytest.raises(errors.InvalidArgumentError):
        mmrt.Live(source, **options)


def test_the_same_content_is_not_a_new_version(path):
    checked = []
    with mmrt.Live(path, arrays, lambda model: checked.append(number_of(model))) as live:
        assert not live.reload()
        publish(path, 1)
        assert not live.reload() and not live.reload(force=True)
        assert (live.version.number, live.status()["previous"], checked) == (1, None, [1])


@pytest.mark.parametrize("refuse", [lambda: False, lambda: np.False_, lambda: 1 / 0, sys.exit])
def test_a_refused_version_is_tried_and_logged_once(path, caplog, refuse):
    checked, closed = [], []

    def check(model):
        checked.append(number_of(model))
        return refuse() if checked[-1] == 2 else None

    with mmrt.Live(path, lambda package: Closing(package, lambda: closed.append(1)), check) as live:
        publish(path, 2)
        assert not live.reload() and not live.reload()
        path.chmod(0o600)
        assert not live.reload()
        assert (served(live), checked, len(closed), len(caplog.messages)) == (1, [1, 2], 1, 1)
        assert live.status()["failure"]["error"] in caplog.text and len(mappings(path)) == 1
        assert not live.reload(force=True) and checked == [1, 2, 2]
        publish(path, 3)
        assert live.reload() and served(live) == 3 and live.status()["failure"] is None


def test_a_failure_reaches_the_log_as_one_inert_line(tmp_path, caplog):
    def check(model):
        if number_of(model) == 2:
            raise ValueError("%s\n\x1b[2Jforged")

    path = publish(tmp_path / "two\nlines", 1)
    with mmrt.Live(path, arrays, check) as live:
        publish(path, 2)
        live.reload()
    assert caplog.messages[0].isprintable() and caplog.messages[0].endswith(r"ValueError: %s\n\x1b[2Jforged")


def test_one_flipped_bit_is_named_and_refuses_the_swap(live, path):
    for number in (1, 2):  # damage to a copy of the live version too
        with mmrt.open(publish(path, number)) as package:
            offset = package["b"].offset
        flip_bit(path, offset + 77)
        with pytest.raises(errors.DataLossError, match="tensor 'b'"):
            mmrt.open(path).verify()
        assert not live.reload() and served(live) == 1
        assert "tensor 'b'" in live.status()["failure"]["error"]


def test_swaps_under_load_mix_nothing_and_leak_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("mmrt.serving.live._TICK", 0)  # each flip is to another inode
    files, path = [publish_graph(tmp_path / f"v{n}.mmrt", n) for n in range(3)], tmp_path / "current"
    path.symlink_to(files[0])
    done = threading.Event()

    def requests():
        seen = set()
        while not done.wait(0.0002):
            pin = live.pin()
            with pin as session:
                assert number_of(session) == number_of(session) == (pin.version.number - 1) % 3
            seen.add(pin.version.number)
        return seen

    def held():
        return len(mappings(tmp_path)), descriptors(tmp_path)

    def swap(number):
        (tmp_path / "next").symlink_to(files[number % 3])
        os.replace(tmp_path / "next", path)
        assert live.reload()

    with mmrt.Live(path, check=number_of) as live, ThreadPoolExecutor() as pool:
        swap(1)
        before, clients = held(), [pool.submit(requests) for _ in range(3)]
        try:
            for number in range(2, 202):
                swap(number)
        finally:
            done.set()
        assert all(len(client.result()) > 1 for client in clients) and live.version.number == 202
        assert before[0] == 1 and eventually(lambda: held() == before)


def test_opening_reads_nothing_and_a_version_is_warm_before_it_serves(tmp_path):
    def resident():
        return process_memory(path).file_resident

    path, size, warm = tmp_path / "large.mmrt", 32 << 20, []
    mmrt.save(path, {"w": np.ones(size, np.uint8)}, fsync=False)
    with mmrt.open(path):
        assert resident() < size / 4
    with mmrt.Live(path, arrays, lambda model: warm.append(resident() >= size)) as live:
        assert warm == [True] and live.status()["live"]["number"] == 1


def test_reloads_take_turns_and_block_neither_pins_nor_status(path):
    gate, checked = Gate(), []
    with mmrt.Live(path, arrays, lambda model: gate(checked.append(1))) as live, ThreadPoolExecutor() as pool:
        gate.shut = publish(path, 2)
        reloads = [pool.submit(live.reload) for _ in range(4)]
        assert gate.reached.wait(60) and served(live) == live.status()["live"]["number"] == 1
        gate.opened.set()
        assert sorted(each.result() for each in reloads) == [False, False, False, True] and len(checked) == 2


def test_loading_lets_other_threads_run_and_leaves_the_profiler_as_it_was(path):
    def check(model):
        seen, deadline = len(turns), time.monotonic() + 30
        while turns and len(turns) == seen and time.monotonic() < deadline:
            pass
        return not turns or len(turns) > seen

    def request():
        while not done.wait(0.001):
            turns.append(1)

    def profiler(*event):
        pass

    turns, done, interval = [], threading.Event(), sys.getswitchinterval()
    with mmrt.Live(path, arrays, check) as live, ThreadPoolExecutor() as pool:
        pool.submit(request)
        eventually(lambda: turns)
        try:
            sys.setswitchinterval(1000)  # so that Python never takes the GIL from the check
            publish(path, 2)
            assert live.reload() and sys.getprofile() is None
            sys.setswitchinterval(interval)
            sys.setprofile(profiler)
            assert live.rollback() and sys.getprofile() is profiler
        finally:
            sys.setprofile(None)
            sys.setswitchinterval(interval)
            done.set()


def test_a_swap_from_inside_a_check_is_refused_and_does_not_hang(path):
    lives = []
    with mmrt.Live(path, arrays, lambda model: [live.reload() for live in lives]) as live:
        lives.append(live)
        publish(path, 2)
        assert not live.reload() and "inside its own" in live.status()["failure"]["error"]


def test_a_slow_teardown_is_not_the_last_requests(path):
    gate = Gate()
    with mmrt.Live(path, lambda package: Closing(package, gate)) as live:
        with live.pin():
            gate.shut = publish(path, 2)
            live.reload()
            assert not gate.reached.is_set()
        assert gate.reached.wait(60) and served(live) == 2
        gate.opened.set()


def test_a_model_with_no_close_is_freed_outside_the_last_request(path, monkeypatch):
    monkeypatch.setattr("mmrt.serving.versions._GRACE", (0.002, 30_000))
    freed_in = []

    class Model:
        def __init__(self, package):
            weakref.finalize(self, lambda: freed_in.append(threading.get_ident()))

    with mmrt.Live(path, Model) as live:
        with live.pin() as model:
            publish(path, 2)
            live.reload()
        threading.Event().wait(0.02)
        del model
        assert eventually(lambda: freed_in) != [threading.get_ident()]


def test_a_close_that_raises_is_logged_and_the_swap_stands(path, caplog):
    with mmrt.Live(path, lambda package: Closing(package, lambda: 1 / 0)) as live:
        publish(path, 2)
        assert live.reload() and served(live) == 2 and "closing version 1" in caplog.text


def test_pins_nest_end_on_errors_and_may_end_in_another_thread(live):
    outer, abandoned = live.pin(), live.pin()
    with pytest.raises(KeyError), outer, live.pin():
        assert live.status()["live"]["pins"] == 2
        with pytest.raises(errors.FailedPreconditionError, match="held already"), outer:
            pass
        raise KeyError
    outer.__enter__()
    abandoned.__enter__()
    with ThreadPoolExecutor() as pool:
        pool.submit(outer.__exit__, None, None, None).result()
    del abandoned
    assert live.status()["live"]["pins"] == 0


def test_close_lets_requests_finish_and_refuses_the_rest(live, path, tmp_path):
    publish(path, 2)
    live.reload()
    with live.pin() as model:
        live.close()
        assert number_of(model) == 2 and (live.status()["live"], live.status()["old_pins"]) == (None, 1)
    del model
    for call in (lambda: served(live), live.reload, live.rollback):
        with pytest.raises(errors.FailedPreconditionError, match="closed"):
            call()
    assert eventually(lambda: not descriptors(tmp_path))


def test_a_version_that_is_loading_at_close_never_goes_live(path, tmp_path):
    gate = Gate()
    with mmrt.Live(path, arrays, gate) as live, ThreadPoolExecutor() as pool:
        gate.shut = publish(path, 2)
        reloaded = pool.submit(live.reload)
        assert gate.reached.wait(60)
        live.close()
        gate.opened.set()
        assert not reloaded.result() and live.status()["live"] is None and not descriptors(tmp_path)


def test_a_live_does_not_pickle(live):
    with pytest.raises(TypeError, match="its process"):
        pickle.dumps(live)


def test_a_relative_path_survives_a_change_of_folder(path, monkeypatch):
    monkeypatch.chdir(path.parent)
    with mmrt.Live(path.name, arrays) as live:
        monkeypatch.chdir("/")
        publish(path, 2)
        assert live.reload()


@pytest.mark.parametrize("mode", ["auto", "copy"])
def test_rollback_holds_until_the_file_changes_again(path, mode):
    with mmrt.Live(path, arrays, mode=mode) as live:
        with pytest.raises(errors.FailedPreconditionError, match="no previous"):
            live.rollback()
        first = live.version
        publish(path, 2)
        live.reload()
        assert live.rollback() == first == live.version and live.status()["rolled_back"]
        path.chmod(0o600)
        assert not live.reload() and served(live) == 1 and live.status()["previous"]["number"] == 2
        assert live.reload(force=True) and served(live) == 2
        live.rollback()
        publish(path, 2)
        assert live.reload() and served(live) == 2 and not live.status()["rolled_back"]


def test_rollback_keeps_the_part_of_a_file_that_was_opened(tmp_path):
    path = tmp_path / "bundle"
    path.write_bytes(bytes(128) + content(tmp_path, 1))
    with mmrt.Live(path, arrays, offset=128) as live:
        (tmp_path / "next").write_bytes(bytes(128) + content(tmp_path, 2))
        os.replace(tmp_path / "next", path)
        assert live.reload() and live.rollback().number == served(live) == 1


@pytest.mark.parametrize("damage", [lambda old, new: new, lambda old, new: old[:99] + b"!" + old[100:], lambda *_: b""])
def test_rollback_to_bytes_that_have_changed_is_refused(live, path, tmp_path, damage):
    os.link(path, old := tmp_path / "old")
    publish(path, 2)
    live.reload()
    old.write_bytes(damage(old.read_bytes(), content(tmp_path, 3)))
    with pytest.raises(errors.DataLossError):
        live.rollback()
    assert served(live) == 2 and live.status()["failure"] and not live.status()["rolled_back"]


def test_the_loop_runs_on_while_a_swap_is_awaited(path):
    async def main():
        gate.shut = publish(path, 2)
        reloading = asyncio.ensure_future(live.areload())
        async with live.pin() as model:
            while not gate.reached.is_set():
                await asyncio.sleep(0.001)
            gate.opened.set()
            assert await reloading and (number_of(model), served(live)) == (1, 2)
        assert (await live.arollback()).number == served(live) == 1

    gate = Gate()
    with mmrt.Live(path, arrays, gate) as live:
        asyncio.run(main())
        assert live.status()["old_pins"] == 0


def test_a_session_imports_none_of_this(tmp_path):
    code = "import mmrt, sys; mmrt.Session(sys.argv[1]); print([name for name in sys.modules if '.serving' in name])"
    assert python(code, publish_graph(tmp_path / "model.mmrt", 1)).stdout == "[]\n"
