"""Running a bound module inside the guard of its file, where that file could be overwritten under it."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch

from mmrt._core import Allocation, Guard, MMapAllocation, is_at_risk, protect_views

# By the copy-on-write mapping that weights lie in, so that a file is let go with its last weight.
_guards: weakref.WeakKeyDictionary[Allocation, Guard] = weakref.WeakKeyDictionary()
_hooks: weakref.WeakKeyDictionary[Any, _Hooks] = weakref.WeakKeyDictionary()


class _Calls(threading.local):
    def __init__(self) -> None:
        self.entered: list[tuple[_Hooks, Guard]] = []


_calls = _Calls()


def guard_calls(module: Any, twins: Mapping[Allocation, Allocation | None]) -> None:
    """Guard each call of `module`, or of a module inside it. `twins` gives its weights' mapping of each file.

    Where a lease protects the file, or nothing can change it, the module is left as it is.
    """
    exposed = []
    for file, twin in twins.items():
        if not (isinstance(file, MMapAllocation) and twin is not None):
            continue
        if is_at_risk(file):
            _guards[twin] = Guard((file,))
            exposed.append(twin)
        else:
            protect_views((file, twin), always=True)
    for part in module.modules() if exposed else ():
        addresses = [_address(tensor) for tensor in (*part.parameters(), *part.buffers())]
        used = [twin for twin in exposed if any(0 <= address - twin.address < twin.nbytes for address in addresses)]
        if used and not isinstance(part, torch.jit.ScriptModule):
            if part not in _hooks:
                _hooks[part] = _Hooks().added_to(part)
            _hooks[part].twins = [*filter(lambda twin: twin(), _hooks[part].twins), *map(weakref.ref, used)]
        else:
            _protect(used)  # TorchScript takes no hooks


def _address(tensor: Any) -> int:
    return (
        0
        if tensor.is_meta or tensor.layout != torch.strided or torch.nn.parameter.is_lazy(tensor)
        else tensor.data_ptr()
    )


def _protect(twins: list[Allocation]) -> None:
    protect_views([*(file for twin in twins for file in _guards[twin].files), *twins], always=True)


class _Hooks:
    """Those of one module. A compiler runs its weights without them, so before that they move to the host's copy."""

    def __init__(self) -> None:
        self.number = id(self)  # which a compiler takes for a constant
        self.twins: list[weakref.ref[Allocation]] = []

    def added_to(self, module: Any) -> _Hooks:
        module.register_forward_pre_hook(self.enter, prepend=True)
        module.register_forward_hook(self.leave, always_call=True)
        module.__prepare_scriptable__ = _BeforeScripting(module)
        return self

    def enter(self, module: Any, inputs: Any) -> None:
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            _protect_for_compiler(self.number)
            return
        guard = Guard(file for twin in self.living() for file in _guards[twin].files)
        guard.__enter__()
        _calls.entered.append((self, guard))

    def leave(self, module: Any, inputs: Any, result: Any) -> None:
        # torch also calls this after `enter` has raised.
        if not torch.compiler.is_compiling() and _calls.entered and _calls.entered[-1][0] is self:
            _calls.entered.pop()[1].__exit__(None, None, None)

    def living(self) -> list[Allocation]:
        return [twin for reference in self.twins if (twin := reference()) is not None]

    def __reduce__(self) -> tuple[Any, ...]:
        return _Hooks, ()  # a copy of the module has weights of its own


def _protect_for_compiler(number: int) -> None:
    for hooks in list(_hooks.values()):
        if hooks.number == number:
            _protect(hooks.living())


# As `torch.compiler.assume_constant_result` marks it, to be run and not traced. That would import the whole compiler.
_protect_for_compiler._dynamo_marked_constant = True  # type: ignore[attr-defined]


class _BeforeScripting:
    """What `torch.jit.script` calls first. It cannot compile the hooks, so they go."""

    def __init__(self, module: Any) -> None:
        self._module = weakref.ref(module)

    def __call__(self) -> Any:
        return _without_hooks(self._module())

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (_without_hooks, self._module())


def _without_hooks(module: Any) -> Any:
    if hooks := _hooks.pop(module, None):
        _protect(hooks.living())
    for table in (module._forward_pre_hooks, module._forward_hooks):
        for key in [key for key, hook in table.items() if isinstance(getattr(hook, "__self__", None), _Hooks)]:
            del table[key]
    del module.__prepare_scriptable__
    return module.__prepare_scriptable__() if hasattr(module, "__prepare_scriptable__") else module
