"""Models as Keras and TensorFlow save them, converted and compared with their own answers."""

import numpy as np
import pytest

import mmrt
from tests.support import assert_close, assert_matches, is_mapped_from

SEQUENCE, IMAGE, TOKENS = (7, 6), (12, 12, 3), (9,)

# Each gives the shape of an input, and layers to apply in turn. `k` is keras.layers.
STACKS = {
    "lstm": (SEQUENCE, lambda k: [k.LSTM(8, return_sequences=True), k.LSTM(4, go_backwards=True)]),
    "gru": (SEQUENCE, lambda k: [k.Masking(), k.Bidirectional(k.GRU(5, return_sequences=True)), k.SimpleRNN(3)]),
    "conv_lstm": ((3, 6, 6, 2), lambda k: [k.ConvLSTM2D(3, 3, padding="same"), k.GlobalMaxPooling2D()]),
    "time_distributed": ((3, 6, 6, 2), lambda k: [k.TimeDistributed(k.Conv2D(2, 3)), k.Flatten(), k.Dropout(0.5)]),
    "embedding": (TOKENS, lambda k: [k.Embedding(20, 8, mask_zero=True), k.GRU(4), k.Dense(3, "gelu")]),
    "pooled_embedding": (TOKENS, lambda k: [k.Embedding(20, 8, mask_zero=True), k.GlobalAveragePooling1D()]),
    "categories": (TOKENS, lambda k: [k.IntegerLookup(vocabulary=[3, 5, 7]), k.CategoryEncoding(4, "count")]),
    "hashing": (TOKENS, lambda k: [k.Hashing(5), k.CategoryEncoding(5)]),
    "attention": (SEQUENCE, lambda k: [lambda x: k.MultiHeadAttention(2, 4)(x, x, use_causal_mask=True)]),
    "grouped_attention": (SEQUENCE, lambda k: [lambda x: k.GroupQueryAttention(4, 4, 2)(x, x), k.RMSNormalization()]),
    "additive": (SEQUENCE, lambda k: [lambda x: k.AdditiveAttention()([x, x]), k.UnitNormalization()]),
    "sequences": (SEQUENCE, lambda k: [k.Conv1D(4, 2, padding="causal", dilation_rate=2), k.Conv1DTranspose(3, 3, 2)]),
    "decoder": (IMAGE, lambda k: [k.SeparableConv2D(4, 3), k.GroupNormalization(2), k.PReLU(), k.UpSampling2D()]),
    "grouped": (IMAGE, lambda k: [k.Conv2D(6, 3, groups=3), k.BatchNormalization(), k.Conv2DTranspose(2, 3, 2)]),
    "volumes": ((5, 5, 5, 2), lambda k: [k.Conv3D(3, 2), k.AveragePooling3D(2), k.Conv3DTranspose(2, 2)]),
    "pictures": (IMAGE, lambda k: [k.Resizing(9, 14, "bicubic"), k.CenterCrop(8, 8), k.RandomFlip(), k.Rescaling(2)]),
    "spectrogram": ((600,), lambda k: [k.MelSpectrogram(64, 16, num_mel_bins=8)]),
    "bins": (SEQUENCE, lambda k: [k.Normalization(mean=1, variance=4), k.Discretization([-1.0, 0.0, 1.0])]),
}


@pytest.fixture(scope="module")
def keras(tf):
    import keras

    return keras


def converted(source, tmp_path):
    report = mmrt.convert(source, tmp_path / "model.mmrt")
    assert not report.missing_ops
    return mmrt.Session(tmp_path / "model.mmrt")


@pytest.mark.parametrize("name", STACKS)
def test_an_exported_keras_model_gives_its_own_answer(keras, tmp_path, rng, name):
    keras.utils.set_random_seed(1)
    shape, layers = STACKS[name]
    y = x = keras.Input(shape, dtype="int64" if shape == TOKENS else "float32", name="x")
    for layer in layers(keras.layers):
        y = layer(y)
    (model := keras.Model(x, y)).export(tmp_path / "saved", verbose=False)
    serve = converted(tmp_path / "saved", tmp_path).signatures["serving_default"]
    for batch in (1, 3):
        given = rng.integers(0, 9, (batch, *shape)) if shape == TOKENS else rng.standard_normal((batch, *shape), "f")
        (got,), want = serve(x=given).values(), model(given).numpy()
        assert got.dtype == want.dtype
        assert_close(got, want, 2e-4)


