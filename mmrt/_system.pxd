# System calls that Cython does not declare. No other native code knows which system it is built for: each call that
# only Linux has is here, and elsewhere does nothing or fails. -DMMRT_POSIX_ONLY builds that side on Linux too.

from libc.stdint cimport int64_t, uint32_t, uint64_t
from posix.signal cimport SIG_SETMASK, sigdelset, sigfillset, sigset_t
from posix.stat cimport struct_stat
from posix.types cimport off_t

cdef extern from "<fcntl.h>" nogil:
    enum: O_CLOEXEC, F_DUPFD_CLOEXEC

cdef extern from "<pthread.h>" nogil:
    ctypedef struct pthread_t:
        pass
    ctypedef struct pthread_mutex_t:
        pass
    ctypedef struct pthread_cond_t:
        pass
    int pthread_create(pthread_t*, void*, void* (*)(void*) noexcept nogil, void*)
    int pthread_join(pthread_t, void**)
    int pthread_atfork(void*, void*, void (*)() noexcept nogil)
    int pthread_mutex_init(pthread_mutex_t*, void*)
    int pthread_mutex_lock(pthread_mutex_t*)
    int pthread_mutex_trylock(pthread_mutex_t*)
    int pthread_mutex_unlock(pthread_mutex_t*)
    int pthread_cond_init(pthread_cond_t*, void*)
    int pthread_cond_wait(pthread_cond_t*, pthread_mutex_t*)
    int pthread_cond_broadcast(pthread_cond_t*)

cdef extern from "<sched.h>" nogil:
    int sched_yield()

cdef extern from "<signal.h>" nogil:
    enum: SIGBUS, SIGSEGV
    int pthread_sigmask(int, const sigset_t*, sigset_t*)

cdef extern from * nogil:
    enum:
        ACQUIRE "__ATOMIC_ACQUIRE"
        RELEASE "__ATOMIC_RELEASE"
        ORDERED "__ATOMIC_SEQ_CST"
    uint64_t atomic_load "__atomic_load_n"(uint64_t*, int)
    void atomic_store "__atomic_store_n"(uint64_t*, uint64_t, int)
    uint64_t atomic_add "__atomic_add_fetch"(uint64_t*, uint64_t, int)
    void atomic_fence "__atomic_thread_fence"(int)
    bint atomic_replace "__atomic_compare_exchange_n"(uint64_t*, uint64_t*, uint64_t, bint, int, int)

# What every system has, under one name or another.
cdef extern from * nogil:
    """
    #include <errno.h>
    #include <fcntl.h>
    #include <pthread.h>
    #include <sched.h>
    #include <signal.h>
    #include <stdio.h>
    #include <stdlib.h>
    #include <string.h>
    #include <sys/mman.h>
    #include <sys/stat.h>
    #include <time.h>
    #include <unistd.h>

    #if defined(__linux__) && !defined(MMRT_POSIX_ONLY)
    #define MMRT_LINUX
    #endif

    #define MMRT_NS(time) ((time).tv_sec * 1000000000LL + (time).tv_nsec)
    #define mmrt_set_errno(code) (errno = (code))
    static inline long long mmrt_clock(clockid_t clock) {
        struct timespec now;
        clock_gettime(clock, &now);
        return MMRT_NS(now);
    }
    #define mmrt_now_ns() mmrt_clock(CLOCK_MONOTONIC)

    #define mmrt_touch(path) utimensat(AT_FDCWD, path, NULL, AT_SYMLINK_NOFOLLOW)

    #ifdef __APPLE__
    #define mmrt_accessed_ns(status) MMRT_NS((status)->st_atimespec)
    #define mmrt_modified_ns(status) MMRT_NS((status)->st_mtimespec)
    #define mmrt_changed_ns(status) MMRT_NS((status)->st_ctimespec)
    #else
    #define mmrt_accessed_ns(status) MMRT_NS((status)->st_atim)
    #define mmrt_modified_ns(status) MMRT_NS((status)->st_mtim)
    #define mmrt_changed_ns(status) MMRT_NS((status)->st_ctim)
    #endif

    #ifdef MMRT_LINUX
    #define mmrt_coarse_ns() mmrt_clock(CLOCK_MONOTONIC_COARSE)
    #define mmrt_coarse_wall_ns() mmrt_clock(CLOCK_REALTIME_COARSE)
    #else
    #define mmrt_coarse_ns() mmrt_now_ns()
    #define mmrt_coarse_wall_ns() mmrt_clock(CLOCK_REALTIME)
    #endif

    #if defined(__x86_64__)
    #define mmrt_spin_pause() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define mmrt_spin_pause() __asm__ volatile("yield")
    #else
    #define mmrt_spin_pause() ((void)0)
    #endif
    """
    void set_errno "mmrt_set_errno"(int code)
    enum: PHYSICAL_PAGES "_SC_PHYS_PAGES"
    void touch_path "(void)mmrt_touch"(const char* path)
    int64_t accessed_ns "mmrt_accessed_ns"(struct_stat* status)
    int64_t modified_ns "mmrt_modified_ns"(struct_stat* status)
    int64_t changed_ns "mmrt_changed_ns"(struct_stat* status)
    int64_t now_ns "mmrt_now_ns"()
    int64_t coarse_ns "mmrt_coarse_ns"()
    int64_t coarse_wall_ns "mmrt_coarse_wall_ns"()
    void spin_pause "mmrt_spin_pause"()

