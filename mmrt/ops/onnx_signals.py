"""ONNX's ops on signals. A signal's last axis holds a real number, or the two parts of a complex one."""

from __future__ import annotations

from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.ops.common import axis_of, count_of, narrow, padded, widen
from mmrt.ops.movement import FIRST
from mmrt.ops.registry import plain_op, require


@plain_op("onnx.DFT")
def dft(x: Array, axis: Array, length: Array | None = None, *, inverse: bool, onesided: bool) -> Array:
    require(x.ndim >= 2 and x.shape[-1] in (1, 2), f"a signal's last size must be 1 or 2, but it has {list(x.shape)}")
    at, parts, size = axis_of(axis, x.ndim), widen(x), None if length is None else length.item()
    require(at < x.ndim - 1, "it cannot transform along the axis of real and imaginary parts")
    require(size is None or size > 0, f"its length, {size}, must be positive")
    require(not onesided or x.shape[-1] == 1 + inverse, "one side is the spectrum of a real signal")
    pairs = np.result_type(parts, np.complex64)
    signal = (parts if x.shape[-1] == 1 else np.ascontiguousarray(parts).view(pairs))[..., 0]
    if onesided and inverse:
        return narrow(np.fft.irfft(signal, size, at)[..., None], x)
    spectrum = np.fft.ifft(signal, size, at) if inverse else _spectrum(signal, size or x.shape[at], at, onesided)
    return narrow(np.ascontiguousarray(spectrum, pairs)[..., None].view(parts.dtype), x)


def _spectrum(signal: Array, size: int, axis: int, onesided: bool) -> Array:
    transform = np.fft.rfft if onesided else np.fft.fft
    if size & (size - 1):
        return _off_the_real_axis(transform(signal, size, axis), axis)
    # NumPy keeps to float32, and does several signals at once, only if it scales them and need not pad them.
    widths = [(0, max(size - signal.shape[axis], 0) if each == axis else 0) for each in range(signal.ndim)]
    spectrum = transform(padded(signal, widths), size, axis, "forward")
    spectrum *= size
    return spectrum


def _off_the_real_axis(spectrum: Array, axis: int) -> Array:
    """Unless a signal is silent, replace each imaginary part of 0 by the least positive number.

    The formula that torch exports for a phase gives -pi for a negative real number, where torch itself gives +pi, and
    NaN for 0. Vocoders get by on ONNX Runtime, which leaves rounding errors there unless the length is a power of two.
    """
    np.copyto(spectrum.imag, np.finfo(np.float32).tiny, where=(spectrum.imag == 0) & spectrum.any(axis, keepdims=True))
    return spectrum


@plain_op("onnx.Frames")
def frames(signal: Array, length: Array, step: Array) -> Array:
    """Cut [batch, samples, parts] into [batch, frames, length, parts]. ONNX Runtime lets a real signal have rank 2."""
    size, hop = length.item(), step.item()
    require(signal.ndim in (2, 3), f"its signal must have rank 3, but has shape {list(signal.shape)}")
    require(0 < size <= signal.shape[1] and hop > 0, f"{signal.shape[1]} samples have no frames of {size}, {hop} apart")
    parts = signal if signal.ndim == 3 else signal[..., None]
    return np.lib.stride_tricks.sliding_window_view(parts, size, 1)[:, ::hop].swapaxes(2, 3)


@plain_op("onnx.Window", view_inputs=FIRST)
def window(weights: Array, length: Array) -> Array:
    """Give a window the shape in which it multiplies frames."""
    require(weights.shape == (length.item(),), f"its window has shape {list(weights.shape)}, for frames of {length}")
    return weights.reshape((length.item(), 1))


@plain_op("onnx.MelWeightMatrix", returns="dtype")
def mel_weight_matrix(
    bands: Array, dft_length: Array, sample_rate: Array, low: Array, high: Array, *, dtype: np.dtype[Any]
) -> Array:
    """Each band is a triangle whose three corners lie on whole bins."""
    count, length, rate = count_of(bands, "num_mel_bins"), count_of(dft_length, "dft_length"), sample_rate.item()
    hertz, bins = np.array([low.item(), high.item()], float), np.arange(length // 2 + 1)[:, None]
    edges = np.floor((length + 1) * hertz / rate)
    require(np.all((edges >= 0) & (edges < len(bins))), f"the edges {hertz.tolist()} lie outside the spectrum")
    lowest, highest = 2595 * np.log10(1 + hertz / 700)
    mels = np.linspace(lowest, highest, count + 2, endpoint=False)
    corners = np.floor((length + 1) * 700 * (10 ** (mels / 2595) - 1) / rate)
    left, peak, right = corners[:-2], corners[1:-1], corners[2:]
    rising, falling = (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    return np.where(bins == peak, 1, np.minimum(rising, falling).clip(0)).astype(dtype)
