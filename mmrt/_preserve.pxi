# The keeper: a thread that moves a mapping to a copy of its file, while the kernel makes a writer wait.
# It never takes the GIL, so the writer may be this very process. All but `keep` is called with the registry locked.

cdef extern from "<fcntl.h>" nogil:
    enum: O_DIRECTORY, O_NOFOLLOW
    int openat(int, const char*, int, ...)

cdef extern from "<sys/file.h>" nogil:
    enum: LOCK_EX, LOCK_UN
    int flock(int, int)

cdef extern from "<unistd.h>" nogil:
    int unlinkat(int, const char*, int)

cdef enum:
    COPY_STEP = 16 << 20
    MEETING_NS = 250_000_000  # how long a copy keeps its name. Without one, nothing is left if we are killed

cdef int keeper = 0  # its thread's id


cdef bint start_keeper() noexcept nogil:
    global keeper
    cdef pthread_t thread
    if not keeper and not start_thread(&thread, keep, NULL):
        keeper = adopt_thread(thread, "mmrt-guard")
    return keeper != 0


cdef void* keep(void* unused) noexcept nogil:
    # The signal is sent to this thread alone and is only waited for, so no handler of the host's is touched.
    cdef sigset_t wanted
    cdef int received
    cdef Watch* watch
    sigemptyset(&wanted)
    sigaddset(&wanted, LEASE_SIGNAL)
    while True:
        sigwait(&wanted, &received)
        pthread_mutex_lock(&registry)
        watch = watches
        while watch:
            answer_break(watch)
            watch = watch.next
        pthread_mutex_unlock(&registry)


cdef void answer_break(Watch* watch) noexcept nogil:
    if watch.state != LEASED or holds_lease(watch.fd):
        return
    cdef Stamp before = watch.stamp, seen
    read_stamp(watch.fd, &seen)
    cdef int copy = find_copy(watch, &seen), original = fcntl(watch.fd, F_DUPFD_CLOEXEC, 0)
    if copy < 0 or original < 0 or not move_to(watch, copy):
        catch_faults(SIGBUS, True)
        atomic_store(&watch.state, WATCHED, ORDERED)
        start_notes(watch)
        if not release_lease(watch.fd):
            reopen(watch.fd)
    else:
        replace_descriptor(copy, watch.fd)
        watch.stamp = seen
        # A lease that is still there has kept every writer out. One that ran out while we were stopped has not.
        if watch.local and lease_remains(original) or read_stamp(original, &seen) and same_stamp(&seen, &before):
            atomic_store(&watch.state, PRESERVED, RELEASE)
        else:
            watch.ruined, watch.may_lease = True, False
            atomic_store(&watch.state, WATCHED, RELEASE)
        release_lease(original)  # a process that has given up its privileges can end it only by closing
    close(copy)
    close(original)


cdef bint lease_remains(int fd) noexcept nogil:
    """`holds_lease` cannot tell one that a writer waits for from one that has run out."""
    cdef char text[1024]
    cdef int described = open_facts(fd)
    text[max(read(described, text, sizeof(text) - 1), 0)] = 0
    close(described)
    return strstr(text, "LEASE") != NULL


cdef void finish_copying() noexcept nogil:
    pthread_mutex_lock(&registry)
    pthread_mutex_unlock(&registry)


atexit(finish_copying)


