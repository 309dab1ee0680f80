"""What the targets that take graphs share: edits that keep a GraphDef parseable, and running whatever comes of them."""

import math
import os
import random
import re
import signal
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from google.protobuf.message import DecodeError

import mmrt
from mmrt import dtypes
from mmrt._ceiling import call_under
from mmrt._core import MAX_RANK
from mmrt._proto import Message
from mmrt.compiler import partition
from mmrt.errors import Error, ResourceExhaustedError
from mmrt.executor._executor import Program
from mmrt.formats.tensorflow.schema import GraphDef
from mmrt.formats.tensorflow.tensors import decode_dtype, decode_tensor
from mmrt.ops import printing, registry

MEMORY = 2 << 20  # the largest array that a graph may ask for, so that an honest job is a short one
EDGES = [-1, -2, 1 << 16, (1 << 20) - 1, 1 << 20, 2**31 - 1, -(2**31), 1 << 32, 1 << 40, 1 << 62, 2**63 - 1, -(2**63)]
SIZES = [0, 0, 1, 1, 2, 3, 4, 5, 7, 8, 15, 16, 17, 31, 33, 64, 65, 257, 1000]
FLOATS = [0.0, -0.0, 1.0, -1.0, 0.5, 1e-40, 1e-8, 1e9, 3e38, math.inf, -math.inf, math.nan]
KINDS = "i", "f", "b", "s", "type", "list", "shape", "tensor", "func", None
WORDS = b"", b"SAME", b"VALID", b"EXPLICIT", b"NHWC", b"NCHW", b"NDHWC", b"NCDHW", b"loop", b"\xff", b"ab,bc->ac"


class Editor(random.Random):
    """Makes a few random edits to the graph in a message."""

    def integer(self, near: int = 0) -> int:
        return self.choice(self.choice([SIZES, SIZES, EDGES, [min(abs(near), 1 << 40) + self.choice((-1, 1))]]))

    def edit(self, graph: Message, rewiring: float) -> None:
        """`rewiring` is the share of edits that change what reads what."""
        lists = [nodes for nodes in (graph.node, *(each.node_def for each in graph.library.function)) if nodes]
        for _ in range(self.choice((1, 1, 1, 2, 3)) if lists else 0):
            nodes = self.choice(lists)
            node = self.choice(nodes)
            if self.random() < rewiring:
                self.rewire(node, nodes, "" if nodes is lists[0] else "output:")
            elif self.random() < 0.2:
                self.resize(nodes)
            elif node.attr:
                key = "value" if "value" in node.attr else self.choice(sorted(node.attr))
                self.edit_attr(node, key)

    def rewire(self, node: Message, nodes: Message, output: str) -> None:
        other, inputs = self.choice(nodes), list(node.input)
        tensor = self.choice([f"{other.name}:{output}{self.choice((0, 0, 1, 2))}", f"^{other.name}", *other.input[:1]])
        at = self.randint(0, max(len(inputs) - 1, 0))
        match self.randrange(8):
            case 0 | 1 | 2:
                inputs[at : at + 1] = [tensor]
            case 3:
                inputs.append(tensor)
            case 4:
                del inputs[at : at + 1]
            case 5:
                self.shuffle(inputs)
            case 6:
                every = [*registry.builtin_ops(), *sorted(registry.OWN_OPS)]
                node.op = other.op if self.random() < 0.7 else self.choice(every)
            case 7 if other.attr and other is not node:
                key = self.choice(sorted(other.attr))
                node.attr[self.choice([key, *sorted(node.attr)])].CopyFrom(other.attr[key])
        node.input[:] = inputs

    def resize(self, nodes: Message) -> None:
        """Change one size wherever it occurs, so that shapes which matched still do."""
        attrs = [node.attr[key] for node in nodes for key in sorted(node.attr)]
        sizes = [dim.size for attr in attrs for dim in (*attr.shape.dim, *attr.tensor.tensor_shape.dim)]
        old = self.choice(sizes or [0])
        new = self.integer(old)
        for attr in attrs:
            self.reshape(attr.tensor, [new if dim.size == old else dim.size for dim in attr.tensor.tensor_shape.dim])
            for dim in attr.shape.dim:
                dim.size = new if dim.size == old else dim.size

    def edit_attr(self, node: Message, key: str) -> None:
        attr = node.attr[key]
        match attr.WhichOneof("value") if self.random() < 0.9 else self.choice(KINDS):
            case "i":
                attr.i = self.integer(attr.i)
            case "f":
                attr.f = self.choice(FLOATS)
            case "b":
                attr.b = not attr.b
            case "s":
                attr.s = self.choice(WORDS) if self.random() < 0.5 else self.edited_bytes(attr.s)
            case "type":
                attr.type = self.randrange(30)
            case "list":
                attr.list.i[:] = self.edited(attr.list.i)
            case "shape":
                set_sizes(attr.shape, self.edited(dim.size for dim in attr.shape.dim))
            case "tensor":
                attr.tensor.dtype = attr.tensor.dtype or "DT_INT32"
                self.edit_tensor(attr.tensor)
                if node.op == "Const" and key == "value":
                    node.attr["dtype"].type = attr.tensor.dtype
            case "func":
                attr.func.name = f"function_{self.randrange(9)}"
            case _:
                del node.attr[key]

    def edited(self, numbers: Any) -> list[int]:
        numbers = list(numbers)
        at = self.randrange(len(numbers) or 1)
        count = self.choice([1] * 12 + [0, 2, 2, 30]) if numbers else 1
        numbers[at : at + self.choice((1, 1, count))] = [self.integer(sum(numbers[at : at + 1]))] * count
        return numbers

    def edited_bytes(self, data: bytes) -> bytes:
        at, new = self.randint(0, len(data)), self.choice([self.randbytes(1), b"", b"\0" * 4, b"\xff" * 4, data[:9]])
        return data[:at] + new + data[at + self.choice((len(new), 0, 1)) :]

    def reshape(self, tensor: Message, shape: list[int]) -> None:
        if shape == [dim.size for dim in tensor.tensor_shape.dim]:
            return
        size, dtype = min(max(math.prod(shape), 0), 4096), dtypes.BY_CODE.get(tensor.dtype, dtypes.UINT8)
        tensor.tensor_content = (tensor.tensor_content * size)[: size * dtype.itemsize * (size < 4096)]
        del tensor.string_val[size:]
        set_sizes(tensor.tensor_shape, shape)

    def edit_tensor(self, tensor: Message) -> None:
        shape = [dim.size for dim in tensor.tensor_shape.dim]
        if self.random() < 0.3 or not 0 < math.prod(shape) <= 4096:
            least = [self.choice((0, 1, size, size, size, size)) for size in shape]
            return self.reshape(tensor, self.choice((least, self.edited(shape))))
        if tensor.string_val:
            at = self.randrange(len(tensor.string_val))
            tensor.string_val[at] = self.edited_bytes(tensor.string_val[at])
            return None
        with suppress(Error, ValueError, TypeError, AttributeError), np.errstate(all="ignore"):  # or an unknown dtype
            values = np.array(decode_tensor(tensor), decode_dtype(tensor.dtype).numpy)
            if self.random() < 0.1:
                values = values.real.astype(self.choice(["f2", "f4", "f8", "i1", "i4", "i8", "u1", "u8", "?", "c8"]))
            else:
                new = self.integer() if values.dtype.kind in "iub" else self.choice(FLOATS)
                values.flat[self.choice([self.randrange(values.size)] * 3 + [slice(None)])] = np.array(new)
            tensor.dtype, tensor.tensor_content = dtypes.lookup(values.dtype).code, values.tobytes()
        return None


