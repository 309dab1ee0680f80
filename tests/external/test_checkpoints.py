"""Checkpoints and SavedModels that TensorFlow wrote, against its own readers."""

import shutil

import numpy as np
import pytest
from google.protobuf import text_format

import mmrt
from mmrt import errors
from mmrt.formats.bundle import array_of
from tests.support import assert_same, flip_bit
from tests.support.saved_models import write_bundle

DTYPES = "bool int8 uint8 int16 uint16 int32 uint32 int64 uint64 half bfloat16 float32 float64 complex64 complex128"
WORDS = np.array([[b"", b"a\0"], [b"\xff" * 300, b"z"]], object)


def assert_reads_as_tensorflow(tf, source, prefix):
    reader, package = tf.train.load_checkpoint(str(prefix)), mmrt.open(source)
    package.verify()
    names = [name for name in package if not name.startswith("assets/")]
    assert sorted(names) == sorted(reader.get_variable_to_shape_map())
    for name in names:
        got, want = array_of(package[name]), reader.get_tensor(name)
        if got.dtype.hasobject:
            assert got.tolist() == (want if isinstance(want, bytes) else want.tolist())
        else:
            assert_same({name: got}, {name: np.asarray(want)})


def test_every_dtype_in_an_index_of_many_blocks(tf, tmp_path, rng):
    tensors = {name: tf.cast(rng.uniform(0, 99, (3, 1)), name) for name in DTYPES.split()}
    tensors |= {"words": WORDS, "word": b"one", "no words": tf.zeros([0], tf.string), "none": tf.zeros([2, 0])}
    tensors |= {f"{number}/{'é' * 200}": np.float32(number) for number in range(1500)}
    prefix = str(tmp_path / "model")
    tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=list(tensors), shape_and_slices=[""] * len(tensors), tensors=list(tensors.values())
    )
    assert_reads_as_tensorflow(tf, prefix, prefix)


def test_a_checkpoint_of_only_empty_tensors(tf, tmp_path):
    tf.raw_ops.SaveV2(prefix=str(tmp_path / "m"), tensor_names=["e"], shape_and_slices=[""], tensors=[tf.zeros([0])])
    assert_reads_as_tensorflow(tf, tmp_path, tmp_path / "m")


@pytest.mark.parametrize("sharded", [False, True])
def test_partitioned_variables_on_several_devices(tf, tmp_path, sharded):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session(config=v1.ConfigProto(device_count={"CPU": 2})) as session:
        for number, (shape, axis) in enumerate([([130], 0), ([3, 20_000], 1), ([70, 2, 3], 0), ([2, 9, 3], 1)]):
            with tf.device(f"/cpu:{number % 2}"):
                v1.get_variable(f"v{number}", shape, partitioner=v1.fixed_size_partitioner(3, axis))
        session.run(v1.global_variables_initializer())
        prefix = v1.train.Saver(sharded=sharded).save(session, str(tmp_path / "model"), 7)
    assert len(list(tmp_path.glob("*.data-*"))) == 1 + sharded
    for source in (tmp_path, f"{prefix}.meta"):
        assert_reads_as_tensorflow(tf, source, prefix)


def test_slices_of_whole_axes_and_slices_that_a_size_limit_cut(tf, tmp_path, rng):
    whole, prefix = rng.standard_normal((40, 50), "f4"), str(tmp_path / "axes")
    specs, halves = ["40 50 -:0,20", "40 50 -:20,30"], [whole[:, :20], whole[:, 20:]]
    tf.raw_ops.SaveV2(prefix=prefix, tensor_names=["w", "w"], shape_and_slices=specs, tensors=halves)
    assert_same(mmrt.load(prefix), {"w": whole})
    options = tf.train.CheckpointOptions(experimental_sharding_callback=tf.train.experimental.MaxShardSizePolicy(3000))
    prefix = tf.train.Checkpoint(w=tf.Variable(whole)).write(str(tmp_path / "cut"), options)
    assert len(list(tmp_path.glob("cut.data-*"))) > 2
    assert_reads_as_tensorflow(tf, prefix, prefix)


