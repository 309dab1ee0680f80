"""Freeze a benchmark model with TensorFlow, and export it for each peer.

python -m benchmarks.export FOLDER NAME [SIZES]...

NAME is mlp, minilm or a class of keras.applications. Every graph reads "x:0" and gives "Identity:0". Each of SIZES,
such as 8 or 1x256, adds the case NAME@SIZES, whose input has those leading sizes.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file
from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

from benchmarks.probe import FEED, save_case

Model = tuple[Callable[[Any], Any], np.ndarray, int]  # the function, a sample input, and how many of its axes vary
RNG = np.random.default_rng(7)


def mlp() -> Model:
    layers = [keras.layers.Dense(256, "relu", bias_initializer="normal") for _ in range(2)]
    model = keras.Sequential([keras.Input([64]), *layers, keras.layers.Dense(8, "softmax", use_bias=False)])
    return model, RNG.random((1, 64), np.float32), 1


class MiniLM:
    """all-MiniLM-L6-v2 with its published weights: six BERT layers, then the mean over tokens."""

    WIDTH, HEADS = 384, 12

    def __init__(self) -> None:
        self.weights = load_file(hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", "model.safetensors"))

    def linear(self, name: str, x: Any) -> Any:
        return tf.nn.bias_add(tf.matmul(x, self.weights[f"{name}.weight"].T), self.weights[f"{name}.bias"])

    def normalise(self, name: str, x: Any) -> Any:
        gain, bias = self.weights[f"{name}.LayerNorm.weight"], self.weights[f"{name}.LayerNorm.bias"]
        return tf.nn.batch_normalization(x, *tf.nn.moments(x, [-1], keepdims=True), bias, gain, 1e-12)

    def attend(self, name: str, x: Any, sizes: Any) -> Any:
        def heads(part: str) -> Any:
            split = tf.reshape(self.linear(f"{name}.{part}", x), [sizes[0], sizes[1], self.HEADS, -1])
            return tf.transpose(split, (0, 2, 1, 3))

        scores = tf.matmul(heads("query"), heads("key"), transpose_b=True) * (self.HEADS / self.WIDTH) ** 0.5
        return tf.reshape(tf.transpose(tf.matmul(tf.nn.softmax(scores), heads("value")), (0, 2, 1, 3)), tf.shape(x))

    def __call__(self, ids: Any) -> Any:
        sizes = tf.shape(ids)
        word, position, kind = (
            tf.constant(self.weights[f"embeddings.{table}_embeddings.weight"])
            for table in ("word", "position", "token_type")
        )
        x = self.normalise("embeddings", tf.gather(word, ids) + (position[: sizes[1]] + kind[0]))
        x = tf.reshape(x, (-1, self.WIDTH))
        for number in range(6):
            layer = f"encoder.layer.{number}"
            attended = self.linear(f"{layer}.attention.output.dense", self.attend(f"{layer}.attention.self", x, sizes))
            x = self.normalise(f"{layer}.attention.output", x + attended)
            hidden = self.linear(f"{layer}.intermediate.dense", x)
            hidden = hidden * 0.5 * (tf.math.erf(hidden * 0.5**0.5) + 1)  # the form that TFLite knows as GELU
            x = self.normalise(f"{layer}.output", x + self.linear(f"{layer}.output.dense", hidden))
        return tf.reduce_mean(tf.reshape(x, [sizes[0], sizes[1], self.WIDTH]), [1])


def application(name: str) -> Model:
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    images = RNG.uniform(0, 255, [4, *(size or 224 for size in model.input_shape[1:])]).astype(np.float32)
    # Untrained, a deep net's activations vanish or explode. Batch norms that remember one real batch prevent it.
    for norm in model._flatten_layers():
        if isinstance(norm, keras.layers.BatchNormalization):
            norm.momentum = 0.0
    model(images, training=True)
    return model, images[:1], 1


def export(folder: Path, name: str, variants: list[str]) -> None:
    keras.utils.set_random_seed(7)
    if name == "minilm":
        model, x, open_axes = MiniLM(), RNG.integers(1000, 20_000, (1, 64), np.int32), 2
    else:
        model, x, open_axes = mlp() if name == "mlp" else application(name)

    def traced(shape: list[int | None]) -> Any:
        # A new function each time, as one that was traced with open sizes would be used again for fixed ones.
        return tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec(shape, x.dtype, "x"))

    stem = folder / name
    graph = convert_variables_to_constants_v2(traced([None] * open_axes + [*x.shape[open_axes:]])).graph.as_graph_def()
    stem.with_suffix(".pb").write_bytes(graph.SerializeToString())
    import tf2onnx

    onnx_path = str(stem.with_suffix(".onnx"))
    tf2onnx.convert.from_graph_def(
        graph, input_names=["x:0"], output_names=["Identity:0"], opset=17, output_path=onnx_path
    )
    cases = {name: x}
    for variant in variants:
        sizes = [int(size) for size in variant.split("x")]
        cases[f"{name}@{variant}"] = RNG.choice(x.ravel(), (*sizes, *x.shape[len(sizes) :]))
    for case, feed in cases.items():  # LiteRT is given a model of each fixed shape, on which it is fastest
        fixed, stem = traced(list(feed.shape)), folder / case
        stem.with_suffix(".tflite").write_bytes(tf.lite.TFLiteConverter.from_concrete_functions([fixed]).convert())
        save_case(stem, [{FEED: feed}], fixed(tf.constant(feed)))  # last, so it marks a whole export


if __name__ == "__main__":
    export(Path(sys.argv[1]), sys.argv[2], sys.argv[3:])
