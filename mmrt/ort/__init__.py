"""ONNX Runtime's Python interface, on mmrt: `import mmrt.ort as ort`, or `install()` for code that is not yours."""

from __future__ import annotations

import sys

from mmrt.errors import FailedPreconditionError
from mmrt.ort.inference import InferenceSession, ModelMetadata, NodeArg
from mmrt.ort.options import CPU, ExecutionMode, ExecutionOrder, GraphOptimizationLevel, RunOptions, SessionOptions
from mmrt.ort.values import IOBinding, OrtValue

__version__ = "1.32.0"  # of the ONNX Runtime whose interface this follows, as clients compare it with what they need

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "enable_telemetry_events",
    "get_all_providers",
    "get_available_providers",
    "get_device",
    "get_version_string",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
]


def install() -> None:
    """Make `import onnxruntime` give this module, in this process and those forked from it."""
    if sys.modules.setdefault("onnxruntime", sys.modules[__name__]) is not sys.modules[__name__]:
        raise FailedPreconditionError(
            "onnxruntime has been imported already, and its importers would go on using it. "
            "Call mmrt.ort.install() before importing them."
        )


def get_available_providers() -> list[str]:
    return [CPU]


get_all_providers = get_available_providers


def get_device() -> str:
    return "CPU"


def get_version_string() -> str:
    return __version__


def _has_no_effect(*arguments: object, **keywords: object) -> None:
    """mmrt logs through Python's `logging`, reports no usage, and loads no GPU's libraries."""


set_default_logger_severity = set_default_logger_verbosity = preload_dlls = _has_no_effect
disable_telemetry_events = enable_telemetry_events = _has_no_effect