cdef int find_copy(Watch* watch, const Stamp* stamp) noexcept nogil:
    """Return a descriptor on a file that has the mapping's bytes at the same offset, or -1."""
    cdef Watch* other = watches
    while other:
        if other.state == PRESERVED and other.offset == watch.offset and other.span == watch.span:
            if same_stamp(&other.stamp, stamp):
                return fcntl(other.fd, F_DUPFD_CLOEXEC, 0)
        other = other.next

    cdef char beside[4096]
    beside[max(path_of(watch.fd, beside, sizeof(beside) - 1), 0)] = 0
    if strrchr(beside, b"/"):
        strrchr(beside, b"/")[0] = 0
    cdef const char* folders[5]
    folders[:] = [temporary_folder, "/var/tmp", beside, "/tmp", "/dev/shm"]
    cdef int attempt, folder, copy = -1
    for attempt in range(10):  # first those on a disk, from which the kernel can evict the pages
        folder = c_open(folders[attempt % 5], O_RDONLY | O_DIRECTORY | O_CLOEXEC)
        if folder >= 0:
            if is_in_memory(folder) == (attempt >= 5):
                copy = copy_into(folder, watch, stamp)
            close(folder)
        if copy >= 0:
            break
    return copy


cdef int copy_into(int folder, Watch* watch, const Stamp* stamp) noexcept nogil:
    """Every process that maps the file gets here at once, so they meet at one name, and the first makes the copy."""
    cdef char name[160]
    cdef struct_stat status
    cdef int64_t began
    cdef bint named = True
    cdef off_t done = watch.offset, end = watch.offset + watch.span
    snprintf(
        name, sizeof(name), ".mmrt-%x-%llx-%llx-%llx-%llx-%llx", <unsigned>geteuid(), <long long>stamp.device,
        <long long>stamp.inode, <long long>stamp.changed, <long long>done, <long long>end,
    )
    cdef int copy = openat(folder, name, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC | O_NONBLOCK, 0o600)
    if copy < 0:
        return -1
    cdef bint ours = not fstat(copy, &status) and status.st_uid == geteuid() and status.st_nlink <= 1
    if ours and S_ISREG(status.st_mode) and not status.st_mode & 0o77 and not flock(copy, LOCK_EX):
        if not fstat(copy, &status) and status.st_size == end:
            done = end
        elif not ftruncate(copy, 0) and lseek(copy, done, SEEK_SET) == done:
            began = coarse_ns()
            while done < end and send_file(copy, watch.fd, &done, min(end - done, <off_t>COPY_STEP)) > 0:
                if named and coarse_ns() - began > MEETING_NS:
                    named = unlinkat(folder, name, 0) != 0
        if named and not fstat(copy, &status) and status.st_nlink:
            unlinkat(folder, name, 0)
        flock(copy, LOCK_UN)
    if done == end and reopen(copy):
        return copy
    close(copy)
    return -1


cdef bint move_to(Watch* watch, int copy) noexcept nogil:
    """Put the same bytes of `copy` at the mapping's address, in one step."""
    if not watch.private:
        if mmap(watch.start, watch.span, PROT_READ, MAP_SHARED | MAP_FIXED, copy, watch.offset) == MAP_FAILED:
            return False
        return True
    # Truncation discards even the pages that were written, so they are carried over while their writers wait.
    cdef char* fresh = <char*>mmap(NULL, watch.span, PROT_READ | PROT_WRITE, MAP_PRIVATE | UNRESERVED, copy, watch.offset)
    if fresh == <char*>MAP_FAILED:
        return False
    cdef size_t page = sysconf(_SC_PAGESIZE), at = 0, size
    catch_faults(SIGSEGV, True)
    catch_faults(SIGBUS, True)
    atomic_store(&watch.moved, 1, ORDERED)
    mprotect(watch.start, watch.span, PROT_READ)
    while at < watch.span:
        size = min(page, watch.span - at)
        if memcmp(fresh + at, watch.start + at, size):
            memcpy(fresh + at, watch.start + at, size)
        at += page
    cdef bint moved = move_mapping(fresh, watch.span, watch.start)
    if not moved:
        munmap(fresh, watch.span)
        mprotect(watch.start, watch.span, PROT_READ | PROT_WRITE)
    atomic_store(&watch.moved, coarse_ns(), ORDERED)
    return moved


# Read now, as the keeper cannot read the environment while Python changes it.
cdef bytes temporary_name = os.environb.get(b"TMPDIR", b"")
cdef const char* temporary_folder = temporary_name
