# Buffer and Rows: the memory that steps use, and the rows of it that become their operands.
# Uses arena.pxi: Block.


class UnsupportedError(Exception):
    """No native step covers this case, so the op's NumPy definition runs instead, and reports any mistake."""


cpdef inline int expect(bint condition) except -1:
    if not condition:
        raise UnsupportedError
    return 0


@cython.final
@cython.no_gc
cdef class Buffer:
    """Memory for `size` elements: a constant `array`, some of the bytecode's numbers, an input or output, or arena."""

    cdef ssize size, base, offset, readers
    cdef word dtype
    cdef cnp.ndarray array
    cdef dict layouts
    cdef dict strided_layouts  # in their place, if the array is not row-major, so that a view's strides say nothing
    cdef Buffer cells  # of a narrow matrix, which only a GEMM of this `depth` can read, as `narrow` says
    cdef ssize depth
    cdef Narrow narrow
    cdef tuple grid  # the buffers of the operands that `narrow` names
    cdef bint is_number
    cdef float number
    cdef Block block        # its part of the arena, once it has one
    cdef bint keeps_place   # in a small arena, nothing else ever takes that part
    cdef ssize last_use     # the number of a step
    cdef OperandId operand  # the last that was made of it


cdef Buffer new_buffer(ssize size, ssize base):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.size, buffer.base, buffer.dtype = size, base, FLOAT32
    return buffer


cdef inline ssize times_in(list buffers, Buffer buffer) noexcept:
    """As `list.count`, which is slow to find two objects unequal."""
    cdef ssize count = 0, position
    for position in range(len(buffers)):
        count += PyList_GET_ITEM(buffers, position) == <PyObject*>buffer
    return count


# The (size, stride) of each leading axis, after merging all that can be.
ctypedef struct Lead:
    ssize rank
    ssize sizes[MAX_LEAD]
    ssize strides[MAX_LEAD]


cdef inline int merge_axes(Lead* lead, ssize rank, const ssize* sizes, const ssize* strides) except -1:
    """Fill `lead` with the fewest axes that walk the same elements in the same order."""
    lead.rank = lead.strides[0] = 0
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
    return 0


@cython.final
@cython.no_gc
cdef class Rows:
    """An operand: rows of elements, with a stride between columns."""

    cdef Buffer buffer
    cdef ssize offset, column
    cdef Lead lead

    cdef inline bint lies_as(self, Rows other) noexcept:
        if self.lead.rank != other.lead.rank or self.offset != other.offset or self.column != other.column:
            return False
        for axis in range(self.lead.rank):
            if self.lead.sizes[axis] != other.lead.sizes[axis] or self.lead.strides[axis] != other.lead.strides[axis]:
                return False
        return True

    cdef inline bint equals(self, Rows other) noexcept:
        return other is self or other is not None and self.buffer is other.buffer and self.lies_as(other)

    cdef inline bint steps_by(self, ssize stride) noexcept:
        return self.lead.rank == 1 and self.lead.strides[0] == stride


cdef Rows new_rows(Buffer buffer, ssize offset, ssize rank, const ssize* sizes, const ssize* strides, ssize column):
    """There is a row for each place along `rank` leading axes of these `sizes` and `strides`."""
    cdef Rows rows = Rows.__new__(Rows)
    rows.buffer, rows.offset, rows.column = buffer, offset, column
    merge_axes(&rows.lead, rank, sizes, strides)
    return rows


cdef Rows strided_rows(Buffer buffer, ssize offset, ssize count, ssize stride, ssize column):
    return new_rows(buffer, offset, 1, &count, &stride, column)


cdef Rows one_row(Buffer buffer, ssize offset=0):
    return strided_rows(buffer, offset, 1, 0, 1)
