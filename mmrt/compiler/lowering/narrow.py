"""The lowering of a product whose weights are narrow, onto the same GEMM as in float32."""

from __future__ import annotations

from typing import Any

from mmrt.compiler._codegen import Value, expect, narrow_weights
from mmrt.compiler.lowering import factory_of
from mmrt.ops import registry
from mmrt.ops.narrow import ACTIVATIONS, PRODUCTS
from mmrt.ops.registry import Compute
from mmrt.storage.narrow import NUMBERS, PANEL, Form


def narrow_product(
    *, product: str, form: Any, activations: str, is_uniform: bool = False, has_7_bits: bool = False, **attrs: Any
) -> Compute:
    expect(product in PRODUCTS)
    factory, held = factory_of(product), Form(*form)
    lowering = factory(**registry.bind(factory, attrs, {}))
    record = NUMBERS.index(held.numbers), held.segment, ACTIVATIONS.index(activations), int(is_uniform), int(has_7_bits)

    def lower(x: Value, cells: Value, step: Value | None = None, zero: Value | None = None) -> Any:
        expect(cells.shape == (-(-held.columns // PANEL), held.lines(held.padded_depth), PANEL))
        return lowering(x, narrow_weights(cells, held.shape, held.depth, record, step, zero))

    return lower
