"""Reading SavedModels and .meta files: their graph, their tensors and what they say about serving."""

import json
import shutil

import numpy as np
import pytest
from google.protobuf import text_format

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.formats.tensorflow.meta_graph import MESSAGES
from tests.support import assert_same
from tests.support.saved_models import meta_graph, write_bundle, write_saved_model

TENSORS = {"w": np.arange(6, dtype="f4")}
ASSETS = {"vocabulary:0": ("words.txt", b"a\nb\n"), "blank:0": ("blank", b"")}
ENTRIES = TENSORS | {f"assets/{name}": np.frombuffer(content, "u1") for name, content in ASSETS.values()}
SIGNATURES = {
    "serving_default": {
        "inputs": {
            "scalar": {"tensor": "s:0", "dtype": "string", "shape": []},
            "x": {"tensor": "x:0", "dtype": "float32", "shape": [-1, 3]},
        },
        "outputs": {"sparse": {"tensor": None, "dtype": "int64", "shape": None}},
    }
}
SERVING = {
    "assets": {"blank:0": "assets/blank", "vocabulary:0": "assets/words.txt"},
    "init": ["init"],
    "restore": "restore",
    "signatures": SIGNATURES,
}


def graph(name="x"):
    (g := Builder()).input(name, [-1, 3])
    return g.graph


@pytest.fixture
def folder(tmp_path):
    return write_saved_model(tmp_path / "served/10", graph(), TENSORS, SIGNATURES, "restore:0", "init", ASSETS)


def stored(folder):
    return MESSAGES["SavedModel"].FromString((folder / "saved_model.pb").read_bytes())


def store(folder, *metas):
    model = MESSAGES["SavedModel"](saved_model_schema_version=1, meta_graphs=metas)
    (folder / "saved_model.pb").write_bytes(model.SerializeToString())
    return folder


def test_a_saved_model_opens_by_its_folder_its_file_or_its_highest_version(folder):
    write_saved_model(folder.with_name("9"), graph("older"), {}, {})
    folder.with_name("11").mkdir()
    for source in (folder, folder / "saved_model.pb", folder.parent):
        with mmrt.open(source) as package:
            package.verify()
            assert (package.format, package.graph) == ("SavedModel", graph())
            assert json.dumps(package.serving) == json.dumps(SERVING)
            assert_same(package.arrays(), ENTRIES)
        assert package.serving is None


def test_text_gives_the_same_and_may_hold_fields_that_do_not_matter(folder):
    model = stored(folder)
    for asset in (meta := model.meta_graphs[0]).asset_file_def:
        meta.collection_def["saved_model_assets"].any_list.value.add().Pack(asset)
    del meta.asset_file_def[:]
    text = text_format.MessageToString(model, descriptor_pool=model.DESCRIPTOR.file.pool)
    assert "[type.googleapis.com/tensorflow.AssetFileDef]" in text
    text = "# Licence\n" * 99 + text.replace("saver_def {", "object_graph_def { nodes { x: 1 } }\nsaver_def {")
    (folder / "saved_model.pb").unlink()
    (folder / "saved_model.pbtxt").write_text(text, "utf-8-sig", newline="\r\n")
    package = mmrt.open(folder)
    assert (package.graph, package.serving) == (graph(), SERVING)


def test_a_saved_model_may_lack_its_checkpoint_but_not_a_part_of_it(folder):
    (folder / "variables/variables.index").unlink()
    with pytest.raises(errors.NotFoundError, match=r"variables/variables\.index"):
        mmrt.open(folder)
    shutil.rmtree(folder / "variables")
    package = mmrt.open(folder)
    assert package.serving["restore"] is None and not package.has_checksums and "w" not in package


