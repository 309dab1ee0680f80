"""What `mmrt.torch` does to a module: building it without weights, giving it some, and barring those it still lacks."""

from __future__ import annotations

import copy
import logging
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from mmrt.errors import Error, FailedPreconditionError, InvalidArgumentError

_MOST_NAMED = 20  # keys in one message

_log = logging.getLogger("mmrt")


class Binding(NamedTuple):
    missing_keys: list[str]  # in the module, but not in the file
    unexpected_keys: list[str]  # in the file, but not in the module


class _Slot(NamedTuple):
    """A place where a module keeps a tensor. `key` is its dotted name from the root."""

    key: str
    owner: Any
    attribute: str
    tensor: Any


class _Building(threading.local):
    # Inside `empty_parameters`, the meta parameter that stands in for each real one, so that shared ones stay shared.
    stand_ins: Any = None


_building = _Building()


@contextmanager
def empty_parameters() -> Iterator[None]:
    """Build modules with their parameters on the meta device, but with real buffers, which no file may hold.

    Like `torch.device`, it acts on the calling thread alone.
    """
    with _standing_in(WeakIdKeyDictionary()):
        yield


@contextmanager
def _standing_in(stand_ins: Any) -> Iterator[None]:
    before = _building.stand_ins
    try:
        _building.stand_ins = stand_ins
        yield
    finally:
        _building.stand_ins = before


def _stand_in(module: Any, name: str, parameter: Any) -> Any:
    stand_ins = _building.stand_ins
    if stand_ins is None or parameter.is_meta or is_lazy(parameter):
        return None
    if parameter not in stand_ins:
        stand_ins[parameter] = Parameter(parameter.to("meta"), parameter.requires_grad)
        vars(stand_ins[parameter]).update(vars(parameter))
    return stand_ins[parameter]


# Once and for good: torch loops over its hooks with no lock, so adding or removing one fails another thread's loop.
torch.nn.modules.module.register_module_parameter_registration_hook(_stand_in)


