"""Converting between formats, so that nobody is locked in."""

import ml_dtypes
import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.formats.tensorflow.graphdef import graph_of
from tests.support import assert_same, dense_model, python

TENSORS = {"bytes": np.arange(3, dtype=np.uint8), "w/a": np.eye(3), "none": np.zeros((0, 2)), "one": np.array(True)}


@pytest.mark.parametrize("suffix", [".mmrt", ".safetensors", ".npz", ".pb"])
def test_weights_survive_a_trip_through_any_format(tmp_path, suffix):
    mmrt.save(tmp_path / "start", TENSORS, {"step": "9"})
    report = mmrt.convert(tmp_path / "start", there := tmp_path / f"there{suffix}")
    mmrt.convert(there, tmp_path / "back", min_bytes=1)
    assert report.mapped_bytes == 76
    assert_same(mmrt.load(there, mode="auto" if suffix == ".pb" else "map"), TENSORS)
    if suffix != ".pb":
        assert_same(mmrt.load(tmp_path / "back"), TENSORS)
        assert mmrt.open(tmp_path / "back").metadata == {"step": "9"}
    if suffix == ".npz":
        assert_same(dict(np.load(there)), TENSORS)


def test_a_graph_comes_back_whole_and_is_told_by_content(model, tmp_path):
    mmrt.convert(model, tmp_path / "back.pb")
    assert graph_of(mmrt.open(tmp_path / "back.pb")) == dense_model()[0].graph
    swapped = (tmp_path / "back.pb").rename(tmp_path / "a.mmrt"), model.rename(tmp_path / "a.pb")
    assert [mmrt.open(path).format for path in swapped] == ["GraphDef", "mmrt"]


def test_a_graphs_small_constants_are_exported_too(model, tmp_path):
    mmrt.convert(model, tmp_path / "w.safetensors")
    assert_same(mmrt.load(tmp_path / "w.safetensors"), mmrt.load(model.with_suffix(".pb")))


def test_quantization_is_kept_or_the_conversion_is_refused(tmp_path):
    described = {"type": "Q8_0", "shape": [32]}
    mmrt.save(path := tmp_path / "q", {"q": mmrt.Tensor(mmrt.MemoryAllocation(bytes(34)), "uint8", [34], 0, described)})
    for name in ("q.safetensors", "q.mmrt"):
        mmrt.convert(path, path := tmp_path / name)
        with mmrt.open(path) as package:
            assert (list(package), package["q"].quantization, package.metadata) == (["q"], described, {})
    for name in ("q.npz", "q.pb"):
        with pytest.raises(errors.InvalidArgumentError, match="cannot hold 'q'"):
            mmrt.convert(path, tmp_path / name)


@pytest.mark.parametrize(
    ("tensors", "name"),
    [
        ({"w": np.ones(1, ml_dtypes.bfloat16)}, "out.npz"),
        ({"a\0b": [1]}, "out.npz"),
        ({"w": np.ones(1, complex)}, "out.safetensors"),
        ({"__metadata__": [1]}, "out.safetensors"),
        ({"a b": [1]}, "out.pb"),
        ({"w": [1]}, "out.onnx"),
    ],
)
def test_what_a_format_cannot_hold_is_refused_and_the_old_file_stays(tmp_path, tensors, name):
    mmrt.save(tmp_path / "source", tensors)
    (tmp_path / name).write_bytes(b"old")
    with pytest.raises(errors.InvalidArgumentError, match="cannot"):
        mmrt.convert(tmp_path / "source", tmp_path / name)
    assert (tmp_path / name).read_bytes() == b"old" and len(list(tmp_path.iterdir())) == 2


@pytest.mark.parametrize("save", [np.savez_compressed, lambda path, **tensors: mmrt.save(path, tensors)])
def test_converting_holds_a_tensor_or_two_at_a_time(tmp_path, save):
    source = tmp_path / ("source.npz" if save is np.savez_compressed else "source.mmrt")
    save(source, **{str(number): np.zeros(1 << 19) for number in range(40)})  # 168 MB
    code = """
        import mmrt.converter, re, sys
        peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) >> 10
        before = peak()
        for suffix in (".mmrt", ".safetensors"): mmrt.convert(sys.argv[1], sys.argv[1] + suffix)
        print(peak() - before)
    """
    assert int(python(code, source).stdout) < 50
