"""Each foreign format against its own library, on public files and on files that the library writes."""

import contextlib
import zipfile

import ml_dtypes
import numpy as np
import pytest

import mmrt
from mmrt import errors
from tests.support import assert_same, is_mapped_from


def as_numpy(tensor):
    import torch

    plain = tensor.detach().resolve_conj().contiguous()
    return plain.view(torch.int16).numpy().view(ml_dtypes.bfloat16) if plain.dtype == torch.bfloat16 else plain.numpy()


def by_safetensors(path):
    import safetensors.torch

    return {name: as_numpy(tensor) for name, tensor in safetensors.torch.load_file(path).items()}


def by_torch(path):
    import torch

    return {name: as_numpy(tensor) for name, tensor in torch.load(path, "cpu", weights_only=True).items()}


def by_gguf(path):
    import gguf

    return {tensor.name: tensor.data for tensor in gguf.GGUFReader(path).tensors}


def by_onnx(path):
    import onnx

    graphs = [onnx.load(path).graph]
    for graph in graphs:
        graphs += [attribute.g for node in graph.node for attribute in node.attribute if attribute.HasField("g")]
    tensors = {tensor.name: tensor for graph in graphs for tensor in graph.initializer}
    tensors |= {n.output[0]: n.attribute[0].t for graph in graphs for n in graph.node if n.op_type == "Constant"}
    return {name: onnx.numpy_helper.to_array(tensor) for name, tensor in tensors.items()}


def by_litert(path):
    from ai_edge_litert import schema_py_generated as schema
    from ai_edge_litert.interpreter import Interpreter

    if path.name == "person_detect.tflite":  # the interpreter refuses its quantisation axes, so only unpack it
        model = schema.ModelT.InitFromPackedBuf(path.read_bytes())
        stored = [(tensor, model.buffers[tensor.buffer].data) for tensor in model.subgraphs[0].tensors]
        kinds = {schema.TensorType.INT8: np.int8, schema.TensorType.INT32: np.int32}
        return {
            t.name.decode(): data.view(kinds[t.type]).reshape(t.shape)
            for t, data in stored
            if data is not None and len(data)
        }
    model, package, found = Interpreter(str(path)), mmrt.open(path), {}
    for details in model.get_tensor_details():
        with contextlib.suppress(ValueError):  # before allocate_tensors, only constants have data
            value = model.get_tensor(details["index"])
            if not value.size:  # an intermediate that only carries parameters
                continue
            found[details["name"]] = value
            parameters, ours = details["quantization_parameters"], package[details["name"]].quantization or {}
            assert [ours.get("scale", []), ours.get("zero_point", [])] == [
                parameters[key].tolist() for key in ("scales", "zero_points")
            ]
    return found


LIBRARIES = {
    "safetensors/*": by_safetensors,
    "npz/*": lambda path: dict(np.load(path)),
    "gguf/*": by_gguf,
    "tflite/*": by_litert,
    "onnx/**/*.onnx": by_onnx,
    "torch/*": by_torch,
}


@pytest.mark.parametrize("pattern", LIBRARIES)
def test_public_files_read_as_in_their_own_library_and_convert(shared, tmp_path, pattern):
    paths = list((shared / "corpus/files").glob(pattern))
    assert paths
    for path in paths:
        want = LIBRARIES[pattern](path)
        mmrt.convert(path, tmp_path / "out")
        for source in (path, tmp_path / "out", *([] if "external" in str(path) else [path.read_bytes()])):
            assert_same(mmrt.load(source), want)


