"""The checks of a `.mmrt`: its index, the regions that the index lists, and the bytes round them."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import pairwise

import xxhash

from mmrt._core import MAGIC, Allocation, Index
from mmrt.errors import DataLossError
from mmrt.storage.checks import Checks, Part, Pieces

HEADER = MAGIC.ljust(64, b"\0")  # tells a truncated package from a file of another kind


class IndexChecks(Checks):
    """A part is numbered by its offset. The index is one too, whose checksum is the content id."""

    def __init__(self, file: Allocation, path: str, index: Index, wanted: bool) -> None:
        self._file, self._path, self._index = file, path, index
        self._sorted: list[Part] | None = None
        super().__init__((file,), wanted)
        if self.pending:  # names, shapes and the other checksums all come from it
            self._require_new([self._index_part()], None, False)
            self._unchecked = self._all_bytes = index.offset
            self._finish(None, False)

    def parts(self) -> list[Part]:
        if self._sorted is None:
            try:
                regions = sorted({*self._index.regions(True)})
            except DataLossError:
                self.check_part(self._index_part(), lambda whole: [whole])  # whose complaint names the cause
                raise
            if sum(size for _, size, _ in regions) > self._index.offset:  # or the file could be read many times
                raise self._damaged("its tensors overlap")
            self._sorted = [*regions, self._index_part()]
        return self._sorted

    def require_spans(self, spans: Iterable[tuple[int, int]], *, threads: int | None = None) -> None:
        """Require each part that has bytes between the start and the end of any of `spans`."""
        if self.pending:
            self.require((part for span in spans for part in self._parts_in(*span)), threads=threads)

    def check_part(self, part: Part, pieces: Pieces) -> None:
        offset, nbytes, expected = part
        is_index = offset == self._index.offset
        checksum = xxhash.xxh3_128() if is_index else xxhash.xxh3_64()
        for piece in pieces(self._file.slice(offset, nbytes)):
            checksum.update(piece)
        if checksum.intdigest() != expected:
            if not is_index:
                self.check_part(self._index_part(), pieces)  # in case the damage is to the checksum
            raise self._damaged(f"{'its index' if is_index else self._describe(part)} does not match its checksum")

    def check_directory(self) -> None:
        directory = self._file.slice(self._index.directory_offset)
        if xxhash.xxh3_64_intdigest(directory) != self._index.directory_checksum:
            raise self._damaged("its directory does not match its checksum")

    def check_rest(self) -> None:
        self.check_directory()
        view = memoryview(self._file)
        if view[: len(HEADER)] != HEADER:
            raise self._damaged("its header is corrupt")
        for (start, nbytes, _), (following, _, _) in pairwise([(0, len(HEADER), 0), *self.parts()]):
            if start + nbytes < following and any(view[start + nbytes : following]):
                self.check_part(self._index_part(), lambda whole: [whole])  # in case it has lost a region
                raise self._damaged(f"the padding before offset {following} is not zero")

    def _index_part(self) -> Part:
        index = self._index
        return index.offset, index.checked_bytes().nbytes, int.from_bytes(index.content_id, "big")

    def _parts_in(self, start: int, end: int) -> list[Part]:
        from bisect import bisect_right  # which a file that has passed does without

        parts = self.parts()
        first = bisect_right(parts, start, key=lambda part: part[0] + part[1])
        return parts[first : bisect_right(parts, end - 1, key=lambda part: part[0])]

    def _describe(self, part: Part) -> str:
        index = self._index
        position, name = next(each for each in enumerate(index.names(True)) if index.region(each[0]) == part)
        return f"{'tensor' if position < len(index) else 'section'} {name!r}"

    def _damaged(self, cause: str) -> DataLossError:
        return DataLossError(f"{self._path} is damaged: {cause}")
