"""Batcher: who is joined with whom, what each gets back, and that no caller can harm another."""

import asyncio
import gc
import json
import pickle
import signal
import threading
import time
import weakref
from collections import OrderedDict, namedtuple
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import mmrt
from benchmarks.loopback import eventually
from mmrt import errors
from tests.support import dense_model
from tests.support.disruption import Child, interrupted, points_in
from tests.support.live import arrays, publish

Pair = namedtuple("Pair", "first second")


def rows(*values, width=2, dtype=float):
    return np.repeat(np.array(values, dtype)[:, None], width, 1)


def double(x):
    return x * 2


class Held:
    """A Batcher whose runs can be held up, so that requests gather behind one. `calls` has each run's arguments."""

    def __init__(self, function, **options):
        self.calls, self._reached, self._opened = [], threading.Event(), threading.Event()
        self._opened.set()

        def run(*args, **kwargs):
            self.calls.append(args)
            self._reached.set()
            assert self._opened.wait(60)
            return function(*args, **kwargs)

        self.batched, self.pool = mmrt.Batcher(run, **options), ThreadPoolExecutor(40)

    def hold(self, *args, **kwargs):
        self._opened.clear()
        self._reached.clear()
        first = self.pool.submit(self.batched, *args, **kwargs)
        assert self._reached.wait(60)
        self.calls.clear()
        return first

    def queue(self, *args, **kwargs):
        before = self.batched.stats()["waiting"]
        future = self.pool.submit(self.batched, *args, **kwargs)
        eventually(lambda: self.batched.stats()["waiting"] > before)
        return future

    def release(self):
        self._opened.set()

    def together(self, requests):
        """Return the result or the error of each of `requests`, which all arrive during a run of the first's like."""
        self.hold(*requests[0])
        futures = [self.queue(*request) for request in requests]
        self.release()
        return [future.exception(60) or future.result() for future in futures]

    def sizes(self):
        return [len(args[0]) for args in self.calls]


def assert_same(got, want):
    assert type(got) is type(want)
    np.testing.assert_equal(got, want)


def test_a_lone_request_runs_at_once_on_its_own_thread_and_arguments():
    x = rows(1)
    batched = mmrt.Batcher(lambda x: (x, [threading.get_ident()]))
    result, thread = batched(x)
    assert result is x and thread == [threading.get_ident()]


def test_requests_that_meet_run_together_and_each_owns_its_rows():
    held, requests = Held(double, max_batch=6), [rows(1), rows(2, 3), rows(4, 5, 6, 7), rows(8), rows(9, 10)]
    results = held.together([[x] for x in requests])
    assert held.sizes() == [6, 4]  # the oldest first, and then whatever fits
    for got, x in zip(results, requests, strict=True):
        assert_same(got, x * 2)
        assert got.flags.owndata and got.flags.writeable
    stats = json.loads(json.dumps(held.batched.stats()))
    assert (stats["requests"], stats["batches"], stats["rows"], stats["waits"], stats["waiting"]) == (6, 3, 11, 6, 0)
    assert stats["batch_sizes"] == {"1": 1, "2": 1, "4": 2, "6": 3}


def test_callers_that_come_straight_back_join_the_next_run(monkeypatch):
    def pause(seconds):
        if len(futures) < 5:
            futures.append(held.queue(rows(len(futures))))

    monkeypatch.setattr("mmrt.serving.batcher.time", SimpleNamespace(perf_counter=time.perf_counter, sleep=pause))
    held = Held(double, max_batch=2)
    held.hold(rows(9))
    futures = [held.queue(rows(number)) for number in range(3)]
    held.release()
    assert eventually(lambda: len(futures) == 5) and [each.result(60)[0, 0] for each in futures] == [0, 2, 4, 6, 8]
    assert held.sizes() == [2, 2, 1]


