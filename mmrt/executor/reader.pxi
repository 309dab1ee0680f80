# Tape: reads a program's words. They may come from a file, so no step is built unless it keeps inside its memory.

# Rows of floats. A row's number is split over the `rank` leading axes, outermost first. A rank of 0 is no operand.
ctypedef struct Operand:
    ssize base, offset, column, rank
    ssize sizes[MAX_LEAD]
    ssize strides[MAX_LEAD]

# The floats that a step touches, counted from some start. As doubles, they cannot overflow.
ctypedef struct Reach:
    double low, high


cdef inline Reach floats(double count) noexcept:
    return Reach(0, count)


cdef inline Reach repeated(Reach reach, double count, double stride) noexcept:
    return Reach(reach.low + min((count - 1) * stride, 0), reach.high + max((count - 1) * stride, 0))


cdef inline int require(bint condition, str what) except -1:
    if not condition:
        raise DataLossError(f"a stored program is not valid: {what}")
    return 0


cdef inline ssize product(double size) except -1:
    require(size <= MAX_SIZE, "a step is too large")
    return <ssize>size


cdef inline bint is_dense(const Operand* operand, ssize rows, ssize columns) noexcept:
    return operand.offset == 0 and operand.rank == 1 and (rows == 1 or operand.strides[0] == columns)


@cython.final
@cython.no_gc
@cython.internal
cdef class Tape:
    """`sizes` has the bytes behind each base. Only the arena, and the arrays from `first_result` up, are writable.

    A band holds a few rows at a time, so it may be reached only row for row, and only by the step that a chain names.
    """

    cdef const int64_t* next
    cdef const int64_t* end
    cdef list sizes
    cdef list constant_spans  # if it is a list, it gets the start and end in bytes of each constant that a step reads
    cdef ssize first_result, source_band, ending_band

    def __cinit__(self, bytes words not None):
        self.next = <const int64_t*>PyBytes_AS_STRING(words)
        self.end, self.source_band, self.ending_band = self.next + len(words) // sizeof(int64_t), -1, -1

    cdef ssize between(self, ssize low, ssize high) except? -1:
        require(self.next < self.end, "it ends early")
        cdef int64_t word = self.next[0]
        self.next += 1
        require(low <= word <= high, "a number is out of range")
        return word

    cdef inline ssize size(self) except -1:
        return self.between(1, MAX_SIZE)

    cdef inline ssize stride(self) except? -1:
        return self.between(-MAX_SIZE, MAX_SIZE)

    cdef inline ssize count(self) except -1:
        """Read the number of some items that follow."""
        return self.between(0, self.end - self.next - 1)

    cdef inline bint flag(self) except -1:
        return self.between(0, 1)

    cdef float number(self) except? -1:
        cdef uint32_t bits = self.between(0, UINT32_MAX)
        cdef float number
        memmove(&number, &bits, sizeof(float))
        return number

    cdef int operand(self, Operand* operand, bint optional=False) except -1:
        operand.rank = self.between(not optional, MAX_LEAD)
        if operand.rank:
            operand.base, operand.offset = self.between(0, len(self.sizes) - 1), self.between(0, 1LL << 52)
            operand.column = self.stride()
            require(operand.offset % sizeof(float) == 0, "an operand is misaligned")
        for axis in range(operand.rank):
            operand.sizes[axis] = self.size()
            operand.strides[axis] = self.stride()
        return 0

    cdef int check(self, const Operand* operand, double rows, Reach reach) except -1:
        """Check that a step may read `reach` from each of `rows` rows."""
        cdef ssize axis
        for axis in range(operand.rank - 1, 0, -1):
            reach, rows = repeated(reach, operand.sizes[axis], operand.strides[axis]), ceil(rows / operand.sizes[axis])
        reach = repeated(reach, rows, operand.strides[0])
        cdef double start = operand.offset // sizeof(float), size = self.sizes[operand.base]
        require(0 <= start + reach.low and (start + reach.high) * sizeof(float) <= size, "it reaches outside its memory")
        if operand.base == CONSTANT and self.constant_spans is not None:
            self.constant_spans.append((int((start + reach.low) * sizeof(float)), int((start + reach.high) * sizeof(float))))
        return 0

    cdef int check_ending(self, const Operand* operand, ssize rows, ssize columns, Reach reach, bint writes) except -1:
        """The same for an operand that goes row for row with a step's result, of `rows` x `columns`."""
        if operand.base == self.ending_band:
            return require(is_dense(operand, rows, columns) and 0 <= reach.low and reach.high <= columns, "a band is misused")
        if writes:
            require(operand.base == ARENA or operand.base >= self.first_result, "it writes to an input or a constant")
            require(rows == 1 or row_stride(operand), "it writes rows over each other")
            require(rows * reach.high * sizeof(float) <= <double>self.sizes[operand.base], "a result is too large")
        return self.check(operand, rows, reach)
