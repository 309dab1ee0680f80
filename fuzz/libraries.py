"""GGUF, ONNX and TFLite, which are read with the help of their own libraries."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fuzz._weights import TENSORS, use, write_files
from tests.support.forged import joined

EXTERNAL = True


def _gguf(folder: Path) -> bytes:
    import gguf

    writer = gguf.GGUFWriter(folder / "seed", "llama")
    writer.add_array("words", ["a", "é"])
    writer.add_array("numbers", [[1, 2], [3]])
    writer.add_tensor("w", TENSORS["layer/w"])
    writer.add_tensor("blocks", np.zeros((1, 34), np.uint8), raw_dtype=gguf.GGMLQuantizationType.Q8_0)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return (folder / "seed").read_bytes()


def _onnx() -> bytes:
    from onnx import TensorProto, helper, numpy_helper

    tensors = [numpy_helper.from_array(array, name) for name, array in TENSORS.items()]
    tensors.append(helper.make_tensor("listed", TensorProto.FLOAT16, [2], [1, 2]))
    tensors.append(TensorProto(name="packed", data_type=TensorProto.INT4, dims=[4], raw_data=b"\1\2"))
    where = [{"key": key, "value": value} for key, value in (("location", "data"), ("offset", "8"), ("length", "8"))]
    tensors.append(TensorProto(name="far", data_type=1, dims=[2], data_location="EXTERNAL", external_data=where))
    branch = helper.make_graph([], "branch", [], [], tensors[:1])
    sparse = helper.make_sparse_tensor(tensors[-3], numpy_helper.from_array(np.int64([0, 3])), [2, 2])
    values = {"value": tensors[0], "value_ints": [1, 2], "sparse_value": sparse}
    nodes = [helper.make_node("Constant", [], [key], **{key: value}) for key, value in values.items()]
    graph = helper.make_graph([helper.make_node("If", [], [], then_branch=branch), *nodes], "g", [], [], tensors)
    helper.set_model_props(model := helper.make_model(graph), {"step": "9"})
    return model.SerializeToString()


def _tflite() -> bytes:
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    def made(kind: type, **fields: object) -> object:
        vars(table := kind()).update(fields)
        return table

    scaled = made(schema.QuantizationParametersT, scale=[0.5], zeroPoint=[1])
    blockwise = made(schema.QuantizationParametersT, detailsType=2, details=schema.BlockwiseQuantizationT(0, -1, 4))
    rows = schema.DimensionMetadataT(1, 0, 1, schema.Int32VectorT([0, 2]), 1, schema.Int32VectorT([0, 3]))
    tensors = [
        made(schema.TensorT, name="w", shape=[2], type=schema.TensorType.FLOAT32, buffer=1),
        made(schema.TensorT, name="w", shape=[2, 4], type=schema.TensorType.INT8, buffer=1, quantization=scaled),
        made(schema.TensorT, name="far", shape=[4], type=schema.TensorType.INT4, buffer=2, quantization=blockwise),
        made(
            schema.TensorT, name="sparse", shape=[4], buffer=1, sparsity=schema.SparsityParametersT([0], None, [rows])
        ),
        made(schema.TensorT, name="outside", shape=[2], externalBuffer=1),
    ]
    buffers = [schema.BufferT(), made(schema.BufferT, data=list(range(8))), made(schema.BufferT, offset=8, size=2)]
    model = made(schema.ModelT, version=3, subgraphs=[made(schema.SubGraphT, tensors=tensors)], buffers=buffers)
    vars(model).update(
        externalBufferGroups=[schema.ExternalBufferGroupT("data")], externalBuffers=[schema.ExternalBufferT(1, 0, 8, 8)]
    )
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    return bytes(builder.Output())


def seeds(folder: Path) -> Iterator[bytes]:
    yield from (_gguf(folder), _onnx(), _tflite())


def run(data: bytes, folder: Path) -> None:
    write_files(joined(bytes(16), data), folder, "data", "model")
    use(folder / "model")