@pytest.mark.parametrize(
    "other",
    [
        [rows(3, width=3), 1],
        [rows(3, dtype=np.float32), 1],
        [rows(3)[None], 1],
        [rows(3), 2],
        [rows(3), 1.0],
        [rows(3), np.array(1)],
        [np.ma.masked_array(rows(3), [[True, False]]), 1],
        [rows(), 1],
    ],
    ids="length dtype rank setting type_of_setting scalar masked empty".split(),  # noqa: SIM905
)
def test_only_requests_that_agree_in_all_but_their_rows_are_joined(other):
    held, requests = Held(lambda x, scale: x * scale), [[rows(1), 1], other, [rows(2), 1]]
    for got, (x, scale) in zip(held.together(requests), requests, strict=True):
        assert_same(got, x * scale)
        assert got.dtype == (x * scale).dtype
    assert held.sizes() == [2, len(other[0])]


def test_arguments_and_results_may_be_nested():
    def predict(feeds, more, *, bias):
        y = feeds["x"] + more[0] * more[1].second + bias
        return OrderedDict(y=[y, y.sum(1)], pair=Pair(None, "label"), texts=[str(row) for row in y])

    held = Held(predict)
    requests = [(({"x": rows(*v)}, [rows(*v), Pair("a", 3)]), {"bias": rows(*v)}) for v in ([1], [2, 3], [4])]
    held.hold(*requests[0][0], **requests[0][1])
    futures = [held.queue(*args, **kwargs) for args, kwargs in requests]
    held.release()
    for future, (args, kwargs) in zip(futures, requests, strict=True):
        assert_same(future.result(), predict(*args, **kwargs))
        assert type(future.result()["pair"]) is Pair
    assert len(held.calls) == 1


def test_lists_are_rows_and_join_if_an_array_of_them_would():
    held = Held(lambda items: np.array(items))
    requests = [["a"], ["b", "c"], [[1, 2]], [[1, 2, 3]], [[1.5, 2]], [[3, 4]], [("q", "d")], [("r", "e")]]
    for got, items in zip(held.together([[items] for items in requests]), requests, strict=True):
        assert got.tolist() == np.array(items).tolist() and got.dtype.kind == np.array(items).dtype.kind
    assert held.sizes() == [3, 2, 1, 1, 2]


def test_a_list_with_an_item_for_each_row_is_never_parted_from_its_array():
    def cleared(x, starts):
        x = x.copy()
        for row, start in enumerate(starts):
            x[row, int(start) :] = 0
        return x

    held = Held(cleared, max_batch=2)
    for starts in ([1], ["1"]):
        assert_same(np.concatenate(held.together([[rows(5), starts], [rows(6), starts]])), np.array([[5.0, 0], [6, 0]]))
    labelled = mmrt.Batcher(lambda x, names: [name for name, _ in zip(names, x, strict=False)], 2)
    assert labelled(rows(1, 2, 3, 4), [*"abcd"]) == [*"abcd"]


def test_a_result_may_be_a_list_with_an_array_for_each_row():
    held, requests = Held(lambda x: [np.arange(row[0]) for row in x]), [rows(2), rows(3, 1), rows(4)]
    for got, x in zip(held.together([[x] for x in requests]), requests, strict=True):
        assert_same(got, [np.arange(row[0]) for row in x])
    assert held.sizes() == [4]


def test_a_list_of_images_is_not_cut_along_their_height():
    images = [np.ones((40, 3)), np.ones((40, 3))]
    assert_same(mmrt.Batcher(lambda images: np.stack(images).reshape(-1, 120).sum(1))(images), np.full(2, 120.0))


def test_a_sessions_run_can_be_batched_as_it_is(model):
    with mmrt.Session(model) as session:
        held, inputs = Held(session.run), np.random.default_rng(0).random((4, 2, 64), np.float32)
        results = held.together([[["y", "y"], {"x": x}] for x in inputs])
        assert len(held.calls) == 1
        for (first, second), x in zip(results, inputs, strict=True):
            np.testing.assert_allclose([first, second], [dense_model()[1](x)] * 2, 1e-4, 1e-4)


