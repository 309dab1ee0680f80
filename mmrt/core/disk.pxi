# What a file system can do for a file that is being written, and tell of one.
# Uses watch.pxi: leases_are_allowed; file_allocation.pxi: describe_source, open_regular.

cdef enum:
    WRITE_BACK_STEP = 32 << 20  # bounds the wait for Ctrl-C


def reserve_disk(int fd, size_t offset, size_t size):
    """Allocate blocks ahead of a write, where the file system can. Unlike `os.posix_fallocate`, it never writes."""
    with nogil:
        reserve(fd, offset, size)


def write_back(int fd, size_t size):
    """Do most of the work of an fsync, which no signal can cut short, in steps."""
    cdef size_t at = 0
    cdef int code = 0
    while at + WRITE_BACK_STEP < size:
        with nogil:
            if start_write_back(fd, at, 2 * WRITE_BACK_STEP):  # and the next step, so that the disk is never idle
                break
            code = errno if await_write_back(fd, at, WRITE_BACK_STEP) else 0
        if code:  # which is reported only once, so the fsync would succeed
            raise OSError(code, os.strerror(code))
        at += WRITE_BACK_STEP
        PyErr_CheckSignals()


def has_writer(path):
    """Say whether a process has the file open for writing. Only a lease can tell, so without one this is False."""
    cdef Py_ssize_t size
    cdef int64_t modified
    if not leases_are_allowed():
        return False
    cdef int fd = open_regular(path, describe_source(path), &size, &modified)
    cdef bint refused
    with nogil:
        # NFS and SMB refuse with the same error when their server has not delegated the file.
        refused = not take_lease(fd, 0) and errno == EAGAIN and not is_networked(file_system(fd))
        release_lease(fd)  # a child forked just now would keep it
        close(fd)
    return refused


def has_holes(path):
    """Say whether the file has parts that were set aside, but never written."""
    cdef Py_ssize_t size
    cdef int64_t modified
    cdef int fd = open_regular(path, describe_source(path), &size, &modified)
    cdef off_t hole
    with nogil:
        hole = first_hole(fd)
        close(fd)
    return 0 <= hole < size
