/* Rounding rows of A to integers. Each segment of each row has its own step, so no row affects another. */
#include "integer_gemm.h"

/* Two vectors of int16 whose Euclidean norms are below the root of 2^31 have a product that fits 32 bits. Rounding adds
   at most half the root of MMRT_LONGEST_SEGMENT to this norm. */
static const float INT16_NORM = 46300, INT16_LARGEST = 32767;
static const float INT8_RANGE = 255, INT8_ROUNDED_RANGE = 254.9f; /* both ends of a range may round outwards */
static const float SMALLEST_REGULAR = 1e-15f, LARGEST_SQUARES = 1e30f; /* between which squares keep their precision */
static const float ROUNDER = 0x1.8p23f; /* a sum with it has the nearest integer in its low bits */

typedef int16_t int16_levels __attribute__((vector_size(2 * LANES), aligned(1), may_alias));
typedef uint8_t byte_levels __attribute__((vector_size(LANES), aligned(1), may_alias));

/* Runs `statement` on each vector `x` of a row's spans, from `first` up to `end`. Lanes past a span are 0. */
#define FOR_EACH_VECTOR(row, statement)                                          \
    for (const Span *span = first; span < end; span++) {                         \
        const float *from = (row) + span->offset;                                \
        ptrdiff_t left = span->length, lanes = LANES;                            \
        _Pragma("GCC unroll 4") for (; left >= LANES; left -= LANES, from += LANES) { \
            const vec x = load(from);                                            \
            statement;                                                           \
        }                                                                        \
        if ((lanes = left)) {                                                    \
            const vec x = load_first(from, lanes);                               \
            statement;                                                           \
        }                                                                        \
    }

INLINE vec sum_of(vec a, vec b) { return a + b; }

/* Returns a vector whose lane i combines all the lanes of `rows[i]`. */
INLINE vec combine_rows(vec *rows, vec (*combine)(vec, vec)) {
    UNROLL for (int half = LANES / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++)
            rows[i] = combine(interleave_low(rows[i], rows[i + half]), interleave_high(rows[i], rows[i + half]));
    return rows[0];
}

/* One segment of up to LANES rows from `row`, which starts at `k`. Returns which of them are irregular. */
INLINE ivec quantise_segment(const Quantising *q, const Span *first, const Span *end, ptrdiff_t row, ptrdiff_t k,
                             const int is_int8) {
    const Quantised *out = q->out;
    const ptrdiff_t rows = least(LANES, q->m - row), at = k / out->segments.segment * out->segment_stride + row;
    vec lows[LANES], highs[LANES], squares[LANES];
    for (ptrdiff_t i = 0; i < LANES; i++) {
        vec low = splat(0), high = low, square = low;
        if (i < rows) FOR_EACH_VECTOR(q->a[row + i], (low = at_most(low, x), high = at_least(high, x), square += x * x))
        lows[i] = low, highs[i] = high, squares[i] = square;
    }
    const vec low = combine_rows(lows, at_most), high = combine_rows(highs, at_least);
    const vec square = combine_rows(squares, sum_of), largest = at_least(high, -low);
    vec step = is_int8 ? (high - low) * (1 / INT8_ROUNDED_RANGE)
                       : at_least(square_root(square) * (1 / INT16_NORM), largest * (1 / INT16_LARGEST));
    ivec irregular = ~(square <= LARGEST_SQUARES) | ((largest < SMALLEST_REGULAR) & (largest > 0));
    if (q->is_whole) irregular |= is_int8 ? high - low > INT8_RANGE : step > 1;
    step = q->is_whole ? splat(1) : choose(irregular | (largest == 0), splat(1), step);
    store(out->steps + at, step);

    const int as_bytes = is_int8 && TAKES_BYTES;
    const vec factor = 1 / step, rounder = as_bytes ? ROUNDER - low * factor : splat(ROUNDER);
    if (as_bytes) {
        const uvec negated_zero = -(uvec)rounder & 0xFFFF;
        store((float *)out->zeros + at, (vec)(negated_zero << 16 | negated_zero));
    }
    for (ptrdiff_t i = 0; i < rows; i++) {
        char *to = out->levels + (row + i) * out->row_bytes + (as_bytes ? k : 2 * k);
        const vec times = splat(factor[i]), plus = splat(rounder[i]);
#define LEVELS(kind) *(kind *)to = __builtin_convertvector((ivec)(x * times + plus), kind)
        if (as_bytes) FOR_EACH_VECTOR(q->a[row + i], (LEVELS(byte_levels), to += lanes))
        else FOR_EACH_VECTOR(q->a[row + i], (LEVELS(int16_levels), to += 2 * lanes))
    }
    return irregular;
}

/* A row is written in whole vectors, so it needs room for one more. Its padding meets only zeros in B. */
static int quantise(const Quantising *q) {
    const Segments *segments = &q->out->segments;
    int any = 0;
    for (ptrdiff_t row = 0; row < q->m; row += LANES) {
        ivec irregular = {0};
        const Span *first = q->spans, *end = first, *last = first + q->span_count;
        for (ptrdiff_t k = 0; first < last; first = end, k += segments->segment) {
            for (ptrdiff_t taken = 0; end < last && taken < segments->segment; end++) taken += end->length;
            if (segments->numbers == INT8_NUMBERS) irregular |= quantise_segment(q, first, end, row, k, 1);
            else irregular |= quantise_segment(q, first, end, row, k, 0);
        }
        *(byte_levels *)(q->irregular + row) = __builtin_convertvector(irregular, byte_levels);
        any |= any_lane(irregular);
    }
    return any;
}
