"""Session: runs a graph."""

from __future__ import annotations

import os
from collections.abc import Mapping
from contextvars import ContextVar
from functools import cached_property, partial
from itertools import count
from typing import TYPE_CHECKING, Any

import numpy as np

from mmrt import dtypes, formats
from mmrt.errors import FailedPreconditionError, InvalidArgumentError
from mmrt.executor._executor import Callable, Runtime
from mmrt.formats.opened import Opened
from mmrt.runtime.model import Model
from mmrt.storage.package import IndexedPackage, Package

if TYPE_CHECKING:
    from collections.abc import Hashable, Iterable, Iterator

    from mmrt.graph.interface import Interface, Port
    from mmrt.graph.types import TensorType
    from mmrt.runtime.op_segment import OpSegment
    from mmrt.runtime.signatures import Signature
    from mmrt.storage.env import Env

MAX_THREADS = 256
_MOST_CALLABLES = 64  # that `run` keeps, one for each set of fetches and feeds
_handles = count(1)

# While a Live loads a version, the list to which each new Session adds itself, wherever the caller makes it.
OPENED: ContextVar[list[Session] | None] = ContextVar("opened", default=None)


class Session:
    """Runs a `.mmrt`, an ONNX model, a SavedModel, a package that TensorFlow wrote, or a frozen `.pb` or `.pbtxt`.

    Any number of threads may run one Session. `threads` is how many a single run may use. ImmutableConst nodes
    reach files outside the package only through `env`. Kernels and variables are kept in `op_segment`.
    An ONNX model runs from the host's prepared copy of it. `verify` is as in `mmrt.open`, and a Package keeps
    what it was opened with.
    """

    def __init__(
        self,
        model: str | os.PathLike[str] | Package,
        threads: int | None = None,
        *,
        env: Env | None = None,
        op_segment: OpSegment | None = None,
        verify: bool = True,
    ) -> None:
        if threads is not None and not (isinstance(threads, int | np.integer) and 1 <= threads <= MAX_THREADS):
            raise InvalidArgumentError(f"threads must be a whole number from 1 to {MAX_THREADS}, not {threads!r}")
        if isinstance(model, Package):
            package = model if isinstance(model, IndexedPackage) else _prepared(model)
        elif env is not None and isinstance(model, str) and "://" in model:
            opened = Opened(env.new_read_only_memory_region_from_file(model), model, False, "auto", True)
            opened.verify = verify
            package = formats.read(opened, _read_foreign)
        else:
            package = formats.open_expecting(model, None, verify=verify, foreign=_read_foreign)
        self.path = package.path
        self.mapped_path: str = getattr(package.file.root, "name", package.path)  # which may be the host's copy
        self._recipe = package.origin if env is None else None, threads
        self.handle = f"session-{next(_handles)}"
        if threads is None:
            from mmrt.threads import default_threads

            threads = default_threads()
        self._runtime = Runtime(threads, os.environ.get("MMRT_ISA"))  # first, so that the checks' workers are kept
        for checks in package.pending_checks:  # some bytes are read by no run, and the caller's may be locked in memory
            checks.require_ahead(threads=threads, unmap=package is not model)
        self._model = Model(package, env, self._runtime, op_segment, self.handle)
        self._callables: dict[Hashable, Callable] = {}
        if (sessions := OPENED.get()) is not None:
            sessions.append(self)

    @property
    def op_segment(self) -> OpSegment:
        return self._model.kernels.segment

    @property
    def threads(self) -> int:
        return self._runtime.threads

    @property
    def instruction_set(self) -> str:
        return self._runtime.instruction_set

    @property
    def interface(self) -> Interface | None:
        """What an ONNX model declares of its inputs and outputs, with their named sizes. Other models have None."""
        return self._model.interface

    @property
    def inputs(self) -> dict[str, TensorType]:
        """The dtype and shape of each placeholder, by tensor name. A size of -1 is any; None is unknown."""
        if self.interface is not None:
            return {name: _type_of(port) for name, port in self.interface.inputs.items()}
        graph = self._model.graph
        return {graph.names.of(ref): declared for ref, declared in graph.inputs().items()}

    @property
    def outputs(self) -> list[str]:
        """What `convert` pruned the graph to, else what the model declares, else the tensors that nothing reads."""
        if self.interface is not None:
            return self.interface.output_names.copy()
        graph = self._model.graph
        return [graph.names.of(ref) for ref in graph.results()]

    @cached_property
    def signatures(self) -> Mapping[str, Signature]:
        """A SavedModel's signatures, each a function from inputs by keyword to a dict of results."""
        from mmrt.runtime.signatures import Signatures

        return Signatures(self._model)

    def private_constants(self) -> dict[str, int]:
        """Return the bytes of each constant that lies in this process's own memory, and not in a mapped file."""
        return self._model.graph.private_constants()

    def missing_ops(self) -> dict[str, str]:
        """Return each op that the model needs and that is neither built in nor registered, with a node that uses it."""
        return self._model.missing_ops()

    def stats(self) -> dict[str, Any]:
        """Return, ready for JSON, how many runs there were, how long they took, and what the Session holds."""
        return self._model.stats()

    def run(self, fetches: Any, feed_dict: Mapping[str, Any] | None = None) -> Any:
        """Return the values of `fetches`: a tensor's name, or any nest of lists, tuples and dicts of names.

        None stands for the list of all `outputs`. In a TensorFlow graph, a name without `:N` means output 0, and a
        node with no outputs gives None.
        """
        feeds = {} if feed_dict is None else feed_dict
        if type(feeds) is not dict and not isinstance(feeds, Mapping):
            raise InvalidArgumentError(
                f"feeds must be a dict from tensor names to values, not a {type(feeds).__name__}"
            )
        key = (fetches if type(fetches) is str or fetches is None else _freeze(fetches)), *feeds
        call = self._callables.get(key)
        if call is None:
            try:
                call = self.make_callable(fetches, feeds)
            except Exception:
                self._model.counts.add_failure()
                raise
            for stale in list(self._callables)[: -_MOST_CALLABLES + 1]:
                self._callables.pop(stale, None)
            self._callables[key] = call
        return call(*feeds.values())

    def make_callable(self, fetches: Any, feed_list: Iterable[str] = ()) -> Callable:
        """Return a function that takes a value for each name in `feed_list`, and returns what `run` would."""
        names = [feed_list] if isinstance(feed_list, str) else list(feed_list or ())
        structure = _freeze(self.outputs if fetches is None else fetches)
        wanted, given, interface = _names(structure), [*map(_checked, names)], self.interface
        is_flat_list = structure == (list, (), tuple(wanted))
        arrange = None if isinstance(structure, str) else list if is_flat_list else partial(_rebuild, structure)
        try:
            return self._model.callable(wanted, given, given, arrange)
        except InvalidArgumentError:
            if interface and set(given) <= {*interface.inputs, *interface.overridable}:  # else not all may be needed
                interface.require_inputs(given, self.path)
            raise

    def close(self) -> None:
        """Stop the threads, and release the kernels, variables and mapping. Runs in progress finish."""
        self._model.close()
        self._callables.clear()

    def __reduce__(self) -> tuple[Any, ...]:
        """Refer to the model, which is opened again with the same `threads`."""
        if self._runtime.closed:
            why = "it is closed"
        elif self._recipe[0] is None:
            why = "it has an env, or no path"
        elif self._model.has_changed:
            why = "its variables or tables have changed"
        else:
            return type(self), self._recipe
        raise FailedPreconditionError(f"the Session of {self.path} cannot be pickled as a reference, because {why}")

    def __enter__(self) -> Session:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<mmrt.Session {self.path!r}{', closed' * self._runtime.closed}>"


