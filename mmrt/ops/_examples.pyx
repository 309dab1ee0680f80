# cython: boundscheck=False, wraparound=False
"""Reads features from the bytes of `tf.train.Example` and `tf.train.SequenceExample` messages.

Clients send these bytes. Only `take_varint`, `take_bytes` and `take_field` move through them, checking their end.
"""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from cpython.list cimport PyList_GET_ITEM, PyList_GET_SIZE
from cpython.mem cimport PyMem_Calloc, PyMem_Free
from cpython.ref cimport PyObject
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcmp, memcpy

from mmrt.ops._vectors cimport contiguous, copy_items, new_vector, set_item

from mmrt.errors import InvalidArgumentError

cnp.import_array()

cdef enum:  # how protobuf writes a field
    VARINT = 0
    FIXED_64 = 1
    DELIMITED = 2
    FIXED_32 = 5

cdef enum:  # the fields of a Feature
    BYTES_LIST = 1
    FLOAT_LIST = 2
    INT64_LIST = 3

cdef enum:  # the fields of a map's entry, and the one field of every list and map here
    KEY = 1
    VALUE = 2
    ITEM = 1

cdef uint64_t SCATTER = 0x9E3779B97F4A7C15ULL  # 2**64 over the golden ratio, which spreads similar numbers
cdef dict LIST_NAMES = {BYTES_LIST: "bytes_list", FLOAT_LIST: "float_list", INT64_LIST: "int64_list"}

cdef struct Span:  # bytes that are still to be read. `at` is NULL for a message that is absent
    const uint8_t* at
    const uint8_t* end

cdef struct Field:
    uint64_t number
    int form
    Span content


cdef int malformed() except -1:
    raise InvalidArgumentError("its input is not a serialised tf.train.Example or SequenceExample")


cdef inline int checked(int found) except -1:
    if found < 0:
        malformed()
    return found


cdef inline bint take_varint(Span* data, uint64_t* value) noexcept:
    """Say whether there was a whole number to read."""
    cdef int shift
    cdef uint8_t byte
    value[0] = 0
    for shift in range(0, 70, 7):
        if data.at == data.end:
            break
        byte = data.at[0]
        data.at += 1
        value[0] |= <uint64_t>(byte & 0x7F) << shift
        if byte < 0x80:
            return True
    return False


cdef inline bint take_bytes(Span* data, uint64_t size, Span* taken) noexcept:
    """Say whether there were that many bytes to read."""
    if size > <uint64_t>(data.end - data.at):
        return False
    taken.at, taken.end = data.at, data.at + size
    data.at = taken.end
    return True


cdef bint take_any_field(Span* message, Field* field) noexcept:
    cdef uint64_t tag, number
    if not take_varint(message, &tag):
        return False
    field.number, field.form = tag >> 3, tag & 7
    if field.form == DELIMITED:
        return take_varint(message, &number) and take_bytes(message, number, &field.content)
    if field.form == VARINT:
        field.content.at = message.at
        if not take_varint(message, &number):
            return False
        field.content.end = message.at
        return True
    if field.form == FIXED_32:
        return take_bytes(message, 4, &field.content)
    return field.form == FIXED_64 and take_bytes(message, 8, &field.content)


cdef inline int take_field(Span* message, Field* field) noexcept:
    """Read the next field and return 1, or return 0 at the end, or -1 if it is malformed."""
    cdef const uint8_t* at = message.at
    cdef Py_ssize_t left = message.end - at
    if left >= 2 and at[0] & 0x87 == DELIMITED and at[1] < 0x80 and at[1] <= left - 2:  # as nearly all fields are
        field.number, field.form, field.content = at[0] >> 3, DELIMITED, Span(at + 2, at + 2 + at[1])
        message.at = field.content.end
        return 1
    if left == 0:
        return 0
    cdef Span rest = message[0]  # copies, so that the callers' own can stay in registers
    cdef Field other
    if not take_any_field(&rest, &other):
        return -1
    message[0], field[0] = rest, other
    return 1


