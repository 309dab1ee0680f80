"""From a package's tensors to torch's, and back."""

from __future__ import annotations

from collections.abc import Hashable
from contextlib import nullcontext
from typing import Any

import torch

from mmrt import dtypes, formats
from mmrt._core import Allocation, MemoryAllocation, Tensor
from mmrt.errors import UnimplementedError
from mmrt.formats import narrow
from mmrt.storage.package import Package

Twins = dict[Allocation, Allocation]  # the copy-on-write mapping that was made of each file

_STAGE = 32 << 20  # bytes in each of the two pinned buffers


def opened(source: Any, options: dict[str, Any]) -> Any:
    """Return a context that gives the Package, and closes it unless it is the caller's."""
    return nullcontext(source) if isinstance(source, Package) else formats.open(source, **options)


def tie_of(value: Any) -> Hashable:
    """Return what two tensors have in common if they are tied."""
    return value.device, value.data_ptr(), value.dtype, value.shape, value.stride(), value.is_conj(), value.is_neg()


def as_tensor(value: Any) -> Tensor:
    plain = value.detach().cpu().resolve_conj().resolve_neg().contiguous()
    data = plain.as_strided((plain.numel(),), (1,)).view(torch.uint8).numpy()
    if data.ctypes.data % value.element_size():  # as where torch has mapped a safetensors file with an odd header
        data = data.copy()
    dtype = stored_dtype(value)
    if not isinstance(dtype, narrow.Packed):
        return Tensor(MemoryAllocation(data), dtype, value.shape)
    *outer, last = value.shape or (1,)
    quantization = {"type": dtype.name, "shape": [*outer, last * 8 // dtype.bits]}
    return Tensor(MemoryAllocation(data), dtypes.UINT8, value.shape, quantization=quantization)


def stored_dtype(value: Any) -> dtypes.DType | narrow.Packed | None:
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


def can_load(package: Package, name: str) -> bool:
    return hasattr(torch, package.entry(name).dtype.name)


def load_tensors(package: Package, names: list[str], device: Any, twins: Twins) -> dict[str, Any]:
    """On the CPU, the tensors lie in `twins`, which gains those that it lacks."""
    uploader = None if device.type == "cpu" else _Uploader(device)
    placed: dict[tuple[Any, ...], Any] = {}
    loaded = {}
    package.check_tensors(names)
    for name in names:
        tensor = package.one_of_all(name) if uploader is None else package.entry(name).read()
        if not hasattr(torch, tensor.element_type.name):
            raise UnimplementedError(f"{package.path}: torch has no dtype for {name!r}, which is {tensor.element_type}")
        if uploader is None and not package.copied:
            loaded[name] = _as_packed(on_twin(tensor, twins), tensor)
            continue
        # Here each tensor is copied, so tied ones have to be recognised.
        key = (
            (tensor.address, tensor.shape, tensor.element_type)
            if tensor.nbytes and tensor.allocation.immutable
            else (name,)
        )
        if key not in placed:
            placed[key] = on_twin(tensor, twins) if uploader is None else uploader.upload(tensor)
        loaded[name] = _as_packed(placed[key], tensor)
    if uploader is not None:
        uploader.finish()
    return loaded


def on_twin(tensor: Tensor, twins: Twins) -> Any:
    """Return a torch tensor that lies in the twin of its file."""
    if not (name := tensor.element_type.name).startswith("float8"):
        return torch.from_dlpack(tensor.private_capsule(twins))
    as_bytes = Tensor(tensor.raw(), "uint8", tensor.shape)  # older versions of torch take no float8 through DLPack
    return on_twin(as_bytes, twins).view(getattr(torch, name))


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
