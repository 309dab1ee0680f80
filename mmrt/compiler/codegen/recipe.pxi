# Recipe: what a partition's lowerings do, as a straight line of calls of primitives. It holds for any input shapes that
# meet its conditions, and records their work in a fraction of the time that the lowerings take.
# Uses operands.pxi: expect; primitives.pxi: PRIMITIVES; values.pxi: Value and more; recorder.pxi: Recorder, results_of,
#   read_only, bytes_behind; fusion.pxi: fuse.

# What a call's result must be, where that is not the literal in some slot.
cpdef enum:
    ANYTHING = -1, NOT_NONE = -2

cpdef enum:
    MOST_ELEMENTS = 2 * MAX_RANK  # of an array whose elements are followed: enough for the paddings of every axis

cdef enum:
    MOST_FIXED = 16  # arguments of a primitive, unless it takes any number
    CALL_WORDS = 3   # that a call has in the code before its arguments

SHAPE_CONSTANT = 1024  # elements of a constant that arithmetic on shapes may read. Only steps read larger floats

FOLLOWED_DTYPES = {name: np.dtype(name) for name in ("int32", "int64", "bool")}  # of the arrays that hold sizes

cdef frozenset ATTRIBUTES = frozenset(("number", "is_constant", "source", "widths", "fill"))


# Sizes. Each takes 64 bits and gives an exact result, so nothing wraps and nothing grows without end.
def add(word a, word b):
    return <object>a + b


def subtract(word a, word b):
    return <object>a - b


def multiply(ssize a, ssize b):
    cdef ssize product
    return <object>a * b if multiply_overflows(a, b, &product) else product


def floor_divide(word a, word b):
    return <object>a // b


def modulo(word a, word b):
    return <object>a % b


def less(word a, word b):
    return a < b


def equal(word a, word b):
    return a == b


def choose(word condition, word a, word b):
    return a if condition else b


def make_tuple(*items):
    return items


def pick(items, ssize position, ssize length):
    """Return one of `length` items, which for a Value are its sizes."""
    if type(items) is Value:
        expect(0 <= position < length == (<Value>items).axes.rank)
        return (<Value>items).axes.sizes[position]
    expect(type(items) in (tuple, list) and len(items) == length)
    return items[position]


# Tensors, which are Values, or arrays that follow from shapes.
def fitting(tensor, tuple sizes not None):
    """Return what `pick` finds a tensor's sizes in. It must have these `sizes`, of which -1 is any."""
    cdef Value value = tensor if type(tensor) is Value else None
    cdef tuple shape = tensor.shape if value is None else None
    cdef ssize axis, size
    expect(len(sizes) == (len(shape) if value is None else value.axes.rank))
    for axis, size in enumerate(sizes):
        expect(size < 0 or size == (<ssize>shape[axis] if value is None else value.axes.sizes[axis]))
    return shape if value is None else value


def attribute(Value value not None, str name):
    expect(name in ATTRIBUTES)
    return getattr(value, name)


def elements(cnp.ndarray array not None, str dtype):
    expect(array.descr == FOLLOWED_DTYPES[dtype] and cnp.PyArray_SIZE(array) <= MOST_ELEMENTS)
    return cnp.PyArray_ToList(cnp.PyArray_Ravel(array, cnp.NPY_CORDER))


def make_array(str dtype, tuple shape, *items):
    cdef Axes axes
    read_shape(&axes, shape)
    expect(len(items) == (0 if 0 in shape else count_elements(&axes, axes.rank)))
    cdef cnp.dtype kind = FOLLOWED_DTYPES[dtype]
    cdef cnp.ndarray array = cnp.PyArray_SimpleNew(axes.rank, <cnp.npy_intp*>axes.sizes, kind.type_num)
    for position in range(len(items)):
        cnp.PyArray_SETITEM(array, array.data + position * cnp.PyArray_ITEMSIZE(array), <word>items[position])
    return array


