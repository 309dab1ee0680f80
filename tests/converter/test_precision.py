"""`convert(precision=...)`: what it keeps of the answers, and of the weights."""

import json

import numpy as np
import pytest

import mmrt
from benchmarks.builder import Builder
from mmrt import errors
from mmrt.cli import main
from mmrt.executor._executor import instruction_sets
from mmrt.ops._quick import quickened
from mmrt.storage.narrow import Form, columns_of, narrowed, widened
from tests.support import by_definition, flip_bit
from tests.support.programs import narrow_everything, steps_of
from tests.support.random_graphs import GENERATORS, Case

ERROR = {"int16": 1e-3, "int8": 5e-2}
SHARE_OF_FLOAT32 = {"int16": 0.6, "int8": 0.35}


@pytest.fixture(params=ERROR)
def precision(request):
    return request.param


def distance(got, want):
    return np.linalg.norm(got - want) / np.linalg.norm(want)


def weights(rng, *shape):
    return rng.standard_normal(shape, np.float32) * np.float32(np.prod(shape[:-1]) ** -0.5)


def language_model(rng):
    """From "ids" to "y", with a table that is also the last layer's weights."""
    g = Builder()
    table, places = g.const(weights(rng, 700, 96), "table"), g.const(weights(rng, 500, 96), "places")
    ids = g.input("ids", [-1, -1], np.int32)
    x = g.AddV2(g.GatherV2(table, ids, 0), g.GatherV2(places, g.FloorMod(ids, 500), 0))
    heads = g.Einsum(x, g.const(weights(rng, 96, 4, 250), "heads"), equation="abc,cde->abde")
    hidden = g.Tanh(g.Einsum(heads, weights(rng, 4, 250, 96) * 30, equation="abcd,cde->abe"), name="hidden")
    g.BatchMatMulV2(g.AddV2(hidden, x), g.Transpose(table, [1, 0]), name="y")
    return g, {"ids": rng.integers(0, 700, (3, 11), np.int32)}


def image_model(rng):
    g = Builder()

    def conv(x, *shape, stride=1, dilation=1):
        steps = {"strides": [1, stride, stride, 1], "dilations": [1, dilation, dilation, 1]}
        return g.Relu(
            g.BiasAdd(g.Conv2D(x, weights(rng, *shape), padding="SAME", **steps), weights(rng, shape[-1]) / 4)
        )

    x = conv(g.input("x", [-1, 21, 18, 3]), 7, 7, 3, 40, stride=2)
    x = g.AddV2(x, conv(conv(x, 3, 3, 40, 100, dilation=2), 3, 3, 100, 40))
    wide = g.DepthwiseConv2dNative(conv(x, 1, 1, 40, 128), weights(rng, 3, 3, 128, 1), strides=[1] * 4, padding="SAME")
    grouped = conv(conv(wide, 1, 1, 128, 64), 3, 3, 32, 64)
    g.MatMul(g.Mean(grouped, [1, 2]), weights(rng, 90, 64), transpose_b=True, name="y")
    return g, {"x": rng.standard_normal((3, 21, 18, 3), np.float32)}


@pytest.fixture(params=[language_model, image_model])
def converted(request, rng, precision, tmp_path):
    g, feeds = request.param(rng)
    mmrt.convert(g.save(tmp_path / "model.pb"), tmp_path / "model.mmrt", precision=precision)
    return g, feeds, tmp_path / "model.mmrt"


def test_a_model_gives_nearly_its_answers_in_integers_on_every_instruction_set(converted, precision, monkeypatch):
    g, feeds, path = converted
    (want,) = by_definition(g, ["y"], feeds)
    for position, isa in enumerate(instruction_sets(with_vnni=True)):
        monkeypatch.setenv("MMRT_ISA", isa)
        with mmrt.Session(path, threads=1 + position) as session:
            assert 0 < distance(session.run("y", feeds), want) < ERROR[precision], isa
            products = [
                part for step in steps_of(session, ["y"], feeds) for part in step.split(" > ") if "gemm" in part
            ]
            assert len(products) > 2 and all(product.startswith(precision) for product in products)


