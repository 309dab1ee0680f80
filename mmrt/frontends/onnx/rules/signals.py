"""Fourier transforms and mel filters. The windows need no rules, as the standard defines them by functions."""

from __future__ import annotations

from mmrt.frontends.onnx.building import Value, constant, emit, scalar, size_along
from mmrt.frontends.onnx.model import dtype_of
from mmrt.frontends.onnx.rules import rule


@rule("DFT")
def dft(
    x: Value, length: Value | None = None, along: Value | None = None, *, inverse: int, onesided: int, axis: int = -2
) -> Value:
    return emit("onnx.DFT", x, along or constant(axis), length, inverse=bool(inverse), onesided=bool(onesided))


@rule("STFT")
def stft(
    signal: Value, step: Value, window: Value | None = None, length: Value | None = None, *, onesided: int
) -> Value:
    length = scalar(length) if length else size_along(window, 0) if window else size_along(signal, 1)
    frames = emit("onnx.Frames", signal, length, step)
    if window:
        frames *= emit("onnx.Window", window, length)
    return emit("onnx.DFT", frames, constant(2), inverse=False, onesided=bool(onesided))


@rule("MelWeightMatrix")
def mel_weight_matrix(*inputs: Value, output_datatype: int) -> Value:
    return emit("onnx.MelWeightMatrix", *inputs, dtype=dtype_of(output_datatype))
