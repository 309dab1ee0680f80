"""What the tests of native programs share."""

import ctypes
import mmap

import numpy as np

import mmrt
from tests.support import address, by_definition
from tests.support.random_graphs import Case


def against_a_wall(array):
    """Return a copy of `array` that ends at a page which cannot be read, so that an overrun crashes."""
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    memory = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address(memory) + size), mmap.PAGESIZE, 0) == 0
    copy = memory[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


def steps_of(session, fetches, feeds):
    timings = session.make_callable(fetches, feeds).profile(*feeds.values())
    return [label if native else f"NumPy: {label}" for label, _, _, native in timings]


def is_planned(session):
    return session._model._planner is not None


def narrow_everything(monkeypatch):
    """Have `precision=` round even the smallest weights."""
    for limit in ("_FEWEST_WEIGHTS", "_LEAST_DEPTH", "_FEWEST_IN_TABLE"):
        monkeypatch.setattr(f"mmrt.converter.narrowing.uses.{limit}", 1)


def converted(generate, seed, path):
    """Return the feeds, fetches and answers of a random graph with declared shapes, which is converted to `path`."""
    case = Case(seed, declared=True)
    fetches = [name if ":" in name else f"{name}:0" for name in generate(case)]
    mmrt.convert(case.g.graph.SerializeToString(), path, outputs=fetches)
    with mmrt.Session(path) as session:
        feeds = {name: value for name, value in case.feeds.items() if f"{name}:0" in session.inputs}
    return feeds, fetches, by_definition(case.g, fetches, case.feeds)
