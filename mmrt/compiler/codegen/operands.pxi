# What a tape is made of: buffers, rows of them, and the words that describe those.


class UnsupportedError(Exception):
    """No native step covers this case, so the op's NumPy definition runs instead, and reports any mistake."""


cpdef int expect(bint condition) except -1:
    if not condition:
        raise UnsupportedError
    return 0


@cython.final
@cython.no_gc
cdef class Buffer:
    """Memory for `size` floats: a constant `array`, some of the tape's numbers, an input or output, or arena."""

    cdef ssize size, base, offset, readers
    cdef cnp.ndarray array
    cdef dict layouts
    cdef bint is_number
    cdef float number
    cdef bint is_temporary  # it lives only inside one formula
    cdef bint is_live
    cdef bint keeps_place   # nothing else ever takes its part of the arena
    cdef ssize last_use     # the number of a step


cdef Buffer new_buffer(ssize size, ssize base):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.size, buffer.base = size, base
    return buffer


# The (size, stride) of each leading axis, after merging all that can be. Unused places are 0.
ctypedef struct Lead:
    ssize rank
    ssize sizes[MAX_LEAD]
    ssize strides[MAX_LEAD]


cdef Lead merged(ssize rank, const ssize* sizes, const ssize* strides) except *:
    """Return the fewest axes that walk the same elements in the same order."""
    cdef Lead lead
    memset(&lead, 0, sizeof(Lead))
    for axis in range(rank):
        if sizes[axis] == 1:
            continue
        if not lead.rank or lead.strides[lead.rank - 1] != sizes[axis] * strides[axis]:
            expect(lead.rank < MAX_LEAD)
            lead.sizes[lead.rank] = 1
            lead.rank += 1
        lead.sizes[lead.rank - 1] *= sizes[axis]
        lead.strides[lead.rank - 1] = strides[axis]
    if not lead.rank:
        lead.rank = lead.sizes[0] = 1
    return lead


@cython.final
@cython.no_gc
cdef class Rows:
    """An operand: rows of floats, with a stride between columns."""

    cdef Buffer buffer
    cdef ssize offset, column
    cdef Lead lead

    cdef inline bint lies_as(self, Rows other) noexcept:
        return self.offset == other.offset and self.column == other.column and not memcmp(&self.lead, &other.lead, sizeof(Lead))

    cdef inline bint equals(self, Rows other) noexcept:
        return other is not None and self.buffer is other.buffer and self.lies_as(other)

    cdef inline bint steps_by(self, ssize stride) noexcept:
        return self.lead.rank == 1 and self.lead.strides[0] == stride


cdef Rows new_rows(Buffer buffer, ssize offset, Lead lead, ssize column):
    cdef Rows rows = Rows.__new__(Rows)
    rows.buffer, rows.offset, rows.lead, rows.column = buffer, offset, lead, column
    return rows


cdef Rows even_rows(Buffer buffer, ssize offset, ssize count, ssize stride, ssize column):
    return new_rows(buffer, offset, merged(1, &count, &stride), column)


@cython.final
@cython.no_gc
cdef class Words:
    """A tape as it is written."""

    cdef bytearray data
    cdef ssize count

    def __cinit__(self):
        self.data = bytearray()

    cdef int add(self, int64_t word) except -1:
        if (self.count + 1) * sizeof(int64_t) > <size_t>len(self.data):
            PyByteArray_Resize(self.data, (2 * self.count + 512) * sizeof(int64_t))
        (<int64_t*>PyByteArray_AS_STRING(self.data))[self.count] = word
        self.count += 1
        return 0

    cdef int add_number(self, float number) except -1:
        cdef uint32_t bits
        memcpy(&bits, &number, sizeof(float))
        return self.add(bits)

    cdef int add_rows(self, Rows rows) except -1:
        if rows is None:
            return self.add(0)
        expect(rows.buffer.base != CONSTANT or rows.buffer.array is not None)
        self.add(rows.lead.rank)
        self.add(rows.buffer.base)
        self.add(rows.buffer.offset + rows.offset * <ssize>sizeof(float))
        self.add(rows.column)
        for axis in range(rows.lead.rank):
            self.add(rows.lead.sizes[axis])
            self.add(rows.lead.strides[axis])
        return 0

    cdef int extend(self, items) except -1:
        for item in items:
            if type(item) is Rows:
                self.add_rows(item)
            else:
                self.add(item)
        return 0

    cdef bytes written(self):
        return PyByteArray_AS_STRING(self.data)[: self.count * sizeof(int64_t)]
