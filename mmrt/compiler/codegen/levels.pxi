# Merging the instructions that quantise a tensor, and those that dequantise it again, into one.
# Uses operands.pxi: Rows, strided_rows; recorder.pxi: Instruction, Recorder; peepholes.pxi: by_number.


cdef list merge_levels(list instructions, Recorder recorder):
    """Replace each rounding that is shifted and bounded, with any division before it and any factor after it."""
    cdef list kept = []
    cdef Instruction item, before
    cdef float terms[RAMP_TERMS]
    cdef ssize position = 0, taken
    while position < len(instructions):
        item = instructions[position]
        taken = level_terms(instructions, position, terms) if item.op == OP_ROUND else 0
        position += 1 + taken
        if taken:
            before = kept[-1] if kept else None
            item.op = OP_LEVEL
            if before is not None and before.op == OP_DIV and before.b.buffer.is_number and hands_on(before, item, item.a):
                item.op, item.a, terms[LEVEL_DIVISOR] = OP_DIVIDED_LEVEL, before.a, before.b.buffer.number
                kept.pop()
            item.out = (<Instruction>instructions[position - 1]).out
            item.b = strided_rows(recorder.keep(terms, RAMP_TERMS, 1), 0, item.rows, 0, 0)
        kept.append(item)
    return kept


cdef bint hands_on(Instruction first, Instruction second, Rows read) noexcept:
    """Say whether what `second` will `read` is the result of `first`, which nothing else needs."""
    cdef bint is_private = first.out.buffer.base == TEMPORARY and first.out.buffer.readers == 1
    return is_private and first.columns == second.columns and first.out.equals(read)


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
