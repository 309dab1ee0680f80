"""Converting a frozen graph to a package."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from mmrt import formats
from mmrt._proto import Message
from mmrt.dtypes import Array, DType
from mmrt.errors import InvalidArgumentError
from mmrt.formats.graphdef import graph_of, has_graph
from mmrt.graph.node import TARGET, Node, Ref, parse_tensor_name
from mmrt.ops import registry
from mmrt.runtime.source import Source
from mmrt.runtime.storing import Place, place_of, store
from mmrt.storage.filesystem import Path
from mmrt.storage.package import GRAPH, IndexedPackage, Package
from mmrt.storage.writer import Writer
from mmrt.text import count_of, printable, size_of

DEFAULT_MIN_BYTES = 10_000  # as in TensorFlow's converter


@dataclass
class Report:
    """What `convert` did. Printing it gives a summary."""

    path: str
    min_bytes: int
    mapped_tensors: int = 0
    mapped_bytes: int = 0
    inline: dict[str, tuple[int, int]] = field(default_factory=dict)  # by reason, the count and bytes left in the graph
    prepared_bytes: int = 0  # the prepared graph, with the constants that folding derived
    layout_bytes: int = 0  # second copies of weights, in the kernels' layouts
    file_bytes: int = 0
    missing_ops: dict[str, str] = field(default_factory=dict)  # each op that mmrt cannot run, with a node that uses it

    @property
    def inline_bytes(self) -> int:
        return sum(size for _, size in self.inline.values())

    def __str__(self) -> str:
        lines = [
            f"wrote {self.path}: {size_of(self.file_bytes)}",
            f"  mapped    {size_of(self.mapped_bytes):>10}  {count_of(self.mapped_tensors, 'tensor')}",
            *(
                f"  inline    {size_of(size):>10}  {count_of(count, 'constant')} {reason}"
                for reason, (count, size) in (self.inline or {"left in the graph": (0, 0)}).items()
            ),
        ]
        if self.prepared_bytes:
            lines.append(
                f"  prepared  {size_of(self.prepared_bytes):>10}  the optimised graph and its derived constants"
            )
        if self.layout_bytes:
            lines.append(f"  layouts   {size_of(self.layout_bytes):>10}  weights repacked for the kernels")
        if self.missing_ops:
            lines.append(f"The graph has {registry.describe_missing(self.missing_ops)}")
        return "\n".join(map(printable, lines))


def convert(
    source: Path,
    destination: Path,
    *,
    min_bytes: int = DEFAULT_MIN_BYTES,
    outputs: Iterable[str] | None = None,
    layouts: bool = True,
) -> Report:
    """Write the `.pb`, `.pbtxt`, `.pbmm` or `.mmrt` at `source` as a package at `destination`.

    Constants of `min_bytes` or more become mapped tensors. With `outputs`, only what those tensors need is kept.
    `layouts` also stores weights as the kernels read them fastest, which about doubles the file.
    """
    if not isinstance(min_bytes, int | np.integer) or min_bytes < 1:
        raise InvalidArgumentError(f"the size threshold must be a positive number of bytes, not {min_bytes!r}")
    with formats.open(source) as package:
        if isinstance(package, IndexedPackage):
            package.verify()
        with Writer(destination, package.metadata) as writer:
            report = Report(os.fsdecode(destination), min_bytes)
            if has_graph(package) or outputs is not None:
                _convert_graph(package, writer, report, outputs, layouts)
            else:
                for name, tensor in package.items():
                    report.mapped_tensors += 1
                    report.mapped_bytes += writer.add(name, tensor).length
    report.file_bytes = os.path.getsize(destination)
    return report


def _convert_graph(
    package: Package, writer: Writer, report: Report, outputs: Iterable[str] | None, layouts: bool
) -> None:
    message, source = graph_of(package), Source(package)
    fetches = None if outputs is None else _prune(source, [outputs] if isinstance(outputs, str) else list(outputs))
    graph = source.prepare(fetches, copy_weights=True)
    report.missing_ops = registry.unrunnable(list(source.nodes.values()))

    kept = [node for node in message.node if node.name in source.nodes]
    written: dict[Place, int] = {}
    for stored in kept:
        node = source.nodes[stored.name]
        if node.op == "ImmutableConst":
            array = registry.create_kernel(node, env=source.files)()
        elif node.op != "Const" or not isinstance(array := node.attrs.get("value"), np.ndarray):
            continue
        elif reason := _why_inline(node, array, report.min_bytes):
            count, size = report.inline.get(reason, (0, 0))
            report.inline[reason] = (
                count + 1,
                size + (sum(map(len, array.flat)) if array.dtype.hasobject else array.nbytes),
            )
            continue
        region = writer.add(node.name, array)
        _point_at_region(stored, array, region.name)
        if place_of(array) not in written:
            report.mapped_bytes += array.nbytes
        written[place_of(array)] = region.offset
        report.mapped_tensors += 1

    pruned = type(message)(node=kept, version=message.version)
    for part in ("versions", "library", "debug_info"):
        if message.HasField(part):
            getattr(pruned, part).CopyFrom(getattr(message, part))
    if fetches is not None:
        _drop_colocation(pruned)
    writer.add_section(GRAPH, pruned.SerializeToString(deterministic=True))
    report.prepared_bytes, report.layout_bytes = store(graph, writer, written, layouts)


def _prune(source: Source, outputs: list[str]) -> list[Ref]:
    if not outputs:
        raise InvalidArgumentError("outputs is empty, which would leave no graph")
    refs = [parse_tensor_name(name) for name in outputs]
    for ref in refs:
        source.check(ref)
    needed, pending = set(), [name for name, _ in refs]
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += [*(producer for producer, _ in source.nodes[name].inputs), *source.nodes[name].controls]
    source.nodes = {name: node for name, node in source.nodes.items() if name in needed}
    return [(name, TARGET if source.nodes[name].op in registry.EFFECT_ONLY else port) for name, port in refs]


def _why_inline(node: Node, array: Array, min_bytes: int) -> str | None:
    dtype = node.attrs.get("dtype")
    if not isinstance(dtype, DType) or not dtype.itemsize or dtype.quantized or dtype.name in ("uint32", "uint64"):
        return f"of dtype {dtype}, which TensorFlow does not map"
    return f"under the threshold of {min_bytes} bytes" if array.nbytes < min_bytes else None


def _point_at_region(stored: Message, array: Array, region: str) -> None:
    dtype = stored.attr["dtype"].type
    stored.ClearField("attr")
    stored.attr["dtype"].type = dtype
    shape = stored.attr["shape"].shape if region else stored.attr["value"].tensor.tensor_shape
    shape.SetInParent()
    for size in array.shape:
        shape.dim.add(size=size)
    if region:
        stored.op, stored.attr["memory_region_name"].s = "ImmutableConst", region.encode()
    else:  # an empty tensor can have no region
        stored.op, stored.attr["value"].tensor.dtype = "Const", dtype


def _drop_colocation(graph: Message) -> None:
    """TensorFlow refuses a node that asks to be placed with one that was pruned."""
    for node in graph.node:
        if "_class" in node.attr:
            del node.attr["_class"]
