"""The table of ops, and how a node's attributes reach the function that builds its kernel."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Container, Mapping, Sequence
from functools import cache, partial
from importlib import import_module
from inspect import Signature, signature
from itertools import accumulate
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np

from mmrt import dtypes
from mmrt.dtypes import DType
from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.graph.node import WRITTEN_AS, Node, Opaque

Compute = Callable[..., Any]  # takes the input arrays; returns an array, or a tuple of them
Factory = Callable[..., Compute]  # takes the attributes that it names
F = TypeVar("F", bound=Callable[..., Any])

# Each module of this package is a family. They are imported one by one until an op is found: first the one that a
# package has named for it, and then the most used. So a model pays only for the families that it needs.
HINTS: dict[str, str] = {}
_MOST_USED = ("movement", "indexing", "elementwise", "basic", "creation", "reductions", "linalg", "nn", "sliding")

# Attributes that no result depends on. Those that only state the dtypes of the inputs are ignored as well.
_INERT = frozenset(
    ("N", "use_cudnn_on_gpu", "use_locking", "grad_a", "grad_b", "grad_x", "grad_y", "debug_name", "allowed_devices")
)
# The ops that only mmrt's passes make. Every convolution, pool and matrix product becomes one of the canonical ones.
CANONICAL_OPS = frozenset(("_Convolution", "_TransposedConvolution", "_Pool", "_MatMul", "_Recurrence"))
OWN_OPS = CANONICAL_OPS | {"_Branch", "_Carried", "_Each", "_FullShape", "_Loop", "_Mask", "_Pass", "_UnlessNan"}
OWN_OPS |= {"_Gelu", "_Narrow", "_NarrowGather", "_NarrowProduct", "_Normalised", "_Rounded"}
_RESULT_TYPES = ("dtype", "Tparams", "T")
MAX_OUTPUTS = 1 << 20  # in one list of outputs
READ_BY_NAME = "#outputs"  # on a user's op in a function, the `name:index` of each output that is read
ABSENT = "#absent"  # on a user's op in an ONNX model, the positions of the inputs that are left out
ONNX = "onnx."  # starts the name of an op that TensorFlow lacks, and that ONNX's are translated into
TOKEN = np.broadcast_to(True, ())  # a value for what passes on only the fact that it ran
NOTHING = "nothing"  # what an op returns if it is run only for its effect


class OpDef(SimpleNamespace):
    """What the runtime knows about an op. `family` is the module that defines it, or None for a user's op."""

    factory: Factory
    pure: bool
    returns: str
    view_inputs: slice | None = None
    donated_input: int | None = None
    family: str | None = None


_OPS: dict[str, OpDef] = {}


def op(
    *names: str,
    pure: bool = True,
    returns: str = "",
    view_inputs: slice | None = None,
    donated_input: int | None = None,
) -> Callable[[F], F]:
    """Define a built-in op.

    pure: it has no state or effect, so it may be folded or dropped.
    returns: its outputs as TensorFlow declares them, each `name:type` or `name:type*count`, or else NOTHING. A type
        is a dtype, or the attribute that holds one or a list of them, and a count is an attribute. An only output
        needs no name, and its type defaults to `dtype` or `T`.
    view_inputs: it only moves the elements of these inputs, through calls that `compiler._codegen.Value` has as well.
    donated_input: it can use this input's memory. The executor passes `donate=True` when nobody else can see that.
    """
    caller = sys._getframe()
    while caller.f_globals is globals() and caller.f_back:
        caller = caller.f_back
    family = caller.f_globals["__name__"].rpartition(".")[2]
    traits = {"pure": pure, "returns": returns, "view_inputs": view_inputs, "donated_input": donated_input}

    def register(factory: F) -> F:
        for name in names:
            assert name not in _OPS or _OPS[name].family == family, f"{name} is defined twice"
            _OPS[name] = OpDef(factory=factory, family=family, **traits)
        return factory

    return register


def without_attributes(compute: Compute) -> Factory:
    return lambda: compute


class _PlainFactory:
    """The factory of an op whose kernel takes the attributes itself, as its keyword-only parameters."""

    def __init__(self, compute: Compute) -> None:
        self._compute = compute

    @property
    def __signature__(self) -> Signature:
        return Signature([p for p in signature(self._compute).parameters.values() if p.kind is p.KEYWORD_ONLY])

    def __call__(self, **attrs: Any) -> Compute:
        return partial(self._compute, **attrs) if attrs else self._compute


def plain_op(*names: str, **traits: Any) -> Callable[[F], F]:
    """As `op`, for one that has nothing to prepare: it decorates a function of the inputs and then the attributes."""

    def register(compute: F) -> F:
        op(*names, **traits)(_PlainFactory(compute))
        return compute

    return register


def plain(names: str, compute: Compute, returns: str = "", **traits: Any) -> None:
    """As `plain_op`, for a kernel that exists already and takes no attributes."""
    op(*names.split(), returns=returns, **traits)(without_attributes(compute))


