# Merging neighbouring instructions into one. Activations such as swish and hard swish are otherwise bound by loads.
# Uses operands.pxi: Rows, strided_rows; recorder.pxi: Instruction, Recorder.

cdef float LARGEST_FACTOR = 1e10  # that may scale a clamp's bounds, and its reciprocal the smallest

# The terms of an OP_RAMP.
ctypedef struct Ramp:
    float terms[RAMP_TERMS]
    int used  # a bit for each term


cdef list merge_instructions(list instructions, Recorder recorder):
    cdef list kept = []
    cdef Instruction item, last = None
    cdef Rows source, first_source = None  # what an instruction applies a constant to; the same for `last`
    cdef Ramp ramp
    cdef float number = 0
    cdef bint follows
    for item in instructions:
        source = by_number(item, &number)
        follows = last is not None and last.out.buffer.base == TEMPORARY and last.out.buffer.readers == 1
        follows = follows and last.columns == item.columns
        if follows and last.op == OP_SIGMOID and item.op == OP_MUL and item.other_than(last.out) is not None:
            last.op, last.b, last.out = OP_GATE, item.other_than(last.out), item.out
        elif follows and is_guarded_softmax(last, item):
            last.b, last.out = item.b, item.out
        elif follows and first_source is not None and last.out.equals(source) and extend(&ramp, item.op, number):
            last.op, last.out, last.a = OP_RAMP, item.out, first_source
            last.b = strided_rows(recorder.keep(ramp.terms, RAMP_TERMS, 1), 0, item.rows, 0, 0)
        else:
            kept.append(item)
            last, first_source, ramp = item, source, Ramp([-0.0, 1.0, -0.0, -INFINITY, INFINITY], 0)
            if source is not None:
                extend(&ramp, item.op, number)
    return kept


cdef bint is_guarded_softmax(Instruction first, Instruction second) noexcept:
    """Say whether `second` puts a number in place of a softmax's NaNs, as attention does where all is masked."""
    return (
        first.op == OP_SOFTMAX and first.b.buffer.number != first.b.buffer.number
        and second.op == OP_UNLESS_NAN and first.out.equals(second.a) and second.b.buffer.is_number
    )


cdef Rows by_number(Instruction item, float* number):
    """Return the other operand of an instruction that applies a finite constant, and fill in that constant."""
    cdef Rows rows
    if item.op in (OP_ADD, OP_MUL, OP_MAX, OP_MIN):
        for rows in (item.b, item.a):
            if rows.buffer.is_number and fabs(rows.buffer.number) < INFINITY:
                number[0] = rows.buffer.number
                return item.other_than(rows)
    return None


cdef bint extend(Ramp* ramp, Opcode op, float number) noexcept:
    """Add one more step to a ramp, if the order of its terms allows."""
    cdef int term = RAMP_FACTOR if op == OP_MUL else RAMP_FLOOR if op == OP_MAX else RAMP_CEILING
    if op == OP_ADD:
        term = RAMP_AFTER if ramp.used else RAMP_BEFORE
    cdef bint is_unscaled = not ramp.used & (1 << RAMP_FACTOR | 1 << RAMP_AFTER)
    if term == RAMP_FACTOR and is_unscaled and 1 / LARGEST_FACTOR < number < LARGEST_FACTOR:
        ramp.terms[RAMP_FLOOR] *= number  # it commutes with a clamp
        ramp.terms[RAMP_CEILING] *= number
    elif ramp.used >> term:
        return False
    ramp.terms[term] = number
    ramp.used |= 1 << term
    return True
