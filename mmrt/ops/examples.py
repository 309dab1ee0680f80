"""Parsing `tf.train.Example` and `tf.train.SequenceExample` messages."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from mmrt.dtypes import Array
from mmrt.graph.node import Shape
from mmrt.ops._coordinates import by_part
from mmrt.ops._examples import Column, columns
from mmrt.ops._rows import as_bytes, sparse_matrix, splits_of
from mmrt.ops._sparse import sparse_rows
from mmrt.ops.common import filled, items, zeros
from mmrt.ops.registry import Compute, op, require

Types = tuple[Any, ...]
Shapes = tuple[Shape, ...]
Names = tuple[str, ...]

_FEATURES, _FEATURE_LISTS = 1, 2  # the fields of a SequenceExample. An Example has the first alone


class Keys(NamedTuple):
    """The names of the features to read, by the kind of tensor that each becomes."""

    sparse: list[bytes]
    dense: list[bytes]
    ragged: list[bytes]

    def find(self, serialized: Array, field: int) -> tuple[list[Column], list[Column], list[Column]]:
        require(serialized.ndim <= 1, "its input must be a scalar or a vector")
        found = columns(tuple(items(serialized)), self.sparse + self.dense + self.ragged, field)
        first, second = len(self.sparse), len(self.sparse) + len(self.dense)
        return found[:first], found[first:second], found[second:]


def _keys(sparse: Names, dense: Names) -> Keys:
    return Keys([*map(as_bytes, sparse)], [*map(as_bytes, dense)], [])


def _unbatched(indices: Array, values: Array, shape: Array) -> tuple[Array, Array, Array]:
    return indices[:, 1:], values, shape[1:]


def _ragged(column: Column, dtype: Any, split_type: Any) -> tuple[Array, Array]:
    values, lengths = column.ragged(dtype)
    return values, splits_of(lengths, split_type)


def _dense(column: Column, default: Array, shape: Shape, batch: int) -> Array:
    if shape[:1] != (-1,):
        return column.dense(math.prod(shape), default).reshape(batch, *shape)
    step, (values, lengths) = math.prod(shape[1:]), column.ragged(default.dtype)
    require(default.size == 1, f"the feature {column.name!r} needs one value to pad with")
    require(step > 0 and not (lengths % step).any(), f"the feature {column.name!r} does not fill {shape}")
    width = lengths.max(initial=0)
    padded = filled((batch, width), default.reshape(()), default.dtype)
    padded[np.arange(width) < lengths[:, None]] = values
    return padded.reshape(batch, width // step, *shape[1:])


def _reading_features(
    sparse_types: Types, dense_shapes: Shapes, value_types: Types = (), splits: Types = ()
) -> Compute:
    """Return the function that reads an Example's features, or a SequenceExample's context."""
    require(
        all(shape is not None and min(shape[1:], default=0) >= 0 for shape in dense_shapes),
        "only the first size of a dense feature may be unknown",
    )

    def read(serialized: Array, keys: Keys, defaults: Sequence[Array]) -> list[Array]:
        found, batch = keys.find(serialized, _FEATURES), serialized.size
        sparse = [sparse_matrix(*column.ragged(dtype)) for column, dtype in zip(found[0], sparse_types, strict=True)]
        dense = [_dense(*each, batch) for each in zip(found[1], defaults, dense_shapes, strict=True)]
        ragged = [_ragged(*each) for each in zip(found[2], value_types, splits, strict=True)]
        if serialized.ndim == 0:
            sparse, dense = [_unbatched(*each) for each in sparse], [each[0, ...] for each in dense]
            ragged = [(values, bounds[:0]) for values, bounds in ragged]
        return [*by_part(sparse), *dense, *by_part(ragged)]

    return read


def _outputs(count: str) -> str:
    return f"sparse_indices:int64*{count} sparse_values:sparse_types sparse_shapes:int64*{count} dense_values:Tdense"


@op("ParseExample", returns=_outputs("Nsparse"))
def parse_example(*, Nsparse: int, Ndense: int, sparse_types: Types, dense_shapes: Shapes, Tdense: Types) -> Compute:
    read = _reading_features(sparse_types, dense_shapes)

    def compute(serialized: Array, names: Array, *others: Array) -> Any:
        require(serialized.ndim == 1, "its input must be a vector")
        keys = [key.item() for key in others[: Nsparse + Ndense]]
        return read(serialized, Keys(keys[:Nsparse], keys[Nsparse:], []), others[Nsparse + Ndense :])

    return compute


@op(
    "ParseExampleV2",
    returns=_outputs("num_sparse") + " ragged_values:ragged_value_types ragged_row_splits:ragged_split_types",
)
def parse_example_v2(
    *,
    num_sparse: int,
    sparse_types: Types,
    dense_shapes: Shapes,
    ragged_value_types: Types,
    ragged_split_types: Types,
    Tdense: Types,
) -> Compute:
    read = _reading_features(sparse_types, dense_shapes, ragged_value_types, ragged_split_types)
    return lambda serialized, names, *others: read(serialized, Keys(*map(items, others[:3])), others[3:])


@op("ParseSingleExample", returns=_outputs("num_sparse"))
def parse_single_example(
    *, num_sparse: int, sparse_keys: Names, dense_keys: Names, sparse_types: Types, dense_shapes: Shapes, Tdense: Types
) -> Compute:
    read, keys = _reading_features(sparse_types, dense_shapes), _keys(sparse_keys, dense_keys)
    return lambda serialized, *defaults: read(serialized.reshape(()), keys, defaults)


def _sparse_sequence(column: Column, dtype: Any) -> tuple[Array, Array, Array]:
    steps, counts = column.steps(required=False)
    (within, values, widest), (places, longest) = sparse_matrix(*steps.ragged(dtype)), sparse_rows(counts)
    return np.column_stack((places[within[:, 0]], within[:, 1])), values, np.append(longest, widest[1])


def _dense_sequence(column: Column, dtype: Any, shape: Shape, may_be_absent: bool) -> tuple[Array, Array]:
    steps, counts = column.steps(required=not may_be_absent)
    values, lengths = steps.ragged(dtype)
    require((lengths == math.prod(shape)).all(), f"each step of the feature list {column.name!r} must fill {shape}")
    padded = zeros((len(counts), counts.max(initial=0), *shape), dtype)
    padded[np.arange(padded.shape[1]) < counts[:, None]] = values.reshape(len(lengths), *shape)
    return padded, counts


def _ragged_sequence(column: Column, dtype: Any, split_type: Any) -> tuple[Array, Array, Array]:
    steps, counts = column.steps(required=False)
    values, inner = _ragged(steps, dtype, split_type)
    return values, splits_of(counts, split_type), inner


def _reading_lists(
    sparse_types: Types, dense_types: Types, dense_shapes: Shapes, value_types: Types = (), splits: Types = ()
) -> Compute:
    """Return the function that reads a SequenceExample's feature lists."""
    require(
        all(shape is not None and min(shape, default=0) >= 0 for shape in dense_shapes),
        "the steps of a dense feature list must have a known shape",
    )

    def read(serialized: Array, keys: Keys, optional: Sequence[bool]) -> list[Array]:
        found = keys.find(serialized, _FEATURE_LISTS)
        sparse = [_sparse_sequence(*each) for each in zip(found[0], sparse_types, strict=True)]
        dense = [_dense_sequence(*each) for each in zip(found[1], dense_types, dense_shapes, optional, strict=True)]
        ragged = [_ragged_sequence(*each) for each in zip(found[2], value_types, splits, strict=True)]
        if serialized.ndim == 0:
            sparse = [_unbatched(*each) for each in sparse]
            dense = [(padded[0, ...], counts[0, ...]) for padded, counts in dense]
        return [*by_part(sparse), *by_part(dense), *by_part(ragged)]

    return read


