"""Matrix products, and the determinant."""

from __future__ import annotations

from collections import Counter

from mmrt.frontends.onnx.building import FLOAT64, Value, cast, constant, emit, widened
from mmrt.frontends.onnx.rules import rule


@rule("MatMul")
def mat_mul(a: Value, b: Value) -> Value:
    return emit("_MatMul", a, b, transpose_a=False, transpose_b=False, batched=True, vectors=True)


@rule("Gemm")
def gemm(
    a: Value, b: Value, c: Value | None = None, *, alpha: float, beta: float, transA: int, transB: int, opset: int
) -> Value:
    def scaled(x: Value, factor: float) -> Value:
        if factor == 1:
            return x
        return cast(cast(x, FLOAT64) * factor, x.dtype) if x.dtype.numpy.kind in "iu" else x * factor

    attrs = {"transpose_a": bool(transA), "transpose_b": bool(transB)}
    if opset >= 29 and a.rank != 2:
        attrs |= {"batched": True, "vectors": True}
    elif a.rank in (None, 1):  # ONNX Runtime takes a vector for a row, as is left where a batch of 1 is squeezed
        a = emit("onnx.Expand", a, constant([1, 1]))
    product = scaled(emit("_MatMul", a, b, **attrs), alpha)
    return product if c is None or not beta else product + scaled(c, beta)


@rule("Einsum")
def einsum(*inputs: Value, equation: str) -> Value:
    """Without an arrow, the result has the ellipsis, and then the labels that stand only once, in order."""
    equation = equation.replace(" ", "")
    if "->" not in equation:
        single = sorted(label for label, count in Counter(equation).items() if count == 1 and label.isalpha())
        equation += "->" + "..." * ("..." in equation) + "".join(single)
    return emit("Einsum", *inputs, equation=equation)


@rule("Det")
def determinant(x: Value) -> Value:
    return cast(emit("MatrixDeterminant", widened(x)), x.dtype)


@rule("com.microsoft::Inverse")
def inverse(x: Value) -> Value:
    return emit("MatrixInverse", x)
