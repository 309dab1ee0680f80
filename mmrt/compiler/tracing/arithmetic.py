"""Following arithmetic on shapes element by element, so that a recipe does it on integers and not in NumPy."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from mmrt._core import as_results
from mmrt.compiler._codegen import FOLLOWED_DTYPES, MOST_ELEMENTS
from mmrt.compiler.scheduling import GATHERS
from mmrt.compiler.tracing.symbols import Size, TracedArray, Tracer
from mmrt.compiler.tracing.terms import UntraceableError, example_of
from mmrt.dtypes import Array
from mmrt.graph.node import Node
from mmrt.ops import registry
from mmrt.ops.registry import Compute

_OF_SHAPE: dict[str, Callable[[tuple[Any, ...]], Any]] = {"Shape": list, "ShapeN": list, "Size": math.prod, "Rank": len}
_INT32 = np.iinfo(np.int32)


def _unsigned(operation: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """For a division that truncates, and so is Python's only where neither side is negative."""
    if a < 0 or b < 0:
        raise UntraceableError
    return operation(a, b)


def _elementwise(tracer: Tracer) -> dict[str, Callable[..., Any]]:
    """Return what each op does to single integers. None of them leaves a condition on which is the greater."""
    choose = partial(tracer.compute, "choose")
    table: dict[str, Callable[..., Any]] = {
        "Add AddV2": operator.add,
        "Sub": operator.sub,
        "Mul": operator.mul,
        "Neg": operator.neg,
        "FloorDiv": operator.floordiv,
        "FloorMod": operator.mod,
        "Div RealDiv TruncateDiv": partial(_unsigned, operator.floordiv),
        "Mod TruncateMod": partial(_unsigned, operator.mod),
        "Maximum": lambda a, b: choose(a < b, b, a),
        "Minimum": lambda a, b: choose(a < b, a, b),
        "Less": operator.lt,
        "LessEqual": operator.le,
        "Greater": operator.gt,
        "GreaterEqual": operator.ge,
        "Equal": operator.eq,
        "NotEqual": operator.ne,
        "LogicalNot": lambda a: a == 0,
        "SelectV2": choose,
        "Cast": lambda a: a,
    }
    return {op: function for ops, function in table.items() for op in ops.split()}


class Arithmetic:
    def __init__(self, tracer: Tracer) -> None:
        self.tracer, self._elementwise = tracer, _elementwise(tracer)

    def follow(self, node: Node, kernel: Compute, inputs: list[Any]) -> list[TracedArray | Array]:
        """Return the results of `node`, if they are a few constants, or integers that it can give as Sizes."""
        examples = as_results(kernel(*(example_of(self.tracer.argument(each)) for each in inputs)))
        if any(type(example) is not np.ndarray or example.size > MOST_ELEMENTS for example in examples):
            raise UntraceableError
        if all(type(each) is np.ndarray for each in inputs) and not any(each.dtype.hasobject for each in examples):
            return examples
        results = self._elements(node, kernel, inputs)
        return [self._array(node, result, example) for result, example in zip(results, examples, strict=True)]

    def _elements(self, node: Node, kernel: Compute, inputs: list[Any]) -> list[Any]:
        if node.op in _OF_SHAPE:
            return [_OF_SHAPE[node.op](each.shape) for each in inputs]
        if node.op in self._elementwise:
            return [np.frompyfunc(self._elementwise[node.op], len(inputs), 1)(*map(_objects, inputs))]
        moved = slice(1) if node.op in (*GATHERS, "Prod") else registry.view_inputs(node.op)
        if moved is None:
            raise UntraceableError
        arguments = list(inputs)
        arguments[moved] = map(_objects, inputs[moved])
        if not all(type(each) is np.ndarray for each in arguments):
            raise UntraceableError
        if node.op == "Prod":  # of them all, or else there will be too few results
            return [math.prod(arguments[0].flat)]
        return as_results(kernel(*arguments))

    def _array(self, node: Node, result: Any, example: Array) -> TracedArray | Array:
        if example.dtype.name not in FOLLOWED_DTYPES or (node.op == "Cast" and example.dtype == np.bool_):
            raise UntraceableError
        elements = np.array(result, object).reshape(example.shape)
        sizes = [each for each in elements.flat if type(each) is Size]
        if example.dtype == np.int32 and not all(_INT32.min <= size <= _INT32.max for size in sizes):
            raise UntraceableError  # it would wrap
        traced = TracedArray.of(self.tracer, elements, example.dtype)
        if not np.array_equal(traced.term.example, example):
            raise UntraceableError
        return traced if sizes else example


def _objects(array: TracedArray | Array) -> Array:
    """Return the elements of an array of integers whose length does not depend on the inputs' sizes."""
    if isinstance(array, TracedArray):
        if array.expected is None or -1 in array.expected:
            raise UntraceableError
        return array.elements()
    if array.dtype.name not in FOLLOWED_DTYPES:
        raise UntraceableError
    return array.astype(object)
