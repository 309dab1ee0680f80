# cython: boundscheck=False, wraparound=False, initializedcheck=False
"""The last two stages of decoding a JPEG, with libjpeg's rounding.

By default TensorFlow pairs the fast DCT with smooth chroma. Pillow offers the fast DCT only with repeated chroma.
"""

from libc.stdint cimport int16_t, uint8_t
from libc.string cimport memcpy

import numpy as np

ctypedef Py_ssize_t ssize


cdef inline uint8_t saturated(int16_t value) noexcept nogil:
    return <uint8_t>min(max(value, <int16_t>0), <int16_t>255)


cdef void smooth_row(
    const uint8_t* near, const uint8_t* far, ssize width, bint across, int even, int odd, int16_t* sums, int16_t* out
) noexcept nogil:
    """Weigh the nearer sample by 3 and the farther by 1, down and then across. `even` and `odd` set the rounding."""
    cdef ssize x, count = (width + 1) // 2
    if not across:
        for x in range(width):
            out[x] = ((3 * near[4 * x] + far[4 * x] + (even >> 2)) >> 2) - 128
        return
    for x in range(count):
        sums[x + 1] = 3 * near[8 * x] + far[8 * x]
    sums[0], sums[count + 1] = sums[1], sums[count]
    for x in range(count):
        out[2 * x] = (<int16_t>(3 * sums[x + 1] + sums[x] + even) >> 4) - 128
        out[2 * x + 1] = (<int16_t>(3 * sums[x + 1] + sums[x + 2] + odd) >> 4) - 128


cdef inline int16_t scaled(int16_t chroma, int16_t fraction) noexcept nogil:
    """Return `chroma * fraction / 65536`, rounded, in steps that have 16-bit vector instructions."""
    return <int16_t>(<int16_t>((<int16_t>(2 * chroma) * fraction) >> 16) + 1) >> 1


cdef void convert_row(uint8_t* row, const int16_t* blue, const int16_t* red, ssize width) noexcept nogil:
    cdef ssize x
    cdef int16_t luma
    for x in range(width):
        luma = row[4 * x]
        row[4 * x] = saturated(luma + red[x] + scaled(red[x], 26345))
        row[4 * x + 1] = saturated(luma - red[x] + <int16_t>((18734 * red[x] - 22554 * blue[x] + 32768) >> 16))
        row[4 * x + 2] = saturated(luma + 2 * blue[x] + scaled(blue[x], -14942))
        row[4 * x + 3] = 0


cdef void pack_row(const uint8_t* row, ssize width, uint8_t* out) noexcept nogil:
    """Drop each pixel's spare byte. The last one's is written past the end."""
    cdef ssize x
    for x in range(width):
        memcpy(out + 3 * x, row + 4 * x, 4)


def smooth_rgb(const uint8_t[:, :, ::1] pixels, bint across, bint down):
    """Return RGB for pixels of Y, Cb, Cr and a spare byte, whose chroma is repeated twice `across`, `down` or both."""
    cdef ssize height = pixels.shape[0], width = pixels.shape[1], y, far, plane
    if pixels.shape[2] != 4 or width == 0:
        raise ValueError("it needs rows of four-byte pixels")
    result = np.empty(height * width * 3 + 1, np.uint8)
    cdef uint8_t[::1] out = result
    cdef int16_t[:, ::1] rows = np.empty((3, width + 3), np.int16)
    cdef uint8_t[::1] line = np.empty(4 * width, np.uint8)
    cdef int even = 8 if down else 4, odd = 7 if down else 8
    with nogil:
        for y in range(height):
            far = min(max(y + 1 if y & 1 else y - 1, 0), height - 1) if down else y
            if not across:
                even = 8 if y & 1 else 4
            for plane in range(2):
                smooth_row(
                    &pixels[y, 0, plane + 1], &pixels[far, 0, plane + 1], width, across, even, odd, &rows[2, 0],
                    &rows[plane, 0],
                )
            memcpy(&line[0], &pixels[y, 0, 0], 4 * width)
            convert_row(&line[0], &rows[0, 0], &rows[1, 0], width)
            pack_row(&line[0], width, &out[3 * y * width])
    return result[: height * width * 3].reshape(height, width, 3)
