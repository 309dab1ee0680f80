"""Lines of CSV, and sequences of examples."""

import numpy as np

from tests.support.cases import case
from tests.support.cases.text import example, filled, hashed, tf

case("StringToHashBucket")(lambda d: {"string_tensor": (made := hashed(d)).pop("input"), **made})


@case("DecodeCSV")
def _(d):
    delimiter, quotes = d.pick(",", "|", "\t"), d.chance(0.8)
    quoted = [f'"a{delimiter}b"', '"say ""hi"""', '""', '"two\nlines"', '""""'] if quotes else ['a"b']
    kinds = {
        "f4": ["1.5", " -2e3 ", "inf", "", "NA"],
        "f8": ["0.1", "7", *['"3"'] * quotes],
        "i4": ["1", "-20", " 3", ""],
        "i8": ["12345678901", "NA"],
        object: ["plain", " é ", "", "NA", "\nafter a line end", *quoted],
    }
    types = [d.pick(*kinds, object) for _ in range(d.pick(2, 5))]
    lines = filled(
        d.pick([], [0], [9], [2, 3]), lambda: delimiter.join(d.pick(*kinds[each]) for each in types).encode()
    )
    chosen = d.pick([], [], [0], [1], list(range(1, len(types))))
    defaults = [np.array([b"none" if each is object else 7] * (each != "f8"), each) for each in types]
    return {
        "records": tf().constant(lines, "string"),
        "record_defaults": [defaults[at] for at in chosen] or defaults,
        **{"field_delim": delimiter, "use_quote_delim": quotes, "na_value": "NA", "select_cols": chosen},
    }


def sequence(d):
    message = tf().train.SequenceExample.FromString(example(d))
    if not message.context.feature["pair_int64"].WhichOneof("kind"):  # which TensorFlow refuses in a context
        del message.context.feature["pair_int64"]
    lists = message.feature_lists.feature_list
    lists["required"].SetInParent()
    for _ in range(d.pick(0, 1, 3)):
        lists["required"].feature.add().float_list.value.extend(d.array(1))
    for _ in range(d.pick(0, 1, 3)):
        lists["pairs"].feature.add().bytes_list.value.extend([d.rng.bytes(2), b""])
    for name in ("sparse", "ragged"):
        for _ in range(d.pick(0, 1, 4)):
            step = lists[name].feature.add()
            if d.chance(0.8):
                step.int64_list.value.extend(d.rng.integers(-9, 9, d.size(3)))
    return message.SerializeToString()


def sequences(d, shape):
    return {
        "serialized": tf().constant(filled(shape, lambda: sequence(d)), "string"),
        "debug_name": tf().constant([], "string"),
        "context_sparse_keys": ["sparse_string"],
        "context_sparse_types": ["string"],
        "context_dense_keys": ["required", "pair_int64"],
        "context_dense_defaults": [np.float32([]), np.int64([[1], [2]])],
        "context_dense_shapes": [[], [2, 1]],
        "feature_list_sparse_keys": ["sparse"],
        "feature_list_sparse_types": ["int64"],
        "feature_list_dense_keys": ["required", "pairs"],
        "feature_list_dense_types": ["float32", "string"],
        "feature_list_dense_shapes": [[], [1, 2]],
        "feature_list_dense_missing_assumed_empty": ["pairs"],
    }


COUNTS = {"Ncontext_sparse": 1, "Nfeature_list_sparse": 1, "Nfeature_list_dense": 2}

case("ParseSingleSequenceExample")(lambda d: {**sequences(d, []), "debug_name": ""})
case("ParseSequenceExample")(lambda d: {**sequences(d, [d.pick(1, 4)]), **COUNTS, "Ncontext_dense": 2})


@case("ParseSequenceExampleV2")
def _(d):
    shape = d.pick([], [1], [4], [4])
    parsed = tf().raw_ops.ParseSequenceExampleV2(
        **sequences(d, shape) | {"feature_list_dense_missing_assumed_empty": [False, True]},
        **COUNTS,
        context_ragged_keys=["ragged_float32"],
        context_ragged_value_types=["float32"],
        context_ragged_split_types=[d.pick("int32", "int64")],
        feature_list_ragged_keys=["ragged"],
        feature_list_ragged_value_types=["int64"],
        feature_list_ragged_split_types=[d.pick("int32", "int64")],
    )
    # For a scalar, TensorFlow leaves the splits of the batch unset.
    return parsed if shape else parsed._replace(context_ragged_row_splits=[], feature_list_ragged_outer_splits=[])
