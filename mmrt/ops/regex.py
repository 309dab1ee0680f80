"""Regular expressions. TensorFlow's are RE2's, so Python's `re` serves only patterns on which the two must agree."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from mmrt.errors import InvalidArgumentError
from mmrt.extras import library
from mmrt.ops._rows import as_bytes, mapping
from mmrt.ops.registry import Compute, op, plain, require

# A run of printable ASCII characters and of sets of them, such as the punctuation that Keras strips. Only the
# last may repeat, so that Python has nothing to backtrack over.
_ESCAPED = rb"\\[ -/:-@\[-`{-~]"
_MEMBER = rb"(?:%s|(?![\]\\-]|\[:)[ -~])" % _ESCAPED
_RANGE = rb"(%s)(?:-(%s))?" % (_MEMBER, _MEMBER)
_ATOM = re.compile(rb"(?P<one>%s|(?![\\.+*?()|\[\]{}^$])[ -~])|\[(?!\^)(?P<set>(?:%s)+)\]" % (_ESCAPED, _RANGE))
_CLASSES = {rb"\d": b"[0-9]", rb"\s": b"[\t\n\f\r ]", rb"\w": b"[0-9A-Za-z_]"}
_ONE_CHARACTER = re.compile(
    rb"[\xc2-\xdf][\x80-\xbf]|[\xe0-\xef][\x80-\xbf]{2}|[\xf0-\xf4][\x80-\xbf]{3}|.?", re.DOTALL
)


def _translated(pattern: bytes) -> bytes | None:
    """Return a simple pattern in Python's syntax, or None for any other."""
    if pattern.removesuffix(b"+") in _CLASSES:
        return _CLASSES[pattern[:2]] + pattern[2:]
    atoms, at = [], 0
    while atom := _ATOM.match(pattern, at):
        spans = re.findall(_RANGE, atom["set"]) if atom["set"] else [(atom["one"], b"")]
        ends = [(low[-1], (high or low)[-1]) for low, high in spans]
        require(all(low <= high for low, high in ends), f"the pattern {pattern!r} has a range that falls")
        atoms.append(b"[%s]" % b"".join(rb"\x%02x-\x%02x" % pair for pair in ends))
        at = atom.end()
    return b"".join(atoms) + pattern[at:] if atoms and pattern[at:] in (b"", b"+") else None


@lru_cache(maxsize=64)
def _compiled(pattern: bytes) -> Any:
    if simple := _translated(pattern):
        return re.compile(simple)
    re2 = library("re2", "regex")
    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(pattern, options)
    except re2.error as error:
        raise InvalidArgumentError(f"the pattern {pattern!r} is not valid: {error}") from None


def _single_characters(compiled: Any) -> bytes:
    """Return the characters of a simple pattern that is just one set, or nothing for any other pattern."""
    is_simple = isinstance(compiled, re.Pattern)
    return bytes(code for code in range(128) if is_simple and compiled.fullmatch(bytes([code])))


@lru_cache(maxsize=64)
def _replacer(pattern: bytes, rewrite: bytes, everywhere: bool) -> Callable[[bytes], bytes]:
    compiled = _compiled(pattern)
    pieces = re.findall(rb"\\([0-9])|(\\\\|[^\\]+)|(\\)", rewrite)
    require(
        not any(stray or int(group or 0) > compiled.groups for group, _, stray in pieces),
        f"the rewrite {rewrite!r} has a stray backslash, or names a group that the pattern lacks",
    )
    parts = [int(group) if group else text.replace(b"\\\\", b"\\") for group, text, _ in pieces]
    if everywhere and not rewrite and (deleted := _single_characters(compiled)):  # as Keras strips punctuation
        return lambda text: text.translate(None, deleted)
    if isinstance(compiled, re.Pattern) and b"\\" not in rewrite:
        return lambda text: compiled.sub(rewrite, text, 0 if everywhere else 1)

    def replace(text: bytes) -> bytes:
        # RE2's own loop, which its Python binding lacks: an empty match may not touch the match before it.
        out, at, last_end = [], 0, -1
        while match := compiled.search(text, at):
            start, end = match.span()
            if end == last_end:
                if at == len(text):
                    break
                skipped: Any = _ONE_CHARACTER.match(text, at)
                out.append(skipped[0])
                at = skipped.end()
                continue
            out += text[at:start], *(match[part] or b"" if isinstance(part, int) else part for part in parts)
            at = last_end = end
            if not everywhere:
                break
        return b"".join((*out, text[at:]))

    return replace


@op("StaticRegexReplace", returns="string")
def static_regex_replace(*, pattern: str, rewrite: str, replace_global: bool = True) -> Compute:
    return mapping(_replacer(as_bytes(pattern), as_bytes(rewrite), replace_global))


@op("RegexReplace", returns="string")
def regex_replace(*, replace_global: bool = True) -> Compute:
    return lambda x, pattern, rewrite: mapping(_replacer(pattern.item(), rewrite.item(), replace_global))(x)


def _matching(pattern: bytes) -> Compute:
    match = _compiled(pattern).fullmatch
    return mapping(lambda text: match(text) is not None, bool)


@op("StaticRegexFullMatch", returns="bool")
def static_regex_full_match(*, pattern: str) -> Compute:
    return _matching(as_bytes(pattern))


plain("RegexFullMatch", lambda x, pattern: _matching(pattern.item())(x), "bool")
