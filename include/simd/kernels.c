/* Compiled once per instruction set, with MMRT_ISA set to its name. */
#include "kernels.h"

#include "gemm.h"
#include "elementwise.h"
#include "resample.h"
#include "window.h"
#include "winograd.h"
#include "cell.h"

#define TABLE_(isa)                                                                                    \
    const Microkernels mmrt_kernels_##isa = {#isa, TILE_VECTORS * LANES, gemm, gemm_without_filler, has_nan, \
                                        window, resample, winograd_suits, winograd_input, winograd_output, elementwise, \
                                        cell, reset_hidden}
#define TABLE(isa) TABLE_(isa)

TABLE(MMRT_ISA);
