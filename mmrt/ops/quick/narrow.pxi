# The quick kernel for rows of an embedding that is a narrow matrix of integers, as `storage/narrow.py` lays it out.
# Uses no other include.

cdef enum:
    MOST_CELLS = 128  # of one segment

ctypedef fused Level:
    int8_t
    int16_t


cdef inline void scale_levels(float* out, const Level* levels, Py_ssize_t count, float scale) noexcept nogil:
    cdef Py_ssize_t at
    for at in range(count):
        out[at] = levels[at] * scale


def narrow_gather(tuple form, bint counts_back, ndarray cells, ndarray indices):
    """A negative index is left to the definition, whether or not it `counts_back`."""
    cdef Py_ssize_t segment, depth, rows
    numbers, segment, (_, rows), depth = form
    if numbers not in ("int16", "int8") or not is_index(indices) or indices.ndim >= MOST_AXES:
        return None
    if cells.ndim != 3 or cells.descr.type_num != cnp.NPY_FLOAT32 or not cnp.PyArray_ISCARRAY_RO(cells):
        return None
    cdef bint is_int8 = numbers == "int8"
    cdef Py_ssize_t per_cell = 4 if is_int8 else 2, lines = cells.shape[1], width = cells.shape[2]
    if not 0 < segment <= MOST_CELLS * per_cell or segment % 4 or not 0 < depth <= lines * per_cell:
        return None
    cdef Py_ssize_t padded = (depth + 3) // 4 * 4, segments = (padded + segment - 1) // segment
    if lines != padded // per_cell + segments * (1 + is_int8) or rows > cells.shape[0] * width:
        return None
    cdef int64_t[MOST_AXES] sizes
    for axis in range(indices.ndim + 1):
        sizes[axis] = indices.shape[axis] if axis < indices.ndim else depth
    cdef ndarray flat = cnp.PyArray_Ravel(indices, cnp.NPY_CORDER), result = new_array(indices.ndim + 1, sizes, cells)
    cdef float[MOST_CELLS] column
    cdef const float* line
    cdef const float* levels
    cdef float* out = <float*>result.data
    cdef Py_ssize_t at, row, start, count, cell, taken
    for at in range(cnp.PyArray_SIZE(flat)):
        row = index_at(flat, at)
        if not 0 <= row < rows:
            return None
        line, start = <const float*>cells.data + row // width * lines * width + row % width, 0
        while start < depth:
            line += is_int8 * width
            count, taken = min(segment, padded - start) // per_cell, min(segment, depth - start)
            if width > 1:
                for cell in range(count):
                    memcpy(&column[cell], line + cell * width, sizeof(float))
            levels = line if width == 1 else &column[0]
            if is_int8:
                scale_levels(out, <const int8_t*>levels, taken, line[count * width])
            else:
                scale_levels(out, <const int16_t*>levels, taken, line[count * width])
            line, out, start = line + (count + 1) * width, out + taken, start + taken
    return result
