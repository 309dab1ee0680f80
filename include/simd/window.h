/* Depthwise convolution and pooling: a few output pixels of one vector of channels at a time. */
#include <float.h>

#include "epilogue.h"

enum { PIXELS = 8, WIDEST_FILTER = 7, LONE_VECTORS = 8, PARTIAL_SUM_ROWS = 128 };

INLINE int is_maximum(const WindowKind kind) { return kind == WINDOW_MAX || kind == WINDOW_MAX_POOL; }

INLINE vec pooled(const WindowKind kind, vec so_far, vec value) {
    return kind == WINDOW_MAX_POOL ? at_least(so_far, value) : kind == WINDOW_MAX ? maximum(value, so_far) : so_far + value;
}

/* What changes nothing when it is pooled. */
INLINE float neutral(const WindowKind kind) { return is_maximum(kind) ? -INFINITY : 0; }

/* The two max pools share their loops, and differ only in this. */
INLINE float first_value(const WindowRow *w, const WindowKind kind) {
    return kind == WINDOW_MAX_POOL && w->kind == WINDOW_FINITE_MAX_POOL ? -FLT_MAX : neutral(kind);
}

/* Whether the output pixel that meets input `j` with its tap `t` is one of a block's. */
#define MEETS(j, t) (j >= t && (j - t) % stride == 0 && (j - t) / stride < PIXELS)

/* With the filter's width and stride known, each input is loaded once per row for all the outputs that it meets. */
INLINE void convolve_known(const WindowRow *w, vec *sums, const float *x, const float *weights, ptrdiff_t first,
                           ptrdiff_t lanes, const int taps, const int stride, const int is_inside) {
    const int reach = (PIXELS - 1) * stride + taps;
    const ptrdiff_t begin = -first, end = w->width - first, x_pixel = w->x_pixel;
    for (ptrdiff_t y = 0; y < w->rows; y++, x += w->x_row) {
        vec filter[WIDEST_FILTER];
        UNROLL for (int t = 0; t < taps; t++, weights += w->weight_pixel) filter[t] = load_first(weights, lanes);
        const float *pixel = x + first * x_pixel;
        UNROLL for (int j = 0; j < reach; j++, pixel += x_pixel) {
            if (!is_inside && j >= end) break;
            if (!is_inside && j < begin) continue;
            const vec value = in_register(load_first(pixel, lanes));
            UNROLL for (int t = 0; t < taps; t++) if (MEETS(j, t)) sums[(j - t) / stride] += value * filter[t];
        }
    }
}

/* Where windows overlap, each column of inputs is pooled once for all of them. */
INLINE void pool_known(const WindowRow *w, vec *sums, const float *x, ptrdiff_t first, ptrdiff_t lanes,
                       const WindowKind kind, const int taps, const int stride) {
    const int reach = (PIXELS - 1) * stride + taps;
    const float *pixel = x + first * w->x_pixel;
    UNROLL for (int j = 0; j < reach; j++, pixel += w->x_pixel) {
        if (j >= w->width - first) break;
        if (j < -first) continue;
        vec column = splat(neutral(kind));
        UNROLL for (int y = 0; y < taps; y++) column = pooled(kind, column, load_first(pixel + y * w->x_row, lanes));
        UNROLL for (int t = 0; t < taps; t++)
            if (MEETS(j, t)) sums[(j - t) / stride] = pooled(kind, sums[(j - t) / stride], column);
    }
}

INLINE void slide_any(const WindowRow *w, vec *sums, const float *x, const float *weights, ptrdiff_t first,
                      ptrdiff_t live, ptrdiff_t lanes, const WindowKind kind) {
    const ptrdiff_t step = w->stride * w->x_pixel, weight_row = w->taps * w->weight_pixel;
    for (ptrdiff_t t = 0, column = first; t < w->taps && column < w->width; t++, column += w->dilation, weights += w->weight_pixel) {
        const int is_inside = live == PIXELS && column >= 0 && column + (PIXELS - 1) * w->stride < w->width;
        const float *pixel = x + column * w->x_pixel;
#define TAKE_TAP(condition)                                                                                       \
    for (ptrdiff_t y = 0; y < w->rows; y++, pixel += w->x_row) {                                                  \
        const vec filter = kind == WINDOW_DEPTHWISE ? load_first(weights + y * weight_row, lanes) : splat(1);    \
        UNROLL for (int p = 0; p < PIXELS; p++)                                                                   \
            if (condition) sums[p] = pooled(kind, sums[p], load_first(pixel + p * step, lanes) * filter);         \
    }
        if (is_inside) TAKE_TAP(1)
        else TAKE_TAP(p < live && (size_t)(column + p * w->stride) < (size_t)w->width)
    }
}

