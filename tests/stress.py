"""Threads that run, assign, swap, close and fork at once: `python -m tests.stress FOLDER SECONDS [SEED]`.

Every value is filled with one number, so a torn one shows. It prints how often each thing was done.
"""

import faulthandler
import gc
import json
import logging
import os
import random
import re
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import numpy as np

import mmrt
from benchmarks.builder import Builder
from mmrt.errors import Error
from mmrt.graph.node import Shape
from tests.support.disruption import Child

WIDTH, VERSIONS = 128, (1, 2, 3)
PATIENCE = 6000  # hundredths of a second, counted and not timed, so that a stopped machine is no hang


def write_model(path, number):
    g = Builder()
    y = g.MatMul(g.input("x", [-1, WIDTH]), g.const(np.full((WIDTH, WIDTH), number / WIDTH, np.float32), "w"), name="y")
    g.Neg(g.Cumsum(g.Cast(y, DstT=np.float64), 1, T=np.float64), T=np.float64, name="in_numpy")
    v, fill = g.VarHandleOp(dtype=np.float32, shape=Shape((-1,))), g.input("fill", [-1])
    g.Add(g.ReadVariableOp(v, "^" + g.AssignVariableOp(v, fill, name="assign"), dtype=np.float32), 1.0, name="read")
    mmrt.convert(g.save(path.with_suffix(".pb")), path)
    return path.read_bytes()


def number_in(array):
    assert array.min() == array.max(), "a torn value"
    return array.flat[0]


def wait_until(is_done):
    for _ in range(PATIENCE):
        if is_done():
            return True
        time.sleep(0.01)
    return False


class World:
    """Each public method is one thing that any thread, or a forked child, may do at any time."""

    def __init__(self, folder):
        self.contents = {number: write_model(folder / f"{number}.mmrt", number) for number in VERSIONS}
        self.first, self.path, self.saved = folder / "1.mmrt", folder / "live.mmrt", folder / "saved.mmrt"
        self.path.write_bytes(self.contents[1])
        self.session, self.package = mmrt.Session(self.first, 2), mmrt.open(self.first)
        self.variable, self.live, self.parent = mmrt.Variable(self.package["w"]), self._live(), os.getpid()
        self.large = mmrt.Variable(np.zeros(5 << 20, np.float32))

    def _live(self):
        return mmrt.Live(self.path, lambda package: mmrt.Session(package, 2), watch=0.02)

    def _answer(self, session, rng):
        x = np.ones((rng.choice([1, rng.randrange(1, 50), rng.randrange(200, 900)]), WIDTH), np.float32)
        fetch = rng.choice(["y", "in_numpy"])
        y = session.run(fetch, {"x": x}) if rng.random() < 0.9 else session.make_callable(fetch, ["x"])(x)
        return number_in(y if fetch == "y" else -y[:, -1] / WIDTH)

    def run(self, rng):
        assert self._answer(self.session, rng) == 1

    def assign_in_graph(self, rng):
        number_in(self.session.run("read", {"fill": np.full(rng.choice([9, 70_000]), rng.randrange(99), "f")}))

    def assign(self, rng):
        variable = self.variable if rng.random() < 0.99 else self.large
        held = variable.read() if rng.random() < 0.5 else np.zeros(1)
        before, value = number_in(held), np.full(variable.shape, rng.randrange(99), np.float32)
        variable.assign_add(value) if rng.random() < 0.3 else variable.assign(value, donate=rng.random() < 0.3)
        number_in(variable.read())
        assert number_in(held) == before

    def serve(self, rng):
        with self.live.pin() as session:
            first, second = self._answer(session, rng), self._answer(session, rng)
        assert first == second and first in VERSIONS

    def swap(self, rng):
        content, choice = self.contents[rng.choice(VERSIONS)], rng.random()
        if choice < 0.1 and os.getpid() == self.parent:
            self.path.write_bytes(content)
        elif choice < 0.8:
            (spare := self.path.with_suffix(f".{os.getpid()}.{threading.get_ident()}")).write_bytes(content)
            spare.replace(self.path)
        self.live.reload() if choice < 0.8 else self.live.rollback()
        self.live.status()

    def save(self, rng):
        mmrt.save(self.saved, dict.fromkeys("ab", np.full(5000, rng.random())), fsync=False)
        number_in(np.concatenate(list(mmrt.load(self.saved).values())))

    def look_up(self, rng):
        package = self.package
        view = np.asarray(package["w"])
        rng.choice([package.verify, package.evict, package.prefetch])()
        assert number_in(view) == 1 / WIDTH

    def close(self, rng):
        time.sleep(rng.random() * 0.02)
        self.variable = mmrt.Variable(mmrt.open(self.first)["w"])
        name, make = rng.choice(
            [("session", lambda: mmrt.Session(self.first, rng.choice([1, 2, 3])))] * 4
            + [("package", lambda: mmrt.open(self.first)), ("live", self._live)]
        )
        old = getattr(self, name)
        setattr(self, name, make())
        old.close() if rng.random() < 0.8 else gc.collect(1)

    def fork(self, rng):
        def carry_on():
            own = random.Random(seed)
            for name in own.sample([name for name in ACTS if name != "fork"], 4):
                attempt(self, name, own)

        seed = rng.random()
        child = Child(carry_on)
        if not wait_until(child.has_ended):
            os.kill(child.pid, signal.SIGABRT)  # which prints where it hangs
        assert child.wait() == 0


ACTS = [name for name in vars(World) if name[0] != "_"]


def attempt(world, name, rng):
    """Return whether it was done. What another thread has just closed, or is copying over, may refuse."""
    try:
        getattr(world, name)(rng)
    except Error as error:
        if not (
            re.search("is closed|was closed", str(error))
            or (name in ("serve", "swap", "close") and "live.mmrt" in str(error))
        ):
            raise
        return False
    return True


def main(folder, seconds, seed="0"):
    def repeat(name, rng):
        while not stop.is_set() or not counts[name]:
            counts[name] += attempt(world, name, rng)

    def fail(failure):
        threading.__excepthook__(failure)
        os._exit(1)

    faulthandler.enable()
    logging.disable()
    threading.excepthook, sys.unraisablehook = fail, lambda failure: (sys.__unraisablehook__(failure), os._exit(1))
    world, stop, counts = World(Path(folder)), threading.Event(), Counter()
    sys.setswitchinterval(1e-4)
    threads = [
        threading.Thread(target=repeat, args=(name, random.Random(f"{seed} {number}")))
        for number, name in enumerate(ACTS * 2)
    ]
    for thread in threads:
        thread.start()
    for _ in range(int(float(seconds) * 10)):
        time.sleep(0.1)
    stop.set()
    if not wait_until(lambda: not any(thread.is_alive() for thread in threads)):
        os.abort()
    world.live.close()
    print(json.dumps(counts))


if __name__ == "__main__":
    main(*sys.argv[1:])
