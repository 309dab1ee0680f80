"""The table of rules, which each module of this package adds a family to. A rule translates one ONNX op.

It takes the node's inputs as Values, with None for one that is left out, and the attributes as keywords, with the
defaults of the op's schema. It emits nodes through `building`, and returns a Value or a list of them. It may also name
`opset`, the version of its domain, and `outputs`, which says for each of the node's outputs whether it is asked for.

An attribute that the rule does not name is refused, as is whatever it raises UnimplementedError for. An op that the
standard defines by a function needs no rule, unless one gives a faster graph.
"""

from __future__ import annotations

import pkgutil
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from importlib import import_module
from inspect import Parameter, Signature, signature
from typing import Any, TypeVar

from mmrt.errors import InvalidArgumentError, UnimplementedError
from mmrt.frontends.onnx.building import Value

Rule = Callable[..., Any]
F = TypeVar("F", bound=Rule)

_RULES: dict[str, Rule] = {}


def rule(*ops: str) -> Callable[[F], F]:
    """Decorate the rule of these ops. One outside the standard's domain is named as in "com.microsoft::Gelu"."""

    def register(translate: F) -> F:
        for op in ops:
            name = op if "::" in op else f"ai.onnx::{op}"
            assert name not in _RULES, f"{name} has two rules"
            _RULES[name] = translate
        return translate

    return register


def with_attributes_of(inner: Rule) -> Callable[[F], F]:
    """Decorate a rule that passes its other keywords on to `inner`, so that it names the attributes which that does."""

    def extend(translate: F) -> F:
        own = [each for each in signature(translate).parameters.values() if each.kind is not Parameter.VAR_KEYWORD]
        added = [each for each in signature(inner).parameters.values() if each.kind is Parameter.KEYWORD_ONLY]
        translate.__signature__ = Signature(own + added)  # type: ignore[attr-defined]
        return translate

    return extend


@cache
def all_rules() -> Mapping[str, Rule]:
    for family in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{family.name}")
    return _RULES


def find(op: str) -> Rule | None:
    return all_rules().get(op)


_signature = cache(signature)


def apply(
    translate: Rule, inputs: Sequence[Value | None], attributes: Mapping[str, Any], **context: Any
) -> Sequence[Value | None]:
    parameters, given = _signature(translate).parameters, list(inputs)
    named = {name for name, parameter in parameters.items() if parameter.kind is Parameter.KEYWORD_ONLY}
    for name in attributes.keys() - (named - {"outputs"}):
        raise UnimplementedError(f"its attribute {name} is not handled")
    while given and given[-1] is None:
        given.pop()
    keywords = {name: value for name, value in context.items() if name in named} | dict(attributes)
    try:
        _signature(translate).bind(*given, **keywords)
    except TypeError as error:
        if "too many" in str(error):
            raise UnimplementedError(f"its input number {len(given) - 1} is not handled") from None
        raise InvalidArgumentError(f"its inputs or attributes do not suit its op: {error}") from None
    results = translate(*given, **keywords)
    return [results] if isinstance(results, Value) else results