def _prepared(package: Package) -> Package:
    from mmrt.prepared_copy import prepared  # which a .mmrt does without

    return prepared(package)


def _read_foreign(opened: Opened) -> Package:
    """Pickles name this function."""
    from mmrt.prepared_copy import read

    return read(opened)


def _type_of(port: Port) -> TensorType:
    from mmrt.graph.node import Shape

    if port.containers:
        return dtypes.BY_NAME["variant"], None
    return dtypes.BY_NAME.get(port.dtype), None if port.shape is None else Shape(port.shape)


def _checked(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidArgumentError(f"a tensor is named by a str such as 'logits:0', not by {name!r}")
    return name


def _freeze(fetches: Any) -> Any:
    """Return a hashable copy of a nest of fetches: a name, or (type, keys, items)."""
    if isinstance(fetches, (list, tuple)):
        return type(fetches), (), tuple([item if type(item) is str else _freeze(item) for item in fetches])
    if isinstance(fetches, Mapping):
        return dict, tuple(fetches), tuple([_freeze(item) for item in fetches.values()])
    return _checked(fetches)


def _names(structure: Any) -> list[str]:
    return [structure] if isinstance(structure, str) else [name for item in structure[2] for name in _names(item)]


def _rebuild(structure: Any, values: Iterator[Any]) -> Any:
    if isinstance(structure, str):
        return next(values)
    kind, keys, items = structure
    rebuilt = [_rebuild(item, values) for item in items]
    return dict(zip(keys, rebuilt, strict=True)) if kind is dict else getattr(kind, "_make", kind)(rebuilt)