_CONTEXT = (
    "context_sparse_indices:int64*Ncontext_sparse context_sparse_values:context_sparse_types "
    "context_sparse_shapes:int64*Ncontext_sparse context_dense_values:Tcontext_dense"
)
_RAGGED_CONTEXT = (
    "context_ragged_values:context_ragged_value_types context_ragged_row_splits:context_ragged_split_types"
)
_LISTS = (
    "feature_list_sparse_indices:int64*Nfeature_list_sparse feature_list_sparse_values:feature_list_sparse_types "
    "feature_list_sparse_shapes:int64*Nfeature_list_sparse feature_list_dense_values:feature_list_dense_types"
)
_LENGTHS = "feature_list_dense_lengths:int64*Nfeature_list_dense"
_RAGGED_LISTS = (
    "feature_list_ragged_values:feature_list_ragged_value_types "
    "feature_list_ragged_outer_splits:feature_list_ragged_split_types "
    "feature_list_ragged_inner_splits:feature_list_ragged_split_types"
)


@op("ParseSequenceExampleV2", returns=f"{_CONTEXT} {_RAGGED_CONTEXT} {_LISTS} {_LENGTHS} {_RAGGED_LISTS}")
def parse_sequence_example_v2(
    *,
    Ncontext_sparse: int = 0,
    Tcontext_dense: Types = (),
    context_sparse_types: Types = (),
    context_ragged_value_types: Types = (),
    context_ragged_split_types: Types = (),
    context_dense_shapes: Shapes = (),
    Nfeature_list_sparse: int = 0,
    Nfeature_list_dense: int = 0,
    feature_list_dense_types: Types = (),
    feature_list_sparse_types: Types = (),
    feature_list_ragged_value_types: Types = (),
    feature_list_ragged_split_types: Types = (),
    feature_list_dense_shapes: Shapes = (),
) -> Compute:
    read_context = _reading_features(
        context_sparse_types, context_dense_shapes, context_ragged_value_types, context_ragged_split_types
    )
    read_lists = _reading_lists(
        feature_list_sparse_types,
        feature_list_dense_types,
        feature_list_dense_shapes,
        feature_list_ragged_value_types,
        feature_list_ragged_split_types,
    )

    def compute(serialized: Array, names: Array, *others: Array) -> Any:
        context, lists = Keys(*map(items, others[:3])), Keys(*map(items, others[3:6]))
        return read_context(serialized, context, others[7:]) + read_lists(serialized, lists, items(others[6]))

    return compute