@pytest.mark.parametrize(
    ("tags", "chosen"),
    [(["serve gpu", "serve", "train"], 1), (["train"], 0), (["train", "gpu serve"], 1), (["serve a", "serve b"], None)],
)
def test_the_graph_to_serve_is_chosen_by_its_tags(tmp_path, tags, chosen):
    store(tmp_path, *(meta_graph(graph(f"n{n}"), {}, tags=each.split()) for n, each in enumerate(tags)))
    if chosen is None:
        with pytest.raises(errors.InvalidArgumentError, match=r"\['a', 'serve'\], \['b', 'serve'\]"):
            mmrt.open(tmp_path)
    else:
        assert mmrt.open(tmp_path).graph.node[0].name == f"n{chosen}"


def test_older_initialisers_are_listed(tmp_path):
    meta = meta_graph(graph(), SIGNATURES)
    meta.collection_def["legacy_init_op"].node_list.value.append("legacy")
    serving = mmrt.open(store(tmp_path, meta)).serving
    assert serving["init"] == ["legacy"]
    meta.collection_def["saved_model_main_op"].node_list.value.append("main:0")
    assert mmrt.open(store(tmp_path, meta)).serving["init"] == ["main"]


@pytest.mark.parametrize("name", ["../../secret", "link", "absent"])
def test_an_asset_is_a_file_in_the_models_folder(folder, name):
    (folder.parent / "secret").write_bytes(b"secret")
    (folder / "assets/link").symlink_to(folder.parent / "secret")
    meta = stored(folder).meta_graphs[0]
    meta.asset_file_def[0].filename = name
    with pytest.raises(errors.Error, match="No such file" if name == "absent" else "outside its folder"):
        mmrt.open(store(folder, meta))


def test_a_saved_model_opens_through_a_caches_links(folder, tmp_path):
    (tmp_path / "blobs").mkdir()
    for number, path in enumerate([path for path in folder.rglob("*") if path.is_file()]):
        path.symlink_to(path.rename(tmp_path / f"blobs/{number}"))
    assert_same(mmrt.load(folder), ENTRIES)


@pytest.mark.parametrize("as_text", [False, True])
def test_a_meta_file_needs_its_own_checkpoint(tmp_path, as_text):
    meta = meta_graph(graph(), {}, "restore")
    meta.collection_def["table_initializer"].node_list.value.append("table")
    local = MESSAGES["VariableDef"](initializer_name="count/Assign")
    meta.collection_def["local_variables"].bytes_list.value.append(local.SerializeToString())
    (path := tmp_path / "model-5.meta").write_bytes(str(meta).encode() if as_text else meta.SerializeToString())
    write_bundle(tmp_path / "model-9", TENSORS)
    with pytest.raises(errors.NotFoundError, match=r"needs the checkpoint model-5\.index.*only model-9\.index"):
        mmrt.open(path)
    write_bundle(tmp_path / "model-5", TENSORS)
    package = mmrt.open(path)
    assert (package.format, package.graph, list(package)) == ("MetaGraph", graph(), ["w"])
    assert package.serving == {"assets": {}, "init": ["table", "count/Assign"], "restore": "restore", "signatures": {}}


@pytest.mark.parametrize("name", ["saved_model.pb", "variables/variables.meta"])
def test_random_damage_gives_a_model_or_a_typed_error(folder, rng, name):
    model, path = stored(folder), folder / name
    whole, outcomes = (model if name.endswith(".pb") else model.meta_graphs[0]).SerializeToString(), set()
    for size in range(8, len(whole), 1 if name.endswith(".pb") else len(whole)):
        path.write_bytes(whole[:size])
        with pytest.raises(errors.DataLossError, match="truncated"):
            mmrt.open(path)
    for _ in range(800):
        damaged = bytearray(whole)
        damaged[rng.integers(len(whole))] ^= 1 << rng.integers(8)
        path.write_bytes(damaged)
        try:
            outcomes.add(type(json.dumps(getattr(mmrt.open(path), "serving", None))))
        except errors.Error as error:
            outcomes.add(type(error))
    assert {str, errors.DataLossError} <= outcomes