def register_kernel(name: str, *, pure: bool = False, outputs: Sequence[str] = ()) -> Callable[[F], F]:
    """Add the op `name`. Decorate a function that takes a node's attributes as keywords and returns its kernel.

    The kernel takes the input arrays and returns an array, or a tuple of them. It is built once per node and
    Session, so it may keep state. A `pure` kernel promises to keep none, and may be folded. `outputs` names the
    op's outputs in order, which a function needs to tell several apart.
    """
    if not isinstance(name, str):
        raise InvalidArgumentError('register_kernel takes the name of the op: @mmrt.register_kernel("MyOp")')
    if (known := find(name)) is not None and known.family:
        raise InvalidArgumentError(f"{name} is built in, and cannot be replaced")

    def register(factory: F) -> F:
        _OPS[name] = OpDef(factory=factory, pure=pure, returns=" ".join(outputs))
        return factory

    return register


def pure_additions() -> list[str]:
    """Return the ops that `register_kernel` has added, and that may be folded."""
    return [name for name, definition in list(_OPS.items()) if definition.pure and not definition.family]


@cache
def _all_families() -> list[str]:
    return sorted(
        name[:-3] for name in os.listdir(os.path.dirname(__file__)) if name.endswith(".py") and name[0] != "_"
    )


def find(name: str) -> OpDef | None:
    if name not in _OPS:
        hinted = [HINTS[name]] if HINTS.get(name) in _all_families() else []
        for family in (*hinted, *_MOST_USED, *_all_families()):
            import_module(f"mmrt.ops.{family}")
            if name in _OPS:
                break
    return _OPS.get(name)


def builtin_ops() -> list[str]:
    """Return the ops of TensorFlow's that are built in."""
    find("")
    return sorted(name for name, op in _OPS.items() if op.family and name not in OWN_OPS and not name.startswith(ONNX))


def unrunnable(nodes: list[Node]) -> dict[str, str]:
    """Return each op among `nodes` that mmrt lacks, with the first node that uses it."""
    first_users: dict[str, str] = {}
    for node in nodes:
        first_users.setdefault(node.op, node.name)
    return lacking(first_users)


def lacking(ops: Mapping[str, str]) -> dict[str, str]:
    """Return the items of `ops` whose key is an op that is neither built in nor registered."""
    return {name: node for name, node in ops.items() if find(name) is None}


def describe_missing(missing: Mapping[str, str]) -> str:
    listed = ", ".join(f"{name} (node {node})" for name, node in missing.items())
    count, them = ("1 op", "it") if len(missing) == 1 else (f"{len(missing)} ops", "them")
    return f"{count} that mmrt lacks: {listed}. Feed a later tensor, or add {them} with mmrt.register_kernel."


_REQUIRED = object()


