"""A feed in any ordinary form gives the clean answer, however the graph is called."""

import ml_dtypes
import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from tests.support import assert_same
from tests.support.saved_models import write_saved_model

# Whole numbers, which every float holds exactly.
IMAGE = np.random.default_rng(0).integers(-8, 8, (2, 4, 5, 3)).astype(np.float32)
IDS = np.int32([[1, 0, 1], [0, 0, 1]])
OUTPUTS = "convolved", "picked", "bits", "same"


def ways_to_call(folder):
    """Return functions of an image and ids. Native steps, NumPy, a view of the bytes and a fetch all read the feeds."""
    g = Builder()
    x, ids = g.input("x", [-1, 4, 5, 3]), g.input("ids", None, np.int32)
    g.Conv2D(x, np.ones((2, 2, 3, 4), "f"), strides=[1] * 4, padding="SAME", name="convolved")
    g.GatherV2(x, ids, 0, name="picked"), g.Bitcast(x, type=np.uint8, name="bits"), g.Identity(ids, name="same")
    signature = {"inputs": {"image": "x:0", "ids": "ids"}, "outputs": {name: f"{name}:0" for name in OUTPUTS}}
    write_saved_model(folder / "saved", g.graph, {}, {"s": signature})
    session = mmrt.Session(mmrt.convert(folder / "saved", folder / "model.mmrt").path)
    bare, full = ({name: name + port for name in OUTPUTS} for port in ("", ":0"))
    return [
        lambda x, ids: session.run(full, {"x:0": x, "ids:0": ids}),
        lambda x, ids: session.run(bare, {"ids": ids, "x": x}),
        session.make_callable(bare, ["x:0", "ids:0"]),
        session.make_callable(full, ["x", "ids"]),
        lambda x, ids: session.signatures["s"](image=x, ids=ids),
    ]


def assert_clean_answers(folder, image, ids):
    calls = ways_to_call(folder)
    clean = calls[0](IMAGE, IDS)
    assert clean["picked"].tolist() == IMAGE[IDS].tolist() and clean["bits"].tobytes() == IMAGE.tobytes()
    for call in calls:
        assert_same(call(image, ids), clean)


FORMS = {
    "list": lambda x: x.tolist(),
    "rows": tuple,
    "wide": lambda x: x.astype(f"{x.dtype.kind}8"),
    "narrow": lambda x: x.astype(f"{x.dtype.kind}2"),
    "bfloat16": lambda x: x.astype(ml_dtypes.bfloat16 if x.dtype.kind == "f" else bool),
    "Fortran": np.asfortranarray,
    "strided": lambda x: x.repeat(2, -1)[..., ::2],
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "unaligned": lambda x: np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape),
    "big-endian": lambda x: x.astype(x.dtype.newbyteorder(">")),
    "big-endian and wide": lambda x: x.astype(f">{x.dtype.kind}8", order="F"),
    "read-only": lambda x: np.broadcast_to(x, x.shape),
    "subclass": np.ma.array,
    "buffer": memoryview,
    "Tensor": lambda x: mmrt.Tensor(mmrt.MemoryAllocation(x), x.dtype, x.shape),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_feed_in_any_ordinary_form_gives_the_clean_answer(tmp_path, form):
    assert_clean_answers(tmp_path, FORMS[form](IMAGE), FORMS[form](IDS))
