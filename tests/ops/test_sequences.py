"""TensorLists and TensorArrays: their value semantics, their cost and their errors."""

import tracemalloc

import numpy as np
import pytest

from mmrt import errors
from mmrt.graph.node import Node, Shape
from mmrt.ops.registry import create_kernel
from tests.support import python

F32, UNKNOWN, FLOW = np.dtype("f4"), np.array(-1), np.zeros((), "f4")
LIST, ARRAY = {"element_dtype": F32}, {"dtype": F32}
PAIR, ROWS = np.ones(2, "f4"), np.ones((3, 2), "f4")


def run(op, *inputs, **attrs):
    arrays = [np.array(item) if isinstance(item, int | list) else item for item in inputs]
    return create_kernel(Node("node", op, (), attrs))(*arrays)


def reserve(size, shape=-1):
    return run("TensorListReserve", shape, size, **LIST)


def array(size, *written, version="V3", **attrs):
    handle = run(f"TensorArray{version}", size, **ARRAY, **attrs)[0]
    for index in written:
        run(f"TensorArrayWrite{version}", handle, index, PAIR, FLOW)
    return handle


def test_no_change_to_a_list_shows_in_another_version(rng):
    versions = [(run("TensorListFromTensor", np.arange(4, dtype="f4"), np.int32([])), [0, 1, 2, 3])]
    for step in range(1, 4000):
        handle, want = versions[-1 if rng.random() < 0.8 else rng.integers(len(versions))]
        item, index, action = np.array(step, "f4"), int(rng.integers(max(len(want), 1))), rng.integers(6)
        if action == 0 or not want:
            versions.append((run("TensorListPushBack", handle, item), [*want, step]))
        elif action == 1:
            handle, last = run("TensorListPopBack", handle, UNKNOWN, **LIST)
            assert last == want[-1]
            versions.append((handle, want[:-1]))
        elif action == 2:
            versions.append((run("TensorListResize", handle, index + 2), [*want, 0, 0][: index + 2]))
        elif action == 3:
            assert run("TensorListGetItem", handle, index, UNKNOWN, **LIST) == want[index]
        else:
            versions.append((run("TensorListSetItem", handle, index, item), [*want[:index], step, *want[index + 1 :]]))
    for handle, want in versions:
        assert run("TensorListStack", handle, UNKNOWN, **LIST).tolist() == want


def test_a_loop_that_keeps_and_reads_every_version_takes_linear_memory():
    steps, versions = 3000, [reserve(3000, [2])]
    tracemalloc.start()
    for index in range(steps):
        versions.append(run("TensorListSetItem", versions[-1], index, PAIR))
        assert not run("TensorListGetItem", versions[-2], index, UNKNOWN, **LIST).any()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 500 * steps


def test_a_million_versions_are_freed_without_overflowing_the_stack():
    script = """
        from tests.ops.test_sequences import PAIR, reserve
        first = last = reserve(1)
        for _ in range(1_000_000):
            last = last.set(0, PAIR)
        del first
        print(last.size)
    """
    assert python(script).stdout == "1\n"


def test_a_list_holds_lists():
    outer = run("EmptyTensorList", -1, -1, element_dtype=np.dtype(object))
    outer = run("TensorListPushBack", outer, inner := reserve(2))
    assert run("TensorListPopBack", outer, UNKNOWN, element_dtype=np.dtype(object))[1] is inner
    with pytest.raises(errors.UnimplementedError, match="cannot be stacked"):
        run("TensorListStack", outer, UNKNOWN, element_dtype=np.dtype(object))


def test_the_older_names_of_the_array_ops_run():
    handle = array(3, 0, version="V2", clear_after_read=False)
    run("TensorArrayScatterV2", handle, [2, 1], ROWS[:2] * 2, FLOW)
    assert run("TensorArrayReadV2", handle, 1, FLOW, **ARRAY).tolist() == [2, 2]
    assert run("TensorArrayGatherV2", handle, [0], FLOW, **ARRAY).tolist() == [[1, 1]]
    run("TensorArrayCloseV2", handle)
    run("TensorArraySplitV2", handle := array(2, version="V2"), ROWS, [1, 2], FLOW)
    assert run("TensorArraySizeV2", handle, FLOW) == 2
    assert run("TensorArrayConcatV2", handle, FLOW, **ARRAY)[1].tolist() == [1, 2]


