"""torch's checkpoints as training scripts save them, against torch itself."""

import argparse
import datetime
import io
import pathlib
import zipfile

import numpy as np
import pytest

import mmrt
from mmrt import errors
from tests.external.test_formats import as_numpy
from tests.support import assert_same, python
from tests.support.forged import zipped

WAYS = [{}, {"_use_new_zipfile_serialization": False}, {"pickle_protocol": 5}]


def saved(item, **options):
    import torch

    torch.save(item, stream := io.BytesIO(), **options)
    return stream.getvalue()


def arrays(state, prefix=""):
    return {prefix + name: as_numpy(tensor) for name, tensor in state.items()}


def network():
    from torch import nn

    model = nn.Sequential(nn.Conv2d(2, 3, 1, bias=False), nn.BatchNorm2d(3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[3].weight = model[2].weight
    return model


class Callback:
    def __init__(self, **attributes):
        vars(self).update(attributes, itself=self)


class AttributeDict(dict):
    pass


@pytest.mark.parametrize("options", WAYS)
def test_other_objects_beside_the_weights_become_metadata(options):
    import torch

    state, best = network().state_dict(), torch.tensor(0.5)
    settings = AttributeDict(rate=np.float64(0.1), root=pathlib.Path("/data/é"), args=argparse.Namespace(size=(1, 2)))
    others = {"when": datetime.date(2020, 1, 1), "dtype": torch.half, "device": torch.device("cuda", 1), "raw": b"\xff"}
    turned = np.arange(6, dtype=">i2").reshape(2, 3).T
    checkpoint = {"state_dict": state, "hyper": settings, "callbacks": {Callback: Callback(best=[best])}, **others}
    package = mmrt.open(saved(checkpoint | {"rng": turned, "labels": np.array(["a"]), (1, "k"): {7}}, **options))
    want = {"rng": turned, f"callbacks.{__name__}.Callback.best.0": best.numpy()}
    assert_same(package.arrays(), arrays(state, "state_dict.") | want)
    assert package.metadata.items() >= {
        ("hyper.rate", "0.1"),
        ("hyper.root", "/data/é"),
        ("hyper.args.size.1", "2"),
        ("when", "<datetime.date>"),
        ("dtype", "torch.float16"),
        ("device", "cuda:1"),
        ("raw", r"b'\xff'"),
        ("(1, 'k').0", "7"),
    }


@pytest.mark.parametrize("options", WAYS)
def test_a_pickled_module_gives_its_state_dict_and_its_other_tensors(options):
    import torch

    model, ema = network().half(), torch.nn.LSTM(2, 2)
    model.stride, model[0].owner = torch.tensor([8.0]), [model]
    data = saved({"model": model, "ema": Callback(module=ema), "optimizer": None}, **options)
    want = arrays(model.state_dict(), "model.") | arrays(ema.state_dict(), "ema.module.")
    assert_same(mmrt.load(data), want | {"model.stride": model.stride.numpy()})
    assert_same(mmrt.load(saved(ema, **options)), arrays(ema.state_dict()))


@pytest.mark.filterwarnings("ignore")
def test_torchscript_gives_its_weights_even_when_frozen(tmp_path):
    import torch

    model = network().eval()
    for module in (torch.jit.script(model), torch.jit.trace(model, torch.zeros(1, 2, 3, 3))):
        module.save(path := tmp_path / "m.pt")
        assert_same(mmrt.load(path), arrays(model.state_dict()))
    torch.jit.freeze(torch.jit.script(linear := torch.nn.Linear(2, 3).eval())).save(path)
    mmrt.convert(path, tmp_path / "out")
    assert_same(mmrt.load(tmp_path / "out"), arrays({"CONSTANTS.c0": linear.weight, "CONSTANTS.c1": linear.bias}))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("options", WAYS)
def test_a_tensor_that_mmrt_cannot_hold_blocks_no_other(options):
    import torch

    odd = {
        "sparse": torch.eye(2).to_sparse(),
        "meta": torch.empty(2, device="meta"),
        "quantised": torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.qint8),
        "complex32": torch.zeros(2, dtype=torch.complex32),
    }
    package = mmrt.open(saved(odd | {"w": torch.ones(1)}, **options))
    assert list(package) == [*odd, "w"] and package["w"].numpy().tolist() == [1]
    for name in odd:
        with pytest.raises(errors.UnimplementedError, match=f"'{name}'"):
            package[name]


def test_packed_floats_reach_safetensors_with_their_type(tmp_path):
    import torch
    from safetensors.torch import load_file

    data = torch.arange(12, dtype=torch.uint8).view(3, 4)
    state = {"w": data.view(torch.float4_e2m1fn_x2), "s": data.clone().view(torch.float8_e8m0fnu)}
    mmrt.convert(saved(state), path := tmp_path / "a.safetensors")
    for name, got in load_file(path).items():
        assert got.dtype == state[name].dtype and torch.equal(got.view(torch.uint8), data)


@pytest.mark.parametrize("options", WAYS)
def test_random_views_have_torchs_values(rng, options):
    import torch

    for number in range(40):
        dtype = rng.choice([torch.float64, torch.bfloat16, torch.int16, torch.uint16, torch.bool, torch.complex64])
        rank = rng.integers(4)
        layout = rng.integers(0, 4, rank).tolist(), rng.integers(0, 6, rank).tolist(), rng.integers(9)
        view = torch.from_numpy(rng.integers(0, 99, 60)).to(dtype).as_strided(*layout)
        view = view.conj().imag if dtype.is_complex and number % 2 else view.conj()
        assert_same(mmrt.load(saved(view, **options)), {"tensor": as_numpy(view.resolve_neg())})


def test_a_big_endian_checkpoint_and_one_without_checksums_give_their_values():
    import torch

    little = zipfile.ZipFile(io.BytesIO(saved(torch.arange(3.0))))
    changed = {"byteorder": b"big", "data/0": np.arange(3, dtype=">f4").tobytes()}
    big = zipped({name: changed.get(name.partition("/")[2]) or little.read(name) for name in little.namelist()})
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        bare = saved(torch.arange(3.0))
    assert [mmrt.load(data)["tensor"].tolist() for data in (big, bare)] == [[0, 1, 2]] * 2


class Intruder:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (self.path, "w")


@pytest.mark.parametrize("options", WAYS)
def test_a_checkpoint_runs_no_code_and_imports_nothing(tmp_path, options):
    import torch

    (path := tmp_path / "a.pt").write_bytes(saved({"w": torch.ones(1), "x": Intruder(f"{path}.ran")}, **options))
    script = "import mmrt, sys; print(*mmrt.load(sys.argv[1]), 'torch' in sys.modules)"
    assert python(script, path).stdout == "w False\n" and list(tmp_path.iterdir()) == [path]
