"""What each op does with its inputs' axes, which is all that it takes for a transpose to sink through it.

A rule gets a `Rewrite`: a node whose data inputs have been replaced by tensors with their axes in another order. It
adapts the other inputs and the attributes, and returns the order of the results. If it raises, the node is left.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, NamedTuple

from mmrt import dtypes
from mmrt.dtypes import Array
from mmrt.graph.node import Node, Ref
from mmrt.ops.common import axis_of, distinct_axes, integers
from mmrt.passes.shapes import is_elementwise
from mmrt.passes.sizes import Numbers, is_known, regrouped, reshape_target

Order = tuple[int, ...]  # for each axis of a tensor as it is held, the axis that it is in the source graph

NO_ATTRS: Mapping[str, Any] = {}
_AS_INT64 = {"out_type": dtypes.BY_NAME["int64"]}
# The ops whose kernels want their input channels-last, and leave their result so.
IMAGE_OPS = frozenset(
    """_Convolution _TransposedConvolution _Pool ResizeBilinear ResizeNearestNeighbor ResizeBicubic
    ResizeArea onnx.IntegerConvolution""".split()  # noqa: SIM905
)


def plain_order(rank: int) -> Order:
    return tuple(range(rank))


class Rewrite(ABC):
    """The `op`, `inputs` and `attrs` that will replace those of `node`, whose data is now in `order`."""

    def __init__(self, node: Node, order: Order, near_images: bool) -> None:
        self.node, self.order, self.near_images = node, order, near_images
        self.op, self.inputs, self.attrs = node.op, list(node.inputs), dict(node.attrs)

    @abstractmethod
    def sizes(self, ref: Ref) -> Numbers:
        """Return the sizes of a tensor of the old graph."""

    @abstractmethod
    def value(self, position: int) -> Array:
        """Return an input of the old node, which must be a constant."""

    @abstractmethod
    def constant(self, value: Any) -> Ref:
        """Return a new constant of integers."""

    @abstractmethod
    def derived(self, op: str, source: Ref, *others: Ref, attrs: Mapping[str, Any] = NO_ATTRS) -> Ref:
        """Return the result of another new node."""

    def renumber(self, position: int) -> list[int]:
        """Adapt an input that names one or more axes. Return those that it named."""
        given = self.value(position)
        axes = [axis_of(axis, len(self.order)) for axis in integers(given)]
        renumbered = [self.order.index(axis) for axis in axes]
        self.inputs[position] = self.constant(renumbered if given.ndim else renumbered[0])
        return axes

    def renumber_attribute(self, key: str) -> int:
        """As `renumber`, for an attribute that names one axis, by default the first."""
        axis = axis_of(self.attrs.get(key, 0), len(self.order))
        self.attrs[key] = self.order.index(axis)
        return axis

    def reorder(self, position: int, order: Order) -> None:
        """Adapt an input that has an entry for each axis."""
        _expect(self.sizes(self.inputs[position])[0] == len(order))
        self.inputs[position] = self.picked(self.inputs[position], order)

    def picked(self, entries: Ref, positions: Sequence[int]) -> Ref:
        return self.derived("GatherV2", entries, self.constant(positions), self.constant(0))


class Rule(NamedTuple):
    """`data` are the inputs that take the new order. If the op `broadcasts`, they may differ in rank.

    An op `is_free` if sinking a transpose through it never costs a copy, even if nothing cancels it further on.
    """

    apply: Callable[[Rewrite], Order]
    data: slice = slice(1)
    is_free: bool = False
    broadcasts: bool = False


def _expect(condition: object) -> None:
    if not condition:
        raise LookupError("the rule does not apply")


def _without(order: Order, dropped: Container[int]) -> Order:
    kept = [axis for axis in order if axis not in dropped]
    return tuple(map(sorted(kept).index, kept))


def _replaced(order: Order, axis: int, count: int) -> Order:
    """Return the order once `count` neighbouring axes have taken the place of one."""
    runs = [range(axis, axis + count) if old == axis else [old + (count - 1) * (old > axis)] for old in order]
    return tuple(new for run in runs for new in run)


def _unchanged(new: Rewrite) -> Order:
    return new.order


def _elementwise(new: Rewrite) -> Order:
    _expect(len(new.sizes((new.node.name, 0))) == len(new.order))
    return new.order


def _along_last(new: Rewrite) -> Order:
    _expect(new.order[-1] == len(new.order) - 1)
    return new.order


def _bias_add(new: Rewrite) -> Order:
    if not new.attrs.pop("data_format", "NHWC").startswith("NC"):
        return _along_last(new)
    _expect(new.order[-1] == 1)
    return new.order


def _sliding(new: Rewrite) -> Order:
    _expect(new.attrs.get("batch_dims", 1) == 1)
    new.attrs["sliding"] = new.attrs["sliding"]._replace(channels_first=False)
    return new.order


def _transposed_convolution(new: Rewrite) -> Order:
    if new.sizes(new.inputs[0])[0] != len(new.order) - 2:  # it may give only the spatial sizes
        new.reorder(0, new.order)
    return _sliding(new)


def _resize(new: Rewrite) -> Order:
    rank = len(new.order)
    new.attrs["axes"] = tuple([new.order.index(axis_of(axis, rank)) for axis in new.attrs["axes"] or range(rank)])
    return new.order


def _blocks(new: Rewrite) -> Order:
    _expect(new.attrs.pop("data_format") == "NCHW" and new.order == (0, 2, 3, 1))
    return new.order


def _naming_axes(position: int) -> Callable[[Rewrite], Order]:
    def apply(new: Rewrite) -> Order:
        new.renumber(position)
        return new.order

    return apply


def _with_entry_per_axis(*positions: int) -> Callable[[Rewrite], Order]:
    def apply(new: Rewrite) -> Order:
        for position in positions:
            new.reorder(position, new.order)
        return new.order

    return apply


def _reduction(new: Rewrite) -> Order:
    axes = new.renumber(1)
    return new.order if new.attrs.get("keep_dims") else _without(new.order, axes)


def _gather(new: Rewrite) -> Order:
    _expect(not new.attrs.get("batch_dims"))
    (axis,) = new.renumber(2)
    return _replaced(new.order, axis, len(new.sizes(new.inputs[1])))


def _onnx_gather(new: Rewrite) -> Order:
    return _replaced(new.order, new.renumber_attribute("axis"), len(new.sizes(new.inputs[1])))


def _with_axis_attribute(new: Rewrite) -> Order:
    new.renumber_attribute("axis")
    return new.order


def _quantisation(new: Rewrite) -> Order:
    _expect(not new.attrs["block_size"])
    return _with_axis_attribute(new)


def _listing_axes(position: int, counted: Callable[[Rewrite], int]) -> Callable[[Rewrite], Order]:
    """For an op to which no axes mean the first few."""

    def apply(new: Rewrite) -> Order:
        if not new.renumber(position):
            new.inputs[position] = new.constant([new.order.index(axis) for axis in range(counted(new))])
        return new.order

    return apply


def _unpack(new: Rewrite) -> Order:
    return _without(new.order, [new.renumber_attribute("axis")])


def _squeeze(new: Rewrite) -> Order:
    sizes = new.sizes(new.node.inputs[0])
    named = new.attrs.get("squeeze_dims") if new.op == "Squeeze" else integers(new.value(1))
    axes = [axis_of(axis, len(sizes)) for axis in named or ()] or [at for at, n in enumerate(sizes) if int(n) == 1]
    new.op, new.inputs, new.attrs = "Squeeze", new.inputs[:1], {"squeeze_dims": tuple(map(new.order.index, axes))}
    return _without(new.order, axes)


def _new_axis(order: Order, given: int) -> tuple[int, Order]:
    """Return where to hold a new axis, and the order with it. The axis that is held last stays so."""
    axis = axis_of(given, len(order) + 1)
    held = [old + (old >= axis) for old in order]
    at = order.index(axis) if axis < len(order) else min(order.index(axis - 1) + 1, len(order) - 1)
    at = len(order) if axis == len(order) == order[-1] + 1 else at
    return at, (*held[:at], axis, *held[at:])


def _expand_dims(new: Rewrite) -> Order:
    at, order = _new_axis(new.order, *integers(new.value(1)))
    new.inputs[1] = new.constant(at)
    return order


def _unsqueeze(new: Rewrite) -> Order:
    order, given = new.order, new.value(1)
    axes = distinct_axes(given, len(order) + given.size)
    for axis in axes:
        _, order = _new_axis(order, axis)
    new.inputs[1] = new.constant([order.index(axis) for axis in axes])
    return order


def _pack(new: Rewrite) -> Order:
    new.attrs["axis"], order = _new_axis(new.order, new.attrs.get("axis", 0))
    return order


def _strided_slice(new: Rewrite) -> Order:
    """Give it an entry for every axis, in the new order."""
    rank, (count,) = len(new.order), new.sizes(new.inputs[1])
    _expect(0 < count <= rank and not new.attrs.get("new_axis_mask"))
    entries: list[int | None] = list(range(count))
    ellipsis = new.attrs.pop("ellipsis_mask", 0)
    _expect(ellipsis.bit_count() <= 1 and ellipsis < 1 << count)
    at = ellipsis.bit_length() - 1 if ellipsis else count
    entries[at : at + 1] = [None] * (rank - count + bool(ellipsis))
    held = [entries[axis] for axis in new.order]

    def is_set(mask: str, entry: int | None) -> bool:
        return mask != "shrink_axis_mask" if entry is None else bool(new.node.attrs.get(mask, 0) >> entry & 1)

    for mask in ("begin_mask", "end_mask", "shrink_axis_mask"):
        new.attrs[mask] = sum(is_set(mask, entry) << axis for axis, entry in enumerate(held))
    for position in (1, 2):
        _expect(list(new.sizes(new.inputs[position])) == [count])
        new.inputs[position] = new.picked(new.inputs[position], [entry or 0 for entry in held])
    strides = integers(new.value(3))
    _expect(len(strides) == count)
    new.inputs[3] = new.constant([1 if entry is None else strides[entry] for entry in held])
    return _without(new.order, [axis for axis, entry in enumerate(entries) if is_set("shrink_axis_mask", entry)])


def _shape(new: Rewrite) -> Order:
    held_shape = new.derived("Shape", new.inputs[0], attrs=new.node.attrs)
    axes = [new.order.index(axis) for axis in range(len(new.order))]
    new.op, new.inputs, new.attrs = "GatherV2", [held_shape, new.constant(axes), new.constant(0)], {}
    return (0,)


def _reshape(new: Rewrite) -> Order:
    """Reshape each run of axes where it is held. A run that is held apart, as in a channel shuffle, is gathered."""
    before, after = new.sizes(new.node.inputs[0]), new.sizes((new.node.name, 0))
    runs = regrouped(before, after)
    _expect(0 not in (*before, *after) and all(old and made for old, made in runs))
    runs.sort(key=lambda run: min(map(new.order.index, run[0])))
    wanted = [new.order.index(axis) for old, _ in runs for axis in old]
    held = [before[axis] for axis in new.order]
    if wanted != sorted(wanted):
        _expect(new.near_images)
        axes = [at for at in range(len(held)) if at not in wanted] + wanted
        new.inputs[0], held = new.derived("Transpose", new.inputs[0], new.constant(axes)), [held[at] for at in axes]
    order = [axis for _, made in runs for axis in made]
    was_plain = order == sorted(order)
    for axis in reversed(range(len(after))):  # each axis of size 1 goes before the one that follows it
        if axis not in order:
            follower = order.index(axis + 1) if axis + 1 in order else len(order) - (not was_plain)
            order.insert(0 if axis == 0 else follower, axis)
    _ask_for(new, held, after, tuple(order))
    return tuple(order)


def _ask_for(new: Rewrite, held: Numbers, sizes: Numbers, order: Order) -> None:
    """Make a reshape of a tensor of the sizes `held` give `sizes`, in `order`.

    Those that are unknown are taken from the old node, if that names them all, or else from the tensor's own.
    """
    data, target = new.inputs[0], [sizes[axis] for axis in order]
    keeps_count = math.prod(held) == math.prod(sizes)
    if keeps_count and (constant := reshape_target(held, target)) is not None:
        new.op, new.inputs = "onnx.Reshape", [data, new.constant(constant)]
    elif new.op == "Reshape":
        new.reorder(1, order)
    else:
        lacking = [size for size in target if not is_known(size) and size not in held]
        _expect(len(lacking) <= keeps_count)
        numbers = new.constant([size if is_known(size) else -1 for size in target])
        choices = new.derived("ConcatV2", new.derived("Shape", data, attrs=_AS_INT64), numbers, new.constant(0))
        places = [len(held) + at if is_known(n) or n in lacking else held.index(n) for at, n in enumerate(target)]
        new.op, new.inputs = "Reshape", [data, new.picked(choices, places)]
    new.attrs = {}


_ALL = slice(None)
_ELEMENTWISE = Rule(_elementwise, _ALL, is_free=True, broadcasts=True)
_TABLE = {
    "_Convolution _Pool": Rule(_sliding),
    "_TransposedConvolution": Rule(_transposed_convolution, slice(2, 3)),
    "AddN AccumulateNV2": Rule(_unchanged, _ALL, is_free=True),
    """ZerosLike OnesLike FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars DeepCopy
    GuaranteeConst onnx.ToNarrowFloat onnx.ToNarrowInteger""": Rule(_unchanged, is_free=True),
    "Softmax LogSoftmax LRN FakeQuantWithMinMaxVarsPerChannel": Rule(_along_last, is_free=True),
    "BiasAdd BiasAddV1": Rule(_bias_add, is_free=True),
    "onnx.Resize": Rule(_resize),
    "DepthToSpace SpaceToDepth": Rule(_blocks),
    "Sum Mean Max Min Prod All Any EuclideanNorm ArgMax ArgMin": Rule(_reduction),
    "ConcatV2": Rule(_naming_axes(-1), slice(-1)),
    "Concat": Rule(_naming_axes(0), slice(1, None)),
    "Split": Rule(_naming_axes(0), slice(1, None), is_free=True),
    "SplitV": Rule(_naming_axes(2), is_free=True),
    "Roll": Rule(_naming_axes(2)),
    "Cumsum Cumprod ReverseV2 _Normalised": Rule(_naming_axes(1)),
    "Pad PadV2 MirrorPad Tile BroadcastTo onnx.Expand": Rule(_with_entry_per_axis(1)),
    "Slice": Rule(_with_entry_per_axis(1, 2), is_free=True),
    "StridedSlice": Rule(_strided_slice, is_free=True),
    "GatherV2": Rule(_gather),
    "Pack": Rule(_pack, _ALL),
    "Unpack": Rule(_unpack, is_free=True),
    "onnx.Gather": Rule(_onnx_gather),
    "onnx.Split": Rule(_with_axis_attribute, is_free=True),
    "onnx.QuantizeLinear onnx.DequantizeLinear": Rule(_quantisation, is_free=True),
    "onnx.Slice": Rule(_listing_axes(3, lambda new: new.sizes(new.inputs[1])[0]), is_free=True),
    "onnx.Pad": Rule(_listing_axes(2, lambda new: len(new.order))),
    "onnx.Unsqueeze": Rule(_unsqueeze, is_free=True),
    "Squeeze onnx.Squeeze": Rule(_squeeze, is_free=True),
    "ExpandDims": Rule(_expand_dims, is_free=True),
    "Reshape onnx.Reshape onnx.Flatten": Rule(_reshape, is_free=True),
    "Shape": Rule(_shape, is_free=True),
    "Size Rank": Rule(lambda new: (), is_free=True),
}
_RULES = {op: rule for ops, rule in _TABLE.items() for op in ops.split()}


def rule_of(op: str) -> Rule | None:
    return _RULES.get(op) or (_ELEMENTWISE if is_elementwise(op) else None)
