"""Session: runs a graph."""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterable, Iterator, Mapping
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from mmrt import dtypes, formats
from mmrt._core import Allocation, MMapAllocation
from mmrt.dtypes import Array, DType
from mmrt.errors import Error, FailedPreconditionError, InvalidArgumentError
from mmrt.formats.opened import Opened
from mmrt.graph.node import TARGET, Node, Ref, Shape, ordered, parse_tensor_name, tensor_name
from mmrt.ops import registry
from mmrt.runtime import prepared
from mmrt.runtime._native import Callable, Feed, Runtime, blame
from mmrt.runtime.lowering import LOWERINGS
from mmrt.runtime.op_segment import OpSegment
from mmrt.runtime.plan import Kernels, plan
from mmrt.runtime.prepared import PLACEHOLDERS, Graph
from mmrt.storage.package import IndexedPackage, Package
from mmrt.threads import MAX_THREADS, default_threads

if TYPE_CHECKING:
    from mmrt.runtime.source import Source
    from mmrt.storage.env import Env

_MOST_PLANS = 64
_handles = count(1)


class Session:
    """Runs the graph of a `.mmrt`, a package that TensorFlow wrote, or a frozen `.pb` or `.pbtxt`.

    Any number of threads may run one Session. `threads` is how many a single run may use. ImmutableConst nodes
    reach files outside the package only through `env`. Kernels and variables are kept in `op_segment`.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Package,
        threads: int | None = None,
        *,
        env: Env | None = None,
        op_segment: OpSegment | None = None,
    ) -> None:
        if threads is not None and not (isinstance(threads, int | np.integer) and 1 <= threads <= MAX_THREADS):
            raise InvalidArgumentError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
        if isinstance(model, Package):
            package = model
        elif env is not None and isinstance(model, str) and "://" in model:
            package = formats.read(Opened(env.new_read_only_memory_region_from_file(model), model, False, "auto", True))
        else:
            package = formats.open(model)
        self.path = package.path
        self._model: _Model | None = _Model(package, env)
        self._runtime = Runtime(threads or default_threads(), os.environ.get("MMRT_ISA"))
        self.op_segment = OpSegment() if op_segment is None else op_segment
        self.handle = f"session-{next(_handles)}"
        self._kernels = Kernels(self.op_segment, self.handle, self._runtime)
        self._plans: dict[Hashable, Callable] = {}

    @property
    def threads(self) -> int:
        return self._runtime.threads

    @property
    def instruction_set(self) -> str:
        return self._runtime.instruction_set

    @property
    def inputs(self) -> dict[str, tuple[DType | None, Shape | None]]:
        """The dtype and shape of each placeholder, by tensor name. A size of -1 is any; None is unknown."""
        nodes = self._open().graph.nodes.values()
        return {f"{node.name}:0": _declared(node) for node in nodes if node.op in PLACEHOLDERS}

    @property
    def outputs(self) -> list[str]:
        """The tensors that nothing in the graph reads, or those that `convert` pruned it to."""
        graph = self._open().graph
        found = [ref for ref in graph.outputs if ref[1] != TARGET]
        computed = [ref for ref in found if (node := graph.nodes.get(graph.aliases.get(ref, ref)[0])) and (
            node.op not in PLACEHOLDERS or ref in graph.aliases)]  # fmt: skip
        return [tensor_name(ref) for ref in computed or found]

    def private_constants(self) -> dict[str, int]:
        """Return the bytes of each constant that lies in this process's own memory, and not in a mapped file."""
        constants = self._open().graph.constants
        return {tensor_name(ref): array.nbytes for ref, array in constants.items() if not _is_mapped(array)}

    def run(self, fetches: Any, feed_dict: Mapping[str, Any] | None = None) -> Any:
        """Return the values of `fetches`: a tensor's name, or any nest of lists, tuples and dicts of names.

        A name without `:N` means output 0. A node with no outputs is run, and gives None.
        """
        feeds = {} if feed_dict is None else feed_dict
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise InvalidArgumentError(
                f"feeds must be a dict from tensor names to values, not a {type(feeds).__name__}"
            )
        key = (fetches if type(fetches) is str else _freeze(fetches)), *feeds
        call = self._plans.get(key)
        if call is None:
            call = self.make_callable(fetches, feeds)
            for stale in list(self._plans)[: -_MOST_PLANS + 1]:
                self._plans.pop(stale, None)
            self._plans[key] = call
        return call(*feeds.values())

    def make_callable(self, fetches: Any, feed_list: Iterable[str] = ()) -> Callable:
        """Return a function that takes a value for each name in `feed_list`, and returns what `run` would."""
        model = self._open()
        feed_names = [feed_list] if isinstance(feed_list, str) else list(feed_list or ())
        structure = _freeze(fetches)
        feeds, wanted = [_parse(name) for name in feed_names], [_parse(name) for name in _names(structure)]
        if len(set(feeds)) < len(feeds):
            raise InvalidArgumentError(f"a tensor is fed twice in {feed_names}")
        graph = model.graph_for(feeds, wanted)
        inputs, results = ([graph.aliases.get(ref, ref) for ref in refs] for refs in (feeds, wanted))
        silent = [ref not in graph.constants and _gives_nothing(graph.nodes[ref[0]]) for ref in results]
        outputs = [ref for ref, nothing in zip(results, silent, strict=True) if not nothing]
        given = set(inputs)
        try:
            nodes = ordered(graph.nodes, [ref[0] for ref in results if ref not in given], given)
            routine = plan(graph, nodes, inputs, outputs, self._kernels)
        except Error as error:
            raise blame(error, self.path) from error.__cause__
        specs = [_feed(name, graph.nodes[ref[0]]) for name, ref in zip(feed_names, inputs, strict=True)]
        arrange = None if isinstance(structure, str) and outputs else partial(_arrange, structure, silent)
        return Callable(self._runtime, routine, specs, arrange, self.path)

    def close(self) -> None:
        """Stop the threads, and release the kernels, variables and mapping. Runs in progress finish."""
        self._runtime.close()
        self._model = None
        self._plans.clear()
        self._kernels.release()

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<mmrt.Session {self.path!r}{', closed' * (self._model is None)}>"

    def _open(self) -> _Model:
        if (model := self._model) is None:
            raise FailedPreconditionError(f"the Session of {self.path} is closed")
        return model


