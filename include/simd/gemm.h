/* The one GEMM: a strip of columns, a register tile at a time. */
#include "epilogue.h"

enum { TILE_VECTORS = REGISTERS / 8, TILE_ROWS = 8, WIDEST_TILE_ROWS = 6 };

/* `ahead` is the distance from B to memory that is worth prefetching. */
INLINE void gemm_tile(const Strip *s, ptrdiff_t row, ptrdiff_t ahead, const int rows, const int vectors) {
    vec sums[TILE_ROWS * TILE_VECTORS];
    FOR_ROWS FOR_VECTORS SUM = splat(0);
    const float *b = s->b;
    const ptrdiff_t b_row = s->b_row, b_panel = s->b_panel, tail = s->n - (vectors - 1) * LANES;
    const Epilogue *e = s->epilogue;
    /* A residual was written long ago, perhaps by another core: fetch it while the sums are made. */
    if (e && e->residual) FOR_ROWS FOR_VECTORS if (v * LANES % MMRT_PANEL == 0)
        __builtin_prefetch(e->residual + (row + i) * e->residual_row + v * LANES);
    for (const Span *span = s->spans; span < s->spans + s->span_count; span++) {
        const float *a[TILE_ROWS];
        FOR_ROWS a[i] = s->a[row + i] + span->offset + span->length;
        ptrdiff_t k = -span->length;
        do {
            vec weights[TILE_VECTORS];
            __builtin_prefetch(b + ahead, 0, 2);
            FOR_VECTORS weights[v] = load(b + v * LANES / MMRT_PANEL * b_panel + v * LANES % MMRT_PANEL);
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

typedef void (*Tile)(const Strip *, ptrdiff_t, ptrdiff_t);

#define FITS(rows, vectors) (vectors < TILE_VECTORS || (vectors == TILE_VECTORS && rows <= WIDEST_TILE_ROWS))
#define DEFINE_TILE(rows, vectors)                                                       \
    static void tile_##rows##_##vectors(const Strip *s, ptrdiff_t row, ptrdiff_t ahead) { \
        if (FITS(rows, vectors)) gemm_tile(s, row, ahead, rows, vectors);                 \
    }
#define NAME_TILE(rows, vectors) tile_##rows##_##vectors,
#define HEIGHTS(X, v) X(1, v) X(2, v) X(3, v) X(4, v) X(5, v) X(6, v) X(7, v) X(8, v)
#define SHAPES(X) HEIGHTS(X, 1) HEIGHTS(X, 2) HEIGHTS(X, 3) HEIGHTS(X, 4)

SHAPES(DEFINE_TILE)
static const Tile TILES[] = {SHAPES(NAME_TILE)};

static void gemm(const Strip *s) {
    const ptrdiff_t vectors = (s->n + LANES - 1) / LANES;
    const ptrdiff_t tallest = vectors == TILE_VECTORS ? WIDEST_TILE_ROWS : TILE_ROWS;
    const ptrdiff_t panels = s->next_b ? (s->n + MMRT_PANEL - 1) / MMRT_PANEL : 0; /* one for each of the last tiles */
    /* Tiles of nearly equal height: a last tile of one row would cost half as much as a full one. */
    const ptrdiff_t count = (s->m + tallest - 1) / tallest, height = s->m / count, taller = s->m % count;
    for (ptrdiff_t tile = 0, row = 0; tile < count; tile++) {
        const ptrdiff_t rows = height + (tile < taller), panel = count - 1 - tile;
        const ptrdiff_t ahead = panel < panels ? s->next_b - s->b + (least(count, panels) - 1 - panel) * s->b_panel : 0;
        TILES[(vectors - 1) * TILE_ROWS + rows - 1](s, row, ahead);
        row += rows;
    }
}