@pytest.mark.parametrize(
    "predict",
    [
        lambda x: (x, x.sum()),
        lambda x: {"y": x, "count": len(x)},
        lambda x: (x, np.arange(4)),  # as long as the batch, by chance
        lambda x: x.T,
        lambda x: x[:1],
        lambda x: [x.min(), x.max()],
        lambda x: str(x),
    ],
)
@pytest.mark.parametrize("sizes", [[1, 1, 1, 1], [4, 2, 2], [2, 1, 1]])
def test_a_result_that_is_not_rows_is_never_cut_up(predict, sizes):
    held, numbers = Held(predict, max_batch=4), iter(range(10))
    requests = [rows(*(next(numbers) for _ in range(size))) for size in sizes]
    for got, x in zip(held.together([[x] for x in requests]), requests, strict=True):
        assert_same(got, predict(x))
    assert_same(held.batched(x := rows(*range(9))), predict(x))


def test_a_function_that_gives_no_rows_is_reported_once_and_not_run_twice(caplog):
    held = Held(np.sum)
    assert held.together([[rows(n)] for n in range(3)]) == [0, 2, 4]
    assert held.sizes() == [1, 1, 1] and len(caplog.messages) == 1 and "one by one" in caplog.text


@pytest.mark.parametrize("awaited", [False, True])
def test_a_request_of_more_than_max_batch_runs_in_pieces(awaited):
    held, x = Held(lambda x: {"y": x * 2}, max_batch=4), rows(*range(10))
    assert_same(asyncio.run(held.batched.acall(x)) if awaited else held.batched(x), {"y": x * 2})
    assert held.sizes() == [4, 4, 2]


@pytest.mark.parametrize("failure", [ValueError, SystemExit])
def test_a_bad_request_fails_alone(failure):
    def predict(x):
        if (x < 0).any():
            raise failure(x.min())
        return x * 2

    held = Held(predict)
    results = held.together([[rows(-1 if n == 5 else n)] for n in range(16)])
    assert repr(results.pop(5)) == repr(failure(np.float64(-1))) and len(held.calls) == 9
    assert_same(np.concatenate(results), rows(*range(5), *range(6, 16)) * 2)


def test_arrays_that_disagree_in_their_rows_reach_the_function_as_they_are():
    held = Held(lambda x, y: x + y)
    results = held.together([[rows(1), rows(1)], [rows(1, 2), rows(1, 2, 3)], [rows(1, 2, 3), rows(1, 2)]])
    assert [type(result) for result in results] == [np.ndarray, ValueError, ValueError]
    assert held.batched.stats()["errors"] == 2


def test_mistakes_are_named():
    async def coroutine(x):
        return x

    for arguments, options in [([3], {}), ([coroutine], {}), ([double, 0], {}), ([double], {"max_queue": 1.5})]:
        with pytest.raises(errors.InvalidArgumentError):
            mmrt.Batcher(*arguments, **options)
    with pytest.raises(errors.InvalidArgumentError, match="no argument of double has a batch axis"):
        mmrt.Batcher(double)("text")
    endless = {}
    endless["self"] = endless
    with pytest.raises(errors.InvalidArgumentError, match="nested at most"):
        mmrt.Batcher(double)(endless)


def test_a_full_queue_refuses_at_once_and_a_cancelled_request_leaves_it():
    async def main():
        tasks = [asyncio.ensure_future(held.batched.acall(rows(n))) for n in range(3)]
        await asyncio.sleep(0)
        with pytest.raises(errors.ResourceExhaustedError, match="3 requests are waiting"):
            held.batched(rows(9))
        tasks.pop(1).cancel()
        await asyncio.sleep(0)
        tasks.append(asyncio.ensure_future(held.batched.acall(rows(3))))
        await asyncio.sleep(0)
        held.release()
        return await asyncio.gather(*tasks)

    held = Held(double, max_queue=3)
    held.hold(rows(0))
    assert_same(np.concatenate(asyncio.run(main())), rows(0, 2, 3) * 2)
    assert held.sizes() == [3] and held.batched.stats()["rejected"] == 1


