# Merging neighbouring maps into one pass. Activations such as swish and hard swish are otherwise bound by loads.

# A ramp is clamp((x + before) * factor + after, low, high). These are its terms, in the order that it applies them.
cdef enum:
    BEFORE, FACTOR, AFTER, FLOOR, CEILING, RAMP_TERMS

ctypedef struct Ramp:
    float terms[RAMP_TERMS]
    int used  # a bit for each term


cdef list merge_maps(list maps, Recorder recorder):
    cdef list kept = []
    cdef Map item, last = None
    cdef Rows source, first_source = None  # what a map applies a constant to; the same for `last`
    cdef Ramp ramp
    cdef float number = 0
    cdef bint follows
    for item in maps:
        source = by_number(item, &number)
        follows = last is not None and last.out.buffer.is_temporary and last.out.buffer.readers == 1
        follows = follows and last.columns == item.columns
        if follows and last.op == MAP_SIGMOID and item.op == MAP_MUL and item.other_than(last.out) is not None:
            last.op, last.b, last.out = MAP_GATE, item.other_than(last.out), item.out
        elif follows and first_source is not None and last.out.equals(source) and extend(&ramp, item.op, number):
            last.op, last.out, last.a = MAP_RAMP, item.out, first_source
            last.b = even_rows(recorder.keep(ramp.terms, RAMP_TERMS, 1), 0, item.rows, 0, 0)
        else:
            kept.append(item)
            last, first_source, ramp = item, source, Ramp([-0.0, 1.0, -0.0, -INFINITY, INFINITY], 0)
            if source is not None:
                extend(&ramp, item.op, number)
    return kept


cdef Rows by_number(Map item, float* number):
    """Return the other operand of a map that applies a finite constant, and fill in that constant."""
    cdef Rows rows
    if item.op in (MAP_ADD, MAP_MUL, MAP_MAX, MAP_MIN):
        for rows in (item.b, item.a):
            if rows.buffer.is_number and fabs(rows.buffer.number) < INFINITY:
                number[0] = rows.buffer.number
                return item.other_than(rows)
    return None


cdef bint extend(Ramp* ramp, MapOp op, float number) noexcept:
    """Add one more step to a ramp, if the order of its terms allows."""
    cdef int term = FACTOR if op == MAP_MUL else FLOOR if op == MAP_MAX else CEILING if op == MAP_MIN else BEFORE
    if term == BEFORE and ramp.used:
        term = AFTER
    if term == FACTOR and 1e-10 < number < 1e10 and not ramp.used & (1 << FACTOR | 1 << AFTER):
        ramp.terms[FLOOR] *= number  # it commutes with a clamp
        ramp.terms[CEILING] *= number
    elif ramp.used >> term:
        return False
    ramp.terms[term] = number
    ramp.used |= 1 << term
    return True
