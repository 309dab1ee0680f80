# Primitive: a function that a recipe may call. Lowerings call the same ones, and so can be traced.
# Uses no other include.

PRIMITIVES = {}  # by name. Stored recipes hold the names


cdef class Symbol:
    """Stands for a size or a tensor while its `tracer` notes what a lowering does with it."""

    cdef public object tracer


@cython.final
cdef class primitive:
    """Decorates a function that records work. Called on symbols, it has their tracer note the call instead.

    A stored recipe may pass it anything, so it must check a rank before it reads the size of an axis.
    """

    cdef object function

    def __cinit__(self, function):
        self.function = PRIMITIVES[function.__name__] = function

    def __call__(self, *arguments, **keywords):
        for argument in arguments:
            if isinstance(argument, Symbol):
                return (<Symbol>argument).tracer.record(self.function.__name__, *arguments, **keywords)
        return self.function(*arguments, **keywords)