@cache
def _signature(function: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """Return the defaults of the attributes that `function` names, and whether it takes all others too."""
    parameters = signature(function).parameters.values()
    named = [p for p in parameters if p.kind in (p.KEYWORD_ONLY, p.POSITIONAL_OR_KEYWORD)]
    defaults = {p.name: _REQUIRED if p.default is p.empty else p.default for p in named}
    return defaults, any(p.kind is p.VAR_KEYWORD for p in parameters)


def is_inert(key: str, value: Any) -> bool:
    if isinstance(value, tuple):  # an empty list asks for nothing
        return all(isinstance(item, DType) for item in value)
    return key in _INERT or key == WRITTEN_AS or isinstance(value, DType)


def create_kernel(node: Node, **context: Any) -> Compute:
    """Build the kernel of `node`. A factory gets the items of `context` that it names, such as `env`."""
    definition = find(node.op)
    if definition is None:
        raise UnimplementedError(f"it needs {describe_missing({node.op: node.name})}")
    attrs = dict(node.attrs)
    read = [name.partition(":") for name in attrs.pop(READ_BY_NAME, ())]
    absent = attrs.pop(ABSENT, ())
    kernel = definition.factory(**bind(definition.factory, attrs, context))
    if absent:
        return partial(_with_nones, kernel, absent)
    if type(kernel) is np.ufunc and len(node.inputs) > kernel.nin:  # it would write its result into the next one
        raise InvalidArgumentError(f"it has {len(node.inputs)} inputs, but takes {kernel.nin}")
    if not read:
        return kernel
    names = first_ports(node) or {name: port for port, name in enumerate(definition.returns.split())}
    ports = [port_named(node, names or {"": 0}, name, int(index)) for name, _, index in read]

    def reordered(*inputs: Any) -> list[Any]:
        results = kernel(*inputs)
        results = results if isinstance(results, tuple | list) else [results]
        if not names and len(results) > 1:
            raise UnimplementedError("a function reads its outputs by name. Give register_kernel their names.")
        return [results[port] for port in ports]

    return reordered


def _with_nones(kernel: Compute, positions: Sequence[int], *given: Any) -> Any:
    inputs = list(given)
    for position in positions:
        inputs.insert(position, None)
    return kernel(*inputs)


class Rewrite:
    """The kernel of an op that is `op` with the attributes `attrs`. A pass may put a node of that op in its place."""

    def __init__(self, op: str, **attrs: Any) -> None:
        self.op, self.attrs = op, attrs
        self._kernel = create_kernel(Node(op, op, (), attrs))

    def __call__(self, *inputs: Any) -> Any:
        return self._kernel(*inputs)


def view_inputs(name: str) -> slice | None:
    return definition.view_inputs if (definition := find(name)) else None


def can_fold(name: str) -> bool:
    """Say whether an op's results depend on its inputs alone, and are arrays."""
    definition = find(name)
    return definition is not None and definition.pure and "variant" not in definition.returns


def bind(function: Callable[..., Any], attrs: Mapping[str, Any], context: Mapping[str, Any]) -> dict[str, Any]:
    """Return the keywords for `function`. An attribute that it does not name is an error, never ignored."""
    named, takes_all = _signature(function)
    arguments = {key: value for key, value in context.items() if key in named}
    for key, value in attrs.items():
        if isinstance(value, Opaque):
            raise UnimplementedError(f"its attribute {key} is {value}, which mmrt does not handle")
        if key in named or takes_all:
            if type(named.get(key)) is bool and not isinstance(value, int):  # anything would pass for true
                raise InvalidArgumentError(f"its attribute {key}={value!r} must be true or false")
            arguments.setdefault(key, _for_kernel(value))
        elif not is_inert(key, value):
            raise UnimplementedError(f"its attribute {key}={value!r} is not handled")
    if absent := [key for key, default in named.items() if default is _REQUIRED and key not in arguments]:
        raise InvalidArgumentError(f"it lacks the attribute {absent[0]}")
    return arguments


def _for_kernel(value: Any) -> Any:
    if isinstance(value, tuple) and value and isinstance(value[0], DType):
        return tuple(item.numpy for item in value)
    return value.numpy if isinstance(value, DType) else value


def _outputs(node: Node) -> list[tuple[str, Any, int]] | None:
    """Return the name, declared types and length of each of a node's lists of outputs, if its op is built in."""
    definition, attrs = find(node.op), node.attrs
    if definition is None or not definition.family:
        return None
    if not definition.returns:
        return [("", next((attrs[key] for key in _RESULT_TYPES if key in attrs), None), 1)]
    defaults, found = _signature(definition.factory)[0], []
    for declared in definition.returns.split() if definition.returns != NOTHING else ():
        name, _, kind = declared.rpartition(":")
        kind, _, counter = kind.partition("*")
        types = attrs.get(kind, defaults.get(kind, dtypes.BY_NAME.get(kind)))
        count = attrs.get(counter, defaults.get(counter)) if counter else 1
        if not (isinstance(count, int) and 0 <= count <= MAX_OUTPUTS):
            raise InvalidArgumentError(f"{node} needs {counter} to be a count of up to {MAX_OUTPUTS}")
        found.append((name, types, len(types) if isinstance(types, tuple) else count))
    return found


def first_ports(node: Node) -> dict[str, int] | None:
    """Return where each of a node's lists of outputs starts, if its op is built in. An only list has no name."""
    if (found := _outputs(node)) is None:
        return None
    return dict(zip((name for name, _, _ in found), accumulate((n for _, _, n in found), initial=0), strict=False))


def port_named(node: Node, starts: Mapping[str, int], name: str, index: int) -> int:
    """Return the number of the output that a function calls `name:index`."""
    if "" not in starts and name not in starts:
        raise InvalidArgumentError(f"{node} has no output named {name!r}")
    return starts.get(name, 0) + index


def output_dtype(node: Node, port: int) -> DType | None:
    """Return the dtype of one of a node's outputs, or None if the node does not tell."""
    found: Any = None
    if (lists := _outputs(node)) is None:
        found = next((node.attrs[k] for k in ("Tout", "output_types", "out_type", "dtype") if k in node.attrs), None)
    for _, types, count in lists or ():
        if port < count:
            found = types
            break
        port -= count
    if isinstance(found, tuple):
        found = found[port] if port < len(found) else None
    return None if found is None or found is _REQUIRED or isinstance(found, Opaque) else dtypes.lookup(found)


def output_count(node: Node) -> int | None:
    """Return how many outputs `node` has, or None for an op that is not built in."""
    if node.op in ("IdentityN", "ShapeN", "_Each"):
        return len(node.inputs)
    return None if (found := _outputs(node)) is None else sum([count for _, _, count in found])


def require(condition: object, problem: str) -> None:
    """Reject a node's inputs or attributes. The runtime adds the node's name."""
    if not condition:
        raise InvalidArgumentError(problem)


def check_choice(name: str, value: str, options: Container[str]) -> str:
    """Return an attribute's value, if it is one of those that the op handles."""
    if value not in options:
        raise UnimplementedError(f"its attribute {name}={value!r} is not handled")
    return value
