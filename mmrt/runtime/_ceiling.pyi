from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")

def call_under(ceiling: int, function: Callable[[], _T]) -> _T: ...
