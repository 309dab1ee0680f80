"""Resizing, sampling, rearranging and decoding images, and choosing among boxes."""

from __future__ import annotations

import math
from functools import partial

from mmrt.frontends.onnx.building import FLOAT32, Value, axes_from, constant, emit
from mmrt.frontends.onnx.rules import rule
from mmrt.frontends.onnx.rules.windows import to_channels_first, to_channels_last
from mmrt.ops.onnx_resize import CROPPING, ROUNDINGS, TRANSFORMS, Method
from mmrt.ops.registry import check_choice, require
from mmrt.ops.windows import Sizes

_OLD_MODES = {"bilinear": "linear", "bicubic": "cubic"}


def _resize(
    x: Value, *given: Value | None, method: Method, axes: Sizes = (), policy: str = "stretch", fill: float = 0.0
) -> Value:
    check_choice("mode", method.mode, ("nearest", "linear", "cubic"))
    check_choice("coordinate_transformation_mode", method.transform, TRANSFORMS)
    check_choice("nearest_mode", method.rounding, ("", *ROUNDINGS))
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    attrs = {"method": tuple(method), "axes": axes, "policy": policy, "fill": fill}
    return emit("onnx.Resize", x, *(each or constant([]) for each in given), **attrs)


@rule("Upsample")
def upsample(x: Value, tensor: Value | None = None, *, mode: str, scales: tuple[float, ...] = ()) -> Value:
    method = Method(_OLD_MODES.get(mode, mode), "asymmetric")
    return _resize(x, None, tensor or constant(scales, FLOAT32), None, method=method)


@rule("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    mode: str,
    antialias: int = 0,
    axes: Sizes = (),
    coordinate_transformation_mode: str = "half_pixel",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    keep_aspect_ratio_policy: str = "stretch",
    nearest_mode: str = "round_prefer_floor",
    opset: int,
) -> Value:
    if opset < 11:  # it was Upsample under a new name, with the scales as its second input
        return upsample(x, roi, mode=mode)
    transform = coordinate_transformation_mode
    method = Method(mode, transform, nearest_mode, cubic_coeff_a, bool(exclude_outside), bool(antialias))
    roi = roi if transform == CROPPING else None
    return _resize(
        x, roi, scales, sizes, method=method, axes=axes, policy=keep_aspect_ratio_policy, fill=extrapolation_value
    )


@rule("GridSample", "com.microsoft::GridSample")
def grid_sample(
    x: Value, grid: Value, *, align_corners: int = 0, mode: str = "linear", padding_mode: str = "zeros"
) -> Value:
    mode = check_choice("mode", _OLD_MODES.get(mode, mode), ("nearest", "linear", "cubic"))
    check_choice("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    attrs = {"mode": mode, "padding_mode": padding_mode, "align_corners": bool(align_corners)}
    if (rank := x.rank or grid.rank) is None:
        order = emit("ConcatV2", constant([0]), axes_from(x, 2), constant([1]), constant(0))
        last = emit("Transpose", x, order)
        return emit("Transpose", emit("onnx.GridSample", last, grid, **attrs), emit("InvertPermutation", order))
    return to_channels_first(emit("onnx.GridSample", to_channels_last(x, rank - 2), grid, **attrs), rank - 2)


@rule("RoiAlign")
def roi_align(
    x: Value,
    boxes: Value,
    which: Value,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Value:
    require(min(output_height, output_width) > 0, "output_height and output_width must be positive")
    check_choice("coordinate_transformation_mode", coordinate_transformation_mode, ("half_pixel", "output_half_pixel"))
    attrs = {
        "sizes": (output_height, output_width),
        "scale": spatial_scale,
        "samples": max(sampling_ratio, 0),
        "is_max": check_choice("mode", mode, ("avg", "max")) == "max",
        "half_pixel": coordinate_transformation_mode == "half_pixel",
    }
    return to_channels_first(emit("onnx.RoiAlign", to_channels_last(x, 2), boxes, which, **attrs), 2)


@rule("MaxRoiPool")
def max_roi_pool(x: Value, boxes: Value, *, pooled_shape: Sizes, spatial_scale: float) -> Value:
    require(len(pooled_shape) == 2 and min(pooled_shape) > 0, f"pooled_shape {list(pooled_shape)} must be two sizes")
    y = emit("onnx.MaxRoiPool", to_channels_last(x, 2), boxes, sizes=pooled_shape, scale=spatial_scale)
    return to_channels_first(y, 2)


@rule("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    limit: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    center_point_box: int,
) -> Value:
    settings = limit or constant(0), overlap or scores.like(0), least or scores.like(-math.inf)
    return emit("onnx.NonMaxSuppression", boxes, scores, *settings, is_centred=bool(center_point_box))


def _move_blocks(op: str, x: Value, *, blocksize: int, mode: str = "DCR") -> Value:
    by_channel = check_choice("mode", mode, ("DCR", "CRD")) == "CRD"
    if blocksize == 1:
        return x
    return to_channels_first(emit(op, to_channels_last(x, 2), block_size=blocksize, by_channel=by_channel), 2)


rule("DepthToSpace")(partial(_move_blocks, "DepthToSpace"))
rule("SpaceToDepth")(partial(_move_blocks, "SpaceToDepth"))


@rule("ImageDecoder")
def image_decoder(file: Value, *, pixel_format: str) -> Value:
    is_grey = check_choice("pixel_format", pixel_format, ("RGB", "BGR", "Grayscale")) == "Grayscale"
    pixels = emit("onnx.ImageDecoder", file, is_grey=is_grey)
    return emit("ReverseV2", pixels, constant([2])) if pixel_format == "BGR" else pixels
