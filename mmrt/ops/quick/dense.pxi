# Quick kernels for arithmetic on shapes, and for picking and placing elements.
# Uses no other include.

cdef enum:
    MOST_GATHERED = 1 << 18  # elements, past which the time is the work's, and NumPy lets other threads run

SLICE_MASKS = ("begin", "end", "ellipsis", "new_axis", "shrink_axis")


def reshape(ndarray x, ndarray shape):
    cdef int64_t[MOST_AXES] sizes
    cdef int axis, rank = read_sizes(shape, sizes)
    if rank < 0:
        return None
    for axis in range(rank):
        if sizes[axis] < -1:
            return None
    cdef cnp.PyArray_Dims dims = cnp.PyArray_Dims(<cnp.npy_intp*>sizes, rank)
    return cnp.PyArray_Newshape(x, &dims, cnp.NPY_CORDER)


def slice_(ndarray x, ndarray begin, ndarray size):
    cdef int64_t[MOST_AXES] starts, sizes
    if not read_sizes(begin, starts) == read_sizes(size, sizes) == x.ndim == 1:
        return None
    if not 0 <= starts[0] <= x.shape[0] or not -1 <= sizes[0] <= x.shape[0] - starts[0]:
        return None
    return x[starts[0] : x.shape[0] if sizes[0] == -1 else starts[0] + sizes[0]]


def strided_slice(
    long open_starts, long open_ends, long ellipses, long new_axes, long singles,
    ndarray x, ndarray begin, ndarray end, ndarray strides,
):
    cdef int64_t[MOST_AXES] starts, ends, steps
    cdef int axis, count = read_sizes(strides, steps)
    if ellipses or new_axes or not read_sizes(begin, starts) == read_sizes(end, ends) == count >= 0:
        return None
    cdef list key = []
    for axis in range(count):
        if steps[axis] != 1:
            return None
        if singles >> axis & 1:
            key.append(starts[axis])
        else:
            start = None if open_starts >> axis & 1 else starts[axis]
            key.append(slice(start, None if open_ends >> axis & 1 else ends[axis]))
    key.append(...)
    return x[tuple(key)]


def cast(cnp.dtype dtype not None, ndarray x):
    """Of indices and masks."""
    if not (is_index(x) or x.descr.type_num == cnp.NPY_BOOL):
        return None
    if dtype.type_num not in (cnp.NPY_INT32, cnp.NPY_INT64, cnp.NPY_BOOL, cnp.NPY_FLOAT32):
        return None
    return cnp.PyArray_Cast(x, dtype.type_num)


def product(bint keep_dims, ndarray x, ndarray axis):
    cdef int64_t[MOST_AXES] factors, axes
    cdef int position, count = read_sizes(x, factors)
    cdef uint64_t total = 1  # unsigned, so that it wraps
    if x.ndim != 1 or count < 0 or read_sizes(axis, axes) != 1 or axes[0]:
        return None
    for position in range(count):
        total *= <uint64_t>factors[position]
    axes[0] = 1
    cdef ndarray result = new_array(keep_dims, axes, x)
    if x.descr.type_num == cnp.NPY_INT32:
        (<int32_t*>result.data)[0] = <int32_t>total
    else:
        (<int64_t*>result.data)[0] = total
    return result


def pack_scalars(long axis, ndarray first, *others):
    if axis or first.ndim or not is_index(first):
        return None
    cdef ndarray part, result = new_vector(1 + len(others), first.descr.type_num)
    cdef Py_ssize_t position = 0
    copy_items(result, 0, first, 0, 1)
    for part in others:
        if part.ndim or part.descr.type_num != first.descr.type_num:
            return None
        position += 1
        copy_items(result, position, part, 0, 1)
    return result


def concat(*inputs):
    cdef int64_t[MOST_AXES] axes
    cdef Py_ssize_t count = len(inputs) - 1
    if count < 1 or read_sizes(<ndarray>inputs[count], axes) != 1 or not -MOST_AXES < axes[0] < MOST_AXES:
        return None
    return cnp.PyArray_Concatenate(inputs[:count], axes[0])