cdef inline int take_message(Span* message, uint64_t number, Span* inner) noexcept:
    """Read on to the next message in the field `number`. Return what `take_field` does."""
    cdef Field field
    cdef int found
    while (found := take_field(message, &field)) > 0:
        if field.number == number and field.form == DELIMITED:
            inner[0] = field.content
            break
    return found


cdef Py_ssize_t take_values(Span values, int kind, cnp.ndarray into, Py_ssize_t start) except -1:
    """Count a list's values. With an array `into`, which has room for that count, also write them from `start` on."""
    cdef Field field
    cdef Py_ssize_t size, at = start
    cdef uint64_t number
    while checked(take_field(&values, &field)):
        if field.number != ITEM:
            continue
        size = field.content.end - field.content.at
        if kind == BYTES_LIST and field.form == DELIMITED:
            if into is not None:
                set_item(into, at, PyBytes_FromStringAndSize(<const char*>field.content.at, size))
            at += 1
        elif kind == FLOAT_LIST and (field.form == DELIMITED or field.form == FIXED_32) and size % 4 == 0:
            if into is not None:
                memcpy(<float*>into.data + at, field.content.at, size)
            at += size // 4
        elif kind == INT64_LIST and (field.form == DELIMITED or field.form == VARINT):
            while field.content.at != field.content.end:
                if not take_varint(&field.content, &number):
                    malformed()
                if into is not None:
                    (<uint64_t*>into.data)[at] = number
                at += 1
        else:
            malformed()
    return at - start


cdef int kind_of(cnp.dtype dtype) except -1:
    if dtype.type_num == cnp.NPY_OBJECT:
        return BYTES_LIST
    if dtype.type_num == cnp.NPY_FLOAT32:
        return FLOAT_LIST
    if dtype.kind == b"i" and dtype.itemsize == 8:
        return INT64_LIST
    raise InvalidArgumentError(f"a feature holds strings, float32 or int64, not {dtype}")


@cython.final
cdef class Column:
    """Where one feature lies in each of a batch of messages, or in each step of their sequences."""

    cdef readonly bytes key
    cdef tuple messages  # which own the bytes
    cdef Span* spans
    cdef Py_ssize_t size

    def __cinit__(self, bytes key not None, tuple messages not None, size_t size):
        self.spans = <Span*>PyMem_Calloc(size, sizeof(Span))
        if self.spans == NULL:
            raise MemoryError
        self.key, self.messages, self.size = key, messages, size

    def __dealloc__(self):
        PyMem_Free(self.spans)

    cdef inline int find_list(self, Py_ssize_t row, int kind, Span* values) except -1:
        """Find a row's list of values, and return 0 if it has none."""
        cdef Span feature = self.spans[row]
        cdef Field field
        if not checked(take_field(&feature, &field)):
            return 0
        if field.form != DELIMITED or not BYTES_LIST <= field.number <= INT64_LIST:
            malformed()
        if field.number != <uint64_t>kind:
            found, wanted = LIST_NAMES[field.number], LIST_NAMES[kind]
            raise InvalidArgumentError(f"the feature {self.name!r} is a {found}, but should be a {wanted}")
        values[0] = field.content
        return 1

    @property
    def name(self):
        return self.key.decode(errors="backslashreplace")

    def ragged(self, cnp.dtype dtype not None):
        """Return all the values, and how many each row has."""
        cdef int kind = kind_of(dtype)
        cdef Span values
        cdef Py_ssize_t row, total = 0
        cdef cnp.ndarray lengths = new_vector(self.size, cnp.NPY_INT64)
        cdef int64_t* length = <int64_t*>lengths.data
        for row in range(self.size):
            length[row] = take_values(values, kind, None, 0) if self.find_list(row, kind, &values) else 0
            total += length[row]
        cdef cnp.ndarray result = new_vector(total, dtype.type_num)
        total = 0
        for row in range(self.size):
            if self.find_list(row, kind, &values):
                total += take_values(values, kind, result, total)
        return result, lengths

    def dense(self, Py_ssize_t width, cnp.ndarray default not None):
        """Return the `width` values of each row, in one vector. A row that lacks the feature takes `default`."""
        cdef int kind = kind_of(default.dtype)
        cdef Span values
        cdef Py_ssize_t row
        for row in range(self.size):
            if self.find_list(row, kind, &values):
                if take_values(values, kind, None, 0) != width:
                    raise InvalidArgumentError(f"the feature {self.name!r} must have {width} values")
            elif not cnp.PyArray_SIZE(default) == width > 0:
                raise InvalidArgumentError(f"the feature {self.name!r} is required, but is absent")
        cdef cnp.ndarray result = new_vector(self.size * width, default.descr.type_num)
        default = contiguous(default, result.descr.type_num)
        for row in range(self.size):
            if self.find_list(row, kind, &values):
                take_values(values, kind, result, row * width)
            else:
                copy_items(result, row * width, default, 0, width)
        return result

    def steps(self, bint required):
        """For a column of FeatureLists, return the column of all their steps, and how many each has."""
        cdef Span steps, step
        cdef Py_ssize_t row, total = 0
        cdef cnp.ndarray lengths = new_vector(self.size, cnp.NPY_INT64)
        cdef int64_t* length = <int64_t*>lengths.data
        for row in range(self.size):
            steps, length[row] = self.spans[row], 0
            if required and steps.at == NULL:
                raise InvalidArgumentError(f"the feature list {self.name!r} is required, but is absent")
            while checked(take_message(&steps, ITEM, &step)):
                length[row] += 1
            total += length[row]
        cdef Column found = Column(self.key, self.messages, total)
        total = 0
        for row in range(self.size):
            steps = self.spans[row]
            while checked(take_message(&steps, ITEM, &step)):
                found.spans[total] = step
                total += 1
        return found, lengths


