"""Parsing lines of CSV."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import Any

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops._rows import as_bytes, tensor
from mmrt.ops.common import items
from mmrt.ops.printing import parse_number
from mmrt.ops.registry import Compute, op, require

_QUOTE = b'"'
_LINE_ENDS = re.compile(rb"[\r\n]*")


def _quoted(line: bytes, start: int) -> tuple[bytes, int]:
    """Return the field whose opening quote is at `start`, and where it ends. Inside it, two quotes stand for one."""
    end = line.find(_QUOTE, start + 1)
    while end >= 0 and line.startswith(_QUOTE, end + 1):
        end = line.find(_QUOTE, end + 2)
    require(end >= 0, "a quoted field does not end")
    return line[start + 1 : end].replace(2 * _QUOTE, _QUOTE), end + 1


def _fields(line: bytes, delimiter: bytes, quotes: bool) -> Iterator[bytes]:
    """Yield a line's fields. As in TensorFlow, line ends are skipped where a field would start."""
    at = 0
    while (at := _LINE_ENDS.match(line, at).end()) < len(line):  # type: ignore[union-attr]
        if quotes and line.startswith(_QUOTE, at):
            field, end = _quoted(line, at)
            require(line[end : end + 1] in (b"", delimiter), "a quote inside a quoted field must be doubled")
        else:
            end = found if (found := line.find(delimiter, at)) >= 0 else len(line)
            field = line[at:end]
            is_plain = b"\n" not in field and b"\r" not in field and not (quotes and _QUOTE in field)
            require(is_plain, "a field that holds a quote or a line end must be quoted")
        yield field
        at = end + 1
    if line.endswith(delimiter):
        yield b""


@op("DecodeCSV", returns="OUT_TYPE")
def decode_csv(
    *, field_delim: str = ",", use_quote_delim: bool = True, na_value: str = "", select_cols: tuple[int, ...] = ()
) -> Compute:
    delimiter, missing = as_bytes(field_delim), (b"", as_bytes(na_value))
    require(len(delimiter) == 1, "field_delim must be one byte")
    require(all(a < b for a, b in pairwise((-1, *select_cols))), "select_cols must rise, from 0 or more")
    needs_care = re.compile(rb'[\r\n"]|\A\Z').search

    def split(line: bytes) -> list[bytes]:
        fields = _fields(line, delimiter, use_quote_delim) if needs_care(line) else line.split(delimiter)
        if not select_cols:
            return list(fields)
        first = list(islice(fields, select_cols[-1] + 1))
        return [first[column] for column in select_cols if column < len(first)]

    def value(field: bytes, default: Array, column: int, record: int) -> Any:
        try:
            if field in missing:
                require(default.size, "it is required, but is empty")
                return default.item()
            return field if default.dtype.hasobject else parse_number(field, default.dtype)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"field {column} of record {record}: {error}") from None

    def compute(records: Array, *defaults: Array) -> list[Array]:
        require(all(default.size <= 1 for default in defaults), "a field may have one default, or none")
        rows = list(map(split, items(records)))
        for record, row in enumerate(rows):
            if len(row) != len(defaults):
                raise InvalidArgumentError(f"record {record} has {len(row)} fields, but needs {len(defaults)}")
        return [
            tensor((value(row[at], default, at, n) for n, row in enumerate(rows)), records.shape, default.dtype)
            for at, default in enumerate(defaults)
        ]

    return compute
