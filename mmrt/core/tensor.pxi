# Tensor: a dtype and a shape over part of an allocation.
# Uses allocation.pxi: Allocation, root_of; guard.pxi: Guard; shelter.pxi: expose; dlpack.pxi: DL_CPU, export_dlpack.

@cython.no_gc
cdef class Tensor:
    """A read-only, row-major array over an allocation, which it keeps alive.

    `numpy()`, the buffer protocol and DLPack all give the bytes where they lie. `quantization` is None, or a dict
    that says how the stored numbers stand for real ones.
    """

    def __cinit__(self, Allocation allocation not None, dtype, shape, offset=0, quantization=None):
        cdef int64_t dims[MAX_RANK]
        element_type = dtype if type(dtype) is dtypes.DType else dtypes.lookup(dtype)
        cdef Py_ssize_t itemsize = element_type.itemsize
        if not itemsize:
            raise InvalidArgumentError(f"a Tensor cannot have dtype {element_type}: its elements are not plain bytes")
        if dtype is not element_type and is_swapped(dtype):
            raise InvalidArgumentError(f"a Tensor cannot have the big-endian dtype {dtype}")
        try:
            self.shape = tuple([as_integer(size) for size in shape])
            offset = as_integer(offset)
        except TypeError:
            raise InvalidArgumentError(f"shape {shape!r} and offset {offset!r} must be made of integers") from None
        if len(self.shape) > MAX_RANK:
            raise InvalidArgumentError(f"rank {len(self.shape)} is past the limit of {MAX_RANK}")
        for axis, size in enumerate(self.shape):
            dims[axis] = size if 0 <= size < 2**63 else -1
        self.nbytes = byte_size(dims, len(self.shape), itemsize)
        if self.nbytes < 0:
            raise InvalidArgumentError(f"shape {list(self.shape)} has a negative size or too many elements")
        if offset < 0 or offset + self.nbytes > allocation.nbytes:
            raise InvalidArgumentError(
                f"{element_type}{list(self.shape)} needs {self.nbytes} bytes at offset {offset}, "
                f"but there are only {allocation.nbytes}"
            )
        self.data = allocation.data + <Py_ssize_t>offset
        cdef size_t alignment = element_type.alignment
        if self.nbytes and <uintptr_t>self.data % alignment:
            raise InvalidArgumentError(
                f"{element_type} data is misaligned: it must start at a multiple of {alignment} bytes"
            )
        self.allocation = allocation
        self.element_type = element_type
        self.quantization = quantization

    @property
    def dtype(self):
        return self.element_type.numpy

    @property
    def ndim(self):
        return len(self.shape)

    @property
    def size(self):
        return self.nbytes // self.element_type.itemsize

    @property
    def address(self):
        return <uintptr_t>self.data

    @property
    def offset(self):
        return self.data - self.allocation.data

    @property
    def copied(self):
        """Why the bytes are a copy, or None if they lie where the file or the caller has them."""
        return self.allocation.copied or self.allocation.root.copied

    def raw(self):
        """Return the tensor's bytes, whatever its dtype."""
        expose(self.allocation)
        return self.allocation.slice(self.offset, self.nbytes)

    cpdef cnp.ndarray numpy(self):
        """Return a read-only NumPy view."""
        cdef int64_t dims[MAX_RANK]
        expose(self.allocation)
        for axis in range(len(self.shape)):
            dims[axis] = self.shape[axis]
        return array_over(self.allocation, self.data, self.element_type.numpy, len(self.shape), dims)

    def __array__(self, dtype=None, copy=None):
        if not copy and (dtype is None or self.dtype == dtype):
            return self.numpy()
        if copy is False:
            raise InvalidArgumentError(f"a Tensor of {self.element_type} needs a copy to be {dtype}, but copy=False")
        with Guard((self,)):
            return self.numpy().astype(self.dtype if dtype is None else dtype)

    def __getitem__(self, key):
        with Guard((self,)):
            result = self.numpy()[key]
        if root_of(result) is not None:
            expose(self.allocation)
        return result

    def __reduce__(self):
        if self.reference is None or self.reference[0] is None:
            raise FailedPreconditionError("only a tensor of a package that was opened by its path can be pickled")
        return getitem, self.reference

    def __len__(self):
        if not self.shape:
            raise TypeError("a scalar tensor has no length")
        return self.shape[0]

    def __getbuffer__(self, Py_buffer* view, int flags):
        cdef bytes format = self.element_type.format
        if flags & PyBUF_WRITABLE:
            raise BufferError("a Tensor is read-only")
        if flags & PyBUF_FORMAT and not format:
            raise BufferError(f"the buffer protocol has no {self.element_type}; use numpy(), raw() or DLPack")
        expose(self.allocation)
        cdef int rank = len(self.shape)
        cdef int64_t* sizes = <int64_t*>PyMem_Malloc(2 * rank * sizeof(int64_t))
        if not sizes:
            raise MemoryError
        view.buf, view.len, view.readonly, view.internal = self.data, self.nbytes, True, sizes
        view.itemsize = self.element_type.itemsize
        view.format = <char*>format if flags & PyBUF_FORMAT else NULL  # the dtype table keeps it alive
        fill_layout(self.shape, view.itemsize, sizes, sizes + rank)
        view.ndim, view.shape, view.strides, view.suboffsets = rank, <Py_ssize_t*>sizes, <Py_ssize_t*>sizes + rank, NULL
        if flags & PyBUF_F_CONTIGUOUS == PyBUF_F_CONTIGUOUS and not PyBuffer_IsContiguous(view, b"F"):
            PyMem_Free(sizes)
            raise BufferError("a Tensor is row-major")
        if flags & PyBUF_STRIDES != PyBUF_STRIDES:
            view.strides = NULL
        if not flags & PyBUF_ND:
            view.ndim, view.shape = 1, NULL
        view.obj = self

    def __releasebuffer__(self, Py_buffer* view):
        PyMem_Free(view.internal)

    def __dlpack__(self, *, stream=None, max_version=None, dl_device=None, copy=None):
        if dl_device is not None and tuple(dl_device) != (DL_CPU, 0):
            raise BufferError(f"a Tensor lies in CPU memory, not on device {dl_device}")
        return export_dlpack(self, max_version is not None and max_version[0] >= 1, copy, None)

    def private_capsule(self, dict twins not None):
        """Return a DLPack capsule on copy-on-write mappings that only exports through the same `twins` share."""
        return export_dlpack(self, False, None, twins)

    def _c_layout(self):
        # Compiled extensions call this through mmrt.h, so it must never change.
        expose(self.allocation)
        return self.address, self.nbytes, self.element_type.name, self.shape

    def __dlpack_device__(self):
        return DL_CPU, 0

    def __repr__(self):
        return f"<mmrt.Tensor {self.element_type}{list(self.shape)}>"


cdef bint is_swapped(dtype) except -1:
    return not (isinstance(dtype, str) and dtype in dtypes.BY_NAME) and not (<object>cnp.dtype)(dtype).isnative


cdef fill_layout(tuple shape, int64_t unit, int64_t* dims, int64_t* strides):
    cdef int axis
    for axis in reversed(range(len(shape))):
        dims[axis], strides[axis] = shape[axis], unit
        unit *= max(dims[axis], 1)
