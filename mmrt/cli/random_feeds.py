"""Making up the inputs that `mmrt bench` is not given."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence

import numpy as np

from mmrt.cli.target import Target
from mmrt.dtypes import Array
from mmrt.errors import InvalidArgumentError

_OPEN_SIZE = 64  # for one that an ONNX model leaves open, but for the batch: a sentence, or a small image's side


def random_feeds(target: Target, given: dict[str, Array], arguments: Mapping[str, str]) -> dict[str, Array]:
    """Return `given` and a value for each other input. `arguments` has the shapes of inputs, and named sizes.

    Sizes that have one name are equal, in every input. Floats lie between 0 and 1, and integers are 0 or 1.
    """
    shapes = {name: _parsed(text) for name, text in arguments.items()}
    named = _named_sizes(target, shapes | {name: given[name].shape for name in given if name in target.ports})
    rng, feeds = np.random.default_rng(0), dict(given)
    for name, (dtype, declared) in target.inputs.items():
        port = target.ports.get(name)
        if name in feeds or (port and port.is_optional):
            continue
        if name in shapes:
            shape = shapes[name]
        elif port and port.sizes is not None:
            shape = [_chosen(size, axis, named) for axis, size in enumerate(port.sizes)]
        elif declared is None or -1 in declared[1:]:
            raise InvalidArgumentError(f"the shape of {name} is open. Give --shape {name}=1,64 or --feed {name}=x.npy.")
        else:
            shape = [abs(size) for size in declared]
        if dtype is None or not dtype.itemsize:
            raise InvalidArgumentError(f"cannot make up a value of dtype {dtype}. Give --feed {name}=x.npy.")
        values = rng.random(shape, np.float32) * (1 if dtype.numpy.kind == "f" else 2)
        feeds[name] = np.asarray(values).astype(dtype.numpy)
    return feeds


def _parsed(shape: str) -> Sequence[int]:
    if not re.fullmatch(r"\W*(\d{1,9}([,x ]+|\W*$))*", shape, re.ASCII) or "-" in shape:
        raise InvalidArgumentError(f"{shape!r} is not a shape such as 1,224,224,3")
    return [int(size) for size in re.findall(r"\d+", shape)]


def _named_sizes(target: Target, shapes: Mapping[str, Sequence[int]]) -> dict[str, int]:
    """Return what these shapes, of inputs or of single sizes, settle of the sizes that the model names."""
    names = {size for port in target.ports.values() for size in port.sizes or () if isinstance(size, str)}
    named: dict[str, int] = {}
    for name, shape in shapes.items():
        if name in target.ports:
            pairs = zip(target.ports[name].sizes or (), shape, strict=False)
            named |= {size: number for size, number in pairs if isinstance(size, str)}
        elif name in names and len(shape) == 1:
            named[name] = shape[0]
        elif name not in target.inputs:
            sizes = f", nor one number for a size among {sorted(names)}" if names else ""
            raise InvalidArgumentError(f"{name} is not one of the inputs, which are {list(target.inputs)}{sizes}")
    return named


def _chosen(size: int | str | None, axis: int, named: dict[str, int]) -> int:
    default = _OPEN_SIZE if axis else 1
    return named.setdefault(size, default) if isinstance(size, str) else default if size is None else size
