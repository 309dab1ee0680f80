"""Tensors reach torch and JAX without a copy, and real models run on them."""

import numpy as np
import pytest

import mmrt
from mmrt import errors
from tests.support import mappings, python, require_lease


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.mmrt"


def lies_in(pointer, path):
    return any(pointer in mapping for mapping in mappings(path))


def tied_model(torch):
    model = torch.nn.Sequential(torch.nn.Embedding(9, 4), torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 9))
    model[2].weight = model[0].weight
    return model.eval()


def test_every_torch_dtype_is_saved_and_mapped(torch, path):
    kinds = ["float64", "float16", "bfloat16", "float8_e4m3fn", "complex64", "int64", "uint8", "uint16", "bool"]
    state = {kind: torch.arange(6).reshape(2, 3).to(getattr(torch, kind)).T for kind in kinds}
    state |= {"scalar": torch.tensor(2.5, requires_grad=True), "none": torch.ones(0, 3)}
    mmrt.torch.save(path, state)
    exported = {name: torch.from_dlpack(t) for name, t in mmrt.open(path).items() if not name.startswith("float8")}
    loaded = mmrt.torch.load(path)
    assert list(loaded) == list(state)
    for name, got in (*loaded.items(), *exported.items()):
        assert (got.dtype, got.tolist(), got.shape) == (state[name].dtype, state[name].tolist(), state[name].shape)
        assert name == "none" or lies_in(got.data_ptr(), path)


def test_torch_takes_float8_through_dlpack(torch, path):
    mmrt.torch.save(path, {"w": torch.arange(6).to(torch.float8_e4m3fn)})
    got = torch.from_dlpack(mmrt.open(path)["w"])
    assert (got.dtype, got.tolist()) == (torch.float8_e4m3fn, [*range(6)]) and lies_in(got.data_ptr(), path)


def test_a_module_in_the_wrong_place_is_named(torch, path):
    module = torch.nn.Linear(1, 1)
    with pytest.raises(errors.InvalidArgumentError, match="state dict, not a Linear"):
        mmrt.torch.save(path, module)
    with pytest.raises(errors.InvalidArgumentError, match="takes a module and then a model"):
        mmrt.torch.bind(path, module)


def test_a_write_from_torch_reaches_nobody_else(path):
    mmrt.save(path, {"w": np.ones(5000, np.float32)})
    code = """
        import mmrt.torch, sys, torch
        package = mmrt.open(sys.argv[1])
        views = [mmrt.torch.load(package)["w"], mmrt.torch.load(package)["w"], torch.from_dlpack(package["w"])]
        views += [mmrt.torch.load(sys.argv[1], mode="copy")["w"]]
        for number, view in enumerate(views): view += number + 1
        package.evict()
        print(*(int(view.max()) for view in views), package["w"].numpy().max())
        package.verify()
    """
    assert python(code, path).stdout == "2 3 4 5 1.0\n"


def test_a_bound_module_keeps_its_weights_and_its_written_pages_under_a_cp(torch, tmp_path):
    import mmrt.torch

    original, x = torch.nn.Linear(512, 512), torch.ones(512)
    mmrt.torch.save(path := tmp_path / "linear.mmrt", original.state_dict())
    require_lease(path)
    mmrt.torch.bind(bound := torch.nn.Linear(512, 512, device="meta"), path)
    exported = torch.from_dlpack(mmrt.open(path)["bias"])
    for tensor in (original.weight.data[7], bound.weight.data[7], exported):
        tensor.add_(1)
    path.write_bytes(b"shorter")
    assert torch.allclose(bound(x), original(x), atol=1e-4) and torch.equal(exported, original.bias + 1)


def test_an_upload_reads_from_the_read_only_mapping(torch, path, monkeypatch):
    monkeypatch.setattr("mmrt._torch_tensors._STAGE", 1000)
    mmrt.torch.save(path, state := {"w": torch.rand(30, 30), "none": torch.ones(0), "odd": torch.arange(3).byte()})
    with mmrt.open(path) as package:
        uploader = mmrt._torch_tensors._Uploader(torch.device("cpu"))
        assert all(torch.equal(uploader.upload(package[name]), state[name]) for name in [*state, "w"])
        assert mmrt.torch.load(package, "meta")["w"].shape == (30, 30) and len(mappings(path)) == 1


