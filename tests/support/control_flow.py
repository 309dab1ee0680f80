"""Builds branches, loops and calls as TensorFlow 1 and 2 do."""


def ports(node, count):
    return [f"{node}:{port}" for port in range(count)]


class Functional:
    """Builds a program as TensorFlow 2 does. The variable's handle is passed along after the state."""

    def __init__(self, g, handle):
        self.g, self.handle, self.effects, self.const = g, handle, [], g.const

    def op(self, name, *inputs):
        return getattr(self.g, name)(*inputs)

    def effect(self, node):
        self.effects.append(f"^{node}")
        return node

    def bump(self, n, amount):
        self.effect(self.g.AssignAddVariableOp(self.handle, amount))
        return n

    def function(self, body):
        def build(*arguments):
            inner = Functional(self.g, arguments[4])
            return body(inner, arguments[:4]) + inner.effects

        return self.g.function(5, build)

    def cond(self, test, then, otherwise, state):
        branches = {"then_branch": self.function(then), "else_branch": self.function(otherwise)}
        return ports(self.effect(self.g.If(test, *state, self.handle, **branches)), 4)

    def case(self, index, branches, state):
        functions = [self.function(branch) for branch in branches]
        return ports(self.effect(self.g.Case(index, *state, self.handle, branches=functions)), 4)

    def call(self, body, state):
        return ports(self.effect(self.g.StatefulPartitionedCall(*state, self.handle, f=self.function(body))), 4)

    def repeat(self, count, body, state):
        def step(*arguments):
            inner = Functional(self.g, arguments[4])
            return [*body(inner, arguments[:4]), arguments[4], self.g.Sub(arguments[5], 1), *inner.effects]

        test = self.g.function(6, lambda *arguments: [arguments[5]])  # any tensor can be a condition
        return ports(self.effect(self.g.While(*state, self.handle, count, cond=test, body=self.g.function(6, step))), 4)


def loop_v1(g, first, test, body, frame="loop"):
    """Build a loop as TensorFlow 1 does, and return its Exits."""
    start = len(g.graph.node)
    merges = [g.Merge(g.Enter(x, frame_name=frame), f"{frame}/next{start}_{i}") for i, x in enumerate(first)]
    going = g.LoopCond(test(*merges))
    switches = [g.Switch(merge, going) for merge in merges]
    for i, x in enumerate(body(*(g.Identity(f"{switch}:1") for switch in switches))):
        g.NextIteration(x, name=f"{frame}/next{start}_{i}")
    return [g.Exit(switch) for switch in switches]


def counting_to(g, limit):
    limit = g.Enter(limit, frame_name="loop", is_constant=True)
    return lambda i, *rest: g.Less(i, limit)
