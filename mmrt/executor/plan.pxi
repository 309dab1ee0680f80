# Plan: a plan's calls in order. A branch is calls that may be skipped, and a loop is a call that repeats a routine.

cdef extern from "Python.h":
    object PyObject_Vectorcall(object function, PyObject** arguments, size_t count, PyObject* keywords)

cdef str NO_VALUE = "an input has no value, as it comes from a branch or a loop that did not run"


cdef ssize* numbers(values) except NULL:
    """Return the integers in `values`, followed by -1."""
    cdef ssize* listed = <ssize*>allocate(len(values) + 1, sizeof(ssize))
    for position, value in enumerate([*values, -1]):
        listed[position] = value
    return listed


@cython.final
cdef class Call:
    """A kernel, a ProgramCache or a Loop, with the slots that it reads, the (output, slot) pairs that it writes, and the
    slots that nothing reads after it. A kernel of None passes on the first of its inputs that is not None.

    It is skipped, leaving its results None, unless each of the slots `guards` holds something. A kernel that `takes`
    one of its inputs is told when nobody else can see that.
    """

    cdef readonly object kernel
    cdef readonly str label
    cdef ssize* reads
    cdef ssize* writes
    cdef ssize* frees
    cdef ssize* guards
    cdef ssize count, takes
    cdef Shortcut shortcut

    def __cinit__(self, kernel, str label, reads, writes, frees, guards, takes=None, Shortcut shortcut=None):
        self.kernel, self.label, self.count = kernel, label, len(reads)
        self.takes = takes if takes in range(self.count) else -1
        if shortcut is not None and shortcut.inputs == self.count and [output for output, _ in writes] == [0]:
            self.shortcut = shortcut
        self.reads, self.frees, self.guards = numbers(reads), numbers(frees), numbers(guards)
        self.writes = numbers([number for pair in writes for number in pair])

    def __dealloc__(self):
        PyMem_Free(self.reads)
        PyMem_Free(self.writes)
        PyMem_Free(self.frees)
        PyMem_Free(self.guards)

    cdef inline int release(self, list slots) except -1:
        cdef ssize* slot = self.frees
        while slot[0] >= 0:
            slots[slot[0]] = None
            slot += 1
        return 0

    cdef int run(self, list slots, list timings) except -1:
        cdef ssize* slot = self.guards
        cdef ssize position
        while slot[0] >= 0:
            if slots[slot[0]] is None:
                return self.release(slots)
            slot += 1
        if self.kernel is None:
            for position in range(self.count if self.writes[0] >= 0 else 0):
                if slots[self.reads[position]] is not None:
                    slots[self.writes[1]] = slots[self.reads[position]]
                    break
            return self.release(slots)
        if self.shortcut is not None:
            result = self.shortcut.run(slots[self.reads[0]], slots[self.reads[self.count - 1]])
            if result is not NotImplemented:
                slots[self.writes[1]] = result
                return self.release(slots)
        cdef list results, arguments = [slots[self.reads[position]] for position in range(self.count)]
        self.release(slots)
        if type(self.kernel) is ProgramCache:
            results = (<ProgramCache>self.kernel).run(arguments, timings)
        elif type(self.kernel) is Loop:
            results = (<Loop>self.kernel).run(arguments, timings, self.label)
        else:
            results = self.call_kernel(arguments, timings)
        slot = self.writes
        while slot[0] >= 0:
            if slot[0] >= len(results):
                raise NotFoundError(f"{self.label} has no output {slot[0]}")
            slots[slot[1]] = results[slot[0]]
            slot += 2
        return 0

    cdef inline list call_kernel(self, list arguments, list timings):
        cdef PyObject* offered = tuple_items(arguments)[self.takes] if self.takes >= 0 else NULL
        cdef bint donate = offered and references(offered) == 1 and cnp.PyArray_CheckExact(<object>offered)
        donate = donate and is_unshared(<cnp.ndarray>offered)
        PyErr_CheckSignals()  # a kernel that is a ufunc never looks
        cdef int64_t began = 0 if timings is None else now_ns()
        enter_gate()
        try:
            if donate:
                results = as_results(self.kernel(*arguments, donate=True))
            else:
                results = as_results(PyObject_Vectorcall(self.kernel, tuple_items(arguments), len(arguments), NULL))
        except Exception as error:
            cause = InvalidArgumentError(NO_VALUE) if any([item is None for item in arguments]) else error
            raise blame(cause, self.label) from error
        finally:
            leave_gate()
        if timings is not None:
            timings.append((self.label, (now_ns() - began) / 1e9, 0.0, False))
        return results


@cython.final
cdef class Plan:
    """Calls over numbered slots. `slots` holds the constants, after a place for each input."""

    cdef readonly tuple calls
    cdef list slots
    cdef tuple results
    cdef bint in_numpy
    cdef object within_limit

    def __cinit__(self, calls, list slots, results):
        self.calls, self.slots, self.results = tuple(calls), slots, tuple(results)
        self.in_numpy = any([type((<Call?>call).kernel) is not ProgramCache for call in self.calls])
        if self.in_numpy:
            from mmrt._ceiling import Ceiling

            self.within_limit = Ceiling

    def __call__(self, *inputs):
        return self.run(list(inputs), None)

    cdef list run(self, list inputs, list timings):
        if not self.in_numpy:
            return self.run_calls(inputs, timings)
        with np.errstate(all="ignore"), self.within_limit():  # Inf and NaN are answers, as in TensorFlow
            return self.run_calls(inputs, timings)

    cdef list run_calls(self, list inputs, list timings, ssize surrendered=0):
        """The first `surrendered` of `inputs` are taken out of it, so that a kernel may be their last holder."""
        cdef list slots = self.slots.copy()
        cdef ssize slot
        for slot in range(len(inputs)):
            slots[slot] = inputs[slot]
            if slot < surrendered:
                inputs[slot] = None
        for call in self.calls:
            (<Call>call).run(slots, timings)
        return [slots[slot] for slot in self.results]


