"""If, Loop and Scan."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from mmrt.frontends.onnx.branching import branch, repeat
from mmrt.frontends.onnx.building import BOOL, INT64, Value, builder, cast, constant, emit, scalar, size_along
from mmrt.frontends.onnx.declarations import Declared
from mmrt.frontends.onnx.rules import rule
from mmrt.frontends.onnx.rules.sequences import optional, optional_get_element
from mmrt.graph.node import Shape
from mmrt.ops.registry import require

if TYPE_CHECKING:
    from mmrt.frontends.onnx.translating import Subgraph

Sizes = tuple[int, ...]
Round = Callable[..., list[Value]]  # takes its number and the variables; gives them again, and then its scan outputs


@rule("If")
def if_(condition: Value, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Value]:
    require(condition.dtype is BOOL, f"its condition is {condition.dtype}, not bool")
    return branch(scalar(condition), then_branch, else_branch)


def _rounds(
    count: Value | None,
    one_round: Round,
    initial: list[Value],
    outputs: list[Declared | None],
    axes: Sizes,
    stops: bool = False,
) -> tuple[list[Value], list[Value]]:
    """Run up to `count` rounds. Return the variables, and each scan output stacked along its axis in `axes`.

    If the loop `stops`, its first variable says whether there is another round.
    """
    variables, last = len(initial), list[Value]()

    def goes_on(number: Value, *others: Value) -> Value:
        if count is None:
            return others[0]
        is_within = emit("Less", number, count)
        return emit("LogicalAnd", is_within, others[0]) if stops else is_within

    def step(number: Value, *others: Value) -> list[Value]:
        results = one_round(number, *others[:variables])
        require(len(results) == variables + len(outputs), "its graph has too few outputs")
        last[:] = results[variables:]
        require(not any(value.containers for value in last), "a scan output must be a tensor")
        kept = [optional(new) if _needs_wrapping(new, old) else new for new, old in zip(results, initial, strict=False)]
        return [
            number + 1,
            *kept,
            *(emit("onnx.SequenceInsert", *pair) for pair in zip(others[variables:], last, strict=True)),
        ]

    finals = repeat(goes_on, step, [constant(0), *initial, *(emit("onnx.Sequence") for _ in outputs)])[1:]
    stacks = map(_stacked, finals[variables:], last, outputs, axes)
    return finals[:variables], list(stacks)


def _needs_wrapping(new: Value, old: Value) -> bool:
    """A round may give a plain value for a variable that came in as an optional one."""
    return old.containers == ("optional", *new.containers)


def _stacked(rounds: Value, item: Value, declared: Declared | None, axis: int) -> Value:
    """After no rounds, the sizes that the body declares are kept, and its open ones are 0, as in ONNX Runtime."""
    shape = declared.shape if declared and declared.shape is not None else item.shape
    if shape is None or (item.rank is not None and len(shape) != item.rank):
        shape = item.shape or Shape()
    stack = emit("onnx.Stack", rounds, dtype=item.dtype, axis=axis, item_shape=Shape([max(size, 0) for size in shape]))
    builder().may_be_any(stack.ref, None if item.rank is None else Shape([-1] * (item.rank + 1)))
    return stack


@rule("Loop")
def loop(count: Value | None = None, condition: Value | None = None, *initial: Value, body: Subgraph) -> list[Value]:
    """The body's condition counts even if the node is given none, as in ONNX Runtime."""
    require(all(initial), "one of its variables is left out")
    require(count is None or count.dtype is INT64, "its count of rounds must be int64")
    inputs = body.declared_inputs()
    require(len(inputs) >= 2, "its graph must take the number of the round, and the condition")

    def one_round(number: Value, going: Value, *variables: Value) -> list[Value]:
        going, *results = body(_as_declared(number, inputs[0]), _as_declared(going, inputs[1]), *variables)
        return [scalar(going), *results]

    outputs = body.declared_outputs()[1 + len(initial) :]
    first = [scalar(condition or constant(True, BOOL)), *initial]
    require(first[0].dtype is BOOL, f"its condition is {first[0].dtype}, not bool")
    finals, stacks = _rounds(count and scalar(count), one_round, first, outputs, (0,) * len(outputs), stops=True)
    results = zip(finals[1:], body.declared_outputs()[1:], strict=False)
    return [*(_unwrapped(value, declared) for value, declared in results), *stacks]


