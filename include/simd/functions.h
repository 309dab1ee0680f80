/* The elementwise ops, and the functions on vectors that they are made of. */
#ifndef MMRT_FUNCTIONS_H
#define MMRT_FUNCTIONS_H

/* Each op's code, name, number of inputs, and result from the vectors `a` and `b`. Stored programs hold the codes,
   so one is never changed or used again. WHEN and UNLESS give -0, as adding that changes no number. */
#define MMRT_ELEMENTWISE_OPS(OP)                             \
    OP(0, COPY, 1, a)                                        \
    OP(1, ADD, 2, a + b)                                     \
    OP(2, SUB, 2, a - b)                                     \
    OP(3, MUL, 2, a * b)                                     \
    OP(4, DIV, 2, a / b)                                     \
    OP(5, MAX, 2, maximum(a, b))                             \
    OP(6, MIN, 2, minimum(a, b))                             \
    OP(7, POW, 2, power(a, b))                               \
    OP(8, LEAKY, 2, choose(a > 0.0f, a, a * b))              \
    OP(9, LESS, 2, choose(a < b, splat(1), splat(0)))        \
    OP(10, AT_MOST, 2, choose(a <= b, splat(1), splat(0)))   \
    OP(11, EQUAL, 2, choose(a == b, splat(1), splat(0)))     \
    OP(12, WHEN, 2, choose(b != 0.0f, a, -splat(0)))         \
    OP(13, UNLESS, 2, choose(b == 0.0f, a, -splat(0)))       \
    OP(40, UNLESS_NAN, 2, choose(a == a, a, b))              \
    OP(14, GATE, 2, b / sigmoid_divisor(a))                  \
    OP(15, RAMP, 1, ramp(a, terms))                          \
    OP(60, LEVEL, 1, level(a, terms))                        \
    OP(16, ELU, 2, elu(a, b))                                \
    OP(17, ABS, 1, absolute(a))                              \
    OP(18, SQRT, 1, square_root(a))                          \
    OP(19, EXP, 1, exponential(a))                           \
    OP(20, LOG, 1, logarithm(a))                             \
    OP(21, TANH, 1, hyperbolic_tangent(a))                   \
    OP(22, SIGMOID, 1, sigmoid(a))                           \
    OP(23, ERF, 1, error_function(a))                        \
    OP(24, ERFC, 1, complementary_error_function(a))         \
    OP(25, SOFTPLUS, 1, softplus(a))                         \
    OP(26, ROUND, 1, nearest_integer(a))                     \
    OP(27, FLOAT16, 1, nearest_float16(a))                   \
    OP(28, BFLOAT16, 1, nearest_bfloat16(a))                 \
    OP(29, SIN, 1, sinusoid(a, 0))                           \
    OP(30, COS, 1, sinusoid(a, 1))                           \
    OP(41, GELU, 1, gelu(a))                                 \
    OP(42, TANH_GELU, 1, tanh_gelu(a))

/* Each row op's code and name, the op that combines two partial results, and what those start from. */
#define MMRT_ROW_OPS(OP) OP(128, ROW_SUM, OP_ADD, 0) OP(129, ROW_MAX, OP_MAX, -INFINITY)

/* The code, name and function of each op that scales the rows of `a`, and whose `b` is one number. A softmax fills with
   that a row that would be NaN throughout, and the norms add it to the mean square. */
#define MMRT_ROW_SCALINGS(OP) OP(192, SOFTMAX, softmax) OP(193, LAYER_NORM, layer_norm) OP(194, RMS_NORM, rms_norm)

/* The rest is built once per instruction set. It is good to a few units in the last place, by minimax fits. */
#ifdef MMRT_ISA
#include "vector.h"

#define POLYNOMIAL(x, ...) horner(x, (const float[]){__VA_ARGS__}, sizeof((float[]){__VA_ARGS__}) / sizeof(float))

/* ln 2 in two parts. The first has few enough bits that its product with an exponent is exact. */
static const float LN2_HIGH = 0.693359375f, LN2_LOW = -2.12194440e-4f;

INLINE vec horner(vec x, const float *highest_first, int count) {
    vec sum = splat(highest_first[0]);
    UNROLL for (int i = 1; i < count; i++) sum = sum * x + highest_first[i];
    return sum;
}

INLINE vec clamp(vec x, float low, float high) { return at_most(at_least(x, splat(low)), splat(high)); }

/* x * 2^n for whole n. */
INLINE vec scale_by_power(vec x, vec n) {
#ifdef __AVX512F__
    return _mm512_scalef_ps(x, n);
#else
    /* In two steps, so that each factor is a normal number while the product may overflow or vanish. */
    ivec whole = __builtin_convertvector(n, ivec), half = whole >> 1;
    return x * (vec)((half + 127) << 23) * (vec)((whole - half + 127) << 23);
#endif
}

