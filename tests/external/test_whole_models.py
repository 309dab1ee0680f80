"""No weight of a GGUF, ONNX or TFLite file is left out, and one that mmrt cannot hold blocks no other."""

import json
import struct

import ml_dtypes
import numpy as np
import pytest

import mmrt
from mmrt import errors
from tests.support import assert_same, is_mapped_from


def assert_only_it_is_refused(source, name, cause):
    package = mmrt.open(source)
    assert all(package[other].nbytes for other in package if other != name) and len(package) > 1
    for use in (lambda: package[name], package.arrays):
        with pytest.raises(errors.UnimplementedError, match=f"'{name}'.*{cause}"):
            use()


def finish(writer):
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


@pytest.mark.parametrize("order", ["LITTLE", "BIG"])
def test_split_gguf_reads_as_in_its_library(tmp_path, order):
    import gguf

    want = {kind: np.arange(6).astype(kind).reshape(2, 3) for kind in ("f2", "f4", "f8", "i1", "i2", "i4", "i8")}
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "llama", endianess=gguf.GGUFEndian[order], split_max_tensors=3)
    writer.add_array("words", ["a", "é", ""]), writer.add_array("scores", [0.1, 2.0]), writer.add_bool("flag", True)
    writer.add_int8("small", -3), writer.add_uint64("large", 2**63), writer.add_float64("wide", 0.1)
    for name, array in want.items():
        writer.add_tensor(name, array.copy())
    finish(writer)
    fields = gguf.GGUFReader(min(tmp_path.iterdir())).fields
    values = {key: field.contents() for key, field in fields.items() if not key.startswith(("GGUF.", "split."))}
    for source in (tmp_path, *tmp_path.iterdir()):
        assert_same(mmrt.load(source), want)
        assert mmrt.open(source).metadata == {k: v if isinstance(v, str) else json.dumps(v) for k, v in values.items()}


def test_a_gguf_tensor_of_a_new_type_blocks_no_other(tmp_path):
    import gguf

    writer = gguf.GGUFWriter(path := tmp_path / "m", "llama")
    writer.add_tensor("novel", np.zeros(256, np.int8)), writer.add_tensor("w", np.ones(2))
    finish(writer)
    data = bytearray(path.read_bytes())
    struct.pack_into("<I", data, data.index(b"novel") + len("novel") + 4 + 8, 153)  # after its rank and one size
    assert_only_it_is_refused(data, "novel", "type 153")


def onnx_model(nodes=(), functions=(), **graph):
    from onnx import ModelProto

    return ModelProto(ir_version=10, graph={"node": nodes, **graph}, functions=functions).SerializeToString()


def test_onnx_weights_are_found_wherever_they_lie():
    from onnx import helper
    from onnx.numpy_helper import from_array

    def constant(name, **value):
        return helper.make_node("Constant", [], [name], **value)

    def sparse(name, indices):
        return helper.make_sparse_tensor(from_array(np.float32([5, 7]), name), from_array(np.int64(indices)), [2, 2])

    one, spread = np.float32([1]), np.float32([[0, 5], [7, 0]])
    branch = helper.make_graph([constant("inner", value_int=3)], "b", [], [], [from_array(one, "kept")])
    (passed := constant("passed")).attribute.add(name="value", ref_attr_name="given", type="TENSOR")
    body = [constant("w", value=from_array(one)), passed, helper.make_node("If", [], [], then_branch=branch)]
    defaults = [helper.make_attribute("given", from_array(one * 2))]
    nodes = [
        constant("w", value=from_array(np.eye(3), "ignored")),
        constant("float", value_float=0.5),
        constant("floats", value_floats=[1.0, 2.0]),
        constant("ints", value_ints=[2**40]),
        constant("rows", sparse_value=sparse("", [[0, 1], [1, 0]])),
        helper.make_node("If", [], [], then_branch=branch),
        helper.make_node("ConstantOfShape", ["ints"], ["filled"], value=from_array(one)),
        helper.make_node("f", [], ["call"], domain="own", given=from_array(one * 3), size=4),
        helper.make_node("LinearRegressor", [], ["y"], domain="ai.onnx.ml", coefficients=[4.0], targets=1),
    ]
    function = helper.make_function("own", "f", [], [], body, [], attribute_protos=defaults)
    want = {"w": np.eye(3), "float": np.float32(0.5), "floats": np.float32([1, 2]), "ints": np.int64([2**40])}
    want |= {"rows": spread, "flat": spread, "inner": np.int64(3), "kept": one, "call.given": one * 3}
    want |= {"f:w": one, "f:inner": np.int64(3), "f:kept": one, "f:given": one * 2, "y.coefficients": one * 4}
    assert_same(mmrt.load(onnx_model(nodes, [function], sparse_initializer=[sparse("flat", [1, 2])])), want)


def test_an_onnx_tensor_that_mmrt_cannot_hold_blocks_no_other():
    from onnx import TensorProto, helper

    odd = helper.make_node("Constant", [], ["odd"], value=TensorProto(data_type=99, dims=[1], raw_data=b"1"))
    assert_only_it_is_refused(onnx_model([odd, helper.make_node("Constant", [], ["w"], value_int=1)]), "odd", "type 99")


