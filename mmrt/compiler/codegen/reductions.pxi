# Sums, means and maxima: of each row by an instruction, and over outer axes by a window.
# Uses operands.pxi: expect; values.pxi: Axes, count_elements, Value; anchors.pxi: window.

cdef enum:
    SHORT_SUM = 100        # elements up to which neighbouring axes are reduced in one pass
    LONGEST_SUM = 1 << 16  # of elements added one after another; longer sums lose too many digits in float32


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
