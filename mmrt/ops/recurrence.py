"""`_Recurrence`: what an LSTM, a GRU or a plain RNN does after its input has been multiplied by its weights.

With T steps, a batch of B, D directions, and G gates of H units, it takes that product, of [T, B, D * G * H], and the
recurrent weights, of [D, G * H, H]. It gives the hidden states, of [T, B, D, H], and then the last hidden state and the
last cell state, each of [D, B, H]. Only an LSTM's cell state means anything. With `keeps_memories`, it is
given for every step, as the hidden states are.

Its other inputs are optional, and the attribute `given` lists those that it has:

    hidden, memory  [D, B, H]   the first hidden state and cell state, which are otherwise zero
    bias            [D, G * H]  added to the product of the hidden state, where a GRU's reset gate scales it too
    peepholes       [D, 3 * H]  an LSTM's, for its input, output and forget gates
    lengths         [B] or []   of the sequences, from `onnx.SequenceLengths`. Past its end, the hidden states are zero
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from mmrt.dtypes import Array
from mmrt.limits import within
from mmrt.ops.common import extremes, narrow, widen
from mmrt.ops.registry import Compute, check_choice, op, plain_op, require

Activation = tuple[str, float, float]  # a name in ACTIVATIONS, alpha and beta
Function = Callable[[Array], Array]

_LONGEST = 1 << 24  # up to which float32 counts exactly

OPTIONAL_INPUTS = ("hidden", "memory", "bias", "peepholes", "lengths")
# In order, an LSTM's gates are input, output, forget and cell, and a GRU's are update, reset and hidden.
GATES = {"LSTM": 4, "GRU": 3, "RNN": 1}
ACTIVATIONS_PER_DIRECTION = {"LSTM": 3, "GRU": 2, "RNN": 1}
ACTIVATIONS: dict[str, Callable[[Array, float, float], Any]] = {
    "sigmoid": lambda x, alpha, beta: 1 / (1 + np.exp(-x)),
    "tanh": lambda x, alpha, beta: np.tanh(x),
    "relu": lambda x, alpha, beta: np.maximum(x, 0),
    "affine": lambda x, alpha, beta: alpha * x + beta,
    "leakyrelu": lambda x, alpha, beta: np.where(x < 0, alpha * x, x),
    "thresholdedrelu": lambda x, alpha, beta: np.where(x <= alpha, 0, x),
    "scaledtanh": lambda x, alpha, beta: alpha * np.tanh(beta * x),
    "hardsigmoid": lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1),
    "elu": lambda x, alpha, beta: np.where(x < 0, alpha * np.expm1(x), x),
    "softsign": lambda x, alpha, beta: x / (1 + abs(x)),
    "softplus": lambda x, alpha, beta: np.logaddexp(x, 0),
}


class Cell(NamedTuple):
    """The op's attributes."""

    kind: str
    backwards: tuple[bool, ...]  # for each direction
    activations: tuple[Activation, ...]  # for each direction: the gates', the candidate's, and an LSTM's output's
    given: tuple[str, ...] = ()
    clip: float = 0.0  # if it is positive, the bound on what goes into the first two of those
    memory_clip: float = 0.0  # the same for an LSTM's cell state
    couples_gates: bool = False  # an LSTM's forget gate is one less its input gate
    resets_product: bool = False  # a GRU's reset gate scales the hidden state's product, and not the state
    keeps_memories: bool = False
    quantises: bool = False  # the hidden state is rounded to 256 levels before its product

    def sizes(self, x: Any, weights: Any, optional: dict[str, Any]) -> tuple[int, int, int]:
        """Return T, B and H, having checked every input's shape."""
        require(x.ndim == weights.ndim == 3, "its input and its weights must have rank 3")
        (steps, batch, _), units = x.shape, weights.shape[2]
        directions, width = len(self.backwards), GATES[self.kind] * units
        needed = {
            "input weights": (steps, batch, directions * width),
            "recurrent weights": (directions, width, units),
            **dict.fromkeys(("hidden", "memory"), (directions, batch, units)),
            "bias": (directions, width),
            "peepholes": (directions, 3 * units),
            "lengths": (batch,) * ("lengths" in optional and optional["lengths"].ndim > 0),
        }
        for name, tensor in {"recurrent weights": weights, "input weights": x, **optional}.items():
            require(
                tensor.shape == needed[name], f"{list(needed[name])} is needed for its {name}, not {list(tensor.shape)}"
            )
        return steps, batch, units


