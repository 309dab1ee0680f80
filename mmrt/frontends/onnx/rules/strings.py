"""Strings, and counting n-grams."""

from __future__ import annotations

from mmrt import dtypes
from mmrt.errors import UnimplementedError
from mmrt.frontends.onnx.building import Value, emit, emit_all
from mmrt.frontends.onnx.rules import rule
from mmrt.ops.registry import check_choice, require

_OWN_CASE_RULES = ("tr", "az", "lt")  # the languages in which a letter's other case is not the usual one


@rule("StringConcat")
def concat(a: Value, b: Value) -> Value:
    return a + b


@rule("StringSplit")
def split(x: Value, *, delimiter: str = "", maxsplit: int = -1) -> list[Value]:
    return emit_all("onnx.StringSplit", x, delimiter=delimiter, maxsplit=maxsplit)


@rule("RegexFullMatch")
def regex_full_match(x: Value, *, pattern: str) -> Value:
    return emit("StaticRegexFullMatch", x, pattern=pattern)


@rule("StringNormalizer")
def normalise(
    x: Value, *, case_change_action: str, is_case_sensitive: int, locale: str = "", stopwords: tuple[str, ...] = ()
) -> Value:
    check_choice("case_change_action", case_change_action, ("NONE", "LOWER", "UPPER"))
    if locale.lower().startswith(_OWN_CASE_RULES):
        raise UnimplementedError(f"its attribute locale={locale!r} is not handled")
    attrs = {"case": case_change_action, "is_case_sensitive": bool(is_case_sensitive), "stopwords": stopwords}
    return emit("onnx.StringNormalizer", x, **attrs)


@rule("TfIdfVectorizer")
def tf_idf(
    x: Value,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: tuple[int, ...],
    ngram_indexes: tuple[int, ...],
    pool_int64s: tuple[int, ...] = (),
    pool_strings: tuple[str, ...] = (),
    weights: tuple[float, ...] = (),
) -> Value:
    check_choice("mode", mode, ("TF", "IDF", "TFIDF"))
    pool = pool_strings if x.dtype is dtypes.STRING else pool_int64s
    require(pool, f"it has no pool of n-grams for an input of {x.dtype}")
    require(len(weights) in (0, len(ngram_indexes)), "it needs a weight for each n-gram, or none")
    attrs = {"shortest": min_gram_length, "longest": max_gram_length, "most_skipped": max_skip_count}
    weights = weights if weights and mode != "TF" else (1.0,) * len(ngram_indexes)
    table = {"pool": pool, "starts": ngram_counts, "columns": ngram_indexes, "weights": weights}
    return emit("onnx.CountNgrams", x, counts_once=mode == "IDF", **attrs, **table)
