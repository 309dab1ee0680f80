/* The inner loops, as one table per instruction set. Sizes and strides count floats. */
#ifndef MMRT_KERNELS_H
#define MMRT_KERNELS_H

#include <stddef.h>
#include <stdint.h>

#include "functions.h"

enum { MMRT_PANEL = 16 }; /* columns in a panel of packed weights: one cache line, on every instruction set */

/* What happens to a sum on its way to memory: clamp((sum + bias) * scale + shift + residual). NULL skips a term. */
typedef struct {
    const float *bias, *scale, *shift; /* per column */
    const float *residual;
    ptrdiff_t residual_row;
    float low, high;
    int clamps;
    const float *level, *last_level; /* an integer GEMM may apply OP_LEVEL with these terms, before the residual and last */
} Epilogue;

/* A contiguous run of a row of A. A convolution has one per filter row or tap; a matrix has just one. */
typedef struct {
    ptrdiff_t offset, length;
} Span;

/* The numbers that a narrow B may hold. `mmrt/storage/narrow.py` describes its panels, and stored programs hold these. */
typedef enum {
    INT16_NUMBERS = 1, INT8_NUMBERS = 2, UINT4_NUMBERS = 3, FLOAT16_NUMBERS = 4, BFLOAT16_NUMBERS = 5, UINT8_NUMBERS = 6
} Numbers;

enum { MMRT_DEPTH_UNIT = 4 }; /* the depth of a narrow B, and of each of its segments, is padded to a multiple of this */
enum { MMRT_LONGEST_SEGMENT = 256 };
/* Bytes from one row's levels in a segment to the next row's. They leave room to write a vector past the last. */
enum { MMRT_INT16_LEVELS = 2 * MMRT_LONGEST_SEGMENT + 64, MMRT_BYTE_LEVELS = MMRT_LONGEST_SEGMENT + 64 };

/* Some rows of a narrow B: `depth` of them, in segments of `segment` that each have their own scales. */
typedef struct {
    Numbers numbers;
    ptrdiff_t depth, segment;
} Segments;

/* Rows of A as integers. In each segment of each row, a value is its (level - zero) * step. */
typedef struct {
    Segments segments;
    ptrdiff_t rows; /* that each array has room for in each segment: a multiple of MMRT_PANEL */
    char *levels;
    float *steps;
    int32_t *zeros; /* each is held negated, as two int16. Only levels that are bytes have them */
    int are_bytes;  /* or else int16 */
    int is_uniform; /* all segments have the first one's steps, zeros and scales, and sums that fit 32 bits together */
} Quantised;

/* Rounding `m` rows of A. No span crosses the end of a segment. */
typedef struct {
    const float *const *a;
    const Span *spans;
    ptrdiff_t m, span_count;
    int is_whole;    /* the values are whole numbers, which keep a step of 1 */
    /* Of a grid of 256 levels that all rows share; or NULL. Whole values lie on it. Others are rounded to its nearest level,
       as ONNX quantises, and then have a step of 1. */
    const float *step, *zero;
    char *irregular; /* set for each row that integers cannot hold, and cleared for the others */
    Quantised *out;
} Quantising;

/* C[m, n] = A[m, k] B[k, n], for at most `strip_columns` columns. B must be readable in whole panels. */
typedef struct {
    const float *const *a; /* where each row starts */
    const Span *spans;
    ptrdiff_t m, n, k, span_count;
    const float *b; /* B[k, j] lies at b[k * b_row + j / 16 * b_panel + j % 16] */
    ptrdiff_t b_row, b_panel;
    const float *next_b; /* the block that follows this one, to prefetch; or NULL */
    const char *later;   /* what else to prefetch meanwhile: later rows of A, or a later step's weights */
    ptrdiff_t later_bytes;
    float *c;
    ptrdiff_t c_row;
    int accumulate;           /* add to what C holds */
    const Epilogue *epilogue; /* NULL while more of k is to come */
    const Quantised *quantised; /* in an integer GEMM, this stands for `a` and `spans`, and `k` counts the lines of B */
} Strip;

