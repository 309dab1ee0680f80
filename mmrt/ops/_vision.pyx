# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The inner loops of resizing and of box suppression. Each checks what it indexes by, and runs without the GIL."""

from libc.math cimport expf, roundf
from libc.stdint cimport int32_t, uint8_t
from libc.string cimport memcpy, memset

import numpy as np

cdef extern from *:
    """
    typedef float quad __attribute__((vector_size(16)));
    """
    ctypedef float quad

ctypedef Py_ssize_t ssize

ctypedef fused pixel:
    float
    uint8_t

cdef enum:
    STRIP = 16  # sums that are kept in registers, as four quads
    BLOCK = 16  # chosen boxes that are tested at once

cdef struct Between:  # a position on an axis; `low` is negative if it is outside
    ssize low, high
    float fraction


cdef inline Between between(float position, ssize size, bint nearest) noexcept nogil:
    cdef Between found = Between(-1, -1, 0)
    if 0 <= position <= <float>(size - 1):
        if nearest:
            position = roundf(position)
        found.low = min(<ssize>position, size - 1)
        found.fraction = position - <float>found.low
        found.high = min(found.low + (found.fraction > 0), size - 1)
    return found


cdef inline void blend_pixels(
    const pixel* row, const Between* columns, ssize count, ssize channels, ssize lanes, float* out
) noexcept nogil:
    """Interpolate along a row. `lanes` values of each pixel are computed, even if that is more than it has."""
    cdef ssize x, c
    cdef float few[4]
    cdef const pixel* left
    cdef const pixel* right
    cdef float fraction
    for x in range(count):
        left, right, fraction = row + columns[x].low * channels, row + columns[x].high * channels, columns[x].fraction
        if lanes <= 4:
            for c in range(lanes):
                few[c] = <float>left[c] + (<float>right[c] - <float>left[c]) * fraction
            memcpy(out + x * channels, few, lanes * sizeof(float))
        else:
            for c in range(lanes):
                out[x * channels + c] = <float>left[c] + (<float>right[c] - <float>left[c]) * fraction


cdef void blend_row(
    const pixel* row, const Between* columns, ssize count, ssize inner, ssize channels, float* out
) noexcept nogil:
    """The first `inner` columns have a pixel after them, in `row` and in `out`, so a colour can be one vector."""
    if channels == 3:
        blend_pixels(row, columns, inner, 3, 4, out)
        blend_pixels(row, columns + inner, count - inner, 3, 3, out + 3 * inner)
    elif channels == 1:
        blend_pixels(row, columns, count, 1, 1, out)
    else:
        blend_pixels(row, columns, count, channels, channels, out)


cdef void sample_grid(
    const pixel* image, ssize height, ssize width, ssize channels, const float[::1] ys, const float[::1] xs,
    float fill, bint nearest, Between* columns, float* upper, float* lower, float* out,
) noexcept nogil:
    cdef ssize count = xs.shape[0], length = count * channels, inner = 0, upper_row = -1, lower_row = -1, x, y, i
    cdef bint outside = False
    cdef Between row
    cdef float* below
    for x in range(count):
        columns[x] = between(xs[x], width, nearest)
        if columns[x].low < 0:
            columns[x], outside = Between(0, 0, -1), True
        if inner == x and x + 1 < count and columns[x].high + 1 < width:
            inner += 1
    for y in range(ys.shape[0]):
        row = between(ys[y], height, nearest)
        if row.low < 0:
            for i in range(length):
                out[i] = fill
        elif nearest:
            for x in range(count):
                for i in range(channels):
                    out[x * channels + i] = image[(row.low * width + columns[x].low) * channels + i]
        else:
            if row.low == lower_row:
                upper, lower, upper_row, lower_row = lower, upper, lower_row, upper_row
            if row.low != upper_row:
                blend_row(image + row.low * width * channels, columns, count, inner, channels, upper)
                upper_row = row.low
            if row.high != row.low and row.high != lower_row:
                blend_row(image + row.high * width * channels, columns, count, inner, channels, lower)
                lower_row = row.high
            below = upper if row.high == row.low else lower
            for i in range(length):
                out[i] = upper[i] + (below[i] - upper[i]) * row.fraction
        for x in range(count if outside else 0):
            if columns[x].fraction < 0:
                for i in range(channels):
                    out[x * channels + i] = fill
        out += length


