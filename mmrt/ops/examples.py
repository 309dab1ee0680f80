"""Parsing `tf.train.Example` messages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.graph.node import Shape
from mmrt.ops._rows import as_bytes, as_ragged, as_sparse
from mmrt.ops.common import items
from mmrt.ops.registry import Compute, op, require

Types = tuple[Any, ...]
Features = Any  # a protobuf map from names to features

_MESSAGES = {
    "BytesList": "1:value:bytes*",
    "FloatList": "1:value:float*",
    "Int64List": "1:value:int64*",
    "Feature": "1:bytes_list:BytesList? 2:float_list:FloatList? 3:int64_list:Int64List?",
    "Features": "1:feature:string>Feature",
    "Example": "1:features:Features",
}
_FIELDS = {"O": "bytes_list", "f": "float_list", "i": "int64_list"}
_OUTPUTS = "sparse_indices:int64*{0} sparse_values:sparse_types sparse_shapes:int64*{0} dense_values:Tdense"


@cache
def _parser() -> tuple[Any, type[Exception]]:
    # Imported here, as the search for any op may import this module.
    from google.protobuf.message import DecodeError

    from mmrt._proto import message_classes

    return message_classes(_MESSAGES)["Example"].FromString, DecodeError


def _column(examples: list[Features], key: bytes, dtype: Any) -> list[Any]:
    """Return a feature's values in each example, or None where it is absent."""
    name, field = key.decode(), _FIELDS[dtype.kind]
    column = []
    for features in examples:
        feature = features.get(name)
        kind = None if feature is None else feature.WhichOneof("value")
        if kind not in (None, field):
            raise InvalidArgumentError(f"the feature {name!r} is a {kind}, but should be a {field}")
        column.append(kind and getattr(feature, field).value[:])
    return column


def _dense(examples: list[Features], key: bytes, default: Array, shape: Shape) -> Array:
    column = _column(examples, key, default.dtype)
    if shape[:1] == (-1,):
        step = math.prod(shape[1:])
        rows = [row or [] for row in column]
        require(default.size == 1, f"the feature {key!r} needs one value to pad with")
        require(step > 0 and not any(len(row) % step for row in rows), f"the feature {key!r} does not fill {shape}")
        size, padding = max(map(len, rows), default=0), items(default)
        rows, shape = [row + padding * (size - len(row)) for row in rows], Shape((size // step, *shape[1:]))
    else:
        size, rows = math.prod(shape), column
        if None in column:
            require(default.size == size > 0, f"the feature {key!r} is required, but is absent")
            absent = items(default)
            rows = [absent if row is None else row for row in column]
        if set(map(len, rows)) - {size}:
            raise InvalidArgumentError(f"the feature {key!r} must have {size} values")
    return np.array(rows, default.dtype).reshape(len(rows), *shape)


def _parsing(sparse_types: Types, dense_shapes: tuple[Shape, ...], ragged: Sequence[tuple[Any, Any]] = ()) -> Compute:
    require(
        all(shape is not None and min(shape[1:], default=0) >= 0 for shape in dense_shapes),
        "only the first size of a dense feature may be unknown",
    )
    parse, malformed = _parser()

    def compute(serialized: Array, keys: Sequence[list[bytes]], defaults: Sequence[Array]) -> list[Array]:
        require(serialized.ndim <= 1, "its input must be a scalar or a vector")
        try:
            examples = [parse(data).features.feature for data in items(serialized)]
        except malformed:
            raise InvalidArgumentError("its input is not a serialised tf.train.Example") from None

        def rows(key: bytes, dtype: Any) -> list[Any]:
            return [row or () for row in _column(examples, key, dtype)]

        sparse = [as_sparse(rows(key, dtype), dtype) for key, dtype in zip(keys[0], sparse_types, strict=True)]
        dense = [_dense(examples, *feature) for feature in zip(keys[1], defaults, dense_shapes, strict=True)]
        ragged_parts = [as_ragged(rows(key, types[0]), *types) for key, types in zip(keys[2], ragged, strict=True)]
        if serialized.ndim == 0:
            sparse = [(indices[:, 1:], values, shape[1:]) for indices, values, shape in sparse]
            dense = [batch[0, ...] for batch in dense]
            ragged_parts = [(values, splits[:0]) for values, splits in ragged_parts]
        return [
            *(parts[which] for which in range(3) for parts in sparse),
            *dense,
            *(parts[which] for which in range(2) for parts in ragged_parts),
        ]

    return compute


@op("ParseExample", returns=_OUTPUTS.format("Nsparse"))
def parse_example(
    *, Nsparse: int, Ndense: int, sparse_types: Types, dense_shapes: tuple[Shape, ...], Tdense: Types
) -> Compute:
    parse = _parsing(sparse_types, dense_shapes)

    def compute(serialized: Array, names: Array, *others: Array) -> Any:
        require(serialized.ndim == 1, "its input must be a vector")
        keys = [key.item() for key in others[: Nsparse + Ndense]]
        return parse(serialized, (keys[:Nsparse], keys[Nsparse:], []), others[Nsparse + Ndense :])

    return compute


@op(
    "ParseExampleV2",
    returns=_OUTPUTS.format("num_sparse") + " ragged_values:ragged_value_types ragged_row_splits:ragged_split_types",
)
def parse_example_v2(
    *,
    num_sparse: int,
    sparse_types: Types,
    dense_shapes: tuple[Shape, ...],
    ragged_value_types: Types,
    ragged_split_types: Types,
    Tdense: Types,
) -> Compute:
    parse = _parsing(sparse_types, dense_shapes, list(zip(ragged_value_types, ragged_split_types, strict=True)))
    return lambda serialized, names, *others: parse(serialized, [items(keys) for keys in others[:3]], others[3:])


@op("ParseSingleExample", returns=_OUTPUTS.format("num_sparse"))
def parse_single_example(
    *,
    num_sparse: int,
    sparse_keys: tuple[str, ...],
    dense_keys: tuple[str, ...],
    sparse_types: Types,
    dense_shapes: tuple[Shape, ...],
    Tdense: Types,
) -> Compute:
    parse = _parsing(sparse_types, dense_shapes)
    keys = [list(map(as_bytes, names)) for names in (sparse_keys, dense_keys, ())]
    return lambda serialized, *defaults: parse(serialized.reshape(()), keys, defaults)
