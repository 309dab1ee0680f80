/* What the float and the integer GEMM share: cutting a strip into register tiles, which prefetch as they go. */
#ifndef MMRT_TILES_H
#define MMRT_TILES_H

#include "epilogue.h"

enum { TILE_VECTORS = REGISTERS / 8, TILE_ROWS = 8, WIDEST_TILE_ROWS = 6 };
enum { LINE_BYTES = 64, STRIP_IS_ONE_PANEL = TILE_VECTORS * LANES <= MMRT_PANEL };
enum { LONG_PANEL = 256, LEADING_ROWS = 64 }; /* rows of B from which a single tile prefetches it, and how far ahead */

#define WEIGHTS(row) load(row + v * LANES / MMRT_PANEL * b_panel + v * LANES % MMRT_PANEL)

typedef struct {
    const char *at;
    ptrdiff_t step;
} Walk;

INLINE void take_step(Walk *walk) {
    __builtin_prefetch(walk->at);
    walk->at += walk->step;
}

/* A residual was written long ago, perhaps by another core: fetch it while the sums are made. */
INLINE void prefetch_residual(const Epilogue *e, ptrdiff_t row, const int rows, const int vectors) {
    if (e && e->residual) FOR_ROWS FOR_VECTORS if (v * LANES % MMRT_PANEL == 0)
        __builtin_prefetch(e->residual + (row + i) * e->residual_row + v * LANES);
}

/* Each row of B takes a step of two walks, which prefetch what later tiles will read. */
typedef void (*Tile)(const Strip *, ptrdiff_t row, Walk next, Walk walk);

/* Compiles `tile(strip, row, next, walk, rows, vectors)` for every shape, and lists them in `tile##s`. */
#define DEFINE_TILES(tile) SHAPES(DEFINE_TILE, tile) static const Tile tile##s[] = {SHAPES(NAME_TILE, tile)};
#define FITS(rows, vectors) (vectors < TILE_VECTORS || (vectors == TILE_VECTORS && rows <= WIDEST_TILE_ROWS))
#define DEFINE_TILE(tile, rows, vectors)                                                         \
    static void tile##_##rows##_##vectors(const Strip *s, ptrdiff_t row, Walk next, Walk walk) { \
        if (FITS(rows, vectors)) tile(s, row, next, walk, rows, vectors);                        \
    }
#define NAME_TILE(tile, rows, vectors) tile##_##rows##_##vectors,
#define HEIGHTS(X, t, v) X(t, 1, v) X(t, 2, v) X(t, 3, v) X(t, 4, v) X(t, 5, v) X(t, 6, v) X(t, 7, v) X(t, 8, v)
#define SHAPES(X, t) HEIGHTS(X, t, 1) HEIGHTS(X, t, 2) HEIGHTS(X, t, 3) HEIGHTS(X, t, 4)

/* A walk that takes so many `tiles` to cover a panel of the next block. */
INLINE Walk through_panel(const Strip *s, ptrdiff_t panel, int tiles) {
    return (Walk){(const char *)(s->next_b + panel * s->b_panel), (LINE_BYTES + tiles - 1) / tiles};
}

INLINE void run_tiles(const Strip *s, const Tile *every_shape) {
    const ptrdiff_t vectors = (s->n + LANES - 1) / LANES;
    const ptrdiff_t tallest = vectors == TILE_VECTORS ? WIDEST_TILE_ROWS : TILE_ROWS;
    const Tile *tiles = every_shape + (vectors - 1) * TILE_ROWS;
    const Walk still = {(const char *)s->b, 0};
    /* A single tile reads B once and in order. The CPU prefetches that by itself, but of one panel not far enough. */
    const Walk leading = {(const char *)(s->b + LEADING_ROWS * MMRT_PANEL), LINE_BYTES};
    const int leads = STRIP_IS_ONE_PANEL && s->next_b && s->k >= LONG_PANEL;
    if (s->m <= tallest) return tiles[s->m - 1](s, 0, leads ? leading : still, still);
    /* Tiles of nearly equal height: a last tile of one row would cost half as much as a full one. */
    const ptrdiff_t count = (s->m + tallest - 1) / tallest, height = s->m / count, taller = s->m % count;
    /* The tiles share the fetching of the next block evenly, as a burst would wait for memory. Several take a panel
       between them; or, if there are too few, one takes a second panel in place of its share of `later`. */
    const ptrdiff_t panels = s->next_b ? (s->n + MMRT_PANEL - 1) / MMRT_PANEL : 0;
    const int sharers = panels ? (int)most(least(count, LINE_BYTES) / panels, 1) : 1;
    Walk later = {s->later, s->later_bytes ? least(s->later_bytes / (count * s->k) + 1, LINE_BYTES) : 0}, next = still;
    for (ptrdiff_t tile = 0, row = 0, panel = 0; tile < count; tile++) {
        const ptrdiff_t rows = height + (tile < taller);
        if (tile == panel * sharers) {
            next = panel < panels ? through_panel(s, panel, sharers) : still;
            panel++;
        }
        tiles[rows - 1](s, row, next, count + tile < panels ? through_panel(s, count + tile, 1) : later);
        next.at += next.step * s->k, later.at += later.step * s->k;
        row += rows;
    }
}

#endif
