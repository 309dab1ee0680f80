"""The pass that works out what depends only on constants."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from contextlib import suppress

import numpy as np

from mmrt import dtypes
from mmrt.dtypes import Array
from mmrt.errors import Error
from mmrt.graph.node import Node, Ref
from mmrt.ops import registry
from mmrt.ops.nn import batch_norm_terms
from mmrt.runtime._native import as_results
from mmrt.runtime.draft import Draft, Waits

Keep = Callable[[Array], Array]  # finds a home for a new constant, and returns it there

SMALL_CONSTANT = 64 << 10  # bytes that folding may always add
_MOST_GENERATED = 1 << 22  # elements that Fill and its like may be folded to
_GENERATORS = (  # how the names start of ops that can make much from little
    *("Fill", "Tile", "BroadcastTo", "Range", "LinSpace", "OneHot", "Empty", "Stateless", "ScatterNd", "Resize"),
    *("UnsortedSegment", "Bincount", "DenseBincount", "MatrixDiagV", "SparseToDense"),
)


class Folding:
    """Without `keep`, it never turns a large constant into a copy. What `earlier` has worked out is taken from it."""

    def __init__(self, draft: Draft, keep: Keep | None, earlier: Mapping[Ref, Array]) -> None:
        self.draft, self.keep, self.earlier = draft, keep, earlier
        self.enabled = os.environ.get("MMRT_FOLD") != "0"

    def fold(self, node: Node, waits: Waits) -> bool:
        """Replace a node, whose inputs are those of the draft, by its results if they are known."""
        constants = self.draft.constants
        if not (
            self.enabled and node.inputs and all(ref in constants for ref in node.inputs) and registry.can_fold(node.op)
        ):
            return False
        known = self.earlier.get(constant_ref(node.name, 0, waits)) if registry.output_count(node) == 1 else None
        results = self._compute(node, [constants[ref] for ref in node.inputs]) if known is None else [known]
        if results is not None:
            self.take(node.name, results, waits)
        return results is not None

    def take(self, name: str, values: list[Array], waits: Waits) -> None:
        refs = [constant_ref(name, port, waits) for port in range(len(values))]
        self.draft.constants.update(zip(refs, values, strict=True))
        self.draft.forward(name, refs, waits)

    def _compute(self, node: Node, inputs: list[Array]) -> list[Array] | None:
        given, definition = sum(array.nbytes for array in inputs), registry.find(node.op)
        if given > SMALL_CONSTANT and not (self.keep or (definition and definition.moves)):
            return None
        if node.op.startswith(_GENERATORS) and _generated(inputs) > _MOST_GENERATED:
            return None
        try:
            results = as_results(registry.create_kernel(node)(*inputs))
        except Exception:  # left in the graph, the node reports its error if it is ever run
            return None
        # 8 covers the widest expansion of a stored weight, from one byte an element to float64.
        allowed = max(SMALL_CONSTANT, 8 * given) if self.keep else SMALL_CONSTANT
        copied = [array for array in results if not any(np.may_share_memory(array, other) for other in inputs)]
        if sum(array.nbytes for array in (results if self.keep else copied)) > allowed:
            return None
        return [self._frozen(array) for array in results]

    def _frozen(self, array: Array) -> Array:
        array = np.asarray(array, order="C" if self.keep or array.nbytes <= SMALL_CONSTANT else "K")
        array = (self.keep(array) if self.keep else array).view()
        array.flags.writeable = False
        return array

    def split_batch_norm(self, node: Node, waits: Waits) -> None:
        """Give an inference batch norm's first output as a product and a sum, which are a GEMM's epilogue.

        The node stays for its other outputs, and is pruned if nothing reads them.
        """
        attrs, draft = node.attrs, self.draft
        if attrs.get("is_training", True) or len(node.inputs) != 5 or (node.name, 0) in draft.aliases:
            return
        terms = [draft.constants.get(ref) for ref in node.inputs[1:]]
        if attrs.get("T") is not dtypes.FLOAT32 or any(term is None or term.ndim != 1 for term in terms):
            return
        with suppress(Error, ValueError):
            registry.create_kernel(node)  # vets the attributes
            layout = attrs.get("data_format", "NHWC")
            shape = (-1, *[1] * (len(layout) - 2)) if layout.startswith("NC") else (-1,)
            scale, offset, mean, variance = np.array(terms, np.float32)
            factor, shift = batch_norm_terms(scale, offset, mean, variance, attrs.get("epsilon", 1e-4))
            result = node.inputs[0]
            for op, part, value in (("Mul", "factor", factor), ("AddV2", "shift", shift)):
                draft.constants[term := (f"{node.name}#{part}", 0)] = self._frozen(value.reshape(shape))
                result = draft.add(f"{node.name}#{op}", op, (result, term), {"T": dtypes.FLOAT32}, waits)
                waits = draft.waits_of(result)
            draft.aliases[node.name, 0], draft.waits[node.name, 0] = result, waits


def constant_ref(name: str, port: int, waits: Waits) -> Ref:
    """A constant keeps its node's name only if fetching it has nothing to wait for."""
    return f"{name}#value" if waits else name, port


def _generated(inputs: list[Array]) -> float:
    """Return a rough bound on the elements that an op makes from these sizes, counts or limits."""
    sizes = (abs(float(n)) for array in inputs if array.size <= 32 and array.dtype.kind in "iu" for n in array.flat)
    return math.prod(filter(None, sizes)) * max(array.size for array in inputs)
