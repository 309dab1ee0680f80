"""Reading the plans that a package stores, with a recipe for each partition. `converter/precompile.py` writes them.

This is on the way to the first answer, so it reads neither the graph nor any JSON, and imports only the ops that run.
"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from mmrt import dtypes
from mmrt.compiler._codegen import SHAPE_CONSTANT, Recipe
from mmrt.errors import DataLossError, InvalidArgumentError, UnimplementedError
from mmrt.executor._executor import Call, Loop, Plan, Program, ProgramCache, Runtime, UnforeseenError, unpack
from mmrt.runtime.program_store import MALFORMED, SMALL_CONSTANTS, check_spans, full_names, program_section
from mmrt.runtime.stored_values import stored_array, stored_attrs

if TYPE_CHECKING:
    from collections.abc import Callable, Sequence

    from mmrt.graph.node import Node
    from mmrt.ops.registry import Compute
    from mmrt.runtime.kernels import SessionKernels
    from mmrt.runtime.program_store import Declared
    from mmrt.storage.package import IndexedPackage


def load(
    package: IndexedPackage,
    runtime: Runtime,
    fetches: list[str],
    feeds: list[str],
    kernels: Callable[[], SessionKernels],
    fallback: Callable[[], Plan],
) -> tuple[Plan, list[Declared]] | None:
    """Return the stored plan of a call, and each feed's declared dtype and shape; None if there is none.

    From the first shapes that one of its recipes does not hold for, it runs the plan that `fallback` makes.
    """
    feeds, fetches = full_names(package, feeds), full_names(package, fetches)
    given, wanted = sorted(feeds), sorted(set(fetches))
    if (section := package.section(program_section(given, wanted))) is None:
        return None
    package.section(SMALL_CONSTANTS)  # checks them
    try:
        types, outline = unpack(bytes(section.raw()))
        declared = [(dtypes.BY_CODE.get(code), shape and tuple(map(int, shape))) for code, shape in types]
        declared = [declared[given.index(feed)] for feed in feeds]
        reader = _Reader(package, runtime, kernels)
        calls, slots, results = reader.parts(outline, [*map(feeds.index, given)])
        plan = Plan(calls, slots, [results[wanted.index(fetch)] for fetch in fetches], fallback)
    except UnimplementedError:  # a later mmrt stored it, with an op that this one lacks
        return None
    except (*MALFORMED, InvalidArgumentError) as error:
        raise DataLossError(f"a stored program is not valid: {error}") from None
    check_spans(package, runtime, reader.spans)
    return plan, declared


def is_storable(op: str) -> bool:
    """Say whether running an op again changes nothing. A stored plan that gives up has to start over."""
    from mmrt.ops import registry

    definition = registry.find(op)
    if definition is None:
        raise UnimplementedError(f"there is no op {op}")
    return definition.family is not None and (definition.pure or definition.family in ("basic", "control"))


class _Reader:
    """`spans` lists the parts of the file that are read by anything but a program's steps."""

    def __init__(self, package: IndexedPackage, runtime: Runtime, kernels: Callable[[], SessionKernels]) -> None:
        self.package, self.file, self.runtime, self.kernels = package, package.file, runtime, kernels
        self.spans: list[tuple[int, int]] = []
        self.caches: list[ProgramCache] = []  # one for each recipe, which serves all the partitions that have it

    def parts(self, outline: Any, inputs: Sequence[int] = ()) -> tuple[list[Call], list[Any], list[int]]:
        """Return the calls, slots and results of a plan, whose first slots are renumbered as `inputs`."""
        constants, stages, results = outline
        slots = [None if constant is None else self._array(constant) for constant in constants]
        renumbered = [*inputs, *range(len(inputs), len(slots))].__getitem__
        if len(slots) < len(inputs):
            raise ValueError("it has too few slots")
        calls = []
        for work, reads, writes, frees, predicates in stages:
            reads, frees, predicates = ([*map(renumbered, each)] for each in (reads, frees, predicates))
            writes = [(output, renumbered(slot)) for output, slot in writes]
            calls.append(self._call(work, reads, writes, frees, predicates))
        return calls, slots, [*map(renumbered, results)]

    def _call(self, work: Any, *slots: Any) -> Call:
        kind, *fields = work
        if kind == "recipe":
            recipe = self._recipe(*fields)
            specialise = partial(_program, self.package, self.runtime, recipe)
            self.caches.append(ProgramCache(self.runtime, specialise, map(bool, recipe.by_value)))
        if kind in ("recipe", "again"):
            return Call(self.caches[fields[0] if kind == "again" else -1], "native steps", *slots)
        if kind == "loop":
            label, body, carried, exits = fields
            return Call(Loop(Plan(*self.parts(body)), carried, exits), label, *slots)
        from mmrt.runtime.calls import call_of

        node, quick = self._node(*fields)
        return call_of(node, self.kernels(), str(node), *slots, quick=quick)

    def _recipe(self, names: Any, literals: Any, code: bytes, by_value: Any, outputs: Any) -> Recipe:
        literals = [self._literal(**literal) if type(literal) is dict else literal for literal in literals]
        return Recipe(names, literals, code, by_value, outputs)

    def _literal(
        self, array: Any = None, layouts: Any = None, lowering: Any = None, kernel: Any = None
    ) -> dtypes.Array | dict[str, dtypes.Array] | Callable[..., Any]:
        if array is not None:
            return self._array(array, SHAPE_CONSTANT)
        if layouts is not None:
            return {key: stored_array(layout, self.file) for key, layout in layouts.items()}
        if lowering is not None:
            from mmrt.compiler.lowering import lowering_of

            return lowering_of(self._node(*lowering)[0], self.kernels().get)
        from mmrt.compiler.repeats import keeping_repeats

        node, quick = self._node(*kernel)
        return keeping_repeats(node.op, quick or self.kernels().get(node))

    def _array(self, stored: Any, most_floats_read: float = float("inf")) -> dtypes.Array:
        array, place = stored_array(stored, self.file), stored[2]
        if type(place) is int and (array.size <= most_floats_read or stored[0] != dtypes.FLOAT32.code):
            self.spans.append((place, place + array.nbytes))
        return array

    def _node(self, name: str, op: str, family: str, attrs: Any, inputs: int) -> tuple[Node, Compute | None]:
        """Return a node, and its quick kernel if that spares the import of its op."""
        from mmrt.graph.node import Node
        from mmrt.ops import registry
        from mmrt.runtime.kernels import quick_kernel

        if not all(type(text) is str for text in (name, op, family)) or not 0 <= inputs <= registry.MAX_OUTPUTS:
            raise TypeError("a node is not one")
        registry.HINTS[op] = family
        node = Node(name, op, (("", 0),) * inputs, stored_attrs(attrs, self.file))
        if (quick := quick_kernel(node)) is None and not is_storable(op):
            raise ValueError(f"it runs {op}, which has state")
        return node, quick


def _program(package: IndexedPackage, runtime: Runtime, recipe: Recipe, arrays: list[dtypes.Array]) -> Program:
    spans: list[tuple[int, int]] | None = [] if package.pending_checks else None
    if (program := recipe.program(runtime, arrays, package.file, spans)) is None:
        raise UnforeseenError
    check_spans(package, runtime, spans or [])
    return program
