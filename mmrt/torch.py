"""torch tensors on mapped weights. A write to one lands in a private page, and never in the file."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch

from mmrt import formats
from mmrt._core import Allocation, MemoryAllocation, Tensor
from mmrt.errors import FailedPreconditionError, InvalidArgumentError, UnimplementedError
from mmrt.formats.torch import dtype_of, raw_bytes
from mmrt.storage.filesystem import Path
from mmrt.storage.package import Package

_STAGE = 32 << 20  # bytes in each of the two pinned buffers


class Binding(NamedTuple):
    missing_keys: list[str]  # in the module, but not in the file
    unexpected_keys: list[str]  # in the file, but not in the module


def load(source: Any, device: Any = "cpu", **options: Any) -> dict[str, Any]:
    """Return a model's tensors. `source` is a Package, or with `options` anything that `mmrt.open` takes."""
    with _opened(source, options) as package, package.guard:
        return _load(package, list(package), torch.device(device))


def save(
    path: Path, state: Mapping[str, Any], metadata: Mapping[str, str] | None = None, *, fsync: bool = True
) -> None:
    """Write a state dict as a package. Tied tensors are stored once."""
    from mmrt.storage.writer import Writer

    if not isinstance(state, Mapping):
        raise InvalidArgumentError(f"save takes a path and then a state dict, not a {type(state).__name__}")
    held = []  # the writer knows tied memory only while it is alive
    with Writer(path, metadata, fsync=fsync) as writer:
        for name, value in state.items():
            dtype = dtype_of(torch, value) if isinstance(value, torch.Tensor) else None
            if dtype is None:
                raise InvalidArgumentError(f"{name!r} is not a dense tensor with data, of a dtype that mmrt has")
            tensor = Tensor(MemoryAllocation(raw_bytes(torch, value)), dtype, value.shape)
            writer.add(name, tensor)
            if tensor.address == value.data_ptr():
                held.append(tensor)


