"""Converting a model from one format to another."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from tqdm import tqdm

from mmrt import formats, frontends
from mmrt._core import Tensor
from mmrt.converter import plan_writer
from mmrt.converter.narrow_writer import NarrowWriter
from mmrt.converter.narrowing import narrow
from mmrt.converter.report import Report
from mmrt.converter.spill import Spill
from mmrt.errors import Error, InvalidArgumentError, ResourceExhaustedError
from mmrt.executor._executor import pack
from mmrt.formats import numpy, safetensors
from mmrt.formats.tensorflow import graphdef
from mmrt.runtime import needs
from mmrt.runtime.program_store import INTERFACE
from mmrt.runtime.source import Source
from mmrt.storage.atomic import AtomicFile
from mmrt.storage.entry import Entry
from mmrt.storage.filesystem import Path
from mmrt.storage.package import GRAPH, NEEDS, Package
from mmrt.storage.writer import Writer

DEFAULT_MIN_BYTES = 10_000  # as in TensorFlow's converter
PRECISIONS = ("float32", "int16", "int8")

_EXPORTS = (".safetensors", ".npz", ".pb")
_ONLY_READ = (".gguf", ".json", ".npy", ".onnx", ".pbtxt", ".pt", ".pth", ".tflite")


def convert(
    source: Any,
    destination: Path,
    *,
    min_bytes: int = DEFAULT_MIN_BYTES,
    outputs: Iterable[str] | None = None,
    layouts: bool = True,
    strict: bool = False,
    progress: bool = False,
    precision: str = "float32",
) -> Report:
    """Write anything that `mmrt.open` reads as a package, or by `destination`'s suffix as .safetensors, .npz or .pb.

    In a package, a graph's constants of `min_bytes` or more become mapped tensors; `outputs` keeps only what those
    tensors, or those keys of its signatures, need; and `layouts` also stores weights as the kernels read them fastest.
    `strict` refuses a graph whose outputs need an op that mmrt lacks. `progress` draws a bar on a terminal.
    A `precision` of "int16" or "int8" stores a graph's weights as such integers, and multiplies in them.
    """
    if not isinstance(min_bytes, int | np.integer) or min_bytes < 1:
        raise InvalidArgumentError(f"the size threshold must be a positive number of bytes, not {min_bytes!r}")
    if not isinstance(precision, str) or precision not in PRECISIONS:
        raise InvalidArgumentError(f"precision must be one of {', '.join(PRECISIONS)}, not {precision!r}")
    report = Report(os.fsdecode(destination), min_bytes, precision=precision)
    suffix = os.path.splitext(report.path)[1].lower()
    if suffix in _ONLY_READ:
        raise InvalidArgumentError(f"cannot write {report.path}: mmrt writes .mmrt, {', '.join(_EXPORTS)}")
    if suffix in _EXPORTS and outputs is not None:
        raise InvalidArgumentError("outputs can be chosen only for a .mmrt. Convert to that first, then onwards.")
    if suffix in _EXPORTS and precision != "float32":
        raise InvalidArgumentError(f"only a .mmrt can hold a model in {precision}, not a {suffix}")
    try:
        with formats.open(source) as package, Spill(os.path.dirname(report.path) or ".", package.files) as spill:
            if precision != "float32" and not frontends.has_graph(package):
                raise InvalidArgumentError(f"{package.path} holds weights but no graph to run in {precision}")
            for checks in package.checks:
                checks.require_all(unmap=True)
            if strict and suffix == ".pb" and frontends.has_graph(package):
                needs.require_ops(Source(package, keep=spill.keep).prepare_whole(), package.path)
            if suffix in _EXPORTS:
                with AtomicFile(destination, has_checksums=suffix == ".npz") as file, package.guard:
                    file.after_block.append(spill.release)
                    _export(package, file, suffix, report, progress)
            else:
                with _writing(package, spill, destination, fsync=True) as writer:
                    if frontends.has_graph(package) or outputs is not None:
                        with _bar(writer.file, None, progress):
                            _write_graph(package, spill, writer, report, outputs, layouts, strict)
                    else:
                        _copy(package, writer, report, progress)
    except Error:
        raise
    except MemoryError as error:
        raise ResourceExhaustedError(f"converting to {report.path} ran out of memory: {error}") from None
    report.file_bytes = os.path.getsize(destination)
    return report


def write_runnable(package: Package, path: str, sections: Mapping[str, bytes]) -> None:
    """Write a model that is open already as `convert` does when `strict`, and add `sections`. It is not synced."""
    with Spill(os.path.dirname(path), package.files) as spill, _writing(package, spill, path, fsync=False) as writer:
        _write_graph(package, spill, writer, Report(path, DEFAULT_MIN_BYTES), None, layouts=True, strict=True)
        for name, content in sections.items():
            writer.add_section(name, content)


@contextmanager
def _writing(package: Package, spill: Spill, path: Path, fsync: bool) -> Iterator[NarrowWriter]:
    writer = NarrowWriter(path, package.metadata, fsync=fsync)
    with writer, package.guard:
        writer.file.after_block.append(spill.release)
        yield writer


def _write_graph(
    package: Package, spill: Spill, writer: NarrowWriter, report: Report, outputs: Any, layouts: bool, strict: bool
) -> None:
    """Write what the model's frontend stores, and then the prepared graph."""
    source = Source(package, keep=spill.keep)
    fetches = None if outputs is None else source.prune_to([outputs] if isinstance(outputs, str) else list(outputs))
    graph = source.prepare_whole(fetches)
    if strict:
        needs.require_ops(graph, package.path)
    report.missing_ops = source.missing_ops(graph, is_pruned=fetches is not None)
    narrowed = narrow(graph, report.precision, spill.keep)
    if report.precision != "float32" or not package.has_graph(GRAPH):  # TensorFlow can still map its own tensors
        writer.replace(narrowed, [*graph.constants.values(), *graph.views.values()])
    offsets = writer.as_written(source.graph.store(package, source.graph, fetches, writer, report))
    if graph.interface is not None:
        writer.add_section(INTERFACE, pack(graph.interface.described))
    plan_writer.store(graph, writer, offsets, layouts, report)
    if report.program_bytes:  # with which a Session does not read the graph
        writer.add_section(NEEDS, json.dumps(needs.needed_ops(graph)).encode())


