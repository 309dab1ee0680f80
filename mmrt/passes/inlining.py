"""Replacing calls by their functions' nodes, and If, Case and While by Switch, Merge and their kin.

One flat graph results, so a function's weights are constants like any others and its ops fuse with the caller's.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from mmrt import dtypes
from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.graph.function import Function
from mmrt.graph.node import FunctionName, Node, Ref
from mmrt.limits import MAX_DEPTH, MAX_NAME_BYTES, MAX_NODES, within
from mmrt.ops import registry

INSIDE = "|"  # joins the name of a call to those of its nodes.

_CALLS = ("PartitionedCall", "StatefulPartitionedCall")
_IFS = ("If", "StatelessIf")
_PLUMBING = 3  # about how many nodes are added round each function of a call, a branch or a loop, per input
_MENTION_BYTES = 100  # what Python needs to hold a name, beside its text


class _Size(NamedTuple):
    """Of a function with its calls expanded. A call's name is put before every mention of a node inside it."""

    nodes: int
    mentions: int
    name_bytes: int
    depth: int


def inline(nodes: Mapping[str, Node], library: Mapping[str, Function]) -> dict[str, Node]:
    """Return `nodes` with every call expanded. A call's own name still gives its results."""
    inliner, flat = _Inliner(library), {}
    size = inliner.size_of(nodes.values(), ())
    within(size.nodes, MAX_NODES, "its calls expand", "nodes")
    within(size.name_bytes, MAX_NAME_BYTES, "its calls expand", "of names and inputs")
    pending = list(reversed(list(nodes.values())))
    while pending:
        _refuse_tensor_attrs(node := pending.pop())
        if (expand := inliner.expander(node)) is None:
            flat[node.name] = node
        else:
            pending += reversed(expand(node))
    return flat


def _refuse_tensor_attrs(node: Node) -> None:
    """Of the built-in ops only Const has one, and every pass takes the other attributes for plain values."""
    for key, value in node.attrs.items():
        is_tensor = type(value[0] if type(value) is tuple and value else value) is np.ndarray
        if is_tensor and (node.op, key) != ("Const", "value") and getattr(registry.find(node.op), "family", None):
            raise InvalidArgumentError(f"{node} has a tensor for its attribute {key}")


def _called(node: Node, key: str) -> Any:
    found = node.attrs.get(key)
    if not all(isinstance(item, FunctionName) for item in (found if isinstance(found, tuple) and found else [found])):
        raise InvalidArgumentError(f"{node} needs its attribute {key} to name a function")
    return found


def _results(node: Node, refs: Iterable[Ref], types: Any, controls: Iterable[str]) -> Node:
    """Return what takes the place of `node`. Unlike IdentityN, `_Each` makes no result wait for the others."""
    refs = tuple(refs)
    return Node(node.name, "_Each" if refs else "NoOp", refs, {"T": types} if types else {}, tuple(controls))


