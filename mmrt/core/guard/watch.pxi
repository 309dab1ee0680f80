# Watch: what is known of the file behind a mapping. Native threads, fork and signal handlers use it, so it is plain C.
# Uses descriptor.pxi: Opening, mark, keep_opening and more; preserve.pxi: keeper_woke, start_keeper, answer_break and
#   more.

cdef enum:
    CONFIRM_EVERY_NS = 1_000_000_000  # far below the 45 s after which the kernel takes a lease from a stopped process

cdef enum State:
    UNUSED
    LEASED     # a writer must wait for us
    WATCHED    # a write is only noticed
    PRESERVED  # the mapping no longer depends on a file that anybody writes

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
    PyObject* owner  # its allocation, which owns the next two. It is read and cleared under the GIL
    Opening* file    # never mapped, so that its lease ends when it is closed
    const char* homes
    char* start
    size_t span
    int64_t offset
    Watch* twin_of   # the mapping that this copy-on-write one was made from
    bint private, huge_pages, local, overlaid, may_lease, wants_notes, has_twins
    bint exposed     # views of it have gone out that no guard covers
    int note      # its inotify watch, or -1
    uint32_t events
    Stamp stamp
    int64_t opened   # the file's time of change when it was mapped
    int64_t confirmed
    uint64_t ruined  # some of the mapping is no longer the file
    uint64_t moved   # when its pages were last protected, or 1 while they are
    Py_ssize_t calls

cdef Watch* watches = NULL
cdef Watch* spare_watches = NULL
cdef pthread_mutex_t registry  # never held while waiting for the GIL
cdef Opening notes

notes.number = -1
pthread_mutex_init(&registry, NULL)


cdef bint read_stamp(int fd, Stamp* stamp) noexcept nogil:
    cdef struct_stat status
    if fstat(fd, &status):
        memset(stamp, 0, sizeof(Stamp))  # as on a stale NFS handle
        return False
    fill_stamp(stamp, &status)
    return True


cdef void fill_stamp(Stamp* stamp, struct_stat* status) noexcept nogil:
    stamp.device, stamp.inode, stamp.size = status.st_dev, status.st_ino, status.st_size
    stamp.modified, stamp.changed = modified_ns(status), changed_ns(status)
    cdef int64_t links = status.st_nlink, user = status.st_uid, group = status.st_gid
    stamp.labels = status.st_mode ^ links << 16 ^ user << 24 ^ group << 40


cdef inline bint same_stamp(const Stamp* a, const Stamp* b) noexcept nogil:
    return memcmp(a, b, sizeof(Stamp)) == 0


cdef inline bint has_stamp(int fd, const Stamp* stamp) noexcept nogil:
    cdef Stamp seen
    return read_stamp(fd, &seen) and same_stamp(&seen, stamp)


cdef Watch* start_watch(const Watch* wanted, const char* path) noexcept nogil:
    """`wanted` is zero, but for what describes the mapping, and `may_lease`. `path` is the file's, or NULL."""
    cdef struct_stat status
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
    cdef Watch fresh = wanted[0]
    cdef uint32_t kind = file_system(fresh.file.number)
    fresh.next, fresh.note, fresh.local, fresh.overlaid = watch.next, -1, is_local(kind), is_overlay(kind)
    watch[0] = fresh
    if watch.may_lease and watch.local and path and reopen_at(watch.file, path, &status):  # local inodes are unique
        fill_stamp(&watch.stamp, &status)
    else:
        watch.may_lease = watch.may_lease and reopen(watch.file)
        read_stamp(watch.file.number, &watch.stamp)
    watch.opened = watch.stamp.changed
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
    if watch.state == LEASED and number_of(watch.file) >= 0:
        release_lease(watch.file.number)  # a duplicate of the descriptor would keep it
    atomic_store(&watch.state, UNUSED, RELEASE)
    cdef bint shares_note = False
    cdef Watch* other = watches if watch.note >= 0 or watch.has_twins else NULL
    while other:
        shares_note |= other.state != UNUSED and other.note == watch.note
        if other.twin_of == watch:
            other.twin_of = NULL
        other = other.next
    if watch.note >= 0 and not shares_note and number_of(&notes) >= 0:
        remove_note(notes.number, watch.note)
    watch.spare, spare_watches = spare_watches, watch
    pthread_mutex_unlock(&registry)


cdef void regain(Watch* watch) noexcept nogil:
    """If the host has closed the watch's descriptor, and with it the lease, get both again."""
    if watch.state == PRESERVED or number_of(watch.file) >= 0:
        return
    atomic_store(&watch.state, WATCHED, ORDERED)
    cdef Recovery recovery = recover_opening(watch.file, watch.start)
    if recovery == NAMELESS and watch.local:
        leave_file(watch, -1)
    elif recovery == RECOVERED:
        try_lease(watch)
        start_notes(watch)


cdef bint leases_are_allowed() noexcept:
    cdef const char* setting = getenv("MMRT_LEASE")
    return not setting or strcmp(setting, "0") != 0


