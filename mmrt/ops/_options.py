"""Refusing an attribute's value that is not handled."""

from __future__ import annotations

from collections.abc import Container
from typing import TypeVar

from mmrt.errors import UnimplementedError

T = TypeVar("T")


def handled(name: str, value: T, options: Container[T]) -> T:
    if value not in options:
        raise UnimplementedError(f"its attribute {name}={value!r} is not handled")
    return value
