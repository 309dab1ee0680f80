# Writer: collects a program's records, and the operands that they name.
# Uses operands.pxi: expect, Buffer, Rows.

cdef enum:
    FIRST_CAPACITY = 4096


@cython.final
@cython.no_gc
cdef class Bytes:
    """Bytes that grow at their end."""

    cdef char* data
    cdef size_t size, capacity

    def __dealloc__(self):
        PyMem_Free(self.data)

    cdef inline int add(self, const void* data, size_t size) except -1:
        if self.size + size >= self.capacity:
            self.grow(2 * (self.size + size) + FIRST_CAPACITY)
        memcpy(self.data + self.size, data, size)
        self.size += size
        return 0

    cdef int grow(self, size_t capacity) except -1:
        cdef char* data = <char*>PyMem_Realloc(self.data, capacity)
        if not data:
            raise MemoryError
        self.data, self.capacity = data, capacity
        return 0


@cython.final
@cython.no_gc
cdef class Writer:
    """An operand gets its number at once, but is written last, when every buffer has its place."""

    cdef list operands
    cdef Bytes numbers, steps

    def __cinit__(self):
        self.operands, self.numbers, self.steps = [], Bytes(), Bytes()

    cdef OperandId operand(self, Rows rows) except -1:
        if rows is None:
            return 0
        if not (rows.buffer.operand and rows.equals(self.operands[rows.buffer.operand - 1])):
            self.operands.append(rows)
            rows.buffer.operand = len(self.operands)
        return rows.buffer.operand

    cdef inline int add(self, const void* record, size_t size) except -1:
        return self.steps.add(record, size)

    cdef inline int start_step(self, word kind) except -1:
        return self.add(&kind, sizeof(word))

    cdef bytes finish(self, ssize arena_bytes):
        cdef word zero = 0
        self.numbers.add(&zero, -self.numbers.size % sizeof(word))
        cdef Header header = Header(
            arena_lines=arena_bytes // CACHE_LINE, number_words=self.numbers.size // sizeof(word),
            operands=len(self.operands),
        )
        cdef size_t size = sizeof(header) + self.numbers.size + self.steps.size
        for rows in self.operands:
            size += (OPERAND_WORDS + 2 * (<Rows>rows).lead.rank) * sizeof(word)
        cdef bytes words = PyBytes_FromStringAndSize(NULL, size)
        cdef char* next = put(PyBytes_AS_STRING(words), &header, sizeof(header))
        next = put(next, self.numbers.data, self.numbers.size)
        for rows in self.operands:
            next = put_operand(next, <Rows>rows)
        put(next, self.steps.data, self.steps.size)
        return words


cdef inline char* put(char* next, const void* data, size_t size) noexcept:
    if size:
        memcpy(next, data, size)
    return next + size


cdef char* put_operand(char* next, Rows rows) except NULL:
    cdef Buffer buffer = rows.buffer
    expect(buffer.base != CONSTANT or buffer.array is not None)
    cdef Operand operand
    operand.dtype, operand.base, operand.column, operand.rank = buffer.dtype, buffer.base, rows.column, rows.lead.rank
    operand.offset = buffer.offset + rows.offset * item_size(buffer.dtype)
    next = put(next, &operand, OPERAND_WORDS * sizeof(word))
    next = put(next, rows.lead.sizes, operand.rank * sizeof(word))
    return put(next, rows.lead.strides, operand.rank * sizeof(word))