/* WINDOW_MAX passes NaN on, as a reduction does. The pools pass over it, and the finite one starts at the lowest finite float. */
typedef enum {
    WINDOW_DEPTHWISE = 0, WINDOW_MAX = 1, WINDOW_SUM = 2, WINDOW_MEAN = 3, WINDOW_FINITE_MAX_POOL = 4, WINDOW_MAX_POOL = 5
} WindowKind;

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

/* One term of a weighted sum of pixels. A weight of 0 leaves its pixel out. */
typedef struct {
    int32_t at;
    float weight;
} Tap;

/* One output row of a resizing, channels last. It has `count` taps for each pixel. */
typedef struct {
    const float *x;
    ptrdiff_t x_pixel;
    const Tap *taps;
    ptrdiff_t count;
    float *out;
    ptrdiff_t out_pixel, out_width, channels;
    const Epilogue *epilogue;
} ResampleRow;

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

/* Some columns of narrow 3x3 filters, from `b`. `out` gets a float32 matrix [channel, column] for each of the 6 points in
   one row of Winograd's transform; or with `direct`, for each of the 3 taps in one row of the filters. */
typedef struct {
    Segments segments;
    const float *b;
    ptrdiff_t b_panel, columns, row;
    int direct;
    float *out;
    ptrdiff_t out_point, out_row;
} NarrowFilters;

#define MMRT_OPCODE(code, name, ...) OP_##name = code,
typedef enum { MMRT_ELEMENTWISE_OPS(MMRT_OPCODE) MMRT_ROW_OPS(MMRT_OPCODE) MMRT_ROW_SCALINGS(MMRT_OPCODE) } Opcode;

typedef struct {
    const char *name; /* NULL for a code that means nothing */
    int inputs, reduces, reads_rows; /* it gives one value for a row; it needs whole rows, which are contiguous */
} OpInfo;

static inline OpInfo mmrt_op_info(ptrdiff_t code) {
#define MMRT_ELEMENTWISE_INFO(code, name, inputs, result) case code: return (OpInfo){#name, inputs, 0, 0};
#define MMRT_ROW_INFO(code, name, combine, start) case code: return (OpInfo){#name, 1, 1, 1};
#define MMRT_SCALING_INFO(code, name, function) case code: return (OpInfo){#name, 2, 0, 1};
    switch (code) { MMRT_ELEMENTWISE_OPS(MMRT_ELEMENTWISE_INFO) MMRT_ROW_OPS(MMRT_ROW_INFO) MMRT_ROW_SCALINGS(MMRT_SCALING_INFO) }
    return (OpInfo){NULL, 0, 0, 0};
}

/* OP_RAMP is clamp((a + before) * factor + after, floor, ceiling). Its `b` holds those terms. */
enum { RAMP_BEFORE, RAMP_FACTOR, RAMP_AFTER, RAMP_FLOOR, RAMP_CEILING, RAMP_TERMS };

/* OP_LEVEL is (clamp(round(a / divisor), floor, ceiling) + shift) * factor. The divisor is positive and moderate. The
   bounds and the shift are whole, and below LARGEST_LEVEL. It has as many terms as a ramp. */
enum { LEVEL_DIVISOR, LEVEL_FLOOR, LEVEL_CEILING, LEVEL_SHIFT, LEVEL_FACTOR, LARGEST_LEVEL = 1 << 17 };

static inline int mmrt_takes_terms(ptrdiff_t code) { return code == OP_RAMP || code == OP_LEVEL; }

/* A matrix in memory. `column` is 1, or 0 to repeat a value along each row; OP_COPY reads any stride. */
typedef struct {
    float *data;
    ptrdiff_t row, column;
} Matrix;

/* Stored programs hold these numbers. A coupled LSTM forgets as much as it takes in. A GRU resets either its hidden
   state or, after the multiplication, that state's product. */
typedef enum { RNN_CELL = 0, LSTM_CELL = 1, COUPLED_LSTM_CELL = 2, GRU_CELL = 3, GRU_RESETTING_PRODUCT_CELL = 4 } CellKind;

static inline int mmrt_gate_count(CellKind kind) { return kind == RNN_CELL ? 1 : kind < GRU_CELL ? 4 : 3; }

/* OP_SIGMOID, OP_TANH, or else clamp(x * factor + shift, low, high). */
typedef struct {
    int op;
    float factor, shift, low, high;
} Activation;

