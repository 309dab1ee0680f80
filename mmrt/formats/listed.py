"""What every foreign format's reader is built from. A reader lists where its tensors lie; this maps or copies them."""

from __future__ import annotations

import json
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

import numpy as np

from mmrt import dtypes
from mmrt._core import MAX_RANK, Allocation, Guard, MemoryAllocation, Tensor, aligned_memory
from mmrt.dtypes import Array, DType
from mmrt.errors import DataLossError, Error, ResourceExhaustedError, UnimplementedError
from mmrt.formats.opened import Opened, check_copy_allowed
from mmrt.storage.checks import Checks
from mmrt.storage.entry import Entry
from mmrt.storage.package import GRAPH, WORTH_SHARING, Package

if TYPE_CHECKING:
    from mmrt.storage.unpacked import UnpackedTensors

Quantization = dict[str, Any] | None

_CHUNK = 16 << 20


class ListedPackage(Package):
    """A file in a format without our index. Tensors that must be copied come from the host's copy, but for a few.

    `serving` is what a SavedModel or a .meta says about running its graph, as `meta_graph` describes.
    `checks` hold the checksums that the tensors had at opening. They do not cover the files `unchecked`, and unless
    they are `complete`, some of the tensors have none.
    """

    def __init__(
        self,
        opened: Opened,
        format: str,
        entries: Mapping[str, Entry],
        *,
        metadata: Callable[[], dict[str, str]] = dict,
        graph: Any = None,
        graph_section: str = GRAPH,
        serving: dict[str, Any] | None = None,
        checks: Sequence[Checks] = (),
        complete: bool = True,
        unchecked: Iterable[Allocation] = (),
        siblings: Mapping[str, Opened] | None = None,
    ) -> None:
        super().__init__(opened.file, opened.path, format)
        self.graph, self.serving, self._graph_section = graph, serving, graph_section
        self.may_be_prepared = opened.mode == "auto"  # into a copy for the host, until that has failed
        self._entries, self._metadata, self._siblings = entries, metadata, siblings or {}
        self._checks, self._has_checksums = checks, complete and bool(checks)
        self._copies: dict[str, Tensor] = {}
        self._copied_bytes, self._may_share = 0, opened.mode == "auto"
        self._unpacked: UnpackedTensors | None = None
        self._skips_checks = bool(checks) and not opened.verify
        unchecked = Guard(unchecked if self._has_checksums else self.files).files
        for mapping in self.guard.files:
            if not mapping.is_vouched_for:  # as a shard's is, by its own package
                mapping.vouch_with(None if mapping in unchecked else weakref.WeakMethod(checks[0].recheck))

    @property
    def files_by_path(self) -> dict[str, Allocation]:
        return super().files_by_path | {sibling.path: sibling.file for sibling in self._siblings.values()}

    @property
    def siblings(self) -> dict[str, Allocation]:
        """The bytes of the other files, by the names that the main one gives them."""
        return {name: sibling.file for name, sibling in self._siblings.items()}

    @property
    def metadata(self) -> dict[str, str]:
        self._listing()
        with self._guard, reading(self.path, self.format):
            return dict(self._metadata())

    @property
    def has_checksums(self) -> bool:
        return self._has_checksums

    def has_graph(self, section: str) -> bool:
        self._listing()
        return self.graph is not None and section == self._graph_section

    def __getitem__(self, name: str) -> Tensor:
        if name in self and name in self._copies:
            return self._copies[name]
        entry = self.entry(name)
        tensor = self._read(name, entry, self._copied_bytes + entry.nbytes >= WORTH_SHARING)
        memory = tensor.allocation
        if not (isinstance(memory, MemoryAllocation) and memory.copied):
            return tensor
        memory.freeze()  # as it is shared from here on
        self._copied_bytes += tensor.nbytes
        return self._copies.setdefault(name, tensor)

    def one_of_all(self, name: str) -> Tensor:
        return self._read(name, self.entry(name), True)

    def arrays(self) -> dict[str, Array]:
        self.check_tensors(self)
        return {name: self._array(name) for name in self}

    def _array(self, name: str) -> Array:
        self._copied_bytes = WORTH_SHARING  # all are wanted, so the first small ones need not be private
        return self[name].numpy()

    def _read(self, name: str, entry: Entry, is_worth_sharing: bool) -> Tensor:
        if entry.copied and is_worth_sharing and self._may_share:
            from mmrt.storage.unpacked import unpacked_tensors

            self._unpacked = unpacked_tensors(self.files, self._entries, unchecked=self._skips_checks)
            self._may_share = False
        tensor = self._unpacked.tensor(name, entry) if entry.copied and self._unpacked else None
        if tensor is None:
            with self.guard if entry.copied else nullcontext():  # a copy may be put together from several files
                tensor = entry.read()
        tensor.reference = self.origin, name
        if self._siblings:
            Guard((tensor,)).check()
        return tensor

    def entry(self, name: str) -> Entry:
        if name not in self:
            raise self._missing(name)
        with self._guard, reading(self.path, self.format):
            return self._entries[name]

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self._listing()

    def __iter__(self) -> Iterator[str]:
        return iter(self._listing())

    def __len__(self) -> int:
        return len(self._listing())

    def close(self) -> None:
        super().close()
        self._entries, self._copies, self._siblings, self._unpacked = {}, {}, {}, None
        self._metadata, self.graph, self.serving = dict, None, None

    def _copied_tensors(self) -> list[Allocation]:
        return [*(tensor.allocation for tensor in self._copies.values()), *self._unpacked_files()]

    def _parts(self, names: Iterable[str] | None) -> list[Allocation]:
        return super()._parts(names) + (self._unpacked_files() if names is None else [])

    def _unpacked_files(self) -> list[Allocation]:
        return [] if self._unpacked is None else [self._unpacked.file]

    def _listing(self) -> Mapping[str, Entry]:
        if self.closed:
            raise self._closed()
        return self._entries


