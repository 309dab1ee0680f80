"""Examples of a plan's tensors, on which `convert` traces its partitions. No step and no kernel on data is run."""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

import numpy as np

from mmrt.compiler._codegen import Recipe, Value
from mmrt.compiler.partition import Partition
from mmrt.dtypes import Array
from mmrt.graph.model import Graph
from mmrt.graph.node import Ref
from mmrt.graph.types import UNKNOWN

# For an open first axis, and for any other. Between them they have ones, odd sizes, and sizes that halve evenly.
_OPEN_SIZES = ((1, 1), (2, 37), (3, 256))
_MOST_ELEMENTS = 1 << 40
_MOST_BYTES = 256 << 20  # of the arrays that follow from one example's shapes


class _Example:
    """One choice of the open sizes. `known` has what earlier partitions gave for it."""

    def __init__(self, graph: Graph, batch: int, length: int) -> None:
        self.graph, self.batch, self.length = graph, batch, length
        self.known: dict[Ref, Array] = {}

    def guess(self, ref: Ref) -> Array | None:
        """Return an array of a tensor's type, if that is known."""
        dtype, shape = self.graph.types.get(ref, UNKNOWN)
        if dtype is None or shape is None or not dtype.itemsize:
            return None
        sizes = [size if size >= 0 else self.length if axis else self.batch for axis, size in enumerate(shape)]
        return _like(sizes, dtype.numpy) if prod(filter(None, sizes)) < _MOST_ELEMENTS else None

    def inputs(self, partition: Partition) -> list[Array | None]:
        """Where an input's values count, they cannot be guessed."""
        return [
            self.known[ref] if ref in self.known else None if by_value else self.guess(ref)
            for ref, by_value in zip(partition.inputs, partition.by_value, strict=True)
        ]

    def learn(self, refs: list[Ref], examples: list[Any]) -> None:
        for ref, example in zip(refs, examples, strict=True):
            if isinstance(example, Value | np.ndarray):
                self.known[ref] = _like(example.shape, example.dtype) if isinstance(example, Value) else example


def _like(shape: Any, dtype: np.dtype[Any]) -> Array:
    return np.broadcast_to(np.zeros((), dtype), shape)


class Examples:
    """Give it a plan's partitions in order."""

    def __init__(self, graph: Graph) -> None:
        is_fixed = all(shape is not None and -1 not in shape for _, shape in graph.types.values())
        self._examples = [_Example(graph, *sizes) for sizes in _OPEN_SIZES[: 1 if is_fixed else None]]

    def recipe(self, partition: Partition) -> Recipe:
        """Return the recipe from the example that suits the partition best, once every example has shown its paths."""
        traces, failures = [], []
        partition.tracing.most_bytes = _MOST_BYTES
        for example in self._examples:
            traces.append(partial(partition.tracing.trace, partition, example.inputs(partition), example.guess))
            traced = traces[-1]()
            example.learn(partition.outputs, traced.examples)
            failures.append(traced.failures)
        suits_earlier = len(failures) > 1 and failures[-2] < failures[-1]  # the first's ones take unusual paths
        return (traces[-2]() if suits_earlier else traced).recipe