class _Direction:
    """One step of each kind of cell, from the gates' share of the input and the two states to the next two."""

    def __init__(self, cell: Cell, direction: int, weights: Array, optional: dict[str, Array]) -> None:
        count = ACTIVATIONS_PER_DIRECTION[cell.kind]
        own = cell.activations[direction * count :][:count]
        self.functions = [_function(*each, cell.clip if position < 2 else 0) for position, each in enumerate(own)]
        self.cell, self.weights, self.units = cell, weights[direction].T, weights.shape[2]
        self.bias = optional["bias"][direction] if "bias" in optional else None
        self.peepholes = np.split(optional["peepholes"][direction], 3) if "peepholes" in optional else None

    def product(self, hidden: Array, columns: slice = slice(None)) -> Array:
        product: Array = (_quantised(hidden) if self.cell.quantises else hidden) @ self.weights[:, columns]
        return product if self.bias is None else product + self.bias[columns]

    def rnn(self, x: Array, hidden: Array, memory: Array) -> tuple[Array, Array]:
        return self.functions[0](x + self.product(hidden)), memory

    def gru(self, x: Array, hidden: Array, memory: Array) -> tuple[Array, Array]:
        (gate, squash), units = self.functions, self.units
        first, last = slice(2 * units), slice(2 * units, None)
        gates = gate(x[:, first] + self.product(hidden, first))
        update, reset = gates[:, :units], gates[:, units:]
        recalled = (
            reset * self.product(hidden, last) if self.cell.resets_product else self.product(reset * hidden, last)
        )
        return (1 - update) * squash(x[:, last] + recalled) + update * hidden, memory

    def lstm(self, x: Array, hidden: Array, memory: Array) -> tuple[Array, Array]:
        gate, squash, squash_memory = self.functions
        i, o, f, candidate = (x + self.product(hidden)).reshape(len(x), 4, self.units).swapaxes(0, 1)
        if self.peepholes:
            i, f = i + self.peepholes[0] * memory, f + self.peepholes[2] * memory
        i = gate(i)
        memory = (1 - i if self.cell.couples_gates else gate(f)) * memory + i * squash(candidate)
        if self.cell.memory_clip > 0:
            memory = np.clip(memory, -self.cell.memory_clip, self.cell.memory_clip)
        return gate(o + self.peepholes[1] * memory if self.peepholes else o) * squash_memory(memory), memory


def _function(name: str, alpha: float, beta: float, clip: float) -> Function:
    activation = ACTIVATIONS[name]
    return lambda x: activation(np.clip(x, -clip, clip) if clip > 0 else x, alpha, beta)


def _quantised(x: Array) -> Array:
    """Return `x` after DynamicQuantizeLinear and DequantizeLinear."""
    low, high = x.min(initial=0), x.max(initial=0)
    scale = (high - low) / 255 or x.dtype.type(1)
    zero = np.rint(-low / scale)
    return (np.clip(np.rint(x / scale) + zero, 0, 255) - zero) * scale  # type: ignore[no-any-return]


def parsed(attrs: dict[str, Any]) -> Cell:
    cell = Cell(**{key: value for key, value in attrs.items() if key in Cell._fields})
    check_choice("kind", cell.kind, GATES)
    count = ACTIVATIONS_PER_DIRECTION[cell.kind] * len(cell.backwards)
    require(len(cell.activations) == count, f"it needs {count} activations, but has {len(cell.activations)}")
    return cell


@plain_op("onnx.SequenceLengths", returns="float32")
def sequence_lengths(lengths: Array, steps: Array) -> Array:
    """Check lengths against the first of `steps`, as a native step could not, and give them as it reads them."""
    if lengths.size:
        shortest, longest = extremes(lengths)
        require(shortest >= 0 and longest <= steps.item(0), f"a sequence's length is not in [0, {steps.item(0)}]")
        within(longest, _LONGEST, "a sequence's length is")
    return lengths.astype(np.float32)


@op("_Recurrence", returns="y:T hidden:T memory:T")
def recurrence(**attrs: Any) -> Compute:
    cell = parsed(attrs)

    def compute(x: Array, weights: Array, *others: Array) -> list[Array]:
        like, x, weights = x, widen(x), widen(weights)
        optional = dict(zip(cell.given, map(widen, others), strict=True))
        (steps, batch, units), directions = cell.sizes(x, weights, optional), len(cell.backwards)
        lengths = np.broadcast_to(optional.get("lengths", steps), batch).clip(0, steps).astype(np.int64)
        x = x.reshape(steps, batch, directions, GATES[cell.kind] * units)
        y, memories = np.zeros((2, steps, batch, directions, units), x.dtype)
        last = np.zeros((2, directions, batch, units), x.dtype)
        for direction, is_backwards in enumerate(cell.backwards):
            step = getattr(_Direction(cell, direction, weights, optional), cell.kind.lower())
            hidden, memory = last[:, direction]
            for state, name in ((hidden, "hidden"), (memory, "memory")):
                if name in optional:  # as in ONNX Runtime, an empty sequence ends with zeros
                    state[lengths > 0] = optional[name][direction][lengths > 0]
            for done in range(lengths.max(initial=0)):
                (rows,) = np.nonzero(lengths > done)
                times = lengths[rows] - 1 - done if is_backwards else done
                hidden[rows], memory[rows] = step(x[times, rows, direction], hidden[rows], memory[rows])
                y[times, rows, direction], memories[times, rows, direction] = hidden[rows], memory[rows]
        return [narrow(result, like) for result in (y, last[0], memories if cell.keeps_memories else last[1])]

    return compute
