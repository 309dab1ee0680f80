# The table in which a host remembers what has passed its checksums. `checks.py` says what goes in it.
#
# It is one file for each user, HOME/mmrt-passed-UID: rows of digests, each from its newest to its oldest. It is read
# and written without a lock, as a race can only lose a pass, and is believed only if nobody else can have written it.
# Uses descriptor.pxi: PATH_SIZE, number_of; homes.pxi: list_homes, name_home, find_home; entries.pxi: VERSION_SIZE,
#   digest_of; watch.pxi: Stamp, Watch, read_stamp, outwait_tick; preserve.pxi: name_version; allocation.pxi:
#   Allocation; file_allocation.pxi: describe_source, open_regular, MMapAllocation; residency.pxi: shared_mapping.

from posix.unistd cimport pwrite

ALL_PASSED = b"all"  # the label that stands for every byte

cdef enum:
    DIGEST_SIZE = 16
    ROW_SIZE = 16 * DIGEST_SIZE
    ROWS = 4096  # so the table never passes 1 MiB

cdef dict known_tables = {}  # as formatting the paths would take a third of a look-up
cdef bytes known_boot = None
cdef bytes last_found = None  # the homes, a version and a label, so that opening a file again reads no table


cdef list table_paths(unsigned user):
    """Return each home, and the path of the user's table in it."""
    cdef char folder[PATH_SIZE]
    cdef bytes homes = list_homes()
    cdef list paths = known_tables.get((homes, user))
    if paths is None:
        paths = []
        for home in homes.split(b"\0")[:-1]:
            name_home(home, folder)
            paths.append((home, <bytes>folder + b"/mmrt-passed-%d" % user))
        known_tables.clear()
        known_tables[homes, user] = paths
    return paths


cdef int open_passes(bint create) except -2:
    """Return a descriptor on the table in the first home that has one or can be given one, or -1."""
    cdef char folder[PATH_SIZE]
    cdef struct_stat status
    cdef const char* home
    cdef const char* path
    cdef int fd, flags = O_RDWR | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC
    cdef unsigned user = geteuid()
    cdef list paths = table_paths(user)
    for pair in paths:
        home, path = <bytes>pair[0], <bytes>pair[1]
        with nogil:
            fd = c_open(path, flags)
            if fd < 0 and create and find_home(home, folder, True):
                fd = c_open(path, flags | O_CREAT, 0o600)
        if fd >= 0:
            if not fstat(fd, &status) and S_ISREG(status.st_mode) and status.st_nlink == 1:
                if status.st_uid == user and not status.st_mode & 0o77:
                    return fd
            close(fd)
    return -1


cdef inline off_t row_of(Digest digest) noexcept nogil:
    return <uint64_t>digest % ROWS * ROW_SIZE


