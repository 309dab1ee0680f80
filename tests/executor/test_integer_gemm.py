"""The GEMM on narrow weights against exact arithmetic, on every instruction set that this CPU has."""

import numpy as np
import pytest

from mmrt.compiler._codegen import Recorder, program_of
from mmrt.compiler.lowering.narrow import narrow_product
from mmrt.errors import DataLossError
from mmrt.executor._executor import Call, Plan, ProgramCache, Runtime, instruction_sets
from mmrt.storage.narrow import LONGEST_SEGMENT, Form, cells_of, narrowed, widened
from tests.support.programs import against_a_wall


@pytest.fixture(params=["int16", "int8"])
def numbers(request):
    return request.param


@pytest.fixture(params=instruction_sets(with_vnni=True))
def runtime(request):
    runtime = Runtime(2, request.param)
    yield runtime
    runtime.close()


def multiply(runtime, a, b, numbers, activations, segment=None, grid=(), b_zeros=0, **known):
    """Return the product, and the weights as they were held. `known` has what else the step is told of them."""
    form = Form(numbers, segment or LONGEST_SEGMENT, b.shape, len(b))
    cells = cells_of(b.astype(numbers), form, zeros=b_zeros) if b.dtype.kind == "i" else narrowed(np.float32(b), form)
    constants = [against_a_wall(np.asarray(each, np.float32)) for each in (cells, *grid)]
    attrs = {"product": "_MatMul", "transpose_a": False, "transpose_b": False}
    lower = narrow_product(form=tuple(form), activations=activations, **attrs, **known)

    def specialise(arrays):
        inputs = (recorder := Recorder()).inputs(arrays, [False])
        product = lower(inputs[0], *(recorder.constant(each, None) for each in constants))
        return program_of(recorder, runtime, inputs, [product], constants)

    plan = Plan([Call(ProgramCache(runtime, specialise, [False]), "", [0], [(0, 1)], [], [])], [None, None], [1])
    return plan(against_a_wall(np.float32(a)))[0], np.float64(widened(cells, form))


def ragged_shapes(rng):
    """Yield m, k, n and a segment. Between them they take every shape of tile, and several segments and passes."""
    for m in (*range(1, 10), 17, 50, 400):
        for n in rng.choice([*range(1, 70), 130, 300], 4):
            k = rng.choice([1, 2, 3, 5, 16, 31, 64, 147, 257, 385, 771, 1700])
            yield m, int(k), int(n), int(rng.choice([32, 100, LONGEST_SEGMENT]))


def test_whole_numbers_are_multiplied_exactly(runtime, numbers, rng):
    for m, k, n, segment in ragged_shapes(rng):
        zero = rng.integers(0, 256, (m, 1))
        a, b = rng.integers(0, 256, (m, k)) - zero, rng.integers(-128, 128, (k, n))
        got, _ = multiply(runtime, a, b, numbers, "whole", segment)
        np.testing.assert_array_equal(got, a @ b, str((m, k, n, segment)))


def test_the_most_extreme_bytes_neither_saturate_nor_wrap(runtime, numbers):
    patterns = [[255], [-255], [127, -128], [-128, 127], [255, 0], [255, 255, 0, 0]]
    a = np.array([np.resize(pattern, 512) for pattern in patterns])
    b = np.array([np.resize(pattern, 512) for pattern in ([127], [-128], [127, -128], [-128, 127])]).T
    np.testing.assert_array_equal(multiply(runtime, a, b, numbers, "whole")[0], a @ b)


@pytest.mark.parametrize("is_uniform", [False, True])
@pytest.mark.parametrize("activations", ["whole", "quantised"])
def test_values_on_a_grid_are_multiplied_exactly(runtime, numbers, activations, is_uniform, rng):
    for m, k, n, segment in ragged_shapes(rng):
        zero, step, reach = rng.choice([0, 1, 128, 255]), 0.25, rng.choice([64, 127])
        a, b = rng.integers(0, 256, (m, k)) - zero, rng.integers(-reach, reach + 1, (k, n))
        given, known = a, {"is_uniform": is_uniform, "has_7_bits": reach == 64}
        if activations == "quantised":  # with ties, and values beyond both ends
            given = a + rng.choice([0, 0.5, -0.3, 300, -300], a.shape)
            a = np.clip(np.rint(given) + zero, 0, 255) - zero
        got, _ = multiply(runtime, given * step, b, numbers, activations, segment, (step, zero), **known)
        np.testing.assert_array_equal(got, a @ b * (step if activations == "whole" else 1), str((m, k, n, segment)))


