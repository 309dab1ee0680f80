# Recorder: makes values, and lists in order the work that computes them.
# Uses operands.pxi: expect, Buffer, new_buffer, Rows; writer.pxi: Writer; values.pxi: Axes, add_axis, copy_axes and
#   more; anchors.pxi: Anchor.

cdef enum:
    MOST_NUMBERS = 1 << 13  # numbers that one constant, or one window's spans, may add to bytecode
    MOST_COMPARED = 8       # earlier constants of its size, that a new one may turn out to equal


@cython.no_gc
cdef class Work:
    cdef ssize rows, columns
    cdef Rows out


@cython.final
@cython.no_gc
cdef class Instruction(Work):
    """`out = op(a, b)` over rows x columns, or a reduction of each row of `a`."""

    cdef Opcode op
    cdef Rows a, b

    cdef inline bint needs_whole_rows(self, ssize columns) noexcept:
        return self.columns != columns or op_info(self.op).reads_rows

    cdef inline Rows other_than(self, Rows one):
        """Return the second input, if `one` is either of two."""
        return self.b if one.equals(self.a) else self.a if one.equals(self.b) else None


@primitive
def apply(str op, Value a not None, b=None):
    """Return `op(a, b)`, broadcast as NumPy would. `b` may be a float. A row's reduction keeps its axis, of size 1."""
    cdef Opcode code = <Opcode><int>OPCODES[op]
    expect(op_info(code).inputs == 1 + (b is not None) and not takes_terms(code))
    if op_info(code).reduces:
        return a.recorder.reduce_rows(code, a)
    cdef Value other = a.recorder.scalar(b) if type(b) is float else b
    if op_info(code).reads_rows:
        expect(a.axes.rank > 0 and other.is_number())
        return a.recorder.record_elementwise(code, a.with_unit_columns(), other)
    return a.recorder.elementwise(code, a, other)


cdef bint has_exact_reciprocal(float number) noexcept:
    """Say whether `number` is a power of two, far from both ends of float32."""
    cdef int exponent
    return fabs(frexp(number, &exponent)) == 0.5 and -100 < exponent < 100


cdef bint repeats_short_rows(Value a, Value b, const Axes* shape) except -1:
    """Say whether one operand is a few short rows that repeat, as a group norm's are. They run faster as one row."""
    cdef ssize rows = size_from_end(shape, 2)
    if not 1 < size_from_end(shape, 1) < MMRT_PANEL or rows == 1 or size_from_end(shape, 3) < MMRT_PANEL:
        return False
    cdef Value small = a if a.size < b.size else b, large = b if a.size < b.size else a
    return (
        large.size == count_elements(shape, shape.rank) and large.is_row_major()
        and size_from_end(&small.axes, 3) == 1 and size_from_end(&small.axes, 2) == rows
    )


cdef bint join_last_axes(Axes* axes) noexcept:
    """Make one axis of the last two, if a single stride walks both."""
    cdef ssize outer = axes.rank - 2, inner = axes.rank - 1
    if axes.sizes[inner] > 1:
        if axes.sizes[outer] > 1 and axes.strides[outer] != axes.strides[inner] * axes.sizes[inner]:
            return False
        axes.strides[outer] = axes.strides[inner]
    axes.sizes[outer] *= axes.sizes[inner]
    axes.rank -= 1
    return True


cdef void follow_source(Axes* source, Axes* target) noexcept:
    """Order the leading axes of a copy as its source lies, which lets the anchor that wrote the source do the copy."""
    cdef ssize axis, at
    for axis in range(source.rank - 1):
        if source.strides[axis] <= 0 and source.sizes[axis] > 1:
            return
    for axis in range(1, source.rank - 1):
        for at in range(axis, 0, -1):
            if source.strides[at] > source.strides[at - 1]:
                swap_axes(source, at)
                swap_axes(target, at)


cdef void lengthen_tiles(Axes* source, Axes* target) noexcept:
    """A copy's tile spans its last two axes. If both are short, as a patch's are, make it span a longer one."""
    cdef ssize last = source.rank - 1, axis = last - 1
    if last < 2 or source.sizes[last] >= MMRT_PANEL // 2:
        return
    while axis >= 0 and source.sizes[axis] < MMRT_PANEL // 2:
        axis -= 1
    if axis < 0:
        return
    for axis in range(axis + 1, last):
        swap_axes(source, axis)
        swap_axes(target, axis)


