# cython: wraparound=False
"""Quicksort and quickselect that make the same comparisons as TensorFlow's, which are GNU's C++ library's.

NaN is neither above nor below any key, so where it ends up, and what it holds apart, depends on every step.
"""

import numpy as np

ctypedef Py_ssize_t ssize

cdef enum:
    SHORT_SORT = 16  # spans of up to this many keys are left to insertion
    SHORT_SELECTION = 3


cdef class Ordering:
    """The positions of `keys`, and the steps that bring them towards the order of rising keys."""

    cdef const double[::1] keys
    cdef ssize[::1] order
    cdef int most_splits  # of one span, past which the time would become quadratic

    def __cinit__(self, keys):
        self.keys = np.ascontiguousarray(keys, np.float64)
        self.order = np.arange(len(keys))
        self.most_splits = 2 * (len(keys).bit_length() - 1)

    cdef bint less(self, ssize a, ssize b) except -1:
        return self.keys[self.order[a]] < self.keys[self.order[b]]

    cdef int swap(self, ssize a, ssize b) except -1:
        self.order[a], self.order[b] = self.order[b], self.order[a]
        return 0

    cdef ssize median(self, ssize a, ssize b, ssize c) except -1:
        if self.less(a, b):
            return b if self.less(b, c) else c if self.less(a, c) else a
        return a if self.less(a, c) else c if self.less(b, c) else b

    cdef ssize split(self, ssize start, ssize end) except -1:
        """Partition a span round the median of three keys, and return where its upper part starts."""
        self.swap(start, self.median(start + 1, (start + end) // 2, end - 1))
        cdef ssize low = start + 1, high = end - 1
        while True:
            while self.less(low, start):
                low += 1
            while self.less(start, high):
                high -= 1
            if low >= high:
                return low
            self.swap(low, high)
            low, high = low + 1, high - 1

    cdef int sort_at_once(self, ssize start, ssize end) except -1:
        span = np.asarray(self.order)[start:end]
        span[:] = span[np.asarray(self.keys)[span].argsort(kind="stable")]
        return 0

    cdef int split_into_short_spans(self, ssize start, ssize end, int splits) except -1:
        if end - start <= SHORT_SORT:
            return 0
        if splits == self.most_splits:
            return self.sort_at_once(start, end)
        cdef ssize middle = self.split(start, end)
        self.split_into_short_spans(start, middle, splits + 1)
        return self.split_into_short_spans(middle, end, splits + 1)

    cdef int insert_each(self, ssize start, ssize end) except -1:
        """Move each key down past larger ones. One of the first few that is below the very first passes them all."""
        cdef ssize at, position
        cdef bint to_front
        for position in range(start + 1, end):
            at, to_front = position, position < start + SHORT_SORT and self.less(position, start)
            while at > start and (to_front or self.less(at, at - 1)):
                self.swap(at, at - 1)
                at -= 1
        return 0


def quicksort(keys):
    """Return the positions of a vector's keys in rising order."""
    cdef Ordering ordering = Ordering(keys)
    ordering.split_into_short_spans(0, len(keys), 0)
    ordering.insert_each(0, len(keys))
    return np.asarray(ordering.order)


def quickselect(keys, ssize rank):
    """Return the position of the key that has `rank` keys below it."""
    cdef Ordering ordering = Ordering(keys)
    cdef ssize start = 0, end = len(keys), middle
    for _ in range(ordering.most_splits):
        if end - start <= SHORT_SELECTION:
            break
        middle = ordering.split(start, end)
        start, end = (middle, end) if middle <= rank else (start, middle)
    if end - start > SHORT_SELECTION:
        ordering.sort_at_once(start, end)
    else:
        ordering.insert_each(start, end)
    return ordering.order[rank]
