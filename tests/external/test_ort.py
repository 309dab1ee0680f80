"""mmrt.ort has ONNX Runtime's interface."""

import inspect
import pickle
import queue

import numpy as np
import pytest

import mmrt
from mmrt import errors, ort
from mmrt.ops import registry
from tests.support import assert_close, python
from tests.support.onnx_models import EMBEDDER_FEEDS as FEEDS
from tests.support.onnx_models import Graph, embedder, their_session


@pytest.fixture
def want(tmp_path):
    return embedder(tmp_path / "model.onnx")(**FEEDS)


@pytest.fixture
def path(tmp_path, want):
    return tmp_path / "model.onnx"


def of_every_kind():
    """Return a model with an input and an output of each kind, and feeds for it."""
    from onnx import helper

    g = Graph()
    arrays = [np.ones((2, 3), "f"), np.float64(2), np.array(["é", "b"], object), np.array("c", object), [True]]
    names = [g.input(arrays[0], ["n", None]), *map(g.input, arrays[1:]), g.input(np.float16([1]), None)]
    g.inputs.append(helper.make_tensor_sequence_value_info("items", 1, [2]))
    g.inputs.append(helper.make_value_info("maybe", helper.make_optional_type_proto(g.inputs[1].type)))
    model = g.model([*map(g.Identity, [*names, "items", "maybe"]), g.Neg(g.constant(np.ones(3, "f"), "bias"))])
    model.graph.input.append(helper.make_tensor_value_info("bias", 1, [3]))
    for output, given in zip(model.graph.output, model.graph.input, strict=True):
        output.type.CopyFrom(given.type)
    model.producer_name, model.domain, model.doc_string, model.graph.doc_string = "me", "org", "a model", "a graph"
    helper.set_model_props(model, {"character": "a\nb"})
    return model.SerializeToString(), g.feeds | {"items": [np.ones(2, "f")]}


def plainly(result):
    if isinstance(result, list):
        return [*map(plainly, result)]
    return None if result is None else (type(result), result.dtype, result.shape, result.tolist())


def test_it_describes_a_model_and_answers_as_onnx_runtime_does():
    model, feeds = of_every_kind()
    ours, theirs = ort.InferenceSession(model), their_session(model)
    for side in ("get_inputs", "get_outputs", "get_overridable_initializers"):
        got, want = ([(x.name, x.type, x.shape) for x in getattr(each, side)()] for each in (ours, theirs))
        assert got == want
    fields = [name for name in dir(theirs.get_modelmeta()) if not name.startswith("_")]
    assert vars(ours.get_modelmeta()) == {name: getattr(theirs.get_modelmeta(), name) for name in fields}
    assert (ours.get_providers(), ours.get_provider_options()) == (
        theirs.get_providers(),
        theirs.get_provider_options(),
    )
    last, lists = [ours.get_outputs()[-1].name] * 2, {"t1": [[1, 2]], "t3": ["x", "y"]}
    for names, given in [(None, {}), ([], {"maybe": np.array(1.0)}), (None, lists), (last, {"bias": np.zeros(3, "f")})]:
        call = {"output_names": names, "input_feed": feeds | given, "run_options": None}
        assert plainly(ours.run(**call)) == plainly(theirs.run(**call))


def test_its_arguments_options_and_enums_have_onnx_runtimes_names_and_defaults():
    import onnxruntime

    for kind in ("InferenceSession", "IOBinding"):
        for name, method in inspect.getmembers(getattr(ort, kind), inspect.isfunction):
            if not name.startswith("_d") and name not in ("receive", "bind_input"):
                theirs = getattr(getattr(onnxruntime, kind), name)
                assert list(inspect.signature(method).parameters) == list(inspect.signature(theirs).parameters)
    for kind in ("SessionOptions", "RunOptions"):
        ours, theirs = getattr(ort, kind)(), getattr(onnxruntime, kind)()
        for name in dir(theirs):
            if not name.startswith("_") and not callable(default := getattr(theirs, name)):
                assert getattr(ours, name) == getattr(default, "value", default), name
    for kind in ("GraphOptimizationLevel", "ExecutionMode", "ExecutionOrder"):
        members = getattr(onnxruntime, kind).__members__
        assert getattr(ort, kind).__members__ == {name: member.value for name, member in members.items()}
    assert set(ort.__all__) - set(dir(onnxruntime)) == {"install"} and ort.get_device() == onnxruntime.get_device()