def bind(module: Any, source: Any, device: Any = "cpu", *, strict: bool = True, **options: Any) -> Binding:
    """Make a model's tensors the parameters and buffers of `module`, which may have been built on the meta device.

    They keep the file's dtypes. Weights that are tied in the module stay tied, and the file needs only one of their
    names. If `strict`, a missing weight is an error. After an error the module is unchanged.
    """
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(f"bind takes a module and then a model, not a {type(module).__name__} first")
    own = module.state_dict(keep_vars=True)
    ties: dict[int, list[str]] = {}
    for name, value in own.items():
        ties.setdefault(id(value), []).append(name)
    with _opened(source, options) as package, package.guard:
        missing = [name for names in ties.values() if not any(each in package for each in names) for name in names]
        binding, path = Binding(missing, [name for name in package if name not in own]), package.path
        if strict and missing:
            raise InvalidArgumentError(
                f"{path} does not fit the module. Missing keys: {_some(missing)}. "
                f"Unexpected keys: {_some(binding.unexpected_keys)}."
            )
        stored = _load(package, [name for name in own if name in package], torch.device(device))
    state: dict[str, Any] = {}
    for names in ties.values():
        if given := [name for name in names if name in stored]:
            state |= dict.fromkeys(names, _replacement(own[given[0]], given, stored, path))
    module.load_state_dict(state, strict=False, assign=True)
    _guard_against_meta(module)
    return binding


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Build modules with their parameters on the meta device, but with real buffers, which no file may hold."""

    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        return parameter if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


def _opened(source: Any, options: dict[str, Any]) -> Any:
    return nullcontext(source) if isinstance(source, Package) else formats.open(source, **options)


def _some(names: list[str]) -> str:
    return f"{names[:20]}{f' and {len(names) - 20} more' * (len(names) > 20)}"


def _load(package: Package, names: list[str], device: Any) -> dict[str, Any]:
    twins: dict[Allocation, Allocation] = {}
    uploader = None if device.type == "cpu" else _Uploader(device)
    placed: dict[tuple[Any, ...], Any] = {}
    loaded = {}
    for name in names:
        tensor = package.entry(name).read()
        if not hasattr(torch, tensor.element_type.name):
            raise UnimplementedError(f"{package.path}: torch has no dtype for {name!r}, which is {tensor.element_type}")
        if uploader is None and not package.copied:
            loaded[name] = _private(tensor, twins)
            continue
        # Here each tensor is copied, so tied ones have to be recognised.
        key = (
            (tensor.address, tensor.shape, tensor.element_type)
            if tensor.nbytes and tensor.allocation.immutable
            else (name,)
        )
        if key not in placed:
            placed[key] = _private(tensor, twins) if uploader is None else uploader.upload(tensor)
        loaded[name] = placed[key]
    if uploader is not None:
        uploader.finish()
    return loaded


def _private(tensor: Tensor, twins: dict[Allocation, Allocation]) -> Any:
    if not (name := tensor.element_type.name).startswith("float8"):
        return torch.from_dlpack(tensor.private_capsule(twins))
    as_bytes = Tensor(tensor.raw(), "uint8", tensor.shape)  # older versions of torch take no float8 through DLPack
    return _private(as_bytes, twins).view(getattr(torch, name))


class _Uploader:
    """Copies from the read-only mapping through two pinned buffers, filling one while the other is on its way.

    A driver that was given the copy-on-write mapping would pin it, which makes a private copy of every page.
    """

    def __init__(self, device: Any) -> None:
        self.device, self.on_gpu = device, device.type == "cuda"
        self.stages: list[list[Any]] = [
            [torch.empty(_STAGE, dtype=torch.uint8, pin_memory=self.on_gpu), None] for _ in range(2)
        ]
        self.used = 0

    def upload(self, tensor: Tensor) -> Any:
        source = memoryview(tensor.raw())
        target = torch.empty(len(source), dtype=torch.uint8, device=self.device)
        done = 0
        while done < len(source):
            if self.used == _STAGE:
                self._swap()
            size = min(len(source) - done, _STAGE - self.used)
            part = self.stages[0][0][self.used : self.used + size]
            part.numpy()[:] = source[done : done + size]
            target[done : done + size].copy_(part, non_blocking=self.on_gpu)
            done, self.used = done + size, self.used + size
        dtype = getattr(torch, tensor.element_type.name)
        return target.view(dtype).reshape(tensor.shape) if done else target.new_empty(tensor.shape, dtype=dtype)

    def _swap(self) -> None:
        if self.on_gpu:
            self.stages[0][1] = torch.cuda.current_stream(self.device).record_event()
        self.stages.reverse()
        if self.stages[0][1] is not None:
            self.stages[0][1].synchronize()
        self.used = 0

    def finish(self) -> None:
        if self.on_gpu:
            torch.cuda.current_stream(self.device).synchronize()


def _replacement(current: Any, names: list[str], stored: dict[str, Any], path: str) -> Any:
    value = stored[names[0]]
    if not isinstance(current, torch.Tensor):  # a module's extra state
        return value
    if value.shape != current.shape:
        raise InvalidArgumentError(
            f"{path}: {names[0]!r} has shape {[*value.shape]}, but the module needs {[*current.shape]}"
        )
    for name in names[1:]:
        if stored[name].data_ptr() != value.data_ptr() and not torch.equal(stored[name], value):
            raise InvalidArgumentError(f"{path}: {names[0]!r} and {name!r} differ, but the module ties them")
    if not isinstance(current, torch.nn.Parameter):
        return value
    if current.requires_grad and not (value.is_floating_point() or value.is_complex()):
        raise InvalidArgumentError(f"{path}: {names[0]!r} is {value.dtype}, but the module needs {current.dtype}")
    return torch.nn.Parameter(value, current.requires_grad)


def _guard_against_meta(module: Any) -> None:
    """Refuse to run with a tensor that has no data, with which torch may return garbage and no error."""

    def still_meta(root: Any) -> list[str]:
        return [name for name, value in (*root.named_parameters(), *root.named_buffers()) if value.is_meta]

    def check(root: Any, inputs: Any) -> None:
        if names := still_meta(root):
            raise FailedPreconditionError(
                f"{_some(names)} are on the meta device, as the file did not hold them. "
                "Set them, or build the module under mmrt.torch.empty_parameters(), which keeps buffers real."
            )
        hook.remove()

    if still_meta(module):
        hook = module.register_forward_pre_hook(check)
