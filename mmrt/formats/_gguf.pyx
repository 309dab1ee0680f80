"""Passing over a GGUF array of strings. A tokenizer has hundreds of thousands, and the tensors are listed after it."""

from libc.stdint cimport uint64_t


def skip_strings(const unsigned char[::1] data not None, uint64_t at, uint64_t count, bint big_endian):
    """Return where the `count` strings that start at `at` end. Each is 8 bytes of length, and then its bytes."""
    cdef uint64_t end = data.shape[0], length, _
    cdef int place
    for _ in range(count):
        if at > end or end - at < 8:
            raise ValueError(f"the strings at offset {at} pass the end of the file")
        length = 0
        for place in range(8):
            length = length << 8 | data[at + (place if big_endian else 7 - place)]
        if length > end - at - 8:
            raise ValueError(f"the string at offset {at} passes the end of the file")
        at += 8 + length
    return at