@pytest.mark.parametrize("pattern", LIBRARIES)
def test_damaged_public_files_give_tensors_or_a_typed_error(shared, pattern, rng):
    whole = min((shared / "corpus/files").glob(pattern), key=lambda path: abs(path.stat().st_size - 1500)).read_bytes()
    with pytest.raises(errors.Error):
        mmrt.load(whole[: len(whole) // 3])
    for _ in range(150):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] ^= 1 << rng.integers(3)
        with contextlib.suppress(errors.Error):
            assert all(array.tobytes() is not None for array in mmrt.load(damaged).values())


def test_tflite_constants_lie_in_the_mapping(shared):
    path = shared / "corpus/files/tflite/person_detect.tflite"
    assert all(is_mapped_from(array, path) for array in mmrt.load(path, mode="map").values())


def test_safetensors_and_we_read_each_others_files(tmp_path):
    import safetensors.torch
    import torch

    kinds = [torch.float64, torch.bfloat16, torch.int8, torch.bool, torch.complex64]
    safetensors.torch.save_file(
        {str(k): torch.arange(6).reshape(2, 3).to(k) for k in kinds}, path := tmp_path / "theirs"
    )
    arrays = mmrt.load(path, mode="map")
    mmrt.convert(path, tmp_path / "ours.safetensors")
    assert_same(arrays, by_safetensors(path))
    assert_same(arrays, by_safetensors(tmp_path / "ours.safetensors"))


def test_a_sharded_folder_lies_in_its_mappings(tmp_path):
    import torch
    from huggingface_hub import save_torch_state_dict

    state = {f"layer{n}": torch.full((50, 50), float(n)) for n in range(5)}
    for safe, pattern in [(True, "*.safetensors"), (False, "*.bin")]:
        (folder := tmp_path / str(safe)).mkdir()
        save_torch_state_dict(state, folder, max_shard_size="25KB", safe_serialization=safe)
        arrays, shards = mmrt.load(folder), list(folder.glob(pattern))
        assert_same(arrays, {name: tensor.numpy() for name, tensor in state.items()})
        assert len(shards) == 3 and all(any(is_mapped_from(a, shard) for shard in shards) for a in arrays.values())


@pytest.mark.parametrize("big_endian", [False, True])
def test_quantised_gguf_gives_blocks_with_their_type_and_shape(tmp_path, rng, big_endian):
    import gguf

    weights, kinds = rng.standard_normal((4, 64), np.float32), gguf.GGMLQuantizationType
    order = gguf.GGUFEndian.BIG if big_endian else gguf.GGUFEndian.LITTLE
    writer = gguf.GGUFWriter(path := tmp_path / "m", "llama", endianess=order)
    writer.add_array("words", ["a", "é"])
    writer.add_tensor("plain", weights.copy())
    for kind in () if big_endian else (kinds.Q8_0, kinds.Q4_0, kinds.BF16):
        writer.add_tensor(kind.name, gguf.quantize(weights, kind), raw_dtype=kind)
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    package = mmrt.open(path)
    assert np.array_equal(package["plain"], weights) and package.metadata["general.architecture"] == "llama"
    if not big_endian:
        assert all(is_mapped_from(tensor, path) for tensor in package.values())
        assert package["Q4_0"].quantization == {"type": "Q4_0", "shape": [4, 64]}
        assert_same({"Q8_0": package["Q8_0"].numpy()}, {"Q8_0": by_gguf(path)["Q8_0"]})
        assert np.array_equal(package["BF16"], weights.astype(ml_dtypes.bfloat16))


def test_onnx_initialisers_inline_external_listed_and_in_subgraphs(tmp_path):
    import onnx
    from onnx import helper, numpy_helper

    want = {"raw": np.arange(9, dtype=np.uint8), "big": np.eye(40), "listed": np.float16([1, 2]), "inner": np.int8([5])}
    tensors = [numpy_helper.from_array(want[name], name) for name in ("raw", "big")]
    tensors.append(helper.make_tensor("listed", onnx.TensorProto.FLOAT16, [2], want["listed"]))
    branch = helper.make_graph([], "branch", [], [], [numpy_helper.from_array(want["inner"], "inner")])
    model = helper.make_model(
        helper.make_graph([helper.make_node("If", [], [], then_branch=branch)], "g", [], [], tensors)
    )
    onnx.save(model, path := tmp_path / "m.onnx", save_as_external_data=True, location="data")
    arrays = mmrt.load(path)
    assert_same(arrays, want)
    assert is_mapped_from(arrays["raw"], path) and is_mapped_from(arrays["big"], tmp_path / "data")
    (tmp_path / "bad.onnx").write_bytes(path.read_bytes().replace(b"data", b"../x"))
    with pytest.raises(errors.InvalidArgumentError, match="outside its folder"):
        mmrt.open(tmp_path / "bad.onnx")


@pytest.mark.parametrize("location", ["data", "../data", "{folder}/data", "link", "linked/data"])
def test_onnx_external_data_is_found_through_a_caches_links_but_not_outside(tmp_path, location):
    from onnx import ModelProto

    where = [{"key": "location", "value": location.format(folder=tmp_path)}]
    tensor = {"name": "w", "data_type": 2, "dims": [2], "data_location": "EXTERNAL", "external_data": where}
    for name in ("blobs", "main"):
        (tmp_path / name).mkdir()
    (tmp_path / "blobs/1").write_bytes(ModelProto(ir_version=8, graph={"initializer": [tensor]}).SerializeToString())
    (tmp_path / "blobs/2").write_bytes(b"\1\2")
    (tmp_path / "data").write_bytes(b"no")
    for name, target in {"m.onnx": "../blobs/1", "data": "../blobs/2", "link": "../data", "linked": ".."}.items():
        (tmp_path / "main" / name).symlink_to(target)
    if location == "data":
        assert mmrt.load(tmp_path / "main/m.onnx")["w"].tolist() == [1, 2]
    else:
        with pytest.raises(errors.InvalidArgumentError, match="outside its folder"):
            mmrt.open(tmp_path / "main/m.onnx")


def test_onnx_names_and_metadata_that_are_not_utf_8_are_still_text():
    from onnx import ModelProto

    graph = {"initializer": [{"name": "w?", "data_type": 2, "dims": [1], "raw_data": b"\7"}]}
    model = ModelProto(ir_version=8, graph=graph, metadata_props=[{"key": "k?", "value": "v?"}])
    package = mmrt.open(model.SerializeToString().replace(b"?", b"\xe9"))
    assert (package[r"w\xe9"].numpy().tolist(), package.metadata) == ([7], {r"k\xe9": r"v\xe9"})


def test_a_torch_checkpoint_is_mapped_where_it_can_be_and_copied_where_not(tmp_path):
    import torch

    base = torch.arange(24.0).reshape(4, 6)
    mapped = {"base": base, "tied": base, "rows": base[2:], "half": base.bfloat16(), "one": torch.tensor(3)}
    state = mapped | {"turned": base.T, "spread": base[0].expand(3, 6), "conj": (base * 1j).conj(), "none": base[:0]}
    torch.save({"model": state, "epoch": 3}, path := tmp_path / "zip")
    torch.save({"model": state}, tmp_path / "legacy", _use_new_zipfile_serialization=False)
    with zipfile.ZipFile(path) as plain, zipfile.ZipFile(tmp_path / "packed", "w", zipfile.ZIP_DEFLATED) as packed:
        for name in plain.namelist():
            packed.writestr(name, plain.read(name))
    for name in ("zip", "legacy", "packed"):
        assert_same(mmrt.load(tmp_path / name), {f"model.{key}": as_numpy(value) for key, value in state.items()})
    package = mmrt.open(path)
    package.verify()
    assert all(
        is_mapped_from(package[f"model.{name}"], path) and not package[f"model.{name}"].copied for name in mapped
    )
    assert package["model.base"].address == package["model.tied"].address and package.metadata == {"epoch": "3"}
    assert mmrt.open(tmp_path / "packed")["model.base"].copied == "it is compressed"
