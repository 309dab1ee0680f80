"""Messages that TensorFlow writes either in binary or as text."""

from __future__ import annotations

import io
import re
from typing import Any

from google.protobuf.message import DecodeError

from mmrt._core import Allocation
from mmrt._proto import Message
from mmrt.formats.mistakes import TEXT_REACH, TEXT_START
from mmrt.formats.opened import Opened
from mmrt.limits import MAX_CONSTANT_BYTES

_TEXT = re.compile(TEXT_START + rb"[a-z_]{6}")


def parse(opened: Opened, kind: Any) -> Message:
    """Fields that `kind` does not list are skipped."""
    if _TEXT.match(memoryview(opened.file)[:TEXT_REACH]):
        return parse_text(opened, kind, allow_unknown_field=True)
    return parse_binary(opened.file, kind)


def parse_binary(data: Allocation, kind: Any) -> Message:
    if data.nbytes >= MAX_CONSTANT_BYTES:  # protobuf before version 7 would copy it first, and crash if it could not
        raise DecodeError("no message is as large as 2 GiB")
    return kind.FromString(memoryview(data))


def parse_text(opened: Opened, kind: Any, allow_unknown_field: bool = False) -> Message:
    from google.protobuf import text_format

    text, pool = io.TextIOWrapper(io.BytesIO(opened.file), "utf-8-sig").read(), kind.DESCRIPTOR.file.pool
    message = text_format.Parse(text, kind(), allow_unknown_field=allow_unknown_field, descriptor_pool=pool)
    # Text can nest deeper than the binary form may, in which a package keeps its graph.
    return kind.FromString(message.SerializeToString())