def call(function, *tensors):
    """Return the results of an op's lowering or its kernel, which was not traced."""
    for tensor in tensors:
        expect(type(tensor) is Value or cnp.PyArray_Check(tensor))
    return results_of(function(*tensors))


def reshape(tensor, tuple shape):
    if type(tensor) is Value:
        return (<Value>tensor).reshape(shape)
    if cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray?>tensor):
        return tensor.reshape(shape)
    from mmrt._ceiling import Ceiling

    with Ceiling():  # it may write out a broadcast view
        return tensor.reshape(shape)


def transpose(tensor, tuple order):
    return (<Value>tensor).transpose(order) if type(tensor) is Value else (<cnp.ndarray?>tensor).transpose(order)


def broadcast_to(tensor, tuple shape):
    if type(tensor) is Value:
        return tensor.broadcast_to(shape)
    cdef cnp.ndarray array = tensor
    if shape == tensor.shape:
        return array
    if not (cnp.PyArray_IS_C_CONTIGUOUS(array) and cnp.PyArray_ISNUMBER(array) and cnp.PyArray_SIZE(array)):
        return np.broadcast_to(array, shape)  # which takes several times as long
    cdef ssize added = len(shape) - array.ndim, axis
    cdef list strides = [0] * len(shape)
    expect(added >= 0)
    for axis in range(array.ndim):
        if array.shape[axis] != 1:
            expect(array.shape[axis] == <ssize>shape[added + axis])
            strides[added + axis] = array.strides[axis]
    return read_only(np.ndarray(shape, array.descr, array, 0, strides))


def subscript(tensor, tuple key):
    return (tensor if type(tensor) is Value else <cnp.ndarray?>tensor)[key]


def concatenate(Recorder recorder not None, parts, ssize axis):
    return recorder.concatenate(parts, axis)


PRIMITIVES.update({
    function.__name__: function
    for function in (
        add, subtract, multiply, floor_divide, modulo, less, equal, choose, make_tuple, pick, slice, fitting, attribute,
        elements, make_array, call, reshape, transpose, broadcast_to, subscript, concatenate,
    )
})
PRIMITIVES.update({name: getattr(Recorder, name) for name in ("scalar", "constant", "as_value")})
PRIMITIVES["padded"] = getattr(Value, "padded")


cdef inline bint is_same(found, wanted) except -1:
    """`wanted` is None, a bool or a float, of which even the sign of a zero counts."""
    if type(found) is not float or type(wanted) is not float:
        return found is wanted
    cdef double first = found, second = wanted
    return not memcmp(&first, &second, sizeof(double))


