# A stored program: what a callable runs when its feeds have the shapes that `convert` foresaw.

# The number changes whenever a tape changes meaning. This section has the signatures, and starts the name of the others.
PROGRAMS = "program.2"
SMALL_CONSTANTS = "plan.3.constants"  # which programs share with the prepared graph
ANY_THREADS = 0  # in the name of a program that suits every number of them


def thread_class(threads):
    """Steps are fused for the next power of two, so that a package needs few versions of a program."""
    return 1 << (threads - 1).bit_length()


cdef list in_full(names):
    return [name if ":" in name else f"{name}:0" for name in names]


def in_stored_order(feeds, fetches):
    return sorted(in_full(feeds)), sorted(set(in_full(fetches)))


def stored_name(threads, feeds, fetches, batch=1):
    return f"{PROGRAMS} {threads and thread_class(threads)} {batch} {in_stored_order(feeds, fetches)!a}"


cdef list read_shapes(Tape tape, ssize open_size):
    shapes = []
    for _ in range(tape.count()):
        shapes.append(tuple([tape.between(1 if axis else open_size, MAX_SIZE) for axis in range(tape.between(0, 16))]))
    return shapes


@cython.final
@cython.internal
cdef class Stored:
    """One section. Before its tape it has the declared shapes of the feeds and the shapes of the results, in sorted
    order, and then which feeds it reads. An open batch size is -1."""

    cdef list declared, results, reads
    cdef bytes words

    def __cinit__(self, bytes words not None, ssize feeds, ssize fetches):
        cdef Tape tape = Tape(words)
        self.declared, self.results = read_shapes(tape, -1), read_shapes(tape, 1)
        require(len(self.declared) == feeds and len(self.results) == fetches, "it is for other tensors")
        self.reads = [tape.between(0, feeds - 1) for _ in range(tape.count())]
        self.words = words[<char*>tape.next - PyBytes_AS_STRING(words) :]


def at_batch(shape, batch):
    return tuple([batch if size < 0 else size for size in shape])


def stored_routine(
    Runtime runtime not None, bytes words not None, Allocation file not None, list feeds, list fetches, plan, find=None,
    check=None,
):
    """Return a routine, and each feed's declared shape. `words` are for a batch of 1, and `find(batch)` may give those
    for another. On any other shapes the routine runs `plan(fetches, feeds)`. Before a program runs, `check` is given
    the start and end of each part of `file` that it reads."""
    feeds, fetches = in_full(feeds), in_full(fetches)
    given, wanted = in_stored_order(feeds, fetches)
    declared, planned = Stored(words, len(given), len(wanted)).declared, []

    def specialise(arrays):
        shapes = [array.shape for array in arrays]
        batch = max([shape[0] for shape, each in zip(shapes, declared) if each[:1] == (-1,)], default=1)
        found = words if batch == 1 else find and find(batch)
        cdef Stored stored = Stored(found, len(given), len(wanted)) if found else None
        if stored is not None and shapes == [at_batch(shape, batch) for shape in stored.declared]:
            sizes = [arrays[read].size for read in stored.reads]
            spans = None if check is None else []
            program = Program(runtime, stored.words, stored.reads, sizes, stored.results, file, spans=spans)
            if spans:
                check(spans)
            return program
        if not planned:
            planned.append(plan(wanted, given))
        return planned[0]

    slots, first = [feeds.index(feed) for feed in given], len(feeds)
    writes = [(position, first + position) for position in range(len(wanted))]
    call = Call(ProgramCache(runtime, specialise, bytes(first)), "native steps", slots, writes, slots, ())
    routine = Plan([call], [None] * (first + len(wanted)), [first + wanted.index(fetch) for fetch in fetches])
    return routine, [declared[given.index(feed)] for feed in feeds]