@pytest.mark.parametrize(("precision", "error", "share"), [("int16", 1e-3, 0.6), ("int8", 5e-2, 0.35)])
def test_a_keras_model_in_integers_is_near_its_answer_and_smaller(keras, tmp_path, rng, precision, error, share):
    keras.utils.set_random_seed(1)
    k, x = keras.layers, keras.Input([9], dtype="int64", name="x")
    y = k.LayerNormalization()(k.Embedding(4000, 256)(x))
    y = k.Conv1D(256, 3, activation="relu")(y + k.MultiHeadAttention(4, 64)(y, y))
    (model := keras.Model(x, k.Dense(40)(k.LSTM(64)(y)))).export(tmp_path / "saved", verbose=False)
    report = mmrt.convert(tmp_path / "saved", tmp_path / "model.mmrt", precision=precision)
    given = rng.integers(0, 4000, (3, 9))
    (got,), want = mmrt.Session(report.path).signatures["serving_default"](x=given).values(), model(given).numpy()
    assert 1e-5 < np.linalg.norm(got - want) / np.linalg.norm(want) < error
    assert report.file_bytes < share * 4 * model.count_params()


def test_a_keras_model_that_tensorflow_saved_itself_finds_its_variables(tf, keras, tmp_path, rng):
    model = keras.Sequential([keras.Input([4], name="x"), keras.layers.Dense(5, "tanh"), keras.layers.Dense(5)])
    tf.saved_model.save(model, tmp_path / "saved", tf.function(lambda x: model(x), [tf.TensorSpec([None, 4])]))
    x = rng.standard_normal((2, 4), np.float32)
    assert_matches(converted(tmp_path / "saved", tmp_path).signatures["serving_default"](x=x)["output_0"], model(x))


def test_text_goes_in_and_comes_out(tf, keras, tmp_path):
    module = tf.Module()
    module.words = keras.layers.TextVectorization(vocabulary=["the", "cat", "naïve"], output_sequence_length=4)
    module.back = keras.layers.StringLookup(vocabulary=["the", "cat", "naïve"], invert=True, mask_token="")

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string)])
    def serve(text):
        return {"words": module.back(module.words(text)), "same": text}

    tf.saved_model.save(module, tmp_path / "saved", serve)
    text = ["The cat, naïve!", "a dog", ""]
    got, want = converted(tmp_path / "saved", tmp_path).signatures["serving_default"](text=text), serve(text)
    for key in want:
        assert_matches(got[key], want[key])


def test_a_mutable_table_and_a_stateful_model_start_from_their_checkpoint(tf, tmp_path):
    module = tf.Module()
    module.table = tf.lookup.experimental.MutableHashTable(tf.string, tf.int64, -1)
    module.table.insert(["a"], tf.constant([7], tf.int64))
    module.seen = tf.Variable(tf.zeros(3))

    @tf.function(input_signature=[tf.TensorSpec([], tf.string), tf.TensorSpec([], tf.int32)])
    def serve(key, slot):
        found = module.table.lookup(key)
        module.table.insert(key, found + 2)
        module.seen.scatter_nd_add([[slot]], [1.0])
        return {"found": found, "seen": module.seen + 0}

    tf.saved_model.save(module, tmp_path / "saved", serve)
    ours = converted(tmp_path / "saved", tmp_path).signatures["serving_default"]
    for key, slot in [("a", 0), ("b", 2), ("a", 2), ("b", 2)]:
        got, want = ours(key=key, slot=slot), serve(key, slot)
        for name in want:
            assert_matches(got[name], want[name])


