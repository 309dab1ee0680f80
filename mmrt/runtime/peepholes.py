"""Merging neighbouring maps into one pass. Activations such as swish and hard swish are otherwise bound by loads."""

from __future__ import annotations

from math import inf

import numpy as np

from mmrt.runtime.values import Buffer, Map, Operand, Recorder

# A ramp is clamp((x + before) * factor + after, low, high). These are its terms, in the order that it applies them.
_BEFORE, _FACTOR, _AFTER, _LOW, _HIGH = range(5)
_NEUTRAL = (-0.0, 1.0, -0.0, -inf, inf)
_TERMS = {"add": (_BEFORE, _AFTER), "mul": (_FACTOR,), "max": (_LOW,), "min": (_HIGH,)}


def merge_maps(maps: list[Map], temporary: set[Buffer], recorder: Recorder) -> list[Map]:
    merged: list[Map] = []
    terms: dict[int, float] = {}  # of the last map, if it is or could become a ramp
    for item in maps:
        last = merged[-1] if merged else None
        source, number = _by_number(item)
        follows = last and last.out[0] in temporary and last.out[0].readers == 1 and last.columns == item.columns
        if last and follows and last.op == "sigmoid" and item.op == "mul" and last.out in (item.a, item.b):
            last.op, last.b, last.out = "gate", item.b if item.a == last.out else item.a, item.out
        elif last and follows and terms and source == last.out and _extend(terms, item.op, number):
            values = np.array([terms.get(term, neutral) for term, neutral in enumerate(_NEUTRAL)], np.float32)
            last.a, last.b = _by_number(last)[0] or last.a, (recorder.constant(values).buffer, 0, ((item.rows, 0),), 0)
            last.op, last.out = "ramp", item.out
        else:
            merged.append(item)
            terms = {} if source is None else {_TERMS[item.op][0]: number}
    return merged


def _by_number(item: Map) -> tuple[Operand | None, float]:
    """Return the other operand of a map that applies a finite constant, and that constant."""
    if item.op in _TERMS and item.b:
        for source, (buffer, *_) in ((item.a, item.b), (item.b, item.a)):
            if buffer.array is not None and buffer.size == 1 and abs(number := buffer.array.item()) < inf:
                return source, number
    return None, 0.0


def _extend(terms: dict[int, float], op: str, number: float) -> bool:
    """Add one more step to a ramp, if the order of its terms allows."""
    if op == "mul" and 1e-10 < number < 1e10 and not terms.keys() & {_FACTOR, _AFTER}:
        terms.update(
            {term: terms[term] * number for term in (_LOW, _HIGH) if term in terms}
        )  # it commutes with a clamp
        terms[_FACTOR] = number
        return True
    term = next((term for term in _TERMS[op] if term > max(terms)), None)
    if term is not None:
        terms[term] = number
    return term is not None
