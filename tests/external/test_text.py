"""Lookup tables, vocabulary files and Keras's text layers against TensorFlow, and damaged image files."""

import shutil

import numpy as np
import pytest

import mmrt
from mmrt import errors
from mmrt.graph.node import Node
from mmrt.ops.registry import create_kernel, find
from tests.support import assert_matches
from tests.support.cases import Draw, codecs

KEYS = {"string": np.array([b"a", b"", b"\xff\0", b"d"], object), "int64": np.int64([5, -1, 2**40, 0])}
VALUES = {**KEYS, "float32": np.float32([0.1, np.nan, -2, 3])}


def assert_same_runs(tf, graph, steps, tmp_path):
    path = tmp_path / "graph.pb"
    path.write_bytes(graph.as_graph_def().SerializeToString())
    with tf.compat.v1.Session(graph=graph) as theirs, mmrt.Session(path) as ours:
        for step in steps:
            want, got = theirs.run(step), ours.run(step.name)
            if want is not None:
                assert_matches(got, want, step.name)


@pytest.mark.parametrize("version", ["", "V2"])
@pytest.mark.parametrize("kind", ["HashTable", "MutableHashTable", "MutableHashTableOfTensors"])
@pytest.mark.parametrize(("key", "value"), [("string", "int64"), ("int64", "string"), ("int64", "float32")])
def test_a_table_goes_through_the_same_states(tf, tmp_path, version, kind, key, value):
    def call(op, **arguments):
        return getattr(tf.raw_ops, op + version)(table_handle=table, **arguments)

    shaped = {"value_shape": [2]} if kind.endswith("Tensors") else {}
    keys, values = KEYS[key], np.stack([VALUES[value], VALUES[value][::-1]], 1) if shaped else VALUES[value]
    with tf.Graph().as_default() as graph:
        table = getattr(tf.raw_ops, kind + version)(key_dtype=key, value_dtype=value, **shaped)
        reads = [call("LookupTableFind", keys=keys.reshape(2, 2), default_value=values[3]), call("LookupTableSize")]
        fill = "InitializeTable" if kind == "HashTable" else "LookupTableInsert"
        changes = [call(op, keys=keys[:1], values=values[:1]) for op in (fill, "LookupTableImport")]
        exported = call("LookupTableExport", Tkeys=key, Tvalues=value)
        steps = [reads[1], changes[0], *reads, changes[1], *reads, *exported]
        if kind != "HashTable":
            steps += [call("LookupTableInsert", keys=keys[[1, 2, 1]], values=values[:3]), *reads]
            steps += [changes[1], *reads]
            if version:
                steps += [call("LookupTableFind", keys=keys, default_value=values)]
                steps += [call("LookupTableRemove", keys=keys[:2]), *reads]
    assert_same_runs(tf, graph, steps, tmp_path)


@pytest.mark.parametrize(
    ("text", "attrs"),
    [
        (b"\xef\xbb\xbfa\r\nb\rc\r\nd", {}),
        (b"a\r\r\n\rb\nc\r", {}),
        (b"a\nb\n\r", {"offset": 7}),
        (b"a\nb\n\nc\n", {"vocab_size": 2}),
        (b"a,1,x\nb, 2\n", {"key_index": 0, "value_index": 1, "delimiter": ",", "offset": 3}),
        (b"a\t1\nb\n", {"key_index": 0, "value_index": 1}),
        (b"a\tx\n", {"key_index": 0, "value_index": 1}),
        (b"a\n\nb\n", {}),
        (b"a\n", {"vocab_size": 2}),
        (b"a\na\n", {}),
        (b"", {}),
    ],
)
@pytest.mark.parametrize("op", ["InitializeTableFromTextFile", "InitializeTableFromTextFileV2"])
def test_a_vocabulary_file_gives_the_same_entries_or_the_same_error(tf, tmp_path, op, text, attrs):
    attrs, types = {"key_index": -2, "value_index": -1, **attrs}, {"key_dtype": "string", "value_dtype": "int64"}
    (tmp_path / "words").write_bytes(text)

    def theirs():
        table = tf.raw_ops.HashTableV2(shared_name=str(tmp_path), **types)
        tf.raw_ops.InitializeTableFromTextFileV2(table_handle=table, filename=str(tmp_path / "words"), **attrs)
        return [x.numpy() for x in tf.raw_ops.LookupTableExportV2(table_handle=table, Tkeys="string", Tvalues="int64")]

    def ours():
        table = find("HashTableV2").factory(
            share=lambda key, create: create(), node_name="t", key_dtype=np.dtype("O"), value_dtype=np.dtype("i8")
        )()
        create_kernel(Node("init", op, (), attrs), assets={b"words": text}.get)(table, np.array(b"words", object))
        return table.export()

    def outcome(read):
        try:
            return dict(zip(*read(), strict=True))
        except (errors.Error, tf.errors.OpError) as error:
            return type(error).__name__

    assert outcome(ours) == outcome(theirs)


@pytest.mark.parametrize("make", [codecs.jpeg, codecs.png, codecs.gif, lambda d: codecs.bmp(d)["contents"]])
def test_a_damaged_image_is_decoded_or_is_an_invalid_argument(make):
    decode, refused = find("DecodeImage").factory(), 0
    for seed in range(20):
        d = Draw(seed)
        data = make(d)
        at = d.rng.integers(len(data))
        for damaged in (data[: len(data) // 2], data[:at] + b"\x07" + data[at + 1 :]):
            try:
                assert decode(np.array(damaged, object)).dtype == np.uint8
            except errors.InvalidArgumentError:
                refused += 1
    assert refused >= 15


@pytest.mark.parametrize(
    "options",
    [
        {"output_sequence_length": 6},
        {"ngrams": 2, "output_mode": "tf_idf"},
        {"split": "character", "output_mode": "multi_hot"},
    ],
)
def test_a_saved_text_model_answers_alike_without_its_vocabulary_file(tf, tmp_path, options):
    (tmp_path / "words").write_bytes(b"the cat\r\nno\r\n")
    texts = np.array([b"The cat, the HAT!", b"", b"the cat", b"no", "café au lait".encode()], object)
    model = tf.Module()
    model.vectorise = tf.keras.layers.TextVectorization(**options)
    model.vectorise.adapt(["the cat sat", "a hat, a café"])
    model.lookup = tf.keras.layers.StringLookup(vocabulary=["no"], num_oov_indices=3)
    words = tf.lookup.TextFileInitializer(str(tmp_path / "words"), tf.string, -2, tf.int64, -1)
    model.table = tf.lookup.StaticVocabularyTable(words, num_oov_buckets=5)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "x")])
    def serve(x):
        return {"vector": model.vectorise(x), "index": model.lookup(x), "line": model.table.lookup(x)}

    model.layer_tables = [model.vectorise._lookup_layer.lookup_table, model.lookup.lookup_table]
    tf.saved_model.save(model, tmp_path / "saved", signatures=serve)
    mmrt.convert(tmp_path / "saved", tmp_path / "model.mmrt")
    (tmp_path / "words").unlink()
    shutil.rmtree(tmp_path / "saved")
    got = mmrt.Session(tmp_path / "model.mmrt").signatures["serving_default"](x=texts)
    for name, want in serve(texts).items():
        assert_matches(got[name], want.numpy(), name)
