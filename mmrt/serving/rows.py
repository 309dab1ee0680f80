"""Taking arguments and results apart by rows, and putting them together, however they are nested.

Tuples, mappings and lists of arrays are nests. Their leaves are arrays, whose first axis is the rows, and settings.
A list of anything else, such as texts, is rows too.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from mmrt.errors import InvalidArgumentError
from mmrt.serving.versions import Version

_MOST_DEPTH = 32
_LABELS = type(None), str, bytes, Version  # in a result, these are about the run and not its rows, so all get them
_ARRAYS = np.ndarray, np.memmap  # other subclasses, such as masked arrays, would lose something in a join


class Nest:
    """A value as its `leaves`, and the `form` of the nest round them.

    `batched` has the positions of the leaves that have rows. `rows` is their common number, or 0 if the value
    cannot be cut or joined.
    """

    __slots__ = ("batched", "form", "leaves", "rows")

    def __init__(self, form: Hashable, leaves: list[Any], batched: list[int]) -> None:
        self.form, self.leaves, self.batched = form, leaves, batched
        sizes = {_rows_of(leaves[at]) for at in batched}
        self.rows = sizes.pop() if len(sizes) == 1 else 0

    def kind(self) -> Hashable:
        """Return what two nests must agree in to be joined: all but their rows."""
        leaves = [_kind_of_rows(leaf) if at in self.batched else _setting(leaf) for at, leaf in enumerate(self.leaves)]
        return self.form, *leaves

    def part(self, start: int, stop: int) -> Any:
        """Return the value with only these rows. Its arrays share no memory with the others."""
        leaves = self.leaves.copy()
        for at in self.batched:
            rows = leaves[at][start:stop]
            leaves[at] = rows.clone() if _is_tensor(rows) else rows.copy()
        return _rebuild(self.form, iter(leaves))


def of_arguments(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Nest:
    """Beside arrays, a list is a setting. One with an item for each row may be rows too, so such a call is left whole.

    The exception is the list of outputs in a call like `Session.run(names, feeds)`.
    """
    leaves: list[Any] = []
    form = _flatten((args, kwargs), leaves, _MOST_DEPTH, True)
    arrays = [at for at, leaf in enumerate(leaves) if getattr(leaf, "shape", None)]
    lists = [at for at, leaf in enumerate(leaves) if type(leaf) is list]
    nest = Nest(form, leaves, arrays or lists)
    if arrays and any(len(leaves[at]) == nest.rows and not _names_outputs(leaves[at], args) for at in lists):
        nest.rows = 0
    return nest


def of_result(value: Any, rows: int) -> Nest | None:
    """Return None unless all of it, but for labels, has `rows` rows. A list of arrays may also be one for each row."""
    for lists_nest in (True, False):
        leaves: list[Any] = []
        form = _flatten(value, leaves, _MOST_DEPTH, lists_nest)
        batched = [at for at, leaf in enumerate(leaves) if type(leaf) not in _LABELS]
        if (nest := Nest(form, leaves, batched)).rows == rows:
            return nest
    return None


def joined(nests: Sequence[Nest]) -> Any:
    """Return one value with the rows of all, which are of one kind."""
    leaves = nests[0].leaves.copy()
    for at in nests[0].batched:
        parts = [nest.leaves[at] for nest in nests]
        if type(parts[0]) is list:
            leaves[at] = list(chain.from_iterable(parts))
        else:
            leaves[at] = sys.modules["torch"].cat(parts) if _is_tensor(parts[0]) else np.concatenate(parts)
    return _rebuild(nests[0].form, iter(leaves))


def _flatten(value: Any, leaves: list[Any], depth: int, lists_nest: bool) -> Any:
    """Add the leaves. Return the type of a leaf, or else the nest's type, its keys and the forms of its items."""
    kind, keys = type(value), None
    if kind is np.ndarray or kind in _LABELS:
        items = None
    elif isinstance(value, tuple) or (kind is list and lists_nest and _holds_arrays(value)):
        items = value
    elif kind is dict or isinstance(value, Mapping):
        keys, items = tuple(value), [*value.values()]
    else:
        items = None
    if items is None:
        leaves.append(value)
        return kind
    if not depth:
        raise InvalidArgumentError(f"a Batcher's arguments and results may be nested at most {_MOST_DEPTH} deep")
    return kind, keys, tuple([_flatten(item, leaves, depth - 1, lists_nest) for item in items])


def _names_outputs(items: list[Any], args: tuple[Any, ...]) -> bool:
    is_before_feeds = len(args) > 1 and args[0] is items and isinstance(args[1], Mapping)
    return is_before_feeds and all(type(item) is str for item in items)


def _holds_arrays(items: list[Any]) -> bool:
    return any(hasattr(kind, "shape") for kind in set(map(type, items)))


def _rebuild(form: Any, leaves: Iterator[Any]) -> Any:
    if isinstance(form, type):
        return next(leaves)
    kind, keys, forms = form
    items = [_rebuild(each, leaves) for each in forms]
    if keys is not None:
        return kind(dict(zip(keys, items, strict=True)))
    return kind._make(items) if hasattr(kind, "_make") else kind(items)


def _is_tensor(leaf: Any) -> bool:
    return type(leaf) is getattr(sys.modules.get("torch"), "Tensor", None)


def _rows_of(leaf: Any) -> int:
    if type(leaf) is list:
        return len(leaf)
    return len(leaf) if (type(leaf) in _ARRAYS or _is_tensor(leaf)) and leaf.ndim else 0


def _kind_of_rows(leaf: Any) -> Hashable:
    if type(leaf) is list:
        return _kinds_in(leaf, _MOST_DEPTH)
    if _is_tensor(leaf):
        return leaf.dtype, leaf.device, leaf.shape[1:]
    return leaf.dtype.kind if leaf.dtype.kind in "SU" else leaf.dtype, leaf.shape[1:]


def _kinds_in(items: Sequence[Any], depth: int) -> Hashable:
    """Return the items' types, and the sizes of nested ones, from which an array would get its dtype and shape."""
    kinds: set[Hashable] = set(map(type, items))
    if depth and not kinds.isdisjoint((list, tuple)):
        kinds.update((len(item), _kinds_in(item, depth - 1)) for item in items if type(item) in (list, tuple))
    return frozenset(kinds)


def _setting(leaf: Any) -> Hashable:
    """Return what is equal for two settings of one type only if a function cannot tell them apart."""
    if isinstance(leaf, np.ndarray | np.generic):
        return leaf.dtype, leaf.tobytes()
    if type(leaf) is Version:
        return leaf.number, leaf.content_id, leaf.path
    if type(leaf) is float or (type(leaf) is list and all(type(item) in (str, int, float) for item in leaf)):
        return repr(leaf)
    return leaf if type(leaf) in (str, bytes, int) else id(leaf)
