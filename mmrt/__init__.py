"""mmrt: a model is ready when its file is mapped."""

import os
from importlib import import_module
from typing import TYPE_CHECKING, Any

from mmrt import errors

__version__ = "0.2.0"

if TYPE_CHECKING:
    from mmrt._core import FileCopyAllocation, MemoryAllocation, MMapAllocation, Tensor
    from mmrt.converter import convert
    from mmrt.formats import load, open
    from mmrt.ops._variable import AssignOp, Variable
    from mmrt.ops.immutable_const import ImmutableConstantOp
    from mmrt.ops.registry import register_kernel
    from mmrt.runtime.op_segment import OpSegment
    from mmrt.runtime.session import Session
    from mmrt.serving.batcher import Batcher
    from mmrt.serving.live import Live
    from mmrt.serving.metrics import Collector
    from mmrt.storage.env import Env, EnvWrapper, MemmappedEnv
    from mmrt.storage.filesystem import MemmappedFileSystem
    from mmrt.storage.package import Package
    from mmrt.storage.writer import Writer, save

# Each name is imported when first used, so that a service pays only for what it calls.
_HOMES = {
    "_core": "FileCopyAllocation MemoryAllocation MMapAllocation Tensor",
    "converter": "convert",
    "formats": "load open",
    "ops._variable": "AssignOp Variable",
    "ops.immutable_const": "ImmutableConstantOp",
    "ops.registry": "register_kernel",
    "runtime.op_segment": "OpSegment",
    "runtime.session": "Session",
    "serving.batcher": "Batcher",
    "serving.live": "Live",
    "serving.metrics": "Collector",
    "storage.env": "Env EnvWrapper MemmappedEnv",
    "storage.filesystem": "MemmappedFileSystem",
    "storage.package": "Package",
    "storage.writer": "Writer save",
}

__all__ = [
    "AssignOp",
    "Batcher",
    "Collector",
    "Env",
    "EnvWrapper",
    "FileCopyAllocation",
    "ImmutableConstantOp",
    "Live",
    "MMapAllocation",
    "MemmappedEnv",
    "MemmappedFileSystem",
    "MemoryAllocation",
    "OpSegment",
    "Package",
    "Session",
    "Tensor",
    "Variable",
    "Writer",
    "convert",
    "errors",
    "get_include",
    "load",
    "open",
    "register_kernel",
    "save",
]


def get_include() -> str:
    """Return the folder that holds mmrt.h, for building an extension against the C API."""
    return os.path.join(os.path.dirname(__file__), "include")


def __getattr__(name: str) -> Any:
    for module, names in _HOMES.items():
        if name in names.split():
            try:
                globals()[name] = value = getattr(import_module(f"mmrt.{module}"), name)
            except ModuleNotFoundError as error:
                if error.name != "mmrt._core":
                    raise
                hint = "Run `make` there, or start Python in another folder."
                raise ImportError(f"{os.path.dirname(__file__)} is not built for this Python. {hint}") from error
            return value
    raise AttributeError(f"module 'mmrt' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
