"""The passes that prepare a graph: everything that can be done before any input is known."""

from __future__ import annotations

import math
import os
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from mmrt import dtypes
from mmrt.dtypes import Array
from mmrt.errors import Error, NotFoundError
from mmrt.graph.node import TARGET, Node, Ref, ordered, tensor_name
from mmrt.ops import registry
from mmrt.ops.nn import batch_norm_terms
from mmrt.runtime._native import as_results, blame
from mmrt.runtime.prepared import PLACEHOLDERS, Graph
from mmrt.storage.filesystem import FileSystem

SMALL_CONSTANT = 64 << 10  # bytes that folding may always add
_MOST_GENERATED = 1 << 22  # elements that Fill and its like may be folded to

_PASS_THROUGH = frozenset(("Identity", "IdentityN", "StopGradient", "Snapshot", "PreventGradient"))
_GENERATORS = frozenset(("Fill", "Tile", "BroadcastTo", "Range", "LinSpace", "OneHot"))
_UPDATES = frozenset(("Assign", "AssignAdd", "AssignSub"))
_REFERENCES = _UPDATES | {"Variable", "VariableV2"}  # their output is the variable itself


def fed_name(ref: Ref) -> str:
    """Name the placeholder that stands in for a fed tensor. No name that TensorFlow allows has a #."""
    return f"{tensor_name(ref)}#fed"


def sinks(nodes: Mapping[str, Node]) -> list[Ref]:
    """Return the outputs that no node reads, and the nodes that only have effects."""
    read = {name for node in nodes.values() for name, _ in node.inputs}
    awaited = {name for node in nodes.values() for name in node.controls}
    found: list[Ref] = []
    for name, node in nodes.items():
        if name not in read and name not in awaited:
            count = registry.output_count(node)
            found += [(name, TARGET)] if count == 0 else [(name, port) for port in range(count or 1)]
    return found


def check_port(node: Node, port: int) -> None:
    if port > 0 and (count := registry.output_count(node)) is not None and port >= count:
        raise NotFoundError(f"there is no tensor {node.name}:{port}: {node} has {count} output{'s' * (count != 1)}")


def prepare(
    source: Mapping[str, Node],
    files: FileSystem,
    *,
    copy_weights: bool,
    fetches: Iterable[Ref] | None = None,
    feeds: Collection[Ref] = (),
    earlier: Graph | None = None,
) -> Graph:
    """Return what `fetches` (by default, everything) need of `source`, when `feeds` are given.

    ImmutableConst nodes read from `files`. Unless `copy_weights`, folding never turns a large constant into a
    copy. Constants and layouts that `earlier` has already worked out are taken from it.
    """
    wanted = sinks(source) if fetches is None else list(fetches)
    passes = _Passes(files, copy_weights, earlier)
    for ref in feeds:
        passes.feed(source[ref[0]], ref[1])
    with np.errstate(all="ignore"):
        for node in ordered(source, [ref[0] for ref in wanted if ref not in feeds], feeds):
            try:
                passes.visit(node, source)
            except Error as error:
                raise blame(error, str(node)) from None
    return passes.finish(wanted)