def sample(
    const pixel[:, :, :, ::1] images, const int32_t[::1] which, const float[:, ::1] ys, const float[:, ::1] xs,
    float fill=0, bint nearest=False,
):
    """Interpolate `images[which[i]]` on the grid of `ys[i]` and `xs[i]`. What lies outside the image is `fill`."""
    cdef ssize count = which.shape[0], height = images.shape[1], width = images.shape[2], channels = images.shape[3], i
    if ys.shape[0] != count or xs.shape[0] != count or height == 0 or width == 0:
        raise ValueError("each sample needs a grid and an image that is not empty")
    for i in range(count):
        if not 0 <= which[i] < images.shape[0]:
            raise ValueError(f"index {which[i]} is not in [0, {images.shape[0]})")
    result = np.empty((count, ys.shape[1], xs.shape[1], channels), np.float32)
    cdef float[:, :, :, ::1] out = result
    cdef float[:, ::1] rows = np.empty((2, xs.shape[1] * channels), np.float32)
    cdef uint8_t[::1] columns = np.empty(xs.shape[1] * sizeof(Between), np.uint8)
    with nogil:
        for i in range(count):
            sample_grid(
                &images[which[i], 0, 0, 0], height, width, channels, ys[i], xs[i], fill, nearest,
                <Between*>&columns[0], &rows[0, 0], &rows[1, 0], &out[i, 0, 0, 0],
            )
    return result


cdef struct Sum:  # of some of `size` items; a tap outside them is left out
    const int32_t* taps
    const float* weights
    ssize count, size, stride


cdef inline void sum_in_memory(const pixel* source, Sum terms, ssize lanes, float* out) noexcept nogil:
    cdef ssize tap, i
    cdef const pixel* item
    cdef float weight
    memset(out, 0, lanes * sizeof(float))
    for tap in range(terms.count):
        if <size_t>terms.taps[tap] < <size_t>terms.size:
            item, weight = source + terms.taps[tap] * terms.stride, terms.weights[tap]
            for i in range(lanes):
                out[i] += <float>item[i] * weight


cdef inline void sum_in_registers(const float* source, Sum terms, ssize lanes, float* out) noexcept nogil:
    cdef ssize tap, i, quads = lanes // 4
    cdef quad item
    cdef quad sums[4]
    memset(sums, 0, sizeof(sums))
    for tap in range(terms.count):
        if <size_t>terms.taps[tap] < <size_t>terms.size:
            for i in range(quads):
                memcpy(&item, source + terms.taps[tap] * terms.stride + 4 * i, sizeof(item))
                sums[i] += item * terms.weights[tap]
    memcpy(out, sums, lanes * sizeof(float))


