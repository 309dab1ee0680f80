"""Variable, and the one Assign kernel that updates it."""

cimport cython
cimport numpy as cnp
from cpython.pythread cimport (
    NOWAIT_LOCK, WAIT_LOCK, PyThread_acquire_lock, PyThread_allocate_lock, PyThread_free_lock, PyThread_release_lock,
    PyThread_type_lock,
)
from cpython.ref cimport PyObject
from libc.stdint cimport uint64_t
from libc.string cimport memmove

from mmrt._arrays cimport array_over, is_unshared, references
from mmrt._core cimport Allocation, Guard, Team, Tensor, enter_gate, leave_gate, root_of

from functools import cache

import numpy as np

from mmrt import dtypes
from mmrt.coercion import coerce
from mmrt.errors import FailedPreconditionError, InvalidArgumentError
from mmrt.threads import default_threads

cdef extern from "simd/stream.h" nogil:
    void mmrt_stream_copy(char* target, const char* source, size_t size)

cnp.import_array()

cdef enum:
    LONG_COPY = 1 << 16       # bytes from which a copy is worth releasing the GIL
    SHARED_COPY = 4 << 20     # and from which it is worth waking workers
    STREAMED_COPY = 32 << 20  # and from which it would not stay in the cache
    COPY_PIECE = 1 << 19
    MOST_COPIERS = 8          # which draw all that the memory can give


@cython.final
@cython.no_gc
@cython.internal
cdef class Storage:
    """Holds a variable's array. Every reader's view holds the Storage, so one reference means nobody is looking."""

    cdef cnp.ndarray array
    cdef bint writable


cdef Storage new_storage(cnp.ndarray array, bint writable):
    cdef Storage storage = Storage.__new__(Storage)
    storage.array, storage.writable = array, writable
    return storage


cdef bint is_immutable(array):
    cdef Allocation root = root_of(array)
    return root is not None and root.immutable


