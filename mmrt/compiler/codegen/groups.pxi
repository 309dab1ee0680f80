# Group: the work that fuses into one step. Consecutive maps over the same rows become one formula. After a head, the
# first of them become its epilogue, and the rest run on each block as it is finished. Layer norm, softmax and GELU
# fuse by this rule alone, however a graph spells them.


@cython.no_gc
cdef class Stage:
    """What becomes one step. It has the number of `reads` of each buffer, and the rows `written` to each."""

    cdef dict reads, written

    cdef Buffer overwritable(self, Buffer buffer, ssize number):
        """Return a buffer that this step, the `number`th, is the last to read, and whose place `buffer` may take."""
        return None

    cdef int write(self, Words words) except -1:
        return 0


@cython.final
@cython.no_gc
cdef class Group(Stage):
    cdef Head head
    cdef list maps, terms
    cdef Rows out
    cdef ssize rows, columns
    cdef bint clamps
    cdef float low, high

    def __cinit__(self, Work first not None):
        self.rows, self.columns, self.out = first.rows, first.columns, first.out
        self.maps, self.terms, self.low, self.high = [], [None] * LOW, -INFINITY, INFINITY
        self.reads, self.written = {}, {first.out.buffer: first.out}
        if type(first) is Map:
            self.add(<Map>first)
        else:
            self.head = <Head>first
            for buffer in self.head.reads:
                self.count_read(buffer)

    cdef inline int count_read(self, Buffer buffer) except -1:
        self.reads[buffer] = self.reads.get(buffer, 0) + 1
        return 0

    cdef inline bint holds_all_reads(self, Buffer buffer, ssize others) except -1:
        return buffer.readers == <ssize>self.reads.get(buffer, 0) + others

    cdef bint admits(self, Map item) except -1:
        if item.rows != self.rows or item.out.buffer in self.written or len(self.maps) >= MAX_MAPS:
            return False
        if item.columns != self.columns and item.columns != 1 and (self.head is not None or self.columns != 1):
            return False
        if self.head is not None and not self.head.has_whole_rows and item.needs_whole_rows(self.columns):
            return False
        # What this step computes can be read only row for row, as it was written.
        return item.a.equals(self.written.get(item.a.buffer, item.a)) and (
            item.b is None or item.b.equals(self.written.get(item.b.buffer, item.b))
        )

    cdef int add(self, Map item) except -1:
        self.maps.append(item)
        self.columns = max(self.columns, item.columns)
        self.written[item.out.buffer] = item.out
        self.count_read(item.a.buffer)
        return 0 if item.b is None else self.count_read(item.b.buffer)

    cdef bint needs_whole_rows(self) except -1:
        for item in self.maps:
            if (<Map>item).needs_whole_rows(self.columns):
                return True
        return False

    cdef int take_epilogue(self, Recorder recorder) except -1:
        """Move into the head's epilogue the leading maps that have its form."""
        cdef int stage = BIAS, term, taken = 0
        cdef Map item
        cdef Rows other
        for item in self.maps:
            other = item.other_than(self.out)
            if other is None or self.out.buffer.readers != 1 or not fits_head(item.out, self.head):
                break
            term = self.term_for(item, other, stage)
            if term < 0:
                break
            if term == LOW:
                self.clamps, self.low = True, other.buffer.number
            elif term == HIGH:
                self.clamps, self.high = True, other.buffer.number
            elif not other.column and self.columns > 1:  # one number, where the epilogue reads one per column
                self.terms[term] = even_rows(recorder.keep(&other.buffer.number, 1, self.columns), 0, 1, 0, 1)
            else:
                self.terms[term] = other
            del self.written[self.out.buffer]
            self.out, stage, taken = item.out, term + 1, taken + 1
        del self.maps[:taken]
        return 0

    cdef int term_for(self, Map item, Rows other, int stage) noexcept:
        """Return which term of the epilogue can apply `item`, from `stage` on; or -1."""
        if other.lead.rank > 1 or item.columns != self.columns:
            return -1
        cdef bint moves = other.column or self.columns == 1, is_number = other.buffer.is_number
        cdef bint per_column = other.steps_by(0) and (moves or is_number and self.columns <= MOST_KEPT)
        if item.op == MAP_ADD:
            if per_column and stage in (BIAS, SHIFT):
                return stage
            return RESIDUAL if stage <= RESIDUAL and moves else -1
        if item.op == MAP_MUL:
            return SCALE if per_column and stage <= SCALE else -1
        cdef int term = LOW if item.op == MAP_MAX else HIGH if item.op == MAP_MIN else -1
        return term if term >= stage and is_number and other.buffer.number == other.buffer.number else -1

    cdef int widen(self, Recorder recorder) except -1:
        """Join rows that would leave most of a vector empty, as an RGB image's do, repeating constants to match."""
        cdef ssize joined = min(self.rows & -self.rows, MMRT_PANEL)
        cdef Map item
        if not 1 < self.columns < MMRT_PANEL or joined == 1 or self.needs_whole_rows():
            return 0
        for item in self.maps:
            if not (self.can_widen(item.out) and self.can_widen(item.a) and self.can_widen(item.b)):
                return 0
        for item in self.maps:
            item.out, item.a, item.b = [self.widened(rows, joined, recorder) for rows in (item.out, item.a, item.b)]
            item.rows, item.columns = self.rows // joined, self.columns * joined
        self.rows, self.columns = self.rows // joined, self.columns * joined
        return 0

    cdef bint can_widen(self, Rows rows) noexcept:
        return rows is None or rows.column in (0, 1) and (rows.steps_by(self.columns * rows.column) or self.is_one_row(rows))

    cdef bint is_one_row(self, Rows rows) noexcept:
        cdef Buffer buffer = rows.buffer
        return (
            rows.steps_by(0) and rows.column == 1 and buffer.array is not None and buffer.size == self.columns
            and cnp.PyArray_IS_C_CONTIGUOUS(buffer.array)
        )

    cdef Rows widened(self, Rows rows, ssize joined, Recorder recorder):
        if rows is None:
            return None
        if self.is_one_row(rows):
            return even_rows(recorder.keep(<float*>rows.buffer.array.data, self.columns, joined), 0, self.rows // joined, 0, 1)
        return even_rows(rows.buffer, rows.offset, self.rows // joined, rows.lead.strides[0] * joined, rows.column)

    cdef int find_temporaries(self) except -1:
        """Find the buffers that live only inside this step, and so need no place in the arena."""
        cdef Map item, last = self.maps[-1]
        cdef Buffer buffer
        for item in self.maps:
            buffer = item.out.buffer
            if buffer.base == ARENA and buffer.readers and self.holds_all_reads(buffer, 0) and item.op != MAP_COPY:
                buffer.is_temporary = True
                del self.written[buffer]
        buffer = self.out.buffer
        if self.head is None or last.out.buffer.is_temporary or last.op == MAP_COPY or not buffer.readers:
            return 0
        if self.holds_all_reads(buffer, 0) and fits_head(last.out, self.head) and last.out.column == self.out.column:
            for item in self.maps:  # the head can write where the last map will
                item.a, item.b = [last.out if self.out.equals(rows) else rows for rows in (item.a, item.b)]
            del self.written[buffer]
            self.out = last.out
        return 0

    cdef Buffer overwritable(self, Buffer buffer, ssize number):
        # The last map writes after every read of the same tile.
        cdef Rows out = self.out if self.head is not None else (<Map>self.maps[-1]).out, rows
        cdef Buffer old
        if out.buffer is not buffer or buffer.size != self.rows * self.columns:
            return None
        if self.head is None:
            read = [rows for item in self.maps for rows in ((<Map>item).a, (<Map>item).b)]
        else:
            read = [] if self.head.keeps_partial_sums else [self.terms[RESIDUAL]]
        alike = [rows.buffer for rows in read if rows is not None and rows.lies_as(out) and rows.buffer.is_live]
        for old in alike:
            if old.last_use == number and old.size == buffer.size and old not in self.written:
                if alike.count(old) == self.reads[old]:
                    return old
        return None

    cdef int write(self, Words words) except -1:
        if self.head is None:
            words.extend((FORMULA_STEP, self.rows, self.columns))
            return self.write_formula(words)
        words.add(self.head.kind)
        return self.write_head(words)

    cdef int write_head(self, Words words) except -1:
        words.extend(self.head.fields)
        for rows in (self.out, *self.terms):
            words.add_rows(rows)
        words.add(self.clamps)
        words.add_number(self.low)
        words.add_number(self.high)
        return self.write_formula(words)

    cdef int write_formula(self, Words words) except -1:
        """A temporary's offset is its number, which is free again after its last reader."""
        cdef list spare = []
        cdef ssize temporaries = 0
        cdef Map item
        cdef Rows rows
        words.add(len(self.maps))
        for item in self.maps:
            if item.out.buffer.is_temporary:
                item.out.buffer.offset = spare.pop() if spare else temporaries
                temporaries = max(temporaries, item.out.buffer.offset + 1)
            words.add(item.op)
            words.add(item.columns != self.columns)
            for rows in (item.out, item.a, item.a if item.b is None else item.b):
                if rows.buffer.is_temporary:
                    words.add(rows.buffer.offset)
                    words.add(rows.column)
                else:
                    words.add(-1)
                    words.add_rows(rows)
            for rows in (item.a, item.b):
                if rows is not None and rows.buffer.is_temporary:
                    rows.buffer.readers -= 1
                    if not rows.buffer.readers:
                        spare.append(rows.buffer.offset)
        return 0


cdef inline bint fits_head(Rows out, Head head) noexcept:
    """Say whether `head` can write its result to `out`."""
    return out.lead.rank == 1 or out.lead.sizes[out.lead.rank - 1] % head.evenly == 0
