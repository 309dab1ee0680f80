"""The pass that works out what depends only on constants."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Hashable, Mapping

import numpy as np

from mmrt._ceiling import call_under
from mmrt._core import MAX_RANK, as_results
from mmrt.dtypes import Array
from mmrt.graph.node import Node, Ref
from mmrt.ops import registry
from mmrt.passes.builder import Deps, GraphBuilder

Keep = Callable[[Array], Array]  # finds a home for a new constant, and returns it there

SMALL_CONSTANT = 64 << 10  # bytes that folding may always add
_GROWTH = 8  # of one op, which covers the widest expansion of a stored weight, from one byte an element to float64
_ALL_GROWTH = 64  # of all ops together, over the constants that they start from
_ALL_ADDED = 64 << 20  # bytes that all ops together may add to that
_TINY = 256  # bytes that cost less than the node that gives them


class Folding:
    """`keep` finds a home for each new constant. Without it, no large constant is ever turned into a copy.

    `earlier` has the constants of a graph that was prepared from the same source, which are shared and not made again.
    An op whose result would be too large is stopped before it allocates that, and is left for the run. A large result
    that is a view of its input stays one, as its readers may yet do without a copy.
    """

    def __init__(self, builder: GraphBuilder, keep: Keep | None, earlier: Mapping[Ref, Array]) -> None:
        self.builder, self.keep, self.earlier = builder, keep, earlier
        self.enabled = os.environ.get("MMRT_FOLD") != "0"
        self.room = _ALL_ADDED
        self.counted: set[Ref] = set()  # constants that have added to the room, or were made from it
        self.views: set[Ref] = set()  # the results that are not row-major
        self.taken: dict[Hashable, list[Ref]] = {}

    def fold(self, node: Node, deps: Deps) -> bool:
        """Replace a node, whose inputs are those of the builder, by its results if they are known."""
        is_constant = node.inputs and all(ref in self.builder.constants for ref in node.inputs)
        if not (self.enabled and is_constant and registry.can_fold(node.op)):
            return False
        if self.reuse(node, deps):
            return True
        known = self.earlier.get(constant_ref(node.name, 0, deps)) if registry.output_count(node) == 1 else None
        results = self._compute(node) if known is None else [known]
        if results is not None:
            self.counted.update(refs := self.take(node, results, deps))
            if known is None:
                self.builder.folded.update(dict.fromkeys(refs, node))
                self.views.update(ref for ref, x in zip(refs, results, strict=True) if not x.flags.c_contiguous)
        return results is not None

    def reuse(self, node: Node, deps: Deps) -> bool:
        """Give a function's node the constants that it had in an earlier call, so that they are stored once."""
        if (refs := self.taken.get(_identity(node))) is not None:
            self.builder.forward(node.name, refs, deps)
        return refs is not None

    def take(self, node: Node, values: list[Array], deps: Deps) -> list[Ref]:
        """Replace `node` by constants with these values."""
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
        copied = [a for a in results if self.keep or not _is_view(a, inputs)]
        added = sum(array.nbytes for array in copied)
        if added > allowed:
            return None
        self.room -= added
        stays = [array.nbytes > SMALL_CONSTANT and _is_view(array, inputs) for array in results]
        return [
            _frozen(array) if is_view else self.row_major(array) for array, is_view in zip(results, stays, strict=True)
        ]

    def history(self) -> dict[Ref, Node | Array]:
        """Return the node that each constant was computed by, and the constants that those started from."""
        folded, constants = self.builder.folded, self.builder.constants
        return {ref: constants[ref] for node in folded.values() for ref in node.inputs} | folded

    def row_major(self, array: Array) -> Array:
        """Return a constant as steps read it fastest, unless that takes a large copy for which there is no home."""
        array = np.asarray(array, order="C" if self.keep or array.nbytes <= SMALL_CONSTANT else "K")
        return _frozen(self.keep(array) if self.keep else array)


def _is_view(array: Array, inputs: list[Array]) -> bool:
    return any(np.may_share_memory(array, other) for other in inputs)


def _frozen(array: Array) -> Array:
    array = array.view()
    array.flags.writeable = False
    return array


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
