# The allocations that take their bytes from a file, by mapping it or by reading it.

from posix.stdlib cimport posix_memalign


cdef object os_failure(int code, str action):
    return from_os_error(OSError(code, os.strerror(code)), action)


cdef str describe_source(source):
    if isinstance(source, int):
        return f"descriptor {source}"
    try:
        return os.fsdecode(source)
    except TypeError:
        raise InvalidArgumentError(f"expected a path or a file descriptor, got {type(source).__name__}") from None


cdef int open_regular(source, str name, Py_ssize_t* size, int64_t* modified) except -1:
    """Return a new descriptor for a path or descriptor that must be a regular file."""
    cdef int fd, code = 0
    cdef struct_stat status
    cdef bytes encoded
    cdef const char* path
    if isinstance(source, int):
        fd = fcntl(<int>source if 0 <= source < 2**31 else -1, F_DUPFD_CLOEXEC, 0)
        code = errno
    else:
        encoded = os.fsencode(name)
        if b"\0" in encoded:
            raise InvalidArgumentError(f"the path {name!r} holds a NUL character")
        path = encoded
        with nogil:
            fd = c_open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK)  # a FIFO would otherwise wait for a writer
            code = errno
    if fd < 0:
        raise os_failure(code, f"open {name}")
    with nogil:
        code = errno if fstat(fd, &status) else 0
    if not code and S_ISREG(status.st_mode):
        size[0], modified[0] = status.st_size, modified_ns(&status)
        return fd
    close(fd)
    if code:
        raise os_failure(code, f"stat {name}")
    if S_ISDIR(status.st_mode):
        raise NotFoundError(f"{name} is a directory, not a file")
    raise InvalidArgumentError(f"{name} is a pipe, socket or device, not a regular file")


