"""Fused recurrent cells."""

from __future__ import annotations

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import narrow, widen
from mmrt.ops.registry import Compute, op, plain_op, require

_LSTM_OUTPUTS = "i:T cs:T f:T o:T ci:T co:T h:T"


def _sigmoid(x: Array) -> Array:
    """Overwrite `x` with its sigmoid."""
    np.exp(np.negative(x, out=x), out=x)
    x += 1
    return np.reciprocal(x, out=x)


def _lstm(order: str, forget_bias: float, cell_clip: float, use_peephole: bool) -> Compute:
    """Run over a sequence. `order` is that of the input, cell, forget and output gates among the weights' columns."""
    at_i, at_c, at_f, at_o = map(order.index, "icfo")

    def compute(steps: Array | int, *inputs: Array) -> list[Array]:
        x, cs, h, w, wci, wcf, wco, b = map(widen, inputs)
        require(x.ndim == 3 and cs.ndim == 2, "its input or its state has the wrong rank")
        (length, batch, depth), cells, steps = x.shape, cs.shape[1], int(steps)
        require(
            cs.shape == h.shape == (batch, cells) and w.shape == (depth + cells, 4 * cells) and b.shape == w.shape[1:],
            "the shapes of its input, states, weights and bias do not match",
        )
        require(not use_peephole or wci.shape == wcf.shape == wco.shape == (cells,), "each cell needs its peepholes")
        require(0 <= steps <= length, f"seq_len_max {steps} is not in [0, {length}]")
        driven = (x[:steps].reshape(steps * batch, depth) @ w[:depth] + b).reshape(steps, batch, 4, cells)
        driven[:, :, at_f] += forget_bias
        gates = np.zeros((length, 4, batch, cells), x.dtype)
        gates[:steps] = driven.swapaxes(1, 2)
        states, squashed, hidden = (np.zeros((length, batch, cells), x.dtype) for _ in range(3))
        recurrent = w[depth:]
        for t in range(steps):
            now = gates[t]
            now += h.dot(recurrent).reshape(batch, 4, cells).swapaxes(0, 1)
            i, f, o = now[at_i], now[at_f], now[at_o]
            candidate = np.tanh(now[at_c])
            if use_peephole:
                i += cs * wci
                f += cs * wcf
            _sigmoid(now[:at_o] if use_peephole else now)
            now[at_c] = candidate
            cs = np.multiply(cs, f, out=states[t])
            cs += candidate * i
            if cell_clip > 0:
                np.maximum(np.minimum(cs, cell_clip, out=cs), -cell_clip, out=cs)
            if use_peephole:
                o += cs * wco
                _sigmoid(o)
            h = np.multiply(np.tanh(cs, out=squashed[t]), o, out=hidden[t])
        results = gates[:, at_i], states, gates[:, at_f], gates[:, at_o], gates[:, at_c], squashed, hidden
        return [narrow(result, inputs[0]) for result in results]

    return compute


@op("BlockLSTM", returns=_LSTM_OUTPUTS)
def block_lstm(*, forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False) -> Compute:
    return _lstm("icfo", forget_bias, cell_clip, use_peephole)


@op("BlockLSTMV2", returns=_LSTM_OUTPUTS)
def block_lstm_v2(*, cell_clip: float = 0.0, use_peephole: bool = False) -> Compute:
    return _lstm("ifco", 0.0, cell_clip, use_peephole)


@op("LSTMBlockCell", returns=_LSTM_OUTPUTS)
def lstm_block_cell(*, forget_bias: float = 1.0, cell_clip: float = 3.0, use_peephole: bool = False) -> Compute:
    sequence = _lstm("icfo", forget_bias, cell_clip, use_peephole)
    return lambda x, *others: [result[0] for result in sequence(1, x[None], *others)]


@plain_op("GRUBlockCell", returns="r:T u:T c:T h:T")
def gru_block_cell(x: Array, h: Array, w_ru: Array, w_c: Array, b_ru: Array, b_c: Array) -> tuple[Array, ...]:
    require(x.ndim == h.ndim == 2, "its input and its state must be matrices")
    cells = h.shape[1]
    require(
        b_ru.shape == w_ru.shape[1:] == (2 * cells,) and b_c.shape == w_c.shape[1:] == (cells,),
        "the shapes of its state, weights and biases do not match",
    )
    joined = np.concatenate((x, h), 1)
    gates = _sigmoid(joined.dot(w_ru) + b_ru)
    reset, update = gates[:, :cells], gates[:, cells:]
    joined[:, x.shape[1] :] *= reset
    candidate = np.tanh(joined.dot(w_c) + b_c)
    return reset, update, candidate, update * (h - candidate) + candidate
