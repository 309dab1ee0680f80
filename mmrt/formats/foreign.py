"""Files without our index: which reader takes one."""

from __future__ import annotations

import os
import re
from importlib import import_module
from itertools import chain

from mmrt._core import MAGIC
from mmrt.errors import DataLossError
from mmrt.formats.listed import reading
from mmrt.formats.mistakes import BOM, TABLE_MAGIC, TEXT_REACH, TEXT_START, mistake
from mmrt.formats.opened import Opened
from mmrt.storage.package import Package

_TITLES = {"checkpoint_state": "checkpoint", "saved_model": "SavedModel", "meta_graph": ".meta"}
_TENSORFLOWS = (*_TITLES, "checkpoint", "graphdef", "memmapped")  # the readers in the folder `tensorflow`
_SHARD = r"\.data-[0-9]{5,}-of-[0-9]{5,}$"

# How a file starts, and the module whose `read` may take it. That returns None for a file that is not its own.
_READERS = tuple(
    (re.compile(start, re.DOTALL), module)
    for start, module in (
        (rb"....\0\0\0\0\s*\{", "safetensors"),
        (rb"\x93NUMPY|PK\x03\x04|PK\x05\x06", "numpy"),
        (rb"PK\x03\x04|\x80.(\x95.{8})?\x8a\x0a\x6c\xfc\x9c\x46", "torch"),
        (rb"GGUF", "gguf"),
        (rb"....TFL3", "tflite"),
        (rb"\x08[\x02-\x7f]", "onnx"),
        (BOM + rb"\s*\{", "sharded"),
    )
)
_MESSAGES = (  # matched only once those have declined, as compiling these would slow every first open
    (rb"\x08\x01\x12|" + TEXT_START + rb"(saved_model_schema_version|meta_graphs)\b", "saved_model"),
    (rb"\n[\x80-\xff]*[\0-\x7f][\x12\x22\x2a]|" + TEXT_START + rb"meta_info_def\b", "meta_graph"),
    (TEXT_START + rb"(all_)?model_checkpoint_path", "checkpoint_state"),
)


def read_foreign(opened: Opened) -> Package:
    view, path = memoryview(opened.file), opened.path
    head, tail = bytes(view[:256]), bytes(view[-256:])
    if opened.has_path and ".data-" in path and re.search(_SHARD, path):  # bare tensors, told only by their name
        from mmrt.formats.tensorflow.checkpoint import read_prefix

        return read_prefix(opened, re.sub(_SHARD, "", os.path.basename(path)))
    if head.startswith(MAGIC):
        raise DataLossError(
            f"{path} is an mmrt package that is truncated or damaged: no index ends its {len(view)} bytes. "
            "Was its download or copy interrupted?"
        )
    likely = [module for start, module in _READERS if start.match(head)]
    if tail.endswith(TABLE_MAGIC):
        likely.insert(0, "checkpoint")
    # TensorFlow's formats have no signature, and its packages start with any bytes at all.
    ends_like_package = b"memmapped_package://" in tail
    messages = (module for start, module in _MESSAGES if re.match(start, view[:TEXT_REACH]))
    first_error = None
    for module in chain(["memmapped"] * (ends_like_package or not likely), likely, messages, ["graphdef"]):
        folder = "mmrt.formats.tensorflow" if module in _TENSORFLOWS else "mmrt.formats"
        try:
            with reading(path, "zip" if head.startswith(b"PK") else _TITLES.get(module, module)):
                package: Package | None = import_module(f"{folder}.{module}").read(opened)
        except DataLossError as error:
            first_error = first_error or error
            continue
        if package is not None:
            return package
    from mmrt.formats import other_kinds

    # A damaged file of ours may start like one of another kind, so a reader's complaint goes before such a guess.
    raise other_kinds.of_message(opened) or first_error or other_kinds.of_file(opened) or mistake(opened)
