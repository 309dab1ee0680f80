"""The pass that computes only the pixels of an image that are read.

A 1x1 convolution with a stride, as at the start of each stage of a ResNet, skips most of its input. Where nothing else
reads that input, the stride moves up through elementwise ops and into the convolutions before them.

Sizes that differ may agree once pixels are skipped. So the full sizes are still worked out and checked, from shapes
alone, which happens once for each set of input shapes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from mmrt import dtypes
from mmrt.dtypes import Array
from mmrt.graph.node import Node, Ref

Strides = tuple[int, ...]

_EVERY_PIXEL = (1, 1, 1, 1)
_CONVOLUTIONS = frozenset(("Conv2D", "DepthwiseConv2dNative"))
_ELEMENTWISE = frozenset("Add AddV2 BiasAdd Sub Mul Maximum Minimum Relu Relu6 LeakyRelu Elu Sigmoid Tanh".split())  # noqa: SIM905


def subsample(nodes: dict[str, Node], constants: Mapping[Ref, Array], results: Iterable[Ref]) -> dict[str, Node]:
    """Return `nodes`, which are in order, with a new name for each that now gives fewer pixels."""
    windows = {name: window for name, node in nodes.items() if (window := _window(node, constants))}
    if not any(_reads(nodes[name], window, None) for name, window in windows.items()):
        return nodes
    images = set(windows)
    for name, node in nodes.items():
        if node.op in _ELEMENTWISE and _is_plain(node) and any(ref[0] in images for ref in node.inputs):
            images.update([name] * all(ref[0] in images or _is_one_pixel(constants.get(ref)) for ref in node.inputs))

    wanted: dict[str, set[Strides | None]] = {name: {None} for name, _ in results}
    thinned: dict[str, Strides] = {}
    for name, node in reversed(nodes.items()):
        strides = next(iter(asked)) if len(asked := wanted.get(name, ())) == 1 else None
        if strides and name in images and node.attrs.get("strides", _EVERY_PIXEL) == _EVERY_PIXEL:
            thinned[name] = strides
        read = _reads(node, windows.get(name), thinned.get(name))
        for source, port in node.inputs:
            wanted.setdefault(source, set()).add(None if port else read)
        wanted.update({control: {None} for control in node.controls})

    made: list[Node] = []
    full_shapes: dict[str, Ref] = {}
    for name, node in nodes.items():
        checks = _checks(node, windows.get(name), images, full_shapes, made) if name in thinned else ()
        made += _rewritten(node, windows.get(name), thinned, images, checks)
    return {node.name: node for node in made}


def _is_plain(node: Node) -> bool:
    attrs = node.attrs
    is_float = attrs.get("T", dtypes.FLOAT32) is dtypes.FLOAT32
    return is_float and not node.controls and str(attrs.get("data_format", "NHWC")) == "NHWC"


def _is_one_pixel(constant: Array | None) -> bool:
    return constant is not None and constant.ndim <= 4 and set(constant.shape[-3:-1]) <= {1}


def _window(node: Node, constants: Mapping[Ref, Array]) -> tuple[int, ...] | None:
    """Return the height and width of the filters, if `node` is a convolution that this pass understands."""
    filters = constants.get(node.inputs[1]) if node.op in _CONVOLUTIONS and len(node.inputs) == 2 else None
    if filters is None or filters.ndim != 4 or not _is_plain(node):
        return None
    strides, dilations = node.attrs.get("strides"), node.attrs.get("dilations", _EVERY_PIXEL)
    if not all(type(sizes) is tuple and all(type(n) is int for n in sizes) for sizes in (strides, dilations)):
        return None
    is_usual = dilations == _EVERY_PIXEL and str(node.attrs.get("padding")) in ("SAME", "VALID")
    return filters.shape[:2] if is_usual and strides and len(strides) == 4 and strides[::3] == (1, 1) else None


def _reads(node: Node, window: tuple[int, ...] | None, thinned: Strides | None) -> Strides | None:
    """Return the strides at which `node` reads its inputs, or None if it may read every pixel."""
    strides: Strides | None = thinned or (node.attrs["strides"] if window else None)
    return strides if window in (None, (1, 1)) and strides != _EVERY_PIXEL else None


def _checks(
    node: Node, window: tuple[int, ...] | None, images: set[str], full_shapes: dict[str, Ref], made: list[Node]
) -> tuple[str, ...]:
    """Add to `made` the nodes that give a thinned node's full shape, and return those that may refuse it.

    `full_shapes` has, for each thinned node so far, a shape with the height and width that it would have had.
    """
    shapes = []
    for position, ref in enumerate(node.inputs[:1] if window else node.inputs):
        if ref[0] in full_shapes:
            shapes.append(full_shapes[ref[0]])
        elif window or ref[0] in images:
            made.append(Node(f"{node.name}#shape{position}", "Shape", (ref,), {}))
            shapes.append((made[-1].name, 0))
    shrinks = window not in (None, (1, 1)) and node.attrs["padding"] == "VALID"
    if len(shapes) == 1 and not shrinks:
        full_shapes[node.name] = shapes[0]
        return ()
    made.append(Node(f"{node.name}#full", "_FullShape", tuple(shapes), {"window": window} if shrinks else {}))
    full_shapes[node.name] = made[-1].name, 0
    return (made[-1].name,)


def _rewritten(
    node: Node,
    window: tuple[int, ...] | None,
    thinned: Mapping[str, Strides],
    images: set[str],
    checks: tuple[str, ...],
) -> list[Node]:
    strides = thinned.get(node.name)
    if strides is None and not (window and node.inputs[0][0] in thinned):
        return [node]
    attrs: dict[str, Any] = dict(node.attrs)
    if window:
        attrs["strides"] = _EVERY_PIXEL if node.inputs[0][0] in thinned else strides
        if window != (1, 1) and attrs["padding"] == "SAME":  # with a stride, SAME would start at another pixel
            sides = (side for taps in window for side in ((taps - 1) // 2, taps // 2))
            attrs |= {"padding": "EXPLICIT", "explicit_paddings": (0, 0, *sides, 0, 0)}
    samplers, inputs = [], list(node.inputs)
    for position, ref in enumerate(inputs):
        if ref[0] in thinned:
            inputs[position] = f"{ref[0]}#thinned", 0
        elif not window and ref[0] in images:
            pool = {"ksize": _EVERY_PIXEL, "strides": strides, "padding": "VALID"}
            samplers.append(Node(f"{node.name}#sampled{position}", "AvgPool", (ref,), pool))  # MaxPool would drop NaN
            inputs[position] = samplers[-1].name, 0
    return [*samplers, Node(node.name + "#thinned" * bool(strides), node.op, tuple(inputs), attrs, checks)]
