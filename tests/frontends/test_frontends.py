"""A second graph format needs only a frontend, and a public name may hold any character."""

import json
import sys

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import dtypes, frontends
from mmrt.cli import main
from mmrt.errors import InvalidArgumentError, NotFoundError
from mmrt.graph.names import Names, node_name, public_name
from mmrt.graph.node import Node, Shape
from tests.support import assert_close, is_mapped_from
from tests.support.programs import is_planned

SECTION = "mock"
W = np.arange(-600, 600, dtype=np.float32).reshape(30, 40) / 600
X = np.linspace(-1, 1, 30, dtype=np.float32).reshape(1, 30)
# Several are the name of another node, or of one that the passes make.
ODD_NAMES = [
    ("onnx::x", "a:0", "a"),
    ("3", "0:0#fed", "0"),
    ("x:1", "#token", "x"),
    ("a=b|c", "1:0", "é '\"%23\n:07"),
]


def load(package, env, keep):
    """The mock frontend. Its format is a list of [op, inputs, output] in JSON, and its weights are tensors."""
    steps, nodes, table = json.loads(bytes(package.section(SECTION).raw())), {}, {}
    for number, (op, inputs, output) in enumerate(steps):
        attrs = {"T": dtypes.FLOAT32}
        if op == "Placeholder":
            attrs = {"dtype": dtypes.FLOAT32, "shape": Shape((-1, 30))}
        elif op == "Const":
            attrs = {"dtype": dtypes.FLOAT32, "value": package[output].numpy()}
        nodes[str(number)] = Node(str(number), op, tuple(table[name] for name in inputs), attrs)
        table[output] = str(number), 0
    return frontends.SourceGraph(nodes, nodes, Names(table), store, outputs=lambda: [table[steps[-1][2]]])


def store(package, source, outputs, writer, tally):
    writer.add_section(SECTION, bytes(package.section(SECTION).raw()))
    weights = {name: source.nodes[source.names.resolve(name)[0]].attrs["value"] for name in package}
    return [(array, writer.add(name, array).offset) for name, array in weights.items()]


@pytest.fixture(params=ODD_NAMES, ids=ascii)
def names(request, tmp_path, monkeypatch):
    """Write source.mmrt in the mock format, and convert it. Give the names of x, h = x @ W, and y = relu(h)."""
    x, h, y = request.param
    monkeypatch.setitem(frontends.FRONTENDS, SECTION, __name__)
    monkeypatch.setitem(sys.modules, "mmrt.frontends.tensorflow", None)
    monkeypatch.chdir(tmp_path)
    steps = [["Placeholder", [], x], ["Const", [], "w:0"], ["MatMul", [x, "w:0"], h], ["Relu", [h], y]]
    with mmrt.Writer("source.mmrt") as writer:
        writer.add("w:0", W)
        writer.add_section(SECTION, json.dumps(steps).encode())
    assert mmrt.convert("source.mmrt", "converted.mmrt").program_bytes
    return request.param


@pytest.mark.parametrize("path", ["source.mmrt", "converted.mmrt"])
def test_every_tensor_is_fed_and_fetched_by_its_own_name(names, path):
    (x, h, y), session = names, mmrt.Session(path)
    assert (list(session.inputs), session.outputs, session.private_constants()) == ([x], [y], {})
    assert_close(session.run(y, {x: X}), np.maximum(X @ W, 0))
    assert_close(session.run(h, {x: X}), X @ W)
    assert session.run(y, {h: [-1, 2]}).tolist() == [0, 2]
    np.testing.assert_array_equal(session.run("w:0"), W)


@pytest.mark.parametrize("path", ["source.mmrt", "converted.mmrt"])
def test_no_other_name_reaches_a_tensor(names, path):
    x, _, y = names
    for other in {f"{y}:0", "w", "2", "2:0", "3:0"} - set(names):
        with pytest.raises(NotFoundError, match=f"{path}: it has no tensor named"):
            mmrt.Session(path).run(other, {x: X})


def test_stored_programs_and_the_prepared_graph_need_no_frontend(names, monkeypatch):
    monkeypatch.delattr(sys.modules[__name__], "load")
    (x, _, y), session = names, mmrt.Session("converted.mmrt")
    for rows, planned in ((1, False), (3, False), (0, True)):
        assert_close(session.run(y, {x: X.repeat(rows, 0)}), np.maximum(X @ W, 0).repeat(rows, 0))
        assert is_planned(session) == planned
    assert all(is_mapped_from(array, "converted.mmrt") for array in session._model.graph.constants.values())


def test_convert_prunes_to_a_public_name(names):
    x, h, _ = names
    mmrt.convert("converted.mmrt", "pruned.mmrt", outputs=[h])
    session = mmrt.Session("pruned.mmrt")
    assert_close(session.run(h, {x: X}), X @ W)
    assert not is_planned(session) and session.outputs == [h]
    with pytest.raises(NotFoundError, match=r"Did you mean 'w:0'"):
        mmrt.convert("converted.mmrt", "pruned.mmrt", outputs=["w:00"])


def test_the_command_inspects_and_runs_it(names, capsys):
    x, _, y = names
    assert main(["inspect", "converted.mmrt", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert [each["name"] for each in facts["inputs"] + facts["outputs"]] == [x, y]
    np.save("x.npy", X)
    assert main(["run", "converted.mmrt", "-i", f"{x}=x.npy", "-o", "y.npy"]) == 0
    assert_close(np.load("y.npy"), np.maximum(X @ W, 0))


@pytest.mark.parametrize("converted", [False, True])
def test_a_graphdefs_names_never_collide_with_those_of_the_passes(converted, tmp_path):
    g = Builder()
    g.Neg(g.input("x#fed", [-1, 30]), name="h")
    g.AddV2(g.MatMul("h", g.const(W, "#token")), g.const(W[0], "h#fed"), name="a|b%7C")
    path = g.save(tmp_path / "m.pb")
    if converted:
        mmrt.convert(path, path := tmp_path / "m.mmrt", min_bytes=100, outputs=["a|b%7C"])
    session = mmrt.Session(path)
    for feed, fetch in (("x#fed", "a|b%7C:0"), ("x#fed:0", "a|b%7C")):
        assert_close(session.run(fetch, {feed: X}), W[0] - X @ W)
    assert is_planned(session) != converted
    assert (list(session.inputs), session.outputs) == (["x#fed:0"], ["a|b%7C:0"])
    assert_close(session.run("a|b%7C", {"h": X}), W[0] + X @ W)
    with pytest.raises(InvalidArgumentError, match="fed twice"):
        session.run("a|b%7C", {"x#fed": X, "x#fed:0": X})


def test_escaping_keeps_names_apart(rng):
    for _ in range(2000):
        name = "".join(rng.choice(["%", "#", "|", "23", "25", "7C", ":", "a"], rng.integers(6)))
        assert public_name(node_name(name)) == name and not {"#", "|"} & set(node_name(name))
