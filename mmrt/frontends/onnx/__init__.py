"""ONNX's graphs. Each node is translated into mmrt's ops by its rule in `rules/`, or else by its function's body."""

from __future__ import annotations

from functools import lru_cache, partial

from mmrt._proto import Message
from mmrt.frontends import SourceGraph
from mmrt.frontends.onnx.building import Builder
from mmrt.frontends.onnx.interface import as_written, inputs_of, interface_of
from mmrt.frontends.onnx.model import Model
from mmrt.frontends.onnx.storing import pruned, store
from mmrt.frontends.onnx.translating import translate_model
from mmrt.graph.names import Names
from mmrt.graph.node import Ref
from mmrt.passes.folding import Keep
from mmrt.passes.inlining import inline
from mmrt.storage.env import Env
from mmrt.storage.package import Package


def load(package: Package, env: Env | None, keep: Keep | None) -> SourceGraph:
    model = Model(package, keep)
    with Builder() as builder:
        values = translate_model(model)
    table = {name: value.ref for name, value in values.items()}
    names = Names(table)

    @lru_cache(1)  # a conversion asks for the interface, and then stores the same outputs
    def pruned_to(*chosen: Ref) -> Message:
        return pruned(model.message, [*map(names.of, chosen)])

    def message_for(chosen: list[Ref] | None) -> Message:
        return model.message if chosen is None else pruned_to(*chosen)

    required, _ = inputs_of(model.message)
    outputs = [table[output.name] for output in model.message.graph.output]
    return SourceGraph(
        inline(builder.body, builder.functions),
        builder.body,
        names,
        lambda package, _, chosen, writer, tally: store(model, message_for(chosen), package, writer, tally),
        outputs=outputs.copy,
        inputs=[table[declared.name] for declared in required],
        interface=lambda chosen: interface_of(message_for(chosen), values, builder.nodes.values()),
        as_written=partial(as_written, model.message),
        functions=builder.functions,
        assumed_shape=builder.shape_of,
    )
