"""Variables in graphs. A variable's tensor is the Variable itself; the passes add a read where its value is used."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from mmrt.dtypes import Array
from mmrt.errors import NotFoundError, UnimplementedError
from mmrt.graph.node import Shape
from mmrt.ops._variable import AssignOp, Variable, discard
from mmrt.ops.registry import NOTHING, Compute, op, plain, plain_op, require

Share = Callable[[object, Callable[[], Variable]], Variable]  # finds or creates state in the Session's OpSegment


def as_variable(candidate: object) -> Variable:
    require(isinstance(candidate, Variable), "its first input must be a variable, and one that is not fed")
    assert isinstance(candidate, Variable)
    return candidate


def value_of(handle: Any) -> Array:
    """A variable that is fed, or frozen, is its value."""
    return handle.read() if isinstance(handle, Variable) else handle


@op("Variable", "VariableV2", "VarHandleOp", pure=False)
def variable(
    *,
    share: Share,
    node_name: str,
    dtype: Any,
    shape: Shape | None = None,
    container: str = "",
    shared_name: str = "",
    initial: Array | None = None,
) -> Compute:
    def create() -> Variable:
        return Variable(dtype=dtype, shape=shape) if initial is None else Variable(initial)

    state = share(("variable", container, shared_name or node_name), create)
    require(state.dtype == dtype, f"the variable {shared_name!r} already exists with dtype {state.dtype}")
    return lambda: state


@op("VariableShape", pure=False, returns="out_type")
def variable_shape(*, out_type: Any = np.int32) -> Compute:
    return lambda handle: np.array(value_of(handle).shape, out_type)


plain("ReadVariableOp", value_of, pure=False)
plain("DisableCopyOnRead", lambda handle: (), NOTHING, pure=False)  # a read never copies


@plain_op("IsVariableInitialized", "VarIsInitializedOp", pure=False, returns="bool")
def is_initialized(handle: object) -> Array:
    return np.array(not isinstance(handle, Variable) or handle.initialized)


@plain_op("DestroyResourceOp", pure=False, returns=NOTHING)
def destroy_resource(handle: object, *, ignore_lookup_error: bool = True) -> None:
    if not isinstance(handle, Variable):
        raise UnimplementedError("only a variable can be destroyed")
    if not discard(handle) and not ignore_lookup_error:
        raise NotFoundError("the variable has no value to destroy")


@op("Assign", pure=False, donated_input=1)
def assign(*, validate_shape: bool = True, use_locking: bool = True) -> Compute:
    return AssignOp(validate_shape=validate_shape, use_locking=use_locking)


@op("AssignVariableOp", pure=False, returns=NOTHING, donated_input=1)
def assign_variable(*, validate_shape: bool = False) -> Compute:
    return AssignOp(validate_shape=validate_shape)


def _updating(name: str, update: Callable[[Variable, Array], None]) -> None:
    def compute(handle: object, delta: Array) -> object:
        update(as_variable(handle), delta)
        return handle

    plain(name, compute, pure=False)
    plain(f"{name}VariableOp", compute, NOTHING, pure=False)


_updating("AssignAdd", Variable.assign_add)
_updating("AssignSub", Variable.assign_sub)