/* It follows a RecurrenceRecord in the bytecode, and so fills whole words. */
typedef struct {
    Activation gate, candidate, output;
    float clip, memory_clip, unused; /* bounds on the size of each gate's sum, and of an LSTM's cell state */
} CellTerms;

/* One time step of one sequence. In `product` each gate has `padded_units`, as the two states do. */
typedef struct {
    CellKind kind;
    const CellTerms *terms;
    ptrdiff_t units, padded_units;
    const float *x, *product;      /* the gates' shares of the input and of the hidden state */
    const float *bias, *peepholes; /* or NULL */
    float *hidden, *memory, *y;    /* the states are updated in place, and `y` gets the hidden one too */
} Cell;

/* Each takes a strip's panels of a narrow B from `b`, where they lie `b_panel` apart, and writes panels end to end. */
typedef void (*Widen)(const Segments *, ptrdiff_t panels, const float *b, ptrdiff_t b_panel, float *out);

typedef struct {
    int takes_any_bytes; /* or else `int8_gemm` is only for a B of 7 bits */
    int (*quantise)(const Quantising *); /* says whether any row is irregular */
    void (*int16_gemm)(const Strip *);
    void (*int8_gemm)(const Strip *); /* or NULL. Without it the levels are int16, and B goes through `to_int16` */
    Widen to_int16, to_float32;
    void (*to_points)(const NarrowFilters *);
} NarrowKernels;

typedef struct {
    const char *name;
    const NarrowKernels *narrow;
    ptrdiff_t strip_columns;
    void (*gemm)(const Strip *);
    void (*gemm_without_filler)(const Strip *); /* slower; a -0 in B is filler, and multiplies nothing */
    int (*has_nan)(ptrdiff_t rows, ptrdiff_t columns, const Matrix *);
    void (*window)(const WindowRow *);
    void (*resample)(const ResampleRow *);
    /* Whether an input patch may be transformed, given each channel's gain and how many of its outputs exist. */
    int (*winograd_suits)(const Patch *, const float *gains, ptrdiff_t rows, ptrdiff_t columns);
    void (*winograd_input)(const Patch *);
    void (*winograd_output)(const Patch *, const Epilogue *);
    /* out = op(a, b) over rows x columns; a row op writes one value per row. */
    void (*elementwise)(Opcode, ptrdiff_t rows, ptrdiff_t columns, const Matrix *out, const Matrix *a, const Matrix *b);
    void (*cell)(const Cell *);
    void (*reset_hidden)(const Cell *); /* puts in `memory` a GRU's hidden state, scaled by its reset gate */
} Microkernels;

enum { MMRT_INSTRUCTION_SETS = 5 };

extern const Microkernels mmrt_kernels_portable;

#if defined(__x86_64__)
#include <cpuid.h>
#include <xmmintrin.h>

extern const Microkernels mmrt_kernels_avx2, mmrt_kernels_avx2_vnni, mmrt_kernels_avx512, mmrt_kernels_avx512_vnni;

/* Not every compiler can ask for this by name. A virtual machine takes long over the question, so it is put once. */
static inline int mmrt_has_avx_vnni(void) {
    static int known = -1;
    unsigned features, b, c, d;
    if (known < 0) known = __get_cpuid_count(7, 1, &features, &b, &c, &d) && features >> 4 & 1;
    return known;
}

/* Fill `found` with the tables that this CPU can run, fastest first, and return their number. */
static inline int mmrt_supported_kernels(const Microkernels *found[MMRT_INSTRUCTION_SETS]) {
    int count = 0;
    if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
        if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw")) {
            if (__builtin_cpu_supports("avx512vnni")) found[count++] = &mmrt_kernels_avx512_vnni;
            found[count++] = &mmrt_kernels_avx512;
        }
        if (mmrt_has_avx_vnni()) found[count++] = &mmrt_kernels_avx2_vnni;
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
static inline int mmrt_supported_kernels(const Microkernels *found[MMRT_INSTRUCTION_SETS]) {
    found[0] = &mmrt_kernels_portable;
    return 1;
}
static inline unsigned mmrt_flush_subnormals(void) { return 0; }
static inline void mmrt_restore_subnormals(unsigned before) { (void)before; }
#endif

#endif
