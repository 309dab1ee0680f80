"""Translating a graph's nodes, each by its rule or by the body of its function, in the scope that names its tensors."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from mmrt import dtypes
from mmrt._proto import Message
from mmrt.errors import Error, InvalidArgumentError, UnimplementedError, blame
from mmrt.formats import narrow
from mmrt.frontends.onnx import rules, schemas
from mmrt.frontends.onnx.building import FLOAT32, Value, builder, emit
from mmrt.frontends.onnx.declarations import Declared, declared_by
from mmrt.frontends.onnx.interface import inputs_of
from mmrt.frontends.onnx.model import Model, dtype_of, initialisers, onnx, weight_name
from mmrt.frontends.onnx.structure import (
    STANDARD,
    FunctionKey,
    called_by,
    check_expansion,
    domain_of,
    in_order,
    without_repeated_constants,
)
from mmrt.graph.node import Opaque, Ref, Shape
from mmrt.limits import MAX_DEPTH, within
from mmrt.ops import registry

Values = MutableMapping[str, Value]

_KINDS = onnx.AttributeProto
_NUMBERS = (_KINDS.FLOAT, _KINDS.INT, _KINDS.FLOATS, _KINDS.INTS)
_NOTE = "__"  # starts the name of an attribute that is no part of its op


def translate_model(model: Model) -> Values:
    """Emit the model's nodes, and return each tensor of its main graph by name."""
    message, values = model.message, dict[str, Value]()
    functions = {(domain_of(each), each.name, each.overload): each for each in message.functions}
    check_expansion(message.graph.node, functions)
    scope = Scope(_Whole(model, functions), values, {"": schemas.NEWEST_OPSET} | _opsets(message))
    (required, overridable), placeholders = inputs_of(message), {}
    for given in required:
        with _working_on(f"its input {given.name!r}"), builder().on_behalf_of(given.name, "Input"):
            declared = declared_by(given.type)
            fed = placeholders[given.name] = _placeholder(declared)
            scope.define(given.name, _container_from(fed, declared) if declared.containers else fed)
    defaults = dict(initialisers(message.graph))
    for given in overridable:
        with _working_on(f"its input {given.name!r}"), builder().on_behalf_of(given.name, "Input"):
            scope.define(given.name, _with_default(declared_by(given.type), scope.constant(defaults[given.name])))
    scope.translate_graph(message.graph)
    return values | placeholders


def _placeholder(declared: Declared) -> Value:
    """An optional input that is not fed is absent."""
    dtype, shape = (dtypes.BY_NAME["variant"], None) if declared.containers else (declared.dtype, declared.shape)
    default = (emit("OptionalNone").ref,) if declared.containers[:1] == ("optional",) else ()
    op = "PlaceholderWithDefault" if default else "Placeholder"
    node = builder().add(op, default, {"dtype": dtype, "shape": shape}, is_built_in=False)
    return Value((node.name, 0), declared.dtype, declared.containers)


def _container_from(fed: Value, declared: Declared) -> Value:
    made = emit("onnx.FromPython", fed, containers=declared.containers, element_dtype=declared.dtype)
    return replace(fed, ref=made.ref)


def _with_default(declared: Declared, default: Value) -> Value:
    """It is a constant unless it is fed, so that weights which an exporter also lists as inputs lose no speed."""
    node = builder().add("Identity", (default.ref,), {})
    builder().may_be_any((node.name, 0), declared.shape)
    return Value((node.name, 0), default.dtype)


def _opsets(owner: Message) -> dict[str, int]:
    opsets = {domain_of(each): each.version for each in owner.opset_import}
    if opsets.get("", 0) > schemas.NEWEST_OPSET:
        raise UnimplementedError(
            f"it has opset {opsets['']}, and the installed onnx library ends at {schemas.NEWEST_OPSET}. Upgrade that."
        )
    return opsets


