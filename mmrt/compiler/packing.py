"""Which weights are worth storing a second time, in the layout that their kernel reads fastest."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from functools import partial

import numpy as np

from mmrt.compiler import winograd
from mmrt.compiler._codegen import GATE_PANELS, PANEL, gate_panels, panels_key, winograd_keys
from mmrt.compiler.lowering.conv import (
    FILLER,
    LEAST_WIDTH_FOR_PATCH,
    groups_merged,
    merged_key,
    pixel_packed_key,
    pixel_packed_shape,
)
from mmrt.compiler.lowering.conv_transpose import by_phase, phases_key, phases_shape
from mmrt.dtypes import Array
from mmrt.graph.model import Graph
from mmrt.graph.node import Node, Ref
from mmrt.graph.types import UNKNOWN, TensorType
from mmrt.ops.windows import Sliding
from mmrt.storage.narrow import DEPTH_UNIT, Form, widened

Layouts = Iterator[tuple[str, Callable[[], Array]]]  # the key of each layout, and a function that makes it

_TRANSFORMED_NUMBERS = ("int16", "int8", "float16", "bfloat16")
_FITS_L1 = 8 << 10  # floats
_MOST_GROWTH = 8  # of a transposed convolution's filters, when they are padded to whole strides
_LEAST_PIXEL_GAIN = 1.9  # pixel-packing must about halve the work
_MOST_PIXEL_PACKED = 64 * _FITS_L1  # floats
_MOST_NARROW = 8 * _FITS_L1  # floats in the one panel of a very narrow matrix, which is mostly padding
_LEAST_DILATED_CHANNELS = 32  # from which Winograd's transform repays copying an image apart and together
_MOST_BLIND_DILATION = 4  # that leaves an image of unknown size wide enough for that transform
_NARROW_FILTERS = 256 * 256  # depth times count, up to which the larger patch's weights cost a small image little


def layouts_of(graph: Graph) -> Iterator[tuple[Ref, str, Array]]:
    """Yield a constant, the key under which a native step looks for its layout, and that layout."""
    done, sensitive = set(), winograd.sensitive_filters(graph.nodes)
    for node in graph.nodes.values():
        weights = graph.constants.get(ref := node.inputs[1]) if len(node.inputs) > 1 else None
        if weights is None or weights.dtype != np.float32 or weights.ndim < 2 or not weights.size:
            continue
        if node.op in ("_Convolution", "_TransposedConvolution"):
            wanted = _filter_layouts(node, weights, graph.types.get((node.name, 0), UNKNOWN), ref in sensitive)
        elif node.op == "_NarrowProduct":
            wanted = iter(()) if ref in sensitive else _narrow_layouts(node, weights)
        else:
            wanted = _matrix_layouts(node, weights)
        for key, make in wanted:
            if (ref, key) not in done:
                done.add((ref, key))
                yield ref, key, make()


def read_only_when_packed(graph: Graph, layouts: Mapping[Ref, Collection[str]]) -> set[Ref]:
    """Return the filters that no native step reads as they are, given the keys of each constant's `layouts`."""
    found = set(layouts) - set(graph.resolved(graph.outputs))
    for node in graph.nodes.values():
        for position, ref in enumerate(node.inputs):
            if ref in found and not (position == 1 and _packed_key(node, graph.constants[ref]) in layouts[ref]):
                found.remove(ref)
    return {ref for ref in found if winograd_keys(0)[1] not in layouts[ref]}  # that step falls back on the filters


def _packed_key(node: Node, weights: Array) -> str | None:
    if node.op == "_TransposedConvolution":
        return phases_key(node.attrs["sliding"].strides)
    is_gemm = node.op == "_Convolution" and not node.attrs.get("depthwise") and weights.ndim > 2
    return panels_key(math.prod(weights.shape[:-1]), weights.shape[-1], False) if is_gemm else None


def _filter_layouts(node: Node, weights: Array, result: TensorType, sensitive: bool) -> Layouts:
    sliding: Sliding = node.attrs["sliding"]
    strides = sliding.strides
    if node.attrs.get("depthwise") or weights.ndim != sliding.rank + 2:
        return
    if (groups := node.attrs.get("groups") or 1) > 1:
        is_depthwise = weights.shape[-2] == 1 and sliding.rank <= 2
        if node.op == "_Convolution" and not is_depthwise and weights.shape[-1] % groups == 0:
            yield from _grouped_layouts(weights, groups)
    elif node.op == "_TransposedConvolution":
        if math.prod(phases_shape(weights.shape, strides)) <= _MOST_GROWTH * weights.size:
            yield phases_key(strides), lambda: _pack_filters(by_phase(weights + 0, strides))
    elif not sensitive and (patches := _winograd_patches(sliding, weights, result)) and winograd.looks_learned(weights):
        for patch in patches:
            key, gains_key = winograd_keys(patch)
            yield key, partial(_pack_points, weights, patch)
            yield gains_key, partial(winograd.gains, weights)
    else:
        yield from _panels(weights.reshape(-1, weights.shape[-1]), False)
        if _pixel_packed_pays(weights, strides[-1]):
            yield pixel_packed_key(strides[-1]), lambda: _pack_filters(_pixel_packed(weights, strides[-1]))


def _narrow_layouts(node: Node, cells: Array) -> Layouts:
    """Winograd's step transforms narrow filters for itself, and needs only their gains."""
    form = Form(*node.attrs["form"])
    if node.attrs["product"] != "_Convolution" or node.attrs["activations"] not in ("float32", "rounded"):
        return
    if form.numbers in _TRANSFORMED_NUMBERS and form.shape[-2] % DEPTH_UNIT == 0:
        weights = widened(cells, form)
        if _winograd_patches(node.attrs["sliding"], weights, UNKNOWN) and winograd.looks_learned(weights):
            yield winograd_keys(4)[1], partial(winograd.gains, weights)


