"""TensorFlow and ONNX bring protobuf schemas of their own, and all three bring threads and signal handlers."""

import pytest

from tests.support import python

OURS = """
import sys, mmrt
mmrt.convert(sys.argv[1], sys.argv[2])
assert mmrt.Session(sys.argv[2], threads=2).run("y", {"x": [[1.0] * 64] * 256}).shape == (256, 48)
"""
THEIRS = {
    "tensorflow": "import tensorflow as tf; assert tf.function(lambda x: x * x)(tf.constant(3)) == 9",
    "torch": "import torch; assert (torch.ones(300, 300) @ torch.ones(300, 300))[0, 0] == 300",
    "onnx": "import onnx; assert onnx.load_from_string(onnx.ModelProto(ir_version=7).SerializeToString()).ir_version",
}


@pytest.mark.parametrize("first", ["mmrt", "library"])
@pytest.mark.parametrize("library", THEIRS)
def test_mmrt_works_before_and_after_another_library(library, first, model):
    steps = [OURS, THEIRS[library]][:: 1 if first == "mmrt" else -1]
    assert python("\n".join([*steps, *steps, "print('ran')"]), model.with_suffix(".pb"), model).stdout == "ran\n"
