"""A sound file that mmrt does not read is named, with the way out, and is never called damaged."""

import bz2
import gzip
import io
import lzma
import pickle
import tarfile
import zlib

import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.limits import MAX_HEADER
from tests.formats.test_limits import npy, sparse
from tests.support.forged import zipped
from tests.support.saved_models import block, table


def tar():
    with tarfile.open(fileobj=(stream := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("model/weights"))
    return stream.getvalue()


def encrypted():
    data = bytearray(zipped({"a.npy": b"secret"}))
    data[data.rfind(b"PK\1\2") + 8] |= 1
    return bytes(data)


FILES = [
    *((pickle.dumps(item, protocol), "pickle.*mmrt.save") for item in ({"w": 1}, np.ones(2)) for protocol in range(6)),
    (zlib.compress(pickle.dumps([1])), "joblib"),
    (gzip.compress(b"model"), "gzip.*Unpack"),
    (bz2.compress(b"model"), "bzip2.*Unpack"),
    (lzma.compress(b"model"), "xz.*Unpack"),
    (tar(), "tar archive.*Unpack"),
    (encrypted(), "encrypted.*Unpack"),
    (zipped({"notes.txt": b""}), r"neither a \.npz nor a torch.*Unpack"),
    (zipped({"config.json": b"{}", "model.weights.h5": b""}), r"\.keras.*model\.export"),
    (zipped({"m/archive_format": b"pt2"}), r"\.pt2.*torch\.export\.load"),
    (zipped({"m/.data/extern_modules": b""}), r"torch\.package"),
    (b"\x89HDF\r\n\x1a\n" + bytes(99), r"HDF5.*model\.export"),
    (b'<?xml version="1.0"?>\n<net name="m" version="11"></net>', "OpenVINO"),
    (b"\x08\x01\x12\x02\x0a\x00\xa2\x1f\x00", "Core ML"),
    (b"\x08\x07\x12\x02\x0a\x00\xb2\x1f\x00", "Core ML"),
    (b"\x0a\x03net\xa2\x06\x03\x0a\x01a", "Caffe"),
    (b"\x08\x02\x10\x02\x4a\x02\1\2", "tensor of ONNX"),
    (b"\x14\0\0\0ORTM" + bytes(20), r"ONNX Runtime.*\.onnx"),
    (b"\x14\0\0\0ET12" + bytes(20), "ExecuTorch"),
    (b"\x14\0\0\0TFL4" + bytes(20), "TFLite model of a version"),
    (b"\x81\xa6params\x81\xa1w\xc7\x00\x01", "Flax.*msgpack_restore"),
    (b"tjgg\3\0\0\0" + bytes(20), "GGML.*GGUF"),
    (b'{"format": "graph-model", "modelTopology": {}}', r"TensorFlow\.js"),
    (npy((1,), b"\0").replace(b"NUMPY\1", b"NUMPY\4"), "version 4 of NumPy"),
    (npy((1,), b"\0").replace(b"|u1", b"<f1"), "'<f1'"),
    (npy((1,), b"\0").replace(b"'|u1'", b"'|O' "), "array of object"),
]


@pytest.mark.parametrize(("content", "cause"), FILES, ids=range(len(FILES)))
def test_a_file_of_another_kind_is_named(tmp_path, content, cause):
    (path := tmp_path / "model").write_bytes(content)
    for use in (mmrt.load, lambda path: mmrt.convert(path, tmp_path / "out")):
        with pytest.raises(errors.UnimplementedError, match=f"model.*{cause}") as caught:
            use(path)
        assert "damaged" not in str(caught.value)


@pytest.mark.parametrize(
    ("names", "cause"),
    [
        (["config.json", "flax_model.msgpack"], "Flax"),
        (["tf_model.h5"], "HDF5"),
        (["Manifest.json"], "Core ML"),
        (["net.xml", "net.bin"], "OpenVINO"),
        (["_CHECKPOINT_METADATA"], "Orbax"),
        ([".metadata", "__0_0.distcp"], "distributed checkpoint"),
    ],
)
def test_a_folder_of_another_kind_is_named(tmp_path, names, cause):
    for name in names:
        (tmp_path / name).write_bytes(bytes(16))
    with pytest.raises(errors.UnimplementedError, match=cause):
        mmrt.open(tmp_path)


def test_openvinos_bare_weights_are_told_by_the_file_beside_them(tmp_path):
    for name in ("net.xml", "net.bin"):
        (tmp_path / name).write_bytes(bytes(16))
    with pytest.raises(errors.UnimplementedError, match="OpenVINO"):
        mmrt.open(tmp_path / "net.bin")


def test_a_large_checkpoint_of_version_1_is_not_blamed_for_its_size(tmp_path):
    small = table([(b"z", block([(b"", b"\n\0")]))])
    sparse(path := tmp_path / "vgg.ckpt", small[:-48], 2 * MAX_HEADER, small[-48:])
    with pytest.raises(errors.UnimplementedError, match="version 1"):
        mmrt.open(path)


def test_a_cut_safetensors_file_that_starts_like_another_kind_is_still_damaged():
    with pytest.raises(errors.DataLossError, match="safetensors file that is truncated"):
        mmrt.open(b"\x1f\x8b\0\0\0\0\0\0{")
