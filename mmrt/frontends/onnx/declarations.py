"""Between ONNX's TypeProto and the dtype, containers and shape of a Value."""

from __future__ import annotations

from typing import NamedTuple

from mmrt._core import MAX_RANK
from mmrt._proto import Message
from mmrt.dtypes import DType
from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.frontends.onnx.model import dtype_of, element_type_of, onnx
from mmrt.graph.node import Shape
from mmrt.limits import within


class Declared(NamedTuple):
    """`sizes` has a number, a name or None for each axis of the innermost tensors. It is None if their rank is open."""

    dtype: DType
    containers: tuple[str, ...] = ()
    sizes: tuple[int | str | None, ...] | None = None

    @property
    def shape(self) -> Shape | None:
        return None if self.sizes is None else Shape([size if isinstance(size, int) else -1 for size in self.sizes])


def declared_by(described: Message) -> Declared:
    containers = []
    while (kind := described.WhichOneof("value")) in ("sequence_type", "optional_type"):
        containers.append(kind.removesuffix("_type"))
        described = getattr(described, kind).elem_type
    if kind is None or (kind == "tensor_type" and not described.tensor_type.elem_type):
        raise InvalidArgumentError("its type is not declared")
    if kind != "tensor_type":
        raise UnimplementedError(f"its type, a {kind.removesuffix('_type')}, is not handled")
    tensor = described.tensor_type
    within(len(tensor.shape.dim), MAX_RANK, "its rank is")
    sizes = tuple(map(_size, tensor.shape.dim)) if tensor.HasField("shape") else None
    return Declared(dtype_of(tensor.elem_type), tuple(containers), sizes)


def _size(axis: Message) -> int | str | None:
    """Some exporters write -1 for an open size."""
    if axis.HasField("dim_value") and axis.dim_value >= 0:
        return int(axis.dim_value)
    return str(axis.dim_param) or None


def type_message(dtype: DType, containers: tuple[str, ...], shape: Shape | None = None) -> Message:
    sizes = None if shape is None else [None if size < 0 else size for size in shape]
    message = onnx.helper.make_tensor_type_proto(element_type_of(dtype), sizes)
    for kind in reversed(containers):
        message = getattr(onnx.helper, f"make_{kind}_type_proto")(message)
    return message
