# Allocations: who owns a range of bytes. Every view holds its allocation, so the bytes outlive every reader.
# Uses guard.pxi: Guard; residency.pxi: prefetch_pages, lock_pages, evict_pages; tensor.pxi: Tensor.


@cython.no_gc
cdef class Allocation:
    """A read-only range of bytes, exposed through the buffer protocol."""

    def __cinit__(self):
        self.data = b""

    def __init__(self):
        raise TypeError("use MMapAllocation, FileCopyAllocation or MemoryAllocation")

    @property
    def address(self):
        return <uintptr_t>self.data

    @property
    def root(self):
        """The allocation that owns the bytes: this one, or the one that it was sliced from."""
        return self if self.parent is None else self.parent

    def __len__(self):
        return self.nbytes

    def __getbuffer__(self, Py_buffer* view, int flags):
        PyBuffer_FillInfo(view, self, self.data, self.nbytes, not self.writable, flags)

    def slice(self, offset, length=None):
        """Return `length` bytes from `offset`, as an allocation that keeps this one alive."""
        length = check_range(offset, length, self.nbytes, "the allocation")
        cdef Allocation part = Allocation.__new__(Allocation)
        part.data = self.data + <Py_ssize_t>offset
        part.nbytes = length
        part.immutable = self.immutable
        part.parent = self.root
        return part

    def prefetch(self):
        """Read the bytes in and map them now, so that their first use does not wait."""
        with Guard((self,)):
            prefetch_pages(self)

    def lock(self):
        """Read the bytes in, and keep them in memory until `evict`."""
        lock_pages(self)

    def evict(self, bint from_cache=True):
        """Unlock the bytes and, if they are mapped from a file, let them go. They are read again when next used."""
        evict_pages(self, from_cache)

    cdef Allocation scribble(self, dict twins):
        """Return the same bytes for a reader that may write to them without asking, or None if there are none.

        Copy-on-write mappings are shared through `twins`, or without it by all who ask.
        """
        return None

    def __repr__(self):
        return f"<mmrt.{type(self).__name__} of {self.nbytes} bytes at {self.address:#x}>"


cdef check_range(offset, length, Py_ssize_t size, str name):
    """Return `length`, which by default runs to the end."""
    offset = as_integer(offset)
    length = max(size - offset, 0) if length is None else as_integer(length)
    if offset < 0 or length < 0 or offset + length > size:
        raise InvalidArgumentError(f"{length} bytes at offset {offset} lie outside {name}, which has {size}")
    return length


@cython.no_gc
cdef class MemoryAllocation(Allocation):
    """Contiguous memory borrowed from any object with the buffer protocol, which is kept alive."""

    cdef Py_buffer view

    def __cinit__(self, buffer):
        try:
            PyObject_GetBuffer(buffer, &self.view, PyBUF_SIMPLE)
        except (TypeError, ValueError, BufferError) as error:
            raise InvalidArgumentError(f"cannot borrow the memory of a {type(buffer).__name__}: {error}") from None
        if self.view.len:
            self.data, self.nbytes = <char*>self.view.buf, self.view.len
        self.immutable = type(buffer) is bytes

    def __init__(self, buffer):
        pass

    def __dealloc__(self):
        if self.locked:
            munlock(self.data, self.nbytes)
        PyBuffer_Release(&self.view)

    def freeze(self):
        """Promise that nobody else will write to the memory, after which no export may either."""
        self.immutable = True

    cdef Allocation scribble(self, dict twins):
        return None if self.view.readonly or self.immutable else self


cpdef Allocation root_of(owner):
    """Return the allocation that owns the bytes of an array, a memoryview, a Tensor or an allocation, if one does."""
    while True:
        if cnp.PyArray_Check(owner):
            if not cnp.PyArray_BASE(<cnp.ndarray>owner):
                return None
            owner = <object>cnp.PyArray_BASE(<cnp.ndarray>owner)
        elif type(owner) is memoryview:
            owner = owner.obj
        elif isinstance(owner, Tensor):
            owner = (<Tensor>owner).allocation
        elif not isinstance(owner, Allocation):
            return None
        elif (<Allocation>owner).parent is None:
            return owner
        else:
            return (<Allocation>owner).parent


def aligned_memory(Py_ssize_t nbytes):
    """Return an uninitialised array of bytes at a multiple of 64, where JAX takes it without another copy."""
    cdef cnp.npy_intp size = nbytes + 63
    cdef cnp.ndarray spare = cnp.PyArray_EMPTY(1, &size, cnp.NPY_UINT8, False)
    return spare[-<uintptr_t>spare.data % 64:][:nbytes]


def aligned_copy(Allocation source not None):
    cdef MemoryAllocation copy = MemoryAllocation(aligned_memory(source.nbytes))
    copy.modified = (<Allocation>source.root).modified
    with Guard((source,)), nogil:
        memcpy(copy.data, source.data, source.nbytes)
    return copy
