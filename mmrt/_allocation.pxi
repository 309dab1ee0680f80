# Allocations: who owns a range of bytes. Every view holds its allocation, so the bytes outlive every reader.

from cpython.exc cimport PyErr_CheckSignals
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
cdef class Allocation:
    """A read-only range of bytes, exposed through the buffer protocol."""

    def __cinit__(self):
        self.data = b""

    def __init__(self):
        raise TypeError("use MMapAllocation, FileCopyAllocation or MemoryAllocation")

    @property
    def address(self):
        return <uintptr_t>self.data

    @property
    def root(self):
        """The allocation that owns the bytes: this one, or the one that it was sliced from."""
        return self if self.parent is None else self.parent

    def __len__(self):
        return self.nbytes

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.nbytes, not self.writable, flags)

    def slice(self, offset, length=None):
        """Return `length` bytes from `offset`, as an allocation that keeps this one alive."""
        length = check_range(offset, length, self.nbytes, "the allocation")
        cdef Allocation part = Allocation.__new__(Allocation)
        part.data = self.data + <Py_ssize_t>offset
        part.nbytes = length
        part.immutable = self.immutable
        part.parent = self.root
        return part

    def prefetch(self):
        """Read the bytes in and map them now, so that their first use does not wait."""
        with Guard((self,)):
            prefetch_pages(self)

    def lock(self):
        """Read the bytes in, and keep them in memory until `evict`."""
        lock_pages(self)

    def evict(self, bint from_cache=True):
        """Unlock the bytes and, if they are mapped from a file, let them go. They are read again when next used."""
        evict_pages(self, from_cache)

    cdef Allocation scribble(self, dict twins):
        """Return the same bytes for a reader that may write to them without asking, or None if there are none.

        Copy-on-write mappings are shared through `twins`, or without it by all who ask.
        """
        return None

    def __repr__(self):
        return f"<mmrt.{type(self).__name__} of {self.nbytes} bytes at {self.address:#x}>"


cdef check_range(offset, length, Py_ssize_t size, str name):
    """Return `length`, which by default runs to the end."""
    offset = as_integer(offset)
    length = max(size - offset, 0) if length is None else as_integer(length)
    if offset < 0 or length < 0 or offset + length > size:
        raise InvalidArgumentError(f"{length} bytes at offset {offset} lie outside {name}, which has {size}")
    return length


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
    cdef str name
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
        cdef int sharing = MAP_PRIVATE | MAP_NORESERVE if map_private else MAP_SHARED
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
        cdef const char* setting = getenv("MMRT_LEASE")
        cdef bint may_lease = not setting or strcmp(setting, "0") != 0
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


@cython.no_gc
cdef class MemoryAllocation(Allocation):
    """Contiguous memory borrowed from any object with the buffer protocol, which is kept alive."""

    cdef Py_buffer view

    def __cinit__(self, buffer):
        try:
            PyObject_GetBuffer(buffer, &self.view, PyBUF_SIMPLE)
        except (TypeError, ValueError, BufferError) as error:
            raise InvalidArgumentError(f"cannot borrow the memory of a {type(buffer).__name__}: {error}") from None
        if self.view.len:
            self.data, self.nbytes = <char*>self.view.buf, self.view.len
        self.immutable = type(buffer) is bytes

    def __init__(self, buffer):
        pass

    def __dealloc__(self):
        if self.locked:
            munlock(self.data, self.nbytes)
        PyBuffer_Release(&self.view)

    def freeze(self):
        """Promise that nobody else will write to the memory, after which no export may either."""
        self.immutable = True

    cdef Allocation scribble(self, dict twins):
        return None if self.view.readonly or self.immutable else self


cpdef Allocation root_of(owner):
    """Return the allocation that owns the bytes of an array, a memoryview, a Tensor or an allocation, if one does."""
    while True:
        if cnp.PyArray_Check(owner):
            if not cnp.PyArray_BASE(<cnp.ndarray>owner):
                return None
            owner = <object>cnp.PyArray_BASE(<cnp.ndarray>owner)
        elif type(owner) is memoryview:
            owner = owner.obj
        elif isinstance(owner, Tensor):
            owner = (<Tensor>owner).allocation
        elif not isinstance(owner, Allocation):
            return None
        elif (<Allocation>owner).parent is None:
            return owner
        else:
            return (<Allocation>owner).parent


def aligned_memory(Py_ssize_t nbytes):
    """Return an uninitialised array of bytes at a multiple of 64, where JAX takes it without another copy."""
    cdef cnp.npy_intp size = nbytes + 63
    cdef cnp.ndarray spare = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)
    return spare[-<uintptr_t>spare.data % 64:][:nbytes]


def aligned_copy(Allocation source not None):
    cdef MemoryAllocation copy = MemoryAllocation(aligned_memory(source.nbytes))
    copy.modified = (<Allocation>source.root).modified
    with Guard((source,)), nogil:
        memcpy(copy.data, source.data, source.nbytes)
    return copy
