# Raw views. Nothing can guard what is done with a NumPy view, a buffer or a DLPack export, so before the first one goes
# out, a mapping that could change under it moves to the host's copy of its file.
# Uses descriptor.pxi: number_of; folder_locks.pxi: discard_copy; entries.pxi: Outcome, Order, CopyRequest; watch.pxi:
#   Stamp, Watch, has_stamp and more; preserve.pxi: Copying, lease_break_ns, plan_copying and more; allocation.pxi:
#   Allocation, root_of; file_allocation.pxi: MMapAllocation; guard.pxi: Guard; passed_files.pxi: Passes.

SLOW_DISK = 100_000_000  # bytes a second, a little under a cloud's cheapest volume

cdef enum:
    RELATIME_S = 24 * 3600  # how old Linux lets a time of access grow
    COMPARE_STEP = 64 << 10  # bytes, which stay in the CPU's cache
    SMALL_FILE = 64 << 20  # no disk takes long over one, so the kernel is not asked how long it waits


cdef inline int expose(Allocation part, bint always=False) except -1:
    """Call this before a view of `part` is handed out. Inside a guard on its file, the view is the guard's concern."""
    cdef Allocation root = part if part.parent is None else part.parent
    cdef Watch* watch = (<MMapAllocation>root).watch if isinstance(root, MMapAllocation) else NULL
    if watch and not watch.exposed and (always or not (own_checks or own_calls and watch.calls)):
        protect(<MMapAllocation>root)
    return 0


def protect_views(owners, *, bint always=False):
    """Make it safe to hand out views of these allocations or tensors. With `always`, also from inside their guard."""
    for owner in owners:
        if (root := root_of(owner)) is not None:
            expose(root, always)


cdef int protect(MMapAllocation file) except -1:
    if file.may_move and is_at_risk(file):
        shelter(file)
    file.watch.exposed = True
    return 0


cdef int64_t ASK_AGAIN_NS = 10_000_000_000  # how long the kernel's setting is taken to stay as it was
cdef int64_t lease_seconds = 0, lease_asked = 0


cdef bint fits_in_lease(int64_t nbytes) except -1:
    """A lease is enough if the file can be read in the time that a writer waits. Asking costs a third of an open."""
    global lease_seconds, lease_asked
    if not lease_seconds or coarse_ns() - lease_asked >= ASK_AGAIN_NS:
        lease_seconds, lease_asked = lease_break_ns() // 1_000_000_000, coarse_ns()
    return nbytes <= lease_seconds * <int64_t>SLOW_DISK


cpdef bint is_at_risk(MMapAllocation file) except -1:
    """Say whether a writer could change the bytes under a view of this mapping."""
    cdef Watch* watch = file.watch
    cdef struct_stat status
    if not watch or watch.state == PRESERVED:
        return False
    if is_shielded(watch) and (watch.span <= SMALL_FILE or fits_in_lease(watch.span)):
        return False
    cdef int fd = file.descriptor()
    if fd < 0 or fstat(fd, &status):
        return watch.state != PRESERVED
    if is_shielded(watch) and fits_in_lease(status.st_blocks * 512):  # it has holes
        return False
    if not status.st_nlink and watch.local:  # nobody can open it
        return False
    return not (is_read_only_by_design(file_system(fd)) or watch.overlaid and lies_in_lower_layer(fd))