def test_onnx_4_bit_floats_reach_torch_through_safetensors(tmp_path):
    import torch
    from onnx import TensorProto, helper, numpy_helper
    from safetensors.torch import load_file

    values = np.array([[0.5, 1, -6, 0]], ml_dtypes.float4_e2m1fn)
    listed = helper.make_tensor("listed", TensorProto.FLOAT4E2M1, [1, 4], values)
    mmrt.convert(onnx_model(initializer=[numpy_helper.from_array(values, "raw"), listed]), tmp_path / "a.safetensors")
    got = {name: (t.dtype, t.view(torch.uint8).tolist()) for name, t in load_file(tmp_path / "a.safetensors").items()}
    assert got == dict.fromkeys(["raw", "listed"], (torch.float4_e2m1fn_x2, [[0x21, 0x0F]]))


@pytest.fixture
def schema():
    from ai_edge_litert import schema_py_generated

    return schema_py_generated


def tflite(schema, graphs, contents, **more):
    import flatbuffers

    buffers = [schema.BufferT(), *(schema.BufferT(np.frombuffer(content, np.uint8)) for content in contents)]
    model = schema.ModelT(3, subgraphs=[schema.SubGraphT(tensors) for tensors in graphs], buffers=buffers, **more)
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def test_tflite_external_buffers_are_mapped_from_inside_its_folder(schema, tmp_path):
    def write(group, packing="unpacked"):
        tensors = [schema.TensorT([2], name="far", externalBuffer=9), schema.TensorT([1], name="near", buffer=1)]
        groups, buffers = [schema.ExternalBufferGroupT(group)], [schema.ExternalBufferT(9, 0, 4, 8, packing)]
        path.write_bytes(tflite(schema, [tensors], [bytes(4)], externalBufferGroups=groups, externalBuffers=buffers))
        return path

    (path := tmp_path / "in/m.tflite").parent.mkdir()
    for folder in (tmp_path, path.parent):
        np.float32([1, 2, 3]).tofile(folder / "w.bin")
    far = mmrt.load(write("w.bin"))["far"]
    assert far.tolist() == [2, 3] and is_mapped_from(far, path.with_name("w.bin"))
    del far
    assert_only_it_is_refused(write("w.bin", "tiled"), "far", "tiled")
    with pytest.raises(errors.NotFoundError, match="absent"):
        mmrt.open(write("absent"))
    with pytest.raises(errors.InvalidArgumentError, match="outside its folder"):
        mmrt.open(write("../w.bin"))


def test_tflite_blockwise_weights_name_their_own_subgraphs_scales(schema, tmp_path):
    def graph(buffer):
        blocks = schema.QuantizationParametersT(detailsType=2, details=schema.BlockwiseQuantizationT(1, -1, 4))
        weights = schema.TensorT([1, 4], schema.TensorType.INT4, 1, "w", blocks)
        return [weights, schema.TensorT([1], schema.TensorType.UINT8, buffer, "s")]

    mmrt.convert(tflite(schema, [graph(2), graph(3)], [b"12", b"\5", b"\6"]), tmp_path / "out")
    package = mmrt.open(tmp_path / "out")
    described = {"type": "INT4", "shape": [1, 4], "block_size": 4, "scales": "s", "zero_points": None}
    assert package["w"].quantization == described
    assert [package[package[name].quantization["scales"]].numpy().item() for name in ("w", "w#2")] == [5, 6]


def test_a_tflite_tensor_of_a_new_type_blocks_no_other(schema):
    tensors = [schema.TensorT([1], 99, 1, "novel"), schema.TensorT([1], 0, 1, "w")]
    assert_only_it_is_refused(tflite(schema, [tensors], [bytes(4)]), "novel", "type 99")


@pytest.mark.parametrize("block", [1, 4])
@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
def test_a_sparse_tflite_tensor_is_written_out(schema, rng, block, order):
    blocks = rng.integers(1, 9, (5, 3, block)).astype(np.float32) * (rng.random((5, 3, 1)) < 0.5)
    stored = blocks.transpose(*order, 2)
    kept = stored.any(axis=2)
    segments, indices = (schema.Int32VectorT(each) for each in ([0, *kept.sum(1).cumsum()], kept.nonzero()[1].tolist()))
    levels = [schema.DimensionMetadataT(0, len(stored)), schema.DimensionMetadataT(1, 0, 1, segments, 1, indices)]
    blocked = schema.SparsityParametersT([*order, 2], [1], [*levels, schema.DimensionMetadataT(0, block)])
    sparsity = blocked if block > 1 else schema.SparsityParametersT(order, None, levels)
    model = tflite(schema, [[schema.TensorT([5, 3 * block], 0, 1, "w", sparsity=sparsity)]], [stored[kept].tobytes()])
    assert_same(mmrt.load(model), {"w": blocks.reshape(5, -1)})