class Binder:
    """Gives `module` the tensors of the file at `path`, through `load_state_dict` and so through its hooks."""

    def __init__(self, module: Any, path: str) -> None:
        self._module, self._path = module, path
        self.own = module.state_dict(keep_vars=True)
        self._float_types = {
            name: value.dtype
            for name, value in self.own.items()
            if torch.is_tensor(value) and value.is_floating_point()
        }
        tied: dict[int, list[str]] = {}
        for name, value in self.own.items():
            tied.setdefault(id(value), []).append(name)
        self._ties = {name: names for names in tied.values() for name in names}
        self._hooked = tuple(prefix for prefix, part in _parts(module) if _has_hooks(part))

    def may_convert(self, name: str) -> bool:
        """Say whether a hook sees this key, and so may rename or reshape it."""
        return name.startswith(self._hooked)

    def assign(self, state: dict[str, Any], left_out: list[str], device: Any, strict: bool) -> Binding:
        """Make `state` the module's own. `left_out` names the file's other tensors."""
        for name, value in state.items():
            if not self.may_convert(name):
                self._require_fit(name, value)
        aliases = {alias: value for name, value in state.items() for alias in self._ties.get(name, ())}
        before = _slots(self._module)
        reported = self._load(aliases | state, device)
        self._tie_again(before)

        absent = set(reported.missing_keys)
        missing = [name for name in reported.missing_keys if absent.issuperset(self._ties.get(name, ()))]
        binding = Binding(missing, [*left_out, *reported.unexpected_keys])
        if strict and missing:
            cause = _prefix_at_fault(missing, binding.unexpected_keys) or (
                f"Missing keys: {_some(missing)}. Unexpected keys: {_some(binding.unexpected_keys)}."
            )
            raise InvalidArgumentError(f"{self._path} does not fit the module. {cause}")
        _bar_meta_tensors(self._module)
        return binding

    def log_other_floats(self, state: dict[str, Any]) -> None:
        """Warn if `state` has changed the module's float type, which its inputs then have to match."""
        changes = Counter(
            (value.dtype, built)
            for name, value in state.items()
            if (built := self._float_types.get(name, value.dtype)) != value.dtype
        )
        for (stored, built), count in changes.most_common(1):
            message = "%s: %d tensors are %s, and stay so in a module that was built with %s. dtype= converts them."
            _log.warning(message, self._path, count, stored, built)

    def _require_fit(self, name: str, value: Any) -> None:
        current = self.own[name]
        if not isinstance(current, torch.Tensor):  # a module's extra state
            return
        if value.shape != current.shape:
            raise InvalidArgumentError(
                f"{self._path}: {name!r} has shape {[*value.shape]}, but the module needs {[*current.shape]}"
            )
        if current.requires_grad and not (value.is_floating_point() or value.is_complex()):
            raise InvalidArgumentError(f"{self._path}: {name!r} is {value.dtype}, but the module needs {current.dtype}")

    def _load(self, state: dict[str, Any], device: Any) -> Any:
        try:
            with device if self._hooked else nullcontext():  # a tensor that a hook makes belongs with the rest
                reported = self._module.load_state_dict(state, strict=False, assign=True)
        except Error:
            raise
        except RuntimeError as error:
            raise InvalidArgumentError(f"{self._path} does not fit the module. {error}") from error
        # A subclass's own `load_state_dict` may return nothing.
        return reported or Binding([n for n in self.own if n not in state], [n for n in state if n not in self.own])

    def _tie_again(self, before: list[_Slot]) -> None:
        """`load_state_dict` gives each slot a parameter of its own, even where several held the same one."""
        first: dict[int, _Slot] = {}
        for slot in before:
            value = getattr(slot.owner, slot.attribute, None)
            if value is slot.tensor or value is None:
                continue
            chosen = first.setdefault(id(slot.tensor), slot._replace(tensor=value))
            if value is not chosen.tensor and not _are_equal(value, chosen.tensor):
                raise InvalidArgumentError(
                    f"{self._path}: {chosen.key!r} and {slot.key!r} differ, but the module ties them"
                )
        for slot in before:
            if id(slot.tensor) in first:
                _put(slot, first[id(slot.tensor)].tensor)


@contextmanager
def changing(module: Any) -> Iterator[None]:
    """Let real parameters be set, even inside `empty_parameters`, and after an error put back what the module held."""
    slots, attributes = _slots(module), [(vars(part), dict(vars(part))) for part in module.modules()]
    # Under this option torch keeps each tensor object, and swaps what it holds.
    swaps = torch.__future__.get_swap_module_params_on_conversion()
    contents = [(slot.tensor, copy.copy(slot.tensor)) for slot in slots if swaps]
    try:
        with _standing_in(None):
            yield
    except BaseException:
        for held, before in attributes:  # which a hook or `set_extra_state` may have set
            held.update(before)
        for slot in slots:
            _put(slot, slot.tensor)
        for tensor, before in contents:
            torch.utils.swap_tensors(tensor, before)
        raise


def _parts(module: Any) -> Iterator[tuple[str, Any]]:
    """Give the module and all those inside it, each with the prefix of its keys."""
    for name, part in module.named_modules(remove_duplicate=False):
        yield f"{name}." if name else "", part


def _slots(module: Any) -> list[_Slot]:
    return [
        _Slot(prefix + attribute, part, attribute, tensor)
        for prefix, part in _parts(module)
        for attribute, tensor in (*part._parameters.items(), *part._buffers.items())
        if tensor is not None
    ]


def _put(slot: _Slot, tensor: Any) -> None:
    if getattr(slot.owner, slot.attribute, None) is not tensor:
        setattr(slot.owner, slot.attribute, tensor)


def _has_hooks(part: Any) -> bool:
    return (
        bool(part._load_state_dict_pre_hooks)
        or type(part)._load_from_state_dict is not Module._load_from_state_dict
        or type(part).load_state_dict is not Module.load_state_dict
    )


