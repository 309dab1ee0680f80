"""Packages that earlier versions wrote keep opening. The .npz beside a graph has an input and the right answers."""

import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.cli import main
from mmrt.runtime.program_store import PROGRAMS
from tests.stored.write import FOLDER, METADATA, narrow_weights, tensors
from tests.support import address, assert_close, assert_same, is_mapped_from
from tests.support.programs import is_planned


@pytest.fixture(params=["as written", "converted again"])
def path(request, stored, tmp_path):
    if request.param == "converted again":
        mmrt.convert(stored, stored := tmp_path / "again.mmrt")
    mmrt.open(stored).verify()
    return stored


def each(kind):
    paths = sorted(FOLDER.glob(f"{kind}-*.mmrt"))
    assert paths
    return pytest.mark.parametrize("stored", paths, ids=[path.stem for path in paths])


@each("weights")
def test_stored_weights_keep_their_names_order_values_and_ties(path):
    with mmrt.open(path) as package:
        assert (list(package), package.metadata) == (list(tensors()), METADATA)
        assert_same({name: package[name].numpy() for name in tensors()}, tensors())
        assert address(package["tied"]) == address(package["float32"]) and is_mapped_from(package["tied"], path)


@each("graph")
def test_a_stored_graph_gives_tensorflows_answers(path, stored):
    with mmrt.Session(path) as session, np.load(stored.with_suffix(".npz")) as recorded:
        assert (list(session.inputs), session.outputs) == (["x:0"], ["y:0"])
        for name in ("y", "hidden"):
            assert_close(session.run(name, {"x": recorded["x"]}), recorded[name])


@pytest.mark.parametrize(
    ("kind", "fetches", "feeds"), [("graph", "y", ["x"]), ("onnx", None, ["x"]), ("narrow", None, ["ids", "x"])]
)
def test_stored_programs_of_this_version_still_run(kind, fetches, feeds):
    """If not, `PROGRAMS` must be raised."""
    (stored,) = FOLDER.glob(f"{kind}-*-{PROGRAMS}.mmrt")
    with mmrt.Session(stored, threads=1) as session, np.load(stored.with_suffix(".npz")) as recorded:
        session.run(fetches, {name: recorded[name] for name in feeds})
        assert not is_planned(session)


@each("saved_model")
def test_a_stored_signature_loops_and_updates_its_restored_variable(path, stored):
    with mmrt.Session(path) as session, np.load(stored.with_suffix(".npz")) as recorded:
        first, second = (session.signatures["serving_default"](x=recorded["x"], steps=steps) for steps in (3, 0))
        assert_close(first["y"], recorded["y"])
        assert first["rounds"] == second["rounds"] == recorded["rounds"] == 13
        np.testing.assert_array_equal(second["y"], recorded["x"])


@each("graph")
def test_an_index_of_a_newer_version_is_refused_whatever_its_footer_holds(stored, tmp_path, capsys):
    data = bytearray(stored.read_bytes())
    end = int.from_bytes(data[-8:], "little")
    data[end - 80 : end - 8] = b"\xff" * 68 + (3).to_bytes(4, "little")
    (newer := tmp_path / "newer.mmrt").write_bytes(data)
    message = f"{newer} has format version 3, and this mmrt reads up to 2. Upgrade mmrt."
    for start in (mmrt.open, mmrt.Session, mmrt.Live):
        with pytest.raises(errors.UnimplementedError) as refusal:
            start(newer)
        assert str(refusal.value) == message
    assert main(["inspect", str(newer)]) == 1 and message in capsys.readouterr().err


@pytest.mark.external  # a later version prepares it again, with the onnx library
@each("onnx")
def test_a_stored_onnx_model_gives_onnx_runtimes_answers(path, stored):
    with mmrt.Session(path) as session, np.load(stored.with_suffix(".npz")) as recorded:
        assert_close(session.run(None, {"x": recorded["x"]})[0], recorded["y"])


@pytest.mark.external
@each("narrow")
def test_a_stored_narrow_model_gives_its_weights_and_answers(path, stored):
    weights = mmrt.load(path)
    for name, want in narrow_weights().items():
        assert weights[name].dtype == want.dtype
        np.testing.assert_allclose(weights[name], want, atol=1e-4)
    with mmrt.Session(path) as session, np.load(stored.with_suffix(".npz")) as recorded:
        rounded, exact = session.run(None, {name: recorded[name] for name in ("ids", "x")})
        assert_close(rounded, recorded["rounded"], 1e-3)
        np.testing.assert_array_equal(exact, recorded["exact"])
