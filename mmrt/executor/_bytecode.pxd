# The bytecode: a program as records of 64-bit words. `_codegen` writes it, `_executor` reads it, and a package may
# store it. It is a Header, the numbers that the compiler made, the operands, and then each step's kind and records.
#
# Sizes and strides count elements. Changing a record or a number here calls for a new version of stored programs.

from libc.stdint cimport int64_t

ctypedef int64_t word
ctypedef int64_t OperandId  # a position among the program's operands, from 1; or 0 for none

cdef extern from *:  # far above any memory, and far below where the steps' arithmetic would overflow
    const Py_ssize_t MAX_SIZE "((Py_ssize_t)1 << 40)"
    const Py_ssize_t MAX_ADDRESS "((Py_ssize_t)1 << 52)"

cdef enum:
    MAX_LEAD = 8           # axes that the number of an operand's row may be split over
    MAX_WINDOW = 1 << 20
    MAX_INSTRUCTIONS = 64  # in one fused elementwise kernel, which bounds its scratch memory
    PACKED_DEPTH = 768     # rows of packed weights in one pass: two strips, one in use and one arriving, stay in L2
    WIDENED_DEPTH = 128    # likewise, of narrow weights that are widened: their float32 copy stays in L1
    MOST_SEQUENCES = 48    # in one task of a recurrence, whose states and gates then stay in the cache
    CACHE_LINE = 64        # bytes
    FLOAT32 = 1            # a dtype, by its code in `mmrt.dtypes`

cdef enum StepKind:
    ELEMENTWISE_STEP = 0, GEMM_STEP = 1, WINDOW_STEP = 2, WINOGRAD_STEP = 3, CONV_BLOCK_STEP = 4, GEMM_PAIR_STEP = 5
    RESAMPLE_STEP = 6, RECURRENCE_STEP = 7, PICK_STEP = 8

# What an operand's offset counts from. A band is the few rows that one part of a fused step hands the next. A
# temporary lives inside one elementwise kernel, and its offset is its number. Each input and result has its own base.
cdef enum:
    CONSTANT = 0, NUMBERS = 1, ARENA = 2, INPUT_BAND = 3, OUTPUT_BAND = 4, TEMPORARY = 5, FIRST_ARRAY = 6

ctypedef struct Header:
    word arena_lines, number_words, operands

# Rows whose elements lie `column` apart, from `offset` bytes. A row's number splits over `rank` axes, outermost first.
ctypedef struct Operand:
    word dtype, base, offset, column, rank
    const word* sizes  # in the bytecode, `rank` of each stand in place of these two
    const word* strides

cdef enum:
    OPERAND_WORDS = 5  # before its sizes

# out = op(a, b). A unary op's `b` is its `a`. A narrow instruction works on one value of each row.
ctypedef struct InstructionRecord:
    word op, is_narrow
    OperandId out, a, b

# Followed by its instructions.
ctypedef struct ElementwiseRecord:
    word rows, columns, instructions

# Follows each anchor's record, and is followed by its Bounds and instructions. The step's sums go
# through out = clamp((sum + bias) * scale + shift + residual, low, high), and then through those.
# A GEMM whose A has a grid may also have the terms of an OP_LEVEL for before the residual, and of one for after the clamp.
ctypedef struct PostOpsRecord:
    OperandId out, bias, scale, shift, residual, level, last_level
    word instructions

ctypedef struct Bounds:
    float low, high

# How A meets a narrow B. It stays in float32, and B is widened; or it is rounded to B's kind of integers; or it holds
# whole numbers that those can hold as they are, or else the values of a grid; or it is rounded to a grid's nearest
# level, and counts as that less the zero.
cdef enum:
    FLOAT_A = 0, ROUNDED_A = 1, WHOLE_A = 2, QUANTISED_A = 3

# A packed B whose `numbers` are not float32, which is 0. Each `segment` of its rows has its own scales.
ctypedef struct Narrow:
    word numbers, segment, a
    word is_uniform       # each column has one scale throughout, and numbers within 255 of 0
    word has_7_bits       # its numbers are within 64 of 0
    OperandId step, zero  # one number each, of a grid: its values are (level - zero) * step, for levels of 0 to 255

# For each of `batches`, C[m, n] = A[m, k] B[k, n]. It is followed by the `spans` that make up a row of `a`, as an
# offset and a length each. `b` has a row for each batch, which is where its matrix starts.
ctypedef struct GemmRecord:
    OperandId a, b
    word batches, m, n, spans
    word groups, group_stride  # each group of columns reads A from `group_stride` further on
    word is_packed, b_row      # B lies in panels, or else has this stride between rows
    word has_filler            # each -0 in B only pads a filter, and multiplies nothing
    Narrow narrow

# A batch of images, channels last, and where a window's outputs lie on each. `x` has a row for each image.
ctypedef struct Images:
    OperandId x
    word count, height, width, channels, row_stride, pixel_stride
    word top, left, out_height, out_width  # the first two are padding

ctypedef struct Slide:
    word taps, stride, dilation

# A depthwise convolution or a pooling.
ctypedef struct WindowRecord:
    Images images
    Slide down, across
    word kind, zero_padded  # a maximum may take the padding for zeros
    OperandId weights

# Along one axis, each output sums `taps` inputs. Those of a `period` of outputs are listed, as a Tap in each word, and
# each later period's lie `advance` further on. One that is then outside the input moves to its edge.
ctypedef struct Sampling:
    word taps, period, advance

# A resizing. It is followed by the taps of both its axes.
ctypedef struct ResampleRecord:
    Images images
    Sampling down, across

# A 3x3 convolution to `count` channels, in patches of `size` x `size` outputs.
ctypedef struct WinogradRecord:
    Images images
    word size, count
    OperandId filters      # at each point of the transform, a matrix in panels
    OperandId taps, gains  # the filters as they came, and how strongly they weigh each input channel
    word numbers, segment  # unless they are 0, `taps` is such a narrow matrix, and there are no `filters`

# Followed by a GEMM if it has a producer, a window, and a GEMM if it has a consumer. A pair has only its two GEMMs.
ctypedef struct ConvBlockRecord:
    word has_producer, has_consumer
    word by_columns, rounds  # tasks split the channels and not the rows; each thread gets this many

# A recurrent layer, followed by its CellTerms. Each operand is one row, laid out as `ops/recurrence.py` says, but that
# the weights lie in panels, gate by gate. `out` holds the three results end to end. Those from `hidden` on may be none.
ctypedef struct RecurrenceRecord:
    OperandId x, weights, out, hidden, memory, bias, peepholes, lengths
    word kind, steps, batch, units, directions
    word backwards  # a bit for each direction
    word keeps_memories, quantises

# out[row, column] = x[row, places[row, column]], where a row of `x` has `width` elements. The places are whole floats.
ctypedef struct PickRecord:
    OperandId x, places, out
    word rows, width, columns


cdef inline Py_ssize_t item_size(word dtype) noexcept nogil:
    """Return the bytes of one element, or 0 for a dtype that no step takes."""
    return sizeof(float) if dtype == FLOAT32 else 0


cdef inline Py_ssize_t narrow_pass_depth(const Narrow* narrow) noexcept nogil:
    """Return the most rows of a narrow B that one pass takes, which are whole segments."""
    cdef Py_ssize_t wanted = WIDENED_DEPTH if narrow.a == FLOAT_A else PACKED_DEPTH
    return max(wanted // max(narrow.segment, 1), 1) * narrow.segment


cdef inline Py_ssize_t ceil_div(Py_ssize_t a, Py_ssize_t b) noexcept nogil:
    return (a + b - 1) // b
