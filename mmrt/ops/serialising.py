"""Dense and sparse tensors as strings, each a TensorProto. A sparse tensor is three, even as a variant."""

from __future__ import annotations

from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt._proto import as_varint
from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops._coordinates import Sparse, check_order, sizes_of
from mmrt.ops._rows import tensor
from mmrt.ops.common import items
from mmrt.ops.registry import Compute, op, plain, plain_op, require


@cache
def _tensor_proto() -> Any:
    from mmrt.formats.tensorflow.schema import GraphDef  # not above, as the search for any op may import this module

    return type(GraphDef().node.add().attr[""].tensor)


def _message(x: Array, **content: Any) -> bytes:
    shape = {"dim": [{"size": size} for size in x.shape]}
    message = _tensor_proto()(dtype=dtypes.lookup(x.dtype).code, tensor_shape=shape, **content)
    return message.SerializeToString()  # type: ignore[no-any-return]


def _serialised(x: Array) -> bytes:
    content = b"".join([*map(as_varint, map(len, items(x))), *items(x)]) if x.dtype.hasobject else x.tobytes()
    return _message(x, tensor_content=content)


def _parsed(data: bytes) -> Array:
    from google.protobuf.message import DecodeError

    from mmrt.formats.tensorflow.tensors import decode_tensor

    try:
        found = decode_tensor(_tensor_proto().FromString(data))
    except DecodeError:
        raise InvalidArgumentError("its input is not a serialised tensor") from None
    if not isinstance(found, np.ndarray):
        raise InvalidArgumentError(f"its input is {found}")
    return found


plain("SerializeTensor", lambda x: _message(x, string_val=items(x)) if x.dtype.hasobject else _serialised(x), "string")


@plain_op("ParseTensor", returns="out_type")
def parse_tensor(data: Array, *, out_type: Any) -> Array:
    require(data.ndim == 0, "its input must be a scalar")
    found = _parsed(data.item())
    require(found.dtype == out_type, f"its input holds {found.dtype}, not {out_type}")
    return found


@plain_op("SerializeSparse", returns="out_type")
def _serialise_sparse(indices: Array, values: Array, shape: Array) -> Array:
    require((indices.ndim, values.ndim, shape.ndim) == (2, 1, 1), "its inputs are not a sparse tensor")
    return tensor(map(_serialised, (indices, values, shape)))


@plain_op("SerializeManySparse", returns="out_type")
def _serialise_rows(indices: Array, values: Array, shape: Array) -> Array:
    sizes = sizes_of(indices, values, shape)
    require(len(sizes) > 1, "its input must have rank 2 or more")
    check_order(indices)
    bounds = indices[:, 0].searchsorted(np.arange(sizes[0] + 1)).tolist()
    rows = [_serialise_sparse(indices[start:end, 1:], values[start:end], shape[1:]) for start, end in pairwise(bounds)]
    return np.array(rows, object).reshape(-1, 3)


@op("DeserializeSparse", "DeserializeManySparse", returns="sparse_indices:int64 sparse_values:dtype sparse_shape:int64")
def deserialize_sparse(*, dtype: Any) -> Compute:
    def read(parts: list[bytes]) -> Sparse:
        indices, values, shape = map(_parsed, parts)
        require(
            indices.dtype == shape.dtype == np.int64 and values.dtype == dtype, f"it needs sparse tensors of {dtype}"
        )
        sizes_of(indices, values, shape)
        return indices, values, shape

    def compute(serialized: Array) -> Sparse:
        """Stack the tensors, in the shape that holds the largest."""
        require(serialized.shape[-1:] == (3,) and serialized.size, "it needs one or more rows of three strings")
        indices, values, shapes = zip(*map(read, serialized.reshape(-1, 3).tolist()), strict=True)
        require(len(set(map(len, shapes))) == 1, "its sparse tensors differ in rank")
        batch = serialized.shape[:-1]
        places = np.argwhere(np.ones(batch, bool)).repeat([*map(len, values)], 0)
        shape = np.array([*batch, *np.max(shapes, 0)], np.int64)
        return np.column_stack((places, np.concatenate(indices))), np.concatenate(values), shape

    return compute
