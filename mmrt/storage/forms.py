"""The forms of the JSON and packed data that a package stores, against which it is checked before any use.

A form is a type; a tuple of alternatives; a list of the one form of all items, or of a form for each; `{str: form}` for
a dict with any keys; or a dict of its keys' forms, in which a key that ends in "?" may be absent.
"""

from __future__ import annotations

from types import NoneType
from typing import Any

_TENSOR = {"tensor": (str, NoneType), "dtype": (str, NoneType), "shape": ([int], NoneType)}


def _signatures(tensor: dict[str, Any]) -> dict[type, Any]:
    value = tensor, tensor | {"kind": str, "parts": [tensor]}  # the second is a sparse or ragged tensor
    return {str: {"inputs": {str: value}, "outputs": {str: value}}}


SIGNATURES = _signatures(_TENSOR | {"optional": bool})
SERVING = {
    "signatures": _signatures(_TENSOR | {"optional?": bool}),
    "restore": (str, NoneType),
    "init": [str],
    "assets": {str: str},
    "omitted?": [str],
    "outputs?": [[str, int]],
}


def conforms(value: Any, form: Any) -> bool:
    if type(form) is tuple:
        return any(conforms(value, each) for each in form)
    if type(value) is tuple:  # which is how a list comes back from `unpack`
        value = list(value)
    if type(form) is type or type(value) is not type(form):
        return type(value) is form
    if type(form) is list:
        forms = form * len(value) if len(form) == 1 else form
        return len(value) == len(forms) and all(map(conforms, value, forms))
    if str in form:
        return all(conforms(each, form[str]) for each in value.values())
    expected = {key.rstrip("?"): each for key, each in form.items() if key[-1] != "?" or key[:-1] in value}
    return value.keys() == expected.keys() and all(conforms(value[key], each) for key, each in expected.items())
