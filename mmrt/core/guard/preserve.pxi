# Moving a mapping to the host's copy of its file, at the same address. The keeper thread does that while the kernel
# makes a writer wait. It never takes the GIL, so the writer may be this very process.
# All but `keep` and `copy_file` is called with the registry locked.
# Uses descriptor.pxi: PATH_SIZE, number_of, close_opening and more; folder_locks.pxi: FolderLock, try_lock, unlock,
#   sweep; entries.pxi: VERSION_SIZE, Outcome, Order and more; watch.pxi: CONFIRM_EVERY_NS, Stamp, Watch and more;
#   faults.pxi: catch_faults.

cdef enum:
    COPY_STEP = 16 << 20
    TIMED_AFTER_NS = 1_000_000_000  # how long a copy runs before its speed is believed
    RAM_SHARE = 4                   # a copy in memory may take a quarter of the machine's

ctypedef struct Copying:
    int fd
    Stamp stamp
    int64_t start, end
    int64_t deadline  # by the coarse clock, or 0

cdef int keeper = 0  # its thread's id
cdef int64_t keeper_woke = 0  # no writer that it has yet to answer came much before this. It is 0 while it sleeps
cdef FolderLock in_memory  # the entry of the last copy that it put in memory, if that still has its name


cdef bint start_keeper() noexcept nogil:
    global keeper
    cdef pthread_t thread
    if not keeper and not start_thread(&thread, keep, NULL):
        keeper = adopt_thread(thread, "mmrt-guard")
    return keeper != 0


cdef void* keep(void* unused) noexcept nogil:
    # The signal is sent to this thread alone and is only waited for, so no handler of the host's is touched. Nothing
    # tells it that the host has closed a descriptor, and so ended a lease, so it also looks now and then.
    global keeper_woke
    cdef Watch* watch
    cdef bint signalled
    while True:
        if not (signalled := await_lease_signal(0)):
            keeper_woke = 0
            signalled = await_lease_signal(CONFIRM_EVERY_NS)
            keeper_woke = coarse_ns()
        pthread_mutex_lock(&registry)
        if not signalled:
            unname_copy_in_memory()
        watch = watches
        while watch:
            answer_break(watch)
            watch = watch.next
        pthread_mutex_unlock(&registry)


cdef void answer_break(Watch* watch) noexcept nogil:
    if watch.state != LEASED:
        return
    regain(watch)
    if watch.state != LEASED or holds_lease(watch.file.number):
        return
    cdef Stamp before = watch.stamp, seen
    cdef int original = fcntl(watch.file.number, F_DUPFD_CLOEXEC, 0)
    read_stamp(original, &seen)
    cdef int copy = copy_in_time(watch, original, &seen) if original >= 0 else -1
    if original < 0 or not move_to(watch, copy, original):
        catch_faults(SIGBUS, True)
        atomic_store(&watch.state, WATCHED, ORDERED)
        start_notes(watch)
        if not release_lease(watch.file.number):
            reopen(watch.file)
    # A lease that is still there has kept every writer out. One that ran out while we were stopped has not.
    elif watch.local and lease_remains(original) or has_stamp(original, &before):
        move_twins(watch, copy, original)
        leave_file(watch, copy)
    else:
        watch.ruined, watch.may_lease = True, False
        atomic_store(&watch.state, WATCHED, RELEASE)
    if original >= 0:
        release_lease(original)  # a process that has given up its privileges can end it only by closing
        close(original)
    if copy >= 0:
        close(copy)


cdef bint lease_remains(int fd) noexcept nogil:
    """`holds_lease` cannot tell one that a writer waits for from one that has run out."""
    cdef char text[1024]
    read_text(open_facts(fd), text, sizeof(text))
    return strstr(text, "LEASE") != NULL


cdef void read_text(int fd, char* text, size_t size) noexcept nogil:
    """Read a short file, which is empty if `fd` is -1, and close it."""
    text[0] = 0
    if fd >= 0:
        text[max(read(fd, text, size - 1), 0)] = 0
        close(fd)


cdef int64_t lease_break_ns() noexcept nogil:
    """Return how long the kernel makes a writer wait."""
    cdef char text[32]
    read_text(open_lease_break_time(), text, sizeof(text))
    return <int64_t>(atoi(text) if atoi(text) > 0 else 45) * 1_000_000_000


cdef void unname_copy_in_memory() noexcept nogil:
    """The other workers have mapped it by now, and with no name its memory goes back with the last of them."""
    if in_memory.folder[0] and try_lock(&in_memory, "", True):
        sweep(in_memory.folder, "")
        unlock(&in_memory)
    in_memory.folder[0] = 0


cdef void finish_copying() noexcept nogil:
    pthread_mutex_lock(&registry)
    unname_copy_in_memory()
    pthread_mutex_unlock(&registry)


atexit(finish_copying)


cdef bint fits_in_memory(size_t size) noexcept nogil:
    return size <= <size_t>sysconf(PHYSICAL_PAGES) * sysconf(_SC_PAGESIZE) // RAM_SHARE


