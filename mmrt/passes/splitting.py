"""The pass that splits a compound op into simpler ones, which run natively and fuse with their neighbours.

The compound node stays for its other outputs, and is pruned if nothing reads them.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from mmrt.errors import Error
from mmrt.graph.node import WRITTEN_AS, Node, Ref
from mmrt.ops import registry
from mmrt.ops.nn import batch_norm_terms
from mmrt.ops.registry import require
from mmrt.passes.builder import Deps
from mmrt.passes.folding import SMALL_CONSTANT, Folding

# A batch norm's mean is folded into its shift only while that loses at most this many of float32's 24 bits:
_BITS_OF_SPREAD = 8  # of a result that is one standard deviation from the mean
_BITS_OF_OFFSET = 20  # of the result at the mean itself, which thus keeps its sign, and is 0 where it should be


class _Parts:
    """Adds the nodes that stand for the outputs of `whole`."""

    def __init__(self, folding: Folding, whole: Node, deps: Deps) -> None:
        self.folding, self.builder, self.whole, self.deps = folding, folding.builder, whole, deps
        self.count = 0

    def constant(self, value: Any, dtype: type) -> Ref:
        self.count += 1
        ref = f"{self.whole.name}#constant{self.count}", 0
        self.builder.constants[ref] = self.folding.row_major(np.array(value, dtype))
        return ref

    def add(self, op: str, *inputs: Ref, **attrs: Any) -> Ref:
        """Add a node, split in its turn, whose errors name `whole`."""
        self.count += 1
        kept = {key: self.whole.attrs[key] for key in ("T", WRITTEN_AS) if key in self.whole.attrs}
        node = Node(f"{self.whole.name}#{op}{self.count}", op, inputs, {WRITTEN_AS: self.whole.op, **kept, **attrs})
        result = self.builder.add(node.name, op, inputs, node.attrs, self.deps)
        split(self.folding, node, self.deps)
        self.deps = self.builder.deps_of(result)
        return self.builder.resolve(result)

    def give(self, result: Ref, port: int = 0) -> None:
        if (ref := (self.whole.name, port)) not in self.builder.aliases:  # or else it is fed
            self.builder.aliases[ref], self.builder.deps[ref] = result, self.deps

    def columns(self, x: Ref, count: int) -> list[Ref]:
        """Cut a matrix into equal parts."""
        name, _ = self.add("Split", self.constant(1, np.int32), x, num_split=count)
        return [(name, port) for port in range(count)]

    def dense(self, x: Ref, hidden: Ref, weights: Ref, bias: Ref) -> Ref:
        """Multiply a cell's input and its hidden state, side by side, by its weights."""
        joined = self.add("ConcatV2", x, hidden, self.constant(1, np.int32))
        return self.add("BiasAdd", self.add("MatMul", joined, weights), bias)


def _fixed_batch_norm(parts: _Parts, x: Ref, terms: list[Ref], epsilon: float, layout: str) -> None:
    """With a constant scale, offset, mean and variance, it is a product and sums, which are a GEMM's post-ops."""
    known = [parts.builder.constants.get(ref) for ref in terms]
    if any(term is None or term.ndim != 1 for term in known):
        return
    scale, offset, mean, variance = np.array(known, np.float32)
    factor, shift = batch_norm_terms(scale, offset, mean, variance, float(epsilon))
    most = np.minimum(abs(scale) * 2**_BITS_OF_SPREAD, abs(offset) * 2**_BITS_OF_OFFSET)
    if np.isfinite(shift).all() and (abs(mean * factor) <= most).all():
        steps = [("Mul", factor), ("AddV2", shift)]
    else:
        steps = [("AddV2", -mean), ("Mul", factor), ("AddV2", offset)]
    shape = (-1, *[1] * (len(layout) - 2)) if layout.startswith("NC") else (-1,)
    for op, value in steps:
        x = parts.add(op, x, parts.constant(value.reshape(shape), np.float32))
    parts.give(x)


def _batch_norm(parts: _Parts, x: Ref, scale: Ref, offset: Ref, mean: Ref, variance: Ref) -> None:
    """In training mode, it normalises by the batch's own mean and variance."""
    attrs, add = parts.whole.attrs, parts.add
    layout, epsilon = attrs.get("data_format", "NHWC"), attrs.get("epsilon", 1e-4)
    if not attrs.get("is_training", True):
        return _fixed_batch_norm(parts, x, [scale, offset, mean, variance], epsilon, layout)
    axes = parts.constant([axis for axis, letter in enumerate(layout) if letter != "C"], np.int32)
    if not layout.endswith("C"):
        shape = parts.constant([-1 if letter == "C" else 1 for letter in layout], np.int32)
        scale, offset = add("Reshape", scale, shape), add("Reshape", offset, shape)
    mean = add("Mean", x, axes, keep_dims=True)
    variance = add("Mean", add("SquaredDifference", x, mean), axes, keep_dims=True)
    spread = add("Sqrt", add("AddV2", variance, parts.constant(epsilon, np.float32)))
    factor = add("RealDiv", scale, spread)
    return parts.give(add("AddV2", add("Mul", add("Sub", x, mean), factor), offset))


def _old_batch_norm(parts: _Parts, x: Ref, mean: Ref, variance: Ref, offset: Ref, scale: Ref) -> None:
    attrs = parts.whole.attrs
    if not attrs["scale_after_normalization"]:
        if (known := parts.builder.constants.get(mean)) is None:
            return
        scale = parts.constant(np.ones(known.shape), np.float32)
    _fixed_batch_norm(parts, x, [scale, offset, mean, variance], attrs["variance_epsilon"], "NHWC")


