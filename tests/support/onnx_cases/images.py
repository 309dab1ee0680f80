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
        (1, d.pick(1, 3, 16, 19), d.pick(1, 5, 16, 34)),
        (d.pick(3, 20), 1, d.pick(1, 1, 2)),
        (d.pick(2, 3, 8), d.between(2, 5), d.pick(1, 4, 5, 16)),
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
    if op == "AveragePool" and "dilations" in attrs and not any(attrs.get("pads", ())):
        attrs.pop("ceil_mode", None)  # ONNX Runtime departs from the standard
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


@case("com.microsoft::FusedConv")
def _(d, op):
    name, params = d.pick(
        ("Relu", []), ("Tanh", []), ("LeakyRelu", [0.1]), ("Clip", [-1.0, 2.0]), ("HardSigmoid", [0.3, 0.4])
    )
    return conv(d, op, activation=name, **({"activation_params": params} if params else {}))


@case("DeformConv", since=19)
def _(d, op):
    window, outputs, strides, dilations, pads = (
        ints(d, 2, 1, 3),
        ints(d, 2, 3, 5),
        *(ints(d, n, 1, 2) for n in (2, 2, 4)),
    )
    sizes = (np.array(outputs) + 2) * strides + (np.array(window) - 1) * dilations + 1 - pads[:2] - pads[2:]
    outputs, (group, offset_group) = [n + 3 for n in outputs], ints(d, 2, 1, 2)
    taps = offset_group * np.prod(window)
    x, w, offsets = d.data(2, 4, *sizes), small(d, 6, 4 // group, *window), d.array(2, 2 * taps, *outputs)
    others = [d.array(6), d.array(2, taps, *outputs)][: d.between(0, 2)]
    return d[op](
        x, w, offsets, *others, strides=strides, dilations=dilations, pads=pads, group=group, offset_group=offset_group
    )


@case("Upsample", until=9)
def _(d, op):
    scales, mode = [1.0, 1.0, d.pick(1.0, 2.0, 2.5), d.pick(2.0, 3.0, 1.3)], d.pick("nearest", "linear")
    x = d.data(*d.shape(4, 4))
    return d[op](x, np.array(scales, "f4"), mode=mode) if d.opset == 9 else d[op](x, scales=scales, mode=mode)


@case("Resize", since=10)
def _(d, op):
    mode = d.pick("nearest", "linear", "cubic") if d.opset > 10 else d.pick("nearest", "linear")
    shape = [d.between(1, 2), d.pick(1, 3, 20), *ints(d, 2 if mode == "cubic" else d.pick(1, 2, 2, 3), 3, 9)]
    scales = np.array([1, 1, *(d.pick(2, 2, 3, 0.5, 0.7, 1.6) for _ in shape[2:])], "f4")
    x = d.data(*shape)
    if d.opset == 10:
        return d[op](x, scales, mode=mode)
    transforms = ["half_pixel", "pytorch_half_pixel", "align_corners", "asymmetric", "tf_crop_and_resize"]
    transform = d.pick(*transforms, *["half_pixel_symmetric"] * (d.opset >= 19))
    attrs = {"mode": mode, "coordinate_transformation_mode": transform, **some(d, extrapolation_value=7.0)}
    if mode == "nearest":
        attrs["nearest_mode"] = d.pick("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")
    elif d.opset >= 18 and len(shape) > 3 and transform != "tf_crop_and_resize":
        attrs["antialias"] = d.between(0, 1)
    attrs |= some(d, cubic_coeff_a=-0.5, exclude_outside=1) if mode == "cubic" else {}
    axes = list(range(len(shape)))
    if d.opset >= 18 and d.chance():
        axes = attrs["axes"] = d.rng.permutation(axes[2:]).tolist()
    roi = np.array([[0, 1], [0, 1], *([d.pick(0.13, -0.21), d.pick(0.83, 1.17)] for _ in shape[2:])], "f4")[
        axes
    ].T.ravel()
    if d.chance():
        return d[op](x, roi, scales[axes], **attrs)
    if "axes" in attrs:
        attrs["keep_aspect_ratio_policy"] = d.pick("stretch", "not_larger", "not_smaller")
    sizes = (scales * shape).astype("i8")[axes]
    return d[op](x, roi, None if d.opset >= 13 else d.constant(np.zeros(0, "f4")), sizes, **attrs)


@case("GridSample", since=16)
@case("com.microsoft::GridSample")
def _(d, op):
    is_new = op == "GridSample" and d.opset >= 20
    mode = d.pick("nearest", *(("linear", "cubic") if is_new else ("bilinear", "bicubic")))
    rank = d.pick(2, 3) if is_new and mode != "cubic" else 2
    x, grid = d.data(2, d.pick(1, 3, 20), *ints(d, rank, 2, 6)), d.data(2, *ints(d, rank, 1, 5), rank)
    d.feeds[grid] /= 3
    return d[op](x, grid, mode=mode, **some(d, align_corners=1, padding_mode=d.pick("border", "reflection")))


def boxes(d, count, side):
    corners = d.rng.uniform(-1, side, (count, 2))
    return np.hstack((corners, corners + d.rng.uniform(0.1, side, (count, 2)))).astype("f4")


@case("RoiAlign", since=10, until=21)
def _(d, op):
    attrs = some(d, output_height=3, output_width=2, sampling_ratio=2, spatial_scale=0.6, mode=d.pick("avg", "max"))
    attrs |= some(d, coordinate_transformation_mode="output_half_pixel") if d.opset >= 16 else {}
    return d[op](d.data(2, 3, 9, 11), boxes(d, 4, 10), d.rng.integers(0, 2, 4), **attrs)


@case("MaxRoiPool", until=21)
def _(d, op):
    rois = np.hstack((d.rng.integers(0, 2, (4, 1)), boxes(d, 4, 10)), dtype="f4")
    return d[op](d.data(2, 3, 9, 11), rois, pooled_shape=ints(d, 2, 1, 4), **some(d, spatial_scale=0.6))


@case("NonMaxSuppression", since=10)
def _(d, op):
    settings = [np.array([d.between(0, 9)]), np.array([d.rng.random()], "f4"), d.array(1)][: d.between(0, 3)]
    return d[op](abs(boxes(d, 60, 5)).reshape(2, 30, 4), d.data(2, 3, 30), *settings, **some(d, center_point_box=1))


@case("DepthToSpace SpaceToDepth")
def _(d, op):
    b, (n, c, h, w) = d.between(1, 3), d.shape(4, 4)
    if op == "SpaceToDepth":
        return d[op](d.data(n, c, h * b, w * b), blocksize=b)
    return d[op](d.data(n, c * b * b, h, w), blocksize=b, **(some(d, mode="CRD") if d.opset >= 11 else {}))


@case("com.microsoft::CausalConvWithState")
def _(d, op):
    channels, taps, length = d.pick(1, 5, 20), d.between(2, 4), d.between(1, 9)
    others = [d.array(channels), d.data(2, channels, taps - 1)][: d.between(0, 2)]
    return d[op](
        d.data(2, channels, length), d.array(channels, 1, taps), *others, outputs=2, **some(d, activation="silu")
    )
