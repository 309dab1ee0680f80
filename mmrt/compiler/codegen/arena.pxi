# Where each buffer lies in the arena.
# Uses operands.pxi: Buffer; groups.pxi: Stage.


@cython.final
@cython.no_gc
cdef class Gap:
    cdef ssize start, end


cdef Gap new_gap(ssize start, ssize end):
    cdef Gap gap = Gap.__new__(Gap)
    gap.start, gap.end = start, end
    return gap


cdef ssize lay_out(list stages) except -1:
    """Give each buffer the lowest free offset from its first write to its last use, and return the bytes needed."""
    cdef Stage stage
    cdef Buffer buffer, spent
    cdef ssize number, size = 0
    for number, stage in enumerate(stages):
        for buffers in (stage.reads, stage.written):
            for buffer in <dict>buffers:
                buffer.last_use = -1 if buffer.keeps_place else number
    cdef list gaps = [new_gap(0, 1 << 62)]  # in order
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
        for buffers in (stage.reads, stage.written):
            for buffer in <dict>buffers:
                if buffer.is_live and buffer.last_use == number:
                    buffer.is_live = False
                    return_gap(gaps, buffer.offset, buffer.offset + footprint(buffer))
    return size


cdef inline ssize footprint(Buffer buffer) noexcept:
    """CPUs fetch cache lines in pairs."""
    return ceil_div(buffer.size * item_size(buffer.dtype), 2 * CACHE_LINE) * 2 * CACHE_LINE


cdef ssize take_gap(list gaps, ssize needed) except -1:
    cdef Gap gap
    cdef ssize position
    for position, gap in enumerate(gaps):
        if gap.end - gap.start >= needed:
            gap.start += needed
            if gap.start == gap.end:
                del gaps[position]
            return gap.start - needed
    raise UnsupportedError


cdef int return_gap(list gaps, ssize start, ssize end) except -1:
    cdef ssize position = 0
    while (<Gap>gaps[position]).end < start:
        position += 1
    cdef Gap gap = gaps[position]
    if gap.start == end:
        gap.start = start
    elif gap.end != start:
        gaps.insert(position, new_gap(start, end))
    elif (<Gap>gaps[position + 1]).start == end:
        gap.end = (<Gap>gaps.pop(position + 1)).end
    else:
        gap.end = end
    return 0
