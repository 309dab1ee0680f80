# The system calls behind the guard. Away from Linux there are no leases and no notes, and a change is only noticed.

from libc.stdint cimport int64_t, uint32_t
from posix.stat cimport struct_stat
from posix.types cimport off_t

from mmrt._system cimport pthread_t

cdef extern from "<fcntl.h>" nogil:
    enum: O_DIRECTORY, O_NOFOLLOW
    int openat(int, const char*, int, ...)

cdef extern from "<sys/file.h>" nogil:
    enum: LOCK_EX, LOCK_UN
    int flock(int, int)

cdef extern from "<unistd.h>" nogil:
    int unlinkat(int, const char*, int)

cdef extern from * nogil:
    """
    #include <errno.h>
    #include <fcntl.h>
    #include <pthread.h>
    #include <signal.h>
    #include <sys/mman.h>
    #include <time.h>
    #include <unistd.h>

    #define MMRT_NS(time) ((time).tv_sec * 1000000000LL + (time).tv_nsec)
    #define mmrt_set_errno(code) (errno = (code))
    static inline long long mmrt_clock(clockid_t clock) {
        struct timespec now;
        clock_gettime(clock, &now);
        return MMRT_NS(now);
    }

    #ifdef __linux__
    #include <sys/inotify.h>
    #include <sys/sendfile.h>
    #include <sys/vfs.h>

    #define mmrt_coarse_ns() mmrt_clock(CLOCK_MONOTONIC_COARSE)
    #define mmrt_coarse_wall_ns() mmrt_clock(CLOCK_REALTIME_COARSE)
    #define mmrt_modified_ns(status) MMRT_NS((status)->st_mtim)
    #define mmrt_changed_ns(status) MMRT_NS((status)->st_ctim)
    #define mmrt_replace_descriptor(from, to) dup3(from, to, O_CLOEXEC)
    #define mmrt_send_file sendfile
    #define mmrt_move_mapping(from, size, to) (mremap(from, size, size, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED)

    #define mmrt_holds_lease(fd) (fcntl(fd, F_GETLEASE) == F_RDLCK)
    #define mmrt_release_lease(fd) (fcntl(fd, F_SETLEASE, F_UNLCK) == 0)
    #define mmrt_could_lease(fd) (mmrt_release_lease(fd) || errno == EAGAIN)
    static inline int mmrt_take_lease(int fd, int thread) {
        struct f_owner_ex owner = {F_OWNER_TID, thread};
        return !fcntl(fd, F_SETSIG, SIGURG) && !fcntl(fd, F_SETOWN_EX, &owner) && !fcntl(fd, F_SETLEASE, F_RDLCK);
    }
    /* The id of a thread's CPU clock is made from its own, which spares waiting for the thread to start and tell it. */
    static inline int mmrt_adopt_thread(pthread_t thread, const char *name) {
        clockid_t clock;
        int id = pthread_getcpuclockid(thread, &clock) ? 0 : ~(clock >> 3);
        pthread_setname_np(thread, name);
        pthread_detach(thread);
        return id;
    }

    static inline unsigned mmrt_file_system(int fd) {
        struct statfs status;
        return fstatfs(fd, &status) ? 0 : (unsigned)status.f_type;
    }
    #define mmrt_is_in_memory(fd) (mmrt_file_system(fd) == 0x01021994)
    static inline int mmrt_is_local(int fd) {
        switch (mmrt_file_system(fd)) { /* ext, XFS, Btrfs, tmpfs, overlay, F2FS, ZFS, bcachefs, SquashFS and EROFS */
        case 0xEF53: case 0x58465342: case 0x9123683E: case 0x01021994: case 0x794C7630:
        case 0xF2F52010: case 0x2FC12FC1: case 0xCA451A4E: case 0x73717368: case 0xE0F5E1E2: return 1;
        default: return 0;
        }
    }

    typedef struct { int wd; uint32_t mask, cookie, len; } mmrt_note;
    #define MMRT_NOTED_WRITE (IN_MODIFY | IN_CLOSE_WRITE)
    #define mmrt_open_notes() inotify_init1(IN_NONBLOCK | IN_CLOEXEC)
    #define mmrt_add_note(notes, path) inotify_add_watch(notes, path, MMRT_NOTED_WRITE | IN_ATTRIB | IN_MOVE_SELF)
    #define mmrt_remove_note inotify_rm_watch
    #else
    #define mmrt_coarse_ns() mmrt_clock(CLOCK_MONOTONIC)
    #define mmrt_coarse_wall_ns() mmrt_clock(CLOCK_REALTIME)
    #ifdef __APPLE__
    #define st_mtim st_mtimespec
    #define st_ctim st_ctimespec
    #endif
    #define mmrt_modified_ns(status) MMRT_NS((status)->st_mtim)
    #define mmrt_changed_ns(status) MMRT_NS((status)->st_ctim)
    #define mmrt_replace_descriptor(from, to) (dup2(from, to), fcntl(to, F_SETFD, FD_CLOEXEC))
    #define mmrt_send_file(...) -1
    #define mmrt_move_mapping(...) 0
    #define mmrt_holds_lease(fd) 0
    #define mmrt_release_lease(fd) 0
    #define mmrt_could_lease(fd) (errno = ENOSYS, 0)
    #define mmrt_take_lease(fd, thread) 0
    #define mmrt_adopt_thread(thread, name) 0
    #define mmrt_is_in_memory(fd) 0
    #define mmrt_is_local(fd) 0
    typedef struct { int wd; uint32_t mask; } mmrt_note;
    #define MMRT_NOTED_WRITE 2
    #define mmrt_open_notes() -1
    #define mmrt_add_note(notes, path) -1
    #define mmrt_remove_note(notes, note) 0
    #endif
    """
    enum:
        LEASE_SIGNAL "SIGURG"  # harmless, should it ever reach another thread
        NOTED_WRITE "MMRT_NOTED_WRITE"
    ctypedef struct Note "mmrt_note":
        int wd
        uint32_t mask
    void set_errno "mmrt_set_errno"(int code)
    int64_t coarse_ns "mmrt_coarse_ns"()
    int64_t coarse_wall_ns "mmrt_coarse_wall_ns"()
    int64_t modified_ns "mmrt_modified_ns"(struct_stat* status)
    int64_t changed_ns "mmrt_changed_ns"(struct_stat* status)
    void replace_descriptor "(void)mmrt_replace_descriptor"(int source, int target)
    Py_ssize_t send_file "mmrt_send_file"(int target, int source, off_t* offset, size_t size)
    bint move_mapping "mmrt_move_mapping"(void* source, size_t size, void* target)
    bint holds_lease "mmrt_holds_lease"(int fd)
    bint release_lease "mmrt_release_lease"(int fd)
    bint could_lease "mmrt_could_lease"(int fd)
    bint take_lease "mmrt_take_lease"(int fd, int thread)
    int adopt_thread "mmrt_adopt_thread"(pthread_t thread, const char* name)
    bint is_in_memory "mmrt_is_in_memory"(int fd)
    bint is_local "mmrt_is_local"(int fd)
    int open_notes "mmrt_open_notes"()
    int add_note "mmrt_add_note"(int notes, const char* path)
    void remove_note "(void)mmrt_remove_note"(int notes, int note)

cdef extern from "<signal.h>" nogil:
    enum: SA_NODEFER, SA_ONSTACK, SA_RESTART, SA_SIGINFO
    ctypedef struct siginfo_t:
        int si_code
        void* si_addr
    ctypedef void (*Handler)(int) noexcept nogil
    Handler SIG_DFL, SIG_IGN
    ctypedef struct sigaction_t "struct sigaction":
        Handler sa_handler
        void (*sa_sigaction)(int, siginfo_t*, void*) noexcept nogil
        int sa_flags
    int sigaction(int, const sigaction_t*, sigaction_t*)
    Handler set_handler "signal"(int, Handler)
    int raise_signal "raise"(int)