@cython.final
cdef class Loop:
    """Runs `body` until it passes nothing on. Its first `carried` results are its first inputs in the next round, and
    its last `exits` results are the loop's."""

    cdef readonly Plan body
    cdef ssize carried, exits

    def __cinit__(self, Plan body not None, ssize carried, ssize exits):
        self.body, self.carried, self.exits = body, carried, exits

    cdef list run(self, list inputs, list timings, str label):
        cdef list results, steps = None, exits = [None] * self.exits
        cdef dict totals = {}
        cdef ssize position, passed, rounds = 0, onward = len(self.body.results) - self.exits
        while True:
            PyErr_CheckSignals()
            rounds += 1
            if rounds % 1024 == 0:  # a body of scalars alone would never let another thread run
                with nogil:
                    sched_yield()
            results = None
            results = self.body.run_calls(inputs, None if timings is None else (steps := []), self.carried)
            if timings is not None:
                for name, seconds, flops, native in steps:
                    before = totals.get(name, (name, 0.0, 0.0))
                    totals[name] = name, before[1] + seconds, before[2] + flops, native
            passed = 0
            for position in range(len(results)):
                if position < self.carried:
                    inputs[position] = results[position]
                if results[position] is None:
                    continue
                if position < onward:
                    passed += 1
                else:
                    exits[position - onward] = results[position]
            if not passed:
                break
            if passed < onward:
                raise InvalidArgumentError(f"{label}: only some of its variables go on to the next round")
        if any([result is None for result in exits]):
            raise InvalidArgumentError(f"{label}: it ended without giving all of its results")
        if timings is not None:
            timings += totals.values()
        return exits


@cython.final
cdef class Feed:
    """One input of a callable. `convert` is called only for a value that is not already what the graph wants."""

    cdef object dtype, convert
    cdef tuple shape

    def __cinit__(self, dtype, shape, convert):
        self.dtype = None if dtype is None or dtype.hasobject else dtype
        self.shape, self.convert = None if shape is None else tuple(shape), convert

    cdef bint fits(self, value) except -1:
        cdef ssize axis, size
        if not cnp.PyArray_CheckExact(value) or (<cnp.ndarray>value).descr is not self.dtype:
            return False
        if self.shape is None:
            return True
        if (<cnp.ndarray>value).ndim != len(self.shape):
            return False
        for axis in range(len(self.shape)):
            size = self.shape[axis]
            if size >= 0 and size != (<cnp.ndarray>value).shape[axis]:
                return False
        return True


@cython.final
cdef class Callable:
    """A plan for fixed fetches and feeds. Call it with one value per feed."""

    cdef Runtime runtime
    cdef public Plan routine
    cdef tuple feeds
    cdef object arrange, __weakref__
    cdef str path
    cdef Guard guard

    def __cinit__(self, Runtime runtime not None, Plan routine not None, feeds, arrange, str path, Guard guard not None):
        self.guard = guard
        self.runtime, self.routine, self.feeds, self.arrange, self.path = runtime, routine, tuple(feeds), arrange, path

    def __call__(self, *values):
        return self.run(values, None)

    def close(self):
        """Let go of the plan, and with it of the mapping. A run in progress has its own hold on both."""
        self.routine, self.guard = Plan((), [], ()), Guard()

    def profile(self, *values):
        """Run once, and return (label, seconds, floating-point operations, is native) for each step."""
        timings = []
        self.run(values, timings)
        return timings

    cdef run(self, tuple values, list timings):
        if self.runtime.closed:
            raise FailedPreconditionError(f"the Session of {self.path} is closed")
        cdef Plan routine = self.routine  # another thread may replace these
        cdef Guard guard = self.guard
        for value in values:
            if root_of(value) is not None:  # a feed that is mapped too
                guard = Guard((*guard.files, *values))
                break
        guard.enter()
        try:
            return self.run_guarded(routine, values, timings)
        finally:
            guard.leave()

    cdef inline run_guarded(self, Plan routine, tuple values, list timings):
        if len(values) != len(self.feeds):
            raise InvalidArgumentError(f"this callable takes {len(self.feeds)} feeds, but was given {len(values)}")
        cdef list inputs = list(values)
        cdef Feed feed
        cdef ssize position
        for position in range(len(inputs)):
            feed = self.feeds[position]
            if not feed.fits(inputs[position]):
                inputs[position] = feed.convert(inputs[position])
        cdef list results
        try:
            results = routine.run(inputs, timings)
            for position in range(len(results)):
                if results[position] is None:
                    raise InvalidArgumentError(f"fetch {position} lies on a branch that was not taken")
                results[position] = hand_over(tuple_items(results)[position])
        except (Error, MemoryError) as error:
            raise blame(error, self.path) from error.__cause__
        return results[0] if self.arrange is None else self.arrange(iter(results))


cdef object hand_over(PyObject* held):
    """Return a result that shares its memory with nothing. As in TensorFlow, one of rank 0 is a scalar."""
    cdef bint alone = references(held) == 1
    result = <object>held
    if not cnp.PyArray_CheckExact(result):
        if not hasattr(result, "__array__"):
            raise InvalidArgumentError(f"a {type(result).__name__} cannot be fetched, as it is not an array")
        result, alone = np.asarray(result), False
    if (<cnp.ndarray>result).ndim == 0:
        return result[()]
    return result if alone and is_unshared(result) else result.copy()
