"""Emitting branches and loops, as the functional If and While that `passes.inlining` expands.

Their bodies are Python functions that emit nodes. A tensor that one reads from outside becomes an argument of its
Function, which the passes see through, so a weight stays a constant.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar, copy_context
from dataclasses import replace
from typing import NamedTuple

from mmrt.frontends.onnx.building import Value, builder
from mmrt.graph.function import Function
from mmrt.graph.node import FunctionName, Node, Ref, Shape
from mmrt.ops.registry import require

Ranks = list[int | None]

# While a body is emitted again, the loops inside it assume no ranks, or each level of them would double the work.
_IS_RETRY = ContextVar("is_retry", default=False)


class _Body(NamedTuple):
    nodes: dict[str, Node]
    parameters: list[Ref]
    results: list[Value]

    def captured(self) -> list[Ref]:
        """Return the tensors that it reads from outside."""
        read = [*(ref for node in self.nodes.values() for ref in node.inputs), *(value.ref for value in self.results)]
        parameters = set(self.parameters)
        return [ref for ref in read if ref[0] not in self.nodes and ref not in parameters]


def branch(condition: Value, if_true: Callable[[], list[Value]], if_false: Callable[[], list[Value]]) -> list[Value]:
    """Return the results of one of two bodies. `condition` is a scalar."""
    first, second = _traced(if_true, [], []), _traced(if_false, [], [])
    _check_alike(first.results, second.results, "its branches give")
    captured = list(dict.fromkeys(first.captured() + second.captured()))
    attrs = {"then_branch": _defined(first, captured), "else_branch": _defined(second, captured)}
    attrs |= {"Tout": tuple([value.node_dtype for value in first.results])}  # type: ignore[dict-item]
    node = builder().add("If", (condition.ref, *captured), attrs)
    return _results(node, first.results, _agreed(_ranks(first.results), _ranks(second.results)))


def repeat(goes_on: Callable[..., Value], step: Callable[..., list[Value]], initial: list[Value]) -> list[Value]:
    """Replace the variables by `step(*variables)` while the scalar `goes_on(*variables)` is true, and return them.

    A variable is first assumed to keep its rank. The body is emitted again for those that turn out not to, and if
    that is not enough, once more with no rank assumed.
    """
    ranks: Ranks = [None] * len(initial) if _IS_RETRY.get() else _ranks(initial)
    functions = builder().functions
    known_functions, body = len(functions), _traced(step, initial, ranks)
    _check_alike(initial, body.results, "its variables enter and leave a round as")
    for is_last in (False, True):
        if (kept := _agreed(ranks, _ranks(body.results))) != ranks:
            while len(functions) > known_functions:  # those of the body that is dropped
                functions.popitem()
            ranks, retrying = [None] * len(ranks) if is_last else kept, copy_context()
            retrying.run(_IS_RETRY.set, True)
            body = retrying.run(_traced, step, initial, ranks)
    test = _traced(lambda *variables: [goes_on(*variables)], initial, ranks)
    captured = list(dict.fromkeys(test.captured() + body.captured()))
    attrs = {"cond": _defined(test, captured), "body": _defined(body, captured, passed_on=captured)}
    attrs |= {"T": tuple([value.node_dtype for value in initial])}  # type: ignore[dict-item]
    return _results(builder().add("While", (*(value.ref for value in initial), *captured), attrs), initial, ranks)


def _traced(emit_body: Callable[..., list[Value]], like: Sequence[Value], ranks: Ranks) -> _Body:
    """Emit a body on parameters that have these ranks, and the types of `like`."""
    with builder().in_new_body():  # which is dropped, as a parameter needs no node
        parameters = []
        for value, rank in zip(like, ranks, strict=True):
            node = builder().add("Placeholder", (), {"dtype": value.node_dtype, "shape": _open_shape(rank)})
            parameters.append(replace(value, ref=(node.name, 0)))
    with builder().in_new_body() as nodes:
        return _Body(nodes, [value.ref for value in parameters], emit_body(*parameters))


def _defined(body: _Body, captured: list[Ref], passed_on: Sequence[Ref] = ()) -> FunctionName:
    """Add a Function that takes a body's parameters and then `captured`, and returns its results and `passed_on`."""
    arguments = {ref: (f"#argument{position}", 0) for position, ref in enumerate(body.parameters + captured)}

    def renamed(refs: Sequence[Ref]) -> tuple[Ref, ...]:
        return tuple([arguments.get(ref, ref) for ref in refs])

    nodes = {name: Node(name, node.op, renamed(node.inputs), node.attrs) for name, node in body.nodes.items()}
    results = renamed([*(value.ref for value in body.results), *passed_on])
    functions = builder().functions
    name = f"#function{len(functions)}"
    functions[name] = Function(tuple([argument for argument, _ in arguments.values()]), nodes, results, {}, (), ())
    return FunctionName(name)


def _results(node: Node, like: list[Value], ranks: Ranks) -> list[Value]:
    results = []
    for port, (value, rank) in enumerate(zip(like, ranks, strict=True)):
        ref = builder().add("Identity", ((node.name, port),), {}).name, 0
        builder().may_be_any(ref, _open_shape(rank))
        results.append(replace(value, ref=ref))
    return results


def _check_alike(first: list[Value], second: list[Value], problem: str) -> None:
    require(len(first) == len(second), f"{problem} {len(first)} and {len(second)} values")
    for a, b in zip(first, second, strict=True):
        require(a.type_name == b.type_name, f"{problem} {a.type_name} and {b.type_name}")


def _ranks(values: Sequence[Value]) -> Ranks:
    return [None if value.containers else value.rank for value in values]


def _agreed(first: Ranks, second: Ranks) -> Ranks:
    return [a if a == b else None for a, b in zip(first, second, strict=True)]


def _open_shape(rank: int | None) -> Shape | None:
    return None if rank is None else Shape([-1] * rank)
