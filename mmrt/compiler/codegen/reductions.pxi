# Sums, means, maxima and norms: of each row by an instruction, and over outer axes by a window.
# Uses operands.pxi: expect; values.pxi: Axes, count_elements, Value; recorder.pxi: Recorder; anchors.pxi: window.

cdef enum:
    SHORT_SUM = 100        # elements up to which neighbouring axes are reduced in one pass
    LONGEST_SUM = 1 << 16  # of elements added one after another; longer sums lose too many digits in float32
    LONGEST_ROW = 1 << 13  # that one instruction normalises. A longer one would leave L1, and only one thread takes it


@primitive
def reduce_axes(str kind, Value x not None, tuple axes, bint keep_dims):
    """`axes` are in increasing order. A mean is one division of the whole sum, so that counts give exact shares."""
    cdef Value total
    if kind == "mean":
        total = reduce_axes("sum", x, axes, keep_dims)
        return x.recorder.elementwise(OP_DIV, total, x.recorder.scalar(x.size // total.size))
    if keep_dims and len(axes) == 1:  # as in each layer norm
        return reduce_axis(kind, x, axes[0])
    cdef list sizes = list(x.shape), order = list(axes[::-1])  # innermost first: a thread starts on rows that it wrote
    shape = [1 if axis in axes else size for axis, size in enumerate(sizes) if keep_dims or axis not in axes]
    if 1 < len(axes) == axes[-1] + 1 - axes[0] and (size := prod(sizes[axes[0] : axes[-1] + 1])) <= SHORT_SUM:
        sizes[axes[0] : axes[-1] + 1], order = [size], [axes[0]]
        x = x.reshape(sizes)
    if order and order[0] == len(sizes) - 1 and sizes[-1] < MMRT_PANEL:  # that would leave most of a vector empty
        order.append(order.pop(0))
    for axis in order:
        x = reduce_axis(kind, x, axis)
    return x.reshape(shape)


cdef Value reduce_axis(str kind, Value x, ssize axis):
    expect(0 <= axis < x.axes.rank)
    cdef Axes shape = x.axes, rows = x.axes
    cdef ssize size = shape.sizes[axis], outer = count_elements(&shape, axis), inner = x.size // outer // size
    if size == 1:
        return x
    expect(kind == "max" or size <= LONGEST_SUM * (1 if inner > 1 else MMRT_PANEL))
    shape.sizes[axis], rows.rank = 1, axis + 1
    if inner > 1:
        x = window(kind, x.reshape((outer, size, 1, inner)), None, (size, 1), (1, 1), (1, 1), ((0, 0), (0, 0)), (1, 1))
    else:
        x = x.recorder.reduce_rows(OP_ROW_MAX if kind == "max" else OP_ROW_SUM, x.reshaped(&rows))
    return x.reshaped(&shape)


@primitive
def normalise(Value x not None, tuple axes, double epsilon, bint centres):
    """Divide by the root mean square along `axes`, which increase. If it `centres`, first take off the mean."""
    cdef Recorder recorder = x.recorder
    cdef Axes shape = x.axes, rows = x.axes
    cdef ssize first = axes[0]
    expect(0 <= first <= axes[-1] < shape.rank)
    rows.rank, rows.sizes[first] = first + 1, x.size // count_elements(&shape, first)
    if first + len(axes) == shape.rank and rows.sizes[first] <= LONGEST_ROW:
        x = (x if len(axes) == 1 else x.reshaped(&rows)).with_unit_columns()
        x = recorder.record_elementwise(OP_LAYER_NORM if centres else OP_RMS_NORM, x, recorder.scalar(epsilon))
        return x if len(axes) == 1 else x.reshaped(&shape)

    # A group norm's last two axes are the groups and their few channels, which run faster as one row.
    is_grouped = axes[-1] == shape.rank - 1 and first < shape.rank - 2 and shape.rank - 2 not in axes
    channels = x.shape[-2:] if is_grouped else x.shape[-1:]
    x = x.reshape((*x.shape[: -len(channels)], prod(channels)))
    cdef Value mean = mean_by_channel(x, axes, channels) if centres else None
    cdef Value centred = recorder.elementwise(OP_SUB, x, mean) if centres else x
    cdef Value spread = mean_by_channel(recorder.elementwise(OP_MUL, centred, centred), axes, channels)
    spread = recorder.elementwise(OP_SQRT, recorder.elementwise(OP_ADD, spread, recorder.scalar(epsilon)), None)
    cdef Value factor = recorder.elementwise(OP_DIV, recorder.scalar(1), spread)
    centred = recorder.elementwise(OP_SUB, x, mean) if centres else x  # again, so that it is never stored
    return recorder.elementwise(OP_MUL, centred, factor).reshaped(&shape)


cdef Value mean_by_channel(Value x, tuple axes, tuple channels):
    """Return means that broadcast to `x`, whose last axis stands for those of the sizes `channels`."""
    outer = tuple([axis for axis in axes if axis < x.axes.rank - 1])
    cdef Value sums = reduce_axes("sum", x, outer, True)
    apart, joined = (*sums.shape[:-1], *channels), sums.shape
    sums = reduce_axes("sum", sums.reshape(apart), axes[len(outer) :], True)
    sums = x.recorder.elementwise(OP_DIV, sums, x.recorder.scalar(x.size // sums.size))
    return sums.broadcast_to(apart).reshape(joined)
