"""ONNX's graphs. Each node is translated into mmrt's ops by its rule in `rules/`, or else by its function's body."""

from __future__ import annotations

from functools import partial

from mmrt.formats.onnx import text
from mmrt.frontends import SourceGraph
from mmrt.frontends.onnx.building import Builder
from mmrt.frontends.onnx.model import Model
from mmrt.frontends.onnx.storing import store
from mmrt.frontends.onnx.translating import translate_model
from mmrt.graph.names import Names
from mmrt.passes.folding import Keep
from mmrt.passes.inlining import inline
from mmrt.storage.env import Env
from mmrt.storage.package import Package


def load(package: Package, env: Env | None, keep: Keep | None) -> SourceGraph:
    model = Model(package, keep)
    with Builder() as builder:
        table = {text(name): value.ref for name, value in translate_model(model).items()}
    outputs = [table[text(output.name)] for output in model.message.graph.output]
    return SourceGraph(
        inline(builder.body, builder.functions),
        builder.body,
        Names(table),
        partial(store, model),
        outputs=outputs.copy,
        inputs=[table[text(declared.name)] for declared in model.required_inputs()],
        functions=builder.functions,
        assumed_shape=builder.shape_of,
    )
