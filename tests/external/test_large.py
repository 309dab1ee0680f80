import numpy as np
import pytest

import mmrt


@pytest.mark.parametrize("suffix", [".mmrt", ".safetensors"])
def test_field_report_9_a_tensor_past_4_gib_is_written_and_read(tmp_path, suffix):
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
