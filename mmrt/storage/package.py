"""Package: a model file, open, as a read-only mapping from names to tensors."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import xxhash

from mmrt._core import MAGIC, Allocation, Index, Tensor
from mmrt.dtypes import Array
from mmrt.errors import DataLossError, FailedPreconditionError, NotFoundError

ALIGNMENT = 64
HEADER = MAGIC.ljust(ALIGNMENT, b"\0")  # tells a truncated package from a file of another kind
INDEX_REGION = "mmrt.index"
GRAPH = "graph"  # the section that is TensorFlow's default graph

_CHUNK = 64 << 20  # bounds the wait for Ctrl-C


class Package(Mapping[str, Tensor]):
    """The tensors of a file. They, and every view of them, outlive `close`."""

    format: str
    path: str

    def __init__(self, file: Allocation, path: str, format: str) -> None:
        self._file: Allocation | None = file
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
    def metadata(self) -> dict[str, str]:
        return {}

    @property
    def content_id(self) -> str | None:
        """A hash of everything in the package, or None for a format that stores none."""
        return None

    def arrays(self) -> dict[str, Array]:
        """Return a read-only NumPy view of every tensor."""
        return {name: tensor.numpy() for name, tensor in self.items()}

    def verify(self) -> None:
        """Check every byte against the file's checksums. Raises DataLossError, naming what is damaged."""
        raise FailedPreconditionError(
            f"{self.path} is a {self.format} file, a format with no checksums to verify. `mmrt convert` adds them."
        )

    def close(self) -> None:
        """Let go of the file. It is unmapped when the last tensor or view of it is gone."""
        self._file = None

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

    def _closed(self) -> FailedPreconditionError:
        return FailedPreconditionError(f"{self.path} is closed")

    def _missing(self, name: object) -> NotFoundError:
        return NotFoundError(f"{self.path} has no tensor named {name!r}")


class ListedPackage(Package):
    """A file in a format without our index. Its reader lists how to get each tensor, and perhaps a GraphDef."""

    def __init__(
        self, file: Allocation, path: str, format: str, tensors: dict[str, Callable[[], Tensor]], graph: Any = None
    ) -> None:
        super().__init__(file, path, format)
        self._tensors = tensors
        self.graph = graph

    def __getitem__(self, name: str) -> Tensor:
        if name not in self:
            raise self._missing(name)
        return self._tensors[name]()

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._listing()

    def __iter__(self) -> Iterator[str]:
        return iter(self._listing())

    def __len__(self) -> int:
        return len(self._listing())

    def close(self) -> None:
        super().close()
        self._tensors, self.graph = {}, None

    def _listing(self) -> dict[str, Callable[[], Tensor]]:
        if self.closed:
            raise self._closed()
        return self._tensors


class IndexedPackage(Package):
    """A `.mmrt` file."""

    def __init__(self, file: Allocation, path: str, index: Index) -> None:
        super().__init__(file, path, "mmrt")
        self._index: Index | None = index

    @property
    def index(self) -> Index:
        if self._index is None:
            raise self._closed()
        return self._index

    @property
    def metadata(self) -> dict[str, str]:
        stored = self.index.metadata_bytes()
        try:
            return dict(json.loads(stored).items())
        except (ValueError, AttributeError, RecursionError):
            raise self._damaged("its metadata is corrupt") from None

    @property
    def content_id(self) -> str:
        return self.index.content_id.hex()

    def __getitem__(self, name: str) -> Tensor:
        index = self.index
        position = index.find(name) if isinstance(name, str) else -1
        if position < 0:
            raise self._missing(name)
        return index.tensor(position)

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and self.index.find(name) >= 0

    def __iter__(self) -> Iterator[str]:
        return iter(self.index.names())

    def __len__(self) -> int:
        return len(self.index)

    def arrays(self) -> dict[str, Array]:
        return self.index.arrays()

    def section(self, name: str, *, checked: bool = True) -> Tensor | None:
        """Return a section, such as the graph, after checking its checksum; None if the package has none."""
        position = self.index.find(name, True)
        if position < 0:
            return None
        section = self.index.tensor(position)
        if checked:
            self._check(position, section, f"section {name!r}")
        return section

    def verify(self) -> None:
        index, view = self.index, memoryview(self.file)
        if xxhash.xxh3_128_digest(index.checked_bytes()) != index.content_id:
            raise self._damaged("its index does not match its checksum")
        if xxhash.xxh3_64_intdigest(view[index.directory_offset :]) != index.directory_checksum:
            raise self._damaged("its directory does not match its checksum")
        ends = {0: len(HEADER)}
        for position, name in enumerate(index.names(True)):
            tensor = index.tensor(position)
            if tensor.nbytes and tensor.offset not in ends:
                self._check(position, tensor, f"{'tensor' if position < len(index) else 'section'} {name!r}")
                ends[tensor.offset] = tensor.offset + tensor.nbytes
        if view[: len(HEADER)] != HEADER:
            raise self._damaged("its header is corrupt")
        starts = [*sorted(ends), index.offset]
        for start, following in pairwise(starts):
            if any(view[ends[start] : following]):
                raise self._damaged(f"the padding before offset {following} is not zero")

    def close(self) -> None:
        self._file = self._index = None

    def _check(self, position: int, tensor: Tensor, what: str) -> None:
        view, checksum = memoryview(tensor.raw()), xxhash.xxh3_64()
        for start in range(0, len(view), _CHUNK):
            checksum.update(view[start : start + _CHUNK])
        if checksum.intdigest() != self.index.checksum(position):
            raise self._damaged(f"{what} does not match its checksum")

    def _damaged(self, cause: str) -> DataLossError:
        return DataLossError(f"{self.path} is damaged: {cause}")