def gather(long batch_dims, ndarray params, ndarray indices, ndarray axis=None):
    cdef int64_t[MOST_AXES] axes
    if batch_dims or axis is not None and (read_sizes(axis, axes) != 1 or axes[0]):
        return None
    return rows_at(params, indices, indices.ndim, 1)


def gather_along(long axis, ndarray params, ndarray indices):
    """A scalar picks a view, so a loop over any axis of any tensor reads each element once."""
    if not (is_index(indices) and -params.ndim <= axis < params.ndim and cnp.PyArray_SIZE(params)):
        return None
    axis += params.ndim if axis < 0 else 0
    if not indices.ndim:
        return params[(slice(None),) * axis + (index_at(indices, 0), ...)]
    return None if axis else rows_at(params, indices, indices.ndim, 1)


def unsqueeze(ndarray x, ndarray axes):
    cdef int64_t[MOST_AXES] listed
    if read_sizes(axes, listed) != 1 or not -x.ndim - 1 <= listed[0] <= x.ndim:
        return None
    return x[(slice(None),) * (listed[0] + (x.ndim + 1 if listed[0] < 0 else 0)) + (None, ...)]


def slice_one_axis(ndarray x, ndarray start, ndarray end, ndarray axis, ndarray step):
    cdef int64_t[MOST_AXES] starts, ends, axes, steps
    axes[0], steps[0] = 0, 1
    if not read_sizes(start, starts) == read_sizes(end, ends) == 1:
        return None
    if read_sizes(axis, axes) not in (0, 1) or read_sizes(step, steps) not in (0, 1):
        return None
    if steps[0] != 1 or not -x.ndim <= axes[0] < x.ndim or ends[0] == INT32_MAX:
        return None
    return x[(slice(None),) * (axes[0] + (x.ndim if axes[0] < 0 else 0)) + (slice(starts[0], ends[0]), ...)]