def resample(const pixel[:, :, ::1] source, const int32_t[:, ::1] taps, const float[:, ::1] weights):
    """Replace the middle axis with sums: item `i` is that of the items `taps[i]`, each times its weight."""
    cdef ssize outer = source.shape[0], size = source.shape[1], inner = source.shape[2], count = taps.shape[1]
    cdef ssize n, i, strip, at
    if taps.shape[0] != weights.shape[0] or count != weights.shape[1]:
        raise ValueError("each tap needs a weight")
    result = np.empty((outer, taps.shape[0], inner), np.float32)
    cdef float[:, :, ::1] out = result
    cdef Sum terms
    with nogil:
        for n in range(outer):
            for i in range(taps.shape[0]):
                terms = Sum(&taps[i, 0], &weights[i, 0], count, size, inner)
                if pixel is not float:
                    sum_in_memory(&source[n, 0, 0], terms, inner, &out[n, i, 0])
                elif inner >= STRIP:
                    for strip in range((inner + STRIP - 1) // STRIP):
                        at = min(strip * STRIP, inner - STRIP)
                        sum_in_registers(&source[n, 0, at], terms, STRIP, &out[n, i, at])
                elif 0 < inner <= 4 and n + 3 < outer:  # the values too many exist, and are written again later
                    sum_in_registers(&source[n, 0, 0], terms, 4, &out[n, i, 0])
                else:
                    sum_in_memory(&source[n, 0, 0], terms, inner, &out[n, i, 0])
    return result


cdef struct Candidate:
    float score
    int32_t index
    int32_t compared  # with this many of the chosen

cdef struct Box:
    float top, left, bottom, right, area

cdef struct Block:
    float top[BLOCK]
    float left[BLOCK]
    float bottom[BLOCK]
    float right[BLOCK]
    float area[BLOCK]


cdef inline bint precedes(Candidate a, Candidate b) noexcept nogil:
    return (a.score > b.score) | ((a.score == b.score) & (a.index < b.index))


cdef inline void sink(Candidate* heap, ssize size, ssize at) noexcept nogil:
    cdef Candidate moved = heap[at]
    cdef ssize child = 2 * at + 1
    while child < size:
        if child + 1 < size:
            child += precedes(heap[child + 1], heap[child])
        if not precedes(heap[child], moved):
            break
        heap[at], at, child = heap[child], child, 2 * child + 1
    heap[at] = moved


cdef inline Box box_of(float y1, float x1, float y2, float x2) noexcept nogil:
    cdef Box box = Box(min(y1, y2), min(x1, x2), max(y1, y2), max(x1, x2), 0)
    box.area = (box.bottom - box.top) * (box.right - box.left)
    return box


cdef inline float overlap(Box box, const Block* block, ssize i) noexcept nogil:
    """Return the intersection over the union. It is NaN for two empty boxes, which is above no threshold."""
    cdef float zero = 0
    cdef float height = min(box.bottom, block.bottom[i]) - max(box.top, block.top[i])
    cdef float width = min(box.right, block.right[i]) - max(box.left, block.left[i])
    cdef float shared = max(height, zero) * max(width, zero)
    return shared / (box.area + block.area[i] - shared)


cdef inline bint is_covered(Box box, const Block* blocks, ssize count, float threshold) noexcept nogil:
    cdef ssize block, i
    cdef int hits = 0
    for block in range((count + BLOCK - 1) // BLOCK):
        for i in range(BLOCK):
            hits += overlap(box, blocks + block, i) > threshold
        if hits:
            return True
    return False


cdef inline float decayed(
    Candidate candidate, Box box, const Block* blocks, ssize count, float rate, float least
) noexcept nogil:
    """Return a score after its overlaps with newly chosen boxes. The last is first, as the order decides rounding."""
    cdef ssize block, i
    cdef float ratios[BLOCK]
    for block in range((count - 1) // BLOCK, candidate.compared // BLOCK - 1, -1):
        for i in range(BLOCK):
            ratios[i] = overlap(box, blocks + block, i)
        for i in range(BLOCK - 1, max(candidate.compared - block * BLOCK, 0) - 1, -1):
            if ratios[i] > 0:
                candidate.score *= expf(rate * ratios[i] * ratios[i])
                if not candidate.score > least:
                    return least
    return candidate.score


def suppress(
    const float[:, :] boxes, const float[:] scores, ssize limit, float threshold, float least, float sigma=0,
    bint pairwise=False,
):
    """Choose up to `limit` boxes that score above `least`, best first. Return their indices and their scores.

    A chosen box removes those that overlap it by more than `threshold`, or with a `sigma` lowers their scores.
    If `pairwise`, `boxes` is the matrix of their overlaps.
    """
    cdef ssize total = scores.shape[0], size = 0, count = 0, i
    if boxes.shape[0] != total or boxes.shape[1] != (total if pairwise else 4) or total >= 2**31:
        raise ValueError(f"{total} scores do not match a shape of {[boxes.shape[0], boxes.shape[1]]}")
    if not (pairwise or 0 <= threshold <= 1):
        raise ValueError(f"iou_threshold must be in [0, 1], but is {threshold}")
    if limit < 0 or not sigma >= 0:
        raise ValueError("the size of the output and soft_nms_sigma must not be negative")
    limit = min(limit, total)
    indices, final = np.empty(limit, np.int32), np.empty(limit, np.float32)
    cdef int32_t[::1] chosen = indices
    cdef float[::1] chosen_scores = final
    cdef uint8_t[::1] heap_memory = np.empty(total * sizeof(Candidate), np.uint8)
    cdef uint8_t[::1] block_memory = np.zeros((limit // BLOCK + 1) * sizeof(Block), np.uint8)  # empty boxes
    cdef Candidate* heap = <Candidate*>&heap_memory[0]
    cdef Block* blocks = <Block*>&block_memory[0]
    cdef Block* block
    cdef Candidate best
    cdef Box box = Box(0, 0, 0, 0, 0)
    cdef bint dropped
    with nogil:
        for i in range(total):
            heap[size] = Candidate(scores[i], <int32_t>i, 0)
            size += scores[i] > least
        for i in range(size // 2 - 1, -1, -1):
            sink(heap, size, i)
        while size and count < limit:
            best, dropped = heap[0], False
            if pairwise:
                for i in range(count):
                    if boxes[best.index, chosen[i]] > threshold:
                        dropped = True
                        break
            else:
                box = box_of(boxes[best.index, 0], boxes[best.index, 1], boxes[best.index, 2], boxes[best.index, 3])
                if sigma:
                    best.score = decayed(best, box, blocks, count, -0.5 / sigma, least)
                    dropped = not best.score > least
                else:
                    dropped = is_covered(box, blocks, count, threshold)
            if not dropped and best.score != heap[0].score:
                heap[0] = Candidate(best.score, best.index, <int32_t>count)
            else:
                size -= 1
                heap[0] = heap[size]
                if not dropped:
                    block, i = blocks + count // BLOCK, count % BLOCK
                    block.top[i], block.left[i], block.bottom[i] = box.top, box.left, box.bottom
                    block.right[i], block.area[i] = box.right, box.area
                    chosen[count], chosen_scores[count] = best.index, best.score
                    count += 1
            sink(heap, size, 0)
    return indices[:count], final[:count]
