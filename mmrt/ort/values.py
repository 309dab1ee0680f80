"""OrtValue and IOBinding, for arrays on the CPU."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError, UnimplementedError

_ELEMENTS = {"float32": "float", "float64": "double"}  # ONNX spells the others as NumPy does, less any "_"


def type_name(dtype: str, containers: Sequence[str] = ()) -> str:
    """Spell a type as ONNX does, such as "seq(tensor(float))"."""
    name = f"tensor({_ELEMENTS.get(dtype, dtype.replace('_', ''))})"
    for kind in reversed(containers):
        name = f"{'seq' if kind == 'sequence' else kind}({name})"
    return name


def _require_cpu(device_type: str) -> None:
    if device_type != "cpu":
        raise UnimplementedError(f"mmrt.ort has no device {device_type!r}, only 'cpu'")


class OrtValue:
    """Wraps an array without copying it. It can be fed wherever an array can."""

    def __init__(self, array: Array) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, numpy_obj: Array, device_type: str = "cpu", device_id: int = 0) -> OrtValue:
        _require_cpu(device_type)
        return cls(numpy_obj)

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> OrtValue:
        return cls.ortvalue_from_numpy(np.zeros(shape, element_type), device_type)

    def numpy(self) -> Array:
        return self._array

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype) if copy else np.asarray(self._array, dtype)

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(dtypes.lookup(self._array.dtype).name)

    def device_name(self) -> str:
        return "cpu"

    def is_tensor(self) -> bool:
        return isinstance(self._array, np.ndarray)

    def update_inplace(self, data: Array) -> None:
        if (data.dtype, data.shape) != (self._array.dtype, self._array.shape):
            wanted = f"{self._array.dtype}{self.shape()}"
            raise InvalidArgumentError(f"an OrtValue of {wanted} cannot hold {data.dtype}{list(data.shape)}")
        self._array[...] = data


class IOBinding:
    """`feeds` are the bound inputs. `targets` are the bound outputs, each with the OrtValue to write it to, if any."""

    def __init__(self, session: object) -> None:
        self.feeds: dict[str, Array | OrtValue] = {}
        self.targets: dict[str, OrtValue | None] = {}
        self._results: list[OrtValue] = []

    def bind_cpu_input(self, name: str, arr_on_cpu: Array) -> None:
        self.feeds[name] = arr_on_cpu

    def bind_ortvalue_input(self, name: str, ortvalue: OrtValue) -> None:
        self.feeds[name] = ortvalue

    def bind_input(self, *arguments: object, **keywords: object) -> None:
        raise UnimplementedError("mmrt.ort takes no address of a buffer. Bind an array or an OrtValue.")

    def bind_output(
        self,
        name: str,
        device_type: str = "cpu",
        device_id: int = 0,
        element_type: Any = None,
        shape: Any = None,
        buffer_ptr: int | None = None,
    ) -> None:
        _require_cpu(device_type)
        if buffer_ptr is not None:
            self.bind_input()
        self.targets[name] = None

    def bind_ortvalue_output(self, name: str, ortvalue: OrtValue) -> None:
        self.targets[name] = ortvalue

    def receive(self, results: list[Array]) -> None:
        """Take a run's result for each of `targets`."""
        self._results = []
        for target, result in zip(self.targets.values(), results, strict=True):
            if target is not None:
                target.update_inplace(result)
            self._results.append(target or OrtValue(result))

    def get_outputs(self) -> list[OrtValue]:
        return self._results.copy()

    def copy_outputs_to_cpu(self) -> list[Array]:
        return [result.numpy().copy() for result in self._results]

    def clear_binding_inputs(self) -> None:
        self.feeds.clear()

    def clear_binding_outputs(self) -> None:
        self.targets, self._results = {}, []

    def synchronize_inputs(self) -> None:
        """The CPU has nothing to wait for."""

    synchronize_outputs = synchronize_inputs
