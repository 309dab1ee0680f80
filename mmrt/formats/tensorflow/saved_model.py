"""A SavedModel: saved_model.pb or .pbtxt, with the folders `variables` and `assets` beside it."""

from __future__ import annotations

from mmrt._proto import Message
from mmrt.errors import InvalidArgumentError
from mmrt.formats.opened import Opened
from mmrt.formats.tensorflow.checkpoint import index_beside
from mmrt.formats.tensorflow.messages import parse
from mmrt.formats.tensorflow.meta_graph import MESSAGES, collection, package_of
from mmrt.storage.package import Package

_INIT = "__saved_model_init_op"
_VARIABLES = "variables/variables"


def read(opened: Opened) -> Package:
    meta = _served(parse(opened, MESSAGES["SavedModel"]).meta_graphs, opened.path)
    listed = collection(meta, "saved_model_assets").any_list.value
    assets = meta.asset_file_def or [MESSAGES["AssetFileDef"].FromString(each.value) for each in listed]
    return package_of(opened, "SavedModel", meta, _index(opened, meta), _init(meta), assets)


def _served(graphs: list[Message], path: str) -> Message:
    if not graphs or not all(meta.graph_def.node for meta in graphs):
        raise ValueError("it holds no graph")
    tags = [sorted(set(meta.meta_info_def.tags)) for meta in graphs]
    exact = [meta for meta, own in zip(graphs, tags, strict=True) if own == ["serve"]]
    serving = [meta for meta, own in zip(graphs, tags, strict=True) if "serve" in own]
    for found in (exact[:1], graphs, serving):
        if len(found) == 1:
            return found[0]
    raise InvalidArgumentError(
        f"{path} has graphs with the tags {', '.join(map(str, tags))}, and none of them is the one to serve. "
        "Export it with one graph tagged only 'serve'."
    )


def _index(opened: Opened, meta: Message) -> Opened | None:
    """As in TensorFlow, a model may have a saver and no checkpoint. It may not have a part of one."""
    if not meta.saver_def.restore_op_name:
        return None
    files = (f"{_VARIABLES}.index", f"{_VARIABLES}.data-00000-of-00001")
    return index_beside(opened, _VARIABLES) if any(map(opened.has_sibling, files)) else None


def _init(meta: Message) -> list[str]:
    if _INIT in meta.signature_def:
        return [info.name for info in meta.signature_def[_INIT].outputs.values()]
    main, legacy = (collection(meta, name).node_list.value for name in ("saved_model_main_op", "legacy_init_op"))
    return list(main or legacy)