def test_dlpack_of_either_version_and_jax_share_the_mapping(torch, path):
    import jax.numpy as jnp

    mmrt.torch.save(path, {"w": torch.ones(100), "half": torch.ones(100, dtype=torch.bfloat16)})
    for tensor in mmrt.open(path).values():
        capsules = [tensor.__dlpack__(), tensor.__dlpack__(max_version=(1, 0), copy=False)]
        array = jnp.from_dlpack(tensor)
        (pointer,) = {array.unsafe_buffer_pointer(), *(torch.from_dlpack(capsule).data_ptr() for capsule in capsules)}
        assert lies_in(pointer, path) and array.sum() == 100
        assert not lies_in(torch.from_dlpack(tensor.__dlpack__(copy=True)).data_ptr(), path)


@pytest.mark.parametrize("mode", ["auto", "copy"])
def test_tied_weights_are_stored_once_and_bound_as_one(torch, path, mode):
    source, ids = tied_model(torch), torch.arange(5)
    for dropped in (None, "0.weight"):
        mmrt.torch.save(path, {name: value for name, value in source.state_dict().items() if name != dropped})
        with torch.device("meta"):
            model = tied_model(torch)
        assert mmrt.torch.bind(model, path, mode=mode) == ([], [])
        assert model[0].weight is model[2].weight and torch.equal(model(ids), source(ids))
        assert lies_in(model[0].weight.data_ptr(), path) == (mode == "auto")
    mmrt.torch.save(path, source.state_dict())
    loaded = mmrt.torch.load(path, mode=mode)
    assert loaded["0.weight"].data_ptr() == loaded["2.weight"].data_ptr()


def test_keys_and_shapes_that_do_not_fit_are_reported_and_change_nothing(torch, path):
    model = tied_model(torch)
    state, before = model.state_dict(), model[0].weight
    for change, cause in [({"2.bias": torch.ones(3)}, "has shape"), ({"2.weight": torch.ones(9, 4)}, "ties them")]:
        mmrt.torch.save(path, state | change)
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            mmrt.torch.bind(model, path)
    mmrt.torch.save(path, {name.replace("2.bias", "extra"): value for name, value in state.items()})
    with pytest.raises(errors.InvalidArgumentError, match=r"Missing keys: \['2.bias'\]. Unexpected keys: \['extra'\]"):
        mmrt.torch.bind(model, path)
    assert model[0].weight is before and mmrt.torch.bind(model, path, strict=False) == (["2.bias"], ["extra"])


def test_a_module_with_a_tensor_left_on_meta_refuses_to_run(torch, path):
    mmrt.torch.save(path, torch.nn.Linear(2, 2).state_dict())
    model = torch.nn.Linear(2, 2, device="meta")
    model.register_buffer("positions", torch.arange(2, device="meta"), persistent=False)
    mmrt.torch.bind(model, path)
    with pytest.raises(errors.FailedPreconditionError, match="positions"):
        model(torch.ones(2))
    model.positions = torch.arange(2)
    assert model(torch.ones(2)).shape == (2,)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "sentence-transformers/all-MiniLM-L6-v2"])
def test_a_published_model_gives_transformers_own_output(torch, path, name):
    from huggingface_hub import hf_hub_download
    from transformers import AutoModel

    reference, ids = AutoModel.from_pretrained(name), torch.tensor([[101, 2023, 2003, 1037, 3231, 102]])
    published = hf_hub_download(name, "model.safetensors")
    mmrt.convert(published, path)
    for source in (published, path):
        with mmrt.torch.empty_parameters():
            model = AutoModel.from_config(reference.config).eval()
        assert all(weight.is_meta for weight in model.parameters())
        mmrt.torch.bind(model, source)
        with torch.no_grad():
            torch.testing.assert_close(model(ids).last_hidden_state, reference(ids).last_hidden_state)
    assert all(lies_in(weight.data_ptr(), path) for weight in model.parameters())
    path.unlink()


@pytest.mark.parametrize("mode", ["auto", "copy"])
def test_packed_float4_keeps_its_type_between_torch_and_each_format(torch, path, mode):
    from safetensors.torch import load_file, save_file

    w = torch.arange(12, dtype=torch.uint8).view(3, 4).view(torch.float4_e2m1fn_x2)
    save_file({"w": w}, theirs := path.with_name("theirs.safetensors"))
    mmrt.torch.save(path, {"w": w})
    mmrt.convert(path, ours := path.with_name("ours.safetensors"))
    module = torch.nn.Module()
    module.register_buffer("w", torch.empty_like(w))
    mmrt.torch.bind(module, theirs, mode=mode)
    for got in (mmrt.torch.load(path, mode=mode)["w"], load_file(ours)["w"], module.w):
        assert got.dtype == w.dtype and torch.equal(got.view(torch.uint8), w.view(torch.uint8))
