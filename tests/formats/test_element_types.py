"""Packed elements keep their type through conversions, and a tensor of an unknown type blocks no other."""

import json
import math

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from tests.support.forged import sealed


def safetensors(**tensors):
    header, data = {}, b""
    for name, (dtype, shape, content) in tensors.items():
        header[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(content)]}
        data += content
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def header_of(path):
    data = path.read_bytes()
    return json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])


@pytest.mark.parametrize(("dtype", "bits"), [("F4", 4), ("F6_E2M3", 6), ("F6_E3M2", 6), ("F8_E8M0", 8)])
@pytest.mark.parametrize("shape", [[3, 8], [4, 1], [0, 4]])
def test_a_narrow_type_of_safetensors_comes_back_from_a_package(tmp_path, rng, dtype, bits, shape):
    content = rng.bytes(math.prod(shape) * bits // 8)
    mmrt.convert(safetensors(w=(dtype, shape, content)), tmp_path / "a.mmrt")
    mmrt.convert(tmp_path / "a.mmrt", back := tmp_path / "b.safetensors")
    assert header_of(back) == {"w": {"dtype": dtype, "shape": shape, "data_offsets": [0, len(content)]}}
    assert bytes(mmrt.open(back)["w"].raw()) == content
    for suffix in (".npz", ".pb"):
        with pytest.raises(errors.InvalidArgumentError, match="cannot hold 'w'"):
            mmrt.convert(back, tmp_path / f"c{suffix}")


@pytest.mark.parametrize(
    ("quantization", "stored"),
    [
        ({"type": "FLOAT4E2M1", "shape": [2, 2]}, ["F4", [2, 2]]),
        ({"type": "F4", "shape": [4], "scale": [0.5]}, ["F4", [4]]),
        ({"type": "FLOAT4E2M1", "shape": [3]}, ["U8", [2]]),  # safetensors has no half bytes
        ({"type": "INT4", "shape": [4]}, ["U8", [2]]),
        ({"type": "F4", "shape": [-2, -2]}, ["U8", [2]]),
    ],
)
def test_safetensors_output_keeps_all_of_a_quantization(tmp_path, quantization, stored):
    mmrt.save(tmp_path / "a", {"w": mmrt.Tensor(mmrt.MemoryAllocation(b"12"), "uint8", [2], 0, quantization)})
    mmrt.convert(tmp_path / "a", path := tmp_path / "b.safetensors")
    assert [header_of(path)["w"][key] for key in ("dtype", "shape")] == stored
    assert mmrt.open(path)["w"].quantization == quantization


@pytest.mark.parametrize("suffix", [".mmrt", ".safetensors", ".npz", ".pb"])
def test_an_unknown_dtype_of_safetensors_blocks_only_what_needs_it(tmp_path, suffix):
    package = mmrt.open(data := safetensors(novel=("F3", [8], b"123"), w=("U8", [1], b"\7")))
    assert list(package) == ["novel", "w"] and package["w"].numpy().tolist() == [7]
    for use in (lambda: package["novel"], package.arrays, lambda: mmrt.convert(data, tmp_path / f"a{suffix}")):
        with pytest.raises(errors.UnimplementedError, match=r"'novel'.*'F3'"):
            use()
    assert not list(tmp_path.iterdir())


def test_an_unknown_dtype_in_a_package_is_damage_only_if_its_index_is(tmp_path):
    mmrt.save(path := tmp_path / "a", {"novel": np.ones(1), "w": np.ones(1)})
    data = bytearray(path.read_bytes())
    data[mmrt.open(path).index.offset + 36] = 200  # the first entry's dtype
    with pytest.raises(errors.DataLossError, match="its index does not match its checksum"):
        mmrt.open(data)["novel"]
    package = mmrt.open(sealed(bytes(data)))
    assert package["w"].numpy().tolist() == [1]
    with pytest.raises(errors.UnimplementedError, match=r"'novel'.*200"):
        package["novel"]


def test_a_graphs_constant_of_an_unknown_dtype_is_never_dropped(tmp_path):
    g = Builder()
    g.const([1], "novel"), g.const([7], "w")
    g.graph.node[0].attr["value"].tensor.dtype = g.graph.node[0].attr["dtype"].type = 77
    path = g.save(tmp_path / "g.pb")
    assert mmrt.open(path)["w"].numpy().tolist() == [7]
    for use in (mmrt.load, lambda path: mmrt.convert(path, tmp_path / "a.safetensors")):
        with pytest.raises(errors.UnimplementedError, match=r"'novel'.*77"):
            use(path)
