"""What to tell the user about a file that is not the model that they took it for."""

from __future__ import annotations

import re

from mmrt.errors import DataLossError
from mmrt.formats.opened import Opened

BOM = rb"(\xef\xbb\xbf)?"
TEXT_START = BOM + rb"(\s|#[^\r\n]*[\r\n])*"  # what may come before the first field of a message in text
TEXT_REACH = 1 << 16
TABLE_MAGIC = bytes.fromhex("57fb808b247547db")  # ends the index of a checkpoint
LFS_POINTER = b"version https://git-lfs"

_MISTAKES = (
    (LFS_POINTER, "is a Git LFS pointer ({size} bytes), not a model. Run `git lfs pull`."),
    (
        rb"(?i)" + BOM + rb"\s*<(!doctype|html|\?xml|head)",
        "is an HTML or XML page, not a model. Did its download fail?",
    ),
    (rb"\xff\xd8\xff", "is a JPEG image, not a model."),
    (rb"\x89PNG", "is a PNG image, not a model."),
    (
        rb"(.{2,5})?\0\0[\x02-\x0c]\x08.\x1a\x02\x08",
        "starts like the index of a TensorFlow checkpoint, but does not end like one: it is truncated or damaged.",
    ),
    (rb"\xff\xfe|\xfe\xff", "is UTF-16 text. Save it as UTF-8."),
    (rb'[^{]+\{.*"weight_map"', "is an index of shards, but not plain JSON. Remove what comes before its first brace."),
    (BOM + rb"\s*[{\[]\s*[\"{]", "is JSON, but not an index of shards. Did its download fail?"),
    (rb"\n[\x80-\xff]*[\0-\x7f]\n", "starts like a binary GraphDef but cannot be parsed: it is truncated or damaged."),
    (rb"", "is not a package, a TensorFlow graph or a file of weights: it is truncated, damaged or of another kind."),
)


def mistake(opened: Opened) -> DataLossError:
    head = bytes(memoryview(opened.file)[:256])
    advice = next(advice for pattern, advice in _MISTAKES if re.match(pattern, head, re.DOTALL))
    return DataLossError(f"{opened.path} {advice.format(size=opened.file.nbytes)}")
