/* Rounding rows of A to integers. Each segment of each row has its own step, so no row affects another. */
#include "integer_gemm.h"

/* Two vectors of int16 whose Euclidean norms are below the root of 2^31 have a product that fits 32 bits. Rounding adds
   at most the root of MMRT_LONGEST_SEGMENT to this norm. */
static const float INT16_NORM = 46300, INT16_LARGEST = 32767;
static const float INT8_RANGE = 255, INT8_ROUNDED_RANGE = 254.9f; /* both ends of a range may round outwards */
static const float SMALLEST_REGULAR = 1e-15f, LARGEST_SQUARES = 1e30f; /* between which squares keep their precision */

typedef int16_t int16_levels __attribute__((vector_size(2 * LANES), aligned(1), may_alias));

/* Each writes the low bits of every lane. */
INLINE void store_int16(char *to, vec x) { *(int16_levels *)to = __builtin_convertvector((ivec)x, int16_levels); }

INLINE void store_bytes(char *to, vec x) {
#if defined(__AVX512F__)
    _mm_storeu_si128((__m128i *)to, _mm512_cvtepi32_epi8((__m512i)x));
#elif defined(X86)
    const __m256i halves = _mm256_shuffle_epi8((__m256i)x, _mm256_set1_epi32(0x0C080400));
    _mm_storel_epi64((__m128i *)to, _mm_unpacklo_epi32(_mm256_castsi256_si128(halves), _mm256_extracti128_si256(halves, 1)));
#else
    UNROLL for (int i = 0; i < LANES; i++) to[i] = (char)((ivec)x)[i];
#endif
}

enum { TOGETHER = 4 }; /* rows that are worked on at once, so that none waits for its own last result */

/* Runs `statement` on each vector `x` of TOGETHER rows `a[i]`, which is `done` floats into the spans from `first` up to
   `end`. Lanes past a span are 0. */
#define FOR_EACH_VECTOR(a, statement)                                              \
    for (ptrdiff_t span = 0, done = 0; first + span < end; span++) {               \
        ptrdiff_t k = first[span].offset, left = first[span].length;               \
        for (; left >= LANES; left -= LANES, k += LANES, done += LANES)            \
            UNROLL for (int i = 0; i < TOGETHER; i++) {                            \
                const vec x = in_register(load(a[i] + k));                         \
                statement;                                                         \
            }                                                                      \
        if (left) UNROLL for (int i = 0; i < TOGETHER; i++) {                      \
            const vec x = load_first(a[i] + k, left);                              \
            statement;                                                             \
        }                                                                          \
        done += left;                                                              \
    }

/* Past the last row, it is repeated. */
#define ROWS_FROM(a, top) \
    const float *a[TOGETHER]; \
    UNROLL for (int i = 0; i < TOGETHER; i++) a[i] = q->a[least(top + i, q->m - 1)]

INLINE vec sum_of(vec a, vec b) { return a + b; }

/* Returns a vector whose lane i combines all the lanes of `rows[i]`. */
INLINE vec combine_rows(vec *rows, vec (*combine)(vec, vec)) {
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++)
            rows[i] = combine(interleave_low(rows[i], rows[i + half]), interleave_high(rows[i], rows[i + half]));
    return rows[0];
}