def _as_declared(number: Value, declared: Declared | None) -> Value:
    return emit("Reshape", number, constant([1])) if declared and declared.sizes else number


def _unwrapped(value: Value, declared: Declared | None) -> Value:
    is_plain = declared is not None and value.containers == ("optional", *declared.containers)
    return optional_get_element(value) if is_plain else value


@rule("Scan")
def scan(
    *inputs: Value,
    body: Subgraph,
    num_scan_inputs: int,
    opset: int,
    directions: Sizes = (),
    scan_input_axes: Sizes = (),
    scan_input_directions: Sizes = (),
    scan_output_axes: Sizes = (),
    scan_output_directions: Sizes = (),
) -> list[Value]:
    lengths, given = (inputs[0], inputs[1:]) if opset < 9 else (None, inputs)
    require(all(given) and 0 < num_scan_inputs <= len(given), f"it lacks some of its {num_scan_inputs} scan inputs")
    states, scanned = list(given[:-num_scan_inputs]), list(given[-num_scan_inputs:])
    if opset < 9:
        return _scan_batches(body, states, scanned, lengths, directions)
    return _scan(
        body, states, scanned, scan_input_axes, scan_input_directions, scan_output_axes, scan_output_directions
    )


def _each(numbers: Sizes, count: int) -> Sizes:
    require(len(numbers) in (0, count), f"it lists {len(numbers)} axes or directions for {count} tensors")
    return numbers or (0,) * count


def _directed(tensors: list[Value], axes: Sizes, directions: Sizes) -> list[Value]:
    listed = zip(tensors, axes, _each(directions, len(tensors)), strict=True)
    return [emit("ReverseV2", x, constant([axis])) if backwards else x for x, axis, backwards in listed]


def _scan(
    body: Subgraph,
    states: list[Value],
    scanned: list[Value],
    axes: Sizes = (),
    directions: Sizes = (),
    output_axes: Sizes = (),
    output_directions: Sizes = (),
) -> list[Value]:
    outputs = body.declared_outputs()[len(states) :]
    axes, output_axes = _each(axes, len(scanned)), _each(output_axes, len(outputs))
    scanned = _directed(scanned, axes, directions)

    def one_round(number: Value, *variables: Value) -> list[Value]:
        return body(*variables, *(_row(x, number, axis) for x, axis in zip(scanned, axes, strict=True)))

    finals, stacks = _rounds(emit("onnx.CommonLength", *scanned, axes=axes), one_round, states, outputs, output_axes)
    return finals + _directed(stacks, output_axes, output_directions)


def _row(x: Value, number: Value, axis: int = 0) -> Value:
    return emit("onnx.Gather", x, number, axis=axis)


def _scan_batches(
    body: Subgraph, states: list[Value], scanned: list[Value], lengths: Value | None, directions: Sizes
) -> list[Value]:
    """In opset 8 every tensor has a batch axis, and a sequence that is short leaves zeros in the scan outputs."""

    def one_example(number: Value) -> list[Value]:
        sequences = [_row(x, number) for x in scanned]
        if lengths is None:
            return _scan(body, [_row(x, number) for x in states], sequences, directions=directions)
        zero, length = constant([0]), emit("Reshape", cast(_row(lengths, number), INT64), constant([1]))
        sequences = [emit("onnx.Slice", x, zero, length, zero, constant([1])) for x in sequences]
        results = _scan(body, [_row(x, number) for x in states], sequences, directions=directions)
        widths = emit("ConcatV2", zero, size_along(scanned[0], 1) - length, constant(0))
        padded = [emit("onnx.Pad", x, widths, zero, mode="constant") for x in results[len(states) :]]
        return results[: len(states)] + padded

    count, tensors = len(body.declared_outputs()), [*states, *scanned]
    batch = emit("onnx.CommonLength", *tensors, axes=(0,) * len(tensors))
    return _rounds(batch, one_example, [], [None] * count, (0,) * count)[1]
