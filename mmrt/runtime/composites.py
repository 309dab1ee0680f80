"""Sparse and ragged tensors, which a signature takes and gives whole, and its graph as several dense parts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

from mmrt.errors import DataLossError


class Sparse(NamedTuple):
    """A sparse tensor: a row of `indices` for each of its `values`."""

    indices: Any
    values: Any
    dense_shape: Any


class Ragged(NamedTuple):
    """A ragged tensor: row i is `values[row_splits[i]:row_splits[i + 1]]`. `values` may be ragged in turn."""

    values: Any
    row_splits: Any


def part_names(kind: str, count: int) -> list[str]:
    """Name the parts in TensorFlow's order. A ragged tensor has its flat values, then its splits from the outermost."""
    if kind == "sparse":
        return list(Sparse._fields)
    return [*Ragged._fields, *(f"row_splits_{level}" for level in range(1, count - 1))]


def taken_apart(value: Any) -> tuple[str, list[Any]] | None:
    """Return the kind and the parts of a plain tuple, or of anything with the fields of a Sparse or a Ragged."""
    if hasattr(value, "dense_shape"):
        return "sparse", [value.indices, value.values, value.dense_shape]
    if type(value) is tuple and len(value) == len(Sparse._fields):
        return "sparse", list(value)
    splits = []
    while hasattr(value, "row_splits") or (type(value) is tuple and len(value) == len(Ragged._fields)):
        value, bounds = value if type(value) is tuple else (value.values, value.row_splits)
        splits.append(bounds)
    return ("ragged", [value, *splits]) if splits else None


def put_together(kind: str, parts: list[Any]) -> Any:
    if len(parts) < 2 or len(parts) != len(part_names(kind, len(parts))):
        raise DataLossError(f"its signature is damaged: it gives a {kind} tensor of {len(parts)} parts")
    if kind == "sparse":
        return Sparse(*parts)
    whole, *splits = parts
    for bounds in reversed(splits):
        whole = Ragged(whole, bounds)
    return whole


def in_parts(results: Mapping[str, Any]) -> dict[str, Any]:
    """Replace each sparse or ragged result by its parts, under keys such as "y.indices"."""
    found: dict[str, Any] = {}
    for key, value in results.items():
        if composite := taken_apart(value):
            kind, parts = composite
            found |= {f"{key}.{name}": part for name, part in zip(part_names(kind, len(parts)), parts, strict=True)}
        else:
            found[key] = value
    return found
