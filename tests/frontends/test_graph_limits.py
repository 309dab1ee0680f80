"""A small file cannot claim much memory or time, and a large graph costs in proportion to its size."""

import sys
import tracemalloc

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors, limits
from tests.support import python
from tests.support.control_flow import loop_v1
from tests.support.saved_models import write_saved_model

# Runs each file through Session and convert, with 1 GB to do it in.
CAPPED = """
    import resource, sys
    resource.setrlimit(resource.RLIMIT_AS, (10**9, 10**9))
    import mmrt
    for path in sys.argv[1:]:
        for use in (lambda: path, lambda: mmrt.convert(path, path + ".mmrt").path):
            try:
                mmrt.Session(use(), 1).make_callable("y", ["x"])
                print("loaded")
            except mmrt.errors.Error as error:
                print(type(error).__name__, error)
"""


def splat(g, shape, value=1.0, name=None):
    """Add a constant of any shape that holds one value."""
    name = g.const(np.float32(0), name)
    tensor = g.graph.node[-1].attr["value"].tensor
    tensor.tensor_content = b""
    tensor.float_val.append(value)
    for size in shape:
        tensor.tensor_shape.dim.add(size=size)
    return name


def call_tree(g, x, leaf, depth=15, name=None):
    function = g.function(1, leaf)
    for _ in range(depth):
        function = g.function(1, lambda x, f=function: [g.PartitionedCall(g.PartitionedCall(x, f=f), f=f)])
    return g.PartitionedCall(x, f=function, name=name)


def calls_in_rising_order(g, x):
    """Each function has been measured already when it is reached from a deeper one."""
    function = g.function(1, lambda x: [x])
    for _ in range(limits.MAX_DEPTH):
        g.PartitionedCall(x, f=function)
        function = g.function(1, lambda x, f=function: [g.PartitionedCall(x, f=f)])
    return g.PartitionedCall(x, f=function)


def nested_loops(g, x, depth):
    if not depth:
        return g.Neg(x)
    return loop_v1(
        g,
        [x, g.Size(x)],
        lambda x, n: g.Greater(n, 0),
        lambda x, n: [nested_loops(g, x, depth - 1), g.Sub(n, 1)],
        f"loop{depth}",
    )[0]


def nested_branches(g, x, depth):
    given = x
    for level in range(depth):
        x = g.Switch(x, g.Less(given, 9.0 + level)) + ":1"
    return x


def saved(folder, build):
    g = Builder()
    g.Identity(build(g, g.input("x", [])), name="y")
    return g.save(folder / f"{len(list(folder.iterdir()))}.pb")


def outcomes(paths):
    lines = python(CAPPED, *paths, OPENBLAS_NUM_THREADS="1").stdout.splitlines()
    return list(zip(lines[::2], lines[1::2], strict=True))


REFUSED = [
    (lambda g, x: call_tree(g, x, lambda x: [g.Neg(x)], 60), "calls expand past the limit of 2,000,000 nodes"),
    (lambda g, x: call_tree(g, x, lambda x: [g.AddN(*[x] * 5000)]), "2 GiB of names and inputs"),
    (lambda g, x: call_tree(g, x, lambda x: [g.Neg(x)], name="n" * 100_000), "2 GiB of names and inputs"),
    (calls_in_rising_order, "calls nest past the limit of 100 deep"),
    (lambda g, x: nested_loops(g, x, limits.MAX_DEPTH + 1), "loops nest past the limit of 100 deep"),
    (lambda g, x: nested_branches(g, x, 5000), "branches nest past the limit of 1,000 deep"),
    (lambda g, x: max(g.Unpack(x, num=1 << 20) for _ in range(99)), "past the limit of 4,000,000 tensors"),
    (lambda g, x: g.AddN(*(g._SwitchN(x, x, num_outs=1 << 20) for _ in range(99))), "4,000,000 tensors"),
    (lambda g, x: splat(g, [2**29 + 1]), "its constant expands past the limit of 2 GiB"),
    (lambda g, x: g.AddN(*(splat(g, [2**28]) for _ in range(9))), "its constants expand past the limit of 8 GiB"),
    (lambda g, x: splat(g, [2**29]), "Unable to allocate"),
]


