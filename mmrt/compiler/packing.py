"""Which weights are worth storing a second time, in the layout that their kernel reads fastest."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from mmrt.compiler import winograd
from mmrt.compiler._codegen import PANEL, panels_key, winograd_keys
from mmrt.compiler.lowering import conv_transpose
from mmrt.compiler.lowering.conv import FILLER, abreast_key, abreast_shape
from mmrt.dtypes import Array
from mmrt.graph.model import Graph
from mmrt.graph.node import Node, Ref, Shape

_FITS_L1 = 8 << 10  # floats
_USUAL_IMAGE = 224  # the side assumed for an input whose size is open


def layouts_of(graph: Graph) -> Iterator[tuple[Ref, str, Array]]:
    """Yield a constant, the key under which a native step looks for its layout, and that layout."""
    done, sensitive = set(), winograd.sensitive_filters(graph.nodes)
    sides: dict[str, float] = {}
    for node in graph.nodes.values():
        sides[node.name] = _image_side(node, sides)
        weights = (
            graph.constants.get(node.inputs[1])
            if len(node.inputs) == 2 + (node.op in conv_transpose.LOWERINGS)
            else None
        )
        if weights is None or weights.dtype != np.float32 or weights.ndim < 2 or not weights.size:
            continue
        for key, make in _wanted(node, weights, sides[node.name], node.inputs[1] in sensitive):
            if (node.inputs[1], key) not in done:
                done.add((node.inputs[1], key))
                yield node.inputs[1], key, make()


def _wanted(node: Node, weights: Array, side: float, sensitive: bool) -> Iterator[tuple[str, Callable[[], Array]]]:
    strides = _spatial_strides(node, weights)
    if not sensitive and (size := _winograd_size(node, weights, side)) and winograd.looks_learned(weights):
        key, gains_key = winograd_keys(size)
        yield key, lambda: np.stack([pack_panels(matrix) for matrix in winograd.at_points(weights, size)])
        yield gains_key, partial(winograd.gains, weights)
    elif node.op in conv_transpose.LOWERINGS:
        if strides and math.prod(conv_transpose.phases_shape(weights.shape, strides)) <= 8 * weights.size:
            yield (
                conv_transpose.phases_key(strides),
                lambda: _pack_filters(conv_transpose.by_phase(weights + 0, strides)),
            )
    elif (found := _as_matrix(node, weights)) is not None:
        if _packing_pays(*found):
            k, n = found[0].shape
            yield panels_key(k, n, found[1]), partial(pack_panels, found[0])
        if strides and _abreast_pays(weights, strides[-1]):
            yield abreast_key(strides[-1]), lambda: _pack_filters(_abreast(weights, strides[-1]))


def _image_side(node: Node, sides: dict[str, float]) -> float:
    """Guess the height of a node's output. A wrong guess costs only speed."""
    shape, strides = node.attrs.get("shape"), node.attrs.get("strides")
    if not node.inputs and isinstance(shape, Shape) and len(shape) == 4 and shape[2] > 0:
        return shape[2]
    side = max((sides[name] for name, _ in node.inputs if name in sides), default=_USUAL_IMAGE)
    if node.op.startswith("Resize") or node.op in ("Conv2DBackpropInput", "DepthToSpace"):
        return side * 2
    return side / strides[2] if isinstance(strides, tuple) and strides[2:3] in ((2,), (3,), (4,)) else side


def _winograd_size(node: Node, weights: Array, side: float) -> int:
    """Return the patch size that suits a convolution, or 0. Larger patches multiply less but read more weights."""
    plain = all(node.attrs.get(name, (1,) * 4) == (1,) * 4 for name in ("strides", "dilations"))
    if node.op != "Conv2D" or not plain or weights.ndim != 4 or weights.shape[:2] != (3, 3):
        return 0
    if min(weights.shape[2:]) < PANEL:
        return 0
    return 4 if side > 10 else 2 if side > 5 else 0


def _spatial_strides(node: Node, weights: Array) -> tuple[int, ...]:
    given = node.attrs.get("strides")
    if not isinstance(given, tuple) or len(given) != weights.ndim or not all(type(n) is int and n > 0 for n in given):
        return ()
    return given[2:] if str(node.attrs.get("data_format")).startswith("NC") else given[1:-1]


def _abreast_pays(weights: Array, stride: int) -> bool:
    """Say whether filling the vector about halves the work, though each filter is then padded with zeros."""
    *_, width, _, columns = shape = abreast_shape(weights.shape, stride)
    gain = columns // weights.shape[-1] * weights.shape[-3] / width
    return gain >= 1.9 and math.prod(shape) <= 64 * _FITS_L1 and bool(np.isfinite(weights).all())


def _abreast(weights: Array, stride: int) -> Array:
    filters = np.full(abreast_shape(weights.shape, stride), FILLER, np.float32)
    width, _, count = weights.shape[-3:]
    for pixel in range(filters.shape[-1] // count):
        filters[..., pixel * stride : pixel * stride + width, :, pixel * count : (pixel + 1) * count] = weights + 0
    return filters


def _pack_filters(filters: Array) -> Array:
    return pack_panels(filters.reshape(-1, filters.shape[-1]))


def _as_matrix(node: Node, weights: Array) -> tuple[Array, bool] | None:
    """Return the right-hand matrix that `node` multiplies by, and whether that is stored transposed."""
    if node.op in ("Conv2D", "Conv3D"):
        return weights.reshape(-1, weights.shape[-1]), False
    if node.op in ("MatMul", "BatchMatMul", "BatchMatMulV2") and math.prod(weights.shape[:-2]) == 1:
        matrix = weights.reshape(weights.shape[-2:])
        return (matrix.T, True) if node.attrs.get("transpose_b") or node.attrs.get("adj_y") else (matrix, False)
    if node.op == "Einsum":  # a dense layer: the axes that are summed over come first in the weights
        inputs, _, output = str(node.attrs.get("equation")).partition("->")
        left, _, right = inputs.partition(",")
        summed = [label not in output for label in right]
        if len(right) == weights.ndim and summed == sorted(summed, reverse=True) == [label in left for label in right]:
            return weights.reshape(math.prod(weights.shape[: sum(summed)]), -1), False
    return None


def _packing_pays(matrix: Array, is_transposed: bool) -> bool:
    k, n = map(int, matrix.shape)
    if is_transposed or n % PANEL:  # each run would copy it; but a very narrow matrix would grow up to 16 times
        return n >= PANEL // 4 or k * PANEL <= 8 * _FITS_L1
    return n > PANEL and k * n > _FITS_L1


def pack_panels(matrix: Array) -> Array:
    """Return B[k, n] as [panel, k, 16], padded with zeros."""
    k, n = matrix.shape
    padded = np.pad(matrix, ((0, 0), (0, -n % PANEL))) if n % PANEL else matrix
    return padded.reshape(k, -1, PANEL).swapaxes(0, 1)