class _Model:
    """A prepared graph, and the source to go back to for a tensor that the passes removed."""

    def __init__(self, package: Package, env: Env | None) -> None:
        self._source: Source | None = None
        graph = None
        if isinstance(package, IndexedPackage) and env is None:
            self._package = IndexedPackage(package.file, package.path, package.index)  # the caller may close theirs
            graph = prepared.read(package) if os.environ.get("MMRT_FOLD") != "0" else None
        if graph is None:
            self._source = _read_source(package, env)
            graph = self._source.prepare()
        self.graph: Graph = graph

    def graph_for(self, feeds: list[Ref], fetches: list[Ref]) -> Graph:
        graph, nodes = self.graph, self.graph.nodes
        if all(port == 0 and name in nodes and nodes[name].op in PLACEHOLDERS for name, port in feeds) and all(
            ref in graph.aliases
            or ref in graph.constants
            or (ref[0] in nodes and (ref[1] == 0 or ref in graph.outputs))
            for ref in fetches
        ):
            return graph
        if self._source is None:
            self._source = _read_source(self._package, None)
        for ref in (*feeds, *fetches):
            self._source.check(ref)
        return self._source.prepare(fetches, feeds, graph)


def _read_source(package: Package, env: Env | None) -> Source:
    from mmrt.runtime.source import Source  # imports protobuf, which a prepared graph never needs

    return Source(package, env)


def _parse(name: object) -> Ref:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"a tensor is named by a str such as 'logits:0', not by {name!r}")
    return parse_tensor_name(name)


def _freeze(fetches: Any) -> Any:
    """Return a hashable copy of a nest of fetches: a name, or (type, keys, items)."""
    if isinstance(fetches, Mapping):
        return dict, tuple(fetches), tuple([_freeze(item) for item in fetches.values()])
    if isinstance(fetches, list | tuple):
        return type(fetches), (), tuple([_freeze(item) for item in fetches])
    _parse(fetches)
    return fetches


def _names(structure: Any) -> list[str]:
    return [structure] if isinstance(structure, str) else [name for item in structure[2] for name in _names(item)]


def _arrange(structure: Any, silent: list[bool], results: Iterator[Any]) -> Any:
    return _rebuild(structure, (None if nothing else next(results) for nothing in silent))


def _rebuild(structure: Any, values: Iterator[Any]) -> Any:
    if isinstance(structure, str):
        return next(values)
    kind, keys, items = structure
    rebuilt = [_rebuild(item, values) for item in items]
    return dict(zip(keys, rebuilt, strict=True)) if kind is dict else getattr(kind, "_make", kind)(rebuilt)


def _gives_nothing(node: Node) -> bool:
    return node.op not in LOWERINGS and node.op not in PLACEHOLDERS and registry.output_count(node) == 0


def _declared(placeholder: Node) -> tuple[DType | None, Shape | None]:
    dtype, shape = placeholder.attrs.get("dtype"), placeholder.attrs.get("shape")
    return dtype if isinstance(dtype, DType) else None, shape if isinstance(shape, Shape) else None


def _feed(name: str, placeholder: Node) -> Feed:
    declared, shape = _declared(placeholder)
    dtype = declared.numpy if declared and (declared.itemsize or declared is dtypes.STRING) else None

    def convert(value: Any) -> Array:
        array = dtypes.coerce(value, dtype, f"the feed {name!r}")
        if shape is not None and not shape.admits(array.shape):
            hint = ". Add a batch axis with x[None]." if shape.admits((1, *array.shape)) else ""
            raise InvalidArgumentError(f"the feed {name!r} has shape {list(array.shape)}, but needs {shape}{hint}")
        return array

    return Feed(dtype, shape, convert)


def _is_mapped(owner: Any) -> bool:
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return isinstance(owner, Allocation) and isinstance(owner.root, MMapAllocation)
