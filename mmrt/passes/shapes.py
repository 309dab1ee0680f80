"""The rules that give each op's result a rank and sizes, from what is known of its inputs.

A rule takes the attributes and an `Operand` for each input, in which an unknown size is a NaN, as `sizes.py` says.
It checks nothing, but must be right for every valid input. If it raises, the rank is unknown.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from mmrt._core import MAX_RANK
from mmrt.dtypes import Array
from mmrt.graph.node import Shape
from mmrt.ops import registry
from mmrt.ops.common import axis_of, einsum_labels
from mmrt.ops.movement import slicing
from mmrt.ops.onnx_movement import slices_by_axis, widths_by_axis
from mmrt.ops.onnx_resize import scaled_size
from mmrt.ops.windows import Sliding
from mmrt.passes.sizes import LARGEST, OPEN, Numbers, Symbol, is_known

Attrs = Mapping[str, Any]
Rule = Callable[..., Numbers]

MOST_ELEMENTS = 2 * MAX_RANK  # of a tensor that is followed: enough for the paddings of every axis
_SHAPE_RULES: dict[str, Rule] = {}


class Operand:
    """What is known of a tensor. Asking for what is not raises LookupError."""

    def __init__(
        self, sizes: Numbers | None = None, elements: Numbers | None = None, array: Array | None = None
    ) -> None:
        self.sizes, self.followed, self.array = sizes, elements, array

    @property
    def shape(self) -> list[Any]:
        if self.sizes is None:
            raise LookupError("its rank is unknown")
        return list(self.sizes)

    @property
    def elements(self) -> list[Any]:
        if self.followed is not None:
            return list(self.followed)
        if not math.prod(self.shape) <= MOST_ELEMENTS:
            raise LookupError("its length is unknown, or too great to follow")
        return [OPEN] * math.prod(self.shape)

    def axis_in(self, rank: int) -> int:
        (axis,) = self.elements
        return axis_of(int(axis), rank)


def is_elementwise(op: str) -> bool:
    """Say whether each element of an op's result comes from the elements in the same place of its broadcast inputs."""
    family = getattr(registry.find(op), "family", None)
    return op == "SelectV2" or (family in ("elementwise", "special") and op != "Bitcast")


def shape_rule(op: str) -> Rule:
    return _broadcast if op not in _SHAPE_RULES and is_elementwise(op) else _SHAPE_RULES[op]


