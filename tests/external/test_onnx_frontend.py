"""What the ONNX frontend does around the ops: weights, scopes, functions, mistakes and limits."""

import time

import numpy as np
import pytest

import mmrt
from mmrt.errors import InvalidArgumentError, NotFoundError, ResourceExhaustedError, UnimplementedError
from mmrt.ops import registry
from tests.support import assert_close, python
from tests.support.onnx_models import Graph, assert_as_onnx_runtime, our_answers

X = np.linspace(-1, 1, 60, dtype=np.float32).reshape(2, 30)
W = np.arange(-1500, 1500, dtype=np.float32).reshape(30, 100) / 1500
B = np.arange(100, dtype=np.float32)
Y = np.maximum(X @ W + B, 0)


@pytest.fixture
def onnx():
    import onnx

    return onnx


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.onnx"


def dense(g):
    """Return the names of the product and of the result."""
    product = g.MatMul(g.input(X, ["batch", 30], "x"), g.constant(W, "w"))
    return product, g.Relu(g.Add(product, g.constant(B, "b")))


def converted(path, **options):
    mmrt.convert(path, path.with_suffix(".mmrt"), **options)
    return mmrt.Session(path.with_suffix(".mmrt"))


def function(onnx, name, body, inputs, outputs, **options):
    imports = [onnx.helper.make_opsetid("", body.opset), onnx.helper.make_opsetid("local", 1)]
    return onnx.helper.make_function("local", name, inputs, outputs, body.nodes, imports, **options)


def test_weights_keep_their_names_and_stay_mapped(path):
    g = Graph()
    session = converted(g.save(y := dense(g)[1], path))
    assert_close(session.run(y, {"x": X}), Y)
    assert session.private_constants() == {}
    weights = mmrt.load(path.with_suffix(".mmrt"))
    assert (weights["w"].tolist(), weights["b"].tolist()) == (W.tolist(), B.tolist())


def test_a_package_converts_again_and_runs_without_what_was_prepared(path, monkeypatch):
    g = Graph()
    mmrt.convert(g.save(y := dense(g)[1], path), first := path.with_name("first.mmrt"))
    path.unlink()
    mmrt.convert(first, second := path.with_name("second.mmrt"))
    assert_close(mmrt.Session(second).run(y, {"x": X}), Y)
    monkeypatch.setenv("MMRT_FOLD", "0")
    assert_close(mmrt.Session(second).run(y, {"x": X}), Y)


@pytest.mark.parametrize("one_file", [True, False])
def test_external_data_is_read_from_beside_the_model(onnx, path, one_file):
    g = Graph()
    y = g.Add(dense(g)[1], g.ConstantOfShape(g.Constant(value=np.array([100])), value=np.float32([2])))
    options = {"all_tensors_to_one_file": one_file, "size_threshold": 0, "convert_attribute": True}
    onnx.save(g.model(y), path, save_as_external_data=True, **options)
    assert_close(our_answers(path, g.feeds)[0], Y + 2)


def test_sparse_and_listed_weights_are_read(onnx, path):
    g = Graph()
    y = g.Add(g.Add(g.input(np.zeros((2, 3), "f")), "sparse"), "listed")
    model = g.model(y)
    values, where = (onnx.numpy_helper.from_array(x, "sparse") for x in (np.float32([5, 7]), np.array([1, 5])))
    model.graph.sparse_initializer.append(onnx.helper.make_sparse_tensor(values, where, [2, 3]))
    model.graph.initializer.append(onnx.helper.make_tensor("listed", onnx.TensorProto.FLOAT, [3], [1, 2, 3]))
    onnx.save(model, path)
    assert our_answers(path, g.feeds)[0].tolist() == [[1, 7, 3], [1, 2, 10]]


def test_any_tensor_is_fetched_or_fed(path):
    g = Graph()
    product, y = dense(g)
    session = converted(g.save(y, path))
    assert_close(session.run(product, {"x": X}), X @ W)
    assert_close(session.run(y, {product: X @ W}), Y)
    assert_close(session.run(y, {"x": X, "b": -B}), np.maximum(X @ W - B, 0))
    with pytest.raises(InvalidArgumentError, match=r"has shape \[100\], but needs \[\?, \?\]"):
        session.run(y, {product: B})  # rules may have relied on its rank


def test_feeding_a_copy_leaves_its_original_alone(path):
    g = Graph()
    copy = g.Identity(x := g.input(np.float32([1])))
    session = converted(g.save(y := g.Sub(x, copy), path))
    assert session.run(y, {x: [5], copy: [2]}).tolist() == [3]


