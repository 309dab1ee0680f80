# Value: a symbolic float32 array, as a strided view of a buffer. It has the few NumPy calls that the ops that only
# move elements use, so those cost nothing until a kernel needs their result laid out differently.
# Uses operands.pxi: expect, Buffer, Lead and more; recorder.pxi: Recorder.

cdef enum:
    MOST_AXES = 16
    SMALL_IMAGE = 320 << 10  # floats

ctypedef struct Axes:
    ssize rank
    ssize sizes[MOST_AXES]
    ssize strides[MOST_AXES]


cdef inline int add_axis(Axes* axes, ssize size, ssize stride) except -1:
    expect(axes.rank < MOST_AXES)
    axes.sizes[axes.rank], axes.strides[axes.rank] = size, stride
    axes.rank += 1
    return 0


cdef inline void copy_axes(Axes* out, const Axes* axes) noexcept:
    """Assigning the struct would copy its unused places too, which takes longer than most ops' whole recording."""
    out.rank = axes.rank
    for axis in range(axes.rank):
        out.sizes[axis], out.strides[axis] = axes.sizes[axis], axes.strides[axis]


cdef inline bint same_sizes(const Axes* a, const Axes* b) noexcept:
    for axis in range(min(a.rank, b.rank)):
        if a.sizes[axis] != b.sizes[axis]:
            return False
    return a.rank == b.rank


cdef int read_shape(Axes* axes, shape) except -1:
    axes.rank = 0
    for size in shape:
        add_axis(axes, size, 0)
    return 0


cdef ssize count_elements(const Axes* axes, ssize rank) except -1:
    """Return the product of the first `rank` sizes."""
    cdef ssize count = 1
    for axis in range(rank):
        expect(not multiply_overflows(count, axes.sizes[axis], &count) and 0 < count <= MAX_SIZE)
    return count


cdef ssize make_row_major(Axes* axes) except -1:
    """Set the strides, and return the number of elements."""
    cdef ssize count = count_elements(axes, axes.rank), stride = 1, axis
    for axis in range(axes.rank - 1, -1, -1):
        axes.strides[axis] = stride
        stride *= axes.sizes[axis]
    return count


cdef inline ssize size_from_end(const Axes* axes, ssize back) noexcept:
    """Return the size of axis -`back`, which is 1 if there is none."""
    return axes.sizes[axes.rank - back] if back <= axes.rank else 1


cdef int broadcast_shapes(Axes* out, const Axes* a, const Axes* b) except -1:
    """Where the shapes do not match, broadcasting either value to the result fails."""
    out.rank = max(a.rank, b.rank)
    for back in range(1, out.rank + 1):
        out.sizes[out.rank - back] = max(size_from_end(a, back), size_from_end(b, back))
    return 0


