# The folders in which the host's copies may lie. A list of them is a run of strings that ends with an empty one, and
# each is a kind's character and then a path. None of this needs the GIL, as the guard's thread makes copies too.
# Uses descriptor.pxi: PATH_SIZE.

from libc.errno cimport EACCES, EEXIST, ENOENT
from libc.string cimport strlen
from posix.stat cimport lstat, mkdir, stat

cdef extern from "<sys/statvfs.h>" nogil:
    cdef struct disk_status "statvfs":
        unsigned long f_frsize, f_blocks, f_bavail, f_flag
    enum: ST_RDONLY
    int statvfs(const char*, disk_status*)
    int fstatvfs(int, disk_status*)

cdef enum:
    HOME_SIZE = PATH_SIZE - 128  # which leaves room for an entry's name
    LEFT_FREE = 256 << 20  # bytes of a disk, or a twentieth of a small one, that a copy leaves to other programs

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
