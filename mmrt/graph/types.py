"""What is known of a tensor before any run. `passes.inference` works it out."""

from __future__ import annotations

from typing import NamedTuple

from mmrt.dtypes import DType
from mmrt.graph.node import Shape


class TensorType(NamedTuple):
    """None is an unknown dtype or rank, and -1 an unknown size.

    A graph may declare what is not so. A type therefore only chooses how a node is run: a run checks what it is given.
    """

    dtype: DType | None
    shape: Shape | None


UNKNOWN = TensorType(None, None)
