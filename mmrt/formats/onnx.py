"""The weights of an ONNX model: its initialisers, and the tensors that nodes hold, in every graph and local function.

Parsing a model copies its weights and forgets where they lay, so the wire format is walked down to each tensor.
The `onnx` library reads the rest of that tensor.
"""

from __future__ import annotations

import math
from collections.abc import Container, Iterator, Sequence
from functools import partial
from itertools import starmap
from typing import Any, NamedTuple

import numpy as np

from mmrt import dtypes
from mmrt._proto import fields, spliced
from mmrt.dtypes import Array
from mmrt.extras import library
from mmrt.formats import bundle, narrow
from mmrt.formats.listed import ListedPackage, checked_shape, copied, from_array, placed, unreadable, unused_name
from mmrt.formats.opened import Opened
from mmrt.limits import check_expansion
from mmrt.storage.entry import Entry
from mmrt.storage.package import ONNX_GRAPH, Package

# Field numbers in onnx.proto.
_MODEL_GRAPH, _MODEL_METADATA, _MODEL_TRAINING, _MODEL_FUNCTION = 7, 14, 20, 25
_TRAINING_GRAPHS = 1, 2
_GRAPH_NODE, _GRAPH_INITIALIZER, _GRAPH_SPARSE_INITIALIZER = 1, 5, 15
_FUNCTION_NAME, _FUNCTION_NODE, _FUNCTION_DEFAULT = 1, 7, 11
_NODE_OUTPUT, _NODE_OP, _NODE_ATTRIBUTE, _NODE_DOMAIN = 2, 4, 5, 7
_ATTRIBUTE_NAME, _ATTRIBUTE_GRAPHS, _ATTRIBUTE_TENSORS, _ATTRIBUTE_SPARSE_TENSORS = 1, (6, 11), (5, 10), (22, 23)
_TENSOR_RAW_DATA, _TENSOR_EXTERNAL_DATA = 9, 13
_TENSOR_DATA = (4, 5, 6, 7, _TENSOR_RAW_DATA, 10, 11, _TENSOR_EXTERNAL_DATA)  # every field that may hold the elements
_SPARSE_VALUES, _SPARSE_INDICES = 1, 2

_LISTED = "it is stored as a list of numbers"


class _Attribute(NamedTuple):
    span: slice
    scope: str  # "function:" inside a local function, and otherwise empty
    owner: str  # the first output of its node, or empty for a function's default
    op: str = ""
    domain: str = ""


class _Found(NamedTuple):
    name: str
    entry: Entry
    span: slice | None = None  # of its TensorProto or SparseTensorProto, if it has one
    is_sparse: bool = False


def read(opened: Opened) -> Package | None:
    whole = slice(0, opened.file.nbytes)
    if not _within(memoryview(opened.file), whole, _MODEL_GRAPH):
        return None
    model = _Model(opened)
    entries: dict[str, Entry] = {}
    weights: list[tuple[str, slice, bool]] = []
    for name, entry, span, is_sparse in model.tensors(whole):
        entries[name := unused_name(name, entries)] = entry
        weights += [(name, span, is_sparse)] if span else []
    stored = sum(each.file.nbytes for each in (opened, *model.siblings.values()))
    check_expansion(sum(entry.nbytes for entry in entries.values()), stored, opened.path)
    return ListedPackage(
        opened,
        "ONNX",
        entries,
        metadata=model.metadata(whole).copy,
        graph=partial(model.less_weights, whole, weights),
        graph_section=ONNX_GRAPH,
        siblings=model.siblings,
    )


def _within(view: memoryview, span: slice, *numbers: int) -> list[slice]:
    return [value for number, _, value in fields(view, span) if number in numbers]


def text(stored: str | bytes | memoryview) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return stored if isinstance(stored, str) else str(stored, "utf-8", "backslashreplace")