class _Passes:
    """Sees each node once, after its inputs: drops identities, folds constants and adds reads of variables."""

    def __init__(self, files: FileSystem, copy_weights: bool, earlier: Graph | None) -> None:
        self.files, self.copy_weights = files, copy_weights
        self.earlier = earlier or Graph({}, {}, {}, {}, [])
        self.folding = os.environ.get("MMRT_FOLD") != "0"
        self.nodes: dict[str, Node] = {}
        self.constants: dict[Ref, Array] = {}
        self.aliases: dict[Ref, Ref] = {}
        self.effects: set[str] = set()  # nodes that have an effect, or come after one

    def feed(self, node: Node, port: int) -> None:
        name = fed_name((node.name, port))
        attrs = {"dtype": registry.output_dtype(node, port), "shape": None}
        if node.op in PLACEHOLDERS:
            attrs["shape"] = node.attrs.get("shape")
        self.nodes[name] = Node(name, "Placeholder", (), attrs)
        self.aliases[node.name, port] = name, 0

    def visit(self, node: Node, source: Mapping[str, Node]) -> None:
        for name, port in node.inputs:
            check_port(source[name], port)
        # Waiting for a node that has no effect changes nothing.
        controls = tuple(name for name in node.controls if name in self.effects)
        inputs = tuple(self.aliases.get(ref, ref) for ref in node.inputs)
        node = self.with_reads(Node(node.name, node.op, inputs, node.attrs, controls))
        definition = registry.find(node.op)
        if node.op in ("Const", "ImmutableConst") and self.take_constant(node):
            return
        if controls or definition is None or not definition.pure or any(ref[0] in self.effects for ref in node.inputs):
            self.effects.add(node.name)
        elif self.folding and self.fold(node):
            return
        if node.op.startswith("FusedBatchNorm") and node.name not in self.effects:
            self.split_batch_norm(node)
        if node.op in _PASS_THROUGH and node.inputs and node.name not in self.effects:
            for port, ref in enumerate(node.inputs):
                self.aliases.setdefault((node.name, port), ref)
        else:
            self.nodes[node.name] = node

    def with_reads(self, node: Node) -> Node:
        """Read each variable whose value `node` uses, at the moment when all else that it waits for is done."""
        inputs = list(node.inputs)
        for position, ref in enumerate(node.inputs):
            producer = self.nodes.get(ref[0])
            takes_variable = position == 0 and (node.op in _UPDATES or node.op == "IsVariableInitialized")
            if producer is not None and producer.op in _REFERENCES and not takes_variable:
                name = f"{node.name}#read{position}"
                waits = (*node.controls, *(other for other, _ in node.inputs if other in self.effects))
                self.nodes[name] = Node(name, "ReadVariableOp", (ref,), {}, waits)
                self.effects.add(name)
                inputs[position] = name, 0
        return Node(node.name, node.op, tuple(inputs), node.attrs, node.controls)

    def take_constant(self, node: Node) -> bool:
        value: Any
        if node.op == "ImmutableConst":
            value = registry.create_kernel(node, env=self.files)()
        elif not isinstance(value := node.attrs.get("value"), np.ndarray):
            return False  # of a dtype that mmrt lacks, which is an error only if it is run
        if node.controls:  # it still has to wait
            self.constants[f"{node.name}#value", 0] = value
            self.nodes[node.name] = Node(node.name, "Identity", ((f"{node.name}#value", 0),), {}, node.controls)
            self.effects.add(node.name)
        else:
            self.constants[node.name, 0] = self.earlier.constants.get((node.name, 0), value)
        return True

    def fold(self, node: Node) -> bool:
        if node.op in PLACEHOLDERS or node.op in _PASS_THROUGH or not node.inputs:
            return False
        if not all(ref in self.constants for ref in node.inputs):
            return False
        if registry.output_count(node) == 1 and (node.name, 0) in self.earlier.constants:
            self.constants[node.name, 0] = self.earlier.constants[node.name, 0]
            return True
        inputs = [self.constants[ref] for ref in node.inputs]
        given, definition = sum(array.nbytes for array in inputs), registry.find(node.op)
        if given > SMALL_CONSTANT and not (self.copy_weights or (definition and definition.moves)):
            return False
        if node.op in _GENERATORS and _generated(inputs) > _MOST_GENERATED:
            return False
        try:
            results = as_results(registry.create_kernel(node)(*inputs))
        except Exception:  # left in the graph, the node reports its error if it is ever run
            return False
        # 8 covers the widest expansion of a stored weight, from one byte an element to float64.
        allowed = max(SMALL_CONSTANT, 8 * given) if self.copy_weights else SMALL_CONSTANT
        copied = [array for array in results if not any(np.may_share_memory(array, other) for other in inputs)]
        if sum(array.nbytes for array in (results if self.copy_weights else copied)) > allowed:
            return False
        for port, array in enumerate(results):
            self.keep_constant((node.name, port), array)
        return True

    def keep_constant(self, ref: Ref, array: Array) -> Ref:
        array = np.asarray(array, order="C" if self.copy_weights or array.nbytes <= SMALL_CONSTANT else "K").view()
        array.flags.writeable = False
        self.constants[ref] = array
        return ref

    def split_batch_norm(self, node: Node) -> None:
        """Give an inference batch norm's first output as a product and a sum, which are a GEMM's epilogue.

        The node stays for its other outputs, and is pruned if nothing reads them.
        """
        attrs = node.attrs
        if attrs.get("is_training", True) or len(node.inputs) != 5:
            return
        terms = [self.constants.get(ref) for ref in node.inputs[1:]]
        if attrs.get("T") is not dtypes.FLOAT32 or any(term is None or term.ndim != 1 for term in terms):
            return
        with suppress(Error, ValueError):
            registry.create_kernel(node)  # vets the attributes
            layout = attrs.get("data_format", "NHWC")
            shape = (-1, *[1] * (len(layout) - 2)) if layout.startswith("NC") else (-1,)
            scale, offset, mean, variance = np.array(terms, np.float32)
            factor, shift = batch_norm_terms(scale, offset, mean, variance, attrs.get("epsilon", 1e-4))
            product, total = f"{node.name}#scaled", f"{node.name}#shifted"
            factor_ref = self.keep_constant((f"{node.name}#factor", 0), factor.reshape(shape))
            shift_ref = self.keep_constant((f"{node.name}#shift", 0), shift.reshape(shape))
            self.nodes[product] = Node(product, "Mul", (node.inputs[0], factor_ref), {"T": dtypes.FLOAT32})
            self.nodes[total] = Node(total, "AddV2", ((product, 0), shift_ref), {"T": dtypes.FLOAT32})
            self.aliases.setdefault((node.name, 0), (total, 0))

    def finish(self, wanted: list[Ref]) -> Graph:
        results = [self.aliases.get(ref, ref) for ref in wanted]
        placeholders = [name for name, node in self.nodes.items() if node.op in PLACEHOLDERS]
        nodes = {node.name: node for node in ordered(self.nodes, [*placeholders, *(name for name, _ in results)])}
        used = {*results, *(ref for node in nodes.values() for ref in node.inputs)}
        constants = {ref: array for ref, array in self.constants.items() if ref in used}
        kept = set(wanted)
        aliases = {ref: to for ref, to in self.aliases.items() if to[0] in nodes or ref in kept}
        layouts = {ref: stored for ref, stored in self.earlier.layouts.items() if ref in constants}
        return Graph(nodes, constants, aliases, layouts, wanted)


def _generated(inputs: list[Array]) -> float:
    """Return a rough bound on the elements that an op makes from these sizes, counts or limits."""
    sizes = (abs(float(n)) for array in inputs if array.size <= 32 and array.dtype.kind in "iu" for n in array.flat)
    return math.prod(filter(None, sizes)) * max(array.size for array in inputs)
