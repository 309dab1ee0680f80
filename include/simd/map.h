/* One elementwise op, copy or row reduction over a tile. The executor chains them through cache. */
#include "functions.h"
#include "kernels.h"

INLINE vec apply(const MapOp op, vec a, vec b) {
    switch (op) {
    case MAP_ADD: return a + b;
    case MAP_SUB: return a - b;
    case MAP_MUL: return a * b;
    case MAP_DIV: return a / b;
    case MAP_MAX: return maximum(a, b);
    case MAP_MIN: return minimum(a, b);
    case MAP_POW: return power(a, b);
    case MAP_LEAKY: return choose(a > 0.0f, a, a * b);
    case MAP_LESS: return choose(a < b, splat(1), splat(0));
    case MAP_AT_MOST: return choose(a <= b, splat(1), splat(0));
    case MAP_EQUAL: return choose(a == b, splat(1), splat(0));
    case MAP_WHEN: return choose(b != 0.0f, a, -splat(0));
    case MAP_UNLESS: return choose(b == 0.0f, a, -splat(0));
    case MAP_GATE: return b / (1.0f + exponential(-a));
    case MAP_ELU: return elu(a, b);
    case MAP_ABS: return absolute(a);
    case MAP_SQRT: return square_root(a);
    case MAP_EXP: return exponential(a);
    case MAP_LOG: return logarithm(a);
    case MAP_TANH: return hyperbolic_tangent(a);
    case MAP_SIGMOID: return sigmoid(a);
    case MAP_ERF: return error_function(a);
    case MAP_ERFC: return complementary_error_function(a);
    case MAP_SOFTPLUS: return softplus(a);
    default: return a;
    }
}

INLINE void map_rows(const MapOp op, ptrdiff_t rows, ptrdiff_t columns, Matrix out, Matrix a, Matrix b,
                     const int a_moves, const int b_moves) {
    vec t[5];
    if (op == MAP_RAMP) UNROLL for (int i = 0; i < 5; i++) t[i] = splat(b.data[i]);
#define APPLY(a, b) (op == MAP_RAMP ? at_most(at_least(((a) + t[0]) * t[1] + t[2], t[3]), t[4]) : apply(op, a, b))
    for (; rows > 0; rows--, out.data += out.row, a.data += a.row, b.data += b.row) {
        const vec x = splat(*a.data), y = splat(*b.data);
        ptrdiff_t j = 0;
        _Pragma("GCC unroll 2") for (; j + LANES <= columns; j += LANES)
            store(out.data + j, APPLY(a_moves ? load(a.data + j) : x, b_moves ? load(b.data + j) : y));
        if (j < columns) {
            const ptrdiff_t n = columns - j;
            vec last = APPLY(a_moves ? load_first(a.data + j, n) : x, b_moves ? load_first(b.data + j, n) : y);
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

INLINE void reduce_rows(const MapOp combine, float neutral, ptrdiff_t rows, ptrdiff_t columns, Matrix out, Matrix a) {
    ivec lane;
    UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
    for (; rows > 0; rows--, out.data += out.row, a.data += a.row) {
        vec even = splat(neutral), odd = even;
        ptrdiff_t j = 0;
        for (; j + 2 * LANES <= columns; j += 2 * LANES) {
            even = apply(combine, even, load(a.data + j));
            odd = apply(combine, odd, load(a.data + j + LANES));
        }
        for (; j < columns; j += LANES) {
            const int32_t n = (int32_t)least(LANES, columns - j);
            even = apply(combine, even, choose(lane < n, load_first(a.data + j, n), splat(neutral)));
        }
        vec total = apply(combine, even, odd);
        UNROLL for (int round = 1; round < LANES; round *= 2)
            total = apply(combine, interleave_low(total, total), interleave_high(total, total));
        *out.data = total[0];
    }
}

/* Say whether all of a matrix can be walked as one row, and if so set the stride of that walk. */
INLINE int as_one_row(Matrix *m, ptrdiff_t columns) {
    if (m->row == columns && (columns == 1 || m->column == 1)) return m->column = 1, 1;
    if (m->row == 0 && (columns == 1 || m->column == 0)) return m->column = 0, 1;
    return 0;
}

static void map(MapOp op, ptrdiff_t rows, ptrdiff_t columns, const Matrix *result, const Matrix *x, const Matrix *y) {
    Matrix out = *result, a = *x, b = *y;
    if (op == MAP_ROW_SUM) return reduce_rows(MAP_ADD, 0, rows, columns, out, a);
    if (op == MAP_ROW_MAX) return reduce_rows(MAP_MAX, -INFINITY, rows, columns, out, a);
    if (columns > 1 && a.column != 0 && a.column != 1) return copy_strided(rows, columns, out, a);
    if (as_one_row(&out, columns) && as_one_row(&a, columns) && as_one_row(&b, columns)) columns *= rows, rows = 1;

#define UNARY(op) \
    case op: return a.column ? map_rows(op, rows, columns, out, a, b, 1, 0) : map_rows(op, rows, columns, out, a, b, 0, 0)
#define BINARY(op)                                                                 \
    case op:                                                                       \
        if (a.column && b.column) return map_rows(op, rows, columns, out, a, b, 1, 1); \
        if (a.column) return map_rows(op, rows, columns, out, a, b, 1, 0);             \
        return b.column ? map_rows(op, rows, columns, out, a, b, 0, 1) : map_rows(op, rows, columns, out, a, b, 0, 0)
    switch (op) {
        UNARY(MAP_COPY);
        UNARY(MAP_ABS);
        UNARY(MAP_SQRT);
        UNARY(MAP_EXP);
        UNARY(MAP_LOG);
        UNARY(MAP_TANH);
        UNARY(MAP_SIGMOID);
        UNARY(MAP_ERF);
        UNARY(MAP_ERFC);
        UNARY(MAP_SOFTPLUS);
        UNARY(MAP_RAMP);
        BINARY(MAP_GATE);
        BINARY(MAP_ADD);
        BINARY(MAP_SUB);
        BINARY(MAP_MUL);
        BINARY(MAP_DIV);
        BINARY(MAP_MAX);
        BINARY(MAP_MIN);
        BINARY(MAP_POW);
        BINARY(MAP_LEAKY);
        BINARY(MAP_ELU);
        BINARY(MAP_LESS);
        BINARY(MAP_AT_MOST);
        BINARY(MAP_EQUAL);
        BINARY(MAP_WHEN);
        BINARY(MAP_UNLESS);
    default: return;
    }
}
