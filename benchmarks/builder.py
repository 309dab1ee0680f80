"""Builds GraphDefs without TensorFlow, for the demo and the tests."""

from __future__ import annotations

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt.formats.tensorflow.schema import GraphDef
from mmrt.graph.names import parse_tensor_name
from mmrt.graph.node import FunctionName, Shape


class Builder:
    """`g.Relu(x)` adds a node and returns its name. An input is a tensor's name, or a value to add as a constant."""

    def __init__(self) -> None:
        self.graph = GraphDef()
        self.graph.versions.producer = 2000

    def __getattr__(self, op: str) -> Any:
        def add(*inputs: Any, name: str | None = None, **attrs: Any) -> str:
            names = [item if isinstance(item, str) else self.const(item) for item in inputs]
            node = self.graph.node.add(name=name or f"{op}_{len(self.graph.node)}", op=op, input=names)
            for key, value in attrs.items():
                _set_attr(node.attr[key], value)
            return str(node.name)

        return add

    def const(self, value: Any, name: str | None = None) -> str:
        """Python floats and ints become float32 and int32, as in TensorFlow."""
        array = np.asarray(value)
        if not isinstance(value, np.ndarray | np.generic) and array.dtype.kind in "fi":
            array = array.astype(f"{array.dtype.kind}4")
        return str(self.Const(name=name, value=array, dtype=array.dtype))

    def input(self, name: str, shape: list[int] | None, dtype: Any = np.float32) -> str:
        declared = {} if shape is None else {"shape": Shape(shape)}
        return str(self.Placeholder(name=name, dtype=dtypes.lookup(dtype), **declared))

    def function(self, arguments: int, body: Callable[..., list[str]]) -> FunctionName:
        """Add to the library what `body` builds from its arguments' names, and return a name for a call's attribute.

        `body` returns tensors, and "^node" for each node that must run. Each op's output is taken to be its only one.
        """
        function, start = self.graph.library.function.add(), len(self.graph.node)
        function.signature.name = f"function_{len(self.graph.library.function)}"
        names = [function.signature.input_arg.add(name=f"argument_{i}").name for i in range(arguments)]
        returned = body(*names)

        def inside(tensor: str) -> str:
            return tensor if tensor in names or tensor[0] == "^" else "{}:output:{}".format(*parse_tensor_name(tensor))

        for node in self.graph.node[start:]:
            node.input[:] = map(inside, list(node.input))
            function.node_def.append(node)
        del self.graph.node[start:]
        for position, tensor in enumerate(returned):
            if tensor[0] == "^":
                function.control_ret[tensor[1:]] = tensor[1:]
            else:
                function.ret[function.signature.output_arg.add(name=f"result_{position}").name] = inside(tensor)
        return FunctionName(function.signature.name)

    def save(self, path: str | os.PathLike[str]) -> Path:
        Path(path).write_bytes(self.graph.SerializeToString(deterministic=True))
        return Path(path)


def _set_shape(message: Any, shape: tuple[int, ...]) -> None:
    message.SetInParent()
    for size in shape:
        message.dim.add(size=size)


def _set_attr(attr: Any, value: Any) -> None:
    if isinstance(value, np.ndarray):
        dtype = dtypes.lookup(value.dtype)
        attr.tensor.dtype = dtype.code
        _set_shape(attr.tensor.tensor_shape, value.shape)
        if dtype.itemsize:
            attr.tensor.tensor_content = value.tobytes()
        else:
            attr.tensor.string_val.extend(value.reshape(-1).tolist())
    elif isinstance(value, Shape):
        _set_shape(attr.shape, value)
    elif isinstance(value, FunctionName):
        attr.func.name = value.name
    elif isinstance(value, list) and value and isinstance(value[0], FunctionName):
        for function in value:
            attr.list.func.add(name=function.name)
    elif isinstance(value, list | tuple):
        attr.list.i.extend(int(item) for item in value)
    elif isinstance(value, str):
        attr.s = value.encode()
    elif isinstance(value, bool):
        attr.b = value
    elif isinstance(value, int | np.integer):
        attr.i = value
    elif isinstance(value, float):
        attr.f = value
    else:
        attr.type = dtypes.lookup(value).code