def test_an_iterator_is_kept_as_bytes_and_checked(tf, tmp_path):
    prefix = tf.train.Checkpoint(data=iter(tf.data.Dataset.range(9).shuffle(4))).write(str(tmp_path / "model"))
    package = mmrt.open(prefix)
    package.verify()
    [(name, state)] = [item for item in package.items() if item[1].quantization["type"] == "variant"]
    assert mmrt.load(prefix)[name].dtype == np.uint8
    flip_bit(tmp_path / "model.data-00000-of-00001", state.offset + state.nbytes // 2)
    with pytest.raises(errors.DataLossError, match="ITERATOR"):
        mmrt.open(prefix).verify()


def test_a_checkpoint_of_version_1_is_refused(tf, tmp_path):
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        session.run(v1.get_variable("w", [300, 300]).initializer)
        prefix = v1.train.Saver(write_version=1).save(session, str(tmp_path / "model.ckpt"))
    for source in (prefix, tmp_path, f"{prefix}.meta"):
        with pytest.raises(errors.UnimplementedError, match="version 1"):
            mmrt.open(source)


@pytest.mark.parametrize("options", [{"shards": 3}, {"compress": True}, {"order": "big"}], ids=str)
def test_tensorflow_reads_what_our_tests_write(tf, tmp_path, options):
    tensors = {"w": np.arange(6.0), "c": np.complex64([1j]), "words": WORDS, "flag": np.array(True)}
    assert_reads_as_tensorflow(tf, prefix := write_bundle(tmp_path / "model", tensors, **options), prefix)


@pytest.mark.parametrize("name", ["model.keras", "model.h5", "model.weights.h5"])
def test_a_keras_file_is_told_to_be_exported(tf, tmp_path, name):
    model = tf.keras.Sequential([tf.keras.Input([2]), tf.keras.layers.Dense(1)])
    (model.save_weights if "weights" in name else model.save)(tmp_path / name)
    with pytest.raises(errors.UnimplementedError, match=r"model\.export"):
        mmrt.open(tmp_path / name)


def test_a_saved_model_of_version_2(tf, tmp_path):
    (tmp_path / "words.txt").write_text("a\nb\n")
    module = tf.Module()
    module.w = tf.Variable([1.0, 2.0])
    words = tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1)
    module.table = tf.lookup.StaticHashTable(words, -1)

    three = tf.constant(3.0)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.string), tf.TensorSpec([], tf.float32)])
    def serve(word, scale=three):
        return {"id": module.table.lookup(word), "w": module.w * scale}

    module.serve = serve
    tf.saved_model.save(module, tmp_path / "model", {"serving_default": serve})
    assert_reads_as_tensorflow(tf, tmp_path / "model", tmp_path / "model/variables/variables")
    package = mmrt.open(tmp_path / "model")
    serving, nodes = package.serving, {node.name for node in package.graph.node}
    assert bytes(package["assets/words.txt"]) == b"a\nb\n" and set(serving["assets"].values()) == {"assets/words.txt"}
    assert len(serving["init"]) == 1 and {serving["restore"], *serving["init"]} <= nodes
    inputs = serving["signatures"]["serving_default"]["inputs"]
    assert inputs["word"] == {"tensor": "serving_default_word:0", "dtype": "string", "shape": [-1]}
    got = mmrt.Session(tmp_path / "model").signatures["serving_default"](word=["b", "c"])
    assert (got["id"].tolist(), got["w"].tolist()) == ([1, -1], [3, 6])


def test_the_public_checkpoints(tf, shared):
    indexes = sorted((shared / "corpus/files/checkpoint").glob("*/*.index"))
    assert indexes
    for index in indexes:
        for source in (index.parent, index.with_suffix(".meta")):
            assert_reads_as_tensorflow(tf, source, index.with_suffix(""))


def test_the_public_saved_models_in_binary_and_as_text(tf, shared, tmp_path):
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel

    files = sorted((shared / "corpus").rglob("saved_model.pb"))
    assert files
    for number, file in enumerate(files):
        model, package = SavedModel.FromString(file.read_bytes()), mmrt.open(file.parent)
        meta = model.meta_graphs[0]
        assert type(meta.graph_def).FromString(package.graph.SerializeToString()) == meta.graph_def
        for name, signature in package.serving["signatures"].items():
            for side, tensors in signature.items():
                want = {key: info.name for key, info in getattr(meta.signature_def[name], side).items()}
                assert {key: info["tensor"] for key, info in tensors.items()} == want
        if (file.parent / "variables").exists():
            assert_reads_as_tensorflow(tf, file.parent, file.parent / "variables/variables")
        if file.stat().st_size < 62_000:
            folder = shutil.copytree(file.parent, tmp_path / str(number), ignore=shutil.ignore_patterns("*.pb"))
            folder.chmod(0o700)
            (folder / "saved_model.pbtxt").write_text(text_format.MessageToString(model))
            text = mmrt.open(folder)
            assert (text.graph, text.serving) == (package.graph, package.serving)
