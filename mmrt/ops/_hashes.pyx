# cython: boundscheck=False, wraparound=False
"""The hashes that put strings in buckets, on a little-endian machine: Fingerprint64, SipHash-2-4 and MurmurHash64A."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from mmrt.ops._vectors cimport contiguous, string_at

cnp.import_array()

cdef uint64_t K0 = 0xC3A5C85C97CB3127ULL, K1 = 0xB492B66FBE98F273ULL, K2 = 0x9AE16A3B2F90404FULL
cdef uint64_t MURMUR = 0xC6A4A7935BD1E995ULL, MURMUR_SEED = 0xDECAFCAFFEULL  # the seed is TensorFlow's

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


cdef inline uint64_t scrambled(uint64_t x) noexcept:
    return fold(x * MURMUR) * MURMUR


cdef uint64_t murmur_hash(const uint8_t* s, size_t size) noexcept:
    cdef uint64_t state = MURMUR_SEED ^ size * MURMUR
    cdef size_t i
    for i in range(size // 8):
        state = (state ^ scrambled(word(s + 8 * i))) * MURMUR
    if size % 8:
        state = (state ^ word(s + size // 8 * 8, size % 8)) * MURMUR
    return fold(fold(state) * MURMUR)


def hashes(strings, uint64_t buckets=0, tuple key=None, bint murmur=False):
    """Return each string's hash as the bits of an int64, or else its remainder by a number of `buckets`.

    It is the fingerprint, unless there is a `key` of two numbers for SipHash, or `murmur` is asked for.
    """
    cdef cnp.ndarray given = contiguous(strings, cnp.NPY_OBJECT)
    cdef cnp.ndarray result = cnp.PyArray_SimpleNew(given.ndim, given.shape, cnp.NPY_INT64)
    cdef uint64_t key0, key1, value
    cdef Py_ssize_t i
    cdef bytes text
    key0, key1 = key or (0, 0)
    for i in range(cnp.PyArray_SIZE(given)):
        text = string_at(given, i)
        if key:
            value = sip_hash(text, len(text), key0, key1)
        else:
            value = murmur_hash(text, len(text)) if murmur else fingerprint(text, len(text))
        (<uint64_t*>result.data)[i] = value % buckets if buckets else value
    return result


def joined_hashes(list parts not None, seed, uint64_t buckets):
    """Mix vectors of hashes, place by place, into `seed` or else into the first. Return each place's bucket."""
    cdef list vectors = [contiguous(part, cnp.NPY_INT64) for part in parts]
    if not buckets or len({vector.size for vector in vectors}) != 1:
        raise ValueError("it needs buckets, and features of one size")
    cdef cnp.ndarray vector, result = vectors[0].copy()
    cdef uint64_t* state = <uint64_t*>result.data
    cdef Py_ssize_t i, size = cnp.PyArray_SIZE(result)
    if seed is None:
        del vectors[0]
    else:
        result.view("u8").fill(seed)
    for vector in vectors:
        for i in range(size):
            state[i] = fold(scrambled(state[i] ^ MURMUR ^ scrambled((<uint64_t*>vector.data)[i])))
    for i in range(size):
        state[i] %= buckets
    return result


cdef struct Slot:
    uint64_t hash
    const char* key  # NULL if the slot is empty
    size_t size
    int64_t number


@cython.final
cdef class Vocabulary:
    """A fixed table from strings to numbers. A dict takes longer to hash a new string than this takes to find it."""

    cdef list keys  # which own the bytes
    cdef Slot* slots
    cdef size_t mask

    def __cinit__(self, dict entries not None):
        self.keys, self.mask = [], (2 << (<object>len(entries)).bit_length()) - 1  # under half full
        self.slots = <Slot*>PyMem_Calloc(self.mask + 1, sizeof(Slot))
        if self.slots == NULL:
            raise MemoryError
        cdef bytes key
        cdef uint64_t value
        for key, number in entries.items():
            self.keys.append(key)
            value = fingerprint(key, len(key))
            self.slot_of(key, value)[0] = Slot(value, key, len(key), number)

    def __dealloc__(self):
        PyMem_Free(self.slots)

    cdef inline Slot* slot_of(self, bytes key, uint64_t value) noexcept:
        """Return the slot that has `key`, whose hash is `value`, or else the empty one in which it belongs."""
        cdef size_t at = value, size = len(key)
        cdef Slot* slot = &self.slots[at & self.mask]
        while slot.key != NULL and (slot.hash != value or slot.size != size or memcmp(slot.key, <char*>key, size)):
            at += 1
            slot = &self.slots[at & self.mask]
        return slot

    def find(self, keys, int64_t default):
        cdef cnp.ndarray given = contiguous(keys, cnp.NPY_OBJECT), result = hashes(given)
        cdef int64_t* found = <int64_t*>result.data
        cdef Py_ssize_t i
        cdef Slot* slot
        for i in range(cnp.PyArray_SIZE(given)):
            slot = self.slot_of(string_at(given, i), found[i])
            found[i] = default if slot.key == NULL else slot.number
        return result
