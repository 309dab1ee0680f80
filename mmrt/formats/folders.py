"""Which file is meant by a path that is not a file: a model's folder, or a checkpoint's prefix."""

from __future__ import annotations

import fnmatch
import os
import re

from mmrt.errors import InvalidArgumentError, NotFoundError, from_os_error
from mmrt.formats.opened import exists

GGUF_PART = r"(?P<stem>.*)-(?P<number>[0-9]{5})-of-(?P<count>[0-9]{5})\.gguf"

_SAVED_MODELS = ("saved_model.pb", "saved_model.pbtxt")
_CHECKPOINT_SHARDS = "*.data-[0-9]*-of-[0-9]*"
_CANDIDATES = (  # the first that matches anything must match one file
    "model.safetensors",
    "model.safetensors.index.json",
    "*.safetensors.index.json",
    "*.safetensors",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    *_SAVED_MODELS,
    "checkpoint",
    "*.index",
    _CHECKPOINT_SHARDS,
)


def file_behind(path: str) -> str | None:
    if os.path.isdir(path):
        return _model_in(path)
    return f"{path}.index" if os.path.lexists(f"{path}.index") else None


def names_in(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder or ".") if not name.startswith("._"))  # macOS adds those
    except OSError as error:
        raise from_os_error(error, f"list {folder}") from None


def _model_in(folder: str) -> str:
    names = names_in(folder)
    for pattern in _CANDIDATES:
        found = [name for name in fnmatch.filter(names, pattern) if not os.path.isdir(os.path.join(folder, name))]
        if fnmatch.filter(found, "*-[0-9]*-of-[0-9]*.safetensors") or (found and pattern == _CHECKPOINT_SHARDS):
            raise NotFoundError(
                f"{folder} has shards, such as {found[0]}, but not their index. Is its download complete?"
            )
        if found:
            return _only(folder, found)
    for version in sorted(filter(str.isdecimal, names), key=int, reverse=True):  # as TensorFlow Serving lays them out
        for name in _SAVED_MODELS:
            if exists(path := os.path.join(folder, version, name)) and os.path.isfile(path):
                return path
    if found := _one_part_of_each(fnmatch.filter(names, "*.gguf")):
        return _only(folder, found)
    from mmrt.formats import other_kinds

    raise other_kinds.of_folder(folder, names) or NotFoundError(
        f"{folder} is a directory with no safetensors file, pytorch_model.bin, index of shards, SavedModel, "
        "checkpoint or GGUF file in it"
    )


def _only(folder: str, found: list[str]) -> str:
    if len(found) > 1:
        raise InvalidArgumentError(f"{folder} has more than one model, so name one of {found}")
    return os.path.join(folder, found[0])


def _one_part_of_each(names: list[str]) -> list[str]:
    """Keep the first part of each split GGUF model, from which its reader finds the rest."""
    firsts: dict[object, str] = {}
    for name in names:
        part = re.fullmatch(GGUF_PART, name)
        firsts.setdefault(part.group("stem", "count") if part else name, name)
    return list(firsts.values())
