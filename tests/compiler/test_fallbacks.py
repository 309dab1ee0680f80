"""A node that cannot be lowered runs in NumPy, alone, and a profile says why."""

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.cli import main
from mmrt.compiler import _codegen, partition
from mmrt.compiler.lowering import LOWERINGS
from tests.support import assert_close, by_definition
from tests.support.programs import steps_of

FEEDS = {"x": np.arange(9, dtype="f").reshape(3, 3) / 9}


def trace_between_products(g, x, name=None):
    """No native step takes a repeated label."""
    x = g.Einsum(x, x, equation="ab,bc->ac")
    return g.Einsum(g.Tanh(g.Einsum(x, x, equation="aa,ab->ab", name=name)), x, equation="ab,bc->ac")


def test_only_the_node_that_fails_is_demoted_and_its_label_says_why(start):
    g = Builder()
    y = trace_between_products(g, g.input("x", [3, 3]), "odd")
    session = start(g)
    steps = steps_of(session, y, FEEDS)
    reason = "no native step for these attributes on float32[3, 3], float32[3, 3]"
    assert [step for step in steps if "NumPy" in step] == [f"NumPy: node 'odd' (Einsum): {reason}"]
    assert steps[0].startswith("gemm") and steps[-1].startswith("gemm")
    assert_close(session.run(y, FEEDS), by_definition(g, [y], FEEDS)[0])


def test_bench_shows_the_whole_reason(tmp_path, capsys):
    g = Builder()
    trace_between_products(g, g.input("x", [3, 3]), "odd")
    assert main(["bench", str(g.save(tmp_path / "g.pb")), "--profile", "--seconds", "0"]) == 0
    assert (
        "'odd' (Einsum): no native step for these attributes on float32[3, 3], float32[3, 3]" in capsys.readouterr().out
    )


def test_many_failures_cost_one_new_plan(start, monkeypatch):
    g, recorded, record = Builder(), [], partition.Partition._lower
    y = g.input("x", None)
    for _ in range(50):
        y = trace_between_products(g, y)
    session = start(g)
    monkeypatch.setattr(partition.Partition, "_lower", lambda self, *a: recorded.extend(self.nodes) or record(self, *a))
    assert sum("NumPy" in step for step in steps_of(session, y, FEEDS)) == 50
    assert len(recorded) == 200 + 150


def test_an_empty_tensor_demotes_only_the_nodes_that_touch_it(start):
    g = Builder()
    past = g.Exp(g.input("past", None), name="empty")
    y, feeds = g.Tanh(g.ConcatV2(past, g.Tanh(g.input("x", None)), 0)), FEEDS | {"past": np.zeros((0, 3), "f")}
    steps = steps_of(session := start(g), y, feeds)
    assert [step for step in steps if "NumPy" in step] == ["NumPy: node 'empty' (Exp): a tensor is empty"]
    assert_close(session.run(y, feeds), by_definition(g, [y], feeds)[0])
    with pytest.raises(errors.InvalidArgumentError, match="ConcatV2"):
        session.run(y, FEEDS | {"past": np.zeros((0, 4), "f")})


def test_a_mistake_in_the_graph_gets_the_definitions_error_and_is_no_bug(start):
    g = Builder()
    y = g.Tanh(g.Reshape(g.Tanh(g.input("x", None)), [2, 2], name="wrong"))
    with pytest.raises(errors.InvalidArgumentError, match=r"node 'wrong' \(Reshape\): cannot reshape"):
        start(g).run(y, FEEDS)


def test_a_bug_in_a_lowering_is_logged_and_the_answer_is_right(start, monkeypatch, compiler_bugs):
    monkeypatch.setitem(LOWERINGS, "Tanh", (lambda: lambda x: x.no_such_method(), slice(None)))
    g = Builder()
    y = g.Exp(g.Tanh(g.Exp(g.input("x", [3, 3])), name="t"))
    session = start(g)
    (demoted,) = [step for step in steps_of(session, y, FEEDS) if "NumPy" in step]
    assert demoted.startswith("NumPy: node 't' (Tanh): the compiler failed with AttributeError")
    assert_close(session.run(y, FEEDS), by_definition(g, [y], FEEDS)[0])
    assert compiler_bugs and all("node 't' (Tanh)" in record.getMessage() for record in compiler_bugs)
    compiler_bugs.clear()  # which would fail this test


def test_bytecode_that_fails_its_check_is_logged_and_the_answer_is_right(tmp_path, monkeypatch, compiler_bugs):
    fuse = _codegen.fuse
    monkeypatch.setattr(_codegen, "fuse", lambda *arguments: fuse(*arguments)[:-16])
    g = Builder()
    y = g.Exp(g.Tanh(g.input("x", [3, 3])))
    assert_close(mmrt.Session(g.save(tmp_path / "g.pb")).run(y, FEEDS), by_definition(g, [y], FEEDS)[0])
    assert isinstance(compiler_bugs.pop().exc_info[1], errors.DataLossError)
