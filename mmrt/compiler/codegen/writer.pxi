# Writer: collects a program's records, and the operands that they name.
# Uses operands.pxi: expect, Buffer, Rows.


@cython.final
@cython.no_gc
cdef class Writer:
    """An operand gets its number at once, but is written last, when every buffer has its place."""

    cdef list operands
    cdef bytearray numbers, steps

    def __cinit__(self):
        self.operands, self.numbers, self.steps = [], bytearray(), bytearray()

    cdef OperandId operand(self, Rows rows) except -1:
        if rows is None:
            return 0
        if not (rows.buffer.operand and rows.equals(self.operands[rows.buffer.operand - 1])):
            self.operands.append(rows)
            rows.buffer.operand = len(self.operands)
        return rows.buffer.operand

    cdef inline int add(self, const void* record, size_t size) except -1:
        return append(self.steps, record, size)

    cdef inline int start_step(self, word kind) except -1:
        return self.add(&kind, sizeof(word))

    cdef bytes finish(self, ssize arena_bytes):
        cdef Header header = Header(
            arena_lines=arena_bytes // CACHE_LINE, number_words=ceil_div(len(self.numbers), sizeof(word)),
            operands=len(self.operands),
        )
        cdef bytearray words = bytearray()
        append(words, &header, sizeof(header))
        words += self.numbers.ljust(header.number_words * sizeof(word), b"\0")
        for rows in self.operands:
            append_operand(words, rows)
        return bytes(words + self.steps)


cdef int append_operand(bytearray words, Rows rows) except -1:
    cdef Buffer buffer = rows.buffer
    expect(buffer.base != CONSTANT or buffer.array is not None)
    cdef Operand operand
    operand.dtype, operand.base, operand.column, operand.rank = buffer.dtype, buffer.base, rows.column, rows.lead.rank
    operand.offset = buffer.offset + rows.offset * item_size(buffer.dtype)
    append(words, &operand, OPERAND_WORDS * sizeof(word))
    append(words, rows.lead.sizes, operand.rank * sizeof(word))
    return append(words, rows.lead.strides, operand.rank * sizeof(word))


cdef inline int append(bytearray words, const void* data, size_t size) except -1:
    cdef size_t start = len(words)
    PyByteArray_Resize(words, start + size)
    memcpy(PyByteArray_AS_STRING(words) + start, data, size)
    return 0
