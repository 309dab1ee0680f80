# Where the host's copies lie, and how one worker makes a copy while the others wait. `copies.py` describes the layout,
# and is what Python calls. This half needs no GIL, as the guard's thread makes copies too.
# Uses descriptor.pxi: PATH_SIZE, Opening, keep_opening and more; file_allocation.pxi: MMapAllocation.

from libc.errno cimport EACCES, EEXIST, ENOENT
from libc.stdio cimport rename
from libc.string cimport strdup, strlen
from posix.stat cimport chmod, lstat, mkdir, stat
from posix.unistd cimport rmdir, unlink, write

cdef extern from "<fcntl.h>" nogil:
    enum: O_NOFOLLOW

cdef extern from "<unistd.h>" nogil:
    int unlinkat(int, const char*, int)

cdef extern from "<sys/file.h>" nogil:
    enum: LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN
    int flock(int, int)

cdef extern from "<sys/statvfs.h>" nogil:
    cdef struct disk_status "statvfs":
        unsigned long f_frsize, f_blocks, f_bavail, f_flag
    enum: ST_RDONLY
    int statvfs(const char*, disk_status*)
    int fstatvfs(int, disk_status*)

cdef extern from "<dirent.h>" nogil:
    ctypedef struct DIR:
        pass
    cdef struct dirent:
        char* d_name
    DIR* opendir(const char*)
    dirent* readdir(DIR*)
    int dirfd(DIR*)
    int closedir(DIR*)

cdef extern from "Python.h":
    ctypedef unsigned long long Digest "__uint128_t"
    ctypedef int (*PendingCall)(void*) except -1
    int Py_AddPendingCall(PendingCall, void*) nogil

cdef enum:
    HOME_SIZE = PATH_SIZE - 128  # which leaves room for an entry's name
    VERSION_SIZE = 160
    LOCK_POLL_US = 5000
    LEFT_FREE = 256 << 20  # bytes of a disk, or a twentieth of a small one, that a copy leaves to other programs

# Homes. A list of them is a run of strings that ends with an empty one. Each is a kind's character and then a path.

cdef enum:
    CHOSEN_HOME = 67     # "C": $MMRT_STAGE
    CACHE_HOME = 85      # "U": in the user's cache, unless that is shared with other hosts
    TEMPORARY_HOME = 84  # "T": a folder for all users, in which ours is mmrt-UID

cdef bytes account_home = None


cdef bytes list_homes():
    """The guard's thread cannot read the environment while Python changes it, so each mapping keeps such a list."""
    global account_home
    cdef const char* chosen = getenv("MMRT_STAGE")
    cdef const char* cache = getenv("XDG_CACHE_HOME")
    cdef const char* home = getenv("HOME")
    cdef const char* temporary = getenv("TMPDIR")
    cdef bytes homes = b""
    if chosen and chosen[0]:
        homes = b"C" + (<bytes>chosen if chosen[0] == b"/" else os.path.abspath(chosen)) + b"\0"
    if not home:
        account_home = account_home or os.path.expanduser(b"~")
        home = account_home
    if cache and cache[0] == b"/":
        homes += b"U" + <bytes>cache + b"/mmrt\0"
    elif home[0] == b"/":
        homes += b"U" + <bytes>home + b"/.cache/mmrt\0"
    if temporary and temporary[0] == b"/":
        homes += b"T" + <bytes>temporary + b"\0"
    return homes + b"T/var/tmp\0T/tmp\0T/dev/shm\0"


cdef inline const char* next_home(const char* home) noexcept nogil:
    return home + strlen(home) + 1


cdef bint is_private(const char* folder) noexcept nogil:
    """Say whether it is this user's alone. Another user could have put a folder or a link under a name of ours."""
    cdef struct_stat status
    if lstat(folder, &status):
        return False
    set_errno(EACCES)
    return S_ISDIR(status.st_mode) and status.st_uid == geteuid() and not status.st_mode & 0o22


cdef bint make_folders(char* path, int mode) noexcept nogil:
    cdef char* slash = strrchr(path, b"/")
    if not mkdir(path, mode) or errno == EEXIST:
        return True
    if errno != ENOENT or not slash or slash == path:
        return False
    slash[0] = 0
    cdef bint has_parent = make_folders(path, mode)
    slash[0] = b"/"
    return has_parent and (not mkdir(path, mode) or errno == EEXIST)


cdef void name_home(const char* home, char* path) noexcept nogil:
    if home[0] == TEMPORARY_HOME:
        snprintf(path, HOME_SIZE, "%s/mmrt-%u", home + 1, <unsigned>geteuid())
    else:
        snprintf(path, HOME_SIZE, "%s", home + 1)


cdef bint find_home(const char* home, char* path, bint create) noexcept nogil:
    """Write a home's path, and say whether it is there and can be trusted."""
    cdef struct_stat status
    name_home(home, path)
    if home[0] == TEMPORARY_HOME:
        if create:
            mkdir(path, 0o700)
        return is_private(path)
    if create and not make_folders(path, 0o700) or stat(path, &status) or not S_ISDIR(status.st_mode):
        return False
    return home[0] == CHOSEN_HOME or not is_networked(file_system_at(path))


