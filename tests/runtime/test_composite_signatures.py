"""Signatures take and give sparse and ragged tensors."""

from types import SimpleNamespace

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.cli import main
from mmrt.formats.tensorflow.meta_graph import MESSAGES
from tests.support.saved_models import meta_graph

SPARSE = [[0, 1], [1, 0]], [2.0, 3.0], [2, 2]
RAGGED = ([2.0, 3.0], [0, 0, 2]), [0, 2]
FLOAT32, INT64, RAGGED_SPEC = 1, 9, 3


@pytest.fixture(params=["saved", "model.mmrt"])
def path(request, tmp_path):
    """Each signature negates the values of x."""
    g = Builder()
    for name in ("indices", "shape", "outer", "inner"):
        g.input(name, None, np.int64)
    g.Neg(g.input("values", [-1]), name="negated", T=np.float32)
    flat = {"x": "indices:0", "x_1": "values:0", "x_2": "shape:0"}
    meta = meta_graph(g.graph, {"flat": {"inputs": flat, "outputs": {"y": "negated:0"}}})
    for side, key, values in (("inputs", "x", "values:0"), ("outputs", "y", "negated:0")):
        names = {"indices_tensor_name": "indices:0", "values_tensor_name": values, "dense_shape_tensor_name": "shape:0"}
        parts = [
            {"name": values, "dtype": FLOAT32},
            *({"name": name, "dtype": INT64} for name in ("outer:0", "inner:0")),
        ]
        described = {
            "sparse": {"dtype": FLOAT32, "coo_sparse": names, "tensor_shape": {"dim": [{"size": -1}, {"size": 2}]}},
            "ragged": {"composite_tensor": {"type_spec": {"type_spec_class": RAGGED_SPEC}, "components": parts}},
            "other": {"composite_tensor": {"components": parts}},
        }
        for name, fields in described.items():
            getattr(meta.signature_def[name], side)[key].CopyFrom(MESSAGES["TensorInfo"](**fields))
    (tmp_path / "saved").mkdir()
    model = MESSAGES["SavedModel"](saved_model_schema_version=1, meta_graphs=[meta])
    (tmp_path / "saved/saved_model.pb").write_bytes(model.SerializeToString())
    mmrt.convert(tmp_path / "saved", tmp_path / "model.mmrt")
    return tmp_path / request.param


def test_a_sparse_tensor_is_a_tuple_an_object_or_its_parts(path):
    serve, fields = (
        mmrt.Session(path).signatures["sparse"],
        dict(zip(("indices", "values", "dense_shape"), SPARSE, strict=True)),
    )
    assert serve.inputs == {"x": (mmrt.dtypes.FLOAT32, (-1, 2))}
    for given in ({"x": SPARSE}, {"x": SimpleNamespace(**fields)}, {f"x.{key}": part for key, part in fields.items()}):
        y = serve(**given)["y"]
        assert (y.indices.tolist(), y.values.tolist(), y.dense_shape.tolist()) == (SPARSE[0], [-2, -3], [2, 2])
    assert serve(x=y)["y"].values.tolist() == [2, 3]


def test_a_ragged_tensor_nests(path):
    serve = mmrt.Session(path).signatures["ragged"]
    y = serve(x=RAGGED)["y"]
    assert (y.row_splits.tolist(), y.values.row_splits.tolist(), y.values.values.tolist()) == (
        [0, 2],
        [0, 0, 2],
        [-2, -3],
    )
    assert serve(x=y)["y"].values.values.tolist() == [2, 3]


def test_flattened_inputs_are_given_whole_or_one_by_one(path):
    serve = mmrt.Session(path).signatures["flat"]
    assert serve(x=SPARSE)["y"].tolist() == [-2, -3]
    assert serve(x=((0, 1), (1, 0)), x_1=(2, 3), x_2=(2, 2))["y"].tolist() == [-2, -3]


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("sparse", {"x": np.ones((2, 2))}, "takes 'x' as a sparse tensor"),
        ("sparse", {"x": RAGGED}, "takes 'x' as a sparse tensor"),
        ("ragged", {"x": RAGGED[0]}, "as a ragged tensor, of .*x.row_splits_1"),
        ("sparse", {"x": SPARSE, "x.values": [1.0]}, "both whole and in parts"),
        ("sparse", {"x": (SPARSE[0], [[1.0]], SPARSE[2])}, "'x.values' has shape"),
    ],
)
def test_a_value_of_another_kind_is_refused(path, name, given, cause):
    with pytest.raises(errors.InvalidArgumentError, match=cause):
        mmrt.Session(path).signatures[name](**given)


def test_another_composite_is_unimplemented(path):
    with pytest.raises(errors.UnimplementedError, match="composite tensor 'x'"):
        mmrt.Session(path).signatures["other"](x=1)


def test_the_command_lists_reads_and_writes_the_parts(path, tmp_path, capsys):
    main(["inspect", str(path)])
    assert "sparse: indices:0, negated:0, shape:0" in capsys.readouterr().out
    feeds = []
    for name, part in zip(("indices", "values", "dense_shape"), SPARSE, strict=True):
        np.save(tmp_path / name, part)
        feeds += ["-i", f"x.{name}={tmp_path / name}.npy"]
    assert not main(["run", str(path), "--signature", "sparse", *feeds, "-o", str(tmp_path / "y.npz")])
    assert np.load(tmp_path / "y.npz")["y_values"].tolist() == [-2, -3]


def test_pruning_keeps_a_signature_whose_parts_all_stay(path, tmp_path):
    mmrt.convert(path, tmp_path / "pruned.mmrt", outputs=["indices", "negated", "shape"])
    signatures = mmrt.Session(tmp_path / "pruned.mmrt").signatures
    assert list(signatures) == ["flat", "sparse"] and signatures["sparse"](x=SPARSE)["y"].values.tolist() == [-2, -3]
