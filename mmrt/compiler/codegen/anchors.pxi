# Heads: GEMMs, windows and Winograd convolutions, each of which takes the maps after it as its ending.

cdef enum:
    SMALL_WEIGHTS = 128 << 10  # floats that every thread can afford to read
    SCORES_OVER_KEYS = 4       # how many times larger than its B a product's A or result is in long attention


@cython.final
@cython.no_gc
cdef class Head(Work):
    """`fields` are the step's words up to its ending, as numbers and operands."""

    cdef int kind
    cdef list fields
    cdef tuple reads
    cdef ssize evenly          # its output's rows need one stride only within runs of this many
    cdef bint has_whole_rows   # it loses little by doing whole rows in each task, so it can take reductions
    cdef bint is_one_gemm      # of one batch and one group, so that any range of its rows can be computed
    cdef bint runs_in_bands    # a GEMM of one group, whose B stays in L2 or is small beside what a band saves
    cdef bint keeps_partial_sums  # in its output
    cdef Buffer pixels         # its input, if it reads that in order, as `pixel_count` rows of `depth`
    cdef ssize pixel_count, depth
    cdef ssize image_rows      # for a window, its output's, and how many of them one window overlaps
    cdef double overlap


cdef Head add_head(int kind, Value out, list fields, tuple reads, ssize evenly):
    cdef Head head = Head.__new__(Head)
    head.kind, head.fields, head.reads, head.evenly, head.out = kind, fields, reads, evenly, out.rows(&out.axes)
    head.columns = size_from_end(&out.axes, 1)
    head.rows = out.size // head.columns
    for buffer in reads:
        (<Buffer>buffer).readers += 1
    out.recorder.work.append(head)
    return head


cpdef str panels_key(k, n, bint transposed):
    return f"panels {k}x{n}{' transposed' if transposed else ''}"


cdef Value stored_layout(Value weights, str key, tuple shape):
    """Return the package's copy, in another layout, of the constant that `weights` is the whole of."""
    cdef Buffer buffer = weights.memory()
    found = buffer.layouts.get(key) if buffer.layouts and not weights.offset and weights.size == buffer.size else None
    if found is None or found.shape != shape or not cnp.PyArray_IS_C_CONTIGUOUS(<cnp.ndarray?>found):
        return None
    return weights.recorder.constant(found, None)


