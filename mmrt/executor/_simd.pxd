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
        const float* level
        const float* last_level

    ctypedef struct Span:
        ptrdiff_t offset, length

    ctypedef enum Numbers:
        INT16_NUMBERS, INT8_NUMBERS, UINT4_NUMBERS, FLOAT16_NUMBERS, BFLOAT16_NUMBERS, UINT8_NUMBERS

    enum: MMRT_DEPTH_UNIT, MMRT_LONGEST_SEGMENT, MMRT_INT16_LEVELS, MMRT_BYTE_LEVELS

    ctypedef struct Segments:
        Numbers numbers
        ptrdiff_t depth, segment

    ctypedef struct Quantised:
        Segments segments
        ptrdiff_t rows
        char* levels
        float* steps
        int* zeros
        bint are_bytes, is_uniform

    ctypedef struct Quantising:
        const float** a
        const Span* spans
        ptrdiff_t m, span_count
        bint is_whole
        const float* step
        const float* zero
        char* irregular
        Quantised* out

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
        const Quantised* quantised

    ctypedef enum WindowKind:
        WINDOW_DEPTHWISE, WINDOW_MAX, WINDOW_SUM, WINDOW_MEAN, WINDOW_FINITE_MAX_POOL, WINDOW_MAX_POOL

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

    ctypedef struct Tap:
        int at
        float weight

    ctypedef struct ResampleRow:
        const float* x
        ptrdiff_t x_pixel
        const Tap* taps
        ptrdiff_t count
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

    ctypedef enum Opcode:  # only those that the compiler treats specially
        OP_ROUND, OP_LEVEL
        OP_COPY, OP_ADD, OP_MUL, OP_DIV, OP_MAX, OP_MIN, OP_GATE, OP_RAMP, OP_SIGMOID, OP_ROW_SUM, OP_ROW_MAX
        OP_SOFTMAX, OP_UNLESS_NAN, OP_LAYER_NORM, OP_RMS_NORM, OP_SUB, OP_SQRT

    ctypedef struct OpInfo:
        const char* name
        int inputs
        bint reduces, reads_rows

    void prefetch "__builtin_prefetch"(const void* address)
    OpInfo op_info "mmrt_op_info"(ptrdiff_t code)
    enum: RAMP_BEFORE, RAMP_FACTOR, RAMP_AFTER, RAMP_FLOOR, RAMP_CEILING, RAMP_TERMS
    enum: LEVEL_DIVISOR, LEVEL_FLOOR, LEVEL_CEILING, LEVEL_SHIFT, LEVEL_FACTOR, LARGEST_LEVEL
    bint takes_terms "mmrt_takes_terms"(ptrdiff_t code)

    ctypedef struct Matrix:
        float* data
        ptrdiff_t row, column

    ctypedef enum CellKind:
        RNN_CELL, LSTM_CELL, COUPLED_LSTM_CELL, GRU_CELL, GRU_RESETTING_PRODUCT_CELL

    int gate_count "mmrt_gate_count"(CellKind kind)

    ctypedef struct Activation:
        int op
        float factor, shift, low, high

    ctypedef struct CellTerms:
        Activation gate, candidate, output
        float clip, memory_clip, unused

    ctypedef struct Cell:
        CellKind kind
        const CellTerms* terms
        ptrdiff_t units, padded_units
        const float* x
        const float* product
        const float* bias
        const float* peepholes
        float* hidden
        float* memory
        float* y

    ctypedef struct NarrowFilters:
        Segments segments
        const float* b
        ptrdiff_t b_panel, columns, row
        bint direct
        float* out
        ptrdiff_t out_point, out_row

    ctypedef struct NarrowKernels:
        bint takes_any_bytes
        int (*quantise)(const Quantising*) noexcept nogil
        void (*int16_gemm)(const Strip*) noexcept nogil
        void (*int8_gemm)(const Strip*) noexcept nogil
        void (*to_int16)(const Segments*, ptrdiff_t, const float*, ptrdiff_t, float*) noexcept nogil
        void (*to_float32)(const Segments*, ptrdiff_t, const float*, ptrdiff_t, float*) noexcept nogil
        void (*to_points)(const NarrowFilters*) noexcept nogil

    ctypedef struct Microkernels:
        const char* name
        const NarrowKernels* narrow
        ptrdiff_t strip_columns
        void (*gemm)(const Strip*) noexcept nogil
        void (*gemm_without_filler)(const Strip*) noexcept nogil
        int (*has_nan)(ptrdiff_t, ptrdiff_t, const Matrix*) noexcept nogil
        void (*window)(const WindowRow*) noexcept nogil
        void (*resample)(const ResampleRow*) noexcept nogil
        int (*winograd_suits)(const Patch*, const float*, ptrdiff_t, ptrdiff_t) noexcept nogil
        void (*winograd_input)(const Patch*) noexcept nogil
        void (*winograd_output)(const Patch*, const Epilogue*) noexcept nogil
        void (*elementwise)(Opcode, ptrdiff_t, ptrdiff_t, const Matrix*, const Matrix*, const Matrix*) noexcept nogil
        void (*cell)(const Cell*) noexcept nogil
        void (*reset_hidden)(const Cell*) noexcept nogil

    enum: MMRT_INSTRUCTION_SETS
    int mmrt_supported_kernels(const Microkernels** found)
    unsigned mmrt_flush_subnormals()
    void mmrt_restore_subnormals(unsigned before)
