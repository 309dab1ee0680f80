"""Time models over tf.Example, over text and with batch norm in training mode, against TensorFlow's Session.

Each model answers many different batches in turn, so that the sizes of its sparse tensors vary as they do in service.
"""

from __future__ import annotations

import argparse
import re
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

import mmrt
from mmrt.text import table

v1, columns = tf.compat.v1, tf.feature_column
rng = np.random.default_rng(0)

Export = Callable[[str], None]  # writes a SavedModel from x to y into a folder

FEATURES = 12  # of each kind in an example
BATCHES = 16  # different ones, which make a round
WORDS = [f"{'abcdefgh'[: number % 8]}{number}" for number in range(2000)]


def example() -> bytes:
    message = tf.train.Example()
    feature = message.features.feature
    for number in range(FEATURES):
        feature[f"number{number}"].float_list.value.append(rng.random())
        feature[f"ids{number}"].int64_list.value.extend(rng.integers(1000, size=rng.integers(4)))
        words = [WORDS[at].encode() for at in rng.integers(len(WORDS), size=rng.integers(1, 4))]
        feature[f"words{number}"].bytes_list.value.extend(words)
        feature[f"weights{number}"].float_list.value.extend(rng.random(len(words)) + 0.1)
    return message.SerializeToString()


def sentence() -> bytes:
    return (" ".join(WORDS[at] for at in rng.integers(len(WORDS), size=rng.integers(5, 40))).title() + "!").encode()


def as_version_1(build: Callable[[Any], Any], dtype: str = "string", shape: Any = (None,)) -> Export:
    def export(folder: str) -> None:
        with tf.Graph().as_default(), v1.Session() as session:
            y = build(x := v1.placeholder(dtype, shape))
            session.run(v1.global_variables_initializer())
            v1.saved_model.simple_save(session, folder, {"x": x}, {"y": y}, v1.tables_initializer())

    return export


def over_examples(make: Callable[[int], list[Any]], layer: Any = v1.feature_column.input_layer) -> Export:
    def build(x: Any) -> Any:
        used = [column for number in range(FEATURES) for column in make(number)]
        return layer(tf.io.parse_example(x, columns.make_parse_example_spec(used)), used)

    return as_version_1(build)


def numbers(n: int) -> Any:
    return columns.numeric_column(f"number{n}")


def ids(n: int) -> Any:
    return columns.categorical_column_with_identity(f"ids{n}", 1000)


def words(n: int) -> Any:
    return columns.categorical_column_with_hash_bucket(f"words{n}", 1000)


def known_words(n: int) -> Any:
    return columns.categorical_column_with_vocabulary_list(f"words{n}", WORDS[:50], num_oov_buckets=3)


def wide(n: int) -> list[Any]:
    buckets = columns.bucketized_column(numbers(n), [0.2, 0.5, 0.8])
    return [buckets, columns.crossed_column([buckets, f"words{n}"], 1000)]


def ngrams(x: Any) -> Any:
    return tf.strings.to_hash_bucket_fast(tf.strings.ngrams(tf.strings.split(x), [1, 2, 3]), 1000).flat_values


def vectorised(**options: Any) -> Export:
    def export(folder: str) -> None:
        model, layer = tf.Module(), tf.keras.layers.TextVectorization(vocabulary=WORDS, **options)
        model.table = layer._lookup_layer.lookup_table
        serve = tf.function(lambda x: {"y": layer(x)}, input_signature=[tf.TensorSpec([None], tf.string, "x")])
        tf.saved_model.save(model, folder, signatures=serve)

    return export


def normalised(x: Any) -> Any:
    for _ in range(4):
        x = tf.nn.conv2d(x, rng.standard_normal((3, 3, 32, 32), np.float32), 1, "SAME")
        scale, offset = rng.random((2, 32), np.float32)
        x = tf.nn.relu(v1.nn.fused_batch_norm(x, scale, offset, is_training=True)[0])
    return x