def test_a_cancellation_or_a_closed_loop_in_mid_run_harms_no_other():
    def predict(x):
        if len(x) == 3:
            running.set()
            assert closed.wait(60)
        return x * 2

    async def abandon():
        tasks = [asyncio.ensure_future(held.batched.acall(rows(n))) for n in (2, 3)]
        await asyncio.sleep(0)
        held.release()
        assert running.wait(60)
        tasks[0].cancel()
        await asyncio.sleep(0)

    held, running, closed = Held(predict), threading.Event(), threading.Event()
    held.hold(rows(0))
    other = held.queue(rows(1))
    asyncio.run(abandon())
    closed.set()
    assert_same(other.result(60), rows(2))
    assert_same(asyncio.run(held.batched.acall(rows(4))), rows(8))


def test_ctrl_c_in_a_waiting_caller_takes_only_its_request_away():
    held = Held(double)
    held.hold(rows(0))
    other, before = held.queue(rows(1)), signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.02)
            held.batched(rows(2))
    finally:
        signal.signal(signal.SIGALRM, before)
        held.release()
    assert_same(other.result(60), rows(2))
    assert held.sizes() == [1]


@pytest.mark.parametrize("queued", [False, True])
def test_it_answers_after_ctrl_c_anywhere_in_a_call(queued):
    def call(batched):
        batched._server = -queued or None  # as if another thread were running, so that the request is queued
        batched(rows(1))

    with ThreadPoolExecutor(1) as pool:
        for point in points_in(lambda: call(mmrt.Batcher(double)), 200):
            interrupted(partial(call, batched := mmrt.Batcher(double)), point)
            assert_same(pool.submit(batched, rows(2)).result(60), rows(4))
            assert_same(batched(rows(3)), rows(6))


def test_a_function_may_call_its_own_batcher():
    def predict(x, depth):
        return batched(x + 1, depth - 1) if depth else x

    batched = mmrt.Batcher(predict)
    assert_same(batched(rows(1), 2), rows(3))
    assert_same(asyncio.run(batched.acall(rows(1), 3)), rows(4))


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_child_that_is_forked_in_mid_run_batches_for_itself():
    def child():
        signal.alarm(60)
        held.__init__(double)  # its events were the parent's
        assert batched.stats()["waiting"] == 0
        assert_same(batched(rows(5)), rows(10))
        assert_same(asyncio.run(batched.acall(rows(6))), rows(12))

    held = Held(double)
    batched, first, second = held.batched, held.hold(rows(1)), held.queue(rows(2))
    code = Child(child).wait()
    held.release()
    assert (code, first.result(60)[0, 0], second.result(60)[0, 0]) == (0, 2, 4)


def test_each_answer_is_of_one_version_across_swaps(tmp_path):
    def predict(x):
        pin = live.pin()
        with pin as model:
            return x * model["a"][0], pin.version

    def client(seed):
        rng, seen = np.random.default_rng(seed), set()
        while 6 not in seen:
            y, version = batched(x := rng.random((rng.integers(1, 12), rng.integers(1, 3))))
            assert_same(y, x * version.number)
            seen.add(version.number)
            time.sleep(0.002)  # which leaves the GIL to the swaps

    with mmrt.Live(path := publish(tmp_path / "w.mmrt", 1), arrays) as live, ThreadPoolExecutor(6) as pool:
        batched = mmrt.Batcher(predict, 8)
        clients = [pool.submit(client, seed) for seed in range(6)]
        for number in range(2, 7):
            publish(path, number)
            live.reload()
        assert [each.result(60) for each in clients] == [None] * 6


def test_its_thread_ends_when_idle_and_keeps_nothing(monkeypatch):
    monkeypatch.setattr("mmrt.serving.batcher._LINGER", 0.01)
    batched = pickle.loads(pickle.dumps(mmrt.Batcher(double, 4, max_queue=5)))
    assert (batched.max_batch, batched.max_queue) == (4, 5)
    references = [weakref.ref(each) for each in (batched, asyncio.run(batched.acall(rows(1))))]
    del batched
    assert eventually(lambda: gc.collect() >= 0 and not any(reference() is not None for reference in references))