/* Finds the step and the lowest value of one segment of up to LANES rows. Returns which of them are irregular. */
INLINE ivec measure(const Quantising *q, const Span *first, const Span *end, ptrdiff_t row, const int is_int8, vec *steps,
                    vec *lowest) {
    const ptrdiff_t rows = least(LANES, q->m - row);
    vec lows[LANES], highs[LANES], squares[LANES];
    for (ptrdiff_t top = 0; top < LANES; top += TOGETHER) {
        vec low[TOGETHER] = {0}, high[TOGETHER] = {0}, square[TOGETHER] = {0};
        ROWS_FROM(a, row + top);
        if (top < rows) FOR_EACH_VECTOR(a, (low[i] = at_most(x, low[i]), high[i] = at_least(x, high[i]), square[i] += x * x))
        UNROLL for (int i = 0; i < TOGETHER; i++) lows[top + i] = low[i], highs[top + i] = high[i], squares[top + i] = square[i];
    }
    const vec low = combine_rows(lows, at_most), high = combine_rows(highs, at_least);
    const vec square = combine_rows(squares, sum_of), largest = at_least(high, -low);
    vec step = is_int8 ? (high - low) * (1 / INT8_ROUNDED_RANGE)
                       : at_least(square_root(square) * (1 / INT16_NORM), largest * (1 / INT16_LARGEST));
    ivec irregular = ~(square <= LARGEST_SQUARES) | ((largest < SMALLEST_REGULAR) & (largest > 0));
    if (q->is_whole) irregular |= is_int8 ? high - low > INT8_RANGE : step > 1;
    *steps = q->is_whole ? splat(1) : choose(irregular | (largest == 0), splat(1), step);
    *lowest = low;
    return irregular;
}

/* One segment of up to LANES rows from `row`, whose place in the arrays is `at`. Returns which of them are irregular. */
INLINE ivec quantise_segment(const Quantising *q, const Span *first, const Span *end, ptrdiff_t row, ptrdiff_t at,
                             const int is_int8) {
    const Quantised *out = q->out;
    const ptrdiff_t rows = least(LANES, q->m - row);
    vec step = splat(q->step && q->is_whole ? *q->step : 1), low = (q->zero ? -*q->zero : 0) * step;
    const ivec irregular = q->step ? (ivec){0} : measure(q, first, end, row, is_int8, &step, &low);
    store(out->steps + at, step);

    const int as_bytes = is_int8 && out->are_bytes;
    const vec factor = 1 / step, rounder = as_bytes ? ROUNDER - low * factor : splat(ROUNDER);
    if (as_bytes) {
        const uvec negated_zero = -(uvec)rounder & 0xFFFF;
        store((float *)out->zeros + at, (vec)(negated_zero << 16 | negated_zero));
    }
    for (ptrdiff_t top = 0; top < rows; top += TOGETHER) {
        const ptrdiff_t row_bytes = as_bytes ? MMRT_BYTE_LEVELS : MMRT_INT16_LEVELS;
        char *to = out->levels + (at + top) * row_bytes;
        vec times[TOGETHER], plus[TOGETHER];
        UNROLL for (int i = 0; i < TOGETHER; i++) times[i] = splat(factor[top + i]), plus[i] = splat(rounder[top + i]);
        ROWS_FROM(a, row + top);
#define STORE_LEVELS(levels)                                                        \
    if (as_bytes) FOR_EACH_VECTOR(a, store_bytes(to + i * row_bytes + done, levels)) \
    else FOR_EACH_VECTOR(a, store_int16(to + i * row_bytes + 2 * done, levels))
        if (q->step && !q->is_whole) { /* a tie goes to the even number before the zero is added */
            const vec divisor = splat(*q->step), zero = rounder - ROUNDER;
            const vec floor = low * divisor, ceiling = (low + INT8_RANGE) * divisor;
            STORE_LEVELS((quotient(at_most(at_least(x, floor), ceiling), divisor) + ROUNDER) + zero)
        } else {
            STORE_LEVELS(x * times[i] + plus[i])
        }
    }
    return irregular;
}

/* Whatever pads the depth of a row meets only zeros in B. */
static int quantise(const Quantising *q) {
    const Segments *segments = &q->out->segments;
    int any = 0;
    for (ptrdiff_t row = 0; row < q->m; row += LANES) {
        ivec irregular = {0};
        const Span *first = q->spans, *end = first, *last = first + q->span_count;
        for (ptrdiff_t at = row; first < last; first = end, at += q->out->rows) {
            for (ptrdiff_t taken = 0; end < last && taken < segments->segment; end++) taken += end->length;
            if (segments->numbers == INT8_NUMBERS) irregular |= quantise_segment(q, first, end, row, at, 1);
            else irregular |= quantise_segment(q, first, end, row, at, 0);
        }
        store_bytes(q->irregular + row, (vec)irregular);
        any |= any_lane(irregular);
    }
    return any;
}
