"""The torch calls check checksums as the others do, in torch's files and in ours."""

import numpy as np
import pytest

import mmrt
from mmrt.errors import DataLossError
from tests.storage.test_checks import damage


@pytest.mark.parametrize("writer", ["torch", "mmrt"])
def test_a_damaged_weight_reaches_torch_only_on_request(tmp_path, writer):
    import torch

    import mmrt.torch

    state, path = torch.nn.Linear(300, 300).state_dict(), tmp_path / "model"
    torch.save(state, path) if writer == "torch" else mmrt.torch.save(path, state)
    damage(path, state["weight"].numpy())
    module = torch.nn.Linear(300, 300)
    for door in (mmrt.load, mmrt.torch.load, lambda path: mmrt.torch.bind(module, path)):
        with pytest.raises(DataLossError):
            door(path)
    assert np.array_equal(mmrt.open(path)["bias"], state["bias"])
    mmrt.torch.bind(module, path, verify=False)
    for weight in (module.weight, mmrt.torch.load(path, verify=False)["weight"]):
        assert (weight != state["weight"]).sum() == 1


def test_a_torch_file_that_was_saved_without_crcs_loads(tmp_path):
    import torch

    torch.serialization.set_crc32_options(False)
    try:
        torch.save({"w": torch.ones(300, 300)}, tmp_path / "w.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert mmrt.load(tmp_path / "w.pt")["w"].all()
