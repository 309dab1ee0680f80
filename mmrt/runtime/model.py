"""Model: makes a Session's callables, from the plans that its package stores or else from its graph."""

from __future__ import annotations

import os
from functools import partial
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from mmrt import dtypes
from mmrt._core import FORK_GATE, Guard, Lock, MMapAllocation
from mmrt.errors import DataLossError, FailedPreconditionError, InvalidArgumentError, UnimplementedError, blame
from mmrt.executor._executor import Callable, Feed, RunCounts, kept_between_runs
from mmrt.runtime import program_store
from mmrt.runtime.program_store import INTERFACE, PROGRAMS, SMALL_CONSTANTS
from mmrt.storage.package import NEEDS, IndexedPackage, is_mapped

if TYPE_CHECKING:
    from collections.abc import Callable as Function
    from collections.abc import Iterator

    from mmrt.executor._executor import Plan, Runtime
    from mmrt.graph.interface import Interface
    from mmrt.graph.model import Graph
    from mmrt.runtime.kernels import SessionKernels
    from mmrt.runtime.op_segment import OpSegment
    from mmrt.runtime.planner import Planned, Planner
    from mmrt.storage.env import Env
    from mmrt.storage.package import Package

    Arrange = Function[[Iterator[Any]], Any]

Request = tuple[tuple[str, ...], tuple[str, ...]]  # the names of a call's fetches, and of its feeds


