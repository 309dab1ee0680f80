# Reader: reads bytecode. That may come from a file, so no step is built unless it keeps inside its memory.
# Uses no other include.

# The elements that a step touches, counted from some start. As doubles, they cannot overflow.
ctypedef struct Reach:
    double low, high


cdef inline Reach elements(double count) noexcept:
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


cdef inline ssize row_stride(const Operand* operand) noexcept nogil:
    return operand.strides[operand.rank - 1]


@cython.final
@cython.no_gc
@cython.internal
cdef class Reader:
    """`sizes` has the bytes behind each base. Only the arena, and the arrays from `first_result` up, are writable.

    A band holds a few rows at a time, so it may be reached only row for row, and only while a fused step has it as the
    source or the result of the part that is being read.
    """

    cdef const word* next
    cdef const word* end
    cdef list sizes
    cdef list constant_spans  # if it is a list, it gets the start and end in bytes of each constant that a step reads
    cdef bytes operands  # which the steps point into. Their sizes and strides follow them
    cdef ssize operand_count, first_result, source_band, result_band
    cdef const Microkernels* kernels  # that the steps are built for
    cdef ssize threads

    def __cinit__(self, bytes words not None):
        self.next = <const word*>PyBytes_AS_STRING(words)
        self.end, self.source_band, self.result_band = self.next + len(words) // sizeof(word), -1, -1

    cdef ssize between(self, ssize low, ssize high) except? -1:
        require(self.next < self.end, "it ends early")
        self.next += 1
        require(low <= self.next[-1] <= high, "a number is out of range")
        return self.next[-1]

    cdef const char* skip(self, ssize words) except NULL:
        """Return the start of some words that hold floats, and pass over them."""
        require(0 <= words <= self.end - self.next, "it ends early")
        self.next += words
        return <const char*>(self.next - words)

    cdef int read(self, void* record, size_t size) except -1:
        """Fill a record of `size` bytes. No word of it is larger than MAX_SIZE, of either sign."""
        for position in range(size // sizeof(word)):
            (<word*>record)[position] = self.between(-MAX_SIZE, MAX_SIZE)
        return 0

    cdef int read_operands(self, ssize count) except -1:
        require(0 <= count <= (self.end - self.next) // OPERAND_WORDS, "it ends early")
        self.operand_count = count
        cdef ssize axes = 0, rank, left = self.end - self.next
        for _ in range(count):
            require(OPERAND_WORDS <= left, "it ends early")
            rank = self.end[OPERAND_WORDS - 1 - left]
            require(1 <= rank <= MAX_LEAD, "an operand has no place")
            axes, left = axes + rank, left - OPERAND_WORDS - 2 * rank
        self.operands = PyBytes_FromStringAndSize(NULL, count * sizeof(Operand) + 2 * axes * sizeof(word))
        cdef Operand* operand = <Operand*>PyBytes_AS_STRING(self.operands)
        cdef word* lead = <word*>(operand + count)
        for _ in range(count):
            for position in range(OPERAND_WORDS):  # an offset may be an address, which is larger than any size
                (<word*>operand)[position] = self.between(-MAX_SIZE, MAX_ADDRESS)
            require(0 <= operand.base < len(self.sizes), "an operand has no place")
            require(item_size(operand.dtype) and operand.column <= MAX_SIZE, "an operand has a bad dtype or stride")
            require(operand.base == TEMPORARY or operand.offset % item_size(operand.dtype) == 0, "it is misaligned")
            for axis in range(operand.rank):
                lead[axis] = self.between(1, MAX_SIZE)
            self.read(lead + operand.rank, operand.rank * sizeof(word))
            operand.sizes, operand.strides = lead, lead + operand.rank
            lead += 2 * operand.rank
            operand += 1
        return 0

    cdef const Operand* operand(self, OperandId number, word dtype=FLOAT32) except NULL:
        require(1 <= number <= self.operand_count, "it names no operand")
        cdef const Operand* operand = <const Operand*>PyBytes_AS_STRING(self.operands) + number - 1
        require(operand.dtype == dtype and operand.offset >= 0, "an operand does not suit its step")
        return operand

    cdef const Operand* readable(self, OperandId number, double rows, Reach reach) except NULL:
        """Return an operand, once it is clear that a step may read `reach` from each of `rows` rows."""
        cdef const Operand* operand = self.operand(number)
        cdef ssize axis, size = item_size(operand.dtype)
        for axis in range(operand.rank - 1, 0, -1):
            reach, rows = repeated(reach, operand.sizes[axis], operand.strides[axis]), ceil(rows / operand.sizes[axis])
        reach = repeated(reach, rows, operand.strides[0])
        cdef double start = operand.offset + reach.low * size, end = operand.offset + reach.high * size
        require(0 <= start and end <= <ssize>self.sizes[operand.base], "it reaches outside its memory")
        if operand.base == CONSTANT and self.constant_spans is not None:
            self.constant_spans.append((int(start), int(end)))
        return operand

    cdef const Operand* row_for_row(
        self, OperandId number, ssize rows, ssize width, Reach reach, bint writes
    ) except NULL:
        """Return a checked operand whose rows go with those of a step's result, which is `rows` x `width`."""
        cdef const Operand* operand = self.operand(number)
        cdef ssize room
        if operand.base == self.result_band:
            require(is_dense(operand, rows, width) and 0 <= reach.low and reach.high <= width, "a band is misused")
            return operand
        if writes:
            require(operand.base == ARENA or operand.base >= self.first_result, "it writes to an input or a constant")
            require(rows == 1 or row_stride(operand), "it writes rows over each other")
            room = <ssize>self.sizes[operand.base]
            require(rows * reach.high * item_size(operand.dtype) <= room, "a result is too large")
        return self.readable(number, rows, reach)