def _copy(package: Package, writer: Writer, report: Report, progress: bool) -> None:
    with _streaming(_entries(package), writer.file, report, progress) as entries:
        for name, entry in entries.items():
            writer.add(name, entry.read())


def _entries(package: Package) -> dict[str, Entry]:
    return {name: package.entry(name) for name in package}


def _export(package: Package, file: AtomicFile, suffix: str, report: Report, progress: bool) -> None:
    listed = _entries(package) if suffix == ".pb" else _entries(package) | graphdef.inline_constants(package)
    with _streaming(listed, file, report, progress) as entries:
        if suffix == ".pb":
            graphdef.write(file, entries, package)
        else:
            (numpy if suffix == ".npz" else safetensors).write(file, entries, package.metadata)


@contextmanager
def _bar(file: AtomicFile, total: int | None, shown: bool) -> Iterator[None]:
    """Even a hidden bar would start a thread, and take a lock that a killed worker leaves held for all its siblings."""
    if not shown:
        yield
        return
    with tqdm(total=total, unit="B", unit_scale=True, leave=False, disable=None) as bar:
        file.after_block.append(lambda position: bar.update(min(position, total or position) - bar.n))
        yield


@contextmanager
def _streaming(
    entries: dict[str, Entry], file: AtomicFile, report: Report, progress: bool
) -> Iterator[dict[str, Entry]]:
    """Give entries whose reads are counted, and unmap the tensor read before, so that memory stays bounded."""
    previous: list[Tensor] = []

    def read(entry: Entry) -> Tensor:
        if previous:
            previous.pop().raw().evict(from_cache=False)
        previous.append(entry.read())
        report.mapped_tensors += 1
        report.mapped_bytes += entry.nbytes
        return previous[0]

    with _bar(file, sum(entry.nbytes for entry in entries.values()), progress):
        yield {name: Entry(e.dtype, e.shape, partial(read, e), e.quantization) for name, e in entries.items()}
