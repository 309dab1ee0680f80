# Anchors: GEMMs, windows and Winograd convolutions, each of which takes the instructions after it as its post-ops.
# Uses operands.pxi: expect, Buffer, new_buffer and more; writer.pxi: Writer, put; values.pxi: Axes, read_shape,
#   make_row_major and more; recorder.pxi: MOST_NUMBERS, Work, swap_axes.

cdef enum:
    SMALL_WEIGHTS = 128 << 10  # floats that every thread can afford to read
    NARROW_RESULT = 64         # columns that threads would not split anyway
    SCORES_OVER_KEYS = 4       # how many times larger than its B a product's A or result is in long attention
    # The pixels of an image from which transforming narrow filters in each run beats a direct product of each kind.
    PIXELS_OVER_FLOAT32 = 6 * 6, PIXELS_OVER_INT16 = 12 * 12, PIXELS_OVER_INT8 = 24 * 24


@cython.final
@cython.no_gc
cdef class Anchor(Work):
    """`record` is what the step has in the bytecode between its kind and its post-ops."""

    cdef StepKind kind
    cdef bytes record
    cdef tuple reads
    cdef ssize run_rows        # its output's rows need one stride only within runs of this many
    cdef bint stands_alone     # it takes no post-ops, and its record names its output
    cdef bint has_whole_rows   # it loses little by doing whole rows in each task, so it can take reductions
    cdef bint is_one_gemm      # of one batch and one group, so that any range of its rows can be computed
    cdef bint runs_in_bands    # a GEMM of one group, whose B stays in L2 or is small beside what a band saves
    cdef bint takes_levels     # in its epilogue, as only the integer kernels do
    cdef bint keeps_partial_sums  # in its output
    cdef Buffer pixels         # its input, if it reads that in order, as `pixel_count` rows of `depth`
    cdef ssize pixel_count, depth
    cdef ssize image_rows      # for a window, its output's, and how many of them one window overlaps
    cdef double overlap


cdef Anchor add_anchor(StepKind kind, Value out, bytes record, tuple reads, ssize run_rows):
    cdef Anchor anchor = Anchor.__new__(Anchor)
    anchor.kind, anchor.record, anchor.reads, anchor.run_rows = kind, record, reads, run_rows
    anchor.out = out.rows(&out.axes)
    anchor.columns = size_from_end(&out.axes, 1)
    anchor.rows = out.size // anchor.columns
    for buffer in reads:
        (<Buffer>buffer).readers += 1
    out.recorder.work.append(anchor)
    return anchor


cpdef str panels_key(ssize k, ssize n, bint transposed):
    return f"panels {k}x{n}{' transposed' if transposed else ''}"


cdef bint is_strided_constant(Value weights) except -1:
    """Say whether `weights` is a constant that has layouts but is not row-major, and is no other view of it."""
    if not weights.memory().strided_layouts:
        return False
    strides = tuple([weights.axes.strides[axis] * <ssize>sizeof(float) for axis in range(weights.axes.rank)])
    array = <object>weights.buffer.array
    return array.shape == weights.shape and array.strides == strides


cdef Value stored_layout(Value weights, str key, tuple shape):
    """Return the package's copy, in another layout, of the constant that `weights` is the whole of."""
    cdef Buffer buffer = weights.memory()
    cdef dict layouts = buffer.strided_layouts if is_strided_constant(weights) else buffer.layouts
    cdef bint is_whole = not weights.offset and weights.size == buffer.size
    cdef cnp.ndarray found = layouts.get(key) if layouts and is_whole else None
    if found is None or found.ndim != len(shape) or not cnp.PyArray_IS_C_CONTIGUOUS(found):
        return None
    for axis in range(found.ndim):
        if found.shape[axis] != <ssize>shape[axis]:
            return None
    return weights.recorder.constant(found, None)


