# PickStep: takes from each row of a matrix the elements that a row of places names, as relative attention does.
# Uses reader.pxi: elements, require, Reader; step.pxi: Frame, row_address, share, Step.

cdef enum:
    PICK_COST = 50  # of one element, which no vector shares


@cython.final
@cython.no_gc
cdef class PickStep(Step):
    """A place that lies outside its row gives 0."""

    cdef const Operand* x
    cdef const Operand* places
    cdef const Operand* out
    cdef ssize rows, width, columns

    def __cinit__(self, Reader reader not None):
        cdef PickRecord record
        reader.read(&record, sizeof(record))
        require(min(record.rows, record.width, record.columns) > 0, "nothing is picked")
        self.rows, self.width, self.columns = record.rows, record.width, record.columns
        self.x = reader.readable(record.x, self.rows, elements(self.width))
        self.places = reader.readable(record.places, self.rows, elements(self.columns))
        self.out = reader.row_for_row(record.out, self.rows, self.columns, elements(self.columns), True)
        self.tasks = min(self.tasks_for(<double>self.rows * self.columns * PICK_COST), self.rows)

    cdef str label(self):
        return f"pick {self.rows}x{self.columns} of {self.width}"

    cdef void run(self, const Frame* frame, ssize task, float* scratch) noexcept nogil:
        cdef ssize row, column, columns = self.columns
        cdef double place, width = self.width
        cdef const float* x
        cdef const float* places
        cdef float* out
        for row in range(share(self.rows, self.tasks, task), share(self.rows, self.tasks, task + 1)):
            x, places = row_address(self.x, frame, row), row_address(self.places, frame, row)
            out = row_address(self.out, frame, row)
            for column in range(columns):
                place = places[column]
                out[column] = x[<ssize>place] if 0 <= place < width else 0
