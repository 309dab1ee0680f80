"""A MetaGraphDef: a graph, and how to restore, initialise and call it. On its own it is a checkpoint's `.meta`.

Its package's `serving` holds, as JSON could:

    signatures  {name: {"inputs": {key: {"tensor", "dtype", "shape"}}, "outputs": the same}}. A composite value has no
                tensor. If its "kind" is "sparse" or "ragged", it has "parts", each described in the same way.
    restore     the node that restores the variables, or None if there is no saver or no checkpoint
    init        the nodes to run once after that
    assets      {tensor to feed: the entry that holds its file}
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from mmrt import dtypes
from mmrt._proto import Message, message_classes
from mmrt.formats.listed import ListedPackage, placed
from mmrt.formats.opened import Opened
from mmrt.formats.tensorflow.checkpoint import Bundle, index_beside, prefix_of
from mmrt.formats.tensorflow.messages import parse
from mmrt.formats.tensorflow.schema import REFERENCE, GraphDef
from mmrt.formats.tensorflow.tensors import check_size
from mmrt.storage.package import Package

_SPECS = {
    **dict(enumerate(("SPARSE_TENSOR", "INDEXED_SLICES", "RAGGED_TENSOR", "TENSOR_ARRAY", "DATA_DATASET"), 1)),
    **dict(enumerate(("DATA_ITERATOR", "OPTIONAL", "PER_REPLICA", "VARIABLE", "ROW_PARTITION"), 6)),
    **dict(enumerate(("REGISTERED_TYPE", "EXTENSION_TYPE"), 12)),
}
_PORT = re.compile(r":[0-9]+$")
_KINDS = {"SPARSE_TENSOR": "sparse", "RAGGED_TENSOR": "ragged"}

MESSAGES = message_classes(
    {
        "SavedModel": "1:saved_model_schema_version:int64 2:meta_graphs:MetaGraphDef*",
        "MetaGraphDef": """1:meta_info_def:MetaInfoDef 2:graph_def:GraphDef 3:saver_def:SaverDef
            4:collection_def:string>CollectionDef 5:signature_def:string>SignatureDef 6:asset_file_def:AssetFileDef*""",
        "MetaInfoDef": "4:tags:string*",
        "SaverDef": "3:restore_op_name:string",
        "CollectionDef": "1:node_list:NodeList 2:bytes_list:BytesList 5:any_list:AnyList",
        "NodeList": "1:value:string*",
        "BytesList": "1:value:bytes*",
        "AnyList": "1:value:Any*",
        "SignatureDef": "1:inputs:string>TensorInfo 2:outputs:string>TensorInfo",
        "TensorInfo": """1:name:string 2:dtype:DataType 3:tensor_shape:TensorShapeProto 4:coo_sparse:CooSparse
            5:composite_tensor:CompositeTensor""",
        "CooSparse": "1:values_tensor_name:string 2:indices_tensor_name:string 3:dense_shape_tensor_name:string",
        "CompositeTensor": "1:type_spec:TypeSpecProto 2:components:TensorInfo*",
        "TypeSpecProto": "1:type_spec_class:TypeSpecClass 2:type_state:StructuredValue",
        "StructuredValue": "31:tensor_shape_value:TensorShapeProto 52:tuple_value:TupleValue",
        "TupleValue": "1:values:StructuredValue*",
        "AssetFileDef": "1:tensor_info:TensorInfo 2:filename:string",
        "VariableDef": "2:initializer_name:string",
    },
    {"TypeSpecClass": {"UNKNOWN": 0, **{f"{name}_SPEC": number for number, name in _SPECS.items()}}},
    extending=GraphDef,
)


def read(opened: Opened) -> Package | None:
    meta = parse(opened, MESSAGES["MetaGraphDef"])
    if not meta.graph_def.node:
        return None
    prefix = prefix_of(opened)
    index = index_beside(opened, prefix) if meta.saver_def.restore_op_name else None
    local = map(MESSAGES["VariableDef"].FromString, collection(meta, "local_variables").bytes_list.value)
    init = [*collection(meta, "table_initializer").node_list.value, *(each.initializer_name for each in local)]
    return package_of(opened, "MetaGraph", meta, index, init)


def collection(meta: Message, name: str) -> Message:
    return meta.collection_def.get(name) or MESSAGES["CollectionDef"]()


def package_of(
    opened: Opened,
    format: str,
    meta: Message,
    index: Opened | None,
    init: Iterable[str],
    assets: Sequence[Message] = (),
) -> Package:
    check_size(meta.graph_def, opened.path)
    bundle = None if index is None else Bundle(index)
    entries = dict(bundle.entries) if bundle else {}
    siblings = {index.path: index, **bundle.shards} if index and bundle else {}
    feeds = dict(sorted((asset.tensor_info.name, f"assets/{asset.filename}") for asset in assets))
    for name in sorted(set(feeds.values())):
        if name in entries:
            raise ValueError(f"{name!r} is both a variable and an asset")
        file = siblings[name] = opened.sibling(name, may_be_empty=True)
        entries[name] = placed(file, name, dtypes.UINT8, (file.file.nbytes,), 0)
    restore = meta.saver_def.restore_op_name
    serving = {
        "assets": feeds,
        "init": [_PORT.sub("", name) for name in init if name],
        "restore": _PORT.sub("", restore) if restore and bundle else None,
        "signatures": {
            name: {"inputs": _described(each.inputs), "outputs": _described(each.outputs)}
            for name, each in sorted(meta.signature_def.items())
            if not name.startswith("__saved_model")
        },
    }
    unchecked = [siblings[name].file for name in feeds.values()]
    return ListedPackage(
        opened,
        format,
        entries,
        graph=meta.graph_def,
        serving=serving,
        checks=[bundle.checks] if bundle else [],
        unchecked=unchecked,
        siblings=siblings,
    )


def _described(tensors: Mapping[str, Message]) -> dict[str, dict[str, Any]]:
    return {key: _plain(info) | _composite(info) for key, info in sorted(tensors.items())}


def _shape(holder: Message, field: str) -> list[int] | None:
    shape = getattr(holder, field)
    return [dim.size for dim in shape.dim] if holder.HasField(field) and not shape.unknown_rank else None


def _plain(info: Message) -> dict[str, Any]:
    dtype = dtypes.BY_CODE.get(info.dtype % REFERENCE)
    return {"tensor": info.name or None, "dtype": dtype and dtype.name, "shape": _shape(info, "tensor_shape")}


def _composite(info: Message) -> dict[str, Any]:
    """Return what more there is to say of a sparse or ragged tensor."""
    if info.HasField("coo_sparse"):
        whole, names = _plain(info), info.coo_sparse
        rank = -1 if whole["shape"] is None else len(whole["shape"])
        parts = [
            {"tensor": names.indices_tensor_name, "dtype": "int64", "shape": [-1, rank]},
            {"tensor": names.values_tensor_name, "dtype": whole["dtype"], "shape": [-1]},
            {"tensor": names.dense_shape_tensor_name, "dtype": "int64", "shape": [rank]},
        ]
        return {"kind": "sparse", "parts": parts}
    spec, parts = info.composite_tensor.type_spec, [*map(_plain, info.composite_tensor.components)]
    kind, state = _KINDS.get(_SPECS.get(spec.type_spec_class, "")), spec.type_state.tuple_value.values
    if kind is None or len(parts) < 2 or (kind == "sparse" and len(parts) != 3):
        return {}
    values = parts[1 if kind == "sparse" else 0]
    shape = _shape(state[0], "tensor_shape_value") if state else None
    return {"kind": kind, "parts": parts, "dtype": values["dtype"], "shape": shape}
