"""Lookup tables, and the assets that fill them. A table's handle is the table itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from itertools import repeat
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import FailedPreconditionError, InvalidArgumentError, OutOfRangeError, UnimplementedError
from mmrt.graph.node import Shape
from mmrt.ops._hashes import Vocabulary
from mmrt.ops._rows import as_bytes, tensor
from mmrt.ops.common import items
from mmrt.ops.printing import parse_number
from mmrt.ops.registry import NOTHING, Compute, Factory, op, require

Assets = Callable[[bytes], bytes]  # gives a file that is stored with the model; a graph can read no other

_WHOLE_LINE, _LINE_NUMBER = -2, -1
_MANY_KEYS = 64  # in one lookup, from which a table of strings is worth indexing again


class Table:
    """A dict of Python values. Each change is one call of a dict's method, so readers need no lock."""

    def __init__(self, key_dtype: Any, value_dtype: Any, value_shape: tuple[int, ...], mutable: bool) -> None:
        self.key_dtype, self.value_dtype, self.value_shape, self.mutable = key_dtype, value_dtype, value_shape, mutable
        self.entries: dict[Any, Any] | None = {} if mutable else None
        self.changes = 0
        # For fixed, small integer keys: each one's value, and whether it has one.
        self.dense: tuple[Array, Array] | None = None
        self.vocabulary: Vocabulary | None = None  # for fixed strings, once many are looked up

    def _filled(self) -> dict[Any, Any]:
        if self.entries is None:
            raise FailedPreconditionError("its table is not initialised. Run the graph's table initialiser first.")
        return self.entries

    def _changeable(self) -> dict[Any, Any]:
        if not self.mutable:
            raise UnimplementedError("a HashTable cannot be changed")
        self.changes += 1
        return self._filled()

    def _keys(self, keys: Array) -> list[Any]:
        require(keys.dtype == self.key_dtype, "its keys do not have the table's dtype")
        return items(keys)

    def _values(self, values: Array, shape: tuple[int, ...]) -> list[Any]:
        require(
            values.dtype == self.value_dtype and values.shape == shape + self.value_shape,
            "its values do not have the table's dtype, or do not match its keys in shape",
        )
        return values.reshape(math.prod(shape), *self.value_shape).tolist()  # type: ignore[no-any-return]

    def _pairs(self, keys: Array, values: Array) -> list[tuple[Any, Any]]:
        return list(zip(self._keys(keys), self._values(values, keys.shape), strict=True))

    def _tensor(self, values: Iterable[Any], shape: tuple[int, ...]) -> Array:
        return np.array(list(values), self.value_dtype).reshape(shape + self.value_shape)

    def _is_vocabulary(self, keys: Array, default: Array) -> bool:
        fits = (keys.dtype, default.dtype) == (self.key_dtype, self.value_dtype)
        return fits and keys.dtype.hasobject and default.dtype == np.int64 and not (self.mutable or default.ndim)

    def find(self, keys: Array, default: Array) -> Array:
        shared = default.shape == self.value_shape
        if keys.size >= _MANY_KEYS and shared and self._is_vocabulary(keys, default):
            self.vocabulary = self.vocabulary or Vocabulary(self._filled())
            return self.vocabulary.find(keys, default.item())
        if self.dense is not None and shared and (keys.dtype, default.dtype) == (self.key_dtype, self.value_dtype):
            values, known = self.dense  # whose first and last places are for every key out of range
            places = keys.reshape(-1).astype(np.int64) + 1  # the greatest key wraps round to the first place
            return np.where(known.take(places, mode="clip"), values.take(places, mode="clip"), default).reshape(
                keys.shape
            )
        defaults = repeat(self._values(default, ())[0]) if shared else self._values(default, keys.shape)
        return self._tensor(map(self._filled().get, self._keys(keys), defaults), keys.shape)

    def replace(self, keys: Array, values: Array) -> None:
        pairs = self._pairs(keys, values)
        entries = dict(pairs)
        if not self.mutable:
            for key, value in pairs if len(entries) < len(pairs) else ():
                if entries[key] is not value and entries[key] != value:
                    raise FailedPreconditionError(f"the key {key!r} has two values, {value!r} and {entries[key]!r}")
            if self.entries is not None:
                if len(entries) != len(self.entries):
                    raise FailedPreconditionError("its table was already initialised with other data")
                return
            if keys.dtype.kind == "i" and keys.size and 0 <= keys.min() <= (top := int(keys.max())) < 16 * keys.size:
                places = keys.astype(np.int64) + 1
                dense = np.zeros(top + 3, values.dtype), np.zeros(top + 3, bool)
                dense[0][places], dense[1][places] = values, True
                self.dense = dense
        self.entries, self.changes = entries, self.changes + 1

    def insert(self, keys: Array, values: Array) -> None:
        self._changeable().update(self._pairs(keys, values))

    def remove(self, keys: Array) -> None:
        entries = self._changeable()
        for key in self._keys(keys):
            entries.pop(key, None)

    def size(self) -> Array:
        return np.array(len(self.entries or ()), np.int64)

    def export(self) -> tuple[Array, Array]:
        entries = self._filled().copy()
        return tensor(entries, dtype=self.key_dtype), self._tensor(entries.values(), (len(entries),))


