/* The integer GEMM. Each lane of a vector is a cell of two int16 or four bytes, which lie next to each other along k. */
#ifndef MMRT_INTEGER_GEMM_H
#define MMRT_INTEGER_GEMM_H

#include "tiles.h"

/* Each adds the products of a cell's numbers to its sum. In assembly, as compilers spill the sums of intrinsics. */
#ifdef MMRT_VNNI
enum { TAKES_ANY_BYTES = 1 };
#ifdef __AVX512F__
#define VNNI(instruction, sum, a, b) __asm__(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define VNNI(instruction, sum, a, b) __asm__("%{vex%} " instruction " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

INLINE ivec add_pairs(ivec sum, ivec a, ivec b) {
    VNNI("vpdpwssd", sum, a, b);
    return sum;
}

INLINE ivec add_quads(ivec sum, ivec unsigned_bytes, ivec signed_bytes) {
    VNNI("vpdpbusd", sum, unsigned_bytes, signed_bytes);
    return sum;
}
#else
enum { TAKES_ANY_BYTES = 0 };

#ifdef X86
/* Two products are first added in 16 bits, which saturates unless the signed bytes are within 64 of 0. */
INLINE ivec add_quads(ivec sum, ivec unsigned_bytes, ivec signed_bytes) {
    static const union { int16_t numbers[2 * LANES]; ivec vector; } ones = {{[0 ... 2 * LANES - 1] = 1}};
    ivec products;
    __asm__("vpmaddubsw %3, %2, %1; vpmaddwd %4, %1, %1; vpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(products)
            : "v"(unsigned_bytes), "v"(signed_bytes), "m"(ones.vector));
    return sum;
}
#else
#define add_quads(sum, a, b) (sum)
#endif

INLINE ivec add_pairs(ivec sum, ivec a, ivec b) {
#ifdef X86
    ivec products;
    __asm__("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
    return sum;
#else
    const ivec first = ((ivec)((uvec)a << 16) >> 16) * ((ivec)((uvec)b << 16) >> 16), second = (a >> 16) * (b >> 16);
    return (ivec)((uvec)sum + (uvec)first + (uvec)second);
#endif
}
#endif

/* Every shape of tile must round alike, or a row's last bit, and so a later level, would depend on its batch. */
#ifdef X86
#define multiply_add X86(fmadd)
#else
#define multiply_add(a, b, c) ((a) * (b) + (c))
#endif

typedef int32_t cell __attribute__((may_alias));

INLINE ivec splat_cell(int32_t x) { return x - (ivec){0}; }

/* Each segment is summed in integers, where it cannot overflow, and then scaled and added to the others in float32.
   Uniform segments are summed as one. Any other shape of these loops made gcc spill the sums. */
INLINE void integer_tile(const Strip *s, ptrdiff_t row, Walk next, Walk walk, const int rows, const int vectors,
                         const int of_bytes) {
    const Quantised *q = s->quantised;
    const ptrdiff_t per_cell = of_bytes ? 4 : 2, segment = (size_t)q->segments.segment / per_cell;
    const ptrdiff_t b_panel = s->b_panel, tail = s->n - (vectors - 1) * LANES;
    const float *b = s->b, *steps = q->steps + row;
    const int32_t *zeros = q->zeros + row;
    const ptrdiff_t a_row = (of_bytes ? MMRT_BYTE_LEVELS : MMRT_INT16_LEVELS) / sizeof(cell);
    const cell *levels = (const cell *)q->levels + row * a_row;
    prefetch_residual(s->epilogue, row, rows, vectors);
    /* So quick a tile would otherwise wait to own the lines that it writes. */
    FOR_ROWS FOR_VECTORS if (v * LANES % MMRT_PANEL == 0) __builtin_prefetch(s->c + (row + i) * s->c_row + v * LANES, 1);
    vec earlier[TILE_ROWS * TILE_VECTORS]; /* what the segments so far add up to */
    const ptrdiff_t depth = (size_t)q->segments.depth / per_cell;
    for (ptrdiff_t k = 0;; steps += q->rows, zeros += q->rows) {
        const ptrdiff_t start = k;
        ivec whole[TILE_ROWS * TILE_VECTORS];
#define WHOLE whole[i * vectors + v]
        const ptrdiff_t stop = q->is_uniform ? depth : least(k + segment, depth);
        /* The levels are unsigned, so each column's sum is taken off, `zero` times. In uniform segments, that is the same
           for all rows, and the later ones' share is known at the start. */
        ivec later[TILE_VECTORS] = {0};
        if (of_bytes && zeros[0]) for (ptrdiff_t number = 1; k + number * segment < stop; number++)
            FOR_VECTORS later[v] = add_pairs(later[v], splat_cell(zeros[0]), (ivec)WEIGHTS(b + number * (segment + 2) * MMRT_PANEL));
        FOR_ROWS FOR_VECTORS WHOLE = of_bytes ? add_pairs(later[v], splat_cell(zeros[i]), (ivec)WEIGHTS(b)) : later[v];
        for (;; b += MMRT_PANEL) {
            const cell *a = levels, *end = a + least(segment, depth - k);
            if (of_bytes) b += MMRT_PANEL, take_step(&next);
            do {
                ivec weights[TILE_VECTORS];
                if (rows > 2 || STRIP_IS_ONE_PANEL) take_step(&next);
                if (rows > 2) take_step(&walk);
                FOR_VECTORS weights[v] = (ivec)WEIGHTS(b);
                FOR_ROWS {
                    const ivec x = splat_cell(a[i * a_row]);
                    FOR_VECTORS WHOLE = of_bytes ? add_quads(WHOLE, x, weights[v]) : add_pairs(WHOLE, x, weights[v]);
                }
                b += MMRT_PANEL;
            } while (++a < end);
            take_step(&next);
            k += segment, levels += q->rows * a_row;
            if (k >= stop) break;
        }
        vec sums[TILE_ROWS * TILE_VECTORS];
        FOR_ROWS FOR_VECTORS SUM = __builtin_convertvector(WHOLE, vec) * steps[i];
        if (start) FOR_VECTORS FOR_ROWS SUM = multiply_add(SUM, WEIGHTS(b), earlier[i * vectors + v]);
        else if (s->accumulate) FOR_VECTORS FOR_ROWS SUM = multiply_add(SUM, WEIGHTS(b), LOAD(s->c + (row + i) * s->c_row));
        else FOR_VECTORS FOR_ROWS SUM = multiply_add(SUM, WEIGHTS(b), splat(0));
        if (k >= depth) return finish_tile(sums, rows, vectors, rows, tail, s->epilogue, s->c, s->c_row, row, 0, 1);
        FOR_ROWS FOR_VECTORS earlier[i * vectors + v] = SUM;
        __asm__("" : : "r"(earlier) : "memory"); /* or the compiler would keep them in the registers that the sums need */
        b += MMRT_PANEL;
    }
}

#define int16_tile(...) integer_tile(__VA_ARGS__, 0)
DEFINE_TILES(int16_tile)
static void int16_gemm(const Strip *s) { run_tiles(s, int16_tiles); }

#ifdef X86
#define int8_tile(...) integer_tile(__VA_ARGS__, 1)
DEFINE_TILES(int8_tile)
static void int8_gemm(const Strip *s) { run_tiles(s, int8_tiles); }
#else
#define int8_gemm NULL
#endif

#endif