def test_a_graph_past_a_limit_is_refused_in_little_memory(tmp_path):
    paths = [saved(tmp_path, build) for build, _ in REFUSED]
    for (_, cause), messages in zip(REFUSED, outcomes(paths), strict=True):
        assert all(each.startswith(f"ResourceExhaustedError {tmp_path}") and cause in each for each in messages), cause


def test_a_file_with_too_many_nodes_is_refused_before_they_are_decoded(tmp_path):
    g = Builder()
    g.NoOp(name="n")
    (tmp_path / "g.pb").write_bytes(g.graph.SerializeToString() * (limits.MAX_NODES + 1))
    assert all("past the limit of 2,000,000 nodes" in message for message in outcomes([tmp_path / "g.pb"])[0])


def test_the_limit_on_constants_holds_for_a_saved_model_and_for_weights_alone(tmp_path):
    g = Builder()
    for _ in range(9):
        splat(g, [2**28])
    for path in (g.save(tmp_path / "g.pb"), write_saved_model(tmp_path / "saved", g.graph, {}, {})):
        with pytest.raises(errors.ResourceExhaustedError, match="limit of 8 GiB"):
            mmrt.load(path)


def test_rank_nesting_and_branches_work_up_to_their_limits(tmp_path):
    def answer(build):
        return mmrt.Session(saved(tmp_path, build)).run("y", {"x": 1.0})

    assert answer(lambda g, x: nested_loops(g, x, limits.MAX_DEPTH)) == -1
    assert answer(lambda g, x: nested_branches(g, x, limits.MAX_BRANCH_DEPTH)) == 1
    assert answer(lambda g, x: g.AddV2(x, splat(g, [1] * 32))).shape == (1,) * 32
    with pytest.raises(errors.InvalidArgumentError, match="rank 32 or less"):
        answer(lambda g, x: splat(g, [1] * 33))


@pytest.mark.parametrize("depth", [120, 5000])
def test_text_that_nests_too_deep_is_refused_when_it_is_opened(tmp_path, depth):
    nest = "args { " * depth + "}" * depth
    (tmp_path / "g.pbtxt").write_text(f'node {{ name: "n" op: "NoOp" experimental_type {{ {nest} }} }}')
    with pytest.raises(errors.DataLossError, match="text GraphDef"):
        mmrt.open(tmp_path / "g.pbtxt")


def doubled(double, value):
    for _ in range(60):
        value = double(value)
    return value


