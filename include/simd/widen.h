/* Widening panels of a narrow B, for a GEMM that does not read them as they are. */
#include "levels.h"

enum { LEADING_LINES = 64 }; /* by which a panel is prefetched */

#define FOR_EACH_PART for (ptrdiff_t part = 0; part < MMRT_PANEL; part += LANES)

/* The signed number of `bits` that is the `position`th of each cell. */
INLINE ivec number_in(vec cells, const int bits, const int position) {
    return (ivec)((uvec)cells << (32 - bits * (position + 1))) >> (32 - bits);
}

typedef int16_t pairs __attribute__((vector_size(sizeof(vec))));

/* The low or the high two bytes of each cell, as int16. */
INLINE pairs pair_in(vec cells, const int half, const int is_signed) {
    const uvec bytes = half ? (uvec)cells >> 16 : (uvec)cells & 0xFFFF;
    const pairs in_high_bytes = (pairs)(bytes << 16 | bytes << 8);
    return is_signed ? in_high_bytes >> 8 : in_high_bytes >> 8 & 0xFF;
}

INLINE void panel_to_int16(const Segments *s, const float *line, float *out, const int is_signed) {
    for (ptrdiff_t k = 0; k < s->depth; line += MMRT_PANEL, out += MMRT_PANEL) {
        pairs zeros[MMRT_PANEL / LANES] = {0};
        if (!is_signed) FOR_EACH_PART zeros[part / LANES] = (pairs)(((uvec)(load(line + part) + ROUNDER) & 0xFFFF) * 0x10001);
        line += MMRT_PANEL;
        for (const ptrdiff_t end = least(k + s->segment, s->depth); k < end; k += 4, line += MMRT_PANEL, out += 2 * MMRT_PANEL)
            FOR_EACH_PART {
                const vec cells = load(line + part);
                store(out + part, (vec)(pair_in(cells, 0, is_signed) - zeros[part / LANES]));
                store(out + MMRT_PANEL + part, (vec)(pair_in(cells, 1, is_signed) - zeros[part / LANES]));
            }
        memcpy(out, line, MMRT_PANEL * sizeof(float)); /* the scales */
    }
}

/* From int8, or from uint8 whose zero points are whole. */
static void to_int16(const Segments *s, ptrdiff_t panels, const float *b, ptrdiff_t b_panel, float *out) {
    const ptrdiff_t lines = s->depth / 2 + (s->depth + s->segment - 1) / s->segment;
    for (; panels--; b += b_panel, out += lines * MMRT_PANEL)
        s->numbers == INT8_NUMBERS ? panel_to_int16(s, b, out, 1) : panel_to_int16(s, b, out, 0);
}

/* The finite float16 in the low bits of each lane. */
INLINE vec from_float16(uvec bits) {
#if defined(__AVX512F__)
    return _mm512_cvtph_ps(_mm512_cvtepi32_epi16((__m512i)bits));
#elif defined(X86)
    const __m256i low = (__m256i)(bits & 0xFFFF);
    return _mm256_cvtph_ps(_mm_packus_epi32(_mm256_castsi256_si128(low), _mm256_extracti128_si256(low, 1)));
#else
    const uvec size = bits & 0x7FFF, rebiased = (size << 13) + ((127 - 15) << 23);
    const vec subnormal = __builtin_convertvector((ivec)size, vec) * 0x1p-24f;
    return (vec)((uvec)choose((ivec)size < 0x400, subnormal, (vec)rebiased) | (bits & 0x8000) << 16);
#endif
}

/* The value of the `position`th number of each cell. */
INLINE vec value_in(vec cells, const Numbers numbers, const int position, vec zero, vec scale) {
    switch (numbers) {
    case FLOAT16_NUMBERS: return from_float16((uvec)cells >> 16 * position);
    case BFLOAT16_NUMBERS: return (vec)(position ? (uvec)cells & 0xFFFF0000 : (uvec)cells << 16);
    case UINT4_NUMBERS: return (__builtin_convertvector((ivec)((uvec)cells >> 4 * position & 15), vec) - zero) * scale;
    case UINT8_NUMBERS: return (__builtin_convertvector((ivec)((uvec)cells >> 8 * position & 255), vec) - zero) * scale;
    default: return __builtin_convertvector(number_in(cells, numbers == INT8_NUMBERS ? 8 : 16, position), vec) * scale;
    }
}

INLINE void panel_to_float32(const Segments *s, const float *line, float *out, const Numbers numbers) {
    const int per_cell = numbers == UINT4_NUMBERS ? 8 : numbers == INT8_NUMBERS || numbers == UINT8_NUMBERS ? 4 : 2;
    const int has_header = per_cell > 2, has_scales = has_header || numbers == INT16_NUMBERS;
    for (ptrdiff_t k = 0; k < s->depth; line += has_scales * MMRT_PANEL) {
        const ptrdiff_t end = least(k + s->segment, s->depth);
        const float *zeros = line, *scales = line + (has_header + (end - k) / per_cell) * MMRT_PANEL;
        for (line += has_header * MMRT_PANEL; k < end; k += per_cell, line += MMRT_PANEL, out += per_cell * MMRT_PANEL) {
            __builtin_prefetch(line + LEADING_LINES * MMRT_PANEL);
            FOR_EACH_PART {
                const vec cells = load(line + part), zero = load(zeros + part);
                const vec scale = has_scales ? load(scales + part) : splat(1);
                UNROLL for (int i = 0; i < per_cell; i++)
                    store(out + i * MMRT_PANEL + part, value_in(cells, numbers, i, zero, scale));
            }
        }
    }
}

static void to_float32(const Segments *s, ptrdiff_t panels, const float *b, ptrdiff_t b_panel, float *out) {
    for (ptrdiff_t panel = 0; panel < panels; panel++, b += b_panel, out += s->depth * MMRT_PANEL) {
#define WIDEN(numbers) case numbers: panel_to_float32(s, b, out, numbers); break;
        switch (s->numbers) {
            WIDEN(INT16_NUMBERS) WIDEN(INT8_NUMBERS) WIDEN(UINT4_NUMBERS) WIDEN(UINT8_NUMBERS)
            WIDEN(FLOAT16_NUMBERS) WIDEN(BFLOAT16_NUMBERS)
        }
    }
}
