/* Widening panels of a narrow B, for a GEMM that does not read them as they are. */
#include "vector.h"

#define FOR_EACH_PART for (ptrdiff_t part = 0; part < MMRT_PANEL; part += LANES)

/* The signed number of `bits` that is the `position`th of each cell. */
INLINE ivec number_in(vec cells, const int bits, const int position) {
    return (ivec)((uvec)cells << (32 - bits * (position + 1))) >> (32 - bits);
}

INLINE vec pair_of(ivec first, ivec second) { return (vec)(((uvec)first & 0xFFFF) | (uvec)second << 16); }

/* From int8. */
static void to_int16(const Segments *s, ptrdiff_t panels, const float *b, ptrdiff_t b_panel, float *out) {
    for (; panels--; b += b_panel) {
        const float *line = b;
        for (ptrdiff_t k = 0; k < s->depth; line += MMRT_PANEL, out += MMRT_PANEL) {
            line += MMRT_PANEL; /* the columns' sums */
            for (const ptrdiff_t end = least(k + s->segment, s->depth); k < end; k += 4) {
                FOR_EACH_PART {
                    const vec cells = load(line + part);
                    store(out + part, pair_of(number_in(cells, 8, 0), number_in(cells, 8, 1)));
                    store(out + MMRT_PANEL + part, pair_of(number_in(cells, 8, 2), number_in(cells, 8, 3)));
                }
                line += MMRT_PANEL, out += 2 * MMRT_PANEL;
            }
            memcpy(out, line, MMRT_PANEL * sizeof(float)); /* the scales */
        }
    }
}

INLINE void integers_to_float32(const Segments *s, const float *line, float *out, const int bits) {
    const int per_cell = 32 / bits;
    for (ptrdiff_t k = 0; k < s->depth; line += MMRT_PANEL) {
        const ptrdiff_t end = least(k + s->segment, s->depth);
        if (bits == 8) line += MMRT_PANEL; /* the columns' sums */
        const float *scales = line + (end - k) / per_cell * MMRT_PANEL;
        for (; k < end; k += per_cell, line += MMRT_PANEL, out += per_cell * MMRT_PANEL) FOR_EACH_PART {
            const vec cells = load(line + part), scale = load(scales + part);
            UNROLL for (int i = 0; i < per_cell; i++)
                store(out + i * MMRT_PANEL + part, __builtin_convertvector(number_in(cells, bits, i), vec) * scale);
        }
    }
}

static void to_float32(const Segments *s, ptrdiff_t panels, const float *b, ptrdiff_t b_panel, float *out) {
    for (; panels--; b += b_panel, out += s->depth * MMRT_PANEL) {
        if (s->numbers == INT8_NUMBERS) integers_to_float32(s, b, out, 8);
        else integers_to_float32(s, b, out, 16);
    }
}
