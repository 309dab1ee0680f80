"""The lowering of a recurrent layer's steps through time."""

from __future__ import annotations

from math import inf
from typing import Any

from mmrt.compiler._codegen import Value, expect, recur
from mmrt.ops.recurrence import ACTIVATIONS_PER_DIRECTION, OPTIONAL_INPUTS, parsed
from mmrt.ops.registry import Compute


def _native(name: str, alpha: float, beta: float) -> tuple[str, float, float, float, float]:
    """Return an activation as an elementwise op, with the factor, the shift and the bounds that a ramp has."""
    if name in ("sigmoid", "tanh"):
        return name, 0.0, 0.0, 0.0, 0.0
    ramps = {"relu": (1.0, 0.0, 0.0, inf), "affine": (alpha, beta, -inf, inf), "hardsigmoid": (alpha, beta, 0.0, 1.0)}
    expect(name in ramps)
    return "ramp", *ramps[name]


def recurrence(**attrs: Any) -> Compute:
    cell = parsed(attrs)
    kind = "coupled LSTM" if cell.couples_gates else "GRU resetting product" if cell.resets_product else cell.kind
    own = cell.activations[: ACTIVATIONS_PER_DIRECTION[cell.kind]]
    clips = [bound if bound > 0 else inf for bound in (cell.clip, cell.memory_clip)]

    def lower(x: Value, weights: Value, *others: Value) -> tuple[Value, Value, Value]:
        expect(cell.activations == own * len(cell.backwards))
        optional = dict(zip(cell.given, others, strict=True))
        cell.sizes(x, weights, optional)
        activations = tuple([_native(*each) for each in (own * 3)[:3]])
        if "lengths" in optional:
            optional["lengths"] = optional["lengths"].broadcast_to(x.shape[1:2])
        tensors = x, weights, *map(optional.get, OPTIONAL_INPUTS)
        return recur(kind, cell.backwards, activations, *clips, cell.keeps_memories, cell.quantises, *tensors)

    return lower
