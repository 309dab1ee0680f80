# Merging the instructions that quantise a tensor, and those that dequantise it again, into one.
# Uses operands.pxi: Rows, strided_rows; recorder.pxi: Instruction, Recorder; groups.pxi: Group; peepholes.pxi:
#   by_number.

cdef float LARGEST_DIVISOR = 1e15  # of an OP_LEVEL, and its reciprocal the smallest


cdef int merge_levels(Group group, Recorder recorder) except -1:
    """Replace each rounding that is shifted and bounded, with any division before it and any factor after it."""
    cdef list instructions = group.instructions
    cdef Instruction item, first
    cdef float terms[RAMP_TERMS]
    cdef ssize position = 0, end
    while position < len(instructions):
        item = instructions[position]
        end = position + 1 + (level_terms(instructions, position, terms) if item.op == OP_ROUND else 0)
        if end > position + 1:
            if position and is_division_for(instructions[position - 1], item):
                position -= 1
                terms[LEVEL_DIVISOR] = (<Instruction>instructions[position]).b.buffer.number
            for item in instructions[position : end - 1]:
                item.out.buffer.base = TEMPORARY
                group.written.remove(item.out.buffer)
            first, item = instructions[position], instructions[end - 1]
            item.op, item.a = OP_LEVEL, first.a
            item.b = strided_rows(recorder.keep(terms, RAMP_TERMS, 1), 0, item.rows, 0, 0)
            del instructions[position : end - 1]
        position += 1
    return 0


cdef bint hands_on(Instruction first, Instruction second, Rows read) noexcept:
    """Say whether what `second` will `read` is the result of `first`, which nothing else needs."""
    cdef bint is_private = first.out.buffer.base == ARENA and first.out.buffer.readers == 1
    return is_private and first.columns == second.columns and first.out.equals(read)


cdef bint is_division_for(Instruction item, Instruction rounding) noexcept:
    if item.op != OP_DIV or not item.b.buffer.is_number:
        return False
    return 1 / LARGEST_DIVISOR < item.b.buffer.number < LARGEST_DIVISOR and hands_on(item, rounding, rounding.a)


cdef ssize level_terms(list instructions, ssize start, float* terms) except -1:
    """Fill in the terms for the rounding at `start`, and return how many later instructions they stand for."""
    cdef float number = 0, low = -INFINITY, high = INFINITY, shift = 0, factor = 1
    cdef Instruction item, last = instructions[start]
    cdef Rows source
    cdef ssize taken = 0
    for item in instructions[start + 1 :]:
        source = by_number(item, &number)
        if item.op == OP_SUB and item.b.buffer.is_number:
            source, number = item.a, -item.b.buffer.number
        if not hands_on(last, item, source) or not (taken or item.op == OP_ADD):  # which also makes a -0 positive
            break
        if item.op == OP_MUL:
            factor, taken = number, taken + 1
            break
        if not fabs(number) + fabs(shift) < LARGEST_LEVEL or number != <int>number:
            break
        if item.op == OP_MAX:
            low, high = max(low, number - shift), max(high, number - shift)
        elif item.op == OP_MIN:
            low, high = min(low, number - shift), min(high, number - shift)
        else:
            shift += number
        last, taken = item, taken + 1
    terms[LEVEL_DIVISOR], terms[LEVEL_FLOOR], terms[LEVEL_CEILING] = 1, low, high
    terms[LEVEL_SHIFT], terms[LEVEL_FACTOR] = shift, factor
    return taken if -INFINITY < low and high < INFINITY else 0