# Advice on pages and disks.
cdef extern from * nogil:
    """
    #ifdef MMRT_LINUX
    #define MMRT_UNRESERVED MAP_NORESERVE
    #define mmrt_prefer_huge_pages(start, size) ((size) >= (2u << 20) ? madvise(start, size, MADV_HUGEPAGE) : 0)
    #define mmrt_populate(start, size) (madvise(start, size, 22) == 0) /* MADV_POPULATE_READ, from Linux 5.14 */
    #define mmrt_drop_cache(fd, offset, size) posix_fadvise(fd, offset, size, POSIX_FADV_DONTNEED)
    #define mmrt_reserve(fd, offset, size) fallocate(fd, FALLOC_FL_KEEP_SIZE, offset, size)
    #define mmrt_start_write_back(fd, offset, size) sync_file_range(fd, offset, size, SYNC_FILE_RANGE_WRITE)
    #define mmrt_await_write_back(fd, offset, size) sync_file_range(fd, offset, size, SYNC_FILE_RANGE_WAIT_AFTER)
    #else
    #define MMRT_UNRESERVED 0
    #define mmrt_prefer_huge_pages(start, size) 0
    #define mmrt_populate(start, size) (errno = EINVAL, 0)
    #define mmrt_drop_cache(fd, offset, size) 0
    #define mmrt_reserve(fd, offset, size) 0
    #define mmrt_start_write_back(fd, offset, size) -1
    #define mmrt_await_write_back(fd, offset, size) 0
    #endif

    #ifdef __GLIBC__
    #include <malloc.h>
    #define mmrt_release_free_heap() malloc_trim(0)
    #else
    #define mmrt_release_free_heap() 0
    #endif

    #ifdef SEEK_HOLE
    #define mmrt_first_hole(fd) lseek(fd, 0, SEEK_HOLE)
    #else
    #define mmrt_first_hole(fd) -1
    #endif
    """
    enum: UNRESERVED "MMRT_UNRESERVED"  # a flag for mmap: set no swap aside
    void prefer_huge_pages "(void)mmrt_prefer_huge_pages"(void* start, size_t size)
    bint populate "mmrt_populate"(void* start, size_t size)
    void drop_cache "(void)mmrt_drop_cache"(int fd, size_t offset, size_t size)
    void reserve "(void)mmrt_reserve"(int fd, size_t offset, size_t size)
    int start_write_back "mmrt_start_write_back"(int fd, size_t offset, size_t size)
    int await_write_back "mmrt_await_write_back"(int fd, size_t offset, size_t size)
    void release_free_heap "(void)mmrt_release_free_heap"()
    off_t first_hole "mmrt_first_hole"(int fd)

