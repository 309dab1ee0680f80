"""The pass that works out what depends only on constants."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress

import numpy as np

from mmrt import dtypes
from mmrt._ceiling import call_under
from mmrt._core import MAX_RANK, as_results
from mmrt.dtypes import Array
from mmrt.errors import Error
from mmrt.graph.node import Node, Ref
from mmrt.ops import registry
from mmrt.ops.nn import batch_norm_terms
from mmrt.passes.builder import Deps, GraphBuilder

Keep = Callable[[Array], Array]  # finds a home for a new constant, and returns it there

SMALL_CONSTANT = 64 << 10  # bytes that folding may always add
_GROWTH = 8  # of one op, which covers the widest expansion of a stored weight, from one byte an element to float64
_ALL_GROWTH = 64  # of all ops together, over the constants that they start from
_ALL_ADDED = 64 << 20  # bytes that all ops together may add to that
_TINY = 256  # bytes that cost less than the node that gives them
# A batch norm's mean is folded into its shift only while that loses at most this many of float32's 24 bits:
_BITS_OF_SPREAD = 8  # of a result that is one standard deviation from the mean
_BITS_OF_OFFSET = 20  # of the result at the mean itself, which thus keeps its sign, and is 0 where it should be


class Folding:
    """Without `keep`, it never turns a large constant into a copy. What `earlier` has worked out is taken from it.

    An op whose result would be too large is stopped before it allocates that, and is left for the run.
    """

    def __init__(self, builder: GraphBuilder, keep: Keep | None, earlier: Mapping[Ref, Array]) -> None:
        self.builder, self.keep, self.earlier = builder, keep, earlier
        self.enabled = os.environ.get("MMRT_FOLD") != "0"
        self.room = _ALL_ADDED
        self.counted: set[Ref] = set()  # constants that have added to the room, or were made from it
        self.taken: dict[Hashable, list[Ref]] = {}

    def fold(self, node: Node, deps: Deps) -> bool:
        """Replace a node, whose inputs are those of the builder, by its results if they are known."""
        constants = self.builder.constants
        if not (
            self.enabled and node.inputs and all(ref in constants for ref in node.inputs) and registry.can_fold(node.op)
        ):
            return False
        if self.reuse(node, deps):
            return True
        known = self.earlier.get(constant_ref(node.name, 0, deps)) if registry.output_count(node) == 1 else None
        results = self._compute(node) if known is None else [known]
        if results is not None:
            self.counted.update(self.take(node, results, deps))
        return results is not None

    def reuse(self, node: Node, deps: Deps) -> bool:
        """Give a function's node the constants that it had in an earlier call, so that they are stored once."""
        if (refs := self.taken.get(_identity(node))) is not None:
            self.builder.forward(node.name, refs, deps)
        return refs is not None

    def take(self, node: Node, values: list[Array], deps: Deps) -> list[Ref]:
        refs = self.taken[_identity(node)] = [constant_ref(node.name, port, deps) for port in range(len(values))]
        self.builder.constants.update(zip(refs, values, strict=True))
        self.builder.forward(node.name, refs, deps)
        return refs

    def _compute(self, node: Node) -> list[Array] | None:
        inputs, definition = [self.builder.constants[ref] for ref in node.inputs], registry.find(node.op)
        if definition is None or "string" in definition.returns or not all(map(_is_plain, inputs)):
            return None
        given = sum(array.nbytes for array in inputs)
        if given > SMALL_CONSTANT and not (self.keep or definition.view_inputs):
            return None
        for ref in set(node.inputs) - self.counted:
            self.counted.add(ref)
            self.room += _ALL_GROWTH * self.builder.constants[ref].nbytes
        largest = max(SMALL_CONSTANT, _GROWTH * given)
        allowed = min(largest if self.keep else SMALL_CONSTANT, max(self.room, _TINY))
        try:
            results = as_results(call_under(_GROWTH * allowed, lambda: registry.create_kernel(node)(*inputs)))
        except Exception:  # left in the graph, the node reports its error if it is ever run
            return None
        if not all(_is_plain(array) and array.nbytes <= largest for array in results):
            return None
        copied = [a for a in results if self.keep or not any(np.may_share_memory(a, other) for other in inputs)]
        added = sum(array.nbytes for array in copied)
        if added > allowed:
            return None
        self.room -= added
        return [self._frozen(array) for array in results]

    def _frozen(self, array: Array) -> Array:
        array = np.asarray(array, order="C" if self.keep or array.nbytes <= SMALL_CONSTANT else "K")
        array = (self.keep(array) if self.keep else array).view()
        array.flags.writeable = False
        return array

    def split_batch_norm(self, node: Node, deps: Deps) -> None:
        """Give an inference batch norm's first output as a product and sums, which are a GEMM's epilogue.

        The node stays for its other outputs, and is pruned if nothing reads them.
        """
        attrs, builder = node.attrs, self.builder
        if attrs.get("is_training", True) or len(node.inputs) != 5 or (node.name, 0) in builder.aliases:
            return
        terms = [builder.constants.get(ref) for ref in node.inputs[1:]]
        if attrs.get("T") is not dtypes.FLOAT32 or any(term is None or term.ndim != 1 for term in terms):
            return
        with suppress(Error, TypeError, ValueError):
            registry.create_kernel(node)  # vets the attributes
            layout = attrs.get("data_format", "NHWC")
            shape = (-1, *[1] * (len(layout) - 2)) if layout.startswith("NC") else (-1,)
            scale, offset, mean, variance = np.array(terms, np.float32)
            steps = _batch_norm_steps(scale, offset, mean, variance, float(attrs.get("epsilon", 1e-4)))
            result = node.inputs[0]
            for op, part, value in steps:
                builder.constants[term := (f"{node.name}#{part}", 0)] = self._frozen(value.reshape(shape))
                result = builder.add(f"{node.name}#with_{part}", op, (result, term), {"T": dtypes.FLOAT32}, deps)
                deps = builder.deps_of(result)
            builder.aliases[node.name, 0], builder.deps[node.name, 0] = result, deps


def _batch_norm_steps(
    scale: Array, offset: Array, mean: Array, variance: Array, epsilon: float
) -> list[tuple[str, str, Array]]:
    """Return each op that a batch norm comes to, with the name and the value of the constant that it applies."""
    factor, shift = batch_norm_terms(scale, offset, mean, variance, epsilon)
    most = np.minimum(abs(scale) * 2**_BITS_OF_SPREAD, abs(offset) * 2**_BITS_OF_OFFSET)
    if np.isfinite(shift).all() and (abs(mean * factor) <= most).all():
        return [("Mul", "factor", factor), ("AddV2", "shift", shift)]
    return [("AddV2", "centre", -mean), ("Mul", "factor", factor), ("AddV2", "shift", offset)]


def constant_ref(name: str, port: int, deps: Deps) -> Ref:
    """A constant keeps its node's name only if fetching it has nothing to wait for."""
    return f"{name}#value" if deps else name, port


def _is_plain(value: object) -> bool:
    """No ceiling holds the memory of strings, or the time that loops over the long axes of an empty array take."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufcV" or value.ndim > MAX_RANK:
        return False
    return value.size > 0 or math.prod(filter(None, value.shape)) <= SMALL_CONSTANT


def _identity(node: Node) -> Hashable:
    """Every call's copy of a function's node has the same object for its attributes."""
    return node.op, id(node.attrs), node.inputs
