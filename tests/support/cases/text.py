"""Strings, examples, and ragged and sparse tensors."""

import base64
import math

import numpy as np

from tests.support.cases import TESTED_ELSEWHERE, case

TABLE_OPS = (
    *("HashTable", "MutableHashTable", "MutableHashTableOfTensors", "InitializeTable", "InitializeTableFromTextFile"),
    *(f"LookupTable{verb}" for verb in ("Import", "Insert", "Find", "Size", "Export")),
)
TESTED_ELSEWHERE |= {*TABLE_OPS, *(f"{op}V2" for op in TABLE_OPS), "LookupTableRemoveV2", "ReadFile"}
TESTED_ELSEWHERE |= {"Print", "PrintV2"}

LETTERS = [letter.encode() for letter in "aaabbZ09  ,,.-_'\\\"[]\t\n\v\0éßΣ€😀"]
MALFORMED = [*LETTERS, b"\xff", b"\x80", b"\xe2\x82", b"\xed\xa0\x80"]
KERAS_PUNCTUATION = r'[!"#$%&()\*\+,-\./:;<=>?@\[\\\]^_`{|}~\']'
PATTERNS = (
    *(
        KERAS_PUNCTUATION,
        "a",
        "ab",
        "[a-b0-9]",
        r"[\[ ]\.",
        "[,-]",
        "a[ab]+",
        r"\w",
        r"\d+",
        "[[:alpha:]]+",
        r"\pL",
        r"\s+",
        r"\b",
        "^",
        "$",
    ),
    *("", "a*", "(a)|(b)", "[^a]", ".", "(?i)z|σ", r"(\w*).*", "(?s).*"),  # noqa: RUF001
)


def tf():
    import tensorflow

    return tensorflow


def filled(shape, make):
    return np.array([make() for _ in range(math.prod(shape))], object).reshape(shape)


def strings(d, shape=None, letters=LETTERS, sizes=(0, 1, 2, 5, 12)):
    shape = d.shape(0, 2) if shape is None else shape
    return tf().constant(filled(shape, lambda: b"".join(d.pick(*letters) for _ in range(d.pick(*sizes)))), "string")


def unit(d):
    return d.pick("BYTE", "UTF8_CHAR")


def splits(d, rows=None, dtype="i8"):
    return np.cumsum([0, *d.rng.integers(0, 4, d.pick(0, 1, 4) if rows is None else rows)]).astype(dtype)


case("StringStrip")(lambda d: {"input": strings(d)})
case("StringLength")(lambda d: {"input": strings(d, letters=MALFORMED), "unit": unit(d)})
case("StringLower StringUpper")(lambda d: {"input": strings(d, letters=MALFORMED), "encoding": d.pick("", "utf-8")})
case("StringJoin")(
    lambda d: {"inputs": [strings(d, d.pick([], [2, 3])) for _ in range(d.size(3))], "separator": d.pick("", "é-")}
)
case("ReduceJoin")(
    lambda d: {
        "inputs": strings(d, [2, d.pick(0, 1, 3), 2]),
        "reduction_indices": d.rng.permutation(d.axes(3)),
        "keep_dims": d.chance(),
        "separator": d.pick("", "+"),
    }
)
case("UnsortedSegmentJoin")(
    lambda d: {
        "inputs": strings(d, [4, 2]),
        "segment_ids": d.rng.integers(0, 3, d.pick([4], [4, 2])),
        "num_segments": d.pick(3, 5),
        "separator": d.pick("", "+"),
    }
)


@case("Substr")
def _(d):
    shape, kind = d.pick([], [3], [2, 3]), unit(d)
    starts, lengths = d.rng.integers(-5, 6, shape), d.rng.integers(-(kind == "BYTE"), 9, shape)
    return {"input": strings(d, [2, 3], sizes=(5, 9)), "pos": starts, "len": lengths, "unit": kind}


