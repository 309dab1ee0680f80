"""Tracing: running a partition's lowerings on symbols, to get a recipe that serves other input shapes too.

An example of the inputs only chooses each lowering's path, and each choice becomes a condition of the recipe. A node
that cannot be traced, or whose path differs between examples, is left as a call of its lowering or its kernel. So there
is a recipe even where no example is known, and a poor example makes it slower, never wrong.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from mmrt._ceiling import Ceiling
from mmrt._core import as_results
from mmrt.compiler._codegen import PRIMITIVES, Recipe, UnsupportedError, Value, expect
from mmrt.compiler.tracing.arithmetic import Arithmetic
from mmrt.compiler.tracing.symbols import TracedArray, TracedTensor, TracedValue, Tracer
from mmrt.compiler.tracing.terms import NO_EXAMPLE, Term, UntraceableError, example_of
from mmrt.dtypes import Array
from mmrt.graph.node import Node, Ref
from mmrt.graph.types import UNKNOWN
from mmrt.ops import registry
from mmrt.ops.registry import Compute

if TYPE_CHECKING:
    from mmrt.compiler.partition import Partition

Trace = Callable[[Compute, list[Any]], list[Any]]  # from a node's function and its arguments to its results
Guess = Callable[[Ref], Array | None]  # gives an example of a tensor, of which only the type counts


class Traced(NamedTuple):
    recipe: Recipe
    examples: list[Any]  # of each output: a Value, an array or NO_EXAMPLE
    failures: int  # the nodes that failed on the example, or had none


class Tracing:
    """The traces of one partition. `functions` has, by its `id`, the node of each function that a recipe may call."""

    def __init__(self) -> None:
        self.most_bytes = math.inf  # of the arrays that one trace works out from shapes, past which it gives up
        self.functions: dict[int, tuple[Node, bool]] = {}  # and whether it takes values
        self._paths: dict[str, list[Any] | None] = {}  # each node's decisions, or None once they have varied

    def trace(self, partition: Partition, arrays: list[Array | None], guess: Guess = lambda ref: None) -> Traced:
        """Trace the partition on inputs like `arrays`. After a node that fails on them, go on from a `guess`."""
        with np.errstate(all="ignore"), Ceiling():
            return _Trace(self, partition, guess).run(arrays)

    def keeps_its_path(self, node: Node, decisions: list[Any]) -> bool:
        if self._paths.setdefault(node.name, decisions) != decisions:
            self._paths[node.name] = None
        return self._paths[node.name] is not None


class _Trace:
    def __init__(self, tracing: Tracing, partition: Partition, guess: Guess) -> None:
        self.tracing, self.partition, self.guess = tracing, partition, guess
        self.tracer = Tracer()
        self.arithmetic = Arithmetic(self.tracer)
        self.known: dict[Ref, Any] = dict(self.partition.constants)
        self.failures, self.bytes_left = 0, tracing.most_bytes

    def run(self, arrays: list[Array | None]) -> Traced:
        partition = self.partition
        inputs = [Term("", (), self._example(*pair)) for pair in zip(arrays, partition.by_value, strict=True)]
        self.known |= {ref: self._symbol(ref, term) for ref, term in zip(partition.inputs, inputs, strict=True)}
        for node, symbolic, _ in partition.lines:
            try:
                function = partition.lowering(node, bool(symbolic))
            except Exception as error:  # whatever the shapes, so no recipe would hold
                raise UnsupportedError from error
            self.tracing.functions[id(function)] = node, bool(symbolic)
            arguments = [self.known[ref] for ref in node.inputs]
            for position in symbolic:
                arguments[position] = self._as_value(node.inputs[position])
            if symbolic:
                results = self._attempt(node, _lowered, function, arguments)
            else:
                results = self._attempt(node, partial(self.arithmetic.follow, node), function, arguments)
                results = results or self._attempt(node, partial(self._viewed, node), function, arguments)
            for port, result in enumerate(results or self._called(node, function, arguments, bool(symbolic))):
                ref = node.name, port
                self._count_bytes(result.example if type(result) is Term else result)
                self.known[ref] = self._symbol(ref, result) if type(result) is Term else result
        outputs = [_term(self.known[ref]) for ref in partition.outputs]
        examples = [output.example if type(output) is Term else output for output in outputs]
        return Traced(self.tracer.recipe(inputs, partition.by_value, outputs), examples, self.failures)

    def _count_bytes(self, example: Any) -> None:
        if type(example) is np.ndarray and example.flags.c_contiguous:
            self.bytes_left -= example.nbytes
            expect(self.bytes_left >= 0)

    def _example(self, array: Array | None, by_value: bool) -> Any:
        if array is not None:
            with suppress(Exception):  # it is too large for any step
                return self.tracer.recorder.example.inputs([array], [by_value])[0]
        return NO_EXAMPLE

    def _symbol(self, ref: Ref, term: Term) -> TracedTensor:
        return (TracedValue if type(term.example) is Value else TracedArray)(self.tracer, term, self._expected(ref))

    def _expected(self, ref: Ref) -> tuple[int, ...] | None:
        return self.partition.graph.types.get(ref, UNKNOWN)[1]

    def _as_value(self, ref: Ref) -> TracedTensor:
        if type(given := self.known[ref]) is TracedValue:
            return given
        term = self._effect("as_value", self.tracer.recorder, _term(given), self.partition.graph.layouts.get(ref))
        value = self._symbol(ref, term)
        return value.with_shape(given.shape) if type(given) is np.ndarray else value

    def _effect(self, name: str, *arguments: Any) -> Term:
        """Return a required call, which has no example if its arguments have none or it fails on them."""
        example = NO_EXAMPLE
        with suppress(Exception):
            example = PRIMITIVES[name](*map(example_of, arguments))
        return self.tracer.require(self.tracer.add(name, arguments, example))

    def _attempt(self, node: Node, trace: Trace, function: Compute, arguments: list[Any]) -> list[Any] | None:
        """Return the node's results, if it can be traced in this way."""
        tracer, required = self.tracer, len(self.tracer.required)
        tracer.decisions = []
        with suppress(Exception):  # a mistake in the graph or in the lowering shows when that is called instead
            results = trace(function, arguments)
            if self.tracing.keeps_its_path(node, tracer.decisions):
                return results
        tracer.go_back(required)
        return None

    def _viewed(self, node: Node, kernel: Compute, arguments: list[Any]) -> list[Term]:
        """Trace an op that makes a view of an array, whose length may be open, as if that were a Value."""
        if registry.view_inputs(node.op) != slice(1):
            raise UntraceableError
        array = _term(arguments[0])
        term = array if isinstance(array, Term) else self.tracer.pure("reshape", array, array.shape)
        return _lowered(kernel, [TracedValue(self.tracer, term, self._expected(node.inputs[0])), *arguments[1:]])

    def _called(self, node: Node, function: Compute, arguments: list[Any], on_values: bool) -> list[Term]:
        call, count = self._effect("call", function, *map(_term, arguments)), registry.output_count(node) or 1
        examples = call.example
        if examples is NO_EXAMPLE:
            self.failures += 1
            guesses = [self.guess((node.name, port)) if on_values else None for port in range(count)]
            examples = [self._example(guess, False) for guess in guesses]
        return [self.tracer.add("pick", (call, port, count), example) for port, example in enumerate(examples)]


def _term(tensor: TracedTensor | Array) -> Term | Array:
    return tensor.term if isinstance(tensor, TracedTensor) else tensor


def _lowered(lowering: Compute, arguments: list[Any]) -> list[Term]:
    results = as_results(lowering(*arguments))
    if not all(type(result) is TracedValue for result in results):
        raise UntraceableError
    return [result.term for result in results]