def test_an_initialiser_that_is_also_an_input_may_be_fed_in_any_declared_shape(path, tmp_path):
    g = Graph()
    axes = g.constant(np.array([0]), g.input(np.array([0, 1]), [None]))
    y = g.ReduceSum(x := g.input(X), axes, keepdims=0)
    assert_as_onnx_runtime(g, y, tmp_path)
    session = converted(path)
    assert list(session.inputs) == [x]
    assert_close(session.run(y, {x: X}), X.sum(0))


def test_inputs_and_outputs_are_as_declared_whether_or_not_they_are_computed_with(path):
    g = Graph()
    unread, second, first = (g.input(np.float32([n])) for n in range(3))
    outputs = [g.Sub(first, second), g.constant(B), second]
    session = converted(g.save(outputs, path))
    assert (list(session.inputs), session.outputs) == ([unread, second, first], outputs)
    assert [result.tolist() for result in session.run(None, g.feeds)] == [[1], B.tolist(), [1]]


def test_wrong_declarations_and_nodes_out_of_order_are_taken_as_onnx_runtime_takes_them(onnx, path):
    g = Graph()
    product, y = dense(g)
    g.nodes.reverse()
    model = g.model(y)
    model.graph.output[0].CopyFrom(onnx.helper.make_tensor_value_info(y, onnx.TensorProto.FLOAT, [1, 7]))
    model.graph.value_info.append(onnx.helper.make_tensor_value_info(product, onnx.TensorProto.FLOAT, [3]))
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_value = -1
    onnx.save(model, path)
    assert_close(our_answers(path, g.feeds)[0], Y)


LAX = {
    "a tool's note on a node": (21, lambda g: g.Relu(g.input(X), __origin="layer 1")),
    "a deprecated op": (18, lambda g: g.GroupNormalization(g.input(X.reshape(2, 6, 5)), B[1:3], B[:2], num_groups=2)),
    "an op from before it was standard": (9, lambda g: g.ThresholdedRelu(g.input(X), alpha=0.25)),
    "the mean of nothing": (21, lambda g: g.ReduceMean(g.input(X[:0], "open"), np.array([0]))),
    "a squeezed batch of one": (21, lambda g: g.Gemm(g.Squeeze(g.input(X[:1], "open")), W, B)),
    "a pad that crops all there was": (21, lambda g: g.Pad(g.input(X), np.array([-2, 0, 1, 0]))),
}


@pytest.mark.parametrize("oddity", LAX)
def test_what_onnx_runtime_lets_pass_runs(oddity, tmp_path):
    opset, make = LAX[oddity]
    assert_as_onnx_runtime(g := Graph(opset), make(g), tmp_path)


@pytest.mark.parametrize("guard", ["Add", "Max", "Clip"])
def test_a_subnormal_keeps_a_logarithm_and_a_quotient_finite(guard, tmp_path):
    g = Graph()
    x = g.Relu(g.input(X, "open"))
    guarded = g[guard](x, np.float32(1e-45), *[np.float32(1)] * (guard == "Clip"))
    assert_as_onnx_runtime(g, [g.Log(g.Transpose(guarded)), g.Tanh(g.Div(x, guarded))], tmp_path)


def test_a_model_that_imports_no_standard_opset_has_the_newest(onnx, path):
    g = Graph()
    model = g.model(dense(g)[1])
    model.opset_import[0].CopyFrom(onnx.helper.make_opsetid("ai.onnx.ml", 2))
    onnx.save(model, path)
    assert_close(our_answers(path, g.feeds)[0], Y)


def test_names_that_are_not_utf_8_are_escaped(path):
    g = Graph(prefix="name")
    g.save(dense(g)[1], path)
    path.write_bytes(path.read_bytes().replace(b"name", b"\xc3\xfbme"))
    assert_close(converted(path).run("\\xc3\\xfbme3", {"x": X}), Y)


def test_pruning_keeps_only_the_weights_and_inputs_that_are_needed(path):
    g = Graph()
    product, y = dense(g)
    session = converted(g.save([y, g.Neg(g.input(B))], path), outputs=[product])
    assert (list(session.inputs), session.outputs, list(mmrt.open(session.path))) == (["x"], [product], ["w"])
    assert_close(session.run(None, {"x": X})[0], X @ W)
    mmrt.convert(session.path, again := path.with_name("again.mmrt"))
    assert_close(mmrt.Session(again).run(product, {"x": X}), X @ W)
    with pytest.raises(NotFoundError):
        session.run(y, {"x": X})


