"""Terms: the calls of primitives that a trace has met, and the recipe that those which matter make."""

from __future__ import annotations

from array import array
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from mmrt.compiler._codegen import ANYTHING, NOT_NONE, PRIMITIVES, Recipe, Recorder, Symbol, Value

NO_EXAMPLE: Any = object()
_CHECKED = (type(None), bool, float)  # results that a lowering may have branched on, so they must come out the same
_SCALARS = (*_CHECKED, int, str, bytes, type(...))


class UntraceableError(Exception):
    """A lowering needs more than a symbol can give it, so the recipe will call the lowering itself."""


class Term:
    """A call of the primitive `name` on terms and literals, and its result on the example. An input has no name."""

    __slots__ = ("arguments", "example", "name")

    def __init__(self, name: str, arguments: tuple[Any, ...], example: Any) -> None:
        self.name, self.arguments, self.example = name, arguments, example


def example_of(argument: Any) -> Any:
    example = argument.example if type(argument) is Term else argument
    if example is NO_EXAMPLE:
        raise UntraceableError
    return example


def _key(argument: Any) -> Hashable:
    """Equal literals have one key, where 1, 1.0 and True differ."""
    if type(argument) is tuple:
        return tuple(map(_key, argument))
    return repr(argument) if isinstance(argument, _SCALARS) else id(argument)


class Terms:
    """A recipe makes the calls that are `required`, as they record work or are conditions, and those that they need."""

    def __init__(self) -> None:
        self.recorder = Term("", (), Recorder())
        self.required: dict[Term, None] = {}
        self._calls: list[Term] = []
        self._shared: dict[Hashable, Term] = {}

    def add(self, name: str, arguments: tuple[Any, ...], example: Any) -> Term:
        self._calls.append(term := Term(name, arguments, example))
        return term

    def effect(self, name: str, *given: Any) -> Term:
        """Return a new call, which is required."""
        arguments = tuple(map(self.argument, given))
        return self.require(self.add(name, arguments, PRIMITIVES[name](*map(example_of, arguments))))

    def pure(self, name: str, *given: Any) -> Term:
        """Return a call that records nothing, and so is made once for all who ask."""
        arguments = tuple(map(self.argument, given))
        if (key := (name, _key(arguments))) not in self._shared:
            self._shared[key] = self.add(name, arguments, PRIMITIVES[name](*map(example_of, arguments)))
        return self._shared[key]

    def require(self, term: Term) -> Term:
        self.required[term] = None
        return term

    def go_back(self, count: int) -> None:
        """Require only the first `count` of the terms that are required now."""
        while len(self.required) > count:
            self.required.popitem()

    def argument(self, given: Any) -> Any:
        """Return the term or the literal for something that a lowering passes to a primitive."""
        if isinstance(given, Symbol):
            return given.term
        if type(given) in (*_SCALARS, Term) or (type(given) is np.ndarray and not given.dtype.hasobject):
            return given
        if isinstance(given, np.integer):
            return int(given)
        if type(given) is slice:
            return self.pure("slice", given.start, given.stop, given.step)
        if not isinstance(given, tuple | list | range):
            raise UntraceableError
        items = tuple(map(self.argument, given))
        is_literal = not any(type(item) in (Term, np.ndarray) for item in items)
        return items if is_literal else self.pure("make_tuple", *items)

    def recipe(self, inputs: Sequence[Term], by_value: Sequence[bool], outputs: Sequence[Any]) -> Recipe:
        needed = {*self.required, *(output for output in outputs if type(output) is Term)}
        for term in reversed(self._calls):
            if term in needed:
                needed.update([argument for argument in term.arguments if type(argument) is Term])
        calls = [term for term in self._calls if term in needed]
        decided = {term: term.example for term in self.required if type(term.example) in _CHECKED}
        used = (*(argument for term in calls for argument in term.arguments), *outputs, *decided.values())
        literals = {_key(each): each for each in used if type(each) is not Term}
        slots = {
            key: slot for slot, key in enumerate([id(self.recorder), *map(id, inputs), *literals, *map(id, calls)])
        }
        names: dict[str, int] = {}
        code = array("i")
        for term in calls:
            if term in decided:
                wanted = slots[_key(term.example)]
            else:
                wanted = NOT_NONE if type(term.example) is Value and term in self.required else ANYTHING
            code.extend([names.setdefault(term.name, len(names)), wanted, len(term.arguments)])
            code.extend([slots[_key(argument)] for argument in term.arguments])
        return Recipe(names, literals.values(), code.tobytes(), by_value, [slots[_key(each)] for each in outputs])
