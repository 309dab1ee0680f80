# Which windows run band by band with the GEMMs around them, as the blocks of a MobileNet do.

cdef double MOST_RECOMPUTED = 0.15  # the share of a producer's rows that threads may compute twice

cdef enum:
    FEWEST_PIXELS = 48         # per thread, below which each would read all the weights for too little work
    LARGEST_WHOLE = 256 << 10  # floats of an input that a thread may hold whole


@cython.final
@cython.no_gc
cdef class Chain(Stage):
    """A window's group, with its producer, its consumer or both. Each thread gets `rounds` tasks.

    It overwrites nothing, as a neighbouring task may still be reading rows that one has finished with.
    """

    cdef Group producer, window, consumer
    cdef ssize rounds
    cdef bint by_columns

    def __cinit__(self, Group producer, Group window not None, Group consumer, ssize rounds, bint by_columns):
        self.producer, self.window, self.consumer = producer, window, consumer
        self.rounds, self.by_columns, self.reads, self.written = rounds, by_columns, dict(window.reads), window.written
        if producer is not None:
            self.reads.update(producer.reads)
            producer.out.buffer.base = INPUT_BAND
        if consumer is not None:
            self.reads.update(consumer.reads)
            window.out.buffer.base, self.written = OUTPUT_BAND, consumer.written

    cdef int write(self, Words words) except -1:
        words.extend((CHAIN_STEP, self.producer is not None, self.consumer is not None, self.by_columns, self.rounds))
        for group in (self.producer, self.window, self.consumer):
            if group is not None:
                (<Group>group).write_head(words)
        return 0


cdef bint feeds(Group first, Group second) except -1:
    """Say whether all that `first` writes is read, pixel for pixel, by the head of `second` and by nothing else."""
    cdef Buffer buffer = first.out.buffer
    return (
        second.head.pixels is buffer and second.head.pixel_count == first.rows and second.head.depth == first.columns
        and buffer.base == ARENA and buffer.size == first.rows * first.columns and first.out.steps_by(first.columns)
        and len(first.written) == 1 and buffer in first.written and first.holds_all_reads(buffer, 1)
    )


cdef Group as_gemm(list stages, ssize position):
    cdef Group group = stages[position] if 0 <= position < len(stages) and type(stages[position]) is Group else None
    return group if group is not None and group.head is not None and group.head.is_one_gemm else None


cdef list chain_windows(list groups, ssize threads):
    cdef list stages = []
    cdef Group group, producer, consumer
    cdef Chain chain
    cdef ssize position = 0
    while position < len(groups):
        group, chain = groups[position], None
        if group.head is not None and group.head.kind == WINDOW_STEP:
            producer, consumer = as_gemm(stages, len(stages) - 1), as_gemm(groups, position + 1)
            producer = producer if producer is not None and feeds(producer, group) else None
            consumer = consumer if consumer is not None and feeds(group, consumer) else None
            chain = None if producer is None and consumer is None else best_chain(producer, group, consumer, threads)
        if chain is not None and chain.producer is not None:
            stages.pop()
        stages.append(group if chain is None else chain)
        position += 1 + (chain is not None and chain.consumer is not None)
    return stages


cdef Chain best_chain(Group producer, Group window, Group consumer, ssize threads):
    cdef ssize rows = window.head.image_rows, rounds
    cdef double repeated = 0 if producer is None else window.head.overlap / rows  # by each cut between tasks
    if threads == 1:
        return Chain(producer, window, consumer, 1, False)
    if repeated * (threads - 1) <= MOST_RECOMPUTED and rows >= 6 * threads and window.rows >= FEWEST_PIXELS * threads:
        # More tasks than threads even out a slow one, where the cuts cost next to nothing.
        rounds = <ssize>min(4, 0.03 / (repeated * threads)) if repeated else 4
        return Chain(producer, window, consumer, max(1, min(rounds, rows // (12 * threads))), False)
    if producer is None or window.columns < 16 * threads or producer.rows * producer.columns > LARGEST_WHOLE:
        return None
    return None if producer.needs_whole_rows() or window.needs_whole_rows() else Chain(producer, window, None, 1, True)
