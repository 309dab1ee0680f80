# Surviving a truncated file. The handler is in place only during a call on a file that has no lease, and passes on
# every fault that is not ours.
# Uses watch.pxi: Watch, is_shielded.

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

cdef enum:
    LATE_FAULT_NS = 2_000_000_000  # how long after a mapping has moved a writer's fault may still arrive

ctypedef struct Catch:
    sigaction_t displaced
    bint installed, lasting

cdef Catch catches[2]  # for SIGSEGV and SIGBUS
cdef pthread_mutex_t catching
cdef uint64_t guarded_calls = 0
cdef bint passing_on = False

pthread_mutex_init(&catching, NULL)


cdef void catch_faults(int signal, bint lasting) noexcept nogil:
    """Go in front of whatever handler is there now, such as that of a `faulthandler.enable()` since the last call."""
    cdef Catch* catch = &catches[signal == SIGBUS]
    cdef sigaction_t ours, found
    pthread_mutex_lock(&catching)
    sigaction(signal, NULL, &found)
    if found.sa_sigaction != on_fault:
        memset(&ours, 0, sizeof(ours))
        ours.sa_sigaction, ours.sa_flags = on_fault, SA_SIGINFO | SA_ONSTACK | SA_NODEFER | SA_RESTART
        catch.displaced = found
        sigaction(signal, &ours, NULL)
    catch.installed, catch.lasting = True, catch.lasting or lasting
    pthread_mutex_unlock(&catching)


cdef void stop_catching() noexcept nogil:
    cdef Catch* catch = &catches[True]
    cdef sigaction_t found
    pthread_mutex_lock(&catching)
    if not catch.lasting:
        sigaction(SIGBUS, &catch.displaced, &found)
        if found.sa_sigaction != on_fault:  # the host put in another during the call
            sigaction(SIGBUS, &found, NULL)
        catch.installed = False
    pthread_mutex_unlock(&catching)


cdef void on_fault(int signal, siginfo_t* info, void* context) noexcept nogil:
    cdef int code = errno
    cdef char* address = <char*>info.si_addr
    cdef Watch* watch = watches if info.si_code > 0 else NULL  # else it was sent, and has no address
    while watch and not (watch.state != UNUSED and watch.start <= address < watch.start + watch.span):
        watch = watch.next
    if not (watch and (outwait_move(watch) if signal == SIGSEGV else fill_with_zeros(watch, address))):
        pass_on(signal, info, context)
    set_errno(code)


cdef bint outwait_move(Watch* watch) noexcept nogil:
    while atomic_load(&watch.moved, ACQUIRE) == 1:
        usleep(100)
    return watch.moved and coarse_ns() - <int64_t>watch.moved < LATE_FAULT_NS


cdef bint fill_with_zeros(Watch* watch, char* address) noexcept nogil:
    """Let the call run to its end, where it raises. Outside a call nobody would, and zeros are worse than a crash."""
    if not atomic_load(&guarded_calls, ACQUIRE) and watch.moved != 1:
        return False
    cdef Watch* other = watches
    cdef bint alike
    while other:  # torch reads through a mapping of its own
        alike = other.stamp.inode == watch.stamp.inode and other.stamp.device == watch.stamp.device
        if other == watch or alike and not is_shielded(other):
            atomic_store(&other.ruined, True, ORDERED)
        other = other.next
    address -= <uintptr_t>address % sysconf(_SC_PAGESIZE)
    cdef int access = PROT_READ | PROT_WRITE if watch.private else PROT_READ
    cdef int kind = MAP_PRIVATE | MAP_ANONYMOUS | UNRESERVED | MAP_FIXED
    return mmap(address, watch.start + watch.span - address, access, kind, -1, 0) != MAP_FAILED


cdef void pass_on(int signal, siginfo_t* info, void* context) noexcept nogil:
    global passing_on
    cdef sigaction_t before = catches[signal == SIGBUS].displaced
    cdef bint sent = info.si_code <= 0
    if sent and <void*>before.sa_handler == <void*>SIG_IGN:
        return
    # A handler that took ours for the one before it sends the signal back here.
    if <void*>before.sa_handler in (<void*>SIG_DFL, <void*>SIG_IGN) or passing_on and sent:
        set_handler(signal, SIG_DFL)
        if sent:
            raise_signal(signal)
        return  # and a true fault happens again
    passing_on = True
    if before.sa_flags & SA_SIGINFO:
        before.sa_sigaction(signal, info, context)
    else:
        before.sa_handler(signal)
    passing_on = False