@contextmanager
def _working_on(culprit: str) -> Iterator[None]:
    """A malformed node may trip a rule in any way."""
    try:
        yield
    except (Error, ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise blame(error, culprit) from error


@dataclass
class _Whole:
    """What all the scopes of a model share.

    A missing op's output of undeclared type has its dtype guessed. `guesses` names that output for each tensor that is
    computed from it, and `guessed` does so for the node in hand.
    """

    model: Model
    functions: dict[FunctionKey, Message]
    guesses: dict[Ref, str] = field(default_factory=dict)
    guessed: str = ""

    def pass_guess_to(self, values: Iterable[Value]) -> None:
        if self.guessed:
            self.guesses |= {value.ref: self.guessed for value in values}


@dataclass
class Subgraph:
    """The value of a graph attribute. Calling it with its inputs emits its nodes, and returns its outputs."""

    message: Message
    scope: Scope

    def __call__(self, *inputs: Value) -> list[Value]:
        defaults = {name for name, _ in initialisers(self.message)}
        names = [given.name for given in self.message.input]
        if len(names) != len(inputs):
            names = [name for name in names if name not in defaults]
        if len(names) != len(inputs):
            raise InvalidArgumentError(f"its graph takes {len(names)} inputs, but is given {len(inputs)}")
        self.scope.whole.pass_guess_to(inputs)
        values = ChainMap(dict(zip(names, inputs, strict=True)), self.scope.values)
        return self.scope.deeper(values=values).translate_graph(self.message)

    def declared_inputs(self) -> list[Declared | None]:
        return [*map(_if_declared, self.message.input)]

    def declared_outputs(self) -> list[Declared | None]:
        return [*map(_if_declared, self.message.output)]


def _if_declared(described: Message) -> Declared | None:
    with suppress(InvalidArgumentError):
        return declared_by(described.type)
    return None


@dataclass
class Scope:
    """The tensors that a graph or a function's body can name.

    `attributes` are those of the call, which the body's own may refer to, each with the scope that it was written in.
    Errors name the caller of a body that `is_standard`, as the model's author never saw its nodes.
    """

    whole: _Whole
    values: Values
    opsets: Mapping[str, int]
    attributes: Mapping[str, tuple[Message, Scope]] = field(default_factory=dict)
    declarations: Mapping[str, Message] = field(default_factory=dict)
    absent: frozenset[str] = frozenset([""])  # the names of inputs that are left out
    is_standard: bool = False
    depth: int = 0

    def deeper(self, **changes: Any) -> Scope:
        within(self.depth + 1, MAX_DEPTH, "its graphs and functions nest", "deep")
        return replace(self, depth=self.depth + 1, **changes)

    def define(self, name: str, value: Value) -> None:
        if name in self._own():
            raise InvalidArgumentError(f"the tensor {name!r} is defined twice")
        self.values[name] = value

    def _own(self) -> Values:
        return self.values.maps[0] if isinstance(self.values, ChainMap) else self.values

    def named(self, name: str) -> Value:
        if name not in self.values:
            raise InvalidArgumentError(f"nothing gives the tensor {name!r}")
        return self.values[name]

    def translate_graph(self, graph: Message) -> list[Value]:
        self.declarations = {each.name: each.type for each in (*graph.value_info, *graph.output)}
        tensors, nodes = without_repeated_constants(graph)
        for name, tensor in tensors.items():
            with _working_on(f"its initialiser {name!r}"), builder().on_behalf_of(name, "Constant"):
                if name not in self._own():
                    self.values[name] = self.constant(tensor)
        self.translate_nodes(nodes)
        return [self.named(output.name) for output in graph.output]

    def constant(self, tensor: Message) -> Value:
        value = builder().add_constant(self.whole.model.array(tensor))
        packed = narrow.PACKED.get(onnx.TensorProto.DataType.Name(tensor.data_type))
        if packed is None or weight_name(tensor) is None:
            return value
        return emit(
            "onnx.UnpackBits", value, bits=packed.bits, shape=Shape(tensor.dims), dtype=dtype_of(tensor.data_type)
        )

    def translate_nodes(self, nodes: Sequence[Message]) -> None:
        for node in in_order(nodes):
            name = node.name or next(iter(node.output), "")
            with (
                nullcontext() if self.is_standard else _working_on(f"node {name!r:.200} ({node.op_type:.200})"),
                nullcontext() if self.is_standard else builder().on_behalf_of(name, node.op_type),
            ):
                self._translate_node(node)

    def _translate_node(self, node: Message) -> None:
        inputs = [None if name in self.absent else self.named(name) for name in node.input]
        taken, whole = {value.ref for value in inputs if value}, self.whole
        around = whole.guessed  # of the node whose graph or function this one is in
        whole.guessed = min((whole.guesses[ref] for ref in taken if ref in whole.guesses), default="")
        results = self._results(node, inputs)
        for position, name in enumerate(node.output):
            if not name:
                continue
            if position >= len(results) or (value := results[position]) is None:
                raise InvalidArgumentError(f"it has no output number {position}")
            if value.ref in taken:  # each name has a tensor of its own, so that feeding one does not feed another
                value = replace(value, ref=emit("Identity", value).ref)
            taken.add(value.ref)
            self.define(name, value)
            whole.pass_guess_to([value])
        whole.guessed = around or whole.guessed

    def _results(self, node: Message, inputs: list[Value | None]) -> Sequence[Value | None]:
        domain, attributes = domain_of(node), self._attributes_of(node)
        op, opset = f"{domain or STANDARD}::{node.op_type}", self.opsets.get(domain, 1)
        rule, schema = rules.find(op), schemas.schema_of(domain, node.op_type, opset)
        if schema is None and (local := self.whole.functions.get(called_by(node))):
            return self._call(local, inputs, attributes, is_standard=False)
        types: Mapping[str, Message] = {}
        if schema is not None:
            resolved = _resolved(node, inputs, attributes)
            try:
                types = schemas.checked_output_types(schema, resolved, inputs)
            except InvalidArgumentError:
                if not self.whole.guessed:
                    raise
                return self._unknown(f"{op} [{self.whole.guessed!r} has no declared type]", node, inputs, {}, types)
            defaults = {name: each for name, each in schemas.defaults_of(schema).items() if name not in attributes}
            attributes |= {name: (each, self) for name, each in defaults.items()}
        try:
            if rule is not None:
                values = {name: scope._value_of(each) for name, (each, scope) in attributes.items()}
                return rules.apply(rule, inputs, values, opset=opset, outputs=tuple(map(bool, node.output)))
            if schema is not None:
                _add_attributes(resolved, defaults)
                if body := schemas.function_of(schema, opset, resolved, inputs):
                    return self._call(body, inputs, attributes, is_standard=True)
        except UnimplementedError as error:  # listed with the ops that are missing, and refused if it is ever run
            return self._unknown(f"{op} [{error}]", node, inputs, {}, types)
        return self._unknown(
            op, node, inputs, {name: self._plain(each) for name, (each, _) in attributes.items()}, types
        )

    def _attributes_of(self, node: Message) -> dict[str, tuple[Message, Scope]]:
        """One that refers to an attribute which the call lacks is left out, as are the notes that tools leave."""
        found = {}
        for attribute in node.attribute:
            if attribute.name.startswith(_NOTE):
                continue
            if not attribute.ref_attr_name:
                found[attribute.name] = attribute, self
            elif attribute.ref_attr_name in self.attributes:
                found[attribute.name] = self.attributes[attribute.ref_attr_name]
        return found

    def _value_of(self, attribute: Message) -> Any:
        """Return an attribute as a rule takes it. A list is a tuple, and a tensor is the Value of a constant."""
        value = onnx.helper.get_attribute_value(attribute)
        return tuple(map(self._item, value)) if isinstance(value, list) else self._item(value)

    def _item(self, item: Any) -> Any:
        if isinstance(item, onnx.TensorProto | onnx.SparseTensorProto):
            return self.constant(getattr(item, "values", item))
        if isinstance(item, onnx.GraphProto):
            return Subgraph(item, self)
        if isinstance(item, onnx.TypeProto):
            return declared_by(item)
        return item.decode(errors="surrogateescape") if isinstance(item, bytes) else item

    def _plain(self, attribute: Message) -> Any:
        """Return an attribute as a user's kernel takes it."""
        if attribute.type == _KINDS.TENSOR:
            return self.whole.model.array(attribute.t)
        if attribute.type in (*_NUMBERS, _KINDS.STRING, _KINDS.STRINGS):
            return self._value_of(attribute)
        return Opaque(f"a {_KINDS.AttributeType.Name(attribute.type).lower()}")

    def _call(
        self,
        function: Message,
        inputs: list[Value | None],
        attributes: Mapping[str, tuple[Message, Scope]],
        is_standard: bool,
    ) -> list[Value | None]:
        if len(inputs) > len(function.input):
            raise InvalidArgumentError(f"it has {len(inputs)} inputs, but its function takes {len(function.input)}")
        values = {name: value for name, value in zip(function.input, inputs, strict=False) if value}
        scope = self.deeper(values=values, opsets={**self.opsets, **_opsets(function)}, is_standard=is_standard)
        scope.attributes = {each.name: (each, scope) for each in function.attribute_proto} | dict(attributes)
        scope.declarations = {each.name: each.type for each in function.value_info}
        scope.absent = frozenset(function.input) - values.keys() | {""}
        scope.translate_nodes(function.node)
        return [values.get(name) for name in function.output]

    def _unknown(
        self, op: str, node: Message, inputs: list[Value | None], attrs: dict[str, Any], types: Mapping[str, Message]
    ) -> list[Value]:
        """Emit an op that mmrt lacks, which `register_kernel` may add. Its kernel gets None for an absent input.

        An output whose type is not declared is taken to have the first input's, which each run checks.
        """
        absent = tuple([position for position, value in enumerate(inputs) if value is None])
        given = [value for value in inputs if value is not None]
        attrs |= {registry.ABSENT: absent} if absent else {}
        name = builder().add(op, tuple([value.ref for value in given]), attrs, is_built_in=False).name
        results = []
        for port, output in enumerate(node.output):
            try:
                dtype, containers, _ = declared_by(types.get(output) or self.declarations[output])
            except (KeyError, Error):
                self.whole.guessed = output
                dtype, containers = given[0].dtype if given else FLOAT32, ()
            value = builder().declare(Value((name, port), dtype, containers))
            results.append(value if containers else emit("onnx.EnsureDtype", value, dtype=dtype))
        return results


def _resolved(node: Message, inputs: list[Value | None], attributes: Mapping[str, tuple[Message, Scope]]) -> Message:
    """Return a node as the onnx library should see it, with nothing left that depends on its function's caller."""
    names = [name if value else "" for name, value in zip(node.input, inputs, strict=True)]
    resolved = onnx.NodeProto(op_type=node.op_type, domain=domain_of(node), input=names, output=node.output)
    _add_attributes(resolved, {name: attribute for name, (attribute, _) in attributes.items()})
    return resolved


def _add_attributes(node: Message, attributes: Mapping[str, Message]) -> None:
    for name, attribute in attributes.items():
        node.attribute.append(attribute)
        node.attribute[-1].name = name
