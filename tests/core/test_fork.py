import numpy as np
import pytest

from benchmarks.builder import Builder
from mmrt.graph.node import Shape
from tests.support import python

WORK = {
    "native steps": 'session.run("native", {"x": x.astype("f")})',
    "BLAS": 'session.run("wide", {"w": x})',
    "a variable": 'session.run("assign", {"w": x})',
    "planning": 'mmrt.Session(path).run("native", {"x": x[:2].astype("f")}), session.make_callable("wide", ["w"])',
}


@pytest.mark.parametrize("work", WORK.values(), ids=WORK)
def test_forking_while_other_threads_run_hangs_neither_side(tmp_path, work):
    g = Builder()
    g.MatMul(x := g.input("x", None), x, transpose_b=True, name="native")
    g.MatMul(w := g.input("w", None, np.float64), g.Neg(w, T=np.float64), T=np.float64, name="wide")
    g.AssignVariableOp(g.VarHandleOp(dtype=np.float64, shape=Shape(())), w, name="assign")
    code = f"""
        import mmrt, numpy, os, signal, sys, threading
        session, x, stop = mmrt.Session(path := sys.argv[1], 2), numpy.ones((400, 400)), threading.Event()
        work = lambda: ({work})
        work()

        def load():
            while not stop.is_set():
                work()

        for thread in (threads := [threading.Thread(target=load) for _ in range(2)]):
            thread.start()
        statuses = set()
        for _ in range(10):
            if not (child := os.fork()):
                signal.alarm(30)
                work()
                os._exit(0)
            statuses.add(os.waitpid(child, 0)[1])
        stop.set()
        print(statuses)
    """
    assert python(code, g.save(tmp_path / "g.pb"), OPENBLAS_NUM_THREADS="2").stdout == "{0}\n"


@pytest.mark.parametrize("work", ["mmrt.Session", "mmrt.load(sys.argv[1])"])
def test_a_child_forked_while_another_thread_first_uses_mmrt_can_use_it_too(tmp_path, work):
    np.save(tmp_path / "w.npy", np.ones(3))
    code = f"""
        import mmrt, os, signal, sys, threading, time
        mmrt.load
        def on_event(event, arguments):  # a module's code is about to run, under that module's lock
            if event == "exec" and not importing.is_set():
                importing.set()
                time.sleep(0.2)
        importing = threading.Event()
        sys.addaudithook(on_event)
        threading.Thread(target=lambda: {work}).start()
        importing.wait()
        if not (child := os.fork()):
            signal.alarm(30)
            {work}
            os._exit(0)
        print(os.waitpid(child, 0)[1])
    """
    assert python(code, tmp_path / "w.npy").stdout == "0\n"