# Where threads run. Linux often queues a new or woken one behind the caller for milliseconds, though a CPU is idle.
cdef extern from * nogil:
    """
    #ifdef MMRT_LINUX
    static inline void mmrt_move_away(pthread_t thread) {
        cpu_set_t allowed, others;
        int here = sched_getcpu();
        if (here < 0 || sched_getaffinity(0, sizeof allowed, &allowed)) return;
        others = allowed;
        CPU_CLR(here, &others);
        pthread_setaffinity_np(thread, sizeof others, &others);
        pthread_setaffinity_np(thread, sizeof allowed, &allowed);
    }
    static inline void mmrt_move_here(pthread_t thread) {
        cpu_set_t one;
        int here = sched_getcpu();
        CPU_ZERO(&one);
        if (here >= 0) CPU_SET(here, &one), pthread_setaffinity_np(thread, sizeof one, &one);
    }
    static inline int mmrt_is_running(pthread_t thread) {
        clockid_t clock;
        struct timespec before, after;
        if (pthread_getcpuclockid(thread, &clock) || clock_gettime(clock, &before) || clock_gettime(clock, &after))
            return 1;
        return before.tv_nsec != after.tv_nsec;
    }
    #else
    #define mmrt_move_away(thread) ((void)0)
    #define mmrt_move_here(thread) ((void)0)
    #define mmrt_is_running(thread) 1
    #endif
    """
    void move_away "mmrt_move_away"(pthread_t thread)
    void move_here "mmrt_move_here"(pthread_t thread)
    bint is_running "mmrt_is_running"(pthread_t thread)