def _rule(ops: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        _SHAPE_RULES.update(dict.fromkeys(ops.split(), rule))
        return rule

    return register


def _broadcast_shapes(*shapes: Numbers) -> Numbers:
    """A known size other than 1 is the result's. Failing that, an unknown one may be anything."""
    result = []
    for sizes in zip_longest(*map(reversed, shapes), fillvalue=1):
        found: Any = 1
        for size in sizes:
            if found is size or (is_known(size) and size == 1):
                continue
            if is_known(size) or (is_known(found) and found == 1):
                found = size
            elif not is_known(found) and found != size:
                found = OPEN
        result.append(found)
    return result[::-1]


# Ops that keep or broadcast their inputs' shapes.


def _broadcast(attrs: Attrs, *inputs: Operand) -> Numbers:
    if not attrs.get("incompatible_shape_error", True):
        raise LookupError("shapes that do not match give a scalar")
    return _broadcast_shapes(*[x.shape for x in inputs])


_rule(
    """BiasAdd BiasAddV1 FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3 BatchNormWithGlobalNormalization LRN Softmax
    LogSoftmax Cumsum Cumprod ZerosLike OnesLike DeepCopy GuaranteeConst Reverse ReverseV2 Roll CheckNumerics
    _Normalised EnsureShape AdjustContrastv2 AdjustHue AdjustSaturation HSVToRGB RGBToHSV Dequantize QuantizeV2
    FakeQuantWithMinMaxArgs FakeQuantWithMinMaxVars FakeQuantWithMinMaxVarsPerChannel QuantizeAndDequantizeV2
    QuantizeAndDequantizeV3 QuantizeAndDequantizeV4 _Pass Exit Identity ReverseSequence onnx.Trilu
    onnx.EnsureDtype onnx.UnlessTraining onnx.ScatterElements onnx.ScatterND onnx.TensorScatter"""
)(lambda attrs, x, *others: x.shape)
_rule(
    """onnx.QuantizeLinear onnx.DequantizeLinear onnx.ToNarrowFloat onnx.ToPowerOfTwo onnx.ToString onnx.FromString
    onnx.BitCast onnx.ToNarrowInteger"""
)(lambda attrs, x, *others: x.shape)
_rule("onnx.DequantizeGguf onnx.UnpackBits")(
    lambda attrs, x: attrs["shape"] if "shape" in attrs else [*x.shape[:-1], x.shape[-1] * 8 // attrs["bits"]]
)
_rule("onnx.AppendToCache")(lambda attrs, new, *others: [*new.shape[:2], OPEN, new.shape[3]])
_rule("TensorScatterUpdate")(lambda attrs, x, *others: x.shape)
_rule("Select")(lambda attrs, condition, a, b: a.shape)


@_rule("Placeholder PlaceholderV2 PlaceholderWithDefault")
def _declared(attrs: Attrs, *default: Operand) -> Numbers:
    """Only a feed is checked against the shape, so a default may have another."""
    return _merge(attrs, Operand(attrs["shape"] if isinstance(attrs["shape"], Shape) else None), *default)


@_rule("Merge")
def _merge(attrs: Attrs, first: Operand, *others: Operand) -> Numbers:
    along_axes = zip(first.shape, *(side.shape for side in others), strict=True)
    return [sizes[0] if len(set(sizes)) == 1 else OPEN for sizes in along_axes]


# Convolutions, pools and products.


def _image(sliding: Sliding, x: Operand, batch_dims: int = 1) -> tuple[Numbers, tuple[Any, ...], Any]:
    """Return the batch's sizes, the spatial ones and the channels."""
    shape = [OPEN] * (sliding.rank + 2) if x.sizes is None and batch_dims == 1 else x.shape
    batch, image = shape[:batch_dims], shape[batch_dims:]
    channels = image.pop(0 if sliding.channels_first else -1)
    return batch, tuple(image), channels


def _laid_out(sliding: Sliding, batch: Numbers, spatial: Numbers, channels: Any) -> Numbers:
    return [*batch, channels, *spatial] if sliding.channels_first else [*batch, *spatial, channels]


def _slid(sliding: Sliding, spatial: tuple[Any, ...], window: Any) -> Numbers:
    """Return the output's spatial sizes. An unknown one keeps its Symbol along an axis whose size never changes."""
    outputs, probed = (sliding.fit(sizes, window)[0] for sizes in (spatial, (LARGEST,) * len(spatial)))
    return [size if probe == LARGEST else output for size, output, probe in zip(spatial, outputs, probed, strict=True)]


@_rule("_Convolution onnx.IntegerConvolution")
def _convolution(attrs: Attrs, x: Operand, filters: Operand, *zero: Operand) -> Numbers:
    sliding, (*window, depth, count) = attrs["sliding"], filters.shape
    batch, spatial, _ = _image(sliding, x, attrs.get("batch_dims", 1))
    return _laid_out(
        sliding, batch, _slid(sliding, spatial, window), depth * count if attrs.get("depthwise") else count
    )


@_rule("_TransposedConvolution")
def _transposed_convolution(attrs: Attrs, sizes: Operand, filters: Operand, x: Operand) -> Numbers:
    sliding = attrs["sliding"]
    if extra := attrs.get("output_padding"):
        (batch, spatial, _), (*window, depth, _) = _image(sliding, x), filters.shape
        spatial, _ = sliding.spread(spatial, window, extra, tuple(sizes.elements))
        return _laid_out(sliding, batch, spatial, depth * attrs.get("groups", 1))
    if len(sizes.elements) > sliding.rank:
        return sizes.elements
    return _laid_out(sliding, _image(sliding, x)[0], sizes.elements, filters.shape[-2])


@_rule("_Pool onnx.MaxPoolIndices")
def _pool(attrs: Attrs, x: Operand) -> Numbers:
    sliding = attrs["sliding"]
    batch, spatial, channels = _image(sliding, x)
    return _laid_out(sliding, batch, _slid(sliding, spatial, attrs["window"]), channels)


@_rule("_MatMul")
def _product(attrs: Attrs, a: Operand, b: Operand) -> Numbers:
    left, right = ([OPEN, OPEN] if x.sizes is None and not attrs.get("batched") else x.shape for x in (a, b))
    if attrs.get("vectors") and 1 in (len(left), len(right)):
        return left[:-1] if len(right) == 1 else [*right[:-2], right[-2 if attrs["transpose_b"] else -1]]
    rows, columns = left[-1 if attrs["transpose_a"] else -2], right[-2 if attrs["transpose_b"] else -1]
    return [*_broadcast_shapes(left[:-2], right[:-2]), rows, columns]


@_rule("_Recurrence")
def _recurrence(attrs: Attrs, x: Operand, weights: Operand, *others: Operand) -> Numbers:
    (steps, batch, _), (_, _, units) = (each.sizes or [OPEN] * 3 for each in (x, weights))
    return [steps, batch, len(attrs["backwards"]), units]


@_rule("onnx.IntegerMatMul")
def _integer_product(attrs: Attrs, a: Operand, b: Operand, zero: Operand) -> Numbers:
    return _product({"transpose_a": False, "transpose_b": False, "batched": True, "vectors": True}, a, b)


@_rule("Einsum")
def _einsum(attrs: Attrs, *inputs: Operand) -> Numbers:
    *labels, result = einsum_labels(attrs["equation"], [len(x.shape) for x in inputs])
    sizes: dict[str, list[Numbers]] = {}
    for own, x in zip(labels, inputs, strict=True):
        for label, size in zip(own, x.shape, strict=True):
            sizes.setdefault(label, []).append([size])
    return [_broadcast_shapes(*sizes[label])[0] for label in result]


@_rule("ResizeBilinear ResizeNearestNeighbor ResizeBicubic ResizeArea")
def _resize(attrs: Attrs, images: Operand, size: Operand) -> Numbers:
    batch, _, _, channels = images.sizes or [OPEN] * 4
    return [batch, *size.elements, channels]


@_rule("onnx.Resize")
def _resize_axes(attrs: Attrs, x: Operand, roi: Operand, scales: Operand, sizes: Operand) -> Numbers:
    shape = x.shape
    axes = attrs["axes"] or range(len(shape))
    if scales.array is not None and scales.array.size:
        pairs = zip([shape[axis] for axis in axes], scales.array.tolist(), strict=True)
        new = [scaled_size(n, by) if is_known(n) or by % 1 == 0 else OPEN for n, by in pairs]
    else:
        is_given = sizes.sizes is not None and list(sizes.sizes) == [len(axes)] and attrs["policy"] == "stretch"
        new = sizes.elements if is_given else [OPEN] * len(axes)
    for axis, size in zip(axes, new, strict=True):
        shape[axis] = size
    return shape


_rule("onnx.GridSample")(lambda attrs, x, grid: [*grid.shape[:-1], OPEN if x.sizes is None else x.sizes[-1]])
_rule("onnx.RoiAlign onnx.MaxRoiPool")(lambda attrs, x, boxes, *which: [OPEN, *attrs["sizes"], x.shape[-1]])
_rule("onnx.DeformedWindows")(lambda attrs, x, sizes, offsets, *mask: [*offsets.shape[:-1], OPEN])
_rule("onnx.MaxUnpool")(lambda attrs, x, *others: [OPEN] * (attrs["sliding"].rank + 2))
_rule("onnx.Col2Im")(lambda attrs, x, sizes, window: [x.shape[0], OPEN, *sizes.elements])
_rule("onnx.NonMaxSuppression")(lambda attrs, *inputs: [OPEN, 3])
_rule("onnx.ImageDecoder")(lambda attrs, x: [OPEN] * 3)


@_rule("Sum Mean Max Min Prod All Any EuclideanNorm ArgMax ArgMin")
def _reduction(attrs: Attrs, x: Operand, axes: Operand) -> Numbers:
    reduced = {axis_of(int(axis), len(x.shape)) for axis in axes.elements}
    if attrs.get("keep_dims"):
        return [1 if axis in reduced else size for axis, size in enumerate(x.shape)]
    return [size for axis, size in enumerate(x.shape) if axis not in reduced]


# Ops that move or pick elements.

_rule("Shape")(lambda attrs, x: [OPEN if x.sizes is None else len(x.sizes)])
_rule("Size Rank")(lambda attrs, x: [])
_rule("Range onnx.Range")(lambda attrs, x, limit, step: limit.elements if _counts_up(x, limit, step) else [OPEN])
_rule("Fill")(lambda attrs, sizes, value: sizes.elements)
_rule("BroadcastTo")(lambda attrs, x, sizes: sizes.elements)
_rule("Tile")(lambda attrs, x, counts: [size * count for size, count in zip(x.shape, counts.elements, strict=True)])


def _counts_up(start: Operand, limit: Operand, step: Operand) -> bool:
    return start.followed == [0] and step.followed == [1] and limit.followed is not None


@_rule("Transpose ConjugateTranspose")
def _transpose(attrs: Attrs, x: Operand, order: Operand) -> Numbers:
    return [OPEN if x.sizes is None else x.sizes[axis] for axis in order.elements]


def _with_axis(shape: list[Any], axis: int, size: Any) -> Numbers:
    shape.insert(axis_of(axis, len(shape) + 1), size)
    return shape


_rule("ExpandDims")(lambda attrs, x, axis: _with_axis(x.shape, int(*axis.elements), 1))
_rule("Pack")(lambda attrs, *parts: _with_axis(parts[0].shape, attrs.get("axis", 0), len(parts)))
_rule("OneHot")(lambda attrs, x, depth, on, off: _with_axis(x.shape, attrs.get("axis", -1), *depth.elements))


@_rule("onnx.Reshape")
def _reshape_copying(attrs: Attrs, x: Operand, sizes: Operand) -> Numbers:
    """An unknown size might be a 0, so it is the result's only if it is the input's own, or divides its count."""
    own = [*(x.sizes or ()), *[OPEN] * len(sizes.elements)]
    pairs = zip(sizes.elements, own, strict=False)
    total = OPEN if x.sizes is None else math.prod(x.sizes)
    resolved = [(size or kept) if is_known(size) or _divides(size, total) else OPEN for size, kept in pairs]
    return _reshape(attrs, x, Operand(sizes.sizes, resolved))


def _divides(size: Any, total: Any) -> bool:
    return type(total) is Symbol and total // size is not OPEN


@_rule("Reshape")
def _reshape(attrs: Attrs, x: Operand, sizes: Operand) -> Numbers:
    shape = sizes.elements
    if -1 in shape:
        others = math.prod(size for size in shape if size != -1)
        shape[shape.index(-1)] = math.prod(x.sizes) // others if x.sizes is not None and others else OPEN
    return shape


@_rule("Squeeze")
def _squeeze(attrs: Attrs, x: Operand) -> Numbers:
    if not attrs.get("squeeze_dims"):
        return [size for size in x.shape if int(size) != 1]  # an unknown size, which might be 1, is no `int`
    dropped = {axis_of(axis, len(x.shape)) for axis in attrs["squeeze_dims"]}
    return [size for axis, size in enumerate(x.shape) if axis not in dropped]


_rule("onnx.Squeeze")(lambda attrs, x, axes: _squeeze({"squeeze_dims": [*map(int, axes.elements)]}, x))
_rule("onnx.Flatten")(lambda attrs, x: [math.prod(x.shape[: attrs["axis"]]), math.prod(x.shape[attrs["axis"] :])])
_rule("onnx.Expand")(lambda attrs, x, sizes: _broadcast_shapes(x.shape, sizes.elements))


@_rule("onnx.SwapAxes")
def _swap_axes(attrs: Attrs, x: Operand) -> Numbers:
    shape, first, second = x.shape, attrs["first"], attrs["second"]
    shape[first], shape[second] = shape[second], shape[first]
    return shape


@_rule("onnx.Unsqueeze")
def _unsqueeze(attrs: Attrs, x: Operand, axes: Operand) -> Numbers:
    shape, rank = x.shape, len(x.shape) + len(axes.elements)
    for axis in sorted(axis_of(int(axis), rank) for axis in axes.elements):
        shape.insert(axis, 1)
    return shape


@_rule("Unpack")
def _unpack(attrs: Attrs, x: Operand) -> Numbers:
    shape = x.shape
    del shape[attrs.get("axis", 0)]
    return shape


def _resized(x: Operand, axis: Operand, new_size: Callable[[int], Any]) -> Numbers:
    shape, at = x.shape, axis.axis_in(len(x.shape))
    shape[at] = new_size(at)
    return shape


def _concatenation(axis: Operand, parts: Sequence[Operand]) -> Numbers:
    return _resized(parts[0], axis, lambda at: sum(part.shape[at] for part in parts))


_rule("Concat")(lambda attrs, axis, *parts: _concatenation(axis, parts))
_rule("ConcatV2")(lambda attrs, *inputs: _concatenation(inputs[-1], inputs[:-1]))
_rule("Split")(lambda attrs, axis, x: _resized(x, axis, lambda at: x.shape[at] // attrs["num_split"]))
_rule("SplitV")(lambda attrs, x, sizes, axis: _resized(x, axis, lambda at: OPEN))
_rule("onnx.Split")(lambda attrs, x: _resized(x, Operand((), [attrs["axis"]]), lambda at: OPEN))


@_rule("onnx.Pad")
def _pad_axes(attrs: Attrs, x: Operand, pads: Operand, axes: Operand, *fill: Operand) -> Numbers:
    if pads.followed is None:
        return [OPEN] * len(x.shape)
    widths = widths_by_axis(len(x.shape), pads.elements, [*map(int, axes.elements)])
    return [size + sum(pair) for size, pair in zip(x.shape, widths, strict=True)]


@_rule("onnx.Slice")
def _slice_axes(attrs: Attrs, x: Operand, starts: Operand, ends: Operand, axes: Operand, steps: Operand) -> Numbers:
    shape = x.shape
    key = slices_by_axis(len(shape), starts.elements, ends.elements, [*map(int, axes.elements)], steps.elements)
    for axis, part in enumerate(key):
        if part != slice(None):
            bounds = shape[axis], part.start, part.stop or 0, part.step
            is_as_python = all(map(is_known, bounds)) and (part.step > 0 or part.start >= -shape[axis])
            shape[axis] = len(range(shape[axis])[part]) if is_as_python else OPEN
    return shape


@_rule("Pad PadV2 MirrorPad")
def _pad(attrs: Attrs, x: Operand, paddings: Operand, *fill: Operand) -> Numbers:
    return [*map(sum, zip(paddings.elements[::2], x.shape, paddings.elements[1::2], strict=True))]


@_rule("Slice")
def _slice(attrs: Attrs, x: Operand, begin: Operand, size: Operand) -> Numbers:
    along_axes = zip(x.shape, begin.elements, size.elements, strict=True)
    return [extent - start if count == -1 else count for extent, start, count in along_axes]


_WHOLE = slice(None, None, 1)
_make_slicer = slicing(lambda slicer: slicer)


def slice_index(attrs: Attrs, *bounds: Operand) -> list[Any]:
    """Return the NumPy index that a StridedSlice comes to, if its bounds are known."""
    slicer = _make_slicer(**registry.bind(_make_slicer, attrs, {}))
    return list(slicer(*(np.array([*map(int, bound.elements)], np.int64) for bound in bounds)))


@_rule("StridedSlice")
def _strided_slice(attrs: Attrs, x: Operand, *bounds: Operand) -> Numbers:
    index, remaining, shape = slice_index(attrs, *bounds), x.shape, list[Any]()
    untouched = len(remaining) - sum(item not in (None, ...) for item in index)
    for item in index:
        if item is None:
            shape.append(1)
        elif item is ...:
            shape += [remaining.pop(0) for _ in range(untouched)]
        else:
            size = remaining.pop(0)
            if isinstance(item, slice):
                shape.append(len(range(size)[item]) if is_known(size) else size if item == _WHOLE else OPEN)
    return shape


@_rule("GatherV2")
def _gather(attrs: Attrs, params: Operand, indices: Operand, axis: Operand) -> Numbers:
    at = axis.axis_in(len(params.shape))
    return [*params.shape[:at], *indices.shape[attrs.get("batch_dims", 0) :], *params.shape[at + 1 :]]


_rule("onnx.Gather")(lambda attrs, x, indices: _gather(attrs, x, indices, Operand((), [attrs["axis"]])))
_rule("onnx.GatherElements")(lambda attrs, x, indices: indices.shape)
_rule("onnx.GatherND")(lambda attrs, x, at: [*at.shape[:-1], *x.shape[attrs["batch_dims"] + at.shape[-1] :]])
_rule("TopKV2")(lambda attrs, x, k: [*x.shape[:-1], *k.elements])
_rule("Where")(lambda attrs, x: [OPEN, OPEN if x.sizes is None else len(x.sizes)])


_rule("RandomUniform RandomStandardNormal")(lambda attrs, sizes: sizes.elements)
_rule("Multinomial")(lambda attrs, logits, count: [logits.shape[0], *count.elements])
_rule("StaticRegexFullMatch onnx.SequenceLengths")(lambda attrs, x, *others: x.shape)
_rule("onnx.CommonLength TensorListLength OptionalHasValue")(lambda attrs, *inputs: [])
_rule("onnx.StringSplit")(lambda attrs, x: [*x.shape, OPEN])
_rule("onnx.StringNormalizer")(lambda attrs, x: [*x.shape[:-1], OPEN])
_rule("onnx.CountNgrams")(lambda attrs, x: [*x.shape[:-1], max(attrs["columns"]) + 1])
_rule("onnx.Window")(lambda attrs, x, length: [*length.elements, 1])
_rule("onnx.MelWeightMatrix")(lambda attrs, bands, length, *others: [length.elements[0] // 2 + 1, *bands.elements])


@_rule("onnx.Frames")
def _frames(attrs: Attrs, x: Operand, length: Operand, step: Operand) -> Numbers:
    (batch, samples, *parts), (size,), (hop,) = x.shape, length.elements, step.elements
    return [batch, (samples - size) // hop + 1, size, *(parts or [1])]


@_rule("onnx.DFT")
def _fourier(attrs: Attrs, x: Operand, axis: Operand, length: Operand | None = None) -> Numbers:
    shape, at, gives_real = x.shape, axis.axis_in(len(x.shape)), attrs["onesided"] and attrs["inverse"]
    (size,) = length.elements if length else [2 * (shape[at] - 1) if gives_real else shape[at]]
    shape[at] = size // 2 + 1 if attrs["onesided"] and not gives_real else size
    return [*shape[:-1], 1 if gives_real else 2]


def _blocks(attrs: Attrs, x: Operand, side: Callable[[Any], Any], depth: Callable[[Any], Any]) -> Numbers:
    changes = {"N": lambda size: size, "H": side, "W": side, "C": depth}
    return [changes[axis](size) for axis, size in zip(attrs.get("data_format", "NHWC"), x.shape, strict=True)]


@_rule("DepthToSpace")
def _depth_to_space(attrs: Attrs, x: Operand) -> Numbers:
    block = int(attrs["block_size"])
    return _blocks(attrs, x, lambda side: side * block, lambda depth: depth // block**2)


@_rule("SpaceToDepth")
def _space_to_depth(attrs: Attrs, x: Operand) -> Numbers:
    block = int(attrs["block_size"])
    return _blocks(attrs, x, lambda side: side // block, lambda depth: depth * block**2)


@_rule("SpaceToBatchND")
def _space_to_batch(attrs: Attrs, x: Operand, blocks: Operand, paddings: Operand) -> Numbers:
    shape, widths = x.shape, paddings.elements
    for axis, block in enumerate(blocks.elements):
        shape[0] *= block
        shape[axis + 1] = (widths[2 * axis] + shape[axis + 1] + widths[2 * axis + 1]) // block
    return shape


@_rule("BatchToSpaceND")
def _batch_to_space(attrs: Attrs, x: Operand, blocks: Operand, crops: Operand) -> Numbers:
    shape, widths = x.shape, crops.elements
    for axis, block in enumerate(blocks.elements):
        shape[0] //= block
        shape[axis + 1] = shape[axis + 1] * block - widths[2 * axis] - widths[2 * axis + 1]
    return shape
