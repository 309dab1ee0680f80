# Plan: calls in order. A branch is calls that may be skipped, and a loop is a call that repeats a plan.
# Uses step.pxi: allocate; program_cache.pxi: NO_VALUE, ProgramCache; scalars.pxi: ScalarKernel.

from contextvars import ContextVar

# True while a model runs on a made-up input, with which a loop might never end.
IS_TRIAL = ContextVar("is_trial", default=False)


class UnforeseenError(Exception):
    """What a package stores does not hold for the shapes that it has met, or needs a later mmrt."""


cdef ssize* terminated(values) except NULL:
    """Return the integers in `values`, followed by -1."""
    cdef ssize* listed = <ssize*>allocate(len(values) + 1, sizeof(ssize))
    for position, value in enumerate([*values, -1]):
        listed[position] = value
    return listed


@cython.final
cdef class Call:
    """A kernel, a ProgramCache or a Loop, with the slots that it reads, the (output, slot) pairs it writes, and the
    slots that nothing reads after it. A kernel of None passes on the first of its inputs that is not None.

    It is skipped, leaving its results None, unless each slot in `predicates` holds something. A kernel that can reuse
    the memory of its input `donated` is told when nobody else can see that.
    """

    cdef readonly object kernel
    cdef readonly str label
    cdef ssize* reads
    cdef ssize* writes
    cdef ssize* frees
    cdef ssize* predicates
    cdef ssize count, donated
    cdef ScalarKernel scalar

    def __cinit__(self, kernel, str label, reads, writes, frees, predicates, donated=None, ScalarKernel scalar=None):
        self.kernel, self.label, self.count = kernel, label, len(reads)
        self.donated = donated if donated in range(self.count) else -1
        if scalar is not None and scalar.inputs == self.count and [output for output, _ in writes] == [0]:
            self.scalar = scalar
        self.reads, self.frees, self.predicates = terminated(reads), terminated(frees), terminated(predicates)
        self.writes = terminated([number for output, slot in writes for number in (output, slot)])

    def __dealloc__(self):
        PyMem_Free(self.reads)
        PyMem_Free(self.writes)
        PyMem_Free(self.frees)
        PyMem_Free(self.predicates)

    cdef inline int release(self, list slots) except -1:
        cdef ssize* slot = self.frees
        while slot[0] >= 0:
            slots[slot[0]] = None
            slot += 1
        return 0

    cdef int run(self, list slots, list timings) except -1:
        cdef ssize* slot = self.predicates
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
        if self.scalar is not None:
            result = self.scalar.run(slots[self.reads[0]], slots[self.reads[self.count - 1]])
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
        cdef PyObject* offered = tuple_items(arguments)[self.donated] if self.donated >= 0 else NULL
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
    """Calls over numbered slots. `slots` holds the constants, after a place for each input.

    A stored plan has no effects, and may raise UnforeseenError. The plan that `fallback` makes then takes its place.
    """

    cdef readonly tuple calls
    cdef list slots
    cdef tuple results
    cdef bint in_numpy
    cdef object within_limit, fallback
    cdef Plan replacement

    def __cinit__(self, calls, list slots, results, fallback=None):
        self.calls, self.slots, self.results, self.fallback = tuple(calls), slots, tuple(results), fallback
        self.in_numpy = any([type((<Call?>call).kernel) is not ProgramCache for call in self.calls])
        if self.in_numpy:
            from mmrt._ceiling import Ceiling

            self.within_limit = Ceiling

    def __call__(self, *inputs):
        return self.run(list(inputs), None)

    cdef list run(self, list inputs, list timings):
        if self.replacement is None:
            try:
                if not self.in_numpy:
                    return self.run_calls(inputs, timings)
                with np.errstate(all="ignore"), self.within_limit():  # Inf and NaN are answers, as in TensorFlow
                    return self.run_calls(inputs, timings)
            except UnforeseenError:
                if timings is not None:
                    timings.clear()
            self.replacement = <Plan?>self.fallback()
        return self.replacement.run(inputs, timings)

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
                if IS_TRIAL.get():
                    raise ResourceExhaustedError(f"{label}: it has not ended after {rounds} rounds")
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