def test_a_rows_answer_is_the_same_alone_and_beside_any_other(converted):
    _, feeds, path = converted
    ((name, x),) = feeds.items()
    with mmrt.Session(path, threads=2) as session:
        alone = session.run("y", {name: x[:1]})
        for others in (x[1:] * 1000, x[1:] * np.nan) if name == "x" else (x[1:],):
            assert distance(session.run("y", {name: np.concatenate([others, x[:1]])})[-1:], alone) < 1e-6


def test_the_package_holds_each_weight_once_and_narrow(rng, precision, tmp_path):
    source = language_model(rng)[0].save(tmp_path / "model.pb")
    report = mmrt.convert(source, tmp_path / "model.mmrt", precision=precision)
    assert report.file_bytes <= SHARE_OF_FLOAT32[precision] * source.stat().st_size
    assert report.layout_bytes == 0 and precision in str(report)


def test_the_weights_are_still_given_by_name_in_float32(converted, precision, tmp_path):
    path = converted[2]
    mmrt.convert(path.with_suffix(".pb"), tmp_path / "plain.mmrt")
    mmrt.convert(path, tmp_path / "out.safetensors")
    want = mmrt.load(tmp_path / "plain.mmrt")
    with mmrt.open(path) as package:
        package.verify()
        package.prefetch(list(package))
        for got in (mmrt.load(path), mmrt.load(tmp_path / "out.safetensors"), {k: package[k].numpy() for k in package}):
            for name, array in want.items():
                assert (got[name].dtype, got[name].shape) == (array.dtype, array.shape)
                assert distance(got[name], array) < ERROR[precision] / 4


@pytest.mark.parametrize("suffix", [".mmrt", ".pb"])
def test_a_narrow_package_converts_onwards(converted, precision, suffix, tmp_path):
    g, feeds, path = converted
    mmrt.convert(path, again := tmp_path / f"again{suffix}")
    assert distance(mmrt.Session(again).run("y", feeds), by_definition(g, ["y"], feeds)[0]) < ERROR[precision]


def test_a_tensor_that_the_passes_removed_can_still_be_fed_and_fetched(rng, precision, tmp_path):
    g, feeds = language_model(rng)
    mmrt.convert(g.save(tmp_path / "model.pb"), tmp_path / "model.mmrt", precision=precision)
    fed = feeds | {"heads": weights(rng, 96, 4, 250)}
    with mmrt.Session(tmp_path / "model.mmrt") as session:
        for fetches, given in ((["hidden"], feeds), (["table"], {}), (["y"], fed), (["y"], feeds)):
            assert distance(session.run(fetches, given)[0], by_definition(g, fetches, given)[0]) < ERROR[precision]


def test_mistakes_in_a_feed_get_the_errors_of_float32(rng, precision, tmp_path):
    g = Builder()
    g.MatMul(g.input("x", None), weights(rng, 64, 80), name="y")
    g.GatherV2(weights(rng, 400, 64), g.input("ids", None, np.int64), 0, name="rows")
    mmrt.convert(g.save(tmp_path / "model.pb"), tmp_path / "model.mmrt", precision=precision)
    with mmrt.Session(tmp_path / "model.mmrt") as session:
        for index in (-1, 400):
            with pytest.raises(
                errors.InvalidArgumentError, match=rf"'rows' \(GatherV2\).*{index} is not in \[0, 400\)"
            ):
                session.run("rows", {"ids": [index]})
        with pytest.raises(errors.InvalidArgumentError, match=r"'y' \(MatMul\).*63"):
            session.run("y", {"x": np.ones((2, 63), np.float32)})
        assert session.run("y", {"x": np.ones((0, 64), np.float32)}).shape == (0, 80)
        assert [session.run("rows", {"ids": np.ones(shape, int)}).shape for shape in ((), (0, 2))] == [
            (64,),
            (0, 2, 64),
        ]


