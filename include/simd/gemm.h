/* The one GEMM: a strip of columns, a register tile at a time. */
#include "epilogue.h"

enum { TILE_VECTORS = REGISTERS / 8, TILE_ROWS = 8, WIDEST_TILE_ROWS = 6, CHAINS = 4 };
enum { SUMS_IN_FLIGHT = 8 }; /* two multiply-adds start in each cycle, and take four */
enum { LINE_BYTES = 64, STRIP_IS_ONE_PANEL = TILE_VECTORS * LANES <= MMRT_PANEL };
enum { LONG_PANEL = 256, LEADING_ROWS = 64 }; /* rows of B from which a single tile prefetches it, and how far ahead */

#define FOR_CHAINS UNROLL for (int j = 0; j < chains; j++)
#define PART parts[j][i * vectors + v]
#define WEIGHTS(row) load(row + v * LANES / MMRT_PANEL * b_panel + v * LANES % MMRT_PANEL)

typedef struct {
    const char *at;
    ptrdiff_t step;
} Walk;

INLINE void take_step(Walk *walk) {
    __builtin_prefetch(walk->at);
    walk->at += walk->step;
}

/* Each k takes a step of two walks, which prefetch what later tiles will read. */
INLINE void gemm_tile(const Strip *s, ptrdiff_t row, Walk next, Walk walk, const int rows, const int vectors) {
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

typedef void (*Tile)(const Strip *, ptrdiff_t, Walk, Walk);

#define FITS(rows, vectors) (vectors < TILE_VECTORS || (vectors == TILE_VECTORS && rows <= WIDEST_TILE_ROWS))
#define DEFINE_TILE(rows, vectors)                                                             \
    static void tile_##rows##_##vectors(const Strip *s, ptrdiff_t row, Walk next, Walk walk) { \
        if (FITS(rows, vectors)) gemm_tile(s, row, next, walk, rows, vectors);                 \
    }
#define NAME_TILE(rows, vectors) tile_##rows##_##vectors,
#define HEIGHTS(X, v) X(1, v) X(2, v) X(3, v) X(4, v) X(5, v) X(6, v) X(7, v) X(8, v)
#define SHAPES(X) HEIGHTS(X, 1) HEIGHTS(X, 2) HEIGHTS(X, 3) HEIGHTS(X, 4)

SHAPES(DEFINE_TILE)
static const Tile TILES[] = {SHAPES(NAME_TILE)};

/* A walk that takes so many `tiles` to cover a panel of the next block. */
INLINE Walk through_panel(const Strip *s, ptrdiff_t panel, int tiles) {
    return (Walk){(const char *)(s->next_b + panel * s->b_panel), (LINE_BYTES + tiles - 1) / tiles};
}

static void gemm(const Strip *s) {
    const ptrdiff_t vectors = (s->n + LANES - 1) / LANES;
    const ptrdiff_t tallest = vectors == TILE_VECTORS ? WIDEST_TILE_ROWS : TILE_ROWS;
    const Tile *tiles = TILES + (vectors - 1) * TILE_ROWS;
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
