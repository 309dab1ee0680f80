/* A vector of floats at the native width, and all that differs between instruction sets. */
#ifndef MMRT_VECTOR_H
#define MMRT_VECTOR_H

#include <math.h>
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __OPTIMIZE__
#define INLINE static inline __attribute__((always_inline))
#else /* as for fuzzing. Each inlined call would keep its own variables, and outgrow the stack */
#define INLINE static inline
#endif
#define UNROLL _Pragma("GCC unroll 32")

#if defined(__AVX512F__)
#include <immintrin.h>
enum { LANES = 16, REGISTERS = 32 };
#define X86(name) _mm512_##name##_ps
#define LOW_HALVES 0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23
#define HIGH_HALVES 8, 24, 9, 25, 10, 26, 11, 27, 12, 28, 13, 29, 14, 30, 15, 31
#elif defined(__AVX2__)
#include <immintrin.h>
enum { LANES = 8, REGISTERS = 16 };
#define X86(name) _mm256_##name##_ps
#define LOW_HALVES 0, 8, 1, 9, 2, 10, 3, 11
#define HIGH_HALVES 4, 12, 5, 13, 6, 14, 7, 15
#else
#ifdef __aarch64__
enum { LANES = 4, REGISTERS = 32 };
#else
enum { LANES = 4, REGISTERS = 16 };
#endif
#define LOW_HALVES 0, 4, 1, 5
#define HIGH_HALVES 2, 6, 3, 7
#endif

typedef float vec __attribute__((vector_size(4 * LANES)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES)));
typedef uint32_t uvec __attribute__((vector_size(4 * LANES)));
typedef float unaligned_vec __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

#ifdef __clang__
#define SHUFFLE(a, b, lanes) __builtin_shufflevector(a, b, lanes)
#else
#define SHUFFLE(a, b, lanes) __builtin_shuffle(a, b, (ivec){lanes})
#endif

INLINE ptrdiff_t least(ptrdiff_t a, ptrdiff_t b) { return a < b ? a : b; }
INLINE ptrdiff_t most(ptrdiff_t a, ptrdiff_t b) { return a > b ? a : b; }

INLINE vec splat(float x) { return x - (vec){0}; }
INLINE vec load(const float *p) { return *(const unaligned_vec *)p; }
INLINE void store(float *p, vec x) { *(unaligned_vec *)p = x; }
INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

/* The first `n` lanes, 1 <= n <= LANES. A load zeroes the rest, and neither touches memory past them. */
#if defined(__AVX512F__)
INLINE vec load_first(const float *p, ptrdiff_t n) { return _mm512_maskz_loadu_ps(0xFFFF >> (16 - n), p); }
INLINE void store_first(float *p, vec x, ptrdiff_t n) { _mm512_mask_storeu_ps(p, 0xFFFF >> (16 - n), x); }
#else
#ifdef X86
INLINE vec load_few(const float *p, ptrdiff_t n) { return _mm256_maskload_ps(p, (__m256i)((ivec){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)n)); }
#else
static __attribute__((noinline)) vec load_few(const float *p, ptrdiff_t n) {
    vec x = {0};
    UNROLL for (int i = 0; i < LANES - 1; i++) if (i < n) x[i] = p[i];
    return x;
}
#endif
static __attribute__((noinline)) void store_few(float *p, vec x, ptrdiff_t n) {
    UNROLL for (int i = 0; i < LANES - 1; i++) if (i < n) p[i] = x[i];
}
INLINE vec load_first(const float *p, ptrdiff_t n) { return __builtin_expect(n == LANES, 1) ? load(p) : load_few(p, n); }
INLINE void store_first(float *p, vec x, ptrdiff_t n) { __builtin_expect(n == LANES, 1) ? store(p, x) : store_few(p, x, n); }
#endif

/* Keeps the compiler from loading a value again for each of its uses. */
INLINE vec in_register(vec x) {
#ifdef X86
    __asm__("" : "+v"(x));
#endif
    return x;
}

/* A NaN in `x` passes through these bounds. */
#ifdef X86
INLINE vec at_least(vec x, vec low) { return X86(max)(low, x); }
INLINE vec at_most(vec x, vec high) { return X86(min)(high, x); }
INLINE vec square_root(vec x) { return X86(sqrt)(x); }
#else
INLINE vec at_least(vec x, vec low) { return choose(x < low, low, x); }
INLINE vec at_most(vec x, vec high) { return choose(x > high, high, x); }
INLINE vec square_root(vec x) {
    UNROLL for (int i = 0; i < LANES; i++) x[i] = sqrtf(x[i]);
    return x;
}
#endif

/* A NaN on either side passes through these. */
INLINE vec maximum(vec a, vec b) { return choose(b != b, b, at_least(a, b)); }
INLINE vec minimum(vec a, vec b) { return choose(b != b, b, at_most(a, b)); }

INLINE vec interleave_low(vec a, vec b) { return SHUFFLE(a, b, LOW_HALVES); }
INLINE vec interleave_high(vec a, vec b) { return SHUFFLE(a, b, HIGH_HALVES); }

INLINE vec absolute(vec x) { return (vec)((ivec)x & INT32_MAX); }

INLINE int any_lane(ivec mask) {
#if defined(__AVX512F__)
    return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif defined(X86)
    return _mm256_movemask_ps((vec)mask);
#else
    return mask[0] | mask[1] | mask[2] | mask[3];
#endif
}

INLINE float sum_of_lanes(vec x) {
    UNROLL for (int round = 1; round < LANES; round *= 2) x = interleave_low(x, x) + interleave_high(x, x);
    return x[0];
}

#endif