def set_sizes(shape: Message, sizes: Sequence[int]) -> None:
    shape.SetInParent()
    del shape.dim[:]
    for size in sizes:
        shape.dim.add(size=size)


def parsed(data: bytes, kind: Any = GraphDef) -> Message | None:
    with suppress(DecodeError):
        return kind.FromString(data)
    return None


def edited(data: bytes, seed: int, rewiring: float) -> bytes | None:
    if (graph := parsed(data)) is None or not graph.node:
        return None
    Editor(seed).edit(graph, rewiring)
    return graph.SerializeToString(deterministic=True)


class _OutOfTime(BaseException):
    pass


@contextmanager
def for_at_most(seconds: float) -> Iterator[None]:
    """Leave the block once it has taken this much CPU."""

    def stop(*_: object) -> None:
        raise _OutOfTime

    before = signal.signal(signal.SIGVTALRM, stop)
    with suppress(_OutOfTime):
        try:
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
            yield
        finally:
            signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    signal.signal(signal.SIGVTALRM, before)


def _small_program(*arguments: Any) -> Program:
    if (program := Program(*arguments)).arena_bytes > 4 * MEMORY:
        raise ResourceExhaustedError("its arena is too large")
    return program


def on_a_small_machine(work: Callable[[], Any], **environment: str) -> Any:
    with (
        warnings.catch_warnings(),
        mock.patch.dict(os.environ, environment),
        mock.patch.object(partition, "Program", _small_program),
        mock.patch.object(registry, "MAX_OUTPUTS", 1000),
        mock.patch.object(printing, "_write", lambda stream, text: None),
    ):
        warnings.simplefilter("ignore")
        return call_under(MEMORY, work)


def example(dtype: Any, shape: Any, seed: int = 0) -> np.ndarray:
    """Return small numbers of a declared dtype and shape."""
    sizes = [size if size >= 0 else 2 for size in shape or ()]
    if len(sizes) > MAX_RANK or 8 * math.prod(filter(None, sizes)) > MEMORY:
        raise ResourceExhaustedError("no such feed can be made")
    if dtype is dtypes.STRING:
        return np.full(sizes, b"1", object)
    numbers = np.random.default_rng(seed).integers(-8, 9, sizes)
    return np.asarray(numbers / 4 if dtype is dtypes.FLOAT32 else abs(numbers) % 3).astype(
        dtype.numpy if dtype and dtype.itemsize else np.float32
    )


def use(source: Any, inner: Sequence[str] = (), may_loop: bool = False) -> None:
    """Open a model, and ask for its outputs, its signatures and the tensors `inner`, which are also fed."""
    with mmrt.Session(source, 1) as session:
        feeds = {name: example(*declared) for name, declared in session.inputs.items()}
        requests = [(name, feeds) for name in (*session.outputs[:6], *inner)]
        requests += [(session.outputs[:1], feeds | {name: 1}) for name in inner]
        for fetches, given in requests:
            with _named_errors():
                call = session.make_callable(fetches, given)
                with for_at_most(0.05) if may_loop else nullcontext():  # an endless loop need only heed signals
                    call(*given.values())
        for signature in session.signatures.values():
            with _named_errors():
                signature(**{key: example(*declared) for key, declared in signature.inputs.items()})


@contextmanager
def _named_errors() -> Iterator[None]:
    """A tensor on a branch that was not taken is None, which is no word for a user."""
    try:
        yield
    except Error as error:
        assert not re.search("'NoneType' (object|and)|and 'NoneType'|a NoneType", str(error))


def use_converted(source: Path, folder: Path, inner: Sequence[str] = (), may_loop: bool = False) -> None:
    mmrt.convert(source, folder / "converted.mmrt", min_bytes=16)
    use(folder / "converted.mmrt", inner, may_loop)
