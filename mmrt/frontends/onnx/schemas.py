"""What the onnx library knows about an op: its attributes' defaults, the types that it takes, and its function."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from mmrt._proto import Message
from mmrt.errors import InvalidArgumentError
from mmrt.frontends.onnx.building import Value
from mmrt.frontends.onnx.declarations import type_message
from mmrt.frontends.onnx.model import onnx

NEWEST_OPSET: int = onnx.defs.onnx_opset_version()

_KINDS = onnx.AttributeProto
_HOLD_DATA = frozenset((_KINDS.TENSOR, _KINDS.SPARSE_TENSOR, _KINDS.GRAPH))  # which the library would want to read


@lru_cache(1024)
def schema_of(domain: str, op: str, opset: int) -> Any:
    """Return None for an op that the library does not know."""
    try:
        return onnx.defs.get_schema(op, opset, domain)
    except (onnx.defs.SchemaError, TypeError):
        return None


@lru_cache(1024)
def defaults_of(schema: Any) -> dict[str, Message]:
    return {name: each.default_value for name, each in schema.attributes.items() if each.default_value.type}


def checked_output_types(schema: Any, node: Message, inputs: Sequence[Value | None]) -> dict[str, Message]:
    """Refuse a node whose attributes or inputs' dtypes do not suit its op. Return the types of some of its outputs.

    The library refuses every node of a deprecated op, such as opset 18's GroupNormalization, so those go unchecked.
    """
    if schema.deprecated or any(attribute.type in _HOLD_DATA for attribute in node.attribute):
        return {}
    types = {name: type_message(x.dtype, x.containers) for name, x in zip(node.input, inputs, strict=True) if x}
    try:
        found: dict[str, Message] = onnx.shape_inference.infer_node_outputs(schema, node, types)
    except onnx.shape_inference.InferenceError:  # about shapes, which only a run is strict with
        return {}
    except (onnx.checker.ValidationError, ValueError) as error:
        raise InvalidArgumentError(f"it is not a valid node: {error!s:.300}") from None
    return found


def function_of(schema: Any, opset: int, node: Message, inputs: Sequence[Value | None]) -> Message | None:
    """Return the FunctionProto that defines a node in terms of other ops, if there is one."""

    def nearest(versions: list[int]) -> int:
        return max((version for version in versions if version <= opset), default=min(versions))

    if versions := schema.context_dependent_function_opset_versions:
        types = [type_message(x.dtype, x.containers, x.shape) if x else onnx.TypeProto() for x in inputs]
        body = schema.get_context_dependent_function_with_opset_version(
            nearest(versions), node.SerializeToString(), [each.SerializeToString() for each in types]
        )
    elif versions := schema.function_opset_versions:
        body = schema.get_function_with_opset_version(nearest(versions))
    else:
        return None
    return onnx.FunctionProto.FromString(body) if body else None
