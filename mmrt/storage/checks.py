"""Checks: which of a model's bytes have passed their checksums, in this process or on this host.

A format lists its parts, each with one checksum, and says how to check one. A part is checked before it is first handed
out. The host remembers a pass under the files' version, which changes with any write, and a label for what passed: all
of them, or a set of parts. `passed_files.pxi` holds the table.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import suppress

from mmrt._core import ALL_PASSED, Allocation, Guard, Passes, PythonLoop
from mmrt.errors import DataLossError, Error

Part = tuple[int, int, int]  # a number that sorts it in the order of the file, its size in bytes, and its checksum
Pieces = Callable[[Allocation], Iterable[Allocation]]  # cuts up the bytes to be hashed, and may stop the check

_DAMAGED = b"damaged"  # found so by `verify`, though the files' times may not show it. It voids the passes of parts
_PIECE = 16 << 20  # bounds the wait for Ctrl-C
_WORTH_REMEMBERING = 256 << 10  # bytes; fewer are checked about as soon as a pass is looked up and written
_ROUND_A_PART = 256  # bytes of headers and padding that count as checked with it, so that tiny parts add up
_WORTH_A_THREAD = 4 << 20  # bytes, which take about as long to check as a worker takes to start
_SMALL_PART = 64 << 10  # bytes; threads that check smaller ones mostly wait for the GIL


class Checks:
    """The checks of `files`, which belong together. Unless they are `wanted`, only `require_all` and `verify` check."""

    def __init__(self, files: Sequence[Allocation], wanted: bool) -> None:
        self.files, self._wanted, self._passes = files, wanted, Passes(files)
        if ALL_PASSED in self._passes:
            self._all_passed, self.pending = True, False
        else:
            self._start_over()

    def parts(self) -> Collection[Part]:
        """List every part once."""
        raise NotImplementedError

    def check_part(self, part: Part, pieces: Pieces) -> None:
        """Raise DataLossError unless the part is intact. Several threads call this at once."""
        raise NotImplementedError

    def check_rest(self) -> None:
        """Raise DataLossError unless what lies in no part is intact."""

    def require(self, parts: Iterable[Part], *, threads: int | None = None, unmap: bool = False) -> None:
        """Raise DataLossError unless `parts` have passed, or pass now.

        With `unmap`, pages leave this process's resident set again once they are checked.
        """
        if self.pending and (new := sorted({*parts} - self._passed)):
            self._require_new(new, threads, unmap)
            self._finish(threads, unmap)

    def require_ahead(self, *, threads: int | None = None, unmap: bool = False) -> None:
        """Require every part if the host will remember that, and else leave each until it is used."""
        if self.pending and self._passes.can_grow():
            self.require(self.parts(), threads=threads, unmap=unmap)

    def require_all(self, *, threads: int | None = None, unmap: bool = False) -> None:
        """Raise DataLossError unless every byte of the files has passed, or passes now."""
        if not self._all_passed:
            self._check_all(self._passed, threads, unmap)

    def verify(self, *, unmap: bool = False) -> None:
        """Read and check every byte, whatever has passed before. If that fails, all passes are forgotten."""
        try:
            self._check_all(set(), None, unmap)
        except DataLossError:
            self._start_over()
            self._passes.discard(ALL_PASSED)
            self._passes.add(_DAMAGED)
            raise

    def recheck(self, mapping: Allocation) -> None:
        """Tell the guard whether a file that was touched still has its bytes."""
        _Run(self, False).check(sorted(self.parts()), None)
        self.check_rest()

    def _start_over(self) -> None:
        self._passed: set[Part] = set()
        self._unchecked = self._all_bytes = sum([file.nbytes for file in self.files])
        self._all_passed, self._may_finish = False, True
        self.pending = self._wanted  # whether a part may still have to be checked before its use

    def _require_new(self, parts: list[Part], threads: int | None, unmap: bool) -> None:
        nbytes = sum(size + _ROUND_A_PART for _, size, _ in parts)
        label = b"%d" % hash(tuple(parts))  # that of integers is the same in every process
        is_large = nbytes >= _WORTH_REMEMBERING
        if not (is_large and label in self._passes and _DAMAGED not in self._passes):
            will_last = is_large and self._passes.can_grow()
            with Guard(self.files):
                _Run(self, unmap).check(parts, threads)
            if will_last:
                self._passes.add(label)
        self._passed.update(parts)
        self._unchecked -= nbytes

    def _check_all(self, skipped: set[Part], threads: int | None, unmap: bool) -> None:
        will_last = self._passes.can_grow()
        with Guard(self.files):
            self.check_rest()
            _Run(self, unmap).check(sorted({*self.parts()} - skipped), threads)
        if will_last:
            self._passes.add(ALL_PASSED)
        self._all_passed, self.pending, self._passed = True, False, set()

    def _finish(self, threads: int | None, unmap: bool) -> None:
        """Once half has passed, check the rest too, so that later processes need one look-up and read nothing."""
        if self._may_finish and self._unchecked <= max(self._all_bytes // 2, _WORTH_REMEMBERING):
            self._may_finish = False
            if self._passes.can_grow():
                with suppress(Error):  # it is in bytes that were not asked for, and whoever asks for them gets it
                    self.require_all(threads=threads, unmap=unmap)


class _StoppedError(Exception):
    """Another thread has ended the check."""


class _Run:
    """Checks some parts, on several threads if they are large. It ends at the first damage, or at Ctrl-C."""

    def __init__(self, checks: Checks, unmap: bool) -> None:
        self._checks, self._unmap = checks, unmap
        self._done: set[Part] = set()
        self._loop: PythonLoop | None = None

    def check(self, parts: list[Part], threads: int | None) -> None:
        nbytes = sum(size for _, size, _ in parts)
        if (useful := min(len(parts), nbytes // _WORTH_A_THREAD)) > 1 and nbytes >= len(parts) * _SMALL_PART:
            from mmrt.threads import default_threads

            threads = min(useful, threads or default_threads())
            # In the order of the file, but for any that is so large that the others would wait for it at the end.
            large = nbytes // (4 * threads)
            self._loop = PythonLoop(self._check_part, sorted(parts, key=lambda part: part[1] < large))
            self._loop.run(threads)
        for part in parts:
            if part not in self._done:  # after sharing, only a forked child has any left
                self._check_part(part)

    def _check_part(self, part: Part) -> None:
        self._checks.check_part(part, self._pieces)
        self._done.add(part)

    def _pieces(self, whole: Allocation) -> Iterator[Allocation]:
        for start in range(0, whole.nbytes, _PIECE):
            if self._loop is not None and self._loop.is_stopped:
                raise _StoppedError
            yield (piece := whole.slice(start, min(_PIECE, whole.nbytes - start)))
            if self._unmap:
                piece.evict(from_cache=False)


def remember_written(path: str, written: os.stat_result) -> None:
    """Remember a pass for the file at `path`, if it is still the one whose checksums mmrt has just `written`."""
    with suppress(OSError, Error):
        passes, now = Passes.of_path(path), os.stat(path)
        if passes is not None and os.path.samestat(now, written) and now.st_mtime_ns == written.st_mtime_ns:
            passes.add(ALL_PASSED)