/* e^r - 1, for |r| <= ln 2 / 2. */
INLINE vec small_expm1(vec r) {
    return r + r * r * POLYNOMIAL(r, 1.390130359e-3f, 8.363162118e-3f, 4.166685353e-2f, 1.666657719e-1f, 0.5f);
}

INLINE vec exponential(vec x) {
    const float rounder = 12582912.0f; /* 1.5 * 2^23: adding it leaves no bits for a fraction */
    x = clamp(x, -105.0f, 89.0f);
    vec n = (x * 1.44269504f + rounder) - rounder;
    return scale_by_power(small_expm1(x - n * LN2_HIGH - n * LN2_LOW) + 1.0f, n);
}

/* e^x as `*power` times the result, in fewer steps, for -88 <= x <= 88.8. The power of two is 0 or infinite at the ends. */
INLINE vec split_exponential(vec x, vec *power) {
    const float rounder = 12582912.0f + 127; /* as above, and it leaves a float's exponent in the lowest bits */
    const vec rounded = x * 1.44269504f + rounder, n = rounded - rounder;
#ifdef __FP_FAST_FMAF
    const vec r = x - n * (LN2_HIGH + LN2_LOW);
#else
    const vec r = x - n * LN2_HIGH - n * LN2_LOW;
#endif
    *power = (vec)((uvec)rounded << 23);
    return POLYNOMIAL(r, 8.290228429e-3f, 4.189839075e-2f, 1.666764008e-1f, 4.999914614e-1f, 9.999997054e-1f, 1.0f);
}

/* e^x for x <= 0. Most results that would be subnormal are 0. */
INLINE vec decay(vec x) {
    vec power;
    const vec fraction = split_exponential(at_least(x, splat(-88.0f)), &power);
    return fraction * power;
}

/* 1 + e^-x. It is infinite where the sigmoid would be subnormal. */
INLINE vec sigmoid_divisor(vec x) {
    vec power;
    const vec fraction = split_exponential(-clamp(x, -88.8f, 88.0f), &power);
    return fraction * power + 1.0f;
}

/* ln(1 + u) for -0.3 <= u <= 1, from the series of 2 atanh(u / (2 + u)). */
INLINE vec small_log1p(vec u) {
    vec s = u / (u + 2.0f);
    return s * POLYNOMIAL(s * s, 2.0f / 13, 2.0f / 11, 2.0f / 9, 2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f);
}

INLINE vec logarithm(vec x) {
    ivec tiny = x < 0x1p-126f;
    ivec bits = (ivec)choose(tiny, x * 0x1p24f, x) & INT32_MAX;
    ivec exponent = (bits - 0x3F3504F3) >> 23; /* leaves a mantissa from sqrt(1/2) to sqrt(2) */
    vec n = __builtin_convertvector(exponent - (tiny & 24), vec);
    vec y = small_log1p((vec)(bits - exponent * (1 << 23)) - 1.0f) + n * LN2_LOW + n * LN2_HIGH;
    y = choose(x < INFINITY, y, x);
    return choose(x < 0.0f, splat(NAN), choose(x == 0.0f, splat(-INFINITY), y));
}

/* tanh(x) / x, from the square of x. Past the fitted range, its product with x is beyond 1 or -1. */
INLINE vec tanh_ratio(vec square) {
    const vec z = at_most(square, splat(9.02f * 9.02f));
    const vec p = POLYNOMIAL(z, 1.331912893e-8f, 2.058352729e-5f, 3.494037575e-3f, 1.337972056e-1f, 1.0f);
    return p / POLYNOMIAL(z, 7.762044205e-7f, 3.283097615e-4f, 2.587108490e-2f, 4.671303580e-1f, 1.0f);
}

/* The same for erf, times `factor`, where x * x is `square` times `scale`. Both are constants, and cost nothing. */
INLINE vec erf_ratio(vec square, const float scale, const float factor) {
    const float s1 = scale, s2 = s1 * s1, s3 = s2 * s1, s4 = s2 * s2, s5 = s4 * s1, f = factor;
    const vec z = at_most(square, splat(3.92f * 3.92f / scale));
    const vec p = POLYNOMIAL(z, 2.050087381e-6f * s5 * f, 2.848832209e-4f * s4 * f, 3.765630947e-3f * s3 * f,
                             5.274876735e-2f * s2 * f, 1.904067677e-1f * s1 * f, 1.128379146f * f);
    return p / POLYNOMIAL(z, 3.809174189e-5f * s5, 1.162539231e-3f * s4, 1.496924464e-2f * s3, 1.141092401e-1f * s2,
                          5.020763453e-1f * s1, 1.0f);
}

