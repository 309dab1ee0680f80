"""Package: a model file, open, as a read-only mapping from names to tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from mmrt._core import (
    ALL_PASSED,
    Allocation,
    Guard,
    Index,
    MMapAllocation,
    Passes,
    Tensor,
    find_index,
    protect_views,
    root_of,
)
from mmrt.dtypes import Array
from mmrt.errors import DataLossError, FailedPreconditionError, NotFoundError

if TYPE_CHECKING:
    from mmrt.memory import Memory
    from mmrt.storage.checks import Checks, Part
    from mmrt.storage.entry import Entry
    from mmrt.storage.index_checks import IndexChecks

ALIGNMENT = 64
INDEX_REGION = "mmrt.index"
GRAPH = "graph"  # the section that is TensorFlow's default graph
ONNX_GRAPH = "onnx"  # the section that is an ONNX model, less its weights
SERVING = "serving"  # the section that holds a SavedModel's signatures, and how it starts
NEEDS = "needs"  # the section that lists the ops, other than native ones, that a model with programs needs
QUANTIZATION = "quantization/"  # with a tensor's name, the section that holds its quantization
NARROW = "narrow/"  # with a tensor's name, the section that says how a narrow matrix holds it
NARROW_VERSION = 2  # of the format, from which there are such tensors
WIDENED = "narrow://"  # with the name of one, what stands for its region in a GraphDef
WORTH_SHARING = 1 << 20  # bytes that cannot be mapped in place, below which each process copies them for itself


class Package(Mapping[str, Tensor]):
    """The tensors of a file. They, and every view of them, outlive `close`."""

    format: str
    path: str
    origin: Any = None  # what it pickles as, if it was opened by its path
    stands_for: str | None = None  # the identity of the model, if this is the host's prepared copy of one
    _checks: Sequence[Checks] = ()

    def __init__(self, file: Allocation, path: str, format: str) -> None:
        self._file: Allocation | None = file
        self._guard = Guard((file,))  # of the main file alone, which is all that a lookup reads
        self.path = path
        self.format = format

    @property
    def file(self) -> Allocation:
        """The bytes of the whole file."""
        if self._file is None:
            raise self._closed()
        return self._file

    @property
    def closed(self) -> bool:
        return self._file is None

    @property
    def files(self) -> list[Allocation]:
        """The bytes of every file that the tensors lie in."""
        return list(self.files_by_path.values())

    @property
    def files_by_path(self) -> dict[str, Allocation]:
        return {self.path: self.file}

    @property
    def guard(self) -> Guard:
        """A context inside which a changed file raises DataLossError, and never kills the process."""
        return Guard(self.files)

    @property
    def checks(self) -> Sequence[Checks]:
        """One for each set of its files that has checksums."""
        return self._checks

    @property
    def pending_checks(self) -> list[Any]:
        """Those of `checks` that may still have a part to check before its use."""
        return [checks for checks in self._checks if checks.pending]

    @property
    def copied(self) -> str | None:
        """Why the whole file was copied into memory, or None if it was not."""
        return self.file.root.copied

    @property
    def metadata(self) -> dict[str, str]:
        return {}

    @property
    def content_id(self) -> str | None:
        """A hash of everything in the package, or None for a format that stores none."""
        return None

    def has_graph(self, section: str) -> bool:
        """Say whether it holds a graph of the format that a `.mmrt` keeps in this section."""
        return False

    def entry(self, name: str) -> Entry:
        """Describe a tensor without touching its bytes."""
        return _entry_of(self[name])

    def one_of_all(self, name: str) -> Tensor:
        """Return a tensor to a caller who takes them all. It is shared with the host if it can be, and else is new."""
        return self[name]

    def arrays(self) -> dict[str, Array]:
        """Return a read-only NumPy view of every tensor."""
        self.check_tensors(self)
        return {name: tensor.numpy() for name, tensor in self.items()}

    def check_tensors(self, names: Iterable[str]) -> None:
        """Check together, and so on several threads, what reading these tensors would check one by one."""
        if not self.pending_checks:
            return
        awaited: dict[Checks, list[Part]] = {}
        for checks, parts in filter(None, (self.entry(name).awaits for name in names)):
            awaited.setdefault(checks, []).extend(parts)
        for checks, parts in awaited.items():
            checks.require(parts)

    def memory(self) -> Memory:
        """Return the bytes that this process has mapped, resident, as its proportional share, and to itself."""
        from mmrt.memory import memory_of

        return memory_of([*(file.root for file in self.files), *self._copied_tensors()])

    def prefetch(self, names: Iterable[str] | None = None) -> None:
        """Read the named tensors, or everything, into memory now."""
        for part in self._parts(names):
            part.prefetch()

    def lock(self, names: Iterable[str] | None = None) -> None:
        """Read the named tensors, or everything, into memory and keep them there until `evict`."""
        for part in self._parts(names):
            part.lock()

    def evict(self, names: Iterable[str] | None = None) -> None:
        """Unlock the named tensors, or everything, and give their pages back. They stay valid, and reload on use."""
        for part in self._parts(names):
            part.evict()

    @property
    def has_checksums(self) -> bool:
        return self.content_id is not None

    def verify(self, *, unmap: bool = False) -> None:
        """Read and check every byte, even if the file has passed before. Raises DataLossError, naming the damage.

        With `unmap`, pages leave this process's resident set again once they are checked.
        """
        if self.closed:
            raise self._closed()
        if not self.has_checksums:
            raise FailedPreconditionError(
                f"{self.path} is a {self.format} file, a format with no checksums to verify. `mmrt convert` adds them."
            )
        with self.guard:
            for checks in self.checks:
                checks.verify(unmap=unmap)

    def close(self) -> None:
        """Let go of the file. It is unmapped when the last tensor or view of it is gone."""
        self._file, self._guard, self._checks = None, Guard(), ()

    def __reduce__(self) -> tuple[Any, ...]:
        if self.origin is None:
            raise FailedPreconditionError(f"{self.path} was not opened by its path, so no pickle can refer to it")
        return self.origin.__reduce__()  # type: ignore[no-any-return]

    def __enter__(self) -> Package:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __eq__(self, other: object) -> bool:
        return self is other

    def __hash__(self) -> int:
        return id(self)

    def __repr__(self) -> str:
        return f"<mmrt.Package {self.path!r}, {'closed' if self.closed else f'{len(self)} tensors'}>"

    def _copied_tensors(self) -> list[Allocation]:
        return []

    def _parts(self, names: Iterable[str] | None) -> list[Allocation]:
        if names is None:
            return self.files
        with self.guard:
            return [self._stored(name).raw() for name in ([names] if isinstance(names, str) else names)]

    def _stored(self, name: str) -> Tensor:
        """Return a tensor as the file holds it."""
        return self[name]

    def _closed(self) -> FailedPreconditionError:
        return FailedPreconditionError(f"{self.path} is closed")

    def _missing(self, name: object) -> NotFoundError:
        return NotFoundError(f"{self.path} has no tensor named {name!r}")


class IndexedPackage(Package):
    """A `.mmrt` file. It is made inside a guard, and with the `checks` of another that has the file open already.

    A file that has passed on this host gets its IndexChecks only on request, so opening it imports none of their code.
    """

    _checks: list[IndexChecks]

    def __init__(
        self, file: Allocation, path: str, index: Index, verify: bool = True, checks: list[IndexChecks] | None = None
    ) -> None:
        super().__init__(file, path, "mmrt")
        self._index: Index | None = index
        self._verify, self._checks = verify, [] if checks is None else checks
        if checks is None:
            # Not the package or the file, which would make a cycle.
            check = partial(_verify_again, file.address - file.root.address, file.nbytes, path, index.content_id)
            for mapping in self._guard.files:
                mapping.vouch_with(lambda: check)
            if verify and ALL_PASSED not in Passes((file,)):
                self._checks_made()

    @property
    def checks(self) -> Sequence[Checks]:
        return () if self.closed else (self.index_checks,)

    @property
    def index_checks(self) -> IndexChecks:
        return self._checks_made()

    def _checks_made(self) -> IndexChecks:
        if not (made := self._checks):  # read once, as another thread may close the package
            from mmrt.storage.index_checks import IndexChecks

            checks = IndexChecks(self.file, self.path, self.index, self._verify)
            made.append(checks)
        return made[0]

    def duplicate(self) -> IndexedPackage:
        """Return the same package, which stays open when this one is closed."""
        return type(self)(self.file, self.path, self.index, self._verify, self._checks)

    @property
    def index(self) -> Index:
        if self._index is None:
            raise self._closed()
        return self._index

    @property
    def metadata(self) -> dict[str, str]:
        with self._guard:
            return self._object(self.index.metadata_bytes(), {str: str}, "its metadata")

    @property
    def content_id(self) -> str:
        return self.index.content_id.hex()

    def __getitem__(self, name: str) -> Tensor:
        tensor, awaited = self._look_up(name)
        if awaited is not None:
            self.index_checks.require([awaited])
        return tensor

    def entry(self, name: str) -> Entry:
        tensor, awaited = self._look_up(name)
        return _entry_of(tensor) if awaited is None else _entry_of(tensor).checked(self.index_checks, [awaited])

    def _look_up(self, name: str) -> tuple[Tensor, Part | None]:
        """Return a tensor, and the part that must pass before it is handed out, if one must."""
        checks, index = self._checks, self._index
        if index is None:
            raise self._closed()
        with self._guard:
            position = index.find(name) if isinstance(name, str) else -1
            if position < 0:
                raise self._missing(name)
            is_quantized = index.find(QUANTIZATION + name, True) >= 0
            tensor = index.tensor(position, self._quantization(name) if is_quantized else None)
            awaited = index.region(position) if checks and checks[0].pending and tensor.nbytes else None
        tensor.reference = self.origin, name
        return tensor, awaited

    def __contains__(self, name: object) -> bool:
        with self._guard:
            return isinstance(name, str) and self.index.find(name) >= 0

    def __iter__(self) -> Iterator[str]:
        with self._guard:
            return iter(self.index.names())

    def __len__(self) -> int:
        return len(self.index)

    def arrays(self) -> dict[str, Array]:
        with self._guard:
            for checks in self.pending_checks:
                checks.require(self.index.regions())
            arrays = self.index.arrays()
        protect_views((self.file,))
        return arrays

    def has_graph(self, section: str) -> bool:
        return self.section(section, checked=False) is not None

    def section(self, name: str, *, checked: bool = True) -> Tensor | None:
        """Return a section, such as the graph, once it has passed its checksum; None if the package has none."""
        with self._guard:
            pending, position = self.pending_checks, self.index.find(name, True)
            if position < 0:
                return None
            section = self.index.tensor(position)
            for checks in pending if checked and section.nbytes else ():
                checks.require([self.index.region(position)])
            return section

    def json_section(self, name: str, form: Any = dict) -> dict[str, Any] | None:
        """`form` is as `storage.forms` describes."""
        with self._guard:
            section = self.section(name)
            return None if section is None else self._object(section.raw(), form, f"section {name!r}")

    def close(self) -> None:
        self._index = None  # first, so that no other thread finds the index without its checks
        super().close()

    def _quantization(self, name: str) -> dict[str, Any] | None:
        from mmrt.limits import check_nesting

        quantization = self.json_section(QUANTIZATION + name)
        check_nesting(quantization, f"{self.path}: the quantization of {name!r}")
        return quantization

    def _object(self, stored: bytes | Allocation, form: Any, what: str) -> dict[str, Any]:
        import json  # a millisecond that a first answer does without

        from mmrt.storage.forms import conforms

        with suppress(ValueError, RecursionError):
            if conforms(parsed := json.loads(bytes(stored)), form):
                return dict(parsed)
        raise self._damaged(f"{what} is corrupt")

    def _damaged(self, cause: str) -> DataLossError:
        return DataLossError(f"{self.path} is damaged: {cause}")


def _entry_of(tensor: Tensor) -> Entry:
    from mmrt.storage.entry import Entry

    return Entry(tensor.element_type, tensor.shape, lambda: tensor, tensor.quantization)


def _verify_again(offset: int, length: int, path: str, content_id: bytes, mapping: Allocation) -> None:
    """Raise unless a file that was touched still holds the same package."""
    from mmrt.storage.index_checks import IndexChecks

    index = find_index(file := mapping.slice(offset, length), path)
    if index is None or index.content_id != content_id:
        raise DataLossError(f"{path} now holds another package")
    IndexChecks(file, path, index, False).recheck(mapping)


def is_mapped(owner: Any) -> bool:
    """Say whether an array's memory is a mapped file."""
    return isinstance(root_of(owner), MMapAllocation)