cdef int64_t room_in(const char* home) noexcept nogil:
    cdef disk_status disk
    if statvfs(home, &disk):
        return 0
    return <int64_t>(disk.f_bavail * disk.f_frsize) - min(<int64_t>(disk.f_blocks * disk.f_frsize // 20), LEFT_FREE)


def homes(bint create):
    """Yield the folders for the host's copies, best first. Without `create`, only those that are there already."""
    cdef char path[PATH_SIZE]
    for home in list_homes().split(b"\0")[:-1]:
        if find_home(home, path, create):
            yield os.fsdecode(path)


def free_room(home):
    """Return how many more bytes copies may take of a home's disk."""
    return room_in(os.fsencode(home))

# Locks.

ctypedef struct FolderLock:
    FolderLock* next  # among those that are open
    Opening file
    char folder[PATH_SIZE]

cdef FolderLock* open_locks = NULL
cdef pthread_mutex_t listing_locks

pthread_mutex_init(&listing_locks, NULL)


cdef bint try_lock(FolderLock* lock, const char* label, bint private) noexcept nogil:
    """Make an entry's folder if need be, and lock it. If another has it, fail with EAGAIN."""
    global open_locks
    cdef char path[PATH_SIZE + 8]
    cdef struct_stat held, named
    snprintf(path, sizeof(path), "%s/lock", lock.folder)
    if not make_folders(lock.folder, 0o700 if private else 0o777):
        return False
    cdef int fd = -1, code
    pthread_mutex_lock(&listing_locks)
    if not private or is_private(lock.folder):
        fd = c_open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0o666)
    if fd < 0 or flock(fd, LOCK_EX | LOCK_NB):
        code = EAGAIN if errno == ENOENT else errno  # its last holder has just removed the folder
    elif fstat(fd, &held) or lstat(path, &named) or held.st_ino != named.st_ino:
        code = EAGAIN
    else:
        code = 0
        keep_opening(&lock.file, fd)
        lock.next, open_locks = open_locks, lock
    if code and fd >= 0:
        close(fd)
    pthread_mutex_unlock(&listing_locks)
    if not code and not held.st_size and write(fd, label, strlen(label)) < 0:
        ftruncate(fd, 0)  # on a full disk it goes without one
    set_errno(code)
    return not code


cdef void unlock(FolderLock* lock) noexcept nogil:
    """An entry that holds nothing goes with its lock."""
    cdef char path[PATH_SIZE + 8]
    cdef int fd = number_of(&lock.file)
    if fd >= 0:
        if not sweep(lock.folder, NULL):
            snprintf(path, sizeof(path), "%s/lock", lock.folder)
            unlink(path)
            rmdir(lock.folder)
        flock(fd, LOCK_UN)
    pthread_mutex_lock(&listing_locks)
    cdef FolderLock** link = &open_locks
    while link[0] and link[0] != lock:
        link = &link[0].next
    if link[0]:
        link[0] = lock.next
    close_opening(&lock.file)
    pthread_mutex_unlock(&listing_locks)


cdef int sweep(const char* folder, const char* kept) noexcept nogil:
    """Return how much an entry holds besides its lock. If `kept` names a file, all the others are removed first."""
    cdef int count = 0
    cdef DIR* listing = opendir(folder)
    cdef dirent* item
    if not listing:
        return 1
    while (item := readdir(listing)) != NULL:
        if strcmp(item.d_name, ".") and strcmp(item.d_name, "..") and strcmp(item.d_name, "lock"):
            count += not kept or not strcmp(item.d_name, kept) or unlinkat(dirfd(listing), item.d_name, 0) != 0
    closedir(listing)
    return count


cdef void hold_locks_still() noexcept nogil:
    pthread_mutex_lock(&listing_locks)


cdef void let_locks_change() noexcept nogil:
    pthread_mutex_unlock(&listing_locks)


cdef void drop_inherited_locks() noexcept nogil:
    """A child would otherwise keep the lock of a parent that is killed."""
    global open_locks
    while open_locks:
        close_opening(&open_locks.file)
        open_locks = open_locks.next
    let_locks_change()


# Registered before the guard's, so that a fork takes the two mutexes in the same order as the guard's thread.
pthread_atfork(<void*>hold_locks_still, <void*>let_locks_change, drop_inherited_locks)


@cython.final
cdef class EntryLock:
    """The right to change the entry in `folder`. It ends with its holder, however that dies.

    `label` says what a new entry is. One that is not `private` is as open to others as the umask allows.
    """

    cdef FolderLock lock
    cdef bytes label
    cdef bint private

    def __cinit__(self, folder, str label="", bint private=True):
        self.lock.file.number, self.label, self.private = -1, os.fsencode(label), private
        cdef bytes path = os.fsencode(folder)
        snprintf(self.lock.folder, sizeof(self.lock.folder), "%s", <const char*>path)

    def acquire(self, bint wait=True):
        """Say whether it was taken. Raises OSError if the entry cannot be written."""
        cdef const char* label = self.label
        cdef int code
        while True:
            with nogil:
                code = 0 if try_lock(&self.lock, label, self.private) else errno
                if code == EAGAIN and wait:
                    usleep(LOCK_POLL_US)
            if code and code != EAGAIN:
                raise OSError(code, os.strerror(code))
            if not code or not wait:
                return not code
            PyErr_CheckSignals()

    def release(self):
        with nogil:
            unlock(&self.lock)

    def __dealloc__(self):
        unlock(&self.lock)


def discard_copy(str path, int fd):
    """Remove the damaged copy that `fd` is open on, unless another worker has made it again since."""
    lock = EntryLock(os.path.dirname(path))
    try:
        if lock.acquire() and os.path.samestat(os.fstat(fd), os.stat(path)):
            os.unlink(path)
    except OSError:
        pass
    finally:
        lock.release()

# Entries that are one file.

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