MODELS: dict[str, tuple[Export, Callable[[], Any], list[int]]] = {
    "numbers": (over_examples(lambda n: [numbers(n)]), example, [1, 32, 512]),
    "embedded ids": (over_examples(lambda n: [columns.embedding_column(ids(n), 16)]), example, [1, 32, 512]),
    "embedded words": (over_examples(lambda n: [columns.embedding_column(words(n), 16)]), example, [1, 32, 512]),
    "weighted words": (
        over_examples(
            lambda n: [columns.embedding_column(columns.weighted_categorical_column(words(n), f"weights{n}"), 16)]
        ),
        example,
        [1, 32, 512],
    ),
    "indicators": (over_examples(lambda n: [columns.indicator_column(known_words(n))]), example, [1, 32, 512]),
    "wide, crossed": (over_examples(wide, v1.feature_column.linear_model), example, [1, 32, 512]),
    "n-grams": (as_version_1(ngrams), sentence, [1, 32, 512]),
    "text to ids": (vectorised(output_sequence_length=32), sentence, [1, 32, 512]),
    "text to bigram counts": (vectorised(ngrams=2, output_mode="count"), sentence, [1, 32, 512]),
    "batch norm": (
        as_version_1(normalised, "float32", (None, 56, 56, 32)),
        lambda: rng.standard_normal((56, 56, 32), np.float32),
        [1, 8],
    ),
}


def seconds_per_run(calls: list[Callable[[Any], Any]], batches: list[Any], rounds: int) -> list[float]:
    """Return each call's mean over the batches of its best time for each. The calls take turns."""
    times = np.empty((rounds, len(calls), len(batches)))
    for turn, which, number in np.ndindex(times.shape):
        start = time.perf_counter()
        calls[which](batches[number])
        times[turn, which, number] = time.perf_counter() - start
    return times.min(0).mean(1).tolist()


def slowest_ops(call: Any, batches: list[Any]) -> str:
    spent = Counter[str]()
    for label, seconds, _, native in (step for batch in batches for step in call.profile(batch)):
        spent["native" if native else re.findall(r"\((\w+)\)$", label)[0]] += seconds / len(batches)
    return " ".join(f"{op}={seconds * 1e6:.0f}" for op, seconds in [("all", spent.total()), *spent.most_common(16)])


def compare(name: str, folder: Path, args: argparse.Namespace) -> Iterator[list[object]]:
    export, draw, sizes = MODELS[name]
    export(saved := str(folder / name))
    mmrt.convert(saved, path := folder / f"{name}.mmrt")
    pool = np.array([draw() for _ in range(2 * max(sizes))], object if isinstance(draw(), bytes) else np.float32)
    config = v1.ConfigProto(intra_op_parallelism_threads=args.threads, inter_op_parallelism_threads=args.threads)
    with tf.Graph().as_default(), v1.Session(config=config) as theirs, mmrt.Session(path, args.threads) as session:
        signature = v1.saved_model.load(theirs, ["serve"], saved).signature_def["serving_default"]
        calls = [
            each.make_callable(signature.outputs["y"].name, [signature.inputs["x"].name]) for each in (session, theirs)
        ]
        for size in sizes:
            batches = [rng.choice(pool, size) for _ in range(BATCHES)]
            np.testing.assert_allclose(*(call(batches[0]) for call in calls), atol=1e-3)
            ours, peers = seconds_per_run(calls, batches, args.rounds)
            notes = slowest_ops(calls[0], batches) if args.profile else ""
            yield [name, size, f"{ours * 1e3:.3f}", f"{peers * 1e3:.3f}", f"{ours / peers:.2f}", notes]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=list(MODELS), help=f"some of {list(MODELS)}")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--profile", action="store_true", help="also list the microseconds of mmrt's slowest ops")
    args = parser.parse_args()
    tf.get_logger().setLevel("ERROR")  # every feature column warns that it is deprecated
    with tempfile.TemporaryDirectory() as folder:
        rows = [row for name in args.models for row in compare(name, Path(folder), args)]
    print(table(["model", "batch", "mmrt ms", "TensorFlow ms", "ratio", ""], rows))


if __name__ == "__main__":
    main()
