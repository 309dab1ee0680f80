"""Convolution, pooling, normalisation and losses."""

import numpy as np

from tests.support.cases import FLOATS, INTEGERS, case
from tests.support.cases.tensors import REALS, WIDE, indices, shape, tensor, unary

unary("Softmax LogSoftmax", "logits", FLOATS, 1, odd=False)
case("BiasAddV1")(lambda d: {"value": d.array(2, 3), "bias": d.array(3)})
case("LRN")(lambda d: {"input": d.array(1, 2, 2, 9), "depth_radius": d.size(9), "alpha": 0.1, "beta": 0.75})


@case("BiasAdd")
def _(d):
    x, layout = tensor(d, shape(d, 3), REALS + INTEGERS), d.pick("NHWC", "NCHW")
    return {"value": x, "bias": tensor(d, [x.shape[1 if layout == "NCHW" else -1]], x.dtype), "data_format": layout}


@case("FusedBatchNorm FusedBatchNormV2 FusedBatchNormV3")
def _(d):
    terms = {"scale": d.array(3), "offset": d.array(3), "mean": d.array(3), "variance": np.abs(d.array(3))}
    attrs = {"is_training": d.chance(), "data_format": d.pick("NHWC", "NCHW"), "exponential_avg_factor": d.pick(1, 0.3)}
    return {"x": d.array(2, 3, 3, 3), **terms, **attrs}


def image(d, dtypes=FLOATS, odd=False):
    return tensor(d, (d.pick(0, 1, 2, 2, 2), 8, 9, 4), dtypes, odd)


def pool(d):
    return {"ksize": [1, d.size(4), d.size(4), 1], **d.window()}


def max_pool(d):
    if d.chance(0.2):
        x = tensor(d, (2, 3, 3, 4), "f4", odd=True)
        return {"input": x, "ksize": [1, 1, 1, 2], "strides": [1, 1, 1, 2], "padding": "VALID"}
    return {"input": image(d, (*FLOATS, "i4", "u1"), odd=True), **pool(d)}


case("MaxPoolV2")(max_pool)
case("MaxPool")(
    lambda d: (
        max_pool(d) if d.chance(0.7) else {"input": image(d, odd=True), **d.window(), "ksize": [1, 3, 3, 1], **EXPLICIT}
    )
)
case("MaxPoolWithArgmax")(
    lambda d: {
        "input": tensor(d, (2, 8, 9, 3), ("f4", "i4"), odd=True),
        **pool(d),
        "include_batch_in_index": d.chance(),
    }
)
case("AvgPool")(lambda d: {"value": image(d), **pool(d)})
case("MaxPool3D AvgPool3D")(
    lambda d: {"input": d.array(1, 4, 5, 6, 2), "ksize": [1, 2, d.size(3), 2, 1], **d.window(3)}
)
case("Dilation2D")(
    lambda d: {
        "input": (x := image(d, (*WIDE, "i4"), odd=True)),
        "filter": tensor(d, (d.size(3), d.size(3), 4), x.dtype),
        "rates": [1, d.size(2), d.size(3), 1],
        **d.window(),
    }
)

EXPLICIT = {"padding": "EXPLICIT", "explicit_paddings": [0, 0, 1, 2, 0, 1, 0, 0]}


def convolution(d, depth=4, dtypes=FLOATS):
    x = tensor(d, (d.size(2), 8, 9, 4), dtypes)  # oneDNN gives an empty batch the wrong shape
    attrs = d.window() | (EXPLICIT if d.chance(0.3) else {})
    return {"input": x, "filter": tensor(d, (d.size(4), d.size(4), depth, 8), x.dtype), **attrs}


def convolution_3d(d):
    return {"input": d.array(1, 4, 5, 6, 2), "filter": d.array(2, d.size(3), 3, 2, 3), **d.window(3)}


case("Conv2D")(lambda d: convolution(d, d.pick(1, 2, 4, 4)) | {"dilations": [1, d.size(2), d.size(2), 1]})
case("DepthwiseConv2dNative")(convolution)
case("Conv3D")(convolution_3d)


@case("Conv")
def _(d):
    arguments = d.pick(convolution, convolution_3d)(d)
    if "explicit_paddings" in arguments or d.chance():
        return arguments
    return arguments | {"input": np.stack([arguments["input"]] * 2), "batch_dims": 2}


def transposed(name, forward, make):
    @case(name)
    def _(d):
        import tensorflow as tf

        arguments = make(d)
        y = tensor(d, tuple(getattr(tf.raw_ops, forward)(**arguments).shape), arguments["input"].dtype)
        return {"input_sizes": arguments.pop("input").shape, "out_backprop": y, **arguments}


transposed("Conv2DBackpropInput", "Conv2D", lambda d: convolution(d, dtypes=WIDE))
transposed("DepthwiseConv2dNativeBackpropInput", "DepthwiseConv2dNative", lambda d: convolution(d, dtypes=WIDE))
transposed("Conv3DBackpropInputV2", "Conv3D", convolution_3d)


def fused(d, name, factors, steps, **attrs):
    """Only TensorFlow's optimiser makes these ops, so `tf.raw_ops` lacks them."""
    import tensorflow as tf
    from tensorflow.python.framework.op_def_library import apply_op

    operands = [tf.constant(abs(d.array(8))) for _ in range(1 if steps == ["BiasAdd"] else 4)]
    steps = steps + d.pick([], ["Relu"], ["Relu6"], ["Elu"], ["LeakyRelu"])
    return apply_op(
        name, name="fused", **factors, args=operands, fused_ops=steps, epsilon=0.1, leakyrelu_alpha=0.3, **attrs
    )


@case("_FusedMatMul")
def _(d):
    flipped = d.chance()
    factors = {"a": d.array(3, 5), "b": d.array(8, 5) if flipped else d.array(5, 8)}
    return fused(d, "_FusedMatMul", factors, ["BiasAdd"], transpose_a=False, transpose_b=flipped)


@case("_FusedConv2D")
def _(d):
    step = d.pick("BiasAdd", "FusedBatchNorm")
    defaults = {"explicit_paddings": [], "dilations": [1] * 4, "data_format": "NHWC", "filter_format": "HWIO"}
    factors = defaults | convolution(d, dtypes="f4") | {"host_args": [], "use_cudnn_on_gpu": True}
    return fused(d, "_FusedConv2D", factors, [step], num_args=1 if step == "BiasAdd" else 4)


@case("SoftmaxCrossEntropyWithLogits")
def _(d):
    x = tensor(d, (d.size(5), d.size(9)), WIDE)
    return {"features": x, "labels": d.rng.random((d.pick(1, len(x)), x.shape[1])).astype(x.dtype)}


@case("SparseSoftmaxCrossEntropyWithLogits")
def _(d):
    x = tensor(d, (d.pick(0, 1, 5), d.size(9)), FLOATS)
    return {"features": x, "labels": indices(d, x.shape[1], len(x))}
