"""The ops that `convert` puts in the place of those whose weights it holds as a narrow matrix.

Each takes the matrix's cells in the place of the weights, and the fields of its Form as `form`.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import LARGEST_FACTOR, check_indices
from mmrt.ops.registry import Compute, Rewrite, check_choice, op, require
from mmrt.storage.narrow import Form, columns_of, widened

PRODUCTS = ("_MatMul", "_Convolution", "Einsum")
# How they meet the weights, in the order of their codes in the bytecode.
ACTIVATIONS = ("float32", "rounded", "whole", "quantised")


def _require_fit(cells: Array, form: Form) -> None:
    require(cells.dtype == np.float32 and form.suits(cells.shape), "its narrow weights are not as they are described")


@op("_NarrowProduct", returns="float32")
def narrow_product(
    *, product: str, form: Any, activations: str, is_uniform: bool = False, has_7_bits: bool = False, **attrs: Any
) -> Compute:
    """The op `product`, with the other attributes. Only a native step rounds its `activations`.

    Two more inputs may give a grid, whose values are `(level - zero) * step` for the levels from 0 to 255. Activations
    that are "whole" lie on it. Those to be "quantised" count as their nearest level, less the zero.

    A native step is quicker if it knows that the weights' numbers are within 255 of 0 with one scale for each column,
    which `is_uniform` says; or that they are within 64 of 0, which `has_7_bits` says.
    """
    kernel, held = Rewrite(check_choice("product", product, PRODUCTS), **attrs), Form(*form)

    def compute(x: Array, cells: Array, step: Any = 1, zero: Any = 0) -> Any:
        _require_fit(cells, held)
        if activations == "quantised":
            x = np.clip(np.rint(x / step) + zero, 0, LARGEST_FACTOR) - zero
        return kernel(x, widened(cells, held))

    return compute


@op("_NarrowGather", returns="float32")
def narrow_gather(*, form: Any, counts_back: bool) -> Compute:
    """Looks up rows of a table, which are the matrix's columns. With `counts_back`, -1 is the last of them."""
    held, checked = Form(*form), set[tuple[int, ...]]()

    def compute(cells: Array, indices: Array) -> Array:
        if cells.shape not in checked:
            _require_fit(cells, held)
            checked.add(cells.shape)
        rows = held.columns
        check_indices(indices, rows, -rows if counts_back else 0)
        return columns_of(cells, held, indices.ravel().astype(np.intp) % rows).reshape((*indices.shape, held.depth))

    return compute