HUGE = 50_000
COLUMN = np.ones((HUGE // 5, 1), "f")
UNFOLDED = [
    lambda g: g.Fill([HUGE, HUGE], 1.0),
    lambda g: g.Tile(COLUMN, [1, HUGE]),
    lambda g: g.Neg(g.BroadcastTo(1.0, [HUGE, HUGE])),
    lambda g: g.Range(0.0, 2e8, 1.0),
    lambda g: g.PadV2([[1.0]], [[0, 15_000], [0, 15_000]], 1.0),
    lambda g: g.AddV2(COLUMN, COLUMN.T.copy()),
    lambda g: g.MatMul(COLUMN, COLUMN, transpose_b=True),
    lambda g: g.MaxPool(np.ones((1, 1, 1, 1), "f"), ksize=[1, 9000, 9000, 1], strides=[1] * 4, padding="SAME"),
    lambda g: g.AsString(np.arange(9), width=10**8),
    lambda g: doubled(lambda x: g.ConcatV2(x, x, 0), g.const([1.0])),
    lambda g: doubled(lambda x: g.StringJoin(x, x), g.const(np.array(b"a", object))),
    lambda g: g.AddN(*(g.Fill([128, 128], float(i)) for i in range(5000))),
]


def test_folding_leaves_for_the_run_whatever_would_grow_too_large(tmp_path):
    code = """
        import mmrt, resource, sys
        for path in sys.argv[1:]:
            mmrt.Session(path), mmrt.convert(path, path + ".mmrt")
            print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10)
    """
    paths = [saved(tmp_path, lambda g, x, build=build: build(g)) for build in UNFOLDED]
    peaks = [int(peak) for peak in python(code, *paths).stdout.split()]
    assert len(peaks) == len(paths) and max(peaks) - peaks[0] < 250, peaks


def test_a_constant_of_zeros_takes_no_memory_until_it_is_read(tmp_path):
    code = """
        import mmrt, pathlib, sys
        session = mmrt.Session(sys.argv[1])
        print(pathlib.Path("/proc/self/statm").read_text().split()[1])
    """
    pages = python(code, saved(tmp_path, lambda g, x: g.Mul(x, splat(g, [2**28], 0.0)))).stdout
    assert int(pages) * 4096 < 2**28


def test_a_functions_weights_are_stored_once_however_often_it_is_called(tmp_path, rng):
    weights, x, sizes = rng.integers(-1, 2, (200, 200), np.int8), np.ones((1, 200), "f"), []
    for depth in (0, 4):
        g = Builder()
        leaf = lambda x, g=g: [g.Tanh(g.MatMul(x, g.Cast(weights, DstT=np.float32)))]  # noqa: E731
        call_tree(g, g.input("x", [1, 200]), leaf, depth, "y")
        sizes.append(mmrt.convert(g.save(tmp_path / "g.pb"), tmp_path / "g.mmrt").file_bytes)
    got = mmrt.Session(tmp_path / "g.mmrt").run("y", {"x": 0 * x})
    assert sizes[1] - sizes[0] < weights.nbytes and not got.any()


def chain(g, x, count):
    for _ in range(count):
        x = g.AddV2(x, "x")
    return x


def fan(g, x, count):
    parts = g.Unpack(g.BroadcastTo(x, [count]), num=count)
    return g.AddN(*(g.Sin(f"{parts}:{port}") for port in range(count)))


def fan_in_a_function(g, x, count):
    return g.PartitionedCall(x, f=g.function(1, lambda x: [fan(g, x, count)]))


def effects(g, x, count):
    checks = [f"^{g.CheckNumerics(x, message='')}" for _ in range(count)]
    switch = g.Switch(x, g.Less(x, 0.0), *checks)
    return g.AddN(*(g.Sin(switch) for _ in range(count)))


def loops(g, x, count):
    for number in range(count // 10):
        _, x = loop_v1(g, [0, x], lambda i, x: g.Less(i, 2), lambda i, x: [g.AddV2(i, 1), g.Neg(x)], f"loop{number}")
    return x


def branches(g, x, count):
    for _ in range(count // 4):
        x = g.Merge(g.Neg(switch := g.Switch(x, g.Less(x, 0.0))), f"{switch}:1")
    return x


def cost(path):
    """Return the lines of Python that converting and running take, and the most memory that they hold."""
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    before = sys.gettrace()
    tracemalloc.start()
    sys.settrace(count)
    try:
        mmrt.Session(mmrt.convert(path, path.with_suffix(".mmrt")).path, 1).run("y", {"x": 1.0})
        return np.array([lines, tracemalloc.get_traced_memory()[1]])
    finally:
        sys.settrace(before)
        tracemalloc.stop()


@pytest.mark.parametrize("build", [chain, fan, fan_in_a_function, effects, loops, branches])
def test_ten_times_the_nodes_take_about_ten_times_the_work_and_memory(tmp_path, build):
    _, small, large = (cost(saved(tmp_path, lambda g, x, n=n: build(g, x, n))) for n in (10, 40, 400))
    assert (large < 12 * small).all(), large / small


def test_a_chain_of_100_000_nodes_loads_and_runs(tmp_path):
    report = mmrt.convert(saved(tmp_path, lambda g, x: chain(g, x, 100_000)), tmp_path / "chain.mmrt")
    assert mmrt.Session(report.path).run("y", {"x": 1}) == 100_001