cdef inline void swap_axes(Axes* axes, ssize at) noexcept:
    axes.sizes[at - 1], axes.sizes[at] = axes.sizes[at], axes.sizes[at - 1]
    axes.strides[at - 1], axes.strides[at] = axes.strides[at], axes.strides[at - 1]


@cython.final
cdef class Recorder:
    """With a `file`, the bytecode names constants by their offsets in it, so that the executor can check each read.

    While the file is still being written, `places` has those offsets instead, by each constant's `id`.
    """

    cdef Allocation file
    cdef dict places
    cdef list work
    cdef list arrays  # the constants that the bytecode holds only by their addresses
    cdef dict kept    # by their sizes, the offsets of the constants that it holds itself
    cdef Writer writer
    cdef ssize next_base

    def __cinit__(self, Allocation file=None, dict places=None):
        self.file, self.places, self.kept = file, places, {}
        self.work, self.arrays, self.writer, self.next_base = [], [], Writer(), FIRST_ARRAY

    cdef Value new(self, const Axes* shape):
        cdef Value value = new_value(self, None, 0, shape)
        value.buffer = new_buffer(make_row_major(&value.axes), ARENA)
        return value

    cdef Value new_of(self, shape):
        cdef Axes axes
        read_shape(&axes, shape)
        return self.new(&axes)

    cdef Value input(self, shape):
        """Return the next of the program's inputs."""
        cdef Value value = self.new_of(shape)
        value.buffer.base = self.next_base
        self.next_base += 1
        return value

    def inputs(self, arrays, by_value):
        """Return what stands for each of a partition's inputs. Unless one is `by_value`, only its type counts."""
        cdef list found = []
        cdef cnp.ndarray array
        expect(len(arrays) == len(by_value))
        for array, is_known in zip(arrays, by_value):
            if is_known or not cnp.PyArray_SIZE(array):
                found.append(array.copy())
            elif cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32 and cnp.PyArray_ISNOTSWAPPED(array):
                found.append(self.input((<object>array).shape))
            else:
                found.append(array)
        return found

    def lower(self, list lines, dict known, dict layouts, lowering_of, on_failure):
        """Record each line's work, and add its results to `known`. If it fails, `on_failure(node, error)` gives them.

        A line lists a node, the positions of the inputs that it takes as values, and its lowering once that is known.
        """
        cdef list line, arguments
        cdef tuple inputs
        cdef ssize position
        for line in lines:
            node, symbolic, lowering = line
            inputs = node.inputs
            try:
                arguments = [known[ref] for ref in inputs]
                for position in <tuple>symbolic:
                    if type(arguments[position]) is not Value:
                        arguments[position] = self.as_value(arguments[position], layouts.get(inputs[position]))
                if lowering is None:
                    lowering = line[2] = lowering_of(node, bool(symbolic))
                results = results_of(lowering(*arguments))
            except Exception as error:
                results = on_failure(node, error)
            for position, result in enumerate(results):
                known[node.name, position] = result

    cdef object output(self, tensor):
        """Make a Value the next result, which is a whole array of its own, and return its shape. An array is known."""
        if type(tensor) is not Value:
            return read_only((<cnp.ndarray?>tensor).view())
        cdef Value value = tensor
        cdef Buffer buffer = value.memory()
        if not (buffer.base == ARENA and value.size == buffer.size and value.is_row_major()):
            buffer = self.copy(value, None).buffer
        buffer.base = self.next_base
        buffer.readers += 1
        self.next_base += 1
        return value.shape

    cpdef as_value(self, tensor, dict layouts):
        """Return a tensor as a lowering takes it. An empty one stays an array, which only a concatenation accepts."""
        if type(tensor) is Value or cnp.PyArray_Check(tensor) and not cnp.PyArray_SIZE(<cnp.ndarray>tensor):
            return tensor
        return self.constant(tensor, layouts)

    cpdef Value constant(self, cnp.ndarray array, dict layouts):
        expect(array is not None and cnp.PyArray_TYPE(array) == cnp.NPY_FLOAT32 and cnp.PyArray_ISBEHAVED_RO(array))
        cdef Axes axes
        axes.rank = 0
        for axis in range(array.ndim):
            add_axis(&axes, array.shape[axis], array.strides[axis] // <ssize>sizeof(float))
        cdef Buffer buffer = new_buffer(count_elements(&axes, axes.rank), CONSTANT)
        if self.places is not None and id(array) in self.places:
            buffer.offset = self.places[id(array)]
        elif self.places is None and self.file is None:
            buffer.offset = <size_t>array.data
            self.arrays.append(array)
        elif self.file is not None and <size_t>array.data - <size_t>self.file.data < <size_t>self.file.nbytes:
            buffer.offset = array.data - self.file.data
        elif 0 in (<object>array).strides and buffer.size > 1:  # worked out from shapes, so it goes in the bytecode
            distinct = array[tuple([slice(None if stride else 1) for stride in (<object>array).strides])]
            return self.constant(distinct.copy(), None).broadcast(&axes)
        else:
            array = cnp.PyArray_GETCONTIGUOUS(array)
            buffer = self.keep_once(<float*>array.data, buffer.size)
        if cnp.PyArray_IS_C_CONTIGUOUS(array):
            make_row_major(&axes)
            buffer.layouts = layouts
        else:
            buffer.strided_layouts = layouts
        if buffer.size == 1:
            buffer.is_number, buffer.number = True, (<float*>array.data)[0]
        buffer.array = array
        return new_value(self, buffer, 0, &axes)

    cdef Buffer keep(self, const float* numbers, ssize count, ssize times):
        """Put `numbers` in the bytecode, `times` over."""
        cdef Buffer buffer = new_buffer(count * times, NUMBERS)
        buffer.offset = self.writer.numbers.size
        for _ in range(times):
            self.writer.numbers.add(numbers, count * sizeof(float))
        return buffer

    cdef Buffer keep_once(self, const float* numbers, ssize count):
        """Like `keep`, but every layer that reads the same mask or table of positions shares one copy."""
        cdef Buffer buffer
        cdef list alike = self.kept.setdefault(count, [])
        for earlier in alike[-MOST_COMPARED:]:
            if not memcmp(self.writer.numbers.data + <ssize>earlier, numbers, count * sizeof(float)):
                buffer = new_buffer(count, NUMBERS)
                buffer.offset = earlier
                return buffer
        alike.append(self.writer.numbers.size)
        return self.keep(numbers, count, 1)

    cpdef Value scalar(self, float number):
        cdef Axes axes
        axes.rank = 0
        cdef Buffer buffer = self.keep(&number, 1, 1)
        buffer.is_number, buffer.number = True, number
        return new_value(self, buffer, 0, &axes)

    cdef Value elementwise(self, Opcode op, Value a, Value b):
        # A factor of 1 is skipped, and a divisor whose reciprocal is exact becomes a factor.
        if op in (OP_MUL, OP_DIV) and b.is_number():
            if b.buffer.number == 1:
                return a
            if op == OP_DIV and has_exact_reciprocal(b.buffer.number):
                op, b = OP_MUL, self.scalar(1.0 / b.buffer.number)
        elif op == OP_MUL and a.is_number() and a.buffer.number == 1:
            return b
        cdef Axes shape
        broadcast_shapes(&shape, &a.axes, &a.axes if b is None else &b.axes)
        if a.repeats() or b is not None and b.repeats():  # each distinct result is computed once
            for value in (a, a if b is None else b):
                (<Value>value).spread(&shape)  # fails unless it fits
            b = None if b is None else b.without_repeats()
            return self.elementwise(op, a.without_repeats(), b).broadcast(&shape)
        if b is not None and repeats_short_rows(a, b, &shape):
            a, b = self.with_joined_rows(a, &shape), self.with_joined_rows(b, &shape)
            return self.record_elementwise(op, a, b).reshaped(&shape)
        return self.record_elementwise(op, a, b)

    cdef Value record_elementwise(self, Opcode op, Value a, Value b):
        cdef Axes shape
        broadcast_shapes(&shape, &a.axes, &a.axes if b is None else &b.axes)
        cdef Rows first = self.readable(a, &shape), second = None if b is None else self.readable(b, &shape)
        cdef Value out = self.new(&shape)
        self.record(op, &shape, out.rows(&shape), first, second)
        return out

    cdef Value reduce_rows(self, Opcode op, Value a):
        expect(a.axes.rank > 0)
        cdef Axes shape
        copy_axes(&shape, &a.axes)
        if shape.sizes[shape.rank - 1] == 1:
            return a
        shape.sizes[shape.rank - 1] = 1
        cdef Rows rows = a.with_unit_columns().rows(&a.axes)
        cdef Value out = self.new(&shape)
        self.record(op, &a.axes, out.rows(&shape), rows, None)
        return out

    cdef Value copy(self, Value source, Value target):
        """Copy into `target`, which has contiguous rows, or else into a new row-major value."""
        source.memory()
        if target is None:
            target = self.new(&source.axes)
        cdef Axes a = target.axes, out = target.axes, longer_a, longer_out
        source.spread(&a)
        while out.rank > 1:  # long rows copy faster
            longer_a, longer_out = a, out
            if not (join_last_axes(&longer_a) and join_last_axes(&longer_out)):
                break
            if longer_out.strides[out.rank - 2] != 1 and longer_out.sizes[out.rank - 2] > 1:
                break
            a, out = longer_a, longer_out
        cdef Anchor anchor = self.work[-1] if self.work and type(self.work[-1]) is Anchor else None
        if anchor is not None and anchor.out.buffer is source.buffer and out.rank and a.strides[a.rank - 1] == 1:
            follow_source(&a, &out)
        lengthen_tiles(&a, &out)
        self.record(OP_COPY, &out, target.view(0, &out).rows(&out), source.view(0, &a).rows(&a), None)
        return target

    cdef Value concatenate(self, parts, ssize axis):
        cdef Value part, target
        cdef list values = [each for each in parts if type(each) is Value]
        cdef Axes shape = (<Value>values[0]).axes
        cdef ssize start = 0
        axis = range(shape.rank)[axis]
        for each in parts if len(values) < len(parts) else ():  # as a decoder's past is at first
            expect(each.shape == (*values[0].shape[:axis], each.shape[axis], *values[0].shape[axis + 1 :]))
            expect(type(each) is Value or not each.size and each.dtype == np.float32)
        shape.sizes[axis] = sum([part.shape[axis] for part in values])
        cdef Value out = self.new(&shape)
        for part in values:
            target = out.part(axis, start, part.axes.sizes[axis])
            expect(part.shape == target.shape)
            self.copy(part, target)
            start += part.axes.sizes[axis]
        return out

    cdef Value with_joined_rows(self, Value value, const Axes* shape):
        lead, rows, columns = value.shape[:-2], size_from_end(shape, 2), size_from_end(shape, 1)
        return value.broadcast_to((*lead, rows, columns)).reshape((*lead, rows * columns))

    cdef Rows readable(self, Value value, const Axes* shape):
        cdef Rows rows = value.rows(shape)
        if rows.column not in (0, 1):
            rows = self.copy(value, None).rows(shape)
        return rows

    cdef int record(self, Opcode op, const Axes* shape, Rows out, Rows a, Rows b) except -1:
        cdef Instruction item = Instruction.__new__(Instruction)
        item.op, item.out, item.a, item.b = op, out, a, b
        item.rows, item.columns = count_elements(shape, shape.rank - 1), size_from_end(shape, 1)
        a.buffer.readers += 1
        if b is not None:
            b.buffer.readers += 1
        self.work.append(item)
        return 0


cdef inline cnp.ndarray read_only(cnp.ndarray view):
    cnp.PyArray_CLEARFLAGS(view, cnp.NPY_ARRAY_WRITEABLE)
    return view


cdef list results_of(returned):
    """Return what a lowering or a kernel gave, as a list."""
    return [returned] if type(returned) is Value else as_results(returned)


cdef ssize bytes_behind(list arrays, shared) except -1:
    """Return the bytes that NumPy allocated for the arrays among `arrays`, apart from those of the `shared` ones."""
    cdef dict owners = {}  # by their addresses
    cdef ssize total = 0
    for item in arrays:
        if (owner := owner_of(item)) is not None:
            owners[<size_t><PyObject*>owner] = owner
    for item in shared if owners else ():
        if (owner := owner_of(item)) is not None:
            owners.pop(<size_t><PyObject*>owner, None)
    for owner in owners.values():
        total += cnp.PyArray_NBYTES(<cnp.ndarray>owner)
    return total


cdef object owner_of(item):
    """Return the array that allocated the memory of `item`, or None."""
    while cnp.PyArray_Check(item):
        if cnp.PyArray_CHKFLAGS(<cnp.ndarray>item, cnp.NPY_ARRAY_OWNDATA):
            return item
        item = item.base
    return None
