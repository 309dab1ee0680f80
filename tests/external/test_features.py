"""Whole models over features, sparse and ragged signatures, and old graphs, against TensorFlow."""

import numpy as np
import pytest

import mmrt
from tests.support import assert_close, assert_matches
from tests.support.examples import message

FEATURES = [
    {"tag": [b"a", b"b"], "w": [1.0, 2.0], "id": [3, 3, 1], "other": [2], "age": [33.0]},
    {"tag": [b"zz"], "w": [0.5], "other": [0, 1], "age": [50.0]},
    {"age": [1.0]},
]
LISTS = [
    {"tag": [[b"a"], [b"b", b"c"]], "id": [[1], [2]], "age": [[1.0], [2.0]]},
    {"tag": [[b"q"]], "id": [[0]], "age": [[3.0]]},
]


def assert_alike(tf, got, want):
    if isinstance(want, tf.SparseTensor | tf.compat.v1.SparseTensorValue):
        for field in ("indices", "values", "dense_shape"):
            assert_matches(getattr(got, field), np.asarray(getattr(want, field)))
    elif hasattr(want, "row_splits"):
        assert_matches(got.row_splits, np.asarray(want.row_splits))
        assert_alike(tf, got.values, want.values)
    else:
        assert_matches(got, np.asarray(want))


def assert_serves_alike(tf, folder, inputs, outputs, feeds):
    """Save the default graph as TensorFlow 1 did, and compare the converted signature's answers."""
    v1 = tf.compat.v1
    with v1.Session() as theirs:
        theirs.run([v1.global_variables_initializer(), v1.tables_initializer()])
        v1.saved_model.simple_save(theirs, str(folder / "saved"), inputs, outputs, v1.tables_initializer())
        wanted = theirs.run(outputs, {inputs[key]: value for key, value in feeds.items()})
    assert not mmrt.convert(folder / "saved", folder / "model.mmrt").missing_ops
    got = mmrt.Session(folder / "model.mmrt").signatures["serving_default"](**feeds)
    for key, want in wanted.items():
        assert_alike(tf, got[key], want)


def test_every_kind_of_feature_column_answers_alike(tf, version_1, tmp_path):
    v1, fc = tf.compat.v1, tf.compat.v1.feature_column
    (tmp_path / "words").write_text("a\nb\n")
    age, hashed = fc.numeric_column("age"), fc.categorical_column_with_hash_bucket("tag", 7)
    ids, others = (fc.categorical_column_with_identity(key, 4) for key in ("id", "other"))
    categories = [
        *(hashed, ids, fc.categorical_column_with_hash_bucket("id", 5, tf.int64)),
        fc.categorical_column_with_vocabulary_list("tag", ["b", "c"]),
        fc.categorical_column_with_vocabulary_file("tag", str(tmp_path / "words"), num_oov_buckets=2),
        fc.weighted_categorical_column(hashed, "w"),
        fc.crossed_column([fc.bucketized_column(age, [20, 40]), "tag", ids], 11),
    ]
    groups = [[age, fc.bucketized_column(age, [20, 40])], fc.shared_embedding_columns([ids, others], 3, "sqrtn")]
    groups += [[fc.indicator_column(each), fc.embedding_column(each, 3, max_norm=1)] for each in categories]
    x, outputs = v1.placeholder(tf.string, [None]), {}
    for number, group in enumerate(groups):
        parsed = tf.io.parse_example(x, fc.make_parse_example_spec(group))
        outputs[f"dense{number}"] = fc.input_layer(parsed, group)
    assert_serves_alike(tf, tmp_path, {"x": x}, outputs, {"x": [*map(message, FEATURES)]})


def test_sequence_columns_answer_alike(tf, version_1, tmp_path):
    from tensorflow.python.feature_column.feature_column_v2 import FeatureTransformationCache

    fc, x = tf.feature_column, tf.compat.v1.placeholder(tf.string, [None])
    columns = [
        fc.sequence_numeric_column("age"),
        fc.indicator_column(fc.sequence_categorical_column_with_identity("id", 4)),
        fc.indicator_column(fc.sequence_categorical_column_with_hash_bucket("tag", 4)),
    ]
    _, parsed, _ = tf.io.parse_sequence_example(x, sequence_features=fc.make_parse_example_spec(columns))
    found = [column.get_sequence_dense_tensor(FeatureTransformationCache(parsed), None) for column in columns]
    outputs = {f"y{number}": y for number, y in enumerate(tf.nest.flatten(found))}
    outputs["embedded"] = tf.nn.safe_embedding_lookup_sparse(tf.eye(4), parsed["id"])
    assert_serves_alike(tf, tmp_path, {"x": x}, outputs, {"x": [message({}, lists) for lists in LISTS]})


def test_a_signature_of_version_1_takes_and_gives_composites(tf, version_1, tmp_path):
    v1 = tf.compat.v1
    inputs = {"s": v1.sparse_placeholder(tf.float32, [None, 4]), "r": v1.ragged.placeholder(tf.string, 2, [])}
    outputs = {"s": tf.sparse.transpose(inputs["s"] * 2.0), "r": tf.strings.length(inputs["r"])}
    feeds = {
        "s": v1.SparseTensorValue(np.int64([[0, 3], [1, 1]]), np.float32([2, 3]), np.int64([2, 4])),
        "r": v1.ragged.constant_value([[[b"a"], []], [[b"bc", b""]]], object),
    }
    assert_serves_alike(tf, tmp_path, inputs, outputs, feeds)


