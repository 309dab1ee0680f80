# Quick kernels for sparse tensors, and for the embedding lookups that read them.
# Uses no other include.

cdef enum Combiner:
    SUM, MEAN, SQRT_N

# Odd, and not known to a client, who might otherwise send ids that all collide.
cdef uint64_t SCATTER = int.from_bytes(os.urandom(8), "little") | 1


cdef inline bint are_indices(ndarray indices, int rank) noexcept:
    return rank > 0 and indices.ndim == 2 and indices.shape[1] == rank and indices.descr.type_num == cnp.NPY_INT64


cdef inline int64_t position_of(const int64_t* index, const int64_t* sizes, int rank) noexcept:
    """Return an index's row-major position, or -1 if it is out of range."""
    cdef int64_t position = 0
    cdef int axis
    for axis in range(rank):
        if not 0 <= index[axis] < sizes[axis]:
            return -1
        position = position * sizes[axis] + index[axis]
    return position


def sparse_reshape(ndarray given, ndarray shape, ndarray new_shape):
    cdef int64_t[MOST_AXES] sizes, new_sizes
    cdef int axis, unknown = -1, rank = read_sizes(shape, sizes), new_rank = read_sizes(new_shape, new_sizes)
    if not are_indices(given, rank) or new_rank <= 0:
        return None
    for axis in range(new_rank):
        if new_sizes[axis] == -1 and unknown < 0:
            unknown, new_sizes[axis] = axis, 1
    cdef int64_t at, position, total = byte_size(sizes, rank, 1), known = byte_size(new_sizes, new_rank, 1)
    if total < 0 or (known != total if unknown < 0 else known <= 0 or total % known):
        return None
    if unknown >= 0:
        new_sizes[unknown] = total // known
    cdef bint is_same = rank == new_rank and memcmp(sizes, new_sizes, rank * sizeof(int64_t)) == 0
    cdef ndarray indices = plain(given)
    cdef ndarray moved = indices if is_same else new_matrix(given.shape[0], new_rank, cnp.NPY_INT64)
    for at in range(given.shape[0]):
        position = position_of(<int64_t*>indices.data + at * rank, sizes, rank)
        if position < 0:
            return None
        for axis in reversed(range(0 if is_same else new_rank)):
            (<int64_t*>moved.data)[at * new_rank + axis] = position % new_sizes[axis]
            position //= new_sizes[axis]
    cdef ndarray result_shape = new_vector(new_rank, cnp.NPY_INT64)
    for axis in range(new_rank):
        (<int64_t*>result_shape.data)[axis] = new_sizes[axis]
    return moved, result_shape


def sparse_to_dense(ndarray given, ndarray shape, ndarray values, ndarray default):
    """For indices that are in order."""
    cdef int64_t[MOST_AXES] sizes
    cdef int rank = read_sizes(shape, sizes)
    if not are_indices(given, rank) or values.ndim != 1 or values.shape[0] != given.shape[0]:
        return None
    if default.ndim or default.descr.type_num != values.descr.type_num:
        return None
    cdef ndarray indices = plain(given), listed = plain(values), result = new_array(rank, sizes, values)
    cdef int64_t at, position, done = 0, total = cnp.PyArray_SIZE(result)
    for at in range(given.shape[0] + 1):
        position = position_of(<int64_t*>indices.data + at * rank, sizes, rank) if at < given.shape[0] else total
        if position < done:
            return None
        while done < position:
            copy_items(result, done, default, 0, 1)
            done += 1
        if at < given.shape[0]:
            copy_items(result, position, listed, at, 1)
            done += 1
    return result


def fill_empty_rows(ndarray given, ndarray values, ndarray shape, ndarray default):
    """For rows that are in order."""
    cdef int64_t[MOST_AXES] sizes
    cdef int rank = read_sizes(shape, sizes)
    if not are_indices(given, rank) or values.ndim != 1 or values.shape[0] != given.shape[0]:
        return None
    if default.ndim or default.descr.type_num != values.descr.type_num:
        return None
    # A copy, as the rows are read twice, and another thread may be writing to a feed.
    cdef ndarray indices = cnp.PyArray_NewCopy(given, cnp.NPY_CORDER), empty = new_vector(sizes[0], cnp.NPY_BOOL)
    cdef const int64_t* index = <int64_t*>indices.data
    cdef int64_t at, row = 0, count = given.shape[0], total = count + sizes[0], done = 0
    memset(empty.data, True, sizes[0])
    for at in range(count):
        if not row <= index[at * rank] < sizes[0]:
            return None
        row = index[at * rank]
        total -= empty.data[row]
        empty.data[row] = False
    cdef ndarray filled = new_matrix(total, rank, cnp.NPY_INT64), places = new_vector(count, cnp.NPY_INT64)
    cdef ndarray listed = plain(values), filled_values = new_rows(total, values)
    memset(filled.data, 0, total * rank * sizeof(int64_t))
    at = 0
    for row in range(sizes[0]):
        if empty.data[row]:
            (<int64_t*>filled.data)[done * rank] = row
            copy_items(filled_values, done, default, 0, 1)
            done += 1
        while at < count and index[at * rank] == row:
            copy_items(filled, done * rank, indices, at * rank, rank)
            copy_items(filled_values, done, listed, at, 1)
            (<int64_t*>places.data)[at] = done
            at, done = at + 1, done + 1
    return filled, filled_values, empty, places


