"""The reader of tf.Example and SequenceExample: an input is one message, which is read as every kind of feature."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import numpy as np

from mmrt.errors import InvalidArgumentError
from mmrt.ops._examples import columns
from tests.support.examples import message

_KEYS = [b"s", b"f", b"i", b"", b"s"]
_DEFAULTS = np.array([b"", b"a"], object), np.float32([1, 2]), np.int64([1, 2])


def seeds(folder: Path) -> Iterator[bytes]:
    features = {"s": [b"a", b""], "f": [1.5, 2.5], "i": [-1, 300], "other": [1]}
    yield message(features)
    yield message({"i": [7]}) + message({"i": [], "f": None})
    yield message(features, {key: [values, None, values[:1]] for key, values in features.items()})


def run(data: bytes, folder: Path) -> None:
    batch = data, b"", data[: len(data) // 2] if data[-1:] == b"\xff" else data
    steps = [column.steps(False)[0] for column in columns(batch, _KEYS, 2)]
    for column in (*columns(batch, _KEYS, 1), *steps):
        for default in _DEFAULTS:
            with suppress(InvalidArgumentError):  # a feature is of one kind at most
                values, lengths = column.ragged(default.dtype)
                assert len(values.tolist()) == lengths.sum()
                column.dense(len(default), default).tolist()
