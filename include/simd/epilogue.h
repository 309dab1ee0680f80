/* The one epilogue, applied to a tile of sums while it is still in registers. */
#ifndef MMRT_EPILOGUE_H
#define MMRT_EPILOGUE_H

#include "levels.h"

/* A tile is `rows` x `vectors`, both known at compile time. Its last vector has `tail` lanes. */
#define FOR_VECTORS UNROLL for (int v = 0; v < vectors; v++)
#define FOR_ROWS UNROLL for (int i = 0; i < rows; i++)
#define SUM sums[i * vectors + v]
#define LOAD(p) (v + 1 < vectors ? load((p) + v * LANES) : load_first((p) + v * LANES, tail))

INLINE void apply_level(vec *sums, const int rows, const int vectors, const float *given) {
    vec terms[RAMP_TERMS];
    UNROLL for (int i = 0; i < RAMP_TERMS; i++) terms[i] = splat(given[i]);
    FOR_ROWS FOR_VECTORS SUM = level(SUM, terms);
}

#define finish(...) finish_tile(__VA_ARGS__, 0)

/* Store the tile's first `live` rows. `row` and `column` say where it lies in what `out` and `e` describe. */
INLINE void finish_tile(vec *sums, const int rows, const int vectors, ptrdiff_t live, ptrdiff_t tail, const Epilogue *e,
                        float *out, ptrdiff_t out_row, ptrdiff_t row, ptrdiff_t column, const int takes_levels) {
    if (e) {
        if (e->bias) FOR_VECTORS {
            vec bias = LOAD(e->bias + column);
            FOR_ROWS SUM += bias;
        }
        if (e->scale) FOR_VECTORS {
            vec scale = LOAD(e->scale + column), shift = e->shift ? LOAD(e->shift + column) : splat(-0.0f);
            FOR_ROWS SUM = SUM * scale + shift;
        }
        if (takes_levels && e->level) apply_level(sums, rows, vectors, e->level);
        if (e->residual) {
            const float *residual = e->residual + row * e->residual_row + column;
            FOR_ROWS if (i < live) {
                FOR_VECTORS SUM += LOAD(residual);
                residual += e->residual_row;
            }
        }
        if (e->clamps) {
            vec low = splat(e->low), high = splat(e->high);
            FOR_ROWS FOR_VECTORS SUM = at_most(at_least(SUM, low), high);
        }
        if (takes_levels && e->last_level) apply_level(sums, rows, vectors, e->last_level);
    }
    out += row * out_row + column;
    FOR_ROWS if (i < live) {
        FOR_VECTORS v + 1 < vectors ? store(out + v * LANES, SUM) : store_first(out + v * LANES, SUM, tail);
        out += out_row;
    }
}

#endif
