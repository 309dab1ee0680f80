# A stored program: what a callable runs when its feeds have the shapes that `convert` foresaw.

# The number changes whenever a tape changes meaning. This section has the signatures, and starts the name of the others.
PROGRAMS = "program.1"
SMALL_CONSTANTS = "plan.2.constants"  # which programs share with the prepared graph


def thread_class(threads):
    """Steps are fused for the next power of two, so that a package needs few versions of a program."""
    return 1 << (threads - 1).bit_length()


cdef list in_full(names):
    return [name if ":" in name else f"{name}:0" for name in names]


def in_stored_order(feeds, fetches):
    return sorted(in_full(feeds)), sorted(set(in_full(fetches)))


def stored_name(threads, feeds, fetches):
    return f"{PROGRAMS} {thread_class(threads)} {in_stored_order(feeds, fetches)!a}"


cdef list read_shapes(Tape tape, ssize open_size):
    shapes = []
    for _ in range(tape.count()):
        shapes.append(tuple([tape.between(1 if axis else open_size, MAX_SIZE) for axis in range(tape.between(0, 16))]))
    return shapes


def stored_routine(Runtime runtime not None, bytes words not None, Allocation file not None, list feeds, list fetches, plan):
    """Return a routine, and each feed's declared shape. On other shapes, it runs `plan(fetches, feeds)`.

    Before its tape, the section has the shapes of the feeds and of the results, in sorted order, and then which feeds
    it reads. An open batch is -1, and foreseen as 1.
    """
    cdef Tape tape = Tape(words)
    feeds, fetches = in_full(feeds), in_full(fetches)
    given, wanted = in_stored_order(feeds, fetches)
    declared, results = read_shapes(tape, -1), read_shapes(tape, 1)
    require(len(declared) == len(given) and len(results) == len(wanted), "it is for other tensors")
    reads = [tape.between(0, len(given) - 1) for _ in range(tape.count())]
    rest = words[<char*>tape.next - PyBytes_AS_STRING(words) :]
    foreseen, planned = [tuple(map(abs, shape)) for shape in declared], []

    def specialise(arrays):
        if [array.shape for array in arrays] == foreseen:
            return Program(runtime, rest, reads, [arrays[read].size for read in reads], results, file)
        if not planned:
            planned.append(plan(wanted, given))
        return planned[0]

    slots, first = [feeds.index(feed) for feed in given], len(feeds)
    writes = [(position, first + position) for position in range(len(wanted))]
    call = Call(Segment(specialise, bytes(first)), "native steps", slots, writes, slots, ())
    routine = Routine([call], [None] * (first + len(wanted)), [first + wanted.index(fetch) for fetch in fetches])
    return routine, [declared[given.index(feed)] for feed in feeds]
