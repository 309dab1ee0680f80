# The table in which a host remembers what has passed its checksums. `checks.py` says what goes in it.
# Uses _entries.pxi, _watch.pxi, _preserve.pxi and _file_allocation.pxi.
#
# It is one file for each user, HOME/mmrt-passed-UID: rows of digests, each from its newest to its oldest. It is read and
# written without a lock, as a race can only lose a pass, and it is believed only if nobody else can have written it.

from posix.unistd cimport pwrite

cdef enum:
    DIGEST_SIZE = 16
    ROW_SIZE = 16 * DIGEST_SIZE
    ROWS = 4096  # so the table never passes 1 MiB


cdef int open_passes(const char* home, bint create) noexcept nogil:
    """Return a descriptor on the table in the first of these homes that has one or can be given one, or -1."""
    cdef char folder[PATH_SIZE]
    cdef char path[PATH_SIZE + 32]
    cdef struct_stat status
    cdef int fd, flags = O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC
    cdef unsigned user = geteuid()
    while home[0]:
        name_home(home, folder)
        snprintf(path, sizeof(path), "%s/mmrt-passed-%u", folder, user)
        fd = c_open(path, flags)
        if fd < 0 and create and find_home(home, folder, True):
            fd = c_open(path, flags | O_CREAT, 0o600)
        if fd >= 0:
            if not fstat(fd, &status) and S_ISREG(status.st_mode) and status.st_nlink == 1:
                if status.st_uid == user and not status.st_mode & 0o77:
                    return fd
            close(fd)
        home = next_home(home)
    return -1


cdef inline off_t row_of(const char* digest) noexcept nogil:
    return (<uint8_t>digest[0] << 8 | <uint8_t>digest[1]) % ROWS * ROW_SIZE


cdef char* find_pass(int table, const char* digest, char* row) noexcept nogil:
    """Read the row that `digest` belongs in, and return where it is in that row, or NULL."""
    cdef int slot
    memset(row, 0, ROW_SIZE)
    if pread(table, row, ROW_SIZE, row_of(digest)) > 0:
        for slot in range(ROW_SIZE // DIGEST_SIZE):
            if not memcmp(row + slot * DIGEST_SIZE, digest, DIGEST_SIZE):
                return row + slot * DIGEST_SIZE
    return NULL


cdef const char* as_digest(bytes digest) except NULL:
    if len(digest) != DIGEST_SIZE:
        raise InvalidArgumentError(f"a digest has {DIGEST_SIZE} bytes, not {len(digest)}")
    return digest


def has_pass(bytes digest not None):
    cdef char row[ROW_SIZE]
    cdef bytes homes = list_homes()
    cdef const char* first = homes
    cdef const char* wanted = as_digest(digest)
    cdef bint found = False
    with nogil:
        table = open_passes(first, False)
        if table >= 0:
            found = find_pass(table, wanted, row) != NULL
            close(table)
    return found


def set_pass(bytes digest not None, bint passed):
    """Remember a pass, or forget one. Say whether the table now agrees, which on a full disk it may not."""
    cdef char row[DIGEST_SIZE + ROW_SIZE]  # with room for a newer one before it
    cdef bytes homes = list_homes()
    cdef const char* first = homes
    cdef const char* given = as_digest(digest)
    cdef char* found
    cdef bint agrees = not passed
    with nogil:
        table = open_passes(first, passed)
        if table >= 0:
            found = find_pass(table, given, row + DIGEST_SIZE)
            if passed and not found:
                memcpy(row, given, DIGEST_SIZE)
                agrees = pwrite(table, row, ROW_SIZE, row_of(given)) == ROW_SIZE
            elif found and not passed:
                memset(found, 0, DIGEST_SIZE)
                agrees = pwrite(table, row + DIGEST_SIZE, ROW_SIZE, row_of(given)) == ROW_SIZE
            else:
                agrees = True
            close(table)
    return agrees


cdef bint shows_changes(int fd, const Stamp* stamp) noexcept nogil:
    """Say whether any write from now on will move the file's time of change, which no user can put back."""
    if stamp.changed % 1_000_000_000 == 0 or lacks_change_times(file_system(fd)):  # it keeps whole seconds, or none
        return False
    if stamp.changed == coarse_wall_ns():  # a later time than this is from a kernel that tells writes apart within a tick
        outwait_tick(stamp.changed)
    return True


cdef Watch* shared_watch(Allocation part):
    cdef MMapAllocation mapping = shared_mapping(part)
    return mapping.watch if mapping is not None else NULL


def mapped_version(files):
    """Return a name for these very bytes of these files until the next boot, or None unless all are mapped."""
    cdef char version[VERSION_SIZE]
    cdef bytes versions = b""
    cdef Allocation file
    cdef Watch* watch
    for file in files:
        if (watch := shared_watch(file)) == NULL:
            return None
        name_version(version, &watch.stamp, watch.offset + (file.data - watch.start), file.nbytes)
        versions += <bytes>version + b" "
    return versions


def written_version(path):
    """Return what `mapped_version` would for this whole file, or None if no pass should be remembered for it."""
    cdef char version[VERSION_SIZE]
    cdef Py_ssize_t size
    cdef int64_t modified
    cdef Stamp stamp
    cdef bint is_telling
    cdef int fd = open_regular(path, describe_source(path), &size, &modified)
    with nogil:
        is_telling = read_stamp(fd, &stamp) and shows_changes(fd, &stamp)
        close(fd)
    name_version(version, &stamp, 0, stamp.size)
    return <bytes>version + b" " if is_telling else None


def can_remember(files):
    """Say whether a check of these files that starts now could be remembered."""
    cdef bytes homes = list_homes()
    cdef const char* first = homes
    cdef Watch* watch
    cdef bint is_telling
    for file in files:
        if (watch := shared_watch(file)) == NULL:
            return False
        if watch.state == WATCHED and watch.may_lease and watch.local:
            return False  # a writer has it open, and may be writing through a mapping, which moves no time
        with nogil:
            is_telling = shows_changes(number_of(watch.file), &watch.stamp)
        if not is_telling:
            return False
    with nogil:
        table = open_passes(first, True)
        if table >= 0:
            close(table)
    return table >= 0