cdef inline Span span_of(bytes data) noexcept:
    cdef const uint8_t* start = <const uint8_t*>PyBytes_AS_STRING(data)
    return Span(start, start + PyBytes_GET_SIZE(data))


cdef inline uint64_t hash_of(Span name) noexcept:
    cdef size_t at, size = name.end - name.at
    cdef uint64_t state = size
    cdef uint32_t word = 0
    if size < 4:
        memcpy(&word, name.at, size)
        return (state + word) * SCATTER >> 32
    for at in range(0, size, 4):
        memcpy(&word, name.at + min(at, size - 4), 4)
        state = (state + word) * SCATTER
    return state >> 32


cdef inline size_t slot_of(list table, Span name) noexcept:
    """Return where a hash table has the Column of this name, or else None. A dict would need each name as an object."""
    cdef size_t slot = hash_of(name), size = name.end - name.at, mask = PyList_GET_SIZE(table) - 1
    cdef PyObject* column
    while (column := PyList_GET_ITEM(table, slot & mask)) != <PyObject*>None:
        if PyBytes_GET_SIZE((<Column>column).key) == <Py_ssize_t>size:
            if memcmp(PyBytes_AS_STRING((<Column>column).key), name.at, size) == 0:
                break
        slot += 1
    return slot & mask


def columns(tuple messages not None, list keys not None, uint64_t map_field):
    """Return a Column for each of `keys`, from the map in a field of the messages. Of equal keys, the last counts."""
    cdef list found = [], table = [None] * (4 << (<object>len(keys)).bit_length())  # mostly empty
    cdef size_t slot
    cdef Span message, features, entry, name, value
    cdef Field field
    cdef Py_ssize_t row
    for key in keys:
        if not isinstance(key, bytes):
            raise InvalidArgumentError("the keys of its features must be strings")
        slot = slot_of(table, span_of(<bytes>key))
        if table[slot] is None:
            table[slot] = Column(key, messages, len(messages))
        found.append(table[slot])
    for row in range(len(messages)):
        if not isinstance(data := messages[row], bytes):
            malformed()
        message = span_of(<bytes>data)
        while checked(take_message(&message, map_field, &features)):
            while checked(take_message(&features, ITEM, &entry)):
                name = value = Span(entry.at, entry.at)
                while checked(take_field(&entry, &field)):
                    if field.form == DELIMITED and field.number == KEY:
                        name = field.content
                    elif field.form == DELIMITED and field.number == VALUE:
                        value = field.content
                if (column := table[slot_of(table, name)]) is not None:
                    (<Column>column).spans[row] = value
    return found
