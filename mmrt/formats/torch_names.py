"""Naming the tensors and the other values of a torch checkpoint's pickle.

Dicts, lists, settings and modules are containers, whose items get dotted names; those of a module are the keys of its
`state_dict`. Any other object is noted by its class, and then searched for tensors that have no name yet.
"""

from __future__ import annotations

import posixpath
from collections import ChainMap, deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from mmrt.formats.listed import unused_name
from mmrt.formats.opened import Opened
from mmrt.formats.pickles import Global, Instance, Pair
from mmrt.formats.torch_tensors import Found, bytes_in, nbytes_of, number_in, tensor_in
from mmrt.limits import MAX_ITEMS, MAX_NESTING, check_expansion, check_items, within

_DICTS = {"builtins.dict", "collections.OrderedDict", "collections.defaultdict"}
_MADE_OF_ONE_CONTAINER = {"builtins.set", "builtins.frozenset", "collections.Counter", "torch.Size"}
_NAMESPACES = {"argparse.Namespace", "types.SimpleNamespace"}
_MODULE_MEMBERS = "_parameters", "_buffers", "_modules"
_SCRIPTED = "__torch__."  # starts the name of each class of TorchScript's
_LONGEST_PATH = 300  # characters of a name found by searching, past which a chain of objects adds no more
_MOST_PARTS = 32  # of a path, or of a tuple that is a key


class _Size(NamedTuple):
    items: int
    nbytes: int  # of their names and values


class Names:
    """`tensors` and `metadata` by name. A checkpoint that is one bare tensor calls it "tensor"."""

    def __init__(self, opened: Opened, roots: list[Any]) -> None:
        self.tensors: dict[str, Found] = {}
        self.metadata: dict[str, str] = {}
        self._opened = opened
        self._contents: dict[int, list[tuple[str, Any]] | Found | str] = {}  # of each value so far, by its id
        self._sizes: dict[int, _Size] = {}
        self._to_search: dict[int, tuple[str, Any]] = {}
        self._visits = 0
        self._size = self._measure(roots, -1)
        self._check_size()
        for root in roots:
            self._name(root, "")
        self._search()

    def _check_size(self) -> None:
        check_items(self._size.items, self._opened.path)
        check_expansion(self._size.nbytes, self._opened.file.nbytes, self._opened.path)

    def _counted(self, pairs: Iterable[Pair]) -> Iterator[Pair]:
        """Any number of objects may share one long list of items."""
        for pair in pairs:
            self._visits += 1
            if self._visits > MAX_ITEMS:
                check_items(self._visits, self._opened.path)
            yield pair

    def _measure(self, item: Any, depth: int) -> _Size:
        """Say what `_name` would give, in one visit to each value: a pickle can hold one list many times over."""
        if id(item) in self._sizes:
            return self._sizes[id(item)]
        contents: list[tuple[str, Any]] | Found | str
        if (found := tensor_in(item)) is not None:
            contents, size = found, _Size(1, nbytes_of(found))
        elif (members := _members(item)) is None:
            contents = _text(item)
            size = _Size(1, len(contents))
        else:
            within(depth + 1, MAX_NESTING, f"{self._opened.path} nests lists and dicts")
            contents, items, nbytes = [], 1, 0
            for key, child in self._counted(members):
                label, inner = _label(key), self._measure(child, depth + 1)
                contents.append((label, child))
                items, nbytes = items + inner.items, nbytes + inner.nbytes + inner.items * (len(label) + 1)
            size = _Size(items, nbytes)
        self._contents[id(item)] = contents
        return self._sizes.setdefault(id(item), size)

    def _name(self, item: Any, name: str) -> None:
        contents = self._contents[id(item)]
        if isinstance(contents, list):
            for label, child in contents:
                self._name(child, _joined(name, label))
        elif isinstance(contents, str):
            self.metadata[name] = contents
        else:
            self._add(name, contents)
            return
        if isinstance(item, Instance):
            self._to_search.setdefault(id(item), (name, item))

    def _add(self, name: str, found: Found) -> None:
        self.tensors[unused_name(name or "tensor", self.tensors)] = found

    def _search(self) -> None:
        """Look through all that the objects hold, nearest first and each value once, as they may form cycles."""
        waiting, seen = deque(self._to_search.values()), set(self._contents)
        while waiting:
            name, item = waiting.popleft()
            for key, child in self._counted(_everything_in(item)):
                if id(child) in seen or isinstance(child, str | bytes | int | float | None):
                    continue
                seen.add(id(child))
                path = name[:_LONGEST_PATH] if key is None else _joined(name, _label(key))[:_LONGEST_PATH]
                if (found := tensor_in(child)) is None:
                    waiting.append((path, child))
                else:
                    self._size = _Size(self._size.items + 1, self._size.nbytes + nbytes_of(found))
                    self._add(path, found)
        self._check_size()


