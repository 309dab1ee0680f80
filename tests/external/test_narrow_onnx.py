"""ONNX models whose weights arrive narrow keep them so, and give ONNX Runtime's answers however they are opened."""

from typing import Any, NamedTuple

import numpy as np
import pytest

import mmrt
import mmrt.ort
from mmrt.executor._executor import instruction_sets
from tests.support.narrow_models import MODELS, STEPS
from tests.support.onnx_models import Graph, their_session
from tests.support.programs import steps_of

# Of a package over its model. These models are so small that padding and the stored plan add up to a fifth.
GROWTH = 1.25
LARGER = {
    "4 bits": 1.5,  # in these three, the panels also have each block's scale and zero point, in float32
    "4 bits in float16": 1.35,
    "int4 blocks": 1.35,
    "4 bits ragged": 2.1,  # the panels lack the padding of the model's tensor, which is therefore kept
    "2 bits": 3.1,  # they are held in 4, beside the model's tensor
    "dynamic off centre and odd": 2.2,  # less their zero point, they are held in int16
}
MOST_TIPPED = 0.01  # the share of a requantised result that may round to the next level


class Model(NamedTuple):
    name: str
    g: Graph
    output: str
    source: Any
    package: Any
    want: np.ndarray


@pytest.fixture(scope="module", params=MODELS)
def narrow(request, tmp_path_factory):
    g, folder = Graph(), tmp_path_factory.mktemp("narrow")
    output = MODELS[request.param](g, np.random.default_rng(0))
    mmrt.convert(source := g.save(output, folder / "model.onnx"), package := folder / "model.mmrt")
    return Model(request.param, g, output, source, package, their_session(source).run(None, g.feeds)[0])


def assert_right(got, model, context=""):
    assert (got.dtype, got.shape) == (model.want.dtype, model.want.shape), context
    errors = np.abs(np.float32(got) - model.want)
    is_off = errors > (2e-3 if got.dtype == np.float16 else 1e-5) * np.abs(model.want).max()
    step = STEPS.get(model.name, 0)
    assert is_off.mean() <= MOST_TIPPED and (errors[is_off] < 2.01 * step).all() and np.isfinite(got).all(), context


def test_the_package_gives_the_answer_on_every_instruction_set(narrow, monkeypatch):
    for position, isa in enumerate(instruction_sets(with_vnni=True)):
        monkeypatch.setenv("MMRT_ISA", isa)
        with mmrt.Session(narrow.package, threads=1 + position % 3) as session:
            assert_right(session.run(narrow.output, narrow.g.feeds), narrow, isa)


def test_the_model_gives_it_unconverted_too(narrow, monkeypatch):
    for isa in instruction_sets(with_vnni=True):
        monkeypatch.setenv("MMRT_ISA", isa)
        assert_right(mmrt.ort.InferenceSession(narrow.source).run(None, narrow.g.feeds)[0], narrow, isa)
    assert_right(mmrt.ort.InferenceSession(narrow.source.read_bytes()).run(None, narrow.g.feeds)[0], narrow)
    monkeypatch.setenv("MMRT_FOLD", "0")
    assert_right(mmrt.Session(narrow.source).run(narrow.output, narrow.g.feeds), narrow)


def test_its_products_read_narrow_weights(narrow):
    for path in (narrow.package, narrow.source):
        steps = steps_of(mmrt.Session(path), [narrow.output], narrow.g.feeds)
        products = [part for step in steps for part in step.split(" > ") if "gemm" in part or "winograd" in part]
        assert len(products) == sum(
            node.op_type.count(op) for node in narrow.g.nodes for op in ("MatMul", "Gemm", "Conv")
        )
        assert not any(product.startswith(("gemm", "winograd")) for product in products)
    assert narrow.package.stat().st_size < LARGER.get(narrow.name, GROWTH) * narrow.source.stat().st_size


def test_its_tensors_come_back_bit_for_bit(narrow, tmp_path):
    def described(path):
        with mmrt.open(path) as package:
            kinds = {name: package[name].quantization for name in package}
        return {name: (x.dtype, x.shape, x.tobytes(), kinds[name]) for name, x in mmrt.load(path).items()}

    mmrt.convert(narrow.package, again := tmp_path / "again.mmrt")
    assert described(narrow.package) == described(again) == described(narrow.source)
    assert_right(mmrt.Session(again).run(narrow.output, narrow.g.feeds), narrow)


def test_a_precision_can_be_asked_of_it(narrow, tmp_path):
    mmrt.convert(narrow.source, tmp_path / "int16.mmrt", precision="int16")
    got, want = np.float32(mmrt.Session(tmp_path / "int16.mmrt").run(narrow.output, narrow.g.feeds)), narrow.want
    assert np.linalg.norm(got - want) < 2e-3 * np.linalg.norm(np.float32(want))


@pytest.mark.parametrize("opened", ["model.mmrt", "model.onnx"])
def test_a_dequantised_tensor_can_be_fed_values_that_are_off_its_grid(opened, rng, tmp_path):
    g = Graph()
    mmrt.convert(g.save(y := MODELS["QDQ Gemm"](g, rng), tmp_path / "model.onnx"), tmp_path / "model.mmrt")
    (x, *weights), rows = g.nodes[-1].input, 100 * rng.standard_normal(g.feeds["t1"].shape, np.float32)
    with mmrt.Session(tmp_path / opened) as session:
        w, bias = session.run(weights, {})
        np.testing.assert_allclose(session.run(y, {x: rows}), rows @ w.T + bias, atol=1e-2)


def test_nibbles_that_were_reordered_before_their_product_come_back_in_their_own_order(rng, tmp_path):
    import ml_dtypes

    g, codes = Graph(), rng.integers(-8, 8, (16, 16, 128)).astype(ml_dtypes.int4)
    w = g.Reshape(g.Transpose(g.DequantizeLinear(codes, np.float32(0.5)), perm=[1, 0, 2]), [256, 128])
    y = g.MatMul(g.input(x := rng.standard_normal((3, 256), np.float32)), w)
    mmrt.convert(g.save(y, source := tmp_path / "model.onnx"), package := tmp_path / "model.mmrt")
    want = x @ np.float32(codes).swapaxes(0, 1).reshape(256, 128) / 2
    np.testing.assert_allclose(mmrt.Session(package).run(y, g.feeds), want, atol=1e-3)
    np.testing.assert_equal(dict(mmrt.load(package)), dict(mmrt.load(source)))


@pytest.mark.parametrize("size", [0, 1e-30, 1e30])
def test_dynamic_quantisation_takes_inputs_of_any_size(size, rng, tmp_path, monkeypatch):
    g = Graph()
    y = MODELS["dynamic fused"](g, rng)
    g.nodes[-1].input.pop()  # the bias, which would hide a small result
    mmrt.convert(g.save(y, source := tmp_path / "model.onnx"), tmp_path / "model.mmrt")
    feeds = {name: x * np.float32(size) for name, x in g.feeds.items()}
    (want,) = their_session(source).run(None, feeds)
    for isa in instruction_sets(with_vnni=True):
        monkeypatch.setenv("MMRT_ISA", isa)
        np.testing.assert_allclose(mmrt.Session(tmp_path / "model.mmrt").run(y, feeds), want, 1e-5, size * 1e-5)
