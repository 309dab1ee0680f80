# System calls that Cython does not declare. Those that differ between systems do nothing where they have no meaning.

from libc.stdint cimport uint64_t
from posix.signal cimport SIG_SETMASK, sigdelset, sigfillset, sigset_t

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

cdef extern from "<signal.h>" nogil:
    enum: SIGBUS, SIGSEGV
    int pthread_sigmask(int, const sigset_t*, sigset_t*)
    int sigwait(const sigset_t*, int*)

cdef extern from * nogil:
    enum:
        ACQUIRE "__ATOMIC_ACQUIRE"
        RELEASE "__ATOMIC_RELEASE"
        ORDERED "__ATOMIC_SEQ_CST"
    uint64_t atomic_load "__atomic_load_n"(uint64_t*, int)
    void atomic_store "__atomic_store_n"(uint64_t*, uint64_t, int)
    uint64_t atomic_add "__atomic_add_fetch"(uint64_t*, uint64_t, int)
    bint atomic_replace "__atomic_compare_exchange_n"(uint64_t*, uint64_t*, uint64_t, bint, int, int)

cdef extern from * nogil:
    """
    #include <sys/mman.h>
    #ifdef MADV_HUGEPAGE
    #define mmrt_prefer_huge_pages(start, size) ((size) >= (2u << 20) ? madvise(start, size, MADV_HUGEPAGE) : 0)
    #else
    #define mmrt_prefer_huge_pages(start, size) 0
    #endif

    #ifdef __linux__
    #include <fcntl.h>
    #define mmrt_populate(start, size) (madvise(start, size, 22) == 0) /* MADV_POPULATE_READ, from Linux 5.14 */
    #define mmrt_drop_cache(fd, offset, size) posix_fadvise(fd, offset, size, POSIX_FADV_DONTNEED)
    #define mmrt_reserve(fd, offset, size) fallocate(fd, FALLOC_FL_KEEP_SIZE, offset, size)

    /* Linux often queues a new or woken thread behind the caller for milliseconds, though another CPU is idle. */
    #include <pthread.h>
    #include <sched.h>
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
        if (pthread_getcpuclockid(thread, &clock) || clock_gettime(clock, &before) || clock_gettime(clock, &after)) return 1;
        return before.tv_nsec != after.tv_nsec;
    }
    #else
    #define mmrt_move_away(thread) ((void)0)
    #define mmrt_move_here(thread) ((void)0)
    #define mmrt_is_running(thread) 1
    #define mmrt_populate(start, size) 0
    #define mmrt_drop_cache(fd, offset, size) 0
    #define mmrt_reserve(fd, offset, size) 0
    #endif

    #if defined(__x86_64__)
    #define mmrt_spin_pause() __builtin_ia32_pause()
    #elif defined(__aarch64__)
    #define mmrt_spin_pause() __asm__ volatile("yield")
    #else
    #define mmrt_spin_pause() ((void)0)
    #endif
    """
    void prefer_huge_pages "(void)mmrt_prefer_huge_pages"(void* start, size_t size)
    bint populate "mmrt_populate"(void* start, size_t size)
    void drop_cache "(void)mmrt_drop_cache"(int fd, size_t offset, size_t size)
    void reserve "(void)mmrt_reserve"(int fd, size_t offset, size_t size)
    void move_away "mmrt_move_away"(pthread_t thread)
    void move_here "mmrt_move_here"(pthread_t thread)
    bint is_running "mmrt_is_running"(pthread_t thread)
    void spin_pause "mmrt_spin_pause"()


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