case("StringSplit")(
    lambda d: {"input": strings(d, [d.pick(0, 9)]), "delimiter": d.pick("", " ", ",a"), "skip_empty": d.chance()}
)
case("StringSplitV2")(
    lambda d: {"input": strings(d, [d.pick(0, 19)]), "sep": d.pick("", "", ",", "aa"), "maxsplit": d.pick(-1, 0, 1, 2)}
)


@case("StringNGrams")
def _(d):
    bounds = splits(d, d.size(4), d.pick("i4", "i8"))
    return {
        "data": strings(d, [bounds[-1]]),
        "data_splits": bounds,
        "separator": d.pick(" ", ""),
        "ngram_widths": d.pick([1], [2, 1], [3], [5]),
        "left_pad": "<",
        "right_pad": ">",
        "pad_width": d.pick(-1, 0, 1, 3),
        "preserve_short_sequences": d.chance(),
    }


def hashed(d, **more):
    texts = np.array([d.rng.bytes(size) for size in (*range(70), 127, 128, 129, 500)], object)
    return {"input": texts, "num_buckets": d.pick(7, 2**62 + 1), **more}


case("StringToHashBucketFast")(hashed)
case("StringToHashBucketStrong")(lambda d: hashed(d, key=d.rng.integers(-(2**63), 2**63, 2).tolist()))
case("RegexFullMatch StaticRegexFullMatch")(
    lambda d: {"input": strings(d, [40], MALFORMED), "pattern": d.pick(*PATTERNS)}
)


@case("RegexReplace StaticRegexReplace")
def _(d):
    pattern = d.pick(*PATTERNS)
    rewrite = d.pick("", "é", r"<\0\\>", *[r"\1\1"] * pattern.startswith(("(a", r"(\w")))
    return {
        "input": strings(d, [40], MALFORMED),
        "pattern": pattern,
        "rewrite": rewrite,
        "replace_global": d.chance(0.8),
    }


@case("AsString")
def _(d):
    x = d.array(*d.shape(0, 2), dtype=d.pick("f2", "f4", "f8", "c8", "i1", "i8", "u1", "?"))
    layout = {"width": d.pick(-1, 3, 12), "fill": d.pick("", " ", "0", "+", "-", "#")}
    if x.dtype.kind in "fc":
        x = np.append(x, x.dtype.type(d.pick(np.inf, -np.inf, np.nan, 0)))
        layout |= {"precision": d.pick(-1, 0, 3), **d.pick({}, {"scientific": True}, {"shortest": True})}
    return {"input": d.pick(x, x, strings(d, letters=[b"a"])) if len(layout) == 2 else x, **layout}


@case("StringToNumber")
def _(d):
    dtype, texts = d.pick("float32", "float64", "int32", "int64", "uint32"), ["0", " 12\n", "+7", "007", "2147483647"]
    texts += ["-3"] * (dtype[0] != "u") + ["1.", "-.5E-3", "0x1.8p1", "-Infinity", "nan(1)", "1e400"] * (
        dtype[0] == "f"
    )
    return {"string_tensor": filled(d.shape(0, 2), lambda: d.pick(*texts)), "out_type": dtype}


@case("StringFormat")
def _(d):
    inputs = [d.array(*d.shape(0, 3), dtype=d.pick("f2", "f4", "f8", "i4", "?")), strings(d)]
    return {"inputs": inputs, "template": "a {} b {}.", "placeholder": "{}", "summarize": d.pick(-1, 1, 2, 3)}


def raw(d, name, sizes, **more):
    data = filled(d.shape(0, 2), lambda: d.rng.bytes(d.pick(*sizes)))
    return {name: data, "out_type": d.pick("uint8", "int16", "int32", "int64"), "little_endian": d.chance(), **more}


case("DecodeRaw")(lambda d: raw(d, "bytes", [d.pick(0, 8, 24)]))
case("DecodePaddedRaw")(lambda d: raw(d, "input_bytes", (0, 3, 8, 30), fixed_length=d.pick(8, 16)))
case("EncodeBase64")(lambda d: {"input": strings(d), "pad": d.chance()})
case("DecodeBase64")(
    lambda d: {
        "input": filled(
            [9], lambda: base64.urlsafe_b64encode(d.rng.bytes(d.pick(0, 1, 2, 9))).rstrip(d.pick(b"", b"="))
        )
    }
)


