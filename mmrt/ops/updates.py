"""Ops that read or change part of a variable.

A change is atomic whatever `use_locking` says, and costs in proportion to its own size.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import OutOfRangeError
from mmrt.ops._philox import RESERVED, halves
from mmrt.ops._variable import edit
from mmrt.ops.assign import as_variable, value_of
from mmrt.ops.common import is_integer, truncating_divide
from mmrt.ops.indexing import gather_nd, gather_v2
from mmrt.ops.movement import slicing
from mmrt.ops.random import require_philox
from mmrt.ops.registry import NOTHING, Compute, Factory, op, plain_op, require
from mmrt.ops.scatter import COMBINERS, Writer, nd_writer, row_writer, slice_writer


@op("ResourceGather", pure=False)
def resource_gather(*, batch_dims: int = 0, validate_indices: bool = True) -> Compute:
    gather = gather_v2(batch_dims=batch_dims)
    return lambda handle, indices: gather(value_of(handle), indices)


@op("ResourceGatherNd", pure=False)
def resource_gather_nd() -> Compute:
    gather = gather_nd()
    return lambda handle, indices: gather(value_of(handle), indices)


def _in_place(write: Writer) -> Compute:
    def compute(handle: object, *arguments: Array) -> object:
        edit(as_variable(handle), write, arguments)
        return handle

    return compute


def _for_both_kinds(name: str, factory: Factory) -> None:
    op(name, pure=False)(factory)
    op(f"Resource{name}", pure=False, returns=NOTHING)(factory)


def _scatter(name: str, write: Writer) -> None:
    _for_both_kinds(f"Scatter{name}", lambda: _in_place(write))


def _scatter_nd(name: str, combine: np.ufunc | None) -> None:
    def build(*, bad_indices_policy: str = "") -> Compute:
        return _in_place(nd_writer(combine, bad_indices_policy))

    _for_both_kinds(f"ScatterNd{name}", build)


def _divide_rows(target: Array, indices: Array, divisors: Array) -> None:
    if not is_integer(target):
        return row_writer(np.divide)(target, indices, divisors)
    require(divisors.all(), "integer division by zero")
    return row_writer(np.frompyfunc(lambda a, b: int(truncating_divide(a, b)), 2, 1))(target, indices, divisors)


for _name, _combine in COMBINERS.items():
    _scatter(_name, row_writer(_combine))
    _scatter_nd(_name, _combine)
_scatter("Mul", row_writer(np.multiply))
_scatter("Div", _divide_rows)
_for_both_kinds("StridedSliceAssign", slicing(lambda slicer: _in_place(slice_writer(slicer))))


@op("CountUpTo", "ResourceCountUpTo", pure=False)
def count_up_to(*, limit: int) -> Compute:
    def step(count: Array) -> Array:
        require(not count.ndim, "the variable must be a scalar")
        if count >= limit:
            raise OutOfRangeError(f"it reached its limit of {limit}")
        before = count.copy()
        count += 1
        return before

    return lambda handle: edit(as_variable(handle), step, ())


def _skip(state: Array, outputs: Array) -> Any:
    require(state.dtype == np.int64 and state.ndim == 1 and len(state) >= 3, "the state must be 3 or more int64s")
    before, words = state[:3].copy(), state.view(np.uint64)
    words[:2] = halves((words.item(1) << 64 | words.item(0)) + outputs.item() * RESERVED % 2**64)
    return before


@plain_op("RngReadAndSkip", pure=False, returns="int64")
def rng_read_and_skip(handle: object, algorithm: Array, outputs: Array) -> Any:
    require_philox(algorithm)
    return edit(as_variable(handle), _skip, (outputs,))