class Model:
    """While stored plans answer every call, the graph is not read, and the code that plans is not imported."""

    def __init__(
        self, package: Package, env: Env | None, runtime: Runtime, segment: OpSegment | None, handle: str
    ) -> None:
        self.path, self._runtime, self._handle = package.path, runtime, handle
        self._kernels: SessionKernels | None = None
        self._lock = Lock(reentrant=True)
        self._callables: WeakKeyDictionary[Callable, tuple[list[str], list[str]]] = WeakKeyDictionary()
        self._spare: dict[Request, Planned] = {}  # plans that have run, and that no caller has asked for yet
        self._planner: Planner | None = None
        self._stored: IndexedPackage | None = None  # the package, for as long as its plans hold
        self._guard, self._changes_at_start = package.guard, 0
        self.interface, self.counts = _stored_interface(package), RunCounts()
        if segment is not None:  # whose owner may look for the hold
            self._hold(segment)
        if env is not None and not _may_read_through(env, package):
            env = None
        if isinstance(package, IndexedPackage) and env is None:
            package = package.duplicate()  # the caller may close theirs
            if os.environ.get("MMRT_FOLD") != "0" and package.section(PROGRAMS) is not None:
                self._stored = package
                return
        self._start_planner(package, env)

    @property
    def has_changed(self) -> bool:
        return self._kernels is not None and self._kernels.changes() != self._changes_at_start

    @property
    def kernels(self) -> SessionKernels:
        with FORK_GATE, self._lock:
            return self._kernels or self._hold(None)

    @property
    def graph(self) -> Graph:
        with FORK_GATE, self._lock:
            return self._open_planner().graph

    def signatures(self) -> dict[str, Any]:
        from mmrt.storage.forms import SIGNATURES

        stored = self._stored
        return self.graph.signatures if stored is None else stored.json_section(PROGRAMS, SIGNATURES) or {}

    def missing_ops(self) -> dict[str, str]:
        """Return each op that the signatures or outputs need and that mmrt lacks, with a node that uses it."""
        stored = self._stored
        needed = None if stored is None else stored.json_section(NEEDS, {str: str})
        if needed == {}:
            return {}
        from mmrt.ops import registry
        from mmrt.runtime import needs

        return registry.lacking(needed or needs.needed_ops(self.graph))

    def stats(self) -> dict[str, Any]:
        """This takes no lock, so it never waits for planning, and it reads no graph that a run has not needed."""
        planner, (programs, private) = self._planner, kept_between_runs(self._runtime)
        package, shared = self._stored, sum(file.nbytes for file in self.files)
        if planner is not None:
            private += sum(planner.graph.private_constants().values())
        elif package is not None and not is_mapped(package.file):
            private += package.file.nbytes
        held = {"plans": len(self._callables), "programs": programs, "shared_bytes": shared, "private_bytes": private}
        return self.counts.report() | held

    @property
    def files(self) -> tuple[MMapAllocation, ...]:
        """The mapped files that runs read."""
        return self._guard.files

    @property
    def is_closed(self) -> bool:
        return self._runtime.closed

    def callable(self, fetches: list[str], feeds: list[str], labels: list[str], arrange: Arrange | None) -> Callable:
        """`labels` name the feeds in messages. `arrange` nests the results; without it, there is one fetch."""
        with FORK_GATE, self._lock, self._guard:
            plan, declared, silent = self._planned(fetches, feeds)
            if any(silent):
                arrange = partial(_with_nones, arrange or next, silent)
            inputs = map(self._feed, labels, declared)
            call = Callable(self._runtime, plan, inputs, arrange, self.path, self._guard, self.counts)
            self._callables[call] = fetches, feeds
        return call

    def callables(self) -> dict[Callable, Request]:
        """Return those that are still in use."""
        with FORK_GATE, self._lock:
            return {call: (tuple(fetches), tuple(feeds)) for call, (fetches, feeds) in self._callables.items()}

    def spare_callable(self, request: Request) -> Callable:
        """Return a callable whose plan, with its programs, goes to the first caller who asks for the same."""
        fetches, feeds = map(list, request)
        with FORK_GATE, self._lock, self._guard:
            plan, declared, _ = self._spare[self._key(fetches, feeds)] = self._planned(fetches, feeds)
            inputs = map(self._feed, feeds, declared)
            return Callable(self._runtime, plan, inputs, list, self.path, self._guard, self.counts)

    def usual_requests(self) -> list[Request]:
        """Return a call of each signature, or else of all outputs. The graph is read only if nothing else says."""
        if (interface := self.interface) is not None:
            needed = [name for name, port in interface.inputs.items() if not port.is_optional]
            return [(tuple(interface.output_names), tuple(needed))]
        if signatures := self.signatures():
            from mmrt.runtime.signatures import request_of

            return [request_of(sides) for sides in signatures.values()]
        if self._stored is not None and (stored := program_store.stored_requests(self._stored)):
            return [max(stored, key=lambda request: len(request[0]))]
        graph = self.graph
        return [(tuple(map(graph.names.of, graph.results())), tuple(map(graph.names.of, graph.inputs())))]

    def has_effects(self, request: Request) -> bool:
        """Say whether a call may change what a later one gives, or do anything but compute."""
        fetches, feeds = map(list, request)
        if (package := self._stored) is not None and program_store.has_plan(package, fetches, feeds):
            return False
        from mmrt.runtime import needs

        return needs.has_effects(self.graph, fetches, feeds)

    def close(self) -> None:
        self._runtime.close()
        with FORK_GATE, self._lock:
            self._planner = self._stored = None
            self._guard, self._spare = Guard(), {}
            for call in list(self._callables):
                call.close()
        if self._kernels is not None:
            self._kernels.release()

    def _hold(self, segment: OpSegment | None) -> SessionKernels:
        from mmrt.runtime.kernels import SessionKernels

        kernels = self._kernels = SessionKernels(segment, self._handle, self._runtime)
        if self._runtime.closed:
            kernels.release()
        return kernels

    def _key(self, fetches: list[str], feeds: list[str]) -> Request:
        default_port = ":0" if self.interface is None else ""
        wanted, given = (tuple([name.removesuffix(default_port) for name in names]) for names in (fetches, feeds))
        return wanted, given

    def _planned(self, fetches: list[str], feeds: list[str]) -> Planned:
        spare = self._spare.pop(self._key(fetches, feeds), None) if self._spare else None
        return spare or self._load(fetches, feeds) or self._plan(fetches, feeds)

    def _load(self, fetches: list[str], feeds: list[str], first: bool = True) -> Planned | None:
        """Return the call's first program, if that is wanted, or else its stored plan."""
        if (package := self._stored) is None:
            return None
        try:
            later = partial(self._other_shapes, fetches, feeds)
            if not (found := first and program_store.load_first(package, self._runtime, fetches, feeds, later)):
                from mmrt.runtime.stored_plans import load

                later = partial(self._plan_only, fetches, feeds)
                found = load(package, self._runtime, fetches, feeds, lambda: self.kernels, later)
        except DataLossError as error:
            raise blame(error, self.path) from None
        return found and (*found, [])

    def _other_shapes(self, fetches: list[str], feeds: list[str]) -> Plan:
        with FORK_GATE, self._lock:
            return (self._load(fetches, feeds, first=False) or self._plan(fetches, feeds))[0]

    def _feed(self, name: str, declared: tuple[dtypes.DType | None, tuple[int, ...] | None]) -> Feed:
        port = self.interface and (self.interface.inputs.get(name) or self.interface.overridable.get(name))
        return _feed(name, declared, port.sizes if port else None)

    def _plan_only(self, fetches: list[str], feeds: list[str]) -> Plan:
        with FORK_GATE, self._lock:
            return self._plan(fetches, feeds)[0]

    def _plan(self, fetches: list[str], feeds: list[str]) -> Planned:
        planner = self._open_planner()
        before, planned = planner.graph, planner.plan(fetches, feeds)
        if planner.graph is not before:
            self._stored, self._spare = None, {}
            for call, request in list(self._callables.items()):
                call.plan = planner.plan(*request)[0]
        return planned

    def _open_planner(self) -> Planner:
        if self._planner is not None:
            return self._planner
        if self._stored is None:
            raise FailedPreconditionError(f"the Session of {self.path} is closed")
        return self._start_planner(self._stored, None)

    def _start_planner(self, package: Package, env: Env | None) -> Planner:
        with FORK_GATE, self._guard:
            from mmrt.runtime.planner import Planner

            for checks in package.pending_checks if isinstance(package, IndexedPackage) else ():
                checks.require(checks.parts(), threads=self._runtime.threads)  # a prepared graph may read any of them
            planner = self._planner = Planner(package, env, self.kernels)
        self._guard, self.interface = planner.guard, self.interface or planner.graph.interface
        for target in planner.graph.startup:
            plan = planner.plan_refs([target], [])[0]
            Callable(self._runtime, plan, (), list, self.path, self._guard, RunCounts())()
        self._changes_at_start = self.kernels.changes()
        return planner