def test_a_signature_of_version_2_takes_and_gives_composites(tf, tmp_path):
    feeds = {"s": tf.sparse.from_dense([[0, 1.0], [2, 0]]), "r": tf.ragged.constant([[["a"], []], [["b c", "d"]]])}

    @tf.function(input_signature=[tf.SparseTensorSpec([None, 2]), tf.RaggedTensorSpec([None] * 3, tf.string)])
    def serve(s, r):
        sums = tf.map_fn(tf.reduce_sum, tf.strings.length(r), fn_output_signature=tf.int32)
        return {"s": tf.sparse.softmax(s), "r": tf.strings.split(r), "sums": sums}

    tf.saved_model.save(tf.Module(), tmp_path / "saved", signatures=serve)
    mmrt.convert(tmp_path / "saved", tmp_path / "model.mmrt")
    got = mmrt.Session(tmp_path / "model.mmrt").signatures["serving_default"](**feeds)
    for key, want in serve(**feeds).items():
        assert_alike(tf, got[key], want)


def test_what_optimize_for_inference_writes_runs(tf, version_1, tmp_path, rng):
    from tensorflow.python.tools.optimize_for_inference_lib import optimize_for_inference

    v1, image = tf.compat.v1, rng.standard_normal((1, 5, 5, 3), np.float32)
    resized = v1.image.resize_bilinear(v1.placeholder(tf.float32, image.shape, "x"), [9, 8])
    padded = tf.pad(resized, [[0, 0], [1, 1], [1, 1], [0, 0]], "REFLECT")
    y = tf.nn.conv2d(padded, rng.standard_normal((3, 3, 3, 4), np.float32), 1, "VALID", name="y")
    optimised = optimize_for_inference(version_1.as_graph_def(), ["x"], ["y"], tf.float32.as_datatype_enum)
    assert "FusedResizeAndPadConv2D" in {node.op for node in optimised.node}
    (tmp_path / "graph.pb").write_bytes(optimised.SerializeToString())
    mmrt.convert(tmp_path / "graph.pb", tmp_path / "model.mmrt")
    with v1.Session() as theirs:
        assert_close(mmrt.Session(tmp_path / "model.mmrt").run("y", {"x": image}), theirs.run(y, {"x:0": image}), 1e-4)


LOSSES = {  # each gives a loss, and what the model predicts besides its logits
    "squares": lambda tf, z, t: (tf.reduce_mean(tf.square(tf.multiply(z, 9.0, "scaled") - t)), ["scaled:0"]),
    "softmax": lambda tf, z, t: (tf.reduce_mean(tf.nn.softmax_cross_entropy_with_logits(t, z)), []),
    "sigmoid": lambda tf, z, t: (tf.compat.v1.losses.sigmoid_cross_entropy(t, z), []),
    "by hand": lambda tf, z, t: (-tf.reduce_sum(t * tf.math.log(tf.nn.softmax(z, name="shares"))), ["shares:0"]),
}


@pytest.mark.parametrize("loss", LOSSES)
def test_a_training_graph_is_guessed_to_give_its_predictions(tf, version_1, tmp_path, loss):
    v1 = tf.compat.v1
    x, labels = v1.placeholder(tf.float32, [None, 4], "x"), v1.placeholder(tf.float32, [None, 3], "labels")
    hidden, mean = x @ v1.get_variable("w", [4, 3]), v1.get_variable("mean", [3], trainable=False)
    update = v1.assign_sub(mean, (mean - tf.reduce_mean(hidden, 0)) * 0.1)
    logits = tf.add(tf.nn.relu(hidden - mean), v1.get_variable("b", [3]), "logits")
    cost, predictions = LOSSES[loss](tf, logits, labels)
    v1.metrics.accuracy(tf.argmax(labels, 1), tf.argmax(logits, 1, name="best"))
    with tf.control_dependencies([update]):
        penalty = tf.add_n([tf.nn.l2_loss(each) for each in v1.trainable_variables()])
        v1.train.AdamOptimizer(v1.placeholder(tf.float32, [], "rate")).minimize(cost + penalty)
    with v1.Session() as theirs:
        theirs.run(v1.global_variables_initializer())
        v1.train.Saver().save(theirs, str(tmp_path / "model"))
        mmrt.convert(tmp_path / "model.meta", tmp_path / "model.mmrt")
        session, feeds = mmrt.Session(tmp_path / "model.mmrt"), {"x:0": np.ones((2, 4), "f")}
        assert {"logits:0", "best:0", *predictions} <= set(session.outputs), session.outputs
        assert len(session.outputs) <= 4 and list(session.inputs) == ["x:0"], session.outputs
        for got, want in zip(session.run(session.outputs, feeds), theirs.run(session.outputs, feeds), strict=True):
            assert_matches(got, want)


def test_the_guess_looks_past_an_input_pipeline(tf, version_1, tmp_path):
    v1, rows = tf.compat.v1, np.ones((2, 4), "f")
    x, labels = v1.data.make_one_shot_iterator(tf.data.Dataset.from_tensors((rows, rows))).get_next()
    y = tf.nn.relu(x @ v1.get_variable("w", [4, 4]), "y")
    v1.train.GradientDescentOptimizer(0.1).minimize(v1.losses.mean_squared_error(labels, y))
    with v1.Session() as theirs:
        theirs.run(v1.global_variables_initializer())
        v1.train.Saver().save(theirs, str(tmp_path / "model"))
        session = mmrt.Session(tmp_path / "model.meta")
        assert session.outputs == ["matmul:0", "y:0"]
        assert_matches(session.run("y", {x.name: rows}), theirs.run(y))