@op("ParseSequenceExample", returns=f"{_CONTEXT} {_LISTS} {_LENGTHS}")
def parse_sequence_example(
    *,
    feature_list_dense_missing_assumed_empty: Names,
    context_sparse_keys: Names,
    context_dense_keys: Names,
    feature_list_sparse_keys: Names,
    feature_list_dense_keys: Names,
    Ncontext_sparse: int = 0,
    Ncontext_dense: int = 0,
    Nfeature_list_sparse: int = 0,
    Nfeature_list_dense: int = 0,
    context_sparse_types: Types = (),
    Tcontext_dense: Types = (),
    feature_list_dense_types: Types = (),
    context_dense_shapes: Shapes = (),
    feature_list_sparse_types: Types = (),
    feature_list_dense_shapes: Shapes = (),
) -> Compute:
    read_context = _reading_features(context_sparse_types, context_dense_shapes)
    read_lists = _reading_lists(feature_list_sparse_types, feature_list_dense_types, feature_list_dense_shapes)
    context = _keys(context_sparse_keys, context_dense_keys)
    lists = _keys(feature_list_sparse_keys, feature_list_dense_keys)
    optional = [key in feature_list_dense_missing_assumed_empty for key in feature_list_dense_keys]

    def compute(serialized: Array, names: Array, *defaults: Array) -> Any:
        return read_context(serialized, context, defaults) + read_lists(serialized, lists, optional)

    return compute


@op("ParseSingleSequenceExample", returns=f"{_CONTEXT} {_LISTS}")
def parse_single_sequence_example(
    *,
    Ncontext_sparse: int = 0,
    Ncontext_dense: int = 0,
    Nfeature_list_sparse: int = 0,
    Nfeature_list_dense: int = 0,
    context_sparse_types: Types = (),
    Tcontext_dense: Types = (),
    feature_list_dense_types: Types = (),
    context_dense_shapes: Shapes = (),
    feature_list_sparse_types: Types = (),
    feature_list_dense_shapes: Shapes = (),
) -> Compute:
    """After the keys that may be absent, its inputs are each key, each default of the context, and a name."""
    read_context = _reading_features(context_sparse_types, context_dense_shapes)
    read_lists = _reading_lists(feature_list_sparse_types, feature_list_dense_types, feature_list_dense_shapes)
    counts = Ncontext_sparse, Ncontext_dense, Nfeature_list_sparse, Nfeature_list_dense

    def compute(serialized: Array, may_be_absent: Array, *others: Array) -> Any:
        single, remaining = serialized.reshape(()), iter(others)
        keys = [[next(remaining).item() for _ in range(count)] for count in counts]
        context, lists = Keys(keys[0], keys[1], []), Keys(keys[2], keys[3], [])
        sequences = read_lists(single, lists, [key in items(may_be_absent) for key in lists.dense])
        without_lengths = sequences[: len(sequences) - Nfeature_list_dense]
        return read_context(single, context, [*remaining][:-1]) + without_lengths

    return compute