cdef bint lies_in_lower_layer(int fd) noexcept nogil:
    """Say whether a file on overlayfs is part of the image, so that a write would go to a copy and leave it as it is.

    No call tells. But overlayfs records a read only of a file in its writable layer, so one that should have moved the
    time of access, and did not, was of another layer. In doubt, the answer is no.
    """
    cdef disk_status disk
    cdef struct_stat status
    cdef char byte
    if fstatvfs(fd, &disk):
        return False
    if disk.f_flag & ST_RDONLY:
        return True
    if disk.f_flag & NO_ACCESS_TIMES or fstat(fd, &status):
        return False
    outwait_tick(accessed_ns(&status))
    cdef int64_t before = coarse_wall_ns()
    if pread(fd, &byte, 1, 0) != 1 or fstat(fd, &status):
        return False
    cdef int64_t accessed = accessed_ns(&status)
    if accessed % 1_000_000_000 == 0:  # the file system may keep whole seconds
        before -= 1_000_000_000
    return accessed < before and (accessed <= changed_ns(&status) or (before - accessed) // 1_000_000_000 > RELATIME_S)


@cython.final
cdef class Snapshot(CopyRequest):
    cdef Copying copying

    cdef bint is_intact(self, int copy) except -1:
        """Compare a copy with its file, unless it is new or the host remembers that it has not changed since."""
        cdef int64_t at = self.copying.start, size
        passes = Passes.of_path(copy)
        if passes is not None and b"copied" in passes:
            return True
        while at < self.copying.end and not self.order.made:
            size = min(self.copying.end - at, <int64_t>COMPARE_STEP)
            if os.pread(copy, size, at) != os.pread(self.copying.fd, size, at):
                return False
            at += size
            PyErr_CheckSignals()
        if passes is not None:
            passes.add(b"copied")
        return True


cdef Outcome fill_snapshot(Order* order, const char* path) noexcept nogil:
    cdef Copying* copying
    with gil:
        copying = &(<Snapshot>order.context).copying
    return copy_file(copying, order, path)


cdef int shelter(MMapAllocation file) except -1:
    """Move a mapping to the host's copy, or failing that to memory. Raises DataLossError if its file changes first."""
    cdef Watch* watch = file.watch
    cdef int original, copy
    cdef bint unchanged, moved = False
    cdef Snapshot snapshot
    with Guard((file,)):
        for _ in range(3):  # as a chmod during the copy also changes the stamp
            if watch.state == PRESERVED:
                return 0
            snapshot = Snapshot("snapshot", file.path, file.version, watch.span, watch.offset)
            original, copy = file.open_again(), -1
            try:
                snapshot.copying = plan_copying(watch, original, &watch.stamp, 0)
                snapshot.order.fill = fill_snapshot
                copy = snapshot.run()
                if copy >= 0 and not snapshot.is_intact(copy):
                    Guard((file,)).check()  # in case it is the file that has changed
                    discard_copy(snapshot.path(), copy)
                    continue
                with nogil:
                    pthread_mutex_lock(&registry)
                    unchanged = has_stamp(original, &snapshot.copying.stamp)
                    if unchanged and watch.state != PRESERVED:
                        moved = move_unchanged(watch, copy, original, &snapshot.copying.stamp)
                    pthread_mutex_unlock(&registry)
            finally:
                close(original)
                if copy >= 0:
                    close(copy)
            if unchanged:
                break
            Guard((file,)).check()
    if moved and file.locked:
        mlock(file.mapping, file.mapped)
    if watch.state != PRESERVED:
        watch.exposed = False
        raise ResourceExhaustedError(
            f"{file.name} could be overwritten under its views, and neither a disk nor memory has room for a copy "
            'of it. Set MMRT_STAGE to a folder that has, or open it with mode="map" and never write over it.'
        )
    return 0


cdef bint move_unchanged(Watch* watch, int copy, int original, const Stamp* stamp) noexcept nogil:
    watch.exposed = True
    if not move_to(watch, copy, original):
        return False
    move_twins(watch, copy, original)
    if (copy < 0 or watch.private) and not has_stamp(original, stamp):  # these read the file just now
        watch.ruined = True
    if watch.state == LEASED and number_of(watch.file) >= 0:
        release_lease(watch.file.number)
    leave_file(watch, copy)
    return True


def _protect_inherited_views():
    """A child cannot take its parent's leases again if the parent has since given up its privileges."""
    cdef Watch* watch = watches
    cdef list files = []
    while watch:
        if watch.state == WATCHED and watch.exposed and watch.owner:
            files.append(<object>watch.owner)
        watch = watch.next
    for file in files:
        try:
            protect(file)
        except Error:  # its calls are still guarded
            pass


os.register_at_fork(after_in_child=_protect_inherited_views)
