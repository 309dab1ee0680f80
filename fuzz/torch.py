"""torch's checkpoints, as zip archives and in the legacy format."""

import argparse
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fuzz._weights import as_archive, members_of, use
from tests.support.forged import SEPARATOR

EXTERNAL = True


def seeds(folder: Path) -> Iterator[bytes]:
    import torch

    base = torch.arange(6.0).reshape(2, 3)
    views = {"turned": base.T, "row": base[1], "spread": base[0].expand(2, 3), "none": base[:0]}
    others = {
        "ema": torch.nn.Linear(1, 1),
        "args": argparse.Namespace(root=Path("a"), best=np.float32(1), rng=np.ones(2)),
    }
    odd = {"half": base.bfloat16(), "conj": (base * 1j).conj()}
    for state in ({"model": views, "epoch": [3, "x"]}, odd, others, base):
        for as_zip in (False, True):
            torch.save(state, stream := io.BytesIO(), _use_new_zipfile_serialization=as_zip)
            yield stream.getvalue()
        yield from (members_of(stream.getvalue()), members_of(stream.getvalue()) + SEPARATOR)


def run(data: bytes, folder: Path) -> None:
    with as_archive(data) as file:
        use(file)
