"""Making something happen at a chosen point of a job."""

import os
import signal
import sys

import numpy as np

SEEDS = int(os.environ.get("MMRT_TEST_SEEDS", 0))


def disrupted(job, point, disrupt):
    """Run `job`, and call `disrupt` at the `point`th place where Python could handle a signal. Return their number."""
    count = 0

    def hook(frame, event, argument):
        nonlocal count
        if event in ("call", "c_return") and (count := count + 1) == point:
            disrupt()

    sys.setprofile(hook)
    try:
        job()
    finally:
        sys.setprofile(None)
    return count


def points_in(job, count):
    """Return some of the points of `job`. Half are among its last 200, where a file is put in place."""
    job()  # which imports what it needs
    points, rng, count = np.arange(1, disrupted(job, 0, None)), np.random.default_rng(7), max(count, SEEDS)
    chosen = {int(point) for some in (points, points[-200:]) for point in rng.permutation(some)[: count // 2]}
    return sorted({1, *chosen, len(points)})


def interrupted(job, point):
    """Run `job` with a Ctrl-C at `point`."""

    def interrupt():
        raise KeyboardInterrupt

    try:
        disrupted(job, point, interrupt)
    except BaseException as error:
        if not _follows_interrupt(error):
            raise


def _follows_interrupt(error):
    """In a few places, zipfile and shutil.rmtree answer one with an error of their own."""
    return error is not None and (isinstance(error, KeyboardInterrupt) or _follows_interrupt(error.__context__))


def killed(job, point):
    """Run `job` in a child that gets SIGKILL at `point`."""
    assert Child(lambda: disrupted(job, point, kill)).wait() in (-signal.SIGKILL, 0)


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


class Child:
    """A forked process that does `job`."""

    def __init__(self, job):
        self.pid, self.code = os.fork(), None
        if not self.pid:
            try:
                job()
                os._exit(0)
            except BaseException:
                sys.excepthook(*sys.exc_info())
            finally:
                os._exit(1)

    def has_ended(self):
        return self.wait(os.WNOHANG) is not None

    def wait(self, options=0):
        """Return its exit code."""
        if self.code is None and (ended := os.waitpid(self.pid, options))[0]:
            self.code = os.waitstatus_to_exitcode(ended[1])
        return self.code
