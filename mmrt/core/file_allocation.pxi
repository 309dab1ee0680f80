# The allocations that take their bytes from a file, by mapping it or by reading it.
# Uses descriptor.pxi: PATH_SIZE, Opening, MARKED and more; homes.pxi: list_homes; folder_locks.pxi: LOCK_POLL_US;
#   entries.pxi: VERSION_SIZE; watch.pxi: Stamp, Watch, start_watch and more; faults.pxi: guarded_calls, catch_faults;
#   preserve.pxi: name_version; allocation.pxi: Allocation, check_range; guard.pxi: Guard; shelter.pxi: shelter.

from posix.stdlib cimport posix_memalign

cdef extern from "Python.h":
    bytes PyUnicode_EncodeFSDefault(str)


cdef object os_failure(int code, str action):
    return from_os_error(OSError(code, os.strerror(code)), action)


cdef str describe_source(source):
    if type(source) is str:
        return source
    if isinstance(source, int):
        return f"descriptor {source}"
    try:
        return os.fsdecode(source)
    except TypeError:
        raise InvalidArgumentError(f"expected a path or a file descriptor, got {type(source).__name__}") from None


cdef int open_regular(source, str name, Py_ssize_t* size, int64_t* modified, Opening* kept=NULL) except -1:
    """Return a new descriptor for a path or descriptor that must be a regular file. It is also put in `kept`."""
    cdef int fd, code = 0
    cdef struct_stat status
    cdef bytes encoded
    cdef const char* path
    if isinstance(source, int):
        fd = fcntl(<int>source if 0 <= source < 2**31 else -1, F_DUPFD_CLOEXEC, 0)
        code = errno
    else:
        encoded = PyUnicode_EncodeFSDefault(name)
        if b"\0" in encoded:
            raise InvalidArgumentError(f"the path {name!r} holds a NUL character")
        path = encoded
        while True:
            with nogil:
                fd = c_open(path, MARKED)  # without O_NONBLOCK, a FIFO would wait for a writer
                code = errno
                if fd >= 0 or code != EAGAIN or stat(path, &status) or not S_ISREG(status.st_mode):
                    break
                usleep(LOCK_POLL_US)  # for a file server to give up its write lease, which the kernel sees to
            PyErr_CheckSignals()
    if fd < 0:
        raise os_failure(code, f"open {name}")
    with nogil:
        code = errno if fstat(fd, &status) else 0
    if not code and S_ISREG(status.st_mode):
        size[0], modified[0] = status.st_size, modified_ns(&status)
        if kept:
            keep_known(kept, fd, flags_of(fd) if isinstance(source, int) else MARKED, &status)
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

    cdef Opening file
    cdef bytes homes
    cdef str resolved
    cdef public bint may_move  # to the host's copy, before views go out that nothing else would protect
    cdef void* mapping
    cdef size_t mapped
    cdef readonly Py_ssize_t offset
    cdef bint huge_pages, is_hosts_copy
    cdef dict own_twin
    cdef Watch* watch
    cdef Stamp refused  # how the file was when it was last found to have changed, or of size 0
    cdef public str name  # for messages
    cdef object verifier
    cdef readonly bint is_vouched_for

    def __cinit__(
        self, path_or_fd, offset=0, length=None, *, bint map_private=False, bint huge_pages=True, bint guarded=True
    ):
        self.file.number, self.huge_pages, self.own_twin = -1, huge_pages, {}
        cdef Py_ssize_t size
        name = self.name = describe_source(path_or_fd)
        cdef bint borrowed = isinstance(path_or_fd, int)
        cdef int fd = open_regular(path_or_fd, name, &size, &self.modified, &self.file)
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
        with nogil:
            if borrowed:  # it may hold a lease, which a mapping would keep alive in every child
                reopen(&self.file)
            mapping = mmap(NULL, span, protection, sharing, fd, self.offset - slack)
            code = errno
            if mapping != MAP_FAILED and huge_pages:
                prefer_huge_pages(mapping, span)
        if mapping == MAP_FAILED:
            raise os_failure(code, f"map {name}")
        self.mapping, self.mapped = mapping, span
        self.data, self.nbytes = <char*>mapping + slack, length
        self.writable, self.immutable = map_private, not map_private
        if guarded:
            self.start_watching(self.offset - slack, None if borrowed else PyUnicode_EncodeFSDefault(name))

    cdef start_watching(self, int64_t offset, bytes path):
        cdef const char* named = NULL if path is None else <char*>path
        cdef Watch wanted
        memset(&wanted, 0, sizeof(wanted))
        self.homes = list_homes()
        wanted.owner, wanted.file, wanted.homes = <PyObject*>self, &self.file, self.homes
        wanted.start, wanted.span, wanted.offset = <char*>self.mapping, self.mapped, offset
        wanted.private, wanted.huge_pages, wanted.may_lease = self.writable, self.huge_pages, leases_are_allowed()
        with nogil:
            self.watch = start_watch(&wanted, named)
        if not self.watch:
            raise MemoryError
        if self.watch.stamp.size < offset + <int64_t>self.mapped:
            raise DataLossError(f"{self.name} shrank while it was being opened")
        if guarded_calls and not is_shielded(self.watch):  # one file of a model is opened while another is read
            catch_faults(SIGBUS, False)

    def __init__(self, path_or_fd, offset=0, length=None, *, map_private=False, huge_pages=True, guarded=True):
        pass  # all is done in __cinit__, which cannot be called a second time under a live view

    def __dealloc__(self):
        if self.watch:
            self.watch.owner = NULL
        with nogil:
            if self.watch:
                end_watch(self.watch)
            if self.mapping:
                munmap(self.mapping, self.mapped)
            close_opening(&self.file)

    cdef int descriptor(self) noexcept:
        """Return one on the mapped bytes, opened again if the host has closed it; or -1 if no file has them."""
        cdef int fd = number_of(&self.file)
        if fd < 0:
            with nogil:
                pthread_mutex_lock(&registry)
                if self.watch and self.watch.state != PRESERVED:
                    regain(self.watch)
                elif self.file.number >= 0 and number_of(&self.file) < 0:
                    recover_opening(&self.file, self.mapping)
                fd = self.file.number
                pthread_mutex_unlock(&registry)
        return fd

    def fileno(self):
        """Return the allocation's own descriptor, which closes with it. It follows the bytes to a preserved copy."""
        cdef int fd = self.descriptor()
        if fd < 0:
            raise FailedPreconditionError(f"the bytes of {self.name} are no longer in a file that can be opened")
        return fd

    cdef int open_again(self) except -1:
        """Return a descriptor of the caller's own on the same bytes. Unlike `os.dup`'s, it shares no lease."""
        cdef int own = self.fileno(), fd = open_again(own)
        if fd >= 0:
            mark(fd)
        elif (fd := fcntl(own, F_DUPFD_CLOEXEC, 0)) < 0:
            raise os_failure(errno, f"keep {self.name} open")
        return fd

    def duplicate(self):
        """Return a Descriptor of the caller's own on the same bytes, or None if no file has them."""
        if self.descriptor() < 0:
            return None
        cdef Descriptor duplicate = Descriptor.__new__(Descriptor)
        duplicate.name = self.name
        keep_opening(&duplicate.opening, self.open_again())
        return duplicate

    @property
    def path(self):
        """Where the mapped file lay when this was first asked, with links resolved."""
        cdef char found[PATH_SIZE]
        cdef Py_ssize_t size
        if self.resolved is None:
            size = path_of(self.descriptor(), found, sizeof(found))
            self.resolved = os.fsdecode(found[:size]) if size > 0 else os.path.realpath(self.name)
        return self.resolved

    @property
    def version(self):
        """A file name that stands for these very bytes on this host, until it boots again; None if unguarded."""
        cdef char version[VERSION_SIZE]
        if not self.watch:
            return None
        with nogil:
            outwait_tick(self.watch.stamp.changed)  # or the file's next version could have the same name
        name_version(version, &self.watch.stamp, self.watch.offset, self.watch.span)
        return version.decode()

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
        cdef MMapAllocation twin = twins[key]
        if twin is not None and twin.watch and self.watch.exposed:
            twin.watch.exposed = True
        return twin

    cdef MMapAllocation twin(self):
        """Return a copy-on-write mapping of the same bytes, or None if no file has them."""
        cdef Stamp seen
        cdef Watch* watch = self.watch
        if watch and watch.overlaid and watch.state != PRESERVED and watch.stamp.changed != watch.opened:
            shelter(self)  # a new mapping might be of another layer's file, for which our guard could not speak
        cdef bint is_safe = not watch or watch.state == PRESERVED
        cdef int fd = self.descriptor()
        if fd < 0:
            return None
        cdef MMapAllocation twin = MMapAllocation(
            fd, self.offset, self.nbytes, map_private=True, huge_pages=self.huge_pages, guarded=not is_safe
        )
        twin.name, twin.resolved, twin.may_move = self.name, self.resolved, self.may_move
        if is_safe:
            if watch or self.is_hosts_copy:
                flock(twin.file.number, LOCK_SH | LOCK_NB)  # which keeps the host's copy from being evicted
            return twin
        twin.watch.twin_of, watch.has_twins = watch, True
        if watch.state != WATCHED:  # a writer may have come too soon for the twin's own lease
            with nogil:
                examine(watch, &seen)
            if watch.state == PRESERVED:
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
