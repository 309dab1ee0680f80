"""One constant of an unusual type does not keep a model's weights from loading."""

import ml_dtypes
import numpy as np
import pytest

import mmrt
from mmrt.errors import DataLossError
from mmrt.formats.bundle import array_of

W = np.arange(6, dtype=np.float32)
WORDS = np.array([[b"", b"a\0\xff"], [b"long" * 100, "é".encode()]], object)


def onnx_model(strings, shape):
    from onnx import TensorProto, helper, numpy_helper

    listed = TensorProto(name="listed", data_type=TensorProto.STRING, dims=shape, string_data=strings)
    values = {"held": {"value": listed}, "one": {"value_string": b"x"}, "many": {"value_strings": [b"y", b"zz"]}}
    nodes = [helper.make_node("Constant", [], [name], **value) for name, value in values.items()]
    graph = helper.make_graph(nodes, "g", [], [], [numpy_helper.from_array(W, "w"), listed])
    return helper.make_model(graph).SerializeToString()


def test_onnx_strings_are_given_as_a_checkpoints_are(tmp_path):
    import tensorflow as tf

    tf.raw_ops.SaveV2(prefix=f"{tmp_path}/c", tensor_names=["s"], shape_and_slices=[""], tensors=[tf.constant(WORDS)])
    theirs, model = mmrt.open(tmp_path / "c")["s"], onnx_model(list(WORDS.flat), WORDS.shape)
    mmrt.convert(model, tmp_path / "m.mmrt")
    for source in (model, tmp_path / "m.mmrt"):
        loaded, package = mmrt.load(source), mmrt.open(source)
        np.testing.assert_array_equal(loaded["w"], W)
        for name in ("listed", "held"):
            assert (loaded[name].tobytes(), package[name].quantization) == (bytes(theirs.raw()), theirs.quantization)
            assert array_of(package[name]).tolist() == WORDS.tolist()
        assert (array_of(package["one"]).tolist(), array_of(package["many"]).tolist()) == (b"x", [b"y", b"zz"])
    with pytest.raises(DataLossError, match="do not fit its shape"):
        mmrt.load(onnx_model([b"a"], [2]))


def frozen_graph(tf, **tensors):
    graph = tf.compat.v1.GraphDef()
    for name, tensor in {"w": tf.make_tensor_proto(W), **tensors}.items():
        graph.node.add(name=name, op="Const", attr={"value": {"tensor": tensor}, "dtype": {"type": tensor.dtype}})
    return graph.SerializeToString()


def test_a_frozen_graph_loads_with_a_constant_of_every_dtype_that_tensorflow_defines():
    import tensorflow as tf
    from tensorflow.core.framework import tensor_pb2, types_pb2

    codes = {name: code for name, code in types_pb2.DataType.items() if name != "DT_INVALID"}
    shape = {"dim": [{"size": 3}]}
    loaded = mmrt.load(
        frozen_graph(tf, **{n: tensor_pb2.TensorProto(dtype=c, tensor_shape=shape) for n, c in codes.items()})
    )
    np.testing.assert_array_equal(loaded["w"], W)
    assert {name.removesuffix("_REF") for name in codes.keys() - loaded} == {"DT_STRING", "DT_RESOURCE", "DT_VARIANT"}


@pytest.mark.parametrize("name", ["int4", "uint4", "int2", "uint2", "float4_e2m1fn"])
@pytest.mark.parametrize("values", [[1], [[1, -2, 0], [-1, 1, 1], [0, -2, 1]]])
def test_a_frozen_graphs_narrow_constants_are_packed_as_onnx_packs_them(name, values):
    import tensorflow as tf
    from onnx import TensorProto, numpy_helper

    array = np.array(np.abs(values) if name[0] == "u" else values).astype(getattr(ml_dtypes, name))
    got, want = mmrt.open(frozen_graph(tf, q=tf.make_tensor_proto(array)))["q"], numpy_helper.from_array(array)
    assert bytes(got.raw()) == want.raw_data
    assert got.quantization == {"type": TensorProto.DataType.Name(want.data_type), "shape": list(array.shape)}
