"""The pass that turns Switch, Merge, Enter, Exit and NextIteration into guards on ordinary nodes.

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
from mmrt.passes.builder import NEVER, TOKEN, Draft, Waits


class Flow:
    def __init__(self, draft: Draft, source: Mapping[str, Node], folding: bool) -> None:
        self.draft, self.source, self.folding = draft, source, folding
        self.branches: dict[tuple[Ref, Waits, int, bool], list[str]] = {}
        self.siblings: dict[str, list[str]] = {}  # from each branch to all that share its condition
        self.loops: dict[str, set[str]] = {}  # what each waits for, as a whole
        self.unchanging: set[str] = set()  # NextIteration nodes that return what they were given
        self.ticks: dict[Waits, str] = {}

    def visit(self, node: Node, inputs: list[Ref], waits: Waits) -> bool:
        """Take a node, what its inputs have become and what it waits for. Say whether it was one of control flow."""
        if (visitor := _VISITORS.get(node.op.removeprefix("Ref"))) is not None:
            visitor(self, node, inputs, waits)
        return visitor is not None

    def switch(self, node: Node, inputs: list[Ref], waits: Waits) -> None:
        from mmrt.ops.control import chosen

        require(len(inputs) == 2, "it needs two inputs")
        draft, (data, selector) = self.draft, inputs
        count, any_tensor = registry.output_count(node) or 0, bool(node.attrs.get("any_tensor"))
        draft.forward(node.name, [data] * count, waits)
        known = draft.constants.get(selector) if self.folding else None
        if known is not None and not known.ndim and known.dtype.kind in "bi":
            guards = [{NEVER} if index != chosen(known, count, any_tensor) else set() for index in range(count)]
        else:
            before = draft.waits_of(node.inputs[1]) | self.loops_in(waits)
            names = self.branches.setdefault((selector, before, count, any_tensor), [])
            for index in range(len(names), count):
                names.append(f"{node.name}#branch{index}")
                attrs = {"index": index, "count": count, "any_tensor": any_tensor}
                draft.add(names[-1], "_Branch", (selector,), attrs, before)
                draft.guards.add(names[-1])
                self.siblings[names[-1]] = names
            guards = [{name} for name in names]
        for port, guard in enumerate(guards):
            draft.waits.setdefault((node.name, port), draft.waits[node.name] | guard)

    def merge(self, node: Node, inputs: list[Ref], waits: Waits) -> None:
        if NEVER not in waits and any(is_back_edge(self.source[name]) for name, _ in node.inputs):
            return self.carry(node, inputs, waits)
        draft = self.draft
        sides = [
            (i, inputs[i], draft.waits_of(ref))
            for i, ref in enumerate(node.inputs)
            if not is_back_edge(self.source[ref[0]])
        ]
        sides = [side for side in sides if NEVER not in side[2]]
        if not sides:
            return draft.forward(node.name, (), waits | {NEVER})
        effects = draft.inherited((), node.controls) - draft.guards  # a Merge runs even if a control did not
        if len(sides) == 1:
            draft.constants[index := (f"{node.name}#index", 0)] = np.array(sides[0][0], np.int32)
            return draft.forward(node.name, (sides[0][1], index), sides[0][2] | effects)
        shared = frozenset.intersection(*(side[2] & draft.guards for side in sides))
        settled = {i: draft.settled(f"{node.name}#side{i}", ref, own) for i, ref, own in sides}
        if len(sides) < len(inputs):  # the others keep their numbers
            nothing = draft.add(f"{node.name}#nothing", "_Pass", (), {}, shared)
            settled = {i: settled.get(i, nothing) for i in range(len(inputs))}
        after_effect = any(own - draft.guards for _, _, own in sides)
        merged = draft.add(node.name, "Merge", settled.values(), {}, shared | effects, after_effect)
        extra = {(own & draft.guards) - shared for _, _, own in sides}
        alone = [name for guards in extra if len(guards) == 1 for name in guards]
        if all(extra) and not any(set(self.siblings.get(name, [NEVER])) <= set(alone) for name in alone[:2]):
            # Perhaps no side runs. The index is then None, and otherwise picks the only one of one branch.
            attrs = {"index": 0, "count": 1, "any_tensor": False}
            live = draft.add(f"{node.name}#live", "_Branch", ((merged[0], 1),), attrs, shared)[0]
            draft.guards.add(live)
            draft.waits[node.name] |= {live}
        return None

    def trigger(self, node: Node, inputs: list[Ref], waits: Waits) -> None:
        """Wait for the controls, on whichever branches they lie."""
        loops = self.loops_in(self.draft.inherited((), node.controls[:1]))
        self.draft.add(node.name, "NoOp", (), {}, (waits - self.draft.guards) | loops)

    def enter(self, node: Node, inputs: list[Ref], waits: Waits) -> None:
        require(len(inputs) == 1, "it needs one input")
        loop = f"{node.attrs.get('frame_name')}#loop"
        self.loops.setdefault(loop, set()).update(waits)
        self.draft.guards.add(loop)
        self.draft.forward(node.name, inputs, frozenset([loop]))

    def carry(self, node: Node, inputs: list[Ref], waits: Waits) -> None:
        require(len(inputs) == 2, "in a loop it needs two inputs")
        (first, _), (_, step) = sorted(
            zip(inputs, node.inputs, strict=True), key=lambda pair: is_back_edge(self.source[pair[1][0]])
        )
        self.loop_of(waits)
        if self.returns_unchanged(node, self.source[step[0]]):
            self.unchanging.add(step[0])
            self.draft.forward(node.name, [first], waits)
        else:
            self.draft.add(node.name, "_Carried", (first, step), {}, waits)

    def returns_unchanged(self, merge: Node, step: Node) -> bool:
        """Say whether a variable of a loop is only passed round, as TensorFlow 2 passes weights."""
        name, port = origin(self.source, step.inputs[0]) if step.inputs else ("", 0)
        switch = self.source.get(name)
        if switch is None or switch.op not in ("Switch", "RefSwitch") or port != 1 or len(switch.inputs) != 2:
            return False
        is_loops = self.source[switch.inputs[1][0]].op == "LoopCond"
        return is_loops and origin(self.source, switch.inputs[0]) == (merge.name, 0)

    def next_iteration(self, node: Node, inputs: list[Ref], waits: Waits) -> None:
        if NEVER in waits:  # it gives None, which ends the loop
            self.draft.add(node.name, "NextIteration", (), {}, self.loops_in(waits))
        elif node.name not in self.unchanging:
            self.draft.add(node.name, "NextIteration", inputs, {}, waits)
        elif waits not in self.ticks:  # kept only for its effects, and to say that the loop goes on
            self.ticks[waits] = self.draft.add(node.name, "NextIteration", (TOKEN,), {}, waits)[0]
            self.loops[self.loop_of(waits)].add(node.name)

    def exit(self, node: Node, inputs: list[Ref], waits: Waits) -> None:
        require(len(inputs) == 1, "it needs one input")
        draft, loop = self.draft, self.loop_of(waits)
        from_outside = loop not in draft.waits.get(inputs[0][0], ()) or inputs[0] in draft.constants
        name = f"{node.name}#done" if from_outside else node.name
        draft.add(name, "Exit", [TOKEN] if from_outside else inputs, {}, waits)
        draft.waits[name] = frozenset(self.loops[loop] & draft.guards | {name})
        if from_outside:
            draft.forward(node.name, inputs, draft.waits[name])

    def loops_in(self, waits: Waits) -> Waits:
        return frozenset(name for name in waits if name in self.loops)

    def loop_of(self, waits: Waits) -> str:
        loops = self.loops_in(waits)
        if len(loops) != 1:
            raise InvalidArgumentError(f"it must be in one loop, but its inputs come from {len(loops)}")
        return next(iter(loops))

    def finish(self) -> None:
        for name, waits in self.loops.items():
            self.draft.nodes[name] = Node(name, "_Loop", (), {}, tuple(sorted(waits)))


_VISITORS = {
    "Switch": Flow.switch,
    "_SwitchN": Flow.switch,
    "Merge": Flow.merge,
    "Enter": Flow.enter,
    "Exit": Flow.exit,
    "NextIteration": Flow.next_iteration,
    "ControlTrigger": Flow.trigger,
}
