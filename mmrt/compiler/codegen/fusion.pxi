# From recorded work to steps, and where each buffer lies in the arena.

cdef enum:
    LINE = 64


def fuse(Recorder recorder not None, ssize threads):
    """Return the tape of steps that do the recorded work on `threads`."""
    cdef list groups = grouped(without_copies(recorder.work))
    cdef Group group
    for group in groups:
        if group.head is None:
            group.widen(recorder)
        else:
            group.take_epilogue(recorder)
        if group.maps:
            group.find_temporaries()
            group.maps = merge_maps(group.maps, recorder)
    cdef list stages = pair_gemms(chain_windows(groups, threads), threads)
    cdef Words words = Words()
    recorder.numbers += bytes(len(recorder.numbers) % sizeof(int64_t))
    words.extend((lay_out(stages) // LINE, len(recorder.numbers) // sizeof(int64_t), *memoryview(recorder.numbers).cast("q")))
    words.add(len(stages))
    for stage in stages:
        (<Stage>stage).write(words)
    return words.written()


cdef list grouped(list work):
    """Add each map to the last group, if that admits it.

    A GEMM with a large result first moves down to a map that it admits, past work that does not read it, such as the
    preparing of attention's mask.
    """
    cdef list groups = []  # with None where one has moved from
    cdef dict written_at = {}, read_at = {}  # by buffer, the position of the last group to do so
    cdef Group group, last = None
    cdef Map item
    cdef Rows rows
    for each in work:
        item = each if type(each) is Map else None
        for rows in () if item is None or not written_at else (item.a, item.b):
            position = None if rows is None else written_at.get(rows.buffer)
            group = None if position is None else groups[position]
            if group is not None and group is not last and group.admits(item):
                if all([read_at.get(buffer, 0) <= position for buffer in group.written]):
                    groups[position] = None
                    groups.append(last := group)
                    break
        if item is not None and last is not None and last.admits(item):
            last.add(item)
        else:
            groups.append(last := Group(each))
        position = len(groups) - 1
        if last.head is not None and last.head.runs_in_bands and last.rows * last.columns >= LARGE_RESULT:
            written_at.update(dict.fromkeys(last.written, position))
        if written_at:
            read_at.update(dict.fromkeys(last.reads, position))
    return [group for group in groups if group is not None]


cdef list without_copies(list work):
    """Where a result is only copied, as into a concatenation, have it written there in the first place."""
    cdef dict writers = {}
    cdef list kept = []
    cdef Work item, writer
    for item in work:
        writer = writers.get((<Map>item).a.buffer) if type(item) is Map and (<Map>item).op == MAP_COPY else None
        if writer is not None and can_take_copy(writer, <Map>item):
            writer.out = item.out
        else:
            kept.append(writer := item)
        writers[item.out.buffer] = writer
    return kept


cdef bint can_take_copy(Work writer, Map copy) except -1:
    return (
        writer.out.equals(copy.a) and writer.rows == copy.rows and writer.columns == copy.columns
        and copy.a.buffer.size == copy.rows * copy.columns and copy.a.buffer.readers == 1
        and (fits_head(copy.out, <Head>writer) if type(writer) is Head else copy.out.lead.rank == 1)
    )


cdef ssize lay_out(list stages) except -1:
    """Give each buffer the lowest free offset from its first write to its last use, and return the bytes needed."""
    cdef Stage stage
    cdef Buffer buffer, spent
    cdef ssize number, size = 0
    for number, stage in enumerate(stages):
        for buffer in (*stage.reads, *stage.written):
            buffer.last_use = -1 if buffer.keeps_place else number
    cdef list gaps = [0, 1 << 62]  # the start and the end of each, in order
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
    return ceil_div(buffer.size * sizeof(float), 2 * LINE) * 2 * LINE


cdef ssize take_gap(list gaps, ssize needed) except -1:
    cdef ssize at = 0
    while <ssize>gaps[at + 1] - <ssize>gaps[at] < needed:
        at += 2
    cdef ssize start = gaps[at]
    gaps[at] = start + needed
    if gaps[at] == gaps[at + 1]:
        del gaps[at : at + 2]
    return start


cdef int return_gap(list gaps, start, end) except -1:
    cdef ssize at = bisect(gaps, start)
    cdef bint joins_before = at > 0 and gaps[at - 1] == start, joins_after = gaps[at] == end
    gaps[at - joins_before : at + joins_after] = [start, end][joins_before : 2 - joins_after]
    return 0