def _chain(parts: _Parts, x: Ref, *operands: Ref) -> None:
    chain: Any = registry.create_kernel(parts.whole)
    for link, own in chain.with_operands(operands):
        x = parts.add(link.op, x, *own, **link.attrs)
    parts.give(x)


def _lstm_cell(parts: _Parts, x: Ref, memory: Ref, hidden: Ref, weights: Ref, *others: Ref) -> None:
    (*peepholes, bias), attrs, add = others, parts.whole.attrs, parts.add

    def gate(total: Ref, state: Ref, peephole: Ref) -> Ref:
        return add("Sigmoid", add("AddV2", total, add("Mul", state, peephole)) if attrs.get("use_peephole") else total)

    i, candidate, f, o = parts.columns(parts.dense(x, hidden, weights, bias), 4)
    f = add("AddV2", f, parts.constant(attrs.get("forget_bias", 1.0), np.float32))
    i, candidate, f = gate(i, memory, peepholes[0]), add("Tanh", candidate), gate(f, memory, peepholes[1])
    memory = add("AddV2", add("Mul", memory, f), add("Mul", candidate, i))
    if (clip := attrs.get("cell_clip", 3.0)) > 0:
        memory = add("ClipByValue", memory, parts.constant(-clip, np.float32), parts.constant(clip, np.float32))
    o, squashed = gate(o, memory, peepholes[2]), add("Tanh", memory)
    for port, result in enumerate((i, memory, f, o, candidate, squashed, add("Mul", squashed, o))):
        parts.give(result, port)


def _gru_cell(parts: _Parts, x: Ref, hidden: Ref, gate_weights: Ref, weights: Ref, gate_bias: Ref, bias: Ref) -> None:
    add = parts.add
    reset, update = parts.columns(add("Sigmoid", parts.dense(x, hidden, gate_weights, gate_bias)), 2)
    candidate = add("Tanh", parts.dense(x, add("Mul", hidden, reset), weights, bias))
    hidden = add("AddV2", add("Mul", update, add("Sub", hidden, candidate)), candidate)
    for port, result in enumerate((reset, update, candidate, hidden)):
        parts.give(result, port)


def _block_lstm(parts: _Parts, steps: Ref, x: Ref, memory: Ref, hidden: Ref, *terms: Ref) -> None:
    """With constant weights, whose gates can be put in its order, a `_Recurrence` gives the two states."""
    attrs, add, is_first_version = parts.whole.attrs, parts.add, parts.whole.op == "BlockLSTM"
    weights, wci, wcf, wco, bias = known = [parts.builder.constants.get(ref) for ref in terms]
    if weights is None or bias is None or (weights.nbytes > SMALL_CONSTANT and not parts.folding.keep):
        return
    order = [0, 3, 2, 1] if is_first_version else [0, 3, 1, 2]
    (rows, width), units = weights.shape, len(bias) // 4
    require(bias.shape == (width,) and 0 < units < rows and all(each is not None for each in known), "it does not suit")
    weights, bias = weights.reshape(rows, 4, units)[:, order].reshape(rows, width), bias.reshape(4, units)[order]
    bias[2] += attrs.get("forget_bias", 1.0 if is_first_version else 0.0)
    driven = add("BatchMatMulV2", x, parts.constant(weights[:-units], np.float32))
    driven = add("AddV2", driven, parts.constant(bias.reshape(-1), np.float32))
    first = parts.constant(0, np.int32)
    given = {"hidden": add("ExpandDims", hidden, first), "memory": add("ExpandDims", memory, first)}
    given["lengths"] = add("onnx.SequenceLengths", steps, add("Shape", x))
    if attrs.get("use_peephole"):
        given["peepholes"] = parts.constant(np.reshape([wci, wco, wcf], (1, -1)), np.float32)
    cell = {"kind": "LSTM", "backwards": (False,), "given": tuple(given), "keeps_memories": True}
    cell["activations"] = tuple([(name, 0.0, 0.0) for name in ("sigmoid", "tanh", "tanh")])
    cell["memory_clip"] = attrs.get("cell_clip", 3.0 if is_first_version else 0.0)
    name, _ = add("_Recurrence", driven, parts.constant(weights[-units:].T[None], np.float32), *given.values(), **cell)
    parts.give(add("Squeeze", (name, 2), squeeze_dims=(2,)), 1)
    parts.give(add("Squeeze", (name, 0), squeeze_dims=(2,)), 6)


SPLITS: dict[str, Callable[..., None]] = {"BatchNormWithGlobalNormalization": _old_batch_norm}
SPLITS.update(dict.fromkeys(("FusedBatchNorm", "FusedBatchNormV2", "FusedBatchNormV3"), _batch_norm))
SPLITS.update(dict.fromkeys(("_FusedConv2D", "_FusedMatMul", "FusedPadConv2D", "FusedResizeAndPadConv2D"), _chain))
SPLITS.update(LSTMBlockCell=_lstm_cell, GRUBlockCell=_gru_cell, BlockLSTM=_block_lstm, BlockLSTMV2=_block_lstm)


def split(folding: Folding, node: Node, deps: Deps) -> None:
    """Split a node that the builder has, if it is compound, in float32 and not fed."""
    builder = folding.builder
    if node.op in SPLITS and (node.name, 0) not in builder.aliases and builder.dtypes.is_float32(node):
        with suppress(Error, TypeError, ValueError):  # the node reports its mistake if it is ever run
            registry.create_kernel(node)  # vets the attributes
            SPLITS[node.op](_Parts(folding, node, deps), *node.inputs)
