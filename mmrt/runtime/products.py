"""Lowerings onto the two heavy steps: the GEMM, for products and convolutions, and the window."""

from __future__ import annotations

from itertools import product
from math import prod

from mmrt.ops.registry import Compute, Factory
from mmrt.ops.windows import Pads, Sizes, Sliding, three_dimensional, two_dimensional
from mmrt.runtime._native import PACKED_PASS, PANEL, GemmStep, WindowStep, WinogradStep
from mmrt.runtime.values import Head, Operand, Padded, Value, broadcast_shape, expect, merge_axes

_SMALL_WEIGHTS = 128 << 10  # floats that every thread can afford to read


def panels_key(k: int, n: int, transposed: bool) -> str:
    return f"panels {k}x{n}{' transposed' * transposed}"


def winograd_key(size: int) -> str:
    return f"winograd {size}"


def stored_layout(weights: Value, key: str, shape: Sizes) -> Value | None:
    """Return the package's copy, in another layout, of the constant that `weights` is the whole of."""
    layouts = weights.buffer.layouts
    found = layouts.get(key) if layouts and not weights.offset and weights.size == weights.buffer.size else None
    if found is None or found.shape != shape or not found.flags.c_contiguous:
        return None
    return weights.recorder.constant(found)


def _stored_panels(b: Value, k: int, n: int) -> Value | None:
    transposed = not b.is_row_major
    if transposed and b.steps[-2:] != (1, k):
        return None
    return stored_layout(b, panels_key(k, n, transposed), (-(-n // PANEL), k, PANEL))


def _gemm(
    a: Operand, spans: list[tuple[int, int]], b: Value, shape: Sizes, groups: int = 1, group_stride: int = 0
) -> Value:
    """Multiply the rows `a` by `b`, which is one matrix or has all the leading axes of the result's `shape`."""
    k, n = b.shape[-2:]
    batches = prod(b.shape[:-2])
    packed = _stored_panels(b, k, n) if batches == 1 and (groups == 1 or n // groups % PANEL == 0) else None
    if packed is None:
        *outer, b_row, column = b.steps
        weights = b.buffer, b.offset, merge_axes(b.shape[:-2], outer), column if n > 1 else 1
    else:
        weights = packed.buffer, 0, ((1, 0),), 1
    out = b.recorder.new(shape)
    m = out.buffer.size // n // batches
    arguments = batches, m, n, a, spans, weights, b_row if packed is None else None, groups, group_stride
    head = Head(f"gemm {f'{batches} x ' * (batches > 1)}{m}x{k}x{n}", GemmStep, arguments, [a[0], weights[0]], out)
    head.has_whole_rows = groups == 1 and k * n <= _SMALL_WEIGHTS and (m >= n or batches > 1 or n <= 64)
    head.stores_once = packed is not None and k <= PACKED_PASS
    head.is_one_gemm = batches == groups == 1
    if a[1:3] == (0, ((m, k),)) and spans == [(0, k)]:
        head.pixels = a[0], m, k
    b.recorder.head(head)
    return out


def _swap(x: Value) -> Value:
    return x.transpose((*range(x.ndim - 2), x.ndim - 1, x.ndim - 2))


def matmul(a: Value, b: Value) -> Value:
    (m, k), (depth, n) = a.shape[-2:], b.shape[-2:]
    expect(k == depth)
    batch = broadcast_shape(a.shape[:-2], b.shape[:-2])
    b = b.reshape((k, n)) if prod(b.shape[:-2]) == 1 else b.broadcast_to((*batch, k, n))
    return _gemm(a.with_unit_columns().operand((*batch, m, k)), [(0, k)], b, (*batch, m, n))


def _mat_mul(*, transpose_a: bool = False, transpose_b: bool = False) -> Compute:
    def lower(a: Value, b: Value) -> Value:
        expect(a.ndim == b.ndim == 2)
        return matmul(_swap(a) if transpose_a else a, _swap(b) if transpose_b else b)

    return lower


def _batch_mat_mul(*, adj_x: bool = False, adj_y: bool = False) -> Compute:
    return lambda a, b: matmul(_swap(a) if adj_x else a, _swap(b) if adj_y else b)


def _einsum(*, equation: str) -> Compute:
    """A product of two tensors in which every label stands on at least two sides is a batched GEMM."""
    inputs, output = equation.split("->")

    def spell(labels: str, rank: int) -> str:  # an ellipsis becomes digits, counted from its end
        return labels.replace("...", "".join(map(str, reversed(range(rank + 3 - len(labels))))))

    def lower(a: Value, b: Value) -> Value:
        left, right = (spell(labels, x.ndim) for labels, x in zip(inputs.split(","), (a, b), strict=True))
        result = spell(output, len(output) - 3 + len({label for label in left + right if label.isdigit()}))
        sizes = dict(zip(left + right, a.shape + b.shape, strict=True))
        expect(all(len(set(labels)) == len(labels) for labels in (left, right, result)))
        expect(tuple(sizes[label] for label in left) == a.shape and len(left) == a.ndim)
        batch = [label for label in result if label in left and label in right]
        rows = [label for label in result if label not in right]
        columns = [label for label in result if label not in left]
        summed = [label for label in right if label not in result]

        def matrices(x: Value, labels: str, first: list[str], second: list[str]) -> Value:
            ordered = x.transpose([labels.index(label) for label in batch + first + second])
            return ordered.reshape([prod(map(sizes.__getitem__, axis)) for axis in (*batch, first, second)])

        made = batch + rows + columns
        out = matmul(matrices(a, left, rows, summed), matrices(b, right, summed, columns))
        return out.reshape([sizes[label] for label in made]).transpose([made.index(label) for label in result])

    return lower


def _zero_border(x: Value, pads: Pads) -> tuple[Value, Pads]:
    """Take a spatial border of zeros off `x`, and add it to `pads`."""
    if isinstance(x, Padded) and x.fill == 0 and not any((*x.widths[0], *x.widths[-1])):
        return x.source, tuple([(a + c, b + d) for (a, b), (c, d) in zip(pads, x.widths[1:-1], strict=True)])
    return x, pads


def _winograd(x: Value, w: Value, pads: Pads, outputs: Sizes) -> Value | None:
    """Convolve through the transformed filters that the package has for `w`, if it has any."""
    depth, count = w.shape[2:]
    for size in (4, 2):
        stored = stored_layout(w, winograd_key(size), ((size + 2) ** 2, -(-count // PANEL), depth, PANEL))
        if stored is not None and w.is_row_major:
            x, out = x.with_unit_columns(), x.recorder.new((x.shape[0], *outputs, count))
            image, row, pixel, _ = x.steps
            images, filters = (x.buffer, x.offset, ((x.shape[0], image),), 1), (stored.buffer, 0, ((1, 0),), 1)
            arguments = size, images, x.shape, (row, pixel), filters, count, (pads[0][0], pads[1][0]), outputs
            label = f"winograd {size}x{size} of {depth} to {'x'.join(map(str, out.shape))}"
            x.recorder.head(Head(label, WinogradStep, arguments, [x.buffer], out))
            return out
    return None


def convolution(sliding: Sliding) -> Compute:
    def lower(given: Value, w: Value) -> Value:
        x = sliding.to_channels_last(given)
        *taps, depth, count = w.shape
        groups = x.shape[-1] // depth
        expect(groups * depth == x.shape[-1] and count % groups == 0)
        outputs, pads = sliding.fit(x.shape[1:-1], tuple(taps))
        x, pads = _zero_border(x, pads)
        if w.buffer.layouts and (*taps, groups, *sliding.strides, *sliding.dilations) == (3, 3, 1, 1, 1, 1, 1):
            out = _winograd(x, w, pads, outputs)
            if out is not None:
                return sliding.from_channels_last(out)  # type: ignore[no-any-return]
        x = Padded(x, ((0, 0), *pads, (0, 0)), 0) if any(map(any, pads)) else x.with_unit_columns()
        image, *pitch, _ = x.steps
        run = depth
        if groups == 1 and pitch[-1] * sliding.dilations[-1] == depth:  # a row of the window is one run in memory
            run, taps[-1] = depth * taps[-1], 1
        offsets = [
            range(0, n * p * d, p * d) if p else [0] * n for n, p, d in zip(taps, pitch, sliding.dilations, strict=True)
        ]
        moves = [p * stride for p, stride in zip(pitch, sliding.strides, strict=True)]
        rows = x.buffer, x.offset, merge_axes((x.shape[0], *outputs), (image, *moves)), 1
        spans = [(sum(tap), run) for tap in product(*offsets)]
        out = _gemm(rows, spans, w.reshape((w.size // count, count)), (x.shape[0], *outputs, count), groups, depth)
        return sliding.from_channels_last(out)  # type: ignore[no-any-return]

    return lower


def window(
    kind: str, x: Value, w: Value | None, taps: Sizes, strides: Sizes, dilations: Sizes, pads: Pads, outputs: Sizes
) -> Value:
    """Slide a window over `x`, which is channels last."""
    source = x
    if kind == "depthwise" or (kind == "max" and not any(map(any, pads))):
        source, pads = _zero_border(x, pads)
    zero_padded, x = source is not x, source.with_unit_columns()
    image, row, pixel, _ = x.steps
    weights = None if w is None else w.contiguous().reshape((w.size,)).operand((w.size,))
    images = x.buffer, x.offset, ((x.shape[0], image),), 1
    out = x.recorder.new((x.shape[0], *outputs, x.shape[3]))
    before = pads[0][0], pads[1][0]
    expect(max(*taps, *strides, *dilations, *before) < 1 << 20)
    arguments = kind, images, x.shape, (row, pixel), weights, taps, strides, dilations, before, outputs, zero_padded
    reads = [x.buffer] if weights is None else [x.buffer, weights[0]]
    head = Head(f"{kind} {taps[0]}x{taps[1]} to {'x'.join(map(str, out.shape))}", WindowStep, arguments, reads, out)
    head.has_whole_rows = x.shape[0] * outputs[0] > 1
    head.window = x.shape[0] * outputs[0], max((taps[0] - 1) * dilations[0] + 1 - strides[0], 0) / strides[0]
    if x.offset == 0 and (row, pixel) == (x.shape[2] * x.shape[3], x.shape[3]) and x.is_row_major:
        head.pixels = x.buffer, x.size // x.shape[3], x.shape[3]
    x.recorder.head(head)
    return out


def _depthwise(sliding: Sliding) -> Compute:
    def lower(given: Value, w: Value) -> Value:
        x = sliding.to_channels_last(given)
        height, width, channels, multiplier = w.shape
        expect(channels == x.shape[3])
        if multiplier > 1:
            x = (
                x.reshape((*x.shape, 1))
                .broadcast_to((*x.shape, multiplier))
                .reshape((*x.shape[:3], channels * multiplier))
            )
        outputs, pads = sliding.fit(x.shape[1:3], (height, width))
        out = window("depthwise", x, w, (height, width), sliding.strides, sliding.dilations, pads, outputs)
        return sliding.from_channels_last(out)  # type: ignore[no-any-return]

    return lower


def _pooling(kind: str) -> Factory:
    def build(
        *, ksize: Sizes, strides: Sizes, padding: str, explicit_paddings: Sizes = (), data_format: str = "NHWC"
    ) -> Compute:
        sliding = Sliding(data_format, padding, strides, (), explicit_paddings)
        taps = sliding.spatial("ksize", ksize)
        expect(kind == "max" or not explicit_paddings)

        def lower(given: Value) -> Value:
            x = sliding.to_channels_last(given)
            outputs, pads = sliding.fit(x.shape[1:3], taps)
            out = window(kind, x, None, taps, sliding.strides, sliding.dilations, pads, outputs)
            return sliding.from_channels_last(out)  # type: ignore[no-any-return]

        return lower

    return build


LOWERINGS: dict[str, Factory] = {
    "MatMul": _mat_mul,
    "BatchMatMul": _batch_mat_mul,
    "BatchMatMulV2": _batch_mat_mul,
    "Einsum": _einsum,
    "Conv2D": two_dimensional(convolution),
    "Conv3D": three_dimensional(convolution),
    "DepthwiseConv2dNative": two_dimensional(_depthwise),
    "MaxPool": _pooling("max"),
    "AvgPool": _pooling("mean"),
}