@cython.final
cdef class Recipe:
    """Its slots hold the recorder, the inputs, the `literals`, and then each call's result.

    In `code`, a call is 32-bit words: its position in `names`, what its result must be, the number of its arguments and
    their slots. The inputs marked in `by_value` are shapes or axes, not data. `outputs` are slots.
    """

    cdef readonly tuple names, literals, by_value, outputs
    cdef readonly bytes code
    cdef tuple functions
    cdef bint uses_numpy
    cdef bytes last_reads  # once it has been replayed, as `find_last_reads` gives them

    def __cinit__(self, names, literals, bytes code not None, by_value, outputs):
        self.names, self.literals, self.code = tuple(names), tuple(literals), code
        self.by_value, self.outputs = tuple(by_value), tuple(outputs)
        self.functions, self.uses_numpy = tuple([PRIMITIVES.get(name) for name in self.names]), "call" in self.names

    def program(self, runtime, list arrays, Allocation file=None, list spans=None):
        """Return the program for inputs like `arrays`, or None if the recipe does not hold for them.

        The constants of a stored recipe lie in `file`, and `spans` is given those parts of it that the steps read.
        """
        cdef Recorder recorder = Recorder(file)
        try:
            inputs = recorder.inputs(arrays, self.by_value)
            return program_of(recorder, runtime, inputs, self.record(recorder, inputs), self.literals, spans)
        except ResourceExhaustedError:
            raise
        except Exception:  # the lowerings will find another way, or the definitions say what is wrong
            return None

    def bytecode(self, list arrays, dict places not None, threads):
        """Return the inputs that the program for `arrays` reads, its results and its bytecode, for a file to store."""
        cdef Recorder recorder = Recorder(None, places)
        inputs = recorder.inputs(arrays, self.by_value)
        results = [recorder.output(output) for output in self.record(recorder, inputs)]
        return positions_read(inputs), results, fuse(recorder, threads)

    cdef list record(self, Recorder recorder, list inputs):
        if not self.uses_numpy:
            return self.replay([recorder, *inputs, *self.literals])
        from mmrt._ceiling import Ceiling

        with np.errstate(all="ignore"), Ceiling():
            return self.replay([recorder, *inputs, *self.literals])

    cdef bytes find_last_reads(self, ssize given):
        """Check the code. Return for each slot, in 32 bits, the slot of the last call that reads it, or else 0."""
        cdef const int32_t* next = <const int32_t*><const char*>self.code
        cdef const int32_t* end = next + len(self.code) // sizeof(int32_t)
        cdef bytearray found = bytearray((given + (end - next) // CALL_WORDS) * sizeof(int32_t))
        cdef int32_t* last = <int32_t*>PyByteArray_AS_STRING(found)
        cdef ssize filled = given, slot, position
        while next < end:
            expect(end - next >= CALL_WORDS and 0 <= next[2] <= end - next - CALL_WORDS)
            for position in range(CALL_WORDS, CALL_WORDS + next[2]):
                expect(0 <= next[position] < filled)
                last[next[position]] = filled
            next, filled = next + CALL_WORDS + next[2], filled + 1
        for slot in self.outputs:
            expect(0 <= slot < filled)
            last[slot] = 0
        return bytes(found[: filled * sizeof(int32_t)])

    cdef list replay(self, list slots):
        """A result is dropped after its last use, so that the next takes memory that is already in the cache."""
        if self.last_reads is None:
            self.last_reads = self.find_last_reads(len(slots))
        cdef const int32_t* next = <const int32_t*><const char*>self.code
        cdef const int32_t* end = next + len(self.code) // sizeof(int32_t)
        cdef const int32_t* last = <const int32_t*><const char*>self.last_reads
        cdef PyObject* few[MOST_FIXED]
        cdef int32_t wanted, count, position
        cdef ssize given = len(slots)
        while next < end:
            function, wanted, count = self.functions[next[0]], next[1], next[2]
            next += CALL_WORDS
            if count <= MOST_FIXED:
                for position in range(count):
                    few[position] = PyList_GET_ITEM(slots, next[position])
                result = PyObject_Vectorcall(function, few, count, NULL)
            else:
                result = function(*[slots[next[position]] for position in range(count)])
            if wanted != ANYTHING:
                expect(result is not None if wanted == NOT_NONE else is_same(result, slots[wanted]))
            for position in range(count):
                if next[position] >= given and last[next[position]] == len(slots):
                    slots[next[position]] = None
            slots.append(result)
            next += count
        return [slots[slot] for slot in self.outputs]


cdef list positions_read(list inputs):
    return [position for position in range(len(inputs)) if type(inputs[position]) is Value]


def program_of(Recorder recorder not None, runtime, list inputs, list outputs, shared, list spans=None):
    """Return the program that does the recorded work. The `shared` arrays do not count towards its size."""
    reads = positions_read(inputs)
    sizes, results = [inputs[read].size for read in reads], [recorder.output(output) for output in outputs]
    bytecode = fuse(recorder, thread_class(runtime.threads))
    derived_bytes = bytes_behind(recorder.arrays + results, shared)
    constants = recorder.arrays if recorder.file is None else recorder.file
    return Program(runtime, bytecode, reads, sizes, results, constants, derived_bytes, spans)
