"""A section of JSON with a good checksum may still hold anything."""

import json

import numpy as np
import pytest

import mmrt
from mmrt.errors import DataLossError
from mmrt.runtime.program_store import PREPARED, PROGRAMS
from mmrt.storage.package import SERVING
from tests.support import dense_model
from tests.support.forged import SEPARATOR, input_for, replaced
from tests.support.saved_models import write_saved_model


@pytest.mark.parametrize(
    ("section", "keys", "value"),
    [
        (PREPARED, ["constants", 0, 1, 2], -(1 << 40)),
        (PREPARED, ["constants", 0, 1, 2], 2**63 - 1),
        (PREPARED, ["nodes", 0, 0], 7),
        (PREPARED, ["nodes", -1, 3], [["x"]]),
        (PREPARED, ["nodes", -1, 3], ["absent"]),
        (PREPARED, ["kinds", 0, 0], []),
        (PREPARED, ["tensors", 0, 1], 1 << 70),
        (PREPARED, ["tensors", 0, 1], None),
        (PREPARED, ["signatures"], 1),
        (PROGRAMS, ["s", "inputs"], True),
        (PROGRAMS, ["s", "outputs", "y"], {"tensor": "y:0"}),
        (SERVING, ["init"], [False]),
        (SERVING, ["assets"], None),
        (SERVING, ["signatures", "s", "inputs", "x", "shape"], ["1"]),
    ],
    ids=str,
)
def test_a_value_of_the_wrong_kind_is_damage(tmp_path, section, keys, value):
    signatures = {"s": {"inputs": {"x": "x:0"}, "outputs": {"y": "y:0"}}}
    mmrt.convert(write_saved_model(tmp_path / "s", dense_model()[0].graph, {}, signatures), tmp_path / "m.mmrt")
    rest, _, text = next(input_for(tmp_path / "m.mmrt", section)).rpartition(SEPARATOR)
    holder = whole = json.loads(text)
    for key in keys[:-1]:
        holder = holder[key]
    holder[keys[-1]] = value
    with (
        replaced(rest + SEPARATOR + json.dumps(whole).encode()) as package,
        pytest.raises(DataLossError, match="is damaged"),
    ):
        mmrt.Session(package).signatures["s"](x=np.ones((1, 64)))
