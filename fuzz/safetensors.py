"""safetensors and its index of shards: an input is a header, the data, and perhaps an index."""

import json
from collections.abc import Iterator
from pathlib import Path

from fuzz._weights import TENSORS, use, write_files
from tests.support import write_safetensors
from tests.support.forged import SEPARATOR, joined


def seeds(folder: Path) -> Iterator[bytes]:
    metadata = {"format": "pt", "mmrt.quantization/é": '{"scale": [0.5], "axis": 0}'}
    whole = write_safetensors(folder / "seed", TENSORS, metadata).read_bytes()
    start = 8 + int.from_bytes(whole[:8], "little")
    yield joined(whole[8:start], whole[start:])
    yield joined(whole[8:start], whole[start:], json.dumps({"weight_map": dict.fromkeys(TENSORS, "a")}).encode())
    rows = [
        {"dtype": kind, "shape": [2, 2], "data_offsets": span} for kind, span in (("F4", [8, 10]), ("BF16", [0, 8]))
    ]
    yield joined(json.dumps(dict(enumerate(rows))).encode(), bytes(10))
    yield whole


def run(data: bytes, folder: Path) -> None:
    header, *rest = data.split(SEPARATOR)
    file = len(header).to_bytes(8, "little") + header + rest[0] if rest else data
    if len(rest) < 2:
        return use(file)
    write_files(joined(file, rest[1]), folder, "a", "index")
    use(folder / "index")
