"""A pickle as inert data. Nothing that it names is imported or called, and only text is ever hashed.

Numbers, text, bytes, lists and tuples are themselves, and a set is a list. A name is a `Global`. A dict, and whatever
a call would have made, is an `Instance`. Damage raises ValueError or LookupError.
"""

from __future__ import annotations

import pickletools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from mmrt.limits import check_header, check_items

Pair = tuple[Any, Any]

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLE_SIZES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_PYTHON_2_STRINGS = {"STRING", "BINSTRING", "SHORT_BINSTRING"}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}


@dataclass(frozen=True, slots=True)
class Global:
    name: str  # with its module, as in "collections.OrderedDict"


@dataclass(eq=False, repr=False, slots=True)
class Instance:
    """What calling `maker` with `args` would give, once it had its `state`, and its items by key or in order."""

    maker: Any
    args: tuple[Any, ...] = ()
    state: Any = None
    pairs: list[Pair] = field(default_factory=list)
    elements: list[Any] = field(default_factory=list)
    _by_name: dict[str, Any] | None = None

    def by_name(self) -> dict[str, Any]:
        """Return the items whose keys are text."""
        if self._by_name is None:
            self._by_name = {key: value for key, value in self.pairs if isinstance(key, str)}
        return self._by_name

    @property
    def kind(self) -> str:
        return self.maker.name if isinstance(self.maker, Global) else "object"


DICT = Global("builtins.dict")


def parse(stream: Any, path: str, persistent: Callable[[Any], Any]) -> Any:
    """Read one pickle, and leave `stream` after it. `persistent` says what an id of something outside it stands for."""
    machine = _Machine(persistent)
    for opcode, argument, position in pickletools.genops(stream):
        machine.step(opcode.name, argument)
        if machine.steps % 1024 == 0:  # as a check costs more than a step
            check_items(machine.steps // 2, path)  # a value takes a step to make, and often one to memoise
            check_header(position or 0, path)
    return machine.stack.pop()


class _Machine:
    """Pickle's stack machine. A mark sets the stack aside and starts a new one."""

    def __init__(self, persistent: Callable[[Any], Any]) -> None:
        self.stack: list[Any] = []
        self.steps = 0
        self._set_aside: list[list[Any]] = []
        self._memo: dict[str, Any] = {}  # by text, whose hashes a file cannot make collide
        self._persistent = persistent

    def step(self, opcode: str, argument: Any) -> None:
        self.steps += 1
        match opcode:
            case "PUT" | "BINPUT" | "LONG_BINPUT":
                self._memo[str(argument)] = self.stack[-1]
            case "MEMOIZE":
                self._memo[str(len(self._memo))] = self.stack[-1]
            case "MARK":
                self._set_aside.append(self.stack)
                self.stack = []
            case "APPEND" | "APPENDS" | "ADDITEMS":
                items = self._pop(1) if opcode == "APPEND" else self._pop_marked()
                target = self.stack[-1]
                (target if isinstance(target, list) else target.elements).extend(items)
            case "SETITEM" | "SETITEMS":
                items = self._pop(2) if opcode == "SETITEM" else self._pop_marked()
                self.stack[-1].pairs.extend(_paired(items))
            case "BUILD":
                state = self.stack.pop()
                if isinstance(self.stack[-1], Instance):
                    self.stack[-1].state = state
            case "POP" if self.stack:
                self.stack.pop()
            case "POP" | "POP_MARK":
                self._pop_marked()
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _:
                value = self._value(opcode, argument)  # which may change the stack for another
                self.stack.append(value)

    def _value(self, opcode: str, argument: Any) -> Any:
        match opcode:
            case _ if opcode in _LITERALS:
                return argument
            case "GET" | "BINGET" | "LONG_BINGET":
                return self._memo[str(argument)]
            case _ if opcode in _CONSTANTS:
                return _CONSTANTS[opcode]
            case _ if opcode in _TUPLE_SIZES:
                return tuple(self._pop(_TUPLE_SIZES[opcode]))
            case "TUPLE":
                return tuple(self._pop_marked())
            case "REDUCE" | "NEWOBJ":
                maker, args = self._pop(2)
                return _call(maker, args)
            case "BINPERSID":
                return self._persistent(self.stack.pop())
            case "EMPTY_LIST" | "EMPTY_SET":
                return []
            case "LIST" | "FROZENSET":
                return self._pop_marked()
            case "EMPTY_DICT":
                return Instance(DICT)
            case "DICT":
                return Instance(DICT, pairs=_paired(self._pop_marked()))
            case "GLOBAL":
                return _global(*argument.split(" ", 1))
            case "STACK_GLOBAL":
                return _global(*self._pop(2))
            case "NEWOBJ_EX":
                maker, args, keywords = self._pop(3)
                return Instance(maker, (args, keywords))
            case "INST":
                return _call(_global(*argument.split(" ", 1)), tuple(self._pop_marked()))
            case "OBJ":
                maker, *args = self._pop_marked()
                return _call(maker, tuple(args))
            case "DUP":
                return self.stack[-1]
            case _ if opcode in _PYTHON_2_STRINGS:
                return _text_or_bytes(argument.encode("latin-1"))
        raise ValueError(f"its pickle has the opcode {opcode}, which refers to something outside the file")

    def _pop(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def _pop_marked(self) -> list[Any]:
        items, self.stack = self.stack, self._set_aside.pop()
        return items


def _paired(items: list[Any]) -> list[Pair]:
    return list(zip(items[::2], items[1::2], strict=True))


def _global(module: Any, name: Any) -> Global:
    if not (isinstance(module, str) and isinstance(name, str)):
        raise ValueError("its pickle names a class by something other than text")
    module = {"__builtin__": "builtins", "copy_reg": "copyreg"}.get(module, module)  # as Python 2 called them
    return Global(f"{module:.200}.{name:.200}")


def _call(maker: Any, args: Any) -> Instance:
    if not isinstance(args, tuple):
        raise ValueError("its pickle has a call without arguments")
    return Instance(maker, args)


def _text_or_bytes(stored: bytes) -> str | bytes:
    """Python 2 had one type for both."""
    try:
        return stored.decode()
    except UnicodeDecodeError:
        return stored