@cython.no_gc
cdef class MMapAllocation(Allocation):
    """A file, or `length` bytes of it from `offset`, mapped read-only and shared with the page cache.

    A descriptor is duplicated, so the caller keeps theirs. With `map_private` the mapping is writable, and
    writes land in private copies of the pages. Unless `guarded` is off, the file is watched for changes.
    """

    cdef int fd
    cdef void* mapping
    cdef size_t mapped
    cdef readonly Py_ssize_t offset
    cdef bint huge_pages
    cdef dict own_twin
    cdef Watch* watch
    cdef Stamp refused  # how the file was when it was last found to have changed, or of size 0
    cdef public str name  # for messages
    cdef object verifier
    cdef readonly bint is_vouched_for

    def __cinit__(self, path_or_fd, offset=0, length=None, *, bint map_private=False, bint huge_pages=True, bint guarded=True):
        self.fd, self.huge_pages, self.own_twin = -1, huge_pages, {}
        cdef Py_ssize_t size
        name = self.name = describe_source(path_or_fd)
        self.fd = open_regular(path_or_fd, name, &size, &self.modified)
        if size == 0:
            raise InvalidArgumentError(f"{name} is empty (0 bytes). Was its download or copy interrupted?")
        length = check_range(offset, length, size, name)
        if length == 0:
            raise InvalidArgumentError(f"cannot map 0 bytes at offset {offset} of {name}")

        self.offset = offset
        cdef Py_ssize_t slack = self.offset % sysconf(_SC_PAGESIZE)
        cdef size_t span = <Py_ssize_t>length + slack
        cdef int protection = PROT_READ | PROT_WRITE if map_private else PROT_READ
        cdef int sharing = MAP_PRIVATE | UNRESERVED if map_private else MAP_SHARED
        cdef void* mapping
        cdef int code
        cdef bint borrowed = isinstance(path_or_fd, int)
        with nogil:
            if borrowed:  # it may hold a lease, which a mapping would keep alive in every child
                reopen(self.fd)
            mapping = mmap(NULL, span, protection, sharing, self.fd, self.offset - slack)
            code = errno
            if mapping != MAP_FAILED and huge_pages:
                prefer_huge_pages(mapping, span)
        if mapping == MAP_FAILED:
            raise os_failure(code, f"map {name}")
        self.mapping, self.mapped = mapping, span
        self.data, self.nbytes = <char*>mapping + slack, length
        self.writable, self.immutable = map_private, not map_private
        if guarded:
            self.start_watching(self.offset - slack)

    cdef start_watching(self, int64_t offset):
        cdef bint may_lease = leases_are_allowed()
        with nogil:
            self.watch = start_watch(self.fd, <char*>self.mapping, self.mapped, offset, self.writable, may_lease)
        if not self.watch:
            raise MemoryError
        if self.watch.stamp.size < offset + <int64_t>self.mapped:
            raise DataLossError(f"{self.name} shrank while it was being opened")
        if guarded_calls and not is_shielded(self.watch):  # one file of a model is opened while another is read
            catch_faults(SIGBUS, False)

    def __init__(self, path_or_fd, offset=0, length=None, *, map_private=False, huge_pages=True, guarded=True):
        pass  # all is done in __cinit__, which cannot be called a second time under a live view

    def __dealloc__(self):
        with nogil:
            if self.watch:
                end_watch(self.watch)
            if self.mapping:
                munmap(self.mapping, self.mapped)
            if self.fd >= 0:
                close(self.fd)

    def fileno(self):
        """Return the allocation's own descriptor, which closes with it. It follows the bytes to a preserved copy."""
        return self.fd

    def duplicate(self):
        """Return a descriptor of the caller's own on the same bytes. Unlike `os.dup`'s, it shares no lease."""
        cdef int fd = fcntl(self.fd, F_DUPFD_CLOEXEC, 0)
        if fd < 0:
            raise os_failure(errno, f"keep {self.name} open")
        reopen(fd)
        return fd

    def vouch_with(self, verifier):
        """Say how to tell whether a file that was touched still has its bytes.

        `verifier()` gives a function that takes this allocation and raises if not, or else None. It must not hold the
        allocation. Where there is no verifier at all, the kernel is asked to list the file's writes.
        """
        self.verifier, self.is_vouched_for = verifier, True
        if verifier is None and self.watch:
            with nogil:
                pthread_mutex_lock(&registry)
                self.watch.wants_notes = True
                start_notes(self.watch)
                pthread_mutex_unlock(&registry)

    cdef Allocation scribble(self, dict twins):
        if self.writable:
            return self
        twins, key = (self.own_twin, None) if twins is None else (twins, self)
        if key not in twins:  # another thread may get there first, while the GIL is released
            with Guard((self,)):
                twins.setdefault(key, self.twin())
        return twins[key]

    cdef MMapAllocation twin(self):
        cdef Stamp seen
        cdef bint was_preserved = not self.watch or self.watch.state == PRESERVED
        cdef MMapAllocation twin = MMapAllocation(self.fd, self.offset, self.nbytes, map_private=True, huge_pages=self.huge_pages)
        twin.name = self.name
        if not was_preserved and self.watch.state != WATCHED:  # a writer may have come too soon for the twin's own lease
            with nogil:
                examine(self.watch, &seen)
            if self.watch.state == PRESERVED:
                return self.twin()
        return twin


@cython.no_gc
cdef class FileCopyAllocation(Allocation):
    """A file, or `length` bytes of it from `offset`, read into private memory, aligned to 64 bytes."""

    cdef void* block

    def __cinit__(self, path, offset=0, length=None):
        cdef Py_ssize_t size, start, done = 0, count
        cdef int code
        name = describe_source(path)
        cdef int fd = open_regular(path, name, &size, &self.modified)
        try:
            size, start = check_range(offset, length, size, name), offset
            if posix_memalign(&self.block, 64, max(size, 1)):
                raise ResourceExhaustedError(f"cannot allocate {size} bytes for a copy of {name}")
            while done < size:
                with nogil:
                    count = pread(fd, <char*>self.block + done, min(size - done, 1 << 28), start + done)
                    code = errno
                if count == 0:
                    raise DataLossError(f"{name} shrank to {done} of {size} bytes while it was being read")
                if count < 0 and code != EINTR:
                    raise os_failure(code, f"read {name}")
                done += max(count, 0)
                PyErr_CheckSignals()
        finally:
            close(fd)
        self.data, self.nbytes, self.immutable = <char*>self.block, size, True
        self.copied = "the file was read into memory"

    def __init__(self, path, offset=0, length=None):
        pass

    def __dealloc__(self):
        with nogil:
            if self.locked:
                munlock(self.data, self.nbytes)
            free(self.block)
