"""Python's signal handlers, and so Ctrl-C, run during a long native program."""

import signal
from contextlib import contextmanager

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from tests.support import assert_close, python

pytestmark = pytest.mark.alone  # its signals are timed

SAME = {"strides": [1, 1, 1, 1], "padding": "SAME"}


def product(g, x):
    return g.MatMul(x, x, transpose_b=True)


def many_products(g, x):
    for _ in range(200):
        x = g.MatMul(x, "x", transpose_b=True)
    return x


def window(g, x):
    return g.DepthwiseConv2dNative(x, np.ones((63, 63, 16, 1), np.float32), **SAME)


def chain(g, x):
    return g.Conv2D(window(g, x), np.ones((1, 1, 16, 16), np.float32), **SAME)


def ufuncs(g, x):
    x = g.Cast(x, DstT=np.float64)
    for _ in range(2000):
        x = g.Cos(x, T=np.float64)
    return x


# Each takes many seconds on the larger shape.
JOBS = {
    product: ((3, 5), (8000, 8000)),
    many_products: ((1, 1), (1400, 1400)),
    window: ((1, 3, 3, 16), (32, 256, 256, 16)),
    chain: ((1, 3, 3, 16), (32, 256, 256, 16)),
    ufuncs: ((3,), (1 << 20,)),
}


def callable_of(job, folder, threads):
    g = Builder()
    g.Identity(job(g, g.input("x", None)), name="y")
    return mmrt.Session(g.save(folder / "g.pb"), threads).make_callable("y", ["x"])


@contextmanager
def ticking(handler):
    """Call `handler` for every 20 ms of CPU time. Ticks that come while it cannot run are merged into one."""
    before = signal.signal(signal.SIGVTALRM, lambda *_: handler())
    signal.setitimer(signal.ITIMER_VIRTUAL, 0.02, 0.02)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)


@pytest.mark.parametrize(
    ("job", "threads"), [(product, 1), (product, 2), (many_products, 2), (window, 1), (chain, 1), (ufuncs, 1)]
)
def test_ctrl_c_stops_a_long_run_and_the_session_carries_on(tmp_path, job, threads):
    call, (small, large) = callable_of(job, tmp_path, threads), JOBS[job]
    want, x, ticks = call(np.ones(small, np.float32)), np.zeros(large, np.float32), []

    def interrupt():
        # Only once it is planned, and not the first time, which may be after a whole run that never looked.
        if ticks or job is ufuncs or len(call.plan.calls[0].kernel.programs) == 2:
            ticks.append(None)
            if len(ticks) == 2:
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), ticking(interrupt):
        call(x)
    assert_close(call(np.ones(small, np.float32)), want)


def test_a_handler_may_run_the_session_that_it_interrupts(tmp_path, rng):
    call, inner = callable_of(product, tmp_path, 2), []
    x, probe = rng.standard_normal((3500, 3500), np.float32), rng.standard_normal(3500)
    call(x[:100])
    with ticking(lambda: inner.append((call(x[:100]), np.float32(1e-40) * np.float32(2)))):
        y = call(x)
    assert_close(y @ probe, x @ (probe @ x), 1e-4)
    assert len(inner) > 1
    for corner, subnormal in inner:
        assert_close(corner, y[:100, :100])
        assert subnormal > 0


def test_both_sides_of_a_fork_in_a_handler_finish_the_run(tmp_path):
    callable_of(product, tmp_path, 2)
    code = """
        import mmrt, numpy, os, signal, sys
        call, x = mmrt.Session(sys.argv[1], 2).make_callable("y", ["x"]), numpy.ones((3500, 3500), "f")
        call(x[:400])
        signal.signal(signal.SIGVTALRM, lambda *_: os.fork())
        signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
        os.write(1, b"%r " % bool((call(x) == 3500).all() and (call(x[:400]) == 3500).all()))
    """
    assert python(code, tmp_path / "g.pb").stdout == "True True "
