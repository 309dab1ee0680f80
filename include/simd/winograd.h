/* Winograd's transforms for 3x3 filters, F(2x2) and F(4x4). compiler/winograd.py transforms the filters to match. */
#include "epilogue.h"
#include "winograd_points.h"

/* Both act in place on `size + 2` vectors that lie `step` apart. */
INLINE void to_points(vec *d, const int step, const int size) {
    const vec d0 = d[0], d1 = d[step], d2 = d[2 * step], d3 = d[3 * step];
    if (size == 2) {
        d[0] = d2 - d0, d[step] = d2 + d1, d[2 * step] = d2 - d1, d[3 * step] = d3 - d1;
        return;
    }
    const vec d4 = d[4 * step], d5 = d[5 * step];
    const float near2 = NEAR * NEAR, far2 = FAR * FAR;
    const vec even_near = d4 - far2 * d2, odd_near = d3 - far2 * d1, even_far = d4 - near2 * d2, odd_far = d3 - near2 * d1;
    d[0] = d4 - (near2 + far2) * d2 + near2 * far2 * d0;
    d[step] = even_near + NEAR * odd_near, d[2 * step] = even_near - NEAR * odd_near;
    d[3 * step] = even_far + FAR * odd_far, d[4 * step] = even_far - FAR * odd_far;
    d[5 * step] = d5 - (near2 + far2) * d3 + near2 * far2 * d1;
}

INLINE void from_points(vec *m, const int step, const int size) {
    const vec even_near = m[step] + m[2 * step], odd_near = m[step] - m[2 * step];
    if (size == 2) {
        m[0] += even_near, m[step] = odd_near + m[3 * step];
        return;
    }
    const vec even_far = m[3 * step] + m[4 * step], odd_far = m[3 * step] - m[4 * step];
    m[0] += even_near + even_far;
    m[step] = NEAR * odd_near + FAR * odd_far;
    m[2 * step] = NEAR * NEAR * even_near + FAR * FAR * even_far;
    m[3 * step] = m[5 * step] + NEAR * NEAR * NEAR * odd_near + FAR * FAR * FAR * odd_far;
}

/* A patch's magnitude is the sum of |pixel| * gain. In even data it is 9 times that of a block of 2x2 pixels. */
static const float MOST_UNEVEN = 256;         /* keeps an output's error under about 3e-5 of its own inputs' size */
static const float LARGEST_MAGNITUDE = 1e24f; /* with the limits on gains and filters, no point can overflow */

/* The transform gives each output an error in proportion to its whole patch, where direct sums have one in proportion
   to the 3x3 window. Each 2x2 block of outputs has four pixels that lie in all of its windows. If those are not far
   below the patch, the two errors are alike. A window of zeros beside other values fails, and so do NaN and infinity. */
INLINE int is_even(const Patch p, const float *gains, ptrdiff_t out_rows, ptrdiff_t out_columns, const int size) {
    const int side = size + 2, blocks = size / 2;
    vec whole = {0}, block[2][2] = {0};
    for (ptrdiff_t channel = 0; channel < p.channels; channel += LANES) {
        const ptrdiff_t lanes = least(LANES, p.channels - channel);
        const vec gain = load_first(gains + channel, lanes);
        UNROLL for (int y = 0; y < side; y++) {
            if (!(p.rows >> y & 1)) continue;
            const float *pixel = p.image + y * p.row + channel;
            vec d[6], rest;
            UNROLL for (int x = 0; x < side; x++, pixel += p.pixel)
                d[x] = p.columns >> x & 1 ? absolute(load_first(pixel, lanes)) : splat(0);
            rest = d[0] + d[side - 1];
            UNROLL for (int j = 0; j < blocks; j++) {
                const vec pair = d[2 * j + 1] + d[2 * j + 2];
                if (0 < y && y <= size) block[(y - 1) / 2][j] += pair * gain;
                else rest += pair;
            }
            whole += rest * gain;
        }
    }
    float magnitude = sum_of_lanes(whole), smallest = INFINITY;
    UNROLL for (int i = 0; i < blocks; i++) UNROLL for (int j = 0; j < blocks; j++) {
        const float part = sum_of_lanes(block[i][j]);
        magnitude += part;
        if (2 * i < out_rows && 2 * j < out_columns && part < smallest) smallest = part;
    }
    return magnitude <= LARGEST_MAGNITUDE && magnitude <= MOST_UNEVEN * smallest;
}

static int winograd_suits(const Patch *p, const float *gains, ptrdiff_t rows, ptrdiff_t columns) {
    return p->size == 4 ? is_even(*p, gains, rows, columns, 4) : is_even(*p, gains, rows, columns, 2);
}

INLINE void transform_input(const Patch p, const int size, const int direct) {
    const int side = size + 2;
    for (ptrdiff_t channel = 0; channel < p.channels; channel += LANES) {
        const ptrdiff_t lanes = least(LANES, p.channels - channel);
        vec d[6 * 6];
        UNROLL for (int y = 0; y < side; y++) {
            const float *pixel = p.image + y * p.row + channel;
            UNROLL for (int x = 0; x < side; x++, pixel += p.pixel)
                d[y * side + x] = p.rows >> y & p.columns >> x & 1 ? load_first(pixel, lanes) : splat(0);
            if (!direct) to_points(d + y * side, 1, size);
        }
        UNROLL for (int x = 0; x < side; x++) {
            if (!direct) to_points(d + x, side, size);
            float *point = p.points + x * p.point + channel;
            UNROLL for (int y = 0; y < side; y++, point += side * p.point) store(point, d[y * side + x]);
        }
    }
}

INLINE void transform_output(const Patch p, const Epilogue *epilogue, const int size, const int direct) {
    const int side = direct ? size : size + 2;
    for (ptrdiff_t channel = 0; channel < p.channels; channel += LANES) {
        const ptrdiff_t lanes = least(LANES, p.channels - channel);
        vec m[6 * 6];
        UNROLL for (int x = 0; x < side; x++) {
            const float *point = p.points + x * p.point + channel;
            UNROLL for (int y = 0; y < side; y++, point += side * p.point) m[y * side + x] = load_first(point, lanes);
            if (!direct) from_points(m + x, side, size);
        }
        UNROLL for (int y = 0; y < size; y++) {
            if (y >= p.rows) break;
            if (!direct) from_points(m + y * side, 1, size);
            finish(m + y * side, size, 1, p.columns, lanes, epilogue, p.image, p.pixel, y * p.row, channel);
        }
    }
}

static void winograd_input(const Patch *p) {
    if (p->direct) return p->size == 4 ? transform_input(*p, 4, 1) : transform_input(*p, 2, 1);
    p->size == 4 ? transform_input(*p, 4, 0) : transform_input(*p, 2, 0);
}

static void winograd_output(const Patch *p, const Epilogue *e) {
    if (p->direct) return p->size == 4 ? transform_output(*p, e, 4, 1) : transform_output(*p, e, 2, 1);
    p->size == 4 ? transform_output(*p, e, 4, 0) : transform_output(*p, e, 2, 0);
}
