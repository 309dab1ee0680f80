/* The float32 GEMM: a strip of columns, a register tile at a time. */
#include "tiles.h"

enum { CHAINS = 4, SUMS_IN_FLIGHT = 8 }; /* two multiply-adds start in each cycle, and take four */

#define FOR_CHAINS UNROLL for (int j = 0; j < chains; j++)
#define PART parts[j][i * vectors + v]

INLINE void gemm_tile(const Strip *s, ptrdiff_t row, Walk next, Walk walk, const int rows, const int vectors) {
    vec sums[TILE_ROWS * TILE_VECTORS];
    FOR_ROWS FOR_VECTORS SUM = splat(0);
    const float *b = s->b;
    const ptrdiff_t b_row = s->b_row, b_panel = s->b_panel, tail = s->n - (vectors - 1) * LANES;
    const Epilogue *e = s->epilogue;
    prefetch_residual(e, row, rows, vectors);
    for (const Span *span = s->spans; span < s->spans + s->span_count; span++) {
        const float *a[TILE_ROWS];
        FOR_ROWS a[i] = s->a[row + i] + span->offset + span->length;
        ptrdiff_t k = -span->length;
        const int chains = (int)least(CHAINS, SUMS_IN_FLIGHT / (rows * vectors));
        if (chains > 1 && k < -chains) { /* so few sums would each wait for itself */
            vec parts[CHAINS][SUMS_IN_FLIGHT / 2];
            FOR_CHAINS FOR_ROWS FOR_VECTORS PART = splat(0);
            for (; k < -chains; k += chains, b += chains * b_row) {
                if (STRIP_IS_ONE_PANEL && next.step) FOR_CHAINS take_step(&next);
                FOR_CHAINS FOR_ROWS FOR_VECTORS PART += a[i][k + j] * WEIGHTS(b + j * b_row);
            }
            FOR_CHAINS FOR_ROWS FOR_VECTORS SUM += PART;
        }
        do {
            vec weights[TILE_VECTORS];
            if (rows > 2) { /* a lower tile is its strip's only one, and has no loads to spare */
                take_step(&next);
                take_step(&walk);
            }
            FOR_VECTORS weights[v] = WEIGHTS(b);
            FOR_ROWS {
                vec x = splat(a[i][k]);
                FOR_VECTORS SUM += x * weights[v];
            }
            b += b_row;
        } while (++k);
    }
    if (s->accumulate) FOR_ROWS FOR_VECTORS SUM += LOAD(s->c + (row + i) * s->c_row);
    finish(sums, rows, vectors, rows, tail, e, s->c, s->c_row, row, 0);
}

DEFINE_TILES(gemm_tile)

static void gemm(const Strip *s) { run_tiles(s, gemm_tiles); }

/* `rows` rows and one vector of columns. Filler is a zero, so leaving it out matters only where A is not finite. */
INLINE void tile_without_filler(const Strip *s, ptrdiff_t row, ptrdiff_t column, const int rows) {
    const ptrdiff_t lanes = least(LANES, s->n - column);
    const float *b = s->b + column / MMRT_PANEL * s->b_panel + column % MMRT_PANEL;
    vec sums[CHAINS];
    FOR_ROWS sums[i] = s->accumulate ? load_first(s->c + (row + i) * s->c_row + column, lanes) : splat(0);
    for (const Span *span = s->spans; span < s->spans + s->span_count; span++)
        for (ptrdiff_t k = span->offset; k < span->offset + span->length; k++, b += s->b_row) {
            const vec weights = load(b);
            const ivec is_weight = (ivec)weights != INT32_MIN;
            FOR_ROWS sums[i] += choose(is_weight, splat(s->a[row + i][k]), splat(0)) * weights;
        }
    finish(sums, rows, 1, rows, lanes, s->epilogue, s->c, s->c_row, row, column);
}

static void gemm_without_filler(const Strip *s) {
    for (ptrdiff_t column = 0; column < s->n; column += LANES) {
        ptrdiff_t row = 0;
        for (; row + CHAINS <= s->m; row += CHAINS) tile_without_filler(s, row, column, CHAINS);
        for (; row < s->m; row++) tile_without_filler(s, row, column, 1);
    }
}

static int has_nan(ptrdiff_t rows, ptrdiff_t columns, const Matrix *m) {
    ivec found = {0};
    if (m->row == columns) columns *= rows, rows = 1;
    for (ptrdiff_t i = 0; i < rows; i++)
        for (ptrdiff_t j = 0; j < columns; j += LANES) {
            const vec x = load_first(m->data + i * m->row + j, least(LANES, columns - j));
            found |= x != x;
        }
    return sum_of_lanes(choose(found, splat(1), splat(0))) > 0;
}
