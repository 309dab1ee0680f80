"""What the targets for files of weights share."""

import io
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np

import mmrt
from mmrt.errors import Error
from mmrt.formats.bundle import array_of
from tests.support.forged import SEPARATOR, joined, zipped

TENSORS = {
    "layer/w": np.arange(6, dtype=np.float32).reshape(2, 3),
    "é": np.arange(3, dtype=np.uint8),
    "step": np.array(7),
    "none": np.zeros((0, 2), np.float16),
}


def use(source: Any) -> None:
    """Open a model and read all of it. Bytes lie on the heap, where ASan sees a read past their end."""
    with mmrt.open(source, mode="copy") as package:
        for name in package:
            with suppress(Error):
                assert isinstance(name, str) and package.entry(name).nbytes >= 0
                array_of(package[name]).tobytes()
        with suppress(Error):
            assert all(isinstance(text, str) for pair in package.metadata.items() for text in pair)
        with suppress(Error):
            package.verify()
        for array in package.arrays().values():
            array.tobytes()


def write_files(data: bytes, folder: Path, *names: str) -> None:
    for name, content in zip(names, data.split(SEPARATOR) + [b""] * len(names), strict=False):
        (folder / name).unlink(missing_ok=True)  # as truncating a file makes ext4 write it out
        (folder / name).write_bytes(content)


def members_of(archive: bytes) -> bytes:
    """Return an archive as an input in which a member can change its size."""
    with zipfile.ZipFile(io.BytesIO(archive)) as opened:
        return joined(b"", *(part for name in opened.namelist() for part in (name.encode(), opened.read(name))))


@contextmanager
def as_archive(data: bytes) -> Iterator[bytes]:
    """Give the archive that `members_of` took apart, or else the input itself. No CRC is checked meanwhile."""
    if data.startswith(SEPARATOR):
        parts = data.split(SEPARATOR)[1:]
        names = [name[:99].decode("latin-1").partition("\0")[0] or "_" for name in parts[::2]]
        compression = zipfile.ZIP_STORED if len(parts) % 2 == 0 else zipfile.ZIP_DEFLATED
        data = zipped(dict(zip(names, parts[1::2], strict=False)), compression)
    with mock.patch.object(zipfile.ZipExtFile, "_update_crc", lambda self, data: None):
        yield data
