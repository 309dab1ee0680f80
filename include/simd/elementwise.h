/* One elementwise op, copy or row reduction over a tile. The executor runs several in turn through the cache. */
#include "kernels.h"
#include "levels.h"
#include "rows.h"

INLINE vec ramp(vec x, const vec *t) {
    return at_most(at_least((x + t[RAMP_BEFORE]) * t[RAMP_FACTOR] + t[RAMP_AFTER], t[RAMP_FLOOR]), t[RAMP_CEILING]);
}

INLINE vec apply(const Opcode op, vec a, vec b, const vec *terms) {
#define RESULT(code, name, inputs, result) case code: return result;
    switch (op) {
        MMRT_ELEMENTWISE_OPS(RESULT)
    default: return a;
    }
}

INLINE void apply_rows(const Opcode op, ptrdiff_t rows, ptrdiff_t columns, Matrix out, Matrix a, Matrix b,
                       const int a_moves, const int b_moves) {
    vec terms[RAMP_TERMS];
    if (mmrt_takes_terms(op)) UNROLL for (int i = 0; i < RAMP_TERMS; i++) terms[i] = splat(b.data[i]);
    for (; rows > 0; rows--, out.data += out.row, a.data += a.row, b.data += b.row) {
        const vec x = splat(*a.data), y = splat(*b.data);
        ptrdiff_t j = 0;
        _Pragma("GCC unroll 2") for (; j + LANES <= columns; j += LANES)
            store(out.data + j, apply(op, a_moves ? load(a.data + j) : x, b_moves ? load(b.data + j) : y, terms));
        if (j < columns) {
            const ptrdiff_t n = columns - j;
            vec last = apply(op, a_moves ? load_first(a.data + j, n) : x, b_moves ? load_first(b.data + j, n) : y, terms);
            store_first(out.data + j, last, n);
        }
    }
}

INLINE void transpose_square(vec *square) {
    UNROLL for (int round = 1; round < LANES; round *= 2) {
        vec mixed[LANES];
        UNROLL for (int i = 0; i < LANES / 2; i++) {
            mixed[2 * i] = interleave_low(square[i], square[i + LANES / 2]);
            mixed[2 * i + 1] = interleave_high(square[i], square[i + LANES / 2]);
        }
        UNROLL for (int i = 0; i < LANES; i++) square[i] = mixed[i];
    }
}

/* With so few columns known, the compiler finds the shuffles for these two loops. */
INLINE void interleave(ptrdiff_t rows, const int columns, float *restrict out, const float *restrict a, ptrdiff_t plane) {
    for (ptrdiff_t i = 0; i < rows; i++) UNROLL for (int j = 0; j < columns; j++) out[i * columns + j] = a[j * plane + i];
}

INLINE void every_nth(ptrdiff_t rows, ptrdiff_t columns, const int step, Matrix out, Matrix a) {
    for (; rows > 0; rows--, out.data += out.row, a.data += a.row) {
        float *restrict target = out.data;
        for (ptrdiff_t j = 0; j < columns; j++) target[j] = a.data[j * step];
    }
}

/* Copy, if it merges a few planes or takes them apart, as a change of an image's layout or a channel shuffle does. */
static int copy_few_planes(ptrdiff_t rows, ptrdiff_t columns, Matrix out, Matrix a) {
#define PLANES(count)                                                                                                \
    if (columns == count && a.row == 1 && out.row == count) return interleave(rows, count, out.data, a.data, a.column), 1; \
    if (a.column == count && columns >= LANES) return every_nth(rows, columns, count, out, a), 1;
    PLANES(2) PLANES(3) PLANES(4)
    return 0;
}

static void copy_strided(ptrdiff_t rows, ptrdiff_t columns, Matrix out, Matrix a) {
    if (a.row != 1 || least(rows, columns) < LANES / 4) {
        for (ptrdiff_t i = 0; i < rows; i++)
            for (ptrdiff_t j = 0; j < columns; j++) out.data[i * out.row + j] = a.data[i * a.row + j * a.column];
        return;
    }
    for (ptrdiff_t j = 0; j < columns; j += LANES)
        for (ptrdiff_t i = 0; i < rows; i += LANES) {
            const ptrdiff_t height = least(LANES, rows - i), width = least(LANES, columns - j);
            vec square[LANES];
            UNROLL for (int n = 0; n < LANES; n++)
                square[n] = n < width ? load_first(a.data + i + (j + n) * a.column, height) : splat(0);
            transpose_square(square);
            UNROLL for (int n = 0; n < LANES; n++)
                if (n < height) store_first(out.data + (i + n) * out.row + j, square[n], width);
        }
}

/* Say whether all of a matrix can be walked as one row, and if so set the stride of that walk. */
INLINE int as_one_row(Matrix *m, ptrdiff_t columns) {
    if (m->row == columns && (columns == 1 || m->column == 1)) return m->column = 1, 1;
    if (m->row == 0 && (columns == 1 || m->column == 0)) return m->column = 0, 1;
    return 0;
}

/* Pick the loop for which inputs move along a row. */
INLINE void apply_op(const Opcode op, const int inputs, ptrdiff_t rows, ptrdiff_t columns, Matrix out, Matrix a, Matrix b) {
    if (inputs == 2 && b.column)
        return a.column ? apply_rows(op, rows, columns, out, a, b, 1, 1) : apply_rows(op, rows, columns, out, a, b, 0, 1);
    a.column ? apply_rows(op, rows, columns, out, a, b, 1, 0) : apply_rows(op, rows, columns, out, a, b, 0, 0);
}

static void elementwise(Opcode op, ptrdiff_t rows, ptrdiff_t columns, const Matrix *result, const Matrix *x, const Matrix *y) {
    Matrix out = *result, a = *x, b = *y;
#define REDUCE(code, name, combine, start) if (op == code) return reduce_rows(combine, start, rows, columns, out, a);
    MMRT_ROW_OPS(REDUCE)
#define SCALE(code, name, function) if (op == code) return function(rows, columns, out, a, *b.data);
    MMRT_ROW_SCALINGS(SCALE)
    if (op == OP_COPY && a.column != 1 && copy_few_planes(rows, columns, out, a)) return;
    if (columns > 1 && a.column != 0 && a.column != 1) return copy_strided(rows, columns, out, a);
    if (as_one_row(&out, columns) && as_one_row(&a, columns) && as_one_row(&b, columns)) columns *= rows, rows = 1;
#define APPLY(code, name, inputs, result) case code: return apply_op(code, inputs, rows, columns, out, a, b);
    switch (op) {
        MMRT_ELEMENTWISE_OPS(APPLY)
    default: return;
    }
}
