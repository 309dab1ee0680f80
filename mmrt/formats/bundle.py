"""Tensors of strings, which are handed out as bytes in the form of a TensorFlow checkpoint, or tensor bundle.

That is each string's length as a varint, 4 bytes of checksum of the lengths, and then the strings.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

import numpy as np
from fastcrc import crc32

from mmrt import dtypes
from mmrt._core import Tensor
from mmrt._proto import as_varint, varints
from mmrt.dtypes import Array
from mmrt.formats.listed import reading
from mmrt.formats.tensorflow.table import masked


def array_of(tensor: Tensor) -> Array:
    """Return a tensor as TensorFlow holds it: strings as an array of `bytes`, the rest as they lie."""
    described = tensor.quantization
    if described is None or described.get("type") != dtypes.STRING.name:
        return tensor.numpy()
    with reading("a tensor of strings", "checkpoint"):
        data = bytes(tensor.raw())
        lengths, start = string_lengths(data, np.broadcast_to(0, described["shape"]).size)
        ends = list(accumulate(lengths, initial=start + 4))
        strings = [data[end : end + length] for end, length in zip(ends, lengths, strict=False)]
        return np.array(strings, object).reshape(described["shape"])


def string_lengths(data: bytes | memoryview, count: int) -> tuple[list[int], int]:
    """Return the length of each string, and where their checksum starts."""
    lengths, end = varints(data, 0, count)
    if end + 4 + sum(lengths) != len(data):
        raise ValueError("the lengths of its strings do not add up to its size")
    return lengths, end


def joined(strings: Sequence[bytes]) -> Array:
    lengths = [len(each) for each in strings]
    checksum = masked(crc32.iscsi(np.array(lengths, "<u4").tobytes())).to_bytes(4, "little")
    return np.frombuffer(b"".join([*map(as_varint, lengths), checksum, *strings]), np.uint8)
