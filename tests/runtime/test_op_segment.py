import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors


class Kernel:
    def __call__(self, x):
        return x


def never():
    raise AssertionError("the factory ran")


@pytest.fixture
def segment():
    return mmrt.OpSegment()


def test_a_kernel_is_created_once_per_session_and_node(segment):
    with segment.hold("a"), segment.hold("b"):
        kernels = {(handle, node): segment.find_or_create(handle, node, Kernel) for handle in "ab" for node in "xy"}
        assert len(set(kernels.values())) == 4
        assert all(segment.find_or_create(*key, never) is kernel for key, kernel in kernels.items())


def test_kernels_go_with_the_last_hold(segment):
    segment.remove_hold("unknown")
    segment.add_hold("s")
    with segment.hold("s"):
        kernel = weakref.ref(segment.find_or_create("s", "n", Kernel))
    assert kernel() is not None
    segment.remove_hold("s")
    assert kernel() is None
    with pytest.raises(errors.NotFoundError):
        segment.find_or_create("s", "n", never)


def test_a_failure_passes_through_and_is_not_remembered(segment):
    with segment.hold("s"):
        with pytest.raises(ZeroDivisionError):
            segment.find_or_create("s", "n", lambda: 1 / 0)
        assert segment.find_or_create("s", "n", lambda: 7) == 7


def test_racers_create_outside_the_lock_and_all_get_the_winner(segment):
    all_creating, made = threading.Barrier(4, timeout=20), weakref.WeakSet()

    def create():
        all_creating.wait()
        made.add(kernel := Kernel())
        return kernel

    with segment.hold("s"), ThreadPoolExecutor(4) as pool:
        winners = set(pool.map(lambda _: segment.find_or_create("s", "n", create), range(4)))
        assert len(winners) == 1 and set(made) == winners


@pytest.mark.parametrize("held_again", [False, True])
def test_a_kernel_made_for_a_session_that_ended_is_dropped(segment, held_again):
    made = weakref.WeakSet()

    def create():
        segment.remove_hold("s")
        if held_again:
            segment.add_hold("s")
        made.add(kernel := Kernel())
        return kernel

    segment.add_hold("s")
    with pytest.raises(errors.NotFoundError):
        segment.find_or_create("s", "n", create)
    assert not made


def test_kernels_are_destroyed_outside_the_lock(segment):
    finished = []

    class Nosy:
        def __del__(self):
            other = threading.Thread(target=segment.add_hold, args=["other"], daemon=True)
            other.start()
            other.join(5)
            finished.append(not other.is_alive())

    def lose_a_race():
        segment.find_or_create("s", "n", Nosy)
        return Nosy()

    with segment.hold("s"):
        segment.find_or_create("s", "n", lose_a_race)
    assert finished == [True, True]


def test_a_session_keeps_a_registered_kernel_in_its_segment_until_it_closes(segment, start):
    made = weakref.WeakSet()

    @mmrt.register_kernel("Watched")
    def watched():
        made.add(kernel := Kernel())
        return kernel

    g = Builder()
    g.Neg(g.Watched(g.Relu(g.input("x", []), name="r"), name="n"), name="y")
    with start(g, op_segment=segment) as session:
        assert [session.run("y", {"x": 2}), session.run("n", {"x": 3}), session.run("y", {"r": 4})] == [-2, 3, -4]
        assert len(made) == 1 and segment.find_or_create(session.handle, ("n", "Watched"), never) in made
    assert not made


def test_a_registered_op_gets_attributes_keeps_state_and_is_not_folded(start):
    @mmrt.register_kernel("Count")
    def count(*, step: int, label: str = "none", T=None):
        total = np.zeros((), T)

        def compute(x):
            total[...] += step
            return x + total, label.encode()

        return compute

    g = Builder()
    g.Count(10, step=2, T=np.int32, name="n")
    g.Count(10, step=2, surprise=True, name="odd")
    g.Count(10, name="bare")
    session = start(g)
    assert [session.run(["n:0", "n:1"]) for _ in range(2)] == [[12, b"none"], [14, b"none"]]
    for fetch, error, cause in [
        ("odd", errors.UnimplementedError, "surprise"),
        ("bare", errors.InvalidArgumentError, "lacks the attribute step"),
        ("n:2", errors.NotFoundError, "no output 2"),
    ]:
        with pytest.raises(error, match=cause):
            session.run(fetch)


def test_a_built_in_op_cannot_be_replaced():
    with pytest.raises(errors.InvalidArgumentError, match="built in"):
        mmrt.register_kernel("MatMul")
