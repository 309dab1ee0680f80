"""Which names each Cython include takes from the others of its extension, with which it shares one namespace."""

import re

from tests.support import ROOT

_DEFINED = re.compile(
    r"^(?:c?p?def (?:class|enum) |ctypedef struct )(\w+)"  # a type
    r"|^c?p?def [^(=\n]*?(\w+)\("  # a function
    r"|^(?:cdef [\w *]*?[ *])?(\w+) = "  # a variable
    r"|^    ([A-Z][A-Z_]+) = ",  # a member of an enum
    re.MULTILINE,
)
_PROSE = re.compile(r'"""[\s\S]*?"""|#.*|"[^"\n]*"')


def needs_of_includes():
    """Yield each include's path, and the names that it uses by the file that defines them."""
    for extension in sorted((ROOT / "mmrt").rglob("*.pyx")):
        paths = [
            extension.parent / name for name in re.findall(r'^include "(.*)"', extension.read_text(), re.MULTILINE)
        ]
        code = {path: _PROSE.sub("", path.read_text()) for path in paths}
        defined = {path: dict.fromkeys(map("".join, _DEFINED.findall(text))) for path, text in code.items()}
        for path, text in code.items():
            used = {
                *re.findall(r"(?<![.\w])(\w+)\(", text),
                *re.findall(r"(?<![.\w])([A-Z]\w+|[a-z]+_\w+|forks)\b", text),
            }
            used -= {*defined[path], *re.findall(r"^ +c?p?def [^(=\n]*?(\w+)\(", text, re.MULTILINE)}
            needs = {other.name: [name for name in defined[other] if name in used] for other in paths}
            yield path, {name: names for name, names in needs.items() if names}
