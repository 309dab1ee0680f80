# From recorded work to steps.
# Uses operands.pxi: Lead, Rows, new_rows; recorder.pxi: Work, Instruction, Recorder; anchors.pxi: Anchor;
#   groups.pxi: Stage, Group, make_fit; peepholes.pxi: merge_instructions; levels.pxi: merge_levels; conv_blocks.pxi:
#   fuse_conv_blocks; gemm_pairs.pxi: LARGE_RESULT, pair_gemms; arena.pxi: lay_out.


def fuse(Recorder recorder not None, ssize threads):
    """Return the bytecode of steps that do the recorded work on `threads`."""
    cdef list groups = grouped(without_copies(recorder.work))
    cdef Group group
    for group in groups:
        merge_levels(group, recorder)
        if group.anchor is None:
            group.widen(recorder)
        else:
            group.take_epilogue(recorder)
        if group.instructions:
            group.find_temporaries()
        if len(group.instructions) > 1:
            group.instructions = merge_instructions(group.instructions, recorder)
    cdef list stages = pair_gemms(fuse_conv_blocks(groups, threads), threads)
    cdef ssize arena_bytes = lay_out(stages)
    for stage in stages:
        (<Stage>stage).write(recorder.writer)
    return recorder.writer.finish(arena_bytes)


cdef list grouped(list work):
    """Add each instruction to the last group, if that admits it.

    A GEMM with a large result first moves down to an instruction that it admits, past other work such as the
    preparing of attention's mask.
    """
    cdef list groups = []  # with None where one has moved from
    cdef dict written_at = {}, read_at = {}  # by buffer, the position of the last group to do so
    cdef Group group, last = None
    cdef Instruction item
    cdef Rows rows
    for each in work:
        item = each if type(each) is Instruction else None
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
        if last.anchor is not None and last.anchor.runs_in_bands and last.rows * last.columns >= LARGE_RESULT:
            for buffer in last.written:
                written_at[buffer] = position
        if written_at:
            for buffer in last.reads:
                read_at[buffer] = position
    return [group for group in groups if group is not None]


cdef list without_copies(list work):
    """Where a result is only copied, as into a concatenation, have it written there in the first place."""
    cdef list kept = []
    cdef Work item, producer
    cdef dict producers = {}
    cdef set copied = set()
    for item in work:
        if type(item) is Instruction and (<Instruction>item).op == OP_COPY:
            copied.add((<Instruction>item).a.buffer)
    cdef Instruction copy
    for item in work:
        copy = item if type(item) is Instruction and (<Instruction>item).op == OP_COPY else None
        producer = None if copy is None else producers.get(copy.a.buffer)
        target = None if producer is None else place_of_copy(producer, copy)
        if target is not None:
            producer.out = target
        else:
            kept.append(producer := item)
        if copied and item.out.buffer in copied:
            producers[item.out.buffer] = producer
    return kept


cdef Rows place_of_copy(Work producer, Instruction copy):
    """Return the rows to which `producer` could write what `copy` puts there, or None."""
    cdef ssize size = copy.a.buffer.size
    if copy.a.buffer.readers != 1 or not size == copy.rows * copy.columns == producer.rows * producer.columns:
        return None
    cdef Rows target = copy.out
    if producer.columns == copy.columns:
        if not producer.out.equals(copy.a) or type(producer) is Instruction and target.lead.rank > 1:
            return None
    elif is_dense(producer.out, producer) and is_dense(copy.a, copy) and copy.columns % producer.columns == 0:
        if producer.columns < MMRT_PANEL or target.column != 1 or target.lead.rank == MAX_LEAD:
            return None
        target = cut_rows(target, copy.columns // producer.columns, producer.columns)
    else:
        return None
    return target if type(producer) is Instruction or make_fit(target, <Anchor>producer) else None


cdef inline bint is_dense(Rows rows, Work work) noexcept:
    return not rows.offset and rows.column == 1 and (work.rows == 1 or rows.steps_by(work.columns))


cdef Rows cut_rows(Rows rows, ssize parts, ssize columns):
    """Cut each row into `parts` of `columns`, as a padded image's rows are cut into pixels."""
    cdef Lead lead = rows.lead
    lead.sizes[lead.rank], lead.strides[lead.rank] = parts, columns
    return new_rows(rows.buffer, rows.offset, lead.rank + 1, lead.sizes, lead.strides, 1)