def test_a_training_checkpoint_runs_its_forward_pass(tf, version_1, tmp_path, rng):
    v1, given = tf.compat.v1, rng.standard_normal((4, 60), np.float32)
    with v1.Session() as theirs:
        x, training = v1.placeholder(tf.float32, [None, 60], "x"), v1.placeholder_with_default(False, [], "training")
        w = tf.convert_to_tensor(v1.get_variable("w", [60, 90], partitioner=v1.fixed_size_partitioner(3)))
        mean = v1.get_variable("mean", [90], trainable=False, use_resource=False)

        def update():
            with tf.control_dependencies([v1.assign(mean, tf.reduce_mean(x @ w, 0))]):
                return x @ w

        y = tf.identity(tf.cond(training, update, lambda: x @ w - mean), "y")
        step = v1.train.AdamOptimizer().minimize(tf.reduce_sum(y**2))
        theirs.run(v1.global_variables_initializer())
        theirs.run(step, {x: given, training: True})
        v1.train.Saver().save(theirs, str(tmp_path / "model"))
        mmrt.convert(tmp_path / "model.meta", tmp_path / "whole.mmrt")
        mmrt.convert(tmp_path / "model.meta", tmp_path / "pruned.mmrt", outputs=["y"])
        assert sorted(mmrt.open(tmp_path / "pruned.mmrt")) == ["mean", "w"]
        ours = [mmrt.Session(tmp_path / name) for name in ("whole.mmrt", "pruned.mmrt", "model.meta")]
        for feeds in ({"x:0": given}, {"x:0": given * 2, "training:0": True}, {"x:0": given}):
            want = theirs.run(y, feeds)
            for session in ours:
                assert_close(session.run("y", feeds), want, 1e-4)


def test_the_counter_counts_and_resets_separately_in_each_session(shared, tmp_path):
    first = converted(shared / "corpus/files/savedmodel/counter", tmp_path).signatures
    second = mmrt.Session(tmp_path / "model.mmrt").signatures
    calls = [
        (first["get_counter"](), 0),
        (first["incr_counter"](), 1),
        (first["incr_counter_by"](delta=3.0), 4),
        (second["incr_counter"](), 1),
        (first["get_counter"](), 4),
        (first["reset_counter"](), 0),
        (second["get_counter"](), 1),
    ]
    assert [got for got, _ in calls] == [{"output": want} for _, want in calls]


def test_the_public_checkpoints_and_saved_models_give_tensorflows_answers(tf, shared, tmp_path, rng):
    v1, files = tf.compat.v1, shared / "corpus/files"
    for meta, feed, shape, fetch in [
        ("mlnet_cifar/model.ckpt", "Input:0", (1, 32, 32, 3), "Output:0"),
        ("tf2onnx_regression/model", "X:0", (1,), "pred:0"),
        ("fsrcnn_x2_small/fsrcnn_ckpt", "IteratorGetNext:0", (1, 8, 8, 1), "NHWC_output:0"),
    ]:
        mmrt.convert(prefix := f"{files}/checkpoint/{meta}.meta", path := tmp_path / "model.mmrt")
        feeds, session = {feed: rng.random(shape, np.float32)}, mmrt.Session(path)
        with tf.Graph().as_default(), v1.Session() as theirs:
            v1.train.import_meta_graph(prefix, clear_devices=True).restore(theirs, prefix.removesuffix(".meta"))
            assert_close(session.run(fetch, feeds), theirs.run(fetch, feeds), 2e-4)
        assert all(is_mapped_from(array, path) for array in mmrt.load(path).values())
    for name in ("mlnet_model_string_test", "mlnet_model_types_test"):
        ours = converted(folder := files / "savedmodel" / name, tmp_path)
        feeds = {
            name: np.full([abs(n) for n in shape or [1]], 1 if dtype.itemsize else b"a b", dtype.numpy)
            for name, (dtype, shape) in ours.inputs.items()
        }
        with tf.Graph().as_default(), v1.Session() as theirs:
            v1.saved_model.load(theirs, ["serve"], str(folder))
            for got, want in zip(ours.run(ours.outputs, feeds), theirs.run(ours.outputs, feeds), strict=True):
                assert_matches(got, want)