def _stored_interface(package: Package) -> Interface | None:
    if not isinstance(package, IndexedPackage) or package.section(INTERFACE, checked=False) is None:
        return None
    from mmrt.graph.interface import FORM, Interface

    return Interface(program_store.packed_section(package, INTERFACE, FORM))


def _may_read_through(env: Env, package: Package) -> bool:
    """Say whether `env` could give the graph a constant. What `convert` wrote names only its own numbered regions."""
    from mmrt.storage.filesystem import PREFIX

    if not isinstance(package, IndexedPackage) or package.section(SMALL_CONSTANTS, checked=False) is None:
        return True
    with package.guard:
        regions = len(package.index.names(True)) if len(package) else 0
    for number in range(regions):
        try:
            env.new_read_only_memory_region_from_file(f"{PREFIX}{number}")
        except UnimplementedError:  # which leaves the name to the package
            continue
        except Exception:  # the Session reports it, if the graph does read this one
            pass
        return True
    return False


def _with_nones(arrange: Arrange, silent: list[bool], results: Iterator[Any]) -> Any:
    return arrange(None if nothing else next(results) for nothing in silent)


def _feed(name: str, declared: tuple[dtypes.DType | None, tuple[int, ...] | None], named_sizes: Any) -> Feed:
    kind, sizes = declared
    if kind is dtypes.BY_NAME["variant"]:
        from mmrt.ops.variants import from_feed

        return Feed(None, None, from_feed)
    dtype = kind.numpy if kind and (kind.itemsize or kind is dtypes.STRING) else None

    def convert(value: Any) -> dtypes.Array:
        from mmrt.coercion import coerce
        from mmrt.graph.node import Shape

        array = coerce(value, dtype, f"the feed {name!r}")
        if named_sizes == () and array.size == 1:  # ONNX Runtime's callers often give [x] for a scalar
            return array.reshape(())
        if sizes is not None and not (shape := Shape(sizes)).admits(array.shape):
            from mmrt.graph.interface import shape_text

            needed = shape_text(named_sizes or shape)
            hint = ". Add a batch axis with x[None]." if shape.admits((1, *array.shape)) else ""
            raise InvalidArgumentError(f"the feed {name!r} has shape {list(array.shape)}, but needs {needed}{hint}")
        return array

    return Feed(dtype, sizes, convert)
