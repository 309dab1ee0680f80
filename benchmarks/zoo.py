"""Save models of the kinds that people serve, at their usual sizes, as cases for `benchmarks.corpus` to time.

python -m benchmarks.zoo FOLDER [NAME...]
"""

from __future__ import annotations

import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers

Model = tuple[Callable[[Any], Any], Any, Any]  # a function, whatever holds its variables, and a sample input
RNG = np.random.default_rng(7)


def floats(*shape: int) -> np.ndarray:
    return RNG.standard_normal(shape, np.float32)


def stack(sample: np.ndarray, *parts: Any) -> Model:
    model = keras.Sequential([keras.Input(sample.shape[1:], dtype=sample.dtype.name), *parts])
    return model, model, sample


def lstm(batch: int) -> Model:
    return stack(floats(batch, 200, 80), layers.LSTM(256, return_sequences=True), layers.LSTM(256), layers.Dense(30))


def tagger() -> Model:
    tokens = RNG.integers(1, 5000, (8, 64)) * (np.arange(64) < 50)
    both = layers.Bidirectional(layers.GRU(96, return_sequences=True))
    return stack(tokens, layers.Embedding(5000, 64, mask_zero=True), both, layers.Dense(17, "softmax"))


def encoder() -> Model:
    y = layers.Embedding(8000, 256, mask_zero=True)(x := keras.Input([128], dtype="int64"))
    for _ in range(4):
        y = layers.LayerNormalization()(y + layers.MultiHeadAttention(8, 32)(y, y, use_causal_mask=True))
        y = layers.LayerNormalization()(y + layers.Dense(256)(layers.Dense(1024, "gelu")(y)))
    model = keras.Model(x, y)
    return model, model, RNG.integers(1, 8000, (1, 128))


def greedy_decoder() -> Model:
    """Attends to all that it has said so far, so every step has new shapes."""
    embedding, mix, out = weights = [
        tf.Variable(floats(*shape) / 8) for shape in ((2000, 128), (256, 128), (128, 2000))
    ]

    def decode(token: Any) -> Any:
        said, past = tf.TensorArray(tf.int64, 0, dynamic_size=True), tf.zeros([0, 128])
        for step in tf.range(200):
            tf.autograph.experimental.set_loop_options(shape_invariants=[(past, tf.TensorShape([None, 128]))])
            h = tf.gather(embedding, token)
            past = tf.concat([past, h], 0)
            h = tf.tanh(tf.concat([h, tf.nn.softmax(tf.matmul(h, past, transpose_b=True)) @ past], 1) @ mix)
            token = tf.reshape(tf.argmax(h @ out, -1), tf.shape(token))
            said = said.write(step, token)
        return said.stack()

    return decode, weights, np.int64([5])


def filled_in_place() -> Model:
    def fill(x: Any) -> Any:
        rows = tf.zeros([2000, 256])
        for step in tf.range(2000):
            x = tf.tanh(x * 1.1)
            rows = tf.tensor_scatter_nd_update(rows, [[step]], x)
        return rows

    return fill, [], floats(1, 256)


def collatz() -> Model:
    def steps(start: Any) -> Any:
        n, count = start[0], 0
        while n > 1:
            n, count = n // 2 if n % 2 == 0 else 3 * n + 1, count + 1
        return count

    return steps, [], np.int64([63728127])


def detector() -> Model:
    trunk = [layers.SeparableConv2D(32 << i, 3, 2, "same", activation="relu6") for i in range(4)]
    model, _, sample = stack(floats(1, 320, 320, 3), *trunk, layers.Conv2D(6 * 24, 1), layers.Reshape([-1, 24]))
    anchors = tf.constant(RNG.random((2400, 4), np.float32))

    def detect(image: Any) -> Any:
        raw = model(image) * 3000
        centres, sizes = anchors[:, :2] + raw[..., :2] / 10, anchors[:, 2:] * tf.exp(raw[..., 2:4] / 5) / 4
        boxes, scores = tf.concat([centres - sizes, centres + sizes], -1)[0], tf.sigmoid(raw[0, :, 4:])

        def of_class(score: Any) -> Any:
            likely = score > 0.5
            kept = tf.image.non_max_suppression(tf.boolean_mask(boxes, likely), tf.boolean_mask(score, likely), 10)
            found = tf.gather(tf.boolean_mask(score, likely), kept)
            return tf.pad(found, [[0, 10 - tf.size(found)]])

        return tf.map_fn(of_class, tf.transpose(scores))

    return detect, model, sample