def _joined(name: str, label: str) -> str:
    return f"{name}.{label}" if name else label


def _label(key: Any) -> str:
    if isinstance(key, tuple) and _is_short(key):
        return str(key)
    return key if isinstance(key, str) else _text(key)[:_LONGEST_PATH]


def _is_short(parts: tuple[Any, ...]) -> bool:
    """Say whether a tuple is a few numbers and words, which cost little to spell out however often they are used."""
    return len(parts) <= _MOST_PARTS and all(
        isinstance(part, int | float | str) and len(str(part)) <= _LONGEST_PATH for part in parts
    )


def _attributes(item: Instance) -> Mapping[str, Any]:
    """An object with slots has two dicts for its state."""
    states = item.state if isinstance(item.state, tuple) and len(item.state) == 2 else (item.state,)
    return ChainMap(*(state.by_name() for state in states if isinstance(state, Instance)))


def _members(item: Any) -> Iterable[Pair] | None:
    """Return a container's keys and items, or None for a value that is not one."""
    if isinstance(item, list | tuple):
        return enumerate(item)
    if not isinstance(item, Instance):
        return None
    kind, attributes = item.kind, _attributes(item)
    if kind == "collections.OrderedDict" and item.args:  # as Python 2 pickled one
        return ((key, value) for key, value in item.args[0])
    if kind in _DICTS or item.pairs:
        return item.pairs
    if item.elements:
        return enumerate(item.elements)
    if kind in _MADE_OF_ONE_CONTAINER and item.args:
        return _members(item.args[0])
    if kind in _NAMESPACES:
        return attributes.items()
    if kind.startswith("omegaconf.") and "_content" in attributes:
        return _members(attributes["_content"])
    if kind.startswith(_SCRIPTED):
        return [(key, value) for key, value in attributes.items() if _is_scripted(value) or _is_tensor(value)]
    if all(isinstance(attributes.get(key), Instance) for key in _MODULE_MEMBERS):
        groups = (_members(attributes[key]) or () for key in _MODULE_MEMBERS)
        return [(key, value) for group in groups for key, value in group if value is not None]
    return None


def _is_scripted(item: Any) -> bool:
    return isinstance(item, Instance) and item.kind.startswith(_SCRIPTED)


def _is_tensor(item: Any) -> bool:
    return tensor_in(item) is not None


def _everything_in(item: Any) -> Iterator[Pair]:
    """Yield every value that `item` refers to directly, with its key or with None if it adds nothing to a name."""
    yield from _members(item) or ()
    if isinstance(item, Instance):
        yield None, item.state
        yield from enumerate(item.args)
        yield from (("key", key) for key, _ in item.pairs)


def _text(item: Any) -> str:
    """Return a value that is no tensor as it goes into the metadata."""
    if isinstance(item, Instance) and item.kind.startswith("omegaconf."):
        item = _attributes(item).get("_val", item)
    match item:
        case Global(name):
            return name
        case Instance(Global("_codecs.encode" | "builtins.bytes")):
            return str(bytes_in(item))
        case Instance(Global("builtins.complex"), (float(real), float(imaginary))):
            return str(complex(real, imaginary))
        case Instance(Global("torch.device"), (str(kind), int(index))):
            return f"{kind}:{index}"
        case Instance(Global("torch.device"), (str(kind),)):
            return kind
        case Instance(Global(name), parts) if name.startswith("pathlib.") and _is_short(parts):
            return posixpath.join("", *map(str, parts))
        case Instance():
            return f"<{item.kind}>" if (number := number_in(item)) is None else str(number)
        case list() | tuple():
            return f"<{type(item).__name__}>"
    return str(item)
