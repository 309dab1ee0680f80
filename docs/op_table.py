"""Write the table of ops in ops.md from the registry: `python -m docs.op_table`."""

from __future__ import annotations

import re
from pathlib import Path

from mmrt.compiler.lowering import LOWERINGS
from mmrt.ops.registry import builtin_ops, find
from mmrt.passes.canonicalise import VARIANTS
from mmrt.passes.splitting import SPLITS

PAGE = Path(__file__).with_name("ops.md")
_HEADER = "| family | native in float32 | the rest |\n"
_NATIVE = {*LOWERINGS, *VARIANTS, *SPLITS}


def table() -> str:
    families: dict[str, tuple[list[str], list[str]]] = {}
    for name in builtin_ops():
        definition = find(name)
        native = name in _NATIVE or definition.view_inputs is not None
        families.setdefault(definition.family, ([], []))[not native].append(f"`{name}`")
    rows = (f"| {family} | {' '.join(a)} | {' '.join(b)} |\n" for family, (a, b) in sorted(families.items()))
    return f"{_HEADER}|---|---|---|\n{''.join(rows)}"


if __name__ == "__main__":
    PAGE.write_text(re.sub(rf"{re.escape(_HEADER)}(\|.*\n)*", lambda _: table(), PAGE.read_text()))
