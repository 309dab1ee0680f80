"""Translating and running ONNX graphs: an input is a model. The seeds are the cases of the differential tests."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

import mmrt
from fuzz._graphs import FLOATS, Editor, on_a_small_machine, parsed, use, use_converted
from mmrt._proto import Message
from tests.support import onnx_cases

EXTERNAL = True

WORDS = b"", b"SAME_UPPER", b"SAME_LOWER", b"VALID", b"linear", b"cubic", b"reflect", b"reverse", b"\xff", b"ab,bc"


def seeds(folder: Path) -> Iterator[bytes]:
    onnx_cases.import_all()
    for op, (make, opsets) in sorted(onnx_cases.CASES.items()):
        draw = onnx_cases.Draw(zlib.crc32(op.encode()), opsets)
        yield draw.model(make(draw, op)).SerializeToString(deterministic=True)


class OnnxEditor(Editor):
    def edit_model(self, model: Message) -> None:
        graphs = [model.graph]
        for graph in graphs:  # which grows
            graphs += [each.g for node in graph.node for each in node.attribute if each.HasField("g")]
        for _ in range(self.choice((1, 1, 1, 2, 3))):
            graph = self.choice(graphs)
            edits = [
                (self.rewire_node, graph.node),
                (self.edit_input, graph.input),
                (self.edit_array, graph.initializer),
            ]
            edits += [(self.edit_attribute, node.attribute) for node in graph.node[:3]]
            edit, items = self.choice(edits)
            if self.random() < 0.05:
                self.choice(model.opset_import).version = self.randrange(31)
            elif items:
                edit(self.choice(items), graph)

    def rewire_node(self, node: Message, graph: Message) -> None:
        from mmrt.frontends.onnx.rules import all_rules

        names = ["", *(each.name for each in (*graph.input, *graph.initializer)), *self.choice(graph.node).output]
        side = self.choice((node.input, node.input, node.output))
        at = self.randint(0, len(side))
        if self.random() < 0.2:
            node.domain, _, node.op_type = self.choice(sorted(all_rules())).partition("::")
        else:
            side[at : at + self.choice((0, 1, 1))] = [self.choice(names)] * self.choice((0, 1, 1, 1))

    def edit_input(self, given: Message, graph: Message) -> None:
        tensor = given.type.tensor_type
        if self.random() < 0.2:
            tensor.elem_type = self.randrange(30)
        else:
            sizes = self.edited(axis.dim_value or 2 for axis in tensor.shape.dim)
            tensor.shape.ClearField("dim")
            for size in sizes:
                tensor.shape.dim.add(dim_value=size)

    def edit_array(self, tensor: Message, graph: Message) -> None:
        from onnx import numpy_helper

        with suppress(ValueError, TypeError, KeyError), np.errstate(all="ignore"):  # an earlier edit spoilt it
            values = numpy_helper.to_array(tensor).copy()
            if self.random() < 0.4 or not values.size:
                values = np.resize(values, [size % 7 for size in self.edited(values.shape)[:6]])
            else:
                new = self.integer() if values.dtype.kind in "iub" else self.choice(FLOATS)
                values.flat[self.randrange(values.size)] = np.array(new).astype(values.dtype)
            tensor.CopyFrom(numpy_helper.from_array(values, tensor.name))

    def edit_attribute(self, attribute: Message, graph: Message) -> None:
        if attribute.type == attribute.INT:
            attribute.i = self.integer(attribute.i)
        elif attribute.type == attribute.INTS:
            attribute.ints[:] = self.edited(attribute.ints)
        elif attribute.type == attribute.FLOAT:
            attribute.f = self.choice(FLOATS)
        elif attribute.type == attribute.STRING:
            attribute.s = self.choice(WORDS)
        elif attribute.type == attribute.TENSOR:
            self.edit_array(attribute.t, graph)
        if self.random() < 0.1:
            attribute.type = self.randint(1, 14)


def mutate(data: bytes, seed: int) -> bytes | None:
    from onnx import ModelProto

    if seed % 4 == 0 or (model := parsed(data, ModelProto)) is None or not (model.graph.node and model.opset_import):
        return None
    with suppress(ValueError):  # a name that is not UTF-8
        OnnxEditor(seed).edit_model(model)
    return model.SerializeToString(deterministic=True)


def run(data: bytes, folder: Path) -> None:
    (source := folder / "model.onnx").unlink(missing_ok=True)
    source.write_bytes(data)
    choice, may_loop = zlib.crc32(data), b"Loop" in data

    def work() -> None:
        if choice % 3:
            use_converted(source, folder, (), may_loop)
        else:
            with mmrt.open(source, mode="copy") as package:  # which is run as it is, and not converted for the host
                use(package, (), may_loop)

    on_a_small_machine(work, MMRT_FOLD="1" if choice & 3 else "0")
