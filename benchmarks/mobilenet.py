"""MobileNetV2 with seeded weights, built without TensorFlow."""

from __future__ import annotations

import numpy as np

from benchmarks.builder import Builder

# Per stage: expansion, channels, blocks and the first block's stride (Sandler et al., 2018, table 2).
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


def mobilenet_v2(seed: int = 0) -> Builder:
    """Return a graph from "image", [?, 224, 224, 3], to "logits" and "probabilities", [?, 1000]."""
    g, rng, single = Builder(), np.random.default_rng(seed), {"T": np.float32}

    def weights(*shape: int, fan_in: int) -> np.ndarray:
        return (rng.standard_normal(shape) * (2 / fan_in) ** 0.5).astype(np.float32)

    def layer(x: str, size: int, depth: int, count: int | None, stride: int = 1, linear: bool = False) -> str:
        """A convolution, depthwise where `count` is None, then batch norm and perhaps ReLU6."""
        convolve = g.Conv2D if count else g.DepthwiseConv2dNative
        filters = weights(size, size, depth, count or 1, fan_in=size * size * (depth if count else 1))
        x = convolve(x, filters, strides=[1, stride, stride, 1], padding="SAME", **single)
        scale, variance = rng.uniform(0.7, 1.1, (2, count or depth)).astype(np.float32)
        offset, mean = rng.normal(0, 0.1, (2, count or depth)).astype(np.float32)
        x = g.FusedBatchNorm(x, scale, offset, mean, variance, epsilon=1e-3, is_training=False, **single)
        return x if linear else str(g.Relu6(x, **single))

    x, depth = layer(g.input("image", [-1, 224, 224, 3]), 3, 3, 32, 2), 32
    for expansion, count, blocks, stride in _STAGES:
        for block in range(blocks):
            wide = depth * expansion
            y = layer(x, 1, depth, wide) if expansion > 1 else x
            y = layer(layer(y, 3, wide, None, 1 if block else stride), 1, wide, count, linear=True)
            x, depth = g.AddV2(x, y, **single) if block else y, count
    features = g.Mean(layer(x, 1, depth, 1280), [1, 2], **single)
    scores = g.MatMul(features, weights(1280, 1000, fan_in=1280), **single)
    g.Softmax(g.BiasAdd(scores, weights(1000, fan_in=100), name="logits", **single), name="probabilities", **single)
    return g
