/* One elementwise op, copy or row reduction over a tile. The executor runs several in turn through the cache. */
#include "kernels.h"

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
    if (op == OP_RAMP) UNROLL for (int i = 0; i < RAMP_TERMS; i++) terms[i] = splat(b.data[i]);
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

/* With so few columns known, as a complex number's two are, the compiler gives each row a lane. */
INLINE void sum_short_rows(ptrdiff_t rows, const int columns, float *out, const float *a) {
    for (ptrdiff_t i = 0; i < rows; i++) {
        float sum = 0;
        UNROLL for (int j = 0; j < columns; j++) sum += a[i * columns + j];
        out[i] = sum;
    }
}

/* The first `n` lanes, and `fill` in the others. */
INLINE vec load_filled(const float *p, ptrdiff_t n, float fill) {
    ivec lane;
    UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
    return choose(lane < (int32_t)n, load_first(p, n), splat(fill));
}

INLINE void reduce_rows(const Opcode combine, float neutral, ptrdiff_t rows, ptrdiff_t columns, Matrix out, Matrix a) {
#define SHORT(count) if (columns == count) return sum_short_rows(rows, count, out.data, a.data);
    if (combine == OP_ADD && a.row == columns && out.row == 1) { SHORT(2) SHORT(3) SHORT(4) }
    for (; rows > 0; rows--, out.data += out.row, a.data += a.row) {
        vec even = splat(neutral), odd = even;
        ptrdiff_t j = 0;
        for (; j + 2 * LANES <= columns; j += 2 * LANES) {
            even = apply(combine, even, load(a.data + j), NULL);
            odd = apply(combine, odd, load(a.data + j + LANES), NULL);
        }
        for (; j < columns; j += LANES)
            even = apply(combine, even, load_filled(a.data + j, least(LANES, columns - j), neutral), NULL);
        vec total = apply(combine, even, odd, NULL);
        UNROLL for (int round = 1; round < LANES; round *= 2)
            total = apply(combine, interleave_low(total, total), interleave_high(total, total), NULL);
        *out.data = total[0];
    }
}

/* Each pass covers several rows, so that none waits for the sum across a vector. A NaN reaches its row's total. */
static void softmax(ptrdiff_t rows, ptrdiff_t columns, Matrix out, Matrix a, Matrix b) {
    enum { ROWS = 8 };
    const ptrdiff_t body = (columns - 1) / LANES * LANES, tail = columns - body;
    for (ptrdiff_t first = 0; first < rows; first += ROWS) {
        const ptrdiff_t count = least(ROWS, rows - first);
        float largest[ROWS], factors[ROWS];
        vec tails[ROWS];
        for (ptrdiff_t i = 0; i < count; i++) {
            const float *x = a.data + (first + i) * a.row;
            vec top = tails[i] = load_filled(x + body, tail, -INFINITY);
            for (ptrdiff_t j = 0; j < body; j += LANES) top = at_least(top, load(x + j));
            largest[i] = largest_of_lanes(top);
        }
        for (ptrdiff_t i = 0; i < count; i++) {
            const float *x = a.data + (first + i) * a.row, top = largest[i];
            float *y = out.data + (first + i) * out.row;
            vec total = tails[i] = decay(tails[i] - top);
            for (ptrdiff_t j = 0; j < body; j += LANES) {
                const vec power = decay(load(x + j) - top);
                store(y + j, power);
                total += power;
            }
            factors[i] = 1 / sum_of_lanes(total);
        }
        for (ptrdiff_t i = 0; i < count; i++) {
            float *y = out.data + (first + i) * out.row;
            const float factor = factors[i];
            if (factor != factor) {
                const float fill = b.data[(first + i) * b.row];
                for (ptrdiff_t j = 0; j < columns; j++) y[j] = fill;
                continue;
            }
            for (ptrdiff_t j = 0; j < body; j += LANES) store(y + j, load(y + j) * factor);
            store_first(y + body, tails[i] * factor, tail);
        }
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
    if (op == OP_SOFTMAX) return softmax(rows, columns, out, a, b);
    if (op == OP_COPY && a.column != 1 && copy_few_planes(rows, columns, out, a)) return;
    if (columns > 1 && a.column != 0 && a.column != 1) return copy_strided(rows, columns, out, a);
    if (as_one_row(&out, columns) && as_one_row(&a, columns) && as_one_row(&b, columns)) columns *= rows, rows = 1;
#define APPLY(code, name, inputs, result) case code: return apply_op(code, inputs, rows, columns, out, a, b);
    switch (op) {
        MMRT_ELEMENTWISE_OPS(APPLY)
    default: return;
    }
}
