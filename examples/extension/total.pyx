"""Sums a float32 tensor through mmrt's C API."""

import os

from mmrt.capi cimport mmrt_close, mmrt_get, mmrt_open, mmrt_package, mmrt_release, mmrt_tensor


def total(path, str name):
    cdef mmrt_tensor tensor
    cdef mmrt_package* package = mmrt_open(os.fsencode(path))
    try:
        mmrt_get(package, name.encode(), &tensor)
    finally:
        mmrt_close(package)  # the tensor outlives it

    cdef double result = 0
    cdef size_t i
    try:
        if <bytes>tensor.dtype != b"float32":
            raise TypeError(f"{name} is not float32")
        with nogil:
            for i in range(tensor.nbytes // sizeof(float)):
                result += (<const float*>tensor.data)[i]
        return result, [tensor.shape[axis] for axis in range(tensor.rank)]
    finally:
        mmrt_release(&tensor)
