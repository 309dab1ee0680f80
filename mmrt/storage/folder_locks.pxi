# The lock on an entry's folder, which lets one worker make a copy while the others wait.
# Uses descriptor.pxi: PATH_SIZE, Opening, keep_opening and more; homes.pxi: is_private, make_folders.

from posix.unistd cimport rmdir, unlink, write

cdef extern from "<fcntl.h>" nogil:
    enum: O_NOFOLLOW

cdef extern from "<unistd.h>" nogil:
    int unlinkat(int, const char*, int)

cdef extern from "<sys/file.h>" nogil:
    enum: LOCK_EX, LOCK_NB, LOCK_SH, LOCK_UN
    int flock(int, int)

cdef extern from "<dirent.h>" nogil:
    ctypedef struct DIR:
        pass
    cdef struct dirent:
        char* d_name
    DIR* opendir(const char*)
    dirent* readdir(DIR*)
    int dirfd(DIR*)
    int closedir(DIR*)

cdef enum:
    LOCK_POLL_US = 5000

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
