# Descriptors that mmrt keeps between calls. A daemon closes every descriptor, and the next files that it opens take the
# same numbers. So before a kept number is used or closed, it is checked to be still the opening that it was.
# Uses no other include.

cdef enum:
    PATH_SIZE = 4096
    COUNTED_NUMBERS = 1 << 20  # Linux's default limit on a process's descriptors

ctypedef struct Opening:
    int number  # or -1
    int flags
    uint16_t turn
    int64_t device, inode

# How often each number has been kept, which tells two of our own openings of one file apart.
cdef uint16_t turns[COUNTED_NUMBERS]


cdef int MARKED = O_RDONLY | O_CLOEXEC | O_NONBLOCK | O_APPEND  # opens a file as `mark` would leave it


cdef inline void mark(int fd) noexcept nogil:
    """Tell our read-only opening from the host's of the same file, by a flag that means nothing to a reader."""
    fcntl(fd, F_SETFL, O_APPEND | O_NONBLOCK)


cdef inline int flags_of(int fd) noexcept nogil:
    return fcntl(fd, F_GETFL) & (O_ACCMODE | O_APPEND)  # a lease changes others


cdef void keep_opening(Opening* opening, int fd) noexcept nogil:
    cdef struct_stat status
    if fd < 0 or fstat(fd, &status):
        opening.number = -1
    else:
        keep_known(opening, fd, flags_of(fd), &status)


cdef void keep_known(Opening* opening, int fd, int flags, const struct_stat* status) noexcept nogil:
    if fd < COUNTED_NUMBERS:
        turns[fd] += 1
        opening.turn = turns[fd]
    opening.flags, opening.device, opening.inode = flags & (O_ACCMODE | O_APPEND), status.st_dev, status.st_ino
    opening.number = fd


cdef int number_of(const Opening* opening) noexcept nogil:
    """Return its descriptor, or -1 if that was closed."""
    cdef struct_stat status
    cdef int fd = opening.number
    if fd < 0 or fd < COUNTED_NUMBERS and turns[fd] != opening.turn:
        return -1
    if flags_of(fd) != opening.flags or fstat(fd, &status):
        return -1
    return fd if <int64_t>status.st_dev == opening.device and <int64_t>status.st_ino == opening.inode else -1


cdef int close_opening(Opening* opening) noexcept nogil:
    cdef int fd = number_of(opening)
    opening.number = -1
    return close(fd) if fd >= 0 else 0


cdef bint reopen(Opening* opening) noexcept nogil:
    """Make it a fresh, read-only opening of its file, which no mapping and no other process shares."""
    cdef int fresh = open_again(opening.number) if opening.number >= 0 else -1
    if fresh < 0:
        return False
    mark(fresh)
    replace_descriptor(fresh, opening.number)
    opening.flags = O_RDONLY | O_APPEND
    close(fresh)
    return True


cdef bint reopen_at(Opening* opening, const char* path, struct_stat* status) noexcept nogil:
    """Do as `reopen` does in half its time, if `path` still names the file. The opening gets another number."""
    cdef int fresh = c_open(path, MARKED)
    if fresh < 0:
        return False
    if fstat(fresh, status) or <int64_t>status.st_dev != opening.device or <int64_t>status.st_ino != opening.inode:
        close(fresh)
        return False
    close(opening.number)
    keep_known(opening, fresh, MARKED, status)
    return True


cdef void replace_opening(Opening* opening, int fd) noexcept nogil:
    """Make its number stand for the read-only `fd`. The caller has checked that the number is still ours."""
    mark(fd)
    replace_descriptor(fd, opening.number)
    keep_opening(opening, opening.number)


cdef enum Recovery:
    RECOVERED
    NAMELESS  # it was removed or renamed over, so nobody can open it, to write to it either
    OUT_OF_REACH


cdef Recovery recover_opening(Opening* opening, const void* address) noexcept nogil:
    """Open the file that is mapped at `address` again, after the host has closed its descriptor."""
    cdef char path[PATH_SIZE]
    cdef struct_stat status
    opening.number = -1
    if not path_mapped_at(address, path, sizeof(path)):
        return OUT_OF_REACH
    cdef int found = c_open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)
    if found < 0:  # a daemon that has changed its user may still ask for the file's size and times
        found = c_open(path, STATUS_ONLY | O_CLOEXEC | O_NONBLOCK)
    if found < 0:
        return NAMELESS if strstr(path, " (deleted)") else OUT_OF_REACH
    if not fstat(found, &status) and <int64_t>status.st_dev == opening.device:
        if <int64_t>status.st_ino == opening.inode:
            mark(found)
            keep_opening(opening, fcntl(found, F_DUPFD_CLOEXEC, 3))  # a daemon is about to fill 0, 1 and 2
    close(found)
    return RECOVERED if opening.number >= 0 else OUT_OF_REACH


@cython.final
cdef class Descriptor:
    """A file, opened as by `os.open`, that is never mistaken for another after the host has closed its number."""

    cdef Opening opening
    cdef readonly str name

    def __cinit__(self):
        self.opening.number = -1

    def __init__(self, str path, int flags, int mode=0o666):
        self.name = path
        keep_opening(&self.opening, os.open(path, flags, mode))

    @property
    def closed(self):
        return number_of(&self.opening) < 0

    def fileno(self):
        cdef int fd = number_of(&self.opening)
        if fd < 0:
            raise FailedPreconditionError(f"the descriptor of {self.name} was closed")
        return fd

    def close(self):
        cdef int code
        with nogil:
            code = errno if close_opening(&self.opening) else 0
        if code:
            raise OSError(code, os.strerror(code))

    def __dealloc__(self):
        with nogil:  # closing a file that was deleted is slow
            close_opening(&self.opening)
