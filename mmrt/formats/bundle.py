"""Tensors of strings, which are handed out as bytes in the form of a TensorFlow checkpoint, or tensor bundle.

That is each string's length as a varint, 4 bytes of checksum of the lengths, and then the strings.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np
from fastcrc import crc32

from mmrt import dtypes
from mmrt._core import Tensor
from mmrt._proto import as_varint, varints
from mmrt.dtypes import Array
from mmrt.formats.listed import reading
from mmrt.formats.tensorflow.table import masked

_CHECKSUM_BYTES = 4


def array_of(tensor: Tensor) -> Array:
    """Return a tensor as TensorFlow holds it: strings as an array of `bytes`, the rest as they lie."""
    described = tensor.quantization
    if described is None or described.get("type") != dtypes.STRING.name:
        return tensor.numpy()
    with reading("a tensor of strings", "checkpoint"):
        count = np.broadcast_to(0, described["shape"]).size
        return split(bytes(tensor.raw()), count, _CHECKSUM_BYTES).reshape(described["shape"])


def split(data: bytes, count: int, gap: int) -> Array:
    """Return `count` strings that start `gap` bytes after their lengths. Raises ValueError unless they fill `data`."""
    lengths, end = string_lengths(data, count, gap)
    return np.array([data[start:stop] for start, stop in pairwise(accumulate(lengths, initial=end + gap))], object)


def string_lengths(data: bytes | memoryview, count: int, gap: int = _CHECKSUM_BYTES) -> tuple[list[int], int]:
    """Return the length of each string, and where the lengths end."""
    lengths, end = varints(data, 0, count)
    if end + gap + sum(lengths) != len(data):
        raise ValueError("the lengths of its strings do not add up to its size")
    return lengths, end


def joined(strings: Sequence[bytes]) -> Array:
    lengths = [len(each) for each in strings]
    checksum = masked(crc32.iscsi(np.array(lengths, "<u4").tobytes())).to_bytes(_CHECKSUM_BYTES, "little")
    return np.frombuffer(b"".join([*map(as_varint, lengths), checksum, *strings]), np.uint8)
