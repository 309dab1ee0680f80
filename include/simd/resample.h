/* Resizing: each output pixel is a weighted sum of a few input pixels. */
#include "epilogue.h"

enum { RESAMPLED_PIXELS = 8 };

/* `count` is 0 where the number of taps is not known at compile time. Sums start at -0, so that one tap is a copy. */
INLINE void resample_pixels(const ResampleRow *given, const int count, const int pixels) {
    const ResampleRow copy = *given, *r = &copy; /* so that stores cannot be taken to change it */
    const ptrdiff_t each = count ? count : r->count;
    for (ptrdiff_t pixel = 0; pixel < r->out_width; pixel += pixels) {
        const ptrdiff_t live = least(pixels, r->out_width - pixel);
        for (ptrdiff_t channel = 0; channel < r->channels; channel += LANES) {
            const ptrdiff_t lanes = least(LANES, r->channels - channel);
            const Tap *tap = r->taps + pixel * each;
            vec sums[RESAMPLED_PIXELS];
            UNROLL for (int p = 0; p < pixels; p++) {
                sums[p] = splat(-0.0f);
                for (ptrdiff_t t = 0; t < each && p < live; t++, tap++)
                    if (tap->weight != 0) sums[p] += load_first(r->x + tap->at * r->x_pixel + channel, lanes) * tap->weight;
            }
            finish(sums, pixels, 1, live, lanes, r->epilogue, r->out, r->out_pixel, pixel, channel);
        }
    }
}

/* Pixels of one channel would each take a whole vector. */
INLINE void resample_plane(const ResampleRow r, const int count) {
    const ptrdiff_t each = count ? count : r.count;
    const Tap *tap = r.taps;
    for (ptrdiff_t pixel = 0; pixel < r.out_width; pixel++) {
        float sum = -0.0f;
        for (ptrdiff_t t = 0; t < each; t++, tap++)
            if (tap->weight != 0) sum += r.x[tap->at] * tap->weight;
        r.out[pixel * r.out_pixel] = sum;
    }
}

INLINE void resample_any(const ResampleRow *r, const int count) {
    const Epilogue *e = r->epilogue;
    if (r->out_width == 1) return resample_pixels(r, count, 1);
    if (r->x_pixel == 1 && !(e->bias || e->scale || e->residual || e->clamps)) return resample_plane(*r, count);
    resample_pixels(r, count, RESAMPLED_PIXELS);
}

static void resample(const ResampleRow *r) {
    r->count == 1 ? resample_any(r, 1) : r->count == 2 ? resample_any(r, 2) : resample_any(r, 0);
}
