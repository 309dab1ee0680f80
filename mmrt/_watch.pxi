# Watch: what is known of the file behind a mapping. Native threads, fork and signal handlers use it, so it is plain C.

cdef enum:
    CONFIRM_EVERY_NS = 1_000_000_000  # far below the 45 s after which the kernel takes a lease from a stopped process

cdef enum State:
    UNUSED
    LEASED     # a writer must wait for us
    WATCHED    # a write is only noticed
    PRESERVED  # the mapping has moved to a copy that nobody can name

cdef enum Verdict:
    INTACT
    RELABELLED  # as by chmod or rename, unless a write hid behind that
    SUSPECT
    LOST

ctypedef struct Stamp:
    int64_t device, inode, size, modified, changed, labels

ctypedef struct Watch:
    Watch* next   # among all that were ever made. None is freed, so a signal handler can walk them
    Watch* spare
    uint64_t state
    int fd        # never mapped, so that its lease ends when it is closed
    char* start
    size_t span
    int64_t offset
    bint private, local, may_lease, wants_notes
    int note      # its inotify watch, or -1
    uint32_t events
    Stamp stamp
    int64_t confirmed
    uint64_t ruined  # some of the mapping is no longer the file
    uint64_t moved   # when its pages were last protected, or 1 while they are
    Py_ssize_t calls

cdef Watch* watches = NULL
cdef Watch* spare_watches = NULL
cdef pthread_mutex_t registry  # never held while waiting for the GIL
cdef int notes = -1

pthread_mutex_init(&registry, NULL)


cdef bint read_stamp(int fd, Stamp* stamp) noexcept nogil:
    cdef struct_stat status
    if fstat(fd, &status):
        memset(stamp, 0, sizeof(Stamp))  # as on a stale NFS handle
        return False
    stamp.device, stamp.inode, stamp.size = status.st_dev, status.st_ino, status.st_size
    stamp.modified, stamp.changed = modified_ns(&status), changed_ns(&status)
    stamp.labels = status.st_mode ^ <int64_t>status.st_nlink << 16 ^ <int64_t>status.st_uid << 24 ^ <int64_t>status.st_gid << 40
    return True


cdef inline bint same_stamp(const Stamp* a, const Stamp* b) noexcept nogil:
    return memcmp(a, b, sizeof(Stamp)) == 0


cdef bint reopen(int fd) noexcept nogil:
    """Make `fd` a fresh, read-only opening of its file, which no mapping and no other process shares."""
    cdef int fresh = open_again(fd)
    if fresh < 0:
        return False
    replace_descriptor(fresh, fd)
    close(fresh)
    return True


cdef Watch* start_watch(int fd, char* start, size_t span, int64_t offset, bint private, bint may_lease) noexcept nogil:
    pthread_mutex_lock(&registry)
    global watches, spare_watches
    cdef Watch* watch = spare_watches
    if watch:
        spare_watches = watch.spare
    else:
        watch = <Watch*>calloc(1, sizeof(Watch))
        if not watch:
            pthread_mutex_unlock(&registry)
            return NULL
        watch.next = watches
        atomic_store(<uint64_t*>&watches, <uint64_t>watch, RELEASE)
    watch.fd, watch.start, watch.span, watch.offset, watch.private = fd, start, span, offset, private
    watch.local, watch.may_lease = is_local(fd), may_lease and reopen(fd)
    watch.wants_notes = watch.events = watch.ruined = watch.moved = watch.calls = 0
    watch.note = -1
    read_stamp(fd, &watch.stamp)
    atomic_store(&watch.state, WATCHED, RELEASE)
    try_lease(watch)
    cdef bint leased = watch.state == LEASED
    pthread_mutex_unlock(&registry)
    if not leased:
        outwait_tick(watch.stamp.changed)
    return watch


cdef void outwait_tick(int64_t changed) noexcept nogil:
    """Before Linux 6.13, a write in the same tick of the clock as the last one would leave the stamp as it is."""
    for _ in range(12):
        if not 0 <= changed - coarse_wall_ns() < CONFIRM_EVERY_NS:
            return
        usleep(1000)


cdef void end_watch(Watch* watch) noexcept nogil:
    global spare_watches
    pthread_mutex_lock(&registry)
    if watch.state == LEASED:
        release_lease(watch.fd)  # a duplicate of the descriptor would keep it
    atomic_store(&watch.state, UNUSED, RELEASE)
    cdef Watch* other = watches if watch.note >= 0 else NULL
    while other and not (other.state != UNUSED and other.note == watch.note):
        other = other.next
    if watch.note >= 0 and not other:
        remove_note(notes, watch.note)
    watch.spare, spare_watches = spare_watches, watch
    pthread_mutex_unlock(&registry)


cdef bint leases_are_allowed() noexcept:
    cdef const char* setting = getenv("MMRT_LEASE")
    return not setting or strcmp(setting, "0") != 0


cdef void try_lease(Watch* watch) noexcept nogil:
    cdef Stamp seen
    watch.confirmed = coarse_ns()
    # Asking first spares a thread to a process that may not have leases.
    if watch.may_lease and (keeper or could_lease(watch.fd)) and start_keeper() and take_lease(watch.fd, keeper):
        if read_stamp(watch.fd, &seen) and same_stamp(&seen, &watch.stamp):
            atomic_store(&watch.state, LEASED, RELEASE)
        else:
            release_lease(watch.fd)
    elif errno != EAGAIN:  # which only says that a writer has the file open now
        watch.may_lease = False


