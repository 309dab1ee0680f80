/* Winograd's transforms for 3x3 filters, F(2x2) and F(4x4). runtime/layouts.py transforms the filters to match. */
#include "epilogue.h"

/* F(4x4) samples at 0, +-NEAR, +-FAR and infinity, which loses fewer digits than the usual 1 and 2. */
static const float NEAR = 0.625f, FAR = 1.5f;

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

INLINE void transform_input(const Patch p, const int size) {
    const int side = size + 2;
    for (ptrdiff_t channel = 0; channel < p.channels; channel += LANES) {
        const ptrdiff_t lanes = least(LANES, p.channels - channel);
        vec d[6 * 6];
        UNROLL for (int y = 0; y < side; y++) {
            const float *pixel = p.image + y * p.row + channel;
            UNROLL for (int x = 0; x < side; x++, pixel += p.pixel)
                d[y * side + x] = p.rows >> y & p.columns >> x & 1 ? load_first(pixel, lanes) : splat(0);
            to_points(d + y * side, 1, size);
        }
        UNROLL for (int x = 0; x < side; x++) {
            to_points(d + x, side, size);
            float *point = p.points + x * p.point + channel;
            UNROLL for (int y = 0; y < side; y++, point += side * p.point) store(point, d[y * side + x]);
        }
    }
}

INLINE void transform_output(const Patch p, const Epilogue *epilogue, const int size) {
    const int side = size + 2;
    for (ptrdiff_t channel = 0; channel < p.channels; channel += LANES) {
        const ptrdiff_t lanes = least(LANES, p.channels - channel);
        vec m[6 * 6];
        UNROLL for (int x = 0; x < side; x++) {
            const float *point = p.points + x * p.point + channel;
            UNROLL for (int y = 0; y < side; y++, point += side * p.point) m[y * side + x] = load_first(point, lanes);
            from_points(m + x, side, size);
        }
        UNROLL for (int y = 0; y < size; y++) {
            if (y >= p.rows) break;
            from_points(m + y * side, 1, size);
            finish(m + y * side, size, 1, p.columns, lanes, epilogue, p.image, p.pixel, y * p.row, channel);
        }
    }
}

static void winograd_input(const Patch *p) { p->size == 4 ? transform_input(*p, 4) : transform_input(*p, 2); }

static void winograd_output(const Patch *p, const Epilogue *epilogue) {
    p->size == 4 ? transform_output(*p, epilogue, 4) : transform_output(*p, epilogue, 2);
}
