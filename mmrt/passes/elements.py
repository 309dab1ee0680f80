"""The rules that follow the elements of scalars and short vectors, as graphs compute sizes from other tensors' sizes.

They have the form of those in `shapes.py`. Only integers and bools are ever known, so any other dtype's are all OPEN.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from mmrt.ops.onnx_movement import slices_by_axis
from mmrt.passes.shapes import Attrs, Operand, Rule, slice_index
from mmrt.passes.sizes import OPEN, Numbers, Symbol, is_known

FOLLOWED_DTYPES = frozenset(map(np.dtype, ("bool", "int32", "int64")))

ELEMENT_RULES: dict[str, Rule] = {}


def _rule(ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        ELEMENT_RULES.update(dict.fromkeys(ops.split(), rule))
        return rule

    return register


_rule("Shape")(lambda attrs, x: x.shape)
_rule("Size")(lambda attrs, x: [math.prod(x.shape)])
_rule("Rank")(lambda attrs, x: [len(x.shape)])
_rule("Prod")(lambda attrs, x, axes: [math.prod(_vector(x))] if axes.elements else x.elements)
_rule("Pack")(lambda attrs, *parts: [part.elements[0] for part in parts])
_rule("ConcatV2")(lambda attrs, *inputs: [each for part in inputs[:-1] for each in part.elements])
_rule("Identity Reshape Squeeze ExpandDims onnx.Reshape onnx.Squeeze onnx.Unsqueeze")(
    lambda attrs, x, *others: x.elements
)
_rule("Cast")(lambda attrs, x: _vector(x if attrs["DstT"].name in ("int32", "int64") else Operand()))
_rule("onnx.Gather")(lambda attrs, x, indices: [_vector(x)[index] for index in indices.elements])
_rule("GatherV2")(lambda attrs, x, indices, axis: [dict(enumerate(_vector(x)))[index] for index in indices.elements])


def _vector(x: Operand) -> list[Any]:
    if len(x.shape) > 1:
        raise LookupError("only the elements of a scalar or a vector are followed")
    return x.elements


@_rule("StridedSlice")
def _sliced_elements(attrs: Attrs, x: Operand, *bounds: Operand) -> Numbers:
    elements = np.array(x.elements, object).reshape(x.shape)
    return list(elements[tuple(slice_index(attrs, *bounds))].flat)


@_rule("onnx.Slice")
def _elements_between(attrs: Attrs, x: Operand, *bounds: Operand) -> Numbers:
    (part,) = slices_by_axis(1, *([*map(int, bound.elements)] for bound in bounds))
    return x.elements[part] if part.step > 0 else Operand().elements


def _of_each(function: Callable[..., Any]) -> Rule:
    def rule(attrs: Attrs, *inputs: Operand) -> Numbers:
        columns = [x.elements for x in inputs]
        (length,) = {*map(len, columns)} - {1} or {1}
        return [function(*(column[at % len(column)] for column in columns)) for at in range(length)]

    return rule


def _equal(a: Any, b: Any) -> Any:
    """A Symbol is a size, so it is never negative."""
    if a == b or (is_known(a) and is_known(b)):
        return int(a == b)
    return 0 if Symbol in (type(a), type(b)) and (a < 0 or b < 0) else OPEN


_rule("Mul")(_of_each(operator.mul))
_rule("Add AddV2")(_of_each(operator.add))
_rule("Sub")(_of_each(operator.sub))
_rule("Div FloorDiv")(_of_each(lambda a, b: a // b if b > 0 and not a < 0 else OPEN))
_rule("Equal")(_of_each(_equal))
_rule("SelectV2")(_of_each(lambda test, a, b: (a if test else b) if is_known(test) else OPEN))
