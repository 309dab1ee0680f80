"""Branches, loops and calls.

TensorFlow's own ops never run: `passes.inlining` turns calls, If, Case and While into Switch, Merge and the rest,
and `passes.control_flow` turns those into the few defined here. A tensor on a branch that was not taken is None.
"""

from __future__ import annotations

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError
from mmrt.ops.registry import NOTHING, Compute, op, plain_op

_REWRITTEN = {
    "PartitionedCall StatefulPartitionedCall If StatelessIf Case StatelessCase": "Tout",
    "While StatelessWhile Enter RefEnter Exit RefExit NextIteration RefNextIteration RefIdentity _Each": "T",
    "Switch RefSwitch": "output_false:T output_true:T",
    "_SwitchN": "T*num_outs",
    "LoopCond": "bool",
    "ControlTrigger": NOTHING,
    "_Carried _Loop _Pass": "",
}


def _rewritten(**attrs: object) -> Compute:
    raise InvalidArgumentError("it is not part of a well-formed branch, loop or call")


for _names, _returns in _REWRITTEN.items():
    op(*_names.split(), pure=False, returns=_returns)(_rewritten)


@plain_op("ToBool", returns="bool")
def _truth(x: Array) -> bool:
    return bool(x.size if x.ndim else x)


def chosen(selector: Array, count: int, any_tensor: bool) -> int:
    """Return which of `count` branches to take. An index out of range takes the last."""
    if any_tensor:
        return _truth(selector)
    if selector.ndim:
        raise InvalidArgumentError(f"its condition must be a scalar, but has shape {list(selector.shape)}")
    index = int(selector)
    return index if 0 <= index < count else count - 1


@op("_Branch", pure=False)
def branch(*, index: int, count: int, any_tensor: bool) -> Compute:
    """Gives a tensor if this branch is taken. Nodes that wait for it are skipped if it gives none."""
    if count == 1:  # its selector may be None itself
        return lambda selector: (selector,)
    return lambda selector: selector if chosen(selector, count, any_tensor) == index else (None,)


@plain_op("Merge", "RefMerge", pure=False, returns="output:T value_index:int32")
def merge(*inputs: object) -> tuple[object, object]:
    return next(((x, np.int32(i)) for i, x in enumerate(inputs) if x is not None), (None, None))
