"""LSTM, GRU and RNN. Each is one product of all the steps' inputs with the weights, and then a `_Recurrence`."""

from __future__ import annotations

from typing import Any

from mmrt.frontends.onnx.building import FLOAT32, Value, cast, constant, emit, emit_all, size_along, transposed, widened
from mmrt.frontends.onnx.rules import rule
from mmrt.frontends.onnx.rules.quantised import dequantised, dynamic_quantize_linear
from mmrt.ops.recurrence import ACTIVATIONS, ACTIVATIONS_PER_DIRECTION, Activation
from mmrt.ops.registry import check_choice, require

Names = tuple[str, ...]
Numbers = tuple[float, ...]

_BACKWARDS = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
_USUAL_ACTIVATIONS = {"LSTM": ("sigmoid", "tanh", "tanh"), "GRU": ("sigmoid", "tanh"), "RNN": ("tanh",)}
# The activations that take an alpha or a beta, and what they have if none is left for them.
_ALPHAS = {"affine": 1.0, "leakyrelu": 0.01, "thresholdedrelu": 1.0, "scaledtanh": 1.0, "hardsigmoid": 0.2, "elu": 1.0}
_BETAS = {"affine": 0.0, "scaledtanh": 1.0, "hardsigmoid": 0.5}


def cell_attributes(
    kind: str, direction: str, names: Names, alphas: Numbers, betas: Numbers, clip: float | None
) -> dict[str, Any]:
    """Return the attributes of a `_Recurrence` that every kind of cell has."""
    backwards = _BACKWARDS[check_choice("direction", direction, _BACKWARDS)]
    require(clip is None or clip > 0, f"its clip, {clip}, must be positive")
    count = ACTIVATIONS_PER_DIRECTION[kind] * len(backwards)
    names = names or _USUAL_ACTIVATIONS[kind] * len(backwards)
    names = names[:count] if kind == "RNN" else names  # whose default has two, for one direction too
    require(len(names) == count, f"it needs {count} activations, but has {len(names)}")
    unused_alphas, unused_betas, activations = iter(alphas), iter(betas), list[Activation]()
    for name in map(str.lower, names):
        check_choice("activations", name, ACTIVATIONS)
        alpha = next(unused_alphas, _ALPHAS[name]) if name in _ALPHAS else 0.0
        activations.append((name, alpha, next(unused_betas, _BETAS[name]) if name in _BETAS else 0.0))
    return {"kind": kind, "backwards": backwards, "activations": tuple(activations), "clip": clip or 0.0}


def recurrent_layer(
    x: Value, w: Value, r: Value, b: Value | None, layout: int, cell: dict[str, Any], **optional: Value | None
) -> list[Value]:
    """Return the outputs Y, Y_h and Y_c. `cell` and `optional` are the attributes and inputs of the `_Recurrence`."""
    require(layout in (0, 1), f"its layout, {layout}, must be 0 or 1")

    def in_layout(tensor: Value) -> Value:
        return transposed(tensor, [1, 0, 2]) if layout else tensor

    given = {name: widened(value) for name, value in optional.items() if value}
    given |= {name: in_layout(given[name]) for name in ("hidden", "memory") if name in given}
    if "lengths" in given:
        given["lengths"] = emit("onnx.SequenceLengths", given["lengths"], size_along(x, layout))
    weights = emit("onnx.Flatten", widened(w), axis=2)
    driven = emit("_MatMul", in_layout(widened(x)), weights, transpose_a=False, transpose_b=True, batched=True)
    if b is not None:
        bias, recurrent_bias = emit_all("Split", constant(1), widened(b), num_split=2)
        if cell.get("resets_product"):
            given["bias"] = recurrent_bias
        else:
            bias += recurrent_bias
        driven += emit("Reshape", bias, constant([-1]))
    y, *states = emit_all("_Recurrence", driven, widened(r), *given.values(), given=tuple(given), **cell)
    results = [transposed(y, [1, 0, 2, 3] if layout else [0, 2, 1, 3]), *map(in_layout, states)]
    return [cast(result, x.dtype) for result in results]


def _check_units(r: Value, hidden_size: int | None) -> None:
    units = r.shape[-1] if r.shape else -1
    require(hidden_size is None or units in (-1, hidden_size), f"hidden_size is {hidden_size}, but R has {units} units")


@rule("LSTM")
def lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    memory: Value | None = None,
    peepholes: Value | None = None,
    *,
    direction: str,
    input_forget: int,
    hidden_size: int | None = None,
    layout: int = 0,
    activations: Names = (),
    activation_alpha: Numbers = (),
    activation_beta: Numbers = (),
    clip: float | None = None,
) -> list[Value]:
    _check_units(r, hidden_size)
    cell = cell_attributes("LSTM", direction, activations, activation_alpha, activation_beta, clip)
    cell["couples_gates"] = bool(input_forget)
    return recurrent_layer(x, w, r, b, layout, cell, lengths=lengths, hidden=hidden, memory=memory, peepholes=peepholes)


@rule("GRU", "RNN")
def gru_or_rnn(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None = None,
    lengths: Value | None = None,
    hidden: Value | None = None,
    *,
    direction: str,
    linear_before_reset: int | None = None,
    hidden_size: int | None = None,
    layout: int = 0,
    activations: Names = (),
    activation_alpha: Numbers = (),
    activation_beta: Numbers = (),
    clip: float | None = None,
) -> list[Value]:
    """Only a GRU has `linear_before_reset`, which its schema gives a default."""
    _check_units(r, hidden_size)
    kind = "RNN" if linear_before_reset is None else "GRU"
    cell = cell_attributes(kind, direction, activations, activation_alpha, activation_beta, clip)
    cell["resets_product"] = bool(linear_before_reset)
    return recurrent_layer(x, w, r, b, layout, cell, lengths=lengths, hidden=hidden)[:2]


def _dequantised_weights(weights: Value, scale: Value, zero: Value) -> Value:
    """From [directions, depth, columns], with terms for each direction or each of its columns, to an LSTM's layout."""
    scale, zero = (emit("onnx.Reshape", cast(terms, FLOAT32), constant([0, 1, -1])) for terms in (scale, zero))
    return transposed((cast(weights, FLOAT32) - zero) * scale, [0, 2, 1])


@rule("com.microsoft::DynamicQuantizeLSTM")
def dynamic_quantize_lstm(
    x: Value,
    w: Value,
    r: Value,
    b: Value | None,
    lengths: Value | None,
    hidden: Value | None,
    memory: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    *,
    direction: str = "forward",
    input_forget: int = 0,
    hidden_size: int | None = None,
    activations: Names = (),
    activation_alpha: Numbers = (),
    activation_beta: Numbers = (),
    clip: float | None = None,
) -> list[Value]:
    """The input is quantised as a whole, and the hidden state at each step. The products are then done in float32."""
    cell = cell_attributes("LSTM", direction, activations, activation_alpha, activation_beta, clip)
    cell |= {"couples_gates": bool(input_forget), "quantises": True}
    levels, scale, zero = dynamic_quantize_linear(x)
    x = dequantised(levels, scale, zero)
    w, r = _dequantised_weights(w, w_scale, w_zero), _dequantised_weights(r, r_scale, r_zero)
    _check_units(r, hidden_size)
    return recurrent_layer(x, w, r, b, 0, cell, lengths=lengths, hidden=hidden, memory=memory, peepholes=peepholes)
