from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import mmrt
from mmrt import errors
from tests.support import address, is_mapped_from


def values(*shape, fill=1):
    return np.full(shape, fill, np.float32)


def test_a_donated_buffer_is_adopted():
    v, x = mmrt.Variable(values(2, 3)), np.arange(6, dtype=np.float32).reshape(2, 3)
    v.assign(x, donate=True)
    assert address(v.read()) == address(x)


def test_an_unseen_buffer_is_reused_even_for_another_shape():
    v = mmrt.Variable(values(2, 3))
    before = v.address
    v.assign(values(2, 3, fill=2))
    v.assign_add(values(2, 3))
    v.assign(np.arange(6).reshape(2, 3).T, validate_shape=False)
    assert v.address == before and v.read().tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize("size", [100_001, 5_000_001, 34_000_001], ids=["alone", "shared", "streamed"])
def test_a_large_value_is_copied_whole_into_the_same_buffer_or_a_new_one(rng, size):
    v, x = mmrt.Variable(np.zeros(size, np.uint8)), np.frombuffer(rng.bytes(size + 3), np.uint8)
    before = v.address
    v.assign(x[3:])
    assert v.address == before and np.array_equal(held := v.read(), x[3:])
    v.assign(x[:-3])
    assert np.array_equal(v.read(), x[:-3]) and np.array_equal(held, x[3:])


def test_a_new_buffer_is_allocated_for_another_size():
    v, x = mmrt.Variable(values(4)), values(5, fill=2)
    before = v.address
    v.assign(x, validate_shape=False)
    x[:] = 0
    assert v.address not in (before, address(x)) and v.read().tolist() == [2] * 5


@pytest.mark.parametrize("update", ["assign", "assign_add", "assign_sub"])
@pytest.mark.parametrize("hold", [lambda a: a, lambda a: a[1:], memoryview, lambda a: np.ndarray(2, "f", a)])
def test_assign_never_changes_a_value_already_read(update, hold):
    v = mmrt.Variable(values(4))
    held = hold(v.read())
    getattr(v, update)(values(4, fill=5))
    assert set(np.asarray(held)) == {1} and v.read()[0] == {"assign": 5, "assign_add": 6, "assign_sub": -4}[update]


def test_what_others_can_see_or_cannot_be_written_is_never_adopted(tmp_path):
    v, other, whole, frozen = mmrt.Variable(values(4)), mmrt.Variable(values(4)), values(8), values(4)
    frozen.flags.writeable = False
    on_disk = np.memmap(tmp_path / "m", np.float32, "w+", shape=4)
    for x in (other.read(), whole[:4], whole[::2], frozen, np.ones(4), on_disk, np.asarray(on_disk)):
        before = x.copy()
        v.assign(x, donate=True)
        v.assign_add(values(4))
        assert v.address != address(x) and np.array_equal(x, before) and np.array_equal(v.read(), before + 1)


@pytest.mark.parametrize("donate", [False, True])
def test_mapped_memory_is_aliased_but_never_written(tmp_path, donate):
    mmrt.save(path := tmp_path / "w.mmrt", {"w": values(1000, fill=3)})
    stored, w = path.read_bytes(), mmrt.open(path)["w"]
    v = mmrt.Variable(w)
    assert is_mapped_from(v.read(), path) and is_mapped_from(mmrt.Variable(mmrt.load(path)["w"]).read(), path)
    v.assign_add(w)
    first = v.read()
    v.assign(w, donate=donate)
    second = v.read()
    v.assign(values(1000, fill=9))
    assert [set(array) for array in (first, second, v.read(), w.numpy())] == [{6}, {3}, {9}, {3}]
    assert path.read_bytes() == stored


def test_the_initial_array_and_results_are_out_of_the_callers_reach():
    v = mmrt.Variable(x := values(2))
    x[:] = 7
    assert v.read().tolist() == [1, 1]
    with pytest.raises(ValueError, match="WRITEABLE"):
        v.read().flags.writeable = True


@pytest.mark.parametrize("donate", [False, True])
def test_the_shape_is_validated_and_otherwise_follows_the_value(donate):
    v = mmrt.Variable(values(2, 3))
    for update in (v.assign, v.assign_add, v.assign_sub):
        with pytest.raises(errors.InvalidArgumentError, match=r"\[3, 2\].*\[2, 3\]"):
            update(values(3, 2))
    assert v.read().shape == (2, 3)
    v.assign(values(3, 2), validate_shape=False, donate=donate)
    assert v.shape == v.read().shape == (3, 2)


def test_an_uninitialised_variable_has_its_declared_shape_and_no_value():
    v = mmrt.Variable(dtype=np.float32, shape=[2])
    for use in (v.read, lambda: v.assign_add(values(2))):
        with pytest.raises(errors.FailedPreconditionError, match="uninitialised"):
            use()
    with pytest.raises(errors.InvalidArgumentError):
        v.assign(values(3))
    assert mmrt.AssignOp()(v, [4, 5]) is v and v.read().tolist() == [4, 5]


@pytest.mark.parametrize("dtype", ["i1", "u8", "f2", "f8", "c8"])
def test_updates_keep_the_dtype(dtype):
    v = mmrt.Variable(np.array(5, dtype))
    v.assign_add(3)
    v.assign_sub(1)
    assert v.read() == 7 and v.read().dtype == dtype


def test_values_that_would_lose_information_are_refused():
    v = mmrt.Variable(np.zeros(1, np.int8))
    for value in ([1.5], [300], ["1"]):
        with pytest.raises(errors.InvalidArgumentError):
            v.assign(value)


def test_strings_can_be_assigned():
    v = mmrt.Variable([b"a", b"b"])
    before = v.read()
    v.assign(["é", b"\0"])
    assert (before.tolist(), v.read().tolist()) == ([b"a", b"b"], ["é".encode(), b"\0"])


@pytest.mark.parametrize("use_locking", [True, False])
def test_threads_lose_no_update_and_see_no_torn_value(use_locking):
    counter, resized = mmrt.Variable(np.zeros(50_000)), mmrt.Variable(values(50_000))

    def work(number):
        for step in range(100):
            counter.assign_add(np.ones(50_000), use_locking=use_locking)
            resized.assign(values(50_000 + step // 9 % 2, fill=number), False, use_locking)
            assert np.ptp(counter.read()) == np.ptp(resized.read()) == 0

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert set(counter.read()) == {400}
