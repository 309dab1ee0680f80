"""Ops that read or change part of a variable."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.graph.node import Node, Shape
from mmrt.ops.registry import create_kernel
from tests.support import is_mapped_from

TABLE = np.arange(12, dtype=np.float32).reshape(4, 3)
ONE = np.array(1, np.float32)


def kernel(op, **attrs):
    return create_kernel(Node("node", op, (), attrs))


def test_an_update_is_in_place_unless_a_reader_holds_the_value():
    v, add = mmrt.Variable(TABLE), kernel("ResourceScatterAdd")
    address = v.address
    add(v, np.array([1, 1]), ONE)
    assert v.address == address
    held = v.read()
    add(v, np.array([1]), ONE)
    assert v.address != address and (held[1, 0], v.read()[1, 0]) == (5, 6)


def test_a_mapped_value_is_copied_by_the_first_update_that_succeeds(model):
    weights = mmrt.open(model)["w1"].numpy()
    v, original, update = mmrt.Variable(weights), weights.copy(), kernel("ResourceScatterUpdate")
    with pytest.raises(errors.InvalidArgumentError, match="index 64"):
        update(v, np.array([0, 64]), ONE)
    assert is_mapped_from(v.read(), model)
    update(v, np.array([0]), ONE)
    assert (v.read()[0] == 1).all() and (v.read()[1:] == original[1:]).all() and (weights == original).all()


@pytest.mark.parametrize(
    ("op", "inputs"),
    [
        ("ResourceScatterAdd", [[0, -1], 1]),
        ("ResourceScatterDiv", [[0, 1], [2, 0]]),
        ("ResourceScatterNdUpdate", [[[0], [3]], [1, 1]]),
        ("ResourceStridedSliceAssign", [[0], [3], [1], [1, 1]]),
    ],
)
def test_an_update_that_fails_changes_nothing(op, inputs):
    v = mmrt.Variable(np.int64([4, 5, 6]))
    with pytest.raises(ValueError, match=r"index|zero|broadcast"):
        kernel(op)(v, *map(np.array, inputs))
    assert v.read().tolist() == [4, 5, 6]


@pytest.mark.parametrize(
    ("op", "inputs", "expected"),
    [
        ("ResourceGather", [[3]], [[9, 10, 11]]),
        ("ResourceGatherNd", [[[1, 2]]], [5]),
        ("VariableShape", [], [4, 3]),
        ("VarIsInitializedOp", [], True),
    ],
)
def test_an_op_that_only_reads_takes_a_value_in_place_of_the_variable(op, inputs, expected):
    for source in (TABLE, mmrt.Variable(TABLE)):
        assert kernel(op)(source, *map(np.array, inputs)).tolist() == expected


@pytest.mark.parametrize("op", ["CountUpTo", "ResourceCountUpTo"])
def test_a_counter_stops_at_its_limit(op):
    v, count = mmrt.Variable(np.int32(1)), kernel(op, limit=3)
    assert [count(v), count(v)] == [1, 2]
    with pytest.raises(errors.OutOfRangeError, match="limit of 3"):
        count(v)
    assert v.read() == 3


def test_a_destroyed_variable_is_uninitialised():
    v = mmrt.Variable(TABLE)
    kernel("DestroyResourceOp")(v)
    with pytest.raises(errors.FailedPreconditionError, match="uninitialised"):
        kernel("ResourceScatterAdd")(v, np.array([0]), ONE)
    with pytest.raises(errors.NotFoundError, match="no value"):
        kernel("DestroyResourceOp", ignore_lookup_error=False)(v)


def test_no_thread_sees_half_of_an_update(start):
    g = Builder()
    v, every = g.VarHandleOp(dtype=np.float32, shape=Shape([2000, 40])), np.arange(2000)
    g.AssignVariableOp(v, np.zeros((2000, 40), np.float32), name="init")
    g.ResourceGather(v, every, "^" + g.ResourceScatterAdd(v, every, 1.0), name="next", dtype=np.float32)
    session = start(g)
    session.run("init")
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: np.ptp(session.run("next")), range(100))) == {0}
    assert (session.run("next") == 101).all()
