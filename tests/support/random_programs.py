"""Seeded programs of nested branches, loops and calls, over three vectors and an integer.

A program runs on a backend, which computes it or builds a graph of it. Only the integer decides which way it goes, so
rounding never does.
"""

import numpy as np

WIDTH = 5


def program(rng, depth=3, effects=True):
    """Return a function from a backend and a state, which is [integer, vector, vector, vector], to the next state."""
    steps = [_statement(rng, depth, effects) for _ in range(rng.integers(1, 4))]

    def run(b, state):
        for step in steps:
            state = step(b, list(state))
        return list(state)

    return run


def _statement(rng, depth, effects):
    i, j, k, number = *map(int, rng.integers(1, 4, 3)), int(rng.integers(1, 7))
    weights = rng.standard_normal((WIDTH, WIDTH)).astype(np.float32) / 2
    kind = rng.choice(
        ["if", "case", "loop", "loop", "call", "mix"] if depth else ["mix", "count", "swap", "reset", "bump"]
    )
    inner = [program(rng, depth - 1, effects) for _ in range({"if": 2, "case": 3, "loop": 1, "call": 1}.get(kind, 0))]
    known = rng.random() < 0.25  # a condition that folding can decide

    def step(b, s):
        n = b.const(np.int32(number)) if known else s[0]
        if kind == "if":
            return b.cond(b.op("Less", n, np.int32(3)), *inner, s)
        if kind == "case":
            return b.case(b.op("Sub", n, np.int32(2)), inner, s)
        if kind == "loop":
            return b.repeat(b.op("FloorMod", n, np.int32(3)), inner[0], s)
        if kind == "call":
            return b.call(inner[0], s)
        if kind == "mix":
            s[i] = b.op("Tanh", b.op("AddV2", b.op("MatMul", s[j], weights), s[k]))
        elif kind == "swap":
            s[i], s[j] = s[j], s[i]
        elif kind == "reset":
            s[i] = b.const(weights[:1])
        elif kind == "bump" and effects:
            s[0] = b.bump(s[0], number)
        else:
            s[0] = b.op("FloorMod", b.op("AddV2", b.op("Mul", s[0], np.int32(3)), np.int32(number)), np.int32(7))
        return s

    return step


class Eager:
    """Computes a program. `bump` adds to `total`, as a graph's adds to a variable."""

    def __init__(self):
        self.total = 0

    def const(self, value):
        return value

    def op(self, name, *inputs):
        known = {"Less": "less", "Sub": "subtract", "FloorMod": "mod", "AddV2": "add", "Mul": "multiply"}
        return getattr(np, known.get(name, name.lower()))(*inputs)

    def bump(self, n, amount):
        self.total += amount
        return n

    def cond(self, test, then, otherwise, state):
        return (then if test else otherwise)(self, state)

    def case(self, index, branches, state):
        return branches[index if 0 <= index < len(branches) else -1](self, state)

    def repeat(self, count, body, state):
        for _ in range(count):
            state = body(self, state)
        return state

    def call(self, body, state):
        return body(self, state)


def first_state(rng):
    return [np.int32(rng.integers(7)), *rng.standard_normal((3, 1, WIDTH), np.float32)]
