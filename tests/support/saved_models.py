"""Checkpoints and SavedModels, laid out by their formats without TensorFlow."""

from pathlib import Path

import cramjam
import numpy as np
from fastcrc import crc32

from mmrt import dtypes
from mmrt.formats.tensorflow.checkpoint import INDEX_MESSAGES
from mmrt.formats.tensorflow.meta_graph import MESSAGES

INIT = "__saved_model_init_op"


def varint(number):
    return bytes([number]) if number < 0x80 else bytes([number & 0x7F | 0x80]) + varint(number >> 7)


def checksum(data):
    crc = crc32.iscsi(bytes(data))
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32


def block(records):
    data, previous = b"", b""
    for key, value in records:
        shared = next((i for i, (a, b) in enumerate(zip(key, previous, strict=False)) if a != b), 0)
        data += varint(shared) + varint(len(key) - shared) + varint(len(value)) + key[shared:] + value
        previous = key
    return data + bytes(4) + (1).to_bytes(4, "little")


def table(blocks, compress=False):
    """Return a sorted table of `blocks`, each its last key and its bytes."""
    data = bytearray()

    def append(contents):
        stored = bytes(cramjam.snappy.compress_raw(contents)) + b"\x01" if compress else contents + b"\0"
        handle = varint(len(data)) + varint(len(stored) - 1)
        data.extend(stored + checksum(stored).to_bytes(4, "little"))
        return handle

    handles = [(key, append(contents)) for key, contents in blocks]
    footer = append(block([])) + append(block(handles))
    return bytes(data) + footer.ljust(40, b"\0") + (0xDB4775248B80FB57).to_bytes(8, "little")


def _serialise(array, order):
    """Return a tensor's bytes, and those that its checksum covers."""
    if not array.dtype.hasobject:
        plain = array.view("u2") if array.dtype.name == "bfloat16" else array  # which an old ml_dtypes does not swap
        return ((plain.byteswap() if order == "big" else plain).tobytes(),) * 2
    strings = array.reshape(-1).tolist()
    lengths = b"".join(len(string).to_bytes(4, order) for string in strings)
    rest = checksum(lengths).to_bytes(4, order) + b"".join(strings)
    return b"".join(varint(len(string)) for string in strings) + rest, lengths + rest


def write_bundle(prefix, tensors, shards=1, order="little", compress=False, edit=None):
    """Write a checkpoint, and return its prefix. Strings are arrays of `bytes` objects.

    `edit` may change the dict of index messages, by key, before they are written.
    """
    data = [bytearray() for _ in range(shards)]
    index = {b"": INDEX_MESSAGES["Header"](num_shards=shards, big_endian=order == "big", version={"producer": 1})}
    for number, (name, value) in enumerate(tensors.items()):
        array, shard = np.asarray(value, object if isinstance(value, bytes) else None), number % shards
        stored, checked = _serialise(array, order)
        index[name if isinstance(name, bytes) else name.encode()] = INDEX_MESSAGES["Stored"](
            dtype=dtypes.lookup(array.dtype).code,
            shape={"dim": [{"size": size} for size in array.shape]},
            shard_id=shard,
            offset=len(data[shard]),
            size=len(stored),
            crc32c=checksum(checked),
        )
        data[shard] += stored
    if edit:
        edit(index)
    records = [(key, index[key].SerializeToString()) for key in sorted(index)]
    groups = [records[start : start + 4] for start in range(0, len(records), 4)]
    Path(prefix).parent.mkdir(parents=True, exist_ok=True)
    Path(f"{prefix}.index").write_bytes(table([(group[-1][0], block(group)) for group in groups], compress))
    for shard, content in enumerate(data):
        Path(f"{prefix}.data-{shard:05}-of-{shards:05}").write_bytes(content)
    return Path(prefix)


def meta_graph(graph_def, signatures, restore=None, init=None, tags=("serve",)):
    """`signatures` is as in a package's `serving`. A tensor may be just its name, and is then float32 of any shape."""
    meta = MESSAGES["MetaGraphDef"](graph_def=graph_def, meta_info_def={"tags": tags})
    for name, signature in signatures.items():
        for side, tensors in signature.items():
            for key, given in tensors.items():
                described = {"tensor": given} if isinstance(given, str) else given
                info, shape = getattr(meta.signature_def[name], side)[key], described.get("shape")
                info.name, info.dtype = described["tensor"] or "", dtypes.lookup(described.get("dtype", "f4")).code
                info.tensor_shape.unknown_rank = shape is None
                for size in shape or ():
                    info.tensor_shape.dim.add(size=size)
    if restore:
        meta.saver_def.restore_op_name = restore
    if isinstance(init, str):
        meta.signature_def[INIT].outputs[INIT].name = init
    elif init:
        meta.collection_def["saved_model_main_op"].node_list.value.extend(init)
    return meta


def write_saved_model(folder, graph_def, tensors, signatures, restore=None, init=None, assets=None):
    """Write a SavedModel, and return its folder. Its checkpoint is read only if there is a node to `restore` it.

    `init` is a node's name, or a list of them. `assets` maps a tensor's name to a file's name and its bytes.
    """
    (folder := Path(folder)).mkdir(parents=True, exist_ok=True)
    meta = meta_graph(graph_def, signatures, restore, init)
    for tensor, (name, content) in (assets or {}).items():
        meta.asset_file_def.add(tensor_info={"name": tensor}, filename=name)
        (folder / "assets").mkdir(exist_ok=True)
        (folder / "assets" / name).write_bytes(content)
    if tensors:
        write_bundle(folder / "variables/variables", tensors)
    model = MESSAGES["SavedModel"](saved_model_schema_version=1, meta_graphs=[meta])
    (folder / "saved_model.pb").write_bytes(model.SerializeToString(deterministic=True))
    return folder


def strings(*items):
    return np.array([item.encode() for item in items], object)


def with_saver(g, keys, parts=None):
    """Add the node "restore", which assigns each variable in `keys` the checkpoint's tensor of that key."""
    restored = g.RestoreV2(strings("model"), strings(*keys.values()), strings(*parts or [""] * len(keys)))
    assigns = [g.AssignVariableOp(name, f"{restored}:{port}") for port, name in enumerate(keys)]
    g.NoOp(*(f"^{name}" for name in assigns), name="restore")
    return g.graph