cdef char* find_pass(int table, Digest digest, char* row) noexcept nogil:
    """Read the row that `digest` belongs in, and return where it is in that row, or NULL."""
    cdef int slot
    memset(row, 0, ROW_SIZE)
    if pread(table, row, ROW_SIZE, row_of(digest)) > 0:
        for slot in range(ROW_SIZE // DIGEST_SIZE):
            if not memcmp(row + slot * DIGEST_SIZE, &digest, DIGEST_SIZE):
                return row + slot * DIGEST_SIZE
    return NULL


cdef bint shows_changes(int fd, const Stamp* stamp) noexcept nogil:
    """Say whether any write from now on will move the file's time of change, which no user can put back."""
    if stamp.changed % 1_000_000_000 == 0 or lacks_change_times(file_system(fd)):  # it keeps whole seconds, or none
        return False
    if stamp.changed == coarse_wall_ns():  # a later time is from a kernel that tells writes apart within a tick
        outwait_tick(stamp.changed)
    return True


cdef bytes this_boot():
    """Return the version of no file, which still differs from host to host and from boot to boot."""
    global known_boot
    cdef char version[VERSION_SIZE]
    cdef Stamp nothing
    if known_boot is None:
        memset(&nothing, 0, sizeof(nothing))
        name_version(version, &nothing, 0, 0)
        known_boot = <bytes>version
    return known_boot


cdef bytes version_of(const Stamp* stamp, int64_t offset, int64_t nbytes):
    cdef int64_t version[7]
    version[:] = [stamp.device, stamp.inode, stamp.size, stamp.modified, stamp.changed, offset, nbytes]
    return (<char*>version)[:sizeof(version)]


@cython.final
cdef class Passes:
    """What the host remembers of these very bytes of `files`: a set of labels. It is empty unless all are mapped.

    A write, a rename or a chmod moves a file's time of change, and so makes it another file. So does a new boot, which
    a file that was never synced may not survive whole.
    """

    cdef object files
    cdef bytes version

    def __cinit__(self, files):
        cdef bytes version = this_boot()
        cdef Allocation file
        cdef MMapAllocation mapping
        for file in files:
            mapping = shared_mapping(file)
            if mapping is None or not mapping.watch:
                return
            version += version_of(&mapping.watch.stamp, mapping.offset + (file.data - mapping.data), file.nbytes)
        self.files, self.version = files, version

    @staticmethod
    def of_path(path):
        """Return those of a whole file that is not mapped, or None if none should be remembered for it."""
        cdef Py_ssize_t size
        cdef int64_t modified
        cdef Stamp stamp
        cdef bint is_telling
        cdef int fd = open_regular(path, describe_source(path), &size, &modified)
        with nogil:
            is_telling = read_stamp(fd, &stamp) and shows_changes(fd, &stamp)
            close(fd)
        if not is_telling:
            return None
        cdef Passes passes = Passes(())
        passes.version += version_of(&stamp, 0, stamp.size)
        return passes

    def can_grow(self):
        """Say whether a check that starts now may be remembered."""
        cdef Watch* watch
        cdef bint is_telling
        if self.version is None:
            return False
        for file in self.files:
            watch = shared_mapping(file).watch
            if watch.state == WATCHED and watch.may_lease and watch.local:
                return False  # a writer has it open, and may be writing through a mapping, which moves no time
            with nogil:
                is_telling = shows_changes(number_of(watch.file), &watch.stamp)
            if not is_telling:
                return False
        if (table := open_passes(True)) < 0:
            return False
        close(table)
        return True

    def __contains__(self, bytes label not None):
        global last_found
        cdef char row[ROW_SIZE]
        cdef bint found
        if self.version is None:
            return False
        cdef bytes wanted = list_homes() + self.version + label
        if wanted == last_found:
            return True
        cdef Digest digest = self.digest(label)
        cdef int table = open_passes(False)
        if table < 0:
            return False
        with nogil:
            found = find_pass(table, digest, row) != NULL
            close(table)
        if found:
            last_found = wanted
        return found

    def add(self, bytes label not None):
        """On a full disk this does nothing."""
        self.set(label, True)

    def discard(self, bytes label not None):
        global last_found
        last_found = None
        self.set(label, False)

    cdef Digest digest(self, bytes label) except? 0:
        cdef bytes text = self.version + label
        return digest_of(text, len(text))

    cdef set(self, bytes label, bint is_present):
        cdef char rows[DIGEST_SIZE + ROW_SIZE]  # a row, and room for a newer digest before it
        cdef char* row = rows + DIGEST_SIZE
        cdef char* found
        if self.version is None:
            return
        cdef Digest digest = self.digest(label)
        cdef int table = open_passes(is_present)
        if table < 0:
            return
        with nogil:
            found = find_pass(table, digest, row)
            if is_present and not found:
                memcpy(rows, &digest, DIGEST_SIZE)
                pwrite(table, rows, ROW_SIZE, row_of(digest))
            elif found and not is_present:
                memset(found, 0, DIGEST_SIZE)
                pwrite(table, row, ROW_SIZE, row_of(digest))
            close(table)
