from collections.abc import Container, Mapping
from typing import Any

from mmrt.ops.registry import Compute

class Quick:
    attempt: Compute
    definition: Compute
    def __call__(self, *inputs: Any) -> Any: ...

def quick_attributes(op: str) -> Container[str] | None: ...
def quickened(op: str, attrs: Mapping[str, Any], definition: Compute) -> Compute: ...
