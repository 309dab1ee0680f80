# Callable: what users call. It checks the feeds, guards the mapped files, runs a plan and hands over the results.
# Uses runtime.pxi: Runtime; plan.pxi: Plan; counts.pxi: RunCounts.


@cython.final
cdef class Feed:
    """One input of a callable. `convert` is called only for a value that is not already what the graph wants."""

    cdef readonly object dtype
    cdef readonly tuple shape
    cdef object convert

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
    cdef public Plan plan
    cdef readonly tuple feeds
    cdef object arrange, __weakref__
    cdef str path
    cdef Guard guard
    cdef RunCounts counts

    def __cinit__(
        self, Runtime runtime not None, Plan plan not None, feeds, arrange, str path, Guard guard not None,
        RunCounts counts not None,
    ):
        self.guard, self.counts = guard, counts
        self.runtime, self.plan, self.feeds, self.arrange, self.path = runtime, plan, tuple(feeds), arrange, path

    def __call__(self, *values):
        cdef int64_t began = now_ns()
        cdef bint failed = True
        try:
            results = self.run(values, None)
            failed = False
            return results
        finally:
            self.counts.add(now_ns() - began, failed)

    def close(self):
        """Let go of the plan, and with it of the mapping. A run in progress has its own hold on both."""
        self.plan, self.guard = Plan((), [], ()), Guard()

    def profile(self, *values):
        """Run once, and return (label, seconds, floating-point operations, is native) for each step."""
        timings = []
        self.run(values, timings)
        return timings

    cdef run(self, tuple values, list timings):
        if self.runtime.closed:
            raise FailedPreconditionError(f"the Session of {self.path} is closed")
        cdef Plan plan = self.plan  # another thread may replace these
        cdef Guard guard = self.guard
        for value in values:
            if root_of(value) is not None:  # a feed that is mapped too
                guard = Guard((*guard.files, *values))
                break
        guard.enter()
        try:
            return self.run_guarded(plan, values, timings)
        finally:
            guard.leave()

    cdef inline run_guarded(self, Plan plan, tuple values, list timings):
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
            results = plan.run(inputs, timings)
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
        if hasattr(result, "fetched"):
            return hand_over_contents(result.fetched())
        if not hasattr(result, "__array__"):
            raise InvalidArgumentError(f"a {type(result).__name__} cannot be fetched, as it is not an array")
        result, alone = np.asarray(result), False
    if (<cnp.ndarray>result).ndim == 0:
        return result[()]
    return result if alone and is_unshared(result) else result.copy()


cdef object hand_over_contents(contents):
    """Hand over what a sequence or an optional holds. Its container still refers to each array, so that is copied."""
    if type(contents) is list:
        return [hand_over_contents(item) for item in contents]
    return None if contents is None else hand_over(<PyObject*>contents)
