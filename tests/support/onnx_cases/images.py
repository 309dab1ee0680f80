"""Convolutions, pools, the norms of images, resizing and sampling."""

import numpy as np

from tests.support.onnx_cases import case


def ints(d, count, low, high):
    return [d.between(low, high) for _ in range(count)]


def some(d, **attrs):
    """Leave out some attributes, so that their defaults count."""
    return {name: value for name, value in attrs.items() if d.chance(0.7)}


def sliding(d, window, dilates=True):
    """Return random attributes of a window, and spatial sizes that it fits. No pad is as wide as the window."""
    attrs = some(d, strides=ints(d, len(window), 1, 3))
    if d.chance(0.3):  # ONNX Runtime pads a dilated window wrongly, or refuses to, and so for one below its stride
        attrs = {"auto_pad": d.pick("SAME_UPPER", "SAME_LOWER", "VALID"), "strides": [d.between(1, n) for n in window]}
    else:
        attrs |= some(d, pads=[d.between(0, n - 1) for n in window * 2])
        attrs |= {"dilations": ints(d, len(window), 1, 2)} if dilates and d.chance(0.4) else {}
    return attrs, [2 * n - 1 + d.between(0, 40 // len(window) ** 2) for n in window]


def channels(d):
    """Return the groups, and each one's input and output channels."""
    return d.pick(
        (1, d.pick(1, 3, 16, 19), d.pick(1, 5, 16, 34)), (d.pick(3, 20), 1, d.pick(1, 1, 2)), ints(d, 3, 2, 5)
    )


def small(d, *shape):
    return d.array(*shape) / 8


@case("Conv")
def conv(d, op, *others, **more):
    window, (groups, depth, count) = ints(d, d.pick(1, 2, 2, 3), 1, 3), channels(d)
    attrs, sizes = sliding(d, window)
    x, w = d.data(d.between(1, 2), groups * depth, *sizes), small(d, groups * count, depth, *window)
    bias = d.array(groups * count) if d.chance() else None
    return d[op](x, w, bias, *others, group=groups, **attrs, **some(d, kernel_shape=window), **more)


@case("ConvTranspose")
def _(d, op):
    window, (groups, depth, count) = ints(d, d.pick(1, 2, 2, 3), 1, 4), channels(d)
    attrs, sizes = sliding(d, window)
    strides, dilations = (attrs.get(name, [1] * len(window)) for name in ("strides", "dilations"))
    if d.chance(0.2):
        whole = [
            (n - 1) * s + (taps - 1) * r + 1 for n, s, taps, r in zip(sizes, strides, window, dilations, strict=True)
        ]
        attrs["output_shape"] = [max(n - d.between(1 - s, 3), 1) for n, s in zip(whole, strides, strict=True)]
    else:
        attrs |= some(d, output_padding=[d.between(0, stride - 1) for stride in strides])
    x, w = d.data(d.between(1, 2), groups * depth, *sizes), small(d, groups * depth, count, *window)
    return d[op](x, w, d.array(groups * count) if d.chance() else None, group=groups, **attrs)


@case("MaxPool AveragePool LpPool")
def _(d, op):
    window = ints(d, d.between(1, 3), 1, 4)
    ceils, dilates = {"MaxPool": (10, 10), "AveragePool": (10, 19), "LpPool": (18, 18)}[op]
    attrs, sizes = sliding(d, window, d.opset >= dilates)
    attrs |= some(d, ceil_mode=1) if d.opset >= ceils else {}
    attrs |= (
        some(d, count_include_pad=1) if op == "AveragePool" else some(d, p=d.between(1, 3)) if op == "LpPool" else {}
    )
    dtype = d.pick("f4", "f4", "i1", "u1") if op == "MaxPool" and d.opset >= 12 else "f4"
    x = d.data(d.between(1, 2), d.pick(1, 3, 17), *sizes, dtype=dtype)
    if op == "MaxPool" and d.opset >= 8 and d.chance(0.3):
        return d[op](x, kernel_shape=window, outputs=2, storage_order=d.between(0, 1), **attrs)
    return d[op](x, kernel_shape=window, **attrs)


@case("GlobalAveragePool GlobalMaxPool GlobalLpPool", until=21)
def _(d, op):
    return d[op](d.data(*d.shape(3, 5)), **(some(d, p=d.between(1, 3)) if op == "GlobalLpPool" else {}))


@case("MaxUnpool", since=9)
def _(d, op):
    window, counts = ints(d, 2, 1, 3), ints(d, 2, 1, 4)
    is_larger = d.chance()
    shape = [2, 3, *(taps * count + is_larger * (taps - 1) for taps, count in zip(window, counts, strict=True))]
    attrs = {"kernel_shape": window, "strides": window}
    return d[op](*d.MaxPool(d.data(*shape), outputs=2, **attrs), *[np.array(shape)] * is_larger, **attrs)


@case("Col2Im", since=18)
def _(d, op):
    window = ints(d, rank := d.between(2, 3), 1, 3)
    strides, dilations, pads, sizes = (
        ints(d, rank, 1, 2),
        ints(d, rank, 1, 2),
        ints(d, 2 * rank, 0, 1),
        ints(d, rank, 5, 7),
    )
    dilations = dilations if rank == 2 else [1] * rank  # ONNX Runtime dilates a volume's blocks wrongly
    room = np.array(sizes) + pads[:rank] + pads[rank:] - (np.array(window) - 1) * dilations - 1
    x = d.data(2, 3 * np.prod(window), np.prod(room // strides + 1))
    return d[op](x, np.array(sizes), np.array(window), strides=strides, dilations=dilations, pads=pads)


@case("BatchNormalization")
def _(d, op):
    shape, attrs = d.shape(2, 5), some(d, epsilon=0.01, momentum=0.7)
    each = shape[1:2]
    if d.opset < 9 and d.chance():
        each, attrs["spatial"] = shape[1:], 0
    if d.opset >= 14 and d.chance(0.3):
        shape[0] += 4
        attrs |= {"training_mode": 1, "outputs": 3}
    return d[op](d.data(*shape), d.array(*each), d.array(*each), d.array(*each), abs(d.array(*each)), **attrs)


@case("InstanceNormalization")
def _(d, op):
    shape = [*d.shape(2, 4), d.between(4, 20)]
    return d[op](d.data(*shape), d.array(shape[1]), d.array(shape[1]), **some(d, epsilon=0.01))


@case("GroupNormalization", since=21)
def _(d, op):
    groups, each = ints(d, 2, 1, 4)
    x = d.input(d.array(2, groups * each, *d.shape(0, 2), 7))
    return d[op](x, d.array(groups * each), d.array(groups * each), num_groups=groups, **some(d, epsilon=0.01))


@case("LRN")
def _(d, op):
    return d[op](d.data(*d.shape(4, 4)), size=d.pick(1, 3, 5), **some(d, alpha=0.3, beta=0.6, bias=2.0))