@case("UnicodeDecode UnicodeDecodeWithOffsets")
def _(d):
    encoding, errors = d.pick("UTF-8", "utf8", "UTF-16-BE", "UTF-32-BE"), d.pick("strict", "replace", "ignore")
    valid = [letter.decode().encode(encoding) for letter in LETTERS]
    return {
        "input": strings(d, letters=MALFORMED if "8" in encoding and errors != "strict" else valid),
        "input_encoding": encoding,
        "errors": errors,
        "replacement_char": d.pick(0xFFFD, 63),
        "replace_control_characters": d.chance(),
        "Tsplits": d.pick("int32", "int64"),
    }


@case("UnicodeEncode")
def _(d):
    bounds = splits(d)
    return {
        "input_values": d.rng.choice(np.int32([0, 65, 233, 0x20AC, 0xFFFE, 0x1F600, -1, 0xD800, 0x110000]), bounds[-1]),
        "input_splits": bounds,
        "output_encoding": d.pick("UTF-8", "UTF-16-BE", "UTF-32-BE"),
        "errors": d.pick("replace", "ignore"),
        "replacement_char": d.pick(0xFFFD, 63),
    }


def example(d):
    message = tf().train.Example()
    features = message.features.feature
    features["required"].float_list.value.extend(d.array(1))
    features["unread"].int64_list.value.append(1)
    for name, count in {
        "pair": 2,
        "padded": 2 * d.pick(0, 1, 3),
        "sparse": d.pick(0, 1, 3),
        "ragged": d.size(3),
    }.items():
        if d.chance(0.7):
            features[f"{name}_float32"].float_list.value.extend(d.array(count))
            features[f"{name}_int64"].int64_list.value.extend(d.rng.integers(-(2**40), 2**40, count))
            features[f"{name}_string"].bytes_list.value.extend(d.rng.bytes(d.pick(0, 3)) for _ in range(count))
        elif d.chance():
            features[f"{name}_int64"].SetInParent()
    return message.SerializeToString()


def parsing(d, shape):
    types = [d.pick("float32", "int64", "string") for _ in range(2)]
    default = {"float32": np.float32(1.5), "int64": np.int64(-1), "string": b"none"}[types[0]]
    return types, {
        "serialized": tf().constant(filled(shape, lambda: example(d)), "string"),
        "sparse_keys": [f"sparse_{kind}" for kind in set(types)],
        "sparse_types": list(set(types)),
        "dense_keys": ["required", f"pair_{types[0]}", f"padded_{types[0]}"],
        "dense_defaults": [tf().constant(x) for x in (np.float32([]), np.full((2, 1), default), default)],
        "dense_shapes": [[], [2, 1], [None, 2]],
    }


case("ParseExample")(lambda d: {**parsing(d, [d.pick(0, 1, 4)])[1], "names": tf().constant([], "string")})


@case("ParseSingleExample")
def _(d):
    arguments = parsing(d, [])[1]
    return {**arguments, "num_sparse": len(arguments["sparse_keys"])}


@case("ParseExampleV2")
def _(d):
    types, arguments = parsing(d, d.pick([], [0], [1], [4]))
    return {
        **arguments,
        "names": tf().constant([], "string"),
        "num_sparse": len(arguments["sparse_keys"]),
        "ragged_keys": [f"ragged_{types[1]}"],
        "ragged_value_types": types[1:],
        "ragged_split_types": [d.pick("int32", "int64")],
    }


def values(d, *shape):
    return strings(d, shape) if d.chance(0.3) else tf().constant(d.array(*shape, dtype=d.pick("f4", "i8")))


def ragged(d, rows=None):
    nested = [splits(d, rows, d.pick("i4", "i8"))]
    if d.chance():
        nested.append(splits(d, nested[0][-1], nested[0].dtype))
    return nested, values(d, nested[-1][-1], *d.pick([], [], [2]))


