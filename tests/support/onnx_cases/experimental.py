"""The experimental ops of early opsets, and forms of others that the standard has since dropped."""

import numpy as np

from tests.support.onnx_cases import case


@case("Affine ScaledTanh ParametricSoftplus", until=9)
def _(d, op):
    return d[op](d.data(*d.shape()), alpha=d.pick(0.5, 2.0), beta=d.pick(-1.0, 1.5))


@case("Scale", until=9)
def _(d, op):
    return d.Scale(d.data(*d.shape()), scale=2.5)


@case("ImageScaler", until=9)
def _(d, op):
    return d.ImageScaler(d.data(2, 3, *d.shape(2, 2)), scale=0.25, bias=d.array(3).tolist())


@case("Crop", until=9)
def _(d, op):
    size = {"scale": [2, 3]} if d.chance() else {}
    return d.Crop(d.data(2, 3, 6, 7), border=[d.between(0, 2) for _ in range(4)], **size)


@case("DynamicSlice", until=9)
def _(d, op):
    return d.DynamicSlice(d.data(4, 5), np.array([1]), np.array([d.pick(-1, 3, 99)]), d.pick(None, np.array([1])))