@cython.final
@cython.no_gc
cdef class Variable:
    """A value that is updated in place where that is safe, and never changes under a reader.

    A mapped tensor is aliased until the first write; any other value is copied. With only `dtype`, and perhaps
    `shape`, the variable starts uninitialised.
    """

    cdef Storage storage
    cdef readonly cnp.dtype dtype
    cdef tuple declared
    cdef PyThread_type_lock lock
    cdef Guard entered  # by the thread that has the lock
    cdef Team team      # from its first large copy on, so that the workers stay for the next
    cdef readonly uint64_t changes
    cdef object __weakref__

    def __cinit__(self, value=None, *, dtype=None, shape=None):
        self.lock = PyThread_allocate_lock()
        if not self.lock:
            raise MemoryError
        if value is None and dtype is None:
            raise InvalidArgumentError("a Variable needs a value or a dtype")
        self.declared = () if shape is None else tuple([-1 if size is None else size for size in shape])
        if dtype is not None:
            self.dtype = dtypes.lookup(dtype).numpy
        if value is None:
            return
        if dtype is None:
            value = coerce(value.numpy() if isinstance(value, Tensor) else value, None, "the initial value")
            self.dtype = dtypes.lookup(value.dtype).numpy
        cdef cnp.ndarray array = self.accept(value)
        if shape is not None:
            self.check_shape(array, "initialise")
        if is_immutable(array) and cnp.PyArray_ISCARRAY_RO(array):
            self.storage = new_storage(array.view(), False)
        else:
            with Guard((array,)):
                self.storage = new_storage(array.copy(), True)

    def __dealloc__(self):
        if self.lock:
            PyThread_free_lock(self.lock)

    @property
    def initialized(self):
        return self.storage is not None

    @property
    def shape(self):
        return self.declared if self.storage is None else (<object>self.storage.array).shape

    @property
    def address(self):
        """Where the value lies now. It tells which of Assign's paths ran."""
        return <size_t>self.require_storage().array.data

    def read(self):
        """Return the value as a read-only array that no later update changes."""
        cdef cnp.ndarray array
        self.acquire()
        try:
            array = self.require_storage().array
            return array_over(self.storage, array.data, array.descr, array.ndim, array.shape)
        finally:
            self.release()

    def __array__(self, dtype=None, copy=None):
        return self.read().astype(self.dtype if dtype is None else dtype, copy=bool(copy))

    def assign(self, value, bint validate_shape=True, bint use_locking=True, bint donate=False):
        """Set the value. `donate=True` promises that the caller will not use `value` again."""
        self.store(value, validate_shape, donate)

    def assign_add(self, value, bint use_locking=True):
        self.update(np.add, value, "add")

    def assign_sub(self, value, bint use_locking=True):
        self.update(np.subtract, value, "subtract")

    def __repr__(self):
        return f"<mmrt.Variable {self.dtype}{list(self.shape)}{'' if self.initialized else ', uninitialised'}>"

    cdef int acquire(self, value=None) except -1:
        """Take the lock, and enter the guard of any file that the variable's array or `value` is mapped from."""
        cdef Guard guard = None
        enter_gate()
        if not PyThread_acquire_lock(self.lock, NOWAIT_LOCK):
            with nogil:
                PyThread_acquire_lock(self.lock, WAIT_LOCK)
        try:
            if self.storage is not None and not self.storage.writable:
                guard = Guard((self.storage.array, value))
            elif value is not None and root_of(value) is not None:
                guard = Guard((value,))
            if guard is not None:
                guard.enter()
        except BaseException:
            self.release()
            raise
        self.entered = guard
        return 0

    cdef int release(self) except -1:
        cdef Guard guard = self.entered
        self.entered = None
        PyThread_release_lock(self.lock)
        leave_gate()
        return 0 if guard is None else guard.leave()

    cdef Storage require_storage(self):
        if self.storage is None:
            raise FailedPreconditionError("the variable is uninitialised. Assign to it, or run its initialiser, first.")
        return self.storage

    cdef cnp.ndarray accept(self, value):
        if cnp.PyArray_CheckExact(value) and (<cnp.ndarray>value).descr is self.dtype and self.dtype.type_num != cnp.NPY_OBJECT:
            return value
        return coerce(value.numpy() if isinstance(value, Tensor) else value, self.dtype, "the value")

    cdef check_shape(self, cnp.ndarray value, str verb):
        if self.storage is not None:
            if cnp.PyArray_SAMESHAPE(value, self.storage.array):
                return
        elif value.ndim == len(self.declared) and all(
            [<Py_ssize_t>self.declared[axis] in (-1, value.shape[axis]) for axis in range(value.ndim)]
        ):
            return
        raise InvalidArgumentError(
            f"cannot {verb} a value of shape {list((<object>value).shape)}: the variable has shape {list(self.shape)}"
        )

    cdef bint is_reusable(self) noexcept:
        return self.storage is not None and self.storage.writable and references(<PyObject*>self.storage) == 1

    cdef store(self, value, bint validate_shape, bint donate):
        cdef cnp.ndarray source = self.accept(value)
        cdef bint adopt = donate and is_unshared(source)
        cdef Storage previous  # freed after the lock is, since freeing may take long
        self.acquire(source)
        try:
            self.changes += 1
            if validate_shape:
                self.check_shape(source, "assign")
            if not adopt and self.is_reusable() and cnp.PyArray_SIZE(source) == cnp.PyArray_SIZE(self.storage.array):
                if not cnp.PyArray_SAMESHAPE(source, self.storage.array):
                    self.storage.array = self.storage.array.reshape((<object>source).shape)
                self.copy(self.storage.array, source, True)
            else:
                previous = self.storage
                self.storage = new_storage(source.view() if adopt else self.copy_of(source), True)
        finally:
            self.release()

    cdef cnp.ndarray copy_of(self, cnp.ndarray source):
        if cnp.PyArray_NBYTES(source) < SHARED_COPY:
            return source.copy()
        # The system has just zeroed each new page that is written, so it is in the cache.
        return self.copy(np.empty_like(source, order="C"), source, False)

    cdef cnp.ndarray copy(self, cnp.ndarray target, cnp.ndarray source, bint may_stream):
        cdef size_t size = cnp.PyArray_NBYTES(source)
        cdef Copy whole = Copy(target.data, source.data, size, may_stream and size >= STREAMED_COPY)
        cdef Team team
        if not cnp.PyArray_IS_C_CONTIGUOUS(source) or source.descr.type_num == cnp.NPY_OBJECT:
            cnp.PyArray_CopyInto(target, source)
        elif size < LONG_COPY:
            memmove(target.data, source.data, size)
        elif size < SHARED_COPY:
            with nogil:
                memmove(target.data, source.data, size)
        else:
            if self.team is None:
                self.team = Team(min(available_threads(), MOST_COPIERS))
            team = self.team.enter()
            with nogil:
                team.run(copy_piece, &whole, 0, (size + COPY_PIECE - 1) // COPY_PIECE)
                team.leave()
        return target

    cdef update(self, operation, value, str verb):
        cdef cnp.ndarray delta = self.accept(value), current
        if self.dtype.kind in b"bO":
            raise InvalidArgumentError(f"cannot {verb} on a variable of dtype {dtypes.lookup(self.dtype)}")
        self.acquire(delta)
        try:
            self.changes += 1
            current = self.require_storage().array
            self.check_shape(delta, verb)
            if self.is_reusable():
                operation(current, delta, current)
            else:
                self.storage = new_storage(operation(current, delta, np.empty_like(current)), True)
        finally:
            self.release()


def edit(Variable variable not None, change, tuple arguments not None):
    """Return `change(array, *arguments)`, which updates the value in place while no other thread can see it.

    It must not keep the array, or write to it before its last check. A value that is mapped, or that a reader
    holds, is copied first.
    """
    cdef Storage storage, previous  # freed after the lock is, since freeing may take long
    variable.acquire()
    try:
        variable.changes += 1
        if variable.is_reusable():
            return change(variable.storage.array, *arguments)
        storage = new_storage(variable.require_storage().array.copy(), True)
        result = change(storage.array, *arguments)
        previous, variable.storage = variable.storage, storage
        return result
    finally:
        variable.release()


def discard(Variable variable not None):
    """Make a variable uninitialised, and return whether it had a value."""
    cdef Storage previous
    variable.acquire()
    previous, variable.storage = variable.storage, None
    variable.release()
    return previous is not None


# Asked once, so that an assign does not read the cgroup's files.
available_threads = cache(default_threads)


ctypedef struct Copy:
    char* target
    const char* source
    size_t size
    bint is_streamed


cdef void copy_piece(void* context, Py_ssize_t piece, Py_ssize_t seat) noexcept nogil:
    cdef Copy* copy = <Copy*>context
    cdef size_t start = piece * COPY_PIECE, size = min(copy.size - start, <size_t>COPY_PIECE)
    if copy.is_streamed:
        mmrt_stream_copy(copy.target + start, copy.source + start, size)
    else:
        memmove(copy.target + start, copy.source + start, size)


@cython.final
cdef class AssignOp:
    """Sets a variable, by the first of three paths that is safe.

    It adopts the value's buffer if that was donated; else reuses the variable's buffer if the element count
    fits and no reader holds it; else allocates. An update is atomic whatever `use_locking` says: without the
    lock, a reader could see half of it.
    """

    cdef readonly bint validate_shape, use_locking

    def __init__(self, *, validate_shape=True, use_locking=True):
        self.validate_shape, self.use_locking = validate_shape, use_locking

    def __call__(self, variable, value, bint donate=False):
        if not isinstance(variable, Variable):
            raise InvalidArgumentError("only a variable can be assigned to")
        (<Variable>variable).store(value, self.validate_shape, donate)
        return variable