@primitive
def stored_filters(Value weights not None, str key, tuple shape):
    """Return filters of `shape` that were derived from `weights`. They exist only in panels, for a GEMM to read."""
    cdef Axes axes
    read_shape(&axes, shape)
    cdef ssize size = make_row_major(&axes), n = size_from_end(&axes, 1)
    cdef Value packed = stored_layout(weights, key, (ceil_div(n, MMRT_PANEL), size // n, MMRT_PANEL))
    if packed is None or not (weights.is_row_major() or is_strided_constant(weights)):
        return None
    cdef Buffer buffer = new_buffer(size, CONSTANT)
    buffer.layouts = {panels_key(size // n, n, False): packed.buffer.array}
    return new_value(weights.recorder, buffer, 0, &axes)


@primitive
def narrow_weights(Value cells not None, tuple shape, ssize depth, tuple narrow, Value step, Value zero):
    """Return weights of `shape` that exist only as the `cells` of a narrow matrix, with that `depth` and record.

    `step` and `zero` are those of the other factor's grid, if it has one.
    """
    cdef Axes axes
    read_shape(&axes, shape)
    cdef Buffer buffer = new_buffer(make_row_major(&axes), CONSTANT)
    expect(cells.memory().base == CONSTANT and cells.is_row_major() and not cells.offset)
    buffer.cells, buffer.depth, buffer.grid = cells.buffer, depth, ()
    buffer.layouts = cells.buffer.layouts
    cdef Narrow* record = &buffer.narrow
    record.numbers, record.segment, record.a, record.is_uniform, record.has_7_bits = narrow
    if step is not None:
        expect(zero is not None and step.size == zero.size == 1)
        buffer.grid = step.memory(), zero.memory()
        record.step = cells.recorder.writer.operand(one_row(step.buffer, step.offset))
        record.zero = cells.recorder.writer.operand(one_row(zero.buffer, zero.offset))
    return new_value(cells.recorder, buffer, 0, &axes)


cdef Value gemm(
    Rows a, tuple starts, ssize length, Value b, const Axes* shape, ssize groups, ssize group_stride, bint has_filler
):
    """Multiply the rows `a` by `b`, which is one matrix or has all the leading axes of the result's `shape`.

    A row of `a` is a span of `length` at each of `starts`. With `has_filler`, a -0 in `b` multiplies nothing.
    """
    cdef ssize last = b.axes.rank - 1, k = b.axes.sizes[last - 1], n = b.axes.sizes[last], batches = b.size // k // n
    cdef ssize b_row = b.axes.strides[last - 1], column = b.axes.strides[last] if n > 1 else 1
    cdef Value out = b.recorder.new(shape), layout
    cdef Buffer packed = b.memory().cells
    cdef Narrow narrow = b.buffer.narrow
    if packed is not None:
        expect(b.is_row_major() and b.size == b.buffer.size and batches == 1 and k == b.buffer.depth)
        expect(groups == 1 or n // groups % MMRT_PANEL == 0)
    elif b.buffer.layouts and batches == 1 and (groups == 1 or n // groups % MMRT_PANEL == 0):
        if b.is_row_major() or (b_row == 1 and column == k):
            layout = stored_layout(b, panels_key(k, n, not b.is_row_major()), (ceil_div(n, MMRT_PANEL), k, MMRT_PANEL))
            packed = None if layout is None else layout.buffer
    cdef Rows weights = (
        new_rows(b.buffer, b.offset, last - 1, b.axes.sizes, b.axes.strides, column) if packed is None
        else one_row(packed)
    )
    cdef ssize m = out.size // n // batches
    cdef Writer writer = b.recorder.writer
    cdef GemmRecord record
    record.a, record.b, record.batches, record.m, record.n = writer.operand(a), writer.operand(weights), batches, m, n
    record.spans, record.groups, record.group_stride = len(starts), groups, group_stride
    record.is_packed, record.b_row, record.has_filler, record.narrow = packed is not None, b_row, has_filler, narrow
    cdef bytes words = PyBytes_FromStringAndSize(NULL, sizeof(record) + len(starts) * sizeof(Span))
    cdef char* next = put(PyBytes_AS_STRING(words), &record, sizeof(record))
    cdef Span span = Span(0, length)
    for span.offset in starts:
        next = put(next, &span, sizeof(span))
    cdef Anchor anchor = add_anchor(GEMM_STEP, out, words, (a.buffer, weights.buffer) + (b.buffer.grid or ()), m)
    anchor.keeps_partial_sums = packed is None or k > PACKED_DEPTH or has_filler
    if narrow.numbers:
        anchor.keeps_partial_sums = k > narrow_pass_depth(&narrow)
        anchor.takes_levels = narrow.step != 0
    cdef bint has_small_b = k * n <= SMALL_WEIGHTS
    cdef bint is_long_attention = not has_small_b and b.buffer.base != CONSTANT and m >= SCORES_OVER_KEYS * min(k, n)
    anchor.is_one_gemm = batches == groups == 1
    anchor.runs_in_bands = groups == 1 and (has_small_b or is_long_attention)
    anchor.has_whole_rows = groups == 1 and m >= n or anchor.runs_in_bands and (
        batches > 1 or n <= NARROW_RESULT or is_long_attention
    )
    if a.offset == 0 and a.steps_by(k) and starts == (0,):
        anchor.pixels, anchor.pixel_count, anchor.depth = a.buffer, anchor.rows, k
    return out


cdef Value dot_products(Value row, Value b):
    """Multiply one row by a matrix whose columns are contiguous, as a decoder's keys are. A GEMM would transpose it."""
    cdef Axes columns = b.axes
    swap_axes(&columns, columns.rank - 1)
    cdef Value sums = b.recorder.reduce_rows(OP_ROW_SUM, b.recorder.elementwise(OP_MUL, b.view(0, &columns), row))
    cdef Axes shape = sums.axes
    swap_axes(&shape, shape.rank - 1)
    return sums.reshaped(&shape)


@primitive
def matmul(Value a not None, Value b not None):
    expect(a.axes.rank >= 2 and b.axes.rank >= 2)
    cdef ssize m = size_from_end(&a.axes, 2), k = size_from_end(&a.axes, 1), n = size_from_end(&b.axes, 1)
    expect(k == size_from_end(&b.axes, 2))
    if m == 1 and k >= MMRT_PANEL and b.memory().base != CONSTANT and b.axes.strides[b.axes.rank - 2] == 1 and n > 1:
        return dot_products(a, b)
    cdef Axes shape
    broadcast_shapes(&shape, &a.axes, &b.axes)
    cdef ssize* last = shape.sizes + shape.rank - 2
    last[0], last[1] = k, n
    if b.axes.rank > 2:
        b = b.reshape((k, n)) if b.size == k * n else b.broadcast(&shape)
    last[0], last[1] = m, k
    cdef Rows rows = a.with_unit_columns().rows(&shape)
    last[1] = n
    return gemm(rows, (0,), k, b, &shape, 1, 0, False)


@primitive
def convolve(Value x not None, Value w not None, tuple strides, tuple dilations, tuple outputs, bint has_filler):
    """Convolve `x`, which is channels last and has its padding, as one GEMM that reads each window where it lies."""
    x = x.with_unit_columns()
    expect(x.axes.rank == w.axes.rank == len(outputs) + 2)
    cdef ssize rank = len(outputs), depth = w.axes.sizes[rank], count = w.axes.sizes[rank + 1], axis, tap, taps, step
    cdef ssize groups = x.axes.sizes[rank + 1] // depth, run = depth
    cdef Axes moves = x.axes
    cdef list offsets = [0]
    for axis in range(rank):
        expect(max(strides[axis], dilations[axis]) <= MAX_WINDOW)
        taps, step = w.axes.sizes[axis], moves.strides[axis + 1] * dilations[axis]
        if axis == rank - 1 and groups == 1 and step == depth:  # a row of the window is one run in memory
            run *= taps
        else:
            expect(len(offsets) * taps <= MOST_NUMBERS)
            offsets = [offset + tap * step for offset in offsets for tap in range(taps)]
        moves.sizes[axis + 1] = outputs[axis]
        moves.strides[axis + 1] *= strides[axis]
    moves.sizes[rank + 1] = count
    if is_strided_constant(w) and (groups == 1 or count // groups % MMRT_PANEL == 0):
        w = stored_filters(w, panels_key(w.size // count, count, False), w.shape) or w
    cdef Rows rows = new_rows(x.buffer, x.offset, rank + 1, moves.sizes, moves.strides, 1)
    return gemm(rows, tuple(offsets), run, w.reshape((w.size // count, count)), &moves, groups, depth, has_filler)


cdef Images images(Value x, tuple pads, tuple outputs) except *:
    expect(x.axes.rank == 4 and max(pads[0][0], pads[1][0]) <= MAX_WINDOW)
    cdef Rows rows = strided_rows(x.buffer, x.offset, x.axes.sizes[0], x.axes.strides[0], 1)
    return Images(
        x=x.recorder.writer.operand(rows), count=x.axes.sizes[0], height=x.axes.sizes[1], width=x.axes.sizes[2],
        channels=x.axes.sizes[3], row_stride=x.axes.strides[1], pixel_stride=x.axes.strides[2],
        top=pads[0][0], left=pads[1][0], out_height=outputs[0], out_width=outputs[1],
    )


def winograd_keys(size):
    """Return the keys of a filter's transform for patches of `size`, and of its gains."""
    return f"winograd {size}", "winograd gains"


@primitive
def has_winograd_filters(Value w not None):
    return winograd_keys(0)[1] in (w.memory().layouts or ())


cdef bint repays_transform(const Narrow* narrow, tuple outputs) except -1:
    """One image decides, so that its answer does not depend on its batch."""
    pixels = outputs[0] * outputs[1]
    if narrow.a == ROUNDED_A:
        return pixels >= (PIXELS_OVER_INT16 if narrow.numbers == INT16_NUMBERS else PIXELS_OVER_INT8)
    return narrow.a == FLOAT_A and pixels >= PIXELS_OVER_FLOAT32


@primitive
def winograd(Value x not None, Value w not None, ssize size, tuple pads, tuple outputs):
    """Convolve by Winograd's transform, if the package has what that needs of `w`; or else return None."""
    cdef ssize depth = size_from_end(&w.axes, 2), count = size_from_end(&w.axes, 1)
    key, gains_key = winograd_keys(size)
    cdef Value stored = stored_layout(w, key, ((size + 2) * (size + 2), ceil_div(count, MMRT_PANEL), depth, MMRT_PANEL))
    cdef Value gains = stored_layout(w, gains_key, (depth,))
    cdef Buffer cells = w.memory().cells
    cdef bint can_transform = cells is not None and size == 4 and repays_transform(&w.buffer.narrow, outputs)
    if (stored is None and not can_transform) or gains is None or not w.is_row_major():
        return None
    x = x.with_unit_columns()
    cdef Value out = x.recorder.new_of((x.axes.sizes[0], *outputs, count))
    cdef Writer writer = x.recorder.writer
    cdef WinogradRecord record
    record.images, record.size, record.count = images(x, pads, outputs), size, count
    record.filters = 0 if stored is None else writer.operand(one_row(stored.buffer))
    record.gains, record.taps = writer.operand(one_row(gains.buffer)), writer.operand(one_row(cells or w.buffer))
    record.numbers, record.segment = w.buffer.narrow.numbers, w.buffer.narrow.segment
    add_anchor(WINOGRAD_STEP, out, (<char*>&record)[: sizeof(record)], (x.buffer,), outputs[0] * outputs[1])
    return out


@primitive
def window(
    str kind, Value x not None, Value w, tuple taps, tuple strides, tuple dilations, tuple pads, tuple outputs,
    bint zero_padded=False,
):
    """Slide a window over `x`, which is channels last. With `zero_padded`, a maximum takes the padding for zeros."""
    expect(max(*taps, *strides, *dilations) <= MAX_WINDOW)
    x = x.with_unit_columns()
    cdef WindowRecord record
    record.images, record.kind, record.zero_padded = images(x, pads, outputs), WINDOW_KINDS[kind], zero_padded
    record.down, record.across = Slide(taps[0], strides[0], dilations[0]), Slide(taps[1], strides[1], dilations[1])
    record.weights = 0
    reads = (x.buffer,)
    if w is not None:
        w = w if w.is_row_major() else x.recorder.copy(w, None)
        record.weights = x.recorder.writer.operand(one_row(w.memory(), w.offset))
        reads = x.buffer, w.buffer
    cdef ssize channels = x.axes.sizes[3]
    cdef Value out = x.recorder.new_of((x.axes.sizes[0], *outputs, channels))
    cdef Anchor anchor = add_anchor(WINDOW_STEP, out, (<char*>&record)[: sizeof(record)], reads, outputs[1])
    anchor.image_rows = x.axes.sizes[0] * outputs[0]
    anchor.has_whole_rows = anchor.image_rows > 1
    anchor.overlap = <double>max((taps[0] - 1) * dilations[0] + 1 - strides[0], 0) / <double>strides[0]
    cdef bint has_dense_rows = x.axes.strides[1] == x.axes.sizes[2] * channels and x.axes.strides[2] == channels
    if x.offset == 0 and has_dense_rows and x.is_row_major():
        anchor.pixels, anchor.pixel_count, anchor.depth = x.buffer, x.size // channels, channels
    return out


cdef Sampling sampling(bytes table, ssize taps, ssize advance) except *:
    expect(0 < taps <= MAX_WINDOW and len(table) > 0 and len(table) % (taps * sizeof(Tap)) == 0)
    return Sampling(taps, len(table) // (taps * sizeof(Tap)), advance)


@primitive
def resample(Value x not None, tuple down, tuple across):
    """Resize `x`, which is channels last. Each axis has its new size, and a Sampling's table, taps and advance."""
    expect(x.axes.rank == 4 and max(x.axes.sizes[1], x.axes.sizes[2]) <= INT32_MAX)
    x = x.with_unit_columns()
    if x.axes.sizes[2] > 1 and x.axes.strides[2] != x.axes.sizes[3]:
        x = x.recorder.copy(x, None)
    cdef ResampleRecord record
    record.images = images(x, ((0, 0), (0, 0)), (down[0], across[0]))
    record.down, record.across = sampling(down[1], down[2], down[3]), sampling(across[1], across[2], across[3])
    cdef Value out = x.recorder.new_of((x.axes.sizes[0], down[0], across[0], x.axes.sizes[3]))
    cdef bytes words = (<char*>&record)[: sizeof(record)] + down[1] + across[1]
    add_anchor(RESAMPLE_STEP, out, words, (x.buffer,), across[0]).has_whole_rows = True
    return out


@primitive
def pick_along_rows(Value x not None, Value places not None):
    """Take from each row of `x` the elements that the same row of `places` names."""
    expect(x.axes.rank > 0 and x.shape[:-1] == places.shape[:-1] and x.axes.rank == places.axes.rank)
    x, places = x.with_unit_columns(), places.with_unit_columns()
    cdef Value out = x.recorder.new(&places.axes)
    cdef Writer writer = x.recorder.writer
    cdef ssize columns = size_from_end(&out.axes, 1)
    cdef PickRecord record = PickRecord(
        x=writer.operand(x.rows(&x.axes)), places=writer.operand(places.rows(&places.axes)),
        out=writer.operand(out.rows(&out.axes)), rows=out.size // columns, width=size_from_end(&x.axes, 1),
        columns=columns,
    )
    add_anchor(PICK_STEP, out, (<char*>&record)[: sizeof(record)], (x.buffer, places.buffer), 1).stands_alone = True
    return out