def test_local_functions_take_attributes_defaults_and_absent_inputs(onnx, tmp_path):
    g, inner, outer = Graph(), Graph(prefix="i"), Graph(prefix="o")
    bounded = inner.Clip(inner.LeakyRelu("x"), "low")
    inner.nodes[0].attribute.add(name="alpha", ref_attr_name="slope", type=onnx.AttributeProto.FLOAT)
    called = outer["local::Inner"]("a", "b")
    outer.nodes[0].attribute.add(name="slope", ref_attr_name="k", type=onnx.AttributeProto.FLOAT)
    default = [onnx.helper.make_attribute("k", 0.5)]
    g.functions = [
        function(onnx, "Inner", inner, ["x", "low"], [bounded], attributes=["slope"]),
        function(onnx, "Outer", outer, ["a", "b"], [called], attribute_protos=default),
    ]
    x = g.input(X)
    assert_as_onnx_runtime(g, [g["local::Outer"](x, np.float32(-0.2)), g["local::Outer"](x, k=3.0)], tmp_path)


def test_all_that_is_missing_is_listed_at_once(path):
    g = Graph()
    y = g.Softmax(g["com.example::First"](g.LpNormalization(g.input(X), p=3)))
    g.save(g["ai.onnx.ml::Binarizer"](y), path)
    assert len(mmrt.convert(path, path.with_suffix(".mmrt")).missing_ops) == 3
    with pytest.raises(UnimplementedError, match=r"3 ops .*LpNormalization.*p=3.*com.example::First.*ml::Binarizer"):
        mmrt.Session(path.with_suffix(".mmrt")).run(None, g.feeds)


def test_an_op_of_tensorflows_is_not_taken_for_one_of_the_same_name(path):
    g = Graph()
    with pytest.raises(UnimplementedError, match=r"ai\.onnx::Relu6"):
        our_answers(g.save(g.Relu6(g.input(X)), path), g.feeds)


def test_a_users_kernel_gets_attributes_and_absent_inputs_and_has_its_dtype_checked(path, monkeypatch):
    monkeypatch.setattr(registry, "_OPS", registry.builtin_ops() and dict(registry._OPS))

    @mmrt.register_kernel("com.example::Scale")
    def scale(*, factors, dtype):
        return lambda x, absent, shift: (x * factors + shift).astype(dtype) if absent is None else None

    for dtype in ("float32", "int32"):
        g = Graph()
        scaled = g["com.example::Scale"](g.input(B), None, B, factors=B, dtype=dtype)
        g.save(g.LayerNormalization(scaled, np.ones(100, "f")), path)
        if dtype == "float32":
            want = B * B + B
            assert_close(our_answers(path, g.feeds)[0], (want - want.mean()) / want.std())
        else:
            with pytest.raises(InvalidArgumentError, match=r"\(Scale\): its kernel gave int32, not float32"):
                our_answers(path, g.feeds)


def test_a_guessed_dtype_excuses_only_the_nodes_that_depend_on_it(path):
    g = Graph()
    guessed = g["com.example::Count"](g.input(X))
    excused = g.Add(g.Neg(guessed), np.array(1))
    missing = mmrt.convert(g.save(excused, path), path.with_suffix(".mmrt")).missing_ops
    assert f"ai.onnx::Add [{guessed!r} has no declared type]" in missing
    with pytest.raises(InvalidArgumentError, match=r"\(Sub\): it is not a valid node"):
        mmrt.convert(g.save([excused, g.Sub(g.input(X), np.array(1))], path), path.with_suffix(".mmrt"))


def test_a_guessed_dtype_is_followed_into_a_loop_and_out_of_it(path):
    g, body = Graph(), Graph(prefix="body")
    guessed = g["com.example::Count"](g.input(X))
    _, going, state = body.input(np.int64(0)), body.input(np.True_), body.input(X)
    graph = body.graph([body.Identity(going), body.Add(state, np.array(1))])
    result = g.Sub(g.Loop(np.array(2), None, guessed, body=graph), np.array(1))
    missing = mmrt.convert(g.save(result, path), path.with_suffix(".mmrt")).missing_ops
    assert {op.split()[0] for op in missing} == {"com.example::Count", "ai.onnx::Add", "ai.onnx::Sub"}


def test_the_last_constant_of_a_name_counts(tmp_path):
    g = Graph()
    y = g.Add(g.input(B), g.constant(B[1], "shift"))
    for shift in (2.0, 3.0):
        g.Constant(value_float=shift)
        g.nodes[-1].output[0] = "shift"
    assert_as_onnx_runtime(g, y, tmp_path)


