"""The pass that computes only the pixels of an image that are read.

A 1x1 convolution with a stride, as at the start of each stage of a ResNet, skips most of its input. Where nothing else
reads that input, the stride moves up through elementwise ops and into the convolutions before them.

Sizes that differ may agree once pixels are skipped. So the full sizes are still worked out and checked, from shapes
alone, which happens once for each set of input shapes.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from mmrt.dtypes import Array
from mmrt.graph.node import WRITTEN_AS, Node, Ref
from mmrt.ops.windows import Pads, Sizes, Sliding
from mmrt.passes.inference import Dtypes

_EVERY_PIXEL = (1, 1)
_NO_PADS = ((0, 0), (0, 0))
_ELEMENTWISE = frozenset(
    "Add AddV2 BiasAdd Sub Mul Maximum Minimum ClipByValue Relu Relu6 LeakyRelu Elu Sigmoid Tanh".split()  # noqa: SIM905
)


def subsample(nodes: dict[str, Node], constants: Mapping[Ref, Array], results: Iterable[Ref]) -> dict[str, Node]:
    """Return `nodes`, which are in order, with a new name for each that now gives fewer pixels."""
    dtypes = Dtypes(nodes, constants)
    windows = {name: taps for name, node in nodes.items() if (taps := _window(node, constants, dtypes))}
    if not any(_reads(nodes[name], window, None) for name, window in windows.items()):
        return nodes
    images = set(windows)
    for name, node in nodes.items():
        if node.op in _ELEMENTWISE and _is_plain(node, dtypes):
            others = [ref for ref in node.inputs if ref[0] not in images]
            if len(others) < len(node.inputs) and all(_is_one_pixel(constants.get(ref)) for ref in others):
                images.add(name)

    wanted: dict[str, set[Sizes | None]] = {name: {None} for name, _ in results}
    thinned: dict[str, Sizes] = {}
    for name, node in reversed(nodes.items()):
        asked = wanted.get(name, ())
        strides = next(iter(asked)) if len(asked) == 1 else None
        if strides and name in images and (name not in windows or node.attrs["sliding"].strides == _EVERY_PIXEL):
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


def _is_plain(node: Node, dtypes: Dtypes) -> bool:
    return dtypes.is_float32(node) and not node.controls and str(node.attrs.get("data_format", "NHWC")) == "NHWC"


def _is_one_pixel(constant: Array | None) -> bool:
    return constant is not None and constant.ndim <= 4 and set(constant.shape[-3:-1]) <= {1}


def _window(node: Node, constants: Mapping[Ref, Array], dtypes: Dtypes) -> Sizes | None:
    """Return the height and width of the filters, if `node` is a convolution that this pass understands."""
    filters = constants.get(node.inputs[1]) if node.op == "_Convolution" and len(node.inputs) == 2 else None
    if filters is None or filters.ndim != 4 or not _is_plain(node, dtypes) or node.attrs.get("batch_dims", 1) != 1:
        return None
    sliding = node.attrs["sliding"]
    has_usual_pads = sliding.pads in (None, _NO_PADS, _same_pads(filters.shape[:2]))
    is_usual = sliding.dilations == _EVERY_PIXEL and has_usual_pads and not sliding.channels_first
    is_usual = is_usual and not sliding.extra_pad_first
    return filters.shape[:2] if is_usual else None


def _same_pads(window: Sizes) -> Pads:
    """Return the padding that keeps an image's size at a stride of 1."""
    return tuple(((taps - 1) // 2, taps // 2) for taps in window)


def _reads(node: Node, window: Sizes | None, thinned: Sizes | None) -> Sizes | None:
    """Return the strides at which `node` reads its inputs, or None if it may read every pixel."""
    strides: Sizes | None = thinned or (node.attrs["sliding"].strides if window else None)
    return strides if window in (None, (1, 1)) and strides != _EVERY_PIXEL else None


def _checks(
    node: Node, window: Sizes | None, images: set[str], full_shapes: dict[str, Ref], made: list[Node]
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
    shrinks = window not in (None, (1, 1)) and node.attrs["sliding"].pads == _NO_PADS
    if len(shapes) == 1 and not shrinks:
        full_shapes[node.name] = shapes[0]
        return ()
    made.append(Node(f"{node.name}#full", "_FullShape", tuple(shapes), {"window": window} if shrinks else {}))
    full_shapes[node.name] = made[-1].name, 0
    return (made[-1].name,)


def _rewritten(
    node: Node, window: Sizes | None, thinned: Mapping[str, Sizes], images: set[str], checks: tuple[str, ...]
) -> list[Node]:
    strides = thinned.get(node.name)
    if strides is None and not (window and node.inputs[0][0] in thinned):
        return [node]
    attrs = {WRITTEN_AS: node.op, **node.attrs}
    if window:
        pads = attrs["sliding"].pads
        if pads is None:  # with a stride, padding to the same size would start at another pixel
            pads = _same_pads(window)
        own_strides = _EVERY_PIXEL if node.inputs[0][0] in thinned else strides
        attrs["sliding"] = attrs["sliding"]._replace(strides=own_strides, pads=pads)
    samplers, inputs = [], list(node.inputs)
    for position, ref in enumerate(inputs):
        if ref[0] in thinned:
            inputs[position] = f"{ref[0]}#thinned", 0
        elif strides and not window and ref[0] in images:
            pool = {
                WRITTEN_AS: node.op,
                "sliding": Sliding(strides, _EVERY_PIXEL, _NO_PADS),
                "window": (1, 1),
                "average": True,
            }
            samplers.append(Node(f"{node.name}#sampled{position}", "_Pool", (ref,), pool))  # a maximum would drop NaN
            inputs[position] = samplers[-1].name, 0
    name = f"{node.name}#thinned" if strides else node.name
    return [*samplers, Node(name, node.op, tuple(inputs), attrs, checks)]
