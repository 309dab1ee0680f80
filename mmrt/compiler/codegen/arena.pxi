# Where each buffer lies in the arena.
# Uses operands.pxi: Buffer; groups.pxi: Stage.


cdef ssize lay_out(list stages) except -1:
    """Give each buffer the lowest free offset from its first write to its last use, and return the bytes needed."""
    cdef Stage stage
    cdef Buffer buffer, spent
    cdef ssize number, size = 0
    for number, stage in enumerate(stages):
        for buffer in (*stage.reads, *stage.written):
            buffer.last_use = -1 if buffer.keeps_place else number
    cdef list gaps = [(0, 1 << 62)]  # the start and the end of each, in order
    for number, stage in enumerate(stages):
        for buffer in stage.written:
            if buffer.base != ARENA or buffer.is_live:
                continue
            spent = stage.overwritable(buffer, number)  # in this core's cache, where another place may be in another's
            if spent is not None:
                buffer.offset, spent.is_live = spent.offset, False
            else:
                buffer.offset = take_gap(gaps, footprint(buffer))
                size = max(size, buffer.offset + footprint(buffer))
            buffer.is_live = True
        for buffer in (*stage.reads, *stage.written):
            if buffer.is_live and buffer.last_use == number:
                buffer.is_live = False
                return_gap(gaps, buffer.offset, buffer.offset + footprint(buffer))
    return size


cdef inline ssize footprint(Buffer buffer) noexcept:
    """CPUs fetch cache lines in pairs."""
    return ceil_div(buffer.size * item_size(buffer.dtype), 2 * CACHE_LINE) * 2 * CACHE_LINE


cdef ssize take_gap(list gaps, ssize needed) except -1:
    cdef ssize start, end
    for position, (start, end) in enumerate(gaps):
        if end - start >= needed:
            gaps[position : position + 1] = [(start + needed, end)] if end - start > needed else []
            return start
    raise UnsupportedError


cdef int return_gap(list gaps, ssize start, ssize end) except -1:
    cdef ssize position = bisect(gaps, (start, end))
    if gaps[position][0] == end:
        end = gaps.pop(position)[1]
    if position and gaps[position - 1][1] == start:
        position -= 1
        start = gaps.pop(position)[0]
    gaps.insert(position, (start, end))
    return 0
