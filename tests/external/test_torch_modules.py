"""`bind` takes what `load_state_dict` takes, and no module computes with a weight that it lacks."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest

import mmrt
from mmrt import errors
from tests.core.test_views import copies_in
from tests.support import mappings


@pytest.fixture
def path(tmp_path):
    return tmp_path / "weights.mmrt"


def test_empty_parameters_leaves_other_threads_alone(torch):
    with ThreadPoolExecutor(1) as pool, mmrt.torch.empty_parameters():
        assert not pool.submit(torch.nn.Linear, 2, 2).result().weight.is_meta
        with mmrt.torch.empty_parameters():
            pass
        assert torch.nn.Linear(2, 2).weight.is_meta
    assert not torch.nn.Linear(2, 2).weight.is_meta


def test_a_parameter_that_is_registered_twice_stays_tied_and_binds_inside_empty_parameters(torch, path):
    mmrt.torch.save(path, {"b": torch.ones(3)})
    with mmrt.torch.empty_parameters():
        module = torch.nn.Module()
        module.a = module.b = torch.nn.Parameter(torch.zeros(3))
        assert module.a is module.b and module.a.is_meta
        assert mmrt.torch.bind(module, path) == ([], [])
    assert module.a is module.b and module.a.tolist() == [1, 1, 1]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("default_device", ["cpu", "meta"])
def test_old_checkpoints_bind_through_the_hooks_that_convert_them(torch, path, default_device):
    nn = torch.nn

    def build(weight_norm):
        return nn.Sequential(weight_norm(nn.Conv1d(2, 2, 3)), nn.BatchNorm1d(2)).eval()

    old, x = build(nn.utils.weight_norm), torch.rand(1, 2, 5)
    state = {name: value for name, value in old.state_dict().items() if "num_batches" not in name}
    mmrt.torch.save(path, state | {"1.extra": x, "other": x})
    with mmrt.torch.empty_parameters():
        new = build(nn.utils.parametrizations.weight_norm)
    with torch.device(default_device):
        missing, unexpected = mmrt.torch.bind(new, path)
    assert (missing, sorted(unexpected)) == ([], ["1.extra", "other"])
    torch.testing.assert_close(new(x), old(x))
    assert all(any(weight.data_ptr() in mapping for mapping in mappings(path)) for weight in new.parameters())


def test_a_hook_may_rename_and_reshape_a_tied_weight(torch, path):
    def convert(module, state, prefix, *_):
        state[prefix + "1.weight"] = state.pop(prefix + "flat").view(2, 2)

    model = torch.nn.Sequential(*(torch.nn.Linear(2, 2, bias=False, device="meta") for _ in range(2)))
    model[1].weight = model[0].weight
    model.register_load_state_dict_pre_hook(convert)
    mmrt.torch.save(path, {"flat": torch.arange(4.0)})
    assert mmrt.torch.bind(model, path) == ([], [])
    assert model[0].weight is model[1].weight and model[0].weight.tolist() == [[0, 1], [2, 3]]


def test_a_lazy_module_takes_its_shapes_from_the_file(torch, path):
    mmrt.torch.save(path, (source := torch.nn.Linear(3, 2)).state_dict())
    with mmrt.torch.empty_parameters():
        lazy = torch.nn.LazyLinear(2)
    mmrt.torch.bind(lazy, path)
    assert torch.equal(lazy(torch.ones(3)), source(torch.ones(3)))


@pytest.mark.parametrize("fault", ["missing", "shape"])
def test_a_bind_that_fails_after_the_hooks_changes_nothing(torch, path, fault):
    def build():
        return torch.nn.ModuleList([torch.nn.GRU(2, 2), torch.nn.BatchNorm1d(2)])

    state = build().state_dict()
    state.pop("1.bias") if fault == "missing" else state.update({"1.bias": torch.ones(3)})
    mmrt.torch.save(path, state)
    model, x = build(), torch.ones(1, 2)
    before, want = model.state_dict(keep_vars=True), model[0](x)[0]
    with pytest.raises(errors.InvalidArgumentError, match=r"1\.bias"):
        mmrt.torch.bind(model, path)
    assert all(value is before[name] for name, value in model.state_dict(keep_vars=True).items())
    assert torch.equal(model[0](x)[0], want)


def test_a_bind_that_fails_changes_nothing_where_torch_swaps_tensors(torch, path, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_swap_module_params_on_conversion", True)
    mmrt.torch.save(path, {"weight": torch.eye(2)})
    want = (model := torch.nn.Linear(2, 2)).weight.tolist()
    with pytest.raises(errors.InvalidArgumentError, match="bias"):
        mmrt.torch.bind(model, path)
    assert model.weight.tolist() == want and type(model.weight) is torch.nn.Parameter


@pytest.fixture
def partial(torch, path):
    """A model of two layers, of which the file held the first."""
    mmrt.torch.save(path, {"0.weight": torch.eye(4)})
    with torch.device("meta"):
        model = torch.nn.Sequential(*(torch.nn.Linear(4, 4, bias=False) for _ in range(2)))
        model.table = torch.eye(4)
    assert mmrt.torch.bind(model, path, strict=False) == (["1.weight"], [])
    return model


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
def test_nothing_computes_with_a_missing_weight(torch, partial, mode):
    x = torch.ones(1, 4)
    uses = [
        lambda: partial(x),
        lambda: partial.forward(x),
        lambda: partial[1](x),
        lambda: x @ partial[1].weight.T,
        lambda: torch.nn.functional.linear(x, weight=partial[1].weight.data.double().float()),
        lambda: torch.cat([x, partial.state_dict()["1.weight"]]),
        lambda: copy.deepcopy(partial)[1](x),
    ]
    with getattr(torch, mode)():
        for use in uses:
            with pytest.raises(errors.FailedPreconditionError, match=r"1\.weight"):
                use()
        with pytest.raises(errors.FailedPreconditionError, match="table"):
            x @ partial.table
        assert torch.equal(partial[0](x), x)


@pytest.mark.parametrize("way", ["attribute", "bind", "load_state_dict", "to_empty"])
def test_a_missing_weight_can_be_set_later(torch, partial, path, way):
    model, rest = partial.eval().double().float(), {"1.weight": 2 * torch.eye(4)}
    assert model[1].weight.is_meta and model[1].weight.requires_grad and "meta" in repr(model[1].weight)
    if way == "attribute":
        model[1].weight = torch.nn.Parameter(rest["1.weight"])
    elif way == "bind":
        mmrt.torch.save(path, rest)
        mmrt.torch.bind(model, path, strict=False)
    else:
        if way == "to_empty":
            model[1].to_empty(device="cpu")
        model.load_state_dict(rest, strict=False, assign=way != "to_empty")
    assert model(torch.ones(4)).tolist() == [2] * 4 and type(model[1].weight) is torch.nn.Parameter


def test_tensors_at_odd_addresses_are_saved_and_tied_ones_once(torch, path):
    odd = torch.frombuffer(bytearray(range(65)), dtype=torch.float32, offset=1)
    mmrt.torch.save(path, state := {"a": odd, "b": odd.detach(), "part": odd[1:], "turned": odd.view(4, 4).T})
    loaded = mmrt.torch.load(path)
    assert all(torch.equal(loaded[name], value) for name, value in state.items())
    assert loaded["a"].data_ptr() == loaded["b"].data_ptr()


def test_an_upload_does_not_follow_the_default_device(torch, path):
    mmrt.torch.save(path, {"w": torch.arange(5)})
    with torch.device("meta"):
        uploaded = mmrt._torch_tensors._Uploader(torch.device("cpu")).upload(mmrt.open(path)["w"])
    assert uploaded.tolist() == [*range(5)]


@pytest.mark.parametrize("longer", ["file", "module"])
def test_the_error_for_a_prefix_gives_the_rename_that_mends_it(torch, path, longer):
    nn = torch.nn
    models = [nn.Sequential(nn.Linear(2, 3), nn.Linear(3, 2)) for _ in range(2)]
    wrapped = nn.ModuleDict({"bert": nn.ModuleDict({"body": models[longer == "module"]})})
    saved, module = (wrapped, models[1]) if longer == "file" else (models[0], wrapped)
    mmrt.torch.save(path, saved.state_dict() | {"head.weight": torch.ones(1)})
    with pytest.raises(errors.InvalidArgumentError, match=r"the prefix 'bert\.body\.'") as raised:
        mmrt.torch.bind(module, path)
    assert "weight'" not in str(raised.value) and "\n" not in str(raised.value)
    missing, unexpected = mmrt.torch.bind(module, path, rename=eval(str(raised.value).partition("rename=")[2]))
    assert not missing and len(unexpected) == 1 and torch.equal(*(model(torch.ones(2)) for model in models))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rename": lambda key: "weight"}, "turns both"),
        ({"rename": {}.get}, "must return a key"),
        ({"rename": {"a": "b"}}, "must be a function"),
        ({"dtype": "int8"}, "dtype must be one of"),
    ],
)
def test_a_bad_rename_or_dtype_is_refused(torch, path, options, message):
    mmrt.torch.save(path, (module := torch.nn.Linear(2, 2)).state_dict())
    with pytest.raises(errors.InvalidArgumentError, match=message):
        mmrt.torch.bind(module, path, **options)


@pytest.mark.parametrize("size", [8, 1000], ids=["private", "shared"])
@pytest.mark.parametrize(
    ("stored", "wanted"),
    [("bfloat16", "float32"), ("float32", "bfloat16"), ("float32", "float16"), ("float16", "bfloat16")],
)
def test_dtype_converts_floats_as_torch_does_once_for_the_host(torch, path, home, caplog, size, stored, wanted):
    def build():
        module = torch.nn.Sequential(*(torch.nn.Linear(size, size) for _ in range(2)), torch.nn.BatchNorm1d(size))
        module[1].weight = module[0].weight
        return module

    source, dtype = build(), getattr(torch, wanted)
    source[0].bias.data[:4] = torch.tensor([1e30, -0.0, 1e-7, float("nan")])
    mmrt.torch.save(path, source.to(getattr(torch, stored)).state_dict())
    for module in (modules := [build(), build()]):
        mmrt.torch.bind(module, path, dtype=dtype)
    modules[0][0].weight.data.zero_()
    torch.testing.assert_close(module.state_dict(), source.to(dtype).state_dict(), rtol=0, atol=0, equal_nan=True)
    assert module[1].weight is module[0].weight and not caplog.text
    assert copies_in(home) == ["derived"] * (size == 1000)
    assert any(module[0].weight.data_ptr() in span for span in mappings(home)) == (size == 1000)


def test_a_file_that_changes_the_modules_float_type_is_logged(torch, path, caplog):
    mmrt.torch.save(path, torch.nn.Linear(2, 2).half().state_dict())
    for module in [torch.nn.Linear(2, 2)] * 2:
        mmrt.torch.bind(module, path)
    assert module.weight.dtype == torch.float16 and len(caplog.messages) == 1
    assert "2 tensors are torch.float16, and stay so in a module that was built with torch.float32" in caplog.text