# The guard's calls. Without leases and notes, a change to a file is only noticed.
cdef extern from * nogil:
    """
    #ifdef MMRT_LINUX
    #include <sys/inotify.h>
    #include <sys/ioctl.h>
    #include <sys/sendfile.h>
    #include <sys/statvfs.h>
    #include <sys/vfs.h>

    static inline const char *mmrt_describing(char *path, const char *table, int fd) {
        snprintf(path, 40, "/proc/self/%s/%d", table, fd);
        return path;
    }
    static inline int mmrt_open_again(int fd) {
        char path[40];
        return open(mmrt_describing(path, "fd", fd), O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    }
    static inline int mmrt_open_facts(int fd) {
        char path[40];
        return open(mmrt_describing(path, "fdinfo", fd), O_RDONLY | O_CLOEXEC);
    }
    static inline ssize_t mmrt_path_of(int fd, char *found, size_t size) {
        char path[40];
        return readlink(mmrt_describing(path, "fd", fd), found, size);
    }
    static inline int mmrt_path_mapped_at(const void *address, char *found, size_t size) {
        FILE *maps = fopen("/proc/self/maps", "re");
        char *line = NULL;
        size_t room = 0;
        unsigned long start, end, at = (unsigned long)address;
        found[0] = 0;
        while (maps && getline(&line, &room, maps) > 0) {
            if (sscanf(line, "%lx-%lx", &start, &end) == 2 && start <= at && at < end && strchr(line, '/')) {
                line[strlen(line) - 1] = 0;
                snprintf(found, size, "%s", strchr(line, '/'));
                break;
            }
        }
        free(line);
        if (maps) fclose(maps);
        return found[0] != 0;
    }
    #define mmrt_open_boot_id() open("/proc/sys/kernel/random/boot_id", O_RDONLY | O_CLOEXEC)
    #define mmrt_open_lease_break_time() open("/proc/sys/fs/lease-break-time", O_RDONLY | O_CLOEXEC)
    #define MMRT_STATUS_ONLY O_PATH
    #define MMRT_NO_ACCESS_TIMES ST_NOATIME
    #define mmrt_reflink(to, from) (ioctl(to, _IOW(0x94, 9, int), from) == 0) /* FICLONE */
    #define mmrt_allocate(fd, offset, size) (fallocate(fd, 0, offset, size) == 0)
    #define mmrt_replace_descriptor(from, to) dup3(from, to, O_CLOEXEC)
    #define mmrt_send_file sendfile
    #define mmrt_move_mapping(from, n, to) (mremap(from, n, n, MREMAP_MAYMOVE | MREMAP_FIXED, to) != MAP_FAILED)

    #define mmrt_holds_lease(fd) (fcntl(fd, F_GETLEASE) == F_RDLCK)
    #define mmrt_release_lease(fd) (fcntl(fd, F_SETLEASE, F_UNLCK) == 0)
    #define mmrt_could_lease(fd) (mmrt_release_lease(fd) || errno == EAGAIN)
    static inline int mmrt_take_lease(int fd, int thread) {
        struct f_owner_ex owner = {F_OWNER_TID, thread};
        if (fcntl(fd, F_SETSIG, SIGURG) || (thread && fcntl(fd, F_SETOWN_EX, &owner))) return 0;
        return !fcntl(fd, F_SETLEASE, F_RDLCK);
    }
    static inline int mmrt_await_lease_signal(long long ns) {
        struct timespec patience = {ns / 1000000000, ns % 1000000000};
        sigset_t wanted;
        sigemptyset(&wanted);
        sigaddset(&wanted, SIGURG);
        return sigtimedwait(&wanted, NULL, &patience) > 0;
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
    static inline unsigned mmrt_file_system_at(const char *path) {
        struct statfs status;
        return statfs(path, &status) ? 0 : (unsigned)status.f_type;
    }

    typedef struct { int wd; uint32_t mask, cookie, len; } mmrt_note;
    #define MMRT_NOTED_WRITE (IN_MODIFY | IN_CLOSE_WRITE)
    #define mmrt_open_notes() inotify_init1(IN_NONBLOCK | IN_CLOEXEC)
    static inline int mmrt_add_note(int notes, int fd) {
        char path[40];
        return inotify_add_watch(notes, mmrt_describing(path, "fd", fd), MMRT_NOTED_WRITE | IN_ATTRIB | IN_MOVE_SELF);
    }
    #define mmrt_remove_note inotify_rm_watch
    #else
    #define mmrt_open_again(fd) -1
    #define mmrt_open_facts(fd) -1
    #define mmrt_path_of(fd, found, size) -1
    #define mmrt_path_mapped_at(address, found, size) 0
    #define mmrt_open_boot_id() -1
    #define mmrt_open_lease_break_time() -1
    #define MMRT_STATUS_ONLY O_RDONLY
    #define MMRT_NO_ACCESS_TIMES 0
    #define mmrt_reflink(to, from) 0
    #define mmrt_allocate(fd, offset, size) 0
    #define mmrt_await_lease_signal(ns) 0
    #define mmrt_file_system_at(path) 0
    #define mmrt_replace_descriptor(from, to) (dup2(from, to), fcntl(to, F_SETFD, FD_CLOEXEC))
    static inline ssize_t mmrt_send_file(int to, int from, off_t *offset, size_t size) {
        char block[1 << 16];
        ssize_t count = pread(from, block, size < sizeof block ? size : sizeof block, *offset);
        if (count > 0 && (count = write(to, block, count)) > 0) *offset += count;
        return count;
    }
    #define mmrt_move_mapping(...) 0
    #define mmrt_holds_lease(fd) 0
    #define mmrt_release_lease(fd) 0
    #define mmrt_could_lease(fd) (errno = ENOSYS, 0)
    #define mmrt_take_lease(fd, thread) (errno = ENOSYS, 0)
    #define mmrt_adopt_thread(thread, name) 0
    #define mmrt_file_system(fd) 0
    typedef struct { int wd; uint32_t mask; } mmrt_note;
    #define MMRT_NOTED_WRITE 2
    #define mmrt_open_notes() -1
    #define mmrt_add_note(notes, fd) -1
    #define mmrt_remove_note(notes, note) 0
    #endif
    """
    enum:
        STATUS_ONLY "MMRT_STATUS_ONLY"  # a flag for open, which then needs no right to read
        NO_ACCESS_TIMES "MMRT_NO_ACCESS_TIMES"  # a flag of a mount
        NOTED_WRITE "MMRT_NOTED_WRITE"
    ctypedef struct Note "mmrt_note":
        int wd
        uint32_t mask
    int open_again "mmrt_open_again"(int fd)
    int open_facts "mmrt_open_facts"(int fd)  # a text that lists the descriptor's locks
    Py_ssize_t path_of "mmrt_path_of"(int fd, char* found, size_t size)
    bint path_mapped_at "mmrt_path_mapped_at"(const void* address, char* found, size_t size)
    int open_boot_id "mmrt_open_boot_id"()
    int open_lease_break_time "mmrt_open_lease_break_time"()
    bint reflink "mmrt_reflink"(int target, int source)
    bint set_aside "mmrt_allocate"(int fd, size_t offset, size_t size)
    void replace_descriptor "(void)mmrt_replace_descriptor"(int source, int target)
    Py_ssize_t send_file "mmrt_send_file"(int target, int source, off_t* offset, size_t size)
    bint move_mapping "mmrt_move_mapping"(void* source, size_t size, void* target)
    bint holds_lease "mmrt_holds_lease"(int fd)
    bint release_lease "mmrt_release_lease"(int fd)
    bint could_lease "mmrt_could_lease"(int fd)
    bint take_lease "mmrt_take_lease"(int fd, int thread)  # 0 for any thread
    bint await_lease_signal "mmrt_await_lease_signal"(int64_t ns)  # SIGURG: harmless, should it reach another thread
    int adopt_thread "mmrt_adopt_thread"(pthread_t thread, const char* name)
    uint32_t file_system "mmrt_file_system"(int fd)
    uint32_t file_system_at "mmrt_file_system_at"(const char* path)
    int open_notes "mmrt_open_notes"()
    int add_note "mmrt_add_note"(int notes, int fd)
    void remove_note "(void)mmrt_remove_note"(int notes, int note)


