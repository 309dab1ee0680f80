"""As `ops`, but only those whose inner loops are in Cython."""

from collections.abc import Iterator
from pathlib import Path

from fuzz.ops import EXTERNAL, cases_of, mutate, run
from mmrt.ops.registry import find

__all__ = ["EXTERNAL", "mutate", "run", "seeds"]


def seeds(folder: Path) -> Iterator[bytes]:
    return cases_of(lambda op: find(op).family in ("resize", "boxes"), 6)
