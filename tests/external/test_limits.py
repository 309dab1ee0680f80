"""The limits on the formats that are read with the help of their own libraries, which have none."""

import re
import struct

import pytest

from tests.formats.test_limits import sparse
from tests.support.capped import refusals


def save(item, path):
    import torch

    torch.save(item, path)


def doubled(item, times):
    for _ in range(times):
        item = [item, item]
    return item


def lists_that_hold_one_list_twice(path):
    save(doubled([], 60), path)


def list_that_holds_itself(path):
    (ring := []).append(ring)
    save(ring, path)


def one_long_text_many_times(path):
    save(doubled("x" * 10_000, 20), path)


def one_long_key_over_many_values(path):
    save({"x" * 10_000: doubled(0, 20)}, path)


def one_number_spread_over_a_terabyte(path):
    import torch

    save(torch.ones(1, dtype=torch.complex64).expand(1 << 37).conj(), path)


def gguf(tensors, *values):
    return struct.pack("<4sIQQ", b"GGUF", 3, tensors, len(values)) + b"".join(
        struct.pack("<Q", 1) + b"k" + value for value in values
    )


def gguf_array_that_passes_the_end(path):
    path.write_bytes(gguf(0, struct.pack("<IIQ", 9, 4, 1 << 60)))


def gguf_array_as_long_as_the_weights(path):
    sparse(path, gguf(0, struct.pack("<IIQ", 9, 0, 1 << 30)), 2 << 30)


def gguf_text_as_long_as_the_weights(path):
    sparse(path, gguf(0, struct.pack("<IQ", 8, 1 << 30)), 2 << 30)


def gguf_with_too_many_tensors(path):
    sparse(path, gguf(50_000_000), 2 << 30)


def gguf_arrays_nested_deeply(path):
    path.write_bytes(gguf(0, struct.pack("<I", 9) + struct.pack("<IQ", 9, 1) * 100_000))


def onnx(path, tensors):
    from onnx import GraphProto, ModelProto

    path.write_bytes(ModelProto(ir_version=8, graph=GraphProto(initializer=tensors)).SerializeToString())


def onnx_list_with_a_huge_shape(path):
    onnx(path, [{"name": "w", "data_type": 1, "dims": [1 << 40], "float_data": [1]}])


def onnx_of_high_rank(path):
    onnx(path, [{"name": "w", "data_type": 1, "dims": [1 << 62] * 50_000, "raw_data": b"1234"}])


def onnx_tensors_that_share_misaligned_bytes(path):
    sparse(path.with_name("data"), b"", (1 << 22) + 1)
    where = [{"key": "location", "value": "data"}, {"key": "offset", "value": "1"}]
    onnx(path, [{"data_type": 1, "dims": [1 << 20], "data_location": "EXTERNAL", "external_data": where}] * 2000)


def tflite_tables_that_share_one_list(path):
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    builder = flatbuffers.Builder()

    def holding(start, add, item, count):
        builder.StartVector(4, count, 4)
        for _ in range(count):
            builder.PrependUOffsetTRelative(item)
        items = builder.EndVector()
        start(builder)
        add(builder, items)

    buffer = schema.BufferT().Pack(builder)
    builder.StartVector(4, 1, 4)
    builder.PrependUOffsetTRelative(buffer)
    buffers = builder.EndVector()
    holding(schema.SubGraphStart, schema.SubGraphAddTensors, schema.TensorT().Pack(builder), 3000)
    holding(schema.ModelStart, schema.ModelAddSubgraphs, builder.EndObject(), 3000)
    schema.ModelAddBuffers(builder, buffers)
    builder.Finish(builder.EndObject(), b"TFL3")
    path.write_bytes(builder.Output())


CAUSES = {
    lists_that_hold_one_list_twice: "ResourceExhaustedError.*limit of 10,000,000",
    list_that_holds_itself: "ResourceExhaustedError.*nests.*limit of 100",
    one_long_text_many_times: "ResourceExhaustedError.*expands",
    one_long_key_over_many_values: "ResourceExhaustedError.*expands",
    one_number_spread_over_a_terabyte: "ResourceExhaustedError.*expands",
    gguf_array_that_passes_the_end: "DataLossError.*pass the end",
    gguf_array_as_long_as_the_weights: "ResourceExhaustedError.*limit of 10,000,000",
    gguf_text_as_long_as_the_weights: "ResourceExhaustedError.*limit of 100,000,000 bytes",
    gguf_with_too_many_tensors: "ResourceExhaustedError.*limit of 10,000,000",
    gguf_arrays_nested_deeply: "ResourceExhaustedError.*nests.*limit of 100",
    onnx_list_with_a_huge_shape: "ResourceExhaustedError.*expands",
    onnx_of_high_rank: "ResourceExhaustedError.*limit of 32",
    onnx_tensors_that_share_misaligned_bytes: "ResourceExhaustedError.*expands",
    tflite_tables_that_share_one_list: "DataLossError.*more tensors than it has room for",
}


@pytest.fixture(scope="module")
def refused(tmp_path_factory):
    imports = "import torch, gguf, onnx, ai_edge_litert.schema_py_generated"
    return refusals(CAUSES, tmp_path_factory.mktemp("limits"), imports)


@pytest.mark.parametrize("write", CAUSES)
def test_a_file_past_a_limit_is_refused_in_little_memory(refused, write):
    assert re.match(CAUSES[write], refused[write])
