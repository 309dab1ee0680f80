"""Numbers as text and text as numbers."""

from __future__ import annotations

import math
import re
import sys
from itertools import count
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops._rows import as_bytes, mapping, tensor
from mmrt.ops.common import items, widen
from mmrt.ops.registry import NOTHING, Compute, check_choice, op, require
from mmrt.text import printable

_INTEGER = re.compile(rb"\s*[+-]?\d+\s*")
_DECIMAL = re.compile(
    rb"\s*([+-]?(?:(?:\d+(?:\.\d*)?|\.\d+)(?:e[+-]?\d+)?|inf|infinity|nan))(?:(?<=an)\(\w*\))?\s*", re.I
)
_HEXADECIMAL = re.compile(rb"\s*[+-]?0x(?:[\da-f]+(?:\.[\da-f]*)?|\.[\da-f]+)(?:p[+-]?\d+)?\s*", re.I)
_ESCAPES = {b"\n": b"n", b"\r": b"r", b"\t": b"t", b'"': b'"', b"'": b"'", b"\\": b"\\"}
_STREAMS = ("stdout", "stderr", "log(info)", "log(warning)", "log(error)")


def parse_number(text: bytes, dtype: Any) -> float:
    """Read a number as TensorFlow does, which differs from Python in underscores, hexadecimals and range."""
    value: float | None = None
    if dtype.kind == "f":
        if match := _DECIMAL.fullmatch(text):
            value = float(match[1])
        elif _HEXADECIMAL.fullmatch(text):
            value = float.fromhex(text.decode())
    elif _INTEGER.fullmatch(text) and (dtype.kind == "i" or b"-" not in text):
        half = 1 << 8 * dtype.itemsize - 1
        value = number if -half <= (number := int(text)) < (half if dtype.kind == "i" else 2 * half) else None
    if value is None:
        raise InvalidArgumentError(f"{text[:100]!r} is not a valid {dtype}")
    return value


@op("StringToNumber", returns="out_type")
def string_to_number(*, out_type: Any = np.float32) -> Compute:
    dtype = np.dtype(out_type)
    return mapping(lambda text: parse_number(text, dtype), dtype)


@op("AsString", returns="string")
def as_string(
    *, precision: int = -1, scientific: bool = False, shortest: bool = False, width: int = -1, fill: str = ""
) -> Compute:
    require(fill in ("", " ", "+", "-", "0", "#"), f"fill {fill!r} is not a flag of printf")
    require(not (scientific and shortest), "scientific and shortest exclude each other")
    size, digits = str(width) if width > 0 else "", f".{precision}" if precision >= 0 else ""
    real = f"%{fill}{size}{digits}{'g' if shortest else 'e' if scientific else 'f'}".encode()
    padded = f"%{fill}{size}s".encode()

    def show(x: float) -> bytes:
        if math.isfinite(x):
            return real % x
        return padded % ((b"-" if math.copysign(1, x) < 0 else fill.encode() * (fill in "+ ")) + b"%f" % abs(x))

    def compute(x: Array) -> Array:
        kind = x.dtype.kind
        require(kind in "fVc" or not (digits or scientific or shortest), f"{x.dtype} takes no format for fractions")
        if kind == "b":
            shown = [b"true" if each else b"false" for each in items(x)]
        elif kind == "c":
            shown = [b"(%s,%s)" % (show(each.real), show(each.imag)) for each in items(x)]
        elif kind in "fV":
            shown = list(map(show, items(widen(x))))
        else:
            form = padded if kind == "O" else f"%{fill.strip('+ ') if kind == 'u' else fill}{size}d".encode()
            shown = [form % each for each in items(x)]
        return tensor(shown, x.shape)

    return compute


def _element(x: Any) -> bytes:
    if isinstance(x, bytes):
        escaped = re.sub(rb"""[\0-\x1f\x7f"'\\]""", lambda m: b"\\" + _ESCAPES.get(m[0], b"%03o" % m[0][0]), x)
        return b'"%s"' % escaped
    if x.dtype.kind != "f":
        return b"?" if x.dtype.kind == "c" else b"%d" % int(x)
    short, exact = (b"%.*g" % (digits, x) for digits in ((6, 9) if x.dtype == np.float32 else (15, 17)))
    return short if x.dtype.type(float(short)) == x else exact


def _summary(x: Any, edge: int) -> bytes:
    """Show a tensor, with `edge` entries at each end of an axis, or all of them if that is negative."""

    def show(part: Any, depth: int) -> bytes:
        if depth == x.ndim:
            return _element(part)
        gap = b"\n" * (x.ndim - depth - 1) + b" " * (depth + 1 if depth + 1 < x.ndim else 1)
        if not 0 <= 2 * edge < len(part):
            return b"[%s]" % gap.join(show(each, depth + 1) for each in part)
        head, tail = ([show(each, depth + 1) for each in end] for end in (part[:edge], part[len(part) - edge :]))
        return b"[%s]" % gap.join((*head, b"...", *tail))

    return show(widen(x)[()], 0)


@op("StringFormat", returns="string")
def string_format(*, template: str = "%s", placeholder: str = "%s", summarize: int = 3) -> Compute:
    first, *texts = as_bytes(template).split(as_bytes(placeholder))

    def compute(*inputs: Array) -> bytes:
        require(len(inputs) == len(texts), f"its template has {len(texts)} placeholders for {len(inputs)} inputs")
        return first + b"".join(_summary(x, summarize) + text for x, text in zip(inputs, texts, strict=True))

    return compute


def _write(stream: str, text: bytes) -> None:
    """A graph, or the strings that it is fed, cannot control the terminal."""
    shown = re.sub(r"[^\n\t]+", lambda part: printable(part[0]), text.decode(errors="backslashreplace"))
    print(shown, end="", file=sys.stdout if stream == "stdout" else sys.stderr)


@op("PrintV2", pure=False, returns=NOTHING)
def print_v2(*, output_stream: str = "stderr", end: str = "\n") -> Compute:
    check_choice("output_stream", output_stream, _STREAMS)  # and not file://, as a graph may not write files
    return lambda text: _write(output_stream, text.item() + as_bytes(end))


@op("Print", pure=False)
def print_(*, message: str = "", first_n: int = -1, summarize: int = 3) -> Compute:
    calls = count()

    def start_of(x: Array) -> bytes:
        shown = widen(x).flat[: summarize if summarize >= 0 else None]
        return b"[%s%s]" % (b" ".join(map(_element, shown)), b"..." * (len(shown) < x.size))

    def compute(x: Array, *data: Array) -> Array:
        if first_n < 0 or next(calls) < first_n:
            _write("stderr", as_bytes(message) + b"".join(map(start_of, data)) + b"\n")
        return x

    return compute
