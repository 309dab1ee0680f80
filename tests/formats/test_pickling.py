import multiprocessing
import os
import pickle
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.graph.node import Shape
from tests.support import assert_close, dense_model, is_mapped_from, mappings, write_safetensors

X = np.ones((2, 64), np.float32)


def use(package, tensor, session):
    return list(package), is_mapped_from(tensor, package.path), session.threads, session.run("y", {"x": X})


def test_handles_are_small_and_a_spawned_worker_maps_the_same_file(model, monkeypatch):
    monkeypatch.chdir(model.parent)
    handles = (package := mmrt.open(model.name)), package["w1"], mmrt.Session(model.name, threads=3)
    monkeypatch.undo()
    assert all(len(pickle.dumps(handle)) < 1000 for handle in handles)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        *facts, y = pool.submit(use, *handles).result()
    assert facts == [["w1", "w2"], True, 3]
    assert_close(y, dense_model()[1](X))


@pytest.mark.parametrize("take", [mmrt.open, mmrt.Session, lambda path: mmrt.open(path)["w1"]])
def test_a_pickle_is_refused_against_other_content_but_not_the_same(model, take):
    pickled = pickle.dumps(take(model))
    mmrt.convert(model.with_suffix(".pb"), model)
    assert type(pickle.loads(pickled)) is type(take(model))
    mmrt.convert(dense_model(1)[0].save(model.with_suffix(".pb")), model)
    with pytest.raises(errors.FailedPreconditionError, match="has changed since"):
        pickle.loads(pickled)


@pytest.mark.parametrize("mode", ["auto", "copy"])
def test_a_file_without_a_content_id_is_known_by_its_size_and_time_when_it_was_opened(tmp_path, mode):
    path = write_safetensors(tmp_path / "w", {"w": np.arange(5, dtype="f")}, misalign=1)
    tensor = mmrt.open(path, mode=mode)["w"]
    assert pickle.loads(pickle.dumps(tensor))[:].tolist() == [0, 1, 2, 3, 4]
    os.utime(path, (1, 1))
    with pytest.raises(errors.FailedPreconditionError, match="has changed since"):
        pickle.loads(pickle.dumps(tensor))


def test_the_tensors_in_one_pickle_share_one_mapping(tmp_path):
    mmrt.save(path := tmp_path / "w.mmrt", {str(n): np.full(3, n) for n in range(100)})
    tensors = pickle.loads(pickle.dumps(dict(mmrt.open(path))))
    assert len(mappings(path)) == 1 and tensors["42"][0] == 42


def test_what_has_no_path_refuses(model):
    package = mmrt.open(model.read_bytes())
    loose = mmrt.Tensor(mmrt.MMapAllocation(model), np.uint8, [4])
    for handle in (package, package["w1"], loose, mmrt.Session(package), mmrt.Session(model, env=mmrt.Env())):
        with pytest.raises(errors.FailedPreconditionError, match="path"):
            pickle.dumps(handle)


@pytest.mark.parametrize("change", ["assign", "insert"])
def test_a_session_refuses_once_its_state_has_changed(start, change):
    g = Builder()
    g.AssignVariableOp(g.VarHandleOp(dtype=np.float32, shape=Shape(())), 1.0, name="assign")
    g.LookupTableInsertV2(g.MutableHashTableV2(key_dtype=np.int32, value_dtype=np.int32), 1, 2, name="insert")
    session = start(g)
    call = session.make_callable(change)
    assert pickle.loads(pickle.dumps(session)).path == session.path
    call()
    with pytest.raises(errors.FailedPreconditionError, match="variables or tables have changed"):
        pickle.dumps(session)
