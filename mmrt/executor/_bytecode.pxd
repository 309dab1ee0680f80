# The tape: a program as 64-bit words. `_compiler` writes it, `_native` reads it, and a package may store it.

cdef extern from *:  # far above any memory, and far below where the steps' arithmetic would overflow
    const Py_ssize_t MAX_SIZE "((Py_ssize_t)1 << 40)"

cdef enum:
    MAX_LEAD = 8        # axes that the number of an operand's row may be split over
    MAX_WINDOW = 1 << 20
    MAX_MAPS = 64       # in one formula, which bounds its scratch memory
    PACKED_DEPTH = 768  # rows of packed weights in one pass: two strips, one in use and one arriving, stay in L2

# What an operand's offset counts from. Each input and output of a run has its own base, from FIRST_ARRAY up.
cdef enum:
    CONSTANT, NUMBERS, ARENA, INPUT_BAND, OUTPUT_BAND, FIRST_ARRAY

cdef enum:
    FORMULA_STEP, GEMM_STEP, WINDOW_STEP, WINOGRAD_STEP, CHAIN_STEP, PAIR_STEP

# The epilogue's terms, in the order that it applies them.
cdef enum:
    BIAS, SCALE, SHIFT, RESIDUAL, LOW, HIGH


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b
