"""Each ONNX op gives ONNX Runtime's answers, over random shapes, attributes and opsets."""

import os
import zlib

import pytest

from tests.support import onnx_cases
from tests.support.onnx_models import assert_as_onnx_runtime

SEEDS = int(os.environ.get("MMRT_TEST_SEEDS", "6"))

onnx_cases.import_all()


@pytest.mark.parametrize("op", sorted(onnx_cases.CASES))
def test_an_op(op, tmp_path):
    make, opsets = onnx_cases.CASES[op]
    for seed in range(SEEDS):
        draw = onnx_cases.Draw([zlib.crc32(op.encode()), seed], opsets)
        assert_as_onnx_runtime(draw, make(draw, op), tmp_path, f"seed {seed}, opset {draw.opset}")