@case("RaggedTensorToTensor")
def _(d):
    nested, flat = ragged(d)
    kinds, partitions = ["ROW_SPLITS"] * len(nested), nested
    if d.chance():
        kinds = ["FIRST_DIM_SIZE", *["VALUE_ROWIDS"] * len(nested)]
        ids = [np.arange(len(each) - 1, dtype=each.dtype).repeat(np.diff(each)) for each in nested]
        partitions = [nested[0].dtype.type(len(nested[0]) - 1), *ids]
    return {
        "shape": np.int64(d.pick(-1, [*(d.pick(-1, 1, 5) for _ in range(len(nested) + 1)), *flat.shape[1:]])),
        "values": flat,
        "default_value": tf().fill(
            d.pick([], flat.shape[1:]), b"-" if flat.dtype == "string" else tf().cast(7, flat.dtype)
        ),
        "row_partition_tensors": partitions,
        "row_partition_types": kinds,
    }


case("RaggedTensorToSparse")(lambda d: dict(zip(("rt_nested_splits", "rt_dense_values"), ragged(d), strict=True)))


@case("RaggedGather")
def _(d):
    (nested, flat), indices = ragged(d, 4), d.rng.integers(0, 4, d.shape(1, 3))
    rank = len(nested) + indices.ndim - 1
    return {"params_nested_splits": nested, "params_dense_values": flat, "indices": indices, "OUTPUT_RAGGED_RANK": rank}


@case("RaggedRange")
def _(d):
    dtype = d.pick("i4", "i8", "f4")
    starts, limits = (d.array(*d.pick([], [4]), dtype=dtype) for _ in range(2))
    deltas = d.rng.choice([-2.5, -1, 1, 3], d.pick([], [4])).astype(dtype)
    return {"starts": starts, "limits": limits, "deltas": deltas, "Tsplits": d.pick("int32", "int64")}


@case("RaggedBincount")
def _(d):
    bounds = splits(d, 4)
    return {
        "splits": bounds,
        "values": d.rng.integers(0, 5, bounds[-1]),
        "size": np.int64(d.pick(3, 6)),
        "weights": d.array(d.pick(0, bounds[-1]), dtype=d.pick("f4", "i4")),
        "binary_output": d.chance(),
    }


def sparse(d, shape):
    indices = np.argwhere(d.rng.random(shape) < d.pick(0, 0.2, 0.6))
    flat = values(d, len(indices) + 1)
    return indices, flat[1:], flat[0]


@case("SparseToDense")
def _(d):
    shape, ordered = d.shape(1, 3), d.chance()
    indices, flat, default = sparse(d, shape)
    return {
        "sparse_indices": indices if ordered else d.rng.permutation(indices),
        "output_shape": np.int64(shape),
        "sparse_values": flat,
        "default_value": default,
        "validate_indices": ordered,
    }


@case("SparseFillEmptyRows")
def _(d):
    indices, flat, default = sparse(d, shape := d.shape(1, 3))
    indices = d.pick(indices, d.rng.permutation(indices))
    return {"indices": indices, "values": flat, "dense_shape": np.int64(shape), "default_value": default}


@case("SparseCross")
def _(d):
    hashed, (indices, *_) = d.chance(), sparse(d, [3, 4])
    kinds = [np.int64(d.rng.integers(-9, 9, shape)) for shape in ([len(indices)], [3, d.size(3)])]
    values, dense = (each.astype(bytes).astype(object) if d.chance() or not hashed else each for each in kinds)
    return {
        **{"indices": [indices], "values": [values], "shapes": [np.int64([3, 4])], "dense_inputs": [dense]},
        **{"hashed_output": hashed, "num_buckets": d.pick(0, 11), "hash_key": 956888297470},
        "out_type": "int64" if hashed else "string",
        "internal_type": "int64" if hashed else "string",
    }


case("SparseReshape")(
    lambda d: {
        "input_indices": sparse(d, [2, 3, 4])[0],
        "input_shape": np.int64([2, 3, 4]),
        "new_shape": np.int64(d.pick([-1], [6, 4], [4, -1, 1, 2])),
    }
)