def _table(handle: object) -> Table:
    if not isinstance(handle, Table):
        raise InvalidArgumentError("its first input must be a table, and one that is not fed")
    return handle


def _creating(mutable: bool) -> Factory:
    def create(
        *,
        share: Callable[[object, Callable[[], Table]], Table],
        node_name: str,
        key_dtype: Any,
        value_dtype: Any,
        value_shape: Shape | tuple[()] = (),
        container: str = "",
        shared_name: str = "",
        use_node_name_sharing: bool = False,
    ) -> Compute:
        kind = key_dtype, value_dtype, tuple(value_shape), mutable
        name = shared_name or (use_node_name_sharing and node_name)
        table = share(("table", container, name) if name else ("table", node_name), lambda: Table(*kind))
        require(
            (table.key_dtype, table.value_dtype, table.value_shape, table.mutable) == kind,
            f"the table {name!r} already exists with other types",
        )
        return lambda: table

    return create


def _define(name: str, factory: Factory, returns: str, old_returns: str = "") -> None:
    """Define an op, and its older form whose handle is a reference."""
    op(name, pure=False, returns=old_returns or returns)(factory)
    op(f"{name}V2", pure=False, returns=returns)(factory)


def _calling(method: Compute) -> Factory:
    return lambda: lambda handle, *inputs: method(_table(handle), *inputs)


def _from_text_file(
    *, assets: Assets, key_index: int, value_index: int, vocab_size: int = -1, delimiter: str = "\t", offset: int = 0
) -> Compute:
    separator = as_bytes(delimiter)
    require(len(separator) == 1, "its delimiter must be one byte")
    require(min(key_index, value_index) >= _WHOLE_LINE, "key_index and value_index must be -2 or more")

    def column(lines: list[bytes], index: int, dtype: Any) -> Array:
        if index == _LINE_NUMBER:
            require(dtype == np.int64, "line numbers need a table of int64")
            return np.arange(offset, offset + len(lines), dtype=dtype)
        if index != _WHOLE_LINE:
            require(all(line.count(separator) >= index for line in lines), f"a line of its file has no column {index}")
            lines = [line.split(separator)[index] for line in lines]
        if dtype.hasobject:
            return tensor(lines)
        numbers = tensor((parse_number(line, dtype) for line in lines), dtype=dtype)
        return numbers + offset if dtype == np.int32 else numbers  # TensorFlow shifts only this type

    def compute(handle: object, filename: Array) -> None:
        table, name = _table(handle), filename.item()
        require(not table.mutable, "only a HashTable can be read from a file")
        if table.entries is not None:
            return
        # TensorFlow keeps a byte order mark as part of the first line.
        lines = [line.removesuffix(b"\r") for line in assets(name).split(b"\n")]
        if not lines[-1]:
            lines.pop()
        require(len(lines) >= vocab_size, f"{name!r} has {len(lines)} lines, but vocab_size is {vocab_size}")
        lines = lines[:vocab_size] if vocab_size >= 0 else lines
        if not lines:
            raise OutOfRangeError(f"{name!r} has no lines")
        require(all(lines), f"{name!r} has an empty line")
        table.replace(column(lines, key_index, table.key_dtype), column(lines, value_index, table.value_dtype))

    return compute


_define("HashTable", _creating(mutable=False), "resource", "string")
_define("MutableHashTable", _creating(mutable=True), "resource", "string")
_define("MutableHashTableOfTensors", _creating(mutable=True), "resource", "string")
_define("InitializeTable", _calling(Table.replace), NOTHING)
_define("InitializeTableFromTextFile", _from_text_file, NOTHING)
_define("LookupTableImport", _calling(Table.replace), NOTHING)
_define("LookupTableInsert", _calling(Table.insert), NOTHING)
_define("LookupTableFind", _calling(Table.find), "Tout")
_define("LookupTableSize", _calling(Table.size), "int64")
_define("LookupTableExport", _calling(Table.export), "keys:Tkeys values:Tvalues")
op("LookupTableRemoveV2", pure=False, returns=NOTHING)(_calling(Table.remove))


@op("ReadFile", pure=False, returns="string")
def read_file(*, assets: Assets) -> Compute:
    return lambda filename: assets(filename.item())
