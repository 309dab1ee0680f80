"""A torch module on a file that no lease protects."""

import copy
import gc
import pickle
import textwrap

import numpy as np
import pytest

import mmrt
from mmrt import errors
from tests.core.test_views import copies_in
from tests.support import mappings, python, require_lease, write_safetensors

torch = pytest.importorskip("torch")
pytest.importorskip("mmrt.torch")

SIDE = 600
X = torch.ones(SIDE)


def network():
    return torch.nn.Sequential(torch.nn.Linear(SIDE, SIDE, bias=False), torch.nn.ReLU())


def saved(path, value):
    mmrt.save(path, {"0.weight": np.full((SIDE, SIDE), value, np.float32)})
    return path


def overwrite(path):
    path.write_bytes(saved(path.with_name("new"), 2).read_bytes())


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.setenv("MMRT_LEASE", "0")
    return saved(tmp_path / "w.mmrt", 1)


@pytest.fixture
def module(path):
    mmrt.torch.bind(module := network(), path)
    return module


def test_calls_are_guarded_and_nothing_is_copied(module, path, home):
    path.touch()
    assert module(X)[0] == SIDE
    overwrite(path)
    for call in (module, module.forward, module[0]):
        with pytest.raises(errors.DataLossError, match="overwritten"):
            call(X)
    mmrt.torch.bind(module, path)
    assert module(X)[0] == 2 * SIDE and copies_in(home) == []


def test_a_truncation_during_a_call_raises_and_loaded_tensors_keep_their_bytes(path):
    code = """
        import os, sys, mmrt.torch
        from tests.external.test_bound_modules import X, network
        mmrt.torch.bind(module := network(), path := sys.argv[1])
        state = mmrt.torch.load(path)
        module[0].register_forward_pre_hook(lambda *_: os.truncate(path, 100))
        try:
            module(X)
        except mmrt.errors.DataLossError:
            print("raised", state["0.weight"].min().item())
    """
    assert python(textwrap.dedent(code), path).stdout == "raised 1.0\n"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "remake",
    [
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        lambda module: module.double().float(),
        torch.jit.script,
        lambda module: torch.jit.script(copy.deepcopy(module)),
        lambda module: torch.jit.trace(module, X),
        lambda module: torch.compile(module, backend="eager", fullgraph=True),
        lambda module: torch.export.export(module, (X,)).module(),
    ],
    ids=["deepcopy", "pickle", "converted", "script", "script of a copy", "trace", "compile", "export"],
)
def test_what_is_made_from_it_works_and_keeps_the_old_weights(module, path, remake):
    made = remake(module)
    with torch.no_grad():
        assert made(X)[0] == SIDE
        overwrite(path)
        assert made(X)[0] == SIDE


def test_the_file_goes_with_the_module(path):
    gc.disable()
    try:
        mmrt.torch.bind(module := network(), path)
        module(X)
        del module
        assert not mappings(path)
    finally:
        gc.enable()


def test_a_leased_module_has_no_hooks(path, monkeypatch):
    monkeypatch.delenv("MMRT_LEASE")
    require_lease(path)
    mmrt.torch.bind(module := network(), path)
    overwrite(path)
    assert module(X)[0] == SIDE and not module._forward_hooks


def test_misaligned_weights_are_bound_from_the_hosts_copy_and_writes_stay_private(path, home):
    write_safetensors(path, {"0.weight": np.ones((SIDE, SIDE), np.float32)}, misalign=1)
    for module in (modules := [network(), network()]):
        mmrt.torch.bind(module, path)
    modules[0][0].weight.data.zero_()
    path.write_bytes(b"")
    assert [module(X)[0] for module in modules] == [0, SIDE] and copies_in(home) == ["tensors"]
    assert mappings(next(home.glob("mmrt-tensors-*")))
