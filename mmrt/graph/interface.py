"""What a model declares to its callers. A package stores it, so that it is known without the graph."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from mmrt.errors import InvalidArgumentError

_PORT = {"name": str, "dtype": str, "containers": [str], "sizes": ([(int, str, type(None))], type(None))}
ABOUT = ("producer_name", "graph_name", "domain", "description", "graph_description")

# As `storage.forms` describes.
FORM = {
    "inputs": [_PORT],
    "overridable": [_PORT],
    "outputs": [_PORT],
    "about": {**dict.fromkeys(ABOUT, str), "version": int},
    "metadata": {str: str},
    "has_foreign_ops": bool,
    "has_seeds": bool,
}


class Port:
    """An input or an output. With `containers`, such as ("optional", "sequence"), it holds tensors of `dtype`.

    `sizes` has a number, a name or None for each axis of those tensors. It is None if their rank is open.
    """

    __slots__ = ("containers", "dtype", "name", "sizes")

    def __init__(
        self, name: str, dtype: str, containers: Iterable[str], sizes: Iterable[int | str | None] | None
    ) -> None:
        self.name, self.dtype, self.containers = name, dtype, tuple(containers)
        self.sizes = None if sizes is None else tuple(sizes)

    @property
    def shape(self) -> tuple[int, ...] | None:
        """`sizes`, with -1 for each that is open."""
        return None if self.sizes is None else tuple([size if isinstance(size, int) else -1 for size in self.sizes])

    @property
    def is_optional(self) -> bool:
        return self.containers[:1] == ("optional",)


class Interface:
    """The ports of a model by name, in the order of their declaration, from a dict in the form `FORM`.

    `overridable` are the inputs that have a default, and `inputs` the others. `about` and `metadata` are what its
    author says of it. It `has_foreign_ops` if any op is not built in, and `has_seeds` if any random op is seeded.
    """

    def __init__(self, described: dict[str, Any]) -> None:
        self.described = described
        self.inputs, self.overridable, self.outputs = (
            {port["name"]: Port(**port) for port in described[side]} for side in ("inputs", "overridable", "outputs")
        )
        self.output_names: list[str] = [port["name"] for port in described["outputs"]]  # one may come twice
        self.about: dict[str, Any] = described["about"]
        self.metadata: dict[str, str] = described["metadata"]
        self.has_foreign_ops: bool = described["has_foreign_ops"]
        self.has_seeds: bool = described["has_seeds"]

    def require_inputs(self, fed: Container[str], path: str) -> None:
        """Raise if any input that is not optional is not among `fed`."""
        if missing := [name for name, port in self.inputs.items() if name not in fed and not port.is_optional]:
            raise InvalidArgumentError(f"{path} takes {list(self.inputs)}, but these are missing: {missing}") from None


def shape_text(sizes: Any) -> str:
    """Show sizes that are numbers or names. An open one is None or negative."""
    shown = ["?" if size is None or (not isinstance(size, str) and size < 0) else str(size) for size in sizes]
    return f"[{', '.join(shown)}]"