@pytest.mark.parametrize("op", ["ReduceSum", "ReduceMean", "ReduceMin", "ReduceProd", "ReduceLogSumExp"])
def test_a_repeated_axis_is_reduced_once(op, tmp_path):
    g = Graph()
    x = g.input(X.reshape(2, 5, 6), "open")
    assert_as_onnx_runtime(g, [g[op](x, [2, 0, -1], keepdims=0), g[op](x, g.input([1, 1]))], tmp_path)


MISTAKES = {
    "nothing gives the tensor 'absent'": lambda g: g.Relu("absent"),
    r"\(Add\): it is not a valid node.*inconsistent type": lambda g: g.Add(g.input(X), np.array(1)),
    r"\(Relu\): it is not a valid node.*Unrecognized attribute: slope": lambda g: g.Relu(g.input(X), slope=2.0),
    r"\(Concat\): it is not a valid node.*axis": lambda g: g.Concat(g.input(X)),
    r"\(Gather\): index 2 is not in \[-2, 2\)": lambda g: g.Gather(g.input(X), np.array([2])),
    r"\(Mish\): it is not a valid node": lambda g: g.Mish(g.input(np.array([1]))),
    "a cycle through": lambda g: g.Relu(g.Relu("t2")),
    "'t2' is defined twice": lambda g: g.Relu(g.input(X, name="t2") and g.Relu(g.input(X))),
}


@pytest.mark.parametrize("message", MISTAKES)
def test_a_mistake_is_named_in_the_models_own_terms(message, path):
    g = Graph()
    with pytest.raises(InvalidArgumentError, match=f"model.(onnx|mmrt): .*{message}"):
        our_answers(g.save(MISTAKES[message](g), path), g.feeds)


def test_an_opset_past_the_librarys_is_refused(path):
    g = Graph(opset=1000)
    with pytest.raises(UnimplementedError, match="opset 1000"):
        our_answers(g.save(g.Relu(g.input(X)), path), g.feeds)


@pytest.mark.parametrize(
    ("levels", "calls", "message"), [(40, 2, "2,000,000 nodes"), (150, 1, "100 deep"), (0, 1, "100 deep")]
)
def test_functions_that_expand_past_a_limit_are_refused_quickly(onnx, path, levels, calls, message):
    """With no levels, the one function calls itself."""
    g = Graph()
    for level in range(levels + 1):
        body, x = Graph(), "x"
        for _ in range(calls):
            x = body[f"local::F{max(level - 1, 0)}"](x) if level or not levels else body.Relu(x)
        g.functions.append(function(onnx, f"F{level}", body, ["x"], [x]))
    g.save(g[f"local::F{levels}"](g.input(X)), path)
    began = time.process_time()
    with pytest.raises(ResourceExhaustedError, match=message):
        our_answers(path, g.feeds)
    assert time.process_time() - began < 10  # expanding up to the limit would take minutes


def test_a_model_past_2_gb_converts_in_bounded_memory_and_its_workers_share_every_weight(onnx, path):
    g, side, layers = Graph(), 4096, 34
    y = g.input(np.ones((1, side), "f"), name="x")
    g.input(np.array(0), name="row")
    with path.with_name("weights").open("wb") as data:
        data.write(b"odd")  # which misaligns them all
        for layer in range(layers):
            tensor = onnx.TensorProto(name=f"w{layer}", data_type=1, dims=[side, side], data_location=1)
            for key, value in {"location": "weights", "offset": data.tell(), "length": 4 * side * side}.items():
                tensor.external_data.add(key=key, value=str(value))
            data.seek(4 * side * side - 4, 1)  # a hole, and then the last element
            data.write(np.float32(1 + layer % 2).tobytes())
            g.initialisers.append(tensor)
            y = g.Gemm(y, tensor.name, transB=layer % 2) if layer < 4 else g.Add(y, g.Gather(tensor.name, "row"))
    convert = "import sys, mmrt; mmrt.convert(*sys.argv[1:]); print(open('/proc/self/status').read())"
    serve = """
        import sys, mmrt, numpy as np
        (y,) = mmrt.Session(sys.argv[1]).run(None, {"x": np.ones((1, 4096), "f"), "row": 4095})
        assert y[0, -2:].tolist() == [0, 4 + 45]
        print(open('/proc/self/status').read())
    """

    def kilobytes(done, field):
        return int(done.stdout.partition(f"{field}:")[2].split()[0])

    try:
        assert kilobytes(python(convert, g.save(y, path), path.with_suffix(".mmrt")), "VmHWM") < 500_000
        assert kilobytes(python(serve, path.with_suffix(".mmrt")), "RssAnon") < 40_000
    finally:
        for file in path.parent.iterdir():
            file.unlink()