@contextmanager
def reading(path: str, format: str) -> Iterator[None]:
    """Take whatever a format's library raises for damage to the file."""
    try:
        yield
    except Error:
        raise
    except MemoryError as error:
        raise ResourceExhaustedError(f"{path} does not fit in memory: {error}") from None
    except Exception as error:
        raise DataLossError(f"{path} is a {format} file that is truncated or damaged: {error!s:.300}") from error


def checked_shape(opened: Opened, name: str, sizes: Iterable[int]) -> tuple[int, ...]:
    shape = tuple(islice(sizes, MAX_RANK + 1))
    if len(shape) > MAX_RANK:
        raise ResourceExhaustedError(f"{opened.path}: tensor {name!r} has a rank past the limit of {MAX_RANK}")
    if min(shape, default=0) < 0:
        raise DataLossError(f"{opened.path} is damaged: tensor {name!r} has shape {list(shape)}")
    return shape


def as_metadata(values: Mapping[str, Any]) -> dict[str, str]:
    return {key: value if isinstance(value, str) else json.dumps(value) for key, value in values.items()}


def placed(
    opened: Opened,
    name: str,
    dtype: DType,
    shape: tuple[int, ...],
    offset: int,
    *,
    swapped: bool = False,
    strides: tuple[int, ...] | None = None,
    quantization: Quantization = None,
    unmap: bool = False,
) -> Entry:
    """List a tensor that lies in the file at `offset`: big-endian if `swapped`, and with `strides` in bytes.

    With `unmap`, the pages that a copy is made from leave this process as it goes.
    """
    nbytes = math.prod(checked_shape(opened, name, shape)) * dtype.itemsize
    if strides is None and not 0 <= offset <= opened.file.nbytes - nbytes:
        raise DataLossError(f"{opened.path} is truncated or damaged: tensor {name!r} passes the end of the file")
    if nbytes and swapped and dtype.itemsize > 1:
        reason = "it is big-endian"
    elif nbytes and strides is not None:
        reason = "it is not stored in row-major order"
    elif nbytes and (opened.file.address + offset) % dtype.alignment:
        reason = f"it starts at offset {offset}, which is misaligned for {dtype}"
    else:
        return Entry(dtype, shape, partial(Tensor, opened.file, dtype, shape, offset, quantization), quantization)

    def fill(target: Array) -> None:
        if strides is None:
            for start in range(0, nbytes, _CHUNK):
                chunk = opened.file.slice(offset + start, min(_CHUNK, nbytes - start))
                target[start : start + chunk.nbytes] = np.frombuffer(memoryview(chunk), np.uint8)
                if unmap:
                    chunk.evict(from_cache=False)
        else:
            stored = np.ndarray(shape, f"V{dtype.itemsize}", memoryview(opened.file), offset, strides)
            target.view(stored.dtype).reshape(shape)[...] = stored
        if swapped:
            swap_bytes(target, dtype)

    entry = copied(opened, name, dtype, shape, reason, fill, quantization)
    if strides is None and not swapped:
        entry.unaligned = lambda: (
            Tensor(opened.file, dtypes.UINT8, (nbytes,), offset).numpy().view(dtype).reshape(shape)
        )
    return entry


def swap_bytes(data: Array, dtype: DType) -> None:
    data.view(dtype.numpy if dtype.format or dtype.itemsize > 2 else f"u{dtype.itemsize}").byteswap(inplace=True)


def copied(
    opened: Opened,
    name: str,
    dtype: DType,
    shape: tuple[int, ...],
    reason: str,
    fill: Callable[[Array], None],
    quantization: Quantization = None,
) -> Entry:
    """List a tensor that cannot be mapped. `fill` writes it, row-major, into an array of bytes."""

    def read() -> Tensor:
        check_copy_allowed(opened.mode, f"{opened.path}: tensor {name!r}", reason)
        with Guard((opened.file,)), reading(opened.path, "model"):
            fill(target := aligned_memory(math.prod(shape) * dtype.itemsize))
        memory = MemoryAllocation(target)
        memory.copied = reason
        return Tensor(memory, dtype, shape, 0, quantization)

    return Entry(dtype, shape, read, quantization, reason)


def from_array(make: Callable[[], Any]) -> Callable[[Array], None]:
    """Return a `fill` for `copied` that takes the bytes of the array that `make` returns."""
    return lambda target: np.copyto(target, np.ascontiguousarray(make()).reshape(-1).view(np.uint8), "no")


def unreadable(opened: Opened, name: str, shape: tuple[int, ...], kind: str) -> Entry:
    """List something that a Tensor cannot hold, so that it is never dropped silently and the rest can be read."""

    def read() -> Tensor:
        raise UnimplementedError(
            f"{opened.path}: {name!r} is {kind}, which mmrt cannot hold. mmrt.open reads the rest, "
            "and the library that wrote the file reads this one."
        )

    return Entry(dtypes.BY_NAME["variant"], shape, read)


def require_readable(entries: Mapping[str, Entry]) -> None:
    """Raise the error of the first entry that is `unreadable`, which a writer would otherwise blame on its format."""
    for entry in entries.values():
        if not entry.dtype.itemsize:
            entry.read()


def unused_name(name: str, taken: Mapping[str, Any]) -> str:
    """Return `name`, numbered if a format lets it repeat."""
    while name in taken:
        name = f"{name}#{len(taken)}"
    return name
