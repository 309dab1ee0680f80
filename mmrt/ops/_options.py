"""Refusing what is not handled, or not installed."""

from __future__ import annotations

from collections.abc import Container
from importlib import import_module
from typing import Any, TypeVar

from mmrt.errors import UnimplementedError

T = TypeVar("T")


def optional_library(module: str, extra: str, package: str) -> Any:
    try:
        return import_module(module)
    except ImportError as error:
        raise UnimplementedError(f"it needs mmrt's {extra} extra ({error}). Run `pip install {package}`.") from None


def handled(name: str, value: T, options: Container[T]) -> T:
    if value not in options:
        raise UnimplementedError(f"its attribute {name}={value!r} is not handled")
    return value