def test_a_spectrogram_keeps_its_quiet_bands_before_a_logarithm(rng, precision, tmp_path):
    turns = np.outer(np.arange(256), np.arange(128)) * 2 * np.pi / 256
    bank = np.maximum(1 - np.abs(np.arange(128)[:, None] / 2 - np.arange(64)), 0)
    g = Builder()
    x, window = g.input("x", [-1, 256]), np.hanning(256)[:, None]
    powers = [g.Square(g.MatMul(x, np.float32(wave(turns) * window))) for wave in (np.sin, np.cos)]
    bands = g.Log(g.AddV2(g.MatMul(g.AddV2(*powers), np.float32(bank)), 1e-12), name="bands")
    g.Log(g.Softmax(g.MatMul(bands, weights(rng, 64, 4000) / 9)), name="y")
    mmrt.convert(g.save(tmp_path / "model.pb"), tmp_path / "model.mmrt", precision=precision, outputs=["bands", "y"])
    feeds = {"x": np.float32(np.sin(turns[:, 5:8].T) + 1e-4 * rng.standard_normal((3, 256)))}
    with mmrt.Session(tmp_path / "model.mmrt") as session:
        assert np.abs(session.run("bands", feeds) - by_definition(g, ["bands"], feeds)[0]).max() < 0.1
        assert str(steps_of(session, ["y"], feeds)).count(f"{precision} gemm") == 1


def test_raw_features_of_very_different_sizes_keep_their_layer_in_float32(rng, tmp_path):
    sizes, g = np.float32(10.0 ** rng.integers(-3, 6, 64)), Builder()
    hidden = g.Tanh(g.MatMul(g.input("x", [-1, 64]), weights(rng, 64, 128) / sizes[:, None]))
    g.MatMul(hidden, weights(rng, 128, 128), name="y")
    feeds = {"x": rng.standard_normal((9, 64), np.float32) * sizes}
    for precision, error in ERROR.items():
        mmrt.convert(g.save(tmp_path / "model.pb"), tmp_path / "model.mmrt", precision=precision)
        assert (
            distance(mmrt.Session(tmp_path / "model.mmrt").run("y", feeds), by_definition(g, ["y"], feeds)[0]) < error
        )


@pytest.mark.parametrize("odd", [np.nan, np.inf, 1e30])
def test_weights_that_integers_cannot_hold_stay_in_float32(rng, precision, odd, tmp_path):
    g, w, x = Builder(), weights(rng, 64, 80), rng.standard_normal((3, 64), np.float32)
    w[3, 5] = odd
    g.MatMul(g.input("x", [-1, 64]), w, name="y")
    mmrt.convert(g.save(tmp_path / "model.pb"), tmp_path / "model.mmrt", precision=precision)
    np.testing.assert_allclose(mmrt.Session(tmp_path / "model.mmrt").run("y", {"x": x}), x @ w, rtol=1e-5, atol=1e-5)


def test_an_infinity_keeps_its_sign_against_the_tiniest_weight_in_int16(rng, tmp_path):
    g, w, x = Builder(), weights(rng, 64, 80), np.ones((1, 64), np.float32)
    w[0], x[0, 0] = w[0] * 1e-9, np.inf
    g.MatMul(g.input("x", [-1, 64]), w, name="y")
    mmrt.convert(g.save(tmp_path / "model.pb"), tmp_path / "model.mmrt", precision="int16")
    np.testing.assert_array_equal(mmrt.Session(tmp_path / "model.mmrt").run("y", {"x": x}), x @ w)


@pytest.mark.parametrize("generate", GENERATORS)
def test_random_graphs_keep_their_answers_in_int16(generate, tmp_path, monkeypatch):
    narrow_everything(monkeypatch)
    for seed in range(12):
        case = Case(seed)
        fetches = generate(case)
        mmrt.convert(case.g.save(tmp_path / "model.pb"), tmp_path / f"{seed}.mmrt", precision="int16", min_bytes=64)
        with mmrt.Session(tmp_path / f"{seed}.mmrt", threads=1 + seed % 3) as session:
            assert "NumPy" not in str(steps_of(session, fetches, case.feeds)), seed
            for got, want in zip(
                session.run(fetches, case.feeds), by_definition(case.g, fetches, case.feeds), strict=True
            ):
                assert np.linalg.norm(got - want) <= 2e-3 * np.linalg.norm(want) + 1e-5, seed


