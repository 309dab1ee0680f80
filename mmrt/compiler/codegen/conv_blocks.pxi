# Which windows run band by band with the GEMMs around them, as the blocks of a MobileNet do.
# Uses operands.pxi: Buffer; writer.pxi: Writer; groups.pxi: Stage, Group.

cdef double MOST_RECOMPUTED = 0.15  # the share of a producer's rows that threads may compute twice
cdef double CHEAP_CUTS = 0.03       # the share that is paid for more tasks than threads, which even out a slow one

cdef enum:
    FEWEST_PIXELS = 48         # per thread, below which each would read all the weights for too little work
    LARGEST_WHOLE = 256 << 10  # floats of an input that a thread may hold whole
    FEWEST_ROWS = 6            # of an image per thread; and twice that per task, where a thread has several
    MOST_ROUNDS = 4


@cython.final
@cython.no_gc
cdef class ConvBlock(Stage):
    """A window's group, with its producer, its consumer or both. Each thread gets `rounds` tasks.

    It overwrites nothing, as a neighbouring task may still be reading rows that one has finished with.
    """

    cdef Group producer, window, consumer
    cdef ssize rounds
    cdef bint by_columns

    def __cinit__(self, Group producer, Group window not None, Group consumer, ssize rounds, bint by_columns):
        self.producer, self.window, self.consumer = producer, window, consumer
        self.rounds, self.by_columns, self.reads, self.written = rounds, by_columns, list(window.reads), window.written
        if producer is not None:
            self.reads += producer.reads
            producer.out.buffer.base = INPUT_BAND
        if consumer is not None:
            self.reads += consumer.reads
            window.out.buffer.base, self.written = OUTPUT_BAND, consumer.written

    cdef int write(self, Writer writer) except -1:
        cdef ConvBlockRecord record = ConvBlockRecord(
            has_producer=self.producer is not None, has_consumer=self.consumer is not None,
            by_columns=self.by_columns, rounds=self.rounds,
        )
        writer.start_step(CONV_BLOCK_STEP)
        writer.add(&record, sizeof(record))
        for group in (self.producer, self.window, self.consumer):
            if group is not None:
                (<Group>group).write_anchor(writer)
        return 0


cdef bint feeds(Group first, Group second) except -1:
    """Say whether all that `first` writes is read, pixel for pixel, by the anchor of `second` and by nothing else."""
    cdef Buffer buffer = first.out.buffer
    return (
        second.anchor.pixels is buffer
        and second.anchor.pixel_count == first.rows and second.anchor.depth == first.columns
        and buffer.base == ARENA and buffer.size == first.rows * first.columns and first.out.steps_by(first.columns)
        and len(first.written) == 1 and buffer in first.written and first.holds_all_reads(buffer, 1)
    )


cdef Group as_gemm(list stages, ssize position):
    cdef Group group = stages[position] if 0 <= position < len(stages) and type(stages[position]) is Group else None
    return group if group is not None and group.anchor is not None and group.anchor.is_one_gemm else None


cdef list fuse_conv_blocks(list groups, ssize threads):
    cdef list stages = []
    cdef Group group, producer, consumer
    cdef ConvBlock block
    cdef ssize position = 0
    while position < len(groups):
        group, block = groups[position], None
        if group.anchor is not None and group.anchor.kind == WINDOW_STEP:
            producer, consumer = as_gemm(stages, len(stages) - 1), as_gemm(groups, position + 1)
            producer = producer if producer is not None and feeds(producer, group) else None
            consumer = consumer if consumer is not None and feeds(group, consumer) else None
            block = None if producer is None and consumer is None else best_block(producer, group, consumer, threads)
        if block is not None and block.producer is not None:
            stages.pop()
        stages.append(group if block is None else block)
        position += 1 + (block is not None and block.consumer is not None)
    return stages


cdef ConvBlock best_block(Group producer, Group window, Group consumer, ssize threads):
    cdef ssize rows = window.anchor.image_rows, rounds
    cdef double repeated = 0 if producer is None else window.anchor.overlap / rows  # by each cut between tasks
    if threads == 1:
        return ConvBlock(producer, window, consumer, 1, False)
    cdef bint has_enough_rows = rows >= FEWEST_ROWS * threads and window.rows >= FEWEST_PIXELS * threads
    if has_enough_rows and repeated * (threads - 1) <= MOST_RECOMPUTED:
        rounds = min(MOST_ROUNDS, rows // (2 * FEWEST_ROWS * threads))
        if repeated:
            rounds = min(rounds, <ssize>(CHEAP_CUTS / (repeated * threads)))
        return ConvBlock(producer, window, consumer, max(rounds, 1), False)
    if producer is None or window.columns < MMRT_PANEL * threads or producer.rows * producer.columns > LARGEST_WHOLE:
        return None
    if producer.needs_whole_rows() or window.needs_whole_rows():
        return None
    return ConvBlock(producer, window, None, 1, True)
