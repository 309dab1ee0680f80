"""Swap MobileNetV2 under steady HTTP load, time a pin and the guard, and count the threads of many models.

python -m benchmarks.swaps [--swaps 200] [--rate 50] [--gap 0.25]

Requests leave on a fixed schedule, and are timed from when they were due, so a stall counts against all that it delays.
Rounds with swaps and without them take turns on one uvicorn worker.
"""

from __future__ import annotations

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
import timeit
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from http.client import HTTPException
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import mmrt
from benchmarks.builder import Builder
from benchmarks.loopback import Client, Server, eventually, serving
from benchmarks.mobilenet import mobilenet_v2
from mmrt.text import table

IMAGE = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8).tobytes()
VERSIONS, CONNECTIONS, SWAPS_PER_ROUND = 3, 4, 20
MANY, MANY_THREADS = 200, 8


class Answer(NamedTuple):
    seconds: float
    version: str | None  # None if the request failed
    logits: str | None


def classify(session: mmrt.Session, image: bytes) -> Any:
    return session.run("logits", {"image": np.frombuffer(image, np.uint8).reshape(1, 224, 224, 3) / np.float32(255)})


def under_load(server: Server, rate: float, work: Callable[[], None]) -> list[Answer]:
    """Send requests for as long as `work` runs."""
    schedule, done = itertools.count(time.perf_counter() + 0.01, 1 / rate), threading.Event()

    def send() -> Iterator[Answer]:
        with closing(Client(server.port)) as client:
            client.connect()
            while not done.is_set():
                due = next(schedule)
                time.sleep(max(due - time.perf_counter(), 0))
                try:
                    status, body = client.call("/classify", IMAGE)
                except (OSError, HTTPException):
                    status = 0
                    client.close()
                found = (body["version"], body["logits"]) if status == 200 else (None, None)
                yield Answer(time.perf_counter() - due, *found)

    with ThreadPoolExecutor(CONNECTIONS) as pool:
        senders = [pool.submit(list, send()) for _ in range(CONNECTIONS)]
        try:
            work()
        finally:
            done.set()
        return [answer for sender in senders for answer in sender.result()]


def resources(pid: int, folder: Path) -> dict[str, float]:
    time.sleep(0.3)  # for the last connections to close
    maps = Path(f"/proc/{pid}/maps").read_text().splitlines()
    memory = dict(line.split()[:2] for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines())
    return {
        "descriptors": len(os.listdir(f"/proc/{pid}/fd")),
        "mappings": len(maps),
        "of models": sum(str(folder) in line for line in maps),
        "private MB": round(int(memory["Anonymous:"]) * 1024 / 1e6, 1),
        "resident MB": round(int(memory["Rss:"]) * 1024 / 1e6, 1),
    }


def swap_under_load(folder: Path, swaps: int, rate: float, gap: float) -> bool:
    """Print the figures, and return whether every answer was right."""
    files, expected = [folder / f"v{seed}.mmrt" for seed in range(VERSIONS)], {}
    for seed, file in enumerate(files):
        mmrt.convert(mobilenet_v2(seed).save(folder / "frozen.pb"), file)
        with mmrt.open(file) as package, mmrt.Session(package, threads=1) as session:
            expected[package.content_id] = classify(session, IMAGE).tobytes().hex()
    turns, model = itertools.cycle(zip(files, expected, strict=True)), folder / "current.mmrt"
    model.symlink_to(next(turns)[0])
    with (
        serving("uvicorn", "benchmarks.swaps_app:app", [], folder / "log", MODEL=str(model)) as server,
        closing(Client(server.port)) as control,
    ):

        def live() -> dict[str, Any]:
            return dict(control.call("/ready")[1]["live"])

        def publish(count: int, for_real: bool) -> None:
            for _ in range(count):
                if for_real:
                    file, content_id = next(turns)
                    (folder / "next").symlink_to(file)
                    os.replace(folder / "next", model)
                time.sleep(gap)
                eventually(lambda wanted=for_real and content_id: wanted in (live()["content_id"], False))

        under_load(server, rate, lambda: publish(SWAPS_PER_ROUND, True))
        before, first = resources(server.process.pid, folder), live()["number"]
        answers: dict[bool, list[Answer]] = {False: [], True: []}
        for start in range(0, swaps, SWAPS_PER_ROUND):
            for swapping, found in answers.items():
                found += under_load(server, rate, partial(publish, min(SWAPS_PER_ROUND, swaps - start), swapping))
        after, made = resources(server.process.pid, folder), live()["number"] - first

    rows, tails, faults = [], [], 0
    for swapping, found in answers.items():
        failed = sum(answer.version is None for answer in found)
        mixed = sum(expected.get(answer.version) != answer.logits for answer in found)
        times = np.percentile([answer.seconds * 1e3 for answer in found], [50, 99, 100])
        rows.append([made * swapping, len(found), failed, mixed, *(f"{value:.1f}" for value in times)])
        tails.append(times[1])
        faults += failed + mixed
    print(f"MobileNetV2 on one thread, {rate:g} requests a second, a swap every {gap:g} s\n")
    print(table(["swaps", "requests", "failed", "mixed", "p50 ms", "p99 ms", "worst ms"], rows, 7))
    print(f"\np99 with swaps is {tails[1] / tails[0]:.2f}x that without (target: 1.5x)\n")
    print(table(["server", *before], [["before", *before.values()], ["after", *after.values()]], len(before)))
    return not faults and made == swaps


