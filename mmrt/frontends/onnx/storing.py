"""Writing an ONNX model into a package: its weights as tensors, and the rest as a section."""

from __future__ import annotations

from mmrt._proto import Message
from mmrt.frontends import Offsets, Tally
from mmrt.frontends.onnx.model import Model, fields_in, onnx, weight_name
from mmrt.frontends.onnx.structure import in_order, names_read
from mmrt.storage.package import ONNX_GRAPH, Package
from mmrt.storage.writer import Writer


def store(model: Model, message: Message, package: Package, writer: Writer, tally: Tally) -> Offsets:
    """`message` is the model's own, or a pruned copy of it."""
    names, offsets = list(package), []
    if message is not model.message:
        kept = {weight_name(tensor) for tensor, field, _ in fields_in(message) if field.name == "data_location"}
        names = [name for name in names if name in kept]
    for name in names:
        entry, array = package.entry(name), model.arrays.get(name)
        region = writer.add(name, entry.read() if array is None or entry.quantization else array)
        tally.mapped_tensors += 1
        tally.mapped_bytes += region.length
        if array is not None:
            offsets.append((array, region.offset))
    writer.add_section(ONNX_GRAPH, message.SerializeToString(deterministic=True))
    return offsets


def pruned(whole: Message, outputs: list[str]) -> Message:
    message = onnx.ModelProto.FromString(whole.SerializeToString())
    graph, nodes = message.graph, in_order(whole.graph.node, outputs)
    read = {*outputs, *(name for node in nodes for name in names_read(node))}
    declared = {each.name: each for each in (*whole.graph.value_info, *whole.graph.output)}
    parts = {
        "node": nodes,
        "output": [declared.get(name) or onnx.ValueInfoProto(name=name) for name in outputs],
        "input": [given for given in whole.graph.input if given.name in read],
        "initializer": [tensor for tensor in whole.graph.initializer if tensor.name in read],
        "sparse_initializer": [sparse for sparse in whole.graph.sparse_initializer if sparse.values.name in read],
    }
    for part, items in parts.items():
        graph.ClearField(part)
        getattr(graph, part).extend(items)
    message.ClearField("training_info")
    return message
