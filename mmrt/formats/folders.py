"""Which file is meant by a path that is not a file: a model's folder, or a checkpoint's prefix."""

from __future__ import annotations

import fnmatch
import os
import re
from collections.abc import Iterable
from contextlib import suppress

from mmrt.errors import Error, InvalidArgumentError, NotFoundError, from_os_error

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
_GRAPHS = ("model.mmrt", "*.mmrt", *_SAVED_MODELS, "model.onnx", "*.onnx")
_IN_A_VERSION = (*_GRAPHS, *_CANDIDATES, "*.gguf", "*.pbmm", "*.pb", "*.tflite", "*.npz", "*.pt", "*.pth")
_BESIDE_A_MODEL = r"[._].*|.*\.(json|txt|md|ya?ml|log|tmp|part|data|onnx_data)|fingerprint\.pb|keras_metadata\.pb"


def file_behind(path: str) -> str | None:
    if os.path.isdir(path):
        return _model_in(path)
    return f"{path}.index" if os.path.lexists(f"{path}.index") else None


def names_in(folder: str) -> list[str]:
    try:
        return sorted(name for name in os.listdir(folder or ".") if not name.startswith("._"))  # macOS adds those
    except OSError as error:
        raise from_os_error(error, f"list {folder}") from None


def versions_in(path: str) -> dict[str, int]:
    """Return the numbered folders in a folder that has no model of its own, newest first, with their numbers."""
    with suppress(Error):
        names = names_in(path) if os.path.isdir(path) else []
        numbered = sorted((name for name in names if name.isdecimal()), key=int, reverse=True)
        if numbered and _first_match(path, [name for name in names if not name.isdecimal()], _CANDIDATES) is None:
            return {folder: int(name) for name in numbered if os.path.isdir(folder := os.path.join(path, name))}
    return {}


def model_in_version(folder: str) -> str:
    """Return the model in a numbered folder. It is told by its name, or else is the only file that could be one."""
    names = names_in(folder)
    likely = [name for name in names if name.endswith(".index.json") or not re.fullmatch(_BESIDE_A_MODEL, name)]
    if (found := _first_match(folder, likely, _IN_A_VERSION)) is not None:
        return found
    if files := [name for name in likely if os.path.isfile(os.path.join(folder, name))]:
        return _only(folder, files)
    from mmrt.formats import other_kinds

    raise other_kinds.of_folder(folder, names) or NotFoundError(f"{folder} has no model in it. Is its upload complete?")


def _model_in(folder: str) -> str:
    names = names_in(folder)
    if (found := _first_match(folder, names, _CANDIDATES)) is not None:
        return found
    for version in versions_in(folder):  # as TensorFlow Serving lays them out
        with suppress(NotFoundError):
            return model_in_version(version)
    if (found := _first_match(folder, names, ("*.gguf", *_GRAPHS))) is not None:
        return found
    from mmrt.formats import other_kinds

    raise other_kinds.of_folder(folder, names) or NotFoundError(
        f"{folder} is a directory with no safetensors file, pytorch_model.bin, index of shards, SavedModel, "
        "checkpoint, or GGUF, ONNX or .mmrt file in it"
    )


def _first_match(folder: str, names: list[str], patterns: Iterable[str]) -> str | None:
    for pattern in patterns:
        found = [name for name in fnmatch.filter(names, pattern) if not os.path.isdir(os.path.join(folder, name))]
        if fnmatch.filter(found, "*-[0-9]*-of-[0-9]*.safetensors") or (found and pattern == _CHECKPOINT_SHARDS):
            raise NotFoundError(
                f"{folder} has shards, such as {found[0]}, but not their index. Is its download complete?"
            )
        if found:
            return _only(folder, _one_part_of_each(found))
    return None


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
