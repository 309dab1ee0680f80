"""Fuzzing. `python -m fuzz --help` says how to run it.

A target is a module here whose name has no leading underscore. It has:

- `seeds(folder)`, which yields the inputs to start from, as bytes;
- `run(data, folder)`, which hands one input to mmrt. To raise anything but an `mmrt.errors.Error` is a find;
- perhaps `mutate(data, seed)`, which returns a changed input, or None to leave that to libFuzzer;
- `EXTERNAL = True`, if it needs the `external` extra.

`folder` is a scratch folder. A target gets its input past any checksum, or nothing behind that would be reached.
"""

import pkgutil
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from types import ModuleType

from mmrt.errors import Error

TARGETS = [
    module.name for module in pkgutil.iter_modules(__path__) if not (module.name.startswith("_") or module.ispkg)
]


def load(name: str) -> ModuleType:
    return import_module(f"fuzz.{name}")


def accepts(target: ModuleType, data: bytes, folder: Path) -> bool:
    """Run one input, and say whether mmrt took it without an error."""
    with suppress(Error):
        target.run(data, folder)
        return True
    return False