def unique(out_idx, ndarray x):
    if x.ndim != 1 or x.descr.type_num != cnp.NPY_INT64 or x.shape[0] >> 30 or out_idx != np.int32:
        return None
    cdef int bits = 1
    while 1LL << bits < 4 * x.shape[0]:  # a hash table that is mostly empty
        bits += 1
    cdef cnp.npy_intp size = 1LL << bits
    cdef ndarray table = cnp.PyArray_ZEROS(1, &size, cnp.NPY_INT32, False)
    cdef ndarray found = new_vector(x.shape[0], cnp.NPY_INT64), numbers = new_vector(x.shape[0], cnp.NPY_INT32)
    cdef int32_t* slots = <int32_t*>table.data  # each has 0, or 1 more than a position in `found`
    cdef int64_t* distinct = <int64_t*>found.data
    cdef int64_t at, value, slot
    cdef int32_t count = 0
    for at in range(x.shape[0]):
        value = index_at(x, at)
        slot = <uint64_t>value * SCATTER
        slot = (<uint64_t>slot ^ <uint64_t>slot >> 32) * SCATTER >> 64 - bits
        while slots[slot] and distinct[slots[slot] - 1] != value:
            slot = (slot + 1) & (size - 1)
        if not slots[slot]:
            distinct[count] = value
            count += 1
            slots[slot] = count
        (<int32_t*>numbers.data)[at] = slots[slot] - 1
    return found[:count], numbers


def combine_segments(Combiner combiner, ndarray data, ndarray indices, ndarray ids):
    """Adds up the rows of `data` that `indices` picks, or else all of them, by their sorted segment ids."""
    if data.descr.type_num != cnp.NPY_FLOAT32 or not data.ndim:
        return None
    if ids.ndim != 1 or not is_index(ids) or not ids.shape[0]:
        return None
    if indices is not None and (indices.ndim != 1 or not is_index(indices)):
        return None
    if ids.shape[0] != (data if indices is None else indices).shape[0] or not cnp.PyArray_ISCARRAY_RO(data):
        return None
    cdef int64_t last = index_at(ids, ids.shape[0] - 1)
    if not 0 <= last < 1LL << 31:
        return None
    cdef int64_t segment, row, column, start, at = 0, width = row_size(data)
    cdef ndarray result = new_rows(last + 1, data), sums = new_vector(width, cnp.NPY_FLOAT64)
    cdef double* total = <double*>sums.data
    cdef double divisor
    cdef const float* source
    cdef float* target = <float*>result.data
    for segment in range(last + 1):
        memset(total, 0, width * sizeof(double))
        start = at
        while at < ids.shape[0] and index_at(ids, at) == segment:
            row = at if indices is None else index_at(indices, at)
            if not 0 <= row < data.shape[0]:
                return None
            source = <float*>data.data + row * width
            for column in range(width):
                total[column] += source[column]
            at += 1
        if combiner != SUM and at - start > 1:
            divisor = at - start if combiner == MEAN else sqrt(at - start)
            for column in range(width):
                total[column] /= divisor
        for column in range(width):
            target[column] = <float>total[column]
        target += width
    return result if at == ids.shape[0] else None


def segment_sum(ndarray data, ndarray ids):
    return combine_segments(SUM, data, None, ids)


def sparse_product(bint adjoint_a, bint adjoint_b, ndarray given, ndarray values, ndarray shape, ndarray dense):
    cdef int64_t[MOST_AXES] sizes
    if adjoint_b or shape.ndim != 1 or read_sizes(shape, sizes) != 2 or not are_indices(given, 2):
        return None
    if not values.descr.type_num == dense.descr.type_num == cnp.NPY_FLOAT32:
        return None
    if values.ndim != 1 or values.shape[0] != given.shape[0]:
        return None
    if dense.ndim != 2 or dense.shape[0] != sizes[not adjoint_a]:
        return None
    cdef cnp.npy_intp[2] dims = [sizes[adjoint_a], dense.shape[1]]
    cdef ndarray result = cnp.PyArray_ZEROS(2, dims, cnp.NPY_FLOAT32, False)
    cdef ndarray indices = plain(given), factors = plain(values), rows = plain(dense)
    cdef int64_t at, row, inner, column, width = dims[1]
    cdef float factor
    cdef const float* source
    cdef float* target
    for at in range(values.shape[0]):
        row, inner = (<int64_t*>indices.data)[2 * at + adjoint_a], (<int64_t*>indices.data)[2 * at + (not adjoint_a)]
        if not (0 <= row < dims[0] and 0 <= inner < dense.shape[0]):
            return None
        factor = (<float*>factors.data)[at]
        source, target = <float*>rows.data + inner * width, <float*>result.data + row * width
        for column in range(width):
            target[column] += factor * source[column]
    return result