class _Model:
    """`siblings` gathers the files of external data that its tensors name."""

    def __init__(self, opened: Opened) -> None:
        self._opened, self._view = opened, memoryview(opened.file)
        self._onnx = library("onnx", "onnx", f"reading {opened.path}")
        self.siblings: dict[str, Opened] = {}

    def metadata(self, model: slice) -> dict[str, str]:
        parse = self._onnx.StringStringEntryProto.FromString
        pairs = [parse(self._view[span]) for span in self._within(model, _MODEL_METADATA)]
        return {text(pair.key): text(pair.value) for pair in pairs}

    def less_weights(self, model: slice, weights: list[tuple[str, slice, bool]]) -> bytes:
        """Return the model with each weight as external data, whose location is its name among the entries."""
        onnx, stand_ins = self._onnx, {}
        for name, span, is_sparse in weights:
            tensor = self._described(self._within(span, _SPARSE_VALUES)[-1] if is_sparse else span, _TENSOR_DATA)
            tensor.data_location = onnx.TensorProto.EXTERNAL
            tensor.external_data.add(key="location", value=name)
            stand_ins[span.start] = (onnx.SparseTensorProto(values=tensor) if is_sparse else tensor).SerializeToString()
        return spliced(self._view, model, stand_ins)

    def _described(self, span: slice, left_out: Container[int]) -> Any:
        """Parse a TensorProto but for some of its fields."""
        kept = [self._view[whole] for number, whole, _ in fields(self._view, span) if number not in left_out]
        return self._onnx.TensorProto.FromString(b"".join(kept))

    def tensors(self, model: slice) -> Iterator[_Found]:
        """Initialisers come first, so that they keep their names where one repeats."""
        graphs = [(span, "") for span in self._within(model, _MODEL_GRAPH)]
        for training in self._within(model, _MODEL_TRAINING):
            graphs += [(span, "") for span in self._within(training, *_TRAINING_GRAPHS)]
        attributes: list[_Attribute] = []

        def note(found: list[_Attribute]) -> None:
            attributes.extend(found)
            graphs.extend((span, each.scope) for each in found for span in self._within(each.span, *_ATTRIBUTE_GRAPHS))

        for function in self._within(model, _MODEL_FUNCTION):
            scope = f"{self._string(function, _FUNCTION_NAME):.200}:"
            note([_Attribute(span, scope, "") for span in self._within(function, _FUNCTION_DEFAULT)])
            for node in self._within(function, _FUNCTION_NODE):
                note(self._attributes(node, scope))
        for graph, scope in graphs:  # which grows
            for number, _, span in fields(self._view, graph):
                if number == _GRAPH_NODE:
                    note(self._attributes(span, scope))
                elif number in (_GRAPH_INITIALIZER, _GRAPH_SPARSE_INITIALIZER):
                    name, entry = (self._dense if number == _GRAPH_INITIALIZER else self._sparse)(span, None)
                    yield _Found(scope + name, entry, span, number == _GRAPH_SPARSE_INITIALIZER)
        for attribute in attributes:
            yield from self._held_by(attribute)

    def _within(self, span: slice, *numbers: int) -> list[slice]:
        return _within(self._view, span, *numbers)

    def _string(self, span: slice, number: int) -> str:
        return next((text(self._view[value]) for value in self._within(span, number)), "")

    def _attributes(self, node: slice, scope: str) -> list[_Attribute]:
        if not (spans := self._within(node, _NODE_ATTRIBUTE)):
            return []
        owner, op, domain = (self._string(node, number) for number in (_NODE_OUTPUT, _NODE_OP, _NODE_DOMAIN))
        return [_Attribute(span, scope, owner, op, "" if domain == "ai.onnx" else domain) for span in spans]

    def _held_by(self, attribute: _Attribute) -> Iterator[_Found]:
        """A Constant's value has the name of its output. Any other is "output.attribute"."""
        span, scope, owner, op, domain = attribute
        tensors = self._within(span, *_ATTRIBUTE_TENSORS)
        if (op, domain) == ("ConstantOfShape", ""):  # its one number is no weight, but may lie in another file
            tensors = [each for each in tensors if self._within(each, _TENSOR_EXTERNAL_DATA)]
        is_constant = (op, domain) == ("Constant", "")
        key = self._string(span, _ATTRIBUTE_NAME)
        name = scope + (owner if is_constant else f"{owner:.200}.{key}" if owner else key)
        held = [_Found(*self._dense(each, name), each) for each in tensors]
        held += [
            _Found(*self._sparse(each, name), each, True) for each in self._within(span, *_ATTRIBUTE_SPARSE_TENSORS)
        ]
        yield from held
        if not held and (is_constant or domain == "ai.onnx.ml"):  # whose coefficients and trees are plain lists
            plain = self._plain(self._onnx.AttributeProto.FromString(self._view[span]), name, is_constant)
            yield from starmap(_Found, plain)

    def _plain(self, attribute: Any, name: str, is_constant: bool) -> Iterator[tuple[str, Entry]]:
        """Yield the list of numbers in an attribute, or for a Constant any value."""
        if attribute.ref_attr_name:  # its function's caller holds the value
            return
        match self._onnx.AttributeProto.AttributeType.Name(attribute.type):
            case "FLOATS":
                array = np.array(attribute.floats, np.float32)
            case "INTS":
                array = np.array(attribute.ints, np.int64)
            case _ if not is_constant:
                return
            case "FLOAT":
                array = np.array(attribute.f, np.float32)
            case "INT":
                array = np.array(attribute.i, np.int64)
            case "STRING" | "STRINGS" as kind:
                strings = [attribute.s] if kind == "STRING" else attribute.strings
                yield name, self._strings(name, strings, () if kind == "STRING" else (len(strings),))
                return
            case kind:
                yield name, unreadable(self._opened, name, (), f"a constant of type {kind}")
                return
        yield name, copied(self._opened, name, dtypes.lookup(array.dtype), array.shape, _LISTED, from_array(array.copy))

    def _strings(self, name: str, strings: Sequence[bytes], shape: tuple[int, ...]) -> Entry:
        if len(strings) != math.prod(shape):
            raise ValueError(f"{name!r} has {len(strings)} strings, which do not fit its shape")
        data, described = bundle.joined(strings), {"type": dtypes.STRING.name, "shape": list(shape)}
        return copied(self._opened, name, dtypes.UINT8, data.shape, "it is strings", from_array(data.copy), described)

    def _dense(self, span: slice, name: str | None) -> tuple[str, Entry]:
        """List a TensorProto, under `name` or else its own."""
        opened, onnx = self._opened, self._onnx
        raw = next(reversed(self._within(span, _TENSOR_RAW_DATA)), None)
        tensor = self._described(span, (_TENSOR_RAW_DATA,))
        name = text(tensor.name) if name is None else name
        shape = checked_shape(opened, name, tensor.dims)
        if tensor.data_type not in onnx.helper.get_all_tensor_dtypes():
            kind = f"of ONNX's type {tensor.data_type}, unknown to the installed onnx library"
            return name, unreadable(opened, name, shape, kind)
        kind = onnx.TensorProto.DataType.Name(tensor.data_type)
        if kind == "STRING" and not tensor.HasField("segment"):
            return name, self._strings(name, tensor.string_data, shape)
        dtype = dtypes.BY_NAME.get(np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type)).name)
        values, quantization = partial(onnx.numpy_helper.to_array, tensor), None
        if (packed := narrow.PACKED.get(kind)) is not None:
            values, quantization = partial(_packed_list, onnx, tensor), {"type": kind, "shape": list(shape)}
            dtype, shape = dtypes.UINT8, (packed.nbytes(math.prod(shape)),)
        if dtype is None or tensor.HasField("segment"):
            return name, unreadable(opened, name, shape, f"a {'segment of a ' * bool(dtype)}tensor of {kind}")
        home = opened
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            home, raw = self._external({pair.key: pair.value for pair in tensor.external_data})
        if raw is None:
            return name, copied(opened, name, dtype, shape, _LISTED, from_array(values), quantization)
        if math.prod(shape) * dtype.itemsize > raw.stop - raw.start:
            raise ValueError(f"{name!r} has fewer bytes than its shape needs")
        return name, placed(home, name, dtype, shape, raw.start, quantization=quantization)

    def _external(self, where: dict[str, str]) -> tuple[Opened, slice]:
        if where["location"] not in self.siblings:
            self.siblings[where["location"]] = self._opened.sibling(where["location"], may_be_empty=True)
        home, start = self.siblings[where["location"]], int(where.get("offset", 0))
        return home, slice(start, start + int(where["length"]) if "length" in where else home.file.nbytes)

    def _sparse(self, span: slice, name: str | None) -> tuple[str, Entry]:
        """List a SparseTensorProto as the dense tensor that it stands for."""
        name, values = self._dense(self._within(span, _SPARSE_VALUES)[-1], name)
        shape = checked_shape(self._opened, name, self._onnx.SparseTensorProto.FromString(self._view[span]).dims)
        if not values.dtype.itemsize or values.quantization:
            return name, unreadable(self._opened, name, shape, "a sparse tensor of strings or of a narrow type")
        indices = self._dense(self._within(span, _SPARSE_INDICES)[-1], name)[1] if values.nbytes else None

        def fill(target: Array) -> None:
            target[:] = 0
            if indices is not None:
                where = indices.read().numpy()  # a position in row-major order, or a row of coordinates, per value
                coordinates = np.unravel_index(where, shape) if where.ndim == 1 else tuple(where.T)
                target.view(values.dtype.numpy)[np.ravel_multi_index(coordinates, shape)] = values.read().numpy()

        return name, copied(self._opened, name, values.dtype, shape, "it is sparse", fill)


def _packed_list(onnx: Any, tensor: Any) -> Array:
    """Return narrow elements that are stored as a list of numbers in the way that `raw_data` packs them."""
    return np.frombuffer(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)).raw_data, np.uint8)
