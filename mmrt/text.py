"""Numbers and names as people read them."""

from __future__ import annotations

from collections.abc import Sequence

_WIDEST = 160  # a longer cell does not widen its column, as one name could otherwise lengthen every row


def size_of(nbytes: float) -> str:
    for unit, scale in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= scale:
            return f"{nbytes / scale:.1f} {unit}"
    return f"{nbytes:.0f} bytes"


def count_of(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def printable(text: object) -> str:
    """Return `text` on one line, with terminal controls spelled out, as names come from files."""
    if (shown := str(text)).isprintable():
        return shown
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in shown)


def table(header: Sequence[str], rows: Sequence[Sequence[object]], right: int = 0) -> str:
    """Lay out rows in columns. The last `right` columns are numbers, aligned to the right."""
    cells = [[printable(cell) for cell in row] for row in (header, *rows)]
    widths = [min(max(map(len, column)), _WIDEST) for column in zip(*cells, strict=True)]
    aligns = [str.ljust] * (len(header) - right) + [str.rjust] * right
    return "\n".join(
        "  ".join(align(cell, width) for align, cell, width in zip(aligns, row, widths, strict=True)).rstrip()
        for row in cells
    )