def test_any_matrix_comes_back_within_a_step_of_each_weight(rng, precision):
    for _ in range(40):
        k, n, width = int(rng.integers(1, 300)), int(rng.integers(1, 50)), int(rng.choice([1, 16]))
        matrix = rng.standard_normal((k, n), np.float32) * np.float32(
            10.0 ** rng.integers(-20, 12, n) * (rng.random(n) < 0.9)
        )
        form = Form(precision, 4 * int(rng.integers(1, 64)), (k, n), k)
        back = widened(cells := narrowed(matrix, form, width), form)
        step = (
            np.abs(matrix).max(0) / 127 if precision == "int8" else np.linalg.norm(np.float64(matrix), axis=0) / 32767
        )
        assert form.suits(cells.shape) and (np.abs(back - matrix) <= step).all()
        np.testing.assert_array_equal(columns_of(cells, form, picked := rng.integers(0, n, 5)), back.T[picked])
        quick = quickened("_NarrowGather", {"form": tuple(form)}, None)
        np.testing.assert_array_equal(quick(cells, picked[None]), back.T[picked][None])


def test_damaged_narrow_weights_are_never_used(converted):
    _, feeds, path = converted
    flip_bit(path, path.stat().st_size // 2)
    for use in (mmrt.load, lambda path: mmrt.Session(path).run("y", feeds)):
        with pytest.raises(errors.DataLossError):
            use(path)


def test_only_a_package_with_narrow_weights_takes_the_newer_format(model, tmp_path):
    mmrt.convert(model, tmp_path / "narrow.mmrt", precision="int16")
    assert [mmrt.open(path).index.version for path in (model, tmp_path / "narrow.mmrt")] == [1, 2]


def test_a_precision_that_cannot_be_had_is_refused_before_anything_is_written(model, tmp_path):
    mmrt.save(tmp_path / "weights.mmrt", {"w": np.ones((99, 99), np.float32)})
    for source, name, precision, message in [
        (model, "out.mmrt", "int4", "one of float32, int16, int8"),
        (model, "out.mmrt", np.int8, "one of float32, int16, int8"),
        (model, "out.pb", "int8", "only a .mmrt"),
        (tmp_path / "weights.mmrt", "out.mmrt", "int8", "no graph"),
    ]:
        with pytest.raises(errors.InvalidArgumentError, match=message):
            mmrt.convert(source, tmp_path / name, precision=precision)
        assert not (tmp_path / name).exists()


def test_the_commands_show_the_cost_and_each_steps_precision(rng, precision, tmp_path, capsys):
    g, feeds = image_model(rng)
    source, path, sample = g.save(tmp_path / "model.pb"), str(tmp_path / "model.mmrt"), str(tmp_path / "x.npy")
    np.save(sample, feeds["x"])
    assert main(["convert", str(source), path, "--precision", precision, "-i", sample]) == 0
    name, shown, *_ = capsys.readouterr().out.splitlines()[-1].split()
    true = distance(mmrt.Session(path).run("y", feeds), mmrt.Session(source).run("y", feeds))
    assert (name, float(shown)) == ("y:0", pytest.approx(true, rel=0.06))
    assert main(["inspect", path, "--json"]) == 0
    steps = json.loads(capsys.readouterr().out)["steps"]
    assert {step["precision"] for step in steps if step["op"] == "Conv2D"} == {precision, f"{precision} weights"}
    assert [step["precision"] for step in steps if step["op"] == "DepthwiseConv2dNative"] == ["float32"]
    for command in (["inspect", path], ["bench", path, "--profile", "--seconds", "0"]):
        assert main(command) == 0 and precision in capsys.readouterr().out


def test_a_bad_sample_is_refused_before_the_package_is_written(model, tmp_path, capsys):
    np.save(tmp_path / "x.npy", np.ones((2, 63), np.float32))
    assert (
        main(["convert", str(model), str(tmp_path / "out.mmrt"), "--precision=int8", "-i", str(tmp_path / "x.npy")])
        == 1
    )
    assert "63" in capsys.readouterr().err and not (tmp_path / "out.mmrt").exists()
