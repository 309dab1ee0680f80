"""Importing the libraries that only some models need."""

from __future__ import annotations

from importlib import import_module
from typing import Any

from mmrt.errors import UnimplementedError

# The rest share their extra's name.
_PACKAGES = {
    "image": "pillow",
    "metrics": "prometheus_client",
    "regex": "google-re2",
    "remote": "'fsspec[http]'",
    "tflite": "ai-edge-litert",
}


def library(module: str, extra: str, user: str = "it") -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        package = _PACKAGES.get(extra, extra)
        raise UnimplementedError(f"{user} needs mmrt's {extra} extra ({error}). Run `pip install {package}`.") from None
