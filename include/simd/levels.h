/* Quantising as ONNX does: an exact quotient, rounded to the nearest level. */
#ifndef MMRT_LEVELS_H
#define MMRT_LEVELS_H

#include "kernels.h"
#include "vector.h"

static const float ROUNDER = 0x1.8p23f; /* a sum with it has the nearest integer in its low bits */

/* x / divisor, where that is far from overflowing. One correction by fused multiply-adds makes a product with the
   reciprocal the correctly rounded quotient, and takes less time than a division. */
INLINE vec quotient(vec x, vec divisor) {
#ifdef X86
    const vec reciprocal = 1 / divisor, nearly = x * reciprocal;
    return X86(fmadd)(X86(fnmadd)(nearly, divisor, x), reciprocal, nearly);
#else
    return x / divisor;
#endif
}

/* OP_LEVEL, with the terms `t`. */
INLINE vec level(vec x, const vec *t) {
    const vec bounded = at_most(at_least(x, t[LEVEL_FLOOR] * t[LEVEL_DIVISOR]), t[LEVEL_CEILING] * t[LEVEL_DIVISOR]);
    return ((quotient(bounded, t[LEVEL_DIVISOR]) + ROUNDER) - (ROUNDER - t[LEVEL_SHIFT])) * t[LEVEL_FACTOR];
}

#endif