cdef inline bint is_shielded(Watch* watch) noexcept nogil:
    """Say whether the bytes cannot change unannounced. On a network file system, another machine knows of no lease."""
    cdef uint64_t state = atomic_load(&watch.state, ACQUIRE)
    return state == PRESERVED or state == LEASED and watch.local


cdef void start_notes(Watch* watch) noexcept nogil:
    """Have the kernel list the file's writes, which tells a chmod from a `cp -p` where no checksum can."""
    global notes
    cdef Stamp seen
    if not watch.wants_notes or watch.note >= 0 or is_shielded(watch):
        return
    if notes < 0:
        notes = open_notes()
    watch.note = add_note(notes, watch.fd)
    if not (read_stamp(watch.fd, &seen) and same_stamp(&seen, &watch.stamp)):
        watch.events |= NOTED_WRITE


cdef void read_notes() noexcept nogil:
    cdef Note listed[64]  # an event on a file, and not in a folder, has no name after it
    cdef Py_ssize_t size, position
    cdef Watch* watch
    while notes >= 0 and (size := read(notes, listed, sizeof(listed))) > 0:
        for position in range(size // <Py_ssize_t>sizeof(Note)):
            watch = watches
            while watch:
                if listed[position].wd < 0:  # the queue overflowed
                    watch.events |= NOTED_WRITE
                elif listed[position].wd == watch.note:
                    watch.events |= listed[position].mask
                watch = watch.next


cdef inline bint is_surely_intact(Watch* watch) noexcept nogil:
    """Answer without waiting, and under a lease without a system call."""
    cdef int64_t now = coarse_ns()
    cdef Stamp seen
    if is_shielded(watch) and (watch.state == PRESERVED or now - watch.confirmed < CONFIRM_EVERY_NS):
        return True
    if not (read_stamp(watch.fd, &seen) and same_stamp(&seen, &watch.stamp)) or atomic_load(&watch.ruined, ACQUIRE):
        return False
    if now - watch.confirmed >= CONFIRM_EVERY_NS and not pthread_mutex_trylock(&registry):
        if watch.state == WATCHED:
            try_lease(watch)
        elif watch.state == LEASED and holds_lease(watch.fd):
            watch.confirmed = now
        pthread_mutex_unlock(&registry)
    return True


cdef Verdict examine(Watch* watch, Stamp* seen) noexcept nogil:
    pthread_mutex_lock(&registry)
    cdef int64_t now = coarse_ns()
    cdef Verdict verdict = SUSPECT
    read_stamp(watch.fd, seen)
    answer_break(watch)
    read_notes()
    if watch.ruined or watch.state != PRESERVED and seen.size < watch.offset + <int64_t>watch.span:
        verdict = LOST
    elif is_shielded(watch) or same_stamp(seen, &watch.stamp):
        verdict = INTACT
    elif seen.size == watch.stamp.size and seen.modified == watch.stamp.modified and not watch.events & NOTED_WRITE:
        if watch.note >= 0 and watch.local:
            verdict = INTACT
        elif watch.events or seen.labels != watch.stamp.labels:
            verdict = RELABELLED
    if verdict == INTACT and watch.state != PRESERVED:
        watch.stamp, watch.confirmed, watch.events = seen[0], now, 0
    pthread_mutex_unlock(&registry)
    return verdict


cdef bint accept(Watch* watch, const Stamp* vetted) noexcept nogil:
    """Take the file as it was found to be right, unless it has changed again."""
    cdef Stamp seen
    pthread_mutex_lock(&registry)
    cdef bint same = read_stamp(watch.fd, &seen) and same_stamp(&seen, vetted) and not watch.ruined
    if same:
        watch.stamp, watch.events = seen, 0
    pthread_mutex_unlock(&registry)
    return same


cdef void before_fork() noexcept nogil:
    cdef Stamp seen
    pthread_mutex_lock(&registry)
    read_notes()
    cdef Watch* watch = watches
    while watch:
        if watch.state == LEASED and watch.local and read_stamp(watch.fd, &seen):
            answer_break(watch)
            if watch.state == LEASED:
                watch.stamp = seen
        watch = watch.next


cdef void after_fork() noexcept nogil:
    pthread_mutex_unlock(&registry)


cdef void after_fork_in_child() noexcept nogil:
    """A lease and its signal belong to the parent, which may exit first, so the child takes its own."""
    global keeper, notes
    cdef int code = errno
    if notes >= 0:
        close(notes)
    keeper, notes = 0, -1
    cdef Watch* watch = watches
    while watch:
        if watch.state in (LEASED, WATCHED):
            watch.state, watch.note = WATCHED, -1
            watch.may_lease = watch.may_lease and reopen(watch.fd)
            try_lease(watch)
            start_notes(watch)
        watch = watch.next
    pthread_mutex_unlock(&registry)
    set_errno(code)


pthread_atfork(<void*>before_fork, <void*>after_fork, after_fork_in_child)
