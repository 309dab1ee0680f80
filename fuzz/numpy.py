"""`.npy` and `.npz`."""

import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import mmrt
from fuzz._weights import TENSORS, as_archive, members_of, use
from tests.support.forged import SEPARATOR, zipped


def _npy(array: np.ndarray, version: tuple[int, int] = (1, 0)) -> bytes:
    np.lib.format.write_array(stream := io.BytesIO(), array, version)
    return stream.getvalue()


def seeds(folder: Path) -> Iterator[bytes]:
    turned = TENSORS["layer/w"].astype(">c8").T
    yield from (_npy(TENSORS["step"]), _npy(turned, (2, 0)))
    members = {"w.npy": _npy(turned), "none.npy": _npy(TENSORS["none"]), "b.npy": _npy(np.ones(2, bool))}
    for compression in (zipfile.ZIP_DEFLATED, zipfile.ZIP_STORED):
        yield zipped(members, compression)
    yield from (members_of(zipped(members)), members_of(zipped(members)) + SEPARATOR)
    mmrt.save(folder / "seed", {"w": TENSORS["é"]}, {"step": "9"}, fsync=False)
    mmrt.convert(folder / "seed", folder / "seed.npz")
    yield (folder / "seed.npz").read_bytes()


def run(data: bytes, folder: Path) -> None:
    with as_archive(data) as file:
        use(file)
