"""Messages that TensorFlow writes either in binary or as text."""

from __future__ import annotations

import io
import re
from typing import Any

from mmrt._proto import Message
from mmrt.formats.mistakes import TEXT_REACH, TEXT_START
from mmrt.formats.opened import Opened

_TEXT = re.compile(TEXT_START + rb"[a-z_]{6}")


def parse(opened: Opened, kind: Any) -> Message:
    """Fields that `kind` does not list are skipped."""
    if not _TEXT.match(memoryview(opened.file)[:TEXT_REACH]):
        return kind.FromString(memoryview(opened.file))
    from google.protobuf import text_format

    text = io.TextIOWrapper(io.BytesIO(opened.file), "utf-8-sig").read()
    return text_format.Parse(text, kind(), allow_unknown_field=True, descriptor_pool=kind.DESCRIPTOR.file.pool)
