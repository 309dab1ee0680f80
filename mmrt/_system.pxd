# The calls that differ between operating systems and CPUs. Each does nothing where it has no meaning.

cdef extern from "<fcntl.h>" nogil:
    enum: O_CLOEXEC, F_DUPFD_CLOEXEC

cdef extern from * nogil:
    """
    #include <sys/mman.h>
    #ifdef MADV_HUGEPAGE
    #define mmrt_prefer_huge_pages(start, size) ((size) >= (2u << 20) ? madvise(start, size, MADV_HUGEPAGE) : 0)
    #else
    #define mmrt_prefer_huge_pages(start, size) 0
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
    void spin_pause "mmrt_spin_pause"()
