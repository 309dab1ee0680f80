"""Reductions and scans along axes."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mmrt.frontends.onnx.building import BOOL, FLOAT64, Value, axes_from, cast, constant, emit, widened
from mmrt.frontends.onnx.rules import rule

Reduce = Callable[[Value, Value, bool], Value]  # takes the tensor, the axes, and whether they are kept


def reduced(op: str, x: Value, axes: Value, keep: bool = True) -> Value:
    op = {"Max": "Any", "Min": "All"}[op] if x.dtype is BOOL else op
    return emit(op, x, axes, keep_dims=keep)


def _as_float(x: Value) -> Value:
    return cast(x, FLOAT64) if x.dtype.numpy.kind in "iu" else widened(x)


def _sum_of_squares(x: Value, axes: Value, keep: bool) -> Value:
    return reduced("Sum", emit("Square", widened(x)), axes, keep)


def _log_sum_exp(given: Value, axes: Value, keep: bool) -> Value:
    x = _as_float(given)
    largest = reduced("Max", x, axes)
    shift = emit("SelectV2", emit("Less", emit("Abs", largest), x.like(float("inf"))), largest, x.like(0))
    result = emit("Log", reduced("Sum", emit("Exp", x - shift), axes)) + shift
    return result if keep else reduced("Sum", result, axes, False)


_REDUCTIONS: dict[str, Reduce] = {op: partial(reduced, op) for op in ("Sum", "Max", "Min", "Prod")}
_REDUCTIONS |= {
    "Mean": lambda x, axes, keep: emit("Mean", x, axes, keep_dims=keep, zero_if_empty=True),
    "L1": lambda x, axes, keep: reduced("Sum", emit("Abs", x), axes, keep),
    "L2": lambda x, axes, keep: emit("Sqrt", _sum_of_squares(_as_float(x), axes, keep)),
    "SumSquare": _sum_of_squares,
    "LogSum": lambda x, axes, keep: emit("Log", reduced("Sum", _as_float(x), axes, keep)),
    "LogSumExp": _log_sum_exp,
}


def _reduction(
    reduce: Reduce,
    x: Value,
    tensor: Value | None = None,
    *,
    keepdims: int,
    axes: tuple[int, ...] = (),
    noop_with_empty_axes: int = 0,
) -> Value:
    """No axes mean all, unless `noop_with_empty_axes`."""
    chosen = tensor or constant(axes)
    if not noop_with_empty_axes and chosen.shape == (0,):
        chosen = axes_from(x, 0)
    elif not noop_with_empty_axes and (chosen.shape is None or -1 in chosen.shape):
        chosen = emit("onnx.AxesOrAll", chosen, emit("Rank", x))
    return cast(reduce(x, chosen, bool(keepdims)), x.dtype)


def _scan(op: str, x: Value, axis: Value, *, exclusive: int, reverse: int) -> Value:
    return emit(op, x, axis, exclusive=bool(exclusive), reverse=bool(reverse))


@rule("LogCumSumExp")
def log_cumulative_sum_exp(x: Value, *, axis: int) -> Value:
    return emit("CumulativeLogsumexp", x, constant(axis))


for _name, _reduce in _REDUCTIONS.items():
    rule(f"Reduce{_name}")(partial(_reduction, _reduce))
for _name, _op in {"CumSum": "Cumsum", "CumProd": "Cumprod"}.items():
    rule(_name)(partial(_scan, _op))
