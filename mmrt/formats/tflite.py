"""The constants of a TFLite model, found through LiteRT's own schema."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from mmrt import dtypes
from mmrt.errors import UnimplementedError
from mmrt.extras import library
from mmrt.formats import narrow, tflite_sparse
from mmrt.formats.listed import ListedPackage, checked_shape, copied, placed, unreadable, unused_name
from mmrt.formats.opened import Opened
from mmrt.limits import check_expansion, check_items
from mmrt.storage.entry import Entry
from mmrt.storage.package import Package

_VERSION = 3
_PLAIN_PACKINGS = None, b"", b"unpacked"
_LOOKUP_TABLES = b"COMPRESSION_METADATA"  # names the metadata of a model whose weights are indices into tables


class _Data(NamedTuple):
    """Where a constant's bytes lie. `packing` is set if an external buffer has them in some accelerator's layout."""

    home: Opened
    offset: int
    size: int
    packing: bytes | None = None


def read(opened: Opened) -> Package:
    model = _Model(opened)
    names: dict[int, dict[int, str]] = defaultdict(dict)  # of the constants, by subgraph and then by number
    constants: dict[str, tuple[Any, _Data, Callable[[int], str | None]]] = {}
    for graph, number, tensor in model.tensors():
        if (data := model.data_of(tensor)) is not None:
            name = unused_name((tensor.Name() or b"").decode("utf-8", "backslashreplace"), constants)
            names[graph][number], constants[name] = name, (tensor, data, names[graph].get)
    entries = {name: model.entry(name, *constant) for name, constant in constants.items()}
    stored = sum(each.file.nbytes for each in (opened, *model.siblings.values()))
    check_expansion(sum(entry.nbytes for entry in entries.values()), stored, opened.path)
    return ListedPackage(opened, "TFLite", entries, siblings=model.siblings)


def _names_in(enumeration: type) -> dict[int, str]:
    return {number: name for name, number in vars(enumeration).items() if not name.startswith("_")}


class _Model:
    """`siblings` gathers the files of external buffers that its tensors name."""

    def __init__(self, opened: Opened) -> None:
        self._opened = opened
        self._schema = library("ai_edge_litert.schema_py_generated", "tflite", f"reading {opened.path}")
        self._kinds, self._schemes = _names_in(self._schema.TensorType), _names_in(self._schema.QuantizationDetails)
        self._model = model = self._schema.Model.GetRootAs(memoryview(opened.file))
        if model.Version() > _VERSION:
            raise UnimplementedError(
                f"{opened.path} is a TFLite model of version {model.Version()}, and mmrt reads {_VERSION}. "
                "Upgrade mmrt."
            )
        self._room = opened.file.nbytes
        self._spend(model.ExternalBuffersLength() + model.MetadataLength())
        self._external = {each.Id(): each for each in map(model.ExternalBuffers, range(model.ExternalBuffersLength()))}
        self._has_tables = any(model.Metadata(at).Name() == _LOOKUP_TABLES for at in range(model.MetadataLength()))
        self.siblings: dict[str, Opened] = {}

    def _spend(self, items: int) -> None:
        """Any number of tables may point at one list or name, so they could describe far more than the file holds."""
        self._room -= items
        if self._room < 0:
            raise ValueError("it describes more tensors than it has room for")

    def tensors(self) -> Iterator[tuple[int, int, Any]]:
        """Yield the number of each tensor's subgraph, its own number in that, and the tensor."""
        count = self._model.SubgraphsLength()
        check_items(count, self._opened.path)
        for graph_number, graph in enumerate(map(self._model.Subgraphs, range(count))):
            check_items(count := count + graph.TensorsLength(), self._opened.path)
            for number, tensor in enumerate(map(graph.Tensors, range(graph.TensorsLength()))):
                self._spend(4 + len(tensor.Name() or b"") // 4)
                yield graph_number, number, tensor

    def data_of(self, tensor: Any) -> _Data | None:
        """Return where a tensor's bytes lie, or None if it is no constant."""
        if tensor.ExternalBuffer():
            return self._external_data(tensor.ExternalBuffer())
        if not 0 <= tensor.Buffer() < self._model.BuffersLength():
            raise ValueError(f"there is no buffer {tensor.Buffer()}")
        buffer, opened = self._model.Buffers(tensor.Buffer()), self._opened
        if buffer.DataLength():
            return _Data(opened, buffer.DataAsNumpy().ctypes.data - opened.file.address, buffer.DataLength())
        # In a model of over 2 GB, buffers follow the flatbuffer.
        return _Data(opened, buffer.Offset(), buffer.Size()) if buffer.Offset() > 1 else None

    def _external_data(self, identifier: int) -> _Data:
        """A group's name is that of its file."""
        buffer = self._external.get(identifier)
        if buffer is None or buffer.Group() >= self._model.ExternalBufferGroupsLength():
            raise ValueError(f"there is no external buffer {identifier}")
        if not (name := (self._model.ExternalBufferGroups(buffer.Group()).Name() or b"").decode()):
            raise ValueError(f"external buffer {identifier} names no file")
        if name not in self.siblings:
            self.siblings[name] = self._opened.sibling(name, may_be_empty=True)
        return _Data(self.siblings[name], buffer.Offset(), buffer.Length(), buffer.Packing())

    def entry(self, name: str, tensor: Any, data: _Data, name_of: Callable[[int], str | None]) -> Entry:
        """`name_of` gives the name of a constant of the same subgraph, by its number."""
        shape = checked_shape(self._opened, name, map(tensor.Shape, range(tensor.ShapeLength())))
        refused = partial(unreadable, self._opened, name, shape)
        kind = self._kinds.get(tensor.Type(), f"TFLite's type {tensor.Type()}")
        dtype, packed = dtypes.BY_NAME.get(kind.lower()), narrow.PACKED.get(kind)
        if data.packing not in _PLAIN_PACKINGS:
            return refused(f"in the packing {data.packing!r:.40}")
        if (quantization := self._quantization(tensor.Quantization(), name_of)) is None:
            return refused("quantised in an unknown way")
        if packed is not None and tensor.Sparsity() is None:
            quantization |= {"type": kind, "shape": list(shape)}
            dtype, shape = dtypes.UINT8, (max(data.size, packed.nbytes(math.prod(shape))),)
        if dtype is None or not dtype.itemsize:
            return refused(f"a {'sparse ' * (tensor.Sparsity() is not None)}tensor of {kind}")
        if tensor.Sparsity() is not None:
            values = placed(data.home, name, dtype, (data.size // dtype.itemsize,), data.offset)
            fill = partial(tflite_sparse.expand, self._schema, tensor.Sparsity(), values, shape)
            return copied(self._opened, name, dtype, shape, "it is sparse", fill, quantization or None)
        if math.prod(shape) * dtype.itemsize > data.size:
            if self._has_tables:
                return refused("compressed with a lookup table")
            raise ValueError(f"{name!r} has fewer bytes than its shape needs")
        return placed(data.home, name, dtype, shape, data.offset, quantization=quantization or None)

    def _quantization(self, parameters: Any, name_of: Callable[[int], str | None]) -> dict[str, Any] | None:
        """Return None for a scheme that is not known, and an empty dict for a tensor that is not quantised."""
        described: dict[str, Any] = {}
        if parameters is None:
            return described
        if parameters.ScaleLength():
            described["scale"] = self._listed(parameters.ScaleAsNumpy())
            described["zero_point"] = self._listed(parameters.ZeroPointAsNumpy())
            described["axis"] = parameters.QuantizedDimension()
        if not parameters.DetailsType():
            return described
        details = self._schema.QuantizationDetailsCreator(parameters.DetailsType(), parameters.Details())
        match self._schemes.get(parameters.DetailsType()):
            case "CustomQuantization":
                return described | {"custom": bytes(self._listed(details.custom)).hex()}
            case "BlockwiseQuantization":
                if block_shape := self._listed(getattr(details, "blockShape", None)):  # which older schemas lack
                    described["block_shape"] = block_shape
            case "MultiAxisQuantization":
                described["axes"] = self._listed(details.quantizedDimensions)
            case _:
                return None
        scales, zero_points = name_of(details.scales), name_of(details.zeroPoints)
        if scales is None:
            return None
        return described | {"block_size": details.blockSize, "scales": scales, "zero_points": zero_points}

    def _listed(self, vector: Any) -> list[Any]:
        """The schema gives 0 or None for a vector that is absent."""
        numbers = vector if isinstance(vector, np.ndarray) else np.empty(0)
        self._spend(len(numbers))
        return list(numbers.tolist())
