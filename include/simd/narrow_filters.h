/* Taking narrow 3x3 filters to the points of Winograd's F(4x4), as compiler/winograd.py does ahead for those in float32. */
#include "widen.h"
#include "winograd_points.h"

/* At a point p, three taps are `weight * (first + p * second + p * p * third)`, with one of these weights. */
#define AT_ZERO (1 / (NEAR * NEAR * FAR * FAR))
#define AT(p, other) (1 / (2 * p * p * (p * p - other * other)))

/* One vector of columns, for `count` channels from `channel`, over which no tap leaves its segment. */
INLINE void transform_run(const NarrowFilters *f, const float *const *lines, const vec *factors, ptrdiff_t count, float *out,
                          const Numbers numbers, const int per_cell) {
    const ptrdiff_t point = f->out_point, row = f->out_row;
    const int direct = f->direct;
    for (ptrdiff_t at = 0; at < count / per_cell * MMRT_PANEL; at += MMRT_PANEL)
        UNROLL for (int position = 0; position < per_cell; position++, out += row) {
            vec g[3];
#define TERM(tap) value_in(load(lines[tap] + at), numbers, position, splat(0), splat(1)) * factors[tap]
            UNROLL for (int x = 0; x < 3; x++) g[x] = TERM(x) + TERM(3 + x) + TERM(6 + x);
            if (direct) {
                UNROLL for (int x = 0; x < 3; x++) store(out + x * point, g[x]);
                continue;
            }
            const vec near = (g[0] + NEAR * NEAR * g[2]) * AT(NEAR, FAR), far = (g[0] + FAR * FAR * g[2]) * AT(FAR, NEAR);
            store(out, g[0] * AT_ZERO);
            store(out + point, near + NEAR * AT(NEAR, FAR) * g[1]);
            store(out + 2 * point, near - NEAR * AT(NEAR, FAR) * g[1]);
            store(out + 3 * point, far + FAR * AT(FAR, NEAR) * g[1]);
            store(out + 4 * point, far - FAR * AT(FAR, NEAR) * g[1]);
            store(out + 5 * point, g[2]);
        }
}

/* `down` weighs the filters' three rows. */
INLINE void transform_filters(const NarrowFilters *f, const float *down, const Numbers numbers) {
    const int per_cell = numbers == INT8_NUMBERS ? 4 : 2, has_header = numbers == INT8_NUMBERS;
    const int has_scales = numbers == INT8_NUMBERS || numbers == INT16_NUMBERS;
    const ptrdiff_t segment = f->segments.segment, channels = f->segments.depth / 9;
    for (ptrdiff_t channel = 0, count; channel < channels; channel += count) {
        ptrdiff_t starts[9], scales[9]; /* in floats, within a panel */
        count = channels - channel;
        for (int tap = 0; tap < 9; tap++) {
            const ptrdiff_t k = tap * channels + channel, number = (uint32_t)k / (uint32_t)segment;
            const ptrdiff_t end = least((number + 1) * segment, f->segments.depth);
            const ptrdiff_t others = number * (has_header + has_scales) + has_header;
            starts[tap] = (k / per_cell + others) * MMRT_PANEL, scales[tap] = (end / per_cell + others) * MMRT_PANEL;
            count = least(count, end - k);
        }
        for (ptrdiff_t column = 0; column < f->columns; column += LANES) {
            const float *b = f->b + column / MMRT_PANEL * f->b_panel + column % MMRT_PANEL, *lines[9];
            vec factors[9];
            UNROLL for (int tap = 0; tap < 9; tap++) {
                lines[tap] = b + starts[tap];
                factors[tap] = (has_scales ? load(b + scales[tap]) : splat(1)) * down[tap / 3];
            }
            transform_run(f, lines, factors, count, f->out + channel * f->out_row + column, numbers, per_cell);
        }
    }
}

static void to_points(const NarrowFilters *f) {
#define POWERS(p, weight) {weight, (p) * weight, (p) * (p) * weight}
    const float taps[3][3] = {{1, 0, 0}, {0, 1, 0}, {0, 0, 1}}, points[6][3] = {
        POWERS(0, AT_ZERO), POWERS(NEAR, AT(NEAR, FAR)), POWERS(-NEAR, AT(NEAR, FAR)),
        POWERS(FAR, AT(FAR, NEAR)), POWERS(-FAR, AT(FAR, NEAR)), {0, 0, 1},
    };
#define TRANSFORM(numbers) case numbers: return transform_filters(f, (f->direct ? taps : points)[f->row], numbers);
    switch (f->segments.numbers) {
        TRANSFORM(INT16_NUMBERS) TRANSFORM(INT8_NUMBERS) TRANSFORM(FLOAT16_NUMBERS) TRANSFORM(BFLOAT16_NUMBERS)
    default: return;
    }
}