/* How many of a pooling window's columns lie inside the input. */
INLINE ptrdiff_t columns_inside(const WindowRow *w, ptrdiff_t first) {
    if (w->dilation == 1) return most(least(first + w->taps, w->width) - most(first, 0), 0);
    ptrdiff_t inside = 0;
    for (ptrdiff_t t = 0; t < w->taps; t++) inside += (size_t)(first + t * w->dilation) < (size_t)w->width;
    return inside;
}

/* Where a maximum starts, or how many elements a mean has. */
INLINE float pooling_term(const WindowRow *w, ptrdiff_t first, const WindowKind kind) {
    const ptrdiff_t inside = columns_inside(w, first);
    if (kind == WINDOW_MEAN) return (float)most(inside * w->rows, 1);
    return w->zero_padded && (w->clipped || inside < w->taps) ? 0 : first_value(w, kind);
}

/* `taps` is 0 where the window's width is not known at compile time. A known pool is square. */
INLINE void window_row(const WindowRow *given, const WindowKind kind, const int taps, const int stride) {
    const WindowRow copy = *given, *w = &copy; /* so that stores cannot be taken to change it */
    for (ptrdiff_t pixel = 0; pixel < w->out_width; pixel += PIXELS) {
        const ptrdiff_t live = least(PIXELS, w->out_width - pixel), first = pixel * w->stride - w->left;
        const int is_inside = first >= 0 && first + (PIXELS - 1) * stride + taps <= w->width;
        const int has_terms = kind == WINDOW_MEAN || (is_maximum(kind) && w->zero_padded);
        float terms[PIXELS];
        for (int p = 0; p < PIXELS && has_terms; p++) terms[p] = pooling_term(w, first + p * w->stride, kind);
        for (ptrdiff_t channel = 0; channel < w->channels; channel += LANES) {
            const ptrdiff_t lanes = least(LANES, w->channels - channel);
            const float *x = w->x + channel, *weights = w->weights + channel;
            vec sums[PIXELS];
            UNROLL for (int p = 0; p < PIXELS; p++) sums[p] = splat(is_maximum(kind) && has_terms ? terms[p] : first_value(w, kind));
            if (!taps) slide_any(w, sums, x, weights, first, live, lanes, kind);
            else if (kind != WINDOW_DEPTHWISE) pool_known(w, sums, x, first, lanes, kind, taps, stride);
            else if (is_inside && lanes == LANES) convolve_known(w, sums, x, weights, first, LANES, taps, stride, 1);
            else convolve_known(w, sums, x, weights, first, lanes, taps, stride, 0);
            if (kind == WINDOW_MEAN) UNROLL for (int p = 0; p < PIXELS; p++) sums[p] /= terms[p];
            finish(sums, PIXELS, 1, live, lanes, w->epilogue, w->out, w->out_pixel, pixel, channel);
        }
    }
}

/* Reduce some vectors of channels down one column of pixels. Partial sums keep a long sum's error small. */
INLINE void reduce_vectors(const WindowRow *w, ptrdiff_t channel, ptrdiff_t tail, const WindowKind kind, const int vectors) {
    vec sums[LONE_VECTORS], parts[LONE_VECTORS];
    const float *x = w->x + channel;
    FOR_VECTORS sums[v] = splat(neutral(kind));
    for (ptrdiff_t left = w->rows; left > 0; left -= PARTIAL_SUM_ROWS) {
        FOR_VECTORS parts[v] = splat(neutral(kind));
        for (ptrdiff_t y = least(left, PARTIAL_SUM_ROWS); y > 0; y--, x += w->x_row)
            FOR_VECTORS parts[v] = pooled(kind, parts[v], LOAD(x));
        FOR_VECTORS sums[v] = pooled(kind, sums[v], parts[v]);
    }
    finish(sums, 1, vectors, 1, tail, w->epilogue, w->out, 0, 0, channel);
}

