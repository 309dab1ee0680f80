"""Add packages that this version writes to those that every later one must read. It needs the external extra.

python -m tests.stored.write graph saved_model onnx narrow weights

Run it when the format, the prepared graph or the stored programs change. A file that is here already is never replaced.
"""

import sys
import tempfile
from pathlib import Path

import ml_dtypes
import numpy as np

import mmrt
from mmrt.runtime.program_store import PROGRAMS

FOLDER = Path(__file__).parent
METADATA = {"step": "9", "título": "a\nb", "": ""}
NUMPY = "bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float16 float32 float64 complex64 complex128"
FLOAT8 = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu"


def tensors():
    kinds = [*NUMPY.split(), ml_dtypes.bfloat16, *(getattr(ml_dtypes, f"float8_{kind}") for kind in FLOAT8.split())]
    typed = {np.dtype(kind).name: np.float32([[1, 2, 4], [8, 2, 1]]).astype(kind) for kind in kinds}
    odd = {"scalar": np.array(-2.5), "empty": np.ones((0, 3), np.int16), "層/0 é": np.arange(-3, 3).reshape(1, 3, 1, 2)}
    return typed | odd | {"tied": typed["float32"]}


def weights(path, scratch):
    mmrt.save(path, tensors(), METADATA)


def graph(path, scratch):
    """Its weights get each kind of layout: winograd, pixel-packed, phases and panels, in that order."""
    import tensorflow as tf

    with tf.Graph().as_default() as built, tf.compat.v1.Session() as session:
        x = tf.compat.v1.placeholder(tf.float32, [None, 6, 6, 16], "x")
        y = tf.nn.relu(tf.nn.conv2d(x, _random(3, 3, 16, 16), 1, "SAME") + _random(16), "hidden")
        y = tf.nn.conv2d(y, _random(3, 3, 16, 2), 1, "SAME")
        y = tf.nn.conv2d_transpose(y, _random(2, 2, 1, 2), [tf.shape(x)[0], 12, 12, 1], 2)
        tf.nn.softmax(tf.reshape(y, [-1, 144]) @ _random(144, 5), name="y")
        image = _random(2, 6, 6, 16) * 8
        np.savez(path.with_suffix(".npz"), x=image, **session.run({"y": "y:0", "hidden": "hidden:0"}, {x: image}))
    tf.io.write_graph(built, scratch, "frozen.pb", as_text=False)
    mmrt.convert(Path(scratch, "frozen.pb"), path, min_bytes=1000)


def saved_model(path, scratch):
    """A signature that loops over a restored matrix, and counts its rounds in a variable."""
    import tensorflow as tf

    model = tf.Module()
    model.kernel, model.rounds = tf.Variable(_random(6, 6) * 4), tf.Variable(10)

    def serve(x, steps):
        _, y = tf.while_loop(lambda i, y: i < steps, lambda i, y: (i + 1, tf.tanh(y @ model.kernel)), (0, x))
        return {"y": y, "rounds": model.rounds.assign_add(steps)}

    signature = tf.function(serve).get_concrete_function(tf.TensorSpec([None, 6]), tf.TensorSpec([], tf.int32))
    tf.saved_model.save(model, scratch, signature)
    x = _random(2, 6) * 8
    np.savez(path.with_suffix(".npz"), x=x, **signature(tf.constant(x), tf.constant(3)))
    mmrt.convert(scratch, path)


def onnx(path, scratch):
    """A channels-first convolution, a branch with weights of its own, and a recurrent layer."""
    from tests.support.onnx_models import Graph, their_session

    g, taken, other = Graph(), Graph(prefix="then"), Graph(prefix="else")
    x = g.input(_random(2, 4, 6, 6) * 8, ["batch", 4, 6, 6], "x")
    rows = g.Reshape(g.Relu(g.Conv(x, _random(8, 4, 3, 3), _random(8), pads=[1] * 4)), [0, 8, 36])
    sides = {
        "then_branch": taken.graph(taken.MatMul(rows, _random(36, 36))),
        "else_branch": other.graph(other.Neg(rows)),
    }
    chosen = g.If(g.Greater(g.ReduceSum(rows, keepdims=0), np.float32(0)), **sides)
    y = g.GRU(g.Transpose(chosen, perm=[1, 0, 2]), _random(1, 15, 36), _random(1, 15, 5), hidden_size=5)
    source = g.save(y, Path(scratch, "model.onnx"))
    np.savez(path.with_suffix(".npz"), x=g.feeds[x], y=their_session(source).run(None, g.feeds)[0])
    mmrt.convert(source, path)


def narrow_weights():
    """They follow from a formula, which is the same in any NumPy."""

    def levels(*shape):
        return np.arange(np.prod(shape)).reshape(shape) * 7919 % 251

    floats = {"table": np.float32(levels(60, 290) - 125) / 256, "dense": np.float32(levels(20, 290) - 125) / 512}
    return floats | {"integers": np.int8(levels(290, 20) - 125)}


def narrow(path, scratch):
    """A table and a transposed matrix in int16, and a matrix that came as int8. Each has two segments."""
    from tests.support.onnx_models import Graph, their_session

    g = Graph()
    table, dense, integers = (g.constant(array, name) for name, array in narrow_weights().items())
    rows = g.Gather(table, g.input([3, 59, 0], ["length"], "ids"))
    levels, _, zero = g.DynamicQuantizeLinear(g.input(_random(2, 290), ["batch", 290], "x"), outputs=3)
    outputs = [g.Gemm(rows, dense, transB=1), g.Cast(g.MatMulInteger(levels, integers, zero), to=1)]
    source = g.save(outputs, Path(scratch, "model.onnx"))
    rounded, exact = their_session(source).run(None, g.feeds)
    np.savez(path.with_suffix(".npz"), **g.feeds, rounded=rounded, exact=exact)
    mmrt.convert(source, path, precision="int16")


def _random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32) / 8


if __name__ == "__main__":
    for name in sys.argv[1:]:
        path = FOLDER / f"{name}-{mmrt.__version__}{'' if name == 'weights' else f'-{PROGRAMS}'}.mmrt"
        if path.exists():
            sys.exit(f"{path} exists, and must stay as it was written")
        with tempfile.TemporaryDirectory() as scratch:
            {write.__name__: write for write in (weights, graph, saved_model, onnx, narrow)}[name](path, scratch)
