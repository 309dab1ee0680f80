"""Files and folders that may be sound, but are of a kind that mmrt does not read: what each is, and the way out."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterable
from itertools import islice

from mmrt._proto import fields
from mmrt.errors import UnimplementedError
from mmrt.formats.opened import Opened

_REACH = 1 << 16  # bytes in which a file's kind shows
_MOST_FIELDS = 100_000  # at the top of a message that is recognised by them

_UNPACK = "Unpack it, and open the model in it."
_ORIGINAL = "Open the model that it was made from."
_EXPORT = "Load it in Keras, call `model.export('folder')`, and give mmrt that folder."
_STATE_DICT = "save its state_dict with torch.save."


def _resave(library: str) -> str:
    return f"Load it with {library}, and save its arrays with mmrt.save."


_HDF5 = "an HDF5 file, as Keras saves them", f"{_EXPORT} For weights alone, read them with h5py and call mmrt.save."
_KERAS = "a .keras archive, which holds no graph", _EXPORT
_FLAX = "MessagePack, as Flax saves its parameters", _resave("flax.serialization.msgpack_restore")
_CORE_ML = "a Core ML model", _ORIGINAL
_OPENVINO = "an OpenVINO IR model", _ORIGINAL
_TFJS = "a TensorFlow.js model", "Make it a SavedModel with tensorflowjs_converter, or open the original."
_CHUNKED = "a SavedModel in chunks", "Save it again without `experimental_image_format`."
_PT2 = "a program from torch.export (.pt2)", f"Load it with torch.export.load, and {_STATE_DICT}"
_ORT = "a model in ONNX Runtime's own format (.ort)", "Open the .onnx file that it was made from."
_CAFFE = "a Caffe model", "Convert it to ONNX."
_PICKLE = (
    "a pickle, as Python and joblib write them, and loading one runs code",
    "If you trust it, load it in Python, and save its arrays with mmrt.save.",
)

_BY_START = (
    (rb".{257}ustar", ("a tar archive", f"{_UNPACK} If torch saved it, load it there and save it again.")),
    (rb"\x1f\x8b", ("compressed with gzip", _UNPACK)),
    (rb"BZh[1-9]1AY", ("compressed with bzip2", _UNPACK)),
    (rb"\xfd7zXZ\0|\x5d\0\0..(\xff){8}", ("compressed with xz or lzma", _UNPACK)),
    (rb"\x28\xb5\x2f\xfd", ("compressed with Zstandard", _UNPACK)),
    (rb"\x04\x22\x4d\x18", ("compressed with LZ4", _UNPACK)),
    (rb"\x78[\x01\x5e\x9c\xda][^\0]", ("compressed with zlib, as joblib compresses a pickle", _PICKLE[1])),
    (rb"7z\xbc\xaf\x27\x1c", ("a 7-Zip archive", _UNPACK)),
    (rb"Rar!\x1a\x07", ("a RAR archive", _UNPACK)),
    (rb"\0{1,64}PK\x03\x04", ("a zip archive with padding, as MediaPipe bundles its tasks", _UNPACK)),
    (rb"MATLAB \d\.\d MAT-file", ("a MATLAB file", _resave("SciPy or h5py"))),
    (rb"(.{512}|.{1024}|.{2048})?\x89HDF\r\n", _HDF5),
    (rb"\x80[\x02-\x05][^\0]|\([dl]p\d+\n|[}\]]q[\0\1]|c[a-z_][\w.]*\n\w+\n[pq(]", _PICKLE),
    (rb"....ORTM", _ORT),
    (rb"....ET\d\d", ("an ExecuTorch program", _ORIGINAL)),
    (rb"....PTMF", ("a TorchScript module for mobile, as a flatbuffer", _ORIGINAL)),
    (rb"....TFL[0-24-9]", ("a TFLite model of a version other than 3", "Convert it again, or upgrade mmrt.")),
    (rb"LITERTLM", ("a LiteRT-LM bundle", "Take its TFLite models out with LiteRT-LM's tools.")),
    (rb"[fp]trt", ("a TensorRT engine", _ORIGINAL)),
    (rb"lmgg|fmgg|tjgg|algg", ("a GGML file, from before GGUF", "Convert it to GGUF, or open the original model.")),
    (rb"7767517\r?\n", ("an ncnn model", _ORIGINAL)),
    (rb"\x12\x01\0{14}", ("a file of MXNet's parameters", _resave("MXNet"))),
    (rb"\x83\xaf\x70\xd1\x0d\x88\x4a\x3f", _CHUNKED),
    (rb"PAR1\x15|ARROW1\0", ("a Parquet or Arrow table", _resave("pyarrow"))),
    (rb"([\x81-\x8f]|\xde..)([\xa1-\xbf]|\xd9.)[\w/.-]", _FLAX),
    (rb"[^{]{0,200}<net\s[^>]*version=", _OPENVINO),
    (rb"[^{]{0,200}<PMML\s", ("a PMML model", "Convert the original model to ONNX.")),
    (rb"[^<]{0,4}\{.*\"(modelTopology|weightsManifest)\"\s*:", _TFJS),
    (rb"[^<]{0,4}\{.*\"class_name\"\s*:", ("a Keras model's architecture, without its weights", _EXPORT)),
    (rb"\{(\s*\"|L\0{7}\x07)learner|tree\r?\nversion=", ("an XGBoost or LightGBM model", "Convert it to ONNX.")),
)
_BY_MEMBER = (  # of a zip archive
    ("model.weights.*", _KERAS),
    ("metadata.json", _KERAS),
    ("*archive_format", _PT2),
    ("*serialized_exported_program.json", _PT2),
    ("*.data/extern_modules", ("a torch.package archive", f"Load it with torch.package, and {_STATE_DICT}")),
    ("*", ("a zip archive, but neither a .npz nor a torch checkpoint", _UNPACK)),
)
_BY_FILE = (  # in a folder
    ("saved_model.cpb", _CHUNKED),
    ("*.keras", _KERAS),
    ("*.h5", _HDF5),
    ("*.msgpack", _FLAX),
    ("Manifest.json", _CORE_ML),
    ("coremldata.bin", _CORE_ML),
    ("openvino_*.xml", _OPENVINO),
    ("group*-shard*of*", _TFJS),
    ("*.pt2", _PT2),
    ("*.ort", _ORT),
    ("_*METADATA", ("an Orbax checkpoint", _resave("Orbax"))),
    ("*.distcp", ("a distributed checkpoint of torch's", "Make it one file with torch's dcp_to_torch_save.")),
)

# The numbers of the fields at the top of messages that have no signature.
_CORE_ML_HEAD, _CORE_ML_FIRST_MODEL = {1, 2, 10}, 200
_CAFFE_NET, _CAFFE_LAYER = {*range(1, 9), 100}, 100
_ONNX_TENSOR, _ONNX_TYPE_AND_BYTES = {*range(1, 15), 16}, {2, 9}


def _refusal(subject: str, kind: tuple[str, str]) -> UnimplementedError:
    return UnimplementedError(f"{subject} {kind[0]}. mmrt does not read that. {kind[1]}")


def _first_match(table: Iterable[tuple[str, tuple[str, str]]], names: list[str]) -> tuple[str, str] | None:
    return next((kind for pattern, kind in table if fnmatch.filter(names, pattern)), None)


def of_folder(folder: str, names: list[str]) -> UnimplementedError | None:
    kind = _first_match(_BY_FILE, names)
    if any(name.endswith(".xml") and f"{name.removesuffix('.xml')}.bin" in names for name in names):
        kind = _OPENVINO
    return kind and _refusal(f"{folder} holds", kind)


def of_file(opened: Opened) -> UnimplementedError | None:
    """For a file that every reader has declined."""
    head = bytes(memoryview(opened.file)[:_REACH])
    if head.startswith(b"PK\3\4"):
        from mmrt.formats.archive import open_archive

        kind = _first_match(_BY_MEMBER, open_archive(opened).namelist())
    elif opened.has_path and opened.path.endswith(".bin") and os.path.exists(f"{opened.path[:-4]}.xml"):
        kind = _OPENVINO  # its weights, which have no header
    else:
        kind = next((kind for pattern, kind in _BY_START if re.match(pattern, head, re.DOTALL)), None)
    return kind and _refusal(f"{opened.path} is", kind)


def of_message(opened: Opened) -> UnimplementedError | None:
    """Recognise a whole protobuf message of another schema, which a reader may take for a damaged one of its own."""
    view = memoryview(opened.file)
    try:
        numbers = {number for number, _, _ in islice(fields(view, slice(0, len(view))), _MOST_FIELDS)}
    except ValueError:
        return None
    beyond_head = numbers - _CORE_ML_HEAD
    if {1, 2} <= numbers and len(beyond_head) == 1 and min(beyond_head) >= _CORE_ML_FIRST_MODEL:
        return _refusal(f"{opened.path} is", _CORE_ML)
    if _CAFFE_LAYER in numbers and numbers <= _CAFFE_NET:
        return _refusal(f"{opened.path} is", _CAFFE)
    if _ONNX_TYPE_AND_BYTES <= numbers <= _ONNX_TENSOR:
        return _refusal(f"{opened.path} is", ("one tensor of ONNX's, and no model", _resave("onnx.load_tensor")))
    return None
