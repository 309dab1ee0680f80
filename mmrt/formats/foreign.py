"""Files without our index: which reader takes one, and what to tell the user when none does."""

from __future__ import annotations

import re
from importlib import import_module

from mmrt._core import MAGIC
from mmrt.errors import DataLossError
from mmrt.formats.listed import reading
from mmrt.formats.opened import Opened
from mmrt.storage.package import Package

_BOM = rb"(\xef\xbb\xbf)?"

# How a file starts, and the module whose `read` may take it. That returns None for a file that is not its own.
_READERS = tuple(
    (re.compile(start, re.DOTALL), module)
    for start, module in (
        (rb"....\0\0\0\0\s*\{", "safetensors"),
        (rb"\x93NUMPY|PK\x03\x04|PK\x05\x06", "numpy"),
        (rb"PK\x03\x04|\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46", "torch"),
        (rb"GGUF", "gguf"),
        (rb"....TFL3", "tflite"),
        (rb"\x08[\x03-\x20]", "onnx"),
        (_BOM + rb"\s*\{", "sharded"),
    )
)

_FREEZE = "Freeze the model to a GraphDef first."
_MISTAKES = (
    (rb"version https://git-lfs", "is a Git LFS pointer ({size} bytes), not a model. Run `git lfs pull`."),
    (
        rb"(?i)" + _BOM + rb"\s*<(!doctype|html|\?xml|head)",
        "is an HTML or XML page, not a model. Did its download fail?",
    ),
    (rb"\xff\xd8\xff", "is a JPEG image, not a model."),
    (rb"\x89PNG", "is a PNG image, not a model."),
    (rb"\x1f\x8b", "is compressed with gzip. Unpack it first."),
    (rb"PK\x03\x04", "is a zip archive, but neither a .npz nor a torch checkpoint."),
    (rb"\x89HDF", f"is an HDF5 file, as Keras saves them. {_FREEZE}"),
    (rb"\x08\x01\x12", f"is the graph of a SavedModel, without its variables. {_FREEZE}"),
    (rb"\x80[\x02-\x05]", "is a pickle, which mmrt does not read because loading one runs code."),
    (rb"\xff\xfe|\xfe\xff", "is UTF-16 text. Save it as UTF-8."),
    (_BOM + rb"\s*[{\[]\s*[\"{]", "is JSON, but not an index of shards. Did its download fail?"),
    (rb"\n[\x80-\xff]*[\0-\x7f]\n", "starts like a binary GraphDef but cannot be parsed: it is truncated or damaged."),
    (rb"", "is not a package, a TensorFlow graph or a file of weights: it is truncated, damaged or of another kind."),
)


def read_foreign(opened: Opened) -> Package:
    view, path = memoryview(opened.file), opened.path
    head = bytes(view[:256])
    if head.startswith(MAGIC):
        raise DataLossError(
            f"{path} is an mmrt package that is truncated or damaged: no index ends its {len(view)} bytes. "
            "Was its download or copy interrupted?"
        )
    likely = [module for start, module in _READERS if start.match(head)]
    # TensorFlow's formats have no signature, and its packages start with any bytes at all.
    ends_like_package = b"memmapped_package://" in bytes(view[-256:])
    first_error = None
    for module in ["memmapped"] * (ends_like_package or not likely) + likely + ["graphdef"]:
        try:
            with reading(path, "zip" if head.startswith(b"PK") else module):
                package: Package | None = import_module(f"mmrt.formats.{module}").read(opened)
        except DataLossError as error:
            first_error = first_error or error
            continue
        if package is not None:
            return package
    advice = next(advice for pattern, advice in _MISTAKES if re.match(pattern, head, re.DOTALL))
    raise first_error or DataLossError(f"{path} {advice.format(size=len(view))}")