class _Inliner:
    def __init__(self, library: Mapping[str, Function]) -> None:
        self.library = library
        self.sizes: dict[str, _Size] = {}

    def expander(self, node: Node) -> Callable[[Node], list[Node]] | None:
        if node.op in (*_IFS, "Case", "StatelessCase"):
            return self.branches
        if node.op in ("While", "StatelessWhile"):
            return self.loop
        return self.call if node.op in _CALLS or node.op in self.library else None

    def function(self, caller: Node, name: str) -> Function:
        if name not in self.library:
            raise InvalidArgumentError(f"{caller} calls {name!r}, which is not in the graph's library")
        return self.library[name]

    def size_of(self, nodes: Iterable[Node], callers: tuple[str, ...]) -> _Size:
        """Measure what the calls among `nodes` expand to, without expanding them."""
        count = mentions = name_bytes = depth = 0
        for node in nodes:
            if self.expander(node) is None:
                continue
            values = [item for value in node.attrs.values() for item in (value if type(value) is tuple else [value])]
            for name in [node.op] if node.op in self.library else [v.name for v in values if type(v) is FunctionName]:
                size, plumbing = self.function_size(node, name, callers), _PLUMBING * (len(node.inputs) + 1)
                count += size.nodes + plumbing
                mentions += size.mentions + plumbing
                name_bytes += size.name_bytes + (size.mentions + plumbing) * (len(node.name) + 1)
                depth = max(depth, size.depth)
        return _Size(count, mentions, name_bytes, depth)

    def function_size(self, caller: Node, name: str, callers: tuple[str, ...]) -> _Size:
        if name in callers:
            raise UnimplementedError(f"its function {name!r} calls itself, which is not handled")
        within(len(callers) + self.sizes.get(name, _Size(0, 0, 0, 1)).depth, MAX_DEPTH, "its calls nest", "deep")
        if name not in self.sizes:
            function = self.function(caller, name)
            body, calls = function.nodes.values(), self.size_of(function.nodes.values(), (*callers, name))
            names = [*function.nodes, *function.effects, *(name for name, _ in function.results)]
            names += [name for node in body for name in (*node.controls, *(name for name, _ in node.inputs))]
            self.sizes[name] = _Size(
                calls.nodes + len(body),
                calls.mentions + len(names),
                calls.name_bytes + sum(map(len, names)) + _MENTION_BYTES * len(names),
                calls.depth + 1,
            )
        return self.sizes[name]

    def call(self, node: Node) -> list[Node]:
        """Return the nodes that replace a call: its arguments, the body, the end of its effects, and its results."""
        name = _called(node, "f").name if node.op in _CALLS else node.op
        function, prefix = self.function(node, name), node.name + INSIDE
        if len(node.inputs) != len(function.arguments):
            raise InvalidArgumentError(
                f"{node} gives {len(node.inputs)} inputs to {name!r}, which takes another number"
            )
        entry = Node(prefix, "_Each" if node.inputs else "NoOp", node.inputs, {}, node.controls)
        arguments = {argument: position for position, argument in enumerate(function.arguments)}
        asked: dict[str, dict[str, int]] = {}  # of ops that are not built in, the outputs that are read

        def resolve(ref: Ref) -> Ref:
            if ref[0] in function.nodes:
                return prefix + ref[0], ref[1]
            owner, _, output = ref[0].partition(":")
            if owner in arguments:
                return entry.name, arguments[owner]
            producer = function.nodes[owner]
            starts = self.library[producer.op].ports if producer.op in self.library else registry.first_ports(producer)
            if starts is not None:
                port = registry.port_named(producer, starts, output, ref[1])
            else:
                ports = asked.setdefault(owner, {})
                port = ports.setdefault(f"{output}:{ref[1]}", len(ports))
            return prefix + owner, port

        def as_controls(names: Iterable[str]) -> list[str]:
            return [entry.name if name in arguments else prefix + name for name in names]

        inputs = {name: tuple(map(resolve, inner.inputs)) for name, inner in function.nodes.items()}
        results = list(map(resolve, function.results))
        body, effects = [entry], [entry.name, *as_controls(function.effects)]
        for name, inner in function.nodes.items():
            attrs = {**inner.attrs, registry.READ_BY_NAME: tuple(asked[name])} if name in asked else inner.attrs
            controls = as_controls(inner.controls) + ([] if inner.inputs else [entry.name])
            body.append(Node(prefix + name, inner.op, inputs[name], attrs, tuple(controls)))
            if not function.effects and registry.output_count(inner) == 0:  # before TensorFlow 1.14, none were listed
                effects.append(prefix + name)
        done = Node(f"{prefix}#done", "ControlTrigger", (), {}, tuple(effects))
        return [*body, done, _results(node, results, function.result_types, [entry.name, done.name])]

    def branches(self, node: Node) -> list[Node]:
        if not node.inputs:
            raise InvalidArgumentError(f"{node} has no condition")
        prefix, is_if = node.name + INSIDE, node.op in _IFS
        functions = (_called(node, "else_branch"), _called(node, "then_branch")) if is_if else _called(node, "branches")
        counts = {len(self.function(node, function.name).results) for function in functions}
        if len(counts) != 1:
            raise InvalidArgumentError(f"the branches of {node} give different numbers of results")
        attrs = {"num_outs": len(functions), "any_tensor": is_if}
        switch = Node(f"{prefix}switch", "_SwitchN", (node.inputs[0],) * 2, attrs, node.controls)
        made, calls, ends = [switch], [], []
        for index, function in enumerate(functions):
            taken = Node(f"{prefix}taken{index}", "Identity", ((switch.name, index),), {})
            calls.append(Node(f"{prefix}{index}", _CALLS[0], node.inputs[1:], {"f": function}, (taken.name,)))
            ends.append(Node(f"{prefix}end{index}", "Identity", ((taken.name, 0),), {}, (calls[-1].name,)))
            made += [taken, calls[-1], ends[-1]]
        done = Node(f"{prefix}done", "Merge", tuple((end.name, 0) for end in ends), {})
        merges = [
            Node(f"{prefix}merge{port}", "Merge", tuple((call.name, port) for call in calls), {})
            for port in range(counts.pop())
        ]
        results = _results(node, [(merge.name, 0) for merge in merges], node.attrs.get("Tout"), [done.name])
        return [*made, done, *merges, results]

    def loop(self, node: Node) -> list[Node]:
        prefix, count = node.name + INSIDE, len(node.inputs)
        test, step = _called(node, "cond"), _called(node, "body")
        if (len(self.function(node, test.name).results), len(self.function(node, step.name).results)) != (1, count):
            raise InvalidArgumentError(f"{node} needs a condition with one result, and a body with one per input")
        # One more variable, which never changes, carries the body's effects whichever of the others are needed.
        token = Node(f"{prefix}token", "Const", (), {"value": registry.TOKEN, "dtype": dtypes.BY_NAME["bool"]})
        entry = Node(prefix, "_Each", (*node.inputs, (token.name, 0)), {}, node.controls)

        def each(op: str, inputs: Callable[[int], tuple[Ref, ...]], **attrs: Any) -> list[Node]:
            return [Node(f"{prefix}{op}{i}", op, inputs(i), attrs) for i in range(count + 1)]

        enters = each("Enter", lambda i: ((entry.name, i),), frame_name=node.name)
        merges = each("Merge", lambda i: ((enters[i].name, 0), (f"{prefix}NextIteration{i}", 0)))
        carried = tuple((merge.name, 0) for merge in merges)
        cond = Node(f"{prefix}cond", _CALLS[0], carried[:-1], {"f": test}, (merges[-1].name,))
        going = Node(f"{prefix}going", "LoopCond", ((cond.name, 0),), {})
        switches = each("Switch", lambda i: (carried[i], (going.name, 0)), any_tensor=True)
        exits = each("Exit", lambda i: ((switches[i].name, 0),))
        taken = Node(f"{prefix}taken", "Identity", ((switches[-1].name, 1),), {})
        body = Node(f"{prefix}body", _CALLS[0], tuple((s.name, 1) for s in switches[:-1]), {"f": step}, (taken.name,))
        steps = each("NextIteration", lambda i: ((body.name, i),))[:-1]
        steps.append(Node(f"{prefix}NextIteration{count}", "NextIteration", ((taken.name, 0),), {}, (body.name,)))
        results = _results(node, [(end.name, 0) for end in exits[:-1]], node.attrs.get("T"), [exits[-1].name])
        return [token, entry, *enters, *merges, cond, going, *switches, *exits, taken, body, *steps, results]
