/* Reductions of rows, and the ops that scale rows by them. Each pass covers a group of rows, whose sums across a
   vector are then taken together. */
#include "kernels.h"

enum { GROUP = LANES < 8 ? LANES : 8, LANES_PER_ROW = LANES / GROUP };

#define FOR_GROUPS                                                                                  \
    for (ptrdiff_t count; (count = least(GROUP, rows)) > 0;                                         \
         rows -= count, out.data += count * out.row, a.data += count * a.row)
#define FOR_GROUP_ROWS for (ptrdiff_t i = 0; i < count; i++)
#define OF_ROW(folded) (folded)[i * LANES_PER_ROW]

/* OP_MAX passes a NaN on. This one is quicker, and may pass over it. */
#define LARGER ((Opcode)-1)

INLINE vec combined(const Opcode op, vec a, vec b) { return op == OP_ADD ? a + b : op == OP_MAX ? maximum(a, b) : at_least(a, b); }

/* Combine the lanes of each of a group's vectors. `OF_ROW` reads the results. */
INLINE vec fold(const Opcode op, const vec *group) {
    vec v[GROUP];
    UNROLL for (int i = 0; i < GROUP; i++) v[i] = group[i];
    UNROLL for (int half = GROUP / 2; half; half /= 2)
        UNROLL for (int i = 0; i < half; i++)
            v[i] = combined(op, interleave_low(v[i], v[i + half]), interleave_high(v[i], v[i + half]));
    return LANES_PER_ROW == 1 ? v[0] : combined(op, interleave_low(v[0], v[0]), interleave_high(v[0], v[0]));
}

/* The first `n` lanes, and `fill` in the others. */
INLINE vec load_filled(const float *p, ptrdiff_t n, float fill) {
    ivec lane;
    UNROLL for (int i = 0; i < LANES; i++) lane[i] = i;
    return choose(lane < (int32_t)n, load_first(p, n), splat(fill));
}

INLINE vec term(vec x, const int squares, float centre) { return squares ? (x - centre) * (x - centre) : x; }

/* Combine a row into one vector. With `squares`, its terms are the squared distances from `neutral`. */
INLINE vec along_row(const Opcode op, const int squares, float neutral, const float *x, ptrdiff_t columns) {
    enum { PARTS = 4 };
    vec parts[PARTS];
    UNROLL for (int v = 0; v < PARTS; v++) parts[v] = splat(squares ? 0 : neutral);
    ptrdiff_t j = 0;
    for (; j + PARTS * LANES <= columns; j += PARTS * LANES)
        UNROLL for (int v = 0; v < PARTS; v++) parts[v] = combined(op, parts[v], term(load(x + j + v * LANES), squares, neutral));
    for (; j + LANES <= columns; j += LANES) parts[0] = combined(op, parts[0], term(load(x + j), squares, neutral));
    if (j < columns) parts[1] = combined(op, parts[1], term(load_filled(x + j, columns - j, neutral), squares, neutral));
    return combined(op, combined(op, parts[0], parts[1]), combined(op, parts[2], parts[3]));
}

/* With so few columns known, as a complex number's two are, the compiler gives each row a lane. */
INLINE void sum_short_rows(ptrdiff_t rows, const int columns, float *out, const float *a) {
    for (ptrdiff_t i = 0; i < rows; i++) {
        float sum = 0;
        UNROLL for (int j = 0; j < columns; j++) sum += a[i * columns + j];
        out[i] = sum;
    }
}

INLINE void reduce_rows(const Opcode op, float neutral, ptrdiff_t rows, ptrdiff_t columns, Matrix out, Matrix a) {
#define SHORT(count) if (columns == count) return sum_short_rows(rows, count, out.data, a.data);
    if (op == OP_ADD && a.row == columns && out.row == 1) { SHORT(2) SHORT(3) SHORT(4) }
    vec parts[GROUP] = {0};
    FOR_GROUPS {
        FOR_GROUP_ROWS parts[i] = along_row(op, 0, neutral, a.data + i * a.row, columns);
        const vec totals = fold(op, parts);
        FOR_GROUP_ROWS out.data[i * out.row] = OF_ROW(totals);
    }
}

INLINE void normalise(const int centres, ptrdiff_t rows, ptrdiff_t columns, Matrix out, Matrix a, float epsilon) {
    vec parts[GROUP] = {0}, means = {0};
    FOR_GROUPS {
        if (centres) {
            FOR_GROUP_ROWS parts[i] = along_row(OP_ADD, 0, 0, a.data + i * a.row, columns);
            means = fold(OP_ADD, parts) / (float)columns;
        }
        FOR_GROUP_ROWS parts[i] = along_row(OP_ADD, 1, centres ? OF_ROW(means) : 0, a.data + i * a.row, columns);
        const vec factors = 1.0f / square_root(fold(OP_ADD, parts) / (float)columns + epsilon);
        FOR_GROUP_ROWS {
            const float *x = a.data + i * a.row, mean = centres ? OF_ROW(means) : 0, factor = OF_ROW(factors);
            float *y = out.data + i * out.row;
            ptrdiff_t j = 0;
            _Pragma("GCC unroll 2") for (; j + LANES <= columns; j += LANES) store(y + j, (load(x + j) - mean) * factor);
            if (j < columns) store_first(y + j, (load_first(x + j, columns - j) - mean) * factor, columns - j);
        }
    }
}

static void layer_norm(ptrdiff_t rows, ptrdiff_t columns, Matrix out, Matrix a, float epsilon) {
    normalise(1, rows, columns, out, a, epsilon);
}

static void rms_norm(ptrdiff_t rows, ptrdiff_t columns, Matrix out, Matrix a, float epsilon) {
    normalise(0, rows, columns, out, a, epsilon);
}

/* A NaN reaches its row's total, though not always its maximum. */
static void softmax(ptrdiff_t rows, ptrdiff_t columns, Matrix out, Matrix a, float fill) {
    const ptrdiff_t body = (columns - 1) / LANES * LANES, tail = columns - body;
    vec parts[GROUP] = {0}, tails[GROUP];
    FOR_GROUPS {
        FOR_GROUP_ROWS parts[i] = along_row(LARGER, 0, -INFINITY, a.data + i * a.row, columns);
        const vec largest = fold(LARGER, parts);
        FOR_GROUP_ROWS {
            const float *x = a.data + i * a.row, top = OF_ROW(largest);
            float *y = out.data + i * out.row;
            vec total = splat(0);
            tails[i] = decay(load_filled(x + body, tail, -INFINITY) - top);
            for (ptrdiff_t j = 0; j < body; j += LANES) {
                const vec power = decay(load(x + j) - top);
                store(y + j, power);
                total += power;
            }
            parts[i] = total + tails[i]; /* in order, so that masked padding changes no bit */
        }
        const vec factors = 1.0f / fold(OP_ADD, parts);
        FOR_GROUP_ROWS {
            float *y = out.data + i * out.row;
            const float factor = OF_ROW(factors);
            if (factor != factor) {
                for (ptrdiff_t j = 0; j < columns; j++) y[j] = fill;
                continue;
            }
            _Pragma("GCC unroll 2") for (ptrdiff_t j = 0; j < body; j += LANES) store(y + j, load(y + j) * factor);
            store_first(y + body, tails[i] * factor, tail);
        }
    }
}
