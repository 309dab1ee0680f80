"""What is known of a tensor before any run. `passes.inference` works it out."""

from __future__ import annotations

from mmrt.dtypes import DType
from mmrt.graph.node import Shape

# None is an unknown dtype or rank, and -1 an unknown size. A graph may declare what is not so, so a type only chooses
# how a node is run: a run checks what it is given.
TensorType = tuple[DType | None, Shape | None]

UNKNOWN: TensorType = None, None
