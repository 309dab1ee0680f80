"""Packages that TensorFlow wrote (`.pbmm`), in either dialect. Names, dtypes and shapes come from their graph."""

from __future__ import annotations

from functools import partial

from mmrt import dtypes
from mmrt._core import Allocation, MemoryAllocation, Tensor
from mmrt._proto import Message
from mmrt.dtypes import DType
from mmrt.errors import DataLossError, InvalidArgumentError, UnimplementedError
from mmrt.formats.listed import ListedPackage
from mmrt.formats.opened import Opened
from mmrt.formats.tensorflow import graphdef
from mmrt.formats.tensorflow.tensors import decode_attr
from mmrt.graph.node import Shape
from mmrt.storage.entry import Entry
from mmrt.storage.filesystem import DEFAULT_GRAPH, PREFIX, FileSystem, MemmappedFileSystem
from mmrt.storage.package import Package

FORMAT = "TensorFlow memmapped package"


def read(opened: Opened) -> Package | None:
    file, path, regions = opened.file, opened.path, MemmappedFileSystem()
    try:
        regions.initialize_from_allocation(file, path)
    except DataLossError:
        tail = bytes(memoryview(file)[-256:])
        if PREFIX.encode() in tail and int.from_bytes(tail[-8:], "little") < file.nbytes:
            raise  # it ends like a package, so the directory's own complaint names the cause
        return None
    names = regions.get_matching_paths(f"{PREFIX}*")
    if not names:
        return None
    if DEFAULT_GRAPH not in names:  # with no graph to give them a dtype, regions are bytes
        return ListedPackage(opened, FORMAT, {name.removeprefix(PREFIX): _as_bytes(regions, name) for name in names})
    graph = graphdef.parse(regions.new_read_only_memory_region_from_file(DEFAULT_GRAPH))
    if graph is None:
        raise DataLossError(f"{path} is damaged: its graph cannot be parsed")
    entries = {
        name: _mapped(regions, node) for name, node in graphdef.named_nodes(graph) if node.op == "ImmutableConst"
    }
    return ListedPackage(opened, FORMAT, entries, graph=graph)


def map_region(files: FileSystem, name: object, dtype: object, shape: object) -> Tensor:
    """Return the tensor that an ImmutableConst's attributes describe, without copying it."""
    if dtype is dtypes.STRING:
        raise UnimplementedError("a region cannot have dtype string, because strings are not plain bytes")
    if not isinstance(dtype, DType) or not dtype.itemsize:
        raise InvalidArgumentError(f"a region cannot have dtype {dtype}")
    if not isinstance(shape, Shape) or min(shape, default=0) < 0:
        raise InvalidArgumentError(f"a region needs a fully known shape, not {shape}")
    if not isinstance(name, str):
        raise InvalidArgumentError("the attribute memory_region_name is missing")
    region = files.new_read_only_memory_region_from_file(name)
    try:
        return Tensor(region if isinstance(region, Allocation) else MemoryAllocation(region), dtype, shape)
    except InvalidArgumentError as error:
        raise DataLossError(f"region {name!r} does not hold its tensor: {error}") from None


def _mapped(regions: FileSystem, node: Message) -> Entry:
    """A node that is wrong is listed all the same, and says what is wrong when it is read."""
    name, dtype, shape = (
        key in node.attr and decode_attr(node.attr[key]) for key in ("memory_region_name", "dtype", "shape")
    )
    read = partial(map_region, regions, name, dtype, shape)
    return Entry(
        dtype if isinstance(dtype, DType) else dtypes.UINT8, tuple(shape) if isinstance(shape, Shape) else (), read
    )


def _as_bytes(regions: FileSystem, name: str) -> Entry:
    region = regions.new_read_only_memory_region_from_file(name)
    return Entry(dtypes.UINT8, (region.nbytes,), partial(Tensor, region, dtypes.UINT8, [region.nbytes]))