def speech() -> Model:
    convolutions = [layers.Conv1D(192, 5, 2, "same", activation="swish") for _ in range(2)]
    mel = layers.MelSpectrogram(512, 160, 400, num_mel_bins=80)
    return stack(floats(1, 80000), mel, layers.Permute((2, 1)), *convolutions, layers.GRU(192, return_sequences=True))


def generator() -> Model:
    doubling = [layers.Conv2DTranspose(256 >> i, 4, 2, "same", activation="leaky_relu") for i in range(4)]
    return stack(floats(1, 100), layers.Dense(4 * 4 * 256), layers.Reshape([4, 4, 256]), *doubling, layers.Conv2D(3, 3))


def segmenter() -> Model:
    y = x = keras.Input([192, 192, 3])
    skips = []
    for width in (16, 32, 64):
        skips.append(layers.PReLU(shared_axes=[1, 2])(layers.Conv2D(width, 3, padding="same")(y)))
        y = layers.MaxPooling2D()(skips[-1])
    for skip, kind in zip(reversed(skips), ("nearest", "bilinear", "nearest"), strict=True):
        y = layers.Concatenate()([layers.UpSampling2D(interpolation=kind)(y), skip])
        y = layers.BatchNormalization()(layers.Conv2D(skip.shape[-1], 3, padding="same", activation="relu")(y))
    model = keras.Model(x, layers.Conv2D(5, 1, activation="softmax")(y))
    return model, model, floats(1, 192, 192, 3)


def recommender() -> Model:
    x = keras.Input([12], dtype="int64")
    ids = [layers.IntegerLookup(vocabulary=np.arange(1, 3000) * 3)(x[:, i]) for i in range(12)]
    y = layers.Concatenate()([layers.Embedding(3000, 16)(each) for each in ids])
    model = keras.Model(x, layers.Dense(1, "sigmoid")(layers.Dense(128, "relu")(layers.Dense(256, "relu")(y))))
    return model, model, RNG.integers(0, 9000, (256, 12))


def sentiment() -> Model:
    words = [f"word{i}" for i in range(5000)]
    split = layers.TextVectorization(vocabulary=words, output_sequence_length=64)
    model, _, _ = stack(np.zeros((1, 64), int), layers.Embedding(5002, 32), layers.GlobalAveragePooling1D())
    text = np.array([" ".join(RNG.choice(words, 40)).title() + "!" for _ in range(16)], bytes)
    return lambda x: model(split(x)), [model, split], text


MODELS: dict[str, Callable[[], Model]] = {"lstm": lambda: lstm(1), "lstm_batch_32": lambda: lstm(32)}
MODELS |= {make.__name__: make for make in (tagger, encoder, greedy_decoder, filled_in_place, collatz, detector)}
MODELS |= {make.__name__: make for make in (speech, generator, segmenter, recommender, sentiment)}


def save(folder: Path, make: Callable[[], Model]) -> None:
    keras.utils.set_random_seed(7)
    (function, held, sample), archive = make(), keras.export.ExportArchive()
    spec = tf.TensorSpec([None, *sample.shape[1:]], tf.constant(sample).dtype, "x")
    function(tf.constant(sample))  # builds the layers
    for each in tf.nest.flatten(held):
        archive.track(each)
    serve = archive.add_endpoint("serving_default", tf.function(lambda x: {"y": function(x)}, [spec]))
    archive.write_out(folder / "saved_model", verbose=False)
    np.savez(folder / "case.npz", x=sample, y=serve(sample)["y"].numpy())
    case = {"group": "saved_model", "signature": "serving_default", "feeds": {"x": "x"}, "fetches": {"y": "y"}}
    (folder / "case.json").write_text(json.dumps(case))


if __name__ == "__main__":
    for name in sys.argv[2:] or MODELS:
        save(Path(sys.argv[1], name), MODELS[name])
