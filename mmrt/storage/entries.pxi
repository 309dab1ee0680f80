# Finding or making one of the host's copies that is a single file. `copies.py` describes the layout, and is what
# Python calls. This half needs no GIL, as the guard's thread makes copies too.
# Uses descriptor.pxi: PATH_SIZE; homes.pxi: list_homes, next_home, is_private and more; folder_locks.pxi: LOCK_POLL_US,
#   FolderLock, try_lock and more; file_allocation.pxi: MMapAllocation.

from libc.stdio cimport rename
from libc.string cimport strdup
from posix.stat cimport chmod

cdef extern from "Python.h":
    ctypedef unsigned long long Digest "__uint128_t"
    ctypedef int (*PendingCall)(void*) except -1
    int Py_AddPendingCall(PendingCall, void*) nogil

cdef enum:
    VERSION_SIZE = 160

cdef enum Outcome:
    DONE
    NOT_HERE  # another home may do
    GIVEN_UP

ctypedef struct Order:
    const char* homes
    const char* purpose
    const char* source
    int64_t part
    const char* version
    int64_t size  # about how many bytes it takes
    bint in_memory_only
    Outcome (*fill)(Order* order, const char* path) noexcept nogil
    bint (*may_wait)(Order* order) noexcept nogil
    void (*make_room)(Order* order, const char* home) noexcept nogil  # or NULL
    void* context
    bint made  # by this worker
    char folder[PATH_SIZE]


cdef Digest digest_of(const char* text, size_t size) noexcept nogil:
    """128-bit FNV-1a, which spares a file that has passed its checks the import of a hash library."""
    cdef Digest state = <Digest>0x6C62272E07BB0142ULL << 64 | <Digest>0x62B821756295C58DULL
    cdef Digest prime = <Digest>1 << 88 | 0x13B
    cdef size_t at
    for at in range(size):
        state = (state ^ <uint8_t>text[at]) * prime
    return state


cdef void name_entry(Order* order, const char* home) noexcept nogil:
    """Sources whose names collide only displace each other's copies."""
    cdef uint64_t hashed = <uint64_t>digest_of(order.source, strlen(order.source)) + order.part
    snprintf(order.folder, sizeof(order.folder), "%s/mmrt-%s-%016llx", home, order.purpose, <unsigned long long>hashed)


cdef int open_version(Order* order) noexcept nogil:
    """Open the copy with a shared lock, which says that it is in use for as long as this opening is mapped."""
    cdef char path[PATH_SIZE + 256]
    snprintf(path, sizeof(path), "%s/%s", order.folder, order.version)
    cdef int fd = c_open(path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC) if is_private(order.folder) else -1
    cdef struct_stat status
    if fd >= 0 and not fstat(fd, &status) and not status.st_size:  # cut to nothing, so it is made again
        close(fd)
        return -1
    if fd >= 0:
        flock(fd, LOCK_SH | LOCK_NB)
        snprintf(path, sizeof(path), "%s/lock", order.folder)
        touch_path(path)
    return fd


cdef int find_copy(Order* order) noexcept nogil:
    """Return a descriptor on the copy if a home has it, or else -1."""
    cdef char path[PATH_SIZE]
    cdef const char* home = order.homes
    cdef int fd = -1
    while home[0] and fd < 0:
        if find_home(home, path, False):
            name_entry(order, path)
            fd = open_version(order)
        home = next_home(home)
    return fd


cdef int obtain_copy(Order* order) noexcept nogil:
    """Return a descriptor on the copy, which is made in the first home that can take it, or else -1."""
    cdef char path[PATH_SIZE]
    cdef const char* home = order.homes
    cdef int fd = find_copy(order)
    cdef Outcome outcome = NOT_HERE
    order.made = False
    while home[0] and fd < 0 and outcome != GIVEN_UP:
        if find_home(home, path, True) and (is_in_memory(file_system_at(path)) or not order.in_memory_only):
            name_entry(order, path)
            outcome = obtain_in(order, path, &fd)
        home = next_home(home)
    return fd


cdef Outcome obtain_in(Order* order, const char* home, int* fd) noexcept nogil:
    cdef FolderLock lock
    cdef char label[PATH_SIZE + 64]
    snprintf(label, sizeof(label), "%s\n%s", order.purpose, order.source)
    memcpy(lock.folder, order.folder, PATH_SIZE)
    while not try_lock(&lock, label, True):
        if errno != EAGAIN:
            return NOT_HERE
        if not order.may_wait(order):
            return GIVEN_UP
        usleep(LOCK_POLL_US)
    cdef Outcome outcome = DONE
    fd[0] = open_version(order)
    if fd[0] < 0:
        outcome = make_version(order, home)
        fd[0] = open_version(order)
        order.made = fd[0] >= 0
    unlock(&lock)
    return outcome