def test_a_model_is_a_path_its_bytes_or_a_package(path, want):
    mmrt.convert(path, converted := path.with_suffix(".mmrt"))
    for model in (path, str(path), path.read_bytes(), converted, converted.read_bytes(), mmrt.open(path)):
        session = ort.InferenceSession(model)
        assert_close(session.run(["pooled"], FEEDS)[0], want)
        assert session.get_modelmeta().custom_metadata_map == {"language": "en"}


def test_a_model_of_tensorflows_is_sent_to_session(model):
    with pytest.raises(errors.InvalidArgumentError, match="not an ONNX model"):
        ort.InferenceSession(model)


@pytest.mark.parametrize(
    ("names", "feeds", "message"),
    [
        (None, {"ids": [[1]]}, r"these are missing: \['mask'\]"),
        (None, FEEDS | {"hidden": 1}, r"no input named 'hidden'. It has \['ids', 'mask'\]"),
        (["hidden"], FEEDS, r"no output named 'hidden'. It has \['pooled', 'total'\]"),
        ("pooled", FEEDS, r"must be a list such as \['pooled'\]"),
        (None, [FEEDS], "must be a dict"),
        (None, FEEDS | {"mask": [1.0]}, r"'mask' has shape \[1\], but needs \[batch, length\]"),
    ],
)
def test_a_wrong_call_says_what_the_model_takes(path, names, feeds, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        ort.InferenceSession(path).run(names, feeds)


def test_thread_counts_are_honoured_and_harmless_options_accepted(path, want):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.inter_op_num_threads, options.enable_cpu_mem_arena = 3, 2, False
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.add_session_config_entry("session.intra_op.allow_spinning", "1")
    options.add_session_config_entry("optimization.enable_gelu_approximation", "0")
    options.add_free_dimension_override_by_name("batch", 2)
    cpu, arena = "CPUExecutionProvider", {"arena_extend_strategy": "kSameAsRequested"}
    for providers in ({}, {"providers": [(cpu, arena)]}, {"providers": (cpu,), "provider_options": [arena]}):
        session = ort.InferenceSession(path, sess_options=options, **providers)
        assert_close(session.run(None, FEEDS, ort.RunOptions())[0], want)
        assert session._runner.session.threads == 3 and session.get_inputs()[0].shape == [2, "length"]
    assert options.get_session_config_entry("session.intra_op.allow_spinning") == "1"
    assert ort.InferenceSession(path)._runner.session.threads == mmrt.Session(path).threads


def test_what_it_lacks_but_cannot_change_an_answer_is_warned_of(path):
    options = ort.SessionOptions()
    with pytest.warns(UserWarning, match="no CUDAExecutionProvider"):
        session = ort.InferenceSession(path, options, ["CUDAExecutionProvider", "CPUExecutionProvider"])
    assert session.get_providers() == ort.get_available_providers() == ["CPUExecutionProvider"]
    options.optimized_model_filepath = "optimised.onnx"
    with pytest.warns(UserWarning, match="does not write optimised.onnx"):
        ort.InferenceSession(path, options)


def test_any_other_option_raises(path):
    options, stopped = ort.SessionOptions(), ort.RunOptions()
    options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    stopped.terminate = True
    for kind, attempt in [
        (NotImplementedError, lambda: options.add_session_config_entry("optimization.enable_gelu_approximation", "1")),
        (NotImplementedError, lambda: options.register_custom_ops_library("ops.so")),
        (NotImplementedError, lambda: options.add_initializer("weights", None)),
        (NotImplementedError, lambda: ort.InferenceSession(path, options, ["CUDAExecutionProvider"])),
        (NotImplementedError, lambda: ort.OrtValue.ortvalue_from_numpy(np.ones(1), "cuda")),
        (AttributeError, lambda: setattr(options, "intra_op_threads", 2)),
        (TypeError, lambda: setattr(options, "intra_op_num_threads", "2")),
        (ValueError, lambda: ort.InferenceSession(path, providers="CPUExecutionProvider")),
        (ValueError, lambda: ort.InferenceSession(path, providers=["CPUExecutionProvider"], provider_options=[{}, {}])),
        (RuntimeError, lambda: ort.InferenceSession(path).run(None, FEEDS, stopped)),
    ]:
        with pytest.raises(kind):
            attempt()


def test_missing_ops_are_listed_at_construction_whatever_another_worker_had(tmp_path, monkeypatch):
    g = Graph()
    path = g.save(g["my::Second"](g["my::First"](g.input(np.float32([1])))), tmp_path / "model.onnx")
    with pytest.raises(errors.UnimplementedError, match=r"needs 2 ops that mmrt lacks: my::First .*my::Second"):
        ort.InferenceSession(path)
    with monkeypatch.context() as patch:
        patch.setattr(registry, "_OPS", registry.builtin_ops() and dict(registry._OPS))
        for name in ("my::First", "my::Second"):
            mmrt.register_kernel(name)(lambda: lambda x: x * 2)
        assert (kept := ort.InferenceSession(path)).run(None, g.feeds) == [[4]]
    with pytest.raises(errors.UnimplementedError, match="needs 2 ops"):
        ort.InferenceSession(path)
    assert kept.run(None, g.feeds) == [[4]]


def test_values_bindings_and_callbacks_give_the_same_answers(path, want):
    session, answers = ort.InferenceSession(path), queue.Queue()
    values = {name: ort.OrtValue.ortvalue_from_numpy(array) for name, array in FEEDS.items()}
    assert_close(session.run_with_ort_values(["pooled"], values)[0].numpy(), want)
    binding, target = session.io_binding(), ort.OrtValue.ortvalue_from_shape_and_type([2, 64], np.float32)
    binding.bind_cpu_input("ids", FEEDS["ids"])
    binding.bind_ortvalue_input("mask", values["mask"])
    binding.bind_output("total")
    binding.bind_ortvalue_output("pooled", target)
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0] == 5 and binding.get_outputs()[1].data_type() == "tensor(float)"
    assert_close(target.numpy(), want)
    session.run_async(["total"], FEEDS, lambda *answer: answers.put(answer), "first")
    assert answers.get(timeout=60) == ([5], "first", "")
    session.run_async(["total"], {}, lambda *answer: answers.put(answer), "second")
    assert "missing" in answers.get(timeout=60)[2]


def test_a_session_pickles_as_a_reference_that_needs_no_onnx(path, tmp_path):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 3
    (tmp_path / "handle").write_bytes(handle := pickle.dumps(ort.InferenceSession(path, options)))
    code = """
        import pickle, sys
        session = pickle.load(open(sys.argv[1], "rb"))
        print(session.run(["total"], {"ids": [[1]], "mask": [[2.0]]})[0], session._runner.session.threads)
        print("onnx" in sys.modules)
    """
    assert len(handle) < 1000 and python(code, tmp_path / "handle").stdout == "2.0 3\nFalse\n"
    embedder(path, width=32)
    with pytest.raises(errors.FailedPreconditionError, match="has changed"):
        pickle.loads(handle)


def test_install_stands_in_for_onnxruntime_unless_that_is_imported_already():
    import onnxruntime  # noqa: F401

    with pytest.raises(errors.FailedPreconditionError, match="before importing"):
        ort.install()
    code = "import mmrt.ort; mmrt.ort.install(); from onnxruntime import InferenceSession as S; print(S.__module__)"
    assert python(code).stdout == "mmrt.ort.inference\n"