# Each of these takes what `file_system` returns.

cdef inline bint is_in_memory(uint32_t kind) noexcept nogil:
    return kind == 0x01021994u  # tmpfs


cdef inline bint is_overlay(uint32_t kind) noexcept nogil:
    return kind == 0x794C7630u


cdef inline bint is_read_only_by_design(uint32_t kind) noexcept nogil:
    return kind in (0x73717368u, 0xE0F5E1E2u)  # SquashFS and EROFS


cdef inline bint is_local(uint32_t kind) noexcept nogil:
    if is_in_memory(kind) or is_overlay(kind) or is_read_only_by_design(kind):
        return True
    # ext, XFS, Btrfs, F2FS, ZFS and bcachefs
    return kind in (0xEF53u, 0x58465342u, 0x9123683Eu, 0xF2F52010u, 0x2FC12FC1u, 0xCA451A4Eu)


cdef inline bint lacks_change_times(uint32_t kind) noexcept nogil:
    return kind in (0x65735546u, 0x4D44u, 0x2011BAB0u)  # FUSE, FAT and exFAT, which may give the time of modification


cdef inline bint is_networked(uint32_t kind) noexcept nogil:
    return kind in (0x6969u, 0xFF534D42u, 0xFE534D42u)  # NFS, CIFS and SMB 2


cdef inline int start_thread(pthread_t* thread, void* (*run)(void*) noexcept nogil, void* argument) noexcept nogil:
    """The host's signals must reach the host's threads, so this one takes only its own faults."""
    cdef sigset_t blocked, before
    sigfillset(&blocked)
    sigdelset(&blocked, SIGSEGV)
    sigdelset(&blocked, SIGBUS)
    pthread_sigmask(SIG_SETMASK, &blocked, &before)
    cdef int failure = pthread_create(thread, NULL, run, argument)
    pthread_sigmask(SIG_SETMASK, &before, NULL)
    return failure
