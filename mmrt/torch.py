"""torch tensors on mapped weights. A write to one lands in a private page, and never in the file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from mmrt._core import Tensor
from mmrt._torch_copies import FLOATS, load_as
from mmrt._torch_guard import guard_calls
from mmrt._torch_modules import Binder, Binding, changing, empty_parameters
from mmrt._torch_tensors import Twins, as_tensor, can_load, load_tensors, opened, stored_dtype, tie_of
from mmrt.errors import InvalidArgumentError
from mmrt.storage.filesystem import Path
from mmrt.storage.package import Package

__all__ = ["Binding", "bind", "empty_parameters", "from_pretrained", "load", "save"]


def load(source: Any, device: Any = "cpu", **options: Any) -> dict[str, Any]:
    """Return a model's tensors. `source` is a Package, or with `options` anything that `mmrt.open` takes."""
    device = torch.device(device)
    # Inside the guard, nothing would be done to protect views that outlive it.
    with opened(source, options) as package, nullcontext() if device.type == "cpu" else package.guard:
        return load_tensors(package, list(package), device, {})


def save(
    path: Path, state: Mapping[str, Any], metadata: Mapping[str, str] | None = None, *, fsync: bool = True
) -> None:
    """Write a state dict as a package. Tied tensors are stored once."""
    from mmrt.storage.writer import Writer

    if not isinstance(state, Mapping):
        raise InvalidArgumentError(f"save takes a path and then a state dict, not a {type(state).__name__}")
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or stored_dtype(value) is None:
            raise InvalidArgumentError(f"{name!r} is not a dense tensor with data, of a dtype that mmrt has")
    uses = Counter(map(tie_of, state.values()))
    held: dict[Hashable, Tensor] = {}  # the writer knows tied memory only while it is alive
    with Writer(path, metadata, fsync=fsync) as writer:
        for name, value in state.items():
            key = tie_of(value)
            tensor = held[key] if key in held else as_tensor(value)
            writer.add(name, tensor)
            if uses[key] > 1 or tensor.address == value.data_ptr():
                held[key] = tensor


def bind(
    module: Any,
    source: Any,
    device: Any = "cpu",
    *,
    strict: bool = True,
    rename: Callable[[str], str] | None = None,
    dtype: Any = None,
    **options: Any,
) -> Binding:
    """Make a model's tensors the parameters and buffers of `module`, which may have been built on the meta device.

    `rename` gives the module's key for each of the file's. The tensors pass through the hooks of `load_state_dict`.
    They keep the file's dtypes, unless floats are to have `dtype`, which takes one copy for the whole host. Weights
    that are tied in the module stay tied, and the file needs only one of their names. If `strict`, a missing weight is
    an error. After an error the module is unchanged. If the file is later overwritten, a call gives the old answer or
    raises DataLossError.
    """
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(f"bind takes a module and then a model, not a {type(module).__name__} first")
    if dtype is not None and dtype not in FLOATS.values():
        raise InvalidArgumentError(f"dtype must be one of {', '.join(map(str, FLOATS.values()))}, not {dtype!r}")
    device = torch.device(device)
    twins: Twins = {}
    with changing(module), opened(source, options) as package, package.guard:
        binder = Binder(module, package.path)
        names = _names_by_key(package, rename)
        used = {k: n for k, n in names.items() if k in binder.own or (binder.may_convert(k) and can_load(package, n))}
        loaded = load_as(package, list(used.values()), dtype, device, twins)
        state = {key: loaded[name] for key, name in used.items()}
        binding = binder.assign(state, [key for key in names if key not in state], device, strict)
        guard_calls(module, twins)
    if dtype is None:
        binder.log_other_floats(state)
    return binding


def from_pretrained(model_class: Any, source: Any, /, *model_args: Any, **kwargs: Any) -> Any:
    """Return what transformers' `model_class.from_pretrained` does, with its weights shared and guarded as by `bind`.

    `source` is a model's folder or hub id; or a file of weights, or a Package of one, that lies beside its config.
    `verify` is as in `mmrt.open`, and the other arguments are transformers' own.
    """
    from mmrt._torch_pretrained import load_pretrained  # which imports transformers

    return load_pretrained(model_class, source, model_args, kwargs)


def _names_by_key(package: Package, rename: Callable[[str], str] | None) -> dict[str, str]:
    """Return the name in the file of each key that the module is offered."""
    if rename is not None and not callable(rename):
        raise InvalidArgumentError(f"rename must be a function from key to key, not a {type(rename).__name__}")
    names: dict[str, str] = {}
    for name in package:
        if not isinstance(key := rename(name) if rename else name, str):
            raise InvalidArgumentError(f"rename must return a key, but for {name!r} it returned {key!r}")
        if names.setdefault(key, name) != name:
            raise InvalidArgumentError(f"{package.path}: rename turns both {names[key]!r} and {name!r} into {key!r}")
    return names
