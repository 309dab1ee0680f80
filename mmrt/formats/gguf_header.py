"""What a GGUF file lists before its tensors' bytes. Damage raises ValueError.

The gguf library's reader decodes every value as it opens a file, which takes seconds for a tokenizer. Here a value is
passed over, and decoded only when the metadata is asked for.
"""

from __future__ import annotations

import struct
from typing import Any, NamedTuple

from mmrt._core import MAX_RANK
from mmrt.errors import UnimplementedError
from mmrt.formats._gguf import skip_strings
from mmrt.formats.opened import Opened
from mmrt.limits import MAX_NESTING, check_header, check_items, within

_VERSIONS = 2, 3
_DEFAULT_ALIGNMENT = 32
_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}  # for `struct`
_STRING, _ARRAY = 8, 9


class Listed(NamedTuple):
    name: str
    shape: tuple[int, ...]  # outermost axis first, which is the reverse of the file's order
    type: int
    offset: int  # from the start of the tensors' bytes


class Header:
    """`keys` gives where each value of the metadata lies, and `data_start` where the tensors' bytes begin."""

    def __init__(self, opened: Opened) -> None:
        self.opened = opened
        self.big_endian = bytes(memoryview(opened.file)[4:6]) == b"\0\0"  # as the version is a small number
        cursor = _Cursor(opened, self.big_endian, 4)
        if (version := cursor.number("I")) not in _VERSIONS:
            remedy = "Convert the model again." if version < min(_VERSIONS) else "Upgrade mmrt."
            raise UnimplementedError(
                f"{opened.path} is a GGUF file of version {version}, and mmrt reads {_VERSIONS}. {remedy}"
            )
        tensor_count, key_count = cursor.count(), cursor.count()
        self.keys: dict[str, int] = {}
        for _ in range(key_count):
            key = cursor.text()
            self.keys[key] = cursor.at
            cursor.skip(cursor.number("I"), 1)
        self.tensors = [cursor.tensor() for _ in range(tensor_count)]
        alignment = self.whole_number("general.alignment", _DEFAULT_ALIGNMENT)
        if alignment < 1:
            raise ValueError(f"its alignment is {alignment}")
        self.data_start = cursor.at + -cursor.at % alignment

    def value(self, key: str) -> Any:
        cursor = _Cursor(self.opened, self.big_endian, self.keys[key])
        return cursor.values(cursor.number("I"), 1)[0]

    def whole_number(self, key: str, default: int) -> int:
        if not isinstance(number := self.value(key) if key in self.keys else default, int):
            raise ValueError(f"its {key} is not a whole number")
        return number


class _Cursor:
    """Reads forwards from `at`, within the file and the limits on a header."""

    def __init__(self, opened: Opened, big_endian: bool, at: int) -> None:
        self._view, self._path = memoryview(opened.file), opened.path
        self._order = ">" if big_endian else "<"
        self._items = 0
        self.at = at

    def _take(self, size: int) -> memoryview:
        start, self.at = self.at, self.at + size
        if self.at > len(self._view):
            raise ValueError(f"the data at offset {start} passes the end of the file")
        check_header(self.at, self._path)
        return self._view[start : self.at]

    def _numbers(self, code: str, count: int) -> tuple[Any, ...]:
        return struct.unpack(f"{self._order}{count}{code}", self._take(count * struct.calcsize(code)))

    def number(self, code: str) -> int:
        return int(self._numbers(code, 1)[0])

    def count(self) -> int:
        """Read how many items follow."""
        count = self.number("Q")
        if count > len(self._view) - self.at:
            raise ValueError(f"the {count} items at offset {self.at} pass the end of the file")
        self._items += count
        check_items(self._items, self._path)
        return count

    def text(self) -> str:
        return str(self._take(self.number("Q")), "utf-8", "backslashreplace")

    def tensor(self) -> Listed:
        name, rank = self.text(), self.number("I")
        within(rank, MAX_RANK, f"{self._path}: tensor {name!r} has a rank")
        return Listed(name, self._numbers("Q", rank)[::-1], self.number("I"), self.number("Q"))

    def skip(self, kind: int, count: int, depth: int = 0) -> None:
        """Pass over `count` values of one type."""
        if kind in _NUMBERS:
            self._take(count * struct.calcsize(_NUMBERS[kind]))
        elif kind == _STRING:
            self._take(skip_strings(self._view, self.at, count, self._order == ">") - self.at)
        elif kind == _ARRAY:
            within(depth + 1, MAX_NESTING, f"{self._path} nests arrays")
            for _ in range(count):
                self.skip(self.number("I"), self.count(), depth + 1)
        else:
            raise ValueError(f"the value at offset {self.at} has the unknown type {kind}")

    def values(self, kind: int, count: int) -> list[Any]:
        """Decode `count` values of one type, which `skip` has checked."""
        if kind == _STRING:
            return [self.text() for _ in range(count)]
        if kind == _ARRAY:
            return [self.values(self.number("I"), self.count()) for _ in range(count)]
        return list(self._numbers(_NUMBERS[kind], count))
