"""Check mmrt against TensorFlow on the smallest model of each family in keras.applications, with random weights.

Each is exported frozen and as a SavedModel, and converted. An error is a share of the largest logit.
"""

from __future__ import annotations

import argparse
import multiprocessing
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import mmrt
from benchmarks.answers import error_of
from benchmarks.probe import FEED, FETCH

NAMES = """ConvNeXtTiny DenseNet121 EfficientNetB0 EfficientNetV2B0 InceptionResNetV2 InceptionV3 MobileNet MobileNetV2
    MobileNetV3Small NASNetMobile ResNet50 ResNet50V2 VGG16 VGG19 Xception"""
TOLERANCE = 1e-3


def build(name: str) -> tuple[Any, np.ndarray]:
    """Return a model in which every weight counts, and two images that it tells apart."""
    import keras

    from benchmarks.export import RNG, application

    keras.utils.set_random_seed(7)
    model, sample, _ = application(name)
    for weight in model.trainable_weights:
        if weight.ndim == 1:  # biases start at 0, and scales at 1 or next to 0, which would hide a mistake
            weight.assign_add(RNG.normal(0, 0.1, weight.shape))
    # Plain noise looks the same to a deep layer every time, so each image also gets broad patches of its own.
    patches = keras.ops.image.resize(RNG.uniform(0, 200, (4, 3, 3, 3)), sample.shape[1:3])
    images = np.asarray(patches, np.float32) + sample / 5
    model(images, training=True)  # the batch norms take these statistics
    return model, images[:2]


def errors_of(name: str) -> dict[str, float]:
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    model, images = build(name)
    spec = tf.TensorSpec([None, *images.shape[1:]], images.dtype, "x")
    function = tf.function(lambda x: model(x)).get_concrete_function(spec)
    want = function(tf.constant(images)).numpy()
    if not (np.isfinite(want).all() and error_of(want[0], want[1]) > 20 * TOLERANCE):
        raise ValueError("its logits hardly depend on the image, so a comparison would prove nothing")
    with tempfile.TemporaryDirectory() as scratch:
        frozen, saved, package = (Path(scratch, file) for file in ("frozen.pb", "saved", "model.mmrt"))
        frozen.write_bytes(convert_variables_to_constants_v2(function).graph.as_graph_def().SerializeToString())
        model.export(saved, input_signature=[spec], verbose=False)
        mmrt.convert(frozen, package)
        with mmrt.Session(package) as session:
            errors = {"frozen": error_of(session.run(FETCH, {FEED: images}), want)}
        mmrt.convert(saved, package)
        with mmrt.Session(package) as session:
            (got,) = session.signatures["serving_default"](x=images).values()
        return errors | {"SavedModel": error_of(got, want)}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES.split(), help="classes of keras.applications")
    names, failed = parser.parse_args().names, 0
    for name in names:
        try:
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as child:  # TensorFlow keeps its memory
                errors = child.submit(errors_of, name).result()
            matches = max(errors.values()) <= TOLERANCE
            outcome = "  ".join(f"{form} {error:.1e}" for form, error in errors.items())
        except Exception as error:
            matches, outcome = False, f"{type(error).__name__}: {error!s:.300}"
        failed += not matches
        print(f"{name:<18} {'ok    ' if matches else 'FAILED'} {outcome}", flush=True)
    print(f"{len(names) - failed} of {len(names)} match TensorFlow within {TOLERANCE:g}")
    return 1 if failed else 0


if __name__ == "__main__":
    raise SystemExit(main())