def closed():
    run("TensorArrayCloseV3", handle := array(1))
    return handle


MISTAKES = [
    ("not a number of elements", lambda: reserve(-1)),
    ("vector of sizes", lambda: reserve(1, 3)),
    ("vector of sizes", lambda: reserve(1, [-2])),
    ("out of range", lambda: run("TensorListGetItem", reserve(2, [2]), -1, UNKNOWN, **LIST)),
    ("out of range", lambda: run("TensorListGather", reserve(2, [2]), [2], UNKNOWN, **LIST)),
    ("out of range", lambda: run("TensorListSetItem", reserve(2), 2, PAIR)),
    ("out of range", lambda: run("TensorListSetItem", reserve(2), -1, PAIR, resize_if_index_out_of_bounds=True)),
    ("not fully known", lambda: run("TensorListGetItem", reserve(2, [-1]), 0, UNKNOWN, **LIST)),
    ("not fully known", lambda: run("TensorListStack", reserve(0), UNKNOWN, **LIST)),
    ("not 3", lambda: run("TensorListStack", reserve(2, [2]), UNKNOWN, num_elements=3, **LIST)),
    ("do not agree", lambda: run("TensorListSetItem", reserve(2, [3]), 0, PAIR)),
    ("do not agree", lambda: run("TensorListFromTensor", ROWS, [3])),
    ("not int64", lambda: run("TensorListPushBack", reserve(0), np.int64([1]))),
    ("is full", lambda: run("TensorListPushBack", run("EmptyTensorList", -1, 0, **LIST), PAIR)),
    ("is empty", lambda: run("TensorListPopBack", reserve(0), UNKNOWN, **LIST)),
    ("not in", lambda: run("TensorListScatterV2", ROWS, [0, 1, 3], UNKNOWN, 3)),
    ("a place for each row", lambda: run("TensorListScatter", ROWS, [0], UNKNOWN)),
    ("do not divide", lambda: run("TensorListSplit", ROWS, UNKNOWN, [4, -1])),
    ("length is not known", lambda: run("TensorListConcatV2", reserve(1, [-1]), UNKNOWN, [], **LIST)),
    ("differ", lambda: run("TensorListConcatLists", reserve(1, [2]), reserve(1), **LIST)),
    ("no value", lambda: run("OptionalGetValue", run("OptionalNone"), output_types=(F32,), output_shapes=(None,))),
    ("already been written", lambda: array(2, 0, 0)),
    ("out of range", lambda: array(2, 2)),
    ("out of range", lambda: array(2, -1, dynamic_size=True)),
    ("do not agree", lambda: array(2, 0, element_shape=Shape([3]))),
    ("do not agree", lambda: run("TensorArrayWriteV3", array(2, 0, identical_element_shapes=True), 1, ROWS, FLOW)),
    ("clear_after_read", lambda: run("TensorArrayGatherV3", array(1, 0), [0, 0], FLOW, **ARRAY)),
    ("never written", lambda: run("TensorArrayReadV3", array(2, 0), 1, FLOW, **ARRAY)),
    ("do not fill", lambda: run("TensorArraySplitV3", array(3), ROWS, [1, 2], FLOW)),
    ("do not agree", lambda: run("TensorArrayConcatV3", array(1, 0), FLOW, element_shape_except0=Shape([2]), **ARRAY)),
    ("is closed", lambda: run("TensorArraySizeV3", closed(), FLOW)),
]


@pytest.mark.parametrize(("message", "mistake"), MISTAKES)
def test_a_mistake_is_named(message, mistake):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        mistake()