cdef char boot[24]


cdef void name_version(char* version, const Stamp* stamp, int64_t offset, size_t span) noexcept nogil:
    """Name these bytes of a file until the next boot, which a copy that was never synced may not survive whole."""
    cdef char found[14]
    if not boot[0]:
        read_text(open_boot_id(), found, sizeof(found))
        if not found[0]:  # the time of the boot, in tens of seconds
            snprintf(found, sizeof(found), "%llx", <long long>((coarse_wall_ns() - coarse_ns()) // 1_000_000_000 // 10))
        memcpy(boot + 1, found + 1, sizeof(found) - 1)
        boot[0] = found[0]
    snprintf(
        version, VERSION_SIZE, "%llx-%llx-%llx-%llx-%llx-%llx-%llx-%s", <long long>stamp.device, <long long>stamp.inode,
        <long long>stamp.size, <long long>stamp.modified, <long long>stamp.changed, <long long>offset, <long long>span,
        boot,
    )


cdef Copying plan_copying(Watch* watch, int fd, const Stamp* stamp, int64_t deadline) noexcept nogil:
    cdef Copying copying
    copying.fd, copying.deadline = fd, deadline
    copying.start, copying.end = watch.offset, watch.offset + watch.span
    copying.stamp = stamp[0]
    return copying


cdef int copy_in_time(Watch* watch, int fd, const Stamp* stamp) noexcept nogil:
    """Return a descriptor on a file that has the mapping's bytes at the same offset, or -1.

    A disk that would take more than two thirds of the writer's wait is given up for a home in memory.
    """
    cdef char source[PATH_SIZE]
    cdef char version[VERSION_SIZE]
    cdef int64_t began = keeper_woke or coarse_ns(), patience = lease_break_ns()
    cdef Copying copying = plan_copying(watch, fd, stamp, began + patience)
    cdef Order order
    source[max(path_of(fd, source, sizeof(source) - 1), 0)] = 0
    name_version(version, stamp, watch.offset, watch.span)
    order.homes, order.purpose, order.source, order.version = watch.homes, "snapshot", source, version
    order.part, order.size, order.in_memory_only, order.context = watch.offset, watch.span, False, &copying
    order.fill, order.may_wait, order.make_room = fill_in_time, is_in_time, NULL
    if fits_in_memory(watch.span):
        copying.deadline = began + patience * 2 // 3
    cdef int copy = obtain_copy(&order)
    if copy < 0 and fits_in_memory(watch.span):
        order.in_memory_only, copying.deadline = True, began + patience
        copy = obtain_copy(&order)
    if order.made and is_in_memory(file_system(copy)) and strcmp(in_memory.folder, order.folder):
        unname_copy_in_memory()
        memcpy(in_memory.folder, order.folder, PATH_SIZE)
    if order.made:
        announce_later(&order)
    return copy


cdef bint is_in_time(Order* order) noexcept nogil:
    return coarse_ns() < (<Copying*>order.context).deadline


cdef Outcome fill_in_time(Order* order, const char* path) noexcept nogil:
    return copy_file(<Copying*>order.context, order, path)


cdef Outcome copy_file(Copying* copying, Order* order, const char* path) noexcept nogil:
    """Create `path` with the bytes that `copying` names. It gives up if the file changes meanwhile."""
    cdef int copy = c_open(path, O_RDWR | O_CREAT | O_NOFOLLOW | O_CLOEXEC, 0o600)
    if copy < 0:
        return NOT_HERE
    cdef Outcome outcome = DONE
    if is_in_memory(file_system(copy)):
        outcome = read_into_file(copying, copy)
    elif not reflink(copy, copying.fd):
        outcome = send_to_file(copying, order, copy)
    if close(copy):
        outcome = NOT_HERE
    if has_stamp(copying.fd, &copying.stamp) or is_local(file_system(copying.fd)) and lease_remains(copying.fd):
        return outcome
    return GIVEN_UP


cdef Outcome send_to_file(Copying* copying, Order* order, int copy) noexcept nogil:
    cdef off_t done = copying.start
    cdef int64_t began = coarse_ns(), spent
    cdef double share
    if lseek(copy, done, SEEK_SET) != done:
        return NOT_HERE
    while done < copying.end:
        if not order.may_wait(order):
            return GIVEN_UP
        if send_file(copy, copying.fd, &done, min(copying.end - done, <off_t>COPY_STEP)) <= 0:
            return NOT_HERE
        spent, share = coarse_ns() - began, <double>(done - copying.start) / (copying.end - copying.start)
        if copying.deadline and share < 1 and spent > TIMED_AFTER_NS and began + spent / share > copying.deadline:
            return GIVEN_UP
    return DONE


cdef Outcome read_into_file(Copying* copying, int copy) noexcept nogil:
    """Fill a file that lies in memory. Its pages are set aside first, as a fault could not report a lack of them."""
    cdef size_t span = copying.end - copying.start
    if not fits_in_memory(span) or not set_aside(copy, copying.start, span):
        return NOT_HERE
    cdef char* pages = <char*>mmap(NULL, span, PROT_READ | PROT_WRITE, MAP_SHARED, copy, copying.start)
    if pages == <char*>MAP_FAILED:
        return NOT_HERE
    cdef bint whole = read_fully(copying.fd, pages, span, copying.start)
    munmap(pages, span)
    return DONE if whole else NOT_HERE


cdef bint read_fully(int fd, char* target, size_t size, int64_t offset) noexcept nogil:
    cdef size_t done = 0
    cdef Py_ssize_t count
    while done < size:
        count = pread(fd, target + done, min(size - done, <size_t>COPY_STEP), offset + done)
        if count == 0 or count < 0 and errno != EINTR:
            return False
        done += max(count, 0)
    return True


cdef void* map_copy(Watch* watch, int copy, void* address) noexcept nogil:
    """Map `copy` as the watch's file is mapped, at `address` unless that is NULL."""
    cdef int access = PROT_READ | PROT_WRITE if watch.private else PROT_READ
    cdef int kind = (MAP_PRIVATE | UNRESERVED if watch.private else MAP_SHARED) | (MAP_FIXED if address else 0)
    cdef void* mapping = mmap(address, watch.span, access, kind, copy, watch.offset)
    if mapping != MAP_FAILED and watch.huge_pages:
        prefer_huge_pages(mapping, watch.span)
    return mapping


cdef char* map_replacement(Watch* watch, int copy, int original) noexcept nogil:
    """Return new pages with the same bytes, or NULL.

    With no copy, views that nothing else would protect get memory of this process's own, read from `original`.
    """
    cdef int sharing = MAP_PRIVATE | UNRESERVED if watch.private else MAP_SHARED
    cdef int access = PROT_READ | PROT_WRITE if watch.private else PROT_READ
    cdef void* fresh = MAP_FAILED
    if copy >= 0:
        fresh = map_copy(watch, copy, NULL)
    elif watch.exposed and fits_in_memory(watch.span):
        fresh = mmap(NULL, watch.span, PROT_READ | PROT_WRITE, sharing | MAP_ANONYMOUS, -1, 0)
        if fresh != MAP_FAILED:
            if not read_fully(original, <char*>fresh, watch.span, watch.offset) or mprotect(fresh, watch.span, access):
                munmap(fresh, watch.span)
                return NULL
    return NULL if fresh == MAP_FAILED else <char*>fresh


cdef bint move_to(Watch* watch, int copy, int original) noexcept nogil:
    """Put the same bytes of `copy` at the mapping's address, in one step."""
    cdef char* fresh = map_replacement(watch, copy, original)
    if not fresh:
        return False
    if watch.private:
        hold_writers(watch)
        copy_differing_pages(fresh, watch.start, watch.span)  # as truncation discards even the pages that were written
    cdef bint moved = move_mapping(fresh, watch.span, watch.start)
    if not moved:  # which only Linux can do
        moved = copy >= 0 and map_copy(watch, copy, watch.start) != MAP_FAILED
        if moved and watch.private:
            copy_differing_pages(watch.start, fresh, watch.span)
        munmap(fresh, watch.span)
    if watch.private:
        mprotect(watch.start, watch.span, PROT_READ | PROT_WRITE)
        atomic_store(&watch.moved, coarse_ns(), ORDERED)
    return moved


cdef void hold_writers(Watch* watch) noexcept nogil:
    """Make whoever writes to the mapping wait in the fault handler, until `moved` is a time."""
    catch_faults(SIGSEGV, True)
    catch_faults(SIGBUS, True)
    atomic_store(&watch.moved, 1, ORDERED)
    mprotect(watch.start, watch.span, PROT_READ)


cdef void copy_differing_pages(char* target, const char* source, size_t span) noexcept nogil:
    cdef size_t page = sysconf(_SC_PAGESIZE), at = 0, size
    while at < span:
        size = min(page, span - at)
        if memcmp(target + at, source + at, size):
            memcpy(target + at, source + at, size)
        at += page


cdef void move_twins(Watch* watch, int copy, int original) noexcept nogil:
    """Move the copy-on-write mappings that were made from this one and have no lease, as its guard speaks for them.

    If one cannot follow, calls on either are refused from then on.
    """
    cdef Watch* twin = watches
    while twin:
        if twin.state == WATCHED and twin.twin_of == watch:
            if move_to(twin, copy, original):
                leave_file(twin, copy)
            else:
                watch.ruined = True
        twin = twin.next


cdef void leave_file(Watch* watch, int copy) noexcept nogil:
    """Note that the mapping no longer depends on its file. Its descriptor follows it to `copy`, unless that is -1."""
    if copy >= 0 and number_of(watch.file) >= 0:
        replace_opening(watch.file, copy)
    else:
        close_opening(watch.file)
    atomic_store(&watch.state, WATCHED if watch.ruined else PRESERVED, RELEASE)