cdef void try_lease(Watch* watch) noexcept nogil:
    cdef int fd = watch.file.number
    watch.confirmed = coarse_ns()
    # Asking first spares a thread to a process that may not have leases.
    if watch.may_lease and (keeper or could_lease(fd)) and start_keeper() and take_lease(fd, keeper):
        if has_stamp(fd, &watch.stamp):
            atomic_store(&watch.state, LEASED, RELEASE)
        else:
            release_lease(fd)
    elif errno != EAGAIN:  # which only says that a writer has the file open now
        watch.may_lease = False


cdef inline bint is_shielded(Watch* watch) noexcept nogil:
    """Say whether the bytes cannot change unannounced. On a network file system, another machine knows of no lease."""
    cdef uint64_t state = atomic_load(&watch.state, ACQUIRE)
    return state == PRESERVED or state == LEASED and watch.local


cdef void start_notes(Watch* watch) noexcept nogil:
    """Have the kernel list the file's writes, which tells a chmod from a `cp -p` where no checksum can."""
    if not watch.wants_notes or watch.note >= 0 or is_shielded(watch) or number_of(watch.file) < 0:
        return
    cdef int fd
    if notes_descriptor() < 0 and (fd := open_notes()) >= 0:
        mark(fd)
        keep_opening(&notes, fd)
    watch.note = add_note(notes.number, watch.file.number)
    if not has_stamp(watch.file.number, &watch.stamp):
        watch.events |= NOTED_WRITE


cdef int notes_descriptor() noexcept nogil:
    """Return that of the inotify instance, or -1. If the host has closed it, every note has gone with it."""
    cdef Watch* watch = watches if notes.number >= 0 and number_of(&notes) < 0 else NULL
    while watch:
        notes.number = watch.note = -1
        watch = watch.next
    return notes.number


cdef void read_notes() noexcept nogil:
    cdef Note listed[64]  # an event on a file, and not in a folder, has no name after it
    cdef Py_ssize_t size, position
    cdef Watch* watch
    cdef int fd = notes_descriptor()
    while fd >= 0 and (size := read(fd, listed, sizeof(listed))) > 0:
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
    if is_shielded(watch) and (watch.state == PRESERVED or now - watch.confirmed < CONFIRM_EVERY_NS):
        return True
    if not has_stamp(watch.file.number, &watch.stamp) or atomic_load(&watch.ruined, ACQUIRE):
        return False
    if now - watch.confirmed >= CONFIRM_EVERY_NS and not pthread_mutex_trylock(&registry):
        regain(watch)
        if watch.state == WATCHED:
            try_lease(watch)
        elif watch.state == LEASED and holds_lease(watch.file.number):
            watch.confirmed = now
        pthread_mutex_unlock(&registry)
    return True


cdef Verdict examine(Watch* watch, Stamp* seen) noexcept nogil:
    pthread_mutex_lock(&registry)
    cdef int64_t now = coarse_ns()
    cdef Verdict verdict = SUSPECT
    regain(watch)
    read_stamp(watch.file.number, seen)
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
        start_notes(watch)
    pthread_mutex_unlock(&registry)
    return verdict


cdef bint accept(Watch* watch, const Stamp* vetted) noexcept nogil:
    """Take the file as it was found to be right, unless it has changed again."""
    pthread_mutex_lock(&registry)
    cdef bint apart = watch.overlaid and watch.state == WATCHED and differs_from_file(watch)
    cdef bint same = has_stamp(watch.file.number, vetted) and not watch.ruined
    if same and apart:
        leave_file(watch, -1)  # with its old stamp, which names the bytes that it has
    elif same:
        watch.stamp, watch.events = vetted[0], 0
    pthread_mutex_unlock(&registry)
    return same


cdef bint differs_from_file(Watch* watch) noexcept nogil:
    """On overlayfs, a write to a file of the image goes to a copy. Descriptors then show that, and mappings do not."""
    cdef char block[1 << 14]
    cdef size_t at = 0, size
    while at < watch.span:
        size = min(sizeof(block), watch.span - at)
        if not read_fully(watch.file.number, block, size, watch.offset + at):
            return False
        if memcmp(block, watch.start + at, size):
            return True
        at += size
    return False


cdef void before_fork() noexcept nogil:
    cdef Stamp seen
    pthread_mutex_lock(&registry)
    read_notes()
    cdef Watch* watch = watches
    while watch:
        if watch.state == LEASED and watch.local:
            regain(watch)
            read_stamp(watch.file.number, &seen)
            answer_break(watch)
            if watch.state == LEASED and seen.size:
                watch.stamp = seen
        watch = watch.next


cdef void after_fork() noexcept nogil:
    pthread_mutex_unlock(&registry)


cdef void after_fork_in_child() noexcept nogil:
    """A lease and its signal belong to the parent, which may exit first, so the child takes its own."""
    global keeper, keeper_woke
    cdef int code = errno
    close_opening(&notes)
    keeper = keeper_woke = in_memory.folder[0] = 0
    cdef Watch* watch = watches
    while watch:
        if watch.state in (LEASED, WATCHED):
            watch.state, watch.note = WATCHED, -1
            if number_of(watch.file) < 0:
                regain(watch)
            else:
                watch.may_lease = watch.may_lease and reopen(watch.file)
                try_lease(watch)
                start_notes(watch)
        watch = watch.next
    pthread_mutex_unlock(&registry)
    set_errno(code)


pthread_atfork(<void*>before_fork, <void*>after_fork, after_fork_in_child)
