"""Which file is meant by a path that is not a file: a model's folder, or a checkpoint's prefix."""

from __future__ import annotations

import fnmatch
import os

from mmrt.errors import InvalidArgumentError, NotFoundError, from_os_error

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
        if len(found) > 1:
            raise InvalidArgumentError(f"{folder} has more than one model, so name one of {found}")
        if found:
            return os.path.join(folder, found[0])
    for version in sorted(filter(str.isdecimal, names), key=int, reverse=True):  # as TensorFlow Serving lays them out
        for name in _SAVED_MODELS:
            if os.path.isfile(path := os.path.join(folder, version, name)):
                return path
    raise NotFoundError(
        f"{folder} is a directory with no safetensors file, pytorch_model.bin, index of shards, SavedModel or "
        "checkpoint in it"
    )
