/* The kernels for narrow weights, compiled once per instruction set, with and without VNNI. */
#include "kernels.h"

#include "integer_gemm.h"
#include "narrow_filters.h"
#include "quantise.h"

#define TABLE_(isa) \
    const NarrowKernels mmrt_narrow_##isa = {TAKES_ANY_BYTES, quantise, int16_gemm, int8_gemm, to_int16, to_float32, to_points}
#define TABLE(isa) TABLE_(isa)

TABLE(MMRT_ISA);
