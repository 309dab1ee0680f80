/* Depthwise convolution and pooling: a few output pixels of one vector of channels at a time. */
#include <float.h>

#include "epilogue.h"

enum { PIXELS = 8, WIDEST_FILTER = 7 };

/* With the filter's width and stride known, each input is loaded once per row for all the outputs that it meets. */
INLINE void convolve_known(const WindowRow *w, vec *sums, const float *x, const float *weights, ptrdiff_t first,
                           ptrdiff_t lanes, const int taps, const int stride) {
    const int reach = (PIXELS - 1) * stride + taps;
    const ptrdiff_t begin = -first, end = w->width - first, x_pixel = w->x_pixel;
    for (ptrdiff_t y = 0; y < w->rows; y++, x += w->x_row) {
        vec filter[WIDEST_FILTER];
        UNROLL for (int t = 0; t < taps; t++, weights += w->weight_pixel) filter[t] = load_first(weights, lanes);
        const float *pixel = x + first * x_pixel;
        UNROLL for (int j = 0; j < reach; j++, pixel += x_pixel) {
            if (j >= end) break;
            if (j < begin) continue;
            vec value = load_first(pixel, lanes);
            UNROLL for (int t = 0; t < taps; t++)
                if (j >= t && (j - t) % stride == 0 && (j - t) / stride < PIXELS) sums[(j - t) / stride] += value * filter[t];
        }
    }
}

INLINE void slide_any(const WindowRow *w, vec *sums, const float *x, const float *weights, ptrdiff_t first,
                      ptrdiff_t live, ptrdiff_t lanes, const WindowKind kind) {
    for (ptrdiff_t y = 0; y < w->rows; y++, x += w->x_row)
        for (ptrdiff_t t = 0; t < w->taps; t++, weights += w->weight_pixel) {
            vec filter = kind == WINDOW_DEPTHWISE ? load_first(weights, lanes) : splat(1);
            ptrdiff_t column = first + t * w->dilation;
            UNROLL for (int p = 0; p < PIXELS; p++, column += w->stride) {
                if (p >= live) break;
                if ((size_t)column >= (size_t)w->width) continue;
                vec value = load_first(x + column * w->x_pixel, lanes);
                if (kind == WINDOW_MAX_POOL) sums[p] = at_least(sums[p], value);
                else sums[p] = kind == WINDOW_MAX ? maximum(value, sums[p]) : sums[p] + value * filter;
            }
        }
}

/* How many of a pooling window's columns lie inside the input. */
INLINE ptrdiff_t columns_inside(const WindowRow *w, ptrdiff_t first) {
    if (w->dilation == 1) return most(least(first + w->taps, w->width) - most(first, 0), 0);
    ptrdiff_t inside = 0;
    for (ptrdiff_t t = 0; t < w->taps; t++) inside += (size_t)(first + t * w->dilation) < (size_t)w->width;
    return inside;
}

/* `taps` is 0 where the filter's width is not known at compile time. */
INLINE void window_row(const WindowRow *given, const WindowKind kind, const int taps, const int stride) {
    const WindowRow copy = *given, *w = &copy; /* so that stores cannot be taken to change it */
    const int is_max = kind == WINDOW_MAX || kind == WINDOW_MAX_POOL;
    const float lowest = kind == WINDOW_MAX_POOL ? -FLT_MAX : -INFINITY;
    for (ptrdiff_t pixel = 0; pixel < w->out_width; pixel += PIXELS) {
        const ptrdiff_t live = least(PIXELS, w->out_width - pixel), first = pixel * w->stride - w->left;
        float terms[PIXELS]; /* where a maximum starts, or how many elements a mean has */
        for (int p = 0; p < PIXELS && (is_max || kind == WINDOW_MEAN); p++) {
            const ptrdiff_t inside = columns_inside(w, first + p * w->stride);
            const int meets_zero = w->zero_padded && (w->clipped || inside < w->taps);
            terms[p] = kind == WINDOW_MEAN ? (float)most(inside * w->rows, 1) : meets_zero ? 0 : lowest;
        }
        for (ptrdiff_t channel = 0; channel < w->channels; channel += LANES) {
            const ptrdiff_t lanes = least(LANES, w->channels - channel);
            vec sums[PIXELS];
            UNROLL for (int p = 0; p < PIXELS; p++) sums[p] = splat(is_max ? terms[p] : 0);
            if (taps)
                convolve_known(w, sums, w->x + channel, w->weights + channel, first, lanes, taps, stride);
            else
                slide_any(w, sums, w->x + channel, w->weights + channel, first, live, lanes, kind);
            if (kind == WINDOW_MEAN) UNROLL for (int p = 0; p < PIXELS; p++) sums[p] /= terms[p];
            finish(sums, PIXELS, 1, live, lanes, w->epilogue, w->out, w->out_pixel, pixel, channel);
        }
    }
}

static void window(const WindowRow *w) {
#define KNOWN(width, step) \
    if (w->taps == width && w->stride == step && w->dilation == 1) return window_row(w, WINDOW_DEPTHWISE, width, step)
    switch (w->kind) {
    case WINDOW_DEPTHWISE:
        KNOWN(3, 1);
        KNOWN(3, 2);
        KNOWN(5, 1);
        KNOWN(5, 2);
        KNOWN(7, 1);
        return window_row(w, WINDOW_DEPTHWISE, 0, 0);
    case WINDOW_MAX: return window_row(w, WINDOW_MAX, 0, 0);
    case WINDOW_MAX_POOL: return window_row(w, WINDOW_MAX_POOL, 0, 0);
    case WINDOW_SUM: return window_row(w, WINDOW_SUM, 0, 0);
    case WINDOW_MEAN: return window_row(w, WINDOW_MEAN, 0, 0);
    }
}
