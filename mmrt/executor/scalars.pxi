# ScalarKernel: a loop's counters and conditions. On integer scalars, NumPy takes ten times as long as the work.
# Uses no other include.

cdef enum ScalarOp:
    ADD, SUBTRACT, MULTIPLY, FLOOR_DIVIDE, FLOOR_MODULO, LEAST, GREATEST,  # these give an integer, and the rest a bool
    LESS, AT_MOST, GREATER, AT_LEAST, EQUAL, UNEQUAL, BOTH, EITHER,
    BRANCH

SCALAR_OPS = {
    "Add": ADD, "AddV2": ADD, "Sub": SUBTRACT, "Mul": MULTIPLY, "FloorDiv": FLOOR_DIVIDE, "FloorMod": FLOOR_MODULO,
    "Minimum": LEAST, "Maximum": GREATEST, "Less": LESS, "LessEqual": AT_MOST, "Greater": GREATER,
    "GreaterEqual": AT_LEAST, "Equal": EQUAL, "NotEqual": UNEQUAL, "LogicalAnd": BOTH, "LogicalOr": EITHER,
    "_Branch": BRANCH,
}

cdef tuple TRUTHS = (np.array(False), np.array(True))
cnp.PyArray_CLEARFLAGS(TRUTHS[0], cnp.NPY_ARRAY_WRITEABLE)
cnp.PyArray_CLEARFLAGS(TRUTHS[1], cnp.NPY_ARRAY_WRITEABLE)


cdef inline int scalar_of(object item, int64_t* value) noexcept:
    """Read a bool, int32 or int64 of rank 0, and return its size in bytes. Return 0 for anything else."""
    if not cnp.PyArray_CheckExact(item) or (<cnp.ndarray>item).ndim or not cnp.PyArray_ISBEHAVED_RO(<cnp.ndarray>item):
        return 0
    cdef int kind = cnp.PyArray_TYPE(<cnp.ndarray>item)
    cdef char* data = (<cnp.ndarray>item).data
    if kind == cnp.NPY_INT32:
        value[0] = (<int32_t*>data)[0]
        return 4
    if kind == cnp.NPY_INT64:
        value[0] = (<int64_t*>data)[0]
        return 8
    value[0] = data[0] != 0
    return kind == cnp.NPY_BOOL


@cython.final
@cython.no_gc
cdef class ScalarKernel:
    """Does an op's work where its inputs are plain scalars. `index` and `count` are those of a `_Branch`."""

    cdef ScalarOp op
    cdef int64_t index, count
    cdef readonly ssize inputs

    def __cinit__(self, str op, int64_t index=0, int64_t count=0, bint any_tensor=False):
        self.op, self.index, self.count = <ScalarOp><int>SCALAR_OPS[op], index, 0 if any_tensor else count
        self.inputs = 1 if self.op == BRANCH else 2

    cdef object run(self, first, second):
        """Return the result, or NotImplemented to leave these inputs to the op's definition."""
        cdef int64_t a, b
        cdef int size = scalar_of(first, &a)
        if size and self.op == BRANCH:
            b = a != 0 if not self.count else a if 0 <= a < self.count else self.count - 1
            return first if b == self.index else None
        if not size or scalar_of(second, &b) != size:
            return NotImplemented
        if self.op >= LESS:
            return TRUTHS[self.holds(a, b)]
        if size == 1 or b <= 0 and self.op in (FLOOR_DIVIDE, FLOOR_MODULO):
            return NotImplemented
        cdef cnp.ndarray result = cnp.PyArray_EMPTY(0, NULL, cnp.PyArray_TYPE(<cnp.ndarray>first), False)
        if size == 4:
            (<int32_t*>result.data)[0] = <int32_t>self.value(a, b)
        else:
            (<int64_t*>result.data)[0] = self.value(a, b)
        return result

    cdef inline int64_t value(self, int64_t a, int64_t b) noexcept:
        if self.op == ADD:  # unsigned, so that they wrap
            return <uint64_t>a + <uint64_t>b
        if self.op == SUBTRACT:
            return <uint64_t>a - <uint64_t>b
        if self.op == MULTIPLY:
            return <uint64_t>a * <uint64_t>b
        if self.op == FLOOR_DIVIDE:
            return a // b - (a % b < 0)
        if self.op == FLOOR_MODULO:
            return a % b + b * (a % b < 0)
        return min(a, b) if self.op == LEAST else max(a, b)

    cdef inline bint holds(self, int64_t a, int64_t b) noexcept:
        if self.op in (LESS, AT_LEAST):
            return (a < b) == (self.op == LESS)
        if self.op in (GREATER, AT_MOST):
            return (a > b) == (self.op == GREATER)
        if self.op in (EQUAL, UNEQUAL):
            return (a == b) == (self.op == EQUAL)
        return a != 0 and b != 0 if self.op == BOTH else a != 0 or b != 0
