"""What is known of a tensor before any run. `passes.inference` works it out."""

from __future__ import annotations

from mmrt.dtypes import DType
from mmrt.graph.node import Shape

# None is an unknown dtype or rank, and -1 an unknown size. Shapes follow from constants and from what feeds declare,
# which a run checks. A graph may declare a wrong dtype, so a run checks what each step is given.
TensorType = tuple[DType | None, Shape | None]

UNKNOWN: TensorType = None, None
