/* The float32 kernels, compiled once per instruction set, with MMRT_ISA set to its name. */
#include "kernels.h"

#include "gemm.h"
#include "elementwise.h"
#include "resample.h"
#include "window.h"
#include "winograd.h"
#include "cell.h"

#define TABLE_(isa, suffix)                                                                                      \
    extern const NarrowKernels mmrt_narrow_##isa##suffix;                                                        \
    const Microkernels mmrt_kernels_##isa##suffix = {                                                            \
        #isa #suffix, &mmrt_narrow_##isa##suffix, TILE_VECTORS * LANES, gemm, gemm_without_filler, has_nan, window, \
        resample, winograd_suits, winograd_input, winograd_output, elementwise, cell, reset_hidden}
#define TABLE(isa, suffix) TABLE_(isa, suffix)

TABLE(MMRT_ISA, );
#ifdef __AVX2__
TABLE(MMRT_ISA, _vnni);
#endif