INLINE vec hyperbolic_tangent(vec x) { return clamp(x * tanh_ratio(x * x), -1.0f, 1.0f); }
INLINE vec error_function(vec x) { return clamp(x * erf_ratio(x * x, 1, 1), -1.0f, 1.0f); }

/* x * (1 + erf(x / sqrt(2))) / 2. */
INLINE vec gelu(vec x) { return x * clamp(x * erf_ratio(x * x, 0.5f, 0.353553391f) + 0.5f, 0.0f, 1.0f); }

/* x * (1 + tanh(sqrt(2 / pi) * (x + 0.044715 x^3))) / 2. */
INLINE vec tanh_gelu(vec x) {
    const vec u = x * (x * x * (0.797884561f * 0.044715f) + 0.797884561f);
    return x * clamp(u * 0.5f * tanh_ratio(u * u) + 0.5f, 0.0f, 1.0f);
}

INLINE vec complementary_error_function(vec x) {
    vec t = at_most(absolute(x), splat(10.5f));
    vec p = POLYNOMIAL(t, 3.279838986e-2f, 2.292276554e-1f, 7.316226554e-1f, 1.238428039f, 1.0f);
    vec q = POLYNOMIAL(t, 5.813293367e-2f, 4.063218402e-1f, 1.325403170f, 2.402269905f, 2.366807785f, 1.0f);
    vec tail = exponential(-t * t) * (p / q);
    return choose(x < 0.0f, 2.0f - tail, tail);
}

INLINE vec sigmoid(vec x) { return 1.0f / sigmoid_divisor(x); }
INLINE vec softplus(vec x) { return at_least(x, splat(0)) + small_log1p(exponential(-absolute(x))); }

/* x where it is positive, else alpha * (e^x - 1). */
INLINE vec elu(vec x, vec alpha) {
    return choose(x < 0.0f, alpha * choose(x > -0.34f, small_expm1(x), exponential(x) - 1.0f), x);
}

INLINE vec with_sign_of(vec x, vec magnitude) { return (vec)((ivec)magnitude | ((ivec)x & INT32_MIN)); }

/* These three round ties to even. A sum with a larger power of two has no room for the bits that are to go. */
INLINE vec nearest_integer(vec x) {
    vec size = absolute(x);
    return with_sign_of(x, choose(size < 0x1p23f, (size + 0x1p23f) - 0x1p23f, size));
}

INLINE vec nearest_float16(vec x) {
    const float least_normal = 0x1p-14f, largest = 65504.0f, spare_bits = 0x1p13f;
    vec size = absolute(x), rounder = (vec)((ivec)clamp(size, least_normal, largest) & 0x7F800000) * spare_bits;
    size = (size + rounder) - rounder;
    return with_sign_of(x, choose(size > largest, splat(INFINITY), size));
}

INLINE vec nearest_bfloat16(vec x) {
    ivec bits = (ivec)choose(x == x, absolute(x), splat(NAN));
    return with_sign_of(x, (vec)((bits + 0x7FFF + (bits >> 16 & 1)) & ~0xFFFF));
}

static __attribute__((noinline)) vec sinusoid_by_lanes(vec x, int is_cosine) {
    for (int i = 0; i < LANES; i++) x[i] = is_cosine ? cosf(x[i]) : sinf(x[i]);
    return x;
}

/* Either is +-sin(x - n pi / 2), for the nearest even or odd n. Each part of pi / 2 but the last has 11 bits or fewer, so its
   product with n is exact. */
INLINE vec sinusoid(vec x, const int is_cosine) {
    const float rounder = 12582912.0f, largest_reduced = 8192.0f, pi_inverse = 0.318309886f;
    if (any_lane(~(absolute(x) < largest_reduced))) return sinusoid_by_lanes(x, is_cosine);
    const vec shifted = (is_cosine ? x * pi_inverse + 0.5f : x * pi_inverse) + rounder;
    const vec n = (shifted - rounder) * 2.0f - (float)is_cosine;
    const vec r = x - n * 0x1.92p0f - n * 0x1.fb4p-12f - n * 0x1.444p-24f - n * 0x1.68c234p-39f, z = r * r;
    const vec y = r * POLYNOMIAL(z, -1.0f / 39916800, 1.0f / 362880, -1.0f / 5040, 1.0f / 120, -1.0f / 6, 1.0f);
    return (vec)((ivec)y ^ (-((ivec)shifted & 1) & INT32_MIN));
}

static inline vec power(vec x, vec y) {
    for (int i = 0; i < LANES; i++) x[i] = powf(x[i], y[i]);
    return x;
}

#endif
#endif
