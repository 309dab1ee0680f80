"""torch tensors on mapped weights. A write to one lands in a private page, and never in the file."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping
from contextlib import nullcontext
from typing import Any

import torch

from mmrt import dtypes, formats
from mmrt._core import Allocation, MemoryAllocation, Tensor
from mmrt._torch_guard import guard_calls
from mmrt._torch_modules import Binder, Binding, changing, empty_parameters
from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.formats import narrow
from mmrt.storage.filesystem import Path
from mmrt.storage.package import Package

__all__ = ["Binding", "bind", "empty_parameters", "load", "save"]

_STAGE = 32 << 20  # bytes in each of the two pinned buffers


def load(source: Any, device: Any = "cpu", **options: Any) -> dict[str, Any]:
    """Return a model's tensors. `source` is a Package, or with `options` anything that `mmrt.open` takes."""
    device = torch.device(device)
    # Inside the guard, nothing would be done to protect views that outlive it.
    with _opened(source, options) as package, nullcontext() if device.type == "cpu" else package.guard:
        return _load(package, list(package), device, {})


def save(
    path: Path, state: Mapping[str, Any], metadata: Mapping[str, str] | None = None, *, fsync: bool = True
) -> None:
    """Write a state dict as a package. Tied tensors are stored once."""
    from mmrt.storage.writer import Writer

    if not isinstance(state, Mapping):
        raise InvalidArgumentError(f"save takes a path and then a state dict, not a {type(state).__name__}")
    for name, value in state.items():
        if not isinstance(value, torch.Tensor) or _stored_dtype(value) is None:
            raise InvalidArgumentError(f"{name!r} is not a dense tensor with data, of a dtype that mmrt has")
    uses = Counter(map(_identity, state.values()))
    held: dict[Hashable, Tensor] = {}  # the writer knows tied memory only while it is alive
    with Writer(path, metadata, fsync=fsync) as writer:
        for name, value in state.items():
            key = _identity(value)
            tensor = held[key] if key in held else _as_tensor(value)
            writer.add(name, tensor)
            if uses[key] > 1 or tensor.address == value.data_ptr():
                held[key] = tensor


def bind(module: Any, source: Any, device: Any = "cpu", *, strict: bool = True, **options: Any) -> Binding:
    """Make a model's tensors the parameters and buffers of `module`, which may have been built on the meta device.

    They keep the file's dtypes, and pass through the hooks of `load_state_dict`. Weights that are tied in the module
    stay tied, and the file needs only one of their names. If `strict`, a missing weight is an error. After an error
    the module is unchanged. If the file is later overwritten, a call gives the old answer or raises DataLossError.
    """
    if not isinstance(module, torch.nn.Module):
        raise InvalidArgumentError(f"bind takes a module and then a model, not a {type(module).__name__} first")
    device = torch.device(device)
    twins: dict[Allocation, Allocation] = {}
    with changing(module), _opened(source, options) as package, package.guard:
        binder = Binder(module, package.path)
        names = [n for n in package if n in binder.own or (binder.may_convert(n) and _can_load(package, n))]
        state = _load(package, names, device, twins)
        binding = binder.assign(state, [name for name in package if name not in state], device, strict)
        guard_calls(module, twins)
    return binding


def _opened(source: Any, options: dict[str, Any]) -> Any:
    return nullcontext(source) if isinstance(source, Package) else formats.open(source, **options)


def _identity(value: Any) -> Hashable:
    """Return what two tensors have in common if they are tied."""
    return value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()


def _as_tensor(value: Any) -> Tensor:
    plain = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data = plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy()
    if data.ctypes.data % value.element_size():  # as where torch has mapped a safetensors file with an odd header
        data = data.copy()
    dtype = _stored_dtype(value)
    if not isinstance(dtype, narrow.Packed):
        return Tensor(MemoryAllocation(data), dtype, value.shape)
    *outer, last = value.shape or (1,)
    quantization = {"type": dtype.name, "shape": [*outer, last * 8 // dtype.bits]}
    return Tensor(MemoryAllocation(data), dtypes.UINT8, value.shape, quantization=quantization)


def _stored_dtype(value: Any) -> dtypes.DType | narrow.Packed | None:
    if value.layout != torch.strided or value.is_quantized or value.is_meta or value.is_nested:
        return None
    name = str(value.dtype).removeprefix("torch.")
    return narrow.PACKED_BY_TORCH.get(name) or dtypes.BY_NAME.get(name)


def _as_packed(loaded: Any, tensor: Tensor) -> Any:
    """Give bytes that hold narrower elements their dtype and shape, if torch has the one and can have the other."""
    packed, shape = narrow.packed_as(tensor.quantization, tensor.nbytes) or (None, ())
    if (
        packed is None
        or tensor.element_type is not dtypes.UINT8
        or not hasattr(torch, packed.torch)
        or shape[-1] * packed.bits % 8
    ):
        return loaded
    return loaded.reshape(*shape[:-1], packed.nbytes(shape[-1])).view(getattr(torch, packed.torch))


def _can_load(package: Package, name: str) -> bool:
    return hasattr(torch, package.entry(name).dtype.name)


def _load(package: Package, names: list[str], device: Any, twins: dict[Allocation, Allocation]) -> dict[str, Any]:
    """`twins` gets the copy-on-write mapping that is made of each file."""
    uploader = None if device.type == "cpu" else _Uploader(device)
    placed: dict[tuple[Any, ...], Any] = {}
    loaded = {}
    package.check_tensors(names)
    for name in names:
        tensor = package.one_of_all(name) if uploader is None else package.entry(name).read()
        if not hasattr(torch, tensor.element_type.name):
            raise UnimplementedError(f"{package.path}: torch has no dtype for {name!r}, which is {tensor.element_type}")
        if uploader is None and not package.copied:
            loaded[name] = _as_packed(_private(tensor, twins), tensor)
            continue
        # Here each tensor is copied, so tied ones have to be recognised.
        key = (
            (tensor.address, tensor.shape, tensor.element_type)
            if tensor.nbytes and tensor.allocation.immutable
            else (name,)
        )
        if key not in placed:
            placed[key] = _private(tensor, twins) if uploader is None else uploader.upload(tensor)
        loaded[name] = _as_packed(placed[key], tensor)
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
            [torch.empty(_STAGE, dtype=torch.uint8, device="cpu", pin_memory=self.on_gpu), None] for _ in range(2)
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
