# cython: boundscheck=False, wraparound=False
"""The hashes that put strings in buckets, FarmHash's Fingerprint64 and SipHash-2-4, on a little-endian machine."""

from libc.stdint cimport uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy

import numpy as np

cdef uint64_t K0 = 0xC3A5C85C97CB3127ULL, K1 = 0xB492B66FBE98F273ULL, K2 = 0x9AE16A3B2F90404FULL

cdef struct Pair:
    uint64_t first, second


cdef inline uint64_t word(const uint8_t* at, size_t size=8) noexcept:
    cdef uint64_t value = 0
    memcpy(&value, at, size)
    return value


cdef inline uint64_t right(uint64_t x, int bits) noexcept:
    return x >> bits | x << (64 - bits)


cdef inline uint64_t fold(uint64_t x) noexcept:
    return x ^ x >> 47


cdef inline uint64_t merge(uint64_t u, uint64_t v, uint64_t factor) noexcept:
    return fold((v ^ fold((u ^ v) * factor)) * factor) * factor


cdef inline Pair absorb(const uint8_t* s, uint64_t a, uint64_t b) noexcept:
    """Mix 32 bytes into two seeds."""
    cdef uint64_t start = a + word(s), end = start + word(s + 8) + word(s + 16)
    return Pair(end + word(s + 24), right(b + start + word(s + 24), 21) + right(end, 44) + start)


cdef uint64_t long_fingerprint(const uint8_t* s, size_t size) noexcept:
    cdef uint64_t y = 81 * K1 + 113, z = fold(y * K2 + 113) * K2, x = 81 * K2 + word(s), factor = K1, weight = 1
    cdef Pair v = Pair(0, 0), w = Pair(0, 0)
    cdef size_t block, last = (size - 1) // 64
    cdef const uint8_t* at
    for block in range(last + 1):
        at = s + 64 * block
        if block == last:  # it overlaps the one before, and is mixed more strongly
            at, factor, weight = s + size - 64, K1 + ((z & 0xFF) << 1), 9
            w.first += (size - 1) & 63
            v.first += w.first
            w.first += v.first
        x = right(x + y + v.first + word(at + 8), 37) * factor ^ w.second * weight
        y = right(y + v.second + word(at + 48), 42) * factor + v.first * weight + word(at + 40)
        z = right(z + w.first, 33) * factor
        v = absorb(at, v.second * factor, x + w.first)
        w = absorb(at + 32, z + w.second, y + word(at + 16))
        x, z = z, x
    return merge(merge(v.first, w.first, factor) + fold(y) * K0 + z, merge(v.second, w.second, factor) + x, factor)


cdef uint64_t fingerprint(const uint8_t* s, size_t size) noexcept:
    cdef uint64_t factor = K2 + 2 * size, a, b, y, z
    cdef const uint8_t* end = s + size
    if size == 0:
        return K2
    if size < 4:
        return fold((s[0] + (<uint32_t>s[size >> 1] << 8)) * K2 ^ (size + (<uint32_t>s[size - 1] << 2)) * K0) * K2
    if size < 8:
        return merge(size + (word(s, 4) << 3), word(end - 4, 4), factor)
    if size <= 16:
        a, b = word(s) + K2, word(end - 8)
        return merge(right(b, 37) * factor + a, (right(a, 25) + b) * factor, factor)
    if size > 64:
        return long_fingerprint(s, size)
    a, b = word(s) * (K1 if size <= 32 else K2), word(s + 8)
    y = right(a + b, 43) + right(word(end - 8) * factor, 30) + word(end - 16) * K2
    z = merge(y, a + right(b + K2, 18) + word(end - 8) * factor, factor)
    if size <= 32:
        return z
    y, z = (y + word(end - 32)) * factor, (z + word(end - 24)) * factor
    b = word(s + 16) * factor
    return merge(right(b + word(s + 24), 43) + right(y, 30) + z, b + right(word(s + 24) + a, 18) + y, factor)


cdef inline void sip_rounds(uint64_t* v, int count) noexcept:
    cdef int half
    for half in range(2 * count):
        v[0] += v[1]
        v[2] += v[3]
        v[1] = right(v[1], 47 if half & 1 else 51) ^ v[0]
        v[3] = right(v[3], 43 if half & 1 else 48) ^ v[2]
        v[0], v[2] = v[2], right(v[0], 32)


cdef uint64_t sip_hash(const uint8_t* s, size_t size, uint64_t key0, uint64_t key1) noexcept:
    cdef uint64_t[4] v = [
        key0 ^ 0x736F6D6570736575ULL, key1 ^ 0x646F72616E646F6DULL,
        key0 ^ 0x6C7967656E657261ULL, key1 ^ 0x7465646279746573ULL,
    ]
    cdef uint64_t message
    cdef size_t i
    for i in range(size // 8 + 1):
        message = word(s + 8 * i) if i < size // 8 else word(s + 8 * i, size % 8) | <uint64_t>size << 56
        v[3] ^= message
        sip_rounds(v, 2)
        v[0] ^= message
    v[2] ^= 0xFF
    sip_rounds(v, 4)
    return v[0] ^ v[1] ^ v[2] ^ v[3]


def hashes(list strings not None, tuple key=None):
    """Return the fingerprint of each string, or its SipHash under a `key` of two numbers."""
    result = np.empty(len(strings), np.uint64)
    cdef uint64_t[::1] out = result
    cdef uint64_t key0, key1
    cdef Py_ssize_t i
    cdef bytes text
    key0, key1 = key or (0, 0)
    for i in range(out.shape[0]):
        text = <bytes?>strings[i]
        out[i] = sip_hash(text, len(text), key0, key1) if key else fingerprint(text, len(text))
    return result
