"""Ops that only old graphs, and the tools that optimised them, hold."""

import numpy as np

from tests.support.cases import case
from tests.support.cases.tensors import WIDE
from tests.support.cases.text import tf


@case("BatchNormWithGlobalNormalization")
def _(d):
    """TensorFlow builds it only as part of a graph of an old version."""
    x = d.array(*d.shape(4, 4), dtype=d.pick(*WIDE))
    terms = {name: abs(d.array(x.shape[-1], dtype=x.dtype)) for name in ("m", "v", "beta", "gamma")}
    with tf().Graph().as_default() as old:
        for name, value in {"t": x, **terms}.items():
            tf().constant(value, name=name)
    graph = old.as_graph_def()
    graph.ClearField("versions")
    attrs = graph.node.add(name="y", op="BatchNormWithGlobalNormalization", input=["t", *terms]).attr
    attrs["T"].type, attrs["variance_epsilon"].f = tf().as_dtype(x.dtype).as_datatype_enum, 1e-3
    attrs["scale_after_normalization"].b = d.chance()
    return tf().compat.v1.import_graph_def(graph, return_elements=["y:0"])


def padded_convolution(d):
    """Of one image, and a short stride. Otherwise TensorFlow's kernel can differ from the ops that it replaces."""
    paddings = [[0, 0], *d.rng.integers(0, 3, (2, 2)) * d.chance(0.8), [0, 0]]
    window = {"strides": [1, *[d.size(2)] * 2, 1], "padding": d.pick("SAME", "VALID")}
    tensors = {"input": d.array(1, 5, 6, 3), "filter": d.array(d.size(3), d.size(3), 3, 4)}
    return {**tensors, "paddings": np.int32(paddings), "mode": d.pick("REFLECT", "SYMMETRIC"), **window}


case("FusedPadConv2D")(padded_convolution)
case("FusedResizeAndPadConv2D")(
    lambda d: {**padded_convolution(d), "size": d.rng.integers(3, 12, 2, np.int32), "resize_align_corners": d.chance()}
)
