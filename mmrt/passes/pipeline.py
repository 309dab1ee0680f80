"""The passes that prepare a graph: everything that can be done before any input is known."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from functools import partial
from typing import Any
from weakref import proxy

import numpy as np

from mmrt.errors import Error, InvalidArgumentError, NotFoundError, blame
from mmrt.graph.model import PLACEHOLDERS, Graph, fed_name
from mmrt.graph.node import PASS_THROUGH, TARGET, WRITTEN_AS, Node, Ref, Shape, is_back_edge, ordered, tensor_name
from mmrt.limits import MAX_BRANCH_DEPTH, MAX_TENSORS, within
from mmrt.ops import registry
from mmrt.passes.builder import NEVER, NO_DEPS, Deps, GraphBuilder
from mmrt.passes.control_flow import ControlFlow
from mmrt.passes.folding import Folding, Keep, constant_ref
from mmrt.passes.inference import Dtypes, infer_types
from mmrt.passes.masks import Masks
from mmrt.passes.quantised import split_quantised
from mmrt.passes.simplifying import Simplifier
from mmrt.passes.splitting import split
from mmrt.passes.subsampling import subsample
from mmrt.passes.transposes import sink_transposes
from mmrt.passes.variables import VARIABLES, Key, Variables
from mmrt.passes.widening import Widening
from mmrt.storage.filesystem import FileSystem

_SEE_DEAD_INPUTS = frozenset(("Merge", "RefMerge", "NextIteration", "RefNextIteration", "ControlTrigger"))


def _output_counts(nodes: Iterable[Node]) -> dict[str, int | None]:
    counts = {node.name: registry.output_count(node) for node in nodes}
    within(sum(filter(None, counts.values())), MAX_TENSORS, "its nodes' outputs are", "tensors")
    return counts


def sinks(nodes: Mapping[str, Node], among: Container[str]) -> list[Ref]:
    """Return, of the nodes `among`, the outputs that none of `nodes` reads, and those that only have effects."""
    used = {name for node in nodes.values() for name, _ in node.inputs}
    used.update(name for node in nodes.values() for name in node.controls)
    counts = _output_counts(node for name, node in nodes.items() if name not in used and name in among)
    return [(name, port) for name, n in counts.items() for port in ([TARGET] if n == 0 else range(n or 1))]


def check_port(node: Node, port: int) -> None:
    if port > 0 and (count := registry.output_count(node)) is not None and port >= count:
        raise NotFoundError(f"there is no tensor {node.name}:{port}: {node} has {count} output{'s' * (count != 1)}")


class Passes:
    """Sees each node of `source` once, after its inputs, and adds what is left of it to a builder.

    ImmutableConst nodes read from `files`, and `keep` finds a home for each constant that folding makes. The result
    shares constants and layouts with `earlier`, a graph prepared from the same source. A restored variable is taken for
    a constant unless it is among `written`.
    """

    def __init__(
        self,
        source: Mapping[str, Node],
        files: FileSystem,
        keep: Keep | None = None,
        earlier: Graph | None = None,
        written: Container[Key] = (),
    ) -> None:
        self.source, self.files = source, files
        self.earlier = earlier or Graph({}, {}, {}, {}, [], {})
        self.builder, self.source_dtypes = GraphBuilder(), Dtypes(source, {})
        self.folding = Folding(self.builder, keep, self.earlier.constants)
        self.flow = ControlFlow(self.builder, source, self.folding.enabled)
        self.masks = Masks(self.builder, self.folding)
        self.simplifier = Simplifier(self.builder, self.folding)
        self.widening = Widening(self.folding, partial(Passes.visit_op, proxy(self)))  # a cycle would pin the file
        self.variables = Variables(self.builder, written)

    def prepare(
        self,
        fetches: list[Ref],
        feeds: Mapping[Ref, Shape | None] | None = None,
        feedable: Iterable[Ref] = (),
        inputs: Iterable[Ref] = (),
        optional: bool = False,
    ) -> Graph:
        """Return what `fetches` need when `feeds`, of these shapes, are given, and when `feedable` may be.

        The placeholders `inputs` come first, and stay even if nothing reads them. With `optional`, a fetch that lies
        inside a branch or a loop is left out.
        """
        feeds = feeds or {}
        for ref, shape in feeds.items():
            self.add_feed(ref, (), shape)
        feedable_of: dict[str, list[Ref]] = {}
        for ref in sorted(set(feedable)):
            feedable_of.setdefault(ref[0], []).append(ref)
        needed = ordered(self.source, [ref[0] for ref in (*inputs, *fetches) if ref not in feeds], feeds)
        _output_counts(needed)
        with np.errstate(all="ignore"):
            for node in needed:
                try:
                    self.visit(node)
                except Error as error:
                    raise blame(error, str(node)) from None
                for ref in feedable_of.get(node.name, ()):
                    if node.op not in PLACEHOLDERS and not self.predicates_of(ref):
                        self.add_feed(ref, (self.fetched(ref),))
        self.flow.finish()
        if optional:
            fetches = [ref for ref in fetches if self.predicates_of(ref) <= self.flow.any_side]
        return self.finish(fetches)

    def predicates_of(self, ref: Ref) -> Deps:
        return self.builder.deps_of(ref) & self.builder.predicates

    def add_feed(self, ref: Ref, default: tuple[Ref, ...], shape: Shape | None = None) -> None:
        node = self.source[ref[0]]
        shape = node.attrs.get("shape") if node.op in PLACEHOLDERS else shape
        attrs = {"dtype": self.source_dtypes.of(ref), "shape": shape}
        op = "PlaceholderWithDefault" if default else "Placeholder"
        self.builder.aliases[ref] = self.builder.add(fed_name(ref), op, default, attrs, NO_DEPS)
        self.builder.deps[ref] = NO_DEPS

    def visit(self, node: Node) -> None:
        builder = self.builder
        is_translated = node.op in registry.CANONICAL_OPS and WRITTEN_AS in node.attrs
        if node.op in registry.OWN_OPS and node.op != "_Each" and not is_translated:
            raise InvalidArgumentError("its op is one that only mmrt's passes make")
        for name, port in node.inputs:
            check_port(producer := self.source[name], port)
            if is_back_edge(producer) and node.op not in ("Merge", "RefMerge"):
                raise InvalidArgumentError(f"it reads {producer}, which only a loop's Merge may read")
        inputs, deps = list(map(builder.resolve, node.inputs)), builder.inherited(node.inputs, node.controls)
        if len(deps) > MAX_BRANCH_DEPTH and node.op not in _SEE_DEAD_INPUTS:  # each node lists all its branches
            within(len(deps & builder.predicates), MAX_BRANCH_DEPTH, "its branches nest", "deep")
        if NEVER in deps and node.op not in _SEE_DEAD_INPUTS:
            builder.deps[node.name] = deps & builder.predicates
        elif node.op == "_Each":
            self.visit_each(node, inputs, deps)
        elif node.op == "Merge":
            self.visit_merge(node, inputs, deps)
        else:
            self.variables.note(node)
            deps = self.variables.with_reads(node, inputs, deps)
            if self.flow.visit(node, inputs, deps):
                return
            if (node.op in PASS_THROUGH or node.op == "LoopCond") and inputs:
                builder.forward(node.name, inputs, deps)
            elif not (self.take_constant(node, deps) or self.variables.bypass(node, inputs, deps)):
                self.visit_op(Node(node.name, node.op, tuple(inputs), node.attrs), deps)

    def visit_each(self, node: Node, inputs: list[Ref], deps: Deps) -> None:
        """Pass on the arguments or results of an inlined call, each with only its own control dependencies."""
        builder = self.builder
        common = builder.inherited((), node.controls) | (deps & builder.predicates)
        builder.forward(node.name, (), common)
        for port, (given, ref) in enumerate(zip(node.inputs, inputs, strict=True)):
            own = builder.deps[node.name] | builder.deps_of(given)
            value, own = self.variables.read(f"{node.name}#read{port}", ref, own)
            builder.aliases.setdefault((node.name, port), value)
            builder.deps.setdefault((node.name, port), own)

    def visit_merge(self, node: Node, inputs: list[Ref], deps: Deps) -> None:
        """Read a variable on its own side, as the other sides' predicates do not apply to it."""
        for position, (given, ref) in enumerate(zip(node.inputs, inputs, strict=True)):
            inputs[position], _ = self.variables.read(f"{node.name}#read{position}", ref, self.builder.deps_of(given))
        self.flow.merge(node, inputs, deps)

    def visit_op(self, node: Node, deps: Deps) -> None:
        if node.op not in PLACEHOLDERS and self.folding.fold(node, deps):
            return
        node = self.simplifier.sharing_constants(node)
        definition = registry.find(node.op)
        effect = (definition is None or not definition.pure) and node.op not in VARIABLES
        self.builder.add(node.name, node.op, node.inputs, node.attrs, deps, effect)
        if node.op in PLACEHOLDERS:  # once it is fed, nothing before it runs
            self.builder.deps[node.name] &= self.builder.predicates
        elif self.widening.rewrite(node, deps) or split_quantised(self.widening, node, deps):
            return
        elif not self.simplifier.simplify(node.name, deps):
            self.masks.add_select(self.builder.nodes[node.name], deps)
            split(self.folding, node, deps)

    def take_constant(self, node: Node, deps: Deps) -> bool:
        if node.op not in ("Const", "ImmutableConst"):
            return False
        if self.folding.reuse(node, deps):
            return True
        value: Any = node.attrs.get("value")
        if node.op == "ImmutableConst":
            value = registry.create_kernel(node, env=self.files)()
        if not isinstance(value, np.ndarray):  # perhaps of a dtype that mmrt lacks, which is an error only if it is run
            return False
        self.folding.take(node, [self.earlier.constants.get(constant_ref(node.name, 0, deps), value)], deps)
        return True

    def fetched(self, ref: Ref) -> Ref:
        """Return the builder's tensor that a fetch of `ref` reads."""
        builder, deps, name = self.builder, self.builder.deps_of(ref), tensor_name(ref)
        only_runs = ref[1] == TARGET or registry.output_count(self.source[ref[0]]) == 0
        if NEVER in deps:
            return builder.add(f"{name}#fetched", "NoOp" if only_runs else "_Pass", (), {}, NO_DEPS)
        if self.flow.loops_in(deps):
            raise InvalidArgumentError(f"{name} is inside a loop, so it cannot be fetched")
        if only_runs:
            return ref if ref[0] in builder.nodes else builder.add(f"{name}#fetched", "NoOp", (), {}, deps)
        if (value := builder.resolve(ref))[0] not in builder.nodes and value not in builder.constants:
            raise NotFoundError(f"nothing gives the tensor {name}")
        return builder.after(f"{name}#fetched", *self.variables.read(f"{name}#read", value, deps))

    def finish(self, fetches: list[Ref]) -> Graph:
        builder = self.builder
        results = {ref: self.fetched(ref) for ref in fetches}
        placeholders = [name for name, node in builder.nodes.items() if node.op in PLACEHOLDERS]

        def pruned(nodes: Mapping[str, Node]) -> dict[str, Node]:
            roots = [*placeholders, *(name for name, _ in results.values())]
            return {node.name: node for node in ordered(nodes, roots)}

        nodes, moved = sink_transposes(pruned(builder.nodes), results.values(), builder.shapes, self.folding)
        results = {ref: moved[to] for ref, to in results.items()}
        nodes = subsample(pruned(nodes), builder.constants, results.values())
        used = {*results.values(), *(ref for node in nodes.values() for ref in node.inputs)}
        constants = {ref: array for ref, array in builder.constants.items() if ref in used}
        views = {ref: array for ref, array in constants.items() if ref in self.folding.views}
        constants |= {ref: self.folding.row_major(array) for ref, array in views.items()}
        aliases = {
            ref: to
            for ref, to in builder.aliases.items()
            if to[0] in nodes and builder.deps_of(ref) == builder.deps.get(to[0])
        }
        aliases |= {ref: to for ref, to in results.items() if ref != to}
        layouts = {ref: stored for ref, stored in self.earlier.layouts.items() if ref in constants}
        graph = Graph(nodes, constants, aliases, layouts, fetches, infer_types(nodes, constants, results.values()))
        graph.views, graph.history = views, self.folding.history() if self.folding.keep else {}
        return graph