def gather_elements(long axis, ndarray params, ndarray indices):
    """Along the last axis of a matrix, as a BERT finds the type of each position."""
    if not (axis in (1, -1) and params.ndim == indices.ndim == 2 and indices.shape[0] <= params.shape[0]):
        return None
    if not (is_index(indices) and cnp.PyArray_ISCARRAY_RO(params)) or cnp.PyArray_SIZE(indices) > MOST_GATHERED:
        return None
    cdef ndarray result = new_array(2, <int64_t*>indices.shape, params)
    cdef ndarray flat = cnp.PyArray_Ravel(indices, cnp.NPY_CORDER)
    cdef int64_t at, index
    for at in range(flat.shape[0]):
        index = index_at(flat, at)
        if not 0 <= index < params.shape[1]:
            return None
        copy_items(result, at, params, at // indices.shape[1] * params.shape[1] + index, 1)
    return result


def gather_points(long batch_dims, ndarray params, ndarray indices):
    if batch_dims or not indices.ndim:
        return None
    return rows_at(params, indices, indices.ndim - 1, indices.shape[indices.ndim - 1])


cdef ndarray rows_at(ndarray params, ndarray indices, int rank, Py_ssize_t depth):
    """Take a whole row for each place along the first `rank` axes of `indices`, where `depth` of them address it."""
    cdef int64_t[MOST_AXES] sizes
    if not (is_index(indices) and cnp.PyArray_ISCARRAY_RO(params)):
        return None
    if not 0 < depth <= params.ndim or rank + params.ndim - depth > MOST_AXES:
        return None
    cdef Py_ssize_t at, axis, count = cnp.PyArray_SIZE(indices) // depth
    cdef Py_ssize_t width = cnp.PyArray_MultiplyList(params.shape + depth, params.ndim - depth)
    cdef int64_t row, index
    if count * (<double>width) > MOST_GATHERED:
        return None
    for axis in range(rank + params.ndim - depth):
        sizes[axis] = indices.shape[axis] if axis < rank else params.shape[axis - rank + depth]
    cdef ndarray result = new_array(rank + params.ndim - depth, sizes, params)
    cdef ndarray flat = indices if indices.ndim <= 1 else cnp.PyArray_Ravel(indices, cnp.NPY_CORDER)
    for at in range(count):
        row = 0
        for axis in range(depth):
            index = index_at(flat, at * depth + axis)
            if not 0 <= index < params.shape[axis]:
                return None
            row = row * params.shape[axis] + index
        copy_items(result, at * width, params, row * width, width)
    return result


def integer_range(ndarray start, ndarray limit, ndarray delta):
    if start.ndim or limit.ndim or delta.ndim or not (is_index(start) and is_index(limit) and is_index(delta)):
        return None
    cdef int64_t at, first = index_at(start, 0), end = index_at(limit, 0)
    if index_at(delta, 0) != 1 or not 0 <= first <= end <= MOST_GATHERED:
        return None
    cdef ndarray result = new_vector(end - first, start.descr.type_num)
    for at in range(end - first):
        if start.descr.type_num == cnp.NPY_INT32:
            (<int32_t*>result.data)[at] = <int32_t>(first + at)
        else:
            (<int64_t*>result.data)[at] = first + at
    return result


def where(ndarray condition):
    if condition.ndim != 1 or condition.descr.type_num != cnp.NPY_BOOL:
        return None
    cdef ndarray found = cnp.PyArray_Nonzero(condition)[0]
    cdef int64_t[2] sizes = [found.shape[0], 1]
    cdef cnp.PyArray_Dims dims = cnp.PyArray_Dims(<cnp.npy_intp*>sizes, 2)
    return cnp.PyArray_Newshape(found, &dims, cnp.NPY_CORDER)


def tile_column(ndarray x, ndarray multiples):
    """Widens a column of bools, as an embedding lookup does to blank its empty rows."""
    cdef int64_t[MOST_AXES] counts
    if x.ndim != 2 or x.shape[1] != 1 or x.descr.type_num != cnp.NPY_BOOL:
        return None
    if read_sizes(multiples, counts) != 2 or counts[0] != 1:
        return None
    cdef ndarray result = new_matrix(x.shape[0], counts[1], cnp.NPY_BOOL)
    cdef Py_ssize_t row
    for row in range(x.shape[0]):
        memset(result.data + row * counts[1], x.data[row * x.strides[0]], counts[1])
    return result


def equal_strings(ndarray x, ndarray y):
    """Compares each string with one, as a vocabulary does with its mask."""
    if y.ndim or not x.descr.type_num == y.descr.type_num == cnp.NPY_OBJECT:
        return None
    cdef bytes text, wanted = string_at(y, 0)
    cdef ndarray strings = plain(x), result = cnp.PyArray_SimpleNew(x.ndim, x.shape, cnp.NPY_BOOL)
    cdef Py_ssize_t at
    for at in range(cnp.PyArray_SIZE(x)):
        text = string_at(strings, at)
        result.data[at] = len(text) == len(wanted) and memcmp(<char*>text, <char*>wanted, len(text)) == 0
    return result


def one_hot(long axis, ndarray indices, ndarray depth, ndarray on, ndarray off):
    cdef int64_t[MOST_AXES] sizes
    if axis != -1 or not is_index(indices) or indices.ndim >= MOST_AXES or read_sizes(depth, sizes) != 1:
        return None
    if on.ndim or off.ndim or not on.descr.type_num == off.descr.type_num == cnp.NPY_FLOAT32 or (<int32_t*>off.data)[0]:
        return None
    cdef int64_t at, place, width = sizes[0]
    for at in range(indices.ndim):
        sizes[at] = indices.shape[at]
    sizes[indices.ndim] = width
    cdef ndarray result = cnp.PyArray_ZEROS(indices.ndim + 1, <cnp.npy_intp*>sizes, cnp.NPY_FLOAT32, False)
    cdef ndarray places = cnp.PyArray_Ravel(indices, cnp.NPY_CORDER)
    for at in range(places.shape[0]):
        place = index_at(places, at)
        if 0 <= place < width:
            (<float*>result.data)[at * width + place] = (<float*>on.data)[0]
    return result
