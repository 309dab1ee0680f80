"""Zeros, infinities and NaN at the edges of an op's domain give what TensorFlow gives."""

from itertools import product

import numpy as np
import pytest

from tests.support import assert_matches

EDGES = (-np.inf, -2, -0.5, 0, 0.5, 1, 3, np.inf, np.nan)


@pytest.mark.parametrize(
    ("op", "names"), [("Igamma", "ax"), ("Igammac", "ax"), ("Zeta", "xq"), ("Polygamma", "ax"), ("Betainc", "abx")]
)
def test_a_special_function_has_tensorflows_limits(op, names, tf, run):
    inputs = np.array(list(product(EDGES, repeat=len(names)))).T
    want = getattr(tf.raw_ops, op)(**dict(zip(names, inputs, strict=True)))
    np.testing.assert_allclose(run(op, *inputs), want, 1e-6, 1e-12)


def test_other_ops_pass_over_nan_as_tensorflow_does(tf, run):
    x = np.float32([1, np.nan, 2, -0.7])
    quantized = tf.raw_ops.QuantizeAndDequantizeV2(input=x, input_min=0.0, input_max=0.0)
    assert_matches(run("QuantizeAndDequantizeV2", x, 0.0, 0.0), quantized)
    assert_matches(run("LinSpace", 0.0, np.inf, 3), tf.raw_ops.LinSpace(start=0.0, stop=np.inf, num=3))
