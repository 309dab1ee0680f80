"""Files without our index: which reader takes one, and what to tell the user when none does."""

from __future__ import annotations

import re

from mmrt._core import MAGIC, Allocation
from mmrt.errors import DataLossError
from mmrt.formats import graphdef, memmapped
from mmrt.storage.package import Package

# Each returns None for a file that is not its own. A package may start with any bytes, so it is tried first.
_READERS = (memmapped.read, graphdef.read_binary, graphdef.read_text)

_FREEZE = "Freeze the model to a GraphDef first."
_MISTAKES = (  # by how the file starts
    (rb"version https://git-lfs", "is a Git LFS pointer ({size} bytes), not a model. Run `git lfs pull`."),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|head)",
        "is an HTML or XML page, not a model. Did its download fail?",
    ),
    (rb"\xff\xd8\xff", "is a JPEG image, not a model."),
    (rb"\x89PNG", "is a PNG image, not a model."),
    (rb"\x1f\x8b", "is compressed with gzip. Unpack it first."),
    (rb"PK\x03\x04", "is a zip archive, not a TensorFlow graph or a package."),
    (rb"\x89HDF", f"is an HDF5 file, as Keras saves them. {_FREEZE}"),
    (rb"\x93NUMPY", "is a NumPy array, not a TensorFlow graph or a package."),
    (rb"GGUF", "is a GGUF file, not a TensorFlow graph or a package."),
    (rb"....TFL3", "is a TFLite model, not a TensorFlow graph or a package."),
    (rb'....\0\0\0\0\{"', "is a safetensors file, not a TensorFlow graph or a package."),
    (rb"\x08\x01\x12", f"is the graph of a SavedModel, without its variables. {_FREEZE}"),
    (rb"\x08[\x03-\x10][\x12\x3a]", "is an ONNX model, not a TensorFlow graph or a package."),
    (rb"\xff\xfe|\xfe\xff", "is UTF-16 text. Save a text graph as UTF-8."),
    (rb"\s*[{\[]\s*[\"{]", "is JSON, not a model. Did its download fail?"),
    (rb"\n[\x80-\xff]*[\0-\x7f]\n", "starts like a binary GraphDef but cannot be parsed: it is truncated or damaged."),
    (rb"", "is not a package or a TensorFlow graph: it is truncated, damaged or of another kind."),
)


def read_foreign(file: Allocation, path: str) -> Package:
    head = bytes(memoryview(file)[:256])
    if head.startswith(MAGIC):
        raise DataLossError(
            f"{path} is an mmrt package that is truncated or damaged: no index ends its {file.nbytes} bytes. "
            "Was its download or copy interrupted?"
        )
    for read in _READERS:
        if (package := read(file, path)) is not None:
            return package
    advice = next(advice for pattern, advice in _MISTAKES if re.match(pattern, head, re.DOTALL))
    raise DataLossError(f"{path} {advice.format(size=file.nbytes)}")