def time_calls(path: Path) -> None:
    """Print the nanoseconds of each call: the least of several tries, which take turns."""
    x, package = np.ones((1, 16), np.float32), mmrt.open(path)
    names = {"live": mmrt.Live(path), "guard": package.guard, "x": x}
    names |= {mode: mmrt.Session(mmrt.open(path, mode=mode), 1).make_callable("y", ["x"]) for mode in ("map", "copy")}
    calls = ["with live.pin() as model: pass", "guard.check()", "map(x)", "copy(x)"]
    tries = [[timeit.timeit(call, number=20_000, globals=names) for call in calls] for _ in range(25)]
    pin, check, mapped, copied = np.min(tries, 0) / 20_000 * 1e9
    print(package.guard.state, *(f"{value:.0f}" for value in (pin, check, mapped, copied, mapped - copied)))


def costs(folder: Path) -> None:
    g = Builder()
    g.MatMul(g.input("x", [1, 16]), np.ones((16, 16), np.float32), name="y")
    mmrt.convert(g.save(folder / "tiny.pb"), folder / "tiny.mmrt", min_bytes=16)
    command = [sys.executable, "-m", "benchmarks.swaps", "--time-calls", str(folder / "tiny.mmrt")]
    rows = [subprocess.check_output(command, text=True, env=os.environ | {"MMRT_LEASE": on}).split() for on in "10"]
    print(table(["guard", "pin ns", "check ns", "tiny run ns", "on a copy ns", "guard adds ns"], rows, 5))
    print("\ntargets, where leased: a pin under 1000 ns, and the guard adds under 1000 ns\n")


def watch_many(folder: Path) -> None:
    """Print the threads that watched models add, while idle and while all are replaced at once."""

    def added() -> int:
        return len(os.listdir("/proc/self/task")) - before

    def publish(seed: int) -> None:
        g, weights = Builder(), np.full((256, 256), seed, np.float32)
        g.MatMul(g.input("x", [-1, 256]), weights, name="y")
        mmrt.convert(g.save(folder / "many.pb"), folder / "many.mmrt")
        for path in paths:
            os.replace(shutil.copy(folder / "many.mmrt", folder / "next"), path)

    before, paths = len(os.listdir("/proc/self/task")), [folder / f"many{number}.mmrt" for number in range(MANY)]
    publish(1)
    lives = [mmrt.Live(path, partial(mmrt.Session, threads=MANY_THREADS), watch=True) for path in paths]
    for live in lives:
        with live.pin() as session:
            session.run("y", {"x": np.ones((512, 256), np.float32)})  # large enough for the pool
    began = time.process_time()
    time.sleep(3)
    idle, share, peak = added(), (time.process_time() - began) / 3, 0
    publish(2)
    began = time.perf_counter()
    while any(live.version.number == 1 for live in lives):
        peak = max(peak, added())
        time.sleep(0.002)
    pool, seconds = MANY_THREADS - 1, time.perf_counter() - began
    row = [pool, idle - pool, peak - pool, f"{share:.1%}", f"{seconds:.1f}"]
    print(f"{MANY} watched models of {MANY_THREADS} threads each (target: 2 threads beyond the pool)")
    print(table(["pool", "other threads", "while all swap", "idle CPU", "seconds to swap all"], [row], 5), end="\n\n")
    for live in lives:
        live.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--swaps", type=int, default=200, help="0 leaves the server out")
    parser.add_argument("--rate", type=float, default=50, help="requests a second")
    parser.add_argument("--gap", type=float, default=0.25, help="seconds between swaps")
    parser.add_argument("--time-calls", type=Path, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.time_calls:
        return time_calls(given.time_calls)
    with tempfile.TemporaryDirectory() as folder:
        watch_many(Path(folder))
        costs(Path(folder))
        if given.swaps and not swap_under_load(Path(folder).resolve(), given.swaps, given.rate, given.gap):
            raise SystemExit("a request failed or had a wrong answer, or a swap was missed")


if __name__ == "__main__":
    main()
