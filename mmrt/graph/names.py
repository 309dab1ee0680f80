"""The public names of tensors, by which users feed and fetch them.

A public name may hold any character. Nodes have names of their own, in which "#" marks one that a pass made and "|" one
from inside a call, so a frontend either numbers its nodes or puts their names through `node_name`.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from typing import Any

from mmrt.errors import NotFoundError
from mmrt.graph.node import TARGET, Ref, tensor_name

_MOST_COMPARED = 2000  # names from which a suggestion is picked, as difflib is slow


class Names:
    """`table` gives the tensor that each name stands for, and no other tensor can be named.

    Without one, every tensor has TensorFlow's name for it: "node:1", or for the first output also "node".
    """

    def __init__(self, table: Mapping[str, Ref] | None = None) -> None:
        self.table = table
        self._by_tensor: dict[Ref, list[str]] = {}
        for name, ref in (table or {}).items():
            self._by_tensor.setdefault(ref, []).append(name)

    def resolve(self, name: str) -> Ref:
        """Return the tensor that a user means by `name`."""
        if self.table is None:
            return parse_tensor_name(name)
        if name not in self.table:
            raise NotFoundError(f"it has no tensor named {name!r}. {suggestion(name, self.table)}")
        return self.table[name]

    def has(self, name: str, nodes: Container[str]) -> bool:
        return parse_tensor_name(name)[0] in nodes if self.table is None else name in self.table

    def of(self, ref: Ref) -> str:
        """Return a tensor's full name. One that cannot be named is described by its node."""
        return self.all_of(ref)[0]

    def behind(self, values: Iterable[Mapping[str, Any]]) -> list[Ref]:
        """Return, once each, the tensors behind some inputs or outputs of signatures."""
        parts = [part for value in values for part in value.get("parts", [value])]
        return list(dict.fromkeys(self.resolve(part["tensor"]) for part in parts if part["tensor"]))

    def all_of(self, ref: Ref) -> list[str]:
        """Return a tensor's full name, and then its synonyms."""
        if self.table is not None:
            return self._by_tensor.get(ref) or [tensor_name(ref)]
        full, short = public_name(tensor_name(ref)), public_name(ref[0])
        return [full, short] if ref[1] != TARGET and parse_tensor_name(short) == ref else [full]


def node_name(public: str) -> str:
    """Escape the characters that mark mmrt's own nodes, so that no name in a model is taken for one of theirs."""
    return public.replace("%", "%25").replace("#", "%23").replace("|", "%7C")


def public_name(node: str) -> str:
    return node.replace("%7C", "|").replace("%23", "#").replace("%25", "%")


def parse_tensor_name(name: str) -> Ref:
    """Split TensorFlow's "node:1" into its node and output. A bare name is output 0."""
    node, colon, port = name.rpartition(":")
    has_port = colon and port.isascii() and port.isdigit() and len(port) < 10
    return (node_name(node), int(port)) if has_port else (node_name(name), 0)


def suggestion(name: str, known: Iterable[str]) -> str:
    from difflib import get_close_matches

    close = get_close_matches(name, list(known)[-_MOST_COMPARED:], 1)
    return f"Did you mean {close[0]!r}?" if close else "`mmrt inspect` lists its inputs and outputs."