@cython.final
@cython.no_gc
@cython.freelist(32)
cdef class Value:
    """A padded value is `source` with `widths` of `fill` around it. It gets a buffer only when a step must read the
    padding, which a window need not."""

    cdef readonly Recorder recorder
    cdef Buffer buffer
    cdef ssize offset
    cdef readonly ssize size
    cdef Axes axes
    cdef tuple known_shape
    cdef Rows known_rows  # in its own shape
    cdef readonly Value source
    cdef readonly object widths
    cdef readonly double fill

    @property
    def dtype(self):
        return np.dtype(np.float32)

    @property
    def ndim(self):
        return self.axes.rank

    @property
    def shape(self):
        if self.known_shape is None:
            self.known_shape = tuple([self.axes.sizes[axis] for axis in range(self.axes.rank)])
        return self.known_shape

    @property
    def number(self):
        """The value of a constant scalar, or else None."""
        return self.buffer.number if self.is_number() else None

    @property
    def is_constant(self):
        return self.buffer is not None and self.buffer.base == CONSTANT

    cdef inline bint is_number(self) noexcept:
        return not self.axes.rank and self.buffer is not None and self.buffer.is_number

    cdef bint is_row_major(self) noexcept:
        cdef ssize stride = 1, axis
        for axis in range(self.axes.rank - 1, -1, -1):
            if self.axes.sizes[axis] > 1 and self.axes.strides[axis] != stride:
                return False
            stride *= self.axes.sizes[axis]
        return True

    cdef bint repeats(self) noexcept:
        """Say whether it is a broadcast view."""
        for axis in range(self.axes.rank):
            if self.axes.sizes[axis] > 1 and not self.axes.strides[axis]:
                return True
        return False

    cdef Value without_repeats(self):
        """Return the value that this one is a broadcast view of."""
        cdef Axes axes = self.axes
        for axis in range(axes.rank):
            axes.sizes[axis] = axes.sizes[axis] if axes.strides[axis] else 1
        return self.view(0, &axes)

    cdef inline Buffer memory(self):
        if self.buffer is None:
            self.buffer = self.write_border()
        return self.buffer

    cdef Buffer write_border(self):
        cdef Value fill = self.recorder.scalar(self.fill), inside = self.recorder.new(&self.axes)
        cdef ssize axis, before, after
        for axis, (before, after) in enumerate(self.widths):
            if before:
                self.recorder.copy(fill, inside.part(axis, 0, before))
            if after:
                self.recorder.copy(fill, inside.part(axis, self.axes.sizes[axis] - after, after))
            inside = inside.part(axis, before, self.source.axes.sizes[axis])
        self.recorder.copy(self.source, inside)
        # Lines that another core has used since the last run would take this first copy three times as long to write.
        inside.buffer.keeps_place = self.source.buffer.base >= FIRST_ARRAY and self.size <= SMALL_IMAGE
        return inside.buffer

    def padded(self, widths, double fill=0):
        cdef Axes axes = self.axes
        cdef ssize axis, before, after
        expect(len(widths) == axes.rank)
        for axis, (before, after) in enumerate(widths):
            expect(0 <= before <= MAX_SIZE and 0 <= after <= MAX_SIZE)
            axes.sizes[axis] += before + after
        make_row_major(&axes)
        cdef Value value = new_value(self.recorder, None, 0, &axes)
        value.source, value.widths, value.fill = self, widths, fill
        return value

    cdef inline Value view(self, ssize shift, const Axes* axes):
        return new_value(self.recorder, self.memory(), self.offset + shift, axes)

    cdef Value part(self, ssize axis, ssize start, ssize size):
        cdef Axes axes = self.axes
        axes.sizes[axis] = size
        return self.view(start * axes.strides[axis], &axes)

    cdef int spread(self, Axes* axes) except -1:
        """Set the strides with which this value fills the shape of `axes`."""
        cdef ssize own, axis
        expect(axes.rank >= self.axes.rank)
        for axis in range(axes.rank):
            own = size_from_end(&self.axes, axes.rank - axis)
            expect(own == 1 or own == axes.sizes[axis])
            axes.strides[axis] = 0 if own == 1 else self.axes.strides[axis - axes.rank + self.axes.rank]
        return 0

    cdef Rows rows(self, const Axes* shape):
        """Return this value, broadcast to `shape`, as rows along the last axis."""
        cdef bint is_own = same_sizes(shape, &self.axes)
        if is_own and self.known_rows is not None:
            return self.known_rows
        cdef Axes axes
        copy_axes(&axes, shape)
        self.spread(&axes)
        cdef ssize last = max(axes.rank - 1, 0)
        cdef ssize column = axes.strides[last] if axes.rank else 0
        cdef Rows rows = new_rows(self.memory(), self.offset, last, axes.sizes, axes.strides, column)
        if is_own:
            self.known_rows = rows
        return rows

    cdef Value with_unit_columns(self):
        """Return the same elements with each row contiguous."""
        self.memory()
        cdef bint unit = size_from_end(&self.axes, 1) == 1 or self.axes.strides[self.axes.rank - 1] == 1
        return self if unit else self.recorder.copy(self, None)

    cdef Value broadcast(self, Axes* axes):
        self.spread(axes)
        return self.view(0, axes)

    def broadcast_to(self, shape):
        cdef Axes axes
        read_shape(&axes, shape)
        return self.broadcast(&axes)

    cpdef Value transpose(self, order):
        cdef Axes axes
        cdef ssize axis, seen = 0
        axes.rank = 0
        for axis in order:
            expect(0 <= axis < self.axes.rank and not seen >> axis & 1)
            seen |= 1 << axis
            add_axis(&axes, self.axes.sizes[axis], self.axes.strides[axis])
        expect(axes.rank == self.axes.rank)
        return self.view(0, &axes)

    cpdef Value reshape(self, shape):
        cdef Axes axes
        read_shape(&axes, shape)
        return self.reshaped(&axes)

    cdef Value reshaped(self, Axes* axes):
        expect(make_row_major(axes) == self.size)
        if self.is_row_major():
            return self.view(0, axes)
        cdef Lead runs
        cdef ssize left = 1, stride = 0, axis
        merge_axes(&runs, self.axes.rank, self.axes.sizes, self.axes.strides)
        for axis in range(axes.rank - 1, -1, -1):
            if left == 1 and runs.rank:
                runs.rank -= 1
                left, stride = runs.sizes[runs.rank], runs.strides[runs.rank]
            if left % axes.sizes[axis]:  # the new axis would straddle two runs
                return self.recorder.copy(self, None).reshaped(axes)
            axes.strides[axis] = stride
            left, stride = left // axes.sizes[axis], stride * axes.sizes[axis]
        return self.view(0, axes)

    def __getitem__(self, tuple key):
        cdef list items = list(key) if ... in key else [*key, ...]
        cdef ssize untouched = self.axes.rank + 1 + items.count(None) - len(items), axis = 0, shift = 0
        expect(untouched >= 0 and items.count(...) == 1)
        items[items.index(...) : items.index(...) + 1] = [slice(None)] * untouched
        cdef Axes axes
        axes.rank = 0
        for item in items:
            if item is None:
                add_axis(&axes, 1, 0)
                continue
            picked, stride = range(self.axes.sizes[axis])[item], self.axes.strides[axis]
            if isinstance(picked, range):
                add_axis(&axes, len(picked), picked.step * stride if len(picked) > 1 else 0)
                expect(len(picked) > 0)
                picked = picked[0]
            shift, axis = shift + picked * stride, axis + 1
        return self.view(shift, &axes)

    def __array_function__(self, function, types, args, kwargs):
        if function is np.broadcast_to:
            return self.broadcast_to(args[1])
        if function is np.concatenate:
            return self.recorder.concatenate(args[0], args[1])
        expect(function is np.pad)
        return self.padded(args[1], float(kwargs["constant_values"]))


cdef Value new_value(Recorder recorder, Buffer buffer, ssize offset, const Axes* axes):
    cdef Value value = Value.__new__(Value)
    value.size = count_elements(axes, axes.rank)
    value.recorder, value.buffer, value.offset = recorder, buffer, offset
    copy_axes(&value.axes, axes)
    return value
