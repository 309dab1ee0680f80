# Which of an allocation's pages are in memory.
# Uses descriptor.pxi: number_of; allocation.pxi: Allocation; file_allocation.pxi: MMapAllocation.

from libc.errno cimport EINVAL
from posix.mman cimport MADV_DONTNEED, MADV_WILLNEED, madvise

cdef enum:
    PREFETCH_STEP = 64 << 20  # bounds the wait for Ctrl-C


cdef char* whole_pages(Allocation part, size_t* size) noexcept:
    cdef size_t slack = <uintptr_t>part.data % sysconf(_SC_PAGESIZE)
    size[0] = part.nbytes + slack if part.nbytes else 0
    return part.data - slack


cdef MMapAllocation shared_mapping(Allocation part):
    """Return the mapping that `part` lies in, if its pages can be dropped and read back from the file."""
    root = part.root
    return root if isinstance(root, MMapAllocation) and not (<Allocation>root).writable else None


cdef prefetch_pages(Allocation part):
    if shared_mapping(part) is None:
        return
    cdef size_t size, step
    cdef char* start = whole_pages(part, &size)
    while size:
        step = min(size, <size_t>PREFETCH_STEP)
        with nogil:
            if not populate(start, step) and errno == EINVAL:  # the system has no such call
                touch_pages(start, step)
        start, size = start + step, size - step
        PyErr_CheckSignals()


cdef void touch_pages(char* start, size_t size) noexcept nogil:
    """Read a byte of each page. The advice alone only starts a part of the reading, and maps nothing."""
    cdef size_t page = sysconf(_SC_PAGESIZE), number
    cdef volatile char* bytes = start
    cdef char unused
    madvise(start, size, MADV_WILLNEED)
    for number in range((size + page - 1) // page):
        unused = bytes[number * page]


cdef lock_pages(Allocation part):
    cdef size_t size
    cdef char* start = whole_pages(part, &size)
    cdef Allocation root = part.root
    cdef int code
    with nogil:
        code = errno if mlock(start, size) else 0
    if code:
        raise ResourceExhaustedError(f"cannot lock {size} bytes in memory: {os.strerror(code)}. Raise `ulimit -l`.")
    root.locked = True


cdef evict_pages(Allocation part, bint from_cache):
    cdef size_t size
    cdef char* start = whole_pages(part, &size)
    cdef MMapAllocation mapping = shared_mapping(part)
    cdef Allocation root = part.root
    if root.locked:
        munlock(start, size)
    if mapping is not None and size:
        with nogil:
            madvise(start, size, MADV_DONTNEED)
            if from_cache:
                drop_cache(number_of(&mapping.file), mapping.offset + (start - mapping.data), size)
