"""Files that pass their checksums whatever they hold, so that a test reaches the code behind those."""

import io
import struct
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from random import Random
from typing import Any
from unittest import mock

import xxhash

import mmrt
from mmrt._core import FOOTER_SIZE, MAGIC
from mmrt.executor._executor import pack, unpack
from mmrt.runtime.program_store import PREPARED, PROGRAMS
from mmrt.storage.package import SERVING, IndexedPackage

SEPARATOR = b"\n-8<-\n"  # between the names and the contents of an input that stands for several files


def joined(*parts: bytes) -> bytes:
    return SEPARATOR.join(parts)


def zipped(members: Mapping[str, bytes], compression: int = zipfile.ZIP_STORED) -> bytes:
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, compression)
    return stream.getvalue()


def sealed(data: bytes) -> bytes:
    """Return a package with its last 8 bytes and every checksum made right again, as far as they can be found."""
    end = data.rfind(MAGIC, 0, -8) + len(MAGIC)
    if (footer := end - FOOTER_SIZE) < 0:
        return data
    file = bytearray(data[:-8] + end.to_bytes(8, "little"))
    size, _, entries = struct.unpack_from("<3Q", file, footer)
    body = max(footer - size, 0)
    for entry in range(body, min(body + 40 * entries, footer - 40), 40):
        offset, length = struct.unpack_from("<2Q", file, entry)
        struct.pack_into("<Q", file, entry + 16, xxhash.xxh3_64_intdigest(file[offset : offset + length]))
    checksums = xxhash.xxh3_64_intdigest(file[end:]), xxhash.xxh3_128_digest(file[body:footer])
    struct.pack_into("<Q16s", file, footer + 40, *checksums)
    state = 0xCBF29CE484222325
    for byte in file[footer : footer + 64]:
        state = (state ^ byte) * 0x100000001B3 % 2**64
    struct.pack_into("<I", file, footer + 64, (state ^ state >> 32) % 2**32)
    return bytes(file)


def _leaves(item: Any) -> list[Any]:
    parts = item.values() if isinstance(item, dict) else item if isinstance(item, tuple) else None
    return [item] if parts is None else [leaf for part in parts for leaf in _leaves(part)]


def damaged_plan(packed: bytes, rng: Random) -> bytes:
    """Return a stored plan or first program, in which a few values are ones at which checks and arithmetic go wrong."""
    leaves = _leaves(plan := unpack(packed))
    weights = [len(leaf) // 8 + 1 if isinstance(leaf, bytes) else 1 for leaf in leaves]
    chosen, positions = rng.choices(range(len(leaves)), weights, k=rng.randint(1, 2)), iter(range(len(leaves)))

    def changed(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: changed(value) for key, value in item.items()}
        if isinstance(item, tuple):
            return [*map(changed, item)]
        if next(positions) not in chosen:
            return item
        if isinstance(item, bytes) and len(item) >= 4:  # a recipe's code, or bytecode
            at, other = (4 * rng.randrange(len(item) // 4) for _ in range(2))
            old = int.from_bytes(item[at : at + 4], "little")
            new = rng.choice([0, 1, -1, old + 1, old - 1, old ^ 2, old * 2, old + 64, 256, 2**20])
            word = rng.choice([item[other : other + 4], (new % 2**32).to_bytes(4, "little")])
            return item[:at] + word + item[at + 4 :]
        near = item % 2**48 if isinstance(item, int) else 3
        numbers = 0, 1, -1, 2, near + 1, near - 1, near * 2, -near, near + 64, 2**20, 2**40, 2**63 - 1, -(2**63)
        return rng.choice(numbers if isinstance(item, int) and rng.random() < 0.8 else [*leaves, ()])

    return pack(changed(plan))


_READ_INSTEAD = {PREPARED: (PROGRAMS,), SERVING: (PROGRAMS, PREPARED)}
_FIRST = f"{PROGRAMS} first "  # which is read instead of its plan


def input_for(path: Path, name: str) -> Iterator[bytes]:
    if (section := mmrt.open(path).section(name)) is not None:
        yield joined(path.read_bytes(), name.encode(), bytes(section.raw()))


@contextmanager
def replaced(data: bytes) -> Iterator[mmrt.Package]:
    """Give the package with the new bytes, in memory whose ends ASan sees."""
    package, name, content = [*data.split(SEPARATOR, 2), b"", b""][:3]
    stored, hidden = IndexedPackage.section, _READ_INSTEAD.get(name.decode("latin-1"), ())

    def section(self: IndexedPackage, asked: str, **options: bool) -> mmrt.Tensor | None:
        if asked.encode() == name:
            return mmrt.Tensor(mmrt.MemoryAllocation(content), "uint8", [len(content)])
        is_hidden = asked in hidden or (asked.startswith(_FIRST) and name.startswith(f"{PROGRAMS} (".encode()))
        return None if is_hidden else stored(self, asked, **options)

    with mock.patch.object(IndexedPackage, "section", section):
        yield mmrt.open(package, mode="copy")
