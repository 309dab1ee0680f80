"""A safetensors header as a flat table. It may list a hundred thousand tensors."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uintptr_t

from mmrt._arrays cimport array_over, byte_size
from mmrt._core cimport MAX_RANK, Allocation

import json

import numpy as np

cnp.import_array()

cdef extern from "Python.h":
    bint PyGC_Disable()
    bint PyGC_Enable()

ctypedef struct Row:  # followed by `rank` sizes
    int64_t kind, start, end, rank


@cython.final
cdef class Header:
    """Parses `text`, and raises ValueError unless each tensor has the bytes that its shape needs and together they
    fill `data_size`. `bits` gives the width of each known dtype; a tensor of another may have any size."""

    cdef readonly dict positions  # of each tensor's row in the table
    cdef readonly object metadata
    cdef list kinds
    cdef cnp.ndarray table

    def __cinit__(self, str text, dict bits not None, int64_t data_size):
        # The parsed JSON is dropped before the collector runs again, which would take twice as long as all of this.
        cdef bint collecting = PyGC_Disable()
        try:
            self.read(json.loads(text), bits, data_size)
        finally:
            if collecting:
                PyGC_Enable()

    cdef read(self, dict parsed, dict bits, int64_t data_size):
        self.metadata, self.kinds, self.positions = parsed.pop("__metadata__", None) or {}, list(bits), {}
        cdef dict numbers = {kind: number for number, kind in enumerate(self.kinds)}, entry
        cdef int64_t used = 0, reached = 0, start, end, size
        cdef bint in_order = True
        cdef Row* row
        self.table = np.empty(6 * len(parsed) + 64, np.int64)
        for name, value in parsed.items():
            if used + 4 + MAX_RANK > self.table.shape[0]:
                self.table = np.resize(self.table, 2 * used + 64)
            row = self.row(used)
            try:
                entry = value
                first, last = entry["data_offsets"]
                row.start, row.end = whole(first), whole(last)
                kind = entry["dtype"]
                if kind not in numbers:
                    if not isinstance(kind, str):
                        raise ValueError(f"{kind!r:.40} is not a dtype")
                    numbers[kind] = len(self.kinds)
                    self.kinds.append(kind)
                row.kind, row.rank = numbers[kind], read_sizes(entry["shape"], <int64_t*>(row + 1))
                if not 0 <= row.start <= row.end <= data_size:
                    raise ValueError(f"it needs bytes {row.start} to {row.end}, but there are only {data_size}")
                size = byte_size(<int64_t*>(row + 1), row.rank, bits.get(kind, 1))
                if size != 8 * (row.end - row.start) and (size < 0 or kind in bits):
                    raise ValueError(f"its shape does not fit its {row.end - row.start} bytes")
            except (KeyError, TypeError, ValueError, OverflowError) as error:
                cause = f"{error} is missing" if isinstance(error, KeyError) else error
                raise ValueError(f"tensor {name!r}: {cause}") from None
            self.positions[name] = used
            used, in_order, reached = used + 4 + row.rank, in_order and row.start == reached, row.end
        if not in_order:
            reached = 0
            for start, end in sorted([entry["data_offsets"] for entry in parsed.values()]):
                if start != reached:
                    raise ValueError(f"its tensors overlap or leave a gap at offset {start}")
                reached = end
        if reached != data_size:
            raise ValueError(f"its tensors end at byte {reached} of {data_size}")

    cdef inline Row* row(self, int64_t position) noexcept:
        return <Row*>(<int64_t*>self.table.data + position)

    def describe(self, name):
        """Return a tensor's dtype, shape, start and end."""
        cdef Row* row = self.row(self.positions[name])
        return self.kinds[row.kind], tuple([(<int64_t*>(row + 1))[axis] for axis in range(row.rank)]), row.start, row.end

    def views(self, dict dtypes not None, Allocation data not None):
        """Return a view of each tensor, or None for one that is misaligned or not of `dtypes`."""
        cdef list known = [dtypes.get(kind) for kind in self.kinds]
        cdef dict arrays = {}
        cdef Row* row
        for name, position in self.positions.items():
            row = self.row(position)
            dtype = known[row.kind]
            if dtype is None or <uintptr_t>(data.data + row.start) % <uintptr_t>dtype.alignment:
                arrays[name] = None
            else:
                arrays[name] = array_over(data, data.data + row.start, dtype.numpy, row.rank, row + 1)
        return arrays


cdef int read_sizes(list sizes, int64_t* dims) except -1:
    if sizes is None or len(sizes) > MAX_RANK:
        raise ValueError(f"its shape is missing, or has more than {MAX_RANK} axes")
    for axis in range(len(sizes)):
        dims[axis] = whole(sizes[axis])
    return len(sizes)


cdef inline int64_t whole(number) except? -1:
    if type(number) is not int:
        raise ValueError(f"{number!r:.40} is not a whole number")
    return number