def _grouped_layouts(weights: Array, groups: int) -> Layouts:
    """A GEMM reads panels only where none straddles two groups. So narrow groups are merged, with filler between."""
    if (merged := groups_merged(groups, weights.shape[-1])) > 1:
        yield merged_key(merged), lambda: _pack_filters(_block_diagonal(weights + 0, groups, merged))
    elif weights.shape[-1] // groups % PANEL == 0:
        yield from _panels(weights.reshape(-1, weights.shape[-1]), False)


def _block_diagonal(weights: Array, groups: int, merged: int) -> Array:
    *taps, depth, count = weights.shape
    place = np.arange(count) // (count // groups) % merged  # of each channel's group, among those that it merges with
    blocks = np.where(place == np.arange(merged)[:, None, None], weights[..., None, :, :], np.float32(FILLER))
    return blocks.reshape(*taps, merged * depth, count)


def _winograd_patches(sliding: Sliding, weights: Array, result: TensorType) -> list[int]:
    """Return the sizes of patch that suit a convolution. If its width is open, the lowering chooses once it knows."""
    *taps, depth, count = weights.shape
    if taps != [3, 3] or max(sliding.strides) > 1 or min(depth, count) < PANEL:
        return []
    _, shape = result
    sizes = (-1, -1) if shape is None else shape[-2:] if sliding.channels_first else shape[-3:-1]
    # With a dilation it runs as smaller images, which are copied there and back.
    height, width = parts = [n if n < 0 else -(-n // step) for n, step in zip(sizes, sliding.dilations, strict=True)]
    if max(sliding.dilations) > 1:
        is_blind = min(parts) < 0 and max(sliding.dilations) > _MOST_BLIND_DILATION
        if is_blind or min(depth, count) < _LEAST_DILATED_CHANNELS or 0 <= height < LEAST_WIDTH_FOR_PATCH[2]:
            return []
    if width < 0:
        return [4] if depth * count <= _NARROW_FILTERS else [4, 2]
    return [patch for patch, least in LEAST_WIDTH_FOR_PATCH.items() if width >= least][:1]


def _pack_points(weights: Array, patch: int) -> Array:
    return np.stack([pack_panels(matrix) for matrix in winograd.at_points(weights, patch)])


def _pixel_packed_pays(weights: Array, stride: int) -> bool:
    """Say whether filling the vector saves enough work, though each filter is then padded with zeros."""
    *_, width, _, columns = shape = pixel_packed_shape(weights.shape, stride)
    gain = columns // weights.shape[-1] * weights.shape[-3] / width
    return gain >= _LEAST_PIXEL_GAIN and math.prod(shape) <= _MOST_PIXEL_PACKED and bool(np.isfinite(weights).all())


def _pixel_packed(weights: Array, stride: int) -> Array:
    filters = np.full(pixel_packed_shape(weights.shape, stride), FILLER, np.float32)
    width, _, count = weights.shape[-3:]
    for pixel in range(filters.shape[-1] // count):
        filters[..., pixel * stride : pixel * stride + width, :, pixel * count : (pixel + 1) * count] = weights + 0
    return filters


def _pack_filters(filters: Array) -> Array:
    return pack_panels(filters.reshape(-1, filters.shape[-1]))


def _matrix_layouts(node: Node, weights: Array) -> Layouts:
    if node.op == "_MatMul" and math.prod(weights.shape[:-2]) == 1:
        matrix, is_transposed = weights.reshape(weights.shape[-2:]), node.attrs["transpose_b"]
        yield from _panels(matrix.T if is_transposed else matrix, is_transposed)
    elif node.op == "_Recurrence" and weights.ndim == 3 and weights.shape[1] % weights.shape[2] == 0:
        yield GATE_PANELS, partial(gate_panels, weights, weights.shape[1] // weights.shape[2])
    elif node.op == "Einsum" and (depth := dense_depth(node, weights)):
        yield from _panels(weights.reshape(depth, -1), False)


def dense_depth(einsum: Node, weights: Array) -> int:
    """Return how many terms each sum has, if the axes that are summed over come first in the weights; or else 0."""
    inputs, _, output = str(einsum.attrs.get("equation")).partition("->")
    left, _, right = inputs.partition(",")
    summed = [label not in output for label in right]
    if len(right) == weights.ndim and summed == sorted(summed, reverse=True) == [label in left for label in right]:
        return math.prod(weights.shape[: sum(summed)])
    return 0


def _panels(matrix: Array, is_transposed: bool) -> Layouts:
    """Pack a right-hand matrix if each run would otherwise copy it, or if it is too large to read by strides."""
    k, n = matrix.shape
    needs_copy, grows_little = is_transposed or n % PANEL, n >= PANEL // 4 or k * PANEL <= _MOST_NARROW
    if grows_little if needs_copy else n > PANEL and k * n > _FITS_L1:
        yield panels_key(k, n, is_transposed), partial(pack_panels, matrix)


def pack_panels(matrix: Array) -> Array:
    """Return B[k, n] as [panel, k, 16], padded with zeros."""
    k, n = matrix.shape
    padded = np.pad(matrix, ((0, 0), (0, -n % PANEL))) if n % PANEL else matrix
    return padded.reshape(k, -1, PANEL).swapaxes(0, 1)
