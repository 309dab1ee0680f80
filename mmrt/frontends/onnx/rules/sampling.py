"""Random numbers. The standard leaves the generator open, so a seed repeats mmrt's own numbers and no other's."""

from __future__ import annotations

import struct

from mmrt.dtypes import DType
from mmrt.frontends.onnx.building import FLOAT32, FLOAT64, INT64, Value, cast, constant, emit, shape_of
from mmrt.frontends.onnx.model import dtype_of
from mmrt.frontends.onnx.rules import rule


def _seeds(seed: float | None) -> dict[str, int]:
    """The ops take two seeds of 0 for none, but ONNX's 0 is a seed like any other."""
    return {} if seed is None else {"seed": int.from_bytes(struct.pack("<f", seed), "little"), "seed2": 1}


def _drawn(op: str, shape: Value, dtype: DType, scale: float, shift: float, seed: float | None) -> Value:
    x = emit(op, shape, dtype=FLOAT64 if dtype is FLOAT64 else FLOAT32, **_seeds(seed))
    x = x if scale == 1 else x * scale
    return cast(x + shift if shift else x, dtype)


def _dtype(like: Value, dtype: int | None) -> DType:
    return like.dtype if dtype is None else dtype_of(dtype)


@rule("RandomNormal")
def normal(*, shape: tuple[int, ...], dtype: int, mean: float, scale: float, seed: float | None = None) -> Value:
    return _drawn("RandomStandardNormal", constant(shape), dtype_of(dtype), scale, mean, seed)


@rule("RandomNormalLike")
def normal_like(x: Value, *, mean: float, scale: float, dtype: int | None = None, seed: float | None = None) -> Value:
    return _drawn("RandomStandardNormal", shape_of(x), _dtype(x, dtype), scale, mean, seed)


@rule("RandomUniform")
def uniform(*, shape: tuple[int, ...], dtype: int, low: float, high: float, seed: float | None = None) -> Value:
    return _drawn("RandomUniform", constant(shape), dtype_of(dtype), high - low, low, seed)


@rule("RandomUniformLike")
def uniform_like(x: Value, *, low: float, high: float, dtype: int | None = None, seed: float | None = None) -> Value:
    return _drawn("RandomUniform", shape_of(x), _dtype(x, dtype), high - low, low, seed)


@rule("Bernoulli")
def bernoulli(chance: Value, *, dtype: int | None = None, seed: float | None = None) -> Value:
    """The standard's function for it gives 1 with the opposite chance to the one that its text says."""
    drawn = _drawn("RandomUniform", shape_of(chance), FLOAT64, 1, 0, seed)
    return cast(emit("Less", drawn, cast(chance, FLOAT64)), _dtype(chance, dtype))


@rule("Multinomial")
def multinomial(logits: Value, *, dtype: int, sample_size: int, seed: float | None = None) -> Value:
    return cast(emit("Multinomial", logits, constant(sample_size), output_dtype=INT64, **_seeds(seed)), dtype_of(dtype))
