"""GGUF, in one file or split into parts. A quantised tensor is its rows of blocks, as bytes."""

from __future__ import annotations

import os
import re
from functools import partial

from mmrt import dtypes
from mmrt._core import Guard
from mmrt.errors import DataLossError, FailedPreconditionError
from mmrt.extras import library
from mmrt.formats.folders import GGUF_PART
from mmrt.formats.gguf_header import Header, Listed
from mmrt.formats.listed import ListedPackage, as_metadata, placed, reading, unreadable
from mmrt.formats.mistakes import mistake
from mmrt.formats.opened import Opened
from mmrt.limits import check_expansion
from mmrt.storage.entry import Entry
from mmrt.storage.package import Package

_PLAIN = {0: "F32", 1: "F16", 24: "I8", 25: "I16", 26: "I32", 27: "I64", 28: "F64", 30: "BF16"}  # as in safetensors
_NUMBER, _PARTS, _TENSORS = _SPLIT_KEYS = "split.no", "split.count", "split.tensors.count"


def read(opened: Opened) -> Package:
    parts = _parts(Header(opened))
    entries: dict[str, Entry] = {}
    for part in parts:
        with reading(part.opened.path, "GGUF"):
            for tensor in part.tensors:
                if tensor.name in entries:
                    raise ValueError(f"it lists {tensor.name!r}, which the model already has")
                entries[tensor.name] = _entry(part, tensor)
    if len(entries) != (expected := parts[0].whole_number(_TENSORS, len(entries))) and len(parts) > 1:
        raise DataLossError(
            f"the parts of {opened.path} hold {len(entries)} tensors, not {expected}. Are they of the same version?"
        )
    stored = sum(part.opened.file.nbytes for part in parts)
    check_expansion(sum(entry.nbytes for entry in entries.values()), stored, opened.path)
    siblings = {part.opened.path: part.opened for part in parts if part.opened is not opened}
    return ListedPackage(opened, "GGUF", entries, metadata=partial(_metadata, parts[0]), siblings=siblings)


def _parts(given: Header) -> list[Header]:
    """Return the header of each of the model's files, in order. A file that was merged again has a count of 0."""
    opened, count = given.opened, given.whole_number(_PARTS, 1)
    if count <= 1:
        return [given]
    own = given.whole_number(_NUMBER, 0) + 1
    named = re.fullmatch(GGUF_PART, os.path.basename(opened.path)) if opened.has_path else None
    if not named or (int(named["number"]), int(named["count"])) != (own, count):
        raise FailedPreconditionError(
            f"{opened.path} is part {own} of {count} of a GGUF model, whose parts find each other by their names. "
            f"Open it by a path that ends in -{own:05}-of-{count:05}.gguf, with the other parts beside it."
        )
    return [
        given if number == own else _other_part(given, f"{named['stem']}-{number:05}-of-{count:05}.gguf", number)
        for number in range(1, count + 1)
    ]


def _other_part(given: Header, name: str, number: int) -> Header:
    opened = given.opened.sibling(name)
    with Guard((opened.file,)), reading(opened.path, "GGUF"):
        if bytes(memoryview(opened.file)[:4]) != b"GGUF":
            raise mistake(opened)
        part = Header(opened)
        expected = [number - 1, given.whole_number(_PARTS, -1), given.whole_number(_TENSORS, -1)]
        if [part.whole_number(key, -1) for key in _SPLIT_KEYS] != expected:
            raise DataLossError(
                f"{opened.path} is not part {number} of the same model as {given.opened.path}. "
                "Are they of the same version?"
            )
        return part


def _metadata(first: Header) -> dict[str, str]:
    with Guard((first.opened.file,)):
        return as_metadata({key: first.value(key) for key in first.keys if key not in _SPLIT_KEYS})


def _entry(part: Header, tensor: Listed) -> Entry:
    opened, name, shape, offset = part.opened, tensor.name, tensor.shape, part.data_start + tensor.offset
    if tensor.type in _PLAIN:
        return placed(opened, name, dtypes.BY_SAFETENSORS[_PLAIN[tensor.type]], shape, offset, swapped=part.big_endian)
    gguf = library("gguf", "gguf", f"reading {opened.path}")
    if tensor.type not in gguf.GGML_QUANT_SIZES:
        return unreadable(opened, name, shape, f"of GGML's type {tensor.type}, unknown to the installed gguf library")
    kind = gguf.GGMLQuantizationType(tensor.type)
    if part.big_endian:
        return unreadable(opened, name, shape, f"in big-endian {kind.name} blocks")
    blocks = tuple(gguf.quant_shape_to_byte_shape(shape or (1,), kind))
    return placed(opened, name, dtypes.UINT8, blocks, offset, quantization={"type": kind.name, "shape": list(shape)})