def _are_equal(a: Any, b: Any) -> bool:
    return bool(a.shape == b.shape and (a.data_ptr() == b.data_ptr() or torch.equal(a, b)))


def _prefix_at_fault(missing: list[str], unexpected: list[str]) -> str | None:
    """Say how to mend it, if most missing keys are in the file with one prefix more or less."""
    if prefix := _usual_prefix(unexpected, set(missing), len(missing) / 2):
        return f"Its keys have the prefix {prefix!r}. Pass rename=lambda key: key.removeprefix({prefix!r})"
    if prefix := _usual_prefix(missing, set(unexpected), len(missing) / 2):
        return f"Its keys lack the prefix {prefix!r}. Pass rename=lambda key: {prefix!r} + key"
    return None


def _usual_prefix(longer: list[str], shorter: set[str], threshold: float) -> str | None:
    """Return the prefix whose removal turns most of `longer` into keys of `shorter`, if more than `threshold`."""
    most = max(map(len, shorter), default=0)
    prefixes = Counter(
        key[:cut]
        for key in longer
        for cut in range(max(len(key) - most, 1), len(key))
        if key[cut - 1] == "." and key[cut:] in shorter
    )
    return next((prefix for prefix, count in prefixes.most_common(1) if count > threshold), None)


def _some(names: list[str]) -> str:
    more = len(names) - _MOST_NAMED
    return f"{names[:_MOST_NAMED]} and {more} more" if more > 0 else str(names)


def _lacking(names: list[str]) -> FailedPreconditionError:
    return FailedPreconditionError(
        f"{_some(names)} are on the meta device, as the file did not hold them. "
        "Set them, or build the module under mmrt.torch.empty_parameters(), which keeps buffers real."
    )


class _Missing(torch.Tensor):  # type: ignore[misc]
    """A meta tensor that refuses to be computed with. Given a plain one, torch may return garbage and no error."""

    key: str

    __torch_function__ = torch._C._disabled_torch_function_impl

    @classmethod
    def like(cls, tensor: Any, key: str) -> Any:
        with torch.inference_mode(False):  # torch cannot take an inference tensor for the view of an ordinary one
            missing = torch.Tensor._make_subclass(cls, torch.empty(tensor.shape, dtype=tensor.dtype, device="meta"))
        missing.key = key
        return missing

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = op.overloadpacket.__name__, kwargs or {}
        keys = [each.key for each in torch.utils._pytree.tree_leaves((args, kwargs)) if isinstance(each, cls)]
        # These read no values. `state_dict`, `half`, `deepcopy` and `to_empty` are made of them.
        if not (name in ("detach", "clone", "to", "_to_copy") or name.endswith("_like") or name.startswith("new_")):
            raise _lacking(keys)
        result = super().__torch_dispatch__(op, types, args, kwargs)
        return cls.like(result, keys[0]) if result.is_meta else result


def _bar_meta_tensors(module: Any) -> None:
    """Make whatever computes with a tensor that has no data raise, until that tensor is set."""
    slots = _slots(module)
    unregistered = [
        _Slot(prefix + attribute, part, attribute, value)
        for prefix, part in _parts(module)
        for attribute, value in vars(part).items()
        if type(value) is torch.Tensor
    ]
    barred: dict[int, Any] = {}
    for key, owner, attribute, tensor in (*slots, *unregistered):
        if tensor.is_meta and not is_lazy(tensor):
            missing = _Missing.like(tensor, key)
            if isinstance(tensor, Parameter):
                missing = Parameter(missing, tensor.requires_grad)
            setattr(owner, attribute, barred.setdefault(id(tensor), missing))

    # `forward` is refused outright, as it may send its inputs to the device of a weight that it never reads.
    def check(root: Any, inputs: Any) -> None:
        if keys := [slot.key for slot in _slots(root) if slot.tensor.is_meta]:
            raise _lacking(keys)
        hook.remove()

    if any(slot.tensor.is_meta for slot in slots):
        hook = module.register_forward_pre_hook(check)
