"""The pass that reads variables where their values are used, and makes constants of those that nothing writes."""

from __future__ import annotations

from collections.abc import Container, Iterable

import numpy as np

from mmrt.graph.node import Node, Ref
from mmrt.passes.builder import Deps, GraphBuilder

Key = tuple[str, str]  # a variable's container and shared name

VARIABLES = frozenset(("Variable", "VariableV2", "VarHandleOp"))
_SCATTERS = ("Update", "Add", "Sub", "Mul", "Div", "Min", "Max", "NdUpdate", "NdAdd", "NdSub", "NdMin", "NdMax")
UPDATES = frozenset(("Assign", "AssignAdd", "AssignSub", "StridedSliceAssign", *(f"Scatter{s}" for s in _SCATTERS)))
_GIVE_REFERENCES = UPDATES | {"Variable", "VariableV2", "RefMerge", "RefExit"}  # the output is the variable itself
_PASS_REFERENCES = frozenset(("RefSwitch", "RefEnter", "RefExit", "RefNextIteration", "RefIdentity"))
_TAKE_REFERENCES = UPDATES | _PASS_REFERENCES | {"IsVariableInitialized", "CountUpTo"}  # as their first input
_ASK_INITIALIZED = frozenset(("IsVariableInitialized", "VarIsInitializedOp"))
READERS = _ASK_INITIALIZED | {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape"}


def key_of(variable: Node) -> Key:
    return str(variable.attrs.get("container", "")), str(variable.attrs.get("shared_name") or variable.name)


def restored(nodes: Iterable[Node]) -> set[Key]:
    """Return the variables among `nodes` that start from a checkpoint's value."""
    return {key_of(node) for node in nodes if node.op in VARIABLES and "initial" in node.attrs}


class Variables:
    """A restored variable is taken for a constant unless it is among `written`.

    If its node is still needed after that, something may write it, and the passes must start again.
    """

    def __init__(self, builder: GraphBuilder, written: Container[Key]) -> None:
        self.builder, self.written = builder, written
        self.references: set[Ref] = set()
        self.values: dict[Ref, Ref] = {}

    def note(self, node: Node) -> None:
        """Remember whether `node` gives a variable itself, and its value if that never changes."""
        if node.op in _GIVE_REFERENCES:
            self.references.add((node.name, 0))
        if node.op in VARIABLES and "initial" in node.attrs and key_of(node) not in self.written:
            self.values[node.name, 0] = value = f"{node.name}#initial", 0
            self.builder.constants[value] = node.attrs["initial"]

    def read(self, name: str, ref: Ref, deps: Deps) -> tuple[Ref, Deps]:
        """Return the value of `ref` at the moment when all of `deps` are done, and the deps of that value."""
        if ref not in self.references:
            return ref, deps
        if ref in self.values:
            return self.values[ref], deps
        value = self.builder.add(name, "ReadVariableOp", (ref,), {}, deps, True)
        return value, self.builder.deps_of(value)

    def with_reads(self, node: Node, inputs: list[Ref], deps: Deps) -> Deps:
        """Replace each of `inputs` that is a variable, where `node` uses its value. Return the new `deps`."""
        if node.op == "RefMerge":
            return deps
        for position in range(1 if node.op in _TAKE_REFERENCES else 0, len(inputs)):
            inputs[position], deps = self.read(f"{node.name}#read{position}", inputs[position], deps)
        return deps

    def bypass(self, node: Node, inputs: list[Ref], deps: Deps) -> bool:
        """Point a reader of a constant variable at its value. Say whether that leaves nothing for it to do."""
        builder = self.builder
        if node.op == "DisableCopyOnRead":  # a hint to TensorFlow's allocator
            builder.add(node.name, "NoOp", (), {}, deps)
            return True
        if node.op not in READERS or not inputs or inputs[0] not in self.values:
            return False
        inputs[0] = self.values[inputs[0]]
        if node.op in _ASK_INITIALIZED:
            builder.constants[answer := (f"{node.name}#value", 0)] = np.array(True)
            builder.forward(node.name, [answer], deps)
        elif node.op == "ReadVariableOp":
            builder.forward(node.name, inputs[:1], deps)
        return node.name in builder.deps
