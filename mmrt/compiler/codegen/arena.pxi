# Where each buffer lies in the arena. No layout can be smaller than the most bytes that are live at once, so that is
# found first, and the buffers are then fitted under it.
# Uses operands.pxi: Buffer; groups.pxi: Stage.

cdef enum:
    CACHED_ARENA = 4 << 20  # bytes up to which an arena stays in the cores' own caches from one run to the next
    MOST_GAPS = 256         # that are looked at for one buffer, from the top down
    TINY_DIVISOR = 128      # blocks so many times smaller than the largest lie apart, or they would split the gaps


@cython.final
@cython.no_gc
cdef class Block:
    """Part of the arena, in use from step `first` to step `last`, by one buffer or by several that overwrite it."""

    cdef ssize offset, size, first, last
    cdef bint keeps_place


cdef ssize lay_out(list stages) except -1:
    """Give each buffer its offset, and return the bytes needed."""
    cdef list buffers = [], blocks = find_blocks(stages, buffers), large = [], tiny = []
    cdef ssize steps = len(stages), largest = 0
    cdef Block block
    cdef Buffer buffer
    if any([block.keeps_place for block in blocks]) and most_bytes_live(blocks, steps) <= CACHED_ARENA:
        for block in blocks:
            block.last = steps if block.keeps_place else block.last
    for block in blocks:
        largest = max(largest, block.size)
    for block in blocks:
        (tiny if block.size <= largest // TINY_DIVISOR else large).append(block)
    cdef ssize size = fit(tiny, steps, fit(large, steps, 0))
    for buffer in buffers:
        buffer.offset = buffer.block.offset
    return size


cdef ssize fit(list blocks, ssize steps, ssize start) except -1:
    """Place `blocks` from the offset `start` on, and return where they end."""
    cdef ssize peak = most_bytes_live(blocks, steps), size = 0
    cdef list live = []
    cdef Block block
    for block in blocks:
        place(block, live, max(peak, size))
        size = max(size, block.offset + block.size)
    for block in blocks:
        block.offset += start
    return start + size


cdef list find_blocks(list stages, list buffers):
    """Return the blocks in the order of their first steps, and add the arena's buffers to `buffers`."""
    cdef Stage stage
    cdef Buffer buffer, spent
    cdef Block block
    cdef ssize number
    cdef list blocks = []
    for number, stage in enumerate(stages):
        for buffer in stage.reads:
            buffer.last_use = number
        for buffer in stage.written:
            buffer.last_use = number
    for number, stage in enumerate(stages):
        for buffer in stage.written:
            if buffer.base != ARENA or buffer.block is not None:
                continue
            spent = stage.overwritable(buffer, number)  # in this core's cache, where another place may be in another's
            if spent is None:
                blocks.append(block := Block.__new__(Block))
                block.size, block.first, block.keeps_place = footprint(buffer), number, buffer.keeps_place
            else:
                block = spent.block
            buffer.block, block.last = block, buffer.last_use
            buffers.append(buffer)
    return blocks


cdef inline ssize footprint(Buffer buffer) noexcept:
    """CPUs fetch cache lines in pairs."""
    return ceil_div(buffer.size * item_size(buffer.dtype), 2 * CACHE_LINE) * 2 * CACHE_LINE


cdef ssize most_bytes_live(list blocks, ssize steps) except -1:
    cdef bytearray changes = bytearray((steps + 2) * sizeof(ssize))
    cdef ssize* change = <ssize*>PyByteArray_AS_STRING(changes)
    cdef ssize live = 0, most = 0
    cdef Block block
    for block in blocks:
        change[block.first] += block.size
        change[block.last + 1] -= block.size
    for step in range(steps):
        live += change[step]
        most = max(most, live)
    return most


cdef int place(Block block, list live, ssize ceiling) except -1:
    """Add `block` to those that are `live`, which are in order, in the smallest gap that holds it, or else on top.

    It goes against the neighbour that lasts longer, so that the other's place will join what is left of the gap.
    """
    cdef ssize position = len(live), top = ceiling, above_lasts = PY_SSIZE_T_MAX
    cdef ssize best_gap = PY_SSIZE_T_MAX, above_best = 0, passed = 0, bottom, below_lasts
    cdef Block below
    while position >= 0 and passed < MOST_GAPS:
        below = live[position - 1] if position else None
        position -= 1
        if below is not None and below.last < block.first:
            del live[position]
            continue
        bottom = 0 if below is None else below.offset + below.size
        below_lasts = PY_SSIZE_T_MAX if below is None else below.last
        if block.size <= top - bottom < best_gap:
            block.offset = top - block.size if above_lasts > below_lasts else bottom
            best_gap, above_best = top - bottom, passed
        elif not passed:
            block.offset = bottom
        top, above_lasts, passed = 0 if below is None else below.offset, below_lasts, passed + 1
    live.insert(len(live) - above_best, block)
    return 0
