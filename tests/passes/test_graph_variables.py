from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.graph.node import Shape
from tests.support import address

mmrt.register_kernel("AddressOf")(lambda: address)


@pytest.fixture
def g():
    g = Builder()
    v, x = g.VariableV2(name="v", dtype=np.float32, shape=Shape([4])), g.input("x", None)
    g.NoOp("^" + g.Assign(v, g.const(np.arange(4, dtype=np.float32), "start"), name="v/init"), name="init")
    g.Assign(v, x, name="set")
    g.Assign(v, x, name="resize", validate_shape=False, use_locking=False)
    g.AssignAdd(v, x, name="add", use_locking=True)
    g.AssignSub(v, x, name="sub")
    g.Mul(g.Identity(v, name="read"), 2.0, name="double")
    g.AddressOf(v, name="where")
    return g


def test_a_variable_keeps_its_value_across_plans_but_not_sessions(g, start):
    session, other = start(g), start(g)
    assert session.run("init") is None
    assert session.run("add", {"x": np.ones(4)}).tolist() == [1, 2, 3, 4]
    assert session.run("sub", {"x": np.full(4, 3)}).tolist() == [-2, -1, 0, 1]
    assert session.run("double").tolist() == [-4, -2, 0, 2]
    for fetch in ("v", "double", "add"):
        with pytest.raises(errors.FailedPreconditionError, match="uninitialised"):
            other.run(fetch, {"x": np.ones(4)})


def test_shapes_are_validated_even_before_initialisation(g, start):
    session = start(g)
    with pytest.raises(errors.InvalidArgumentError, match=r"node 'set'.*\[5\].*\[4\]"):
        session.run("set", {"x": np.ones(5)})
    for shape in [(5,), (2, 3), (3, 2), ()]:
        session.run("resize", {"x": np.ones(shape)})
        assert session.run("v").shape == shape


def test_nothing_that_others_hold_is_written(g, start):
    session, fed = start(g), np.full(4, 7, np.float32)
    session.run("init")
    earlier = session.run("read")
    session.run("add", {"x": fed})
    session.run("set", {"x": fed})
    session.run("add", {"x": fed})
    assert earlier.tolist() == session.run("start").tolist() == [0, 1, 2, 3] and set(fed) == {7}
    assert set(session.run("v")) == {14}


def test_a_graph_adopts_a_temporary_reuses_for_a_feed_and_allocates_to_grow(g, start):
    temporary = g.Neg("x", name="temporary")
    g.Assign("v", temporary, "^" + g.AddressOf(temporary, name="made"), name="adopt")
    session, x = start(g), np.ones(4, np.float32)
    made, _ = session.run(["made", "adopt"], {"x": x})
    assert session.run("where") == made
    session.run("set", {"x": x})
    assert session.run("where") == made
    session.run("resize", {"x": np.ones(5)})
    assert session.run("where") != made
    fetched, _ = session.run(["temporary", "adopt"], {"x": np.ones(5)})  # a fetched tensor is not adopted
    session.run("add", {"x": np.ones(5)})
    assert set(fetched) == {-1}


def test_control_inputs_order_a_read_after_an_update(g, start):
    g.Neg(g.Identity("v", "^add"), name="after")
    g.AddV2("v", g.Identity(0.0, "^add"), name="also_after")
    session = start(g)
    session.run("init")
    assert session.run("after", {"x": np.ones(4)}).tolist() == [-1, -2, -3, -4]
    assert session.run("also_after", {"x": np.ones(4)}).tolist() == [2, 3, 4, 5]


def test_only_a_variable_can_be_assigned_and_a_fed_one_is_a_value(g, start):
    g.Assign("x", "x", name="wrong")
    session = start(g)
    with pytest.raises(errors.InvalidArgumentError, match="only a variable"):
        session.run("wrong", {"x": 1})
    assert session.run("double", {"v": [1, 2]}).tolist() == [2, 4]


def test_resource_variables_share_state_by_name(start):
    g = Builder()
    first, second = (g.VarHandleOp(dtype=np.int32, shape=Shape([]), shared_name="n") for _ in range(2))
    g.AssignVariableOp(first, 5, name="set", dtype=np.int32)
    g.ReadVariableOp(second, "^" + g.AssignAddVariableOp(second, 1, dtype=np.int32), name="next", dtype=np.int32)
    g.VarIsInitializedOp(second, name="ready")
    session = start(g)
    assert [session.run(name) for name in ("ready", "set", "next", "next", "ready")] == [False, None, 6, 7, True]


def test_threads_update_one_variable(g, start):
    session = start(g)
    session.run("set", {"x": np.zeros(4)})
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: session.run("add", {"x": np.ones(4)}), range(2000)))
    assert set(session.run("v")) == {2000}