INLINE void reduce_column(const WindowRow *w, const WindowKind kind) {
    ptrdiff_t channel = 0;
#define IN_BLOCKS_OF(vectors) \
    for (; w->channels - channel >= vectors * LANES; channel += vectors * LANES) reduce_vectors(w, channel, LANES, kind, vectors);
    IN_BLOCKS_OF(LONE_VECTORS) IN_BLOCKS_OF(4) IN_BLOCKS_OF(2)
    for (; channel < w->channels; channel += LANES) reduce_vectors(w, channel, least(LANES, w->channels - channel), kind, 1);
}

/* Each is a function of its own, which has the registers to itself. */
#define DEFINE_ROW(kind, taps, stride) \
    static __attribute__((noinline)) void row_##kind##_##taps##_##stride(const WindowRow *w) { window_row(w, WINDOW_##kind, taps, stride); }
#define KNOWN_ROWS(X)                                                                              \
    X(DEPTHWISE, 3, 1) X(DEPTHWISE, 3, 2) X(DEPTHWISE, 5, 1) X(DEPTHWISE, 5, 2) X(DEPTHWISE, 7, 1) \
    X(MAX_POOL, 3, 1) X(MAX_POOL, 3, 2) X(MAX_POOL, 5, 1) X(MEAN, 3, 1) X(SUM, 3, 1)
#define OTHER_ROWS(X) X(DEPTHWISE, 0, 0) X(MAX, 0, 0) X(MAX_POOL, 0, 0) X(SUM, 0, 0) X(MEAN, 0, 0)

KNOWN_ROWS(DEFINE_ROW)
OTHER_ROWS(DEFINE_ROW)

static void window(const WindowRow *w);

/* At a stride of 1, every `dilation`th output reads only every `dilation`th input, through a window without gaps. */
static void window_by_phases(const WindowRow *w) {
    const ptrdiff_t step = w->dilation;
    for (ptrdiff_t phase = 0; phase < step; phase++) {
        WindowRow part = *w;
        Epilogue epilogue = *w->epilogue;
        part.left = (most(w->left - phase, 0) + step - 1) / step;
        const ptrdiff_t start = phase - w->left + part.left * step;
        part.x += start * w->x_pixel, part.x_pixel *= step, part.width = (most(w->width - start, 0) + step - 1) / step;
        part.out += phase * w->out_pixel, part.out_pixel *= step, part.out_width = (w->out_width - phase + step - 1) / step;
        if (epilogue.residual) epilogue.residual += phase * epilogue.residual_row, epilogue.residual_row *= step;
        part.dilation = 1, part.epilogue = &epilogue;
        window(&part);
    }
}

static void window(const WindowRow *w) {
    const int fills_phases = w->stride == 1 && w->out_width >= PIXELS / 2 * w->dilation;
    if (w->kind == WINDOW_DEPTHWISE && w->dilation > 1 && fills_phases) return window_by_phases(w);
    const int is_column = w->out_width == 1 && w->taps == 1 && w->left == 0 && !w->zero_padded;
    if (is_column && w->kind == WINDOW_SUM) return reduce_column(w, WINDOW_SUM);
    if (is_column && w->kind == WINDOW_MAX) return reduce_column(w, WINDOW_MAX);
    const WindowKind kind = w->kind == WINDOW_FINITE_MAX_POOL ? WINDOW_MAX_POOL : w->kind;
    const int may_be_known = w->dilation == 1 && (w->kind == WINDOW_DEPTHWISE || w->rows == w->taps);
#define TRY_ROW(name, width, step)                                                                    \
    if (kind == WINDOW_##name && (!width || (may_be_known && w->taps == width && w->stride == step))) \
        return row_##name##_##width##_##step(w);
    KNOWN_ROWS(TRY_ROW)
    OTHER_ROWS(TRY_ROW)
}
