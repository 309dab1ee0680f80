"""The pass that turns Switch, Merge, Enter, Exit and NextIteration into predicates on ordinary nodes.

What remains of a branch is a `_Branch` per side and its Merges. What remains of a loop is a `_Loop`, a `_Carried`
for each variable that changes, and the NextIteration and Exit nodes.
"""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from mmrt.errors import InvalidArgumentError
from mmrt.graph.node import Node, Ref, is_back_edge, origin
from mmrt.ops import registry
from mmrt.ops.registry import require
from mmrt.passes.builder import NEVER, TOKEN, Deps, GraphBuilder


class ControlFlow:
    def __init__(self, builder: GraphBuilder, source: Mapping[str, Node], folds: bool) -> None:
        self.builder, self.source, self.folds = builder, source, folds
        self.branches: dict[tuple[Ref, Deps, int, bool], list[str]] = {}
        self.siblings: dict[str, list[str]] = {}  # from each branch to all that share its condition
        self.loops: dict[str, set[str]] = {}  # the control dependencies of each, as a whole
        self.unchanging: set[str] = set()  # NextIteration nodes that return what they were given
        self.repeating: set[Deps] = set()  # the control dependencies of those among them that were kept
        self.any_side: set[str] = set()  # the predicates that say only that some side of a Merge ran

    def visit(self, node: Node, inputs: list[Ref], deps: Deps) -> bool:
        """Take a node if it is one of control flow, and say whether it was. `inputs` are what its own have become."""
        if (visitor := _VISITORS.get(node.op)) is not None:
            visitor(self, node, inputs, deps)
        return visitor is not None

    def switch(self, node: Node, inputs: list[Ref], deps: Deps) -> None:
        from mmrt.ops.control import chosen

        require(len(inputs) == 2, "it needs two inputs")
        builder, (data, selector) = self.builder, inputs
        count, any_tensor = registry.output_count(node) or 0, bool(node.attrs.get("any_tensor"))
        builder.forward(node.name, [data] * count, deps)
        known = builder.constants.get(selector) if self.folds else None
        if known is not None and not known.ndim and known.dtype.kind in "bi":
            predicates = [{NEVER} if index != chosen(known, count, any_tensor) else set() for index in range(count)]
        else:
            before = builder.deps_of(node.inputs[1]) | self.loops_in(deps)
            if (key := (selector, before, count, any_tensor)) not in self.branches:
                names = self.branches[key] = self.add_branches(node.name, selector, before, count, any_tensor)
                self.siblings.update(dict.fromkeys(names, names))
            predicates = [{name} for name in self.branches[key]]
        for port, predicate in enumerate(predicates):
            builder.deps.setdefault((node.name, port), builder.deps[node.name] | predicate)

    def add_branches(self, owner: str, selector: Ref, deps: Deps, count: int, any_tensor: bool) -> list[str]:
        """Add a predicate for each of the `count` branches among which `selector` picks, and return their names."""
        names = [f"{owner}#branch{index}" for index in range(count)]
        for index, name in enumerate(names):
            attrs = {"index": index, "count": count, "any_tensor": any_tensor}
            self.builder.add(name, "_Branch", (selector,), attrs, deps)
        self.builder.predicates.update(names)
        return names

    def merge(self, node: Node, inputs: list[Ref], deps: Deps) -> None:
        if NEVER not in deps and any(is_back_edge(self.source[name]) for name, _ in node.inputs):
            return self.carry(node, inputs, deps)
        builder = self.builder
        sides = {i: builder.deps_of(ref) for i, ref in enumerate(node.inputs) if not is_back_edge(self.source[ref[0]])}
        sides = {i: own for i, own in sides.items() if NEVER not in own}  # by its position, the deps of each
        if not sides:
            return builder.forward(node.name, (), deps | {NEVER})
        effects = builder.inherited((), node.controls) - builder.predicates  # a Merge runs even if a control did not
        if len(sides) == 1:
            position, own = sides.popitem()
            builder.constants[index := (f"{node.name}#index", 0)] = np.array(position, np.int32)
            return builder.forward(node.name, (inputs[position], index), own | effects)
        predicates = [own & builder.predicates for own in sides.values()]
        shared = frozenset.intersection(*predicates)
        values = {i: builder.after(f"{node.name}#side{i}", inputs[i], own) for i, own in sides.items()}
        if len(sides) < len(inputs):  # the others keep their numbers
            nothing = builder.add(f"{node.name}#nothing", "_Pass", (), {}, shared)
            values = {i: values.get(i, nothing) for i in range(len(inputs))}
        after_effect = any(own - builder.predicates for own in sides.values())
        builder.add(node.name, "Merge", values.values(), {}, shared | effects, after_effect)
        if not self.one_always_holds({own - shared for own in predicates}):
            # The Merge's index is None if no side ran, and any other value picks the only branch.
            (name,) = self.add_branches(f"{node.name}#live", (node.name, 1), shared, 1, False)
            self.any_side.add(name)
            builder.deps[node.name] |= {name}
        return None

    def one_always_holds(self, sides: set[Deps]) -> bool:
        """Say whether one of these sets of predicates is empty, or they include every branch of some condition."""
        alone = [name for predicates in sides if len(predicates) == 1 for name in predicates]
        return not all(sides) or any(set(self.siblings.get(name, [NEVER])) <= set(alone) for name in alone[:2])

    def trigger(self, node: Node, inputs: list[Ref], deps: Deps) -> None:
        """Wait for the controls, on whichever branches they lie."""
        loops = self.loops_in(self.builder.inherited((), node.controls[:1]))
        self.builder.add(node.name, "NoOp", (), {}, (deps - self.builder.predicates) | loops)

    def enter(self, node: Node, inputs: list[Ref], deps: Deps) -> None:
        require(len(inputs) == 1, "it needs one input")
        loop = f"{node.attrs.get('frame_name')}#loop"
        self.loops.setdefault(loop, set()).update(deps)
        self.builder.predicates.add(loop)
        self.builder.forward(node.name, inputs, frozenset([loop]))

    def carry(self, node: Node, inputs: list[Ref], deps: Deps) -> None:
        """Take the Merge of a loop variable's first value with that from the round before."""
        require(len(inputs) == 2, "in a loop it needs two inputs")
        back = 1 if is_back_edge(self.source[node.inputs[1][0]]) else 0
        first, step = inputs[1 - back], node.inputs[back]
        self.loop_of(deps)  # raises unless there is one
        if self.returns_unchanged(node, self.source[step[0]]):
            self.unchanging.add(step[0])
            self.builder.forward(node.name, [first], deps)
        else:
            self.builder.add(node.name, "_Carried", (first, step), {}, deps)

    def returns_unchanged(self, merge: Node, step: Node) -> bool:
        """Say whether a variable of a loop is only passed round, as TensorFlow 2 passes weights."""
        name, port = origin(self.source, step.inputs[0]) if step.inputs else ("", 0)
        switch = self.source.get(name)
        if switch is None or switch.op not in ("Switch", "RefSwitch") or port != 1 or len(switch.inputs) != 2:
            return False
        is_loops = self.source[switch.inputs[1][0]].op == "LoopCond"
        return is_loops and origin(self.source, switch.inputs[0]) == (merge.name, 0)

    def next_iteration(self, node: Node, inputs: list[Ref], deps: Deps) -> None:
        if NEVER in deps:  # it gives None, which ends the loop
            self.builder.add(node.name, "NextIteration", (), {}, self.loops_in(deps))
        elif node.name not in self.unchanging:
            self.builder.add(node.name, "NextIteration", inputs, {}, deps)
        elif deps not in self.repeating:  # kept only for its effects, and to say that the loop goes on
            self.repeating.add(deps)
            self.builder.add(node.name, "NextIteration", (TOKEN,), {}, deps)
            self.loops[self.loop_of(deps)].add(node.name)

    def exit(self, node: Node, inputs: list[Ref], deps: Deps) -> None:
        require(len(inputs) == 1, "it needs one input")
        builder, loop = self.builder, self.loop_of(deps)
        from_outside = loop not in builder.deps.get(inputs[0][0], ()) or inputs[0] in builder.constants
        name = f"{node.name}#done" if from_outside else node.name
        builder.add(name, "Exit", [TOKEN] if from_outside else inputs, {}, deps)
        builder.deps[name] = frozenset(self.loops[loop] & builder.predicates | {name})
        if from_outside:
            builder.forward(node.name, inputs, builder.deps[name])

    def loops_in(self, deps: Deps) -> Deps:
        return frozenset(name for name in deps if name in self.loops)

    def loop_of(self, deps: Deps) -> str:
        loops = self.loops_in(deps)
        if len(loops) != 1:
            raise InvalidArgumentError(f"it must be in one loop, but its inputs come from {len(loops)}")
        return next(iter(loops))

    def finish(self) -> None:
        for name, deps in self.loops.items():
            self.builder.nodes[name] = Node(name, "_Loop", (), {}, tuple(sorted(deps)))


_VISITORS = {
    **dict.fromkeys(("Switch", "RefSwitch", "_SwitchN"), ControlFlow.switch),
    **dict.fromkeys(("Merge", "RefMerge"), ControlFlow.merge),
    **dict.fromkeys(("Enter", "RefEnter"), ControlFlow.enter),
    **dict.fromkeys(("Exit", "RefExit"), ControlFlow.exit),
    **dict.fromkeys(("NextIteration", "RefNextIteration"), ControlFlow.next_iteration),
    "ControlTrigger": ControlFlow.trigger,
}
