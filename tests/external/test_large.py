import re
import shutil

import numpy as np
import pytest

import mmrt
from tests.support import assert_close, python


@pytest.mark.parametrize("suffix", [".mmrt", ".safetensors"])
def test_a_tensor_past_4_gib_is_written_and_read(tmp_path, suffix):
    source, target, size = tmp_path / "sparse.npy", tmp_path / f"large{suffix}", 2**32 + 100
    try:
        np.lib.format.open_memmap(source, "w+", np.uint8, (size,))[-1] = 7
        mmrt.convert(source, target)
        with mmrt.open(target) as package:
            assert package["arr_0"].shape == (size,) and package["arr_0"][-2:].tolist() == [0, 7]
            if package.has_checksums:
                package.verify()
    finally:
        for path in (source, target):
            path.unlink(missing_ok=True)


def test_a_saved_model_past_2_gb_converts_in_bounded_memory(tmp_path):
    save = """
        import sys, tensorflow as tf
        module = tf.Module()
        module.weights = [tf.Variable(tf.eye(4096) * (1 + i % 2) / 1.5) for i in range(34)]

        @tf.function(input_signature=[tf.TensorSpec([1, 4096])], autograph=False)
        def serve(x):
            for weights in module.weights:
                x = x @ weights
            return x

        tf.saved_model.save(module, sys.argv[1], serve)
    """
    convert = "import sys, mmrt; mmrt.convert(*sys.argv[1:]); print(open('/proc/self/status').read())"
    try:
        python(save, tmp_path / "saved")
        status = python(convert, tmp_path / "saved", path := tmp_path / "large.mmrt").stdout
        assert int(re.search(r"VmHWM:\s*(\d+) kB", status)[1]) < 400_000
        with mmrt.Session(path) as session:
            y = session.signatures["serving_default"](x=np.ones((1, 4096)))["output_0"]
        assert_close(y, np.full((1, 4096), (8 / 9) ** 17))
    finally:
        shutil.rmtree(tmp_path)