def test_the_most_extreme_weights_of_7_bits_do_not_saturate(runtime, numbers):
    a, b = np.full((7, 900), 255), np.array([np.resize(pattern, 900) for pattern in ([64], [-64], [64, -64])]).T
    for grid in ((), (1, 0)):
        got, _ = multiply(runtime, a, b, numbers, "whole", grid=grid, is_uniform=True, has_7_bits=True)
        np.testing.assert_array_equal(got, a @ b)


@pytest.mark.parametrize("activations", ["whole", "float32"])
def test_unsigned_weights_lose_their_zero_points_exactly(runtime, activations, rng):
    for m, k, n, segment in ragged_shapes(rng):
        k += -k % 4
        a, b, zeros = rng.integers(-99, 99, (m, k)), rng.integers(0, 256, (k, n)), rng.choice([0, 77, 255], n)
        got, _ = multiply(runtime, a, b, "uint8", activations, segment, b_zeros=zeros)
        np.testing.assert_array_equal(got, a @ (b - zeros), str((m, k, n, segment)))


def test_numbers_too_far_apart_to_be_whole_are_still_multiplied_rightly(runtime, numbers):
    a, b = np.array([[300, -1, 2, 0], [40_000, 0, 0, 1], [1, 2, 3, 4]]), np.arange(-4, 4).reshape(4, 2)
    np.testing.assert_array_equal(multiply(runtime, a, b, numbers, "whole")[0], a @ b)


def largest_step(a, numbers):
    """Return, for each row, a bound on the distance between two of its levels."""
    if numbers == "int8":
        return (a.max(1, keepdims=True, initial=0) - a.min(1, keepdims=True, initial=0)) / 254
    return np.linalg.norm(a, axis=1, keepdims=True) / 32767


def test_a_rounded_row_is_off_by_at_most_half_a_step_in_each_term(runtime, numbers, rng):
    for m, k, n, segment in ragged_shapes(rng):
        a = rng.standard_normal((m, k), np.float32) * np.float32(10.0 ** rng.integers(-12, 12, (m, 1)))
        got, b = multiply(runtime, a, rng.standard_normal((k, n)), numbers, "rounded", segment)
        allowed = (largest_step(np.float64(a), numbers) / 2 + 1e-6 * np.abs(a)) @ np.abs(b)
        assert (np.abs(got - a @ b) <= allowed).all(), (m, k, n, segment)


def test_the_largest_sums_that_rounding_can_give_do_not_wrap(runtime, numbers, rng):
    """A sum is largest where a row is parallel to a column, and all their elements round up."""
    for k in (2, 4, 97, LONGEST_SEGMENT):
        flat = [np.arange(k) < count for count in range(1, k + 1)]
        rows = np.concatenate([flat, rng.standard_normal((8, k)), rng.choice([-1, 1], (8, k))])
        a = np.float32(np.concatenate([rows, -rows]))
        got, b = multiply(runtime, a, rows.T, numbers, "rounded")
        assert (np.abs(got - a @ b) <= (largest_step(a, numbers) / 2 + 1e-6) * np.abs(b).sum(0)).all()


def test_unrounded_rows_meet_the_widened_weights(runtime, numbers, rng):
    for m, k, n, segment in ragged_shapes(rng):
        a = rng.standard_normal((m, k), np.float32)
        got, b = multiply(runtime, a, rng.standard_normal((k, n)), numbers, "float32", segment)
        assert (np.abs(got - a @ b) <= 1e-6 * np.abs(a) @ np.abs(b)).all(), (m, k, n, segment)


@pytest.mark.parametrize("odd", [np.nan, np.inf, -np.inf, 3e38, -1e25])
def test_a_row_that_integers_cannot_hold_is_as_in_float32_and_changes_no_other(runtime, numbers, rng, odd):
    a, b = rng.standard_normal((40, 900), np.float32), rng.uniform(0.1, 2, (900, 70)) * rng.choice([-1, 1], (900, 70))
    a[5], a[6] = 0, a[6] * np.float32(1e-25)
    plain, held = multiply(runtime, a, b, numbers, "rounded")
    rows = [0, 16, 17, 39]
    a[rows, [0, 450, 899, 300]] = odd
    got, _ = multiply(runtime, a, b, numbers, "rounded")
    np.testing.assert_array_equal(np.delete(got, rows, 0), np.delete(plain, rows, 0))
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(got[rows], np.float32(a[rows] @ held), rtol=1e-5)
    assert not got[5].any()
    np.testing.assert_allclose(got[6], a[6] @ held, atol=1e-29)


def test_a_segment_whose_sum_could_overflow_is_refused(numbers):
    with pytest.raises(DataLossError, match="segment"):
        multiply(Runtime(1), np.ones((2, 999)), np.ones((999, 2)), numbers, "rounded", LONGEST_SEGMENT + 4)
