# include/simd/kernels.h, which documents these.

cdef extern from "simd/kernels.h" nogil:
    enum: MMRT_PANEL

    ctypedef struct Epilogue:
        const float* bias
        const float* scale
        const float* shift
        const float* residual
        ptrdiff_t residual_row
        float low, high
        bint clamps

    ctypedef struct Span:
        ptrdiff_t offset, length

    ctypedef struct Strip:
        const float** a
        const Span* spans
        ptrdiff_t m, n, k, span_count
        const float* b
        ptrdiff_t b_row, b_panel
        const float* next_b
        const char* later
        ptrdiff_t later_bytes
        float* c
        ptrdiff_t c_row
        bint accumulate
        const Epilogue* epilogue

    ctypedef enum WindowKind:
        WINDOW_DEPTHWISE, WINDOW_MAX, WINDOW_SUM, WINDOW_MEAN, WINDOW_MAX_POOL

    ctypedef struct WindowRow:
        WindowKind kind
        const float* x
        ptrdiff_t x_row, x_pixel, width, rows, taps, stride, dilation, left
        bint zero_padded, clipped
        const float* weights
        ptrdiff_t weight_pixel
        float* out
        ptrdiff_t out_pixel, out_width, channels
        const Epilogue* epilogue

    ctypedef struct Patch:
        ptrdiff_t size
        float* image
        ptrdiff_t row, pixel, rows, columns
        float* points
        ptrdiff_t point, channels
        bint direct

    ctypedef enum MapOp:
        MAP_COPY, MAP_ADD, MAP_SUB, MAP_MUL, MAP_DIV, MAP_MAX, MAP_MIN, MAP_POW, MAP_LEAKY, MAP_ABS, MAP_SQRT
        MAP_GATE, MAP_RAMP, MAP_LESS, MAP_AT_MOST, MAP_EQUAL, MAP_WHEN, MAP_UNLESS
        MAP_EXP, MAP_LOG, MAP_TANH, MAP_SIGMOID, MAP_ERF, MAP_ERFC, MAP_SOFTPLUS, MAP_ELU, MAP_ROW_SUM, MAP_ROW_MAX

    ctypedef struct Matrix:
        float* data
        ptrdiff_t row, column

    ctypedef struct Kernels:
        const char* name
        ptrdiff_t strip_columns
        void (*gemm)(const Strip*) noexcept nogil
        void (*gemm_without_filler)(const Strip*) noexcept nogil
        int (*has_nan)(ptrdiff_t, ptrdiff_t, const Matrix*) noexcept nogil
        void (*window)(const WindowRow*) noexcept nogil
        int (*winograd_suits)(const Patch*, const float*, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*winograd_input)(const Patch*) noexcept nogil
        void (*winograd_output)(const Patch*, const Epilogue*) noexcept nogil
        void (*map)(MapOp, ptrdiff_t, ptrdiff_t, const Matrix*, const Matrix*, const Matrix*) noexcept nogil

    int mmrt_supported_kernels(const Kernels** found)
    unsigned mmrt_flush_subnormals()
    void mmrt_restore_subnormals(unsigned before)
