/* The float32 inner loops, as one table per instruction set. Sizes and strides count floats. */
#ifndef MMRT_KERNELS_H
#define MMRT_KERNELS_H

#include <stddef.h>

enum { MMRT_PANEL = 16 }; /* columns in a panel of packed weights: one cache line, on every instruction set */

/* What happens to a sum on its way to memory: clamp((sum + bias) * scale + shift + residual). NULL skips a term. */
typedef struct {
    const float *bias, *scale, *shift; /* per column */
    const float *residual;
    ptrdiff_t residual_row;
    float low, high;
    int clamps;
} Epilogue;

/* A contiguous run of a row of A. A convolution has one per filter row or tap; a matrix has just one. */
typedef struct {
    ptrdiff_t offset, length;
} Span;

/* C[m, n] = A[m, k] B[k, n], for at most `strip_columns` columns. B must be readable in whole panels. */
typedef struct {
    const float *const *a; /* where each row starts */
    const Span *spans;
    ptrdiff_t m, n, k, span_count;
    const float *b; /* B[k, j] lies at b[k * b_row + j / 16 * b_panel + j % 16] */
    ptrdiff_t b_row, b_panel;
    const float *next_b; /* the block that follows this one, to prefetch; or NULL */
    const char *later;   /* weights of a later step, to prefetch meanwhile */
    ptrdiff_t later_bytes;
    float *c;
    ptrdiff_t c_row;
    int accumulate;           /* add to what C holds */
    const Epilogue *epilogue; /* NULL while more of k is to come */
} Strip;

/* WINDOW_MAX passes NaN on, as a reduction does. WINDOW_MAX_POOL passes over it, and starts at the lowest finite float. */
typedef enum { WINDOW_DEPTHWISE, WINDOW_MAX, WINDOW_SUM, WINDOW_MEAN, WINDOW_MAX_POOL } WindowKind;

/* One output row of a depthwise convolution or a pooling, channels last. */
typedef struct {
    WindowKind kind;
    const float *x; /* the first input row under the window */
    ptrdiff_t x_row, x_pixel, width;
    ptrdiff_t rows, taps; /* the window's rows that lie inside the input, and its width */
    ptrdiff_t stride, dilation, left;
    int zero_padded, clipped; /* padding counts as 0 in a maximum; some of the window's rows lie in it */
    const float *weights;
    ptrdiff_t weight_pixel;
    float *out;
    ptrdiff_t out_pixel, out_width, channels;
    const Epilogue *epilogue;
} WindowRow;

/* One patch of a Winograd convolution, which gives size x size outputs from (size + 2)^2 points. */
typedef struct {
    ptrdiff_t size;
    float *image;
    ptrdiff_t row, pixel;    /* for an output, `row` counts pixels */
    ptrdiff_t rows, columns; /* for an input, a bit for each that is not padding; for an output, how many exist */
    float *points;
    ptrdiff_t point, channels;
    int direct; /* skip the transform: the points are the pixels themselves, row by row */
} Patch;

typedef enum {
    MAP_COPY, MAP_ADD, MAP_SUB, MAP_MUL, MAP_DIV, MAP_MAX, MAP_MIN, MAP_POW, MAP_LEAKY,
    MAP_LESS, MAP_AT_MOST, MAP_EQUAL, /* 1 or 0 */
    MAP_WHEN, MAP_UNLESS, /* a, or else -0, by whether b is nonzero. Adding -0 changes no number */
    MAP_GATE, /* sigmoid(a) * b */
    MAP_RAMP, /* clamp((a + b[0]) * b[1] + b[2], b[3], b[4]) */
    MAP_ABS, MAP_SQRT, MAP_EXP, MAP_LOG, MAP_TANH, MAP_SIGMOID, MAP_ERF, MAP_ERFC, MAP_SOFTPLUS, MAP_ELU,
    MAP_ROW_SUM, MAP_ROW_MAX,
} MapOp;

/* A matrix in memory. `column` is 1, or 0 to repeat a value along each row; MAP_COPY reads any stride. */
typedef struct {
    float *data;
    ptrdiff_t row, column;
} Matrix;

typedef struct {
    const char *name;
    ptrdiff_t strip_columns;
    void (*gemm)(const Strip *);
    void (*gemm_without_filler)(const Strip *); /* slower; a -0 in B is filler, and multiplies nothing */
    int (*has_nan)(ptrdiff_t rows, ptrdiff_t columns, const Matrix *);
    void (*window)(const WindowRow *);
    /* Whether an input patch may be transformed, given each channel's gain and how many of its outputs exist. */
    int (*winograd_suits)(const Patch *, const float *gains, ptrdiff_t rows, ptrdiff_t columns);
    void (*winograd_input)(const Patch *);
    void (*winograd_output)(const Patch *, const Epilogue *);
    /* out = op(a, b) over rows x columns; the MAP_ROW ops write one value per row. */
    void (*map)(MapOp, ptrdiff_t rows, ptrdiff_t columns, const Matrix *out, const Matrix *a, const Matrix *b);
} Kernels;

extern const Kernels mmrt_kernels_portable;

#if defined(__x86_64__)
#include <xmmintrin.h>

extern const Kernels mmrt_kernels_avx2, mmrt_kernels_avx512;

/* Fill `found` with the tables that this CPU can run, fastest first, and return their number. */
static inline int mmrt_supported_kernels(const Kernels *found[3]) {
    int count = 0;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512f")) found[count++] = &mmrt_kernels_avx512;
        found[count++] = &mmrt_kernels_avx2;
    }
    found[count++] = &mmrt_kernels_portable;
    return count;
}

/* Subnormal numbers count as zero during a run, as in TensorFlow: some CPUs take 100 cycles over each. */
static inline unsigned mmrt_flush_subnormals(void) {
    unsigned before = _mm_getcsr();
    _mm_setcsr(before | 0x8040);
    return before;
}
static inline void mmrt_restore_subnormals(unsigned before) { _mm_setcsr(before); }
#else
static inline int mmrt_supported_kernels(const Kernels *found[3]) {
    found[0] = &mmrt_kernels_portable;
    return 1;
}
static inline unsigned mmrt_flush_subnormals(void) { return 0; }
static inline void mmrt_restore_subnormals(unsigned before) { (void)before; }
#endif

#endif
