"""The compound ops that ONNX Runtime's optimiser writes into transformers, taken apart for the compiler to fuse."""

from __future__ import annotations

from mmrt.errors import UnimplementedError
from mmrt.frontends.onnx import rules
from mmrt.frontends.onnx.attending import known_rank, part, reshaped
from mmrt.frontends.onnx.building import (
    INT32,
    Value,
    cast,
    constant,
    emit,
    shape_of,
    size_along,
    transposed,
)
from mmrt.frontends.onnx.rules import rule
from mmrt.frontends.onnx.rules.elementwise import gelu
from mmrt.frontends.onnx.rules.normalising import layer_norm, rms_norm
from mmrt.frontends.onnx.rules.products import gemm
from mmrt.frontends.onnx.rules.quantised import dequantised
from mmrt.frontends.onnx.rules.reductions import reduced
from mmrt.ops.registry import require

_EPSILON = 1e-12


def _plus(x: Value, bias: Value | None) -> Value:
    return x if bias is None else x + bias


@rule("com.microsoft::Gelu", "com.microsoft::BiasGelu")
def bias_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(_plus(x, bias))


@rule("com.microsoft::FastGelu")
def fast_gelu(x: Value, bias: Value | None = None) -> Value:
    return gelu(_plus(x, bias), approximate="tanh")


@rule("com.microsoft::QuickGelu")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return x * emit("Sigmoid", x * alpha)


@rule("com.microsoft::BiasSoftmax")
def bias_softmax(x: Value, bias: Value, *, is_inner_broadcast: int, axis: int = 1) -> Value:
    """A row is all the axes from `axis` on. Each row of the bias serves a run of rows, or else they take turns."""
    rows = emit("onnx.Flatten", x, axis=axis)
    width = size_along(rows, 1)
    terms = reshaped(bias, -1, 1, width) if is_inner_broadcast else reshaped(bias, -1, width)
    count = size_along(terms, 0)
    grouped = reshaped(rows, count, -1, width) if is_inner_broadcast else reshaped(rows, -1, count, width)
    return emit("Reshape", emit("Softmax", grouped + terms), shape_of(x))


@rule("com.microsoft::FusedMatMul", "com.microsoft::TransposeMatMul")
def fused_mat_mul(
    a: Value,
    b: Value,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def batch_first(x: Value) -> Value:
        rank = known_rank(x, "an input whose batch is transposed")
        return transposed(x, (*range(1, rank - 1), 0, rank - 1))

    a, b = batch_first(a) if transBatchA else a, batch_first(b) if transBatchB else b
    attrs = {"transpose_a": bool(transA), "transpose_b": bool(transB) and b.rank != 1}
    y = emit("_MatMul", a, b, batched=True, vectors=True, **attrs)
    return y if alpha == 1 else y * alpha


@rule("com.microsoft::FusedGemm")
def fused_gemm(
    a: Value,
    b: Value,
    c: Value | None = None,
    *,
    activation: str = "Identity",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value | None:
    y = gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB, opset=1)
    if activation == "ThresholdedRelu" and activation_alpha is not None:
        return emit("SelectV2", emit("Greater", y, y.like(activation_alpha)), y, y.like(0))
    if (activate := rules.find(f"ai.onnx::{activation}")) is None:
        raise UnimplementedError(f"its attribute activation={activation!r} is not handled")
    given = {"alpha": activation_alpha, "beta": activation_beta, "gamma": activation_gamma}
    return rules.apply(activate, [y], {name: value for name, value in given.items() if value is not None})[0]


@rule("com.microsoft::SkipLayerNormalization")
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = _EPSILON,
) -> list[Value]:
    """Return the result, the mean, the inverse of the standard deviation, and the sum that was normalised."""
    total = _plus(x, bias) + skip
    return [*layer_norm(total, scale, shift, epsilon=epsilon), total]


@rule("com.microsoft::SkipSimplifiedLayerNormalization")
def skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = _EPSILON
) -> list[Value]:
    """Return what SkipLayerNormalization does, with a mean of 0."""
    total = _plus(x, bias) + skip
    y, factor = rms_norm(total, scale, epsilon=epsilon)
    return [y, emit("ZerosLike", factor), factor, total]


def _lengths(ids: Value, mask: Value | None) -> Value:
    """Count the ones in each row of the mask. Without one, the counts are 0."""
    ones = emit("ZerosLike", ids) if mask is None else cast(emit("Equal", mask, mask.like(1)), INT32)
    return reduced("Sum", cast(ones, INT32), constant([1]), False)


def _rows(table: Value, ids: Value) -> Value:
    """Unlike Gather, it takes no id that counts from the end."""
    return emit("GatherV2", table, ids, constant(0))


@rule("com.microsoft::EmbedLayerNormalization")
def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = _EPSILON,
    mask_index_type: int = 1,  # which only says whether the model reads the lengths
) -> list[Value]:
    """Return the result, the length of each entry of the batch, and the sum that was normalised."""
    require(bool(segment_ids) == bool(segments), "it needs both segment ids and their embeddings, or neither")
    placed = part(positions, 0, 0, size_along(ids, 1)) if position_ids is None else _rows(positions, position_ids)
    total = _plus(_rows(words, ids) + placed, segments and segment_ids and _rows(segments, segment_ids))
    return [layer_norm(total, scale, shift, epsilon=epsilon)[0], _lengths(ids, mask), total]


@rule("com.microsoft::QEmbedLayerNormalization")
def q_embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None,
    *terms: Value,
    epsilon: float = _EPSILON,
) -> list[Value]:
    """`terms` are the scales of the five quantised inputs, and then their zero points."""
    require(len(terms) == 10, "it needs five scales and five zero points")

    def real(x: Value, number: int) -> Value:
        return dequantised(x, terms[number], terms[number + 5])

    total = real(_rows(words, ids), 0) + part(real(positions, 1), 0, 0, size_along(ids, 1))
    total = _plus(total, segments and segment_ids and real(_rows(segments, segment_ids), 2))
    return [layer_norm(total, real(scale, 3), real(shift, 4), epsilon=epsilon)[0], _lengths(ids, mask)]