def stored_filters(Value weights not None, str key, tuple shape):
    """Return filters of `shape` that were derived from `weights`. They exist only in panels, for a GEMM to read."""
    cdef Axes axes
    read_shape(&axes, shape)
    cdef ssize size = make_row_major(&axes), n = size_from_end(&axes, 1)
    cdef Value packed = stored_layout(weights, key, (ceil_div(n, MMRT_PANEL), size // n, MMRT_PANEL))
    if packed is None or not weights.is_row_major():
        return None
    cdef Buffer buffer = new_buffer(size, CONSTANT)
    buffer.layouts = {panels_key(size // n, n, False): packed.buffer.array}
    return new_value(weights.recorder, buffer, 0, &axes)


cdef Value gemm(Rows a, list spans, Value b, const Axes* shape, ssize groups, ssize group_stride, bint has_filler):
    """Multiply the rows `a` by `b`, which is one matrix or has all the leading axes of the result's `shape`.

    `spans` has the offset and the length of each run of a row of `a`. With `has_filler`, a -0 in `b` multiplies nothing.
    """
    cdef ssize last = b.axes.rank - 1, k = b.axes.sizes[last - 1], n = b.axes.sizes[last], batches = b.size // k // n
    cdef ssize b_row = b.axes.strides[last - 1], column = b.axes.strides[last] if n > 1 else 1
    cdef Value packed = None, out = b.recorder.new(shape)
    if b.memory().layouts and batches == 1 and (groups == 1 or n // groups % MMRT_PANEL == 0):
        if b.is_row_major() or (b_row == 1 and column == k):
            packed = stored_layout(b, panels_key(k, n, not b.is_row_major()), (ceil_div(n, MMRT_PANEL), k, MMRT_PANEL))
    cdef Rows weights = (
        new_rows(b.buffer, b.offset, merged(last - 1, b.axes.sizes, b.axes.strides), column) if packed is None
        else even_rows(packed.buffer, 0, 1, 0, 1)
    )
    cdef ssize m = out.size // n // batches
    fields = [batches, m, n, groups, packed is not None, has_filler, group_stride, b_row, len(spans) // 2, *spans, a, weights]
    cdef Head head = add_head(GEMM_STEP, out, fields, (a.buffer, weights.buffer), m)
    head.keeps_partial_sums = packed is None or k > PACKED_DEPTH or has_filler
    cdef bint has_small_b = k * n <= SMALL_WEIGHTS
    cdef bint is_long_attention = not has_small_b and b.buffer.base != CONSTANT and m >= SCORES_OVER_KEYS * min(k, n)
    head.is_one_gemm, head.runs_in_bands = batches == groups == 1, groups == 1 and (has_small_b or is_long_attention)
    head.has_whole_rows = head.runs_in_bands and (m >= n or batches > 1 or n <= 64 or is_long_attention)
    if a.offset == 0 and a.steps_by(k) and spans == [0, k]:
        head.pixels, head.pixel_count, head.depth = a.buffer, head.rows, k
    return out


def matmul(Value a not None, Value b not None):
    expect(a.axes.rank >= 2 and b.axes.rank >= 2)
    cdef ssize m = size_from_end(&a.axes, 2), k = size_from_end(&a.axes, 1), n = size_from_end(&b.axes, 1)
    expect(k == size_from_end(&b.axes, 2))
    cdef Axes shape
    broadcast_shapes(&shape, &a.axes, &b.axes)
    cdef ssize* last = shape.sizes + shape.rank - 2
    last[0], last[1] = k, n
    b = b.reshape((k, n)) if b.size == k * n else b.broadcast(&shape)
    last[0], last[1] = m, k
    cdef Rows rows = a.with_unit_columns().rows(&shape)
    last[1] = n
    return gemm(rows, [0, k], b, &shape, 1, 0, False)


def convolve(Value x not None, Value w not None, tuple strides, tuple dilations, tuple outputs, bint has_filler):
    """Convolve `x`, which is channels last and has its padding, as one GEMM that reads each window where it lies."""
    x = x.with_unit_columns()
    cdef ssize rank = len(outputs), depth = w.axes.sizes[rank], count = w.axes.sizes[rank + 1], axis, tap, taps, step
    expect(x.axes.rank == w.axes.rank == rank + 2)
    cdef ssize groups = x.axes.sizes[rank + 1] // depth, run = depth
    cdef Axes moves = x.axes
    cdef list offsets = [0]
    for axis in range(rank):
        expect(max(strides[axis], dilations[axis]) <= MAX_WINDOW)
        taps, step = w.axes.sizes[axis], moves.strides[axis + 1] * dilations[axis]
        if axis == rank - 1 and groups == 1 and step == depth:  # a row of the window is one run in memory
            run *= taps
        else:
            expect(len(offsets) * taps <= MOST_KEPT)
            offsets = [offset + tap * step for offset in offsets for tap in range(taps)]
        moves.sizes[axis + 1] = outputs[axis]
        moves.strides[axis + 1] *= strides[axis]
    moves.sizes[rank + 1] = count
    cdef Rows rows = new_rows(x.buffer, x.offset, merged(rank + 1, moves.sizes, moves.strides), 1)
    spans = [word for offset in offsets for word in (offset, run)]
    return gemm(rows, spans, w.reshape((w.size // count, count)), &moves, groups, depth, has_filler)


cdef list images(Value x, tuple pads, tuple outputs):
    expect(x.axes.rank == 4)
    cdef Rows rows = even_rows(x.buffer, x.offset, x.axes.sizes[0], x.axes.strides[0], 1)
    expect(max(pads[0][0], pads[1][0]) <= MAX_WINDOW)
    return [rows, *x.shape, x.axes.strides[1], x.axes.strides[2], pads[0][0], pads[1][0], *outputs]


def winograd_keys(size):
    """Return the keys of a filter's transform for patches of `size`, and of its gains."""
    return f"winograd {size}", "winograd gains"


def winograd(Value x not None, Value w not None, ssize size, tuple pads, tuple outputs):
    """Convolve through the transformed filters that the package has for `w`, or return None."""
    cdef ssize depth = size_from_end(&w.axes, 2), count = size_from_end(&w.axes, 1)
    key, gains_key = winograd_keys(size)
    cdef Value stored = stored_layout(w, key, ((size + 2) * (size + 2), ceil_div(count, MMRT_PANEL), depth, MMRT_PANEL))
    cdef Value gains = stored_layout(w, gains_key, (depth,))
    if stored is None or gains is None or not w.is_row_major():
        return None
    x = x.with_unit_columns()
    cdef Value out = x.recorder.new_of((x.axes.sizes[0], *outputs, count))
    fields = [*images(x, pads, outputs), size // 2, count]
    fields += [even_rows((<Value>constant).buffer, 0, 1, 0, 1) for constant in (stored, w, gains)]
    add_head(WINOGRAD_STEP, out, fields, (x.buffer,), outputs[0] * outputs[1])
    return out


def window(
    str kind, Value x not None, Value w, tuple taps, tuple strides, tuple dilations, tuple pads, tuple outputs,
    bint zero_padded=False,
):
    """Slide a window over `x`, which is channels last. With `zero_padded`, a maximum takes the padding for zeros."""
    expect(max(*taps, *strides, *dilations) <= MAX_WINDOW)
    x = x.with_unit_columns()
    fields, reads = [*images(x, pads, outputs), WINDOW_KINDS[kind], zero_padded, *taps, *strides, *dilations], (x.buffer,)
    if w is not None:
        w = w if w.is_row_major() else x.recorder.copy(w, None)
        fields.append(even_rows(w.memory(), w.offset, 1, 0, 1))
        reads = x.buffer, w.buffer
    cdef ssize channels = x.axes.sizes[3]
    cdef Value out = x.recorder.new_of((x.axes.sizes[0], *outputs, channels))
    cdef Head head = add_head(WINDOW_STEP, out, fields, reads, outputs[1])
    head.image_rows = x.axes.sizes[0] * outputs[0]
    head.has_whole_rows = head.image_rows > 1
    head.overlap = <double>max((taps[0] - 1) * dilations[0] + 1 - strides[0], 0) / <double>strides[0]
    if x.offset == 0 and x.axes.strides[1] == x.axes.sizes[2] * channels and x.axes.strides[2] == channels and x.is_row_major():
        head.pixels, head.pixel_count, head.depth = x.buffer, x.size // channels, channels
    return out
