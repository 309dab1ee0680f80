"""TensorFlow reads what we write, and we read what it writes."""

import numpy as np
import pytest

import mmrt
from tests.support import assert_close


@pytest.fixture(scope="module")
def mobilenet(tf, tmp_path_factory):
    """Keras's MobileNetV2, frozen: its path, an input, and TensorFlow's answer."""
    import keras
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    keras.utils.set_random_seed(0)
    model = keras.applications.MobileNetV2(weights=None, classifier_activation=None)
    x = np.random.default_rng(0).random((2, 224, 224, 3), np.float32)
    for layer in model.layers:
        layer.momentum = 0.0  # batch norms take the statistics of `x`, or the activations would vanish
    model(x, training=True)
    traced = tf.function(lambda x: model(x)).get_concrete_function(tf.TensorSpec([None, 224, 224, 3], name="x"))
    path = tmp_path_factory.mktemp("mobilenet") / "frozen.pb"
    path.write_bytes(convert_variables_to_constants_v2(traced).graph.as_graph_def().SerializeToString())
    return path, x, traced(tf.constant(x)).numpy()


def test_tensorflow_runs_our_converted_mobilenet(oracle, mobilenet, tmp_path):
    source, x, want = mobilenet
    package = tmp_path / "model.mmrt"
    assert mmrt.convert(source, package).mapped_bytes > 13e6
    np.save(tmp_path / "x.npy", x)
    oracle(
        "run",
        package,
        "--opt",
        "default",
        "--feed",
        f"x:0={tmp_path}/x.npy",
        "--fetch",
        "Identity:0",
        "--out",
        tmp_path,
    )
    assert want.std() > 0.01
    assert_close(np.load(tmp_path / "0.npy"), want, 2e-4)
    assert_close(mmrt.Session(package).run("Identity:0", {"x:0": x}), want, 2e-4)


def test_tensorflow_reads_our_regions(oracle, tmp_path):
    tensors = {"odd/名": np.arange(3, dtype=np.uint8), "empty": np.zeros(0), "w": np.eye(5)}
    with mmrt.Writer(path := tmp_path / "w.mmrt") as writer:
        regions = {name: writer.add(name, array) for name, array in tensors.items()}
    listed = [line.split() for line in oracle("ls", path).decode().splitlines()]
    assert listed[:-1] == [[str(r.offset), str(r.length), r.name] for r in regions.values() if r.length]
    for name in ("odd/名", "w"):
        assert oracle("cat", path, regions[name].name) == tensors[name].tobytes()


def test_we_read_and_run_what_tensorflow_writes(oracle, tmp_path):
    oracle("write", path := tmp_path / "tf.pbmm")
    arrays, x = mmrt.load(path), np.arange(8, dtype=np.float32).reshape(2, 4)
    assert [array.dtype.char for array in arrays.values()] == list("ffdeilbB?")
    assert all(array.tobytes() == oracle("cat", path, name) for name, array in arrays.items())
    np.save(tmp_path / "x.npy", x)
    oracle("run", path, "--feed", f"x:0={tmp_path}/x.npy", "--fetch", "y:0", "--out", tmp_path)
    assert_close(mmrt.Session(path).run("y", {"x": x}), np.load(tmp_path / "0.npy"))
