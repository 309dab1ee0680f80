# cython: boundscheck=False, wraparound=False
"""The loops over every token of a text: cutting it into words, and joining those into n-grams."""

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize, PyBytes_GET_SIZE
from libc.stdint cimport int64_t
from libc.string cimport memcpy

from mmrt.ops._vectors cimport contiguous, new_vector, set_item, string_at

from mmrt.errors import InvalidArgumentError

cnp.import_array()


cdef inline bint is_space(char byte) noexcept:
    return byte == b" " or b"\t" <= byte <= b"\r"


cdef Py_ssize_t take_words(bytes text, cnp.ndarray into, Py_ssize_t first) except -1:
    """Count a text's words. With an array `into`, also write them from `first` on."""
    cdef const char* data = PyBytes_AS_STRING(text)
    cdef Py_ssize_t start, at = 0, count = 0, size = PyBytes_GET_SIZE(text)
    cdef bint inside = False, after_space = True
    if into is None:  # without branches, which word lengths would defeat
        for at in range(size):
            inside = not is_space(data[at])
            count += inside & after_space
            after_space = not inside
        return count
    while at < size:
        start = at
        while at < size and not is_space(data[at]):
            at += 1
        if at > start:
            set_item(into, first + count, PyBytes_FromStringAndSize(data + start, at - start))
            count += 1
        at += 1
    return count


def words(texts):
    """Return the runs between ASCII white space in all the texts, and how many each text has."""
    cdef cnp.ndarray given = contiguous(texts, cnp.NPY_OBJECT)
    cdef Py_ssize_t row, total = 0, count = cnp.PyArray_SIZE(given)
    cdef cnp.ndarray lengths = new_vector(count, cnp.NPY_INT64)
    for row in range(count):
        (<int64_t*>lengths.data)[row] = take_words(string_at(given, row), None, 0)
        total += (<int64_t*>lengths.data)[row]
    cdef cnp.ndarray found = new_vector(total, cnp.NPY_OBJECT)
    total = 0
    for row in range(count):
        total += take_words(string_at(given, row), found, total)
    return found, lengths


@cython.final
cdef class PaddedRow:
    """The tokens from `start` on, with `left` at every place before them and `right` at every place after."""

    cdef cnp.ndarray tokens
    cdef bytes separator, left, right
    cdef int64_t start, length

    cdef inline bytes token(self, int64_t place):
        if 0 <= place < self.length:
            return string_at(self.tokens, self.start + place)
        return self.left if place < 0 else self.right

    cdef bytes joined(self, int64_t first, int64_t width):
        if width == 1:
            return self.token(first)
        cdef Py_ssize_t gap = PyBytes_GET_SIZE(self.separator), size = -gap
        cdef int64_t place
        for place in range(first, first + width):
            size += gap + PyBytes_GET_SIZE(self.token(place))
        cdef bytes token, result = PyBytes_FromStringAndSize(NULL, size)
        cdef char* at = PyBytes_AS_STRING(result)
        for place in range(first, first + width):
            if place > first:
                memcpy(at, PyBytes_AS_STRING(self.separator), gap)
                at += gap
            token = self.token(place)
            memcpy(at, PyBytes_AS_STRING(token), PyBytes_GET_SIZE(token))
            at += PyBytes_GET_SIZE(token)
        return result


cdef int64_t count_windows(int64_t length, list windows) except -1:
    cdef int width, pad
    cdef int64_t count = 0
    for width, pad in windows:
        count += max(length + 2LL * pad - width + 1, 0)
    return count


def ngrams(
    tokens, lengths, list windows not None, whole, bytes separator not None, bytes left not None, bytes right not None
):
    """Return the n-grams of rows of `tokens` that have these `lengths`, and how many each row has.

    `windows` lists the width of each kind of n-gram, and the padding on each side of a row for it. A row that has
    tokens but no n-gram becomes one, with the padding `whole`, unless that is None.
    """
    cdef PaddedRow text = PaddedRow()
    text.tokens, text.separator, text.left, text.right = contiguous(tokens, cnp.NPY_OBJECT), separator, left, right
    cdef cnp.ndarray given = contiguous(lengths, cnp.NPY_INT64)
    cdef const int64_t* length = <int64_t*>given.data
    cdef int64_t row, first, count, total = 0, rows = cnp.PyArray_SIZE(given), remaining = cnp.PyArray_SIZE(text.tokens)
    cdef cnp.ndarray counts = new_vector(rows, cnp.NPY_INT64)
    cdef int width, pad
    for row in range(rows):
        if not 0 <= length[row] <= remaining:
            raise InvalidArgumentError("its splits do not fit its tokens")
        remaining -= length[row]
        count = count_windows(length[row], windows) or (length[row] > 0 and whole is not None)
        (<int64_t*>counts.data)[row] = count
        total += count
    cdef cnp.ndarray found = new_vector(total, cnp.NPY_OBJECT)
    total = 0
    for row in range(rows):
        text.length, count = length[row], total
        for width, pad in windows:
            for first in range(-pad, text.length + pad - width + 1):
                set_item(found, total, text.joined(first, width))
                total += 1
        if total - count < (<int64_t*>counts.data)[row]:
            if (pad := whole) < 0:
                raise InvalidArgumentError("pad_width must not be negative when there are no ngram_widths")
            set_item(found, total, text.joined(-pad, text.length + 2LL * pad))
            total += 1
        text.start += text.length
    return found, counts