cdef Outcome make_version(Order* order, const char* home) noexcept nogil:
    cdef char partial[PATH_SIZE + 16]
    cdef char whole[PATH_SIZE + 256]
    snprintf(partial, sizeof(partial), "%s/partial", order.folder)
    snprintf(whole, sizeof(whole), "%s/%s", order.folder, order.version)
    sweep(order.folder, order.version)  # older versions, whose mappings stay right, and what a killed worker left
    if order.make_room:
        order.make_room(order, home)
    cdef Outcome outcome = order.fill(order, partial) if order.size <= room_in(home) else NOT_HERE
    if outcome == DONE and (chmod(partial, 0o400) or rename(partial, whole)):
        outcome = NOT_HERE
    sweep(order.folder, order.version)
    return outcome


cdef void announce_later(Order* order) noexcept nogil:
    """Have the main thread log a copy, for a thread that must not wait for the GIL."""
    cdef char* folder = strdup(order.folder) if Py_IsInitialized() else NULL
    if folder and Py_AddPendingCall(announce_now, folder):
        free(folder)


cdef int announce_now(void* folder) except -1:
    try:
        announce(<char*>folder)
    except Exception:  # which would be raised in whatever the main thread was doing
        pass
    finally:
        free(folder)
    return 0


cdef announce(const char* folder):
    try:
        from mmrt.storage import copies

        copies.announce(os.fsdecode(folder))
    except ImportError:  # a process that has changed its user or its root may no longer reach Python's files
        pass


cdef class CopyRequest:
    """An Order that a thread of Python's places. It can be interrupted, and evicts other copies to make room."""

    cdef Order order
    cdef list texts
    cdef object write, error

    def __cinit__(self, str purpose, source, str version, int64_t size=0, int64_t part=0):
        self.texts = [list_homes(), purpose.encode(), os.fsencode(source), version.encode()]
        self.order.homes, self.order.purpose, self.order.source, self.order.version = (
            <bytes>self.texts[0], <bytes>self.texts[1], <bytes>self.texts[2], <bytes>self.texts[3]
        )
        self.order.size, self.order.part, self.order.context = size, part, <void*>self
        self.order.fill, self.order.may_wait, self.order.make_room = fill_in_python, is_uninterrupted, evict_in_python

    cdef int run(self) except -2:
        cdef int fd
        with nogil:
            fd = obtain_copy(&self.order)
        try:
            if self.error is not None:
                raise self.error
            if self.order.made:
                announce(self.order.folder)
        except BaseException:
            self.error = None
            if fd >= 0:
                close(fd)
            raise
        return fd

    def find(self):
        """Return the copy, mapped, or None if the host has none."""
        return self.mapped(find_copy(&self.order))

    def obtain(self, write):
        """Return the copy, mapped, or None if no home can take it. One worker is asked to `write(path)`."""
        self.write = write
        return self.mapped(self.run())

    cdef mapped(self, int fd):
        cdef MMapAllocation copy
        if fd < 0:
            return None
        try:
            copy = MMapAllocation(fd, guarded=False)
            flock(copy.fileno(), LOCK_SH | LOCK_NB)
        finally:
            close(fd)
        copy.is_hosts_copy = True
        copy.name = self.path()
        return copy

    cdef str path(self):
        return f"{os.fsdecode(self.order.folder)}/{self.order.version.decode()}"


cdef Outcome fill_in_python(Order* order, const char* path) noexcept nogil:
    with gil:
        request = <CopyRequest>order.context
        try:
            if request.error is None:
                request.write(os.fsdecode(path))
        except OSError:
            return NOT_HERE
        except BaseException as error:
            request.error = error
        return DONE if request.error is None else GIVEN_UP


cdef bint is_uninterrupted(Order* order) noexcept nogil:
    with gil:
        request = <CopyRequest>order.context
        try:
            PyErr_CheckSignals()
        except BaseException as error:
            request.error = error
        return request.error is None


cdef void evict_in_python(Order* order, const char* home) noexcept nogil:
    with gil:
        try:
            from mmrt.storage import copies

            copies.make_room(os.fsdecode(home), order.size)
        except ImportError:  # as in `announce`
            pass
        except BaseException as error:
            (<CopyRequest>order.context).error = error
